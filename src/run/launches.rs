//! A context's recent and unfinished launches, and which of them to blame.

#![forbid(unsafe_code)]

use super::books::Buffer;
use crate::host::place::{Place, shortened};
use std::collections::VecDeque;
use std::sync::Arc;

/// A launch stays on the list for this many more after it has ended, since its findings may be read later.
const KEPT: u64 = 2048;

pub(super) struct Launch {
    /// Its kernel's name, or `None` for a graph.
    pub kernel: Option<Arc<str>>,
    pub place: Place,
    /// The stream's id, which is never used again.
    pub stream: u64,
    /// The serial numbers of the buffers that its arguments point to.
    pub buffers: Vec<u64>,
    pub doubts: Vec<Doubt>,
}

/// An argument that the kernel can't follow.
#[derive(Clone, Copy)]
pub(super) struct Doubt {
    pub argument: usize,
    pub address: u64,
    pub problem: Problem,
    /// Whether it is one word of a struct or a number, and so may be harmless.
    pub is_guess: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Problem {
    Host,
    Freed(Buffer),
    /// It is on another GPU, to which this context has no access.
    Elsewhere(Buffer),
}

struct Listed {
    number: u64,
    /// All launches before this one had ended when it was made.
    beside_from: u64,
    launch: Arc<Launch>,
}

#[derive(Default)]
pub(super) struct Launches {
    listed: VecDeque<Listed>,
    count: u64,
    /// Every launch up to this one has ended.
    ended: u64,
}

impl Launches {
    /// Returns its number.
    pub fn add(&mut self, launch: Launch, has_ended: impl Fn(u64) -> bool) -> u64 {
        let first = self.listed.partition_point(|listed| listed.number <= self.ended);
        let unfinished = self.listed.range(first..).find(|listed| !has_ended(listed.number));
        self.ended = unfinished.map_or(self.count, |listed| listed.number - 1);
        self.count += 1;
        if self.count.is_multiple_of(KEPT) {
            let (ended, count) = (self.ended, self.count);
            self.listed.retain(|it| {
                it.number + KEPT > count || it.number > ended && !has_ended(it.number)
            });
        }
        self.listed.push_back(Listed {
            number: self.count,
            beside_from: self.ended + 1,
            launch: Arc::new(launch),
        });
        self.count
    }

    /// The first launch of each stream that has not ended, the oldest first.
    pub fn running(&self, has_ended: impl Fn(u64) -> bool) -> Vec<Arc<Launch>> {
        let mut running = Vec::<Arc<Launch>>::new();
        for listed in
            self.listed.iter().filter(|it| it.number > self.ended && !has_ended(it.number))
        {
            if running.iter().all(|other| other.stream != listed.launch.stream) {
                running.push(listed.launch.clone());
            }
        }
        running
    }

    /// Who wrote beside a buffer, if that was found behind this launch. A kernel on another stream may have been
    /// running, so one that was given the buffer comes before one that was not.
    pub fn writer(&self, number: u64, buffer: &Buffer) -> Option<Arc<Launch>> {
        let finder = self.listed.iter().find(|listed| listed.number == number)?;
        let beside = self.listed.iter().filter(|other| {
            other.launch.stream != finder.launch.stream
                && other.number >= finder.beside_from
                && other.beside_from <= number
        });
        let given = [finder]
            .into_iter()
            .chain(beside)
            .find(|it| it.launch.buffers.contains(&buffer.serial));
        Some(given.unwrap_or(finder).launch.clone())
    }
}

impl Launch {
    pub fn name(&self) -> String {
        self.kernel
            .as_ref()
            .map_or("a kernel of a graph".into(), |name| format!("kernel `{}`", shortened(name)))
    }
}
