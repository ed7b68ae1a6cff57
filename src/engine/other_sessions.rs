//! The process's sessions on one GPU, which give back their idle memory when the GPU is full.

use super::state::Engine;
use crate::types::fork::{PerProcess, Shared};
use crate::types::handle::GRANULE;
use crate::types::lock::{Lock, Rank};
use crate::{Error, Result};
use std::sync::{Arc, Weak};

static ENGINES: PerProcess<Lock<Vec<Weak<Engine>>>> =
    PerProcess::new(|| Lock::new(Rank::Engines, vec![]));

impl Engine {
    /// Lets other sessions find this engine. CPU sessions are not listed, since each counts its own memory.
    pub fn list(engine: &Shared<Self>) {
        if engine.driver.device().is_gpu() {
            let mut engines = ENGINES.get().lock();
            engines.retain(|engine| engine.strong_count() > 0);
            engines.push(engine.downgrade());
        }
    }

    /// The caller holds no lock, since dropping the result may drop the last share of an engine.
    fn other_sessions(&self) -> Vec<Arc<Self>> {
        let mut all: Vec<_> = ENGINES.get().lock().iter().filter_map(Weak::upgrade).collect();
        all.retain(|other| {
            other.id != self.id && other.driver.device().ordinal == self.driver.device().ordinal
        });
        all
    }

    /// Runs a call for which the driver needs device memory of its own, such as for a module or for a
    /// kernel's stacks. If there is none, it runs once more after idle memory has gone back.
    #[inline(always)]
    pub fn retrying_with_room<R>(&self, mut call: impl FnMut() -> Result<R>) -> Result<R> {
        let mut has_made_room = false;
        loop {
            match call() {
                Err(error) if !has_made_room && self.makes_room_after(&error) => {
                    has_made_room = true
                }
                outcome => return outcome,
            }
        }
    }

    #[cold]
    fn makes_room_after(&self, error: &Error) -> bool {
        error.is_drivers_shortage() && (self.give_back_idle() | self.trim_other_sessions())
    }

    /// Has the other sessions give back their idle memory, and returns whether any now has less. It
    /// blocks until their work is done.
    pub(super) fn trim_other_sessions(&self) -> bool {
        self.other_sessions().iter().filter(|other| other.give_back_idle()).count() > 0
    }

    fn give_back_idle(&self) -> bool {
        let Ok(mut state) = self.lock() else { return false };
        let before = state.memory.reserved();
        if self.await_change(&mut state) && state.closed {
            return true;
        }
        state.collect_unleased();
        if state.memory.idle() >= GRANULE || !state.with_spare.is_empty() {
            // A failure here will show again in that session's own next wait.
            _ = self.release_idle(&mut state);
        }
        state.memory.reserved() < before
    }

    pub(super) fn reserved_by_other_sessions(&self) -> usize {
        let reserved = |other: &Arc<Self>| other.lock().map_or(0, |state| state.memory.reserved());
        self.other_sessions().iter().map(reserved).sum()
    }
}
