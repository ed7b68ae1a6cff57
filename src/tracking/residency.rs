//! In a session that spills: which buffer was used longest ago, and which have a copy on the host.
//!
//! A buffer keeps its copy when it comes back, so that it can leave again for nothing if it was only
//! read, and without a new allocation if it was written. Such spare copies are dropped when the
//! host's budget is needed. A copy may lie in several pieces, so that all of that budget can be used.

use super::access::Key;
use super::pool::{COMMON, Piece, Pool};
use slotmap::SecondaryMap;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Standing {
    Movable,
    Spilled,
    /// The caller keeps it resident.
    Kept,
    /// Its address has left the session.
    Fixed,
}

pub(crate) struct Tracked {
    bytes: usize,
    /// What it takes of either budget.
    pub footprint: usize,
    pub standing: Standing,
    last_use: u64,
    /// Empty if it has none.
    pub copy: Vec<Piece>,
    /// Whether the copy has its present contents.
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

/// `B` is what the user keeps for each block of host memory.
pub(crate) struct Residency<B> {
    tracked: SecondaryMap<Key, Tracked>,
    /// The movable buffers.
    by_use: BTreeMap<u64, Key>,
    /// The movable buffers with a copy, the outdated ones first.
    spare_copies: BTreeSet<(bool, Key)>,
    clock: u64,
    /// A free piece's stamp is the tick count of the last upload from it.
    pub host: Pool<B>,
    pub totals: Totals,
    /// Whether a thread is moving buffers.
    pub has_mover: bool,
    /// What that thread has spilled so far.
    pub just_spilled: Vec<Key>,
}

impl<B> Default for Residency<B> {
    fn default() -> Self {
        Self {
            tracked: SecondaryMap::new(),
            by_use: BTreeMap::new(),
            spare_copies: BTreeSet::new(),
            clock: 0,
            host: Pool::default(),
            totals: Totals::default(),
            has_mover: false,
            just_spilled: vec![],
        }
    }
}

impl<B> Residency<B> {
    /// `None` for memory that never moves and is not counted: empty, foreign, pinned or a variable.
    pub fn get(&self, key: Key) -> Option<&Tracked> {
        self.tracked.get(key)
    }

    pub fn standing(&self, key: Key) -> Option<Standing> {
        self.get(key).map(|tracked| tracked.standing)
    }

    pub fn least_recently_used(&self) -> impl Iterator<Item = (Key, &Tracked)> {
        self.by_use.values().map(|&key| (key, &self.tracked[key]))
    }

    pub fn add(&mut self, key: Key, bytes: usize, footprint: usize) {
        let standing = Standing::Movable;
        let tracked = Tracked {
            bytes,
            footprint,
            standing,
            last_use: 0,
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

    /// Enters a buffer in the lists and totals of its standing, as the last used, or takes it out.
    fn list(&mut self, key: Key, enters: bool) {
        let count = |total: &mut usize, part: usize| {
            *total = if enters { *total + part } else { *total - part }
        };
        let tracked = &mut self.tracked[key];
        match tracked.standing {
            Standing::Movable if enters => {
                self.clock += 1;
                tracked.last_use = self.clock;
                self.by_use.insert(self.clock, key);
                self.spare_copies
                    .extend((!tracked.copy.is_empty()).then_some((tracked.is_clean, key)));
            }
            Standing::Movable => {
                self.by_use.remove(&tracked.last_use);
                self.spare_copies.remove(&(tracked.is_clean, key));
            }
            Standing::Spilled => {
                count(&mut self.totals.spilled_buffers, 1);
                count(&mut self.totals.spilled_bytes, tracked.bytes);
                count(&mut self.totals.spilled, tracked.footprint);
            }
            Standing::Kept | Standing::Fixed => count(&mut self.totals.staying, tracked.footprint),
        }
    }

    fn change(&mut self, key: Key, change: impl FnOnce(&mut Tracked)) {
        self.list(key, false);
        change(&mut self.tracked[key]);
        self.list(key, true);
    }

    pub fn note_use(&mut self, key: Key, write: bool) {
        if self.standing(key) == Some(Standing::Movable) {
            self.change(key, |tracked| tracked.is_clean &= !write);
        }
    }

    /// For a resident buffer. One that stays may be written unseen, so it loses its copy.
    pub fn set_standing(&mut self, key: Key, standing: Standing) {
        if self.standing(key).is_some_and(|old| old != Standing::Fixed && old != standing) {
            self.drop_copy(key);
            self.change(key, |tracked| tracked.standing = standing);
        }
    }

    /// `copied` says whether its copy was just written.
    pub fn note_spilled(&mut self, key: Key, copied: bool) {
        self.totals.copied_out += if copied { self.tracked[key].bytes as u64 } else { 0 };
        self.change(key, |tracked| {
            (tracked.standing, tracked.is_clean) = (Standing::Spilled, true)
        });
    }

    pub fn note_upload(&mut self, key: Key, count: u64) {
        self.tracked[key].last_upload = count;
    }

    pub fn note_back(&mut self, key: Key) {
        self.totals.copied_back += self.tracked[key].bytes as u64;
        self.change(key, |tracked| tracked.standing = Standing::Movable);
    }

    /// Gives a buffer a copy that holds nothing yet, and that the upload of this count may still read.
    pub fn set_copy(&mut self, key: Key, copy: Vec<Piece>, last_upload: u64) {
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

    /// Drops spare copies until all copies take at most `bytes`, or none is left. The mover's copies
    /// are among them, so only the mover may call it while there is one.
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
