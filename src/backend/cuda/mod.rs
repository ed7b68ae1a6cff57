//! The GPU, through the driver API.

pub(crate) mod api;
mod capture;
pub(crate) mod compile;
mod context;
mod device_wait;
mod graph;
mod nvrtc;
mod patches;
pub(crate) mod pointers;
mod program;
mod repeat;
mod strided;
#[cfg(test)]
mod tests;
mod toolkit;
mod virtual_memory;

pub(crate) use api::{INVALID_VALUE, has_driver};
pub use context::devices;
pub(crate) use pointers::is_gpu_address;

use super::{
    Backend, Change, Direction, Foreign, Goal, Loaded, Node, Op, Raw, Repeat, Resource, wait_out,
};
use crate::source::Source;
use crate::source::image::Image;
use crate::types::capture::Capture;
use crate::types::grid::Geometry;
use crate::types::limits;
use crate::{Device, Error, Result};
use api::{CUevent, CUstream};
use api::{DEVICE_MEMORY, HOST_MEMORY, call};
use capture::Captures;
use context::Context;
use device_wait::DeviceWait;
use graph::Graph;
use pointers::{Located, locate};
use std::ffi::{c_int, c_uint, c_void};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;
use std::time::Duration;
use virtual_memory::VirtualMemory;

const INVALID_CLUSTER_SIZE: c_int = 912;
const PORTABLE_AND_MAPPED: c_uint = 1 | 2;
const NON_BLOCKING: c_uint = 1;
pub(crate) const UNTIMED: c_uint = 2;
pub(crate) const HEAP_LIMIT: c_int = 2;
const CAPABILITY: [c_int; 2] = [75, 76];
const MAX_SHARED: c_int = 97;
const PER_THREAD_STREAM: Raw = 2;

pub(crate) struct Cuda {
    device: Device,
    ordinal: usize,
    capability: u32,
    context: Context,
    /// Each GPU's context, once a copy from there has needed it.
    source_contexts: Vec<OnceLock<Context>>,
    captures: Captures,
    device_wait: DeviceWait,
    virtual_memory: Option<VirtualMemory>,
}

impl Cuda {
    pub fn open(ordinal: usize) -> Result<Self> {
        Self::open_in(ordinal, || Context::primary(ordinal))
    }

    /// Works in the thread's context, which is on this GPU, and does not keep it alive.
    #[cfg(feature = "run")]
    pub fn in_current_context(ordinal: usize) -> Result<Self> {
        Self::open_in(ordinal, Context::current)
    }

    fn open_in(ordinal: usize, context: impl FnOnce() -> Result<Context>) -> Result<Self> {
        let devices = devices()?;
        let missing = || Error::NoGpu {
            reason: format!("GPU {ordinal} was asked for, and there are {}", devices.len()),
        };
        let device = devices.get(ordinal).ok_or_else(missing)?.clone();
        let [major, minor] = CAPABILITY.map(|part| context::attribute(ordinal, part));
        let capability = (major? * 10 + minor?) as u32;
        Ok(Self {
            device,
            ordinal,
            capability,
            context: context()?,
            source_contexts: vec![OnceLock::new(); devices.len()],
            captures: Captures::new(),
            device_wait: DeviceWait::default(),
            virtual_memory: VirtualMemory::of(ordinal, devices.len())?,
        })
    }

    fn context_of(&self, ordinal: usize) -> Result<Context> {
        let known = &self.source_contexts[ordinal];
        let retain = || Context::primary(ordinal).map(|new| *known.get_or_init(|| new));
        known.get().copied().map_or_else(retain, Ok)
    }

    fn with_virtual_memory<R: Default>(
        &self,
        work: impl FnOnce(&VirtualMemory) -> Result<R>,
    ) -> Result<R> {
        let _context = self.context.enter()?;
        self.virtual_memory.as_ref().map_or(Ok(R::default()), work)
    }

    /// # Safety
    /// As for `Backend::enqueue`.
    #[inline(never)]
    unsafe fn enqueue_in_context(&self, stream: Raw, op: &Op<'_>) -> Result<()> {
        let (_context, stream) = (self.context.enter()?, stream as CUstream);
        // SAFETY: the caller's promise.
        unsafe {
            match *op {
                Op::Upload { to, from, bytes, pinned } => {
                    self.upload(stream, from as u64, pinned, || {
                        call!(cuMemcpyHtoDAsync_v2(to, from, bytes, stream))
                    })
                }
                Op::Download { to, from, bytes } => {
                    call!(cuMemcpyDtoHAsync_v2(to, from, bytes, stream))
                }
                Op::Copy { to, from, bytes } => call!(cuMemcpyAsync(to, from, bytes, stream)),
                // `cuMemcpyAsync` can't reach virtual memory that is not open to this GPU.
                Op::CopyFromGpu { to, from, bytes, ordinal } => {
                    let (ours, theirs) = (self.context.raw(), self.context_of(ordinal)?.raw());
                    call!(cuMemcpyPeerAsync(to, ours, from, theirs, bytes, stream))
                }
                Op::Fill { to, bytes, pattern, width } => {
                    strided::fill_flat(stream, to, bytes, pattern, width)
                }
                Op::StridedCopy { to, from, copy, direction } => {
                    let queue = || strided::copy(stream, [to, from], copy, direction);
                    match direction {
                        Direction::Up { pinned } => self.upload(stream, from, pinned, queue),
                        Direction::Down | Direction::Across => queue(),
                    }
                }
                Op::StridedFill { to, layout, pattern, width } => {
                    strided::fill(stream, to, layout, pattern, width)
                }
                Op::Poison { to, bytes } => strided::fill_flat(stream, to, bytes, 0xff, 1),
                Op::Launch { function, geometry, arguments }
                | Op::Watched { function, geometry, arguments, .. } => {
                    api::check("cuLaunchKernelEx", launch(stream, function, geometry, arguments))
                }
                Op::Graph(graph) => (*(graph as *const Graph)).launch(stream),
                Op::Record(event) => call!(cuEventRecord(event as CUevent, stream)),
                Op::Wait(event) => call!(cuStreamWaitEvent(stream, event as CUevent, 0)),
            }
        }
    }

    /// Runs `queue`, and is done with the memory at `from` on return unless it is `pinned`.
    ///
    /// # Safety
    /// The stream is live.
    unsafe fn upload(
        &self,
        stream: CUstream,
        from: u64,
        pinned: bool,
        queue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        // The driver reads a plain slice at once, unless someone has pinned it.
        if pinned || locate(from)?.memory_type == 0 {
            return queue();
        }
        // SAFETY: the caller's promise.
        let wait = || unsafe { call!(cuStreamSynchronize(stream)) };
        queue().and(wait_out(|| wait().map_err(|error| self.diagnose(error))))
    }
}

/// Returns the driver's code.
///
/// # Safety
/// As for `Backend::enqueue`.
#[inline(always)]
unsafe fn launch(
    stream: CUstream,
    function: Raw,
    geometry: &Geometry,
    arguments: &[*const c_void],
) -> c_int {
    let attributes = if geometry.is_plain() { vec![] } else { api::attributes(geometry) };
    let config = api::LaunchConfig::new(geometry, stream, &attributes);
    // It takes 1% to 2% less time than `cuLaunchKernel`.
    // SAFETY: the caller's promise.
    unsafe { api::cuLaunchKernelEx(&config, function as _, arguments.as_ptr(), null()) }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        if let Some(kept) = self.device_wait.take_kept() {
            // SAFETY: no work uses it. Nobody is left to tell of a failure.
            _ = unsafe { self.release(Resource::Memory(kept)) };
        }
    }
}

impl Backend for Cuda {
    fn device(&self) -> &Device {
        &self.device
    }

    fn alloc(&self, bytes: usize) -> Result<Option<u64>> {
        let (_context, mut address) = (self.context.enter()?, 0);
        // SAFETY: the output is a local.
        match unsafe { call!(cuMemAlloc_v2(&mut address, bytes)) } {
            Err(Error::Driver { code: api::OUT_OF_MEMORY, .. }) => Ok(None),
            result => result.map(|()| Some(address)),
        }
    }

    fn free_memory(&self) -> Result<usize> {
        let (_context, mut free) = (self.context.enter()?, 0);
        // SAFETY: the outputs are locals.
        unsafe { call!(cuMemGetInfo_v2(&mut free, &mut 0)) }.map(|()| free)
    }

    fn has_virtual_memory(&self) -> bool {
        self.virtual_memory.is_some()
    }

    fn reserve(&self, bytes: usize) -> Result<Option<u64>> {
        self.with_virtual_memory(|memory| memory.reserve(bytes))
    }

    fn create_chunk(&self, bytes: usize) -> Result<Option<Raw>> {
        self.with_virtual_memory(|memory| memory.create_chunk(bytes))
    }

    unsafe fn map(&self, address: u64, chunk: Raw, bytes: usize) -> Result<bool> {
        // SAFETY: the caller's promise.
        self.with_virtual_memory(|memory| unsafe { memory.map(address, chunk, bytes) })
    }

    unsafe fn pin(&self, start: *mut u8, bytes: usize) -> Result<()> {
        let _context = self.context.enter()?;
        // SAFETY: the caller keeps the range mapped.
        unsafe { call!(cuMemHostRegister_v2(start, bytes, PORTABLE_AND_MAPPED)) }.map_err(|error| {
            match error {
                Error::Driver { code: api::ALREADY_PINNED, .. } => {
                    Error::invalid("memory to pin", "it is pinned already")
                }
                // Sandboxes and limits on locked memory refuse with several codes.
                Error::Driver { code, reason, .. } => Error::OutOfHostMemory {
                    requested: bytes,
                    reason: format!(
                        "the driver would not pin them: {reason} (CUDA error {code}); \
                         copy from ordinary memory instead"
                    ),
                },
                other => other,
            }
        })
    }

    fn is_pinned(&self, start: *const u8, bytes: usize) -> Result<bool> {
        let (_context, start) = (self.context.enter()?, start as u64);
        let found = locate(start)?;
        Ok(found.memory_type == HOST_MEMORY
            && start + bytes as u64 <= found.start + found.bytes as u64)
    }

    fn create_stream(&self, default: bool, priority: u32) -> Result<Raw> {
        let (_context, mut stream) = (self.context.enter()?, null_mut());
        // The driver counts downwards, and takes the nearest priority that the device has.
        let (flags, priority) =
            (if default { 0 } else { NON_BLOCKING }, -(priority.min(100) as c_int));
        // SAFETY: the output is a local.
        unsafe { call!(cuStreamCreateWithPriority(&mut stream, flags, priority)) }?;
        Ok(stream as Raw)
    }

    fn create_event(&self, timed: bool) -> Result<Raw> {
        let (_context, mut event) = (self.context.enter()?, null_mut());
        // SAFETY: the output is a local.
        unsafe { call!(cuEventCreate(&mut event, if timed { 0 } else { UNTIMED })) }?;
        Ok(event as Raw)
    }

    unsafe fn release(&self, resource: Resource) -> Result<()> {
        let _context = match (self.context.enter(), resource) {
            // Virtual memory belongs to no context, and so outlasts a reset of the device.
            (
                Err(_),
                Resource::Addresses { .. } | Resource::Chunk(_) | Resource::Mapping { .. },
            ) => None,
            (entered, _) => Some(entered?),
        };
        // SAFETY: the caller's promise. Unloading a module waits for its kernels.
        unsafe {
            match resource {
                Resource::Addresses { address, bytes } => call!(cuMemAddressFree(address, bytes)),
                Resource::Chunk(chunk) => call!(cuMemRelease(chunk as u64)),
                Resource::Mapping { address, bytes } => call!(cuMemUnmap(address, bytes)),
                Resource::Memory(address) => call!(cuMemFree_v2(address)),
                Resource::Pin(start) => call!(cuMemHostUnregister(start as _)),
                Resource::Stream(stream) => call!(cuStreamDestroy_v2(stream as _)),
                Resource::Event(event) => call!(cuEventDestroy_v2(event as _)),
                Resource::Module(module) => call!(cuModuleUnload(module as _)),
                Resource::Graph(graph) => {
                    drop(Box::from_raw(graph as *mut Graph));
                    Ok(())
                }
            }
        }
    }

    unsafe fn enqueue(&self, stream: Raw, op: &Op<'_>) -> Result<()> {
        // Recent drivers take a launch's context from its stream, which spares making it current.
        // One that wants it current refuses without queueing anything.
        if let (Op::Launch { function, geometry, arguments }, true) =
            (op, stream > PER_THREAD_STREAM)
        {
            self.context.check()?;
            // SAFETY: the caller's promise.
            match unsafe { launch(stream as CUstream, *function, geometry, arguments) } {
                api::INVALID_CONTEXT | api::INVALID_HANDLE => {}
                code => return api::check("cuLaunchKernelEx", code),
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.enqueue_in_context(stream, op) }
    }

    unsafe fn wait(&self, goal: Goal) -> Result<()> {
        let _context = self.context.enter()?;
        // SAFETY: the handle is live.
        unsafe {
            match goal {
                Goal::Stream(stream) => call!(cuStreamSynchronize(stream as _)),
                Goal::Event(event) => call!(cuEventSynchronize(event as _)),
                Goal::Device => self.device_wait.wait(),
            }
        }
    }

    /// An error lasts if a wait for a new, empty stream gives it too.
    fn diagnose(&self, error: Error) -> Error {
        let Error::Driver { code, ref reason, .. } = error else { return error };
        // SAFETY: nothing else sees the stream.
        let wait_for_nothing = |stream| unsafe {
            let waited = self.wait(Goal::Stream(stream));
            waited.and(self.release(Resource::Stream(stream)))
        };
        let lasts = ![api::INVALID_VALUE, api::OUT_OF_MEMORY].contains(&code)
            && matches!(self.create_stream(false, 0).and_then(wait_for_nothing),
                Err(Error::Driver { code: again, .. }) if again == code);
        if lasts { api::fault(code, reason) } else { error }
    }

    unsafe fn is_reached(&self, goal: Goal) -> Result<bool> {
        let _context = self.context.enter()?;
        // SAFETY: the handle is live.
        let (call, code) = unsafe {
            match goal {
                Goal::Stream(stream) => ("cuStreamQuery", api::cuStreamQuery(stream as _)),
                Goal::Event(event) => ("cuEventQuery", api::cuEventQuery(event as _)),
                Goal::Device => return Ok(false),
            }
        };
        if code == api::NOT_READY { Ok(false) } else { api::check(call, code).map(|()| true) }
    }

    unsafe fn capture(&self, stream: Raw) -> Result<Option<Capture>> {
        // Only the legacy stream's name needs a context to mean something.
        let _context = match stream > PER_THREAD_STREAM {
            true => self.context.check().map(|()| None),
            false => self.context.make_current().map(Some),
        }?;
        // SAFETY: the handle is live.
        unsafe { self.captures.of(stream as CUstream) }
    }

    fn can_repeat(&self) -> bool {
        repeat::calls().is_some()
    }

    unsafe fn build_graph(
        &self,
        nodes: &[Node],
        edges: &[Vec<usize>],
        repeat: Option<&Repeat>,
    ) -> Result<Raw> {
        let _context = self.context.enter()?;
        let context = self.context.raw();
        // SAFETY: the caller's promise.
        let graph = unsafe {
            match repeat.map(|repeat| (repeat, repeat::rounds_in_a_pass(nodes))) {
                None => Graph::build(context, nodes, edges),
                Some((repeat, rounds)) => Graph::build_loop(context, nodes, edges, repeat, rounds),
            }
        }?;
        Ok(Box::into_raw(Box::new(graph)) as Raw)
    }

    unsafe fn change_graph(&self, graph: Raw, change: Change<'_>) -> Result<()> {
        let _context = self.context.enter()?;
        // SAFETY: the caller's promise.
        unsafe { (*(graph as *const Graph)).change(change) }
    }

    unsafe fn capture_graph(&self, stream: Raw, work: &mut dyn FnMut()) -> Result<Option<Raw>> {
        let _context = self.context.enter()?;
        // SAFETY: the caller's promise.
        let graph = unsafe { Graph::capture(self.context.raw(), stream as CUstream, work) }?;
        Ok(graph.map(|graph| Box::into_raw(Box::new(graph)) as Raw))
    }

    unsafe fn elapsed(&self, start: Raw, end: Raw) -> Result<Duration> {
        let (_context, mut milliseconds) = (self.context.enter()?, 0.0);
        // SAFETY: the handles are live, and the output is a local.
        unsafe { call!(cuEventElapsedTime(&mut milliseconds, start as _, end as _)) }?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }

    fn compile(&self, source: &Source) -> Result<Image> {
        let mut version = 0;
        // SAFETY: the output is a local.
        unsafe { call!(cuDriverGetVersion(&mut version)) }?;
        Ok(compile::compile(source, self.capability, version as u32 / 1000)?.image)
    }

    fn capability(&self) -> Option<u32> {
        Some(self.capability)
    }

    unsafe fn resident_blocks(&self, function: Raw, geometry: &Geometry) -> Result<usize> {
        let (_context, mut count, function) = (self.context.enter()?, 0, function as _);
        let Geometry { threads, shared_bytes, cluster, .. } = *geometry;
        if cluster[0] == 0 {
            let (threads, bytes) =
                (threads.iter().product::<u32>() as c_int, shared_bytes as usize);
            // SAFETY: the function is live, and the output is a local.
            unsafe {
                call!(cuOccupancyMaxActiveBlocksPerMultiprocessor(
                    &mut count, function, threads, bytes
                ))
            }?;
            return Ok(count as usize * self.device.processors);
        }
        let one = Geometry { blocks: cluster.map(u32::from), cooperative: false, ..*geometry };
        let attributes = api::attributes(&one);
        let config = api::LaunchConfig::new(&one, null_mut(), &attributes);
        // SAFETY: likewise.
        match unsafe { call!(cuOccupancyMaxActiveClusters(&mut count, function, &config)) } {
            Err(Error::Driver { code: INVALID_CLUSTER_SIZE | api::INVALID_VALUE, .. }) => Ok(0),
            asked => asked.map(|()| count as usize * one.blocks.iter().product::<u32>() as usize),
        }
    }

    fn load(&self, image: &Image) -> Result<Loaded> {
        let _context = self.context.enter()?;
        program::load(
            image,
            context::attribute(self.ordinal, MAX_SHARED)?,
            self.capability() >= Some(90),
        )
    }

    fn heap_size(&self, at_least: usize) -> Result<usize> {
        let _context = self.context.enter()?;
        let size = || {
            let mut heap = 0;
            // SAFETY: the output is a local.
            unsafe { call!(cuCtxGetLimit(&mut heap, HEAP_LIMIT)) }.map(|()| heap)
        };
        // SAFETY: it has no precondition.
        let resize = |bytes| unsafe { call!(cuCtxSetLimit(HEAP_LIMIT, bytes)) };
        let heap = size()?;
        if at_least <= heap {
            return Ok(heap);
        }
        resize(at_least).map_err(|error| match error {
            Error::Driver { code: api::INVALID_VALUE, .. } => {
                Error::HeapInUse { heap, requested: at_least }
            }
            other => other,
        })?;
        // The driver reports success for any size, and gives the most that it supports.
        let granted = size()?;
        if let Err(refusal) = limits::heap(granted).check(at_least) {
            return resize(heap).and(Err(refusal));
        }
        Ok(granted)
    }

    fn caller_device(&self) -> Result<Option<usize>> {
        self.context.check()?;
        let mut ordinal = 0;
        // SAFETY: the output is a local.
        match unsafe { call!(cuCtxGetDevice(&mut ordinal)) } {
            // On a thread without a context, the runtime API launches on GPU 0.
            Err(Error::Driver { code: api::INVALID_CONTEXT, .. }) => Ok(Some(0)),
            result => result.map(|()| Some(ordinal as usize)),
        }
    }

    fn in_context(&self, work: &mut dyn FnMut()) -> Result<()> {
        self.context.make_current().map(|_current| work())
    }

    unsafe fn check_foreign(&self, foreign: Foreign) -> Result<()> {
        let _context = self.context.enter()?;
        match foreign {
            Foreign::Memory { address, bytes } => {
                for address in [address, address + bytes as u64 - 1] {
                    let Located { memory_type, ordinal, .. } = locate(address)?;
                    let reason = match memory_type {
                        0 => format!("{address:#x} is not memory that a GPU can reach"),
                        DEVICE_MEMORY if ordinal as usize != self.ordinal => {
                            format!(
                                "{address:#x} is on GPU {ordinal}, but the session is on GPU {}",
                                self.ordinal
                            )
                        }
                        _ => continue,
                    };
                    return Err(Error::invalid("memory to adopt", reason));
                }
                Ok(())
            }
            Foreign::Stream(PER_THREAD_STREAM) => Err(Error::invalid(
                "stream to adopt",
                "`cudaStreamPerThread` is another stream on each thread",
            )),
            Foreign::Stream(stream) => {
                let mut owner = null_mut();
                // SAFETY: the caller promises a live stream, and the output is a local.
                unsafe { call!(cuStreamGetCtx(stream as _, &mut owner)) }?;
                if owner != self.context.raw() {
                    let reason = format!(
                        "it does not belong to the primary context of GPU {}",
                        self.ordinal
                    );
                    return Err(Error::invalid("stream to adopt", reason));
                }
                Ok(())
            }
        }
    }
}
