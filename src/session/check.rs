//! The checking modes, which find the overruns that a pool would hide.

use crate::{Error, Result};
use std::io::Write;

pub(crate) const GUARD_BYTES: usize = 1024;

/// How closely a session watches its kernels. `DEVSESSION_CHECK` or
/// [`Builder::check`](crate::Builder::check) sets it.
///
/// Both modes wait after each launch, and list on standard error at close or exit what was never freed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Check {
    /// No checks and no cost: the default, and `DEVSESSION_CHECK=0`.
    Off,
    /// `DEVSESSION_CHECK=1`: a write within 1 KiB outside a buffer is an
    /// [`Overrun`](Error::Overrun). New memory is filled with `0xff`, and freed memory with `0xdd`.
    Guards,
    /// `DEVSESSION_CHECK=separate`: each buffer is a driver allocation of its exact size, so that
    /// compute-sanitizer sees what goes outside it.
    Separate,
}

impl Check {
    pub(crate) fn from_environment() -> Result<Self> {
        match std::env::var_os("DEVSESSION_CHECK")
            .unwrap_or_default()
            .to_string_lossy()
            .to_lowercase()
            .trim()
        {
            "" | "0" => Ok(Self::Off),
            "1" => Ok(Self::Guards),
            "separate" => Ok(Self::Separate),
            other => Err(Error::invalid(
                "DEVSESSION_CHECK",
                format!("{other:?} is none of `0`, `1` and `separate`"),
            )),
        }
    }

    pub(crate) fn guard_bytes(self) -> usize {
        if self == Self::Guards { GUARD_BYTES } else { 0 }
    }
}

/// Tells the user what no caller is left to hear.
pub(crate) fn report(message: std::fmt::Arguments<'_>) {
    _ = writeln!(std::io::stderr(), "devsession: {message}");
}
