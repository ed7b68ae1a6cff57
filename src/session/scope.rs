//! Frees a wrapper's temporaries, however it ends.

use super::buffer_info::BufferInfo;
use super::done::Done;
use super::event::Event;
use super::lifecycle::Session;
use super::module::{Kernel, Module};
use super::pinned::Pinned;
use super::stats::Stats;
use super::stream::Stream;
use crate::tracking::registry::ScopeId;
use crate::types::buffer::Span;
use crate::types::keep::keep_nothing;
use crate::{Error, Handle, Keep, Keeper, Result};
use std::sync::atomic::Ordering;

keep_nothing!(Session, Stream, Event, Done, Module, Kernel, Stats, BufferInfo);

impl<T> Keep for Pinned<T> {
    fn keep(&self, _: &mut Keeper) {}
}

/// A [`scope`](Stream::scope) that is no closure. It dereferences to the stream whose allocations
/// belong to it, and frees those when it is ended or dropped.
#[derive(Debug)]
#[must_use]
pub struct Scope {
    /// Its `scope` is `None` once this has ended.
    stream: Stream,
    outer: Option<ScopeId>,
}

impl Scope {
    /// Opens a scope on the stream, inside the stream's own scope if it has one.
    pub fn begin(outer: &Stream) -> Result<Self> {
        let scope = Some(outer.engine().open_scope()?);
        outer.core().open_scopes.fetch_add(1, Ordering::Relaxed);
        Ok(Self { stream: Stream { scope, ..outer.share() }, outer: outer.scope })
    }

    /// Hands the handle's allocation to the outer scope, or to none, if it belongs to this one.
    pub fn keep(&self, handle: impl Handle) -> Result<()> {
        let choose = |scope| if scope == self.stream.scope { self.outer } else { scope };
        self.engine().change_scope(&handle.span(), choose)
    }

    /// Does what dropping it does, and reports what went wrong.
    pub fn end(mut self) -> Result<()> {
        self.end_keeping(&[])
    }

    /// Ends it, and hands the buffers in `result` to the outer scope.
    fn end_with<R: Keep>(mut self, result: R) -> Result<R> {
        let mut keeper = Keeper(vec![]);
        result.keep(&mut keeper);
        self.end_keeping(&keeper.0).map(|()| result)
    }

    /// Ends it, and hands all of its buffers to the outer scope.
    pub(super) fn end_keeping_all(mut self) -> Result<()> {
        let all = self.stream.scope.map(|scope| self.engine().members(scope)).transpose()?;
        self.end_keeping(&all.unwrap_or_default())
    }

    fn end_keeping(&mut self, kept: &[Span]) -> Result<()> {
        let Some(scope) = self.stream.scope.take() else { return Ok(()) };
        let [temporaries, kept] = self.engine().end_scope(scope, kept, self.outer)?;
        self.core().open_scopes.fetch_sub(1, Ordering::Relaxed);
        // If the caller gets an error in place of the result, nothing can be kept.
        self.free_all(temporaries).inspect_err(|_| _ = self.free_all(kept))
    }
}

impl Stream {
    /// Frees those that are still alive, whatever fails.
    pub(super) fn free_all(&self, spans: Vec<Span>) -> Result<()> {
        let mut outcome = Ok(());
        for span in spans {
            match self.free(span.typed::<u8>()) {
                Err(Error::Freed) => {}
                freed => outcome = outcome.and(freed),
            }
        }
        outcome
    }
}

impl std::ops::Deref for Scope {
    type Target = Stream;

    #[inline]
    fn deref(&self) -> &Stream {
        &self.stream
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        // A caller who wants the error calls `end`, or is already getting an error or a panic.
        _ = self.end_keeping(&[]);
    }
}

impl Stream {
    /// Runs `work`, then frees what was allocated through the stream that it is given, except for
    /// what it returns and what is [`Owned`](crate::Owned). After an error or a panic it returns
    /// nothing, and so spares only the latter.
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
        self.try_scope(work)
    }

    /// As [`scope`](Self::scope), with the caller's own type of error.
    ///
    /// ```
    /// fn load(session: &devsession::Stream, text: &str) -> anyhow::Result<devsession::Buffer<i32>> {
    ///     session.try_scope(|session| {
    ///         let data = session.zeros(2)?;
    ///         session.set(data, 1, text.parse()?)?;
    ///         Ok(data)
    ///     })
    /// }
    /// # let session = devsession::Session::new()?;
    /// assert!(load(&session, "seven").is_err());
    /// assert_eq!(session.stats()?.live_buffers, 0);
    /// # devsession::Result::Ok(())
    /// ```
    pub fn try_scope<R: Keep, E: From<Error>>(
        &self,
        work: impl FnOnce(&Stream) -> std::result::Result<R, E>,
    ) -> std::result::Result<R, E> {
        let scope = Scope::begin(self)?;
        let result = work(&scope)?;
        Ok(scope.end_with(result)?)
    }
}

impl Session {
    /// As [`Stream::scope`], for wrappers that take a `&Session`. Streams that are made from the
    /// session that `work` is given belong to the scope too.
    pub fn scope<R: Keep>(&self, work: impl FnOnce(&Session) -> Result<R>) -> Result<R> {
        self.try_scope(work)
    }

    /// As [`scope`](Self::scope), with the caller's own type of error.
    pub fn try_scope<R: Keep, E: From<Error>>(
        &self,
        work: impl FnOnce(&Session) -> std::result::Result<R, E>,
    ) -> std::result::Result<R, E> {
        self.default.try_scope(|stream| work(&Session { default: stream.share() }))
    }
}
