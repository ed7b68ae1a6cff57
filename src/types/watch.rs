//! What a checking mode tells the CPU backend about one launch, and what that finds.

use crate::Error;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

pub(crate) struct Watch {
    pub kernel: Arc<str>,
    pub given: Vec<Given>,
    /// The kernel's first mistake, which ends the launch and leaves the session as it is.
    pub finding: OnceLock<Error>,
}

/// Memory that a kernel may use.
pub(crate) struct Given {
    pub addresses: Range<u64>,
    pub write: bool,
    /// How a report refers to it.
    pub name: String,
    /// Whether other code may have written it, so that no byte is known to be unwritten.
    pub is_written_unseen: bool,
    /// If it holds rows, which the kernel is given only through their table.
    pub rows: Option<RowBounds>,
}

/// Where a buffer of rows has its parts, in bytes from its start. The values come first.
#[derive(Clone, Copy)]
pub(crate) struct RowBounds {
    pub offsets: usize,
    pub table: usize,
    pub count: usize,
    /// The size of a value, which the offsets count in.
    pub unit: usize,
}
