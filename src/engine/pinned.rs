//! Pinned host memory: allocating it, and waiting for the copies that use it.

use super::memory::pool::Piece;
use super::order::access::{Access, Key};
use super::order::registry::{Origin, Tag};
use super::order::schedule::OpenStream;
use super::order::timeline::{Tick, Ticks, keep_latest};
use super::state::{Engine, LockedState, State, unless_closed};
use super::waits::both;
use crate::backend::{is_over, wait_out};
use crate::driver::pages::PinnedPages;
use crate::host::crew::Crew;
use crate::types::handle::{ALIGNMENT, Span};
use crate::{Error, Result};

impl Engine {
    /// Returns memory that is all zero, and its start.
    pub fn allocate_pinned(&self, bytes: usize, tag: Tag, crew: &Crew) -> Result<(Span, *mut u8)> {
        let mut state = self.lock()?;
        let piece = (bytes > 0).then(|| self.find_pinned(&mut state, bytes, crew)).transpose()?;
        let ((span, start), is_dirty) = state.insert_pinned(piece, bytes, tag);
        drop(state);
        if is_dirty {
            // SAFETY: the piece has that many bytes, and its earlier copies are done.
            unsafe { start.write_bytes(0, bytes) };
        }
        Ok((span, start))
    }

    /// Like `allocate_pinned`, if the pool has the memory, which it does not clear. Does not block.
    pub fn take_pinned(&self, bytes: usize, tag: Tag) -> Result<Option<(Span, *mut u8)>> {
        let mut state = self.lock()?;
        let piece = if bytes == 0 { None } else { self.reuse_pinned(&mut state, bytes)? };
        Ok((bytes == 0 || piece.is_some()).then(|| state.insert_pinned(piece, bytes, tag).0))
    }

    /// The bytes of dropped pinned memory that wait for work on this stream.
    pub fn pinned_backlog(&self, stream: &OpenStream) -> Result<usize> {
        let State { memory, schedule, .. } = &mut *self.lock()?;
        let is_late =
            |tick: Tick| tick.stream == stream.index() && !schedule.timeline.is_done(tick);
        let pieces = memory.retired().pinned_behind(is_late);
        Ok(pieces.into_iter().map(|piece| memory.pinned().bytes(piece)).sum())
    }

    fn reuse_pinned(&self, state: &mut LockedState<'_>, bytes: usize) -> Result<Option<Piece>> {
        let rounded = bytes.next_multiple_of(ALIGNMENT);
        if let Some(piece) = state.memory.pinned().take(rounded) {
            return Ok(Some(piece));
        }
        self.release_ready(state)?;
        state.check_open().map(|()| state.memory.pinned().take(rounded))
    }

    fn find_pinned(&self, state: &mut LockedState<'_>, bytes: usize, crew: &Crew) -> Result<Piece> {
        let rounded = bytes.next_multiple_of(ALIGNMENT);
        if let Some(piece) = self.reuse_pinned(state, bytes)? {
            return Ok(piece);
        }
        let release_idle = |state: &mut LockedState<'_>| {
            state.memory.retire_idle_pinned();
            self.release_unless_captured(state)
        };
        let size = state.memory.pinned().block_size(rounded);
        if state.memory.pinned().has_too_much_idle() {
            release_idle(state)?;
        }
        let mut pages = state.unlocked(|| PinnedPages::new(&self.driver, size, crew));
        if matches!(pages, Err(Error::OutOfHostMemory { .. })) {
            release_idle(state)?;
            pages = state.unlocked(|| PinnedPages::new(&self.driver, size, crew));
        }
        unless_closed(state, pages).map(|pages| state.memory.pinned().add(pages, size, rounded))
    }

    /// Makes an entry for the caller's own memory, which it has pinned.
    pub fn register_pinned(&self, start: *mut u8, bytes: usize, tag: Tag) -> Result<Span> {
        Ok(self.lock()?.buffers.insert(start as u64, bytes, Origin::Pinned(None), tag).0)
    }

    /// Blocks until the host may read the span, or write it too. A fault is reported only if it may have
    /// cut short a copy into the span, and only once.
    pub fn wait_for_pinned(&self, span: &Span, write: bool) -> Result<()> {
        let mut state = self.lock_anyway()?;
        let (key, access) = state.look_at_pinned(span, write)?;
        let downloads = state.copies(key, &Access { write: false, ..access.clone() });
        let all = if write { state.copies(key, &access) } else { Ticks::new() };
        let arrived = self.wait_for_all(&mut state, &downloads);
        let left = self.wait_for_all(&mut state, &all);
        if self.driver.is_healthy() || !is_over(&arrived) || !is_over(&left) {
            return both(arrived, left);
        }
        state.buffers[key].usage.forget(&access);
        arrived
    }

    /// Whether the host can search the span for addresses now, and could find any. Elements that are not
    /// pointers can hold one only if some have been given out.
    pub fn may_search_pinned(&self, span: &Span, has_pointers: bool) -> Result<bool> {
        let mut state = self.lock()?;
        let key = state.buffers.resolve(span)?;
        Ok((has_pointers || !state.buffers.known_addresses()[0].is_empty())
            && state.copies(key, &Access { range: span.range(), write: false }).is_empty())
    }

    /// Frees an entry. The session's own pinned memory is retired until its copies are over. For memory from `pin`,
    /// which is the caller's, this waits for them.
    pub fn free_pinned(&self, span: &Span) -> Result<()> {
        let mut state = self.lock_anyway()?;
        let Ok(key) = state.buffers.resolve(span) else { return Ok(()) };
        if state.buffers[key].origin != Origin::Pinned(None) {
            return self.free_entries(&mut state, &[key]);
        }
        let copies = state.work_on(key);
        state.unregister(key);
        drop(state);
        wait_out(|| self.wait_for_all(&mut self.state.lock(), &copies))
    }
}

impl State {
    /// Makes the entry for a piece, or for no bytes. Also returns whether the piece has been used before.
    fn insert_pinned(
        &mut self,
        piece: Option<Piece>,
        bytes: usize,
        tag: Tag,
    ) -> ((Span, *mut u8), bool) {
        let (start, is_dirty) =
            piece.map_or((ALIGNMENT as u64, false), |piece| self.memory.pinned().describe(piece));
        let (span, _) = self.buffers.insert(start, bytes, Origin::Pinned(piece), tag);
        ((span, start as *mut u8), is_dirty)
    }

    /// Fails if a recording under way has a copy that conflicts with the host's use of the span.
    pub(super) fn look_at_pinned(&self, span: &Span, write: bool) -> Result<(Key, Access)> {
        let (key, access) = (self.buffers.resolve(span)?, Access { range: span.range(), write });
        if self.recorders.conflict_with(key, &access) {
            let remedy = "the copy runs only in a replay; look at the memory between replays";
            return Err(Error::unrecordable(
                "a look at pinned memory after recording a copy of it",
                remedy,
            ));
        }
        Ok((key, access))
    }

    /// The unfinished copies that conflict with an access.
    pub(super) fn copies(&mut self, key: Key, access: &Access) -> Ticks {
        let mut ticks = Ticks::new();
        self.buffers[key].usage.hazards(access, &self.schedule.timeline, |tick| ticks.push(tick));
        keep_latest(&mut ticks);
        ticks
    }
}
