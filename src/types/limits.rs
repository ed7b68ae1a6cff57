//! The limits on what callers bring. `docs/errors.md` lists them.

use crate::{Error, Result};

pub(crate) struct Limit {
    what: &'static str,
    pub max: usize,
}

pub(crate) const SOURCE_BYTES: Limit = Limit { what: "the source's size in bytes", max: 16 << 20 };
pub(crate) const ALL_SOURCE_BYTES: Limit =
    Limit { what: "the size in bytes of all included files", max: 128 << 20 };
pub(crate) const TOKENS: Limit =
    Limit { what: "the number of tokens read and made by macros", max: 20 << 20 };
pub(crate) const INCLUDE_DEPTH: Limit = Limit { what: "the depth of nested includes", max: 200 };
pub(crate) const IMAGE_BYTES: Limit = Limit { what: "the module's size in bytes", max: 1 << 30 };
pub(crate) const INCLUDES: Limit = Limit { what: "the number of included files", max: 4096 };
pub(crate) const NAME_BYTES: Limit =
    Limit { what: "the length of a name, label or define", max: 4096 };
pub(crate) const NESTING: Limit = Limit { what: "the source's bracket nesting", max: 256 };
pub(crate) const ARGUMENTS: Limit = Limit { what: "the number of arguments", max: 4096 };
pub(crate) const ARGUMENT_BYTES: Limit =
    Limit { what: "the size in bytes of a kernel's parameters", max: 32764 };
pub(crate) const AXES: Limit = Limit { what: "the number of a tensor's axes", max: 64 };
pub(crate) const STREAMS: Limit = Limit { what: "the number of streams", max: 1024 };
#[cfg(feature = "nccl")]
pub(crate) const RANKS: Limit = Limit { what: "the number of ranks", max: i32::MAX as usize };
pub(crate) const STAGING_CHUNK: Limit = Limit { what: "the staging chunk's size", max: 32 << 20 };

/// `max` depends on the device.
pub(crate) fn heap(max: usize) -> Limit {
    Limit { what: "the device heap's size in bytes", max }
}

impl Limit {
    pub fn check(&self, found: usize) -> Result<()> {
        if found > self.max {
            return Err(Error::Limit { what: self.what, found, limit: self.max });
        }
        Ok(())
    }
}

/// No address space is this large, so sizes below it can be rounded up and summed freely.
const MAX_BYTES: usize = 1 << 60;

/// The size in bytes of `len` elements of `size` bytes.
#[inline]
pub(crate) fn byte_size(len: usize, size: usize) -> Result<usize> {
    match len.checked_mul(size) {
        Some(bytes) if bytes <= MAX_BYTES => Ok(bytes),
        _ => Err(Error::SizeOverflow { len, size }),
    }
}
