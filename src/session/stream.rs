//! A queue of work, through which every operation goes.

use super::core::Core;
use crate::driver::Driver;
use crate::driver::queue::Queue;
use crate::engine::{Engine, OpenStream};
use crate::tracking::registry::ScopeId;
use crate::types::fork::Shared;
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
    pub(super) scope: Option<ScopeId>,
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
        Ok(Self { inner: Arc::new(inner), scope: None })
    }

    /// Opens a stream in the same session and scope.
    pub(super) fn open_another(&self, queue: Queue) -> Result<Self> {
        let open = self.engine().open_stream(queue)?;
        let default = Some(self.default_stream().inner);
        let inner = StreamInner { open, core: self.core().clone(), default };
        Ok(Self { inner: Arc::new(inner), scope: self.scope })
    }

    /// The session's default stream, in no scope. Holding it does not keep the session open.
    #[inline]
    pub(super) fn default_stream(&self) -> Self {
        Self { inner: self.inner.default.as_ref().unwrap_or(&self.inner).clone(), scope: None }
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

    /// How the engine knows it.
    #[inline(always)]
    pub(super) fn place(&self) -> &OpenStream {
        &self.inner.open
    }

    /// The device that the work runs on.
    pub fn device(&self) -> &Device {
        self.driver().device()
    }

    /// Blocks until everything queued on this stream has run.
    pub fn synchronize(&self) -> Result<()> {
        self.engine().synchronize_stream(self.place())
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
        write!(f, "Stream({} of {})", self.place().index(), self.engine().id())
    }
}
