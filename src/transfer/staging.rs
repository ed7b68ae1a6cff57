//! The pinned memory, streams and threads that pageable copies borrow. All are made when first
//! needed, and the memory is bounded whatever a copy's size.

use super::route::{SLOT_BYTES, SLOTS};
use crate::backend::wait_out;
use crate::driver::Driver;
use crate::driver::pages::PinnedPages;
use crate::driver::queue::Queue;
use crate::host::crew::Crew;
use crate::host::pages::PAGE;
use crate::types::limits::STAGING_CHUNK;
use crate::types::lock::{Lock, Rank};
use crate::{Error, Result};
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

const DEFAULT_CHUNK: usize = 4 << 20;
const MAX_CHUNKS: usize = 16;
const MAX_BYTES: usize = (64 << 20) - SLOTS * SLOT_BYTES;
/// After a refusal to pin, copies go through the driver for this long before it is tried again.
const REFUSAL_LASTS: Duration = Duration::from_secs(1);

/// The builder's choices.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Settings {
    pub threads: Option<usize>,
    pub chunk: Option<usize>,
}

#[derive(Default)]
pub(super) struct Idle {
    /// The longest idle first.
    chunks: VecDeque<PinnedPages>,
    queues: Vec<Queue>,
}

pub(super) struct Staging {
    pub crew: Arc<Crew>,
    /// A power of two.
    pub chunk: usize,
    idle: Lock<Idle>,
    chunks: AtomicUsize,
    /// When pinning was last refused.
    refused: Lock<Option<Instant>>,
    pub driver: Arc<Driver>,
}

/// Chunks that go back when this is dropped, which must be after the work on them is done.
pub(super) struct Borrowed<'a> {
    staging: &'a Staging,
    pub chunks: smallvec::SmallVec<[PinnedPages; 1]>,
}

impl Staging {
    pub fn new(driver: &Arc<Driver>, settings: Settings) -> Result<Self> {
        let chunk = settings.chunk.unwrap_or(DEFAULT_CHUNK);
        if chunk < PAGE || !chunk.is_power_of_two() {
            return Err(Error::invalid(
                "staging chunk",
                format!("{chunk} is not a power of two from {PAGE} up"),
            ));
        }
        STAGING_CHUNK.check(chunk)?;
        if let Some(threads) = settings.threads.filter(|threads| !(1..=256).contains(threads)) {
            return Err(Error::invalid(
                "number of staging threads",
                format!("{threads} is not from 1 to 256"),
            ));
        }
        Ok(Self {
            crew: Arc::new(Crew::new(settings.threads)),
            chunk,
            idle: Lock::new(Rank::IdleStaging, Idle::default()),
            chunks: AtomicUsize::new(0),
            refused: Lock::new(Rank::RefusedPin, None),
            driver: driver.clone(),
        })
    }

    pub fn bytes(&self) -> usize {
        self.chunks.load(Ordering::Relaxed) * self.chunk
    }

    /// What no copy has now, if that is anything.
    pub fn take_idle(&self) -> Option<Idle> {
        let idle = std::mem::take(&mut *self.idle.lock());
        self.chunks.fetch_sub(idle.chunks.len(), Ordering::Relaxed);
        (!idle.chunks.is_empty() || !idle.queues.is_empty()).then_some(idle)
    }

    /// Up to `wanted` chunks, or `None` if other copies have them all or none can be pinned. Never
    /// waits for one.
    ///
    /// The link writes several times slower into memory that a core still has in its cache. So
    /// chunks take turns, and a caller that wants `cold` ones gets new ones until the limit is reached.
    pub fn borrow(&self, wanted: usize, cold: bool) -> Result<Option<Borrowed<'_>>> {
        let mut borrowed = Borrowed { staging: self, chunks: Default::default() };
        while borrowed.chunks.len() < wanted {
            let new = if cold { self.new_chunk()? } else { None };
            let found = new.or_else(|| self.idle.lock().chunks.pop_front());
            let Some(chunk) = found.map_or_else(|| self.new_chunk(), |chunk| Ok(Some(chunk)))?
            else {
                break;
            };
            borrowed.chunks.push(chunk);
        }
        Ok((!borrowed.chunks.is_empty()).then_some(borrowed))
    }

    fn new_chunk(&self) -> Result<Option<PinnedPages>> {
        let one_more =
            |chunks| (chunks < MAX_CHUNKS.min(MAX_BYTES / self.chunk)).then_some(chunks + 1);
        if self.chunks.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more).is_err() {
            return Ok(None);
        }
        let chunk = self.pin(self.chunk);
        if !matches!(chunk, Ok(Some(_))) {
            self.chunks.fetch_sub(1, Ordering::Relaxed);
        }
        chunk
    }

    /// New pinned memory, or `None` if the host or the driver refuses.
    pub fn pin(&self, bytes: usize) -> Result<Option<PinnedPages>> {
        if self.refused.lock().is_some_and(|when| when.elapsed() < REFUSAL_LASTS) {
            return Ok(None);
        }
        match PinnedPages::new(&self.driver, bytes, &self.crew) {
            Err(Error::OutOfHostMemory { .. }) => {
                *self.refused.lock() = Some(Instant::now());
                Ok(None)
            }
            pages => pages.map(Some),
        }
    }

    /// Runs `work` with a stream that nothing else uses, and blocks until that stream is idle, even
    /// if `work` panics.
    pub fn on_own_queue(&self, work: impl FnOnce(&Queue) -> Result<()>) -> Result<()> {
        let idle = self.idle.lock().queues.pop();
        let queue = idle.map_or_else(|| Queue::new(&self.driver, false), Ok)?;
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&queue)));
        let drained = wait_out(|| queue.drain());
        self.idle.lock().queues.push(queue);
        outcome.unwrap_or_else(|panic| resume_unwind(panic)).and(drained)
    }
}

impl Borrowed<'_> {
    pub fn chunk_bytes(&self) -> usize {
        self.staging.chunk
    }
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        self.staging.idle.lock().chunks.extend(self.chunks.drain(..));
    }
}
