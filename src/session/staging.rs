//! Large pageable copies, through a small ring of pinned memory.
//!
//! One core's `memcpy` is slower than the link, so several threads each take a lane: two pinned
//! slots and a stream. While one slot is on the wire, the thread works on the other. Lanes and
//! threads are made when first needed, and their memory is bounded whatever the copy's size.

use super::driver::{Driver, Fence, Queue};
use super::pinned_pool::PinnedPages;
use crate::backend::Op;
use crate::host::bytes::{self, Bytes};
use crate::host::crew::Crew;
use crate::host::pages::{HUGE_PAGE, PAGE};
use crate::host::{cores, memcpy};
use crate::limits::STAGING_BYTES;
use crate::{Error, Result};
use parking_lot::Mutex;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

pub(super) fn knob(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |v| v.parse().unwrap())
}

const MOST_THREADS: usize = 12;
/// Lanes beyond one per thread, for other callers during a copy.
const SPARE_LANES: usize = 3;

/// The builder's settings.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Ring {
    pub threads: Option<usize>,
    pub chunk: Option<usize>,
}

struct Lane {
    queue: Queue,
    fences: [Fence; 2],
    slots: PinnedPages,
}

pub(super) struct Staging {
    pub crew: Crew,
    chunk: usize,
    most_lanes: usize,
    idle: Mutex<Vec<Lane>>,
    lanes: AtomicUsize,
    driver: Arc<Driver>,
    pub k: [usize; 8],
}

/// Hands out the pieces of one copy, until it is done or has failed.
struct Pieces {
    bytes: usize,
    size: usize,
    /// How much shorter the first piece is.
    skew: usize,
    next: AtomicUsize,
    failure: OnceLock<Error>,
}

impl Pieces {
    fn take(&self) -> Option<Range<usize>> {
        let start = self.next.fetch_add(self.size, Ordering::Relaxed);
        let range = start.saturating_sub(self.skew)..self.bytes.min(start + self.size - self.skew);
        (!range.is_empty() && self.failure.get().is_none()).then_some(range)
    }

    fn any_left(&self) -> bool {
        self.next.load(Ordering::Relaxed) < self.bytes + self.skew && self.failure.get().is_none()
    }
}

impl Staging {
    pub fn new(driver: &Arc<Driver>, ring: Ring) -> Result<Self> {
        let chunk = ring.chunk.unwrap_or(HUGE_PAGE);
        if chunk == 0 || !chunk.is_multiple_of(PAGE) {
            return Err(Error::invalid(
                "staging chunk",
                format!("{chunk} is not a positive multiple of {PAGE}"),
            ));
        }
        let fitting = STAGING_BYTES.most / 2 / chunk;
        let threads = ring.threads.unwrap_or_else(|| cores().min(MOST_THREADS).min(fitting).max(1));
        if !(1..=256).contains(&threads) {
            return Err(Error::invalid(
                "number of staging threads",
                format!("{threads} is not from 1 to 256"),
            ));
        }
        STAGING_BYTES.check(chunk.saturating_mul(2 * threads))?;
        let most_lanes = fitting.min(threads + SPARE_LANES);
        let k = [
            knob("K_UP", 256 << 10),
            knob("K_DOWN", 256 << 10),
            knob("K_MINPIECE", 256 << 10),
            knob("K_PER", 2),
            knob("K_NTUP", 1),
            knob("K_NTDOWN", 1),
            knob("K_BOUNCE", 1),
            knob("K_PERTHREAD", 512 << 10),
        ];
        let (idle, lanes) = Default::default();
        Ok(Self {
            crew: Crew::new(threads),
            chunk,
            most_lanes,
            idle,
            lanes,
            driver: driver.clone(),
            k,
        })
    }

    pub fn chunk(&self) -> usize {
        self.chunk
    }

    pub fn bytes(&self) -> usize {
        self.lanes.load(Ordering::Relaxed) * 2 * self.chunk
    }

    pub fn release_idle_lanes(&self) {
        let idle = std::mem::take(&mut *self.idle.lock());
        let count = idle.len();
        drop(idle);
        self.lanes.fetch_sub(count, Ordering::Relaxed);
    }

    /// Copies the first `bytes` of what `parts` lay out to `to`, and blocks until they have arrived.
    ///
    /// # Safety
    /// The device range is valid, and nothing else uses it.
    pub unsafe fn upload(&self, to: u64, parts: &[(usize, Bytes<'_>)], bytes: usize) -> Result<()> {
        let copy = if self.k[4] == 1 { memcpy::streaming } else { memcpy::cached };
        self.spread(bytes, 0, &|lane, pieces| {
            for (turn, range) in std::iter::from_fn(|| pieces.take()).enumerate() {
                let (slot, fence) = self.slot(lane, turn);
                if turn >= 2 {
                    fence.wait()?;
                }
                let op = Op::Upload {
                    to: to + range.start as u64,
                    from: slot,
                    bytes: range.len(),
                    pinned: true,
                };
                // SAFETY: a piece fits a slot, whose last copy is done, and lies in the caller's range.
                unsafe {
                    bytes::gather(parts, range, slot, copy);
                    self.driver.enqueue(lane.queue.raw, op)?;
                }
                if pieces.any_left() {
                    fence.record(&lane.queue)?;
                }
            }
            self.driver.drain(&lane.queue)
        })
    }

    /// # Safety
    /// Both ranges are valid, and nothing else writes the first or uses the second.
    pub unsafe fn download(&self, from: u64, to: *mut u8, bytes: usize) -> Result<()> {
        let to = to as usize;
        let copy = if self.k[5] == 1 { memcpy::streaming } else { memcpy::cached };
        // Pieces end where the destination's huge pages do, so that no two threads fault one in.
        self.spread(bytes, to, &|lane, pieces| {
            let fetch = |turn: usize| {
                let Some(range) = pieces.take() else { return Ok(None) };
                let (slot, fence) = self.slot(lane, turn);
                let op =
                    Op::Download { to: slot, from: from + range.start as u64, bytes: range.len() };
                // SAFETY: a piece fits a slot, which has been emptied, and lies in the caller's range.
                unsafe { self.driver.enqueue(lane.queue.raw, op) }?;
                fence.record(&lane.queue).map(|()| Some(range))
            };
            let (mut arriving, mut turn) = (fetch(0)?, 0);
            while let Some(range) = arriving {
                let (slot, fence) = self.slot(lane, turn);
                turn += 1;
                arriving = fetch(turn)?;
                fence.wait()?;
                // SAFETY: the piece has arrived in the slot, and lies in the caller's range.
                unsafe { copy((to + range.start) as *mut u8, slot, range.len()) };
            }
            Ok(())
        })
    }

    /// Downloads at most one chunk in order on `queue`, and blocks until it has arrived. Returns
    /// `false`, having done nothing, if no lane is free.
    ///
    /// # Safety
    /// As for `download`, once the work on `queue` has run.
    pub unsafe fn bounce(
        &self,
        queue: &Queue,
        from: u64,
        to: *mut u8,
        bytes: usize,
    ) -> Result<bool> {
        let Some(lane) = self.take_lane()? else { return Ok(false) };
        let slot = lane.slots.start();
        // SAFETY: the bytes fit the slot, which is read only after the wait.
        let outcome = unsafe {
            let queued = self.driver.enqueue(queue.raw, Op::Download { to: slot, from, bytes });
            queued.and_then(|()| self.driver.drain(queue)).map(|()| memcpy::cached(to, slot, bytes))
        };
        self.idle.lock().push(lane);
        outcome.map(|()| true)
    }

    fn slot<'a>(&self, lane: &'a Lane, turn: usize) -> (*mut u8, &'a Fence) {
        (lane.slots.start().wrapping_add(turn % 2 * self.chunk), &lane.fences[turn % 2])
    }

    /// Runs `work` on as many lanes as pay off, with pieces that end at multiples of their size
    /// counted from address `origin`. `work` leaves nothing on its lane unless it fails.
    fn spread(
        &self,
        bytes: usize,
        origin: usize,
        work: &(dyn Fn(&Lane, &Pieces) -> Result<()> + Sync),
    ) -> Result<()> {
        let threads = bytes.div_ceil(self.k[7].min(self.chunk)).min(self.crew.size());
        let size =
            (bytes / (threads * self.k[3])).next_power_of_two().max(self.k[2]).min(self.chunk);
        let skew = if size == self.chunk { origin % size } else { 0 };
        let pieces =
            Pieces { bytes, size, skew, next: AtomicUsize::new(0), failure: OnceLock::new() };
        let serve = || {
            let Some(lane) = self.take_lane()? else { return Ok(()) };
            let outcome = work(&lane, &pieces).inspect_err(|_| _ = self.driver.drain(&lane.queue));
            self.idle.lock().push(lane);
            outcome
        };
        loop {
            self.crew.run(threads, &|| {
                if pieces.any_left() {
                    _ = serve().map_err(|error| pieces.failure.set(error));
                }
            });
            if !pieces.any_left() {
                return pieces.failure.into_inner().map_or(Ok(()), Err);
            }
            // Other copies hold every lane.
            std::thread::sleep(std::time::Duration::from_micros(50));
        }
    }

    fn take_lane(&self) -> Result<Option<Lane>> {
        if let Some(lane) = self.idle.lock().pop() {
            return Ok(Some(lane));
        }
        let one_more = |lanes| (lanes < self.most_lanes).then_some(lanes + 1);
        if self.lanes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more).is_err() {
            return Ok(None);
        }
        let make = || {
            let fences = [Fence::new(&self.driver)?, Fence::new(&self.driver)?];
            let slots = PinnedPages::new(&self.driver, 2 * self.chunk, None)?;
            Ok(Some(Lane { queue: Queue::new(&self.driver, false)?, fences, slots }))
        };
        make().inspect_err(|_| _ = self.lanes.fetch_sub(1, Ordering::Relaxed))
    }
}
