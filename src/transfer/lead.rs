//! The calling thread's part in a copy through the [`Ring`]. It queues consecutive units for the
//! link as one transfer, called a piece, and moves shares like a helper in between.
//!
//! The link is idle until an upload's first piece is filled, and the threads are idle until a download's
//! first piece arrives, so pieces start small and grow. Each piece costs a few microseconds, and nothing
//! overlaps the last one, so they stop growing at the geometric mean of the copy's size and `PIECE_COST`.
//!
//! Bytes that the link has just written are still in the cache. To read them from there, a download
//! is queued only `AHEAD_PER_THREAD` bytes ahead for each thread that is seen to be working.

use super::ring::{Direction, Ring, ShareMover};
use super::sides::{DeviceSide, Packed};
use crate::Result;
use crate::backend::Op;
use crate::driver::fence::Fence;
use crate::driver::queue::Queue;
use crate::host::crew::{Idle, Step};
use std::collections::VecDeque;

/// The first piece's size in bytes. A download's is larger, since the link fills it quicker than threads.
const FIRST_UP: usize = 128 << 10;
const FIRST_DOWN: usize = 512 << 10;
/// The bytes that the link could move in the time that one more piece costs, as measured.
const PIECE_COST: usize = 1 << 20;
const AHEAD_PER_THREAD: usize = 2 << 20;
/// The working threads are counted anew after this many shares.
const COUNTED_SHARES: usize = 32;

/// Positions and sizes are in units.
pub(super) struct Lead<'a> {
    ring: &'a Ring<'a>,
    queue: &'a Queue,
    device: &'a DeviceSide,
    max_piece: usize,
    /// How far a download may be queued past `moved`.
    ahead: usize,
    /// The first unit that the threads have not finished, and the first that is not queued for the link.
    moved: usize,
    queued: usize,
    /// How many shares the caller has moved.
    own: usize,
    /// `moved` and `own` when the threads were last counted.
    counted: (usize, usize),
    /// For each piece that threads wait for: a fence behind it, and the ring's limit once it arrives.
    awaited: VecDeque<(Fence, usize)>,
}

impl<'a> Lead<'a> {
    /// `threads` is the number of working threads to assume until they have been counted.
    pub fn new(
        ring: &'a Ring<'a>,
        queue: &'a Queue,
        device: &'a DeviceSide,
        threads: usize,
    ) -> Self {
        let max_piece = device.bytes().saturating_mul(PIECE_COST).isqrt() / ring.unit_bytes;
        Self {
            ring,
            queue,
            device,
            max_piece: max_piece.clamp(1, ring.places().div_ceil(2)),
            ahead: ahead(ring, threads),
            moved: 0,
            queued: 0,
            counted: (0, 0),
            own: 0,
            awaited: VecDeque::new(),
        }
    }

    /// Returns when the last piece is queued and the last unit moved.
    ///
    /// # Safety
    /// Nothing else uses the device's side in a way that conflicts, and the ring's chunks stay
    /// borrowed, until the queue is drained.
    pub unsafe fn run(&mut self, mover: ShareMover<'_>) -> Result<()> {
        let (ring, mut idle) = (self.ring, Idle::default());
        loop {
            while ring.is_moved(self.moved) {
                self.moved += 1;
            }
            let units = ring.units();
            if self.moved.min(self.queued) >= units {
                return Ok(());
            }
            self.count_threads();
            let piece = self.next_piece(units);
            if let Some(end) = piece {
                // SAFETY: the caller's promise, and the piece is due.
                unsafe { self.queue_piece(end) }?;
            }
            // With no share to take and none in a helper's hands, only the link can move things on.
            let must_wait = piece.is_none() && self.moved == ring.limit();
            if self.open_arrived(must_wait)? || piece.is_some() {
                idle = Idle::default();
            } else if ring.step(mover) == Step::Done {
                self.own += 1;
                idle = Idle::default();
            } else {
                idle.wait();
            }
        }
    }

    /// How many threads have worked on the copy.
    pub fn threads(&self) -> usize {
        self.threads_since((0, 0))
    }

    /// Estimates how many threads worked since that count: all shares moved, divided by the caller's own.
    fn threads_since(&self, (moved, own): (usize, usize)) -> usize {
        ((self.moved - moved) * self.ring.shares).div_ceil((self.own - own).max(1))
    }

    fn count_threads(&mut self) {
        if (self.moved - self.counted.0) * self.ring.shares >= COUNTED_SHARES {
            self.ahead = ahead(self.ring, self.threads_since(self.counted));
            self.counted = (self.moved, self.own);
        }
    }

    /// The end of the piece to queue now, if one is due.
    fn next_piece(&self, units: usize) -> Option<usize> {
        let Self { ring, queued, .. } = *self;
        let last = units.min(queued + ring.run_from(queued));
        let left = units.checked_sub(queued).filter(|&left| left > 0)?;
        let first = if ring.direction == Direction::Up { FIRST_UP } else { FIRST_DOWN };
        let first = first.div_ceil(ring.unit_bytes).min(units.div_ceil(3));
        let end_after = |size: usize| last.min(queued + size.max(first).min(self.max_piece));
        match ring.direction {
            Direction::Up => (self.moved >= end_after(queued)).then_some(self.moved.min(last)),
            Direction::Down => {
                let end = end_after((3 * queued).min(left * 2 / 3).min(self.ahead / 2));
                (self.moved == queued || self.moved + self.ahead >= end).then_some(end)
            }
        }
    }

    /// # Safety
    /// As for `run`, and the piece is due.
    unsafe fn queue_piece(&mut self, end: usize) -> Result<()> {
        let (ring, first) = (self.ring, std::mem::replace(&mut self.queued, end));
        let (packed, new_limit) = match ring.direction {
            Direction::Up => {
                let is_reused = first + ring.places() < ring.units();
                let packed = Packed::From { start: ring.staged(first), pinned: true };
                (packed, is_reused.then_some(end + ring.places()))
            }
            Direction::Down => (Packed::To(ring.staged(first)), Some(end)),
        };
        // SAFETY: the piece lies inside the copy and in one chunk, and no thread may take a unit in
        // its place until the fence is reached.
        let mut enqueue = |op: Op<'_>| unsafe { self.queue.enqueue(op) };
        self.device.cut(ring.bytes_of(first..end), packed, &mut enqueue)?;
        if let Some(new_limit) = new_limit {
            self.awaited.push_back((Fence::behind(self.queue)?, new_limit));
        }
        Ok(())
    }

    /// Raises the ring's limit if the oldest awaited piece has arrived, and returns whether it did.
    /// Unless `must_wait`, the driver is asked only when the threads are about to run out of shares.
    fn open_arrived(&mut self, must_wait: bool) -> Result<bool> {
        let Some((fence, new_limit)) = self.awaited.front() else { return Ok(false) };
        if must_wait {
            fence.wait()?;
        } else if self.ring.limit() - self.ring.taken() > 2 * self.max_piece
            || !fence.is_reached()?
        {
            return Ok(false);
        }
        // SAFETY: the link is done with the piece, which was queued after its places were free.
        unsafe { self.ring.open(*new_limit) };
        self.awaited.pop_front();
        Ok(true)
    }
}

fn ahead(ring: &Ring<'_>, threads: usize) -> usize {
    (threads * AHEAD_PER_THREAD / ring.unit_bytes).min(ring.places())
}
