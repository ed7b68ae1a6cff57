//! The end of a module and of a session.

use super::order::access::Key;
use super::order::registry::Keeper;
use super::state::{Engine, State};
use super::turn::Turn;
use super::uses::Uses;
use super::waits::both;
use crate::Result;
use crate::backend::is_over;
use crate::driver::owned::OwnedResource;
use std::sync::Arc;
use std::sync::atomic::Ordering;

impl Engine {
    /// Frees a module's entries, and unloads it once nothing can run it any more.
    pub fn unload(&self, module: OwnedResource, entries: &[Key]) -> Result<()> {
        let mut turn = Turn::new(self);
        let mut state = self.lock_anyway()?;
        let declare = |uses: &mut Uses<'_>| {
            entries.iter().for_each(|&key| _ = uses.last_use_of_entry(key, false));
            Ok(())
        };
        // It fails only if the session is closing or has faulted, and the module then goes with it.
        let is_claimed = turn.take(&mut state, 0, false, declare).is_ok();
        turn.give_up(&mut state);
        if !is_claimed || entries.iter().any(|&key| state.buffers.entry(key).is_none()) {
            state.retire(module);
            return if is_claimed { self.release_ready(&mut state) } else { Ok(()) };
        }
        let module: Keeper = Arc::new(module);
        entries.iter().for_each(|&key| state.buffers[key].extras().keeper = Some(module.clone()));
        drop(module);
        self.free_entries(&mut state, entries)
    }

    /// Makes the handles of freed buffers say that the session is closed, as all soon will.
    pub fn begin_closing(&self) -> Result<()> {
        self.lock().map(|mut state| state.buffers.is_closing = true)
    }

    /// Refuses further work, and blocks until the calls that are under way have queued theirs.
    /// Returns whether the session was open. Any owners that are left point to `shared`, so that is kept
    /// until the last is gone.
    pub fn stop(&self, shared: Box<dyn Send>) -> Result<bool> {
        let mut state = self.lock_anyway()?;
        let was_open = !std::mem::replace(&mut state.closed, true);
        if was_open && state.owners > 0 {
            state.kept_for_owners = Some(shared);
        }
        state.claims.wake_all();
        self.changed.notify_all();
        while state.claims.len() > state.claims.loans() || state.has_mover {
            self.changed.wait(&mut state);
        }
        Ok(was_open)
    }

    /// Waits for the streams of a stopped session, and releases all but pinned memory that is in use.
    /// If a stream can't be waited for, or a borrower is still running, the release is put off until
    /// the engine is dropped. While there are exports, it is left to the last of them.
    pub fn close(&self) -> Result<()> {
        let closed = self.release_all();
        self.flush_trace();
        closed
    }

    pub(super) fn release_all(&self) -> Result<()> {
        let mut state = self.lock_anyway()?;
        let streams = state.schedule.open_streams();
        let waited = streams
            .into_iter()
            .map(|stream| self.end_stream(&mut state, stream))
            .fold(Ok(()), both);
        // Unmapping would not wait for other code's kernels on exposed memory.
        let waited = match self.has_exposed.swap(false, Ordering::Relaxed) {
            true => both(waited, self.wait_for_device(&mut state)),
            false => waited,
        };
        let is_unused = is_over(&waited) && state.claims.loans() == 0;
        if is_unused {
            // Imports go first, since one may be all that keeps one of the session's own exports alive.
            let keepers = state.buffers.take_keepers();
            state.unlocked(|| drop(keepers));
            self.driver.defer(self.release_unless_captured(&mut state));
        }
        state.awaits_exports = is_unused && state.exports > 0;
        if is_unused && state.exports == 0 {
            let State { buffers, memory, spiller, .. } = &mut *state;
            buffers.clear_device_memory();
            let all = (memory.take_device_memory(), std::mem::take(spiller));
            state.unlocked(|| drop(all));
        }
        waited
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let closed = self.release_all();
        let mut state = self.state.lock();
        if !is_over(&closed) || state.exports > 0 {
            let State { buffers, memory, spiller, .. } = &mut *state;
            std::mem::forget((
                std::mem::take(memory),
                std::mem::take(spiller),
                buffers.take_keepers(),
            ));
        }
        drop(state);
        self.driver.defer(closed);
    }
}
