//! Tells a session that spills what it can't know: what is needed next, never again, or always.

use super::stream::Stream;
use crate::{DeviceMemory, Result};

impl Stream {
    /// Starts to bring a [spilled](crate::Builder::spill) buffer back, and counts as a use of it. Does
    /// not block. A slice stands for its whole buffer, here and in the next two.
    pub fn prefetch(&self, memory: impl DeviceMemory) -> Result<()> {
        self.engine().prefetch(self.in_engine(), &memory.span())
    }

    /// Spills a buffer now, behind the work on it. Does not block, but may have to pin host memory. It
    /// is an error if the session does not spill, or the buffer must stay.
    pub fn evict(&self, memory: impl DeviceMemory) -> Result<()> {
        self.engine().evict(&memory.span())
    }

    /// Brings a buffer back and keeps it at one address on the device, or with `false` lets it be
    /// spilled again. In a session that does not spill, every buffer is kept anyway. A buffer that is
    /// kept inside a recording stays for as long as the recording lives. Does not block.
    ///
    /// Passing `false` for a kept buffer also promises that no kernel will follow an address of it
    /// that a kernel has stored.
    pub fn keep_resident(&self, memory: impl DeviceMemory, keep: bool) -> Result<()> {
        if let Some(recorder) = self.recorder().filter(|_| keep) {
            recorder.keep_in_place(&memory.span())?;
        }
        self.engine().keep_resident(self.in_engine(), &memory.span(), keep)
    }
}
