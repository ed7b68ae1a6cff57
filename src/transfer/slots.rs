//! Pinned slots for uploads that are too small for the ring and too large to travel inside a command.
//!
//! The driver has a buffer for the same job, but when that is full behind a busy stream, it blocks
//! the other threads of the process. A slot is free again once its copy is known to be done. A lone
//! stream learns that by waiting when it has run out, so it needs no events. Among several streams,
//! the last slots are kept for those that have none, and the driver is asked about the others' copies.

use super::route::{SLOT_BYTES, SLOTS};
use super::staging::Staging;
use crate::Result;
use crate::driver::pages::PinnedPages;
use crate::engine::Tick;
use crate::engine::{Claim, Engine};
use crate::types::lock::{Lock, Rank};
use std::time::Duration;

const KEPT_FOR_OTHERS: usize = 2;
/// Long enough for an earlier upload of this size to arrive.
const GRACE: Duration = Duration::from_micros(100);
const BYTES: usize = SLOTS * SLOT_BYTES;

#[derive(Clone, Copy, PartialEq)]
enum SlotState {
    Free,
    Filling,
    Sent(Tick),
}

struct Slots {
    pages: PinnedPages,
    states: [SlotState; SLOTS],
}

/// Made when they are worth it.
pub(super) struct UploadSlots(Lock<Option<Slots>>);

pub(super) struct UploadSlot {
    index: usize,
    pub start: *mut u8,
}

impl Slots {
    fn sent(&self) -> impl Iterator<Item = Tick> + use<> {
        let tick = |state| if let SlotState::Sent(tick) = state { Some(tick) } else { None };
        self.states.into_iter().filter_map(tick)
    }

    fn take(&mut self, claim: &Claim<'_>) -> Option<UploadSlot> {
        claim.engine().with_timeline(|timeline| {
            let is_done = |state: &SlotState| matches!(*state, SlotState::Sent(tick) if timeline.is_done(tick));
            self.states.iter_mut().filter(|state| is_done(state)).for_each(|state| *state = SlotState::Free);
        });
        let has_one = self.sent().any(|tick| tick.stream == claim.stream());
        let kept = if has_one && claim.has_other_streams() { KEPT_FOR_OTHERS } else { 0 };
        let free = || (0..SLOTS).filter(|&index| self.states[index] == SlotState::Free);
        let index = free().next().filter(|_| free().count() > kept)?;
        self.states[index] = SlotState::Filling;
        Some(UploadSlot { index, start: self.pages.start().wrapping_add(index * SLOT_BYTES) })
    }
}

impl UploadSlots {
    pub fn new() -> Self {
        Self(Lock::new(Rank::UploadSlots, None))
    }

    pub fn bytes(&self) -> usize {
        self.0.lock().as_ref().map_or(0, |_| BYTES)
    }

    /// A slot for the claim's upload, after waiting for its stream if none is free. `None` means
    /// that the stream's earlier work is done, or that no slot can be pinned. `worth` is what the
    /// upload earns while there are none.
    pub fn take(
        &self,
        claim: &Claim<'_>,
        staging: &Staging,
        worth: usize,
    ) -> Result<Option<UploadSlot>> {
        // Behind work that goes on, the time to pin them is not lost.
        if self.0.lock().is_none() && !staging.can_afford(worth) && claim.is_ready_within(GRACE)? {
            return Ok(None);
        }
        let (engine, mut guard) = (claim.engine(), self.0.lock());
        let slots = match &mut *guard {
            Some(slots) => slots,
            None => {
                let Some(pages) = staging.pin(BYTES)? else { return Ok(None) };
                guard.insert(Slots { pages, states: [SlotState::Free; SLOTS] })
            }
        };
        if let Some(slot) = slots.take(claim) {
            return Ok(Some(slot));
        }
        let sent = slots.sent();
        drop(guard);
        let retry = || self.0.lock().as_mut().and_then(|slots| slots.take(claim));
        if claim.has_other_streams() {
            for tick in sent {
                engine.ask_about(tick)?;
                if let Some(slot) = retry() {
                    return Ok(Some(slot));
                }
            }
        }
        claim.wait().map(|()| retry())
    }

    /// `sent` is the tick of the copy from it, if one was queued.
    pub fn give_back(&self, slot: UploadSlot, sent: Option<Tick>) {
        if let Some(slots) = &mut *self.0.lock() {
            slots.states[slot.index] = sent.map_or(SlotState::Free, SlotState::Sent);
        }
    }

    /// Hands the memory to the engine, unless a thread is filling a slot.
    pub fn retire(&self, engine: &Engine) {
        let slots = self.0.lock().take_if(|slots| !slots.states.contains(&SlotState::Filling));
        slots.into_iter().for_each(|slots| engine.retire(slots.pages));
    }
}
