//! The start and the end of a recording.

use super::finished::Recording;
use super::log::Log;
use crate::session::lifecycle::Session;
use crate::session::scope::Scope;
use crate::session::stream::Stream;
use crate::types::fork::Shared;
use crate::{Error, Result};
use std::fmt;

/// A [`recording`](Stream::recording) that is no closure. It dereferences to the stream whose calls
/// are recorded. Dropping it frees what was allocated through that.
#[must_use]
pub struct Recorder {
    stream: Stream,
    log: Shared<Log>,
    /// `None` once it has ended.
    scope: Option<Scope>,
}

impl Recorder {
    /// Starts a recording, whose allocations are made on this stream.
    pub fn begin(stream: &Stream) -> Result<Self> {
        stream.refuse_recording(
            "a recording inside another",
            "call the same wrappers on the outer one",
        )?;
        let scope = Scope::begin(stream)?;
        let log =
            Shared::new(Log::begin(stream.engine(), scope.scope.expect("it has just begun"))?);
        Ok(Self {
            stream: Stream { log: Some(log.clone()), ..scope.share() },
            log,
            scope: Some(scope),
        })
    }

    /// Ends it. What was allocated and not freed goes to the outer scope, or to none.
    pub fn end(mut self) -> Result<Recording> {
        let (direct, (contents, unused)) = (self.stream.default_stream(), self.log.end()?);
        let freed = direct.free_all(unused);
        let recording = freed.and(Recording::new(direct, contents))?;
        self.scope.take().map_or(Ok(()), Scope::end_keeping_all).map(|()| recording)
    }
}

impl std::ops::Deref for Recorder {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.stream
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        // The caller is already getting an error or a panic, or has no use for it.
        if let Ok((contents, mut unused)) = self.log.end() {
            unused.extend(contents.temporaries.iter().map(|temporary| temporary.span));
            _ = self.stream.direct().free_all(unused);
        }
    }
}

impl fmt::Debug for Recorder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Recorder").field(&self.stream).finish()
    }
}

impl Stream {
    /// Runs `work` on a stream that records its launches, fills and copies instead of queueing them.
    /// Returns those, for [`replay`](Self::replay), and what `work` returned.
    ///
    /// Allocation happens now, once. A buffer that is freed inside belongs to the recording from then
    /// on. A slice that is uploaded is read now, and [`Pinned`](crate::Pinned) memory in each replay.
    /// `synchronize` does nothing, and a call that needs results on the host is refused. After an error
    /// or a panic, all that was allocated inside is freed, as in a [`scope`](Self::scope).
    ///
    /// ```
    /// # use devsession::Grid;
    /// # let session = devsession::Session::new()?;
    /// let add = session.compile("__global__ void add(int* x, int y) { *x += y; }")?.kernel("add")?;
    /// let total = session.zeros::<i32>(1)?;
    /// let (mut twice, ()) = session.recording(|session| unsafe {
    ///     session.launch(&add, Grid::new(1, 1), (total, 1))?;
    ///     session.launch(&add, Grid::new(1, 1), (total, 10))
    /// })?;
    /// unsafe { session.replay(&twice) }?;
    /// twice.set_argument(1, 1, 100)?;
    /// unsafe { session.replay(&twice) }?;
    /// assert_eq!(session.get(total, 0)?, 112);
    /// # devsession::Result::Ok(())
    /// ```
    pub fn recording<R>(&self, work: impl FnOnce(&Stream) -> Result<R>) -> Result<(Recording, R)> {
        self.try_recording(work)
    }

    /// As [`recording`](Self::recording), with the caller's own type of error.
    pub fn try_recording<R, E: From<Error>>(
        &self,
        work: impl FnOnce(&Stream) -> std::result::Result<R, E>,
    ) -> std::result::Result<(Recording, R), E> {
        let recorder = Recorder::begin(self)?;
        let result = work(&recorder)?;
        Ok((recorder.end()?, result))
    }
}

impl Session {
    /// As [`Stream::recording`], for wrappers that take a `&Session`. Calls on streams that are made
    /// from the session that `work` is given are recorded too.
    pub fn recording<R>(&self, work: impl FnOnce(&Session) -> Result<R>) -> Result<(Recording, R)> {
        self.try_recording(work)
    }

    /// As [`recording`](Self::recording), with the caller's own type of error.
    pub fn try_recording<R, E: From<Error>>(
        &self,
        work: impl FnOnce(&Session) -> std::result::Result<R, E>,
    ) -> std::result::Result<(Recording, R), E> {
        self.default.try_recording(|stream| work(&Session { default: stream.share() }))
    }
}
