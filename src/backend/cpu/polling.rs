//! Tells a block that is working from one that only waits for memory to change, by what its threads poll.

use super::addresses::is_cpu_device_address;
use super::heap::is_cpu_heap_address;
use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;

/// After this many rounds in which no thread saw anything new, the block is spinning.
const SPINNING: u32 = 16;
/// From this many on, the threads' stacks are compared too.
const SUSPECT: u32 = 256;
/// A loop may poll more words than `Recent` holds, so every so many rounds count as spinning anyway.
const NUDGE: u32 = 4096;

/// What one thread has seen lately.
#[derive(Default, Clone, Copy)]
struct Recent([u64; 8], usize);

impl Recent {
    /// Returns whether it is new.
    fn note(&mut self, value: u64) -> bool {
        let is_new = !self.0.contains(&value);
        if is_new {
            (self.0[self.1], self.1) = (value, (self.1 + 1) % 8);
        }
        is_new
    }
}

#[derive(Default)]
pub(super) struct Polling {
    /// For each thread, what it polled and the states of its stack.
    threads: Vec<[Recent; 2]>,
    rounds: u32,
    has_polled: bool,
    /// For how many rounds with polls nothing new was polled, and no stack was new either.
    idle: u32,
    frozen: u32,
    polls_device: bool,
}

impl Polling {
    /// `seen` stands for the place in the code, the address and the value there. The address may be null.
    pub fn note(
        &mut self,
        thread: usize,
        seen: u64,
        address: u64,
        stack: &[u8],
        shared: &Range<usize>,
    ) {
        if self.threads.len() <= thread {
            self.threads.resize(thread + 1, Default::default());
        }
        self.has_polled = true;
        let [polled, states] = &mut self.threads[thread];
        if polled.note(seen) {
            (self.idle, self.frozen, self.polls_device) = (0, 0, false);
        } else if self.idle >= SUSPECT {
            let mut state = DefaultHasher::new();
            state.write(stack);
            let is_device = shared.contains(&(address as usize))
                || is_cpu_device_address(address)
                || is_cpu_heap_address(address);
            self.polls_device |= is_device;
            // The host may write its own memory at any time.
            if states.note(state.finish()) || address != 0 && !is_device {
                self.frozen = 0;
            }
        }
    }

    /// Returns whether any thread polled in the round.
    pub fn end_round(&mut self, has_read_clock: bool) -> bool {
        let count = u32::from(self.has_polled);
        self.rounds = self.rounds.wrapping_add(count);
        self.idle = self.idle.saturating_add(count);
        let is_still = self.idle > SUSPECT && !has_read_clock;
        self.frozen = if is_still { self.frozen.saturating_add(count) } else { 0 };
        std::mem::take(&mut self.has_polled)
    }

    pub fn seems_idle(&self) -> bool {
        self.idle > 0
    }

    pub fn is_spinning(&self) -> bool {
        self.idle >= SPINNING || self.rounds % NUDGE == NUDGE - 1
    }

    /// Whether it goes through the same states again and again, until another kernel's thread writes.
    pub fn is_frozen(&self) -> bool {
        self.frozen >= SUSPECT && self.polls_device
    }
}
