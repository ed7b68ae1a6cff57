//! The engine's state, and the lock over it.

use super::memory::{Memory, Settings};
use super::schedule::Schedule;
use crate::driver::Driver;
use crate::tracking::claims::Claims;
use crate::tracking::registry::Registry;
use crate::types::buffer::SessionId;
use crate::types::lock::{Lock, Locked, Rank, Signal};
use crate::{Error, Result};
use std::sync::Arc;

pub(crate) struct Engine {
    pub(super) id: SessionId,
    pub(super) settings: Settings,
    pub(super) driver: Arc<Driver>,
    pub(super) state: Lock<State>,
    /// Notified when a claim, a use of a queue or a change to the pool ends.
    pub(super) changed: Signal,
}

/// Aligned, so that it shares no cache line with the lock's word or with what is read without it.
#[repr(align(128))]
pub(super) struct State {
    pub buffers: Registry,
    pub memory: Memory,
    pub schedule: Schedule,
    pub claims: Claims,
    pub closed: bool,
}

pub(super) type LockedState<'a> = Locked<'a, State>;

impl Engine {
    pub fn new(driver: Arc<Driver>, settings: Settings) -> Self {
        let id = SessionId::next(driver.device());
        let state = State {
            buffers: Registry::new(id),
            memory: Memory::default(),
            schedule: Schedule::new(),
            claims: Claims::default(),
            closed: false,
        };
        Self {
            id,
            settings,
            driver,
            state: Lock::new(Rank::Engine, state),
            changed: Signal::default(),
        }
    }

    #[inline(always)]
    pub fn id(&self) -> SessionId {
        self.id
    }

    #[inline(always)]
    pub fn driver(&self) -> &Arc<Driver> {
        &self.driver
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
