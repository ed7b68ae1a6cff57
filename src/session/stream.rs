//! A queue of work, through which every operation goes.

use super::scope::Scope;
use super::state::{Core, Shared};
use crate::driver::Queue;
use crate::{Device, Result};
use std::fmt;
use std::sync::Arc;

/// A queue of work on a session's device, and the operations that can go on it.
///
/// A [`Session`](crate::Session) dereferences to its default stream, and
/// [`Session::stream`](crate::Session::stream) makes more. Work on different streams overlaps,
/// except where it touches the same memory: results are those of running the calls in the order in
/// which they were made.
///
/// Dropping a stream blocks until its work is done. Once its session is gone, every call fails with
/// [`Error::Closed`](crate::Error::Closed).
pub struct Stream {
    pub(super) inner: Arc<StreamInner>,
    /// Where allocations through this handle are noted.
    pub(super) scope: Option<Arc<Scope>>,
}

/// A stream's place in the session's schedule.
pub(super) struct StreamInner {
    index: usize,
    queue: Arc<Queue>,
    core: Shared,
}

impl Stream {
    pub(super) fn open(core: &Shared, queue: Queue, scope: Option<Arc<Scope>>) -> Result<Self> {
        let queue = Arc::new(queue);
        let index = core.lock()?.schedule.open(queue.clone())?;
        Ok(Self { inner: Arc::new(StreamInner { index, queue, core: core.clone() }), scope })
    }

    #[inline]
    pub(super) fn core(&self) -> &Shared {
        &self.inner.core
    }

    #[inline]
    pub(super) fn index(&self) -> usize {
        self.inner.index
    }

    #[inline]
    pub(super) fn queue(&self) -> &Queue {
        &self.inner.queue
    }

    /// The device that the work runs on.
    pub fn device(&self) -> &Device {
        self.core().driver.device()
    }

    /// Blocks until everything queued on this stream has run.
    pub fn synchronize(&self) -> Result<()> {
        let mut state = self.core().lock()?;
        let end = state.schedule.end(self.index());
        self.core().wait_for(&mut state, end)
    }
}

impl Core {
    fn retire(&self, stream: usize) -> Result<()> {
        let mut state = self.lock_anyway()?;
        if !state.schedule.is_open(stream) {
            return Ok(());
        }
        // Other streams may add waits to it while the lock is released, but no work.
        let end = state.schedule.end(stream);
        let outcome = self.wait_for(&mut state, end);
        state.schedule.retire(stream);
        outcome
    }
}

impl Drop for StreamInner {
    fn drop(&mut self) {
        if !self.core.driver.process.has_forked() {
            self.core.driver.defer(self.core.retire(self.index));
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({} of {})", self.index(), self.core().id)
    }
}
