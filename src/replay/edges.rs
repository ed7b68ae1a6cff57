//! The order that a list of steps must keep: two steps are ordered only if their uses conflict.
//!
//! An edge that others imply is left out where that is cheap to see, because the driver runs a plain
//! chain much faster than the same chain with shortcuts.

use crate::engine::Access;
use std::collections::{BTreeMap, BTreeSet, HashMap};

/// How many chains of steps are followed to find implied edges.
const CHAINS: usize = 64;
/// Avoids edges from each of many steps to each of many others, by making one step stand between them.
/// A read of more segments than this counts as a write. An access that would cut a segment with more
/// readers than this counts as a write that includes all of that segment.
const MANY: usize = 64;

/// Bytes that the same steps have used.
#[derive(Clone)]
struct Segment {
    end: usize,
    writer: Option<usize>,
    /// The steps that have read the bytes since `writer` wrote them.
    readers: Vec<usize>,
}

/// One buffer's segments, by their starts. Together they cover all offsets.
struct History(BTreeMap<usize, Segment>);

impl Default for History {
    fn default() -> Self {
        Self([(0, Segment { end: usize::MAX, writer: None, readers: vec![] })].into())
    }
}

impl History {
    fn cut(&mut self, at: usize) {
        let before = self.0.range_mut(..at).next_back().map(|(_, segment)| segment);
        if let Some(segment) = before.filter(|segment| segment.end > at) {
            let rest = segment.clone();
            segment.end = at;
            self.0.insert(at, rest);
        }
    }

    /// Notes an access, and adds the steps that it conflicts with to `after`.
    fn add(&mut self, step: usize, mut access: Access, after: &mut Vec<usize>) {
        for at in [access.range.start, access.range.end] {
            let before = self.0.range(..at).next_back();
            if let Some((&start, segment)) =
                before.filter(|(_, segment)| segment.end > at && segment.readers.len() > MANY)
            {
                access = access.union(&Access { range: start..segment.end, write: true });
            }
        }
        let Access { range, write } = access;
        self.cut(range.start);
        self.cut(range.end);
        if !write && self.0.range(range.clone()).nth(MANY).is_none() {
            for (_, segment) in self.0.range_mut(range) {
                after.extend(segment.writer);
                segment.readers.push(step);
            }
            return;
        }
        while let Some((&start, _)) = self.0.range(range.clone()).next() {
            let segment = self.0.remove(&start).into_iter();
            after.extend(
                segment.flat_map(|segment| segment.readers.into_iter().chain(segment.writer)),
            );
        }
        self.0.insert(range.start, Segment { end: range.end, writer: Some(step), readers: vec![] });
    }
}

/// Takes steps in order, and finds the earlier ones that each must follow.
#[derive(Default)]
pub(super) struct Edges {
    before: Vec<Vec<usize>>,
    histories: HashMap<u64, History>,
    barrier: Option<usize>,
    /// The steps that nothing follows yet.
    ends: BTreeSet<usize>,
    /// Each step's chain, and how many steps of each chain it follows or is.
    clocks: Vec<(Option<usize>, [u32; CHAINS])>,
    chain_lengths: Vec<u32>,
}

impl Edges {
    /// Adds a step that makes these accesses, each with the key of its buffer.
    pub fn add(&mut self, uses: impl IntoIterator<Item = (u64, Access)>) {
        let (step, mut after) = (self.before.len(), Vec::from_iter(self.barrier));
        for (memory, access) in uses.into_iter().filter(|(_, access)| !access.range.is_empty()) {
            self.histories.entry(memory).or_default().add(step, access, &mut after);
        }
        after.retain(|&other| other != step);
        self.push(after);
    }

    /// Adds a step that may touch anything.
    pub fn add_barrier(&mut self) {
        self.histories.clear();
        self.barrier = Some(self.before.len());
        self.push(self.ends.iter().copied().collect());
    }

    fn push(&mut self, mut after: Vec<usize>) {
        after.sort_unstable_by(|one, other| other.cmp(one));
        after.dedup();
        let mut clock = [0; CHAINS];
        after.retain(|&other| {
            let (chain, theirs) = &self.clocks[other];
            let is_implied = chain.is_some_and(|chain| clock[chain] >= theirs[chain]);
            clock.iter_mut().zip(theirs).for_each(|(ours, &theirs)| *ours = theirs.max(*ours));
            self.ends.remove(&other);
            !is_implied
        });
        let lengths = &mut self.chain_lengths;
        let continued = (0..lengths.len()).find(|&chain| clock[chain] == lengths[chain]);
        let chain = continued.or((lengths.len() < CHAINS).then_some(lengths.len()));
        if let Some(chain) = chain {
            clock[chain] += 1;
            lengths.resize(lengths.len().max(chain + 1), 0);
            lengths[chain] = clock[chain];
        }
        self.ends.insert(self.before.len());
        self.clocks.push((chain, clock));
        self.before.push(after);
    }

    /// For each step, the steps just before it.
    pub fn finish(self) -> Vec<Vec<usize>> {
        self.before
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn access(range: std::ops::Range<usize>, write: bool) -> Access {
        Access { range, write }
    }

    #[test]
    fn steps_are_ordered_exactly_as_their_conflicts_demand_with_no_edge_to_spare() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let one_use = |random: &mut fastrand::Rng| {
                let start = random.usize(..6);
                (random.u64(..4), access(start..start + random.usize(..4), random.usize(..3) == 0))
            };
            let steps: Vec<Option<Vec<_>>> = (0..40)
                .map(|_| {
                    let uses = (0..random.usize(..4)).map(|_| one_use(&mut random)).collect();
                    (random.usize(..20) > 0).then_some(uses)
                })
                .collect();
            let mut edges = Edges::default();
            for step in &steps {
                match step {
                    Some(uses) => edges.add(uses.clone()),
                    None => edges.add_barrier(),
                }
            }
            let conflict = |one: usize, other: usize| match (&steps[one], &steps[other]) {
                (Some(one), Some(other)) => one.iter().any(|(memory, access)| {
                    other.iter().any(|(same, theirs)| memory == same && access.conflicts(theirs))
                }),
                _ => true,
            };
            // A bit for each step that a step follows.
            let mut follows = Vec::<u64>::new();
            for (step, found) in edges.finish().into_iter().enumerate() {
                let conflicts = (0..step).filter(|&other| conflict(step, other));
                let (direct, implied) = conflicts.fold((0u64, 0), |(direct, implied), other| {
                    (direct | 1 << other, implied | follows[other])
                });
                assert_eq!(found.iter().map(|other| 1 << other).sum::<u64>(), direct & !implied);
                follows.push(direct | implied);
            }
        }
    }

    #[test]
    fn many_writers_and_then_many_readers_need_few_edges() {
        let mut edges = Edges::default();
        (0..1000).for_each(|slice| edges.add([(0, access(slice..slice + 1, true))]));
        (0..1000).for_each(|_| edges.add([(0, access(0..1000, false))]));
        let before = edges.finish();
        assert_eq!(before[1000].len(), 1000);
        assert!(before[1001..].iter().all(|before| before == &[1000]));
    }

    #[test]
    fn many_readers_and_then_many_users_of_slices_need_few_edges() {
        for write in [false, true] {
            let mut edges = Edges::default();
            (0..1000).for_each(|_| edges.add([(0, access(0..1000, false))]));
            (0..1000).for_each(|slice| edges.add([(0, access(slice..slice + 1, write))]));
            let before = edges.finish();
            assert_eq!(before[1000].len(), 1000);
            assert!(before[1001..].iter().all(|before| before == &[1000]));
        }
    }
}
