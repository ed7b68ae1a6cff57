//! Where a table's entries keep their row's pointer and length.

use crate::host::bytes::zeroed;
use crate::types::handle::{Span, element_size};
use crate::types::pointer::copy_for_any;
use crate::types::shape::Kind;
use crate::{AsHandle, DevicePtr, Element, Error, Handle, HeapPtr, Integer, Result};
use std::fmt;
use std::marker::PhantomData;

/// An integer's size and sign.
#[derive(Debug, Clone, Copy)]
pub(super) struct Width {
    pub size: usize,
    signed: bool,
}

impl Width {
    pub fn of<I: Integer>() -> Self {
        Self { size: size_of::<I>(), signed: I::TYPE.shape().kind == Kind::Signed }
    }

    /// The form that the kernels take: the size in bytes, negated for a signed integer.
    pub fn kind(self) -> i32 {
        if self.signed { -(self.size as i32) } else { self.size as i32 }
    }

    pub fn max(self) -> u64 {
        u64::MAX >> (64 - 8 * self.size + usize::from(self.signed))
    }

    pub fn read(self, bytes: &[u8]) -> i128 {
        let bits =
            bytes[..self.size].iter().rev().fold(0, |bits, &byte| bits << 8 | i128::from(byte));
        if bits > self.max().into() { bits - (1 << (8 * self.size)) } else { bits }
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Length {
    Unknown,
    /// The length is a field at this offset in the entry.
    Field(usize, Width),
    Constant(usize),
    Buffer(Span, Width),
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Format {
    /// The size of one value. It is `T`'s, except for rows of bytes that stand for another type.
    pub unit: usize,
    /// The size of one entry.
    pub stride: usize,
    pub pointer: usize,
    pub length: Length,
}

impl Format {
    /// The format of a table of bare pointers: a `T**`.
    pub fn pointers(unit: usize) -> Self {
        Self { unit, stride: 8, pointer: 0, length: Length::Unknown }
    }

    pub fn field(&self) -> Option<(usize, Width)> {
        if let Length::Field(offset, width) = self.length { Some((offset, width)) } else { None }
    }

    /// Refuses a format that no struct can have.
    pub fn validate(self) -> Result<Self> {
        let Self { unit, stride, pointer, .. } = self;
        let inside = |offset: usize, size: usize| offset.is_multiple_of(size) && offset < stride;
        let reason = match self.field() {
            _ if !(1..1 << 32).contains(&unit) => format!("an element can't have {unit} bytes"),
            _ if !(1..1 << 32).contains(&stride) || !stride.is_multiple_of(8) => {
                format!("a struct with a pointer can't have {stride} bytes")
            }
            _ if !inside(pointer, 8) => {
                format!("the pointer is not an aligned field of the {stride}-byte struct")
            }
            Some((offset, width)) if !inside(offset, width.size) || offset / 8 == pointer / 8 => {
                format!("the length is not an aligned field of its own in the {stride}-byte struct")
            }
            _ => return Ok(self),
        };
        Err(Error::invalid("row layout", reason))
    }
}

/// Says which field of a struct `E` points to a row, and where the row's length is. `P` is the
/// field's type: a [`DevicePtr`] for [`Rows`](crate::Rows), or a [`HeapPtr`] to
/// [`collect`](crate::Stream::collect).
///
/// ```
/// use devsession::{DevicePtr, RowLayout, element};
///
/// element! { struct Row { values: DevicePtr<f32>, len: i32 } }
/// let layout = RowLayout::new(|row: &Row| &row.values).length_field(|row| &row.len);
/// ```
pub struct RowLayout<P, E>(pub(super) Format, PhantomData<fn() -> (P, E)>);

copy_for_any!(RowLayout<P, E>);

/// The two pointer types that can lead to a row.
pub trait RowPointer: Element {
    const UNIT: usize;
}

impl<T: Element> RowPointer for DevicePtr<T> {
    const UNIT: usize = element_size::<T>();
}

impl<T: Element> RowPointer for HeapPtr<T> {
    const UNIT: usize = element_size::<T>();
}

/// The offset of the field that `select` picks. It lies outside the struct if `select` returns no field.
fn offset_of<E: Element, F>(select: impl FnOnce(&E) -> &F) -> usize {
    let entry = zeroed::<E>();
    (std::ptr::from_ref(select(&entry)) as usize).wrapping_sub(&raw const entry as usize)
}

impl<P: RowPointer, E: Element> RowLayout<P, E> {
    /// `pointer` picks the field. For a table of bare pointers, it is `|pointer| pointer`.
    pub fn new(pointer: impl FnOnce(&E) -> &P) -> Self {
        Self::from_sizes(P::UNIT, element_size::<E>(), offset_of(pointer))
    }

    /// Each row's length is in the integer field that `length` picks.
    #[must_use]
    pub fn length_field<I: Integer>(self, length: impl FnOnce(&E) -> &I) -> Self {
        self.length_at::<I>(offset_of(length))
    }
}

impl<P, E> RowLayout<P, E> {
    pub(crate) fn from_sizes(unit: usize, stride: usize, pointer: usize) -> Self {
        Self(Format { unit, stride, pointer, length: Length::Unknown }, PhantomData)
    }

    pub(crate) fn length_at<I: Integer>(self, offset: usize) -> Self {
        self.with(Length::Field(offset, Width::of::<I>()))
    }

    fn with(self, length: Length) -> Self {
        Self(Format { length, ..self.0 }, PhantomData)
    }
}

impl<T, E> RowLayout<DevicePtr<T>, E> {
    /// The same layout, for rows from a kernel's `malloc`. A [generated](crate::include_kernels) struct
    /// needs this, since all of its pointers are `DevicePtr`s.
    pub fn in_heap(self) -> RowLayout<HeapPtr<T>, E> {
        RowLayout(self.0, PhantomData)
    }
}

impl<T, E> RowLayout<HeapPtr<T>, E> {
    /// Every row has this length.
    #[must_use]
    pub fn constant_length(self, length: usize) -> Self {
        self.with(Length::Constant(length))
    }

    /// The lengths are in a buffer of their own, one for each row.
    #[must_use]
    pub fn lengths<I: Integer>(self, lengths: impl AsHandle<I>) -> Self {
        self.with(Length::Buffer(Handle::of(lengths).span, Width::of::<I>()))
    }
}

impl<P, E> fmt::Debug for RowLayout<P, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RowLayout").field(&self.0).finish()
    }
}
