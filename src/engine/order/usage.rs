//! What is still being done to a buffer: byte ranges, each with the tick that last read or wrote it.
//!
//! An access replaces the earlier ones that it covers and is known to follow. The few that most
//! buffers are left with are kept in a list, and more in an index.

use super::access::Access;
use super::timeline::{Tick, Ticks, Timeline};
use super::use_index::UseIndex;

const MAX_LISTED: usize = 16;

#[derive(Default)]
pub(crate) enum Usage {
    #[default]
    Unused,
    One((Access, Tick)),
    Listed(Vec<(Access, Tick)>),
    Indexed(Box<UseIndex>),
}

impl Usage {
    /// The listed accesses, which are none once they have moved to an index.
    #[inline(always)]
    fn listed(&self) -> &[(Access, Tick)] {
        match self {
            Self::One(only) => std::slice::from_ref(only),
            Self::Listed(all) => all,
            Self::Unused | Self::Indexed(_) => &[],
        }
    }

    /// Visits the unfinished ticks that `access` must run after.
    #[inline]
    pub fn hazards<E>(
        &mut self,
        access: &Access,
        timeline: &Timeline<E>,
        mut visit: impl FnMut(Tick),
    ) {
        let mut visit_unfinished = |tick| (!timeline.is_done(tick)).then(|| visit(tick)).is_some();
        for (_, tick) in self.listed().iter().filter(|(earlier, _)| earlier.conflicts(access)) {
            visit_unfinished(*tick);
        }
        if let (Self::Indexed(index), false) = (self, access.range.is_empty()) {
            index.retain_conflicting(access, |_, tick| visit_unfinished(tick));
        }
    }

    /// `Some` of the one unfinished tick or of `None`, for a buffer with at most one access. Otherwise
    /// `None`.
    #[inline(always)]
    pub fn lone_unfinished<E>(&self, timeline: &Timeline<E>) -> Option<Option<Tick>> {
        match self {
            Self::Unused => Some(None),
            Self::One((_, tick)) => Some((!timeline.is_done(*tick)).then_some(*tick)),
            _ => None,
        }
    }

    /// All of the buffer's ticks that are not done.
    pub fn unfinished<E>(&self, timeline: &Timeline<E>) -> Ticks {
        let mut ticks: Ticks = match self {
            Self::Indexed(index) => index.iter().map(|(_, tick)| tick).collect(),
            _ => self.listed().iter().map(|&(_, tick)| tick).collect(),
        };
        ticks.retain(|tick| !timeline.is_done(*tick));
        ticks
    }

    /// Adds an access that is not known to follow the others.
    #[inline]
    pub fn inherit(&mut self, access: Access, tick: Tick) {
        match self {
            _ if access.range.is_empty() => {}
            Self::Unused => *self = Self::One((access, tick)),
            _ => self.add_to_others(access, tick),
        }
    }

    fn add_to_others(&mut self, access: Access, tick: Tick) {
        match self {
            Self::Listed(all) if all.len() < MAX_LISTED => all.push((access, tick)),
            Self::Indexed(index) => index.insert(&access, tick),
            Self::Listed(all) => {
                let mut index = Box::<UseIndex>::default();
                all.iter().for_each(|(access, tick)| index.insert(access, *tick));
                index.insert(&access, tick);
                *self = Self::Indexed(index);
            }
            _ => *self = Self::Listed([self.listed(), &[(access, tick)]].concat()),
        }
    }

    /// Like `record`, but cheaper and less exact, for a session that has only ever had one stream.
    #[inline(always)]
    pub fn record_merged<E>(&mut self, access: &Access, tick: Tick, timeline: &Timeline<E>) {
        match self {
            Self::One((earlier, when)) => (*earlier, *when) = (earlier.union(access), tick),
            _ => self.record(access, tick, timeline),
        }
    }

    /// Adds an access that was queued after all of its hazards.
    pub fn record<E>(&mut self, access: &Access, tick: Tick, timeline: &Timeline<E>) {
        let stays = |(earlier, when): &(Access, Tick)| {
            let follows = access.write || (!earlier.write && when.stream == tick.stream);
            !(follows && access.covers(&earlier.range) || timeline.is_done(*when))
        };
        match self {
            _ if access.range.is_empty() => {}
            Self::One(only) if !stays(only) => *only = (access.clone(), tick),
            Self::Listed(all) => {
                all.retain(stays);
                self.inherit(access.clone(), tick);
            }
            Self::Indexed(index) => {
                index.insert(access, tick);
                if access.write {
                    index.retain_conflicting(access, |earlier, when| {
                        when == tick || !access.covers(&earlier)
                    });
                }
                index.compact_if_doubled(timeline);
                if index.len() <= MAX_LISTED / 4 {
                    *self = Self::Listed(index.iter().collect());
                }
            }
            _ => self.inherit(access.clone(), tick),
        }
    }

    /// Drops the accesses that conflict with `access`.
    pub fn forget(&mut self, access: &Access) {
        match self {
            _ if access.range.is_empty() => {}
            Self::Indexed(index) => index.retain_conflicting(access, |_, _| false),
            _ => {
                let others = self.listed().iter().filter(|(earlier, _)| !earlier.conflicts(access));
                *self = Self::Listed(others.cloned().collect());
            }
        }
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

    fn hazards(usage: &mut Usage, timeline: &Timeline<()>, access: &Access) -> Vec<Tick> {
        let mut found = vec![];
        usage.hazards(access, timeline, |tick| found.push(tick));
        found
    }

    fn len(usage: &Usage) -> usize {
        if let Usage::Indexed(index) = usage { index.len() } else { usage.listed().len() }
    }

    /// Keeps, for each stream, how far it is ordered after every other, and checks against the full
    /// history that waiting for the reported hazards orders every conflicting pair.
    #[test]
    fn neither_replacing_nor_merging_loses_a_hazard() {
        for seed in 0..10 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut timeline, mut usage) = (timeline(4), Usage::default());
            let mut history: Vec<(Access, Tick, [u64; 4])> = vec![];
            let mut clocks = [[0; 4]; 4];
            for step in 0..3000 {
                let (stream, start) = (random.usize(..4), random.usize(..200_000));
                let range = match step % 1000 {
                    999 => 0..300_000,
                    _ => start..start + (random.usize(..4000) >> random.u32(..8)),
                };
                let access = Access { range, write: random.bool() };
                for hazard in hazards(&mut usage, &timeline, &access) {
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
                usage.record(&access, tick, &timeline);
                history.push((access, tick, clocks[stream]));
                assert!(len(&usage) <= 1025, "two kinds of 64 ranges for each stream, doubled");
            }
        }
    }

    #[test]
    fn disjoint_writes_and_shared_reads_are_no_hazard_among_any_number_of_streams() {
        for readers in [1, 1000] {
            let (mut timeline, mut usage) = (timeline(readers + 1), Usage::default());
            let write = timeline.advance(0);
            usage.record(&Access { range: 0..10, write: true }, write, &timeline);
            for stream in (1..=readers).chain(1..=readers) {
                let read = timeline.advance(stream);
                usage.record(&Access { range: 10..20, write: false }, read, &timeline);
            }
            let reads: Vec<_> = (1..=readers).map(|stream| timeline.latest(stream)).collect();
            let mut hazards =
                |range, write| hazards(&mut usage, &timeline, &Access { range, write });
            assert_eq!(hazards(10..30, false), []);
            assert_eq!(hazards(20..30, true), []);
            assert_eq!(hazards(9..30, false), [write]);
            assert_eq!(hazards(10..30, true), reads);
        }
    }
}
