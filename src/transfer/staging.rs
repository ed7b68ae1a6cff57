//! The pinned memory, streams and threads that pageable copies borrow. All are made when they
//! are worth it, and the memory is bounded whatever a copy's size.
//!
//! Most of a chunk's cost is its page faults. For copies that are too small to pay for those, a thread
//! takes them in the background, and a later copy pins all of those chunks with one call.

use super::credit::Credit;
use super::route::{SLOT_BYTES, SLOTS};
use crate::backend::wait_out;
use crate::driver::Driver;
use crate::driver::pages::{PinnedPages, touched};
use crate::driver::queue::Queue;
use crate::host::crew::Crew;
use crate::host::pages::{PAGE, Pages};
use crate::host::threads;
use crate::types::limits::STAGING_CHUNK;
use crate::types::lock::{Lock, Locked, Rank};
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

/// What is pinned, and the streams that no copy has.
#[derive(Default)]
pub(super) struct Resources {
    /// Each holds one chunk or more.
    pinned: Vec<PinnedPages>,
    queues: Vec<Queue>,
}

/// Chunks that a thread is touching, or has touched. It does not call the driver, so the process may
/// exit meanwhile.
struct Coming {
    chunks: usize,
    thread: threads::Thread<Result<Pages>>,
}

struct Stock {
    resources: Resources,
    /// How many chunks there are or soon will be.
    chunks: usize,
    /// The addresses of those that no copy has, the longest idle first.
    idle: VecDeque<usize>,
    coming: Option<Coming>,
    credit: Credit,
    /// When pinning was last refused.
    refused: Option<Instant>,
}

pub(super) struct Staging {
    pub crew: Arc<Crew>,
    /// How many threads worked on the last large copy.
    working: AtomicUsize,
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
    /// Whether it gains by the chunks that were used last, which are likeliest to be in a cache.
    pub warm: bool,
}

/// Chunks that go back when this is dropped, which must be after the work on them is done.
pub(super) struct Borrowed<'a> {
    staging: &'a Staging,
    chunks: smallvec::SmallVec<[usize; MAX_CHUNKS]>,
}

impl Wish {
    pub fn one_chunk(worth: usize) -> Self {
        Self { worth, chunks: 1, in_turn: 0, warm: false }
    }
}

impl Coming {
    fn start(chunks: usize, chunk: usize) -> Option<Self> {
        let touch = move || touched(chunks * chunk, &Crew::new(Some(1)));
        let thread = threads::spawn(c"devsession-copy", touch).ok()?;
        Some(Self { chunks, thread })
    }

    fn wait(self) -> Result<Pages> {
        self.thread.join().unwrap_or_else(|panic| resume_unwind(panic))
    }
}

impl Stock {
    fn is_refused(&self) -> bool {
        self.refused.is_some_and(|when| when.elapsed() < REFUSAL_LASTS)
    }
}

impl Staging {
    pub fn new(driver: &Arc<Driver>, settings: Settings) -> Result<Self> {
        let chunk = settings.chunk.unwrap_or(DEFAULT_CHUNK);
        if chunk < PAGE || !chunk.is_power_of_two() {
            return Err(Error::invalid(
                "staging chunk",
                format!("{chunk} is not a power of two from {PAGE} to {}", STAGING_CHUNK.max),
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
            coming: None,
            credit: Credit::new(chunk),
            refused: None,
        };
        Ok(Self {
            crew: Arc::new(Crew::new(settings.threads)),
            working: usize::MAX.into(),
            chunk,
            stock: Lock::new(Rank::Staging, stock),
            driver: driver.clone(),
        })
    }

    /// How many threads the next large copy can count on.
    pub fn expected_threads(&self) -> usize {
        self.working.load(Ordering::Relaxed).min(self.crew.size())
    }

    pub fn note_threads(&self, working: usize) {
        self.working.store(working, Ordering::Relaxed);
    }

    pub fn bytes(&self) -> usize {
        self.stock.lock().chunks * self.chunk
    }

    /// Gives up everything, if there is anything and no copy has a chunk.
    pub fn take_idle(&self) -> Option<Resources> {
        let mut stock = self.stock.lock();
        if let Some(coming) = stock.coming.take() {
            stock.chunks -= coming.chunks;
            stock.unlocked(|| drop(coming.wait()));
        }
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
        if let Some(coming) = stock.coming.take_if(|coming| coming.thread.is_finished()) {
            self.add(&mut stock, coming.chunks, || coming.wait())?;
        }
        let missing = (wish.chunks.saturating_sub(stock.idle.len()))
            .max(wish.in_turn.saturating_sub(stock.chunks))
            .min(MAX_CHUNKS.min(MAX_BYTES / self.chunk) - stock.chunks);
        let is_large = stock.credit.pays_at_once(wish.worth);
        if missing > 0 && (is_large || stock.coming.is_none()) && !stock.is_refused() {
            let bought = stock.credit.buy(wish.worth, missing);
            if is_large {
                stock.chunks += bought;
                self.add(&mut stock, bought, || touched(bought * self.chunk, &self.crew))?;
            } else if bought > 0 {
                stock.coming = Coming::start(missing, self.chunk);
                stock.chunks += if stock.coming.is_some() { missing } else { 0 };
            }
        }
        let count = wish.chunks.min(stock.idle.len());
        let first = if wish.warm { stock.idle.len() - count } else { 0 };
        let chunks = stock.idle.drain(first..first + count).collect();
        Ok((count > 0).then(|| Borrowed { staging: self, chunks }))
    }

    /// Pins chunks that are counted already. One call pins several for little more than one costs.
    fn add(
        &self,
        stock: &mut Locked<'_, Stock>,
        chunks: usize,
        pages: impl FnOnce() -> Result<Pages>,
    ) -> Result<()> {
        match stock.unlocked(|| self.pin_unless_refused(pages())) {
            Ok(Some(pages)) => {
                let start = |index| pages.start() as usize + index * self.chunk;
                (0..chunks).rev().for_each(|index| stock.idle.push_front(start(index)));
                stock.resources.pinned.push(pages);
                Ok(())
            }
            refused => {
                stock.chunks -= chunks;
                refused.map(drop)
            }
        }
    }

    /// Counts a copy that lacks other pinned memory, at the price of a chunk.
    pub fn can_afford(&self, worth: usize) -> bool {
        self.stock.lock().credit.buy(worth, 1) == 1
    }

    /// New pinned memory, or `None` if the host or the driver refuses.
    pub fn pin(&self, bytes: usize) -> Result<Option<PinnedPages>> {
        if self.stock.lock().is_refused() {
            return Ok(None);
        }
        self.pin_unless_refused(touched(bytes, &self.crew))
    }

    fn pin_unless_refused(&self, pages: Result<Pages>) -> Result<Option<PinnedPages>> {
        match pages.and_then(|pages| PinnedPages::of(&self.driver, pages)) {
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
