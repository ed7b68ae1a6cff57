//! What a session's handles share, and the lock over it.
//!
//! The lock is held for bookkeeping and for calls that only queue work. Whatever can block (a wait,
//! a pageable copy, a driver allocation, a compile) happens outside it.

use super::check::Check;
use super::claim::Claims;
use super::device_pool::DeviceMemory;
use super::module::Module;
use super::outbox::Outbox;
use super::pinned_pool::PinnedMemory;
use super::schedule::{Awaited, Schedule};
use super::staging::Staging;
use crate::driver::Driver;
use crate::tracking::registry::Registry;
use crate::tracking::timeline::Tick;
use crate::types::buffer::SessionId;
use crate::{Error, Result};
use parking_lot::{Condvar, Mutex, MutexGuard};
use std::sync::Arc;

pub(crate) struct Core {
    pub(super) id: SessionId,
    pub(super) check: Check,
    pub(super) budget: Option<usize>,
    pub(super) state: Mutex<State>,
    /// Signalled when a claim ends.
    pub(super) unclaimed: Condvar,
    /// Held while asking the backend for memory, so that two threads don't both spend the budget.
    pub(super) growth: Mutex<()>,
    pub(super) staging: Staging,
    /// The library's own kernels, once they are needed.
    pub(super) builtin: Mutex<Option<Module>>,
    pub(super) driver: Arc<Driver>,
}

pub(super) struct State {
    pub buffers: Registry,
    pub device: DeviceMemory,
    pub pinned: PinnedMemory,
    pub schedule: Schedule,
    pub claims: Claims,
    pub outbox: Option<Outbox>,
    pub closed: bool,
}

pub(super) type Locked<'a> = MutexGuard<'a, State>;

impl Core {
    /// Locks a session that can take work.
    #[inline(always)]
    pub(super) fn lock(&self) -> Result<Locked<'_>> {
        self.driver.health()?;
        let state = self.state.lock();
        state.check_open()?;
        Ok(state)
    }

    /// Locks a session that may be closed or faulted.
    pub(super) fn lock_anyway(&self) -> Result<Locked<'_>> {
        self.driver.process.check()?;
        Ok(self.state.lock())
    }

    /// Blocks, with the lock released, until `tick` is done. After an error, too, that work touches
    /// no more memory.
    pub(super) fn wait_for(&self, state: &mut Locked<'_>, tick: Tick) -> Result<()> {
        if state.schedule.timeline.is_done(tick) {
            return Ok(());
        }
        let Some((reached, awaited)) = state.schedule.awaited(tick) else {
            return self.driver.health();
        };
        MutexGuard::unlocked(state, || match awaited {
            Awaited::Fence(fence) => fence.wait(),
            Awaited::Queue(queue, outcome) => self.driver.drain(&queue).and(outcome),
        })?;
        state.schedule.complete(reached);
        Ok(())
    }

    /// Waits for all of them, whatever fails, and returns the first error.
    pub(super) fn wait_for_all(
        &self,
        state: &mut Locked<'_>,
        ticks: impl IntoIterator<Item = Tick>,
    ) -> Result<()> {
        let mut outcome = Ok(());
        for tick in ticks {
            outcome = outcome.and(self.wait_for(state, tick));
        }
        outcome
    }

    pub(super) fn wait_for_streams(&self, state: &mut Locked<'_>) -> Result<()> {
        let streams = state.schedule.open_streams();
        let ends: Vec<_> = streams.into_iter().map(|stream| state.schedule.end(stream)).collect();
        self.wait_for_all(state, ends)
    }
}

impl State {
    #[inline]
    pub fn check_open(&self) -> Result<()> {
        if self.closed { Err(Error::Closed) } else { Ok(()) }
    }
}

/// A share in the core that a forked child leaks, since it has none of the core's threads to join.
#[derive(Clone)]
pub(crate) struct Shared(pub(super) Arc<Core>);

impl std::ops::Deref for Shared {
    type Target = Core;

    #[inline]
    fn deref(&self) -> &Core {
        &self.0
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.driver.process.has_forked() {
            std::mem::forget(self.0.clone());
        }
    }
}
