//! The public operations. They validate once, for both backends.

mod addresses;
mod adoption;
mod alloc;
mod arg;
mod builder;
mod check;
mod claim;
mod copy;
mod device_pool;
mod event;
mod fill;
mod host_data;
mod launch;
mod lending;
mod module;
mod order;
mod outbox;
mod pinned;
mod pinned_pool;
mod raw_copy;
mod ring;
mod schedule;
mod scope;
mod staging;
mod state;
mod stats;
mod stream;
#[cfg(test)]
mod tests;
mod transfer;

pub(crate) use arg::AsArg;
pub use arg::{Arg, Args, Argument};
pub use builder::Builder;
pub use check::Check;
pub use event::Event;
pub use host_data::{HostDestination, HostSource};
pub use lending::Lend;
pub use module::{Kernel, Module};
pub use pinned::{Pinned, PinnedSlice, PinnedSliceMut};
pub use raw_copy::CopyFrom;
pub use scope::{Keep, Keeper};
pub use stats::{BufferInfo, Stats};
pub use stream::Stream;

use crate::Result;
use crate::driver::Queue;
use state::Core;
use std::fmt;

/// Owns buffers on one device, and lends out [`Buffer`](crate::Buffer) handles to them.
///
/// It dereferences to its default [`Stream`], which has the operations: allocation, copies and
/// launches. On a GPU that stream is ordered with CUDA's legacy stream, so a plain `<<<>>>` launch
/// needs no synchronisation.
///
/// Threads can share a session. Dropping it waits for its work and frees its buffers.
pub struct Session {
    default: Stream,
}

impl Session {
    /// Opens GPU 0 in a build with the `cuda` feature, and the CPU backend otherwise.
    /// `DEVSESSION_BACKEND=cpu` or `cuda` overrides that. It never falls back by itself.
    pub fn new() -> Result<Self> {
        Self::builder().open()
    }

    /// Opens the GPU with this number.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Self::builder().cuda(ordinal).open()
    }

    /// Opens the CPU backend, which runs the same kernel source without a GPU.
    pub fn cpu() -> Result<Self> {
        Self::builder().cpu().open()
    }

    /// Settings for a session: its device, budget, heap, staging and checking.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Makes another stream, whose work can overlap with that of the others.
    pub fn stream(&self) -> Result<Stream> {
        Stream::open(self.core(), Queue::new(&self.core().driver, false)?, self.scope.clone())
    }

    /// Blocks until the work on all of the session's streams has run. It also reports an error that
    /// dropping a stream, a module or pinned memory could not.
    pub fn synchronize(&self) -> Result<()> {
        self.core().wait_for_streams(&mut self.core().lock()?)?;
        self.core().driver.take_deferred()
    }

    /// Returns to the system the device, pinned and staging memory that nothing uses. Blocks until
    /// the work that last used it is done.
    pub fn trim(&self) -> Result<()> {
        let core = self.core();
        core.release_idle_blocks()?;
        let idle = core.lock()?.pinned.remove_idle();
        drop(idle);
        core.release_outbox()?;
        core.staging.release_idle();
        core.driver.take_deferred()
    }

    /// Does what dropping the session does, and reports what went wrong.
    pub fn close(self) -> Result<()> {
        let (outcome, driver) = (self.shut(), self.core().driver.clone());
        driver.process.check()?;
        drop(self);
        driver.release_spare_events();
        outcome.and(driver.take_deferred())
    }

    fn shut(&self) -> Result<()> {
        if self.core().lock_anyway()?.closed {
            return Ok(());
        }
        let audit = self.audit();
        audit.and(self.core().shut()).and(self.core().driver.take_deferred())
    }
}

impl Core {
    fn shut(&self) -> Result<()> {
        let mut state = self.lock_anyway()?;
        state.closed = true;
        while !state.claims.is_empty() {
            self.unclaimed.wait(&mut state);
        }
        let outcome = self.wait_for_streams(&mut state);
        state.schedule.open_streams().into_iter().for_each(|stream| state.schedule.retire(stream));
        state.buffers.clear();
        let memory =
            (std::mem::take(&mut state.device), state.pinned.remove_idle(), state.outbox.take());
        drop(state);

        let builtin = self.builtin.lock().take();
        drop((memory, builtin));
        self.staging.release_idle();
        self.staging.crew.dismiss();
        outcome.and(self.driver.health())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // A scope's view of the session does not own it.
        if self.scope.is_none() {
            match self.shut() {
                Ok(()) | Err(crate::Error::Forked) => {}
                Err(error) => {
                    check::report(format_args!("while dropping {}: {error}", self.core().id))
                }
            }
        }
    }
}

impl std::ops::Deref for Session {
    type Target = Stream;

    #[inline]
    fn deref(&self) -> &Stream {
        &self.default
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Session({})", self.core().id)
    }
}
