//! Bytes, streams, events, modules and launches. A backend never sees a handle, and reports only
//! what no caller could foresee: the session has validated the rest.

pub(crate) mod cpu;
pub(crate) mod cuda;
#[cfg(feature = "nccl")]
pub(crate) mod nccl;
mod pieces;

use crate::source::Source;
use crate::source::image::Image;
use crate::types::capture::Capture;
use crate::types::grid::{Clusters, Geometry, GridSync};
use crate::types::param::Param;
use crate::types::pitched::{Pitched, PitchedCopy};
use crate::types::watch::Watch;
use crate::{Device, Error, Result};
use smallvec::SmallVec;
use std::ffi::c_void;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A backend's own name for a stream, an event, a chunk, a module, a function or a graph.
pub(crate) type Raw = usize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Resource {
    Memory(u64),
    Addresses {
        address: u64,
        bytes: usize,
    },
    Chunk(Raw),
    Mapping {
        address: u64,
        bytes: usize,
    },
    /// Host memory that is pinned, by its address.
    Pin(usize),
    Stream(Raw),
    Event(Raw),
    Module(Raw),
    Graph(Raw),
}

/// Work for a stream.
#[derive(Clone, Copy)]
pub(crate) enum Op<'a> {
    /// Done with `from` on return, unless it is `pinned`.
    Upload {
        to: u64,
        from: *const u8,
        bytes: usize,
        pinned: bool,
    },
    /// `to` must stay untouched until the stream has been waited for.
    Download {
        to: *mut u8,
        from: u64,
        bytes: usize,
    },
    Copy {
        to: u64,
        from: u64,
        bytes: usize,
    },
    /// Like `Copy`, from the memory of another GPU, which need not be a peer.
    CopyFromGpu {
        to: u64,
        from: u64,
        bytes: usize,
        ordinal: usize,
    },
    /// Repeats the low `width` (1, 2 or 4) bytes of `pattern`, from an address aligned to `width`.
    Fill {
        to: u64,
        bytes: usize,
        pattern: u32,
        width: usize,
    },
    /// Like the copy above that goes the same way. No byte is on both sides.
    StridedCopy {
        to: u64,
        from: u64,
        copy: &'a PitchedCopy,
        direction: Direction,
    },
    /// Like `Fill`, for rows that are all aligned to `width`.
    StridedFill {
        to: u64,
        layout: &'a Pitched,
        pattern: u32,
        width: usize,
    },
    /// Done with the arguments on return.
    Launch {
        function: Raw,
        geometry: &'a Geometry,
        arguments: &'a [*const c_void],
    },
    /// A launch in a checking mode. Only the CPU backend can watch it.
    Watched {
        function: Raw,
        geometry: &'a Geometry,
        arguments: &'a [*const c_void],
        watch: &'a Arc<Watch>,
    },
    /// Fills new memory with `0xff`, which counts as no write.
    Poison {
        to: u64,
        bytes: usize,
    },
    Graph(Raw),
    Record(Raw),
    /// Waits for what the event follows now, even if it is recorded again later.
    Wait(Raw),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direction {
    Up {
        pinned: bool,
    },
    Down,
    /// From the device to the device.
    Across,
}

impl<'a> Op<'a> {
    /// The plainest operation for a copy that is not empty.
    #[inline]
    pub fn copy(to: u64, from: u64, copy: &'a PitchedCopy, direction: Direction) -> Self {
        let bytes = copy.to.size[0];
        match direction {
            _ if !copy.to.is_flat() => Self::StridedCopy { to, from, copy, direction },
            Direction::Up { pinned } => Self::Upload { to, from: from as *const u8, bytes, pinned },
            Direction::Down => Self::Download { to: to as *mut u8, from, bytes },
            Direction::Across => Self::Copy { to, from, bytes },
        }
    }

    /// The plainest operation for a fill of rows that are simplified, and not empty.
    #[inline]
    pub fn fill(to: u64, layout: &'a Pitched, pattern: u32, width: usize) -> Self {
        match layout.is_flat() {
            true => Self::Fill { to, bytes: layout.size[0], pattern, width },
            false => Self::StridedFill { to, layout, pattern, width },
        }
    }

    /// The same work, under the watch if it is a launch and there is one.
    pub fn under(self, watch: Option<&'a Arc<Watch>>) -> Self {
        match (self, watch) {
            (Self::Launch { function, geometry, arguments }, Some(watch)) => {
                Self::Watched { function, geometry, arguments, watch }
            }
            _ => self,
        }
    }

    pub fn fill_bytes(to: u64, bytes: usize, byte: u8) -> Self {
        Self::Fill { to, bytes, pattern: byte.into(), width: 1 }
    }

    /// Whether a graph may hold it. It would replay any other with host memory that is long gone.
    #[inline(always)]
    pub fn is_replayable(&self) -> bool {
        matches!(
            self,
            Self::Launch { .. }
                | Self::Copy { .. }
                | Self::Fill { .. }
                | Self::StridedCopy { direction: Direction::Across, .. }
                | Self::StridedFill { .. }
        )
    }
}

/// The bytes of one argument of a launch.
pub(crate) type Value = SmallVec<[u8; 16]>;

/// An operation in a graph. Host memory that it names is pinned.
#[derive(Clone, PartialEq)]
pub(crate) enum Node {
    Empty,
    Launch {
        function: Raw,
        geometry: Geometry,
        arguments: Vec<Value>,
    },
    Copy {
        to: u64,
        from: u64,
        copy: PitchedCopy,
        direction: Direction,
    },
    Fill {
        to: u64,
        layout: Pitched,
        pattern: u32,
        width: usize,
    },
    /// One from `Backend::capture_graph`.
    Graph(Raw),
}

impl Node {
    /// Gives `queue` the same work as an operation, if there is any.
    pub fn with_op(&self, queue: impl FnOnce(Op<'_>) -> Result<()>) -> Result<()> {
        match *self {
            Self::Empty => Ok(()),
            Self::Launch { function, ref geometry, ref arguments } => {
                queue(Op::Launch { function, geometry, arguments: &addresses(arguments) })
            }
            Self::Copy { to, from, ref copy, direction } => {
                queue(Op::copy(to, from, copy, direction))
            }
            Self::Fill { to, ref layout, pattern, width } => {
                queue(Op::fill(to, layout, pattern, width))
            }
            Self::Graph(graph) => queue(Op::Graph(graph)),
        }
    }
}

fn addresses(arguments: &[Value]) -> SmallVec<[*const c_void; 16]> {
    arguments.iter().map(|value| value.as_ptr().cast()).collect()
}

/// Makes a graph run again and again, while a flag is not zero.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Repeat {
    /// The kernel in `kernels/repeat.ptx`.
    pub test: Raw,
    pub flag: u64,
    /// 1, 2, 4 or 8, to which the flag is aligned.
    pub flag_bytes: u64,
    /// Where a `u64` gets the number of rounds, with its top bit set.
    pub rounds: u64,
    /// Below 2^63.
    pub max_rounds: u64,
}

/// A part of a graph with other addresses or values.
#[derive(Clone, Copy)]
pub(crate) enum Change<'a> {
    Node(usize, &'a Node),
    Repeat(&'a Repeat),
}

#[derive(Clone, Copy)]
pub(crate) enum Goal {
    Stream(Raw),
    Event(Raw),
    /// All work on a GPU, whoever queued it. It can only be waited for.
    Device,
}

/// Something that another library made.
#[derive(Clone, Copy)]
pub(crate) enum Foreign {
    Memory { address: u64, bytes: usize },
    Stream(Raw),
}

pub(crate) struct Function {
    pub raw: Raw,
    pub params: Vec<Param>,
    pub grid_sync: GridSync,
    pub clusters: Clusters,
    pub max_threads: usize,
    pub max_shared: usize,
}

/// A loaded image. Both lists are in the image's order.
pub(crate) struct Loaded {
    pub raw: Raw,
    pub functions: Vec<Function>,
    /// Address and size, or `None` for one that the compiler dropped.
    pub variables: Vec<Option<(u64, usize)>>,
}

/// For every `unsafe` method, the `Raw`s must be live ones of this backend.
pub(crate) trait Backend: Send + Sync {
    fn device(&self) -> &Device;

    /// Initialised memory aligned to 512, or `None` if the device is full. `bytes` is positive.
    fn alloc(&self, bytes: usize) -> Result<Option<u64>>;

    /// The bytes that the device has left, for all processes.
    fn free_memory(&self) -> Result<usize>;

    /// Whether the next three may be called. Their addresses and sizes are multiples of `GRANULE`.
    /// Neither they nor the release of what they make wait for any work.
    fn has_virtual_memory(&self) -> bool;

    /// Addresses with no memory behind them, or `None` if there are not so many.
    fn reserve(&self, bytes: usize) -> Result<Option<u64>>;

    /// Memory with no address, or `None` if the device is full.
    fn create_chunk(&self, bytes: usize) -> Result<Option<Raw>>;

    /// Puts all of a chunk at an address, or returns `false` if the device is too full for that. The
    /// memory there is initialised. A chunk may be at several addresses, if the work on one is
    /// ordered after the work on the other.
    ///
    /// # Safety
    /// The addresses are reserved, and nothing is mapped there.
    unsafe fn map(&self, address: u64, chunk: Raw, bytes: usize) -> Result<bool>;

    /// A refusal to pin is `OutOfHostMemory`, or `Invalid` if some of the pages are pinned already.
    ///
    /// # Safety
    /// The range must stay mapped until its pin is released.
    unsafe fn pin(&self, start: *mut u8, bytes: usize) -> Result<()>;

    /// Whether the device can copy from and to all of this host range by itself.
    fn is_pinned(&self, start: *const u8, bytes: usize) -> Result<bool>;

    /// A `default` stream is ordered with CUDA's legacy stream; others are not. 0 is the lowest priority.
    fn create_stream(&self, default: bool, priority: u32) -> Result<Raw>;

    fn create_event(&self, timed: bool) -> Result<Raw>;

    /// # Safety
    /// The resource is not used again. No queued work uses memory, a mapping or a pin that is released.
    unsafe fn release(&self, resource: Resource) -> Result<()>;

    /// # Safety
    /// The memory that `op` names must stay valid, and free of races, until it has run.
    unsafe fn enqueue(&self, stream: Raw, op: &Op<'_>) -> Result<()>;

    /// Blocks until the goal is reached. After a `Fault`, too, that work touches no more memory,
    /// but after any other error it may still be running.
    ///
    /// # Safety
    /// See the trait.
    unsafe fn wait(&self, goal: Goal) -> Result<()>;

    /// Makes a `Fault` of an error that turns out to have ended all work on the device.
    fn diagnose(&self, error: Error) -> Error {
        error
    }

    /// Whether `wait` would return at once.
    ///
    /// # Safety
    /// See the trait.
    unsafe fn is_reached(&self, goal: Goal) -> Result<bool>;

    /// The graph that other code is capturing from the stream now, if any. Work that is queued on
    /// the stream then goes into the graph, and a wait for it would spoil the capture.
    ///
    /// # Safety
    /// See the trait.
    unsafe fn capture(&self, stream: Raw) -> Result<Option<Capture>>;

    /// Whether `build_graph` takes a `Repeat`.
    fn can_repeat(&self) -> bool;

    /// A graph in which each node runs after the earlier ones that `edges` lists for it. It needs none
    /// of the arguments afterwards, and can be released while it runs. Unless it is a loop, it can be changed then too.
    ///
    /// # Safety
    /// See the trait.
    unsafe fn build_graph(
        &self,
        nodes: &[Node],
        edges: &[Vec<usize>],
        repeat: Option<&Repeat>,
    ) -> Result<Raw>;

    /// Changes later runs of a graph. After an error, the graph can only be released.
    ///
    /// # Safety
    /// The graph has such a part, and no other thread uses it.
    unsafe fn change_graph(&self, graph: Raw, change: Change<'_>) -> Result<()>;

    /// Like `in_context`, but what `work` queues on the stream goes into a graph instead of running.
    /// `None` if it queues nothing.
    ///
    /// # Safety
    /// Nothing else uses the stream, and `work` does not panic.
    unsafe fn capture_graph(&self, stream: Raw, work: &mut dyn FnMut()) -> Result<Option<Raw>>;

    /// Zero if `end` came first.
    ///
    /// # Safety
    /// Both are timed events that have been waited for.
    unsafe fn elapsed(&self, start: Raw, end: Raw) -> Result<Duration>;

    fn compile(&self, source: &Source) -> Result<Image>;

    fn load(&self, image: &Image) -> Result<Loaded>;

    /// A GPU's compute capability, such as 90.
    fn capability(&self) -> Option<u32>;

    /// How many such blocks of the function can run at once, in whole clusters.
    ///
    /// # Safety
    /// See the trait.
    unsafe fn resident_blocks(&self, function: Raw, geometry: &Geometry) -> Result<usize>;

    /// Gives the heap behind kernels' `malloc` at least this size, and returns the size it has.
    fn heap_size(&self, at_least: usize) -> Result<usize>;

    /// The GPU on which the calling thread's own launches would run.
    fn caller_device(&self) -> Result<Option<usize>>;

    /// Runs other code's `work` with the device's context current on the calling thread.
    fn in_context(&self, work: &mut dyn FnMut()) -> Result<()>;

    /// Refuses what this device can't use.
    ///
    /// # Safety
    /// A stream must be a live one of the driver's.
    unsafe fn check_foreign(&self, foreign: Foreign) -> Result<()>;
}

/// Whether the work that a wait was for is sure to touch no more memory.
pub(crate) fn is_over(waited: &Result<()>) -> bool {
    matches!(waited, Ok(()) | Err(Error::Fault { .. } | Error::Forked))
}

/// Repeats a wait until its work is over, and returns its first outcome. This is for work on memory
/// that a caller has only lent, which can be neither kept nor handed back early.
pub(crate) fn wait_out(mut wait: impl FnMut() -> Result<()>) -> Result<()> {
    const PATIENCE: Duration = Duration::from_secs(60);
    let first = wait();
    if is_over(&first) {
        return first;
    }
    let start = Instant::now();
    while !is_over(&wait()) {
        if start.elapsed() > PATIENCE {
            eprintln!("devsession: the device may still write to borrowed memory: {first:?}");
            std::process::abort();
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    first
}
