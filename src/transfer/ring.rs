//! A ring of pinned chunks, as the threads of one large copy share it.
//!
//! One core's `memcpy` is several times slower than the link. So the copy is cut into *units*, which
//! take turns in the ring's *places*, and each unit into *shares*. Any thread takes the next share, and
//! moves it between the caller's memory and the ring. No helper talks to the driver or waits with a
//! share in hand: [`Lead`](super::lead) lets threads into a place only when the link is done with it.
//!
//! The link reads memory in order, and one core's cache serves it at a fraction of its speed. So in a
//! unit with n shares, each share is every n-th stripe, and the link always reads from several caches.

use super::staging::Borrowed;
use crate::host::crew::Step;
use crate::host::io::Stop;
use crate::types::lock::{Lock, Rank};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Up,
    Down,
}

const STRIPE: usize = 8 << 10;

/// How a copy is cut into units.
#[derive(Clone, Copy)]
pub(super) struct Units {
    /// The size of a unit, which is at most that of a chunk.
    pub bytes: usize,
    pub shares: usize,
}

/// Moves a range of the copy's bytes between the caller's memory and the given address in the ring.
/// The address is valid for the range's length, and no other thread touches either side meanwhile.
pub(super) type ShareMover<'a> = &'a (dyn Fn(Range<usize>, *mut u8) -> Option<Stop> + Sync);

/// An atomic on cache lines of its own, so that updating it does not slow down its neighbours.
#[repr(align(128))]
struct Counter(AtomicUsize);

/// Positions and sizes are in units, unless they are called bytes.
pub(super) struct Ring<'a> {
    pub direction: Direction,
    pub unit_bytes: usize,
    pub shares: usize,
    chunks: &'a Borrowed<'a>,
    per_chunk: usize,
    /// For each place, how many shares have been moved into or out of it, over all of its turns.
    moved: Vec<AtomicUsize>,
    /// How many shares have been taken, and the first unit whose shares may not be taken yet.
    next: Counter,
    limit: Counter,
    /// The copy's size in bytes, or the position of the earliest [`Stop`] once a read has failed.
    end: Counter,
    stop: Lock<Option<Stop>>,
}

impl<'a> Ring<'a> {
    pub fn new(
        chunks: &'a Borrowed<'a>,
        direction: Direction,
        bytes: usize,
        Units { bytes: unit_bytes, shares }: Units,
    ) -> Self {
        let per_chunk = chunks.chunk_bytes() / unit_bytes;
        let places = bytes.div_ceil(unit_bytes).min(chunks.count() * per_chunk);
        Self {
            direction,
            unit_bytes,
            shares,
            chunks,
            per_chunk,
            moved: std::iter::repeat_with(AtomicUsize::default).take(places).collect(),
            next: Counter(0.into()),
            limit: Counter(if direction == Direction::Up { places } else { 0 }.into()),
            end: Counter(bytes.into()),
            stop: Lock::new(Rank::RingStop, None),
        }
    }

    pub fn places(&self) -> usize {
        self.moved.len()
    }

    /// How many units the copy has. A [`Stop`] lowers this before the unit that failed counts as moved.
    pub fn units(&self) -> usize {
        self.end.0.load(Ordering::Relaxed).div_ceil(self.unit_bytes)
    }

    pub fn bytes_of(&self, units: Range<usize>) -> Range<usize> {
        let end = self.end.0.load(Ordering::Relaxed);
        let offset = |unit: usize| (unit * self.unit_bytes).min(end);
        offset(units.start)..offset(units.end)
    }

    /// Where a unit starts in the ring.
    pub fn staged(&self, unit: usize) -> *mut u8 {
        let place = unit % self.places();
        let chunk = self.chunks.start(place / self.per_chunk);
        chunk.wrapping_add(place % self.per_chunk * self.unit_bytes)
    }

    /// How many units from this one on lie side by side in the ring.
    pub fn run_from(&self, unit: usize) -> usize {
        let place = unit % self.places();
        (self.per_chunk - place % self.per_chunk).min(self.places() - place)
    }

    pub fn is_moved(&self, unit: usize) -> bool {
        self.moved[unit % self.places()].load(Ordering::Acquire)
            >= (unit / self.places() + 1) * self.shares
    }

    pub fn taken(&self) -> usize {
        self.next.0.load(Ordering::Relaxed) / self.shares
    }

    pub fn limit(&self) -> usize {
        self.limit.0.load(Ordering::Relaxed)
    }

    /// Lets threads take the units before `limit`.
    ///
    /// # Safety
    /// The link is done with those units' places, and so is every earlier unit that had one of them.
    pub unsafe fn open(&self, limit: usize) {
        self.limit.0.store(limit, Ordering::Release);
    }

    /// Takes a share, if there is one, and moves it.
    pub fn step(&self, mover: ShareMover<'_>) -> Step {
        let units = self.units();
        let limit = self.limit.0.load(Ordering::Acquire).min(units);
        let take = |next| (next < limit * self.shares).then_some(next + 1);
        let taken = self.next.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take);
        let (unit, share) = match taken {
            Ok(next) => (next / self.shares, next % self.shares),
            Err(next) if next >= units * self.shares => return Step::NoneLeft,
            Err(_) => return Step::NotYet,
        };
        let (Range { start, end }, staged) = (self.bytes_of(unit..unit + 1), self.staged(unit));
        let stripe = if self.shares == 1 { self.unit_bytes } else { STRIPE };
        let mut stripes = (start + share * stripe..end).step_by(self.shares * stripe);
        let move_stripe = |at| mover(at..end.min(at + stripe), staged.wrapping_add(at - start));
        if let Some(stop) = stripes.find_map(move_stripe) {
            let mut earliest = self.stop.lock();
            if stop.at < self.end.0.fetch_min(stop.at, Ordering::Relaxed) {
                *earliest = Some(stop);
            }
        }
        self.moved[unit % self.places()].fetch_add(1, Ordering::Release);
        Step::Done
    }

    pub fn into_stop(self) -> Option<Stop> {
        self.stop.lock().take()
    }
}
