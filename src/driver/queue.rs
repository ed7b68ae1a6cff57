//! One of the backend's streams.
//!
//! Once other code has its handle, that code may capture it into a graph. A wait or an event would
//! then spoil the capture or mean nothing, so each is refused.
//!
//! NVIDIA's driver (580 at least) can lose a stream's wait for an event if another thread launches a
//! graph on that stream meanwhile. So a graph goes straight onto a stream only while no other call is
//! using the stream, and none can start. Otherwise it takes a detour: it runs on a second stream, which
//! events tie to the first. That costs a few microseconds.

use super::Driver;
use super::owned::OwnedResource;
use super::suspects::QueueSuspects;
use crate::backend::{Backend, Goal, Op, Raw, Resource, wait_out};
use crate::types::capture::Capture;
use crate::types::lock::{Lock, Rank};
use crate::{Error, Result};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, RwLock};

pub(crate) struct Queue {
    pub(super) driver: Arc<Driver>,
    raw: Raw,
    priority: u32,
    /// Whether other code has the handle.
    shared: AtomicBool,
    /// Every driver call on the stream holds it for reading, and the launch of a graph for writing.
    in_use: RwLock<()>,
    /// The second stream and its event, once a graph has needed them.
    detour: Lock<Option<Detour>>,
    suspects: Arc<QueueSuspects>,
    /// `None` for an adopted stream.
    owned: Option<OwnedResource>,
}

struct Detour {
    stream: Raw,
    event: Raw,
    _owned: [OwnedResource; 2],
}

impl Detour {
    fn new(driver: &Arc<Driver>, priority: u32) -> Result<Self> {
        // SAFETY: each was just made, and can be released with work on it.
        unsafe {
            let stream = driver.call(|backend| backend.create_stream(false, priority))?;
            let owned = OwnedResource::new(driver, Resource::Stream(stream));
            let event = driver.call(|backend| backend.create_event(false))?;
            let _owned = [owned, OwnedResource::new(driver, Resource::Event(event))];
            Ok(Self { stream, event, _owned })
        }
    }
}

impl Queue {
    pub fn new(driver: &Arc<Driver>, default: bool) -> Result<Self> {
        Self::with_priority(driver, default, 0)
    }

    pub fn with_priority(driver: &Arc<Driver>, default: bool, priority: u32) -> Result<Self> {
        let raw = driver.call(|backend| backend.create_stream(default, priority))?;
        // SAFETY: it was just made, and a stream can be released with work on it.
        let owned = unsafe { OwnedResource::new(driver, Resource::Stream(raw)) };
        Ok(Self::over(driver, raw, priority, Some(owned)))
    }

    /// # Safety
    /// The stream outlives the queue's last use.
    pub unsafe fn adopt(driver: &Arc<Driver>, raw: Raw) -> Self {
        Self::over(driver, raw, 0, None)
    }

    fn over(driver: &Arc<Driver>, raw: Raw, priority: u32, owned: Option<OwnedResource>) -> Self {
        let (shared, suspects) = (owned.is_none().into(), driver.suspects.for_new_queue());
        let (in_use, detour) = (RwLock::new(()), Lock::new(Rank::Detour, None));
        Self { driver: driver.clone(), raw, priority, shared, in_use, detour, suspects, owned }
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
    pub fn capture(&self) -> Result<Option<Capture>> {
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
        self.driver.call(|backend| unsafe {
            if let Op::Graph(_) = op {
                return self.launch_graph(backend, &op);
            }
            let _in_use = self.in_use.read();
            backend.enqueue(self.raw, &op)
        })
    }

    /// # Safety
    /// As for `Backend::enqueue`.
    unsafe fn launch_graph(&self, backend: &dyn Backend, graph: &Op<'_>) -> Result<()> {
        // Other code that has the handle may be using the stream without the lock.
        if let Some(_alone) = self.in_use.try_write().ok().filter(|_| !self.is_shared()) {
            // SAFETY: the caller's promise.
            return unsafe { backend.enqueue(self.raw, graph) };
        }
        let (mut detour, _in_use) = (self.detour.lock(), self.in_use.read());
        let &mut Detour { stream, event, .. } = match &mut *detour {
            Some(made) => made,
            none => none.insert(Detour::new(&self.driver, self.priority)?),
        };
        // SAFETY: the caller's promise. If the first stream can't be made to wait for the graph, the
        // host waits.
        unsafe {
            let tie = |earlier, later| {
                backend.enqueue(earlier, &Op::Record(event))?;
                backend.enqueue(later, &Op::Wait(event))
            };
            tie(self.raw, stream)?;
            let launched = backend.enqueue(stream, graph);
            launched.and(tie(stream, self.raw).inspect_err(|_| {
                _ = wait_out(|| self.driver.wait(Goal::Stream(stream)));
            }))
        }
    }

    /// Blocks until everything on it has run.
    pub fn drain(&self) -> Result<()> {
        self.driver.process.check()?;
        let _in_use = self.in_use.read();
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
        self.driver.health()?;
        let _in_use = self.in_use.read();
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
