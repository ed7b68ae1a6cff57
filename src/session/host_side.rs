//! The kinds of host memory that a copy can read and write, and the untyped form that it works with.

use super::pinned::{Pinned, PinnedSlice, PinnedSliceMut, Region};
use crate::backend::cpu::{is_cpu_device_address, is_cpu_heap_address};
use crate::backend::cuda::is_gpu_address;
use crate::host::pages::is_readable;
#[cfg(feature = "ndarray")]
use crate::host::strided::Strided;
use crate::types::handle::SideLayout;
use crate::{Element, Error, Result};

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

/// Refuses a raw pointer, which the error calls `name`, if it is a device address of any session or library.
/// It costs one question to the driver, and one to the system.
pub(crate) fn check_host_pointer(name: &str, pointer: *const u8) -> Result<()> {
    let address = pointer as u64;
    if is_gpu_address(address) || is_cpu_device_address(address) {
        let reason = format!(
            "`{name}` is the device address {address:#x}; pass host memory there, or copy on the device"
        );
        return Err(Error::invalid("host pointer", reason));
    }
    if !is_readable(pointer) || is_cpu_heap_address(address) {
        let reason = format!(
            "`{name}` is {address:#x}, which is not the host's memory; if a kernel's `malloc` gave it, use `collect`"
        );
        return Err(Error::invalid("host pointer", reason));
    }
    Ok(())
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
