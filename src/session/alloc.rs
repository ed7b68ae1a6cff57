//! The operations that make, resize and free a buffer.

use super::buffer::{Buffer, Owner};
use super::check::Check;
use super::stream::Stream;
use crate::backend::Op;
use crate::engine::Tag;
use crate::types::handle::{Span, element_size};
use crate::types::limits::{NAME_BYTES, byte_size};
use crate::{DeviceMemory, Element, Handle, Result};

impl Stream {
    /// Allocates `len` elements, without the time to clear them.
    ///
    /// It does not block while the pool has room. Growing the pool takes driver calls, and a full
    /// budget or device makes it wait for queued work, so that memory can go back or be spilled. A pool
    /// without virtual memory may also wait for all streams before it grows, to return idle memory.
    ///
    /// # Safety
    /// The elements hold what earlier buffers left there, which may be another user's data. Write each
    /// before it is read, or before the buffer reaches code that might read it.
    #[inline]
    #[track_caller]
    pub unsafe fn alloc<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        Ok(self.allocate(byte_size(len, element_size::<T>())?, Tag::of::<T>())?.into())
    }

    /// Allocates `len` elements whose bytes are all zero. It blocks as [`alloc`](Self::alloc) does.
    #[track_caller]
    pub fn zeros<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        let owner = self.allocate(byte_size(len, element_size::<T>())?, Tag::of::<T>())?;
        self.fill(owner.span().typed(), 0u8).map(|()| owner.into())
    }

    /// Like [`zeros`](Self::zeros), in a driver allocation of its own, so that `cudaIpcGetMemHandle` on
    /// its [`expose`](Self::expose)d address shows another process this buffer and no other.
    ///
    /// It takes whole steps of 2 MiB, is never spilled, and has no guard zones. Allocating it blocks until
    /// it is clear. Resizing it gives an ordinary buffer.
    #[track_caller]
    pub fn alloc_shareable<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        let (bytes, tag) = (byte_size(len, element_size::<T>())?, Tag::of::<T>());
        let span = self.note_place(self.engine().allocate_shareable(bytes, tag)?, tag)?;
        let owner = Owner::new(self, span)?;
        let direct = self.direct();
        direct.fill(owner.span().typed(), 0u8)?;
        // Another process does not wait for this stream.
        direct.synchronize().map(|()| owner.into())
    }

    /// Frees a buffer that [`into_handle`](Buffer::into_handle) left with the session. Its handles and
    /// slices die at once, and work that is queued on it still finishes.
    ///
    /// Ordinarily it does not wait for the device. It waits while another thread is in a call on the
    /// buffer, and in [`Check::Guards`] for the work on it. It also waits for the work on adopted or
    /// imported memory, and for the whole device if it is [exposed](Self::expose) on the default stream.
    #[inline]
    pub fn free<T: Element>(&self, handle: Handle<T>) -> Result<()> {
        match self.engine().free_warm(&handle.span, false) {
            true => Ok(()),
            false => self.free_span(&handle.span),
        }
    }

    #[cold]
    pub(crate) fn free_span(&self, span: &Span) -> Result<()> {
        match self.core().check {
            Check::Guards => self.free_guarded(span),
            _ => self.engine().free(span),
        }
    }

    /// Changes the length of a buffer that [`into_handle`](Buffer::into_handle) left with the session,
    /// and returns its new handle. It keeps its label, and its contents as far as they fit. Added elements
    /// are zero. The old handles die, unless there is an error.
    ///
    /// The memory stays where it is if it can, so growing in small steps costs linear time. It blocks as
    /// [`alloc`](Self::alloc) and [`free`](Self::free) do.
    /// In a checking mode the buffer always moves, so that a stale address is noticed.
    #[track_caller]
    pub fn resize<T: Element>(&self, handle: Handle<T>, len: usize) -> Result<Handle<T>> {
        self.resize_span::<T>(&handle.span, len, true).map(Span::typed)
    }

    #[track_caller]
    pub(crate) fn resize_span<T: Element>(
        &self,
        old: &Span,
        len: usize,
        clears: bool,
    ) -> Result<Span> {
        let stream = self.unrecorded(
            "recording `resize`",
            "allocate the new length, `copy`, and drop or `free` the old buffer",
        )?;
        let (engine, guarded) = (self.engine(), self.core().check == Check::Guards);
        engine.check_resizable(old)?;
        if guarded {
            self.check_guards(old, None)?;
        }
        let (bytes, tag) = (byte_size(len, element_size::<T>())?, Tag::of::<T>());
        if let Some(resized) = engine.resize_in_place(stream, old, bytes, tag, clears)? {
            self.journal_resize(old, &resized);
            return Ok(resized);
        }
        let outgrown = (bytes > old.bytes).then_some(old.bytes);
        let (new, kept) = (self.allocate_slowly(bytes, tag, outgrown)?, old.bytes.min(bytes));
        let replace = || {
            // One claim covers the copy and the free, so that no write can come between them.
            let (mut claim, (to, from)) = engine.acquire(stream, |uses| {
                uses.last_use(old, guarded)?;
                uses.buffer(&new, true)?;
                uses.copy(&new.part(0..kept), &old.part(0..kept), false)
            })?;
            // SAFETY: the claim has all of these ranges, and the copy's are in different buffers.
            unsafe {
                if kept > 0 {
                    claim.queue(Op::Copy { to, from, bytes: kept })?;
                }
                if clears && kept < bytes {
                    claim.queue(Op::fill_bytes(to + kept as u64, bytes - kept, 0))?;
                }
            }
            if guarded {
                self.driver().defer(self.poison_freed(&mut claim, old));
            }
            claim.free(old, Some(&new))
        };
        replace().inspect_err(|_| _ = self.free_span(&new))?;
        self.journal_resize(old, &new);
        Ok(new)
    }

    /// Names an allocation in errors and reports. Does not block.
    pub fn label(&self, memory: impl DeviceMemory, label: &str) -> Result<()> {
        NAME_BYTES.check(label.len())?;
        self.engine().set_label(&memory.span(), label)
    }

    /// Allocates memory that is not cleared, with an owner that frees it.
    #[inline]
    pub(crate) fn allocate(&self, bytes: usize, tag: Tag) -> Result<Owner> {
        // Both paths give two numbers, which stay in registers. A whole span would go through memory.
        let (key, serial) = match self.allocate_warm(bytes, tag, true) {
            Some(span) => (span.key, span.serial),
            None => {
                let span = self.allocate_unowned(bytes, tag)?;
                self.engine().add_owner(&span)?;
                (span.key, span.serial)
            }
        };
        // SAFETY: the engine has counted the owner.
        Ok(unsafe { Owner::counted(self, Span::owning(self.engine().id(), key, serial, 0, bytes)) })
    }

    #[inline(always)]
    pub(crate) fn allocate_warm(&self, bytes: usize, tag: Tag, has_owner: bool) -> Option<Span> {
        if self.recorder().is_some() {
            return None;
        }
        let (key, serial) = self.engine().allocate_warm(self.in_engine(), bytes, tag, has_owner)?;
        Some(Span::owning(self.engine().id(), key.get(), serial, 0, bytes))
    }

    /// Every allocation that `allocate_warm` declines.
    #[cold]
    pub(crate) fn allocate_unowned(&self, bytes: usize, tag: Tag) -> Result<Span> {
        match self.recorder() {
            Some(recorder) => recorder.allocate(bytes, tag),
            None => self.allocate_slowly(bytes, tag, None),
        }
    }

    fn allocate_slowly(&self, bytes: usize, tag: Tag, outgrown: Option<usize>) -> Result<Span> {
        let span = self.engine().allocate(self.in_engine(), bytes, tag, outgrown)?;
        if self.core().check == Check::Guards && bytes > 0 {
            self.poison_new(&span)?;
        }
        self.note_place(span, tag)
    }

    /// In the checking modes, notes which C code allocated a new buffer.
    fn note_place(&self, span: Span, _tag: Tag) -> Result<Span> {
        #[cfg(feature = "capi")]
        if self.core().check != Check::Off && _tag.users_site().is_none() {
            self.engine().set_place(&span, crate::host::place::Place::here())?;
        }
        Ok(span)
    }
}
