//! Allocating and freeing device memory.
//!
//! A request is cut from the pool. If no piece fits, a block is added; if the device or the budget
//! has no room for one, idle blocks are returned and it is tried again; then any free piece will
//! do; and only then is the session out of memory.
//!
//! `free` kills the handle at once. The block remembers the work that was still queued on the
//! buffer, and the next buffer cut from that block starts out waiting for it.

use super::Stream;
use super::check::Check;
use super::driver::Owned;
use super::state::{Core, Locked, State};
use crate::backend::Resource;
use crate::books::pool::{Piece, Pool};
use crate::books::registry::{Entry, Key, Origin, Tag};
use crate::books::timeline::Tick;
use crate::books::usage::Access;
use crate::buffer::{ALIGNMENT, Span, element_size};
use crate::limits::{NAME_BYTES, byte_size};
use crate::{Buffer, Element, Error, Handle, Result};
use smallvec::SmallVec;
use std::collections::HashMap;
use std::num::NonZeroU64;

type Ticks = SmallVec<[Tick; 2]>;

pub(super) struct Block {
    /// For each stream, the last use of anything that was freed here.
    freed: Ticks,
    _memory: Owned,
}

#[derive(Default)]
pub(super) struct DeviceMemory {
    pub pool: Pool<Block>,
    /// The allocations of `Check::Separate`, by address.
    separate: HashMap<u64, Owned>,
    separate_bytes: usize,
    pub live_buffers: usize,
    pub live_bytes: usize,
    pub peak_bytes: usize,
}

impl DeviceMemory {
    pub fn reserved(&self) -> usize {
        self.pool.reserved() + self.separate_bytes
    }
}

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
        if bytes == 0 {
            return Ok(core.lock()?.register(0, 0, Origin::Empty, tag).0);
        }
        let _growth = core.growth.lock();
        if core.check == Check::Separate {
            let (address, memory) =
                core.reserve(bytes)?.ok_or_else(|| core.out_of_memory(bytes))?;
            let mut state = core.lock()?;
            state.device.separate.insert(address, memory);
            state.device.separate_bytes += bytes.next_multiple_of(ALIGNMENT);
            return Ok(state.register(address, bytes, Origin::Separate, tag).0);
        }

        let guard = core.check.guard_bytes();
        let rounded = (bytes + 2 * guard).next_multiple_of(ALIGNMENT);
        let mut found = core.take_or_grow(rounded)?;
        if found.is_none() {
            core.release_idle_blocks()?;
            found = core.take_or_grow(rounded)?;
        }
        if found.is_none() {
            let mut state = core.lock()?;
            found = state.device.pool.scavenge(rounded).map(|piece| (state, piece));
        }
        let (mut state, piece) = found.ok_or_else(|| core.out_of_memory(bytes))?;
        let span = state.register_piece(piece, guard, bytes, tag);
        if guard > 0 {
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
                state.device.separate_bytes -= bytes.next_multiple_of(ALIGNMENT);
                memory = state.device.separate.remove(&address);
                core.wait_for_streams(&mut state)
            }
            _ => core.wait_for_all(&mut state, ticks),
        };
        drop(state);
        drop(memory);
        audit.and(poisoned).and(waited)
    }
}

impl Core {
    /// The usual allocation. It returns the key and the serial, which fit in registers, and leaves
    /// every error and every other case to `allocate_slowly`.
    fn take_warm(&self, bytes: usize, tag: Tag) -> Option<(NonZeroU64, u64)> {
        if bytes == 0 || self.check != Check::Off || !self.driver.is_healthy() {
            return None;
        }
        let mut state = self.state.lock();
        let piece = if state.closed {
            None
        } else {
            state.device.pool.take(bytes.next_multiple_of(ALIGNMENT))
        }?;
        let span = state.register_piece(piece, 0, bytes, tag);
        Some((NonZeroU64::new(span.key)?, span.serial))
    }

    /// The usual `free`, or `false` to leave it to `free_slowly`.
    fn give_warm(&self, span: &Span) -> bool {
        if !span.owner || self.check != Check::Off || !self.driver.is_healthy() {
            return false;
        }
        let mut state = self.state.lock();
        match state.buffers.get(span) {
            Some((key, Entry { origin: Origin::Pool(_), .. }))
                if !state.closed && !state.claims.hold(key) =>
            {
                state.unregister(key);
                true
            }
            _ => false,
        }
    }

    fn take_or_grow(&self, bytes: usize) -> Result<Option<(Locked<'_>, Piece)>> {
        let mut state = self.lock()?;
        if let Some(piece) = state.device.pool.take(bytes) {
            return Ok(Some((state, piece)));
        }
        let roomy = state.device.pool.block_size(bytes).min(self.room(&state)).max(bytes);
        drop(state);
        for size in [roomy].into_iter().chain((bytes < roomy).then_some(bytes)) {
            if let Some((address, memory)) = self.reserve(size)? {
                let mut state = self.lock()?;
                let piece = state.device.pool.add(
                    address,
                    size,
                    Block { freed: Ticks::new(), _memory: memory },
                    bytes,
                );
                return Ok(Some((state, piece)));
            }
        }
        Ok(None)
    }

    /// What is left of the budget.
    fn room(&self, state: &State) -> usize {
        let budget = self.budget.and_then(|budget| budget.checked_next_multiple_of(ALIGNMENT));
        budget.unwrap_or(usize::MAX).saturating_sub(state.device.reserved())
    }

    /// Asks the backend for memory, if the budget allows. The caller holds `growth`.
    fn reserve(&self, bytes: usize) -> Result<Option<(u64, Owned)>> {
        if bytes > self.room(&*self.lock()?) {
            return Ok(None);
        }
        let address = self.driver.call(|backend| backend.alloc(bytes))?;
        // SAFETY: it was just made, and every path that drops it waits for the streams first.
        let own = |address| unsafe { Owned::new(&self.driver, Resource::Memory(address)) };
        Ok(address.map(|address| (address, own(address))))
    }

    fn out_of_memory(&self, requested: usize) -> Error {
        let state = self.state.lock();
        let (live, reserved) = (state.device.live_bytes, state.device.reserved());
        Error::OutOfMemory {
            requested,
            live,
            reserved,
            budget: self.budget,
            total: self.driver.device().memory,
        }
    }

    pub(super) fn release_idle_blocks(&self) -> Result<()> {
        let mut state = self.lock()?;
        let idle = state.device.pool.remove_idle();
        // All streams, since a kernel may have reached a buffer in a way that was not declared.
        let outcome = if idle.is_empty() { Ok(()) } else { self.wait_for_streams(&mut state) };
        drop(state);
        drop(idle);
        outcome
    }
}

impl State {
    /// Checks a handle for freeing or resizing.
    fn owned(&self, span: &Span) -> Result<Key> {
        let key = self.buffers.resolve(span)?;
        match (&self.buffers[key], span.owner) {
            (entry @ Entry { origin: Origin::Variable { .. }, .. }, _) => {
                Err(Error::NotOwner { what: entry.name() })
            }
            (entry, false) => Err(Error::NotOwner { what: format!("a slice of {}", entry.name()) }),
            _ => Ok(key),
        }
    }

    #[inline(always)]
    fn register(&mut self, address: u64, bytes: usize, origin: Origin, tag: Tag) -> (Span, Key) {
        self.device.live_buffers += 1;
        self.device.live_bytes += bytes;
        self.device.peak_bytes = self.device.peak_bytes.max(self.device.live_bytes);
        self.buffers.insert(address, bytes, origin, tag)
    }

    #[inline(always)]
    fn register_piece(&mut self, piece: Piece, guard: usize, bytes: usize, tag: Tag) -> Span {
        let address = self.device.pool.address(piece) + guard as u64;
        let (span, key) = self.register(address, bytes, Origin::Pool(piece), tag);
        let freed = &mut self.device.pool.payload(piece).freed;
        if !freed.is_empty() {
            freed.retain(|tick| !self.schedule.timeline.is_done(*tick));
            freed.iter().for_each(|&tick| {
                self.buffers[key].usage.inherit(Access { range: 0..bytes, write: true }, tick)
            });
        }
        span
    }

    /// Removes an entry. Returns the work that may still use its memory, unless the pool's block
    /// remembers that.
    #[inline(always)]
    pub(super) fn unregister(&mut self, key: Key) -> Ticks {
        let (entry, mut pending) = (&self.buffers[key], Ticks::new());
        let ticks = match entry.origin {
            Origin::Pool(piece) => &mut self.device.pool.payload(piece).freed,
            _ => &mut pending,
        };
        let mut note = |tick: Tick| match ticks.iter_mut().find(|known| known.stream == tick.stream)
        {
            Some(known) => known.count = known.count.max(tick.count),
            None => ticks.push(tick),
        };
        entry.usage.ticks().for_each(&mut note);
        for &stream in entry.exposed() {
            if self.schedule.is_open(stream) {
                note(self.schedule.end(stream));
            }
        }
        if entry.origin.is_owned() {
            self.device.live_buffers -= 1;
            self.device.live_bytes -= entry.bytes;
        }
        if let Origin::Pool(piece) = entry.origin {
            self.device.pool.give(piece);
        }
        self.buffers.remove(key);
        pending
    }
}
