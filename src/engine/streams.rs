//! Opens, waits for and closes streams.

use super::schedule::OpenStream;
use super::state::{Engine, LockedState};
use super::waits::{both, unless_captured};
use crate::Result;
use crate::backend::{Raw, is_over};
use crate::driver::queue::Queue;
use std::sync::Arc;

impl Engine {
    /// The first is the default stream.
    pub fn open_stream(&self, queue: Queue) -> Result<OpenStream> {
        let queue = Arc::new(queue);
        let mut state = self.lock()?;
        let index = state.schedule.open(&queue)?;
        state.memory.device.add_stream(index);
        if queue.is_adopted() {
            state.schedule.expect_foreign_work(index);
        }
        Ok(OpenStream { index, queue })
    }

    /// The stream's handle, for other code to queue work on.
    pub fn share_stream(&self, stream: &OpenStream) -> Result<Raw> {
        let mut state = self.lock()?;
        state.schedule.expect_foreign_work(stream.index);
        match self.record_wanted_fence(&mut state, stream.index) {
            Err(error) if !error.is_captured() => Err(error),
            _ => Ok(stream.queue.share()),
        }
    }

    pub fn synchronize_stream(&self, stream: &OpenStream) -> Result<()> {
        let mut state = self.lock()?;
        let end = state.schedule.end(stream.index);
        self.wait_for(&mut state, end)?;
        self.heed_cap(&mut state, false)
    }

    pub fn synchronize(&self) -> Result<()> {
        let mut state = self.lock()?;
        self.wait_for_streams(&mut state)?;
        let mut outcome = Ok(());
        for stream in std::mem::take(&mut state.schedule.abandoned) {
            outcome = outcome.and(self.end_stream(&mut state, stream));
        }
        outcome.and_then(|()| self.release_imports(&mut state))?;
        self.heed_cap(&mut state, true)
    }

    /// Blocks until the stream's work is done. If that can't be waited for, the stream stays open
    /// until the session is next synchronized.
    pub fn close_stream(&self, stream: &OpenStream) -> Result<()> {
        unless_captured(self.end_stream(&mut self.lock_anyway()?, stream.index))
    }

    pub(super) fn end_stream(&self, state: &mut LockedState<'_>, stream: usize) -> Result<()> {
        let mut end = state.schedule.end(stream);
        let Some(open) = state.schedule.stream(stream) else { return Ok(()) };
        let had_foreign_work = open.has_foreign_work;
        open.closing = true;
        let mut outcome = self.wait_for(state, end);
        // Other threads may have been in the middle of making it wait for their own work.
        while let Some(open) = state.schedule.stream(stream) {
            if !is_over(&outcome) {
                (open.closing, open.has_foreign_work) = (false, had_foreign_work);
                state.schedule.abandoned.push(stream);
                break;
            }
            open.has_foreign_work = false;
            if open.borrowers > 0 {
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
