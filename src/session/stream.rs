//! A queue of work, through which every operation goes.

use super::command::{Recorder, threads_recorder};
use super::core::Core;
use crate::driver::Driver;
use crate::driver::queue::Queue;
use crate::engine::{Claim, Engine, OpenStream, Turn, Uses};
use crate::types::fork::Shared;
use crate::types::handle::Span;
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
/// A method that "does not block" waits for no work on the device. Like any other, it waits while
/// another thread is in a call on the same bytes, while a spilled buffer finds room, and while the
/// driver's own queue is full. On a stream that other code is capturing, it also waits for earlier work
/// on its buffers on other streams.
///
/// A clone is the same stream, and can go to another thread. Its work goes on when the last clone is dropped,
/// which waits for that only if the stream is another library's. Once its session is gone, every call fails with [`Error::Closed`].
#[derive(Clone)]
pub struct Stream {
    inner: Shared<StreamInner>,
    pub(crate) route: Route,
}

/// Where the calls on one `Stream` value go.
#[derive(Clone)]
pub(crate) enum Route {
    /// To the queue, unless the calling thread is inside a recording's closure.
    Usual,
    /// To the queue, for the library's own calls.
    Direct,
    Recorded(Shared<dyn Recorder>),
}

pub(crate) struct StreamInner {
    open: OpenStream,
    core: Shared<Core>,
    /// The core's engine, one load nearer to every call.
    engine: Shared<Engine>,
    /// The session's default stream, unless this is it.
    default: Option<Shared<StreamInner>>,
}

impl StreamInner {
    #[inline(always)]
    pub fn engine(&self) -> &Shared<Engine> {
        &self.engine
    }
}

impl Stream {
    /// Opens a session's first stream.
    pub(crate) fn open_default(core: &Shared<Core>, queue: Queue) -> Result<Self> {
        Self::open(core, queue, None)
    }

    /// Opens another stream in the same session.
    pub(crate) fn open_another(&self, queue: Queue) -> Result<Self> {
        Self::open(self.core(), queue, Some(self.default_inner().clone()))
    }

    fn open(
        core: &Shared<Core>,
        queue: Queue,
        default: Option<Shared<StreamInner>>,
    ) -> Result<Self> {
        let (open, engine) = (core.engine.open_stream(queue)?, core.engine.clone());
        let inner = Shared::new(StreamInner { open, core: core.clone(), engine, default });
        Ok(Self { inner, route: Route::Usual })
    }

    pub(crate) fn direct_on(inner: Shared<StreamInner>) -> Self {
        Self { inner, route: Route::Direct }
    }

    /// What takes this thread's calls in place of the queue.
    #[inline(always)]
    pub(crate) fn recorder(&self) -> Option<Shared<dyn Recorder>> {
        match &self.route {
            Route::Usual if self.engine().has_recorders() => threads_recorder(self.engine().id()),
            Route::Usual | Route::Direct => None,
            Route::Recorded(recorder) => Some(recorder.clone()),
        }
    }

    /// The same stream, whose calls are not recorded.
    pub(crate) fn direct(&self) -> Self {
        Self::direct_on(self.inner.clone())
    }

    #[inline(always)]
    pub(crate) fn default_inner(&self) -> &Shared<StreamInner> {
        self.inner.default.as_ref().unwrap_or(&self.inner)
    }

    /// The session's default stream, whose calls are not recorded.
    pub(crate) fn default_stream(&self) -> Self {
        Self::direct_on(self.default_inner().clone())
    }

    #[inline(always)]
    pub(crate) fn core(&self) -> &Shared<Core> {
        &self.inner.core
    }

    #[inline(always)]
    pub(crate) fn engine(&self) -> &Shared<Engine> {
        self.inner.engine()
    }

    #[inline(always)]
    pub(crate) fn driver(&self) -> &Arc<Driver> {
        self.engine().driver()
    }

    /// The engine's name for this stream.
    #[inline(always)]
    pub(crate) fn in_engine(&self) -> &OpenStream {
        &self.inner.open
    }

    /// Like `in_engine`, for a call that can't be recorded. A recording refuses it with these words.
    #[inline(always)]
    pub(crate) fn unrecorded(&self, what: &'static str, remedy: &str) -> Result<&OpenStream> {
        match self.recorder() {
            Some(recorder) => recorder.check_open().and(Err(Error::unrecordable(what, remedy))),
            None => Ok(self.in_engine()),
        }
    }

    /// Like `unrecorded`, for a call whose result the host waits for.
    #[inline(always)]
    pub(crate) fn for_download(&self) -> Result<&OpenStream> {
        let remedy = "nothing has run yet, so the host can't have the data; record `download_into` \
                      `Pinned` memory and look at that after a replay, or let `replay_while` test a flag";
        self.unrecorded("recording a call that reads device memory on the host", remedy)
    }

    /// Like `unrecorded`, for any other call.
    #[inline(always)]
    pub(crate) fn for_work(&self) -> Result<&OpenStream> {
        let remedy = "only launches, fills, copies within the session and `lend` can be replayed; \
                      make it before the recording, or between replays";
        self.unrecorded("recording this call", remedy)
    }

    /// Claims a span for work that is no `Command`, and returns its address.
    #[inline(always)]
    pub(crate) fn acquire(&self, span: &Span, write: bool) -> Result<(Claim<'_>, u64)> {
        self.engine().acquire(self.for_work()?, |uses| {
            if write { uses.overwrite(span) } else { uses.buffer(span, false) }
        })
    }

    /// Makes this thread's next calls count as one, until the result is dropped. They use only what
    /// `declare` declares. Recorded calls need nothing, since a replay is one call.
    pub(crate) fn as_one_call(
        &self,
        declare: impl FnMut(&mut Uses<'_>) -> Result<()>,
    ) -> Result<Option<Turn<'_>>> {
        self.recorder().is_none().then(|| self.engine().reserve(false, declare)).transpose()
    }

    /// Keeps other threads from writing the span until the result is dropped, so that several reads
    /// of it agree. Meanwhile the caller uses no other buffer but ones that it makes.
    pub(crate) fn freeze(&self, span: &Span) -> Result<Turn<'_>> {
        self.engine().reserve(true, |uses| uses.buffer(span, false).map(drop))
    }

    /// The device that the work runs on.
    pub fn device(&self) -> &Device {
        self.driver().device()
    }

    /// Blocks until everything queued on this stream has run.
    pub fn synchronize(&self) -> Result<()> {
        match self.recorder() {
            Some(recorder) => recorder.check_open(),
            None => self.engine().synchronize_stream(self.in_engine()),
        }
    }

    /// Drops the stream once its work has run. As with any drop, an error goes to the session's next `synchronize`.
    #[cfg(feature = "capi")]
    pub(crate) fn drop_when_done(self) {
        self.engine().driver().defer(self.engine().drain_stream(self.in_engine()));
    }

    /// Fails unless the handle is a good one.
    pub(crate) fn check_handle(&self, span: &Span) -> Result<()> {
        self.engine().inspect(span, |_, _| ())
    }

    /// How an error refers to a handle, if it is a good one.
    pub(crate) fn name(&self, span: &Span) -> Result<String> {
        self.engine().inspect(span, |entry, _| match span.bytes == entry.bytes {
            true => entry.name(),
            false => format!("a slice of {}", entry.name()),
        })
    }

    /// Like `name`, for all of the handle's buffer.
    pub(crate) fn buffer_name(&self, span: &Span) -> Result<String> {
        self.engine().inspect(span, |entry, _| entry.name())
    }
}

impl Drop for StreamInner {
    fn drop(&mut self) {
        self.engine().driver().defer(self.engine().close_stream(&self.open));
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({} of {})", self.in_engine().index(), self.engine().id())
    }
}
