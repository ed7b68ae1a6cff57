//! The end of a buffer, a module and a session, and where their memory goes.

use super::claim::Claim;
use super::memory::{HeldImport, Place};
use super::schedule::OpenStream;
use super::state::{Engine, LockedState, State};
use super::turn::Turn;
use super::uses::Uses;
use super::waits::both;
use crate::Result;
use crate::backend::is_over;
use crate::driver::owned::OwnedResource;
use crate::tracking::access::Key;
use crate::tracking::registry::{Entry, Origin};
use crate::tracking::residency::Standing;
use crate::tracking::timeline::{Ticks, keep_latest};
use crate::types::buffer::Span;
use crate::types::hold::Hold;

impl Engine {
    /// Kills the handle at once. Blocks only for a claim on the buffer, and for memory that is not
    /// the pool's.
    #[inline]
    pub fn free(&self, stream: &OpenStream, span: &Span) -> Result<()> {
        if self.free_warm(span) {
            Ok(())
        } else {
            self.free_cold(stream, span).inspect(|()| self.trace_memory())
        }
    }

    /// The usual `free`, or `false` to leave it to the path that can block or fail.
    fn free_warm(&self, span: &Span) -> bool {
        if !span.owner || !self.frees_plainly || !self.driver.is_healthy() {
            return false;
        }
        let state = &mut *self.state.lock();
        let Some((key, entry)) = state.buffers.get(span) else { return false };
        let Entry { origin: Origin::Pool(piece, taker), extras: None, .. } = *entry else {
            return false;
        };
        if state.closed || state.claims.involve(key) || !state.recorders.is_empty() {
            return false;
        }
        state.memory.used_bytes -= state.memory.device.pool().bytes(piece);
        let (pool, timeline) = (&mut state.memory.device, &state.schedule.timeline);
        match entry.usage.lone_unfinished(timeline) {
            Some(tick) => pool.give_after(piece, taker.into(), tick, timeline),
            None => pool.give(piece, taker.into(), entry.usage.unfinished(timeline), timeline),
        }
        state.memory.count_free(entry.bytes);
        state.buffers.remove(key);
        true
    }

    #[cold]
    fn free_cold(&self, stream: &OpenStream, span: &Span) -> Result<()> {
        let mut claim = Claim::new(self, stream);
        let mut state = self.lock()?;
        if state.pass_to_recording(span)? {
            return Ok(());
        }
        claim.turn.take(&mut state, stream.index, false, |uses| uses.last(span, true))?;
        claim.free_locked(&mut state, span, None)
    }

    /// Removes a module's entries, and unloads it once nothing can run it any more.
    pub fn unload(&self, module: OwnedResource, entries: &[Key]) -> Result<()> {
        let mut turn = Turn::new(self);
        let mut state = self.lock_anyway()?;
        let declare = |uses: &mut Uses<'_>| {
            entries.iter().for_each(|&key| _ = uses.last_of_entry(key, false));
            Ok(())
        };
        // It fails only if the session is closing or has faulted, and the module then goes with it.
        if turn.take(&mut state, 0, false, declare).is_err() {
            state.memory.retire(module, 0, vec![]);
            return Ok(());
        }
        turn.give_up(&mut state);
        let (mut unfinished, mut holds) = (Ticks::new(), vec![]);
        for &key in entries {
            if state.buffers.entry(key).is_some() {
                unfinished.extend(state.detach(key));
                holds.extend(state.take_holds(key));
                state.unregister(key);
            }
        }
        // The CPU backend keeps a module's code for as long as a launch needs it.
        if !self.driver.device().is_gpu() && holds.is_empty() {
            let waited = self.wait_for_all(&mut state, &unfinished);
            match is_over(&waited) {
                true => state.unlocked(|| drop(module)),
                false => state.memory.retire(module, 0, vec![]),
            }
            return waited;
        }
        state.memory.retire(module, 0, holds);
        self.release_unless_captured(&mut state)
    }

    /// Refuses further work, and blocks until the calls that are under way have queued theirs.
    /// Returns whether the session was open.
    pub fn stop(&self) -> Result<bool> {
        let mut state = self.lock_anyway()?;
        let was_open = !std::mem::replace(&mut state.closed, true);
        self.changed.notify_all();
        while state.claims.len() > state.claims.loans() || state.memory.residency.has_mover {
            self.changed.wait(&mut state);
        }
        Ok(was_open)
    }

    /// Waits for the streams of a stopped session, and releases all but pinned memory that is in
    /// use. If a stream can't be waited for, or a borrower is still running, that is left until the
    /// engine is dropped. While there are exports, it is left for the last of them.
    pub fn close(&self) -> Result<()> {
        let mut state = self.lock_anyway()?;
        let streams = state.schedule.open_streams();
        let waited = streams
            .into_iter()
            .map(|stream| self.end_stream(&mut state, stream))
            .fold(Ok(()), both);
        let is_unused = is_over(&waited) && state.claims.loans() == 0;
        if is_unused {
            // An import may be what keeps one of the session's own exports.
            let owners =
                (state.buffers.take_owners(), std::mem::take(&mut state.memory.held_imports));
            state.unlocked(|| drop(owners));
        }
        state.awaits_exports = is_unused && state.exports > 0;
        if is_unused && state.exports == 0 {
            let State { buffers, memory, schedule, .. } = &mut *state;
            buffers.clear_device_memory();
            memory.retire_idle_pinned_blocks(&schedule.timeline);
            memory.held.clear();
            let device = (std::mem::take(&mut memory.device), std::mem::take(&mut memory.separate));
            let chunks =
                (std::mem::take(&mut memory.mappings), std::mem::take(&mut memory.retired_runs));
            let retired = std::mem::take(&mut memory.retired);
            let copies = std::mem::take(&mut memory.residency);
            state.unlocked(|| drop((device, chunks, retired, copies)));
        }
        waited
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let closed = self.close();
        let mut state = self.state.lock();
        if !is_over(&closed) || state.exports > 0 {
            std::mem::forget((std::mem::take(&mut state.memory), state.buffers.take_owners()));
        }
        drop(state);
        self.driver.defer(closed);
    }
}

impl Claim<'_> {
    /// Ends the claim by freeing the buffer that it declared as its last use of. `heir` gets the
    /// buffer's label and scope.
    ///
    /// After an error but a fault, the buffer is still alive. What goes wrong once it is gone is
    /// kept for the session's next `synchronize`.
    pub fn free(&mut self, span: &Span, heir: Option<&Span>) -> Result<()> {
        self.end_span();
        let freed = self.free_locked(&mut self.engine().lock_anyway()?, span, heir);
        freed.inspect(|()| self.engine().trace_memory())
    }

    fn free_locked(
        &mut self,
        state: &mut LockedState<'_>,
        span: &Span,
        heir: Option<&Span>,
    ) -> Result<()> {
        let engine = self.engine();
        engine.driver.defer(self.record_uses(state));
        // Two threads can both claim an empty buffer.
        let key = state.buffers.resolve(span)?;
        let unfinished = state.detach(key);
        let Entry { origin, address, bytes, .. } = state.buffers[key];
        if matches!(origin, Origin::Adopted { .. }) && bytes > 0 {
            engine.wait_for_all(state, &unfinished)?;
        }
        self.turn.give_up(state);

        if let Some(heir) = heir.and_then(|heir| state.buffers.resolve(heir).ok()) {
            state.bequeath(key, heir);
        }
        let (holds, owner) = (state.take_holds(key), state.buffers[key].take_owner());
        state.unregister(key);
        if let Some(owner) = owner {
            match holds.is_empty() {
                true => state.unlocked(|| drop(owner)),
                false => {
                    state.memory.held_imports.push(HeldImport { _owner: owner, unfinished, holds })
                }
            }
            engine.driver.defer(engine.release_imports(state));
            return Ok(());
        }
        let State { memory, schedule, .. } = &mut **state;
        memory.give_back(Place { address, origin, unfinished }, holds, &schedule.timeline);
        if origin == Origin::Separate {
            engine.driver.defer(engine.release_unless_captured(state));
        } else if engine.settings.max_idle.is_some() {
            engine.driver.defer(engine.heed_cap(state, false));
        }
        Ok(())
    }
}

impl State {
    /// Gives a buffer's scope and label to the one that succeeds it, which is kept resident if it was.
    pub(super) fn bequeath(&mut self, key: Key, heir: Key) {
        let scope = self.buffers[key].scope();
        self.buffers.set_scope(heir, scope);
        if let Some(label) = self.buffers[key].label().map(String::from) {
            self.buffers[heir].extras().label = Some(label);
        }
        let standings = [key, heir].map(|key| self.memory.residency.standing(key));
        if standings == [Some(Standing::Kept), Some(Standing::Movable)] {
            self.memory.residency.set_standing(heir, Standing::Kept);
        }
    }

    /// Takes an entry out of every group, and returns the work that may still use its memory.
    pub(super) fn detach(&mut self, key: Key) -> Ticks {
        self.buffers.leave_group(key, &self.schedule.timeline);
        let entry = &self.buffers[key];
        let mut unfinished = entry.usage.unfinished(&self.schedule.timeline);
        for exposure in entry.exposures() {
            let end = self.schedule.end(exposure.stream);
            unfinished.extend((!self.schedule.timeline.is_done(end)).then_some(end));
        }
        // A kernel on the default stream may have reached it without declaring that.
        if let Some(Standing::Kept | Standing::Fixed) = self.memory.residency.standing(key) {
            unfinished.push(self.schedule.end(0));
        }
        keep_latest(&mut unfinished);
        unfinished
    }

    fn take_holds(&mut self, key: Key) -> Vec<Hold> {
        let extras = self.buffers[key].extras.as_mut();
        let holds = extras.map(|extras| std::mem::take(&mut extras.holds)).unwrap_or_default();
        holds.into_iter().filter(Hold::is_alive).collect()
    }

    pub(super) fn unregister(&mut self, key: Key) {
        let entry = &self.buffers[key];
        if entry.origin.is_owned() {
            self.memory.count_free(entry.bytes);
        }
        self.memory.residency.remove(key);
        self.buffers.dissolve_group(key, &self.schedule.timeline);
        self.buffers.remove(key);
    }
}
