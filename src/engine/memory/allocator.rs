//! The device memory that a session has from the driver: in use, in its pool, or on its way back.
//!
//! All of it counts against the budget. A buffer's memory counts as used until its last lease has ended.

use super::allowance::Allowance;
use super::pinned::PinnedPool;
use super::pool::{GAPS, MAX_SMALL_REQUEST, Piece, Pool};
use super::retired::{Retired, RetiredList, What, When};
use super::reuse::StreamPool;
use crate::driver::chunks::Mapping;
use crate::driver::owned::OwnedResource;
use crate::engine::order::registry::{Entry, Origin};
use crate::engine::order::timeline::{Tick, Ticks, Timeline, keep_latest};
use crate::types::handle::{ALIGNMENT, GRANULE};
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

/// A smaller budget can't spare the granules that keep small and large buffers apart.
const MIN_DIVIDED_BUDGET: usize = 64 << 20;
/// In a session that spills, only buffers up to this size share chunks as small ones. A tiny buffer that
/// must stay on the device then holds no chunk that larger ones could have vacated.
const MAX_SMALL_WHEN_SPILLING: usize = 64 << 10;

/// How a session allocates.
#[derive(Clone, Copy, Default)]
pub(crate) struct Settings {
    pub budget: Option<usize>,
    pub max_idle: Option<usize>,
    /// The host's budget, if buffers may be spilled.
    pub spill: Option<usize>,
    pub virtual_memory: bool,
    /// What is left free on each side of a buffer.
    pub guard_bytes: usize,
    /// Whether each buffer is a driver allocation of its own.
    pub separate: bool,
}

impl Settings {
    /// The budget, rounded up to whole steps.
    pub fn budget_in(&self, step: usize) -> usize {
        self.budget.and_then(|budget| budget.checked_next_multiple_of(step)).unwrap_or(usize::MAX)
    }

    /// The device memory that a buffer of this size takes.
    pub fn footprint(&self, bytes: usize) -> usize {
        (bytes + 2 * self.guard_bytes).next_multiple_of(ALIGNMENT)
    }
}

/// Memory for a buffer.
pub(crate) struct Allocation {
    pub address: u64,
    pub origin: Origin,
    /// The work that may still use it.
    pub unfinished: Ticks,
}

/// A piece that was just taken from the pool, with the work that may still use it.
pub(crate) type Found = (Piece, Ticks);

/// The buffers that have not been freed, wherever they are.
#[derive(Default, Clone, Copy)]
pub(crate) struct Live {
    pub buffers: usize,
    pub bytes: usize,
    pub peak_bytes: usize,
}

#[derive(Default)]
pub(crate) struct Allocator {
    pub(super) settings: Settings,
    /// The most that buffers can have: the budget, or the device's memory.
    pub(super) limit: usize,
    pub(super) pool: StreamPool<Arc<OwnedResource>>,
    live: Live,
    /// The device memory that buffers have, with what they were rounded up by.
    pub(super) used: usize,
    /// The device memory that is not in the pool: separate or retired.
    pub(super) unpooled: usize,
    /// The part of the budget that threads are asking the driver for.
    pub(super) requested: usize,
    /// How many bytes of retired addresses still map chunks that have moved to other addresses.
    pub(super) stale: usize,
    /// The pool's chunks, by address.
    pub(super) mappings: BTreeMap<u64, Mapping>,
    pub(super) allowance: Allowance,
    /// The driver allocations that are one buffer, by address, each with the size that it counts as.
    separate: HashMap<u64, (OwnedResource, usize)>,
    pub(super) retired: RetiredList,
    releases: u64,
    pinned: PinnedPool,
}

impl Allocator {
    pub fn new(settings: Settings, limit: usize) -> Self {
        let undivided = settings.virtual_memory && settings.budget_in(1) < MIN_DIVIDED_BUDGET;
        let max_small = match settings.spill {
            _ if undivided => 0,
            Some(_) => MAX_SMALL_WHEN_SPILLING,
            None => MAX_SMALL_REQUEST,
        };
        let pool = StreamPool::over(Pool::new(settings.virtual_memory, max_small));
        Self { settings, limit, pool, ..Self::default() }
    }

    pub fn add_stream(&mut self, stream: usize) {
        self.pool.add_stream(stream);
    }

    /// The pool, to ask about its addresses and pieces.
    #[inline(always)]
    pub fn pool(&self) -> &Pool<impl Sized + use<>> {
        self.pool.pool()
    }

    pub fn pinned(&mut self) -> &mut PinnedPool {
        &mut self.pinned
    }

    pub fn retired(&mut self) -> &mut RetiredList {
        &mut self.retired
    }

    pub fn live(&self) -> Live {
        self.live
    }

    pub fn used(&self) -> usize {
        self.used
    }

    pub fn reserved(&self) -> usize {
        self.pool().reserved() + self.unpooled
    }

    /// The memory that no buffer has.
    pub fn idle(&self) -> usize {
        self.reserved().saturating_sub(self.used)
    }

    /// Whether releasing what is retired could make room.
    pub fn has_unpooled(&self) -> bool {
        self.unpooled > 0
    }

    /// How many times memory has gone back to the driver.
    pub fn releases(&self) -> u64 {
        self.releases
    }

    /// By how much buffers would pass the limit with `bytes` more.
    #[inline(always)]
    pub fn excess(&self, bytes: usize) -> usize {
        self.used.saturating_add(bytes).saturating_sub(self.limit)
    }

    /// What is left of the budget. The driver gives whole granules however it is asked.
    pub(super) fn room(&self) -> usize {
        let step = if self.settings.virtual_memory { GRANULE } else { ALIGNMENT };
        self.settings.budget_in(step).saturating_sub(self.reserved() + self.requested)
    }

    #[inline(always)]
    pub fn count_allocation(&mut self, bytes: usize) {
        let live = &mut self.live;
        (live.buffers, live.bytes) = (live.buffers + 1, live.bytes + bytes);
        live.peak_bytes = live.peak_bytes.max(live.bytes);
    }

    #[inline(always)]
    pub fn count_free(&mut self, bytes: usize) {
        (self.live.buffers, self.live.bytes) = (self.live.buffers - 1, self.live.bytes - bytes);
    }

    /// The fast path of allocation, for a positive size and with no guard zones.
    #[inline(always)]
    pub fn take_warm(&mut self, bytes: usize, stream: usize) -> Option<Piece> {
        let rounded = bytes.next_multiple_of(ALIGNMENT);
        let piece = (self.excess(rounded) == 0).then(|| self.pool.take(rounded, stream))??;
        self.used += rounded;
        self.count_allocation(bytes);
        Some(piece)
    }

    /// Visits the work that may still use a piece that was just taken.
    #[inline(always)]
    pub fn visit_work<E>(&mut self, piece: Piece, timeline: &Timeline<E>, visit: impl FnMut(Tick)) {
        self.pool.unfinished(piece, timeline, visit);
    }

    /// The fast path of `free`, for an entry with this piece. `taker` is the stream that allocated it.
    #[inline(always)]
    pub fn give_warm<E>(
        &mut self,
        entry: &Entry,
        piece: Piece,
        taker: usize,
        timeline: &Timeline<E>,
    ) {
        self.used -= self.pool().bytes(piece);
        self.count_free(entry.bytes);
        match entry.usage.lone_unfinished(timeline) {
            Some(tick) => self.pool.give_after(piece, taker, tick, timeline),
            None => self.pool.give(piece, taker, entry.usage.unfinished(timeline), timeline),
        }
    }

    pub(super) fn with_its_work<E>(&mut self, piece: Piece, timeline: &Timeline<E>) -> Found {
        let mut ticks = Ticks::new();
        self.visit_work(piece, timeline, |tick| ticks.push(tick));
        keep_latest(&mut ticks);
        (piece, ticks)
    }

    /// Takes a free piece that the stream can use without waiting for another.
    pub fn take<E>(
        &mut self,
        bytes: usize,
        stream: usize,
        timeline: &Timeline<E>,
    ) -> Option<Found> {
        self.pool.take(bytes, stream).map(|piece| self.with_its_work(piece, timeline))
    }

    /// The work to ask the driver about before `take_after_miss`.
    pub fn awaited<E>(&self, timeline: &Timeline<E>) -> Ticks {
        self.pool.awaited(timeline)
    }

    /// Like `take`, after opening to all streams some of the freed memory whose work is done.
    pub fn take_after_miss<E>(
        &mut self,
        bytes: usize,
        stream: usize,
        timeline: &Timeline<E>,
    ) -> Option<Found> {
        self.pool
            .take_after_miss(bytes, stream, timeline)
            .map(|piece| self.with_its_work(piece, timeline))
    }

    /// Like `take`, of memory that other streams may still be using.
    pub fn take_unfinished<E>(
        &mut self,
        bytes: usize,
        stream: usize,
        timeline: &Timeline<E>,
    ) -> Option<Found> {
        let piece = self.pool.take_unfinished(bytes, stream, false, timeline);
        piece.map(|piece| self.with_its_work(piece, timeline))
    }

    /// Takes a piece that was meant for requests of another size, once `take_unfinished` has failed.
    pub fn scavenge<E>(&mut self, bytes: usize, timeline: &Timeline<E>) -> Option<Found> {
        self.pool.scavenge(bytes, timeline).map(|piece| self.with_its_work(piece, timeline))
    }

    /// Lets any stream have the free memory that other streams may still be using.
    pub fn share_unfinished<E>(&mut self, timeline: &Timeline<E>) {
        self.pool.share_unfinished(timeline);
    }

    /// Counts a piece as used, unless other threads have used up the budget meanwhile.
    pub fn occupy<E>(
        &mut self,
        (piece, unfinished): Found,
        stream: usize,
        timeline: &Timeline<E>,
    ) -> Option<Allocation> {
        let bytes = self.pool().bytes(piece);
        if self.excess(bytes) > 0 {
            self.pool.give(piece, stream, unfinished, timeline);
            return None;
        }
        self.used += bytes;
        let address = self.pool().address(piece) + self.settings.guard_bytes as u64;
        Some(Allocation { address, origin: Origin::Pool(piece, stream as u16), unfinished })
    }

    /// Adds to a buffer's piece the one behind it, which has just been occupied.
    pub fn join(&mut self, piece: Piece, added: Piece) {
        self.pool.pool_mut().join(piece, added);
    }

    /// Gives the pool what a buffer's piece has beyond `bytes`.
    pub fn shorten<E>(
        &mut self,
        origin: Origin,
        bytes: usize,
        unfinished: Ticks,
        timeline: &Timeline<E>,
    ) {
        let Origin::Pool(piece, taker) = origin else { return };
        if let Some(rest) = self.pool.pool_mut().split(piece, bytes) {
            self.used -= self.pool().bytes(rest);
            self.pool.give(rest, taker.into(), unfinished, timeline);
        }
    }

    /// Sets part of the budget aside while the driver is asked for it, if there is room.
    pub fn begin_request(&mut self, bytes: usize) -> bool {
        let fits = bytes <= self.room();
        self.requested += if fits { bytes } else { 0 };
        fits
    }

    pub fn end_request(&mut self, bytes: usize) {
        self.requested -= bytes;
    }

    /// Makes a driver allocation of `bytes` one buffer's.
    pub fn add_separate(
        &mut self,
        address: u64,
        memory: OwnedResource,
        bytes: usize,
    ) -> Allocation {
        let counted = bytes.next_multiple_of(ALIGNMENT);
        self.separate.insert(address, (memory, counted));
        (self.unpooled, self.used) = (self.unpooled + counted, self.used + counted);
        Allocation { address, origin: Origin::Separate, unfinished: Ticks::new() }
    }

    /// Takes back a buffer's memory. Returns what can't go to the pool, for the caller to retire.
    pub fn give_back<E>(
        &mut self,
        allocation: Allocation,
        timeline: &Timeline<E>,
    ) -> Option<Retired> {
        let Allocation { address, origin, unfinished } = allocation;
        match origin {
            Origin::Pool(piece, taker) => {
                self.used -= self.pool().bytes(piece);
                self.pool.give(piece, taker.into(), unfinished, timeline);
                None
            }
            Origin::Separate => self.separate.remove(&address).map(|(memory, device_bytes)| {
                self.used -= device_bytes;
                Retired {
                    device_bytes,
                    ..Retired::resource(memory, When::AfterAllStreams, unfinished)
                }
            }),
            Origin::Pinned(Some(piece)) => Some(PinnedPool::retire(piece, unfinished)),
            _ => None,
        }
    }

    /// Like `give_back`, for a caller that can't wait.
    pub fn give_back_later<E>(&mut self, allocation: Allocation, timeline: &Timeline<E>) {
        self.give_back(allocation, timeline)
            .into_iter()
            .for_each(|retired| self.retired.add(retired));
    }

    pub fn retire_idle_pinned(&mut self) {
        self.pinned.remove_idle().for_each(|block| self.retired.add(block));
    }

    /// Counts a release to the driver before it starts, so that no replay trusts a graph that may refer
    /// to the memory.
    pub fn begin_release(&mut self) {
        self.releases += 1;
    }

    /// Updates the books after `Retired::release`.
    pub fn note_released(&mut self, released: Retired, is_open: bool) {
        match released.what {
            What::Pinned(piece) => self.pinned.give(piece),
            // Closing has emptied the pool, or is about to.
            _ if !is_open => return,
            What::Chunks(piece, _) => {
                self.stale -= self.pool().bytes(piece) - released.device_bytes;
                self.pool.pool_mut().give(piece, GAPS, 0);
            }
            What::Resource(_) => {}
        }
        self.unpooled -= released.device_bytes;
    }

    /// Takes out all but the pinned memory that is in use, for the caller to drop. All work is done.
    pub fn take_device_memory(&mut self) -> impl Sized + use<> {
        let (pinned, others): (Vec<_>, Vec<_>) =
            self.retired.take_all().into_iter().partition(Retired::is_pinned);
        pinned.into_iter().for_each(|piece| self.note_released(piece, false));
        let blocks: Vec<_> = self.pinned.remove_idle().collect();
        let pool = (std::mem::take(&mut self.pool), std::mem::take(&mut self.mappings));
        (pool, std::mem::take(&mut self.separate), others, blocks)
    }
}
