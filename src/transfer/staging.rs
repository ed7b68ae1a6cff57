//! The pinned memory, streams and threads that pageable copies borrow. All are made when they
//! are worth it, and the memory is bounded whatever a copy's size.

use super::credit::Credit;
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

/// What is pinned, and the streams that no copy has.
#[derive(Default)]
pub(super) struct Resources {
    /// Each holds one chunk or more.
    pinned: Vec<PinnedPages>,
    queues: Vec<Queue>,
}

struct Stock {
    resources: Resources,
    /// How many chunks there are or soon will be.
    chunks: usize,
    /// The addresses of those that no copy has, the longest idle first.
    idle: VecDeque<usize>,
    credit: Credit,
    /// When pinning was last refused.
    refused: Option<Instant>,
}

pub(super) struct Staging {
    pub crew: Arc<Crew>,
    /// A power of two.
    pub chunk: usize,
    stock: Lock<Stock>,
    pub driver: Arc<Driver>,
}

/// What a copy would like.
#[derive(Clone, Copy)]
pub(super) struct Wish {
    /// What it earns: its size, or more if it is slower without chunks than a flat copy is.
    pub worth: usize,
    pub chunks: usize,
    /// How many should be taking turns. The link writes several times slower into memory that a core
    /// still has in its cache.
    pub in_turn: usize,
}

/// Chunks that go back when this is dropped, which must be after the work on them is done.
pub(super) struct Borrowed<'a> {
    staging: &'a Staging,
    chunks: smallvec::SmallVec<[usize; MAX_CHUNKS]>,
}

impl Wish {
    pub fn one_chunk(worth: usize) -> Self {
        Self { worth, chunks: 1, in_turn: 0 }
    }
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
        let stock = Stock {
            resources: Resources::default(),
            chunks: 0,
            idle: VecDeque::new(),
            credit: Credit::new(chunk),
            refused: None,
        };
        Ok(Self {
            crew: Arc::new(Crew::new(settings.threads)),
            chunk,
            stock: Lock::new(Rank::Staging, stock),
            driver: driver.clone(),
        })
    }

    pub fn bytes(&self) -> usize {
        self.stock.lock().chunks * self.chunk
    }

    /// Gives up everything, if there is anything and no copy has a chunk.
    pub fn take_idle(&self) -> Option<Resources> {
        let stock = &mut *self.stock.lock();
        (stock.chunks > 0 && stock.idle.len() == stock.chunks).then(|| {
            stock.chunks = 0;
            stock.idle.clear();
            std::mem::take(&mut stock.resources)
        })
    }

    /// As many chunks as wished for or fewer, or `None` if other copies have them all or none is
    /// pinned. Never waits for one.
    pub fn borrow(&self, wish: Wish) -> Result<Option<Borrowed<'_>>> {
        let mut stock = self.stock.lock();
        let missing = (wish.chunks.saturating_sub(stock.idle.len()))
            .max(wish.in_turn.saturating_sub(stock.chunks))
            .min(MAX_CHUNKS.min(MAX_BYTES / self.chunk) - stock.chunks);
        let bought = if missing > 0 { stock.credit.buy(wish.worth, missing) } else { 0 };
        if bought > 0 {
            stock.chunks += bought;
            // One call pins several chunks for little more than the price of one.
            match stock.unlocked(|| self.pin(bought * self.chunk)) {
                Ok(Some(pages)) => {
                    let start = |index| pages.start() as usize + index * self.chunk;
                    (0..bought).rev().for_each(|index| stock.idle.push_front(start(index)));
                    stock.resources.pinned.push(pages);
                }
                refused => {
                    stock.chunks -= bought;
                    refused?;
                }
            }
        }
        let count = wish.chunks.min(stock.idle.len());
        Ok((count > 0)
            .then(|| Borrowed { staging: self, chunks: stock.idle.drain(..count).collect() }))
    }

    /// Counts a copy that lacks other pinned memory, at the price of a chunk.
    pub fn can_afford(&self, worth: usize) -> bool {
        self.stock.lock().credit.buy(worth, 1) == 1
    }

    /// New pinned memory, or `None` if the host or the driver refuses.
    pub fn pin(&self, bytes: usize) -> Result<Option<PinnedPages>> {
        if self.stock.lock().refused.is_some_and(|when| when.elapsed() < REFUSAL_LASTS) {
            return Ok(None);
        }
        match PinnedPages::new(&self.driver, bytes, &self.crew) {
            Err(Error::OutOfHostMemory { .. }) => {
                self.stock.lock().refused = Some(Instant::now());
                Ok(None)
            }
            pages => pages.map(Some),
        }
    }

    /// Runs `work` with a stream that nothing else uses, and blocks until that stream is idle, even
    /// if `work` panics.
    pub fn on_own_queue(&self, work: impl FnOnce(&Queue) -> Result<()>) -> Result<()> {
        let idle = self.stock.lock().resources.queues.pop();
        let queue = idle.map_or_else(|| Queue::new(&self.driver, false), Ok)?;
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&queue)));
        let drained = wait_out(|| queue.drain());
        self.stock.lock().resources.queues.push(queue);
        outcome.unwrap_or_else(|panic| resume_unwind(panic)).and(drained)
    }
}

impl Borrowed<'_> {
    pub fn count(&self) -> usize {
        self.chunks.len()
    }

    pub fn start(&self, chunk: usize) -> *mut u8 {
        self.chunks[chunk] as *mut u8
    }

    pub fn chunk_bytes(&self) -> usize {
        self.staging.chunk
    }
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        self.staging.stock.lock().idle.extend(self.chunks.drain(..));
    }
}
