//! A grid-wide barrier. Each block that waits at it runs on a host thread of its own.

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

    /// Waits for all other blocks. Returns `false` if one of them has ended instead of arriving.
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

    /// Notes that a block has ended or will never start, which fails every present and later wait.
    pub fn leave(&self) {
        self.state.lock().broken = true;
        self.opened.notify_all();
    }
}
