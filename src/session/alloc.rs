//! The operations that make and end a buffer.

use super::check::Check;
use super::stream::Stream;
use crate::backend::Op;
use crate::tracking::registry::Tag;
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

    /// Like [`alloc`](Self::alloc), in a driver allocation of its own, so that `cudaIpcGetMemHandle` on
    /// its [`expose`](Self::expose)d address shows another process this buffer and no other.
    ///
    /// It takes whole steps of 2 MiB, is never spilled, and has no guard zones. Allocating and freeing it
    /// block, the latter until all streams are idle. [`resize`](Self::resize) gives an ordinary buffer.
    #[track_caller]
    pub fn alloc_shareable<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        let bytes = byte_size(len, element_size::<T>())?;
        let span = self.engine().allocate_shareable(bytes, Tag::of::<T>(), self.scope)?;
        self.engine().trace_memory();
        Ok(span.typed())
    }

    /// Frees a buffer, rows, a deep copy or an arena, or lets go of adopted memory.
    ///
    /// The handle and its slices die at once; work that is queued on the memory still finishes.
    /// Blocks only for adopted and shareable memory, in the checking modes, and while another thread is in
    /// a call on the same buffer.
    #[inline]
    pub fn free(&self, handle: impl Handle) -> Result<()> {
        match self.core().check {
            Check::Guards => self.free_guarded(&handle.span()),
            _ => self.engine().free(self.home(), &handle.span()),
        }
    }

    /// Moves the contents, as far as they fit, the label and the scope to a new buffer of `len`
    /// elements, and frees the old one. Added elements are unspecified. After an error the old handle
    /// still works.
    ///
    /// The new buffer takes over the old one's memory where it can, so growing in small steps costs
    /// linear time.
    #[track_caller]
    pub fn resize<T: Element>(&self, buffer: Buffer<T>, len: usize) -> Result<Buffer<T>> {
        let (old, guarded) = (&buffer.span, self.core().check == Check::Guards);
        self.refuse_recording("recording `resize`", "allocate the new length, `copy` and `free`")?;
        self.engine().check_resizable(old)?;
        if guarded {
            self.check_guards(old, None)?;
        }
        let (bytes, tag) = (byte_size(len, element_size::<T>())?, Tag::of::<T>());
        if let Some(resized) = self.engine().resize_in_place(self.home(), old, bytes, tag)? {
            self.engine().trace_memory();
            return Ok(resized.typed());
        }
        let resized = self
            .allocate_slowly(bytes, tag, (bytes > old.bytes).then_some(old.bytes))?
            .typed::<T>();
        self.or_free(resized, || {
            let (new, bytes) = (&resized.span, old.bytes.min(resized.span.bytes));
            // One claim covers the copy and the free, so that no write can come between them.
            let (mut claim, (to, from)) = self.engine().acquire(self.home(), |uses| {
                uses.last(old, guarded)?;
                uses.copy(&new.part(0..bytes), &old.part(0..bytes))
            })?;
            if bytes > 0 {
                // SAFETY: the claim has both ranges, which are in different buffers.
                unsafe { claim.queue(Op::Copy { to, from, bytes }) }?;
            }
            if guarded {
                self.driver().defer(self.poison_freed(&mut claim, old));
            }
            claim.free(old, Some(new))
        })
    }

    /// Names an allocation in errors and reports.
    pub fn label(&self, handle: impl Handle, label: &str) -> Result<()> {
        NAME_BYTES.check(label.len())?;
        self.engine().set_label(&handle.span(), label)
    }

    /// Returns `handle` if `fill` succeeds, and frees it after an error or a panic.
    pub(crate) fn or_free<H: Handle>(
        &self,
        handle: H,
        fill: impl FnOnce() -> Result<()>,
    ) -> Result<H> {
        struct Unfinished<'a, H: Handle>(&'a Stream, H);

        impl<H: Handle> Drop for Unfinished<'_, H> {
            fn drop(&mut self) {
                // The caller is already getting an error or a panic.
                _ = self.0.free(self.1);
            }
        }

        let unfinished = Unfinished(self, handle);
        fill()?;
        std::mem::forget(unfinished);
        Ok(handle)
    }

    #[inline]
    pub(crate) fn allocate(&self, bytes: usize, tag: Tag) -> Result<Span> {
        if let Some(log) = &self.log {
            return self.record_allocation(log, bytes, tag);
        }
        match self.engine().allocate_warm(self.home(), bytes, tag, self.scope) {
            Some((key, serial)) => {
                Ok(Span::owning(self.engine().id(), key.get(), serial, 0, bytes))
            }
            None => self.allocate_slowly(bytes, tag, None),
        }
    }

    #[cold]
    fn allocate_slowly(&self, bytes: usize, tag: Tag, outgrown: Option<usize>) -> Result<Span> {
        let span = self.engine().allocate(self.home(), bytes, tag, self.scope, outgrown)?;
        self.engine().trace_memory();
        if self.core().check == Check::Guards && bytes > 0 {
            self.poison_new(&span)?;
        }
        Ok(span)
    }
}
