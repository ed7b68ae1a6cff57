//! A backend that watches another: it counts calls and resources, and can make calls fail, hold one
//! up, or leave out waits.

use crate::backend::{Backend, Change, Foreign, Goal, Loaded, Node, Op, Raw, Repeat, Resource};
use crate::source::Source;
use crate::source::image::Image;
use crate::types::capture::Capture;
use crate::{Builder, Device, Error, Result, Session};

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

/// The log is locked in the middle of the library's calls, so it has no rank among their locks.
pub struct Mutex<T>(std::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(value.into())
    }

    pub fn lock(&self) -> std::sync::MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }
}

#[derive(Default)]
pub struct Log {
    pub calls: Vec<&'static str>,
    pub live: HashSet<Resource>,
    /// The index in `calls` of the one that fails.
    pub failing: Option<usize>,
    /// Whether the host's waits fail, all of them.
    pub waits_fail: bool,
    /// Which of the waits between streams are left out, counting from 0.
    pub skipped_waits: Range<usize>,
    /// The next call of this name says that it has come, and then waits to be let go.
    pub held: Option<(&'static str, Sender<()>, Receiver<()>)>,
    pub waits: usize,
    /// The stream of each call that queued work.
    pub streams: Vec<(&'static str, Raw)>,
    /// The size of a device that the sessions with this log share, if it is to be a small one.
    pub capacity: Option<usize>,
    /// The size of each allocation and chunk.
    pub sizes: HashMap<Resource, usize>,
    pub refuses_pins: bool,
}

pub struct Probe {
    inner: Box<dyn Backend>,
    log: Arc<Mutex<Log>>,
}

pub const INJECTED: &str = "injected";
const PATIENCE: Duration = Duration::from_secs(30);

/// Starts `held` on a thread of its own, and runs `meanwhile` while that is inside its first backend
/// call of this name. `meanwhile` can let the call go early.
pub fn while_held<R: Send>(
    log: &Mutex<Log>,
    call: &'static str,
    held: impl FnOnce() -> R + Send,
    meanwhile: impl FnOnce(&dyn Fn()) -> Result<()>,
) -> Result<R> {
    let ((came, has_come), (let_go, go)) = (channel(), channel());
    log.lock().held = Some((call, came, go));
    std::thread::scope(|scope| {
        let thread = scope.spawn(held);
        has_come.recv_timeout(PATIENCE).expect("the call was not made");
        let let_go = || _ = let_go.send(());
        let outcome = meanwhile(&let_go);
        let_go();
        outcome.map(|()| thread.join().unwrap())
    })
}

impl Probe {
    pub fn open(
        builder: Builder,
        inner: impl Backend + 'static,
        log: &Arc<Mutex<Log>>,
    ) -> Result<Session> {
        builder.open_on(Box::new(Self { inner: Box::new(inner), log: log.clone() }))
    }

    fn note(&self, call: &'static str) -> Result<()> {
        let mut log = self.log.lock();
        log.calls.push(call);
        let fails = log.failing == Some(log.calls.len() - 1) || log.waits_fail && call == "wait";
        let held = log.held.take_if(|(name, ..)| *name == call);
        drop(log);
        if let Some((_, came, go)) = held {
            came.send(()).unwrap();
            assert!(go.recv_timeout(PATIENCE).is_ok(), "something waited for the held {call}");
        }
        if ["launch", "load", "heap_size"].contains(&call) && self.room() == 0 {
            return Err(Error::Driver {
                call: "cuAnything",
                code: 2,
                reason: "out of memory".into(),
            });
        }
        match fails {
            true => Err(Error::Driver { call, code: -1, reason: INJECTED.into() }),
            false => Ok(()),
        }
    }

    fn made(&self, resource: Resource) {
        assert!(self.log.lock().live.insert(resource));
    }

    fn made_memory(&self, resource: Resource, bytes: usize) {
        self.made(resource);
        self.log.lock().sizes.insert(resource, bytes);
    }

    fn room(&self) -> usize {
        let log = self.log.lock();
        log.capacity
            .map_or(usize::MAX, |capacity| capacity.saturating_sub(log.sizes.values().sum()))
    }
}

impl Backend for Probe {
    fn device(&self) -> &Device {
        self.inner.device()
    }

    fn alloc(&self, bytes: usize) -> Result<Option<u64>> {
        self.note("alloc")?;
        if bytes > self.room() {
            return Ok(None);
        }
        Ok(self
            .inner
            .alloc(bytes)?
            .inspect(|&address| self.made_memory(Resource::Memory(address), bytes)))
    }

    fn free_memory(&self) -> Result<usize> {
        self.note("free_memory")?;
        Ok(self.inner.free_memory()?.min(self.room()))
    }

    fn has_virtual_memory(&self) -> bool {
        self.inner.has_virtual_memory()
    }

    fn reserve(&self, bytes: usize) -> Result<Option<u64>> {
        self.note("reserve")?;
        Ok(self
            .inner
            .reserve(bytes)?
            .inspect(|&address| self.made(Resource::Addresses { address, bytes })))
    }

    fn create_chunk(&self, bytes: usize) -> Result<Option<Raw>> {
        self.note("create_chunk")?;
        if bytes > self.room() {
            return Ok(None);
        }
        Ok(self
            .inner
            .create_chunk(bytes)?
            .inspect(|&chunk| self.made_memory(Resource::Chunk(chunk), bytes)))
    }

    unsafe fn map(&self, address: u64, chunk: Raw, bytes: usize) -> Result<bool> {
        self.note("map")?;
        assert!(self.log.lock().live.contains(&Resource::Chunk(chunk)));
        unsafe { self.inner.map(address, chunk, bytes) }
            .inspect(|_| self.made(Resource::Mapping { address, bytes }))
    }

    unsafe fn pin(&self, start: *mut u8, bytes: usize) -> Result<()> {
        self.note("pin")?;
        if self.log.lock().refuses_pins {
            return Err(Error::no_host_memory(bytes));
        }
        unsafe { self.inner.pin(start, bytes) }.map(|()| self.made(Resource::Pin(start as usize)))
    }

    fn is_pinned(&self, start: *const u8, bytes: usize) -> Result<bool> {
        self.note("is_pinned").and_then(|()| self.inner.is_pinned(start, bytes))
    }

    fn create_stream(&self, default: bool, priority: u32) -> Result<Raw> {
        self.note("create_stream")?;
        self.inner.create_stream(default, priority).inspect(|&raw| self.made(Resource::Stream(raw)))
    }

    fn create_event(&self, timed: bool) -> Result<Raw> {
        self.note("create_event")?;
        self.inner.create_event(timed).inspect(|&raw| self.made(Resource::Event(raw)))
    }

    /// A release takes effect even if it reports a failure. A wait that fails has not waited.
    unsafe fn release(&self, resource: Resource) -> Result<()> {
        assert!(self.log.lock().live.remove(&resource), "{resource:?} was released twice");
        self.log.lock().sizes.remove(&resource);
        self.note("release").and(unsafe { self.inner.release(resource) })
    }

    unsafe fn wait(&self, goal: Goal) -> Result<()> {
        self.note("wait").and_then(|()| unsafe { self.inner.wait(goal) })
    }

    unsafe fn is_reached(&self, goal: Goal) -> Result<bool> {
        self.note("is_reached").and_then(|()| unsafe { self.inner.is_reached(goal) })
    }

    unsafe fn capture(&self, stream: Raw) -> Result<Option<Capture>> {
        self.note("capture").and_then(|()| unsafe { self.inner.capture(stream) })
    }

    fn can_repeat(&self) -> bool {
        self.inner.can_repeat()
    }

    unsafe fn build_graph(
        &self,
        nodes: &[Node],
        edges: &[Vec<usize>],
        repeat: Option<&Repeat>,
    ) -> Result<Raw> {
        self.note("build_graph")?;
        unsafe { self.inner.build_graph(nodes, edges, repeat) }
            .inspect(|&raw| self.made(Resource::Graph(raw)))
    }

    unsafe fn change_graph(&self, graph: Raw, change: Change<'_>) -> Result<()> {
        self.note("change_graph").and_then(|()| unsafe { self.inner.change_graph(graph, change) })
    }

    unsafe fn capture_graph(&self, stream: Raw, work: &mut dyn FnMut()) -> Result<Option<Raw>> {
        self.note("capture_graph").and_then(|()| unsafe { self.inner.capture_graph(stream, work) })
    }

    fn in_context(&self, work: &mut dyn FnMut()) -> Result<()> {
        self.note("in_context").and_then(|()| self.inner.in_context(work))
    }

    unsafe fn enqueue(&self, stream: Raw, op: &Op<'_>) -> Result<()> {
        let call = match op {
            Op::Launch { .. } | Op::Watched { .. } => "launch",
            Op::Record(_) | Op::Wait(_) => "event",
            Op::Graph(_) => "graph",
            _ => "copy",
        };
        self.log.lock().streams.push((call, stream));
        self.note(call)?;
        if let Op::Wait(_) = op {
            let mut log = self.log.lock();
            log.waits += 1;
            if log.skipped_waits.contains(&(log.waits - 1)) {
                return Ok(());
            }
        }
        unsafe { self.inner.enqueue(stream, op) }
    }

    unsafe fn elapsed(&self, start: Raw, end: Raw) -> Result<Duration> {
        self.note("elapsed").and_then(|()| unsafe { self.inner.elapsed(start, end) })
    }

    fn compile(&self, source: &Source) -> Result<Image> {
        self.note("compile").and_then(|()| self.inner.compile(source))
    }

    fn load(&self, image: &Image) -> Result<Loaded> {
        self.note("load")?;
        self.inner.load(image).inspect(|loaded| self.made(Resource::Module(loaded.raw)))
    }

    fn capability(&self) -> Option<u32> {
        None
    }

    unsafe fn resident_blocks(
        &self,
        function: Raw,
        geometry: &crate::types::grid::Geometry,
    ) -> Result<usize> {
        // SAFETY: the caller's promise.
        unsafe { self.inner.resident_blocks(function, geometry) }
    }

    fn heap_size(&self, at_least: usize) -> Result<usize> {
        self.note("heap_size").and_then(|()| self.inner.heap_size(at_least))
    }

    fn caller_device(&self) -> Result<Option<usize>> {
        self.note("caller_device").and_then(|()| self.inner.caller_device())
    }

    unsafe fn check_foreign(&self, foreign: Foreign) -> Result<()> {
        self.note("check_foreign").and_then(|()| unsafe { self.inner.check_foreign(foreign) })
    }
}
