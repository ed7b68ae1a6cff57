//! Frees a wrapper's temporaries, however it ends.

use super::event::Event;
use super::lifecycle::Session;
use super::module::{Kernel, Module};
use super::pinned::Pinned;
use super::stats::{BufferInfo, Stats};
use super::stream::Stream;
use crate::tracking::registry::ScopeId;
use crate::types::buffer::Span;
use crate::types::keep::keep_nothing;
use crate::{Error, Keep, Keeper, Result};

keep_nothing!(Session, Stream, Event, Module, Kernel, Stats, BufferInfo);

impl<T> Keep for Pinned<T> {
    fn keep(&self, _: &mut Keeper) {}
}

/// Ends a scope, on a panic too.
struct Exit<'a> {
    outer: &'a Stream,
    /// `None` once it has ended.
    scope: Option<ScopeId>,
}

impl Exit<'_> {
    /// Frees the scope's buffers, but hands those that are `kept` to the outer scope.
    fn end(&mut self, kept: &[Span]) -> Result<()> {
        let Some(scope) = self.scope.take() else { return Ok(()) };
        let [temporaries, kept] = self.outer.engine().end_scope(scope, kept, self.outer.scope)?;
        // If the caller gets an error in place of the result, nothing can be kept.
        self.free_all(temporaries).inspect_err(|_| _ = self.free_all(kept))
    }

    fn free_all(&self, spans: Vec<Span>) -> Result<()> {
        let mut outcome = Ok(());
        for span in spans {
            match self.outer.free(span.typed::<u8>()) {
                Err(Error::Freed) => {}
                freed => outcome = outcome.and(freed),
            }
        }
        outcome
    }
}

impl Drop for Exit<'_> {
    fn drop(&mut self) {
        // It has not ended only if the caller is already getting an error or a panic.
        _ = self.end(&[]);
    }
}

impl Stream {
    /// Runs `work`, then frees what was allocated through the stream that it is given, except for
    /// what it returns. After an error or a panic it frees all of that.
    ///
    /// ```
    /// # let session = devsession::Session::new()?;
    /// let result = session.scope(|session| {
    ///     let scratch = session.upload(&[1, 2, 3])?;
    ///     let result = session.alloc::<i32>(3)?;
    ///     session.copy(result, scratch)?;
    ///     Ok(result)
    /// })?;
    /// assert_eq!(session.stats()?.live_buffers, 1);
    /// assert_eq!(session.download(result)?, [1, 2, 3]);
    /// # devsession::Result::Ok(())
    /// ```
    pub fn scope<R: Keep>(&self, work: impl FnOnce(&Stream) -> Result<R>) -> Result<R> {
        self.in_scope(|stream| work(&stream))
    }

    fn in_scope<R: Keep>(&self, work: impl FnOnce(Stream) -> Result<R>) -> Result<R> {
        let mut exit = Exit { outer: self, scope: Some(self.engine().open_scope()?) };
        let result = work(Stream { inner: self.inner.clone(), scope: exit.scope })?;
        let mut keeper = Keeper(vec![]);
        result.keep(&mut keeper);
        exit.end(&keeper.0).map(|()| result)
    }
}

impl Session {
    /// As [`Stream::scope`], for wrappers that take a `&Session`. Streams that are made from the
    /// session that `work` is given belong to the scope too.
    pub fn scope<R: Keep>(&self, work: impl FnOnce(&Session) -> Result<R>) -> Result<R> {
        self.in_scope(|default| work(&Session { default }))
    }
}
