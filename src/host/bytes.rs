//! Safe, untyped views of elements, which never read padding as a value.

use super::{memcpy, pages};
use crate::{Element, Result};
use std::marker::PhantomData;
use std::ops::Range;

/// Borrowed elements as bytes that can be copied but not looked at.
#[derive(Clone, Copy)]
pub(crate) struct Bytes<'a> {
    start: *const u8,
    len: usize,
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: it is a shared borrow of elements, which are `Sync`.
unsafe impl Sync for Bytes<'_> {}

impl<'a> Bytes<'a> {
    pub fn of<T: Element>(values: &'a [T]) -> Self {
        Self { start: values.as_ptr().cast(), len: size_of_val(values), borrow: PhantomData }
    }

    /// # Safety
    /// The range must be readable, and not be written, for `'a`.
    pub unsafe fn from_raw(start: *const u8, len: usize) -> Self {
        Self { start, len, borrow: PhantomData }
    }

    pub fn start(&self) -> *const u8 {
        self.start
    }

    pub fn len(&self) -> usize {
        self.len
    }
}

/// Copies what `parts` hold in `range` to `to`, with `copy`. Each part comes with its offset, in
/// rising order; gaps are left as they are.
///
/// # Safety
/// `to` must be writable for the range's length.
pub(crate) unsafe fn gather(
    parts: &[(usize, Bytes<'_>)],
    range: Range<usize>,
    to: *mut u8,
    copy: memcpy::Memcpy,
) {
    let first = parts.partition_point(|(offset, bytes)| offset + bytes.len <= range.start);
    for (offset, bytes) in parts[first..].iter().take_while(|(offset, _)| *offset < range.end) {
        let shared = range.start.max(*offset)..range.end.min(offset + bytes.len);
        if !shared.is_empty() {
            // SAFETY: `shared` lies inside both the part and the range.
            unsafe {
                copy(
                    to.add(shared.start - range.start),
                    bytes.start.add(shared.start - offset),
                    shared.len(),
                )
            };
        }
    }
}

/// Zeroes the padding in a range of the bytes of an array of `T`, which has been copied to `copy`.
/// Padding holds whatever was in that memory before, which must not reach a file or another user.
///
/// # Safety
/// `copy` must be writable for the range's length.
#[inline]
pub(crate) unsafe fn clear_padding<T: Element>(range: Range<usize>, copy: *mut u8) {
    if !T::HAS_PADDING {
        return;
    }
    for element in range.start / size_of::<T>()..range.end.div_ceil(size_of::<T>()) {
        T::padding(element * size_of::<T>(), &mut |gap| {
            let gap = gap.start.max(range.start)..gap.end.min(range.end);
            if !gap.is_empty() {
                // SAFETY: the gap lies inside the range.
                unsafe { copy.add(gap.start - range.start).write_bytes(0, gap.len()) };
            }
        });
    }
}

crate::element! {
    /// Storage that is aligned for every element.
    #[repr(align(256))]
    pub(crate) struct Line { bytes: [u8; 256] }
}

/// Initialised bytes that can be viewed as any element.
#[derive(Default)]
pub(crate) struct Blob(pub Vec<Line>);

impl Blob {
    pub fn zeroed(bytes: usize) -> Result<Self> {
        let lines = bytes.div_ceil(size_of::<Line>());
        let mut blob = pages::reserve(lines)?;
        blob.resize(lines, Line { bytes: [0; 256] });
        Ok(Self(blob))
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: lines are plain bytes without padding.
        unsafe {
            std::slice::from_raw_parts_mut(self.0.as_mut_ptr().cast(), size_of_val(&self.0[..]))
        }
    }

    /// Stores `values` at `offset`, growing as needed.
    pub fn write(&mut self, offset: usize, values: Bytes<'_>) {
        let lines = (offset + values.len).div_ceil(size_of::<Line>());
        self.0.resize(lines.max(self.0.len()), Line { bytes: [0; 256] });
        // SAFETY: the blob was just grown to hold them, and the copy leaves them initialised.
        unsafe {
            memcpy::cached(self.bytes_mut()[offset..].as_mut_ptr(), values.start, values.len)
        };
    }

    /// Like `write`, with zeros for the elements' padding.
    pub fn write_elements<T: Element>(&mut self, offset: usize, values: &[T]) {
        self.write(offset, Bytes::of(values));
        // SAFETY: the blob was just grown to hold them.
        unsafe {
            clear_padding::<T>(0..size_of_val(values), self.bytes_mut()[offset..].as_mut_ptr())
        };
    }

    /// `len` elements at `offset`, if they are inside and aligned.
    pub fn view<T: Element>(&self, offset: usize, len: usize) -> Option<&[T]> {
        let end = len.checked_mul(size_of::<T>())?.checked_add(offset)?;
        let start = self.0.as_ptr().cast::<u8>().wrapping_add(offset).cast::<T>();
        // SAFETY: the range is inside, aligned and initialised, and elements accept any bits.
        (end <= size_of_val(&self.0[..]) && start.is_aligned())
            .then(|| unsafe { std::slice::from_raw_parts(start, len) })
    }
}

/// The element whose bits are all zero.
pub(crate) fn zeroed<T: Element>() -> T {
    // SAFETY: elements accept any bits.
    unsafe { std::mem::zeroed() }
}
