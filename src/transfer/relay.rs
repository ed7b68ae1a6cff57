//! Sets up a copy through the ring: its units, its threads and its chunks.

use super::lead::Lead;
use super::ring::{Direction, Mover, Ring, Units};
use super::sides::DeviceSide;
use super::staging::{Borrowed, Staging, Wish};
use crate::Result;
use crate::host::io::Stop;
use std::ops::RangeInclusive;

const UPLOAD_CHUNKS: usize = 6;
/// A download's ring is larger than the threads' own caches together, within these many chunks.
const DOWNLOAD_CHUNKS: RangeInclusive<usize> = 3..=12;
const CACHE_PER_THREAD: usize = 3 << 20;
/// A download up to this size is left in the cache, for whoever asked for it.
pub(super) const MAX_CACHED: usize = 2 << 20;
const MIN_UNIT: usize = 32 << 10;
const MAX_UNIT: usize = 128 << 10;
/// A copy has about this many units, as far as those bounds allow.
const UNITS: usize = 128;
const BYTES_PER_THREAD: usize = 128 << 10;

pub(super) struct Relay<'a> {
    staging: &'a Staging,
    chunks: Borrowed<'a>,
    direction: Direction,
    device: &'a dyn DeviceSide,
    pub units: Units,
}

impl<'a> Relay<'a> {
    /// `None` if no chunk is to be had. `worth` is as in [`Wish`].
    pub fn new(
        staging: &'a Staging,
        direction: Direction,
        device: &'a dyn DeviceSide,
        worth: usize,
    ) -> Result<Option<Self>> {
        let bytes = device.bytes();
        let most = (bytes / UNITS).next_power_of_two().clamp(MIN_UNIT, MAX_UNIT).min(staging.chunk);
        // A piece of whole rows is one operation.
        let spare = device.row_bytes().filter(|&row| row <= most).map_or(0, |row| most % row);
        let units = Units { bytes: most - spare, skew: 0 };
        let ring = match direction {
            Direction::Up => UPLOAD_CHUNKS,
            Direction::Down => (staging.crew.size() * CACHE_PER_THREAD)
                .div_ceil(staging.chunk)
                .clamp(*DOWNLOAD_CHUNKS.start(), *DOWNLOAD_CHUNKS.end()),
        };
        let in_turn = if direction == Direction::Down && bytes > MAX_CACHED { ring } else { 0 };
        let wish = Wish { worth, chunks: bytes.div_ceil(staging.chunk).min(ring), in_turn };
        let chunks = staging.borrow(wish)?;
        Ok(chunks.map(|chunks| Self { staging, chunks, direction, device, units }))
    }

    /// Has the caller and the helpers move every unit, each with their mover. Blocks until the bytes
    /// before any stop have arrived.
    ///
    /// # Safety
    /// The device's side is claimed, and the work before the claim is done.
    pub unsafe fn run(self, callers: Mover<'_>, helpers: Mover<'_>) -> Result<Option<Stop>> {
        let Self { staging, device, .. } = self;
        let ring = Ring::new(&self.chunks, self.direction, device.bytes(), self.units);
        let threads =
            device.bytes().div_ceil(BYTES_PER_THREAD.min(staging.chunk)).min(ring.units());
        staging.on_own_queue(|queue| {
            let mut lead = Lead::new(&ring, queue, device);
            // SAFETY: the caller's promise; the queue is drained before the chunks go back.
            staging.crew.run(threads, &|| ring.step(helpers), || unsafe { lead.run(callers) })
        })?;
        Ok(ring.into_stop())
    }
}
