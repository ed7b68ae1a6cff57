//! Copies between a claim's memory and pageable host memory, by the route for their size.

use super::pieces::in_pieces;
use super::relay::{MAX_CACHED, Relay};
use super::route::{self, Route};
use super::sides::{DeviceSide, Packed, Source};
use super::slots::UploadSlots;
use super::staging::{ChunkRequest, Settings, Staging};
use crate::backend::cuda::INVALID_VALUE;
use crate::driver::Driver;
use crate::driver::queue::Queue;
use crate::engine::{Claim, Engine};
use crate::host::crew::Crew;
use crate::host::io::Stop;
use crate::host::memcpy;
use crate::host::strided::Strided;
use crate::{Error, Result};
use std::ops::Range;
use std::sync::Arc;

/// Without staging memory, scattered bytes take about this many times as long as flat ones.
pub(super) const SCATTERED_WORTH: usize = 4;
/// Few enough to stay in the cache that the cores share.
const UPLOAD_CHUNKS: usize = 3;

pub(crate) struct Transfer {
    pub(super) staging: Staging,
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
        self.staging.borrow(ChunkRequest { worth: usize::MAX / 2, chunks, in_turn: 0, warm: false })
    }

    /// As for [`in_pieces`], in staging memory if there is any.
    pub fn in_pieces(
        &self,
        bytes: usize,
        must_clear: bool,
        copy: impl FnMut(Range<usize>, &mut [u8]) -> Result<Option<Stop>>,
    ) -> Result<Option<Stop>> {
        in_pieces(Some(&self.staging), bytes, must_clear, copy)
    }

    /// Copies the source to the device, and ends the claim. It is done with the source on return.
    ///
    /// # Safety
    /// The claim writes the device's side, and the source has as many bytes.
    pub unsafe fn upload(
        &self,
        claim: &mut Claim<'_>,
        device: &DeviceSide,
        source: &dyn Source,
    ) -> Result<()> {
        let (bytes, flat) = (device.bytes(), source.flat());
        claim.describe("copy", "pageable upload", bytes);
        let worth = worth(device, flat.is_some());
        match route::upload(bytes, self.staging.chunk, device.row_bytes().is_some()) {
            _ if bytes == 0 => return claim.end(),
            Route::Direct => {}
            Route::Bounce => {
                if let Some(slot) = self.slots.take(claim, &self.staging, worth)? {
                    if claim.has_other_streams() {
                        claim.request_fence();
                    }
                    let packed = Packed::From { start: slot.start, pinned: true };
                    // SAFETY: the slot holds that many bytes, and is kept until its copy is done.
                    let queued = unsafe {
                        source.fill(0..bytes, slot.start, memcpy::streaming);
                        queue(claim, device, 0..bytes, packed)
                    };
                    let ended = claim.end();
                    self.slots.give_back(slot, claim.tick());
                    return queued.and(ended);
                }
            }
            Route::Ring if flat.map_or(Ok(false), |from| self.is_pinned(from, bytes))? => {}
            Route::Ring => {
                claim.wait()?;
                // SAFETY: the caller's promise, and the wait above.
                if unsafe { self.relay_up(None, device, source) }? {
                    return claim.end();
                }
            }
        }

        // SAFETY: the caller's promise; the backend is done with a pageable source on return.
        let mut upload = |range, start| unsafe {
            queue(claim, device, range, Packed::From { start, pinned: false })
        };
        match flat.map(|start| upload(0..bytes, start)).filter(is_not_refused) {
            Some(queued) => queued,
            None => in_pieces(None, bytes, false, |range, piece| {
                // SAFETY: the range is inside the copy, and there is room for it.
                unsafe { source.fill(range.clone(), piece.as_mut_ptr(), memcpy::cached) };
                upload(range, piece.as_ptr()).map(|()| None)
            })
            .map(drop),
        }?;
        claim.end()
    }

    /// Copies from the device to the sink, blocks until that has arrived, and ends the claim.
    ///
    /// # Safety
    /// The claim reads the device's side, and the sink is writable for as many bytes.
    pub unsafe fn download(
        &self,
        claim: &mut Claim<'_>,
        device: &DeviceSide,
        sink: &Strided,
    ) -> Result<()> {
        let (bytes, flat) = (device.bytes(), sink.as_flat());
        claim.describe("copy", "pageable download", bytes);
        let worth = worth(device, flat.is_some());
        // SAFETY: the caller's promise; the range fits where it lands, and is read after the wait.
        let bounce = |claim: &mut Claim<'_>, range: Range<usize>, landing| unsafe {
            queue(claim, device, range.clone(), Packed::To(landing)).and(claim.drain())?;
            sink.scatter(range, landing, memcpy::cached);
            Ok(())
        };
        match route::download(bytes, self.staging.chunk) {
            _ if bytes == 0 => return claim.end(),
            Route::Direct => {}
            Route::Bounce => {
                if let Some(borrowed) = self.staging.borrow(ChunkRequest::one_chunk(worth))? {
                    bounce(claim, 0..bytes, borrowed.start(0))?;
                    return claim.end();
                }
            }
            Route::Ring if flat.map_or(Ok(false), |to| self.is_pinned(to, bytes))? => {}
            Route::Ring => {
                claim.wait()?;
                // SAFETY: the caller's promise, and the wait above.
                if unsafe { self.relay_down(None, device, sink) }? {
                    return claim.end();
                }
            }
        }

        // The driver would wait for the stream with other threads locked out.
        claim.wait()?;
        // SAFETY: the caller's promise; the bytes have arrived when the claim is drained.
        let direct =
            |start| unsafe { queue(claim, device, 0..bytes, Packed::To(start)).and(claim.drain()) };
        match flat.map(direct).filter(is_not_refused) {
            Some(arrived) => arrived,
            None => in_pieces(None, bytes, false, |range, piece| {
                bounce(claim, range, piece.as_mut_ptr()).map(|()| None)
            })
            .map(drop),
        }?;
        claim.end()
    }

    /// Uploads through the ring, on `queue` or else on a stream of its own, and blocks until the bytes have
    /// arrived. Returns `false`, with nothing done, if it has no chunks.
    ///
    /// # Safety
    /// No other work uses the device's side meanwhile, and the source has as many bytes.
    pub unsafe fn relay_up(
        &self,
        queue: Option<&Queue>,
        device: &DeviceSide,
        source: &dyn Source,
    ) -> Result<bool> {
        let is_flat = source.flat().is_some();
        let relay = Relay::up(&self.staging, device, worth(device, is_flat), UPLOAD_CHUNKS)?;
        let Some(relay) = relay else { return Ok(false) };
        let striped = is_flat && relay.gains_by_stripes();
        let copy = if striped { memcpy::cached } else { memcpy::streaming };
        let fill = |range, staged| {
            // SAFETY: a mover is given a range of the copy, and room for it.
            unsafe { source.fill(range, staged, copy) };
            None
        };
        // SAFETY: the caller's promise.
        unsafe { relay.run(queue, striped, &fill) }.map(|_| true)
    }

    /// The reverse of `relay_up`.
    ///
    /// # Safety
    /// No other work writes the device's side meanwhile, and the sink is writable for as many bytes.
    pub unsafe fn relay_down(
        &self,
        queue: Option<&Queue>,
        device: &DeviceSide,
        sink: &Strided,
    ) -> Result<bool> {
        let flat = sink.as_flat();
        let relay = Relay::down(&self.staging, device, worth(device, flat.is_some()), flat)?;
        let Some(relay) = relay else { return Ok(false) };
        let copy = if device.bytes() > MAX_CACHED { memcpy::streaming } else { memcpy::cached };
        let drain = |range, staged: *mut u8| {
            // SAFETY: a mover is given a range that no other has, and its bytes.
            unsafe { sink.scatter(range, staged, copy) };
            None
        };
        // SAFETY: the caller's promise.
        unsafe { relay.run(queue, false, &drain) }.map(|_| true)
    }

    fn is_pinned(&self, start: *const u8, bytes: usize) -> Result<bool> {
        self.staging.driver.call(|backend| backend.is_pinned(start, bytes))
    }
}

/// The driver refuses host memory that is pinned only in part, or as several ranges. It can't be asked whether
/// there is a pinned part somewhere, so such a copy is tried, and then made again through other memory.
fn is_not_refused(outcome: &Result<()>) -> bool {
    !matches!(outcome, Err(Error::Driver { code: INVALID_VALUE, .. }))
}

/// What a copy earns when it lacks staging memory.
fn worth(device: &DeviceSide, is_flat_on_host: bool) -> usize {
    let is_flat = is_flat_on_host && device.row_bytes().is_none();
    device.bytes().saturating_mul(if is_flat { 1 } else { SCATTERED_WORTH })
}

/// # Safety
/// The claim covers the device's side, and `host` is valid for the range until the work is done.
#[inline]
pub(super) unsafe fn queue(
    claim: &mut Claim<'_>,
    device: &DeviceSide,
    range: Range<usize>,
    host: Packed,
) -> Result<()> {
    // SAFETY: the caller's promise.
    device.cut(range, host, |op| unsafe { claim.queue(op) })
}
