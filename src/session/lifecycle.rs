//! The session itself: its streams, waiting for all of them, and its end.

use super::check::{Check, report};
use super::stream::{Route, Stream};
use crate::driver::queue::Queue;
use crate::host::process::finish_within;
use crate::types::fork::PerProcess;
use crate::types::handle::Span;
use crate::types::lock::{Lock, Rank};
use crate::{Error, Result};
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

/// How long an exit waits for the work on the buffers whose guards it looks at.
const EXIT_GRACE: Duration = Duration::from_secs(5);

/// Holds the memory on one device, and orders the work on it.
///
/// It dereferences to its default [`Stream`], which has the operations: allocation, copies and
/// launches. On a GPU that stream is ordered with CUDA's legacy stream, so a plain `<<<>>>` launch
/// needs no synchronisation.
///
/// Threads can share a session, and a clone is the same session. Dropping the last clone closes it, which
/// blocks until its work is done, and frees all of its buffers.
#[derive(Clone)]
pub struct Session {
    pub(crate) default: Stream,
    _closer: Arc<Closer>,
}

/// Closes the session of this default stream when it is dropped.
struct Closer(Stream);

impl Session {
    pub(crate) fn over(default: Stream) -> Self {
        let closer = Arc::new(Closer(default.clone()));
        if default.core().check != Check::Off {
            audit_at_exit(&closer);
        }
        Self { _closer: closer, default }
    }

    /// Makes another stream, whose work can overlap with that of the others. Does not block.
    pub fn stream(&self) -> Result<Stream> {
        self.stream_with_priority(0)
    }

    /// Like [`stream`](Self::stream). A GPU starts its kernels' blocks before those that wait on streams
    /// with a lower number, but stops no block that is running. Other streams have 0, and a number past the
    /// device's highest, which is 5 on an H100, counts as that. Results don't depend on it.
    pub fn stream_with_priority(&self, priority: u32) -> Result<Stream> {
        match &self.route {
            Route::Recorded(recorder) => recorder.check_open().map(|()| self.default.clone()),
            _ => self.open_another(Queue::with_priority(self.driver(), false, priority)?),
        }
    }

    /// Blocks until the work on all of the session's streams has run and, once a buffer has been
    /// [exposed](Stream::expose), all other work on the GPU. It also reports an error that dropping a buffer,
    /// a stream, a module or pinned memory could not.
    pub fn synchronize(&self) -> Result<()> {
        match self.recorder() {
            Some(recorder) => recorder.check_open(),
            None => self
                .engine()
                .synchronize()
                .and_then(|()| self.driver().take_deferred())
                .and_then(|()| self.check_exposed()),
        }
    }

    /// Returns to the system the device, pinned and staging memory that nothing uses. If there is
    /// any, it blocks until the work on all streams has run.
    pub fn trim(&self) -> Result<()> {
        self.engine().check_open()?;
        self.core().transfer.retire_idle(self.engine());
        self.engine().trim(self.in_engine())?;
        self.driver().take_deferred()
    }

    /// Closes the session now, for all of its clones, and reports what went wrong. Blocks until its work
    /// is done.
    pub fn close(self) -> Result<()> {
        let (outcome, driver) = (self.shut(), self.driver().clone());
        driver.process.check()?;
        drop(self);
        driver.release_spare_events();
        outcome.and(driver.take_deferred())
    }
}

impl Stream {
    fn shut(&self) -> Result<()> {
        let (core, audit) = (self.core(), self.audit());
        if core.engine.has_exports() {
            // The exports keep the pool after the session has closed, so it should hold no more than it must.
            let free_all =
                |live: Vec<(Span, _)>| live.iter().for_each(|(span, _)| _ = self.free_span(span));
            let live = core.engine.begin_closing().and_then(|()| self.live(|_| true));
            self.driver()
                .defer(live.map(free_all).and_then(|()| core.engine.trim(self.in_engine())));
        }
        if !core.engine.stop(Box::new(self.default_stream()))? {
            return Ok(());
        }
        core.transfer.retire_idle(&core.engine);
        let closed = core.engine.close();
        let builtin = core.builtin.lock().take();
        let repeat_test = core.repeat_test.lock().take();
        let capture_queues = std::mem::take(&mut *core.capture_queues.lock());
        drop((builtin, repeat_test, capture_queues));
        core.transfer.crew().dismiss();
        audit.and(closed).and(self.driver().health()).and(self.driver().take_deferred())
    }
}

/// Has a session that is still open when the process exits say what closing it would.
fn audit_at_exit(closer: &Arc<Closer>) {
    static OPEN: PerProcess<Lock<Vec<Weak<Closer>>>> =
        PerProcess::new(|| Lock::new(Rank::Engines, vec![]));
    extern "C" fn audit_all() {
        finish_within(EXIT_GRACE, || {
            let open = std::mem::take(&mut *OPEN.get().lock());
            for closer in open.iter().filter_map(Weak::upgrade) {
                match closer.0.audit() {
                    Ok(()) | Err(Error::Closed) => {}
                    Err(error) => report(format_args!("at exit: {error}")),
                }
            }
        });
    }
    let mut open = OPEN.get().lock();
    open.retain(|other| other.strong_count() > 0);
    open.push(Arc::downgrade(closer));
    // `exit` calls the latest function first, so this runs before the session's driver shuts down.
    // SAFETY: the library stays loaded.
    unsafe { libc::atexit(audit_all) };
}

impl Drop for Closer {
    fn drop(&mut self) {
        match self.0.shut() {
            Ok(()) | Err(Error::Forked) => {}
            Err(error) => report(format_args!("while dropping {}: {error}", self.0.engine().id())),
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
