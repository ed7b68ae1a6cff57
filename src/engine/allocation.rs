//! Where a buffer's memory comes from.
//!
//! A request is cut from the pool. If no piece fits, a block is added. If the device or the budget
//! has no room for one, it takes memory that other streams are still using, then returns idle
//! blocks and tries again, then takes any piece that is large enough. Only then is the session out
//! of memory.

use super::state::{Engine, LockedState, State};
use super::streams::OpenStream;
use crate::backend::Resource;
use crate::driver::owned::OwnedResource;
use crate::tracking::access::{Access, Key};
use crate::tracking::pool::Piece;
use crate::tracking::registry::{Origin, ScopeId, Tag};
use crate::types::buffer::{ALIGNMENT, Span};
use crate::{Error, Result};
use std::num::NonZeroU64;

/// How many held pieces one miss looks at.
const MAX_HELD_LOOKS: usize = 16;

impl Engine {
    /// The usual allocation. It returns the key and the serial, which fit in registers, and leaves
    /// every error and every other case to `allocate`.
    pub fn allocate_warm(
        &self,
        stream: &OpenStream,
        bytes: usize,
        tag: Tag,
        scope: Option<ScopeId>,
    ) -> Option<(NonZeroU64, u64)> {
        if bytes == 0 || self.settings.guard_bytes > 0 || !self.driver.is_healthy() {
            return None;
        }
        let (state, stream) = (&mut *self.state.lock(), stream.index);
        if state.closed {
            return None;
        }
        let piece = state.memory.device.take(bytes.next_multiple_of(ALIGNMENT), stream)?;
        let (span, key) = state.register_piece(piece, stream, 0, bytes, tag);
        if scope.is_some() {
            state.buffers.set_scope(key, scope);
        }
        Some((NonZeroU64::new(span.key)?, span.serial))
    }

    pub fn allocate(
        &self,
        stream: &OpenStream,
        bytes: usize,
        tag: Tag,
        scope: Option<ScopeId>,
    ) -> Result<Span> {
        let (mut state, stream, guard) = (self.lock()?, stream.index, self.settings.guard_bytes);
        let registered = if bytes == 0 {
            Some(state.register(0, 0, Origin::Empty, tag))
        } else if bytes > self.budget().min(self.driver.device().memory) {
            None
        } else if self.settings.separate {
            self.allocate_separate(&mut state, bytes)?
                .map(|address| state.register(address, bytes, Origin::Separate, tag))
        } else {
            self.find_piece(&mut state, (bytes + 2 * guard).next_multiple_of(ALIGNMENT), stream)?
                .map(|piece| state.register_piece(piece, stream, guard, bytes, tag))
        };
        let (span, key) = registered.ok_or_else(|| Error::OutOfMemory {
            requested: bytes,
            live: state.memory.live_bytes,
            reserved: state.memory.reserved(),
            budget: self.settings.budget,
            total: self.driver.device().memory,
        })?;
        state.buffers.set_scope(key, scope);
        Ok(span)
    }

    fn allocate_separate(&self, state: &mut LockedState<'_>, bytes: usize) -> Result<Option<u64>> {
        loop {
            if let Some((address, memory)) = self.request(state, bytes)? {
                state.memory.separate.insert(address, memory);
                state.memory.unpooled_bytes += bytes.next_multiple_of(ALIGNMENT);
                return Ok(Some(address));
            }
            if !self.release_retired(state)? && !self.await_change(state) {
                return Ok(None);
            }
            state.check_open()?;
        }
    }

    fn find_piece(
        &self,
        state: &mut LockedState<'_>,
        bytes: usize,
        stream: usize,
    ) -> Result<Option<Piece>> {
        if let Some(piece) = state.memory.device.take(bytes, stream) {
            return Ok(Some(piece));
        }
        for tick in state.memory.device.awaited(&state.schedule.timeline) {
            self.poll(state, tick)?;
        }
        state.check_open()?;
        let State { memory, schedule, .. } = &mut **state;
        memory.reclaim_held(MAX_HELD_LOOKS, &schedule.timeline);
        if let Some(piece) = memory.device.take_after_miss(bytes, stream, &schedule.timeline) {
            return Ok(Some(piece));
        }
        loop {
            if let Some(piece) = self.grow(state, bytes)? {
                return Ok(Some(piece));
            }
            let State { memory, schedule, .. } = &mut **state;
            memory.reclaim_held(usize::MAX, &schedule.timeline);
            if let Some(piece) =
                memory.device.take_unfinished(bytes, stream, false, &schedule.timeline)
            {
                return Ok(Some(piece));
            }
            memory.retire_idle_device_blocks();
            if !self.release_retired(state)? {
                let State { memory, schedule, .. } = &mut **state;
                let piece = memory.device.scavenge(bytes, &schedule.timeline);
                if piece.is_some() || !self.await_change(state) {
                    return Ok(piece);
                }
            }
            state.check_open()?;
        }
    }

    /// Adds a block, a roomy one if it can, and takes `bytes` from it.
    fn grow(&self, state: &mut LockedState<'_>, bytes: usize) -> Result<Option<Piece>> {
        let roomy = state.memory.device.pool().block_size(bytes).min(self.room(state)).max(bytes);
        for size in [roomy].into_iter().chain((bytes < roomy).then_some(bytes)) {
            if let Some((address, block)) = self.request(state, size)? {
                let State { memory, schedule, .. } = &mut **state;
                let addresses = address..address + size as u64;
                return Ok(Some(memory.device.add(addresses, block, bytes, &schedule.timeline)));
            }
        }
        Ok(None)
    }

    fn budget(&self) -> usize {
        let budget = self.settings.budget;
        budget.and_then(|budget| budget.checked_next_multiple_of(ALIGNMENT)).unwrap_or(usize::MAX)
    }

    /// What is left of the budget.
    fn room(&self, state: &State) -> usize {
        self.budget().saturating_sub(state.memory.reserved() + state.memory.requested_bytes)
    }

    /// Asks the backend for memory, if the budget allows.
    fn request(
        &self,
        state: &mut LockedState<'_>,
        bytes: usize,
    ) -> Result<Option<(u64, OwnedResource)>> {
        let counted = bytes.next_multiple_of(ALIGNMENT);
        if counted > self.room(state) {
            return Ok(None);
        }
        state.memory.requested_bytes += counted;
        // SAFETY: it was just made, and it is dropped only after the streams have been waited for.
        let own = |address| {
            (address, unsafe { OwnedResource::new(&self.driver, Resource::Memory(address)) })
        };
        let granted = self.change_memory(state, |state| {
            state.unlocked(|| Ok(self.driver.call(|backend| backend.alloc(bytes))?.map(own)))
        });
        state.memory.requested_bytes -= counted;
        if state.closed {
            state.unlocked(|| drop(granted));
            return Err(Error::Closed);
        }
        granted
    }

    /// Runs a request or a release, which other threads that are out of room can wait for.
    pub(super) fn change_memory<R>(
        &self,
        state: &mut LockedState<'_>,
        change: impl FnOnce(&mut LockedState<'_>) -> R,
    ) -> R {
        state.memory.changes_under_way += 1;
        let result = change(state);
        state.memory.changes_under_way -= 1;
        state.memory.changes_ended += 1;
        self.changed.notify_all();
        result
    }

    /// Blocks until another thread's request or release has ended, or returns `false` if there is
    /// none.
    fn await_change(&self, state: &mut LockedState<'_>) -> bool {
        let (seen, any) = (state.memory.changes_ended, state.memory.changes_under_way > 0);
        while any && state.memory.changes_ended == seen {
            self.changed.wait(state);
        }
        any
    }
}

impl State {
    #[inline(always)]
    fn register(&mut self, address: u64, bytes: usize, origin: Origin, tag: Tag) -> (Span, Key) {
        self.memory.count_allocation(bytes);
        self.buffers.insert(address, bytes, origin, tag)
    }

    #[inline(always)]
    fn register_piece(
        &mut self,
        piece: Piece,
        stream: usize,
        guard: usize,
        bytes: usize,
        tag: Tag,
    ) -> (Span, Key) {
        let address = self.memory.device.pool().address(piece) + guard as u64;
        let (span, key) = self.register(address, bytes, Origin::Pool(piece, stream as u16), tag);
        self.memory.device.unfinished(piece, &self.schedule.timeline, |tick| {
            self.buffers[key].usage.inherit(Access { range: 0..bytes, write: true }, tick)
        });
        (span, key)
    }
}
