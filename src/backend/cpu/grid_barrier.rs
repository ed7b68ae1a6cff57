//! The barrier of a whole grid, each of whose blocks has a thread of the host's.

use crate::types::lock::{Lock, Rank, Signal};

pub(super) struct GridBarrier {
    state: Lock<State>,
    opened: Signal,
}

struct State {
    running: usize,
    waiting: usize,
    round: u64,
    /// Whether a block has ended, so that no later barrier can be complete.
    broken: bool,
}

impl GridBarrier {
    pub fn new(blocks: usize) -> Self {
        let state = State { running: blocks, waiting: 0, round: 0, broken: false };
        Self { state: Lock::new(Rank::CpuGridBarrier, state), opened: Signal::default() }
    }

    /// Whether every block came.
    pub fn wait(&self) -> bool {
        let mut state = self.state.lock();
        let round = state.round;
        state.waiting += 1;
        if state.waiting == state.running {
            (state.waiting, state.round) = (0, round + 1);
            self.opened.notify_all();
        }
        while state.round == round && !state.broken {
            self.opened.wait(&mut state);
        }
        state.round != round
    }

    /// For a block that has ended, or will never start.
    pub fn leave(&self) {
        self.state.lock().broken = true;
        self.opened.notify_all();
    }
}
