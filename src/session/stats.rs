//! What a session holds.

use super::buffer_info::BufferInfo;
use super::lifecycle::Session;
use super::stream::Stream;
use crate::Result;
use crate::engine::Entry;
use crate::types::handle::Span;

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
    /// The live allocations that are on the host now, in a session that [spills](crate::Builder::spill).
    pub spilled_buffers: usize,
    /// Their size, which is part of `live_bytes`.
    pub spilled_bytes: usize,
    /// The host memory that is taken for spilling, in use or not.
    pub spill_host_bytes: usize,
    /// All that spilling has copied to the host so far.
    pub copied_out_bytes: u64,
    /// All that it has copied back.
    pub copied_back_bytes: u64,
}

impl Stream {
    /// The allocations that have not been freed and that `wanted` accepts, oldest first.
    pub(crate) fn live(&self, wanted: impl Fn(&Entry) -> bool) -> Result<Vec<(Span, BufferInfo)>> {
        let describe = |entry: &Entry, span| wanted(entry).then(|| (span, BufferInfo::of(entry)));
        let mut live = self.engine().inspect_all(describe)?;
        live.sort_by_key(|(span, _)| span.serial);
        Ok(live)
    }
}

impl Session {
    /// How much memory the session holds. Does not block.
    pub fn stats(&self) -> Result<Stats> {
        let totals = self.engine().totals()?;
        Ok(Stats {
            live_buffers: totals.live.buffers,
            live_bytes: totals.live.bytes,
            peak_bytes: totals.live.peak_bytes,
            reserved_bytes: totals.reserved,
            pinned_bytes: totals.pinned,
            staging_bytes: self.core().transfer.bytes(),
            spilled_buffers: totals.spill.spilled_buffers,
            spilled_bytes: totals.spill.spilled_bytes,
            spill_host_bytes: totals.spill_host,
            copied_out_bytes: totals.spill.copied_out,
            copied_back_bytes: totals.spill.copied_back,
        })
    }

    /// The allocations that have not been freed, oldest first. Does not block.
    pub fn live_buffers(&self) -> Result<Vec<BufferInfo>> {
        Ok(self.live(|_| true)?.into_iter().map(|(_, info)| info).collect())
    }
}
