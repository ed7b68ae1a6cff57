//! Chooses how bytes cross between the host and the device: straight through the driver, through
//! the staging ring, or from pinned memory without waiting.

use super::Stream;
use super::claim::Claim;
use super::outbox::SLOT_BYTES;
use super::pinned::Region;
use super::ring::Host;
use crate::Result;
use crate::backend::Op;
use crate::host::bytes::{self, Blob, Bytes};
use crate::host::memcpy;
use crate::tracking::usage::Access;
use crate::types::buffer::Span;

/// The driver puts an upload up to this size inside its command.
const MAX_INLINE: usize = 32 << 10;
/// Past this size, and past an outbox slot, the ring's threads gain more than waking them costs.
const MAX_BOUNCED: usize = 256 << 10;

impl Stream {
    /// Copies what `parts` lay out to the span. It is done with them on return.
    pub(crate) fn upload_pageable(&self, span: &Span, parts: &[(usize, Bytes<'_>)]) -> Result<()> {
        let (core, bytes) = (self.core(), span.bytes);
        let mut claim = self.claim(span, true)?;
        if bytes == 0 {
            return claim.queued();
        }
        let whole = match parts {
            [(0, whole)] if whole.len() == bytes => Some(whole.start()),
            _ => None,
        };
        let large = bytes > SLOT_BYTES.min(core.staging.chunk);
        let staged = large && !whole.map_or(Ok(false), |from| self.is_pinned(from, bytes))?;
        // SAFETY: the parts are borrowed, and lay out `bytes`.
        if staged && unsafe { self.relay(&claim, Host::From(parts), bytes) }? {
            return claim.finished();
        }

        let medium = !large && bytes > MAX_INLINE.min(core.staging.chunk / 4);
        let slot = if medium { core.slot_for(&mut claim)? } else { None };
        let upload = |offset: usize, from, bytes| {
            let op = Op::Upload {
                to: claim.address + offset as u64,
                from,
                bytes,
                pinned: slot.is_some(),
            };
            // SAFETY: the range is claimed. A slot is kept until the copy is done, and the backend is
            // done with any other source on return.
            unsafe { core.driver.enqueue(self.queue().raw, op) }
        };
        match (slot, whole) {
            (Some(slot), _) => {
                // SAFETY: the claim has the slot, which holds that many bytes.
                unsafe { bytes::gather(parts, 0..bytes, slot, memcpy::streaming) };
                upload(0, slot, bytes)?;
            }
            (None, Some(from)) => upload(0, from, bytes)?,
            (None, None) => {
                let mut packed = Blob::zeroed(bytes.min(core.staging.chunk))?;
                let packed = packed.bytes_mut();
                for offset in (0..bytes).step_by(packed.len()) {
                    let range = offset..bytes.min(offset + packed.len());
                    // SAFETY: the range is no longer than the blob.
                    unsafe {
                        bytes::gather(parts, range.clone(), packed.as_mut_ptr(), memcpy::cached)
                    };
                    upload(offset, packed.as_ptr(), range.len())?;
                }
            }
        }
        claim.queued()
    }

    /// Copies the span to `to`, and blocks until it has arrived.
    ///
    /// # Safety
    /// `to` is writable for the span's size.
    pub(crate) unsafe fn download_pageable(&self, span: &Span, to: *mut u8) -> Result<()> {
        let (core, queue, bytes) = (self.core(), self.queue(), span.bytes);
        let claim = self.claim(span, false)?;
        if bytes == 0 {
            return claim.queued();
        }
        let large = bytes > MAX_BOUNCED.min(core.staging.chunk);
        let staged = large && !self.is_pinned(to, bytes)?;
        // SAFETY: the caller's promise.
        if staged && unsafe { self.relay(&claim, Host::To(to as usize), bytes) }? {
            return claim.finished();
        }
        // The driver is quicker into pinned memory, by more than the copy out of it costs.
        let bounce = if large { None } else { core.staging.borrow(1, false)? };
        if bounce.is_none() {
            // The driver would wait for the stream with other threads locked out.
            claim.wait()?;
        }
        let landing = bounce.as_ref().map_or(to, |bounce| bounce.chunks[0].start());
        // SAFETY: the range is claimed, and the bytes fit where they land and are read after the wait.
        unsafe {
            core.driver
                .enqueue(queue.raw, Op::Download { to: landing, from: claim.address, bytes })?;
            core.driver.drain(queue)?;
            if landing != to {
                memcpy::cached(to, landing, bytes);
            }
        }
        drop(bounce);
        claim.finished()
    }

    /// Copies through the staging ring and blocks until that is done, or returns `false` if other
    /// copies have all of the ring.
    ///
    /// # Safety
    /// The host's side is valid for `bytes`, the size of the claim.
    unsafe fn relay(&self, claim: &Claim<'_>, host: Host<'_>, bytes: usize) -> Result<bool> {
        claim.wait()?;
        let staging = &self.core().staging;
        let Some(borrowed) = staging.borrow_ring(host, bytes)? else { return Ok(false) };
        // SAFETY: the caller's promise; the range is claimed, and the work before the claim is done.
        unsafe { staging.relay(&borrowed, host, claim.address, bytes) }.map(|()| true)
    }

    /// Queues a copy between the span and this session's pinned memory of the same size.
    pub(super) fn copy_pinned(&self, span: &Span, host: &Region<'_>, upload: bool) -> Result<()> {
        let (core, stream, bytes) = (self.core(), self.index(), span.bytes);
        let mut state = core.lock()?;
        let uses = core.admit(&mut state, span, upload)?;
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
