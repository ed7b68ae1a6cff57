//! The operations that make and end a buffer.

use super::Stream;
use super::check::Check;
use crate::tracking::registry::{Entry, Origin, Tag};
use crate::types::buffer::{Span, element_size};
use crate::types::limits::{NAME_BYTES, byte_size};
use crate::{Buffer, Element, Handle, Result};

impl Stream {
    /// Allocates `len` elements with unspecified contents. Blocks only when the pool must grow.
    #[inline]
    #[track_caller]
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        Ok(self.allocate(byte_size(len, element_size::<T>())?, Tag::of::<T>())?.typed())
    }

    /// Allocates `len` elements whose bytes are all zero.
    #[track_caller]
    pub fn zeros<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        let buffer = self.alloc::<T>(len)?;
        self.or_free(buffer, || self.fill(buffer.span.typed(), 0u8))
    }

    /// Frees a buffer, rows, a deep copy or an arena, or lets go of adopted memory.
    ///
    /// The handle and its slices die at once; work that is queued on the memory still finishes.
    /// Blocks only for adopted memory, and while another thread copies the same buffer.
    #[inline]
    pub fn free(&self, handle: impl Handle) -> Result<()> {
        let span = handle.span();
        if !self.core().give_warm(&span) {
            return self.free_slowly(&span);
        }
        if let Some(scope) = &self.scope {
            scope.remove(&span);
        }
        Ok(())
    }

    /// Moves the contents, as far as they fit, and the label to a new buffer of `len` elements, and
    /// frees the old one. Added elements are unspecified. After an error the old handle still works.
    #[track_caller]
    pub fn resize<T: Element>(&self, buffer: Buffer<T>, len: usize) -> Result<Buffer<T>> {
        let (label, links) = {
            let state = self.core().lock()?;
            let extras = state.buffers[state.owned(&buffer.span)?].extras.as_ref();
            extras.map(|extras| (extras.label.clone(), extras.links.clone())).unwrap_or_default()
        };
        let resized = self.alloc::<T>(len)?;
        self.or_free(resized, || {
            let kept = len.min(buffer.len());
            self.copy(resized.slice(..kept)?, buffer.slice(..kept)?)?;
            if label.is_some() || !links.is_empty() {
                self.annotate(&resized.span, |entry| {
                    (entry.extras().label, entry.extras().links) = (label, links)
                })?;
            }
            self.scope.iter().for_each(|scope| scope.replace(&buffer.span, resized.span));
            self.free(buffer)
        })
    }

    /// Names an allocation in errors and reports.
    pub fn label(&self, handle: impl Handle, label: &str) -> Result<()> {
        NAME_BYTES.check(label.len())?;
        self.annotate(&handle.span(), |entry| entry.extras().label = Some(label.into()))
    }

    pub(crate) fn annotate<R>(
        &self,
        span: &Span,
        change: impl FnOnce(&mut Entry) -> R,
    ) -> Result<R> {
        let mut state = self.core().lock()?;
        let key = state.buffers.resolve(span)?;
        Ok(change(&mut state.buffers[key]))
    }

    /// Returns `handle` if `fill` succeeds, and frees it otherwise.
    pub(crate) fn or_free<H: Handle>(
        &self,
        handle: H,
        fill: impl FnOnce() -> Result<()>,
    ) -> Result<H> {
        fill().map(|()| handle).inspect_err(|_| _ = self.free(handle))
    }

    #[inline]
    pub(crate) fn allocate(&self, bytes: usize, tag: Tag) -> Result<Span> {
        let span = match self.core().take_warm(bytes, tag) {
            Some((key, serial)) => Span::owning(self.core().id, key.get(), serial, 0, bytes),
            None => self.allocate_slowly(bytes, tag)?,
        };
        if let Some(scope) = &self.scope {
            scope.add(span);
        }
        Ok(span)
    }

    #[cold]
    fn allocate_slowly(&self, bytes: usize, tag: Tag) -> Result<Span> {
        let core = self.core();
        let (mut state, span) = core.allocate_cold(bytes, tag)?;
        if core.check == Check::Guards && bytes > 0 {
            let key = state.buffers.resolve(&span)?;
            self.poison_new(&mut state, key).inspect_err(|_| _ = state.unregister(key))?;
        }
        Ok(span)
    }

    #[cold]
    fn free_slowly(&self, span: &Span) -> Result<()> {
        let core = self.core();
        let audit =
            if core.check == Check::Guards { self.check_guards(span, None) } else { Ok(()) };
        let mut state = core.lock()?;
        let mut key = state.owned(span)?;
        while state.claims.hold(key) {
            core.await_claims(&mut state)?;
            key = state.owned(span)?;
        }
        self.scope.iter().for_each(|scope| scope.remove(span));
        let Entry { origin, address, bytes, .. } = state.buffers[key];
        let poisoned = if let (Origin::Pool(_), Check::Guards) = (origin, core.check) {
            self.poison_freed(&mut state, key)
        } else {
            Ok(())
        };
        let ticks = state.unregister(key);
        let mut memory = None;
        let waited = match origin {
            Origin::Separate => {
                memory = state.device.remove_separate(address, bytes);
                core.wait_for_streams(&mut state)
            }
            _ => core.wait_for_all(&mut state, ticks),
        };
        drop(state);
        drop(memory);
        audit.and(poisoned).and(waited)
    }
}
