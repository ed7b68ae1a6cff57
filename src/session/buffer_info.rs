//! What reports say about one buffer.

use crate::engine::{Entry, Origin};
use std::fmt;
use std::panic::Location;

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
    /// Whether it is on the host now.
    pub spilled: bool,
    #[cfg(feature = "capi")]
    place: Option<crate::host::place::Place>,
}

impl BufferInfo {
    pub(crate) fn of(entry: &Entry) -> Self {
        let (tag, bytes, (element, size, _)) = (entry.tag, entry.bytes, (entry.tag.element)());
        let label = entry.label().map(String::from);
        let spilled = entry.origin == Origin::Spilled;
        Self {
            label,
            element,
            len: bytes / size,
            bytes,
            site: tag.users_site(),
            spilled,
            #[cfg(feature = "capi")]
            place: entry.extras.as_ref().and_then(|extras| extras.place),
        }
    }
}

/// With commas between its thousands.
pub(crate) fn grouped(number: usize) -> String {
    let mut digits = number.to_string();
    (1..digits.len()).rev().skip(2).step_by(3).for_each(|place| digits.insert(place, ','));
    digits
}

impl fmt::Display for BufferInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let len = grouped(self.len);
        let size = match (self.element, self.site) {
            ("u8", None) => format!("{len} bytes"),
            (element, _) => format!("{len} × {element}"),
        };
        match &self.label {
            Some(label) => write!(f, "buffer {label:?} ({size})")?,
            None => write!(f, "a buffer ({size})")?,
        }
        #[cfg(feature = "capi")]
        self.place.map_or(Ok(()), |place| write!(f, ", allocated at {place}"))?;
        self.site.map_or(Ok(()), |site| write!(f, ", allocated at {}:{}", site.file(), site.line()))
    }
}
