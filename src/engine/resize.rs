//! Resizing without a copy.
//!
//! A buffer that grows takes the free piece or the gap behind it. If there is none it must move, and
//! it then goes where there are addresses to grow into. Either way it gets spare memory, so that
//! growing in small steps costs linear time whatever else is allocated in between. The spare memory
//! is taken back when the session runs out.
//!
//! In a session that spills, all of this is done as the mover, so that no other thread takes the room.

use super::claim::Claim;
use super::memory::allocator::Allocation;
use super::memory::growth::Request;
use super::memory::pool::Piece;
use super::memory::spiller::Residence;
use super::order::access::Key;
use super::order::registry::{Entry, Origin, Tag};
use super::order::schedule::OpenStream;
use super::order::timeline::Ticks;
use super::spilling::{Attempt, Stuck};
use super::state::{Engine, LockedState, State};
use crate::Result;
use crate::backend::Op;
use crate::types::handle::{ALIGNMENT, Span};

/// A buffer's memory grows by at least its size divided by this.
const SPARE_DIVISOR: usize = 16;
/// When memory is nearly full, a buffer smaller than the limit divided by this gets no spare memory.
const LARGE_DIVISOR: usize = 64;
/// A buffer larger than the limit divided by this moves only to where it can go on growing.
const ROOMY_DIVISOR: usize = 8;

/// What a caller asks for.
#[derive(Clone, Copy)]
struct Resize<'a> {
    stream: &'a OpenStream,
    span: &'a Span,
    bytes: usize,
    tag: Tag,
    /// Whether added bytes become zero.
    clears: bool,
}

impl Engine {
    /// Checking modes move a buffer each time, so that a stale address is noticed.
    fn resizes_in_place(&self) -> bool {
        self.settings.guard_bytes == 0 && !self.settings.separate
    }

    /// How much memory to give a buffer that grows from `had` to `bytes`. Spare memory that is taken back
    /// from many small buffers is too scattered to use, so they get none once memory is nearly full.
    fn with_spare(&self, state: &State, bytes: usize, had: usize) -> usize {
        let is_nearly_full = state.memory.excess(2 * state.memory.used() / SPARE_DIVISOR) > 0;
        let spare = if is_nearly_full && had < self.limit / LARGE_DIVISOR {
            0
        } else {
            had / SPARE_DIVISOR
        };
        bytes.max(had + spare).next_multiple_of(ALIGNMENT)
    }

    /// Gives the buffer's memory, with more or less behind it, to a new handle, and kills the old one.
    /// `None` if the contents must be copied instead.
    pub fn resize_in_place(
        &self,
        stream: &OpenStream,
        span: &Span,
        bytes: usize,
        tag: Tag,
        clears: bool,
    ) -> Result<Option<Span>> {
        if !self.resizes_in_place()
            || bytes == 0
            || bytes > self.limit
            || stream.queue().capture()?.is_some()
        {
            return Ok(None);
        }
        let (_traced, resize) =
            (self.trace_memory_afterwards(), Resize { stream, span, bytes, tag, clears });
        let mut state = self.lock()?;
        state.collect_unleased();
        let resized = match self.spills() {
            true => self
                .as_mover(&mut state, |state| self.resize_as_mover(state, resize))?
                .unwrap_or(None),
            false => self.resize_resident(&mut state, resize)?,
        };
        self.driver.defer(self.enforce_max_idle(&mut state, false));
        Ok(resized)
    }

    /// Resizes in a session that spills. If it is stuck, the caller tries a copy, which reports the reason.
    fn resize_as_mover(
        &self,
        state: &mut LockedState<'_>,
        resize: Resize<'_>,
    ) -> Attempt<Option<Span>> {
        let (Resize { span, bytes, .. }, key) = (resize, state.buffers.resolve(resize.span)?);
        loop {
            let table = state.buffers.table_of(key);
            match state.claims.can_wait_for(key, table) {
                Some(true) => return Ok(Err(Stuck::Busy)),
                Some(false) => return Ok(Ok(None)),
                None => state.buffers.resolve(span)?,
            };
            if state.spiller.residence(key) == Some(Residence::Spilled) {
                if let Err(stuck) = self.restore(state, key, bytes.max(span.bytes), &[])? {
                    return Ok(Err(stuck));
                }
                self.note_spare(state, key);
                continue;
            }
            let resized = self.resize_resident(state, resize)?;
            let entry = &state.buffers[state.buffers.resolve(resized.as_ref().unwrap_or(span))?];
            let (None, true, Origin::Pool(piece, _)) =
                (resized, self.can_stay(state, key), entry.origin)
            else {
                return Ok(Ok(resized));
            };
            let more =
                self.settings.footprint(bytes).saturating_sub(state.memory.pool().bytes(piece));
            let fits_twice = bytes + span.bytes + state.spiller.totals().staying <= self.limit;
            if more > 0 && state.memory.site_behind(piece, more, resize.stream.index()).is_some() {
                let excess = state.memory.excess(more).max(1);
                match self.spill(state, excess, &[key], 0)? {
                    Ok(()) => continue,
                    // Where it lies, it would reach into more chunks than the budget has.
                    Err(Stuck::NothingMovable) => {}
                    Err(stuck) => return Ok(Err(stuck)),
                }
            }
            if more == 0 || fits_twice || state.spiller.residence(key) != Some(Residence::Movable) {
                return Ok(Ok(None));
            }
            // It can neither grow where it is nor be on the device twice, so it goes by way of the host.
            match self.obstacle(state, key, 0) {
                None => self.move_out(state, key, 0)?,
                Some(stuck) => return Ok(Err(stuck)),
            }
        }
    }

    /// Whether a new handle may have the entry's address: nothing leases it, and it holds no addresses.
    fn can_stay(&self, state: &State, key: Key) -> bool {
        state.buffers.entry(key).is_some_and(|entry| {
            !entry.is_leased() && !state.buffers.holds_addresses(key, &(0..entry.bytes))
        })
    }

    fn resize_resident(
        &self,
        state: &mut LockedState<'_>,
        resize: Resize<'_>,
    ) -> Result<Option<Span>> {
        let Resize { stream, span, bytes, tag, clears } = resize;
        let added = bytes.saturating_sub(span.bytes);
        let clears = clears && added > 0;
        let lengthen = |claim: &mut Claim<'_>, state: &mut LockedState<'_>| {
            let key = state.buffers.resolve(span)?;
            let Entry { origin: Origin::Pool(piece, _), address, .. } = state.buffers[key] else {
                return Ok(None);
            };
            let (pool, rounded) = (state.memory.pool(), bytes.next_multiple_of(ALIGNMENT));
            let had = pool.bytes(piece);
            // A buffer should move if it changes between small and large, or shrinks to under half of a
            // driver allocation that could then go back.
            let is_misplaced = pool.is_large(had) != pool.is_large(rounded)
                || !pool.is_virtual() && 2 * rounded < had;
            if !self.can_stay(state, key) || is_misplaced && state.memory.excess(rounded) == 0 {
                return Ok(None);
            }
            if rounded > had {
                let Some(work) = self.extend(state, piece, rounded, stream.index())? else {
                    return Ok(None);
                };
                state.buffers[key].inherit(&work);
                self.note_spare(state, key);
            }
            if clears {
                // The memory behind its old end may have work of its own.
                let work = state.work_on(key);
                work.into_iter()
                    .try_for_each(|tick| self.follow(state, stream.index(), tick, Some(key)))?;
                // SAFETY: the buffer's piece now has these bytes, and the stream follows all work on them.
                state.unlocked(|| unsafe {
                    claim.queue(Op::fill_bytes(address + span.bytes as u64, added, 0))
                })?;
            }
            Ok(Some(key))
        };
        let declare = |uses: &mut super::Uses<'_>| uses.last_use(span, true).map(drop);
        let Some(key) = self.with_claim(state, stream, false, declare, lengthen)? else {
            return Ok(None);
        };
        // The lock has been held since the claim ended, so no call has come in between.
        let (unfinished, Entry { address, origin, .. }) = (state.work_on(key), &state.buffers[key]);
        let (address, origin, State { memory, schedule, .. }) = (*address, *origin, &mut **state);
        if added == 0 {
            memory.shorten(
                origin,
                bytes.next_multiple_of(ALIGNMENT),
                unfinished.clone(),
                &schedule.timeline,
            );
        }
        memory.count_free(span.bytes);
        let (resized, successor) =
            self.register(state, Allocation { address, origin, unfinished }, bytes, tag);
        state.pass_to_successor(key, successor);
        state.unregister(key);
        state.buffers.relocate(successor, address, origin);
        Ok(Some(resized))
    }

    /// Makes a claimed buffer's piece hold `bytes`. Returns the work that may still use what is added.
    fn extend(
        &self,
        state: &mut LockedState<'_>,
        piece: Piece,
        bytes: usize,
        stream: usize,
    ) -> Result<Option<Ticks>> {
        let had = state.memory.pool().bytes(piece);
        let (mut whole, mut is_last_resort) = (self.with_spare(state, bytes, had), false);
        loop {
            let site = state.memory.site_behind(piece, whole - had, stream);
            let request = Request { whole, is_last_resort, ..Request::new(whole - had, stream) };
            if let Some(site) = site.filter(|_| state.memory.excess(request.bytes) == 0)
                && let Ok(found @ (added, _)) = self.fill_site(state, site, request)?
                && let Some(allocation) = state.occupy(found, stream)
            {
                state.memory.join(piece, added);
                return Ok(Some(allocation.unfinished));
            }
            if site.is_none() && whole == bytes {
                return Ok(None);
            }
            whole = bytes;
            if site.is_none() {
                continue;
            }
            if std::mem::replace(&mut is_last_resort, true)
                && !(state.memory.has_unpooled() && self.release_retired(state)?)
            {
                return Ok(None);
            }
            self.take_back_spare(state);
            let State { memory, schedule, .. } = &mut **state;
            memory.share_unfinished(&schedule.timeline);
        }
    }

    /// Memory with some to spare, for a buffer that must move to grow, if there is easily room.
    pub(super) fn find_room_to_grow(
        &self,
        state: &mut LockedState<'_>,
        bytes: usize,
        outgrown: usize,
        stream: usize,
    ) -> Result<Option<Allocation>> {
        let roomy = self.with_spare(state, bytes, outgrown);
        if !self.resizes_in_place() || state.memory.excess(roomy) > 0 {
            return Ok(None);
        }
        let request = Request { is_growing: true, ..Request::new(roomy, stream) };
        // A free piece would hem it in again, and soon there is no room to hold it twice.
        let found = match self.settings.virtual_memory && roomy > self.limit / ROOMY_DIVISOR {
            true => self.grow(state, request)?,
            false => self.find_piece(state, request)?,
        };
        Ok(found.ok().and_then(|found| state.occupy(found, stream)))
    }

    /// Lists a buffer that has more memory than it needs.
    pub(super) fn note_spare(&self, state: &mut State, key: Key) {
        let State { buffers, memory, with_spare, .. } = state;
        let has_spare = |entry: &Entry| matches!(entry.origin, Origin::Pool(piece, _) if memory.pool().bytes(piece) > self.settings.footprint(entry.bytes));
        if buffers.entry(key).is_some_and(has_spare) {
            if with_spare.len() == with_spare.capacity() {
                with_spare.retain(|&key| buffers.entry(key).is_some());
                with_spare.reserve(with_spare.len());
            }
            with_spare.push(key);
        }
    }

    /// Gives the pool the spare memory of every buffer that no call is using.
    pub(super) fn take_back_spare(&self, state: &mut State) {
        let State { buffers, memory, schedule, claims, with_spare, .. } = state;
        with_spare.retain(|&key| {
            let Some(entry) = buffers.entry(key) else { return false };
            claims.involve(key) || {
                let (bytes, unfinished) = (
                    self.settings.footprint(entry.bytes),
                    entry.usage.unfinished(&schedule.timeline),
                );
                memory.shorten(entry.origin, bytes, unfinished, &schedule.timeline);
                false
            }
        });
    }
}
