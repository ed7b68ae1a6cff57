//! How idle memory goes from the pool back to the driver.
//!
//! Nothing goes while work may touch it, so it is retired first. A run of chunks is then released as
//! soon as a later call finds its work done, since that blocks nobody. All else waits for every
//! stream, as the driver would: a kernel may have reached it in a way that was not declared. If that
//! wait fails, or it has a hold on it, it stays retired until a later release.

use super::memory::{IdleRun, Retired, RetiredRun};
use super::state::{Engine, LockedState, State};
use super::waits::unless_captured;
use crate::Result;
use crate::backend::is_over;
use crate::tracking::allowance::Allowance;
use crate::tracking::pool::{GAPS, Piece};
use crate::tracking::timeline::{Tick, keep_latest};
use crate::types::hold::Hold;

/// How many free pieces one `free` looks through for what is over the cap.
const MAX_CAP_LOOKS: usize = 16;

impl Engine {
    /// Takes over host memory that queued work may still use, until the next `trim` or `close`.
    pub fn retire(&self, resource: impl Send + 'static) {
        self.state.lock().memory.retire(resource, 0, vec![]);
    }

    /// Returns to the system all that nothing uses.
    pub fn trim(&self) -> Result<()> {
        let mut state = self.lock()?;
        self.release_imports(&mut state)?;
        if !state.memory.unfinished_pinned.is_empty() {
            self.wait_for_streams(&mut state)?;
        }
        let State { memory, schedule, .. } = &mut *state;
        memory.retire_idle_pinned_blocks(&schedule.timeline);
        memory.pinned_peak = memory.pinned_used;
        if !memory.residency.has_mover {
            memory.residency.drop_spare_copies(0);
        }
        memory.retire_idle_spill_blocks();
        self.release_idle(&mut state)
    }

    /// Returns the idle device memory, and all that is retired.
    pub(super) fn release_idle(&self, state: &mut LockedState<'_>) -> Result<()> {
        self.shed_spare(state);
        let State { memory, schedule, .. } = &mut **state;
        memory.reclaim_held(usize::MAX, &schedule.timeline);
        memory.device.reclaim(true, &schedule.timeline);
        if memory.device.keeps_any(&schedule.timeline) {
            self.wait_for_streams(state)?;
            state.check_open()?;
        }
        let State { memory, schedule, .. } = &mut **state;
        memory.device.reclaim(true, &schedule.timeline);
        memory.allowance = Allowance::default();
        state.retire_idle_runs(usize::MAX, usize::MAX);
        self.release_retired(state)?;
        state.memory.retire_idle_device_blocks();
        self.release_retired(state).map(drop)
    }

    /// Retires what is idle beyond the session's cap, and releases the runs whose work is done. After
    /// a wait it goes through the whole pool.
    pub(super) fn heed_cap(&self, state: &mut LockedState<'_>, after_wait: bool) -> Result<()> {
        if state.closed {
            return Ok(());
        }
        let State { memory, schedule, .. } = &mut **state;
        let idle = memory.device.pool().reserved().saturating_sub(memory.used_bytes);
        let excess = self.settings.max_idle.map_or(0, |cap| idle.saturating_sub(cap));
        if excess > 0 {
            let looks = if after_wait { usize::MAX } else { MAX_CAP_LOOKS };
            memory.reclaim_held(looks, &schedule.timeline);
            memory.device.reclaim(after_wait, &schedule.timeline);
            if self.settings.virtual_memory {
                state.retire_idle_runs(excess, looks);
            } else {
                memory.retire_idle_device_blocks();
                self.release_unless_captured(state)?;
            }
        }
        let idle_host = |cap| state.memory.residency.host.idle_bytes() > cap;
        if after_wait && self.settings.max_idle.is_some_and(idle_host) {
            state.memory.retire_idle_spill_blocks();
            self.release_unless_captured(state)?;
        }
        self.release_finished(state)
    }

    /// Releases the oldest retired runs, as far as their work is done. Does not wait for any.
    pub(super) fn release_finished(&self, state: &mut LockedState<'_>) -> Result<()> {
        let (mut finished, mut asked) = (vec![], Ok(()));
        let mut polled: Vec<Tick> = vec![];
        while let (Some(oldest), Ok(())) = (state.memory.retired_runs.front(), &asked) {
            let mut ticks = oldest.run.unfinished.iter().copied();
            match ticks.find(|&tick| !state.schedule.timeline.is_done(tick)) {
                None => finished.extend(state.memory.retired_runs.pop_front()),
                Some(tick) if polled.contains(&tick) => break,
                Some(tick) => {
                    polled.push(tick);
                    asked = self.change_memory(state, |state| self.poll_for_release(state, tick));
                }
            }
        }
        if !finished.is_empty() {
            self.change_memory(state, |state| release_runs(state, finished));
        }
        asked
    }

    fn poll_for_release(&self, state: &mut LockedState<'_>, tick: Tick) -> Result<()> {
        // Only a fence can tell how far foreign work has got, and no call of ours may come to leave one.
        let is_foreign =
            state.schedule.stream(tick.stream).is_some_and(|open| open.has_foreign_work);
        if is_foreign && state.schedule.timeline.mark_after(tick).is_none() {
            unless_captured(self.record_fence(state, tick.stream).map(drop))?;
        }
        self.poll(state, tick)
    }

    /// Releases what is retired and has no hold on it. Returns whether that was anything.
    pub(super) fn release_retired(&self, state: &mut LockedState<'_>) -> Result<bool> {
        let unused = |retired: &mut Retired| !retired.holds.iter().any(Hold::is_alive);
        let unused: Vec<_> = state.memory.retired.extract_if(.., unused).collect();
        let runs: Vec<_> = state.memory.retired_runs.drain(..).collect();
        if unused.is_empty() && runs.is_empty() {
            return Ok(false);
        }
        self.change_memory(state, |state| {
            let waited = self.wait_for_streams(state);
            if is_over(&waited) {
                let bytes: usize = unused.iter().map(|retired| retired.device_bytes).sum();
                state.unlocked(|| drop(unused));
                state.memory.unpooled_bytes -= bytes;
                release_runs(state, runs);
            } else {
                state.memory.retired.extend(unused);
                runs.into_iter().rev().for_each(|run| state.memory.retired_runs.push_front(run));
            }
            waited.map(|()| true)
        })
    }

    /// For a caller that can leave it retired.
    pub(super) fn release_unless_captured(&self, state: &mut LockedState<'_>) -> Result<()> {
        unless_captured(self.release_retired(state).map(drop))
    }
}

/// Their work is done.
fn release_runs(state: &mut LockedState<'_>, runs: Vec<RetiredRun>) {
    let gaps: Vec<_> =
        runs.iter().map(|retired| (retired.run.piece, retired.device_bytes)).collect();
    state.unlocked(|| drop(runs));
    for (piece, device_bytes) in gaps {
        state.memory.unpooled_bytes -= device_bytes;
        if !state.closed {
            state.memory.device.pool_mut().give(piece, GAPS, 0);
        }
    }
}

impl State {
    /// Takes whole chunks of `bytes` in all, or as near as it finds, from the ends of the largest free
    /// pieces of these shelves. It starts with the pieces for `large` requests, or for small ones.
    pub(super) fn take_idle_runs(
        &mut self,
        mut bytes: usize,
        large: bool,
        shelves: &[usize],
        looks: usize,
    ) -> Vec<IdleRun> {
        self.memory.device.pool_mut().merge_recent();
        let (pool, mappings) = (self.memory.device.pool(), &self.memory.mappings);
        let places = [large, !large]
            .into_iter()
            .flat_map(|large| shelves.iter().map(move |&shelf| (large, shelf)));
        let mut chosen: Vec<(Piece, _)> = vec![];
        for piece in places.flat_map(|(large, shelf)| pool.largest_first(large, shelf).take(looks))
        {
            let (start, end) =
                (pool.address(piece), pool.address(piece) + pool.bytes(piece) as u64);
            let mut run: Option<std::ops::Range<u64>> = None;
            for (&address, mapping) in mappings.range(start..end).rev() {
                let chunk_end = address + mapping.chunk.bytes as u64;
                if bytes == 0 {
                    break;
                } else if chunk_end <= end {
                    bytes = bytes.saturating_sub(mapping.chunk.bytes);
                    run = Some(address..run.map_or(chunk_end, |run| run.end));
                }
            }
            chosen.extend(run.map(|run| (piece, run)));
            if bytes == 0 {
                break;
            }
        }
        let take = |(piece, addresses): (Piece, std::ops::Range<u64>)| {
            let pool = self.memory.device.pool_mut();
            pool.take_whole(piece);
            let piece = pool.narrow(piece, addresses.clone());
            let starts: Vec<_> =
                self.memory.mappings.range(addresses).map(|(&start, _)| start).collect();
            let mappings = starts
                .iter()
                .filter_map(|start| self.memory.mappings.remove_entry(start))
                .collect();
            IdleRun {
                piece,
                mappings,
                unfinished: self.memory.work_on(piece, &self.schedule.timeline),
            }
        };
        chosen.into_iter().map(take).collect()
    }

    fn retire_idle_runs(&mut self, bytes: usize, looks: usize) {
        let shelves = self.memory.device.shelves();
        for run in self.take_idle_runs(bytes, true, &shelves, looks) {
            self.retire_whole_run(run);
        }
    }

    pub(super) fn retire_whole_run(&mut self, run: IdleRun) {
        let bytes = self.memory.device.pool().bytes(run.piece);
        self.retire_run(run, bytes);
    }

    /// `device_bytes` is the size of the chunks that go back with it.
    pub(super) fn retire_run(&mut self, mut run: IdleRun, device_bytes: usize) {
        // On the default stream a kernel may reach a buffer without declaring it.
        run.unfinished.push(self.schedule.end(0));
        keep_latest(&mut run.unfinished);
        self.memory.device.pool_mut().count_memory(run.piece, false);
        self.memory.unpooled_bytes += device_bytes;
        self.memory.retired_runs.push_back(RetiredRun { run, device_bytes });
    }
}
