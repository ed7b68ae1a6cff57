//! Pinned slots for uploads that are too small for the ring and too large to travel inside a command.
//!
//! The driver has a buffer for the same job, but when that is full behind a busy stream, it blocks
//! the other threads of the process. A slot is free again once the host is known to have waited past
//! its copy, so the slots need no events.

use super::claim::Claim;
use super::pinned_pool::PinnedPages;
use super::state::{Core, State};
use crate::Result;
use crate::tracking::timeline::Tick;

pub(super) const SLOT_BYTES: usize = 512 << 10;
const SLOTS: usize = 8;
pub(super) const BYTES: usize = SLOTS * SLOT_BYTES;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Slot {
    Unused,
    /// A claim has it.
    Filling,
    Sent(Tick),
}

pub(super) struct Outbox {
    pages: PinnedPages,
    pub slots: [Slot; SLOTS],
}

impl State {
    fn take_slot(&mut self) -> Option<(usize, *mut u8)> {
        let outbox = self.outbox.as_mut()?;
        let free = |slot: &Slot| match *slot {
            Slot::Sent(tick) => self.schedule.timeline.is_done(tick),
            other => other == Slot::Unused,
        };
        let index = outbox.slots.iter().position(free)?;
        outbox.slots[index] = Slot::Filling;
        Some((index, outbox.pages.start().wrapping_add(index * SLOT_BYTES)))
    }
}

impl Core {
    /// Gives the claim a slot, after waiting for its stream if none is free. `None` means that other
    /// streams hold them all, and that this one has been waited for.
    pub(super) fn slot_for(&self, claim: &mut Claim<'_>) -> Result<Option<*mut u8>> {
        let mut taken = self.lock()?.take_slot();
        if taken.is_none() {
            self.open_outbox()?;
            taken = self.lock()?.take_slot();
        }
        if taken.is_none() {
            claim.wait()?;
            taken = self.lock()?.take_slot();
        }
        claim.slot = taken.map(|(index, _)| index);
        Ok(taken.map(|(_, start)| start))
    }

    /// Makes the outbox if there is none.
    fn open_outbox(&self) -> Result<()> {
        let _opening = self.staging.opening.lock();
        if self.lock()?.outbox.is_none() {
            let pages = PinnedPages::new(&self.driver, BYTES, &self.staging.crew)?;
            self.lock()?.outbox.replace(Outbox { pages, slots: [Slot::Unused; SLOTS] });
        }
        Ok(())
    }

    /// Blocks until its copies are done, unless a thread is filling a slot: then it stays.
    pub(super) fn release_outbox(&self) -> Result<()> {
        let mut state = self.lock()?;
        let outbox = state.outbox.take_if(|outbox| !outbox.slots.contains(&Slot::Filling));
        let slots = outbox.iter().flat_map(|outbox| outbox.slots);
        let outcome = self.wait_for_all(
            &mut state,
            slots.filter_map(|slot| if let Slot::Sent(tick) = slot { Some(tick) } else { None }),
        );
        drop(state);
        outcome
    }
}
