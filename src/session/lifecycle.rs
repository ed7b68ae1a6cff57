//! The session itself: its streams, waiting for all of them, and its end.

use super::check::report;
use super::stream::Stream;
use crate::driver::queue::Queue;
use crate::{Error, Result};
use std::fmt;

/// Owns buffers on one device, and lends out [`Buffer`](crate::Buffer) handles to them.
///
/// It dereferences to its default [`Stream`], which has the operations: allocation, copies and
/// launches. On a GPU that stream is ordered with CUDA's legacy stream, so a plain `<<<>>>` launch
/// needs no synchronisation.
///
/// Threads can share a session. Dropping it waits for its work and frees its buffers.
pub struct Session {
    pub(super) default: Stream,
}

impl Session {
    /// Makes another stream, whose work can overlap with that of the others.
    pub fn stream(&self) -> Result<Stream> {
        if self.log.is_some() {
            return Ok(self.share());
        }
        self.open_another(Queue::new(self.driver(), false)?)
    }

    /// Blocks until the work on all of the session's streams has run. It also reports an error that
    /// dropping a stream, a module or pinned memory could not.
    pub fn synchronize(&self) -> Result<()> {
        if let Some(log) = &self.log {
            return log.check_open();
        }
        let waited = self.engine().synchronize();
        self.engine().flush_trace();
        waited?;
        self.driver().take_deferred()
    }

    /// Returns to the system the device, pinned and staging memory that nothing uses. If there is
    /// any, it blocks until the work on all streams has run.
    pub fn trim(&self) -> Result<()> {
        self.engine().check_open()?;
        self.core().transfer.retire_idle(self.engine());
        self.engine().trim()?;
        self.engine().trace_memory();
        self.driver().take_deferred()
    }

    /// Does what dropping the session does, and reports what went wrong.
    pub fn close(self) -> Result<()> {
        let (outcome, driver) = (self.shut(), self.driver().clone());
        driver.process.check()?;
        drop(self);
        driver.release_spare_events();
        outcome.and(driver.take_deferred())
    }

    fn shut(&self) -> Result<()> {
        let (core, audit) = (self.core(), self.audit());
        if core.engine.has_exports() {
            // Its pool will outlast it, and should hold no more than it must.
            let live = self.live().map(|live| live.into_iter().map(|(span, _)| span).collect());
            self.driver()
                .defer(live.and_then(|live| self.free_all(live)).and_then(|()| core.engine.trim()));
        }
        if !core.engine.stop()? {
            return Ok(());
        }
        core.transfer.retire_idle(&core.engine);
        let closed = core.engine.close();
        core.engine.flush_trace();
        let builtin = core.builtin.lock().take();
        let repeat_test = core.repeat_test.lock().take();
        let capture_queues = std::mem::take(&mut *core.capture_queues.lock());
        drop((builtin, repeat_test, capture_queues));
        core.transfer.crew().dismiss();
        audit.and(closed).and(self.driver().health()).and(self.driver().take_deferred())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // A scope's view of the session does not own it.
        if self.scope.is_none() {
            match self.shut() {
                Ok(()) | Err(Error::Forked) => {}
                Err(error) => {
                    report(format_args!("while dropping {}: {error}", self.engine().id()))
                }
            }
        }
    }
}

impl std::ops::Deref for Session {
    type Target = Stream;

    #[inline]
    fn deref(&self) -> &Stream {
        &self.default
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Session({})", self.engine().id())
    }
}
