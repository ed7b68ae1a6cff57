//! The memory that a session has from the driver: in use, in its pools, or on its way back.

use crate::driver::owned::OwnedResource;
use crate::driver::pages::PinnedPages;
use crate::tracking::pool::{COMMON, Piece, Pool};
use crate::tracking::reuse::StreamPool;
use crate::tracking::timeline::{Ticks, Timeline};
use crate::types::hold::Hold;
use std::collections::{HashMap, VecDeque};

/// How a session allocates.
#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub budget: Option<usize>,
    /// What is kept free on each side of a buffer.
    pub guard_bytes: usize,
    /// Whether each buffer is a driver allocation of its own.
    pub separate: bool,
}

/// Something that nothing new can use, but that queued work or a hold still might.
pub(super) struct Retired {
    _resource: Box<dyn Send>,
    pub device_bytes: usize,
    pub holds: Vec<Hold>,
}

/// The piece of a freed buffer that has holds on it.
pub(super) struct HeldPiece {
    pub piece: Piece,
    pub taker: usize,
    pub unfinished: Ticks,
    pub holds: Vec<Hold>,
}

#[derive(Default)]
pub(super) struct Memory {
    pub device: StreamPool<OwnedResource>,
    /// By address.
    pub separate: HashMap<u64, OwnedResource>,
    pub held: VecDeque<HeldPiece>,
    pub retired: Vec<Retired>,
    /// The device memory that is not in the pool: separate or retired.
    pub unpooled_bytes: usize,
    /// The part of the budget that threads are asking the driver for.
    pub requested_bytes: usize,
    /// Requests to the driver and releases to it.
    pub changes_under_way: usize,
    pub changes_ended: u64,
    pub live_buffers: usize,
    pub live_bytes: usize,
    pub peak_bytes: usize,

    pub pinned: Pool<PinnedPages>,
    /// Pinned memory that was dropped while its copies could not be waited for.
    pub unfinished_pinned: Vec<(Piece, Ticks)>,
}

impl Memory {
    pub fn reserved(&self) -> usize {
        self.device.pool().reserved() + self.unpooled_bytes
    }

    #[inline(always)]
    pub fn count_allocation(&mut self, bytes: usize) {
        self.live_buffers += 1;
        self.live_bytes += bytes;
        self.peak_bytes = self.peak_bytes.max(self.live_bytes);
    }

    #[inline(always)]
    pub fn count_free(&mut self, bytes: usize) {
        self.live_buffers -= 1;
        self.live_bytes -= bytes;
    }

    /// `device_bytes` is its part of `unpooled_bytes`.
    pub fn retire(&mut self, resource: impl Send + 'static, device_bytes: usize, holds: Vec<Hold>) {
        self.retired.push(Retired { _resource: Box::new(resource), device_bytes, holds });
    }

    /// Gives the pool the pieces whose holds are gone, among the next `looks`.
    pub fn reclaim_held<E>(&mut self, looks: usize, timeline: &Timeline<E>) {
        for _ in 0..looks.min(self.held.len()) {
            let Some(held) = self.held.pop_front() else { break };
            if held.holds.iter().any(Hold::is_alive) {
                self.held.push_back(held);
            } else {
                self.device.give(held.piece, held.taker, held.unfinished, timeline);
            }
        }
    }

    pub fn retire_idle_device_blocks(&mut self) {
        for block in self.device.remove_idle() {
            self.unpooled_bytes += block.bytes;
            let device_bytes = block.bytes;
            self.retire(block, device_bytes, vec![]);
        }
    }

    pub fn retire_idle_pinned_blocks<E>(&mut self, timeline: &Timeline<E>) {
        self.unfinished_pinned.retain(|(piece, ticks)| {
            let done = ticks.iter().all(|&tick| timeline.is_done(tick));
            if done {
                self.pinned.give(*piece, COMMON, 0);
            }
            !done
        });
        self.pinned.remove_idle().into_iter().for_each(|block| self.retire(block, 0, vec![]));
    }
}
