//! Memory that another library has been given for as long as it likes, and the reverse.
//!
//! An export is a hold on a buffer that is exposed on the default stream. A session that closes while
//! there are any keeps its device memory until the last has ended.
//!
//! An import is an adopted buffer with an owner. Its memory may be that of other entries too. All of those
//! are exposed on the default stream, which so keeps their work in order.

use super::memory::HeldImport;
use super::schedule::OpenStream;
use super::state::{Engine, LockedState};
use super::waits::unless_captured;
use crate::backend::{Resource, is_over};
use crate::driver::Driver;
use crate::driver::fence::Fence;
use crate::driver::owned::OwnedResource;
use crate::driver::queue::Queue;
use crate::tracking::registry::{Entry, Exposure, Origin, Owner, Tag};
use crate::types::buffer::Span;
use crate::types::fork::Shared;
use crate::types::hold::Hold;
use crate::{Error, Result};
use std::ops::Range;
use std::sync::Arc;

/// Lets the memory go when it is dropped.
#[expect(dead_code, reason = "each is only kept")]
pub(crate) enum Export {
    Held(Held),
    /// It is another library's in turn.
    Imported(Owner),
}

pub(crate) struct Held {
    engine: Shared<Engine>,
    life: Arc<()>,
}

impl Export {
    /// The buffer does not move any more. `consumer` is made to follow the work on it.
    pub fn new(
        engine: &Shared<Engine>,
        default: &OpenStream,
        span: &Span,
        consumer: Option<&Queue>,
    ) -> Result<Self> {
        let is_kept = |entry: &Entry, _| {
            entry.owner().is_some()
                || !matches!(entry.origin, Origin::Adopted { .. } | Origin::Foreign)
        };
        if !engine.inspect(span, is_kept)? {
            let reason = "it is adopted or cust's, so the session can't keep it; export it from its owner, or export a copy";
            return Err(Error::invalid("buffer to export", reason));
        }
        engine.expose(default, span)?;
        consumer.map_or(Ok(()), |consumer| Fence::behind(&default.queue)?.hold(consumer))?;
        let (mut state, life) = (engine.lock()?, Arc::new(()));
        let key = state.buffers.resolve(span)?;
        if let Some(owner) = state.buffers[key].owner() {
            return Ok(Self::Imported(owner.clone()));
        }
        state.buffers[key].extras().add_hold(&Hold(Arc::downgrade(&life)));
        state.exports += 1;
        Ok(Self::Held(Held { engine: engine.clone(), life }))
    }
}

/// A closed session has no stream to ask about its consumers' work, and unmapping does not wait for it.
/// Synchronizing the context would spoil any capture in the process.
fn wait_for_consumers(driver: &Arc<Driver>) -> Result<()> {
    // A default stream follows the legacy one, which is all that consumers are promised.
    Fence::behind(&Queue::new(driver, true)?)?.wait()?;
    // Freeing waits for kernels on their other streams too, as the memory of any other producer would.
    if let Some(address) = driver.call(|backend| backend.alloc(1))? {
        // SAFETY: it was just made, and nothing has used it.
        drop(unsafe { OwnedResource::new(driver, Resource::Memory(address)) });
    }
    Ok(())
}

impl Drop for Held {
    fn drop(&mut self) {
        let Ok(mut state) = self.engine.lock_anyway() else { return };
        if !state.closed {
            state.follow_held(&Hold(Arc::downgrade(&self.life)), 0);
        } else if state.exports == 1 {
            let waited = state.unlocked(|| wait_for_consumers(&self.engine.driver));
            if !is_over(&waited) {
                return;
            }
        }
        state.exports -= 1;
        if state.exports == 0 && state.awaits_exports {
            drop(state);
            // Nobody is left to tell of a failure.
            _ = self.engine.close();
        }
    }
}

impl Engine {
    /// Makes a buffer of another library's tensor, in no scope. `owner` is called only on success, and what
    /// it gives is dropped outside the lock, after the work on the buffer.
    pub fn import(
        &self,
        stream: &OpenStream,
        addresses: Range<u64>,
        tag: Tag,
        read_only: bool,
        owner: impl FnOnce() -> Owner,
    ) -> Result<Span> {
        let mut state = self.lock()?;
        let (start, bytes) = (addresses.start, (addresses.end - addresses.start) as usize);
        let is_alias = state.has_any_of(addresses);
        let (span, key) =
            state.buffers.insert(start, bytes, Origin::Adopted { read_only, is_alias }, tag);
        let extras = state.buffers[key].extras();
        extras.exposures.extend([0, stream.index].map(|stream| Exposure {
            stream,
            range: 0..bytes,
            for_good: true,
        }));
        extras.owner = Some(owner());
        state.schedule.expect_foreign_work(0);
        Ok(span)
    }

    /// Gives back the released imports whose holds have ended, after the work that was queued under those.
    pub(super) fn release_imports(&self, state: &mut LockedState<'_>) -> Result<()> {
        let is_free = |held: &HeldImport| !held.holds.iter().any(Hold::is_alive);
        while let Some(index) = state.memory.held_imports.iter().position(is_free) {
            let held = state.memory.held_imports.swap_remove(index);
            let waited = self.wait_for_all(state, &held.unfinished);
            if !is_over(&waited) {
                state.memory.held_imports.push(held);
                return unless_captured(waited);
            }
            state.unlocked(|| drop(held));
        }
        Ok(())
    }

    pub fn has_exports(&self) -> bool {
        self.lock().is_ok_and(|state| state.exports > 0)
    }
}
