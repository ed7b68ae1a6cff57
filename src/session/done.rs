//! Waiting without keeping a core busy: as a future, or asleep.

use super::stream::Stream;
use crate::Result;
use crate::engine::{Engine, Milestone, OpenStream};
use crate::host::watch::{Watch, sleep_until};
use crate::types::fork::Shared;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

type Question = Box<dyn Fn() -> Result<bool> + Send + Sync>;

/// The end of some work, from the `done` of a [`Stream`], an [`Event`](crate::Event) or
/// [`Pinned`](crate::Pinned) memory. Await it under any executor, or [`wait`](Self::wait) for it.
///
/// It stands for the work that had been queued when it was made, borrows nothing, and can be dropped
/// at any time: the work goes on. A fault ends it with that error. It ends late by a sixteenth of the
/// time waited or 5 ms, whichever is less, and the system's delay in waking a thread. If no other future is
/// waiting, it asks without a pause for its first 40 µs.
///
/// ```
/// # async fn example(session: &devsession::Session) -> devsession::Result<()> {
/// let (data, mut host) = (session.zeros::<f32>(1 << 20)?, session.pinned::<f32>(1 << 20)?);
/// session.download_into(&data, &mut host)?;
/// host.done().await?;
/// assert_eq!(host.as_slice()?[0], 0.0); // This no longer blocks.
/// # Ok(()) }
/// ```
#[must_use = "it does nothing unless it is awaited or waited for"]
pub struct Done {
    is_done: Shared<Question>,
    watch: Shared<Arc<Watch>>,
}

impl Done {
    pub(crate) fn when(is_done: impl Fn() -> Result<bool> + Send + Sync + 'static) -> Self {
        let is_done = Shared::new(Box::new(is_done) as Question);
        let asked = is_done.clone();
        Self { is_done, watch: Shared::new(Watch::new(move || asked() != Ok(false))) }
    }

    pub(crate) fn at(engine: &Shared<Engine>, milestone: Result<Milestone>) -> Self {
        let engine = engine.clone();
        Self::when(move || engine.has_passed(milestone.as_ref().map_err(Clone::clone)?))
    }

    /// Blocks until the work has run, and sleeps meanwhile. `synchronize` returns sooner, but keeps a
    /// core busy on a GPU.
    pub fn wait(self) -> Result<()> {
        sleep_until(&*self.is_done)
    }
}

impl Future for Done {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        while !(self.is_done)()? {
            if !self.watch.should_spin() {
                self.watch.wake_later(context.waker())?;
                return Poll::Pending;
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl fmt::Debug for Done {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Done")
    }
}

impl Stream {
    /// Whether everything queued on this stream has run. Does not block.
    pub fn is_done(&self) -> Result<bool> {
        self.engine().is_stream_done(self.for_question()?)
    }

    fn for_question(&self) -> Result<&OpenStream> {
        self.unrecorded(
            "asking about work that is being recorded",
            "ask the stream that replays it",
        )
    }

    /// The end of what is on this stream now. Does not block.
    pub fn done(&self) -> Done {
        Done::at(
            self.engine(),
            self.for_question().and_then(|stream| self.engine().after_stream(stream)),
        )
    }
}
