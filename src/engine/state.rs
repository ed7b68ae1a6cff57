//! The engine's state, and the lock over it.

use super::memory::allocator::{Allocator, Settings};
use super::memory::spiller::Spiller;
use super::order::access::Key;
use super::order::claims::Claims;
use super::order::leases::GraphLeases;
use super::order::recorders::Recorders;
use super::order::registry::Registry;
use super::order::schedule::{OpenStream, Schedule};
use crate::driver::Driver;
use crate::driver::queue::Queue;
use crate::driver::tracer::Tracer;
use crate::host::crew::Crew;
use crate::types::handle::{ALIGNMENT, SessionId};
use crate::types::lock::{Lock, Locked, Rank, Signal};
use crate::{Error, Result};
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::Instant;

/// What a session that spills moves buffers with.
pub(super) struct SpillStreams {
    pub out: OpenStream,
    pub back: OpenStream,
    /// The threads that fault in new host memory before it is pinned.
    pub crew: Arc<Crew>,
}

pub(crate) struct Engine {
    pub(super) id: SessionId,
    pub(super) settings: Settings,
    /// The most that live buffers can have: the budget, or the device's memory.
    pub(super) limit: usize,
    /// Whether no setting rules out `allocate_warm`: spilling, guard zones and a trace each need more.
    pub(super) allocates_warm: bool,
    /// Whether no setting rules out `free_warm`: spilling, a cap on idle memory and a trace each need more.
    pub(super) frees_warm: bool,
    /// Whether a recording is under way. It is written under the lock.
    pub(super) has_recorders: AtomicBool,
    /// Whether any buffer has been exposed for good, on a GPU.
    pub(super) has_exposed: AtomicBool,
    pub(super) driver: Arc<Driver>,
    pub(super) state: Lock<State>,
    /// Notified when a claim, a use of a queue or a change to the pool ends.
    pub(super) changed: Signal,
    pub(super) mover_left: Signal,
    pub(super) spill_streams: OnceLock<SpillStreams>,
    /// CUDA's legacy stream, once exposed memory has needed it.
    pub(super) legacy: OnceLock<Queue>,
    pub(super) tracer: Option<Arc<Tracer>>,
}

/// Aligned, so that it shares no cache line with the lock's word or with what is read without it.
#[repr(align(128))]
pub(super) struct State {
    pub buffers: Registry,
    pub schedule: Schedule,
    pub claims: Claims,
    pub recorders: Recorders,
    pub graph_leases: GraphLeases,
    pub memory: Allocator,
    pub spiller: Spiller,
    /// The freed entries whose last lease has ended, until they are removed.
    pub unleased: Vec<Key>,
    /// What the freed buffers that tables link to cost, in bytes.
    pub kept_by_tables: usize,
    /// How much that has grown since the tables were last read.
    pub newly_kept: usize,
    /// Includes every buffer that has spare memory to grow into.
    pub with_spare: Vec<Key>,
    /// The last out-of-memory error's sentence on who has the memory, with the counts that it was true for.
    pub last_holders: Option<([usize; 3], String)>,
    /// When such an error last asked what the device has free, and the answer.
    pub last_free: Option<(Instant, usize)>,
    /// The tickets of the callers that wait for room, each with any deadline. The lowest is served first.
    pub line: BTreeMap<u64, (Option<Instant>, Option<Waker>)>,
    /// How many requests to the driver and releases to it are under way, and how many have ended.
    pub changes_under_way: usize,
    pub changes_ended: u64,
    /// Whether a thread is spilling buffers or bringing them back, and what it has spilled so far.
    pub has_mover: bool,
    pub just_spilled: Vec<Key>,
    /// How many buffers, rows and the like will free their memory when they are dropped.
    pub owners: usize,
    /// The default stream that owners point to, kept alive for them once the session has closed.
    pub kept_for_owners: Option<Box<dyn Send>>,
    /// How many exports to other libraries have not ended.
    pub exports: usize,
    /// Whether the session has closed, and left its memory for the last export to release.
    pub awaits_exports: bool,
    pub closed: bool,
}

pub(super) type LockedState<'a> = Locked<'a, State>;

impl Engine {
    pub fn new(driver: Arc<Driver>, settings: Settings, trace: Option<&Path>) -> Result<Self> {
        let id = SessionId::next(driver.device());
        let tracer = trace.map(|path| Tracer::open(&driver, id, path)).transpose()?;
        let is_plain = settings.spill.is_none() && tracer.is_none();
        let limit = settings.budget_in(ALIGNMENT).min(driver.device().memory);
        let state = State {
            buffers: Registry::new(id),
            schedule: Schedule::new(),
            claims: Claims::default(),
            recorders: Recorders::default(),
            graph_leases: GraphLeases::default(),
            memory: Allocator::new(settings, limit),
            spiller: Spiller::new(settings.spill.unwrap_or(0)),
            unleased: vec![],
            kept_by_tables: 0,
            newly_kept: 0,
            with_spare: vec![],
            last_holders: None,
            last_free: None,
            line: BTreeMap::new(),
            changes_under_way: 0,
            changes_ended: 0,
            has_mover: false,
            just_spilled: vec![],
            owners: 0,
            kept_for_owners: None,
            exports: 0,
            awaits_exports: false,
            closed: false,
        };
        Ok(Self {
            id,
            settings,
            limit,
            allocates_warm: is_plain && settings.guard_bytes == 0,
            frees_warm: is_plain && settings.max_idle.is_none(),
            has_recorders: AtomicBool::new(false),
            has_exposed: AtomicBool::new(false),
            driver,
            state: Lock::new(Rank::Engine, state),
            changed: Signal::default(),
            mover_left: Signal::default(),
            spill_streams: OnceLock::new(),
            legacy: OnceLock::new(),
            tracer,
        })
    }

    #[inline(always)]
    pub fn id(&self) -> SessionId {
        self.id
    }

    #[inline(always)]
    pub fn driver(&self) -> &Arc<Driver> {
        &self.driver
    }

    #[inline(always)]
    pub fn spills(&self) -> bool {
        self.settings.spill.is_some()
    }

    /// The memory taken from the driver, without the part of a last granule that lies past the budget.
    pub(super) fn reserved(&self, state: &State) -> usize {
        state.memory.reserved().min(self.limit)
    }

    /// The calls that have a claim or wait for one.
    #[cfg(test)]
    pub fn calls_under_way(&self) -> usize {
        self.state.lock().claims.len()
    }

    /// Fails unless the session can take work.
    pub fn check_open(&self) -> Result<()> {
        self.lock().map(drop)
    }

    /// Locks a session that can take work.
    #[inline(always)]
    pub(super) fn lock(&self) -> Result<LockedState<'_>> {
        self.driver.health()?;
        let state = self.state.lock();
        state.check_open()?;
        Ok(state)
    }

    /// Locks a session that may be closed or faulted.
    #[inline(always)]
    pub(super) fn lock_anyway(&self) -> Result<LockedState<'_>> {
        self.driver.process.check()?;
        Ok(self.state.lock())
    }
}

impl State {
    #[inline(always)]
    pub fn check_open(&self) -> Result<()> {
        if self.closed { Err(Error::Closed) } else { Ok(()) }
    }
}

/// Passes on a resource that was made outside the lock, or drops it if the session has closed meanwhile.
pub(super) fn unless_closed<T>(state: &mut LockedState<'_>, got: Result<T>) -> Result<T> {
    if state.closed {
        state.unlocked(|| drop(got));
        return Err(Error::Closed);
    }
    got
}
