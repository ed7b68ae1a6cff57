//! The live buffers of a session, and the check that every handle passes.

use super::pool::Piece;
use super::usage::Usage;
use crate::types::buffer::{SessionId, Span, element_size};
use crate::{Error, Result};
use slotmap::{DefaultKey, Key as _, KeyData, SlotMap};
use std::collections::BTreeMap;
use std::panic::Location;

pub(crate) type Key = DefaultKey;

/// Where a buffer's memory came from, and so where it goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Empty,
    Pool(Piece),
    /// A driver allocation of its own.
    Separate,
    Adopted,
    Variable {
        read_only: bool,
    },
}

impl Origin {
    /// Whether the session allocated it.
    #[inline]
    pub fn is_owned(self) -> bool {
        matches!(self, Self::Empty | Self::Pool(_) | Self::Separate)
    }
}

/// What reports say about a buffer.
#[derive(Clone, Copy)]
pub(crate) struct Tag {
    /// Gives the element's name and size.
    pub element: fn() -> (&'static str, usize),
    pub site: Option<&'static Location<'static>>,
}

impl Tag {
    pub const BYTES: Self = Self { element: || ("u8", 1), site: None };

    #[inline]
    #[track_caller]
    pub fn of<T>() -> Self {
        Self {
            element: || (std::any::type_name::<T>(), element_size::<T>()),
            site: Some(Location::caller()),
        }
    }
}

/// What few buffers have, kept apart so that allocation does not pay for it.
#[derive(Default)]
pub(crate) struct Extras {
    pub label: Option<String>,
    /// The buffers whose addresses are stored in this one, by the offset of the address.
    pub links: BTreeMap<usize, Span>,
    /// Streams on which foreign code may queue work on this buffer now, once for each loan.
    pub exposed: Vec<usize>,
    /// Those among them whose loan never ends.
    pub exposed_for_good: Vec<usize>,
    /// Whether it holds pointers into itself, through which a kernel may reach all of it.
    pub nested: bool,
}

pub(crate) struct Entry {
    pub serial: u64,
    pub address: u64,
    pub bytes: usize,
    pub origin: Origin,
    pub tag: Tag,
    pub usage: Usage,
    pub extras: Option<Box<Extras>>,
}

impl Entry {
    pub fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    pub fn label(&self) -> Option<&str> {
        self.extras.as_ref()?.label.as_deref()
    }

    #[inline]
    pub fn exposed(&self) -> &[usize] {
        self.extras.as_ref().map_or(&[], |extras| &extras.exposed)
    }

    #[inline]
    pub fn is_nested(&self) -> bool {
        self.extras.as_ref().is_some_and(|extras| extras.nested)
    }

    /// How an error refers to it.
    pub fn name(&self) -> String {
        match (self.label(), self.origin) {
            (Some(label), Origin::Variable { .. }) => format!("variable `{label}`"),
            (Some(label), _) => format!("buffer {label:?}"),
            (None, _) => "the buffer".into(),
        }
    }

    fn holds(&self, address: u64) -> bool {
        address.wrapping_sub(self.address) < self.bytes as u64
    }
}

pub(crate) struct Registry {
    session: SessionId,
    entries: SlotMap<Key, Entry>,
    last_serial: u64,
    /// Whether any entry has ever had a link.
    pub has_links: bool,
    /// Earlier answers of `find`, by start address. They may be stale, so allocation and `free`
    /// never touch this.
    found: BTreeMap<u64, Key>,
}

impl Registry {
    pub fn new(session: SessionId) -> Self {
        Self {
            session,
            entries: SlotMap::new(),
            last_serial: 0,
            has_links: false,
            found: BTreeMap::new(),
        }
    }

    #[inline(always)]
    pub fn insert(&mut self, address: u64, bytes: usize, origin: Origin, tag: Tag) -> (Span, Key) {
        self.last_serial += 1;
        let (serial, usage) = (self.last_serial, Usage::default());
        let key =
            self.entries.insert(Entry { serial, address, bytes, origin, tag, usage, extras: None });
        (Span::owning(self.session, key.data().as_ffi(), serial, address, bytes), key)
    }

    /// The owning handle of a live entry.
    #[inline]
    pub fn whole(&self, key: Key) -> Span {
        let Entry { serial, bytes, address, .. } = self.entries[key];
        Span::owning(self.session, key.data().as_ffi(), serial, address, bytes)
    }

    /// The entry that a handle names, if the handle is this session's, alive and in bounds.
    #[inline(always)]
    pub fn get(&self, span: &Span) -> Option<(Key, &Entry)> {
        let key = Key::from(KeyData::from_ffi(span.key));
        let entry = self.entries.get(key)?;
        let good = span.session == self.session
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
    fn refusal(&self, span: &Span) -> Error {
        match (self.session.admit(span.session), self.get(&Span { offset: 0, bytes: 0, ..*span })) {
            (Err(foreign), _) => foreign,
            (_, Some(_)) => Error::ForgedHandle,
            (_, None) => Error::Freed,
        }
    }

    #[inline]
    pub fn remove(&mut self, key: Key) {
        self.entries.remove(key);
    }

    pub fn clear(&mut self) {
        self.entries.clear();
    }

    /// The entry that holds `address`. The first search for a buffer takes linear time.
    pub fn find(&mut self, address: u64) -> Option<Key> {
        let remembered = self.found.range(..=address).next_back().map(|(_, &key)| key);
        if remembered
            .and_then(|key| self.entries.get(key))
            .is_some_and(|entry| entry.holds(address))
        {
            return remembered;
        }
        let (key, entry) = self.entries.iter().find(|(_, entry)| entry.holds(address))?;
        if self.found.len() > 2 * self.entries.len() + 64 {
            self.found.clear();
        }
        // A stale answer that starts inside this buffer would hide it from later searches.
        while let Some((&stale, _)) = self.found.range(entry.address..=address).next() {
            self.found.remove(&stale);
        }
        self.found.insert(entry.address, key);
        Some(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Key, &Entry)> {
        self.entries.iter()
    }
}

impl std::ops::Index<Key> for Registry {
    type Output = Entry;

    #[inline]
    fn index(&self, key: Key) -> &Entry {
        &self.entries[key]
    }
}

impl std::ops::IndexMut<Key> for Registry {
    #[inline]
    fn index_mut(&mut self, key: Key) -> &mut Entry {
        &mut self.entries[key]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Device;

    fn registry() -> Registry {
        let device = Device { ordinal: Some(1), name: String::new(), memory: 0, processors: 1 };
        Registry::new(SessionId::next(&device))
    }

    #[test]
    fn a_handle_is_refused_even_if_its_slot_version_comes_round_again() {
        let mut registry = registry();
        let (old, _) = registry.insert(256, 8, Origin::Adopted, Tag::BYTES);
        registry.remove(registry.resolve(&old).unwrap());
        let (new, _) = registry.insert(256, 8, Origin::Adopted, Tag::BYTES);
        assert_eq!(registry.resolve(&Span { key: new.key, ..old }), Err(Error::Freed));
        assert_eq!(registry.resolve(&Span { bytes: 9, ..new }), Err(Error::ForgedHandle));
    }

    #[test]
    fn a_remembered_address_follows_its_memory_to_the_next_owner() {
        let mut registry = registry();
        registry.insert(1024, 100, Origin::Adopted, Tag::BYTES);
        let old = registry.find(1123).unwrap();
        assert_eq!(registry.find(1124), None);
        registry.remove(old);
        assert_eq!(registry.find(1123), None);
        let (new, _) = registry.insert(512, 1000, Origin::Adopted, Tag::BYTES);
        assert_eq!(registry.find(1123), registry.resolve(&new).ok());
    }
}
