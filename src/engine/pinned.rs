//! Pinned host memory: allocating it, and waiting for the copies that use it.

use super::growth::unless_closed;
use super::state::{Engine, LockedState, State};
use super::waits::both;
use crate::backend::{is_over, wait_out};
use crate::driver::pages::PinnedPages;
use crate::host::crew::Crew;
use crate::tracking::access::{Access, Key};
use crate::tracking::pool::{COMMON, Piece};
use crate::tracking::registry::{Origin, Tag};
use crate::tracking::timeline::{Ticks, keep_latest};
use crate::types::buffer::ALIGNMENT;
use crate::{Error, Result};

/// Pinned memory can't be paged out, so idle blocks make way for a new one if they hold more than was
/// ever in use and this much. Until then they stay, since unpinning waits for every running kernel,
/// and a program that takes turns with sizes would pin each anew.
const MIN_KEPT_IDLE: usize = 256 << 20;

impl Engine {
    /// Returns the entry and its start.
    pub fn allocate_pinned(&self, bytes: usize, crew: &Crew) -> Result<(Key, *mut u8)> {
        let mut state = self.lock()?;
        let piece = (bytes > 0).then(|| self.find_pinned(&mut state, bytes, crew)).transpose()?;
        let memory = &mut state.memory;
        memory.pinned_used += piece.map_or(0, |piece| memory.pinned.bytes(piece));
        memory.pinned_peak = memory.pinned_peak.max(memory.pinned_used);
        let start = piece.map_or(ALIGNMENT as u64, |piece| state.memory.pinned.address(piece));
        let (_, key) = state.buffers.insert(start, bytes, Origin::Pinned(piece), Tag::BYTES);
        Ok((key, start as *mut u8))
    }

    fn find_pinned(&self, state: &mut LockedState<'_>, bytes: usize, crew: &Crew) -> Result<Piece> {
        let rounded = bytes.next_multiple_of(ALIGNMENT);
        if let Some(piece) = state.memory.pinned.take(rounded, COMMON) {
            return Ok(piece);
        }
        let memory = &mut state.memory;
        let size = memory.pinned.block_size(rounded);
        if memory.pinned.idle_bytes() > memory.pinned_peak + MIN_KEPT_IDLE {
            self.release_idle_pinned(state)?;
        }
        let mut pages = state.unlocked(|| PinnedPages::new(&self.driver, size, crew));
        if matches!(pages, Err(Error::OutOfHostMemory { .. })) {
            self.release_idle_pinned(state)?;
            pages = state.unlocked(|| PinnedPages::new(&self.driver, size, crew));
        }
        let pages = unless_closed(state, pages)?;
        let start = pages.start() as u64;
        Ok(state.memory.pinned.add(start..start + size as u64, pages, rounded, COMMON))
    }

    fn release_idle_pinned(&self, state: &mut LockedState<'_>) -> Result<()> {
        let State { memory, schedule, .. } = &mut **state;
        memory.retire_idle_pinned_blocks(&schedule.timeline);
        self.release_unless_captured(state)
    }

    /// Makes an entry for the caller's own memory, which it has pinned.
    pub fn register_pinned(&self, start: *mut u8, bytes: usize) -> Result<Key> {
        Ok(self.lock()?.buffers.insert(start as u64, bytes, Origin::Pinned(None), Tag::BYTES).1)
    }

    /// Blocks until no copy conflicts with `access`. A fault is reported only if it may have cut
    /// short a copy into the range, and only once.
    pub fn settle(&self, key: Key, access: &Access) -> Result<()> {
        let mut state = self.lock_anyway()?;
        state.refuse_recorded_look(key, access)?;
        let downloads = state.copies(key, &Access { write: false, ..access.clone() });
        let all = if access.write { state.copies(key, access) } else { Ticks::new() };
        let arrived = self.wait_for_all(&mut state, &downloads);
        let left = self.wait_for_all(&mut state, &all);
        if self.driver.is_healthy() || !is_over(&arrived) || !is_over(&left) {
            return both(arrived, left);
        }
        state.buffers[key].usage.forget(access);
        arrived
    }

    /// Waits for an entry's copies, and removes it. If they can't be waited for, the session keeps
    /// memory that is its own, and goes on trying for memory that is the caller's.
    pub fn free_pinned(&self, key: Key) -> Result<()> {
        let mut state = self.lock_anyway()?;
        let Some(entry) = state.buffers.entry(key) else { return Ok(()) };
        let (origin, everything) = (entry.origin, Access { range: 0..entry.bytes, write: true });
        let copies = state.copies(key, &everything);
        state.buffers.remove(key);
        let Origin::Pinned(Some(piece)) = origin else {
            drop(state);
            return wait_out(|| self.wait_for_all(&mut self.state.lock(), &copies));
        };
        let waited = self.wait_for_all(&mut state, &copies);
        match is_over(&waited) {
            true => state.memory.give_pinned(piece),
            false => state.memory.unfinished_pinned.push((piece, copies)),
        }
        let over_cap =
            self.settings.max_idle.is_some_and(|cap| state.memory.pinned.idle_bytes() > cap);
        if state.closed || over_cap {
            waited.and(self.release_idle_pinned(&mut state))
        } else {
            waited
        }
    }
}

impl State {
    pub(super) fn copies(&mut self, key: Key, access: &Access) -> Ticks {
        let mut ticks = Ticks::new();
        self.buffers[key].usage.hazards(access, &self.schedule.timeline, |tick| ticks.push(tick));
        keep_latest(&mut ticks);
        ticks
    }
}
