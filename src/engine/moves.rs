//! Moves one buffer to the host or back, for the thread that is the mover.
//!
//! A move is an operation like any other, on one of two streams of the session's own. So the host
//! does not wait for it, and moves in the two directions overlap each other and the kernels.

use super::claim::Claim;
use super::memory::allocator::Allocation;
use super::memory::spiller::Residence;
use super::order::access::Key;
use super::order::registry::{Entry, Origin};
use super::order::schedule::OpenStream;
use super::order::timeline::Tick;
use super::state::{Engine, LockedState, SpillStreams, State, unless_closed};
use super::uses::Uses;
use crate::backend::Op;
use crate::driver::pages::PinnedPages;
use crate::driver::queue::Queue;
use crate::host::crew::Crew;
use crate::types::handle::Span;
use crate::{Error, Result};
use std::ops::Range;
use std::sync::Arc;

impl Engine {
    /// Opens the two streams that moves run on, if the session spills. Call it after the default stream
    /// is open, and before any allocation.
    pub fn open_spill_streams(&self, crew: &Arc<Crew>) -> Result<()> {
        if self.spills() {
            let open = || self.open_stream(Queue::new(&self.driver, false)?);
            _ = self.spill_streams.set(SpillStreams {
                out: open()?,
                back: open()?,
                crew: crew.clone(),
            });
        }
        Ok(())
    }

    pub(super) fn spill_streams(&self) -> &SpillStreams {
        self.spill_streams.get().expect("a session that spills has streams for that")
    }

    /// Runs `work` under a claim that keeps every other call off the buffer, and records what it queues.
    /// `None` if the buffer has been freed.
    fn with_buffer<R>(
        &self,
        state: &mut LockedState<'_>,
        stream: &OpenStream,
        key: Key,
        write: bool,
        work: impl FnOnce(&mut Claim<'_>, &mut LockedState<'_>) -> Result<R>,
    ) -> Result<Option<R>> {
        let is_alive = |state: &State| state.buffers.entry(key).is_some();
        let declare = |uses: &mut Uses<'_>| Ok(_ = uses.last_use_of_entry(key, write));
        self.with_claim(state, stream, true, declare, |claim, state| {
            is_alive(state).then(|| work(claim, state)).transpose()
        })
    }

    /// Queues the copies between a claimed buffer at `address`, with its guards, and its copy on the host.
    fn queue_parts(
        &self,
        claim: &mut Claim<'_>,
        state: &mut LockedState<'_>,
        key: Key,
        address: u64,
        upload: bool,
    ) -> Result<()> {
        let guard = self.settings.guard_bytes;
        let parts = state.spiller.parts(key, state.buffers[key].bytes + 2 * guard);
        state.unlocked(|| {
            parts.into_iter().try_for_each(|(offset, host, bytes)| {
                let (device, host) = (address - guard as u64 + offset as u64, host as *mut u8);
                let op = match upload {
                    true => Op::Upload { to: device, from: host, bytes, pinned: true },
                    false => Op::Download { to: host, from: device, bytes },
                };
                // SAFETY: the buffer is claimed. Only the two spill streams touch a copy, the one that
                // writes it follows the last upload from it, and it is released after a wait for both.
                unsafe { claim.queue(op) }
            })
        })
    }

    /// Spills a movable buffer that no call has claimed. Host copies may exceed the host's budget by
    /// `overdraft` bytes, and the caller has checked that this buffer's copy then fits.
    pub(super) fn move_out(
        &self,
        state: &mut LockedState<'_>,
        key: Key,
        overdraft: usize,
    ) -> Result<()> {
        let streams = self.spill_streams();
        let copied = self.with_buffer(state, &streams.out, key, false, |claim, state| {
            let Some(tracked) = state.spiller.get(key).filter(|tracked| !tracked.is_clean) else {
                return Ok(false);
            };
            if !tracked.has_copy() {
                let footprint = tracked.footprint;
                self.make_copy(state, key, footprint, overdraft)?;
            }
            let upload =
                Tick { stream: streams.back.index(), count: state.spiller.last_upload(key) };
            self.follow(state, streams.out.index(), upload, Some(key))?;
            self.queue_parts(claim, state, key, state.buffers[key].address, false)?;
            claim.request_fence();
            Ok(true)
        })?;
        let Some(copied) = copied else { return Ok(()) };
        // The lock has been held since the claim ended, so no call has come in between.
        let unfinished = state.work_on(key);
        let State { buffers, memory, spiller, schedule, .. } = &mut **state;
        let Entry { address, origin, .. } = buffers[key];
        buffers.relocate(key, 0, Origin::Spilled);
        spiller.note_spilled(key, copied);
        memory.give_back_later(Allocation { address, origin, unfinished }, &schedule.timeline);
        Ok(())
    }

    fn make_copy(
        &self,
        state: &mut LockedState<'_>,
        key: Key,
        bytes: usize,
        overdraft: usize,
    ) -> Result<()> {
        let for_others = state.spiller.host_budget().saturating_sub(bytes);
        state.spiller.drop_spare_copies(for_others);
        let (mut pieces, mut left) = (vec![], bytes);
        while left > 0 {
            let found = state.spiller.take_host_piece(left, overdraft).or_else(|size| {
                let crew = &self.spill_streams().crew;
                let pages =
                    state.unlocked(|| PinnedPages::pinned_if_allowed(&self.driver, size, crew));
                unless_closed(state, pages)
                    .map(|pages| (state.spiller.add_host_block(pages, size, left), left))
            });
            let (piece, size) = found
                .inspect_err(|_| state.spiller.put_back_host_pieces(std::mem::take(&mut pieces)))?;
            pieces.push(piece);
            left -= size;
        }
        state.spiller.set_copy(key, pieces);
        Ok(())
    }

    /// Brings a spilled buffer back into `allocation`, which is large enough, and is given back on failure.
    /// Returns `false`, and gives the memory back, if another call has claimed the buffer.
    pub(super) fn move_back(
        &self,
        state: &mut LockedState<'_>,
        key: Key,
        mut allocation: Allocation,
    ) -> Result<bool> {
        // Another thread can reserve a buffer where it lies, and may then need the mover.
        if state.claims.can_wait_for(key, None) == Some(true) {
            let State { memory, schedule, .. } = &mut **state;
            memory.give_back_later(allocation, &schedule.timeline);
            return Ok(false);
        }
        let back = &self.spill_streams().back;
        state
            .buffers
            .entry_mut(key)
            .into_iter()
            .for_each(|entry| entry.inherit(&allocation.unfinished));
        let moved = self.with_buffer(state, back, key, true, |claim, state| {
            claim.request_fence();
            self.queue_parts(claim, state, key, allocation.address, true)
        });
        let State { buffers, memory, spiller, schedule, closed, .. } = &mut **state;
        let upload = schedule.timeline.latest(back.index());
        if buffers.entry(key).is_some() {
            spiller.note_upload(key, upload.count);
        }
        if let Ok(Some(())) = moved {
            buffers.relocate(key, allocation.address, allocation.origin);
            buffers[key].extras().returns += 1;
            spiller.note_back(key);
        } else if !*closed {
            allocation.unfinished.push(upload);
            memory.give_back_later(allocation, &schedule.timeline);
        }
        moved.map(|_| true)
    }

    /// Reads a span from its buffer's host copy, or returns `false` if the buffer is not spilled.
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
        let (mut state, Some(streams)) = (self.lock()?, self.spill_streams.get()) else {
            return Ok(false);
        };
        let key = state.buffers.resolve(span)?;
        let is_spilled = |state: &State| state.spiller.residence(key) == Some(Residence::Spilled);
        if !is_spilled(&state) {
            return Ok(false);
        }
        let visited = self.with_buffer(&mut state, &streams.out, key, write, |_, state| {
            if !is_spilled(state) {
                return Ok(false);
            }
            let unfinished = state.buffers[key].usage.unfinished(&state.schedule.timeline);
            self.wait_for_all(state, &unfinished)?;
            let first = self.settings.guard_bytes + span.offset;
            let parts = state.spiller.parts(key, first + span.bytes);
            state.unlocked(|| {
                for (offset, host, bytes) in
                    parts.into_iter().filter(|(offset, _, bytes)| offset + bytes > first)
                {
                    let skipped = first.saturating_sub(offset);
                    // The host copy is complete, and the claim keeps it allocated.
                    let range = offset + skipped - first..offset + bytes - first;
                    visit(range, (host + skipped) as *mut u8);
                }
            });
            Ok(true)
        })?;
        visited.ok_or(Error::Freed)
    }
}
