//! The engine's state, and the lock over it.

use super::memory::{Memory, Settings};
use super::schedule::{Lanes, Schedule};
use crate::driver::Driver;
use crate::driver::tracer::Tracer;
use crate::tracking::claims::Claims;
use crate::tracking::recorders::Recorders;
use crate::tracking::registry::Registry;
use crate::types::buffer::{ALIGNMENT, SessionId};
use crate::types::lock::{Lock, Locked, Rank, Signal};
use crate::{Error, Result};
use std::path::Path;
use std::sync::{Arc, OnceLock};

pub(crate) struct Engine {
    pub(super) id: SessionId,
    pub(super) settings: Settings,
    /// The most that live buffers can have: the budget, or the device's memory.
    pub(super) limit: usize,
    /// Whether an allocation is only a piece and an entry.
    pub(super) allocates_plainly: bool,
    /// Whether a `free` is only the reverse.
    pub(super) frees_plainly: bool,
    pub(super) driver: Arc<Driver>,
    pub(super) state: Lock<State>,
    /// Notified when a claim, a use of a queue or a change to the pool ends.
    pub(super) changed: Signal,
    pub(super) mover_left: Signal,
    pub(super) lanes: OnceLock<Lanes>,
    pub(super) tracer: Option<Box<Tracer>>,
}

/// Aligned, so that it shares no cache line with the lock's word or with what is read without it.
#[repr(align(128))]
pub(super) struct State {
    pub buffers: Registry,
    pub memory: Memory,
    pub schedule: Schedule,
    pub claims: Claims,
    pub recorders: Recorders,
    /// How many times other libraries have memory of the session's.
    pub exports: usize,
    /// Whether closing has ended, and left the memory to the last of those.
    pub awaits_exports: bool,
    pub closed: bool,
}

pub(super) type LockedState<'a> = Locked<'a, State>;

impl Engine {
    pub fn new(driver: Arc<Driver>, settings: Settings, trace: Option<&Path>) -> Result<Self> {
        let id = SessionId::next(driver.device());
        let tracer = trace.map(|path| Tracer::open(&driver, id, path).map(Box::new)).transpose()?;
        let is_plain = settings.spill.is_none() && tracer.is_none();
        let state = State {
            buffers: Registry::new(id),
            memory: Memory::new(&settings),
            schedule: Schedule::new(),
            claims: Claims::default(),
            recorders: Recorders::default(),
            exports: 0,
            awaits_exports: false,
            closed: false,
        };
        Ok(Self {
            id,
            settings,
            limit: settings.budget_in(ALIGNMENT).min(driver.device().memory),
            allocates_plainly: is_plain && settings.guard_bytes == 0,
            frees_plainly: is_plain && settings.max_idle.is_none(),
            driver,
            state: Lock::new(Rank::Engine, state),
            changed: Signal::default(),
            mover_left: Signal::default(),
            lanes: OnceLock::new(),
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

    /// What it has from the driver, without the part of a last granule that lies past the budget.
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
