//! The way of freed memory back to the pool, the driver or its library.
//!
//! 1. Freeing kills an entry's handles.
//! 2. Once the entry has no lease, it is removed. A piece of the pool goes back there at once, with the
//!    work that may still use it. Anything else is retired.
//! 3. What is retired is released after its work. A free waits only for another library's memory. It releases what is ready, and leaves
//!    the rest to a later free, a `synchronize`, or an allocation that needs the memory.
//!
//! Idle memory that leaves the pool is retired too.

use super::memory::allocator::Allocation;
use super::memory::retired::{Retired, When};
use super::memory::spiller::Residence;
use super::order::access::Key;
use super::order::registry::{Entry, Life, Origin};
use super::order::schedule::OpenStream;
use super::order::timeline::{Tick, Ticks, keep_latest};
use super::settling::Need;
use super::state::{Engine, LockedState, State};
use super::turn::Turn;
use super::waits::unless_captured;
use crate::backend::is_over;
use crate::types::handle::Span;
use crate::{Error, Result};

impl Engine {
    /// The fast path of `free`. Returns `false` if the caller must take the path that can block or
    /// fail. If `by_owner`, one owner fewer is counted.
    pub fn free_warm(&self, span: &Span, by_owner: bool) -> bool {
        if !span.can_free || !self.frees_warm || !self.driver.is_healthy() {
            return false;
        }
        let state = &mut *self.state.lock();
        let Some((key, entry)) = state.buffers.get(span) else { return false };
        let Entry { origin: Origin::Pool(piece, taker), extras: None, .. } = *entry else {
            return false;
        };
        if state.closed || state.claims.involve(key) || !state.recorders.is_empty() {
            return false;
        }
        state.memory.give_warm(entry, piece, taker.into(), &state.schedule.timeline);
        state.buffers.remove(key);
        state.owners -= usize::from(by_owner);
        true
    }

    /// Kills the handle at once. Blocks only for a claim on the buffer, and for memory that other code
    /// may use.
    pub fn free(&self, span: &Span) -> Result<()> {
        let _traced = self.trace_memory_afterwards();
        let mut turn = Turn::new(self);
        let mut state = self.lock()?;
        if state.leave_to_recordings(span)? {
            return Ok(());
        }
        let claimed = turn.take(&mut state, 0, false, |uses| uses.last_use(span, true));
        // A loan's lease keeps the memory, so a borrower that is waiting for this thread is no obstacle.
        let is_leased = state.buffers.get(span).is_some_and(|(_, entry)| entry.is_leased());
        if !(is_leased && matches!(claimed, Err(Error::Deadlock { .. }))) {
            claimed?;
        }
        self.free_claimed(&mut state, &mut turn, span, None)
    }

    /// Frees the buffer that a turn has declared its last use of, and ends the turn. `successor` gets the
    /// buffer's label.
    ///
    /// After an error but a fault, the buffer is still alive. What goes wrong once it is gone is
    /// kept for the session's next `synchronize`.
    pub(super) fn free_claimed(
        &self,
        state: &mut LockedState<'_>,
        turn: &mut Turn<'_>,
        span: &Span,
        successor: Option<&Span>,
    ) -> Result<()> {
        // Two threads can both claim an empty buffer.
        let key = state.buffers.resolve(span)?;
        if matches!(state.buffers[key].origin, Origin::Adopted { .. }) && span.bytes > 0 {
            let work = state.work_on(key);
            self.wait_for_all(state, &work)?;
        } else if state.buffers[key].is_like_cuda_malloc() {
            self.wait_for_device(state)?;
        }
        turn.give_up(state);
        if let Some(successor) =
            successor.and_then(|successor| state.buffers.resolve(successor).ok())
        {
            state.pass_to_successor(key, successor);
        }
        self.driver.defer(self.free_entries(state, &[key]));
        Ok(())
    }

    /// Steps 1 to 3, as far as leases allow, for entries that no other call can be using.
    pub(super) fn free_entries(&self, state: &mut LockedState<'_>, keys: &[Key]) -> Result<()> {
        let mut retired = vec![];
        for &key in keys {
            let Some(entry) = state.buffers.entry(key) else { continue };
            if entry.origin.is_owned() {
                let bytes = entry.bytes;
                state.memory.count_free(bytes);
            }
            state.buffers.mark_freed(key);
            if state.buffers[key].is_unwanted() {
                retired.extend(state.remove(key));
            } else if state.buffers[key].has_link_lease() {
                state.keep_for_tables(key);
            }
        }
        state.end_graph_leases();
        retired.extend(state.remove_unleased());
        self.release_freed(state, retired)
    }

    /// Steps 2 and 3, after leases have ended.
    pub(super) fn release_unleased(&self, state: &mut LockedState<'_>) -> Result<()> {
        if state.unleased.is_empty() {
            return Ok(());
        }
        let retired = state.remove_unleased();
        self.release_freed(state, retired)
    }

    /// Step 3 for what has just been retired, and then for what is over the caps on idle memory.
    fn release_freed(&self, state: &mut LockedState<'_>, retired: Vec<Retired>) -> Result<()> {
        let has_pinned = retired.iter().any(Retired::is_pinned);
        // Another library's memory goes back now, since that library may use it next.
        let borrowed = retired.iter().filter(|item| item.when == When::AfterItsWork);
        let work: Ticks = borrowed.flat_map(|item| item.work.iter().copied()).collect();
        let waited = self.wait_for_all(state, &work);
        retired.into_iter().for_each(|item| state.memory.retired().add(item));
        let mut outcome = waited.and(self.release_ready(state));
        let cap = if state.closed { Some(0) } else { self.settings.max_idle };
        if has_pinned && cap.is_some_and(|cap| state.memory.pinned().idle() > cap) {
            state.memory.retire_idle_pinned();
            outcome = outcome.and(self.release_ready(state));
        }
        if self.settings.max_idle.is_some() {
            outcome = outcome.and(self.enforce_max_idle(state, false));
        }
        unless_captured(outcome)
    }

    /// Releases what is retired, as far as that takes no wait for the device.
    pub(super) fn release_ready(&self, state: &mut LockedState<'_>) -> Result<()> {
        let State { memory, schedule, .. } = &mut **state;
        if memory.retired().is_empty() {
            return Ok(());
        }
        let ends = memory.retired().has_any_after_all().then(|| schedule.unfinished_ends());
        let mut asked = memory.retired().work();
        asked.extend(ends.iter().flatten().copied());
        keep_latest(&mut asked);
        if let Err(error) = asked.iter().try_for_each(|&tick| self.poll_with_fence(state, tick)) {
            // After a fault nothing can be asked, and a wait is short.
            return self.release_unless_captured(state).and(Err(error));
        }
        let State { memory, schedule, .. } = &mut **state;
        let are_done = |ticks: &Ticks| ticks.iter().all(|&tick| schedule.timeline.is_done(tick));
        let is_idle = ends.as_ref().is_some_and(are_done);
        let ready = memory.retired().take_if(|item| {
            are_done(&item.work) && (is_idle || item.when != When::AfterAllStreams)
        });
        self.release_if_over(state, ready, &Ok(()));
        Ok(())
    }

    /// Takes over host memory that queued work may still use, until all streams have been waited for.
    pub fn retire(&self, resource: impl Send + 'static) {
        self.state.lock().retire(resource);
    }

    /// Returns to the system all that nothing uses.
    pub fn trim(&self, stream: &OpenStream) -> Result<()> {
        let _traced = self.trace_memory_afterwards();
        let mut state = self.lock()?;
        unless_captured(self.settle_tables(&mut state, stream, Need::Tidiness).map(drop))?;
        self.release_idle(&mut state)?;
        state.memory.retire_idle_pinned();
        state.memory.pinned().forget_peak();
        if !state.has_mover {
            state.spiller.drop_spare_copies(0);
        }
        state.retire_idle_spill_blocks();
        self.release_retired(&mut state).map(drop)
    }

    /// Returns the idle device memory, and all that is retired.
    pub(super) fn release_idle(&self, state: &mut LockedState<'_>) -> Result<()> {
        state.collect_unleased();
        self.take_back_spare(state);
        let State { memory, schedule, .. } = &mut **state;
        if memory.share_finished(&schedule.timeline) {
            self.wait_for_streams(state)?;
            state.check_open()?;
        }
        let State { memory, schedule, .. } = &mut **state;
        memory.share_finished(&schedule.timeline);
        memory.retire_idle_chunks(schedule);
        self.release_retired(state)?;
        state.memory.retire_idle_blocks();
        self.release_retired(state).map(drop)
    }

    /// Retires what is idle beyond the session's cap, and releases what needs no wait. With
    /// `after_wait` it searches the whole pool, and otherwise only a few pieces.
    pub(super) fn enforce_max_idle(
        &self,
        state: &mut LockedState<'_>,
        after_wait: bool,
    ) -> Result<()> {
        let State { memory, schedule, closed: false, .. } = &mut **state else { return Ok(()) };
        if memory.retire_past_cap(after_wait, schedule) && !self.settings.virtual_memory {
            if after_wait {
                self.release_unless_captured(state)
            } else {
                self.release_ready(state)
            }?;
        }
        if after_wait
            && self.settings.max_idle.is_some_and(|cap| state.memory.pinned().idle() > cap)
        {
            state.memory.retire_idle_pinned();
            self.release_unless_captured(state)?;
        }
        if after_wait
            && self.settings.max_idle.is_some_and(|cap| state.spiller.idle_host_bytes() > cap)
        {
            state.retire_idle_spill_blocks();
            self.release_unless_captured(state)?;
        }
        self.release_finished(state)
    }

    /// Releases the items retired as `When::InPassing`, oldest first, while their work is done. Does
    /// not wait.
    pub(super) fn release_finished(&self, state: &mut LockedState<'_>) -> Result<()> {
        if state.memory.retired().is_empty() {
            return Ok(());
        }
        let (mut finished, mut polled, mut asked) = (vec![], Vec::<Tick>::new(), Ok(()));
        while asked.is_ok() {
            let State { memory, schedule, .. } = &mut **state;
            let Some(work) = memory.retired().next_work() else { break };
            match work.iter().copied().find(|&tick| !schedule.timeline.is_done(tick)) {
                None => finished.extend(memory.retired().take_next()),
                Some(tick) if polled.contains(&tick) => break,
                Some(tick) => {
                    polled.push(tick);
                    asked = self.change_memory(state, |state| self.poll_with_fence(state, tick));
                }
            }
        }
        self.release_if_over(state, finished, &Ok(()));
        asked
    }

    /// Waits for all streams, and releases all that is retired. Returns whether that was anything.
    pub(super) fn release_retired(&self, state: &mut LockedState<'_>) -> Result<bool> {
        if state.memory.retired().is_empty() {
            return Ok(false);
        }
        let retired = state.memory.retired().take_all();
        self.change_memory(state, |state| {
            let waited = self.wait_for_streams(state);
            self.release_if_over(state, retired, &waited);
            waited.map(|()| true)
        })
    }

    /// Like `release_retired`, but if a stream is being captured, everything stays retired without an error.
    pub(super) fn release_unless_captured(&self, state: &mut LockedState<'_>) -> Result<()> {
        unless_captured(self.release_retired(state).map(drop))
    }

    /// Releases the items if `waited` shows that their work is over, and otherwise lists them as retired.
    fn release_if_over(
        &self,
        state: &mut LockedState<'_>,
        mut retired: Vec<Retired>,
        waited: &Result<()>,
    ) {
        if !is_over(waited) {
            return retired.into_iter().for_each(|item| state.memory.retired().add(item));
        }
        if !retired.iter().all(Retired::is_pinned) {
            state.memory.begin_release();
            self.change_memory(state, |state| {
                state.unlocked(|| retired.iter_mut().for_each(Retired::release))
            });
        }
        let is_open = !state.closed;
        retired.into_iter().for_each(|item| state.memory.note_released(item, is_open));
    }

    /// Runs a request to the driver or a release, which other threads that are out of room can wait for.
    pub(super) fn change_memory<R>(
        &self,
        state: &mut LockedState<'_>,
        change: impl FnOnce(&mut LockedState<'_>) -> R,
    ) -> R {
        state.changes_under_way += 1;
        let result = change(state);
        state.changes_under_way -= 1;
        state.changes_ended += 1;
        self.changed.notify_all();
        result
    }

    /// Blocks until another thread's request or release has ended, or returns `false` if there is none.
    pub(super) fn await_change(&self, state: &mut LockedState<'_>) -> bool {
        let (seen, any) = (state.changes_ended, state.changes_under_way > 0);
        while any && state.changes_ended == seen {
            self.changed.wait(state);
        }
        any
    }
}

impl State {
    /// Step 2 for the entries whose leases have ended, for a caller that can't block.
    pub(super) fn collect_unleased(&mut self) {
        if self.graph_leases.is_empty() && self.unleased.is_empty() {
            return;
        }
        self.end_graph_leases();
        self.remove_unleased().into_iter().for_each(|item| self.memory.retired().add(item));
    }

    /// Notes that a buffer which was just freed stays for the tables that link to it.
    fn keep_for_tables(&mut self, key: Key) {
        self.count_kept(key, true);
        if self.buffers.is_in_dead_circle(key) {
            self.drop_links(key);
        }
    }

    fn drop_links(&mut self, table: Key) {
        self.buffers.retain_targets(table, |_| false, &self.schedule.timeline);
        self.count_link_leases();
    }

    fn remove_unleased(&mut self) -> Vec<Retired> {
        let (mut retired, mut busy) = (vec![], vec![]);
        // Removing a table ends more leases.
        while let Some(key) = self.unleased.pop() {
            match self.buffers.entry(key) {
                // A closed session's device memory goes all at once.
                Some(entry)
                    if !entry.is_unwanted()
                        || self.closed && !matches!(entry.origin, Origin::Pinned(_)) => {}
                // Another call has reached it through a table, or is moving it.
                Some(_) if self.claims.involve(key) => busy.push(key),
                Some(_) => retired.extend(self.remove(key)),
                None => {}
            }
        }
        self.unleased = busy;
        retired
    }

    /// Step 2. Returns what must be retired.
    fn remove(&mut self, key: Key) -> Option<Retired> {
        let (unfinished, entry) = (self.work_on(key), &mut self.buffers[key]);
        let (Entry { address, origin, life, bytes, .. }, keeper) =
            (&*entry, entry.keeper().cloned());
        let allocation = Allocation { address: *address, origin: *origin, unfinished };
        if *life == Life::Temporary {
            self.memory.count_free(*bytes);
        }
        self.unregister(key);
        let when = match allocation.origin {
            // On the CPU backend a launch keeps its module's code, and unloading waits for nothing.
            Origin::Module | Origin::Variable { .. } if self.buffers.is_on_gpu() => {
                When::AfterAllStreams
            }
            Origin::Module | Origin::Variable { .. } => When::InPassing,
            _ => When::AfterItsWork,
        };
        match keeper {
            Some(keeper) => Some(Retired::resource(keeper, when, allocation.unfinished)),
            None => self.memory.give_back(allocation, &self.schedule.timeline),
        }
    }

    pub(super) fn unregister(&mut self, key: Key) {
        self.drop_links(key);
        self.spiller.remove(key);
        self.buffers.remove(key);
    }

    /// Takes an entry out of any group, and returns the work that may still use its memory.
    pub(super) fn work_on(&mut self, key: Key) -> Ticks {
        self.buffers.leave_group(key, &self.schedule.timeline);
        let entry = &self.buffers[key];
        let mut unfinished = entry.usage.unfinished(&self.schedule.timeline);
        for exposure in entry.exposures() {
            let end = self.schedule.end(exposure.stream);
            unfinished.extend((!self.schedule.timeline.is_done(end)).then_some(end));
        }
        keep_latest(&mut unfinished);
        unfinished
    }

    /// Passes a buffer's label, its owner and any `keep_resident` on to the buffer that replaces it.
    pub(super) fn pass_to_successor(&mut self, key: Key, successor: Key) {
        self.buffers[successor].has_owner = self.buffers[key].has_owner;
        if let Some(label) = self.buffers[key].label().map(String::from) {
            self.buffers[successor].extras().label = Some(label);
        }
        if [key, successor].map(|key| self.spiller.residence(key))
            == [Some(Residence::Kept), Some(Residence::Movable)]
        {
            self.spiller.set_residence(successor, Residence::Kept);
        }
    }

    /// Retires something that is released once all streams have been waited for.
    pub(super) fn retire(&mut self, resource: impl Send + 'static) {
        self.memory.retired().add(Retired::resource(resource, When::AfterAllStreams, Ticks::new()));
    }

    pub(super) fn retire_idle_spill_blocks(&mut self) {
        self.spiller.remove_idle_host_blocks().into_iter().for_each(|block| self.retire(block));
    }
}
