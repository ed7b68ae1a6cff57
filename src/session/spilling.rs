//! Tells a session that spills what it can't know: what is needed next, never again, or always.

use super::stream::Stream;
use crate::{Handle, Result};

impl Stream {
    /// Starts to bring a [spilled](crate::Builder::spill) buffer back, and counts as a use of it. Does not
    /// wait for it to arrive. A slice stands for its whole buffer, here and in the next two.
    pub fn prefetch(&self, handle: impl Handle) -> Result<()> {
        self.engine()
            .prefetch(self.home(), &handle.span())
            .inspect(|()| self.engine().trace_memory())
    }

    /// Spills a buffer now, behind the work on it. Does not wait for it to arrive. It is an error if
    /// the session does not spill, or the buffer must stay.
    pub fn evict(&self, handle: impl Handle) -> Result<()> {
        self.engine().evict(&handle.span()).inspect(|()| self.engine().trace_memory())
    }

    /// Brings a buffer back and keeps it at one address on the device, or with `false` lets it be
    /// spilled again. In a session that does not spill, every buffer is kept anyway. One that is kept
    /// inside a recording stays for as long as that lives.
    pub fn keep_resident(&self, handle: impl Handle, keep: bool) -> Result<()> {
        if let Some(log) = self.log.as_ref().filter(|_| keep) {
            self.engine().hold(self.home(), &handle.span(), &log.hold()?)?;
        }
        self.engine().keep_resident(self.home(), &handle.span(), keep)
    }
}
