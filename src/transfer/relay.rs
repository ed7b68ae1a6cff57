//! Sets up a copy through the ring: its shares, its threads and its chunks.

use super::lead::Lead;
use super::ring::{Direction, Ring, ShareMover, Units};
use super::sides::DeviceSide;
use super::staging::{Borrowed, ChunkRequest, Staging};
use crate::Result;
use crate::driver::queue::Queue;
use crate::host::crew::Step;
use crate::host::io::Stop;
use crate::host::pages::Untouched;
use std::ops::RangeInclusive;

/// The bounds on a download's ring. Within them, it is larger than its threads' caches together.
const DOWNLOAD_CHUNKS: RangeInclusive<usize> = 3..=12;
const CACHE_PER_THREAD: usize = 3 << 20;
/// A download up to this size is left in the cache, where the caller will read it sooner.
pub(super) const MAX_CACHED: usize = 2 << 20;
const MIN_SHARE: usize = 32 << 10;
const MAX_SHARE: usize = 128 << 10;
/// A copy has about this many shares, as far as `MIN_SHARE` and `MAX_SHARE` allow.
const SHARES: usize = 128;
/// The number of shares in a unit of a striped copy. In any other copy, a unit is one share.
const STRIPED_SHARES: usize = 16;
const MAX_UNIT: usize = 1 << 20;
const MIN_STRIPED: usize = 4 << 20;
const MIN_STRIPING_THREADS: usize = 9;
const BYTES_PER_THREAD: usize = 128 << 10;

/// Helpers fault a download's destination in up to this many bytes ahead of the copy.
const TOUCHED_AHEAD: usize = 64 << 20;

pub(super) struct Relay<'a> {
    staging: &'a Staging,
    chunks: Borrowed<'a>,
    direction: Direction,
    device: &'a DeviceSide,
    untouched: Option<Untouched>,
}

impl<'a> Relay<'a> {
    /// An upload through up to `ring` chunks, or `None` if none is free. See [`ChunkRequest::worth`].
    pub fn up(
        staging: &'a Staging,
        device: &'a DeviceSide,
        worth: usize,
        ring: usize,
    ) -> Result<Option<Self>> {
        let chunks = device.bytes().div_ceil(staging.chunk).min(ring);
        let chunks = staging.borrow(ChunkRequest { worth, chunks, in_turn: 0, warm: true })?;
        let direction = Direction::Up;
        Ok(chunks.map(|chunks| Self { staging, chunks, direction, device, untouched: None }))
    }

    /// Like `up`, for a download. `flat` is the destination's start, unless the destination is strided.
    pub fn down(
        staging: &'a Staging,
        device: &'a DeviceSide,
        worth: usize,
        flat: Option<*mut u8>,
    ) -> Result<Option<Self>> {
        let bytes = device.bytes();
        let ring = (staging.crew.size() * CACHE_PER_THREAD)
            .div_ceil(staging.chunk)
            .clamp(*DOWNLOAD_CHUNKS.start(), *DOWNLOAD_CHUNKS.end());
        let in_turn = if bytes > MAX_CACHED { ring } else { 0 };
        let request = ChunkRequest {
            worth,
            chunks: bytes.div_ceil(staging.chunk).min(ring),
            in_turn,
            warm: false,
        };
        Ok(staging.borrow(request)?.map(|chunks| {
            let untouched = flat.and_then(|start| Untouched::find(start, bytes));
            Self { staging, chunks, direction: Direction::Down, device, untouched }
        }))
    }

    /// Whether threads should fill the ring through their caches, in stripes. Each thread is then slower,
    /// but uses less of the host memory's bandwidth, which is the limit when there are many threads.
    pub fn gains_by_stripes(&self) -> bool {
        let threads = self.staging.expected_threads();
        self.device.bytes() >= MIN_STRIPED && threads >= MIN_STRIPING_THREADS
    }

    fn units(&self, shares: usize) -> Units {
        let share = (self.device.bytes() / SHARES).next_power_of_two().clamp(MIN_SHARE, MAX_SHARE);
        let most = (share * shares).min(MAX_UNIT).min(self.staging.chunk);
        // Units hold whole rows if they can, since a piece of whole rows is one call of the driver.
        let spare = self.device.row_bytes().filter(|&row| row <= most).map_or(0, |row| most % row);
        Units { bytes: most - spare, shares }
    }

    /// Has the caller and the helpers move every byte, in stripes if `striped`. Blocks until all
    /// have arrived or, if `mover` returns a [`Stop`], all bytes before the earliest one.
    ///
    /// # Safety
    /// The device's side is claimed, and the work before the claim is done.
    pub unsafe fn run(
        self,
        queue: Option<&Queue>,
        striped: bool,
        mover: ShareMover<'_>,
    ) -> Result<Option<Stop>> {
        let Self { staging, device, .. } = self;
        let units = self.units(if striped { STRIPED_SHARES } else { 1 });
        let ring = Ring::new(&self.chunks, self.direction, device.bytes(), units);
        let threads = device.bytes().div_ceil(BYTES_PER_THREAD.min(staging.chunk));
        let help = || {
            let ahead = || ring.taken() * ring.unit_bytes + TOUCHED_AHEAD;
            match self.untouched.as_ref().is_some_and(|memory| memory.touch_next(ahead())) {
                true => Step::Done,
                false => ring.step(mover),
            }
        };
        staging.on_queue(queue, |queue| {
            let mut lead = Lead::new(&ring, queue, device, staging.expected_threads());
            // SAFETY: the caller's promise; the queue is drained before the chunks go back.
            staging.crew.run(threads, &help, || unsafe { lead.run(mover) })?;
            if device.bytes() >= MIN_STRIPED {
                staging.note_threads(lead.threads());
            }
            Ok(())
        })?;
        Ok(ring.into_stop())
    }
}
