//! A guard that frees its buffer when it is dropped.
//!
//! It holds the session's default stream, which closes with the session whoever holds it. Holding
//! another would put off that stream's closing, which `adopt_stream`'s callers count on. It costs a
//! reference count, and takes the session's lock only while some scope is open.

use super::arg::{Arg, Argument, AsArg};
use super::stream::Stream;
use crate::types::buffer::{Span, Spanned};
use crate::types::shape::Type;
use crate::{AsHandle, Buffer, Element, Error, Handle, Keep, Keeper, Result};
use std::fmt;
use std::sync::atomic::Ordering;

/// Frees a [`Buffer`], [`Rows`](crate::Rows), a [`Deep`](crate::Deep) or an [`Arena`](crate::Arena)
/// when it is dropped. [`own`](Stream::own) makes one.
///
/// It dereferences to its handle, and a reference to it goes wherever the handle does. It can be
/// dropped on any thread, and after its session, which it does not keep open. The drop blocks as
/// [`free`](Stream::free) does, and the session's next `synchronize`, `trim` or `close` reports an
/// overrun that it finds.
///
/// ```
/// use devsession::{Buffer, Owned};
///
/// struct Layer { weights: Owned<Buffer<f32>> }
///
/// # let session = devsession::Session::new()?;
/// let layer = Layer { weights: session.own(session.zeros(3)?)? };
/// session.fill(layer.weights.slice(1..)?, 0.5)?;
/// assert_eq!(session.download(&layer.weights)?, [0.0, 0.5, 0.5]);
/// drop(layer);
/// assert_eq!(session.stats()?.live_buffers, 0);
/// # devsession::Result::Ok(())
/// ```
#[must_use = "dropping it frees the buffer"]
pub struct Owned<H: Handle> {
    handle: H,
    stream: Stream,
    given_up: bool,
}

impl Stream {
    /// Makes a guard that frees the handle's allocation when it is dropped. The allocation leaves
    /// any scope that it is in. Does not block.
    ///
    /// Another session's handle, a slice and a module's variable are refused. A handle that is freed
    /// already, or is freed later by other means, is an error when it is used, and its guard does
    /// nothing.
    #[inline]
    pub fn own<H: Handle>(&self, handle: H) -> Result<Owned<H>> {
        let span = handle.span();
        // A scope is counted before anything is allocated in it, and until it has ended.
        let in_no_scope = self.core().open_scopes.load(Ordering::Relaxed) == 0;
        if !(in_no_scope && self.could_free(&span)) {
            self.take_over(handle.span())?;
        }
        Ok(Owned { handle, stream: self.default_stream(), given_up: false })
    }

    #[inline(always)]
    fn could_free(&self, span: &Span) -> bool {
        span.owner && span.session == self.engine().id()
    }

    /// The part of `own` that takes the lock.
    #[cold]
    fn take_over(&self, span: Span) -> Result<()> {
        if !self.could_free(&span) {
            return self.engine().check_owner(&span);
        }
        // It fails only for a dead handle, which gets the same answer with no scope open.
        _ = self.engine().change_scope(&span, |_| None);
        Ok(())
    }
}

impl<H: Handle> Owned<H> {
    /// Gives the handle up without freeing it. It does not go back to a scope, even inside one, so
    /// it lives until it is freed or its session is closed.
    #[must_use = "the buffer is no longer freed by itself"]
    pub fn into_handle(mut self) -> H {
        self.given_up = true;
        self.handle
    }
}

impl<T: Element> Owned<Buffer<T>> {
    /// As [`Stream::resize`], on the session's default stream. Slices and copies of the old handle
    /// die. After an error it is unchanged.
    #[track_caller]
    pub fn resize(&mut self, len: usize) -> Result<()> {
        self.handle = self.stream.resize(self.handle, len)?;
        Ok(())
    }
}

impl<H: Handle> Drop for Owned<H> {
    #[inline]
    fn drop(&mut self) {
        if !self.given_up
            && let Err(error) = self.stream.free(self.handle)
        {
            defer(&self.stream, error);
        }
    }
}

/// Keeps the error of a drop, unless it says that nothing was left to free.
#[cold]
fn defer(stream: &Stream, error: Error) {
    if !matches!(error, Error::Freed | Error::Closed | Error::Forked | Error::Fault { .. }) {
        stream.driver().defer(Err(error));
    }
}

impl<H: Handle> std::ops::Deref for Owned<H> {
    type Target = H;

    #[inline]
    fn deref(&self) -> &H {
        &self.handle
    }
}

impl<H: Handle> AsHandle<H> for &Owned<H> {
    #[inline]
    fn handle(self) -> H {
        self.handle
    }
}

impl<H: Handle> Handle for &Owned<H> {
    type Target = H::Target;
}

impl<H: Handle> Spanned for &Owned<H> {
    const PARAMETER: &'static Type = H::PARAMETER;

    #[inline]
    fn span(&self) -> Span {
        self.handle.span()
    }

    #[inline]
    fn start(&self) -> usize {
        self.handle.start()
    }
}

impl<H: Handle> Argument for &Owned<H> {}
impl<H: Handle> AsArg for &Owned<H> {
    #[inline]
    fn arg(&self) -> Arg<'_> {
        Arg::memory(self, false)
    }
}

/// For [`Arg::new`]. A guard that is moved into a launch frees its buffer behind that kernel.
impl<H: Handle> Argument for Owned<H> {}
impl<H: Handle> AsArg for Owned<H> {
    #[inline]
    fn arg(&self) -> Arg<'_> {
        Arg::memory(&self.handle, false)
    }
}

/// It is in no scope.
impl<H: Handle> Keep for Owned<H> {
    fn keep(&self, _: &mut Keeper) {}
}

impl<H: Handle + fmt::Debug> fmt::Debug for Owned<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Owned").field(&self.handle).finish()
    }
}
