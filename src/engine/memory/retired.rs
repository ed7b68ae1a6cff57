//! The one list of memory that nothing new can use, but that queued work still might.
//!
//! A freed buffer's piece of the pool does not come here, since its own stream can reuse that at once.
//! Everything that goes back to the driver or to another library does, and so does pinned memory.

use super::pool::Piece;
use crate::driver::chunks::Mapping;
use crate::engine::order::timeline::{Tick, Ticks};
use std::collections::VecDeque;

/// Who may release something, and after what.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum When {
    /// Any call that finds its work done, since releasing it blocks nobody.
    InPassing,
    /// A call that may block and may run another library's code, after its work.
    AfterItsWork,
    /// A call that may block, after all streams. The driver would wait for those too, with other threads
    /// locked out.
    AfterAllStreams,
}

pub(super) enum What {
    /// Whole chunks with their addresses, by address. The addresses become a gap.
    Chunks(Piece, Vec<(u64, Mapping)>),
    Pinned(Piece),
    /// Whatever is released by being dropped.
    Resource(#[expect(dead_code, reason = "it is only dropped")] Box<dyn Send>),
}

pub(crate) struct Retired {
    pub(super) what: What,
    pub when: When,
    pub work: Ticks,
    /// How much of the budget it takes until it is released.
    pub(super) device_bytes: usize,
}

impl Retired {
    /// Something that takes none of the budget.
    pub fn resource(resource: impl Send + 'static, when: When, work: Ticks) -> Self {
        Self { what: What::Resource(Box::new(resource)), when, work, device_bytes: 0 }
    }

    pub fn is_pinned(&self) -> bool {
        matches!(self.what, What::Pinned(_))
    }

    /// Gives back what the driver or another library should have. This is the part that must not be
    /// done under the lock, and `Allocator::note_released` does the rest.
    pub fn release(&mut self) {
        match &mut self.what {
            What::Chunks(_, mappings) => mappings.clear(),
            What::Pinned(_) => {}
            resource => *resource = What::Resource(Box::new(())),
        }
    }
}

/// Sorted by `when`, and then oldest first.
#[derive(Default)]
pub(crate) struct RetiredList(VecDeque<Retired>);

impl RetiredList {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, retired: Retired) {
        self.0.insert(self.0.partition_point(|other| other.when <= retired.when), retired);
    }

    /// The work of the oldest item that any call may release.
    pub fn next_work(&self) -> Option<&Ticks> {
        self.0.front().filter(|next| next.when == When::InPassing).map(|next| &next.work)
    }

    pub fn take_next(&mut self) -> Option<Retired> {
        self.0.pop_front()
    }

    pub fn has_any_after_all(&self) -> bool {
        self.0.back().is_some_and(|last| last.when == When::AfterAllStreams)
    }

    pub fn work(&self) -> Ticks {
        self.0.iter().flat_map(|item| item.work.iter().copied()).collect()
    }

    /// The pinned memory that waits for such work.
    pub fn pinned_behind(&self, is_such: impl Fn(Tick) -> bool) -> Vec<Piece> {
        let waiting = self.0.iter().filter(|item| item.work.iter().copied().any(&is_such));
        waiting
            .filter_map(|item| if let What::Pinned(piece) = item.what { Some(piece) } else { None })
            .collect()
    }

    pub fn take_if(&mut self, is_taken: impl Fn(&Retired) -> bool) -> Vec<Retired> {
        let (taken, left): (Vec<_>, Vec<_>) = self.0.drain(..).partition(is_taken);
        self.0.extend(left);
        taken
    }

    pub fn take_all(&mut self) -> Vec<Retired> {
        self.0.drain(..).collect()
    }
}
