//! Where device memory comes from and goes back to.
//!
//! A request is cut from the pool. If no piece fits, a block is added; if the device or the budget
//! has no room for one, idle blocks are returned and it is tried again; then any free piece will
//! do; and only then is the session out of memory.
//!
//! `free` kills the handle at once. The block remembers the work that was still queued on the
//! buffer, and the next buffer cut from that block starts out waiting for it.

use super::check::Check;
use super::state::{Core, Locked, State};
use crate::backend::Resource;
use crate::driver::Owned;
use crate::tracking::pool::{Piece, Pool};
use crate::tracking::registry::{Entry, Key, Origin, Tag};
use crate::tracking::timeline::Tick;
use crate::tracking::usage::Access;
use crate::types::buffer::{ALIGNMENT, Span};
use crate::{Error, Result};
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

    pub fn remove_separate(&mut self, address: u64, bytes: usize) -> Option<Owned> {
        self.separate_bytes -= bytes.next_multiple_of(ALIGNMENT);
        self.separate.remove(&address)
    }
}

impl Core {
    /// The usual allocation. It returns the key and the serial, which fit in registers, and leaves
    /// every error and every other case to `allocate_cold`.
    pub(super) fn take_warm(&self, bytes: usize, tag: Tag) -> Option<(NonZeroU64, u64)> {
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

    /// The usual `free`, or `false` to leave it to the path that can block or fail.
    pub(super) fn give_warm(&self, span: &Span) -> bool {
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

    /// Any allocation, asking the backend if need be.
    pub(super) fn allocate_cold(&self, bytes: usize, tag: Tag) -> Result<(Locked<'_>, Span)> {
        if bytes == 0 {
            let mut state = self.lock()?;
            let (span, _) = state.register(0, 0, Origin::Empty, tag);
            return Ok((state, span));
        }
        let _growth = self.growth.lock();
        if self.check == Check::Separate {
            let (address, memory) =
                self.reserve(bytes)?.ok_or_else(|| self.out_of_memory(bytes))?;
            let mut state = self.lock()?;
            state.device.separate.insert(address, memory);
            state.device.separate_bytes += bytes.next_multiple_of(ALIGNMENT);
            let (span, _) = state.register(address, bytes, Origin::Separate, tag);
            return Ok((state, span));
        }

        let guard = self.check.guard_bytes();
        let rounded = (bytes + 2 * guard).next_multiple_of(ALIGNMENT);
        let mut found = self.take_or_grow(rounded)?;
        if found.is_none() {
            self.release_idle_blocks()?;
            found = self.take_or_grow(rounded)?;
        }
        if found.is_none() {
            let mut state = self.lock()?;
            found = state.device.pool.scavenge(rounded).map(|piece| (state, piece));
        }
        let (mut state, piece) = found.ok_or_else(|| self.out_of_memory(bytes))?;
        let span = state.register_piece(piece, guard, bytes, tag);
        Ok((state, span))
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
    pub fn owned(&self, span: &Span) -> Result<Key> {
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
