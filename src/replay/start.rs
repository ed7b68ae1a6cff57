//! The start and the end of a recording.

use super::log::Log;
use super::recording::Recording;
use crate::session::command::{Recorder, recording_this_thread};
use crate::session::stream::Route;
use crate::types::fork::Shared;
use crate::{Error, Result, Session, Stream};
use std::sync::Arc;

/// A recording that is under way. Dropping it forgets the calls.
pub(crate) struct OpenRecording {
    /// The stream whose calls are recorded.
    pub stream: Stream,
    log: Shared<Log>,
}

impl OpenRecording {
    /// Starts a recording, whose allocations are made on this stream.
    pub fn begin(stream: &Stream) -> Result<Self> {
        if let Route::Recorded(_) = stream.route {
            stream.unrecorded(
                "a recording inside another",
                "call the same wrappers on the outer one",
            )?;
        }
        let (log, mut stream) = (Arc::new(Log::begin(stream.direct())?), stream.clone());
        stream.route = Route::Recorded(Shared::from(log.clone() as Arc<dyn Recorder>));
        Ok(Self { stream, log: log.into() })
    }

    pub fn end(self) -> Result<Recording> {
        Recording::new(&self.stream.direct(), self.log.end()?.unwrap_or_default())
    }
}

impl Drop for OpenRecording {
    fn drop(&mut self) {
        // The caller is already getting an error or a panic, or has no use for the recording.
        if let Ok(Some(contents)) = self.log.end() {
            let new: Vec<_> = contents.temporaries.survivors().into_values().collect();
            _ = self.stream.engine().set_unfilled(&new, true);
        }
    }
}

impl Stream {
    /// Runs `work` on a stream that records its launches, fills and copies instead of queueing them.
    /// Returns those, for [`replay`](Self::replay), and what `work` returned. This thread's calls on the
    /// session's other handles and streams are recorded too.
    ///
    /// Allocation happens now, once. A buffer that is dropped inside belongs to the recording from then
    /// on. A slice that is uploaded is read now, and [`Pinned`](crate::Pinned) memory in each replay.
    /// `synchronize` does nothing, and a call that needs results on the host is refused. It blocks as
    /// the allocations and uploads inside do.
    ///
    /// A download through another handle than `work`'s runs at once, unless a step writes its
    /// buffer. After a launch that may follow or store a pointer, the recording keeps every buffer
    /// that this thread frees, and refuses to resize one, since that launch may use it.
    ///
    /// ```
    /// # use devsession::Grid;
    /// # let session = devsession::Session::new()?;
    /// let add = session.compile("__global__ void add(int* x, int y) { *x += y; }")?.kernel("add")?;
    /// let total = session.zeros::<i32>(1)?;
    /// let (mut twice, ()) = session.recording(|session| unsafe {
    ///     session.launch(&add, Grid::new(1, 1), (&total, 1))?;
    ///     session.launch(&add, Grid::new(1, 1), (&total, 10))
    /// })?;
    /// unsafe { session.replay(&twice) }?;
    /// twice.set_argument(1, 1, 100)?;
    /// unsafe { session.replay(&twice) }?;
    /// assert_eq!(session.get(&total, 0)?, 112);
    /// # devsession::Result::Ok(())
    /// ```
    pub fn recording<R>(&self, work: impl FnOnce(&Stream) -> Result<R>) -> Result<(Recording, R)> {
        self.try_recording(work)
    }

    /// As [`recording`](Self::recording), with the caller's own type of error. It blocks likewise.
    pub fn try_recording<R, E: From<Error>>(
        &self,
        work: impl FnOnce(&Stream) -> std::result::Result<R, E>,
    ) -> std::result::Result<(Recording, R), E> {
        let open = OpenRecording::begin(self)?;
        let recorder = open.stream.recorder().expect("it records");
        let result = recording_this_thread(self.engine().id(), recorder, || work(&open.stream))?;
        Ok((open.end()?, result))
    }
}

impl Session {
    /// As [`Stream::recording`], for wrappers that take a `&Session`. It blocks as the allocations and uploads inside do.
    pub fn recording<R>(&self, work: impl FnOnce(&Session) -> Result<R>) -> Result<(Recording, R)> {
        self.try_recording(work)
    }

    /// As [`recording`](Self::recording), with the caller's own type of error. It blocks likewise.
    pub fn try_recording<R, E: From<Error>>(
        &self,
        work: impl FnOnce(&Session) -> std::result::Result<R, E>,
    ) -> std::result::Result<(Recording, R), E> {
        self.default.try_recording(|stream| {
            let mut recorded = self.clone();
            recorded.default = stream.clone();
            work(&recorded)
        })
    }
}
