//! The two sides of a pageable copy. However their bytes lie, both count them as if packed, from 0.

use crate::Result;
use crate::backend::Op;
use crate::host::bytes::{self, Bytes};
use crate::host::memcpy::Memcpy;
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

/// The host's side of a download. Several threads write it at once.
pub(crate) trait Sink: Sync {
    /// Where the bytes start, if they are in one stretch.
    fn flat(&self) -> Option<*mut u8> {
        None
    }

    /// Puts a range of the bytes, which are packed at `staged`, in their places.
    ///
    /// # Safety
    /// The range is inside the copy and no other thread has any of it. `staged` is readable for its
    /// length.
    unsafe fn drain(&self, range: Range<usize>, staged: *const u8, copy: Memcpy);
}

/// Packed bytes on the host, and which way they go.
#[derive(Clone, Copy)]
pub(crate) enum Packed {
    From { start: *const u8, pinned: bool },
    To(*mut u8),
}

pub(crate) trait DeviceSide {
    fn bytes(&self) -> usize;

    /// The length of a row, unless the bytes are in one stretch.
    fn row_bytes(&self) -> Option<usize> {
        None
    }

    /// Gives `queue` the operations that move a range of the bytes, which starts at `host`.
    fn cut(
        &self,
        range: Range<usize>,
        host: Packed,
        queue: &mut dyn FnMut(Op<'_>) -> Result<()>,
    ) -> Result<()>;
}

/// One stretch of device memory.
pub(crate) struct Flat {
    pub address: u64,
    pub bytes: usize,
}

impl DeviceSide for Flat {
    fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    fn cut(
        &self,
        range: Range<usize>,
        host: Packed,
        queue: &mut dyn FnMut(Op<'_>) -> Result<()>,
    ) -> Result<()> {
        let (address, bytes) = (self.address + range.start as u64, range.len());
        queue(match host {
            Packed::From { start, pinned } => {
                Op::Upload { to: address, from: start, bytes, pinned }
            }
            Packed::To(start) => Op::Download { to: start, from: address, bytes },
        })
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

/// Stretches with their offsets, in rising order. What is uploaded between them is unspecified.
pub(crate) struct Parts<'a>(pub &'a [(usize, Bytes<'a>)]);

impl Source for Parts<'_> {
    unsafe fn fill(&self, range: Range<usize>, staged: *mut u8, copy: Memcpy) {
        // SAFETY: the caller's promise.
        unsafe { bytes::gather(self.0, range, staged, copy) }
    }
}

/// The start of one stretch of host memory.
pub(crate) struct Landing(pub *mut u8);

// SAFETY: it is written only through `drain`, whose callers keep their ranges apart.
unsafe impl Sync for Landing {}

impl Sink for Landing {
    fn flat(&self) -> Option<*mut u8> {
        Some(self.0)
    }

    unsafe fn drain(&self, range: Range<usize>, staged: *const u8, copy: Memcpy) {
        // SAFETY: the caller's promise.
        unsafe { copy(self.0.add(range.start), staged, range.len()) }
    }
}
