//! What follows from a kernel's flows: which more buffers it may use, and which links it may make.
//!
//! A flow belongs to one argument, and does not say which other argument an address goes to. So whatever
//! one may store counts as stored in each that may receive.

use super::order::access::{Key, Use};
use super::order::stores::Stored;
use super::uses::Uses;
use crate::types::flow::{Flow, Holds};
use crate::types::handle::Span;

/// If integers lead to more buffers than this, their own buffer stands for those, and holds the new links.
const MAX_RECEIVERS: usize = 8;

impl Uses<'_> {
    /// Notes that a kernel writes the uses from the `first` on with words that it takes for no addresses.
    /// They may be some all the same, as in a table that is copied as floats.
    #[inline(always)]
    pub fn add_plain_writes(&mut self, first: usize) {
        for used in self.list[first..].iter().filter(|used| used.access.write) {
            let is_table =
                self.any_extras && self.buffers.holds_addresses(used.key, &(0..usize::MAX));
            self.buffers[used.key].is_unknown |= !is_table;
        }
    }

    /// Gives a flow to each use from the `first` on. They take effect in `follow_links`.
    pub fn add_flow(&mut self, first: usize, flow: Flow) {
        for (index, used) in self.list.iter().enumerate().skip(first) {
            let holds_none = flow.by_element && self.buffers[used.key].holds() == Holds::Never;
            let mut flow = if holds_none { flow.without_contents() } else { flow };
            flow.receives[0] &= used.access.write;
            self.flows.extend((!flow.is_plain()).then_some((index, flow)));
        }
    }

    /// Like `add_flow` and `follow_links`, for one recorded launch whose buffers are declared already.
    pub fn apply_recorded(&mut self, flows: &[(Span, Flow)]) {
        let with_key = |(span, flow): &(Span, Flow)| Some((self.buffers.get(span)?.0, *flow));
        let flows: Vec<_> = flows.iter().filter_map(with_key).collect();
        self.apply(&flows);
    }

    #[cold]
    pub(super) fn apply_flows(&mut self) {
        let with_key = |(index, flow): (usize, Flow)| (self.list[index].key, flow);
        let flows: smallvec::SmallVec<[_; 8]> = self.flows.drain(..).map(with_key).collect();
        self.apply(&flows);
    }

    fn apply(&mut self, flows: &[(Key, Flow)]) {
        for &(table, flow) in flows {
            if flow.receives[0] {
                self.receive(table, flows);
            }
            if flow.receives[1] {
                let mut reached = vec![self.buffers.whole_use(table, false)];
                self.buffers.follow_links(&mut reached, false);
                if reached.len() <= MAX_RECEIVERS || self.buffers[table].holds() == Holds::Surely {
                    reached.into_iter().for_each(|used| self.receive(used.key, flows));
                } else {
                    self.receive(table, flows);
                    reached[1..].iter().for_each(|used| self.buffers[used.key].is_unknown = true);
                }
            }
        }
        // A table's targets may be unknown themselves, and there may be too many to look at.
        let leads_anywhere = |&(key, flow): &(Key, Flow)| {
            flow.follows[1] && self.buffers[key].may_hold_any_address()
                || flow.follows[2] && self.buffers.is_table(key)
        };
        if flows.iter().any(leads_anywhere) {
            self.any_address();
        }
    }

    /// Declares every buffer whose address has been given out or stored.
    pub fn any_address(&mut self) {
        let anywhere = self.buffers.anywhere();
        self.list.push(Use::new(anywhere, 0..1, false));
        self.any_extras = true;
    }

    /// Notes that the kernel may write into `table` whatever it may store.
    fn receive(&mut self, table: Key, flows: &[(Key, Flow)]) {
        if self.buffers.is_table(table) {
            self.stored.push(Stored::Shuffled { table });
        }
        for &(source, Flow { stores: [own, first, further], .. }) in flows {
            if own {
                self.stored.push(Stored::Address { table, offset: None, target: source });
            }
            let range = 0..self.buffers[source].bytes;
            if source != table && first {
                self.carry(table, None, source, range);
            }
            self.buffers[table].is_unknown |= further && self.buffers.is_table(source);
        }
    }
}
