//! How an operation tells the engine what it touches.

use super::memory::allocator::Allocator;
use super::order::access::{Access, Key, Role, Use};
use super::order::registry::{Entry, Life, Origin, Reach, Registry};
use super::order::stores::Stored;
use crate::types::flow::{Flow, Holds};
use crate::types::handle::{SessionId, Span};
use crate::types::pointer::LIKELY_ADDRESSES;
use crate::{Error, Result};
use std::ops::Range;
use std::thread;

/// Collects an operation's uses, and checks each handle. It exists under the engine's lock, so
/// whoever is given it must neither block nor call the engine. A method that returns an address
/// gives that of the span's start.
pub(crate) struct Uses<'a> {
    pub(super) buffers: &'a mut Registry,
    memory: &'a Allocator,
    pub(super) list: &'a mut Vec<Use>,
    pub(super) stored: &'a mut Vec<Stored>,
    /// The flows that are not plain, each with its use's place in `list`.
    pub(super) flows: Vec<(usize, Flow)>,
    /// Whether the stream is being captured into a graph.
    captured: bool,
    /// Whether any used entry has `Extras`. An entry without them has no links and is in no group.
    pub(super) any_extras: bool,
}

/// Past this many, a buffer's reads count as one range, and so do its writes.
const MAX_RANGES: usize = 64;

/// Sorts spans by key, and joins those of one buffer that touch and are both written or both read.
pub(crate) fn merge_spans(mut spans: Vec<(Span, bool)>) -> Vec<(Span, bool)> {
    let join = |alike: &[(Span, bool)], gap: usize| {
        let mut joined = alike.to_vec();
        joined.dedup_by(|(next, _), (span, _)| {
            let joins = next.offset <= span.range().end.saturating_add(gap);
            if joins {
                span.bytes = span.bytes.max(next.range().end - span.offset);
            }
            joins
        });
        joined
    };
    spans.sort_unstable_by_key(|&(span, write)| (span.key, write, span.offset));
    let merge = |alike| match join(alike, 0) {
        // The addresses between two of cust's buffers belong to neither, so such ranges are never bridged.
        ranges if ranges.len() <= MAX_RANGES || ranges[0].0.session == SessionId::FOREIGN => ranges,
        ranges => join(&ranges, usize::MAX),
    };
    spans
        .chunk_by(|one, other| (one.0.key, one.1) == (other.0.key, other.1))
        .flat_map(merge)
        .collect()
}

impl<'a> Uses<'a> {
    #[inline(always)]
    pub(super) fn new(
        buffers: &'a mut Registry,
        memory: &'a Allocator,
        list: &'a mut Vec<Use>,
        stored: &'a mut Vec<Stored>,
        captured: bool,
    ) -> Self {
        Self { buffers, memory, list, stored, flows: vec![], captured, any_extras: false }
    }

    #[inline(always)]
    fn add(&mut self, span: &Span, write: bool) -> Result<(Key, u64)> {
        let Some((key, entry)) = self.buffers.get(span) else {
            return Err(self.buffers.refusal(span));
        };
        if write && entry.origin.is_read_only() {
            return Err(Error::ReadOnly { what: entry.name() });
        }
        self.any_extras |= entry.extras.is_some();
        if span.session == SessionId::FOREIGN {
            self.buffers.use_addresses(span.range(), write, self.list);
        }
        self.list.push(Use::new(key, span.range(), write));
        Ok((key, entry.address + span.offset as u64))
    }

    #[inline(always)]
    pub fn buffer(&mut self, span: &Span, write: bool) -> Result<u64> {
        self.add(span, write).map(|(_, address)| address)
    }

    /// Declares a write of bytes that the session does not see.
    #[inline(always)]
    pub fn overwrite(&mut self, span: &Span) -> Result<u64> {
        let (key, address) = self.add(span, true)?;
        self.buffers[key].write_unseen(&span.range());
        Ok(address)
    }

    /// Declares a write of bytes that hold no address. It reaches all of the span if it `is_flat`.
    #[inline(always)]
    pub fn clear(&mut self, span: &Span, is_flat: bool) -> Result<u64> {
        let (table, address) = self.add(span, true)?;
        if self.any_extras && is_flat && self.buffers.is_table(table) {
            self.stored.push(Stored::Cleared { table, range: span.range() });
        }
        Ok(address)
    }

    /// Conflicts with every other call that does the same, by writing a byte of no buffer.
    pub fn take_turns(&mut self) {
        self.list.push(Use::new(Key::default(), 0..1, true));
    }

    /// How many uses have been declared.
    #[inline(always)]
    pub fn count(&self) -> usize {
        self.list.len()
    }

    /// Takes back the uses after the first `count`, and returns how many of those were the session's memory.
    pub fn take_back(&mut self, count: usize) -> usize {
        self.list
            .drain(count..)
            .filter(|used| self.buffers[used.key].origin != Origin::Foreign)
            .count()
    }

    /// Like `buffer`, for elements that may be pointers. If the buffer points into itself, all of
    /// it is used, and written if `write_through`.
    pub fn pointers(&mut self, span: &Span, write: bool, write_through: bool) -> Result<u64> {
        let (key, address) = self.add(span, write)?;
        if self.buffers[key].is_nested() {
            self.list.pop();
            self.entry(key, write_through);
        }
        Ok(address)
    }

    /// Declares all of a live entry: as written if `write` is set and the entry is not read-only.
    pub fn entry(&mut self, key: Key, write: bool) {
        // A module's entries go only when the module or the session does.
        if let Some(entry) = self.buffers.entry(key) {
            self.any_extras |= entry.extras.is_some();
            self.list.push(self.buffers.whole_use(key, write));
        }
    }

    /// Like `entry`, for the span's buffer.
    pub fn whole(&mut self, span: &Span, write: bool) -> Result<()> {
        self.buffers.resolve(span).map(|key| self.entry(key, write))
    }

    /// Declares lent memory. Each span comes with whether the borrower may write it, which read-only
    /// memory overrules.
    pub fn lent(&mut self, spans: &[(Span, bool)]) -> Result<()> {
        spans.iter().try_for_each(|(span, _)| self.buffers.resolve(span).map(drop))?;
        let (first, mut has_table) = (self.count(), false);
        for (span, write) in merge_spans(spans.to_vec()) {
            let key = self.buffers.resolve(&span)?;
            let entry = &mut self.buffers[key];
            let (is_read_only, is_table) =
                (entry.origin.is_read_only(), entry.holds() == Holds::Surely);
            has_table |= is_table;
            entry.extras.iter_mut().for_each(|extras| extras.was_lent |= write);
            if write && !is_table {
                entry.write_unseen(&span.range());
            }
            self.pointers(&span, write && !is_read_only, write)?;
        }
        // Only a buffer's type tells that a borrower takes it for a table.
        for index in (first..self.count()).filter(|_| has_table) {
            let Use { key, access, .. } = &self.list[index];
            let is_table = self.buffers[*key].holds() == Holds::Surely;
            let (follows, receives) = ([true, is_table, false], [is_table && access.write, false]);
            self.flows
                .push((index, Flow { follows, stores: follows, receives, by_element: false }));
        }
        Ok(())
    }

    /// Declares all of what a pointer leads into.
    pub fn pointer(&mut self, address: u64, write: bool) -> Result<()> {
        match self.buffers.owner_of(address, self.memory.pool())? {
            Some(key) => self.entry(key, write),
            None => self.maybe_pointer(address, write, true),
        }
        Ok(())
    }

    /// Like `pointer`, for a word that may be a number. An address in the pool counts only if it was given
    /// out, and one of pinned memory only `with_pinned`. What this thread has borrowed to read is only read.
    pub fn maybe_pointer(&mut self, word: u64, write: bool, with_pinned: bool) {
        let is_foreign =
            || LIKELY_ADDRESSES.contains(&word) && !self.memory.pool().overlaps(word..word + 1);
        let foreign = || self.buffers.foreign().filter(|_| is_foreign());
        let Some(key) = self.buffers.target_of(word).or_else(foreign) else { return };
        let entry = &self.buffers[key];
        let mut own = entry
            .exposures()
            .iter()
            .filter(|exposure| exposure.reach == Reach::Loan(thread::current().id()))
            .peekable();
        let only_reads = own.peek().is_some() && own.all(|exposure| !exposure.access.write);
        if with_pinned || !matches!(entry.origin, Origin::Pinned(_)) {
            self.entry(key, write && !only_reads);
        }
    }

    /// Declares a buffer that the claim will free.
    pub fn last_use(&mut self, span: &Span, write: bool) -> Result<u64> {
        let is_read_only = self.buffers[self.buffers.resolve_owner(span)?].origin.is_read_only();
        let address = self.buffer(span, write && !is_read_only)?;
        self.list.last_mut().into_iter().for_each(|used| used.role = Role::Last);
        Ok(address)
    }

    /// Like `last`, for an entry that the claim will remove or move. Returns whether it is alive.
    pub(super) fn last_use_of_entry(&mut self, key: Key, write: bool) -> bool {
        let before = self.list.len();
        self.entry(key, write);
        self.list[before..].iter_mut().for_each(|used| used.role = Role::Last);
        self.list.len() > before
    }

    /// Declares both sides of a copy, and gives the source's links to the destination. After a strided
    /// copy the links may be anywhere in the destination's buffer, which also keeps its earlier ones.
    #[inline]
    pub fn copy(&mut self, to: &Span, from: &Span, is_strided: bool) -> Result<(u64, u64)> {
        let offset = (!is_strided).then_some(to.offset);
        let ((table, target), (source, origin)) = (self.add(to, true)?, self.add(from, false)?);
        self.carry(table, offset, source, from.range());
        Ok((target, origin))
    }

    /// Gives `table` the addresses in a range of `source`, at an offset or else anywhere.
    #[inline]
    pub(super) fn carry(
        &mut self,
        table: Key,
        offset: Option<usize>,
        source: Key,
        range: Range<usize>,
    ) {
        if self.buffers[source].may_hold_any_address() && !range.is_empty() {
            let written = offset.map_or(0..usize::MAX, |offset| offset..offset + range.len());
            self.buffers[table].write_unseen(&written);
        }
        if self.buffers.holds_addresses(source, &range) {
            self.stored.push(Stored::Copy { table, offset, source, range });
        }
    }

    /// Like `copy`, for a recorded one whose spans are declared already.
    pub fn carry_recorded(&mut self, to: &Span, from: &Span, is_strided: bool) -> Result<()> {
        let (table, source) = (self.buffers.resolve(to)?, self.buffers.resolve(from)?);
        let range = from.range();
        let offset = (!is_strided).then_some(to.offset);
        // The source's links may come from an earlier step, and so not be there yet.
        if !self.stored.is_empty() && !self.buffers.holds_addresses(source, &range) {
            self.stored.push(Stored::Copy { table, offset, source, range: range.clone() });
        }
        self.carry(table, offset, source, range);
        Ok(())
    }

    /// Declares memory that a replay uses. Written memory that is no table becomes unknown.
    #[inline]
    pub fn replayed(&mut self, span: &Span, write: bool) -> Result<u64> {
        let (key, address) = self.add(span, write)?;
        if write && !self.buffers.is_table(key) && !self.buffers[key].is_nested() {
            self.buffers[key].is_unknown = true;
        }
        Ok(address)
    }

    /// Whether a used buffer may hold addresses that the session knows of.
    pub fn may_move_addresses(&self) -> bool {
        self.any_extras
    }

    /// Whether the operation gives a table links that lie at known offsets.
    pub fn places_addresses(&self) -> bool {
        let is_placed = |stored: &Stored| matches!(stored, Stored::Copy { offset: Some(_), source, range, .. } if self.buffers.holds_addresses(*source, range));
        self.stored.iter().any(is_placed)
    }

    /// Declares a write of `slot` that stores the address of `target`. Returns the addresses of both.
    pub fn address_slot(&mut self, slot: &Span, target: &Span) -> Result<(u64, u64)> {
        let target_key = self.buffers.resolve(target)?;
        let (table, address) = self.add(slot, true)?;
        self.stored.push(Stored::Address { table, offset: Some(slot.offset), target: target_key });
        Ok((address, self.buffers[target_key].address + target.offset as u64))
    }

    /// Declares the buffers that those declared so far link to. Unless `each`, one use of a table's
    /// group may stand for its targets: see `order/reach.rs`.
    #[inline(always)]
    pub fn follow_links(&mut self, each: bool) {
        if !self.flows.is_empty() {
            self.apply_flows();
        }
        if self.any_extras {
            // A graph keeps alive only the buffers that it is told of.
            self.buffers.follow_links(self.list, !each && !self.captured);
        }
    }

    #[inline(always)]
    pub fn is_captured(&self) -> bool {
        self.captured
    }

    /// How many times a declared buffer has come back from the host.
    pub fn times_restored(&self, span: &Span) -> u64 {
        self.buffers
            .get(span)
            .and_then(|(_, entry)| entry.extras.as_ref())
            .map_or(0, |extras| extras.returns)
    }

    /// How many times the session has given memory back to the driver.
    pub fn releases(&self) -> u64 {
        self.memory.releases()
    }

    /// Each span that has been declared as written. Links must have been followed one by one.
    pub fn written(&self) -> Vec<Span> {
        let mut spans = vec![];
        for Use { key, access, .. } in self.list.iter().filter(|used| used.access.write) {
            let entry = &self.buffers[*key];
            match entry.origin {
                Origin::Module => {}
                _ if entry.life == Life::Freed => {}
                Origin::Foreign if access.range.len() == entry.bytes => {}
                _ => spans.push(self.buffers.whole(*key).part(access.range.clone())),
            }
        }
        spans
    }

    /// Each use so far, but for those of groups.
    pub fn entries(&self) -> impl Iterator<Item = (&Entry, &Access)> {
        let plain = self.list.iter().filter(|used| !used.role.is_for_group());
        plain.map(|used| (&self.buffers[used.key], &used.access))
    }

    /// The whole of each buffer that has been declared so far.
    pub fn spans(&self) -> Vec<Span> {
        self.list.iter().map(|used| self.buffers.whole(used.key)).collect()
    }
}
