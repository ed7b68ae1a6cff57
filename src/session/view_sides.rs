//! What a strided copy takes on each side, and the untyped form that it works with.

use super::host_data::{Host, HostDestination, HostSource, Readable, Writable};
use super::owned::Owned;
use super::pinned::{Pinned, PinnedSlice, PinnedSliceMut, Region};
use super::view::View;
#[cfg(feature = "ndarray")]
use crate::host::strided::Strided;
use crate::types::buffer::Span;
use crate::types::pitched::Pitched;
use crate::{Buffer, Element, Handle, Result};
use std::ops::Range;

/// The device's side of a strided copy: a [`View`] of a buffer, a [`Buffer`] that holds the rows
/// packed, or a reference to an [`Owned`] one of either.
#[diagnostic::on_unimplemented(message = "`{Self}` is neither a buffer of `{T}` nor a view of one")]
pub trait DeviceView<T>: OnDevice<T> {}

/// The source of a strided upload: a [`View`] of host memory or a reference to one, or a
/// [`HostSource`] that holds the rows packed. With the feature `ndarray`, also an array view or a
/// reference to an array.
#[diagnostic::on_unimplemented(message = "`{Self}` is not host memory that holds `{T}`")]
pub trait ViewSource<T>: ReadableRows<T> {}

/// The destination of a strided download: a [`View`] of writable host memory or a mutable reference
/// to one, or a [`HostDestination`] that gets the rows packed. With the feature `ndarray`, also a
/// mutable array view or a mutable reference to an array.
#[diagnostic::on_unimplemented(message = "`{Self}` is not writable host memory that holds `{T}`")]
pub trait ViewDestination<T>: WritableRows<T> {}

pub trait OnDevice<T> {
    fn device(&self) -> DeviceRef;
}

pub trait ReadableRows<T> {
    fn rows(&self) -> Result<HostRef<'_>>;
}

pub trait WritableRows<T> {
    fn rows_mut(&mut self) -> Result<HostRef<'_>>;
}

#[derive(Clone, Copy)]
pub(super) struct Shape {
    /// In bytes.
    pub layout: Pitched,
    /// Whether it has only a length, and takes the other side's size.
    pub is_plain: bool,
}

impl Shape {
    #[inline]
    pub fn plain(bytes: usize) -> Self {
        Self { layout: Pitched::flat(bytes), is_plain: true }
    }

    #[inline]
    fn of<T, M>(view: &View<M>) -> Self {
        Self { layout: view.layout.scaled(size_of::<T>()), is_plain: false }
    }
}

pub struct DeviceRef {
    /// From the first row's start to the last one's end.
    pub(super) span: Span,
    pub(super) shape: Shape,
}

pub struct HostRef<'a> {
    pub(super) memory: HostMemory<'a>,
    pub(super) shape: Shape,
}

pub(super) enum HostMemory<'a> {
    /// The first row's start.
    Pageable(*mut u8),
    /// From the first row's start to the last one's end.
    Pinned(Region<'a>),
    /// It has strides of its own, so the shape gives only its size.
    #[cfg(feature = "ndarray")]
    Array(Strided),
}

impl<'a> HostRef<'a> {
    pub(crate) fn raw(start: *mut u8, size: [usize; 3], pitches: [usize; 2]) -> Result<Self> {
        let shape = Shape { layout: Pitched::new(size, pitches, 1)?, is_plain: false };
        Ok(Self { memory: HostMemory::Pageable(start), shape })
    }

    #[inline]
    pub(super) fn plain(start: *mut u8, bytes: usize) -> Self {
        Self { memory: HostMemory::Pageable(start), shape: Shape::plain(bytes) }
    }

    #[inline]
    fn of<T, Slice>(host: Host<'a, Slice>, raw: impl FnOnce(Slice) -> *mut [T]) -> Self {
        match host {
            Host::Pageable(values) => {
                let values = raw(values);
                Self::plain(values.cast(), values.len() * size_of::<T>())
            }
            Host::Pinned(region) => {
                Self { memory: HostMemory::Pinned(region), shape: Shape::plain(region.bytes) }
            }
        }
    }

    #[inline]
    pub(super) fn reading<T: 'a>(memory: &'a impl Readable<T>) -> Self {
        Self::of(memory.source(), |values| std::ptr::from_ref(values).cast_mut())
    }

    #[inline]
    pub(super) fn writing<T: 'a>(memory: &'a mut impl Writable<T>) -> Self {
        Self::of(memory.destination(), std::ptr::from_mut)
    }

    /// The view that has these bounds in this memory.
    #[inline]
    fn viewed<T>(mut self, bounds: Range<usize>, shape: Shape) -> Result<Self> {
        match &mut self.memory {
            HostMemory::Pageable(start) => {
                *start = start.wrapping_add(bounds.start * size_of::<T>())
            }
            HostMemory::Pinned(region) => *region = region.part::<T>(bounds)?,
            #[cfg(feature = "ndarray")]
            HostMemory::Array(_) => {}
        }
        Ok(Self { shape, ..self })
    }
}

impl<T: Element> DeviceView<T> for Buffer<T> {}
impl<T: Element> OnDevice<T> for Buffer<T> {
    #[inline]
    fn device(&self) -> DeviceRef {
        DeviceRef { span: self.span, shape: Shape::plain(self.span.bytes) }
    }
}

impl<T: Element> DeviceView<T> for View<Buffer<T>> {}
impl<T: Element> OnDevice<T> for View<Buffer<T>> {
    #[inline]
    fn device(&self) -> DeviceRef {
        DeviceRef { span: self.bounding_span(), shape: Shape::of::<T, _>(self) }
    }
}

impl<T, H: Handle + DeviceView<T>> DeviceView<T> for &Owned<H> {}
impl<T, H: Handle + OnDevice<T>> OnDevice<T> for &Owned<H> {
    #[inline]
    fn device(&self) -> DeviceRef {
        H::device(self)
    }
}

macro_rules! view_sources {
    ($($type:ty),*) => {$(
        impl<T: Element, M: HostSource<T>> ViewSource<T> for $type {}
        impl<T: Element, M: HostSource<T>> ReadableRows<T> for $type {
            #[inline]
            fn rows(&self) -> Result<HostRef<'_>> {
                HostRef::reading(&self.memory).viewed::<T>(self.bounds(), Shape::of::<T, M>(self))
            }
        }
    )*};
}
view_sources!(View<M>, &View<M>);

macro_rules! view_destinations {
    ($($type:ty),*) => {$(
        impl<T: Element, M: HostDestination<T>> ViewDestination<T> for $type {}
        impl<T: Element, M: HostDestination<T>> WritableRows<T> for $type {
            #[inline]
            fn rows_mut(&mut self) -> Result<HostRef<'_>> {
                let (bounds, shape) = (self.bounds(), Shape::of::<T, M>(self));
                HostRef::writing(&mut self.memory).viewed::<T>(bounds, shape)
            }
        }
    )*};
}
view_destinations!(View<M>, &mut View<M>);

macro_rules! packed_sources {
    ($($type:ty $(where $n:ident)?),*) => {$(
        impl<T: Element $(, const $n: usize)?> ViewSource<T> for $type {}
        impl<T: Element $(, const $n: usize)?> ReadableRows<T> for $type {
            #[inline]
            fn rows(&self) -> Result<HostRef<'_>> {
                Ok(HostRef::reading::<T>(self))
            }
        }
    )*};
}
packed_sources!(&[T], &mut [T], &[T; N] where N, &Vec<T>, &mut Vec<T>, &Box<[T]>);
packed_sources!(&Pinned<T>, &mut Pinned<T>, PinnedSlice<'_, T>, &PinnedSlice<'_, T>);
packed_sources!(PinnedSliceMut<'_, T>, &PinnedSliceMut<'_, T>);

macro_rules! packed_destinations {
    ($($type:ty $(where $n:ident)?),*) => {$(
        impl<T: Element $(, const $n: usize)?> ViewDestination<T> for $type {}
        impl<T: Element $(, const $n: usize)?> WritableRows<T> for $type {
            #[inline]
            fn rows_mut(&mut self) -> Result<HostRef<'_>> {
                Ok(HostRef::writing::<T>(self))
            }
        }
    )*};
}
packed_destinations!(&mut [T], &mut [T; N] where N, &mut Vec<T>, &mut Box<[T]>);
packed_destinations!(&mut Pinned<T>, PinnedSliceMut<'_, T>, &mut PinnedSliceMut<'_, T>);
