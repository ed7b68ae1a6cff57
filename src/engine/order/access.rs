//! What an operation does to memory.

use std::ops::Range;

/// Names an entry of the registry.
pub(crate) type Key = slotmap::DefaultKey;

/// An empty range overlaps nothing.
#[inline]
fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
}

/// Bytes that are read, or perhaps written.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Access {
    pub range: Range<usize>,
    pub write: bool,
}

impl Access {
    /// Whether the order of the two matters.
    #[inline]
    pub fn conflicts(&self, other: &Self) -> bool {
        overlap(&self.range, &other.range) && (self.write || other.write)
    }

    #[inline]
    pub fn covers(&self, other: &Range<usize>) -> bool {
        self.range.start <= other.start && other.end <= self.range.end
    }

    #[inline]
    pub fn union(&self, other: &Self) -> Self {
        let range = self.range.start.min(other.range.start)..self.range.end.max(other.range.end);
        Self { range, write: self.write || other.write }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Plain,
    /// The buffer is about to be freed or moved, so even a read keeps other callers out. It need not be
    /// resident.
    Last,
    /// The use stands for a table's group of targets (see `reach.rs`), and touches none of the table's bytes.
    Group,
    /// The use stands for another table's group that the operation borrows, or is a read that keeps a
    /// table's links from changing meanwhile.
    BorrowedGroup,
}

impl Role {
    #[inline]
    pub fn is_for_group(self) -> bool {
        matches!(self, Self::Group | Self::BorrowedGroup)
    }
}

/// An access to one entry.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Use {
    pub key: Key,
    pub access: Access,
    pub role: Role,
}

impl Use {
    #[inline(always)]
    pub fn new(key: Key, range: Range<usize>, write: bool) -> Self {
        Self { key, access: Access { range, write }, role: Role::Plain }
    }
}
