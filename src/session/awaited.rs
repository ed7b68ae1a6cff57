//! Copies of ordinary memory that a task can await, and cancel by dropping them.
//!
//! The device never has the caller's memory. A copy goes through pinned memory of its whole size, so the device's
//! part is one call, which is made whole or not at all. The task moves the host's part in steps, and lets other
//! tasks run between them.

use super::buffer::Buffer;
use super::done::Done;
use super::pinned::Pinned;
use super::stream::Stream;
use crate::engine::Tag;
use crate::host::threads;
use crate::types::fork::Shared;
use crate::types::handle::element_size;
use crate::types::limits::byte_size;
use crate::{AsHandle, Element, Error, Handle, Result};
use std::sync::{Arc, Mutex};
use std::task::Poll;

/// One core copies this much into new memory in about 0.2 ms.
const STEP_BYTES: usize = 256 << 10;
/// The pinned memory that a stream's earlier copies may hold, or twice a copy's own if that is more.
const MAX_BACKLOG: usize = 16 << 20;

impl Stream {
    /// Like [`upload`](Self::upload), as a future. It ends once it is done with `from`, and waits for
    /// the device only if the stream is far behind with such copies. Dropping it leaves nothing behind.
    #[track_caller]
    pub fn upload_async<T: Element>(&self, from: &[T]) -> impl Future<Output = Result<Buffer<T>>> {
        let tag = Tag::of::<T>();
        async move {
            let staged = self.stage(from).await?;
            let buffer = Buffer::from(self.allocate(size_of_val(from), tag)?);
            self.write(&buffer, &staged).map(|()| buffer)
        }
    }

    /// Like [`write`](Self::write), as a future. The write is made as the future ends, which waits as
    /// `upload_async` does. If it is dropped before that, the buffer is unchanged.
    pub async fn write_async<T: Element>(&self, to: impl AsHandle<T>, from: &[T]) -> Result<()> {
        let to = Handle::of(to);
        self.match_len(to, "the source", from.len())?;
        self.write(to, &self.stage(from).await?)
    }

    /// Like [`download`](Self::download), as a future. It gives one state of the buffer, from some time after
    /// its first poll. It can be dropped at any time, and so can the buffer then.
    pub async fn download_async<T: Element>(&self, from: impl AsHandle<T>) -> Result<Vec<T>> {
        let from = Handle::of(from);
        self.for_download()?;
        let mut staged = self.pinned_in_task::<T>(from.len()).await?;
        self.download_into(from, &mut staged)?;
        staged.done().await?;
        // Huge pages would each take the task a long step to fault in.
        let mut values = Vec::new();
        values.try_reserve_exact(from.len()).map_err(|_| Error::no_host_memory(from.span.bytes))?;
        for (index, step) in staged.as_slice()?.chunks(step_len::<T>()).enumerate() {
            pause_unless(index == 0).await;
            values.extend_from_slice(step);
        }
        Ok(values)
    }

    async fn stage<T: Element>(&self, from: &[T]) -> Result<Pinned<T>> {
        self.unrecorded("recording an awaited copy", "record `upload` or `write` instead")?;
        let mut staged = self.pinned_in_task::<T>(from.len()).await?;
        let steps =
            staged.as_mut_slice()?.chunks_mut(step_len::<T>()).zip(from.chunks(step_len::<T>()));
        for (index, (to, from)) in steps.enumerate() {
            pause_unless(index == 0).await;
            to.copy_from_slice(from);
        }
        Ok(staged)
    }

    /// Pinned memory that is not cleared. Pinning more takes milliseconds, so a thread of its own does that.
    async fn pinned_in_task<T: Element>(&self, len: usize) -> Result<Pinned<T>> {
        let bytes = byte_size(len, element_size::<T>())?;
        loop {
            if let Some(kept) = self.engine().take_pinned(bytes, Tag::of::<T>())? {
                return Ok(Pinned::own(self, kept));
            }
            if self.engine().pinned_backlog(self.in_engine())? < MAX_BACKLOG.max(2 * bytes) {
                break;
            }
            // The copy would be queued behind that work anyway.
            self.done().await?;
        }
        let (stream, made) = (self.direct(), Shared::from(Arc::new(Mutex::new(None))));
        let (given, asked) = (made.clone(), made.clone());
        let pin = move || {
            let pinned = stream.pinned::<T>(len);
            _ = given.lock().map(|mut made| *made = Some(pinned));
        };
        threads::spawn(c"devsession-pin", pin)
            .map_err(|error| Error::system("pthread_create", &error))?;
        Done::when(move || Ok(asked.lock().is_ok_and(|made| made.is_some()))).await?;
        made.lock().ok().and_then(|mut made| made.take()).unwrap_or(Err(Error::Closed))
    }
}

fn step_len<T>() -> usize {
    STEP_BYTES.div_ceil(element_size::<T>())
}

/// Lets the executor run its other tasks.
async fn pause_unless(mut has_paused: bool) {
    std::future::poll_fn(|context| match std::mem::replace(&mut has_paused, true) {
        true => Poll::Ready(()),
        false => {
            context.waker().wake_by_ref();
            Poll::Pending
        }
    })
    .await
}
