//! Resizing without a copy.
//!
//! A buffer that grows takes the free piece or the gap behind it. If there is none it must move, and
//! it then goes where there are addresses to grow into. Either way it gets spare memory, so that
//! growing in small steps costs linear time whatever else is allocated in between. The spare memory
//! is taken back when the session runs out.

use super::claim::Claim;
use super::growth::Request;
use super::memory::Place;
use super::schedule::OpenStream;
use super::state::{Engine, LockedState, State};
use crate::Result;
use crate::tracking::pool::Piece;
use crate::tracking::registry::{Entry, Origin, Tag};
use crate::tracking::reuse::shelf_of;
use crate::tracking::timeline::Ticks;
use crate::types::buffer::{ALIGNMENT, Span};

/// A buffer's memory grows by at least this part of it.
const SPARE_DIVISOR: usize = 16;
/// One that has this part of the budget or the device moves only to where it can go on growing.
const LONE_DIVISOR: usize = 8;

/// The memory for `bytes`, for a buffer that has outgrown `had`.
fn with_spare(bytes: usize, had: usize) -> usize {
    bytes.max(had + had / SPARE_DIVISOR).next_multiple_of(ALIGNMENT)
}

impl Engine {
    /// Checking modes move a buffer each time, so that a stale address is noticed.
    fn resizes_in_place(&self) -> bool {
        self.settings.guard_bytes == 0 && !self.settings.separate
    }

    /// Gives the buffer's memory, with more or less behind it, to a new handle, and kills the old one.
    /// `None` if the contents must be copied instead.
    pub fn resize_in_place(
        &self,
        stream: &OpenStream,
        span: &Span,
        bytes: usize,
        tag: Tag,
    ) -> Result<Option<Span>> {
        if !self.resizes_in_place()
            || bytes == 0
            || bytes > self.limit
            || stream.queue.capture()?.is_some()
        {
            return Ok(None);
        }
        let mut claim = Claim::new(self, stream);
        let mut state = self.lock()?;
        if self.spills() {
            self.regrow_through_host(&mut state, span, bytes, stream.index)?;
        }
        claim.turn.take(&mut state, stream.index, false, |uses| {
            uses.last(span, true)?;
            uses.buffer(span, false)
        })?;
        let key = state.buffers.resolve(span)?;
        let entry @ Entry { origin: origin @ Origin::Pool(piece, _), address, .. } =
            &state.buffers[key]
        else {
            return Ok(None);
        };
        let (origin, piece, address, shrinks) = (*origin, *piece, *address, bytes < entry.bytes);
        let (pool, rounded) = (state.memory.device.pool(), bytes.next_multiple_of(ALIGNMENT));
        let had = pool.bytes(piece);
        // It should be among buffers of its size, and not keep a block that could go back.
        let is_misplaced =
            pool.is_large(had) != pool.is_large(rounded) || !pool.is_virtual() && 2 * rounded < had;
        if entry.is_held()
            || state.buffers.holds_addresses(key, &span.range())
            || is_misplaced && state.memory.used_bytes + rounded <= self.limit
        {
            return Ok(None);
        }
        let mut unfinished = Ticks::new();
        if rounded > had {
            let Some(work) = self.extend(&mut state, piece, rounded, stream.index)? else {
                return Ok(None);
            };
            unfinished = work;
        }

        unfinished.extend(state.detach(key));
        claim.turn.give_up(&mut state);
        if shrinks {
            state.cut_spare(origin, rounded, unfinished.clone());
        }
        let old = state.buffers[key].bytes;
        // The two are never live together.
        state.memory.live_bytes -= old;
        let (resized, heir) =
            self.register(&mut state, Place { address, origin, unfinished }, bytes, tag);
        state.memory.live_bytes += old;
        state.bequeath(key, heir);
        state.unregister(key);
        state.buffers.relocate(heir, address, origin);
        self.driver.defer(self.heed_cap(&mut state, false));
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
        let had = state.memory.device.pool().bytes(piece);
        let (mut whole, mut is_last_resort) = (with_spare(bytes, had), false);
        loop {
            let excess = (state.memory.used_bytes + whole - had).saturating_sub(self.limit);
            let site =
                state.memory.device.pool_mut().site_behind(piece, whole - had, shelf_of(stream));
            let request = Request { whole, is_last_resort, ..Request::new(whole - had, stream) };
            if let Some(site) = site.filter(|_| excess == 0)
                && let Ok((added, unfinished)) = self.fill_site(state, site, request)?
                && let Some(place) = self.occupy(state, added, unfinished, stream)
            {
                state.memory.device.pool_mut().join(piece, added);
                state.memory.has_spare |= whole > bytes;
                return Ok(Some(place.unfinished));
            }
            if site.is_none() && whole == bytes {
                return Ok(None);
            }
            whole = bytes;
            if site.is_none() {
                continue;
            }
            let try_again = !std::mem::replace(&mut is_last_resort, true)
                || state.memory.unpooled_bytes > 0 && self.release_retired(state)?
                || self.spills() && self.spill_if_possible(state, excess.max(1))?;
            if !try_again {
                return Ok(None);
            }
            self.shed_spare(state);
            let State { memory, schedule, .. } = &mut **state;
            memory.device.share_unfinished(&schedule.timeline);
        }
    }

    /// A place with spare memory for a buffer that must move to grow, if there is easily room.
    pub(super) fn find_roomy_place(
        &self,
        state: &mut LockedState<'_>,
        bytes: usize,
        outgrown: usize,
        stream: usize,
    ) -> Result<Option<Place>> {
        let roomy = with_spare(bytes, outgrown);
        if !self.resizes_in_place() || state.memory.used_bytes + roomy > self.limit {
            return Ok(None);
        }
        let request = Request { is_growing: true, ..Request::new(roomy, stream) };
        // A free piece would hem it in again, and soon there is no room to hold it twice.
        let found = match self.settings.virtual_memory && roomy > self.limit / LONE_DIVISOR {
            true => self.grow(state, request)?,
            false => self.find_piece(state, request)?,
        };
        let Ok((piece, unfinished)) = found else { return Ok(None) };
        state.memory.has_spare |= roomy > self.settings.footprint(bytes);
        Ok(self.occupy(state, piece, unfinished, stream))
    }

    /// Gives the pool every buffer's spare memory. Returns whether there may have been any.
    pub(super) fn shed_spare(&self, state: &mut State) -> bool {
        if !std::mem::take(&mut state.memory.has_spare) {
            return false;
        }
        let pool = state.memory.device.pool();
        let has_spare = |entry: &Entry| matches!(entry.origin, Origin::Pool(piece, _) if pool.bytes(piece) > self.settings.footprint(entry.bytes));
        let roomy = state.buffers.entries().filter(|(_, entry)| has_spare(entry));
        for key in roomy.map(|(key, _)| key).collect::<Vec<_>>() {
            if state.claims.involve(key) {
                state.memory.has_spare = true;
                continue;
            }
            let entry = &state.buffers[key];
            let unfinished = entry.usage.unfinished(&state.schedule.timeline);
            state.cut_spare(entry.origin, self.settings.footprint(entry.bytes), unfinished);
        }
        true
    }
}

impl State {
    /// Gives the pool what a piece has beyond `bytes`.
    fn cut_spare(&mut self, origin: Origin, bytes: usize, unfinished: Ticks) {
        let Origin::Pool(piece, taker) = origin else { return };
        if let Some(rest) = self.memory.device.pool_mut().split(piece, bytes) {
            self.memory.used_bytes -= self.memory.device.pool().bytes(rest);
            self.memory.device.give(rest, taker.into(), unfinished, &self.schedule.timeline);
        }
    }
}
