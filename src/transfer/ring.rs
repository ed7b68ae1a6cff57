//! A ring of pinned chunks, as the threads of one large copy share it.
//!
//! One core's `memcpy` is several times slower than the link. So the copy is cut into small units,
//! which any thread takes in order and moves between the host's side and the unit's place in the ring.
//! No helper talks to the driver or waits with a unit in hand: [`Lead`](super::lead) opens places to
//! them when the link is done there.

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

/// Moves a range of the copy's bytes between the host's side and the memory that it is given. That
/// is valid for as many, and nothing else touches either meanwhile.
pub(super) type Mover<'a> = &'a (dyn Fn(Range<usize>, *mut u8) -> Option<Stop> + Sync);

/// Apart from its neighbours in the cache.
#[repr(align(128))]
struct Counter(AtomicUsize);

/// Positions and sizes are in units, unless they are called bytes.
pub(super) struct Ring<'a> {
    pub direction: Direction,
    pub unit_bytes: usize,
    chunks: &'a Borrowed<'a>,
    per_chunk: usize,
    /// For each place, one more than the last unit that was moved there or from there.
    moved: Vec<AtomicUsize>,
    /// The next unit that no thread has taken, and the first that none may take yet.
    next: Counter,
    limit: Counter,
    /// The copy's size in bytes, which the earliest stop cuts short.
    end: Counter,
    stop: Lock<Option<Stop>>,
}

impl<'a> Ring<'a> {
    /// A unit is at most a chunk.
    pub fn new(
        chunks: &'a Borrowed<'a>,
        direction: Direction,
        bytes: usize,
        unit_bytes: usize,
    ) -> Self {
        let per_chunk = chunks.chunk_bytes() / unit_bytes;
        let places = bytes.div_ceil(unit_bytes).min(chunks.count() * per_chunk);
        Self {
            direction,
            unit_bytes,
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

    /// How many there are. A stop shows here before its unit counts as moved.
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
        self.moved[unit % self.places()].load(Ordering::Acquire) > unit
    }

    pub fn taken(&self) -> usize {
        self.next.0.load(Ordering::Relaxed)
    }

    pub fn limit(&self) -> usize {
        self.limit.0.load(Ordering::Relaxed)
    }

    /// Lets threads take the units before `limit`.
    ///
    /// # Safety
    /// The link is done with their places, and so is each earlier unit that had one of those.
    pub unsafe fn open(&self, limit: usize) {
        self.limit.0.store(limit, Ordering::Release);
    }

    /// Takes a unit, if there is one, and moves it.
    pub fn step(&self, mover: Mover<'_>) -> Step {
        let units = self.units();
        let limit = self.limit.0.load(Ordering::Acquire).min(units);
        let take = |next| (next < limit).then_some(next + 1);
        let unit = match self.next.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take) {
            Ok(unit) => unit,
            Err(next) if next >= units => return Step::NoneLeft,
            Err(_) => return Step::NotYet,
        };
        if let Some(stop) = mover(self.bytes_of(unit..unit + 1), self.staged(unit)) {
            let mut earliest = self.stop.lock();
            if stop.at < self.end.0.fetch_min(stop.at, Ordering::Relaxed) {
                *earliest = Some(stop);
            }
        }
        self.moved[unit % self.places()].store(unit + 1, Ordering::Release);
        Step::Done
    }

    pub fn into_stop(self) -> Option<Stop> {
        self.stop.lock().take()
    }
}
