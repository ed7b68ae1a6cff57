//! How the pool gets more memory.
//!
//! With virtual memory, chunks are mapped into a gap, next to a free piece if there is one. They are
//! new ones while `tracking/allowance.rs` admits that, and otherwise idle ones from elsewhere in the
//! pool. Moving a chunk waits for nothing: its old mapping stays until the work on that is done, and
//! the new buffer inherits that work.
//!
//! Only whole chunks can move or go back, which speaks for small ones. But each costs 40 to 80 µs to
//! make, and a device copy over thousands of them is slow, which speaks for large ones.
//!
//! Without virtual memory the pool adds driver allocations, and can give back only those.

use super::memory::IdleRun;
use super::state::{Engine, LockedState, State};
use crate::backend::Resource;
use crate::driver::chunks::{self, Chunk, Mapping};
use crate::driver::owned::OwnedResource;
use crate::tracking::gaps::Site;
use crate::tracking::pool::{COMMON, GAPS, Piece};
use crate::tracking::reuse::shelf_of;
use crate::tracking::timeline::{Ticks, keep_latest};
use crate::types::buffer::{ALIGNMENT, GRANULE};
use crate::{Error, Result};
use std::sync::Arc;

const MAX_CHUNK: usize = 32 << 20;
/// No chunk is more than this part of the budget or the device.
const MIN_CHUNKS: usize = 256;
/// What is mapped for a request is rounded up by at most this part of it.
const ROUNDING_DIVISOR: usize = 16;
/// Addresses cost nothing, and those of one block merge when they are free.
const MIN_ADDRESSES: usize = 16 << 30;
/// A block has addresses for this many of the request that it is reserved for.
const REQUESTS_PER_BLOCK: usize = 8;
/// How many free pieces a request looks through for idle chunks, unless it is the last resort.
const MAX_IDLE_LOOKS: usize = 256;
/// Without virtual memory, a miss first returns idle blocks if they hold more than the peak and this.
const MIN_KEPT_IDLE: usize = 256 << 20;

#[derive(Clone, Copy)]
pub(super) struct Request {
    /// A positive multiple of `ALIGNMENT`.
    pub bytes: usize,
    /// The size of the buffer's whole piece, which is more if this is to extend it.
    pub whole: usize,
    pub stream: usize,
    /// Whether the buffer will want the addresses behind it.
    pub is_growing: bool,
    /// Whether to take idle memory from anywhere, and no more than is needed.
    pub is_last_resort: bool,
}

impl Request {
    pub fn new(bytes: usize, stream: usize) -> Self {
        Self { bytes, whole: bytes, stream, is_growing: false, is_last_resort: false }
    }
}

/// What has no room.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Full {
    Budget,
    Device,
}

/// A piece with the work that may still use it.
pub(super) type Grown = std::result::Result<(Piece, Ticks), Full>;

/// What goes into a gap.
struct Filling {
    /// Where the chunks that move are now, with the size of each run's chunks that don't.
    runs: Vec<(IdleRun, usize)>,
    moved: Vec<Arc<Chunk>>,
    new_bytes: usize,
    largest_chunk: usize,
}

impl Filling {
    fn moved_bytes(&self) -> usize {
        self.moved.iter().map(|chunk| chunk.bytes).sum()
    }
}

impl Engine {
    pub(super) fn grow(&self, state: &mut LockedState<'_>, request: Request) -> Result<Grown> {
        if !self.settings.virtual_memory {
            return self.add_block(state, request.bytes);
        }
        let mut allows_tail = true;
        loop {
            let Some(site) = self.find_site(state, request, allows_tail)? else {
                return Ok(Err(Full::Device));
            };
            let grown = self.fill_site(state, site, request)?;
            // A tail may end in the middle of a chunk that is all that the request lacks.
            allows_tail = grown.is_ok() || site.tail.is_none() || !request.is_last_resort;
            if allows_tail {
                return Ok(grown);
            }
        }
    }

    /// What is left of the budget. The driver gives whole granules however it is asked.
    fn room(&self, state: &State) -> usize {
        let step = if self.settings.virtual_memory { GRANULE } else { ALIGNMENT };
        let taken = state.memory.reserved() + state.memory.requested_bytes;
        self.settings.budget_in(step).saturating_sub(taken)
    }

    fn find_site(
        &self,
        state: &mut LockedState<'_>,
        request: Request,
        allows_tail: bool,
    ) -> Result<Option<Site>> {
        let (bytes, shelf) = (request.bytes, shelf_of(request.stream));
        let pool = state.memory.device.pool_mut();
        let is_lone = request.is_growing && bytes > GRANULE && pool.is_large(bytes);
        if let Some(site) =
            if is_lone { pool.lone_site(bytes) } else { pool.site(bytes, shelf, allows_tail) }
        {
            return Ok(Some(site));
        }
        let exact = bytes.next_multiple_of(GRANULE);
        let least = MIN_ADDRESSES.min(self.limit.next_multiple_of(GRANULE) * REQUESTS_PER_BLOCK);
        for size in [least.max(exact * REQUESTS_PER_BLOCK), exact] {
            let reserved = state.unlocked(|| chunks::reserve(&self.driver, size));
            if let Some((start, addresses)) = unless_closed(state, reserved)? {
                let block = (Ticks::new(), Arc::new(addresses));
                state.memory.device.pool_mut().add_addresses(
                    start..start + size as u64,
                    block,
                    bytes,
                );
                break;
            }
        }
        let pool = state.memory.device.pool_mut();
        Ok(is_lone
            .then(|| pool.lone_site(bytes))
            .flatten()
            .or_else(|| pool.site(bytes, shelf, allows_tail)))
    }

    /// Makes a piece of the request's size out of a site that was just found.
    pub(super) fn fill_site(
        &self,
        state: &mut LockedState<'_>,
        site: Site,
        request: Request,
    ) -> Result<Grown> {
        let mut unfinished = Ticks::new();
        let State { memory, schedule, .. } = &mut **state;
        memory.device.pool_mut().take_ends(&site, request.bytes);
        for piece in site.head.into_iter().chain(site.tail) {
            unfinished.extend(memory.work_on(piece, &schedule.timeline));
        }
        let mut filled = None;
        if let Some(gap) = site.gap {
            match self.fill_gap(state, gap, &site, request) {
                Ok(Ok((piece, work))) => {
                    unfinished.extend(work);
                    filled = Some(piece);
                }
                failed if state.closed => return failed,
                failed => {
                    let pool = &mut state.memory.device;
                    site.head.into_iter().chain(site.tail).for_each(|piece| pool.put_back(piece));
                    return failed;
                }
            }
        }
        keep_latest(&mut unfinished);
        let State { memory, schedule, .. } = &mut **state;
        let pool = memory.device.pool_mut();
        let parts = [site.head, filled, site.tail].into_iter().flatten();
        let piece =
            parts.reduce(|first, second| pool.join(first, second)).expect("a site has a part");
        if let Some(rest) = pool.split(piece, request.bytes) {
            memory.device.give(rest, request.stream, unfinished.clone(), &schedule.timeline);
        }
        Ok(Ok((piece, unfinished)))
    }

    /// Puts memory behind at least what the site misses, and returns that part of the gap.
    fn fill_gap(
        &self,
        state: &mut LockedState<'_>,
        gap: Piece,
        site: &Site,
        request: Request,
    ) -> Result<Grown> {
        let space = state.memory.device.pool().bytes(gap) - site.skipped;
        let filling = self.choose_chunks(state, site.missing, space, request);
        if filling.new_bytes > self.room(state) {
            state.give_up_runs(filling.runs);
            return Ok(Err(Full::Budget));
        }

        // The budget counts the moved chunks at their new addresses only.
        let (pool, moved_bytes) = (state.memory.device.pool_mut(), filling.moved_bytes());
        let start = pool.address(gap) + site.skipped as u64;
        pool.take_whole(gap);
        let piece = pool.narrow(gap, start..start + (moved_bytes + filling.new_bytes) as u64);
        let addresses = pool.payload(piece).1.clone();
        state.memory.requested_bytes += filling.new_bytes;
        let Filling { runs, moved, new_bytes, largest_chunk } = filling;
        let mapped = self.change_memory(state, |state| {
            state.unlocked(move || self.map(&addresses, start, moved, new_bytes, largest_chunk))
        });
        state.memory.requested_bytes -= new_bytes;
        if state.closed {
            state.memory.retire((runs, mapped), 0, vec![]);
            return Err(Error::Closed);
        }
        let Ok(Some(mappings)) = mapped else {
            state.memory.device.pool_mut().give(piece, GAPS, 0);
            state.give_up_runs(runs);
            return mapped.map(|_| Err(Full::Device));
        };
        state.memory.mappings.extend(mappings);
        state.memory.device.pool_mut().count_memory(piece, true);
        let unfinished = runs.iter().flat_map(|(run, _)| &run.unfinished).copied().collect();
        runs.into_iter().for_each(|(run, left_behind)| state.retire_run(run, left_behind));
        Ok(Ok((piece, unfinished)))
    }

    /// Chooses chunks of at least `missing` and at most `space` bytes in all.
    fn choose_chunks(
        &self,
        state: &mut State,
        missing: usize,
        space: usize,
        request: Request,
    ) -> Filling {
        let floor = |bytes: usize| 1usize << bytes.clamp(GRANULE, MAX_CHUNK).ilog2();
        let large = state.memory.device.pool().is_large(request.whole);
        let largest_chunk = if large { floor(self.limit / MIN_CHUNKS) } else { GRANULE };
        let mut filling = Filling { runs: vec![], moved: vec![], new_bytes: 0, largest_chunk };

        let (room, used, reserved) =
            (self.room(state), state.memory.used_bytes, state.memory.reserved());
        let all_new = !request.is_last_resort
            && missing <= room
            && state.memory.allowance.admits(request.bytes, missing, used, reserved);
        let mut moved_bytes = 0;
        if !all_new {
            // The last resort comes when every shelf has been shared.
            let looks = if request.is_last_resort { usize::MAX } else { MAX_IDLE_LOOKS };
            for run in
                state.take_idle_runs(missing, large, &[shelf_of(request.stream), COMMON], looks)
            {
                let mut left_behind = 0;
                for (_, Mapping { chunk, .. }) in &run.mappings {
                    if chunk.bytes <= largest_chunk && moved_bytes + chunk.bytes <= space {
                        moved_bytes += chunk.bytes;
                        filling.moved.push(chunk.clone());
                    } else {
                        left_behind += chunk.bytes;
                    }
                }
                filling.runs.push((run, left_behind));
            }
        }
        if !filling.runs.is_empty() {
            state.memory.allowance.note_move(request.bytes, used);
        }
        let exact = missing.saturating_sub(moved_bytes);
        let step = floor(request.whole / ROUNDING_DIVISOR).min(largest_chunk);
        let rounded = exact.next_multiple_of(step).min(space - moved_bytes);
        filling.new_bytes = if request.is_last_resort || rounded > room { exact } else { rounded };
        filling
    }

    /// Maps the chunks from `start` on, and new ones behind them. `None` if the device is full.
    fn map(
        &self,
        addresses: &Arc<OwnedResource>,
        start: u64,
        mut chunks: Vec<Arc<Chunk>>,
        mut new_bytes: usize,
        largest_chunk: usize,
    ) -> Result<Option<Vec<(u64, Mapping)>>> {
        // Filling the device only to find it too small would take long, and fail other code meanwhile.
        if new_bytes > largest_chunk
            && new_bytes > self.driver.call(|backend| backend.free_memory())?
        {
            return Ok(None);
        }
        while new_bytes > 0 {
            let bytes = largest_chunk.min(1 << new_bytes.ilog2());
            let Some(chunk) = Chunk::new(&self.driver, bytes)? else { return Ok(None) };
            chunks.push(chunk);
            new_bytes -= bytes;
        }
        let (mut mappings, mut address) = (vec![], start);
        for chunk in chunks {
            let end = address + chunk.bytes as u64;
            // SAFETY: the chunks fill a gap that was taken. No work knows these addresses yet, and
            // the pool retires a mapping before it is dropped.
            let mapping = unsafe { Mapping::new(&self.driver, addresses, address, chunk) }?;
            let Some(mapping) = mapping else { return Ok(None) };
            mappings.push((std::mem::replace(&mut address, end), mapping));
        }
        Ok(Some(mappings))
    }

    /// Adds a driver allocation, a roomy one if it can, and takes `bytes` from it.
    fn add_block(&self, state: &mut LockedState<'_>, bytes: usize) -> Result<Grown> {
        let memory = &mut state.memory;
        if memory.device.pool_mut().idle_bytes() > memory.peak_bytes.max(MIN_KEPT_IDLE) {
            memory.retire_idle_device_blocks();
            self.release_unless_captured(state)?;
            state.check_open()?;
        }
        let pool = state.memory.device.pool();
        // Buffers that fit the budget together must be able to come back together.
        let is_exact = self.spills() && pool.is_large(bytes);
        let roomy =
            if is_exact { bytes } else { pool.block_size(bytes).min(self.room(state)).max(bytes) };
        let mut granted = (roomy, self.request_allocation(state, roomy)?);
        if granted.1.is_err() && bytes < roomy {
            granted = (bytes, self.request_allocation(state, bytes)?);
        }
        let State { memory, schedule, .. } = &mut **state;
        Ok(granted.1.map(|(address, block)| {
            let addresses = address..address + granted.0 as u64;
            (memory.device.add(addresses, Arc::new(block), bytes, &schedule.timeline), Ticks::new())
        }))
    }

    /// Asks the backend for an allocation, if the budget allows.
    pub(super) fn request_allocation(
        &self,
        state: &mut LockedState<'_>,
        bytes: usize,
    ) -> Result<std::result::Result<(u64, OwnedResource), Full>> {
        let counted = bytes.next_multiple_of(ALIGNMENT);
        if counted > self.room(state) {
            return Ok(Err(Full::Budget));
        }
        state.memory.requested_bytes += counted;
        let own = |address| {
            // SAFETY: it was just made, and it is dropped only after the streams have been waited for.
            (address, unsafe { OwnedResource::new(&self.driver, Resource::Memory(address)) })
        };
        let granted = self.change_memory(state, |state| {
            state.unlocked(|| Ok(self.driver.call(|backend| backend.alloc(bytes))?.map(own)))
        });
        state.memory.requested_bytes -= counted;
        Ok(unless_closed(state, granted)?.ok_or(Full::Device))
    }
}

/// Drops what was got outside the lock, if the session has closed meanwhile.
pub(super) fn unless_closed<T>(state: &mut LockedState<'_>, got: Result<T>) -> Result<T> {
    if state.closed {
        state.unlocked(|| drop(got));
        return Err(Error::Closed);
    }
    got
}

impl State {
    /// Returns runs to the pool after a request has failed. But one with a chunk that was of no use
    /// is retired, which makes room for chunks that are.
    fn give_up_runs(&mut self, runs: Vec<(IdleRun, usize)>) {
        for (run, left_behind) in runs {
            if left_behind > 0 {
                self.retire_whole_run(run);
            } else {
                self.memory.mappings.extend(run.mappings);
                self.memory.device.put_back(run.piece);
            }
        }
    }
}
