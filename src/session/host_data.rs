//! The kinds of host memory that a copy can read and write.

use super::pinned::{Pinned, PinnedSlice, PinnedSliceMut, Region};
use crate::Element;

/// Host memory to upload: a reference to a slice, an array, a `Vec` or [`Pinned`] memory, or a
/// range of the last.
#[diagnostic::on_unimplemented(message = "`{Self}` is not host memory that holds `{T}`")]
pub trait HostSource<T>: Readable<T> {}

/// Host memory to download into: a mutable reference to a slice, an array, a `Vec` or [`Pinned`]
/// memory, or a mutable range of the last.
#[diagnostic::on_unimplemented(message = "`{Self}` is not writable host memory that holds `{T}`")]
pub trait HostDestination<T>: Writable<T> {}

pub enum Host<'a, Slice> {
    Pageable(Slice),
    Pinned(Region<'a>),
}

pub trait Readable<T> {
    fn source(&self) -> Host<'_, &[T]>;
}

pub trait Writable<T> {
    fn destination(&mut self) -> Host<'_, &mut [T]>;
}

macro_rules! sources {
    ($this:ident => $host:expr; $($type:ty $(where $n:ident)?),*) => {$(
        impl<T: Element $(, const $n: usize)?> HostSource<T> for $type {}
        impl<T: Element $(, const $n: usize)?> Readable<T> for $type {
            fn source(&$this) -> Host<'_, &[T]> {
                $host
            }
        }
    )*};
}
sources!(self => Host::Pageable(&self[..]); &[T], &mut [T], &[T; N] where N, &Vec<T>, &mut Vec<T>, &Box<[T]>);
sources!(self => Host::Pinned(self.region()); &Pinned<T>, &mut Pinned<T>, PinnedSliceMut<'_, T>, &PinnedSliceMut<'_, T>);
sources!(self => Host::Pinned(self.0); PinnedSlice<'_, T>, &PinnedSlice<'_, T>);

macro_rules! destinations {
    ($this:ident => $host:expr; $($type:ty $(where $n:ident)?),*) => {$(
        impl<T: Element $(, const $n: usize)?> HostDestination<T> for $type {}
        impl<T: Element $(, const $n: usize)?> Writable<T> for $type {
            fn destination(&mut $this) -> Host<'_, &mut [T]> {
                $host
            }
        }
    )*};
}
destinations!(self => Host::Pageable(&mut self[..]); &mut [T], &mut [T; N] where N, &mut Vec<T>, &mut Box<[T]>);
destinations!(self => Host::Pinned(self.region()); &mut Pinned<T>, PinnedSliceMut<'_, T>, &mut PinnedSliceMut<'_, T>);
