//! Ends the links that keep memory for nothing, by reading the tables.
//!
//! A link keeps a freed buffer's memory until its slot is overwritten or its table is freed. A link that a
//! kernel only may have made keeps a buffer from being spilled. When either stands in the way, each such
//! table is read, which waits for its work. A link whose address is not there ends. An address of a freed
//! buffer is spoiled: changed into one that no memory has, so a kernel that follows it faults, and any
//! other runs on. A word that could also be a number, or the end of a live buffer, keeps its link instead,
//! unless a call would fail for that.

use super::claim::Claim;
use super::memory::spiller::Residence;
use super::order::access::Key;
use super::order::registry::{Life, Origin};
use super::order::schedule::OpenStream;
use super::state::{Engine, LockedState, State};
use super::turn::Turn;
use crate::backend::Op;
use crate::types::flow::Holds;
use crate::types::handle::Span;
use crate::types::pointer::LIKELY_ADDRESSES;
use crate::{Error, Result};
use std::collections::HashSet;
use std::ops::{Range, RangeInclusive};

/// An allocation settles first if tables have kept this many more freed bytes.
pub(super) const MAX_KEPT_BY_TABLES: usize = 256 << 20;
/// No device and no host has memory at an address with this bit.
const INVALID: u64 = 1 << 62;
const PIECE: usize = 1 << 20;

/// Why tables are read.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Need {
    /// To get back freed memory, where that is sure to harm nobody.
    Tidiness,
    /// A call fails without that memory.
    Room,
    /// It also needs live buffers spilled.
    Spilling,
}

struct Target {
    key: Key,
    addresses: Range<u64>,
    is_freed: bool,
    /// The start of a live buffer whose address is known, and which ends where this one starts.
    follows: Option<u64>,
}

/// The reading of one table.
struct Search {
    /// In the order of their addresses.
    targets: Vec<Target>,
    /// The table's own addresses.
    own: RangeInclusive<u64>,
    is_urgent: bool,
    has_pointers: bool,
    /// Whether its elements have room for both ends of a range.
    has_pairs: bool,
    found: HashSet<Key>,
    /// Whether it may point to memory from a kernel's `malloc`, where the host can't read on.
    leads_elsewhere: bool,
}

impl Search {
    /// Notes the targets whose links must stay, and spoils the addresses of the other freed ones. Returns
    /// whether that changed any.
    fn scan(&mut self, bytes: &mut [u8]) -> bool {
        let (mut has_changed, mut last) = (false, 0);
        for slot in bytes.as_chunks_mut().0 {
            let word = u64::from_ne_bytes(*slot);
            let previous = std::mem::replace(&mut last, word);
            let started = self.targets.partition_point(|target| target.addresses.start <= word);
            let near = &self.targets[started.saturating_sub(2)..started];
            self.leads_elsewhere |= LIKELY_ADDRESSES.contains(&word)
                && word.is_multiple_of(16)
                && !self.own.contains(&word)
                && near.iter().all(|target| target.addresses.end < word);
            for target in near.iter().filter(|target| word <= target.addresses.end) {
                let ends = target.follows.filter(|_| word == target.addresses.start);
                let closes_range = |start| self.has_pairs || start < previous && previous < word;
                if target.is_freed && word == target.addresses.end {
                    continue;
                } else if !target.is_freed
                    || !self.is_urgent && (ends.is_some() || !self.has_pointers)
                {
                    self.found.insert(target.key);
                } else if !ends.is_some_and(closes_range) {
                    (*slot, has_changed) = ((word | INVALID).to_ne_bytes(), true);
                }
            }
        }
        has_changed
    }
}

impl Engine {
    /// Settles each table that keeps a freed buffer or, for `Need::Spilling`, one that could be spilled.
    /// Returns whether any link has ended.
    pub(super) fn settle_tables(
        &self,
        state: &mut LockedState<'_>,
        stream: &OpenStream,
        need: Need,
    ) -> Result<bool> {
        let for_spilling = need == Need::Spilling;
        if !for_spilling && state.kept_by_tables == 0
            || state.unlocked(|| stream.queue().capture())?.is_some()
        {
            return Ok(false);
        }
        let is_in_the_way = |key| {
            state.buffers.entry(key).is_some_and(|entry| entry.life == Life::Freed)
                || for_spilling && state.spiller.residence(key) == Some(Residence::Movable)
        };
        let tables = state.buffers.entries().map(|(key, _)| key).filter(|&key| {
            Some(key) != state.buffers.anywhere && state.buffers.targets(key).any(is_in_the_way)
        });
        let mut has_ended = false;
        for table in tables.collect::<Vec<_>>() {
            has_ended |= self.settle(state, stream, table, need)?;
        }
        state.newly_kept = 0;
        self.release_unleased(state).map(|()| has_ended)
    }

    /// Gives back the error of a call that found no room, unless settling makes another try worth while.
    pub(super) fn settle_for_spilling(
        &self,
        state: &mut LockedState<'_>,
        error: Error,
    ) -> Result<()> {
        let may_help = error.is_out_of_memory()
            && self.settle_tables(state, &self.spill_streams().out, Need::Spilling)?;
        if may_help { Ok(()) } else { Err(error) }
    }

    /// Before the host reads a table, keeps in place for good the buffers whose addresses a kernel has put there.
    pub fn settle_before_download(&self, stream: &OpenStream, span: &Span) -> Result<()> {
        let mut state = self.lock()?;
        let table = state.buffers.resolve(span)?;
        let can_move = |key| state.spiller.residence(key) == Some(Residence::Movable);
        if state.buffers.has_unplaced_links(table) && state.buffers.targets(table).any(can_move) {
            self.settle(&mut state, stream, table, Need::Tidiness)?;
            let State { buffers, spiller, .. } = &mut *state;
            for key in buffers.targets(table) {
                if spiller.residence(key) == Some(Residence::Movable) {
                    spiller.set_residence(key, Residence::Fixed);
                }
            }
        }
        Ok(())
    }

    fn settle(
        &self,
        state: &mut LockedState<'_>,
        stream: &OpenStream,
        table: Key,
        need: Need,
    ) -> Result<bool> {
        if state.buffers.entry(table).is_none() || state.claims.involve(table) {
            return Ok(false);
        }
        let mut turn = Turn::new(self);
        let outcome = turn
            .take(state, stream.index(), false, |uses| Ok(uses.last_use_of_entry(table, true)))
            .and_then(|_| {
                turn.reserve(state, false);
                self.settle_reserved(state, stream, table, need)
            });
        turn.give_up(state);
        outcome
    }

    fn settle_reserved(
        &self,
        state: &mut LockedState<'_>,
        stream: &OpenStream,
        table: Key,
        need: Need,
    ) -> Result<bool> {
        let State { buffers, .. } = &**state;
        let describe = |key| {
            let entry = buffers.entry(key).filter(|entry| entry.has_link_lease())?;
            let start = entry.address;
            let before = buffers.find(start.saturating_sub(1)..start).map(|key| &buffers[key]);
            Some(Target {
                key,
                addresses: start..start + entry.bytes as u64,
                is_freed: entry.life == Life::Freed,
                follows: before
                    .filter(|before| before.is_address_known)
                    .map(|before| before.address),
            })
        };
        let (span, address, origin) =
            (buffers.whole(table), buffers[table].address, buffers[table].origin);
        let mut search = Search {
            own: address..=address + span.bytes as u64,
            targets: buffers.targets(table).filter_map(describe).collect(),
            is_urgent: need >= Need::Room,
            has_pointers: buffers[table].holds() == Holds::Surely,
            has_pairs: (buffers[table].tag.element)().1 > 8,
            found: [].into(),
            leads_elsewhere: false,
        };
        search.targets.sort_unstable_by_key(|target| target.addresses.start);
        match origin {
            // The host can't read the heap, for which a module's entry stands.
            Origin::Module | Origin::Foreign | Origin::Pinned(_) => search.leads_elsewhere = true,
            Origin::Spilled => {
                let mut scan = |part: Range<usize>, start| {
                    // SAFETY: the visit has these bytes to itself.
                    search.scan(unsafe { std::slice::from_raw_parts_mut(start, part.len()) });
                };
                if !state.unlocked(|| self.visit_spilled(&span, true, &mut scan))? {
                    return Ok(false);
                }
            }
            _ => {
                let declare =
                    |uses: &mut super::Uses<'_>| Ok(_ = uses.last_use_of_entry(table, true));
                let addresses = address..address + span.bytes as u64;
                self.with_claim(state, stream, true, declare, |claim, state| {
                    state.unlocked(|| scan_device(claim, addresses, &mut search))
                })?;
            }
        }
        // A graph or a borrower may yet store what is not there now.
        let is_in_use =
            |key| state.buffers.entry(key).is_some_and(|entry| entry.has_other_leases());
        let may_be_elsewhere = |target: &Target| search.leads_elsewhere && !target.is_freed;
        let is_needless = |target: &&Target| {
            !search.found.contains(&target.key)
                && !is_in_use(target.key)
                && !may_be_elsewhere(target)
        };
        let ended: HashSet<_> =
            search.targets.iter().filter(is_needless).map(|target| target.key).collect();
        let State { buffers, schedule, .. } = &mut **state;
        buffers.retain_targets(table, |key| !ended.contains(&key), &schedule.timeline);
        state.count_link_leases();
        Ok(!ended.is_empty())
    }
}

fn scan_device(claim: &mut Claim<'_>, addresses: Range<u64>, search: &mut Search) -> Result<()> {
    for at in addresses.clone().step_by(PIECE) {
        let mut piece = vec![0; PIECE.min((addresses.end - at) as usize)];
        let bytes = piece.len();
        // SAFETY: the claim writes these addresses, and each copy is over before the piece is used or dropped.
        unsafe {
            claim
                .queue(Op::Download { to: piece.as_mut_ptr(), from: at, bytes })
                .and(claim.drain())?;
            if search.scan(&mut piece) {
                claim.queue(Op::Upload { to: at, from: piece.as_ptr(), bytes, pinned: false })?;
            }
        }
    }
    Ok(())
}
