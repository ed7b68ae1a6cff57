//! Finds idle memory in the pool, to move its chunks elsewhere or to retire it.

use super::allocator::Allocator;
use super::allowance::Allowance;
use super::pool::Piece;
use super::retired::{Retired, What, When};
use crate::driver::chunks::Mapping;
use crate::engine::order::schedule::Schedule;
use crate::engine::order::timeline::{Ticks, Timeline, keep_latest};
use std::ops::Range;

/// How many free pieces one `free` looks through for what is over the cap.
const MAX_CAP_LOOKS: usize = 16;

/// Whole chunks that were taken out of a free piece.
pub(super) struct IdleRun {
    pub piece: Piece,
    /// By address.
    pub mappings: Vec<(u64, Mapping)>,
    pub unfinished: Ticks,
}

impl Allocator {
    /// Opens to all streams the free memory whose work is done. Returns whether any may still be held back.
    pub fn share_finished<E>(&mut self, timeline: &Timeline<E>) -> bool {
        self.pool.reclaim(true, timeline);
        self.pool.keeps_any(timeline)
    }

    /// Retires every idle chunk, and forgets what the pool has learnt of the program's needs.
    pub fn retire_idle_chunks(&mut self, schedule: &mut Schedule) {
        self.allowance = Allowance::default();
        self.retire_runs(usize::MAX, usize::MAX, schedule);
    }

    /// Retires the blocks that are wholly idle. With virtual memory those are addresses only.
    pub fn retire_idle_blocks(&mut self) {
        for block in self.pool.remove_idle() {
            let (when, device_bytes) = match self.pool().is_virtual() {
                true => (When::InPassing, 0),
                false => (When::AfterAllStreams, block.bytes),
            };
            self.unpooled += device_bytes;
            self.retired
                .add(Retired { device_bytes, ..Retired::resource(block, when, Ticks::new()) });
        }
    }

    /// Retires what is idle beyond `max_idle`: all of it if `thorough`, or else what a few free pieces
    /// hold. Returns whether there was too much.
    pub fn retire_past_cap(&mut self, thorough: bool, schedule: &mut Schedule) -> bool {
        let idle = self.pool().reserved().saturating_sub(self.used);
        let excess = self.settings.max_idle.map_or(0, |cap| idle.saturating_sub(cap));
        if excess > 0 {
            self.pool.reclaim(thorough, &schedule.timeline);
            match self.settings.virtual_memory {
                true => self.retire_runs(
                    excess,
                    if thorough { usize::MAX } else { MAX_CAP_LOOKS },
                    schedule,
                ),
                false => self.retire_idle_blocks(),
            }
        }
        excess > 0
    }

    /// Takes whole chunks of `bytes` in all, or as near as it finds, from the ends of the largest free
    /// pieces of these shelves. It starts with the pieces for `large` requests, or for small ones.
    pub(super) fn take_idle_runs<E>(
        &mut self,
        mut bytes: usize,
        large: bool,
        shelves: &[usize],
        looks: usize,
        timeline: &Timeline<E>,
    ) -> Vec<IdleRun> {
        self.pool.pool_mut().merge_recent();
        let (pool, mut chosen) = (self.pool.pool(), vec![]);
        let lists = [large, !large]
            .into_iter()
            .flat_map(|large| shelves.iter().map(move |&shelf| (large, shelf)));
        for piece in lists.flat_map(|(large, shelf)| pool.largest_first(large, shelf).take(looks)) {
            let (start, end) =
                (pool.address(piece), pool.address(piece) + pool.bytes(piece) as u64);
            let mut run: Option<Range<u64>> = None;
            for (&address, mapping) in self.mappings.range(start..end).rev() {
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
        let take = |(piece, addresses): (Piece, Range<u64>)| {
            self.pool.pool_mut().take_whole(piece);
            let piece = self.pool.pool_mut().narrow(piece, addresses.clone());
            let starts: Vec<_> = self.mappings.range(addresses).map(|(&start, _)| start).collect();
            let mappings =
                starts.iter().filter_map(|start| self.mappings.remove_entry(start)).collect();
            IdleRun { piece, mappings, unfinished: self.with_its_work(piece, timeline).1 }
        };
        chosen.into_iter().map(take).collect()
    }

    fn retire_runs(&mut self, bytes: usize, looks: usize, schedule: &mut Schedule) {
        let shelves = self.pool.shelves();
        for run in self.take_idle_runs(bytes, true, &shelves, looks, &schedule.timeline) {
            self.retire_run(run, 0, schedule);
        }
    }

    /// Retires a run's addresses. `moved` is the size of its chunks that are now mapped elsewhere.
    pub(super) fn retire_run(&mut self, run: IdleRun, moved: usize, schedule: &mut Schedule) {
        let IdleRun { piece, mappings, unfinished: mut work } = run;
        // On the default stream a kernel may reach a buffer without declaring it.
        work.push(schedule.end(0));
        keep_latest(&mut work);
        self.pool.pool_mut().count_memory(piece, false);
        let device_bytes = self.pool().bytes(piece) - moved;
        (self.unpooled, self.stale) = (self.unpooled + device_bytes, self.stale + moved);
        let what = What::Chunks(piece, mappings);
        self.retired.add(Retired { what, when: When::InPassing, work, device_bytes });
    }
}
