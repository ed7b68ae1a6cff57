//! The unfinished accesses to a buffer that has many, such as weights that every stream reads.
//!
//! Reads and writes are kept apart, so a read never looks at the other readers. Each kind is sorted
//! by the power of two of its length and then by its start, so a search visits little more than
//! what overlaps it.
//!
//! Whenever the index has doubled, it drops what is done, and merges neighbouring ranges of a
//! stream that has too many into one with the later tick. That can cause a needless wait, but never
//! a missing one.

use super::access::Access;
use super::timeline::{Tick, Timeline};
use smallvec::SmallVec;
use std::collections::BTreeMap;
use std::ops::Range;

const MIN_COMPACTED: usize = 256;
const MAX_RANGES_PER_STREAM: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct RangeKey {
    level: u32,
    start: usize,
    end: usize,
    stream: usize,
}

impl RangeKey {
    fn new(range: &Range<usize>, stream: usize) -> Self {
        Self { level: range.len().ilog2(), start: range.start, end: range.end, stream }
    }
}

#[derive(Default)]
struct Ranges {
    /// A bit for each level that may have a range. A range's level is the `ilog2` of its length.
    levels: u64,
    counts: BTreeMap<RangeKey, u64>,
}

impl Ranges {
    fn insert(&mut self, range: &Range<usize>, tick: Tick) {
        let key = RangeKey::new(range, tick.stream);
        self.levels |= 1 << key.level;
        let count = self.counts.entry(key).or_default();
        *count = tick.count.max(*count);
    }

    /// Visits the ranges that overlap `range`, and removes each for which `keep` is false.
    fn retain_overlapping(
        &mut self,
        range: &Range<usize>,
        mut keep: impl FnMut(Range<usize>, Tick) -> bool,
    ) {
        let (mut levels, mut removed) = (self.levels, SmallVec::<[RangeKey; 8]>::new());
        while levels != 0 {
            let level = levels.trailing_zeros();
            levels &= levels - 1;
            let from = |start, end| self.counts.range(RangeKey { level, start, end, stream: 0 }..);
            let mut candidates = from(range.start.saturating_sub(2 << level), 0);
            while let Some((key, &count)) = candidates.next() {
                if key.level != level || key.start >= range.end {
                    break;
                }
                if key.end <= range.start {
                    candidates = from(key.start, range.start + 1);
                } else if !keep(key.start..key.end, Tick { stream: key.stream, count }) {
                    removed.push(*key);
                }
            }
        }
        removed.iter().for_each(|key| _ = self.counts.remove(key));
    }

    fn iter(&self) -> impl Iterator<Item = (Range<usize>, Tick)> {
        let unpack =
            |key: &RangeKey, count| (key.start..key.end, Tick { stream: key.stream, count });
        self.counts.iter().map(move |(key, &count)| unpack(key, count))
    }

    fn compact<E>(&mut self, timeline: &Timeline<E>) {
        let mut left: Vec<_> = self.iter().filter(|&(_, tick)| !timeline.is_done(tick)).collect();
        left.sort_unstable_by_key(|(range, tick)| (tick.stream, range.start));
        *self = Self::default();
        for of_stream in left.chunk_by(|(_, one), (_, other)| one.stream == other.stream) {
            for neighbours in of_stream.chunks(of_stream.len().div_ceil(MAX_RANGES_PER_STREAM)) {
                let (mut merged, mut latest) = neighbours[0].clone();
                for (range, tick) in neighbours {
                    merged.end = merged.end.max(range.end);
                    latest.count = latest.count.max(tick.count);
                }
                self.insert(&merged, latest);
            }
        }
    }
}

/// One buffer's unfinished reads and writes. No range that is stored or searched for may be empty.
#[derive(Default)]
pub(crate) struct UseIndex {
    reads: Ranges,
    writes: Ranges,
    /// Its length when it was last compacted.
    compacted: usize,
}

impl UseIndex {
    pub fn len(&self) -> usize {
        self.reads.counts.len() + self.writes.counts.len()
    }

    pub fn insert(&mut self, access: &Access, tick: Tick) {
        if access.write { &mut self.writes } else { &mut self.reads }.insert(&access.range, tick);
    }

    /// Visits the accesses that conflict with `access`, and removes each for which `keep` is false.
    pub fn retain_conflicting(
        &mut self,
        access: &Access,
        mut keep: impl FnMut(Range<usize>, Tick) -> bool,
    ) {
        self.writes.retain_overlapping(&access.range, &mut keep);
        if access.write {
            self.reads.retain_overlapping(&access.range, keep);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (Access, Tick)> {
        let kinds = [(&self.reads, false), (&self.writes, true)];
        kinds.into_iter().flat_map(|(ranges, write)| {
            ranges.iter().map(move |(range, tick)| (Access { range, write }, tick))
        })
    }

    pub fn compact_if_doubled<E>(&mut self, timeline: &Timeline<E>) {
        if self.len() > MIN_COMPACTED.max(2 * self.compacted) {
            self.reads.compact(timeline);
            self.writes.compact(timeline);
            self.compacted = self.len();
        }
    }
}
