//! The one door to the backend. It keeps the first fault, keeps a forked child out, and gives each
//! of the backend's resources an owner.

use crate::backend::{Backend, Goal, Op, Raw, Resource};
use crate::types::fork::Process;
use crate::{Device, Error, Result};
use parking_lot::Mutex;
use std::sync::{Arc, OnceLock};

pub(crate) struct Driver {
    backend: Box<dyn Backend>,
    pub process: Process,
    fault: OnceLock<Error>,
    /// The kernels that no wait has cleared, oldest first. The schedule keeps it up to date.
    pub suspects: Mutex<Vec<Arc<str>>>,
    /// The first error that a `Drop` could not return.
    deferred: Mutex<Option<Error>>,
    spare_events: Mutex<Vec<Raw>>,
}

impl Driver {
    pub fn new(backend: Box<dyn Backend>) -> Arc<Self> {
        Arc::new(Self {
            backend,
            process: Process::current(),
            fault: OnceLock::new(),
            suspects: Mutex::default(),
            deferred: Mutex::default(),
            spare_events: Mutex::default(),
        })
    }

    pub fn device(&self) -> &Device {
        self.backend.device()
    }

    #[inline(always)]
    pub fn is_healthy(&self) -> bool {
        !self.process.has_forked() && self.fault.get().is_none()
    }

    #[inline(always)]
    pub fn health(&self) -> Result<()> {
        if self.is_healthy() { Ok(()) } else { Err(self.ailment()) }
    }

    #[cold]
    fn ailment(&self) -> Error {
        self.fault.get().filter(|_| !self.process.has_forked()).map_or(Error::Forked, Error::clone)
    }

    #[inline]
    pub fn call<R>(&self, call: impl FnOnce(&dyn Backend) -> Result<R>) -> Result<R> {
        self.health()?;
        call(&*self.backend).map_err(|error| self.explain(error))
    }

    /// # Safety
    /// As for `Backend::enqueue`.
    #[inline]
    pub unsafe fn enqueue(&self, stream: Raw, op: Op<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|backend| unsafe { backend.enqueue(stream, op) })
    }

    /// Waits after a fault too, since the caller may be about to release what the work uses.
    ///
    /// # Safety
    /// As for `Backend::wait`.
    pub unsafe fn wait(&self, goal: Goal) -> Result<()> {
        self.process.check()?;
        // SAFETY: the caller's promise.
        unsafe { self.backend.wait(goal) }.map_err(|error| self.explain(error))?;
        self.health()
    }

    #[cold]
    fn explain(&self, error: Error) -> Error {
        let Error::Fault { reason, .. } = error else { return error };
        let first = self.fault.get_or_init(|| {
            let mut kernels: Vec<String> = vec![];
            for name in self.suspects.lock().iter() {
                if kernels.iter().all(|known| known != &**name) {
                    kernels.push(name.to_string());
                }
            }
            Error::Fault { reason, kernels }
        });
        first.clone()
    }

    /// Keeps the error of a `Drop` for the next `synchronize`, `trim` or `close`.
    pub fn defer(&self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.deferred.lock().get_or_insert(error);
        }
    }

    pub fn take_deferred(&self) -> Result<()> {
        self.deferred.lock().take().map_or(Ok(()), Err)
    }

    /// # Safety
    /// As for `Backend::release`.
    unsafe fn release(&self, resource: Resource) {
        if !self.process.has_forked() {
            // SAFETY: the caller's promise.
            self.defer(
                unsafe { self.backend.release(resource) }.map_err(|error| self.explain(error)),
            );
        }
    }

    pub fn release_spare_events(&self) {
        for event in std::mem::take(&mut *self.spare_events.lock()) {
            // SAFETY: a spare event has no other owner.
            unsafe { self.release(Resource::Event(event)) };
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.release_spare_events();
    }
}

/// Releases a resource when dropped.
pub(crate) struct Owned {
    driver: Arc<Driver>,
    resource: Resource,
}

impl Owned {
    /// # Safety
    /// The resource has no other owner, and this is dropped only when `Backend::release` allows.
    pub unsafe fn new(driver: &Arc<Driver>, resource: Resource) -> Self {
        Self { driver: driver.clone(), resource }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: promised to `new`.
        unsafe { self.driver.release(self.resource) };
    }
}

/// One of the backend's streams.
pub(crate) struct Queue {
    pub raw: Raw,
    /// `None` for an adopted stream.
    _owned: Option<Owned>,
}

impl Queue {
    pub fn new(driver: &Arc<Driver>, default: bool) -> Result<Self> {
        let raw = driver.call(|backend| backend.create_stream(default))?;
        // SAFETY: it was just made, and a stream can be released with work on it.
        Ok(Self { raw, _owned: Some(unsafe { Owned::new(driver, Resource::Stream(raw)) }) })
    }

    /// # Safety
    /// The stream outlives the queue's last use.
    pub unsafe fn adopt(raw: Raw) -> Self {
        Self { raw, _owned: None }
    }
}

/// An untimed event, which is kept for reuse when dropped.
pub(crate) struct Fence {
    driver: Arc<Driver>,
    raw: Raw,
}

impl Fence {
    pub fn new(driver: &Arc<Driver>) -> Result<Self> {
        let spare = driver.spare_events.lock().pop();
        let raw = spare.map_or_else(|| driver.call(|backend| backend.create_event(false)), Ok)?;
        Ok(Self { driver: driver.clone(), raw })
    }

    /// Moves the fence behind everything that is on `queue` now.
    pub fn record(&self, queue: &Queue) -> Result<()> {
        // SAFETY: both are alive, and no memory is named.
        unsafe { self.driver.enqueue(queue.raw, Op::Record(self.raw)) }
    }

    /// Makes later work on `queue` wait for the fence.
    pub fn hold(&self, queue: &Queue) -> Result<()> {
        // SAFETY: both are alive, and no memory is named.
        unsafe { self.driver.enqueue(queue.raw, Op::Wait(self.raw)) }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { self.driver.wait(Goal::Event(self.raw)) }
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        self.driver.spare_events.lock().push(self.raw);
    }
}

impl Driver {
    /// Blocks until everything on `queue` has run.
    pub fn drain(&self, queue: &Queue) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { self.wait(Goal::Stream(queue.raw)) }
    }
}
