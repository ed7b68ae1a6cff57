//! Copies between a claim's memory and pageable host memory, by the route for their size.

use super::ring::Host;
use super::route::{self, Route};
use super::slots::UploadSlots;
use super::staging::{Settings, Staging};
use crate::Result;
use crate::backend::Op;
use crate::driver::Driver;
use crate::engine::{Claim, Engine};
use crate::host::bytes::{self, Blob, Bytes};
use crate::host::crew::Crew;
use crate::host::memcpy;
use std::sync::Arc;

pub(crate) struct Transfer {
    staging: Staging,
    slots: UploadSlots,
}

impl Transfer {
    pub fn new(driver: &Arc<Driver>, settings: Settings) -> Result<Self> {
        Ok(Self { staging: Staging::new(driver, settings)?, slots: UploadSlots::new() })
    }

    pub fn crew(&self) -> &Arc<Crew> {
        &self.staging.crew
    }

    /// The memory that it has pinned.
    pub fn bytes(&self) -> usize {
        self.staging.bytes() + self.slots.bytes()
    }

    /// Hands the engine the memory that no copy has now, to release when that is safe.
    pub fn retire_idle(&self, engine: &Engine) {
        self.slots.retire(engine);
        self.staging.take_idle().into_iter().for_each(|idle| engine.retire(idle));
    }

    /// Takes chunks out of circulation, as other threads' copies would.
    #[cfg(test)]
    pub fn occupy(&self, chunks: usize) -> Result<impl Sized> {
        self.staging.borrow(chunks, false)
    }

    /// Copies what `parts` lay out to `to`, and ends the claim. It is done with them on return.
    ///
    /// # Safety
    /// The claim writes `bytes` at `to`, and the parts lay out no more.
    pub unsafe fn upload(
        &self,
        claim: &mut Claim<'_>,
        to: u64,
        bytes: usize,
        parts: &[(usize, Bytes<'_>)],
    ) -> Result<()> {
        let whole = match parts {
            [(0, whole)] if whole.len() == bytes => Some(whole.start()),
            _ => None,
        };
        match route::upload(bytes, self.staging.chunk) {
            _ if bytes == 0 => return claim.end(),
            Route::Direct => {}
            Route::Bounce => {
                if let Some(slot) = self.slots.take(claim, &self.staging)? {
                    if claim.has_other_streams() {
                        claim.request_fence();
                    }
                    // SAFETY: the slot holds that many bytes, and is kept until its copy is done.
                    let queued = unsafe {
                        bytes::gather(parts, 0..bytes, slot.start, memcpy::streaming);
                        claim.queue(Op::Upload { to, from: slot.start, bytes, pinned: true })
                    };
                    let ended = claim.end();
                    self.slots.give_back(slot, claim.tick());
                    return queued.and(ended);
                }
            }
            Route::Ring => {
                let pinned = whole.map_or(Ok(false), |from| self.is_pinned(from, bytes))?;
                // SAFETY: the parts are borrowed, and lay out `bytes`.
                if !pinned && unsafe { self.relay(claim, Host::From(parts), to, bytes) }? {
                    return claim.end();
                }
            }
        }

        let mut upload = |offset: usize, from, bytes| {
            // SAFETY: the range is claimed, and the backend is done with the source on return.
            unsafe {
                claim.queue(Op::Upload { to: to + offset as u64, from, bytes, pinned: false })
            }
        };
        if let Some(from) = whole {
            return upload(0, from, bytes).and_then(|()| claim.end());
        }
        let mut packed = Blob::zeroed(bytes.min(self.staging.chunk))?;
        let packed = packed.bytes_mut();
        for offset in (0..bytes).step_by(packed.len()) {
            let range = offset..bytes.min(offset + packed.len());
            // SAFETY: the range is no longer than the blob.
            unsafe { bytes::gather(parts, range.clone(), packed.as_mut_ptr(), memcpy::cached) };
            upload(offset, packed.as_ptr(), range.len())?;
        }
        claim.end()
    }

    /// Copies from `from` to `to`, blocks until that has arrived, and ends the claim.
    ///
    /// # Safety
    /// The claim reads `bytes` at `from`, and `to` is writable for as many.
    pub unsafe fn download(
        &self,
        claim: &mut Claim<'_>,
        from: u64,
        bytes: usize,
        to: *mut u8,
    ) -> Result<()> {
        let bounce = match route::download(bytes, self.staging.chunk) {
            _ if bytes == 0 => return claim.end(),
            Route::Bounce => self.staging.borrow(1, false)?,
            Route::Ring if self.is_pinned(to, bytes)? => None,
            // SAFETY: the caller's promise.
            Route::Ring if unsafe { self.relay(claim, Host::To(to as usize), from, bytes) }? => {
                return claim.end();
            }
            Route::Ring | Route::Direct => None,
        };
        if bounce.is_none() {
            // The driver would wait for the stream with other threads locked out.
            claim.wait()?;
        }
        let landing = bounce.as_ref().map_or(to, |bounce| bounce.chunks[0].start());
        // SAFETY: the range is claimed, and the bytes fit where they land and are read after the wait.
        unsafe {
            claim.queue(Op::Download { to: landing, from, bytes })?;
            claim.drain()?;
            if landing != to {
                memcpy::cached(to, landing, bytes);
            }
        }
        drop(bounce);
        claim.end()
    }

    /// Copies through the ring and blocks until that is done, or returns `false` if other copies
    /// have all of the ring.
    ///
    /// # Safety
    /// The host's side is valid for `bytes`, and the claim has as many at `device`.
    unsafe fn relay(
        &self,
        claim: &Claim<'_>,
        host: Host<'_>,
        device: u64,
        bytes: usize,
    ) -> Result<bool> {
        claim.wait()?;
        let Some(borrowed) = self.staging.borrow_ring(host, bytes)? else { return Ok(false) };
        // SAFETY: the caller's promise; the work before the claim is done.
        unsafe { self.staging.relay(&borrowed, host, device, bytes) }.map(|()| true)
    }

    fn is_pinned(&self, start: *const u8, bytes: usize) -> Result<bool> {
        self.staging.driver.call(|backend| backend.is_pinned(start, bytes))
    }
}
