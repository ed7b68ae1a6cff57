//! The memory that a session has from the driver: in use, in its pools, or on its way back.

use crate::driver::chunks::Mapping;
use crate::driver::owned::OwnedResource;
use crate::driver::pages::PinnedPages;
use crate::tracking::allowance::Allowance;
use crate::tracking::pool::{COMMON, MAX_SMALL_REQUEST, Piece, Pool};
use crate::tracking::registry::{Origin, Owner};
use crate::tracking::residency::Residency;
use crate::tracking::reuse::StreamPool;
use crate::tracking::timeline::{Ticks, Timeline, keep_latest};
use crate::types::buffer::ALIGNMENT;
use crate::types::hold::Hold;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

/// A smaller budget can't spare the granules that keep small and large buffers apart.
const MIN_DIVIDED_BUDGET: usize = 64 << 20;
/// A tiny buffer that must stay then keeps no chunk that larger ones could have vacated.
const MAX_SMALL_WHEN_SPILLING: usize = 64 << 10;

/// How a session allocates.
#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub budget: Option<usize>,
    pub max_idle: Option<usize>,
    /// The host's budget, if buffers may be spilled.
    pub spill: Option<usize>,
    pub virtual_memory: bool,
    /// What is kept free on each side of a buffer.
    pub guard_bytes: usize,
    /// Whether each buffer is a driver allocation of its own.
    pub separate: bool,
}

impl Settings {
    /// The budget in whole steps.
    pub(super) fn budget_in(&self, step: usize) -> usize {
        self.budget.and_then(|budget| budget.checked_next_multiple_of(step)).unwrap_or(usize::MAX)
    }

    /// The device memory that a buffer of this size takes.
    pub(super) fn footprint(&self, bytes: usize) -> usize {
        (bytes + 2 * self.guard_bytes).next_multiple_of(ALIGNMENT)
    }
}

/// Memory for a buffer.
pub(super) struct Place {
    pub address: u64,
    pub origin: Origin,
    /// The work that may still use it.
    pub unfinished: Ticks,
}

/// Something that nothing new can use, but that queued work or a hold still might.
pub(super) struct Retired {
    _resource: Box<dyn Send>,
    pub device_bytes: usize,
    pub holds: Vec<Hold>,
}

/// Whole chunks that were taken out of a free piece.
pub(super) struct IdleRun {
    pub piece: Piece,
    /// By address.
    pub mappings: Vec<(u64, Mapping)>,
    pub unfinished: Ticks,
}

/// A run that is unmapped once its work is done, and then becomes a gap.
pub(super) struct RetiredRun {
    pub run: IdleRun,
    /// The size of the chunks that have not moved on to other addresses.
    pub device_bytes: usize,
}

/// The piece of a freed buffer that has holds on it.
pub(super) struct HeldPiece {
    pub piece: Piece,
    pub taker: usize,
    pub unfinished: Ticks,
    pub holds: Vec<Hold>,
}

/// A tensor that was released while it had holds on it.
pub(super) struct HeldImport {
    pub _owner: Owner,
    pub unfinished: Ticks,
    pub holds: Vec<Hold>,
}

#[derive(Default)]
pub(super) struct Memory {
    pub device: StreamPool<Arc<OwnedResource>>,
    pub live_buffers: usize,
    pub live_bytes: usize,
    pub peak_bytes: usize,
    /// The device memory that live buffers have, with what they were rounded up by.
    pub used_bytes: usize,
    /// The device memory that is not in the pool: separate or retired.
    pub unpooled_bytes: usize,
    /// The part of the budget that threads are asking the driver for.
    pub requested_bytes: usize,
    /// Requests to the driver and releases to it.
    pub changes_under_way: usize,
    pub changes_ended: u64,
    /// The pool's chunks, by address.
    pub mappings: BTreeMap<u64, Mapping>,
    pub allowance: Allowance,
    /// Whether some buffer may have spare memory to grow into.
    pub has_spare: bool,
    /// By address, each with the size that it counts as.
    pub separate: HashMap<u64, (OwnedResource, usize)>,
    pub held: VecDeque<HeldPiece>,
    pub held_imports: Vec<HeldImport>,
    pub retired: Vec<Retired>,
    /// Oldest first.
    pub retired_runs: VecDeque<RetiredRun>,

    pub pinned: Pool<PinnedPages>,
    pub pinned_used: usize,
    pub pinned_peak: usize,
    /// Pinned memory that was dropped while its copies could not be waited for.
    pub unfinished_pinned: Vec<(Piece, Ticks)>,
    pub residency: Residency<PinnedPages>,
}

impl Memory {
    pub fn new(settings: &Settings) -> Self {
        let undivided = settings.virtual_memory && settings.budget_in(1) < MIN_DIVIDED_BUDGET;
        let max_small = match settings.spill {
            _ if undivided => 0,
            Some(_) => MAX_SMALL_WHEN_SPILLING,
            None => MAX_SMALL_REQUEST,
        };
        let device = StreamPool::over(Pool::new(settings.virtual_memory, max_small));
        Self { device, ..Self::default() }
    }

    pub fn reserved(&self) -> usize {
        self.device.pool().reserved() + self.unpooled_bytes
    }

    /// The memory that no live buffer has.
    pub fn idle(&self) -> usize {
        self.reserved().saturating_sub(self.used_bytes)
    }

    #[inline(always)]
    pub fn count_allocation(&mut self, bytes: usize) {
        self.live_buffers += 1;
        self.live_bytes += bytes;
        self.peak_bytes = self.peak_bytes.max(self.live_bytes);
    }

    #[inline(always)]
    pub fn count_free(&mut self, bytes: usize) {
        self.live_buffers -= 1;
        self.live_bytes -= bytes;
    }

    /// The work that may still use a piece that was just taken from a shelf.
    pub fn work_on<E>(&mut self, piece: Piece, timeline: &Timeline<E>) -> Ticks {
        let mut ticks = Ticks::new();
        self.device.unfinished(piece, timeline, |tick| ticks.push(tick));
        keep_latest(&mut ticks);
        ticks
    }

    /// Takes back the place of a buffer. What is separate is retired.
    pub fn give_back<E>(&mut self, place: Place, holds: Vec<Hold>, timeline: &Timeline<E>) {
        let Place { address, origin, unfinished } = place;
        match origin {
            Origin::Pool(piece, taker) => {
                self.used_bytes -= self.device.pool().bytes(piece);
                let taker = taker.into();
                match holds.is_empty() {
                    true => self.device.give(piece, taker, unfinished, timeline),
                    false => self.held.push_back(HeldPiece { piece, taker, unfinished, holds }),
                }
            }
            Origin::Separate => {
                let Some((owned, counted)) = self.separate.remove(&address) else { return };
                self.used_bytes -= counted;
                self.retire(owned, counted, holds);
            }
            _ => {}
        }
    }

    /// `device_bytes` is its part of `unpooled_bytes`.
    pub fn retire(&mut self, resource: impl Send + 'static, device_bytes: usize, holds: Vec<Hold>) {
        self.retired.push(Retired { _resource: Box::new(resource), device_bytes, holds });
    }

    /// Gives the pool the pieces whose holds are gone, among the next `looks`.
    pub fn reclaim_held<E>(&mut self, looks: usize, timeline: &Timeline<E>) {
        for _ in 0..looks.min(self.held.len()) {
            let Some(held) = self.held.pop_front() else { break };
            if held.holds.iter().any(Hold::is_alive) {
                self.held.push_back(held);
            } else {
                self.device.give(held.piece, held.taker, held.unfinished, timeline);
            }
        }
    }

    /// With virtual memory these are addresses only.
    pub fn retire_idle_device_blocks(&mut self) {
        for block in self.device.remove_idle() {
            let device_bytes = if self.device.pool().is_virtual() { 0 } else { block.bytes };
            self.unpooled_bytes += device_bytes;
            self.retire(block, device_bytes, vec![]);
        }
    }

    pub fn give_pinned(&mut self, piece: Piece) {
        self.pinned_used -= self.pinned.bytes(piece);
        self.pinned.give(piece, COMMON, 0);
    }

    pub fn retire_idle_pinned_blocks<E>(&mut self, timeline: &Timeline<E>) {
        let done = |(_, ticks): &mut (_, Ticks)| ticks.iter().all(|&tick| timeline.is_done(tick));
        let finished: Vec<_> = self.unfinished_pinned.extract_if(.., done).collect();
        finished.into_iter().for_each(|(piece, _)| self.give_pinned(piece));
        self.pinned.remove_idle().into_iter().for_each(|block| self.retire(block, 0, vec![]));
    }

    pub fn retire_idle_spill_blocks(&mut self) {
        let idle = self.residency.host.remove_idle();
        idle.into_iter().for_each(|block| self.retire(block, 0, vec![]));
    }
}
