//! The kinds of host memory that a copy can read and write, and the untyped form that it works with.

use super::pinned::{Pinned, PinnedSlice, PinnedSliceMut, Region};
#[cfg(feature = "ndarray")]
use crate::host::strided::Strided;
use crate::types::handle::SideLayout;
use crate::{Element, Result};

/// Host memory to upload: a reference to a slice, an array, a `Vec` or [`Pinned`] memory, a range of the
/// last, or a [`View`](crate::View) of any of these. With the feature `ndarray`, also an array view or a
/// reference to an array.
#[diagnostic::on_unimplemented(message = "`{Self}` is not host memory that holds `{T}`")]
pub trait HostSource<T> {
    #[doc(hidden)]
    fn source(&self) -> Result<HostSide<'_>>;
}

/// Host memory to download into: the mutable form of any [`HostSource`].
#[diagnostic::on_unimplemented(message = "`{Self}` is not writable host memory that holds `{T}`")]
pub trait HostDestination<T> {
    #[doc(hidden)]
    fn destination(&mut self) -> Result<HostSide<'_>>;
}

/// The host's side of a copy, without its type. A source is never written through it.
pub struct HostSide<'a> {
    pub(crate) memory: HostMemory<'a>,
    pub(crate) shape: SideLayout,
}

pub(crate) enum HostMemory<'a> {
    /// The first row's start.
    Pageable(*mut u8),
    /// From the first row's start to the last one's end.
    Pinned(Region<'a>),
    /// An array with strides of its own, so that the shape gives only its size.
    #[cfg(feature = "ndarray")]
    Array(Strided),
}

impl<'a> HostSide<'a> {
    #[inline]
    pub(crate) fn flat<T>(start: *const T, len: usize) -> Self {
        let memory = HostMemory::Pageable(start.cast_mut().cast());
        Self { memory, shape: SideLayout::flat(len * size_of::<T>()) }
    }

    #[inline]
    fn pinned(region: Region<'a>) -> Self {
        Self { memory: HostMemory::Pinned(region), shape: SideLayout::flat(region.span.bytes) }
    }
}

macro_rules! sources {
    ($this:ident => $rows:expr; $($type:ty $(where $n:ident)?),*) => {$(
        impl<T: Element $(, const $n: usize)?> HostSource<T> for $type {
            #[inline]
            fn source(&$this) -> Result<HostSide<'_>> {
                Ok($rows)
            }
        }
    )*};
}

sources!(self => HostSide::flat(self.as_ptr(), self.len()); &[T], &mut [T], &[T; N] where N, &Vec<T>, &mut Vec<T>, &Box<[T]>);
sources!(self => HostSide::pinned(self.region()); &Pinned<T>, &mut Pinned<T>, PinnedSliceMut<'_, T>, &PinnedSliceMut<'_, T>);
sources!(self => HostSide::pinned(self.region()); PinnedSlice<'_, T>, &PinnedSlice<'_, T>);

macro_rules! destinations {
    ($this:ident => $rows:expr; $($type:ty $(where $n:ident)?),*) => {$(
        impl<T: Element $(, const $n: usize)?> HostDestination<T> for $type {
            #[inline]
            fn destination(&mut $this) -> Result<HostSide<'_>> {
                Ok($rows)
            }
        }
    )*};
}

destinations!(self => HostSide::flat(self.as_mut_ptr(), self.len()); &mut [T], &mut [T; N] where N, &mut Vec<T>, &mut Box<[T]>);
destinations!(self => HostSide::pinned(self.region()); &mut Pinned<T>, PinnedSliceMut<'_, T>, &mut PinnedSliceMut<'_, T>);
