//! The live buffers of a session, and the check that every handle passes.
//!
//! Allocation does not pay for what most programs never ask. A buffer from the pool enters the index of
//! addresses only when its address is asked for. Likewise the list of live entries, which lets a walk
//! skip freed slots, is kept only from the first walk on.

use super::access::{Access, Key, Use};
use super::links::Links;
use super::timeline::Tick;
use super::usage::Usage;
use crate::engine::memory::pool::Piece;
use crate::types::flow::Holds;
use crate::types::handle::{SessionId, Span, element_size};
use crate::types::watch::RowBounds;
use crate::{Element, Error, Result};
use slotmap::{Key as _, KeyData, SlotMap};
use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::Location;

const ALL_ADDRESSES: usize = 1 << 61;

/// Where an entry's memory came from, and so where it goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Empty,
    /// A piece of the pool, and the stream that allocated it.
    Pool(Piece, u16),
    /// A driver allocation of its own.
    Separate,
    /// Its contents are on the host, and it has no address.
    Spilled,
    Adopted {
        read_only: bool,
        /// Whether other entries may have the same addresses, which keeps this one out of the index of
        /// addresses.
        is_alias: bool,
    },
    Variable {
        read_only: bool,
    },
    /// All addresses, for other libraries' buffers that are used without being adopted. It is exposed on
    /// the default stream.
    Foreign,
    /// One byte that stands for a module's code and its variables that have no handle, or for all tables.
    Module,
    /// Pinned host memory, with its piece unless it is empty or the caller's own.
    Pinned(Option<Piece>),
}

impl Origin {
    /// Whether it is device memory that the session allocated.
    #[inline]
    pub fn is_owned(self) -> bool {
        matches!(self, Self::Empty | Self::Pool(..) | Self::Separate | Self::Spilled)
    }

    #[inline(always)]
    pub fn is_read_only(self) -> bool {
        matches!(self, Self::Variable { read_only: true } | Self::Adopted { read_only: true, .. })
    }
}

/// Whether an entry's handles work. One that is not live stays only for its leases.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Life {
    Live,
    /// Its user has freed it, and it belongs to a recording, which has its only handle.
    Temporary,
    Freed,
}

/// What reports say about a buffer.
#[derive(Clone, Copy)]
pub(crate) struct Tag {
    /// Gives the element's name and size, and whether it holds addresses.
    pub element: fn() -> (&'static str, usize, Holds),
    pub site: Option<&'static Location<'static>>,
}

impl Tag {
    pub const BYTES: Self = Self { element: || ("u8", 1, Holds::Maybe), site: None };

    #[inline]
    #[track_caller]
    pub fn of<T: Element>() -> Self {
        Self {
            element: || (std::any::type_name::<T>(), element_size::<T>(), T::TYPE.shape().holds()),
            site: Some(Location::caller()),
        }
    }

    /// The site, unless it is in this library, such as a C function. That would tell the user nothing.
    pub fn users_site(&self) -> Option<&'static Location<'static>> {
        let library = file!().trim_end_matches("engine/order/registry.rs");
        self.site.filter(|site| !site.file().starts_with(library))
    }
}

/// Keeps alive memory that is another library's or a module's. Dropping the last clone releases the memory.
pub(crate) type Keeper = std::sync::Arc<dyn Send + Sync>;

/// What few buffers have, kept apart so that allocation does not pay for it.
#[derive(Default)]
pub(crate) struct Extras {
    pub label: Option<String>,
    /// In the checking modes, the C code that allocated it.
    #[cfg(feature = "capi")]
    pub place: Option<crate::host::place::Place>,
    pub(super) links: Option<Links>,
    /// The table whose group the buffer is in. `reach.rs` explains groups.
    pub(super) grouped_in: Option<Key>,
    pub exposures: Vec<Exposure>,
    /// From this offset on, the buffer may hold pointers to any part of itself.
    pub nested_from: Option<usize>,
    pub leases: usize,
    /// How many tables link to it. Together they have one of its leases.
    pub(super) tables: usize,
    pub keeper: Option<Keeper>,
    /// How many times it has come back from the host.
    pub returns: u64,
    /// Whether its guard zones have been painted. Another thread can list the buffer before they are.
    pub guarded: bool,
    /// For the checking modes: whether a borrower may have written it, and where its rows are.
    pub was_lent: bool,
    pub rows: Option<RowBounds>,
    /// Whether it was allocated in a recording, whose steps have yet to give it its contents.
    pub is_unfilled: bool,
}

/// Bytes of a buffer on which foreign code may queue work now, on one stream.
#[derive(Clone, PartialEq)]
pub(crate) struct Exposure {
    pub stream: usize,
    pub access: Access,
    pub reach: Reach,
}

/// How long an exposure lasts, and where else the foreign work may be.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reach {
    /// On its stream alone, until this thread's loan ends.
    Loan(std::thread::ThreadId),
    /// For the buffer's life. If its stream is the default one, on any blocking stream too.
    Life,
    /// Like `Life`, while a graph that other code has captured lives. Its lease keeps the memory until then.
    Graph,
    /// For the buffer's life, on any stream of the device.
    Device,
}

impl Exposure {
    pub fn is_for_good(&self) -> bool {
        !matches!(self.reach, Reach::Loan(_))
    }

    /// Bytes that a captured graph uses, which may be launched wherever memory from `cudaMalloc` may be used.
    pub fn of_graph(access: Access) -> Self {
        Self { stream: 0, access, reach: Reach::Graph }
    }

    /// All of a buffer of this size, to be written, for as long as the buffer lasts.
    pub fn for_good(stream: usize, bytes: usize) -> Self {
        Self { stream, access: Access { range: 0..bytes, write: true }, reach: Reach::Life }
    }
}

pub(crate) struct Entry {
    pub serial: u64,
    pub address: u64,
    pub bytes: usize,
    pub origin: Origin,
    pub extras: Option<Box<Extras>>,
    pub usage: Usage,
    pub tag: Tag,
    place_in_list: u32,
    indexed: bool,
    /// Whether the buffer's address has been given out or stored, so that a pointer may lead to it.
    pub is_address_known: bool,
    /// Whether it was written with words that the session has not seen, and that may be addresses.
    pub is_unknown: bool,
    /// Whether an `Owner` will free the buffer when it is dropped.
    pub has_owner: bool,
    pub life: Life,
}

impl Entry {
    pub fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    pub fn keeper(&self) -> Option<&Keeper> {
        self.extras.as_ref()?.keeper.as_ref()
    }

    pub fn label(&self) -> Option<&str> {
        self.extras.as_ref()?.label.as_deref()
    }

    #[inline]
    pub fn exposures(&self) -> &[Exposure] {
        self.extras.as_ref().map_or(&[], |extras| &extras.exposures)
    }

    /// The streams on which foreign work may conflict with the access.
    #[inline]
    pub fn exposed_on(&self, access: &Access) -> impl Iterator<Item = usize> {
        let conflicts = |exposure: &&Exposure| exposure.access.conflicts(access);
        self.exposures().iter().filter(conflicts).map(|exposure| exposure.stream)
    }

    /// Whether it is the session's memory, which other code may be using on any of its own streams.
    pub fn is_like_cuda_malloc(&self) -> bool {
        let is_wide = |exposure: &Exposure| {
            exposure.stream == 0 && matches!(exposure.reach, Reach::Life | Reach::Device)
        };
        self.origin.is_owned() && self.exposures().iter().any(is_wide)
    }

    pub fn is_leased(&self) -> bool {
        self.extras.as_ref().is_some_and(|extras| extras.leases > 0)
    }

    pub fn has_link_lease(&self) -> bool {
        self.extras.as_ref().is_some_and(|extras| extras.tables > 0)
    }

    pub fn has_other_leases(&self) -> bool {
        self.extras.as_ref().is_some_and(|extras| extras.leases > usize::from(extras.tables > 0))
    }

    /// Whether its elements hold addresses.
    pub fn holds(&self) -> Holds {
        if self.is_nested() { Holds::Surely } else { (self.tag.element)().2 }
    }

    /// Whether it may hold addresses besides its links: it is unknown, or other code can write it unseen.
    pub fn may_hold_any_address(&self) -> bool {
        self.is_unknown
            || matches!(self.origin, Origin::Pinned(_))
            || self.exposures().iter().any(|exposure| exposure.is_for_good())
    }

    /// Notes a write of words that the session has not seen. Rows keep their values apart from their table.
    #[inline(always)]
    pub fn write_unseen(&mut self, range: &Range<usize>) {
        self.is_unknown |= !self.is_nested() || self.points_into_itself(range);
    }

    /// Whether it has been freed, and no lease is left.
    pub fn is_unwanted(&self) -> bool {
        self.life != Life::Live && !self.is_leased()
    }

    /// Makes every use of it wait for this work.
    #[inline]
    pub fn inherit(&mut self, ticks: &[Tick]) {
        let all = Access { range: 0..self.bytes, write: true };
        ticks.iter().for_each(|&tick| self.usage.inherit(all.clone(), tick));
    }

    #[inline]
    pub fn is_nested(&self) -> bool {
        self.points_into_itself(&(0..usize::MAX))
    }

    #[inline]
    pub(super) fn points_into_itself(&self, range: &Range<usize>) -> bool {
        self.extras.as_ref().and_then(|extras| extras.nested_from).is_some_and(|at| range.end > at)
    }

    /// How an error refers to it.
    pub fn name(&self) -> String {
        match (self.label(), self.origin) {
            (_, Origin::Foreign) => "cust's memory".into(),
            (Some(label), Origin::Variable { .. }) => format!("variable `{label}`"),
            (Some(label), _) => format!("buffer {label:?}"),
            (None, _) => "the buffer".into(),
        }
    }
}

pub(crate) struct Registry {
    session: SessionId,
    entries: SlotMap<Key, Entry>,
    last_serial: u64,
    /// Entries by their first byte.
    by_address: BTreeMap<u64, Key>,
    /// The same for pinned memory.
    pinned_by_address: BTreeMap<u64, Key>,
    /// Whether `by_address` has every entry of device memory, and gets each new one.
    indexes_all: bool,
    /// All keys, once they have been asked for.
    listed: Option<Vec<Key>>,
    /// Counts the changes to any table's links.
    pub(super) link_changes: u64,
    /// The buffers that have got their first link or lost their last, until the engine has counted the lease.
    pub lease_changes: Vec<(Key, bool)>,
    /// The table that `stores.rs` describes, once a kernel has needed it.
    pub anywhere: Option<Key>,
    /// Whether the session is freeing all buffers in order to close.
    pub is_closing: bool,
}

impl Registry {
    pub fn new(session: SessionId) -> Self {
        let mut registry = Self {
            session,
            entries: SlotMap::new(),
            last_serial: 0,
            by_address: BTreeMap::new(),
            indexes_all: false,
            listed: None,
            is_closing: false,
            link_changes: 0,
            lease_changes: vec![],
            anywhere: None,
            pinned_by_address: BTreeMap::new(),
        };
        if session.is_gpu() {
            let (span, key) = registry.insert(0, ALL_ADDRESSES, Origin::Foreign, Tag::BYTES);
            assert_eq!(span.key, Span::FOREIGN_KEY);
            registry[key].extras().exposures.push(Exposure::for_good(0, ALL_ADDRESSES));
            registry[key].is_address_known = true;
            (registry[key].serial, registry.last_serial) = (0, 0);
        }
        registry
    }

    #[inline(always)]
    pub fn insert(&mut self, address: u64, bytes: usize, origin: Origin, tag: Tag) -> (Span, Key) {
        self.last_serial += 1;
        let (serial, place_in_list) =
            (self.last_serial, self.listed.as_ref().map_or(0, Vec::len) as u32);
        // Values that a closure captured would be read back from memory while their stores are in flight.
        let key = self.entries.insert_with_key(|_| Entry {
            serial: 0,
            address: 0,
            bytes: 0,
            origin: Origin::Empty,
            extras: None,
            usage: Usage::default(),
            tag: Tag::BYTES,
            place_in_list: 0,
            indexed: false,
            is_address_known: false,
            is_unknown: false,
            has_owner: false,
            life: Life::Live,
        });
        let entry = &mut self.entries[key];
        (entry.serial, entry.address, entry.bytes) = (serial, address, bytes);
        (entry.origin, entry.tag, entry.place_in_list) = (origin, tag, place_in_list);
        if let Some(listed) = &mut self.listed {
            listed.push(key);
        }
        if self.indexes_all || !matches!(origin, Origin::Pool(..)) {
            self.index_address(key);
        }
        (Span::owning(self.session, key.data().as_ffi(), serial, address, bytes), key)
    }

    #[inline(always)]
    pub fn remove(&mut self, key: Key) {
        let Entry { indexed, place_in_list, .. } = self.entries[key];
        if indexed {
            self.unindex(key);
        }
        if let Some(listed) = &mut self.listed {
            listed.swap_remove(place_in_list as usize);
            if let Some(&moved) = listed.get(place_in_list as usize) {
                self.entries[moved].place_in_list = place_in_list;
            }
        }
        self.entries.remove(key);
    }

    /// Kills an entry's handles, and returns a new one for the recordings that lease it.
    pub fn make_temporary(&mut self, key: Key) -> Span {
        self.last_serial += 1;
        (self.entries[key].serial, self.entries[key].life) = (self.last_serial, Life::Temporary);
        self.whole(key)
    }

    /// Kills an entry's handles, and lets no address lead to it. Pinned memory has only the handles of
    /// the recordings that lease it, which go on working.
    pub fn mark_freed(&mut self, key: Key) {
        let entry = &mut self.entries[key];
        let (address, origin) = (entry.address, entry.origin);
        entry.life = Life::Freed;
        if !matches!(origin, Origin::Pinned(_)) {
            self.last_serial += 1;
            entry.serial = self.last_serial;
        }
        self.relocate(key, address, origin);
    }

    pub fn is_on_gpu(&self) -> bool {
        self.session.is_gpu()
    }

    /// Gives an entry other memory.
    pub fn relocate(&mut self, key: Key, address: u64, origin: Origin) {
        self.unindex(key);
        let entry = &mut self.entries[key];
        (entry.address, entry.origin) = (address, origin);
        if self.indexes_all || origin == Origin::Separate {
            self.index_address(key);
        }
    }

    fn unindex(&mut self, key: Key) {
        let entry = &mut self.entries[key];
        match entry.origin {
            _ if !std::mem::take(&mut entry.indexed) => None,
            Origin::Pinned(_) => self.pinned_by_address.remove(&entry.address),
            _ => self.by_address.remove(&entry.address),
        };
    }

    /// All entries. The walk also takes time for the slots of freed ones.
    pub fn entries(&self) -> impl Iterator<Item = (Key, &Entry)> {
        self.entries.iter()
    }

    pub fn take_keepers(&mut self) -> Vec<Keeper> {
        self.entries.values_mut().filter_map(|entry| entry.extras.as_mut()?.keeper.take()).collect()
    }

    /// Removes everything but pinned memory, which may outlive its session.
    pub fn clear_device_memory(&mut self) {
        let on_device =
            self.entries.iter().filter(|(_, entry)| !matches!(entry.origin, Origin::Pinned(_)));
        let keys: Vec<_> = on_device.map(|(key, _)| key).collect();
        keys.into_iter().for_each(|key| self.remove(key));
    }

    /// The owning handle of a live entry.
    #[inline]
    pub fn whole(&self, key: Key) -> Span {
        let Entry { serial, bytes, address, .. } = self.entries[key];
        Span::owning(self.session, key.data().as_ffi(), serial, address, bytes)
    }

    /// Uses all of an entry, for writing if it can be written.
    pub fn whole_use(&self, key: Key, write: bool) -> Use {
        let entry = &self.entries[key];
        Use::new(key, 0..entry.bytes, write && !entry.origin.is_read_only())
    }

    #[inline(always)]
    pub fn entry(&self, key: Key) -> Option<&Entry> {
        self.entries.get(key)
    }

    #[inline(always)]
    pub fn entry_mut(&mut self, key: Key) -> Option<&mut Entry> {
        self.entries.get_mut(key)
    }

    /// The entry that a handle names, if the handle is this session's, alive and in bounds.
    #[inline(always)]
    pub fn get(&self, span: &Span) -> Option<(Key, &Entry)> {
        let key = Key::from(KeyData::from_ffi(span.key));
        let entry = self.entries.get(key)?;
        let good = (span.session == self.session || span.session == SessionId::FOREIGN)
            && span.serial == entry.serial
            && span.range().end <= entry.bytes;
        good.then_some((key, entry))
    }

    /// Like `get`, with the reason for a refusal.
    #[inline]
    pub fn resolve(&self, span: &Span) -> Result<Key> {
        self.get(span).map(|(key, _)| key).ok_or_else(|| self.refusal(span))
    }

    #[cold]
    pub fn refusal(&self, span: &Span) -> Error {
        match (self.session.admit(span.session), self.get(&Span { offset: 0, bytes: 0, ..*span })) {
            (Err(foreign), _) => foreign,
            (_, Some(_)) => Error::ForgedHandle,
            (_, None) if self.is_closing => Error::Closed,
            (_, None) => Error::Freed,
        }
    }

    /// Like `resolve`, for freeing or resizing.
    pub fn resolve_owner(&self, span: &Span) -> Result<Key> {
        let key = self.resolve(span)?;
        match (&self[key], span.can_free) {
            (entry @ Entry { origin: Origin::Variable { .. }, .. }, _) => {
                Err(Error::NotOwner { what: entry.name() })
            }
            (Entry { origin: Origin::Foreign, .. }, _) => Err(Error::NotOwner {
                what: "cust's memory, which goes when cust drops it,".into(),
            }),
            (entry, false) if entry.keeper().is_some() => Err(Error::NotOwner {
                what: "the buffer of an imported tensor, which goes when that is released,".into(),
            }),
            (entry, false) if entry.has_owner && span.bytes == entry.bytes => {
                Err(Error::NotOwner {
                    what: format!("{}, which goes when its owner is dropped,", entry.name()),
                })
            }
            (entry, false) => Err(Error::NotOwner { what: format!("a slice of {}", entry.name()) }),
            _ => Ok(key),
        }
    }

    pub fn last_serial(&self) -> u64 {
        self.last_serial
    }

    pub fn keys(&mut self) -> Vec<Key> {
        let list = || {
            let numbered = self.entries.iter_mut().zip(0..);
            numbered
                .map(|((key, entry), place)| {
                    entry.place_in_list = place;
                    key
                })
                .collect()
        };
        self.listed.get_or_insert_with(list).clone()
    }

    /// Lets `find` see an entry.
    pub fn index_address(&mut self, key: Key) {
        let entry = &mut self.entries[key];
        let index = match entry.origin {
            Origin::Module
            | Origin::Spilled
            | Origin::Foreign
            | Origin::Adopted { is_alias: true, .. } => return,
            Origin::Pinned(_) => &mut self.pinned_by_address,
            _ => &mut self.by_address,
        };
        // A compiler may give equal constants one address. The index keeps the first entry for it.
        if !entry.indexed && entry.bytes > 0 && entry.life != Life::Freed {
            entry.indexed = *index.entry(entry.address).or_insert(key) == key;
        }
    }

    /// Lets `find` see every entry, now and from now on. Only the first call takes time.
    pub fn index_all_addresses(&mut self) {
        if !std::mem::replace(&mut self.indexes_all, true) {
            let keys: Vec<_> = self.entries.keys().collect();
            keys.into_iter().for_each(|key| self.index_address(key));
        }
    }

    /// From the first address that `find` can see to just past the last, and the same for pinned memory.
    pub fn known_addresses(&self) -> [Range<u64>; 2] {
        [&self.by_address, &self.pinned_by_address].map(|index| {
            let ends = index.first_key_value().zip(index.last_key_value());
            ends.map_or(0..0, |((&start, _), (&last, &key))| {
                start..last + self[key].bytes as u64 + 1
            })
        })
    }

    /// The pinned memory that an address is in.
    pub fn pinned_at(&self, address: u64) -> Option<Key> {
        let (&start, &key) = self.pinned_by_address.range(..=address).next_back()?;
        (address - start < self[key].bytes as u64).then_some(key)
    }

    /// The entry for all memory that is not the session's, on a GPU.
    pub fn foreign(&self) -> Option<Key> {
        self.session.is_gpu().then(|| KeyData::from_ffi(Span::FOREIGN_KEY).into())
    }

    /// An indexed entry that holds some of the addresses. The range must not be empty.
    pub fn find(&self, addresses: Range<u64>) -> Option<Key> {
        let (&start, &key) = self.by_address.range(..addresses.end).next_back()?;
        (start + self.entries[key].bytes as u64 > addresses.start).then_some(key)
    }
}

impl std::ops::Index<Key> for Registry {
    type Output = Entry;

    #[inline(always)]
    fn index(&self, key: Key) -> &Entry {
        &self.entries[key]
    }
}

impl std::ops::IndexMut<Key> for Registry {
    #[inline(always)]
    fn index_mut(&mut self, key: Key) -> &mut Entry {
        &mut self.entries[key]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Device;

    fn registry() -> Registry {
        let device = Device { ordinal: None, name: String::new(), memory: 0, processors: 1 };
        Registry::new(SessionId::next(&device))
    }

    #[test]
    fn a_handle_is_refused_even_if_its_slot_version_comes_round_again() {
        let mut registry = registry();
        let (old, _) = registry.insert(256, 8, Origin::Separate, Tag::BYTES);
        registry.remove(registry.resolve(&old).unwrap());
        let (new, _) = registry.insert(256, 8, Origin::Separate, Tag::BYTES);
        assert_eq!(registry.resolve(&Span { key: new.key, ..old }), Err(Error::Freed));
        assert_eq!(registry.resolve(&Span { bytes: 9, ..new }), Err(Error::ForgedHandle));
    }

    #[test]
    fn an_address_follows_its_memory_to_the_next_owner() {
        let mut registry = registry();
        let (_, old) = registry.insert(1024, 100, Origin::Separate, Tag::BYTES);
        assert_eq!([1023, 1123, 1124].map(|at| registry.find(at..at + 1)), [None, Some(old), None]);
        assert_eq!(registry.find(0..5000), Some(old));
        registry.remove(old);
        assert_eq!(registry.find(1123..1124), None);
        let (_, new) = registry.insert(512, 1000, Origin::Separate, Tag::BYTES);
        assert_eq!(registry.find(1123..1124), Some(new));
    }

    #[test]
    fn the_list_has_exactly_the_entries_that_are_left() {
        let mut registry = registry();
        let mut insert = || registry.insert(0, 0, Origin::Empty, Tag::BYTES).1;
        let [first, second, third] = [insert(), insert(), insert()];
        assert_eq!(registry.keys(), [first, second, third]);
        registry.remove(first);
        let (_, fourth) = registry.insert(0, 0, Origin::Empty, Tag::BYTES);
        registry.remove(third);
        assert_eq!(registry.keys(), [fourth, second]);
    }
}
