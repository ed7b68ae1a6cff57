//! How the pool gets more memory.
//!
//! With virtual memory, chunks are mapped into a gap, next to a free piece if there is one. They are
//! new ones while `allowance.rs` admits that, and otherwise idle ones from elsewhere in the
//! pool. Moving a chunk waits for nothing: its old mapping stays until the work on that is done, and
//! the new buffer inherits that work.
//!
//! Only whole chunks can move or go back, which speaks for small ones. But each costs 40 to 80 µs to
//! make, and a device copy over thousands of them is slow, which speaks for large ones.
//!
//! Without virtual memory the pool adds driver allocations, and can give back only those.

use super::allocator::{Allocator, Found};
use super::gaps::Site;
use super::idle::IdleRun;
use super::pool::{COMMON, GAPS, Piece};
use super::reuse::shelf_of;
use crate::driver::chunks::{Chunk, Mapping};
use crate::driver::owned::OwnedResource;
use crate::engine::order::schedule::Schedule;
use crate::engine::order::timeline::{Ticks, Timeline, keep_latest};
use crate::types::handle::GRANULE;
use std::sync::Arc;

const MAX_CHUNK: usize = 32 << 20;
/// No chunk is larger than the budget or the device divided by this, unless it is one granule.
const MIN_CHUNKS: usize = 256;
/// What is mapped for a request is rounded up by at most the request's size divided by this.
const ROUNDING_DIVISOR: usize = 16;
/// Addresses cost nothing, and those of one block merge when they are free.
const MIN_ADDRESSES: usize = 16 << 30;
/// A block has addresses for this many requests like the one that it is reserved for.
const REQUESTS_PER_BLOCK: usize = 8;
/// How many free pieces a request looks through for idle chunks, unless it is the last resort.
const MAX_IDLE_LOOKS: usize = 256;
/// Without virtual memory, a miss first returns idle blocks if they hold more than both the peak and this.
const MIN_KEPT_IDLE: usize = 256 << 20;
/// Past this many bytes, or a quarter of the limit, the CPU backend waits to unmap moved chunks' old
/// addresses.
const MAX_STALE: usize = 1 << 30;

#[derive(Clone, Copy)]
pub(crate) struct Request {
    /// A positive multiple of `ALIGNMENT`.
    pub bytes: usize,
    /// The size of the buffer's whole piece, which is more than `bytes` if the request extends a buffer.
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

/// What to map into a gap, one after another from `start` on.
pub(crate) struct ChunkPlan {
    pub addresses: Arc<OwnedResource>,
    pub start: u64,
    pub moved: Vec<Arc<Chunk>>,
    /// The size of the chunks to make and map behind those.
    pub new_bytes: usize,
    pub largest_chunk: usize,
}

/// A site that has been taken from the pool, until `finish_filling` makes one piece of it.
pub(crate) struct Filling {
    site: Site,
    request: Request,
    /// The part of the site's gap that gets memory.
    filled: Option<Piece>,
    /// The idle runs that chunks move from, each with the size of the chunks that it gives.
    runs: Vec<(IdleRun, usize)>,
    new_bytes: usize,
}

impl Allocator {
    /// Where the request could go, once any gap there has memory.
    pub fn find_site(
        &mut self,
        request: Request,
        allows_tail: bool,
        must_be_roomy: bool,
    ) -> Option<Site> {
        let (bytes, pool) = (request.bytes, self.pool.pool_mut());
        let wants_room = request.is_growing && bytes > GRANULE && pool.is_large(bytes);
        match wants_room.then(|| pool.roomy_site(bytes)) {
            Some(roomy) if roomy.is_some() || must_be_roomy => roomy,
            _ => pool.site(bytes, shelf_of(request.stream), allows_tail),
        }
    }

    /// The site for `bytes` more right behind a piece that is in use.
    pub fn site_behind(&mut self, piece: Piece, bytes: usize, stream: usize) -> Option<Site> {
        self.pool.pool_mut().site_behind(piece, bytes, shelf_of(stream))
    }

    /// How many addresses to reserve for a request that has no site, and then the fewest that would do.
    pub fn address_sizes(&self, bytes: usize) -> [usize; 2] {
        let exact = bytes.next_multiple_of(GRANULE);
        let least = MIN_ADDRESSES.min(self.limit.next_multiple_of(GRANULE) * REQUESTS_PER_BLOCK);
        [least.max(exact * REQUESTS_PER_BLOCK), exact]
    }

    /// Adds `size` addresses, for requests like one of `bytes`.
    pub fn add_addresses(
        &mut self,
        (start, owner): (u64, OwnedResource),
        size: usize,
        bytes: usize,
    ) {
        self.pool.pool_mut().add_addresses(
            start..start + size as u64,
            (Ticks::new(), Arc::new(owner)),
            bytes,
        );
    }

    /// Takes a site that was just found, and says what to map into its gap if it has one. `None` if the
    /// budget has no room for that.
    pub fn start_filling(
        &mut self,
        site: Site,
        request: Request,
        schedule: &mut Schedule,
    ) -> Option<(Filling, Option<ChunkPlan>)> {
        self.pool.pool_mut().take_ends(&site, request.bytes);
        let mut filling = Filling { site, request, filled: None, runs: vec![], new_bytes: 0 };
        let Some(gap) = site.gap else { return Some((filling, None)) };
        let plan = self.choose_chunks(&mut filling, gap, &schedule.timeline);
        if !self.begin_request(plan.new_bytes) {
            self.cancel_filling(filling, schedule);
            return None;
        }
        // The budget counts the moved chunks at their new addresses only.
        let bytes = plan.moved.iter().map(|chunk| chunk.bytes).sum::<usize>() + plan.new_bytes;
        let pool = self.pool.pool_mut();
        pool.take_whole(gap);
        filling.filled = Some(pool.narrow(gap, plan.start..plan.start + bytes as u64));
        filling.new_bytes = plan.new_bytes;
        Some((filling, Some(plan)))
    }

    /// Chooses chunks for at least what the site misses, and at most what its gap holds.
    fn choose_chunks<E>(
        &mut self,
        filling: &mut Filling,
        gap: Piece,
        timeline: &Timeline<E>,
    ) -> ChunkPlan {
        let (Site { missing, skipped, .. }, request) = (filling.site, filling.request);
        let floor = |bytes: usize| 1usize << bytes.clamp(GRANULE, MAX_CHUNK).ilog2();
        let (large, space) =
            (self.pool().is_large(request.whole), self.pool().bytes(gap) - skipped);
        let largest_chunk = if large { floor(self.limit / MIN_CHUNKS) } else { GRANULE };
        let (room, used, reserved) = (self.room(), self.used, self.reserved());
        let all_new = !request.is_last_resort
            && missing <= room
            && self.allowance.admits(request.bytes, missing, used, reserved);
        let (mut moved, mut moved_bytes) = (vec![], 0);
        if !all_new {
            // Two shelves are enough: before the last resort, all free memory has moved to the common one.
            let looks = if request.is_last_resort { usize::MAX } else { MAX_IDLE_LOOKS };
            for run in self.take_idle_runs(
                missing,
                large,
                &[shelf_of(request.stream), COMMON],
                looks,
                timeline,
            ) {
                let before = moved_bytes;
                for (_, Mapping { chunk, .. }) in &run.mappings {
                    if chunk.bytes <= largest_chunk && moved_bytes + chunk.bytes <= space {
                        moved_bytes += chunk.bytes;
                        moved.push(chunk.clone());
                    }
                }
                filling.runs.push((run, moved_bytes - before));
            }
        }
        if !filling.runs.is_empty() {
            self.allowance.note_move(request.bytes, used);
        }
        let exact = missing.saturating_sub(moved_bytes);
        let step = floor(request.whole / ROUNDING_DIVISOR).min(largest_chunk);
        let rounded = exact.next_multiple_of(step).min(space - moved_bytes);
        let new_bytes = if request.is_last_resort || rounded > room { exact } else { rounded };
        let (start, addresses) = (
            self.pool().address(gap) + skipped as u64,
            self.pool.pool_mut().payload(gap).1.clone(),
        );
        ChunkPlan { addresses, start, moved, new_bytes, largest_chunk }
    }

    /// Makes a piece of the request's size out of a site whose gap now has these mappings.
    pub fn finish_filling(
        &mut self,
        filling: Filling,
        mappings: Vec<(u64, Mapping)>,
        schedule: &mut Schedule,
    ) -> Found {
        let Filling { site, request, filled, runs, new_bytes } = filling;
        self.end_request(new_bytes);
        self.mappings.extend(mappings);
        filled.into_iter().for_each(|piece| self.pool.pool_mut().count_memory(piece, true));
        let mut unfinished = Ticks::new();
        for end in site.head.into_iter().chain(site.tail) {
            unfinished.extend(self.with_its_work(end, &schedule.timeline).1);
        }
        for (run, moved) in runs {
            unfinished.extend_from_slice(&run.unfinished);
            self.retire_run(run, moved, schedule);
        }
        keep_latest(&mut unfinished);
        let (pool, parts) =
            (self.pool.pool_mut(), [site.head, filled, site.tail].into_iter().flatten());
        let piece =
            parts.reduce(|first, second| pool.join(first, second)).expect("a site has a part");
        if let Some(rest) = pool.split(piece, request.bytes) {
            self.pool.give(rest, request.stream, unfinished.clone(), &schedule.timeline);
        }
        (piece, unfinished)
    }

    /// Returns a site to the pool, and the runs that were to move. But a run with a chunk that was of no
    /// use is retired, which makes room for chunks that are.
    pub fn cancel_filling(&mut self, filling: Filling, schedule: &mut Schedule) {
        self.end_request(filling.new_bytes);
        filling.filled.into_iter().for_each(|piece| self.pool.pool_mut().give(piece, GAPS, 0));
        for (run, moved) in filling.runs {
            if moved < self.pool().bytes(run.piece) {
                self.retire_run(run, 0, schedule);
            } else {
                self.mappings.extend(run.mappings);
                self.pool.put_back(run.piece);
            }
        }
        filling
            .site
            .head
            .into_iter()
            .chain(filling.site.tail)
            .for_each(|piece| self.pool.put_back(piece));
    }

    /// Whether too many moved chunks are still mapped at their old addresses too.
    pub fn has_much_stale(&self) -> bool {
        self.stale > MAX_STALE.min(self.limit / 4)
    }

    /// Whether idle driver allocations should go back before another is added.
    pub fn has_many_idle_blocks(&mut self) -> bool {
        self.pool.pool_mut().idle_bytes() > self.live().peak_bytes.max(MIN_KEPT_IDLE)
    }

    /// The size of the driver allocation to add for a request, if the device has that much.
    pub fn block_size(&self, bytes: usize) -> usize {
        // Buffers that fit the budget together must be able to come back from the host together.
        match self.settings.spill.is_some() && self.pool().is_large(bytes) {
            true => bytes,
            false => self.pool().block_size(bytes).min(self.room()).max(bytes),
        }
    }

    /// Adds a driver allocation of `size`, and takes its first `bytes`.
    pub fn add_block<E>(
        &mut self,
        (start, block): (u64, OwnedResource),
        size: usize,
        bytes: usize,
        timeline: &Timeline<E>,
    ) -> Found {
        (self.pool.add(start..start + size as u64, Arc::new(block), bytes, timeline), Ticks::new())
    }
}
