//! One of the backend's streams.
//!
//! Once other code has its handle, that code may capture it into a graph. A wait or an event would
//! then spoil the capture or mean nothing, so each is refused.

use super::Driver;
use super::owned::OwnedResource;
use super::suspects::QueueSuspects;
use crate::backend::{Goal, Op, Raw, Resource};
use crate::types::hold::Hold;
use crate::{Error, Result};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub(crate) struct Queue {
    pub(super) driver: Arc<Driver>,
    raw: Raw,
    /// Whether other code has the handle.
    shared: AtomicBool,
    suspects: Arc<QueueSuspects>,
    /// `None` for an adopted stream.
    owned: Option<OwnedResource>,
}

impl Queue {
    pub fn new(driver: &Arc<Driver>, default: bool) -> Result<Self> {
        let raw = driver.call(|backend| backend.create_stream(default))?;
        // SAFETY: it was just made, and a stream can be released with work on it.
        Ok(Self::over(
            driver,
            raw,
            Some(unsafe { OwnedResource::new(driver, Resource::Stream(raw)) }),
        ))
    }

    /// # Safety
    /// The stream outlives the queue's last use.
    pub unsafe fn adopt(driver: &Arc<Driver>, raw: Raw) -> Self {
        Self::over(driver, raw, None)
    }

    fn over(driver: &Arc<Driver>, raw: Raw, owned: Option<OwnedResource>) -> Self {
        let (shared, suspects) = (owned.is_none().into(), driver.suspects.for_new_queue());
        Self { driver: driver.clone(), raw, shared, suspects, owned }
    }

    pub fn is_adopted(&self) -> bool {
        self.owned.is_none()
    }

    /// The handle, for a library that queues on it only during a claim.
    #[cfg(feature = "nccl")]
    pub fn raw(&self) -> Raw {
        self.raw
    }

    /// The handle, for other code.
    pub fn share(&self) -> Raw {
        self.shared.store(true, Ordering::Relaxed);
        self.raw
    }

    #[inline(always)]
    pub fn is_shared(&self) -> bool {
        self.shared.load(Ordering::Relaxed)
    }

    /// The graph that it is being captured into.
    #[inline]
    pub fn capture(&self) -> Result<Option<Hold>> {
        if !self.is_shared() {
            return Ok(None);
        }
        // SAFETY: the stream is alive.
        self.driver.call(|backend| unsafe { backend.capture(self.raw) })
    }

    pub(super) fn refuse_capture(&self) -> Result<()> {
        self.capture()?.map_or(Ok(()), |_| Err(Error::captured()))
    }

    /// # Safety
    /// As for `Backend::enqueue`.
    #[inline(always)]
    pub unsafe fn enqueue(&self, op: Op<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        self.driver.call(|backend| unsafe { backend.enqueue(self.raw, &op) })
    }

    /// Blocks until everything on it has run.
    pub fn drain(&self) -> Result<()> {
        match self.refuse_capture() {
            // SAFETY: the stream is alive.
            Ok(()) | Err(Error::Fault { .. }) => unsafe {
                self.driver.wait(Goal::Stream(self.raw))
            },
            refused => refused,
        }
    }

    /// Whether everything on it is known to have run.
    pub fn is_idle(&self) -> Result<bool> {
        match self.refuse_capture() {
            Err(error) if error.is_captured() => return Ok(false),
            asked => asked?,
        }
        // SAFETY: the stream is alive.
        unsafe { self.driver.is_reached(Goal::Stream(self.raw)) }
    }

    /// Notes a kernel that is about to be launched with this tick count, by the session's call of
    /// this number, in case it faults.
    #[inline(always)]
    pub fn suspect(&self, kernel: &Arc<str>, count: u64, call: u64) {
        self.suspects.add(kernel, count, call);
    }

    /// Notes that the launches up to this tick count have ended well.
    pub fn clear_suspects(&self, count: u64) {
        self.suspects.clear_up_to(count);
    }
}
