//! What a launch reaches through the addresses that are stored in its buffers.
//!
//! A launch on a table counts as writing every target. So that it need not visit each, the targets
//! that it has written once join the table's group, which is tracked as one more byte past the
//! table's end. A launch on the whole table writes that byte, and any other use of a member reads
//! it. That orders the two kinds, and leaves the members free of each other.
//!
//! A buffer is in at most one group, and in none while it is lent or is a table itself. A launch
//! costs time for the targets that are not in its table's group, and for those in a slice of it.

use super::access::{Access, Key, Role, Use};
use super::links::Links;
use super::registry::Registry;
use super::timeline::{Ticks, Timeline};
use std::collections::BTreeSet;
use std::ops::Range;

/// How an operation changes the addresses that a buffer holds.
#[derive(Clone)]
pub(crate) enum Stored {
    Address { table: Key, offset: usize, target: Key },
    Copy { table: Key, offset: usize, source: Key, range: Range<usize> },
}

impl Registry {
    fn links(&self, key: Key) -> Option<&Links> {
        self.entry(key)?.extras.as_ref()?.links.as_ref()
    }

    fn links_mut(&mut self, key: Key) -> Option<&mut Links> {
        self.entry_mut(key)?.extras.as_mut()?.links.as_mut()
    }

    /// The table whose group a buffer is in.
    pub fn table_of(&self, key: Key) -> Option<Key> {
        self.entry(key)?.extras.as_ref()?.grouped_in
    }

    fn group_use(&self, table: Key, write: bool) -> Use {
        let end = self[table].bytes;
        Use { key: table, access: Access { range: end..end + 1, write }, role: Role::Group }
    }

    /// Adds the buffers whose addresses are stored in the ones used, and so on from there. Unless
    /// `by_groups`, each gets a use of its own.
    pub fn follow_links(&self, uses: &mut Vec<Use>, by_groups: bool) {
        let mut seen = BTreeSet::new();
        let mut next = 0;
        while let Some(used) = uses.get(next).cloned() {
            next += 1;
            let Some(links) = self.links(used.key).filter(|_| used.role != Role::Group) else {
                continue;
            };
            let whole = by_groups && used.access.covers(&(0..self[used.key].bytes));
            if whole {
                uses.push(self.group_use(used.key, true));
            }
            let add = |target| {
                if self.entry(target).is_some() && seen.insert(target) {
                    uses.push(self.whole_use(target, true));
                }
            };
            match whole {
                true => links.ungrouped.iter().copied().for_each(add),
                false => links.within(used.access.range).map(|(_, target)| target).for_each(add),
            }
        }
    }

    /// Adds a read of each group that one of the used buffers is in.
    pub fn add_groups(&self, uses: &mut Vec<Use>) {
        for index in 0..uses.len() {
            let group = self.table_of(uses[index].key).map(|table| self.group_use(table, false));
            let new = group.filter(|group| uses.last() != Some(group));
            uses.extend(new);
        }
    }

    /// Moves into the table's group the targets that can join. The caller has just recorded one
    /// operation as writing both the group and all of those.
    pub fn fill_group(&mut self, table: Key) {
        let Some(links) = self.links_mut(table) else { return };
        let mut ungrouped = std::mem::take(&mut links.ungrouped);
        ungrouped.retain(|&target| {
            let Some(entry) = self.entry_mut(target) else { return false };
            let writable = !entry.origin.is_read_only();
            let extras = entry.extras();
            let joins = writable
                && extras.grouped_in.is_none()
                && extras.links.is_none()
                && extras.exposures.is_empty();
            if joins {
                extras.grouped_in = Some(table);
            }
            !joins
        });
        self[table].extras().links.get_or_insert_default().ungrouped = ungrouped;
    }

    /// Takes a buffer out of its group, if it is in one. The caller has claimed it or its table.
    pub fn leave_group<E>(&mut self, key: Key, timeline: &Timeline<E>) {
        if let Some(table) = self.table_of(key) {
            self.release_member(table, key, timeline);
            self.links_mut(table).map(|links| links.ungrouped.insert(key));
        }
    }

    /// Hands a member of the table's group the work that was recorded for the whole group.
    fn release_member<E>(&mut self, table: Key, key: Key, timeline: &Timeline<E>) {
        if self.table_of(key) != Some(table) {
            return;
        }
        let (group, mut ticks) = (self.group_use(table, false), Ticks::new());
        self[table].usage.hazards(&group.access, timeline, |tick| ticks.push(tick));
        let whole = self.whole_use(key, true).access;
        ticks.into_iter().for_each(|tick| self[key].usage.inherit(whole.clone(), tick));
        self[key].extras().grouped_in = None;
    }

    /// Releases the members of a table's group, before the table is removed.
    pub fn dissolve_group<E>(&mut self, key: Key, timeline: &Timeline<E>) {
        if let Some(links) = self[key].extras.as_mut().and_then(|extras| extras.links.take()) {
            links.targets().for_each(|target| self.release_member(key, target, timeline));
        }
    }

    /// Whether a copy of this range may hold addresses that the session knows of.
    #[inline]
    pub fn holds_addresses(&self, key: Key, range: &Range<usize>) -> bool {
        self.links(key).is_some() || self[key].points_into_itself(range)
    }

    /// The caller has claimed what was written.
    pub fn store<E>(&mut self, stored: Stored, timeline: &Timeline<E>) {
        match stored {
            Stored::Address { table, offset, target } => {
                self.link(table, Some(offset), target, timeline)
            }
            Stored::Copy { table, offset, source, range } => {
                let links =
                    self.links(source).into_iter().flat_map(|links| links.within(range.clone()));
                let mut copied: Vec<_> = links
                    .map(|(at, target)| (at.map(|at| at - range.start + offset), target))
                    .collect();
                copied.extend(self[source].points_into_itself(&range).then_some((None, source)));
                copied.into_iter().for_each(|(at, target)| self.link(table, at, target, timeline));
                if let Some(mut links) = self[table].extras().links.take() {
                    links.prune(|target| self.entry(target).is_some());
                    self[table].extras().links = Some(links);
                }
            }
        }
    }

    fn link<E>(&mut self, table: Key, offset: Option<usize>, target: Key, timeline: &Timeline<E>) {
        self.leave_group(table, timeline);
        let links = self[table].extras().links.get_or_insert_default();
        if let Some(dropped) = links.insert(offset, target) {
            self.release_member(table, dropped, timeline);
        }
    }
}
