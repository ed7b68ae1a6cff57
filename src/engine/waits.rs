//! Makes a stream or the host wait for a tick. Each of these lets go of the lock.

use super::order::access::Key;
use super::order::schedule::StreamState;
use super::order::timeline::{Tick, Timeline};
use super::state::{Engine, LockedState};
use crate::backend::is_over;
use crate::driver::fence::Fence;
use crate::driver::queue::Queue;
use crate::{Error, Result};
use std::sync::Arc;

/// The outcome of two waits. An error that leaves work running wins, so that `is_over` holds for the
/// result only if it holds for both waits.
pub(super) fn both(first: Result<()>, second: Result<()>) -> Result<()> {
    if is_over(&first) && !is_over(&second) { second } else { first.and(second) }
}

/// Ignores the error that a stream is being captured, for a caller that can put its wait off.
pub(super) fn unless_captured(outcome: Result<()>) -> Result<()> {
    outcome.or_else(|error| if error.is_captured() { Ok(()) } else { Err(error) })
}

impl Engine {
    /// Runs `work` outside the lock, while the stream can't be closed. `None` if the stream is closed
    /// already.
    fn with_queue<R>(
        &self,
        state: &mut LockedState<'_>,
        stream: usize,
        work: impl FnOnce(&Queue) -> R,
    ) -> Option<R> {
        let open = state.schedule.stream(stream)?;
        open.users += 1;
        let queue = open.queue.clone();
        let result = state.unlocked(move || work(&queue));
        state.schedule.stream(stream)?.users -= 1;
        self.changed.notify_all();
        Some(result)
    }

    /// Puts a fence behind what is on the stream now, and returns it with the tick that it follows.
    /// `None` if the stream is closed.
    pub(super) fn record_fence(
        &self,
        state: &mut LockedState<'_>,
        stream: usize,
    ) -> Result<Option<(Tick, Arc<Fence>)>> {
        let reached = state.schedule.timeline.latest(stream);
        state.schedule.stream(stream).into_iter().for_each(|open| open.wants_fence = false);
        let record = |queue: &Queue| Fence::behind(queue).map(Arc::new);
        let Some(fence) = self.with_queue(state, stream, record).transpose()? else {
            return Ok(None);
        };
        state.schedule.timeline.mark(reached, fence.clone());
        Ok(Some((reached, fence)))
    }

    /// Records the fence that the stream's last operation asked for, if any. Call it before queueing more.
    #[inline(always)]
    pub(super) fn record_wanted_fence(
        &self,
        state: &mut LockedState<'_>,
        stream: usize,
    ) -> Result<()> {
        match state.schedule.stream(stream) {
            Some(open) if open.wants_fence => self.record_fence(state, stream).map(drop),
            _ => Ok(()),
        }
    }

    pub(super) fn fence_after(
        &self,
        state: &mut LockedState<'_>,
        tick: Tick,
    ) -> Result<Option<(Tick, Arc<Fence>)>> {
        match state.schedule.timeline.mark_after(tick) {
            Some((reached, fence)) => Ok(Some((reached, fence.clone()))),
            None => self.record_fence(state, tick.stream),
        }
    }

    /// Makes later work on `stream` run after `tick`. `cause` is the buffer that needs that, for the trace.
    pub(super) fn follow(
        &self,
        state: &mut LockedState<'_>,
        stream: usize,
        tick: Tick,
        cause: Option<Key>,
    ) -> Result<()> {
        if state.schedule.timeline.follows(stream, tick) {
            return Ok(());
        }
        let Some((reached, fence)) = self.fence_after(state, tick)? else {
            return self.driver.health();
        };
        self.record_wanted_fence(state, stream)?;
        let event = self.wait_event(state, tick.stream, cause);
        let hold = |queue: &Queue| self.traced(stream, queue, event, || fence.hold(queue));
        if self.with_queue(state, stream, hold).transpose()?.is_some() {
            state.schedule.timeline.note_wait(stream, reached);
            state.schedule.advance(stream);
        }
        Ok(())
    }

    /// Blocks until `tick` is done. After an error it may not be: see `is_over`.
    pub(super) fn wait_for(&self, state: &mut LockedState<'_>, tick: Tick) -> Result<()> {
        if state.schedule.timeline.is_done(tick) {
            return Ok(());
        }
        let is_latest = tick == state.schedule.timeline.latest(tick.stream);
        let needs_fence = |open: &mut StreamState| !is_latest || open.has_foreign_work;
        if state.schedule.stream(tick.stream).is_some_and(needs_fence) {
            match self.fence_after(state, tick) {
                Ok(Some((reached, fence))) => {
                    state.unlocked(move || fence.wait())?;
                    state.schedule.complete(reached);
                    return Ok(());
                }
                // No fence can be recorded after a fault, but the stream can still be drained.
                Ok(None) | Err(Error::Fault { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        let latest = state.schedule.timeline.latest(tick.stream);
        self.with_queue(state, tick.stream, Queue::drain)
            .unwrap_or_else(|| self.driver.health())?;
        state.schedule.complete(latest);
        Ok(())
    }

    /// Waits for all of the ticks, even if some waits fail.
    pub(super) fn wait_for_all(&self, state: &mut LockedState<'_>, ticks: &[Tick]) -> Result<()> {
        ticks.iter().map(|&tick| self.wait_for(state, tick)).fold(Ok(()), both)
    }

    pub(super) fn wait_for_streams(&self, state: &mut LockedState<'_>) -> Result<()> {
        let ends = state.schedule.unfinished_ends();
        self.wait_for_all(state, &ends)
    }

    /// Asks the driver how far the tick's stream has got, without waiting for it or queueing on it.
    pub(super) fn poll(&self, state: &mut LockedState<'_>, tick: Tick) -> Result<()> {
        let stream = tick.stream;
        while !state.schedule.timeline.is_done(tick) {
            let Some((reached, fence)) =
                state.schedule.timeline.mark_after(Tick { stream, count: 0 })
            else {
                break;
            };
            let fence = fence.clone();
            if !state.unlocked(move || fence.is_reached())? {
                return Ok(());
            }
            state.schedule.complete(reached);
        }
        let latest = state.schedule.timeline.latest(stream);
        let is_done = state.schedule.timeline.is_done(tick);
        let Some(open) = state.schedule.stream(stream).filter(|_| !is_done) else { return Ok(()) };
        // The stream may never be idle, so its next operation leaves a fence to ask about.
        open.wants_fence = true;
        let counted = state.schedule.idle_means_done(stream);
        if counted && self.with_queue(state, stream, Queue::is_idle).transpose()? == Some(true) {
            state.schedule.complete(latest);
        }
        Ok(())
    }

    /// Like `poll`, but first records a fence if the stream has foreign work. Only a fence can tell how
    /// far such a stream has got, and the session may never queue the operation that would leave one.
    pub(super) fn poll_with_fence(&self, state: &mut LockedState<'_>, tick: Tick) -> Result<()> {
        let is_foreign =
            state.schedule.stream(tick.stream).is_some_and(|open| open.has_foreign_work);
        if is_foreign && state.schedule.timeline.mark_after(tick).is_none() {
            unless_captured(self.record_fence(state, tick.stream).map(drop))?;
        }
        self.poll(state, tick)
    }

    /// Runs `read` under the lock.
    pub fn with_timeline<R>(&self, read: impl FnOnce(&Timeline<Arc<Fence>>) -> R) -> R {
        read(&self.state.lock().schedule.timeline)
    }

    /// Lets the timeline learn whether `tick` is done, without waiting.
    pub fn ask_about(&self, tick: Tick) -> Result<()> {
        self.poll(&mut self.lock()?, tick)
    }

    /// Waits for the session's streams on a GPU. Call it before a driver call that itself waits for
    /// every running kernel, such as loading a module: the driver's wait stalls other threads'
    /// launches, and this one does not.
    pub fn wait_for_running_kernels(&self) -> Result<()> {
        if !self.driver.device().is_gpu() {
            return Ok(());
        }
        let mut state = self.lock_anyway()?;
        unless_captured(self.wait_for_streams(&mut state))?;
        // Modules that were dropped while kernels ran must not pile up.
        self.release_unless_captured(&mut state)
    }
}
