//! What is still being done to a buffer: a bounded list of byte ranges, each with the tick that
//! last read or wrote it.
//!
//! When the list is full, two entries of one stream merge into one that covers both and has the
//! later tick. That can cause a needless wait, but never a missing one.

use super::timeline::{Tick, Timeline};
use smallvec::SmallVec;
use std::ops::Range;

const MAX_USES: usize = 64;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Access {
    pub range: Range<usize>,
    pub write: bool,
}

impl Access {
    /// Whether the order of the two matters.
    #[inline]
    pub fn conflicts(&self, other: &Self) -> bool {
        let overlap = self.range.start.max(other.range.start) < self.range.end.min(other.range.end);
        overlap && (self.write || other.write)
    }

    #[inline]
    fn covers(&self, other: &Self) -> bool {
        self.range.start <= other.range.start && other.range.end <= self.range.end
    }

    #[inline]
    fn union(&self, other: &Self) -> Self {
        let range = self.range.start.min(other.range.start)..self.range.end.max(other.range.end);
        Self { range, write: self.write || other.write }
    }
}

#[derive(Default)]
pub(crate) struct Usage(SmallVec<[(Access, Tick); 1]>);

impl Usage {
    /// The ticks that `access` must run after.
    #[inline]
    pub fn hazards(&self, access: &Access) -> impl Iterator<Item = Tick> {
        self.0.iter().filter(|(earlier, _)| earlier.conflicts(access)).map(|&(_, tick)| tick)
    }

    #[inline]
    pub fn ticks(&self) -> impl Iterator<Item = Tick> {
        self.0.iter().map(|&(_, tick)| tick)
    }

    /// Adds an access that is not known to follow the others.
    #[inline]
    pub fn inherit(&mut self, access: Access, tick: Tick) {
        self.0.push((access, tick));
    }

    /// Like `record`, but cheaper and less exact, for a session that has only ever had one stream.
    #[inline]
    pub fn record_merged(&mut self, access: Access, tick: Tick) {
        match self.0.first_mut() {
            Some((earlier, when)) => (*earlier, *when) = (earlier.union(&access), tick),
            None => self.0.push((access, tick)),
        }
    }

    pub fn forget(&mut self, ticks: &[Tick]) {
        self.0.retain(|(_, tick)| !ticks.contains(tick));
    }

    /// Adds an access that was queued after all of its hazards.
    #[inline]
    pub fn record<E>(&mut self, access: Access, tick: Tick, timeline: &Timeline<E>) {
        self.0.retain(|(earlier, when)| {
            let replaced = access.write || (!earlier.write && when.stream == tick.stream);
            !(replaced && access.covers(earlier) || timeline.is_done(*when))
        });
        self.0.push((access, tick));
        if self.0.len() > MAX_USES {
            self.merge_two();
        }
    }

    /// Merges the shortest entry that shares its stream with another into the nearest such one.
    fn merge_two(&mut self) {
        let uses = &self.0;
        let partners = |index: usize| {
            (0..uses.len()).filter(move |&other| {
                other != index && uses[other].1.stream == uses[index].1.stream
            })
        };
        let paired = (0..uses.len()).filter(|&index| partners(index).next().is_some());
        let Some(shortest) = paired.min_by_key(|&index| uses[index].0.range.len()) else { return };
        let union = |other: usize| uses[other].0.union(&uses[shortest].0);
        let Some(nearest) = partners(shortest).min_by_key(|&other| union(other).range.len()) else {
            return;
        };
        let count = uses[shortest].1.count.max(uses[nearest].1.count);
        self.0[nearest] = (union(nearest), Tick { count, ..uses[nearest].1 });
        self.0.remove(shortest);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn timeline(streams: usize) -> Timeline<()> {
        let mut timeline = Timeline::new();
        (0..streams).for_each(|stream| timeline.open(stream));
        timeline
    }

    /// Keeps, for each stream, how far it is ordered after every other, and checks against the full
    /// history that waiting for the reported hazards orders every conflicting pair.
    #[test]
    fn merging_never_loses_a_hazard() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut timeline, mut usage) = (timeline(4), Usage::default());
            let mut history: Vec<(Access, Tick, [u64; 4])> = vec![];
            let mut clocks = [[0; 4]; 4];
            for _ in 0..600 {
                let (stream, start) = (random.usize(..4), random.usize(..2000));
                let access =
                    Access { range: start..start + random.usize(1..30), write: random.bool() };
                for hazard in usage.hazards(&access) {
                    let (_, _, known) =
                        history.iter().find(|(_, tick, _)| *tick == hazard).unwrap();
                    clocks[stream] = std::array::from_fn(|s| clocks[stream][s].max(known[s]));
                }
                for (_, tick, _) in
                    history.iter().filter(|(earlier, ..)| earlier.conflicts(&access))
                {
                    assert!(clocks[stream][tick.stream] >= tick.count);
                }
                let tick = timeline.advance(stream);
                clocks[stream][stream] = tick.count;
                history.push((access.clone(), tick, clocks[stream]));
                usage.record(access, tick, &timeline);
                assert!(usage.0.len() <= MAX_USES);
            }
        }
    }

    #[test]
    fn disjoint_writes_and_shared_reads_are_no_hazard() {
        let (mut timeline, mut usage) = (timeline(2), Usage::default());
        let (write, read) = (timeline.advance(0), timeline.advance(1));
        usage.record(Access { range: 0..10, write: true }, write, &timeline);
        usage.record(Access { range: 10..20, write: false }, read, &timeline);
        let hazards = |range, write| usage.hazards(&Access { range, write }).collect::<Vec<_>>();
        assert_eq!(hazards(10..30, false), []);
        assert_eq!(hazards(9..30, false), [write]);
        assert_eq!(hazards(10..30, true), [read]);
    }
}
