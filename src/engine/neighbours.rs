//! The process's sessions on one GPU, which give back their idle memory when it is full.

use super::state::Engine;
use crate::types::buffer::GRANULE;
use crate::types::fork::{PerProcess, Shared};
use crate::types::lock::{Lock, Rank};
use crate::{Error, Result};
use std::sync::{Arc, Weak};

static ENGINES: PerProcess<Lock<Vec<Weak<Engine>>>> =
    PerProcess::new(|| Lock::new(Rank::Engines, vec![]));

impl Engine {
    /// Lets other sessions find it. Each on the CPU backend counts its memory for itself.
    pub fn introduce(engine: &Shared<Self>) {
        if engine.driver.device().is_gpu() {
            let mut engines = ENGINES.get().lock();
            engines.retain(|engine| engine.strong_count() > 0);
            engines.push(engine.downgrade());
        }
    }

    /// The caller holds no lock, since one of these may be dropped with the list.
    fn neighbours(&self) -> Vec<Arc<Self>> {
        let mut all: Vec<_> = ENGINES.get().lock().iter().filter_map(Weak::upgrade).collect();
        all.retain(|other| {
            other.id != self.id && other.driver.device().ordinal == self.driver.device().ordinal
        });
        all
    }

    /// Runs a call for which the driver needs device memory of its own, such as for a module or for a
    /// kernel's stacks. If there is none, it runs once more after idle memory has gone back.
    #[inline(always)]
    pub fn making_way<R>(&self, mut call: impl FnMut() -> Result<R>) -> Result<R> {
        let mut has_made_way = false;
        loop {
            match call() {
                Err(error) if !has_made_way && self.makes_way_after(&error) => has_made_way = true,
                outcome => return outcome,
            }
        }
    }

    #[cold]
    fn makes_way_after(&self, error: &Error) -> bool {
        error.is_drivers_shortage() && (self.make_way() | self.appeal_to_neighbours())
    }

    /// Returns whether any of them now has less. It blocks until their work is done.
    pub(super) fn appeal_to_neighbours(&self) -> bool {
        self.neighbours().iter().filter(|other| other.make_way()).count() > 0
    }

    fn make_way(&self) -> bool {
        let Ok(mut state) = self.lock() else { return false };
        let before = state.memory.reserved();
        if self.await_change(&mut state) && state.closed {
            return true;
        }
        if state.memory.idle() >= GRANULE || state.memory.has_spare {
            // Its own next wait meets whatever failed here.
            _ = self.release_idle(&mut state);
        }
        state.memory.reserved() < before
    }

    pub(super) fn reserved_by_neighbours(&self) -> usize {
        let reserved = |other: &Arc<Self>| other.lock().map_or(0, |state| state.memory.reserved());
        self.neighbours().iter().map(reserved).sum()
    }
}
