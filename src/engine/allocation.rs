//! Where a buffer's memory comes from.
//!
//! A request is cut from the pool. If no piece fits, the pool grows. If the device or the budget has
//! no room for that, the request tries each of these in turn, and only then is the session out of
//! memory:
//!
//! 1. Memory that other streams are still using, and idle chunks from anywhere in the pool.
//! 2. Waiting for what is retired to go back to the driver.
//! 3. A piece that was meant for requests of another size.
//! 4. The idle memory of the process's other sessions.
//! 5. Spilling, if that is on.

use super::growth::{Full, Grown, Request};
use super::memory::Place;
use super::schedule::OpenStream;
use super::state::{Engine, LockedState, State};
use crate::Result;
use crate::tracking::access::Key;
use crate::tracking::pool::Piece;
use crate::tracking::registry::{Origin, ScopeId, Tag};
use crate::tracking::timeline::Ticks;
use crate::types::buffer::{ALIGNMENT, GRANULE, Span};
use std::num::NonZeroU64;

/// How many held pieces one miss looks at.
const MAX_HELD_LOOKS: usize = 16;
/// Other threads may take what other sessions give back, so those are asked this many times.
const MAX_APPEALS: usize = 3;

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
        if bytes == 0 || !self.allocates_plainly || !self.driver.is_healthy() {
            return None;
        }
        let (state, stream) = (&mut *self.state.lock(), stream.index);
        let rounded = bytes.next_multiple_of(ALIGNMENT);
        let used = state.memory.used_bytes + rounded;
        if state.closed || used > self.limit {
            return None;
        }
        let piece = state.memory.device.take(rounded, stream)?;
        state.memory.used_bytes = used;
        state.memory.count_allocation(bytes);
        let (address, origin) =
            (state.memory.device.pool().address(piece), Origin::Pool(piece, stream as u16));
        let (span, key) = state.buffers.insert(address, bytes, origin, tag);
        state.memory.device.unfinished(piece, &state.schedule.timeline, |tick| {
            state.buffers[key].inherit(&[tick])
        });
        if scope.is_some() {
            state.buffers.set_scope(key, scope);
        }
        Some((NonZeroU64::new(span.key)?, span.serial))
    }

    /// `outgrown` is the size of the buffer that this one succeeds, if that is smaller.
    pub fn allocate(
        &self,
        stream: &OpenStream,
        bytes: usize,
        tag: Tag,
        scope: Option<ScopeId>,
        outgrown: Option<usize>,
    ) -> Result<Span> {
        let (mut state, stream) = (self.lock()?, stream.index);
        if self.spills() {
            self.await_mover(&mut state)?;
        }
        let roomy = match outgrown {
            Some(outgrown) => self.find_roomy_place(&mut state, bytes, outgrown, stream)?,
            None => None,
        };
        let place = match roomy {
            Some(place) => place,
            None if bytes == 0 => {
                Place { address: 0, origin: Origin::Empty, unfinished: Ticks::new() }
            }
            None => match self.find_place(&mut state, bytes, stream)? {
                Some(place) => place,
                None if self.spills() => self.spill_for_new(&mut state, bytes, stream)?,
                None => return Err(self.out_of_memory(&mut state, bytes)),
            },
        };
        let (span, key) = self.register(&mut state, place, bytes, tag);
        state.buffers.set_scope(key, scope);
        Ok(span)
    }

    /// A buffer that shares no driver allocation with another, and is never spilled.
    pub fn allocate_shareable(
        &self,
        bytes: usize,
        tag: Tag,
        scope: Option<ScopeId>,
    ) -> Result<Span> {
        // The driver cuts smaller requests from one block, all of which another process would see.
        let (mut state, whole) = (self.lock()?, bytes.max(1).next_multiple_of(GRANULE));
        let mut place = None;
        if self.has_room_for(&mut state, whole) {
            place = self.allocate_separate(&mut state, whole)?;
            if place.is_none() {
                self.release_idle(&mut state)?;
                place = self.allocate_separate(&mut state, whole)?;
            }
        }
        let Some(Place { address, origin, .. }) = place else {
            return Err(self.out_of_memory_with(
                &mut state,
                whole,
                "A shareable buffer takes whole steps of 2 MiB, and spills no other; raise the budget, or free or `evict` some buffers",
            ));
        };
        state.memory.count_allocation(bytes);
        let (span, key) = state.buffers.insert(address, bytes, origin, tag);
        state.buffers[key].is_address_known = true;
        state.buffers.set_scope(key, scope);
        Ok(span)
    }

    pub(super) fn register(
        &self,
        state: &mut State,
        place: Place,
        bytes: usize,
        tag: Tag,
    ) -> (Span, Key) {
        state.memory.count_allocation(bytes);
        let (span, key) = state.buffers.insert(place.address, bytes, place.origin, tag);
        state.buffers[key].inherit(&place.unfinished);
        if self.spills() && bytes > 0 {
            state.memory.residency.add(key, bytes, self.settings.footprint(bytes));
        }
        (span, key)
    }

    /// All but the last step, for a buffer of a positive size.
    pub(super) fn find_place(
        &self,
        state: &mut LockedState<'_>,
        bytes: usize,
        stream: usize,
    ) -> Result<Option<Place>> {
        let footprint = self.settings.footprint(bytes);
        if !self.has_room_for(state, footprint) {
            return Ok(None);
        }
        if self.settings.separate {
            return self.allocate_separate(state, bytes);
        }
        let request = Request::new(footprint, stream);
        let found = match self.find_piece(state, request)? {
            Ok(found) => Some(found),
            Err(_) => self.find_piece_when_full(state, request)?,
        };
        Ok(found.and_then(|(piece, unfinished)| self.occupy(state, piece, unfinished, stream)))
    }

    /// Whether live buffers may take this much more of the budget and the device.
    pub(super) fn has_room_for(&self, state: &mut State, bytes: usize) -> bool {
        let fits = |state: &State| state.memory.used_bytes + bytes <= self.limit;
        fits(state) || bytes <= self.limit && self.shed_spare(state) && fits(state)
    }

    /// Counts a piece as used, unless other threads have used up the budget meanwhile.
    pub(super) fn occupy(
        &self,
        state: &mut State,
        piece: Piece,
        unfinished: Ticks,
        stream: usize,
    ) -> Option<Place> {
        let State { memory, schedule, .. } = state;
        let used = memory.used_bytes + memory.device.pool().bytes(piece);
        if used > self.limit {
            memory.device.give(piece, stream, unfinished, &schedule.timeline);
            return None;
        }
        memory.used_bytes = used;
        let address = memory.device.pool().address(piece) + self.settings.guard_bytes as u64;
        Some(Place { address, origin: Origin::Pool(piece, stream as u16), unfinished })
    }

    fn allocate_separate(
        &self,
        state: &mut LockedState<'_>,
        bytes: usize,
    ) -> Result<Option<Place>> {
        let mut appeals = 0;
        loop {
            let full = match self.request_allocation(state, bytes)? {
                Ok((address, memory)) => {
                    let counted = bytes.next_multiple_of(ALIGNMENT);
                    state.memory.separate.insert(address, (memory, counted));
                    state.memory.unpooled_bytes += counted;
                    state.memory.used_bytes += counted;
                    return Ok(Some(Place {
                        address,
                        origin: Origin::Separate,
                        unfinished: Ticks::new(),
                    }));
                }
                Err(full) => full,
            };
            if !self.release_retired(state)? && !self.await_room(state, full, &mut appeals) {
                return Ok(None);
            }
            state.check_open()?;
        }
    }

    /// Takes from the pool, or grows it, without waiting for any work.
    pub(super) fn find_piece(
        &self,
        state: &mut LockedState<'_>,
        request: Request,
    ) -> Result<Grown> {
        let Request { bytes, stream, .. } = request;
        if let Some(piece) = state.memory.device.take(bytes, stream) {
            return Ok(Ok(state.with_its_work(piece)));
        }
        for tick in state.memory.device.awaited(&state.schedule.timeline) {
            self.poll(state, tick)?;
        }
        self.release_finished(state)?;
        state.check_open()?;
        let State { memory, schedule, .. } = &mut **state;
        memory.reclaim_held(MAX_HELD_LOOKS, &schedule.timeline);
        match memory.device.take_after_miss(bytes, stream, &schedule.timeline) {
            Some(piece) => Ok(Ok(state.with_its_work(piece))),
            None => self.grow(state, request),
        }
    }

    fn find_piece_when_full(
        &self,
        state: &mut LockedState<'_>,
        request: Request,
    ) -> Result<Option<(Piece, Ticks)>> {
        let (Request { bytes, stream, .. }, mut appeals) = (request, 0);
        loop {
            state.check_open()?;
            self.shed_spare(state);
            let State { memory, schedule, .. } = &mut **state;
            memory.reclaim_held(usize::MAX, &schedule.timeline);
            if let Some(piece) =
                memory.device.take_unfinished(bytes, stream, false, &schedule.timeline)
            {
                return Ok(Some(state.with_its_work(piece)));
            }
            let full = match self.grow(state, Request { is_last_resort: true, ..request })? {
                Ok(found) => return Ok(Some(found)),
                Err(full) => full,
            };
            if !self.settings.virtual_memory {
                state.memory.retire_idle_device_blocks();
            }
            if state.memory.unpooled_bytes > 0 && self.release_retired(state)? {
                continue;
            }
            let State { memory, schedule, .. } = &mut **state;
            if let Some(piece) = memory.device.scavenge(bytes, &schedule.timeline) {
                return Ok(Some(state.with_its_work(piece)));
            }
            if !self.await_room(state, full, &mut appeals) {
                return state.check_open().map(|()| None);
            }
        }
    }

    /// Waits for another thread's request or release, or has other sessions give memory back.
    /// Returns whether another try may succeed.
    fn await_room(&self, state: &mut LockedState<'_>, full: Full, appeals: &mut usize) -> bool {
        self.await_change(state) || {
            *appeals += 1;
            full == Full::Device
                && *appeals <= MAX_APPEALS
                && state.unlocked(|| self.appeal_to_neighbours())
        }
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
    pub(super) fn await_change(&self, state: &mut LockedState<'_>) -> bool {
        let (seen, any) = (state.memory.changes_ended, state.memory.changes_under_way > 0);
        while any && state.memory.changes_ended == seen {
            self.changed.wait(state);
        }
        any
    }
}

impl State {
    fn with_its_work(&mut self, piece: Piece) -> (Piece, Ticks) {
        (piece, self.memory.work_on(piece, &self.schedule.timeline))
    }
}
