//! Moves one buffer to the host or back, for the thread that is the mover.
//!
//! A move is an operation like any other, on one of two streams of the session's own. So the host
//! does not wait for it, and moves in the two directions overlap each other and the kernels.

use super::claim::Claim;
use super::growth::unless_closed;
use super::memory::Place;
use super::schedule::{Lanes, OpenStream};
use super::state::{Engine, LockedState, State};
use crate::backend::Op;
use crate::driver::pages::PinnedPages;
use crate::driver::queue::Queue;
use crate::host::crew::Crew;
use crate::tracking::access::Key;
use crate::tracking::pool::{COMMON, Piece};
use crate::tracking::registry::{Entry, Origin};
use crate::tracking::residency::Standing;
use crate::tracking::timeline::Tick;
use crate::types::buffer::{ALIGNMENT, GRANULE, Span};
use crate::{Error, Result};
use std::ops::Range;
use std::sync::Arc;

impl Engine {
    /// Comes after the default stream is open, and before any allocation.
    pub fn open_lanes(&self, crew: &Arc<Crew>) -> Result<()> {
        if let Some(budget) = self.settings.spill {
            let open = || self.open_stream(Queue::new(&self.driver, false)?);
            let host_budget = budget.min(isize::MAX as usize).next_multiple_of(ALIGNMENT);
            _ = self.lanes.set(Lanes {
                out: open()?,
                back: open()?,
                host_budget,
                crew: crew.clone(),
            });
        }
        Ok(())
    }

    pub(super) fn lanes(&self) -> &Lanes {
        self.lanes.get().expect("a session that spills has lanes")
    }

    /// Runs `work` under a claim that keeps every other call off the buffer, and records what it queues.
    /// `None` if the buffer has been freed.
    fn with_claim<R>(
        &self,
        state: &mut LockedState<'_>,
        stream: &OpenStream,
        key: Key,
        write: bool,
        work: impl FnOnce(&mut Claim<'_>, &mut LockedState<'_>) -> Result<R>,
    ) -> Result<Option<R>> {
        let mut claim = Claim::new(self, stream);
        let outcome = claim
            .admit_locked(state, |uses| Ok(uses.last_of_entry(key, write)))
            .and_then(|is_alive| is_alive.then(|| work(&mut claim, state)).transpose());
        if self.is_traced() {
            state.unlocked(|| claim.end_span());
        }
        let recorded = claim.record_uses(state);
        claim.turn.give_up(state);
        outcome.and_then(|outcome| recorded.map(|()| outcome))
    }

    /// Queues the copies between a claimed buffer at `address`, with its guards, and its copy.
    fn queue_parts(
        &self,
        claim: &mut Claim<'_>,
        state: &mut LockedState<'_>,
        key: Key,
        address: u64,
        upload: bool,
    ) -> Result<()> {
        let guard = self.settings.guard_bytes;
        let parts = state.memory.residency.parts(key, state.buffers[key].bytes + 2 * guard);
        state.unlocked(|| {
            parts.into_iter().try_for_each(|(offset, host, bytes)| {
                let (device, host) = (address - guard as u64 + offset as u64, host as *mut u8);
                let op = match upload {
                    true => Op::Upload { to: device, from: host, bytes, pinned: true },
                    false => Op::Download { to: host, from: device, bytes },
                };
                // SAFETY: the buffer is claimed. Only the two lanes touch a copy, the one that
                // writes it follows the last upload from it, and it is released after a wait for both.
                unsafe { claim.queue(op) }
            })
        })
    }

    /// Spills a movable buffer that no call has claimed. Copies may take `overdraft` more than the
    /// host's budget, and the caller has seen that this one then fits.
    pub(super) fn move_out(
        &self,
        state: &mut LockedState<'_>,
        key: Key,
        overdraft: usize,
    ) -> Result<()> {
        let lanes = self.lanes();
        let copied = self.with_claim(state, &lanes.out, key, false, |claim, state| {
            let Some(tracked) = state.memory.residency.get(key).filter(|tracked| !tracked.is_clean)
            else {
                return Ok(false);
            };
            if tracked.copy.is_empty() {
                let footprint = tracked.footprint;
                self.make_copy(state, key, footprint, overdraft)?;
            }
            let upload =
                Tick { stream: lanes.back.index, count: state.memory.residency.last_upload(key) };
            self.follow(state, lanes.out.index, upload, Some(key))?;
            self.queue_parts(claim, state, key, state.buffers[key].address, false)?;
            claim.request_fence();
            Ok(true)
        })?;
        let Some(copied) = copied else { return Ok(()) };
        // The lock has been held since the claim ended, so no call has come in between.
        let unfinished = state.detach(key);
        let State { buffers, memory, schedule, .. } = &mut **state;
        let Entry { address, origin, .. } = buffers[key];
        buffers.relocate(key, 0, Origin::Spilled);
        memory.residency.note_spilled(key, copied);
        memory.give_back(Place { address, origin, unfinished }, vec![], &schedule.timeline);
        Ok(())
    }

    fn make_copy(
        &self,
        state: &mut LockedState<'_>,
        key: Key,
        bytes: usize,
        overdraft: usize,
    ) -> Result<()> {
        let budget = self.lanes().host_budget;
        state.memory.residency.drop_spare_copies(budget.saturating_sub(bytes));
        let (mut pieces, mut left, mut last_upload) = (vec![], bytes, 0);
        while left > 0 {
            match self.find_host_piece(state, left, budget + overdraft) {
                Ok(piece) => {
                    let host = &state.memory.residency.host;
                    left -= host.bytes(piece);
                    last_upload = last_upload.max(host.taken_from(piece).1);
                    pieces.push(piece);
                }
                Err(error) => {
                    pieces
                        .into_iter()
                        .for_each(|piece| state.memory.residency.host.put_back(piece));
                    return Err(error);
                }
            }
        }
        state.memory.residency.set_copy(key, pieces, last_upload);
        Ok(())
    }

    /// Some or all of `bytes`. The pool grows to `limit` at most, which leaves enough for them.
    fn find_host_piece(
        &self,
        state: &mut LockedState<'_>,
        bytes: usize,
        limit: usize,
    ) -> Result<Piece> {
        let host = &mut state.memory.residency.host;
        let room = limit.saturating_sub(host.reserved());
        let least = if room < bytes { 0 } else { bytes.min(GRANULE) };
        if let Some(piece) =
            host.take(bytes, COMMON).or_else(|| host.take_part(bytes, least, COMMON))
        {
            return Ok(piece);
        }
        let size = host.block_size(bytes).min(room).max(bytes);
        let pages = state
            .unlocked(|| PinnedPages::pinned_if_allowed(&self.driver, size, &self.lanes().crew));
        let pages = unless_closed(state, pages)?;
        let start = pages.start() as u64;
        Ok(state.memory.residency.host.add(start..start + size as u64, pages, bytes, COMMON))
    }

    /// Brings a spilled buffer back to a place of its size. The place is given back if that fails.
    pub(super) fn move_back(
        &self,
        state: &mut LockedState<'_>,
        key: Key,
        mut place: Place,
    ) -> Result<()> {
        let back = &self.lanes().back;
        state.buffers.entry_mut(key).into_iter().for_each(|entry| entry.inherit(&place.unfinished));
        let moved = self.with_claim(state, back, key, true, |claim, state| {
            claim.request_fence();
            self.queue_parts(claim, state, key, place.address, true)
        });
        let State { buffers, memory, schedule, closed, .. } = &mut **state;
        let upload = schedule.timeline.latest(back.index);
        if buffers.entry(key).is_some() {
            memory.residency.note_upload(key, upload.count);
        }
        if let Ok(Some(())) = moved {
            buffers.relocate(key, place.address, place.origin);
            memory.residency.note_back(key);
        } else if !*closed {
            place.unfinished.push(upload);
            memory.give_back(place, vec![], &schedule.timeline);
        }
        moved.map(drop)
    }

    /// Reads a span from its buffer's copy, or returns `false` if the buffer is not spilled.
    ///
    /// # Safety
    /// `to` is writable for the span's size.
    pub unsafe fn read_spilled(&self, span: &Span, to: *mut u8) -> Result<bool> {
        self.visit_spilled(span, false, &mut |range, from| {
            // SAFETY: the caller's promise, and that of `visit_spilled`.
            unsafe { to.add(range.start).copy_from(from, range.len()) }
        })
    }

    /// The reverse of `read_spilled`. There are as many bytes as the span has.
    pub fn write_spilled(&self, span: &Span, bytes: &[u8]) -> Result<bool> {
        self.visit_spilled(span, true, &mut |range, to| {
            // SAFETY: the promise of `visit_spilled`.
            unsafe { to.copy_from(bytes[range.clone()].as_ptr(), range.len()) }
        })
    }

    /// Like `read_spilled`, but gives `visit` each stretch of the span's bytes with its address, which
    /// is readable during that call, and writable if `write`.
    pub fn visit_spilled(
        &self,
        span: &Span,
        write: bool,
        visit: &mut dyn FnMut(Range<usize>, *mut u8),
    ) -> Result<bool> {
        let (mut state, Some(lanes)) = (self.lock()?, self.lanes.get()) else { return Ok(false) };
        let key = state.buffers.resolve(span)?;
        let is_spilled =
            |state: &State| state.memory.residency.standing(key) == Some(Standing::Spilled);
        if !is_spilled(&state) {
            return Ok(false);
        }
        let visited = self.with_claim(&mut state, &lanes.out, key, write, |_, state| {
            if !is_spilled(state) {
                return Ok(false);
            }
            let unfinished = state.buffers[key].usage.unfinished(&state.schedule.timeline);
            self.wait_for_all(state, &unfinished)?;
            let first = self.settings.guard_bytes + span.offset;
            let parts = state.memory.residency.parts(key, first + span.bytes);
            state.unlocked(|| {
                for (offset, host, bytes) in
                    parts.into_iter().filter(|(offset, _, bytes)| offset + bytes > first)
                {
                    let skipped = first.saturating_sub(offset);
                    // The copy is complete, and the claim keeps it.
                    let range = offset + skipped - first..offset + bytes - first;
                    visit(range, (host + skipped) as *mut u8);
                }
            });
            Ok(true)
        })?;
        visited.ok_or(Error::Freed)
    }
}
