//! Device memory that frees itself.
//!
//! Buffers, rows, deep copies and arenas each hold an [`Owner`]. An owner must reach its session when
//! it is dropped, even after the session has closed. A reference count of its own would add half to the
//! cost of an allocation, so the engine counts owners under the lock that allocating takes anyway, and
//! a session that closes leaves its default stream alive for the last of them.

use super::arg::device_memory;
use super::stream::{Stream, StreamInner};
use crate::types::fork::{Shared, Uncounted};
use crate::types::handle::{DeviceRows, Span};
use crate::{AsHandle, DeviceView, Element, Error, Handle, Result};
use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

/// Frees one allocation when it is dropped.
pub(crate) struct Owner {
    /// The one span that may free the allocation.
    span: Span,
    /// The session's default stream, or `None` once the allocation has been left with the session.
    stream: Option<Uncounted<StreamInner>>,
}

impl Owner {
    /// # Safety
    /// The stream's engine has just counted one more owner, which this is.
    #[inline(always)]
    pub unsafe fn counted(stream: &Stream, span: Span) -> Self {
        Self { span, stream: Some(Shared::uncounted(stream.default_inner())) }
    }

    /// Takes over an allocation that nothing owns. That fails only if the session has closed.
    pub fn new(stream: &Stream, span: Span) -> Result<Self> {
        stream.engine().add_owner(&span)?;
        // SAFETY: it was just counted.
        Ok(unsafe { Self::counted(stream, span) })
    }

    /// All of the allocation, in a form that can't free it.
    #[inline(always)]
    pub fn span(&self) -> Span {
        Span { can_free: false, ..self.span }
    }

    /// Leaves the allocation with the session, and returns the span that can free it.
    pub fn give_up(&mut self) -> Span {
        if let Some(stream) = self.default_stream() {
            self.stream = None;
            stream.engine().remove_owner(&self.span);
        }
        self.span
    }

    /// An owner that names the same allocation, and does not free it.
    #[cfg(feature = "capi")]
    pub fn alias(&self) -> Self {
        Self { span: self.span(), stream: None }
    }

    /// Frees the allocation now, and reports what a drop would keep for later.
    pub fn free(mut self) -> Result<()> {
        self.default_stream().map_or(Ok(()), |stream| stream.free_span(&self.give_up()))
    }

    fn default_stream(&self) -> Option<Stream> {
        // SAFETY: the engine counts this owner, so the session or the engine has a share of the stream.
        self.stream.map(|stream| Stream::direct_on(unsafe { stream.share() }))
    }

    #[cold]
    fn drop_slowly(&mut self) {
        let Some(stream) = self.default_stream() else { return };
        match stream.free_span(&self.give_up()) {
            // Nothing was left to free.
            Err(Error::Freed | Error::Closed | Error::Forked | Error::Fault { .. }) => {}
            freed => stream.driver().defer(freed),
        }
    }
}

impl Drop for Owner {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: as in `default_stream`. Once `free_warm` has stopped counting this owner, it only
        // unlocks, which a mutex allows beside its own destruction.
        let is_freed = |stream: Uncounted<StreamInner>| unsafe {
            stream.get().engine().free_warm(&self.span, true)
        };
        if !self.stream.is_none_or(is_freed) {
            self.drop_slowly();
        }
    }
}

/// Elements in device memory, which are freed when this is dropped.
///
/// Calls take it by reference, as `&buffer`, `&mut buffer` or `&Arc<Buffer<T>>`. The session orders all
/// work on it, so a shared reference is enough to write it. It has no `Clone`:
/// [`duplicate`](Stream::duplicate) copies the data, and an `Arc` shares it.
///
/// It can be dropped on any thread, while work on it is queued, and after its session, which it does not
/// keep open. Dropping it blocks as [`free`](Stream::free) does. The session's next `synchronize`, `trim`
/// or `close` reports an overrun that the drop finds.
///
/// ```
/// struct Layer { weights: devsession::Buffer<f32> }
///
/// # let session = devsession::Session::new()?;
/// let layer = Layer { weights: session.zeros(3)? };
/// session.fill(layer.weights.slice(1..)?, 0.5)?;
/// assert_eq!(session.download(&layer.weights)?, [0.0, 0.5, 0.5]);
/// drop(layer);
/// assert_eq!(session.stats()?.live_buffers, 0);
/// # devsession::Result::Ok(())
/// ```
#[must_use = "dropping it frees the buffer"]
pub struct Buffer<T> {
    pub(crate) owner: Owner,
    element: PhantomData<fn() -> T>,
}

impl<T> From<Owner> for Buffer<T> {
    #[inline(always)]
    fn from(owner: Owner) -> Self {
        Self { owner, element: PhantomData }
    }
}

impl<T: Element> Buffer<T> {
    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.handle().len()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A `Copy` name for all of it, which dies with it and can't free it.
    #[inline(always)]
    pub fn handle(&self) -> Handle<T> {
        self.owner.span().typed()
    }

    /// A handle to part of it, which dies with it.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Handle<T>> {
        self.handle().slice(range)
    }

    /// A handle to its bytes as elements of another type, if their size and alignment allow it.
    pub fn cast<U: Element>(&self) -> Result<Handle<U>> {
        self.handle().cast()
    }

    /// Leaves the buffer with the session, until [`free`](Stream::free) is given the handle or the
    /// session closes. This is how C-style wrappers hold one between calls. Does not block.
    #[must_use = "the buffer is no longer freed by itself"]
    pub fn into_handle(mut self) -> Handle<T> {
        self.owner.give_up().typed()
    }

    /// Changes its length, on the session's default stream, as [`Stream::resize`] does. Added elements
    /// are zero, and its earlier handles and slices die. After an error it is unchanged. It blocks as
    /// [`alloc`](Stream::alloc) and [`free`](Stream::free) do.
    #[track_caller]
    pub fn resize(&mut self, len: usize) -> Result<()> {
        self.change_len(len, true)
    }

    /// Like [`resize`](Self::resize), without the time to clear the added elements. It blocks likewise.
    ///
    /// # Safety
    /// As for [`alloc`](Stream::alloc), of the added elements.
    #[track_caller]
    pub unsafe fn realloc(&mut self, len: usize) -> Result<()> {
        self.change_len(len, false)
    }

    #[track_caller]
    fn change_len(&mut self, len: usize, clears: bool) -> Result<()> {
        let stream = self.owner.default_stream().ok_or(Error::Freed)?;
        self.owner.span = stream.resize_span::<T>(&self.owner.span, len, clears)?;
        Ok(())
    }
}

device_memory!([T: Element] Buffer<T>, {
    type Target = T;

    #[inline(always)]
    fn span(&self) -> Span {
        self.owner.span()
    }
});

/// Implements `DeviceView` and `AsHandle` for references to a run of elements, so they go where a
/// handle does.
macro_rules! flat_memory {
    ($bound:path; $($reference:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<T: Element + $bound> DeviceView<T> for $reference {
            #[inline(always)]
            fn rows(&self) -> DeviceRows {
                self.elements().into()
            }
        }

        #[diagnostic::do_not_recommend]
        impl<T: Element + $bound> AsHandle<T> for $reference {
            #[inline(always)]
            fn elements(&self) -> Span {
                $crate::DeviceMemory::span(self)
            }
        }
    )*};
}
#[cfg(feature = "cuda")]
pub(crate) use flat_memory;

flat_memory!(Copy; &Buffer<T>, &mut Buffer<T>, &Arc<Buffer<T>>, &&Buffer<T>);

/// Lets a function take `impl Into<Handle<T>>`, and so both `&buffer` and a slice.
macro_rules! handle_from {
    ($($reference:ty),*) => {$(
        impl<T: Element> From<$reference> for Handle<T> {
            fn from(buffer: $reference) -> Self {
                buffer.handle()
            }
        }
    )*};
}

handle_from!(&Buffer<T>, &mut Buffer<T>, &Arc<Buffer<T>>, &&Buffer<T>);

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Span { serial, session, bytes, .. } = self.owner.span;
        write!(f, "Buffer(#{serial} of {session}, {bytes} bytes)")
    }
}
