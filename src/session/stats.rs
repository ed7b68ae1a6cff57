//! What a session holds.

use super::Session;
use super::state::State;
use crate::Result;
use crate::tracking::registry::Entry;
use crate::types::buffer::Span;
use std::fmt;
use std::panic::Location;

/// A session's use of memory. Variables and adopted memory don't count.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The allocations that have not been freed.
    pub live_buffers: usize,
    /// Their size.
    pub live_bytes: usize,
    /// The most that `live_bytes` has been.
    pub peak_bytes: usize,
    /// The device memory taken from the driver, in use or not.
    pub reserved_bytes: usize,
    /// The host memory that is pinned for [`Pinned`](crate::Pinned), in use or not.
    pub pinned_bytes: usize,
    /// The host memory that is pinned for pageable copies.
    pub staging_bytes: usize,
}

/// One live allocation. It displays as `buffer "weights" (1,000 × f32), allocated at main.rs:12`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct BufferInfo {
    /// What [`label`](crate::Stream::label) named it.
    pub label: Option<String>,
    /// The type that it was allocated with.
    pub element: &'static str,
    /// The number of elements.
    pub len: usize,
    /// Its size.
    pub bytes: usize,
    /// The call that allocated it, if that was in Rust.
    pub site: Option<&'static Location<'static>>,
}

impl BufferInfo {
    pub(super) fn of(entry: &Entry) -> Self {
        let (tag, bytes, (element, size)) = (entry.tag, entry.bytes, (entry.tag.element)());
        let label = entry.label().map(String::from);
        // A place in this library, such as a C function, would tell the user nothing.
        let site = tag
            .site
            .filter(|site| !site.file().starts_with(file!().trim_end_matches("session/stats.rs")));
        Self { label, element, len: bytes / size, bytes, site }
    }
}

impl fmt::Display for BufferInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut len = self.len.to_string();
        (1..len.len()).rev().skip(2).step_by(3).for_each(|place| len.insert(place, ','));
        match &self.label {
            Some(label) => write!(f, "buffer {label:?} ({len} × {})", self.element)?,
            None => write!(f, "a buffer ({len} × {})", self.element)?,
        }
        self.site.map_or(Ok(()), |site| write!(f, ", allocated at {}:{}", site.file(), site.line()))
    }
}

impl State {
    /// Oldest first.
    pub fn live_buffers(&self) -> Vec<(Span, BufferInfo)> {
        let owned = self.buffers.iter().filter(|(_, entry)| entry.origin.is_owned());
        let mut live: Vec<_> =
            owned.map(|(key, entry)| (self.buffers.whole(key), BufferInfo::of(entry))).collect();
        live.sort_by_key(|(span, _)| span.serial);
        live
    }
}

impl Session {
    /// How much memory the session holds.
    pub fn stats(&self) -> Result<Stats> {
        let state = self.core().lock()?;
        Ok(Stats {
            live_buffers: state.device.live_buffers,
            live_bytes: state.device.live_bytes,
            peak_bytes: state.device.peak_bytes,
            reserved_bytes: state.device.reserved(),
            pinned_bytes: state.pinned.reserved(),
            staging_bytes: self.core().staging.bytes()
                + state.outbox.as_ref().map_or(0, |_| super::outbox::BYTES),
        })
    }

    /// The allocations that have not been freed, oldest first.
    pub fn live_buffers(&self) -> Result<Vec<BufferInfo>> {
        Ok(self.core().lock()?.live_buffers().into_iter().map(|(_, info)| info).collect())
    }
}
