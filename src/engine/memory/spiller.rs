//! In a session that spills: which buffer was used longest ago, and which have a copy on the host.
//!
//! A buffer keeps its copy when it comes back, so that it can leave again for nothing if it was only
//! read, and without a new allocation if it was written. Such spare copies are dropped when the
//! host's budget is needed. A copy may lie in several pieces, so that all of that budget can be used.

use super::pool::{Block, COMMON, Piece, Pool};
use crate::driver::pages::PinnedPages;
use crate::engine::order::access::Key;
use crate::types::handle::{ALIGNMENT, GRANULE};
use slotmap::SecondaryMap;
use std::collections::{BTreeMap, BTreeSet};

/// Where a buffer is, and whether it may leave the device.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Residence {
    /// On the device, until room is needed.
    Movable,
    /// On the host.
    Spilled,
    /// The caller keeps it resident.
    Kept,
    /// On the device for good, since its address has been given out or stored.
    Fixed,
}

pub(crate) struct Tracked {
    bytes: usize,
    /// The bytes that the buffer takes of the device's budget, or its copy of the host's.
    pub footprint: usize,
    pub residence: Residence,
    last_use: u64,
    /// How many leases keep it at its address.
    leases: usize,
    /// The pieces of its copy on the host. Empty if it has no copy.
    copy: Vec<Piece>,
    /// Whether the copy has the buffer's present contents.
    pub is_clean: bool,
    /// The tick count of the last upload from the copy.
    last_upload: u64,
}

#[derive(Default, Clone, Copy)]
pub(crate) struct Totals {
    pub spilled_buffers: usize,
    pub spilled_bytes: usize,
    pub copied_out: u64,
    pub copied_back: u64,
    /// The footprints of the spilled buffers, of all copies, and of the kept and fixed buffers.
    pub spilled: usize,
    pub copies: usize,
    pub staying: usize,
}

#[derive(Default)]
pub(crate) struct Spiller {
    tracked: SecondaryMap<Key, Tracked>,
    /// The movable buffers that have no lease, by their last use.
    by_use: BTreeMap<u64, Key>,
    /// The movable buffers with a copy, the outdated ones first.
    spare_copies: BTreeSet<(bool, Key)>,
    clock: u64,
    /// A free piece's stamp is the tick count of the last upload from it.
    host: Pool<PinnedPages>,
    host_budget: usize,
    totals: Totals,
}

impl Tracked {
    pub fn has_copy(&self) -> bool {
        !self.copy.is_empty()
    }

    pub fn is_leased(&self) -> bool {
        self.leases > 0
    }
}

impl Spiller {
    pub fn new(host_budget: usize) -> Self {
        Self {
            host_budget: host_budget.min(isize::MAX as usize).next_multiple_of(ALIGNMENT),
            ..Self::default()
        }
    }

    pub fn totals(&self) -> Totals {
        self.totals
    }

    pub fn host_budget(&self) -> usize {
        self.host_budget
    }

    pub fn reserved_host_bytes(&self) -> usize {
        self.host.reserved()
    }

    pub fn idle_host_bytes(&mut self) -> usize {
        self.host.idle_bytes()
    }

    pub fn remove_idle_host_blocks(&mut self) -> Vec<Block<PinnedPages>> {
        self.host.remove_idle()
    }

    /// Takes some or all of `bytes` for a copy, and returns that piece with its size. If the host's pool
    /// should grow instead, which it may to `overdraft` past the budget, it returns the size to add.
    pub fn take_host_piece(
        &mut self,
        bytes: usize,
        overdraft: usize,
    ) -> Result<(Piece, usize), usize> {
        let room = (self.host_budget + overdraft).saturating_sub(self.host.reserved());
        let least = if room < bytes { 0 } else { bytes.min(GRANULE) };
        let piece =
            self.host.take(bytes, COMMON).or_else(|| self.host.take_part(bytes, least, COMMON));
        piece
            .map(|piece| (piece, self.host.bytes(piece)))
            .ok_or_else(|| self.host.block_size(bytes).min(room).max(bytes))
    }

    /// Adds a block of `size`, and takes its first `bytes`.
    pub fn add_host_block(&mut self, pages: PinnedPages, size: usize, bytes: usize) -> Piece {
        let start = pages.start() as u64;
        self.host.add(start..start + size as u64, pages, bytes, COMMON)
    }

    pub fn put_back_host_pieces(&mut self, pieces: Vec<Piece>) {
        pieces.into_iter().for_each(|piece| self.host.put_back(piece));
    }

    /// Notes a lease that keeps a buffer at its address, or the end of one.
    pub fn count_lease(&mut self, key: Key, begins: bool) {
        if self.tracked.contains_key(key) {
            self.change(key, |tracked| {
                tracked.leases = if begins { tracked.leases + 1 } else { tracked.leases - 1 }
            });
        }
    }

    /// `None` for memory that never moves and is not counted: empty, foreign, pinned or a variable.
    pub fn get(&self, key: Key) -> Option<&Tracked> {
        self.tracked.get(key)
    }

    pub fn residence(&self, key: Key) -> Option<Residence> {
        self.get(key).map(|tracked| tracked.residence)
    }

    pub fn least_recently_used(&self) -> impl Iterator<Item = (Key, &Tracked)> {
        self.by_use.values().map(|&key| (key, &self.tracked[key]))
    }

    pub fn add(&mut self, key: Key, bytes: usize, footprint: usize) {
        let residence = Residence::Movable;
        let tracked = Tracked {
            bytes,
            footprint,
            residence,
            last_use: 0,
            leases: 0,
            copy: vec![],
            is_clean: false,
            last_upload: 0,
        };
        self.tracked.insert(key, tracked);
        self.list(key, true);
    }

    pub fn remove(&mut self, key: Key) {
        if self.tracked.contains_key(key) {
            self.drop_copy(key);
            self.list(key, false);
            self.tracked.remove(key);
        }
    }

    /// Enters a buffer in the lists and totals of its residence, as the last used, or takes it out.
    fn list(&mut self, key: Key, enters: bool) {
        let count = |total: &mut usize, part: usize| {
            *total = if enters { *total + part } else { *total - part }
        };
        let tracked = &mut self.tracked[key];
        match tracked.residence {
            Residence::Movable if enters => {
                self.clock += 1;
                tracked.last_use = self.clock;
                self.by_use.extend((tracked.leases == 0).then_some((self.clock, key)));
                self.spare_copies
                    .extend((!tracked.copy.is_empty()).then_some((tracked.is_clean, key)));
            }
            Residence::Movable => {
                self.by_use.remove(&tracked.last_use);
                self.spare_copies.remove(&(tracked.is_clean, key));
            }
            Residence::Spilled => {
                count(&mut self.totals.spilled_buffers, 1);
                count(&mut self.totals.spilled_bytes, tracked.bytes);
                count(&mut self.totals.spilled, tracked.footprint);
            }
            Residence::Kept | Residence::Fixed => {
                count(&mut self.totals.staying, tracked.footprint)
            }
        }
    }

    fn change(&mut self, key: Key, change: impl FnOnce(&mut Tracked)) {
        self.list(key, false);
        change(&mut self.tracked[key]);
        self.list(key, true);
    }

    pub fn note_use(&mut self, key: Key, write: bool) {
        if self.residence(key) == Some(Residence::Movable) {
            self.change(key, |tracked| tracked.is_clean &= !write);
        }
    }

    /// Changes a resident buffer's residence. A kept or fixed one may be written unseen, so its copy is
    /// dropped.
    pub fn set_residence(&mut self, key: Key, residence: Residence) {
        if self.residence(key).is_some_and(|old| old != Residence::Fixed && old != residence) {
            self.drop_copy(key);
            self.change(key, |tracked| tracked.residence = residence);
        }
    }

    /// `copied` says whether its copy was just written.
    pub fn note_spilled(&mut self, key: Key, copied: bool) {
        self.totals.copied_out += if copied { self.tracked[key].bytes as u64 } else { 0 };
        self.change(key, |tracked| {
            (tracked.residence, tracked.is_clean) = (Residence::Spilled, true)
        });
    }

    pub fn note_upload(&mut self, key: Key, count: u64) {
        self.tracked[key].last_upload = count;
    }

    pub fn note_back(&mut self, key: Key) {
        self.totals.copied_back += self.tracked[key].bytes as u64;
        self.change(key, |tracked| tracked.residence = Residence::Movable);
    }

    /// Gives a buffer a copy that holds nothing yet, of pieces that were just taken.
    pub fn set_copy(&mut self, key: Key, copy: Vec<Piece>) {
        let last_upload =
            copy.iter().map(|&piece| self.host.taken_from(piece).1).max().unwrap_or(0);
        let tracked = &mut self.tracked[key];
        self.totals.copies += tracked.footprint;
        (tracked.copy, tracked.last_upload) = (copy, last_upload);
        self.spare_copies.insert((false, key));
    }

    pub fn last_upload(&self, key: Key) -> u64 {
        self.tracked[key].last_upload
    }

    fn drop_copy(&mut self, key: Key) {
        let tracked = &mut self.tracked[key];
        self.spare_copies.remove(&(std::mem::take(&mut tracked.is_clean), key));
        self.totals.copies -= if tracked.copy.is_empty() { 0 } else { tracked.footprint };
        tracked.copy.drain(..).for_each(|piece| self.host.give(piece, COMMON, tracked.last_upload));
    }

    /// Drops spare copies until all copies take at most `bytes`, or none is left. A copy that the mover
    /// is filling counts as spare, so while there is a mover, no other thread may call this.
    pub fn drop_spare_copies(&mut self, bytes: usize) {
        while let Some(&(_, key)) = self.spare_copies.first().filter(|_| self.totals.copies > bytes)
        {
            self.drop_copy(key);
        }
    }

    /// Each part of a buffer's copy: its offset, its host address and its size, `bytes` in all.
    pub fn parts(&self, key: Key, bytes: usize) -> Vec<(usize, usize, usize)> {
        let mut end = 0;
        let part = |&piece: &Piece| {
            let (offset, size) = (end, self.host.bytes(piece).min(bytes - end));
            end += size;
            (offset, self.host.address(piece) as usize, size)
        };
        self.tracked[key].copy.iter().map(part).collect()
    }
}
