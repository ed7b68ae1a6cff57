//! A queue of work, through which every operation goes.

use super::core::Core;
use super::recording::log::Log;
use crate::driver::Driver;
use crate::driver::queue::Queue;
use crate::engine::{Engine, OpenStream};
use crate::tracking::registry::ScopeId;
use crate::types::fork::Shared;
use crate::{Device, Error, Result};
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
    pub(super) scope: Option<ScopeId>,
    /// Where calls through this handle are recorded, instead of being queued.
    pub(super) log: Option<Shared<Log>>,
}

pub(super) struct StreamInner {
    open: OpenStream,
    core: Shared<Core>,
    /// The session's default stream, unless this is it.
    default: Option<Arc<StreamInner>>,
}

impl Stream {
    /// Opens a session's first stream.
    pub(super) fn open_default(core: &Shared<Core>, queue: Queue) -> Result<Self> {
        let open = core.engine.open_stream(queue)?;
        let inner = StreamInner { open, core: core.clone(), default: None };
        Ok(Self { inner: Arc::new(inner), scope: None, log: None })
    }

    /// Opens a stream in the same session and scope.
    pub(super) fn open_another(&self, queue: Queue) -> Result<Self> {
        let open = self.engine().open_stream(queue)?;
        let default = Some(self.default_stream().inner);
        let inner = StreamInner { open, core: self.core().clone(), default };
        Ok(Self { inner: Arc::new(inner), scope: self.scope, log: None })
    }

    /// The session's default stream, in no scope. Holding it does not keep the session open.
    #[inline]
    pub(super) fn default_stream(&self) -> Self {
        Self {
            inner: self.inner.default.as_ref().unwrap_or(&self.inner).clone(),
            scope: None,
            log: None,
        }
    }

    #[inline(always)]
    pub(super) fn core(&self) -> &Shared<Core> {
        &self.inner.core
    }

    #[inline(always)]
    pub(super) fn engine(&self) -> &Shared<Engine> {
        &self.core().engine
    }

    #[inline(always)]
    pub(super) fn driver(&self) -> &Arc<Driver> {
        self.engine().driver()
    }

    /// Another handle that does the same.
    pub(crate) fn share(&self) -> Self {
        Self { inner: self.inner.clone(), scope: self.scope, log: self.log.clone() }
    }

    /// A handle in the same scope that records nothing.
    pub(super) fn direct(&self) -> Self {
        Self { inner: self.inner.clone(), scope: self.scope, log: None }
    }

    /// How the engine knows it, for what happens at once in a recording too, such as allocation.
    #[inline(always)]
    pub(super) fn home(&self) -> &OpenStream {
        &self.inner.open
    }

    /// How the engine knows it, for work. A call that has no recorded form is refused here.
    #[inline(always)]
    pub(super) fn place(&self) -> Result<&OpenStream> {
        let remedy = "only launches, fills, copies within the session and `lend` can be replayed; \
                      make it before the recording, or between replays";
        self.refuse_recording("recording this call", remedy).map(|()| self.home())
    }

    #[inline(always)]
    pub(super) fn refuse_recording(&self, what: &'static str, remedy: &str) -> Result<()> {
        match &self.log {
            Some(log) => log.check_open().and(Err(Error::unrecordable(what, remedy))),
            None => Ok(()),
        }
    }

    #[inline(always)]
    pub(crate) fn refuse_recording_a_download(&self) -> Result<()> {
        let remedy = "nothing has run yet, so the host can't have the data; record `download_into` \
                      `Pinned` memory and look at that after a replay, or let `replay_while` test a flag";
        self.refuse_recording("recording a call that reads device memory on the host", remedy)
    }

    /// For pinned memory that the session can't tell when it is in use.
    pub(super) fn refuse_recording_foreign_pinned(&self) -> Result<()> {
        let remedy = "a recording can't keep it; use `Pinned` memory from this session";
        self.refuse_recording("recording a copy with another session's pinned memory", remedy)
    }

    /// The device that the work runs on.
    pub fn device(&self) -> &Device {
        self.driver().device()
    }

    /// Blocks until everything queued on this stream has run.
    pub fn synchronize(&self) -> Result<()> {
        match &self.log {
            Some(log) => log.check_open(),
            None => {
                let waited = self.engine().synchronize_stream(self.home());
                self.engine().flush_trace();
                waited
            }
        }
    }
}

impl Drop for StreamInner {
    fn drop(&mut self) {
        let engine = &self.core.engine;
        engine.driver().defer(engine.close_stream(&self.open));
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({} of {})", self.home().index(), self.engine().id())
    }
}
