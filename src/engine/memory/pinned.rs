//! The pool of pinned host memory.

use super::pool::{COMMON, Piece, Pool};
use super::retired::{Retired, What, When};
use crate::driver::pages::PinnedPages;
use crate::engine::order::timeline::Ticks;

/// Pinned memory can't be paged out, so idle blocks are released before a new one is pinned if they
/// hold more than the peak use plus this much. Until then they stay, since unpinning waits for every
/// running kernel, and a program that alternates between sizes would pin each anew.
const MIN_KEPT_IDLE: usize = 256 << 20;
/// The stamp of a free piece that may hold an earlier user's bytes. New pages are zero.
const DIRTY: u64 = 1;

#[derive(Default)]
pub(crate) struct PinnedPool {
    pool: Pool<PinnedPages>,
    used: usize,
    peak: usize,
}

impl PinnedPool {
    pub fn reserved(&self) -> usize {
        self.pool.reserved()
    }

    pub fn idle(&mut self) -> usize {
        self.pool.idle_bytes()
    }

    pub fn has_too_much_idle(&mut self) -> bool {
        self.idle() > self.peak + MIN_KEPT_IDLE
    }

    /// The size of the block to `add` when `take` fails.
    pub fn block_size(&self, bytes: usize) -> usize {
        self.pool.block_size(bytes)
    }

    pub fn take(&mut self, bytes: usize) -> Option<Piece> {
        self.pool.take(bytes, COMMON).inspect(|_| self.count(bytes))
    }

    /// Adds a block of `size` bytes, and takes its first `bytes`.
    pub fn add(&mut self, pages: PinnedPages, size: usize, bytes: usize) -> Piece {
        let start = pages.start() as u64;
        self.count(bytes);
        self.pool.add(start..start + size as u64, pages, bytes, COMMON)
    }

    fn count(&mut self, bytes: usize) {
        self.used += bytes;
        self.peak = self.peak.max(self.used);
    }

    /// The address of a piece that was just taken, and whether it must be cleared.
    pub fn describe(&self, piece: Piece) -> (u64, bool) {
        (self.pool.address(piece), self.pool.taken_from(piece).1 == DIRTY)
    }

    pub fn bytes(&self, piece: Piece) -> usize {
        self.pool.bytes(piece)
    }

    pub fn retire(piece: Piece, work: Ticks) -> Retired {
        Retired { what: What::Pinned(piece), when: When::InPassing, work, device_bytes: 0 }
    }

    pub(super) fn give(&mut self, piece: Piece) {
        self.used -= self.pool.bytes(piece);
        self.pool.give(piece, COMMON, DIRTY);
    }

    /// Takes out the blocks that are wholly idle.
    pub(super) fn remove_idle(&mut self) -> impl Iterator<Item = Retired> + use<> {
        self.pool
            .remove_idle()
            .into_iter()
            .map(|block| Retired::resource(block, When::AfterAllStreams, Ticks::new()))
    }

    pub fn forget_peak(&mut self) {
        self.peak = self.used;
    }
}
