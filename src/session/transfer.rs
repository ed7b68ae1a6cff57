//! Chooses how bytes cross between the host and the device: straight through the driver, through
//! the staging ring, or from pinned memory without waiting.

use super::Stream;
use super::pinned::Region;
use crate::Result;
use crate::backend::Op;
use crate::books::usage::Access;
use crate::buffer::Span;
use crate::host::bytes::{self, Blob, Bytes};
use crate::host::memcpy;

impl Stream {
    /// Copies what `parts` lay out to the span. It is done with them on return.
    pub(crate) fn send(&self, span: &Span, parts: &[(usize, Bytes<'_>)]) -> Result<()> {
        let (core, bytes) = (self.core(), span.bytes);
        let claim = self.claim(span, true)?;
        if bytes == 0 {
            return claim.queued();
        }
        let contiguous = match parts {
            [(0, whole)] if whole.len() == bytes => Some(whole.start()),
            _ => None,
        };
        let small = bytes <= core.staging.k[0].min(core.staging.chunk());
        let mut packed;
        let from = match contiguous {
            Some(from) if small || self.is_pinned(from, bytes)? => from,
            None if small => {
                packed = Blob::zeroed(bytes)?;
                let start = packed.bytes_mut().as_mut_ptr();
                // SAFETY: the blob holds that many bytes.
                unsafe { bytes::gather(parts, 0..bytes, start, memcpy::cached) };
                start
            }
            _ => {
                claim.wait()?;
                // SAFETY: the range is claimed, and the work before the claim is done.
                unsafe { core.staging.upload(claim.address, parts, bytes) }?;
                return claim.finished();
            }
        };
        // SAFETY: the range is claimed, and the backend is done with the source on return.
        unsafe {
            core.driver.enqueue(
                self.queue().raw,
                Op::Upload { to: claim.address, from, bytes, pinned: false },
            )
        }?;
        claim.queued()
    }

    /// Copies the span to `to`, and blocks until it has arrived.
    ///
    /// # Safety
    /// `to` is writable for the span's size.
    pub(crate) unsafe fn fetch(&self, span: &Span, to: *mut u8) -> Result<()> {
        let (core, queue, bytes) = (self.core(), self.queue(), span.bytes);
        let claim = self.claim(span, false)?;
        if bytes == 0 {
            return claim.queued();
        }
        let (from, small) = (claim.address, bytes <= core.staging.k[1].min(core.staging.chunk()));
        // SAFETY: the range is claimed, and each way has been waited for when it returns.
        unsafe {
            if !small && !self.is_pinned(to, bytes)? {
                claim.wait()?;
                core.staging.download(from, to, bytes)?;
            } else if !(small
                && core.staging.k[6] == 1
                && core.staging.bounce(queue, from, to, bytes)?)
            {
                core.driver.enqueue(queue.raw, Op::Download { to, from, bytes })?;
                core.driver.drain(queue)?;
            }
        }
        claim.finished()
    }

    /// Queues a copy between the span and this session's pinned memory of the same size.
    pub(super) fn exchange(&self, span: &Span, host: &Region<'_>, upload: bool) -> Result<()> {
        let (core, stream, bytes) = (self.core(), self.index(), span.bytes);
        let mut state = core.lock()?;
        let uses = core.admit(&mut state, |state| Ok([state.using(span, upload)?]))?;
        if bytes == 0 {
            return Ok(());
        }
        let state = &mut *state;
        let (address, access) =
            (state.address(&uses[0]), Access { range: host.range(), write: !upload });
        for tick in state.pinned.usage(host.key).hazards(&access) {
            state.schedule.follow(stream, tick)?;
        }
        state.before(stream, &uses)?;
        let op = match upload {
            true => Op::Upload { to: address, from: host.start, bytes, pinned: true },
            false => Op::Download { to: host.start, from: address, bytes },
        };
        // SAFETY: it follows all conflicting work on both sides, and the host can touch or reuse
        // the pinned range only after waiting for the use that is recorded next.
        let tick = unsafe { state.schedule.submit(stream, op) }?;
        state.pinned.usage(host.key).record(access, tick, &state.schedule.timeline);
        let marked = state.schedule.single_out(stream);
        state.after(tick, &uses).and(marked)
    }

    fn is_pinned(&self, start: *const u8, bytes: usize) -> Result<bool> {
        self.core().driver.call(|backend| backend.is_pinned(start, bytes))
    }
}
