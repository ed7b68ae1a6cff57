//! Notices that the process has forked, for the cost of one load.

use crate::{Error, Result};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process in which something was made.
#[derive(Clone, Copy)]
pub(crate) struct Process(u32);

impl Process {
    pub fn current() -> Self {
        extern "C" fn count_fork() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static WATCH: Once = Once::new();
        // SAFETY: the handler touches one atomic, which is allowed in a forked child.
        WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count_fork)) });
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether the caller is a child of that process. A child has none of the parent's threads,
    /// and may have inherited their locks, so it must neither lock nor join nor call the driver.
    #[inline]
    pub fn has_forked(self) -> bool {
        FORKS.load(Ordering::Relaxed) != self.0
    }

    #[inline]
    pub fn check(self) -> Result<()> {
        if self.has_forked() { Err(Error::Forked) } else { Ok(()) }
    }
}
