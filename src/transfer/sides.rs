//! The two sides of a pageable copy. However their bytes lie, both count them as if packed, from 0.

use crate::backend::{Direction, Op};
use crate::host::bytes::{self, Bytes};
use crate::host::memcpy::{self, Memcpy};
use crate::host::strided::Strided;
use crate::types::pitched::{Pitched, PitchedCopy};
use crate::{Element, Result};
use std::marker::PhantomData;
use std::ops::Range;

/// The host's side of an upload. Several threads read it at once.
pub(crate) trait Source: Sync {
    /// Where the bytes start, if they are in one stretch.
    fn flat(&self) -> Option<*const u8> {
        None
    }

    /// Packs a range of the bytes at `staged`. `copy` is the best way to write there.
    ///
    /// # Safety
    /// The range is inside the copy, and `staged` is writable for its length.
    unsafe fn fill(&self, range: Range<usize>, staged: *mut u8, copy: Memcpy);
}

/// Packed bytes on the host, and which way they go.
#[derive(Clone, Copy)]
pub(crate) enum Packed {
    From { start: *const u8, pinned: bool },
    To(*mut u8),
}

/// The device's side: rows at an address. A flat copy has one row.
pub(crate) struct DeviceSide {
    address: u64,
    layout: Pitched,
}

impl DeviceSide {
    #[inline]
    pub fn new(address: u64, layout: Pitched) -> Self {
        Self { address, layout: if layout.is_flat() { layout } else { layout.simplified() } }
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.layout.len()
    }

    /// The length of a row, unless the bytes are in one stretch.
    #[inline]
    pub fn row_bytes(&self) -> Option<usize> {
        (!self.layout.is_flat()).then_some(self.layout.size[0])
    }

    /// Gives `queue` the operations that move a range of the bytes, which lie packed at `host`.
    #[inline(always)]
    pub fn cut(
        &self,
        range: Range<usize>,
        host: Packed,
        mut queue: impl FnMut(Op<'_>) -> Result<()>,
    ) -> Result<()> {
        let first = range.start;
        if self.layout.is_flat() && !range.is_empty() {
            return self.queue_box(first, Pitched::flat(range.len()), host, 0, &mut queue);
        }
        self.layout.boxes(range).try_for_each(|(start, offset, rows)| {
            self.queue_box(offset, rows, host, start - first, &mut queue)
        })
    }

    /// Queues the move of the rows at `offset`, which lie packed `skipped` bytes into `host`.
    #[inline(always)]
    fn queue_box(
        &self,
        offset: usize,
        rows: Pitched,
        host: Packed,
        skipped: usize,
        queue: &mut impl FnMut(Op<'_>) -> Result<()>,
    ) -> Result<()> {
        let (device, packed) = (self.address + offset as u64, Pitched::packed(rows.size));
        match host {
            Packed::From { start, pinned } => {
                let (copy, up) = (PitchedCopy::new(rows, packed), Direction::Up { pinned });
                queue(Op::copy(device, start as u64 + skipped as u64, &copy, up))
            }
            Packed::To(start) => {
                let copy = PitchedCopy::new(packed, rows);
                queue(Op::copy(start as u64 + skipped as u64, device, &copy, Direction::Down))
            }
        }
    }
}

impl Source for Bytes<'_> {
    fn flat(&self) -> Option<*const u8> {
        Some(self.start())
    }

    unsafe fn fill(&self, range: Range<usize>, staged: *mut u8, copy: Memcpy) {
        // SAFETY: the caller's promise.
        unsafe { copy(staged, self.start().add(range.start), range.len()) }
    }
}

/// A source whose first `bytes` are elements of `T`, with zeros in place of their padding.
pub(crate) struct Unpadded<'a, T> {
    source: &'a dyn Source,
    bytes: usize,
    element: PhantomData<T>,
}

impl<'a, T> Unpadded<'a, T> {
    pub fn new(source: &'a dyn Source, bytes: usize) -> Self {
        Self { source, bytes, element: PhantomData }
    }
}

impl<T: Element> Source for Unpadded<'_, T> {
    fn flat(&self) -> Option<*const u8> {
        self.source.flat().filter(|_| !T::HAS_PADDING)
    }

    unsafe fn fill(&self, range: Range<usize>, staged: *mut u8, copy: Memcpy) {
        // SAFETY: the caller's promise.
        unsafe {
            self.source.fill(
                range.clone(),
                staged,
                if T::HAS_PADDING { memcpy::cached } else { copy },
            );
            bytes::clear_padding::<T>(range.start..range.end.min(self.bytes), staged);
        }
    }
}

/// Stretches with their offsets, in rising order. What is uploaded between them is unspecified.
pub(crate) struct Parts<'a>(pub &'a [(usize, Bytes<'a>)]);

impl Source for Parts<'_> {
    unsafe fn fill(&self, range: Range<usize>, staged: *mut u8, copy: Memcpy) {
        // SAFETY: the caller's promise.
        unsafe { bytes::gather(self.0, range, staged, copy) }
    }
}

impl Source for Strided {
    fn flat(&self) -> Option<*const u8> {
        self.as_flat().map(<*mut u8>::cast_const)
    }

    unsafe fn fill(&self, range: Range<usize>, staged: *mut u8, copy: Memcpy) {
        // SAFETY: the caller's promise.
        unsafe { self.gather(range, staged, copy) }
    }
}

/// Gives the sink what the rows have in a stretch of their extent, which is in host memory at `from`.
///
/// # Safety
/// The stretch is readable, and the sink is writable for as many bytes as the rows have.
pub(crate) unsafe fn drain_rows(
    layout: Pitched,
    stretch: Range<usize>,
    from: *const u8,
    sink: &Strided,
) {
    if layout.is_empty() {
        return;
    }
    let packed = layout.len_before(stretch.start)..layout.len_before(stretch.end);
    for (start, offset, part) in layout.boxes(packed) {
        let width = part.size[0];
        for (start, row) in (start..).step_by(width).zip(part.rows()) {
            // SAFETY: the caller's promise; these bytes of the row are inside the stretch.
            unsafe {
                sink.scatter(
                    start..start + width,
                    from.add(offset + row - stretch.start),
                    memcpy::cached,
                )
            };
        }
    }
}
