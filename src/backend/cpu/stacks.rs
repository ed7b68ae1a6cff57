//! The stacks of kernels' threads, shared by the whole process.
//!
//! Each stack is two memory mappings, and Linux gives a process about 65,000. A block needs one
//! stack until a thread waits, and from then on up to one for each thread. So at its first wait it
//! reserves them all, and blocks that would pass the limit wait their turn.

use crate::types::fork::PerProcess;
use crate::types::lock::{Lock, Rank, Signal};
use corosensei::stack::DefaultStack;

/// A GPU thread can have 512 KiB of local memory. Pages that are never touched cost nothing.
pub(super) const STACK_BYTES: usize = 640 << 10;
pub(super) const MAX_RESERVED: usize = 16 << 10;
/// How many spare stacks are kept while no block has a reservation.
const MAX_IDLE: usize = 4096;

#[derive(Default)]
struct Stacks {
    spare: Vec<DefaultStack>,
    reserved: usize,
    next_ticket: u64,
    serving: u64,
}

static STACKS: PerProcess<(Lock<Stacks>, Signal)> =
    PerProcess::new(|| (Lock::new(Rank::CpuStacks, Stacks::default()), Signal::default()));

/// The stacks that one core has for the block that it runs.
#[derive(Default)]
pub(super) struct BlockStacks {
    pub unused: Vec<DefaultStack>,
    reserved: usize,
}

impl BlockStacks {
    pub fn take(&mut self) -> std::io::Result<DefaultStack> {
        let spare = self.unused.pop().or_else(|| STACKS.get().0.lock().spare.pop());
        spare.map_or_else(|| DefaultStack::new(STACK_BYTES), Ok)
    }

    /// Blocks until the block may have `count` more stacks, unless it has a reservation already.
    pub fn reserve(&mut self, count: usize) {
        if self.reserved > 0 {
            return;
        }
        let (stacks, changed) = STACKS.get();
        let mut stacks = stacks.lock();
        let ticket = stacks.next_ticket;
        stacks.next_ticket += 1;
        while stacks.serving != ticket || stacks.reserved + count > MAX_RESERVED {
            changed.wait(&mut stacks);
        }
        stacks.serving += 1;
        stacks.reserved += count;
        self.reserved = count;
        let kept = stacks.spare.len().saturating_sub(count);
        self.unused.extend(stacks.spare.drain(kept..));
        changed.notify_all();
    }

    /// Hands part of the reservation to another block.
    pub fn split_off(&mut self, count: usize) -> Self {
        self.reserved -= count;
        Self {
            unused: self.unused.split_off(self.unused.len().saturating_sub(count)),
            reserved: count,
        }
    }

    /// Gives back the reservation of a block that has ended, if it made one.
    pub fn end_block(&mut self) {
        if self.reserved > 0 {
            self.give_back();
        }
    }

    fn give_back(&mut self) {
        let (stacks, changed) = STACKS.get();
        let mut stacks = stacks.lock();
        stacks.spare.append(&mut self.unused);
        stacks.reserved -= std::mem::take(&mut self.reserved);
        changed.notify_all();
    }
}

impl Drop for BlockStacks {
    fn drop(&mut self) {
        self.give_back();
        let mut stacks = STACKS.get().0.lock();
        if stacks.reserved == 0 {
            stacks.spare.truncate(MAX_IDLE);
        }
    }
}
