//! A large pageable copy, through a ring of pinned cells.
//!
//! The link is fastest with few large transfers on one stream, but one core's `memcpy` is several
//! times slower than the link. So the copy is cut twice: into pieces, each of which crosses the link
//! through one cell, and each piece into small units, which the threads take in order. Whoever takes
//! a piece's first unit waits for its cell, and whoever finishes its last queues the next transfer.

use super::staging::{Borrowed, Staging};
use crate::backend::Op;
use crate::driver::fence::Fence;
use crate::driver::queue::Queue;
use crate::host::bytes::{self, Bytes};
use crate::host::memcpy;
use crate::host::pages::{self, HUGE_PAGE};
use crate::{Error, Result};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

const MIN_PIECE: usize = 256 << 10;
/// A copy that is too small for whole chunks is cut into about this many pieces.
const PIECES: usize = 8;
const UNIT: usize = 128 << 10;
const BYTES_PER_THREAD: usize = 256 << 10;
/// More only compete with the link for memory, unless they have pages to fault in.
const MAX_DOWNLOAD_THREADS: usize = 8;
/// A download up to this size is left in the cache, for whoever asked for it.
const MAX_CACHED: usize = 2 << 20;

/// Where the host's side of a copy is.
#[derive(Clone, Copy)]
pub(super) enum Host<'a> {
    /// What to upload: parts with their offsets.
    From(&'a [(usize, Bytes<'a>)]),
    /// The address to download to.
    To(usize),
}

/// The counters hold a piece's number plus one.
#[repr(align(128))]
struct Cell {
    start: usize,
    fence: Fence,
    /// The last piece whose transfer was queued before the fence.
    queued: AtomicUsize,
    /// The piece that threads may work on.
    open: AtomicUsize,
    /// How many of its bytes they have done.
    copied: AtomicUsize,
}

struct Ring<'a> {
    queue: &'a Queue,
    host: Host<'a>,
    device: u64,
    /// The copy's bytes, counted from a multiple of `unit`.
    span: Range<usize>,
    /// Both are powers of two.
    piece: usize,
    unit: usize,
    cells: Vec<Cell>,
    next: AtomicUsize,
    failure: OnceLock<Error>,
}

impl Staging {
    pub fn borrow_ring(&self, host: Host<'_>, bytes: usize) -> Result<Option<Borrowed<'_>>> {
        let (filled, most) = (bytes.div_ceil(self.chunk), self.crew.size().clamp(3, 8));
        // A download that goes round the ring flushes the caches by itself.
        let cold = matches!(host, Host::To(_)) && bytes > MAX_CACHED && filled <= most;
        self.borrow(filled.min(most), cold)
    }

    /// Blocks until the bytes have arrived.
    ///
    /// # Safety
    /// Both sides are valid for `bytes`, and nothing else uses them in a way that conflicts.
    pub unsafe fn relay(
        &self,
        borrowed: &Borrowed<'_>,
        host: Host<'_>,
        device: u64,
        bytes: usize,
    ) -> Result<()> {
        let mut piece = (bytes / PIECES).next_power_of_two().max(MIN_PIECE).min(self.chunk);
        let (mut unit, mut skew) = (piece.min(UNIT), 0);
        let mut threads = bytes.div_ceil(BYTES_PER_THREAD.min(self.chunk));
        // Threads that fault in the same huge page each clear one, so here each gets whole pages.
        if let Host::To(address) = host
            && bytes >= 4 * HUGE_PAGE
            && !pages::is_resident(address + bytes / 2)
        {
            unit = HUGE_PAGE.min(self.chunk);
            (piece, skew) = (piece.max(unit), address % unit);
            threads = bytes.div_ceil(unit);
        } else if let Host::To(_) = host {
            threads = threads.min(MAX_DOWNLOAD_THREADS);
        }
        let starts = borrowed
            .chunks
            .iter()
            .flat_map(|chunk| (0..self.chunk).step_by(piece).map(|at| chunk.start() as usize + at));
        let cells = starts.take((skew + bytes).div_ceil(piece)).map(|start| {
            let (queued, open, copied) = Default::default();
            Ok(Cell { start, fence: Fence::new(&self.driver)?, queued, open, copied })
        });
        let (cells, span, (next, failure)) =
            (cells.collect::<Result<_>>()?, skew..skew + bytes, Default::default());

        self.on_own_queue(|queue| {
            let ring = Ring { queue, host, device, span, piece, unit, cells, next, failure };
            if let Host::To(_) = host {
                // SAFETY: the caller's promise; the cells are not in use yet.
                (0..ring.cells.len()).try_for_each(|piece| unsafe { ring.transfer(piece) })?;
            }
            // SAFETY: the caller's promise; the queue is drained before the cells go back.
            let serve = || _ = unsafe { ring.serve() }.map_err(|error| ring.failure.set(error));
            self.crew.run(threads, &serve);
            ring.failure.into_inner().map_or(Ok(()), Err)
        })
    }
}

impl Ring<'_> {
    /// The part of the copy in the `index`th stretch of `size` bytes.
    fn stretch(&self, index: usize, size: usize) -> Range<usize> {
        self.span.start.max(index * size)..self.span.end.min((index + 1) * size)
    }

    fn cell(&self, piece: usize) -> &Cell {
        &self.cells[piece % self.cells.len()]
    }

    /// Where a byte of the copy is in its cell.
    fn place(&self, at: usize) -> *mut u8 {
        (self.cell(at / self.piece).start + at % self.piece) as *mut u8
    }

    /// Takes units until none is left.
    ///
    /// # Safety
    /// As for `Staging::relay`.
    unsafe fn serve(&self) -> Result<()> {
        let (cells, upload) = (self.cells.len(), matches!(self.host, Host::From(_)));
        let copy =
            if upload || self.span.len() > MAX_CACHED { memcpy::streaming } else { memcpy::cached };
        loop {
            let unit = self.stretch(self.next.fetch_add(1, Ordering::Relaxed), self.unit);
            if unit.is_empty() {
                return Ok(());
            }
            let piece = unit.start / self.piece;
            let (cell, whole) = (self.cell(piece), self.stretch(piece, self.piece));
            // An upload waits for the cell's last piece to leave, and a download for its own to arrive.
            if let Some(awaited) = if upload { piece.checked_sub(cells) } else { Some(piece) } {
                if unit.start == whole.start {
                    self.await_count(&cell.queued, awaited + 1)?;
                    cell.fence.wait()?;
                    cell.open.store(piece + 1, Ordering::Release);
                }
                self.await_count(&cell.open, piece + 1)?;
            }

            let (staged, offset) = (self.place(unit.start), unit.start - self.span.start);
            // SAFETY: the cell is open for this piece, and only this thread has this unit of it.
            unsafe {
                match self.host {
                    Host::From(parts) => {
                        bytes::gather(parts, offset..offset + unit.len(), staged, copy)
                    }
                    Host::To(address) => copy((address + offset) as *mut u8, staged, unit.len()),
                }
            }
            if cell.copied.fetch_add(unit.len(), Ordering::AcqRel) + unit.len() == whole.len() {
                cell.copied.store(0, Ordering::Relaxed);
                // SAFETY: all of the piece's units are done, so no thread is in the cell.
                unsafe { self.transfer(if upload { piece } else { piece + cells }) }?;
            }
        }
    }

    /// Queues a piece's trip over the link, if there is such a piece.
    ///
    /// # Safety
    /// No thread is in its cell, or enters it before waiting for this transfer.
    unsafe fn transfer(&self, piece: usize) -> Result<()> {
        let range = self.stretch(piece, self.piece);
        if range.is_empty() {
            return Ok(());
        }
        let (staged, device, bytes) = (
            self.place(range.start),
            self.device + (range.start - self.span.start) as u64,
            range.len(),
        );
        let (op, awaited) = match self.host {
            Host::From(_) => {
                let reused = !self.stretch(piece + self.cells.len(), self.piece).is_empty();
                (Op::Upload { to: device, from: staged, bytes, pinned: true }, reused)
            }
            Host::To(_) => (Op::Download { to: staged, from: device, bytes }, true),
        };
        // SAFETY: the caller's promise; the piece lies inside the copy and fits its cell.
        unsafe { self.queue.enqueue(op) }?;
        if awaited {
            self.cell(piece).fence.record(self.queue)?;
            self.cell(piece).queued.store(piece + 1, Ordering::Release);
        }
        Ok(())
    }

    /// Spins, since the wait is for one piece at most, and gives way to threads that have no core.
    fn await_count(&self, counter: &AtomicUsize, count: usize) -> Result<()> {
        while counter.load(Ordering::Acquire) < count {
            if let Some(failure) = self.failure.get() {
                return Err(failure.clone());
            }
            std::thread::yield_now();
        }
        Ok(())
    }
}
