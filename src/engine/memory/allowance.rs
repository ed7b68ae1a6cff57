//! When a request that no free piece fits gets new memory, and when idle memory is moved to it.
//!
//! Moving keeps what is reserved near the most that was ever in use, but costs driver calls each
//! time, while new memory costs them once. So the pool may run a little over that peak. And if a
//! request that needed a move comes again in the same circumstances, the program is in a loop: it
//! then gets new memory, so that the loop soon runs with no driver call at all.

use crate::types::handle::GRANULE;
use std::collections::HashSet;

const MIN_SLACK: usize = 16 << 20;
/// The pool may exceed its peak by `MIN_SLACK` plus the peak divided by this.
const SLACK_DIVISOR: usize = 32;
const MAX_REMEMBERED: usize = 1 << 14;

#[derive(Default)]
pub(crate) struct Allowance {
    /// The most that was in use, with the request, whenever a request found no free piece.
    peak: usize,
    /// The new memory that repeated requests have been given beyond the slack.
    for_loops: usize,
    /// The size of each request that needed a move, with the number of granules that were in use then.
    moves: HashSet<(usize, usize)>,
}

impl Allowance {
    /// Whether a request for `bytes` may have `missing` bytes of new memory.
    pub fn admits(&mut self, bytes: usize, missing: usize, used: usize, reserved: usize) -> bool {
        self.peak = self.peak.max(used + bytes);
        let allowed = self.peak + self.peak / SLACK_DIVISOR + MIN_SLACK + self.for_loops;
        if reserved + missing <= allowed {
            return true;
        }
        let is_loop = self.moves.remove(&(bytes, used / GRANULE));
        self.for_loops += if is_loop { missing } else { 0 };
        is_loop
    }

    pub fn note_move(&mut self, bytes: usize, used: usize) {
        if self.moves.len() == MAX_REMEMBERED {
            self.moves.clear();
        }
        self.moves.insert((bytes, used / GRANULE));
    }
}
