//! Counts each stream's operations, and remembers which of them are already ordered.
//!
//! An operation is a `Tick`. A stream needs to wait for a tick only if it is on another stream, not
//! known to be done, and not covered by an earlier wait. Only then is a fence needed. Each stream keeps
//! the fences that were recorded on it, as marks, and reuses one that covers the tick.

use smallvec::SmallVec;
use std::collections::VecDeque;

/// The marks kept per stream. Forgetting one makes a later wait less exact, never wrong.
const MAX_MARKS: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Tick {
    pub stream: usize,
    pub count: u64,
}

pub(crate) type Ticks = SmallVec<[Tick; 2]>;

/// Keeps only each stream's latest tick, which follows its others.
#[inline]
pub(crate) fn keep_latest(ticks: &mut Ticks) {
    if ticks.len() > 1 {
        ticks.sort_unstable_by_key(|tick| (tick.stream, std::cmp::Reverse(tick.count)));
        ticks.dedup_by_key(|tick| tick.stream);
    }
}

/// Aligned, so that threads on their own streams share no cache line.
#[repr(align(64))]
struct Clock<E> {
    issued: u64,
    done: u64,
    /// For each other stream, the last tick count that this stream has waited for.
    seen: Vec<u64>,
    /// The stream's fences, each with the tick count that it follows, oldest first.
    marks: VecDeque<(u64, E)>,
}

/// Each stream's clock. `E` is the type of a fence.
pub(crate) struct Timeline<E>(Vec<Clock<E>>);

impl<E> Timeline<E> {
    pub fn new() -> Self {
        Self(vec![])
    }

    /// Starts a stream's clock. A stream index that was used before goes on counting, so that old ticks
    /// stay meaningful, but the new stream has waited for nothing.
    pub fn open(&mut self, stream: usize) {
        match self.0.get_mut(stream) {
            Some(clock) => clock.seen.clear(),
            None => self.0.push(Clock { issued: 0, done: 0, seen: vec![], marks: VecDeque::new() }),
        }
    }

    #[inline]
    pub fn has_one_stream(&self) -> bool {
        self.0.len() == 1
    }

    /// Counts an operation that was just queued.
    #[inline]
    pub fn advance(&mut self, stream: usize) -> Tick {
        self.0[stream].issued += 1;
        self.latest(stream)
    }

    #[inline]
    pub fn latest(&self, stream: usize) -> Tick {
        Tick { stream, count: self.0[stream].issued }
    }

    #[inline]
    pub fn is_done(&self, tick: Tick) -> bool {
        tick.count <= self.0[tick.stream].done
    }

    /// Notes that the host has waited for `tick`.
    pub fn complete(&mut self, tick: Tick) {
        let clock = &mut self.0[tick.stream];
        clock.done = clock.done.max(tick.count);
        while clock.marks.front().is_some_and(|&(count, _)| count <= clock.done) {
            clock.marks.pop_front();
        }
    }

    /// Whether work queued on `stream` from now on is sure to run after `tick`.
    #[inline]
    pub fn follows(&self, stream: usize, tick: Tick) -> bool {
        stream == tick.stream
            || self.is_done(tick)
            || self.0[stream].seen.get(tick.stream).is_some_and(|&seen| seen >= tick.count)
    }

    /// Notes that `stream` was made to wait for `tick`.
    pub fn note_wait(&mut self, stream: usize, tick: Tick) {
        let seen = &mut self.0[stream].seen;
        seen.resize(seen.len().max(tick.stream + 1), 0);
        seen[tick.stream] = seen[tick.stream].max(tick.count);
    }

    /// Keeps a fence that was recorded after `tick` was queued.
    pub fn mark(&mut self, tick: Tick, event: E) {
        let marks = &mut self.0[tick.stream].marks;
        if marks.len() == MAX_MARKS {
            marks.pop_front();
        }
        marks.insert(marks.partition_point(|&(count, _)| count <= tick.count), (tick.count, event));
    }

    pub fn forget_marks(&mut self, stream: usize) {
        self.0[stream].marks.clear();
    }

    /// The earliest fence that follows `tick`, with the last tick that it follows.
    pub fn mark_after(&self, tick: Tick) -> Option<(Tick, &E)> {
        let marks = &self.0[tick.stream].marks;
        let (count, event) = marks.get(marks.partition_point(|&(count, _)| count < tick.count))?;
        Some((Tick { count: *count, ..tick }, event))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn two_streams() -> Timeline<char> {
        let mut timeline = Timeline::new();
        (0..2).for_each(|stream| timeline.open(stream));
        timeline
    }

    #[test]
    fn a_wait_covers_its_tick_and_earlier_ones_only() {
        let mut timeline = two_streams();
        let [first, second, third] = [(); 3].map(|()| timeline.advance(0));
        assert!(timeline.follows(0, third) && !timeline.follows(1, first));
        timeline.note_wait(1, second);
        assert!(timeline.follows(1, first) && !timeline.follows(1, third));
        timeline.open(1);
        assert!(!timeline.follows(1, first));
        timeline.complete(third);
        assert!(timeline.follows(1, third));
    }

    #[test]
    fn the_earliest_covering_mark_is_chosen() {
        let mut timeline = two_streams();
        let first = timeline.advance(0);
        let second = timeline.advance(0);
        timeline.mark(second, 'a');
        let third = timeline.advance(0);
        assert_eq!(timeline.mark_after(third), None);
        timeline.mark(third, 'b');
        assert_eq!(timeline.mark_after(first), Some((second, &'a')));
        assert_eq!(timeline.mark_after(third), Some((third, &'b')));
    }
}
