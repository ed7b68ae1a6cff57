//! Opens, waits for and closes streams.

use super::order::schedule::OpenStream;
use super::state::{Engine, LockedState};
use super::waits::{both, unless_captured};
use crate::Result;
use crate::backend::{Raw, is_over};
use crate::driver::queue::Queue;
use std::sync::Arc;
use std::sync::atomic::Ordering;

impl Engine {
    /// Adds a stream to the session. The first that is opened is the default stream.
    pub fn open_stream(&self, queue: Queue) -> Result<OpenStream> {
        let queue = Arc::new(queue);
        let mut state = self.lock()?;
        let is_full = state.schedule.is_full();
        unless_captured(self.end_abandoned(&mut state, is_full))?;
        state.check_open()?;
        let stream = state.schedule.open(&queue)?;
        state.memory.add_stream(stream.index());
        if queue.is_adopted() {
            state.schedule.give_out(stream.index());
        }
        Ok(stream)
    }

    /// The stream's handle, for other code to queue work on: at any time if `for_good`, and otherwise in a loan.
    pub fn share_stream(&self, stream: &OpenStream, for_good: bool) -> Result<Raw> {
        let mut state = self.lock()?;
        match for_good {
            true => state.schedule.give_out(stream.index()),
            false => state.schedule.expect_foreign_work(stream.index()),
        }
        match self.record_wanted_fence(&mut state, stream.index()) {
            Err(error) if !error.is_captured() => Err(error),
            _ => Ok(stream.queue().share()),
        }
    }

    pub fn synchronize_stream(&self, stream: &OpenStream) -> Result<()> {
        let waited =
            self.join_if_default(stream).and_then(|()| self.lock()).and_then(|mut state| {
                let end = state.schedule.end(stream.index());
                self.wait_for(&mut state, end)?;
                self.release_ready(&mut state)?;
                self.enforce_max_idle(&mut state, false)
            });
        self.flush_trace();
        waited
    }

    /// Waits for all streams, other code's too if that has any of the session's memory, and then lets go
    /// of whatever had been left for such a wait.
    pub fn synchronize(&self) -> Result<()> {
        let waited = self.lock().and_then(|mut state| {
            self.wait_for_streams(&mut state)?;
            if self.has_exposed.load(Ordering::Relaxed) {
                self.wait_for_device(&mut state)?;
            }
            self.end_abandoned(&mut state, true)?;
            state.collect_unleased();
            self.release_retired(&mut state)?;
            self.enforce_max_idle(&mut state, true)
        });
        self.flush_trace();
        waited
    }

    /// Waits for a stream that is about to close, also after a fault.
    #[cfg(feature = "capi")]
    pub fn drain_stream(&self, stream: &OpenStream) -> Result<()> {
        let mut state = self.lock_anyway()?;
        let end = state.schedule.end(stream.index());
        unless_captured(self.wait_for(&mut state, end))
    }

    /// A stream that has work left stays open until a later call finds that done. Only for another library's
    /// stream does this wait, since that library may destroy it next.
    pub fn close_stream(&self, stream: &OpenStream) -> Result<()> {
        let (mut state, index) = (self.lock_anyway()?, stream.index());
        if stream.queue().is_adopted() {
            return unless_captured(self.end_stream(&mut state, index));
        }
        let end = state.schedule.end(index);
        state.schedule.abandoned.push(end);
        unless_captured(self.end_abandoned(&mut state, false))
    }

    /// Ends the streams whose owners are gone: all of them if it `may_wait`, and otherwise those that are done.
    fn end_abandoned(&self, state: &mut LockedState<'_>, may_wait: bool) -> Result<()> {
        let mut outcome = Ok(());
        for end in std::mem::take(&mut state.schedule.abandoned) {
            let asked = if may_wait { Ok(()) } else { self.poll_with_fence(state, end) };
            // After a fault nothing can be asked, and a wait is short.
            match may_wait || asked.is_err() || state.schedule.timeline.is_done(end) {
                true => outcome = outcome.and(asked).and(self.end_stream(state, end.stream)),
                false => state.schedule.abandoned.push(end),
            }
        }
        outcome
    }

    pub(super) fn end_stream(&self, state: &mut LockedState<'_>, stream: usize) -> Result<()> {
        let mut end = state.schedule.end(stream);
        let Some(open) = state.schedule.stream(stream) else { return Ok(()) };
        let had_foreign_work = open.has_foreign_work;
        open.closing = true;
        let mut outcome = self.wait_for(state, end);
        // Other threads may have been in the middle of making the stream wait for their own work.
        while let Some(open) = state.schedule.stream(stream) {
            if !is_over(&outcome) {
                (open.closing, open.has_foreign_work) = (false, had_foreign_work);
                state.schedule.abandoned.push(end);
                break;
            }
            open.has_foreign_work = false;
            if open.users > 0 {
                self.changed.wait(state);
            } else if end != state.schedule.timeline.latest(stream) {
                end = state.schedule.timeline.latest(stream);
                outcome = both(outcome, self.wait_for(state, end));
            } else {
                let closed = state.schedule.close(stream);
                state.unlocked(|| drop(closed));
                break;
            }
        }
        outcome
    }
}
