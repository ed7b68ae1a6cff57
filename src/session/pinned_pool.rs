//! Page-locked host memory: making it, and reusing it.
//!
//! The driver pins touched huge pages several times faster than it allocates pinned memory itself.

use super::state::Core;
use crate::backend::Resource;
use crate::driver::{Driver, Owned};
use crate::host::crew::Crew;
use crate::host::pages::{self, Pages};
use crate::tracking::pool::{Block, Piece, Pool};
use crate::tracking::usage::{Access, Usage};
use crate::types::buffer::ALIGNMENT;
use crate::{Error, Result};
use slotmap::SlotMap;
use std::sync::Arc;

slotmap::new_key_type! {
    pub(super) struct PinKey;
}

pub(super) struct PinnedPages {
    /// Dropped first.
    _pin: Owned,
    pages: Pages,
}

impl PinnedPages {
    /// The caller drops it only when no queued work uses it.
    pub fn new(driver: &Arc<Driver>, bytes: usize, crew: &Crew) -> Result<Self> {
        let mut pages = Pages::new(bytes)?;
        pages.touch(crew);
        // SAFETY: the pages are unmapped after the pin is released.
        Ok(Self { _pin: unsafe { pin(driver, pages.start(), bytes) }?, pages })
    }

    pub fn start(&self) -> *mut u8 {
        self.pages.start()
    }
}

/// # Safety
/// The range stays mapped while the pin lives, and no queued work uses it when the pin is dropped.
pub(super) unsafe fn pin(driver: &Arc<Driver>, start: *mut u8, bytes: usize) -> Result<Owned> {
    // SAFETY: the caller's promise.
    unsafe {
        driver.call(|backend| backend.pin(start, bytes))?;
        Ok(Owned::new(driver, Resource::Pin(start as usize)))
    }
}

#[derive(Default)]
pub(super) struct PinnedMemory {
    pool: Pool<PinnedPages>,
    /// Each live region's copies, and its piece unless it is empty or the caller's own.
    regions: SlotMap<PinKey, (Usage, Option<Piece>)>,
}

impl PinnedMemory {
    pub fn reserved(&self) -> usize {
        self.pool.reserved()
    }

    pub fn remove_idle(&mut self) -> Vec<Block<PinnedPages>> {
        self.pool.remove_idle()
    }

    pub fn usage(&mut self, key: PinKey) -> &mut Usage {
        &mut self.regions[key].0
    }

    pub fn register(&mut self, piece: Option<Piece>) -> PinKey {
        self.regions.insert((Usage::default(), piece))
    }

    fn register_piece(&mut self, piece: Piece) -> (PinKey, *mut u8) {
        (self.register(Some(piece)), self.pool.address(piece) as *mut u8)
    }
}

impl Core {
    pub(super) fn allocate_pinned(&self, bytes: usize) -> Result<(PinKey, *mut u8)> {
        let rounded = bytes.next_multiple_of(ALIGNMENT);
        let mut state = self.lock()?;
        if bytes == 0 {
            return Ok((state.pinned.register(None), ALIGNMENT as *mut u8));
        }
        if let Some(piece) = state.pinned.pool.take(rounded) {
            return Ok(state.pinned.register_piece(piece));
        }
        // Pinned memory can't be paged out, so blocks that did not fit make way for the new one.
        let (idle, size) = (state.pinned.remove_idle(), state.pinned.pool.block_size(rounded));
        drop(state);
        drop(idle);
        // The system would promise more than it has, and kill the process when it is touched.
        if size > pages::available_memory() {
            return Err(Error::OutOfHostMemory { requested: bytes });
        }
        let pages = PinnedPages::new(&self.driver, size, &self.staging.crew)?;
        let mut state = self.lock()?;
        let piece = state.pinned.pool.add(pages.start() as u64, size, pages, rounded);
        Ok(state.pinned.register_piece(piece))
    }

    /// Blocks until no copy conflicts with `access`. A fault is reported only if it may have cut
    /// short a copy into the range, and only once.
    pub(super) fn settle(&self, key: PinKey, access: &Access) -> Result<()> {
        let mut state = self.lock_anyway()?;
        let hazards = |state: &mut super::state::State, write| {
            let access = Access { range: access.range.clone(), write };
            state.pinned.usage(key).hazards(&access).collect::<smallvec::SmallVec<[_; 4]>>()
        };
        let (downloads, all) = (hazards(&mut state, false), hazards(&mut state, access.write));
        let (arrived, left) =
            (self.wait_for_all(&mut state, downloads), self.wait_for_all(&mut state, all.clone()));
        if self.driver.is_healthy() {
            return arrived.and(left);
        }
        state.pinned.usage(key).forget(&all);
        arrived
    }

    /// Waits for a region's copies, and forgets it.
    pub(super) fn release_pinned(&self, key: PinKey) -> Result<()> {
        let mut state = self.lock_anyway()?;
        let Some((usage, piece)) = state.pinned.regions.remove(key) else { return Ok(()) };
        let outcome = self.wait_for_all(&mut state, usage.ticks());
        piece.inspect(|&piece| state.pinned.pool.give(piece));
        let idle = if state.closed { state.pinned.remove_idle() } else { vec![] };
        drop(state);
        drop(idle);
        outcome
    }
}
