//! Handles to device memory.

use crate::types::pointer::copy_for_any;
use crate::types::shape::{Kind, Type};
use crate::{Element, Error, Keep, Keeper, Result};
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};

pub(crate) use super::span::{ALIGNMENT, GRANULE, SessionId, Span};

impl Span {
    /// Leaves out any part of an element at the end, since copies size host memory by the elements.
    #[inline]
    pub(crate) fn typed<T>(self) -> Buffer<T> {
        let bytes = self.bytes - self.bytes % element_size::<T>();
        Buffer { span: Self { bytes, ..self }, element: PhantomData }
    }
}

/// A small `Copy` handle to elements in device memory, which a [`Session`](crate::Session) owns.
///
/// Using it after its buffer was freed, or in another session, is an error. Dropping it frees
/// nothing: for that, [`own`](crate::Stream::own) it, or allocate in a [`scope`](crate::Stream::scope).
pub struct Buffer<T> {
    pub(crate) span: Span,
    element: PhantomData<fn() -> T>,
}

copy_for_any!(Buffer<T>);

impl<T: Element> Buffer<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.span.bytes / element_size::<T>()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.span.bytes == 0
    }

    /// A handle to part of the same memory. It dies with its buffer, and can't be freed or resized.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = resolve(range, self.len(), "the buffer")?;
        Ok(self.span.part(range.start * size_of::<T>()..range.end * size_of::<T>()).typed())
    }

    /// The same bytes as elements of another type, if their size and alignment allow it.
    pub fn cast<U: Element>(&self) -> Result<Buffer<U>> {
        let (size, align) = (element_size::<U>(), align_of::<U>());
        let (bytes, offset) = (self.span.bytes, self.span.offset + usize::from(self.span.skew));
        if bytes % size != 0 || offset % align != 0 {
            return Err(Error::BadCast {
                to: std::any::type_name::<U>(),
                bytes,
                offset,
                size,
                align,
            });
        }
        Ok(self.span.typed())
    }
}

impl Buffer<u8> {
    #[inline]
    pub(crate) fn to_bits(self) -> [u64; 6] {
        let span = &self.span;
        let fields = [span.session.0, span.key, span.serial, span.offset as u64, span.bytes as u64];
        let flags = u64::from(span.skew) << 1 | u64::from(span.owner);
        let [a, b, c, d, e] = fields;
        [a, b, c, d, e, checksum(&fields, flags) << 9 | flags]
    }

    #[inline]
    pub(crate) fn from_bits(bits: [u64; 6]) -> Result<Self> {
        let [session, key, serial, offset, bytes, seal] = bits;
        let span = Span {
            session: SessionId(session),
            key,
            serial,
            offset: offset as usize,
            bytes: bytes as usize,
            skew: (seal >> 1) as u8,
            owner: seal & 1 == 1,
        };
        let buffer = span.typed();
        // The checksum catches accidents. Safety rests on the registry, which checks every range.
        if buffer.to_bits()[5] != seal || (offset | bytes) >> 62 != 0 {
            return Err(Error::ForgedHandle);
        }
        Ok(buffer)
    }
}

#[inline]
fn checksum(fields: &[u64; 5], flags: u64) -> u64 {
    let folded = (0..)
        .zip(fields)
        .fold(!flags, |sum, (index, field)| sum ^ field.rotate_left(9 + 11 * index));
    folded.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 9
}

impl<T> Keep for Buffer<T> {
    fn keep(&self, keeper: &mut Keeper) {
        keeper.0.push(self.span);
    }
}

impl<T> PartialEq for Buffer<T> {
    fn eq(&self, other: &Self) -> bool {
        self.span == other.span
    }
}

impl<T> Eq for Buffer<T> {}

impl<T> std::hash::Hash for Buffer<T> {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.span.hash(state);
    }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Span { serial, session, .. } = self.span;
        write!(f, "Buffer(#{serial} of {session}, bytes {:?})", self.span.range())
    }
}

/// The size of `T`. Refuses, when the program is built, types that no buffer can hold.
#[inline]
pub(crate) const fn element_size<T>() -> usize {
    const { assert!(size_of::<T>() > 0, "an element can't be empty") };
    const { assert!(align_of::<T>() <= ALIGNMENT, "an element's alignment is at most 256") };
    size_of::<T>()
}

/// Turns any range into one that lies within `0..len`.
#[inline]
pub(crate) fn resolve(
    range: impl RangeBounds<usize>,
    len: usize,
    what: &str,
) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    if start > end || end > len {
        return Err(Error::OutOfBounds { what: what.into(), start, end, len });
    }
    Ok(start..end)
}

/// A handle to one allocation, which can be passed to a kernel, lent and freed:
/// a [`Buffer`], [`Rows`](crate::Rows), a [`Deep`](crate::Deep), an [`Arena`](crate::Arena), or a
/// reference to an [`Owned`](crate::Owned) one.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a handle to device memory",
    note = "an `Owned` is passed by reference"
)]
pub trait Handle: Spanned {
    /// What a kernel gets a pointer to.
    type Target: Element;
}

/// What a method takes in place of the handle `H`: that, or a reference to an
/// [`Owned<H>`](crate::Owned). Other crates can't implement it.
#[diagnostic::on_unimplemented(
    message = "expected `{H}`, found `{Self}`",
    label = "neither that handle nor a reference to an `Owned` one"
)]
pub trait AsHandle<H: Handle>: Spanned {
    /// The plain handle, which frees nothing.
    fn handle(self) -> H;
}

pub trait Spanned: Copy {
    /// The type of the parameter that it is passed to.
    const PARAMETER: &'static Type;

    fn span(&self) -> Span;

    /// Where in the span the kernel's pointer points.
    fn start(&self) -> usize {
        0
    }
}

impl<T: Element> Handle for Buffer<T> {
    type Target = T;
}

impl<T: Element> AsHandle<Self> for Buffer<T> {
    #[inline(always)]
    fn handle(self) -> Self {
        self
    }
}

impl<T: Element> Spanned for Buffer<T> {
    const PARAMETER: &'static Type = &T::TYPE.behind(Kind::Pointer);

    #[inline]
    fn span(&self) -> Span {
        self.span
    }
}
