//! The pinned chunks, streams and threads that pageable copies borrow. They are made only when
//! copies have earned them (see [`Credit`]), and the memory is bounded whatever a copy's size.
//!
//! Most of a chunk's cost is its page faults. For copies that are too small to pay for those, a
//! background thread faults the pages in, and a later copy pins all of the new chunks with one call.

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
/// After pinning is refused, it is not tried again for this long, and copies go through the driver.
const REFUSAL_LASTS: Duration = Duration::from_secs(1);

/// The builder's choices.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Settings {
    pub threads: Option<usize>,
    pub chunk: Option<usize>,
}

/// All of the pinned memory, and the streams that no copy is using.
#[derive(Default)]
pub(super) struct Resources {
    /// Each allocation holds one chunk or more.
    pinned: Vec<PinnedPages>,
    queues: Vec<Queue>,
}

/// Chunks that are not pinned yet, and the thread that faults them in. That thread does not call
/// the driver, so the process may exit while it runs.
struct PendingChunks {
    chunks: usize,
    thread: threads::Thread<Result<Pages>>,
}

struct State {
    resources: Resources,
    /// How many chunks there are, counting the pending ones.
    chunks: usize,
    /// The addresses of the chunks that no copy has borrowed, the longest idle first.
    idle: VecDeque<usize>,
    pending: Option<PendingChunks>,
    credit: Credit,
    /// When pinning was last refused.
    refused: Option<Instant>,
}

pub(super) struct Staging {
    pub crew: Arc<Crew>,
    /// How many threads worked on the last large copy.
    working: AtomicUsize,
    /// The size of a chunk in bytes, which is a power of two.
    pub chunk: usize,
    state: Lock<State>,
    pub driver: Arc<Driver>,
}

/// The chunks that a copy asks to borrow.
#[derive(Clone, Copy)]
pub(super) struct ChunkRequest {
    /// The [`Credit`] that the copy earns: its size, or more for a copy that is slower without
    /// chunks than a flat one in memory.
    pub worth: usize,
    pub chunks: usize,
    /// How many chunks should exist, so that each leaves the caches before its next turn. The link
    /// writes several times slower into memory that a core still has in its cache.
    pub in_turn: usize,
    /// Whether to take the most recently used chunks, which are likeliest to be in a cache.
    pub warm: bool,
}

/// Chunks lent to one copy. Dropping this returns them, so the work on them must be done by then.
pub(super) struct Borrowed<'a> {
    staging: &'a Staging,
    chunks: smallvec::SmallVec<[usize; MAX_CHUNKS]>,
}

impl ChunkRequest {
    pub fn one_chunk(worth: usize) -> Self {
        Self { worth, chunks: 1, in_turn: 0, warm: false }
    }
}

impl PendingChunks {
    fn start(chunks: usize, chunk: usize) -> Option<Self> {
        let touch = move || touched(chunks * chunk, &Crew::new(Some(1)));
        let thread = threads::spawn(c"devsession-copy", touch).ok()?;
        Some(Self { chunks, thread })
    }

    fn wait(self) -> Result<Pages> {
        self.thread.join().unwrap_or_else(|panic| resume_unwind(panic))
    }
}

impl State {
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
        let state = State {
            resources: Resources::default(),
            chunks: 0,
            idle: VecDeque::new(),
            pending: None,
            credit: Credit::new(chunk),
            refused: None,
        };
        Ok(Self {
            crew: Arc::new(Crew::new(settings.threads)),
            working: usize::MAX.into(),
            chunk,
            state: Lock::new(Rank::Staging, state),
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
        self.state.lock().chunks * self.chunk
    }

    /// Hands over all chunks and streams for release. `None` if there are no chunks, or a copy has one.
    pub fn take_idle(&self) -> Option<Resources> {
        let mut state = self.state.lock();
        if let Some(pending) = state.pending.take() {
            state.chunks -= pending.chunks;
            state.unlocked(|| drop(pending.wait()));
        }
        (state.chunks > 0 && state.idle.len() == state.chunks).then(|| {
            state.chunks = 0;
            state.idle.clear();
            std::mem::take(&mut state.resources)
        })
    }

    /// Lends as many chunks as requested or fewer, after pinning any that the credit allows. `None`
    /// if no chunk is idle; it never waits for another copy to return one.
    pub fn borrow(&self, request: ChunkRequest) -> Result<Option<Borrowed<'_>>> {
        let mut state = self.state.lock();
        if let Some(pending) = state.pending.take_if(|pending| pending.thread.is_finished()) {
            self.add(&mut state, pending.chunks, || pending.wait())?;
        }
        let missing = (request.chunks.saturating_sub(state.idle.len()))
            .max(request.in_turn.saturating_sub(state.chunks))
            .min(MAX_CHUNKS.min(MAX_BYTES / self.chunk) - state.chunks);
        let is_large = state.credit.pays_at_once(request.worth);
        if missing > 0 && (is_large || state.pending.is_none()) && !state.is_refused() {
            let bought = state.credit.buy(request.worth, missing);
            if is_large {
                state.chunks += bought;
                self.add(&mut state, bought, || touched(bought * self.chunk, &self.crew))?;
            } else if bought > 0 {
                state.pending = PendingChunks::start(missing, self.chunk);
                state.chunks += if state.pending.is_some() { missing } else { 0 };
            }
        }
        let count = request.chunks.min(state.idle.len());
        let first = if request.warm { state.idle.len() - count } else { 0 };
        let chunks = state.idle.drain(first..first + count).collect();
        Ok((count > 0).then(|| Borrowed { staging: self, chunks }))
    }

    /// Pins `pages` and adds them as idle chunks, which `state.chunks` must count already. One call
    /// pins several chunks for little more than the cost of one.
    fn add(
        &self,
        state: &mut Locked<'_, State>,
        chunks: usize,
        pages: impl FnOnce() -> Result<Pages>,
    ) -> Result<()> {
        match state.unlocked(|| self.pin_unless_refused(pages())) {
            Ok(Some(pages)) => {
                let start = |index| pages.start() as usize + index * self.chunk;
                (0..chunks).rev().for_each(|index| state.idle.push_front(start(index)));
                state.resources.pinned.push(pages);
                Ok(())
            }
            refused => {
                state.chunks -= chunks;
                refused.map(drop)
            }
        }
    }

    /// Credits a copy that lacks the upload slots, and returns whether it can buy them for one chunk.
    pub fn can_afford(&self, worth: usize) -> bool {
        self.state.lock().credit.buy(worth, 1) == 1
    }

    /// New pinned memory, or `None` if the host or the driver refuses.
    pub fn pin(&self, bytes: usize) -> Result<Option<PinnedPages>> {
        if self.state.lock().is_refused() {
            return Ok(None);
        }
        self.pin_unless_refused(touched(bytes, &self.crew))
    }

    fn pin_unless_refused(&self, pages: Result<Pages>) -> Result<Option<PinnedPages>> {
        match pages.and_then(|pages| PinnedPages::of(&self.driver, pages)) {
            Err(Error::OutOfHostMemory { .. }) => {
                self.state.lock().refused = Some(Instant::now());
                Ok(None)
            }
            pages => pages.map(Some),
        }
    }

    /// Runs `work` with this stream, or else one that nothing else uses, and blocks until the stream is idle,
    /// even if `work` panics.
    pub fn on_queue(
        &self,
        queue: Option<&Queue>,
        work: impl FnOnce(&Queue) -> Result<()>,
    ) -> Result<()> {
        let mut own = None;
        let queue = match queue {
            Some(queue) => queue,
            None => {
                let idle = self.state.lock().resources.queues.pop();
                own.insert(idle.map_or_else(|| Queue::new(&self.driver, false), Ok)?)
            }
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| work(queue)));
        let drained = wait_out(|| queue.drain());
        own.into_iter().for_each(|own| self.state.lock().resources.queues.push(own));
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
        self.staging.state.lock().idle.extend(self.chunks.drain(..));
    }
}
