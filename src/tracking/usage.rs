//! What is still being done to a buffer: byte ranges, each with the tick that last read or wrote it.
//!
//! An access replaces the earlier ones that it covers and is known to follow. The few that most
//! buffers are left with are kept in a list, and more in an index.

use super::access::Access;
use super::timeline::{Tick, Ticks, Timeline};
use super::use_index::UseIndex;
use smallvec::SmallVec;

const MAX_LISTED: usize = 16;

#[derive(Default)]
pub(crate) struct Usage {
    /// Empty while there is an index.
    listed: SmallVec<[(Access, Tick); 1]>,
    index: Option<Box<UseIndex>>,
}

impl Usage {
    /// Visits the unfinished ticks that `access` must run after.
    #[inline]
    pub fn hazards<E>(
        &mut self,
        access: &Access,
        timeline: &Timeline<E>,
        mut visit: impl FnMut(Tick),
    ) {
        let mut visit_unfinished = |tick| (!timeline.is_done(tick)).then(|| visit(tick)).is_some();
        match &mut self.index {
            Some(_) if access.range.is_empty() => {}
            Some(index) => index.retain_conflicting(access, |_, tick| visit_unfinished(tick)),
            None => {
                for (_, tick) in self.listed.iter().filter(|(earlier, _)| earlier.conflicts(access))
                {
                    visit_unfinished(*tick);
                }
            }
        }
    }

    /// Adds all of its ticks that are not done.
    #[inline(always)]
    pub fn add_unfinished<E>(&self, timeline: &Timeline<E>, ticks: &mut Ticks) {
        let mut add = |tick| {
            if !timeline.is_done(tick) {
                ticks.push(tick);
            }
        };
        for &(_, tick) in &self.listed {
            add(tick);
        }
        if let Some(index) = &self.index {
            index.iter().for_each(|(_, tick)| add(tick));
        }
    }

    /// Adds an access that is not known to follow the others.
    #[inline]
    pub fn inherit(&mut self, access: Access, tick: Tick) {
        match &mut self.index {
            _ if access.range.is_empty() => {}
            None if self.listed.len() < MAX_LISTED => self.listed.push((access, tick)),
            None => self.make_index().insert(&access, tick),
            Some(index) => index.insert(&access, tick),
        }
    }

    #[cold]
    fn make_index(&mut self) -> &mut UseIndex {
        let index = self.index.get_or_insert_default();
        let listed = self.listed.drain(..).filter(|(access, _)| !access.range.is_empty());
        listed.for_each(|(access, tick)| index.insert(&access, tick));
        index
    }

    /// Like `record`, but cheaper and less exact, for a session that has only ever had one stream.
    #[inline(always)]
    pub fn record_merged(&mut self, access: &Access, tick: Tick) {
        match self.listed.first_mut() {
            Some((earlier, when)) => (*earlier, *when) = (earlier.union(access), tick),
            None => self.inherit(access.clone(), tick),
        }
    }

    /// Adds an access that was queued after all of its hazards.
    #[inline]
    pub fn record<E>(&mut self, access: &Access, tick: Tick, timeline: &Timeline<E>) {
        if self.index.is_some() {
            return self.record_in_index(access, tick, timeline);
        }
        self.listed.retain(|(earlier, when)| {
            let follows = access.write || (!earlier.write && when.stream == tick.stream);
            !(follows && access.covers(&earlier.range) || timeline.is_done(*when))
        });
        self.inherit(access.clone(), tick);
    }

    fn record_in_index<E>(&mut self, access: &Access, tick: Tick, timeline: &Timeline<E>) {
        let Some(index) = self.index.as_mut().filter(|_| !access.range.is_empty()) else { return };
        index.insert(access, tick);
        if access.write {
            index.retain_conflicting(access, |earlier, when| {
                when == tick || !access.covers(&earlier)
            });
        }
        index.compact_if_doubled(timeline);
        if index.len() <= MAX_LISTED / 4 {
            self.listed.extend(index.iter());
            self.index = None;
        }
    }

    /// Drops the accesses that conflict with `access`.
    pub fn forget(&mut self, access: &Access) {
        self.listed.retain(|(earlier, _)| !earlier.conflicts(access));
        if let (Some(index), false) = (&mut self.index, access.range.is_empty()) {
            index.retain_conflicting(access, |_, _| false);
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
        usage.index.as_ref().map_or(usage.listed.len(), |index| index.len())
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
