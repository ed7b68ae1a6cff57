//! Every way in which a call can fail.

use crate::Grid;
use std::path::PathBuf;

/// The result of a call into this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed. The message gives the figures and the remedy.
///
/// After any error but [`Fault`](Error::Fault), [`Forked`](Error::Forked) and
/// [`Closed`](Error::Closed), the session and its data remain usable.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message shows what its fields hold")]
pub enum Error {
    /// The handle's buffer is gone.
    #[error(
        "the buffer was dropped, freed or resized, or went with its module or C scope; \
         its handles can't be used or freed again. Keep the buffer for as long as they are used"
    )]
    Freed,

    /// A buffer that a [`Recording`](crate::Recording) uses is gone.
    #[error(
        "the recording uses {what}, which has been dropped, freed or resized, or went with its module or \
         C scope; record again or, if it is a plain buffer that was passed by its handle, `swap` \
         another in"
    )]
    #[non_exhaustive]
    FreedSinceRecording { what: String },

    /// The handle belongs to another session.
    #[error(
        "the handle belongs to {owner}, but was given to {user}; \
         use it in its own session, or move the data with `copy_from_session`"
    )]
    #[non_exhaustive]
    WrongSession { owner: String, user: String },

    /// The bits of a handle were not issued by this library.
    #[error("the handle was not issued by this library; it is uninitialised or was overwritten")]
    ForgedHandle,

    /// A slice, a module's variable, or the handle of a buffer that has an owner was freed or resized.
    #[error(
        "{what} can't be freed or resized; only the buffer itself can, or the handle that an allocation \
         in C or `into_handle` returned"
    )]
    #[non_exhaustive]
    NotOwner { what: String },

    /// A range or an index lies outside what it was applied to.
    #[error("the range {start}..{end} is out of bounds for {what}, of length {len}")]
    #[non_exhaustive]
    OutOfBounds { what: String, start: usize, end: usize, len: usize },

    /// The two sides of an operation differ in length.
    #[error("{what} holds {len} {unit}s, but {other} has {other_len}; slice the longer one")]
    #[non_exhaustive]
    LengthMismatch {
        what: String,
        len: usize,
        unit: &'static str,
        other: &'static str,
        other_len: usize,
    },

    /// The two views of a strided copy differ in width, height or depth.
    #[error(
        "the view of {what} is {}, but the other side is {}, with the width first; \
         take a `part` to make them equal, and mind that an array's last axis is its width",
        dimensions(*size),
        dimensions(*other_size)
    )]
    #[non_exhaustive]
    ShapeMismatch { what: String, size: [usize; 3], other_size: [usize; 3] },

    /// The two views of a strided copy share memory.
    #[error("a strided copy within {what} overlaps itself: {views}; copy through another buffer")]
    #[non_exhaustive]
    Overlap { what: String, views: String },

    /// A cast does not fit the new element type.
    #[error(
        "{bytes} bytes at byte offset {offset} from an aligned address can't be viewed as `{to}`: \
         the size must be a multiple of {size} and the start a multiple of {align}"
    )]
    #[non_exhaustive]
    BadCast { to: &'static str, bytes: usize, offset: usize, size: usize, align: usize },

    /// A size does not fit in the address space.
    #[error(
        "{len} {}bytes overflow the address space; look for a negative or uninitialised length",
        if *size == 1 { String::new() } else { format!("× {size} ") }
    )]
    #[non_exhaustive]
    SizeOverflow { len: usize, size: usize },

    /// The device or the session's budget has no room, even after idle memory was returned. `free` is
    /// what the device has left for all processes, up to a second ago if the budget is the obstacle. `report`
    /// says who holds the rest.
    #[error(
        "out of device memory: {requested} bytes requested, with {live} live and {reserved} \
         reserved of {}; the device has {free} free. {report}",
        budget.map_or(format!("the device's {total}"), |budget| format!("a budget of {budget}"))
    )]
    #[non_exhaustive]
    OutOfMemory {
        requested: usize,
        live: usize,
        reserved: usize,
        budget: Option<usize>,
        total: usize,
        free: usize,
        report: String,
    },

    /// The host has no room, would not pin the memory, or has all that the session may spill.
    #[error("out of host memory: {requested} bytes requested; {reason}")]
    #[non_exhaustive]
    OutOfHostMemory { requested: usize, reason: String },

    /// A device address is in no live buffer.
    #[error(
        "device address {address:#x} is in no live buffer of this session: it was freed, or is \
         another library's (`adopt` it), or came from a kernel's `malloc`, which no copy can \
         reach (`collect` it)"
    )]
    #[non_exhaustive]
    UnknownAddress { address: u64 },

    /// A variable declared `const`, or a read-only tensor, was to be written.
    #[error(
        "{what} is declared `const`, or was imported as read-only; remove the `const`, write a copy, or \
         pass it as `Arg::read_only` to a kernel that only reads it"
    )]
    #[non_exhaustive]
    ReadOnly { what: String },

    /// A tensor is on another device than the session.
    #[error(
        "the tensor is on {found}, but the session is on {wanted}; move it there, or import it into a session on its device"
    )]
    #[non_exhaustive]
    TensorDevice { found: String, wanted: String },

    /// A tensor's elements are of another type.
    #[error(
        "the tensor holds {found}, not {wanted}; convert it in the library that made it{}",
        if wanted == WHOLE_BYTES { "" } else { ", or take its `bytes`" }
    )]
    #[non_exhaustive]
    TensorType { found: String, wanted: String },

    /// A tensor follows a version of DLPack whose structs may differ.
    #[error(
        "the tensor is of DLPack {major}.{minor}, and only 1.x can be read; ask its producer for `max_version=(1, 0)`"
    )]
    #[non_exhaustive]
    TensorVersion { major: u32, minor: u32 },

    /// An argument or a setting is unusable.
    #[error("invalid {what}: {reason}")]
    #[non_exhaustive]
    Invalid { what: &'static str, reason: String },

    /// One of the library's limits was passed.
    #[error("{what} is {found}, past the limit of {limit}")]
    #[non_exhaustive]
    Limit { what: &'static str, found: usize, limit: usize },

    /// A source file could not be read, or a scratch file written.
    #[error("can't access {}: {reason}", path.display())]
    #[non_exhaustive]
    File { path: PathBuf, reason: String },

    /// A copy from or to a file, a reader or a writer stopped. Its first `done` bytes have arrived.
    #[error("{work} stopped after {done} of {bytes} bytes: {reason}")]
    #[non_exhaustive]
    Io { work: String, done: usize, bytes: usize, kind: std::io::ErrorKind, reason: String },

    /// The compiler refused the source.
    #[error("{name} does not compile:\n{log}")]
    #[non_exhaustive]
    Compile { name: String, log: String },

    /// Device code uses a function or a variable of the host's.
    #[error(
        "device code in {name} uses host code; mark that `__device__`, or `__host__ __device__`, \
         or pass its value as an argument. {log}"
    )]
    #[non_exhaustive]
    HostCode { name: String, log: String },

    /// PTX, a cubin or a fatbin could not be loaded.
    #[error("the module can't be loaded: {reason}")]
    #[non_exhaustive]
    BadImage { reason: String },

    /// The backend can't do this.
    #[error("{what} is not supported: {reason}")]
    #[non_exhaustive]
    Unsupported { what: &'static str, reason: String },

    /// The module has no kernel of that name.
    #[error("no kernel `{name}` in the module, which has {}; {advice}", list(available))]
    #[non_exhaustive]
    UnknownKernel { name: String, available: Vec<String>, advice: String },

    /// Several kernels share the name.
    #[error(
        "kernel `{name}` is overloaded, so the name is ambiguous; ask for one of {}",
        list(overloads)
    )]
    #[non_exhaustive]
    AmbiguousKernel { name: String, overloads: Vec<String> },

    /// The module has no variable of that name.
    #[error("no variable `{name}` in the module, which has {}", list(available))]
    #[non_exhaustive]
    UnknownSymbol { name: String, available: Vec<String> },

    /// A variable was asked for under another type than its own.
    #[error("variable `{name}` is made of {declared}, but was asked for as {requested}")]
    #[non_exhaustive]
    SymbolType { name: String, declared: String, requested: String },

    /// A launch has too few or too many arguments.
    #[error("kernel `{kernel}` takes {expected} arguments, but was given {given}")]
    #[non_exhaustive]
    ArgumentCount { kernel: String, expected: usize, given: usize },

    /// An argument does not fit its parameter. `position` counts from 1.
    #[error("argument {position} of kernel `{kernel}` must be {expected}, but is {given}")]
    #[non_exhaustive]
    ArgumentType { kernel: String, position: usize, expected: String, given: String },

    /// The grid, its blocks or its shared memory are not what the kernel can be launched with.
    #[error("kernel `{kernel}` can't run on {grid}: {reason}")]
    #[non_exhaustive]
    BadGrid { kernel: String, grid: Box<Grid>, reason: String },

    /// A row's pointer or length is wrong.
    #[error("row {row} {reason}")]
    #[non_exhaustive]
    BadRow { row: usize, reason: String },

    /// A row that has a length is null.
    #[error(
        "row {row} has a length but is null: `malloc` ran out of the device heap's {heap} bytes, \
         and the rows want {wanted} in all; set `Builder::heap_size` to {enough}, which leaves \
         `malloc` room for its own use, before the first kernel that uses the heap"
    )]
    #[non_exhaustive]
    HeapExhausted { row: usize, heap: usize, wanted: usize, enough: usize },

    /// The device heap is in use, so its size is fixed.
    #[error(
        "the device heap can't grow from {heap} to {requested} bytes, because a kernel has used \
         it; set `Builder::heap_size` on the first session of the process"
    )]
    #[non_exhaustive]
    HeapInUse { heap: usize, requested: usize },

    /// The table was collected before.
    #[error("row {row} was already collected, so nothing was freed; run the kernel again first")]
    #[non_exhaustive]
    AlreadyCollected { row: usize },

    /// Kernels asked an arena for more than it holds. [`with_arena`](crate::Stream::with_arena) tries a
    /// larger one by itself, and puts back their other writes first.
    #[error(
        "the arena holds {capacity} elements, but the kernels asked for {needed}; \
         run them again on one that large"
    )]
    #[non_exhaustive]
    ArenaFull { capacity: usize, needed: usize },

    /// A checking mode on the CPU backend found a race, a write to what counts as read, or a read of memory
    /// that nothing wrote. It stopped the kernel there.
    #[error("{report}")]
    #[non_exhaustive]
    KernelBug { report: String },

    /// A checking mode found an access outside the memory that a kernel was given.
    #[error("{report}")]
    #[non_exhaustive]
    Overrun { report: String },

    /// The calling thread would launch on another GPU than the one that holds the data.
    #[error(
        "this thread's current device is GPU {current}, but the session is on GPU {session}; \
         call `cudaSetDevice({session})` on this thread before launching"
    )]
    #[non_exhaustive]
    WrongDevice { current: usize, session: usize },

    /// Two threads wait for each other, each inside a loan or a call such as `with_arena`.
    #[error(
        "deadlock: {caller}, and waits for a loan or a long call to end, but inside that {holder}; \
         lend all that the work needs in one `lend`, and inside a loan or a closure don't wait for a thread that uses its buffers"
    )]
    #[non_exhaustive]
    Deadlock { caller: String, holder: String },

    /// A kernel faulted, or other code reset the device. Every later call returns this same error.
    #[error("{}", fault(reason, kernels))]
    #[non_exhaustive]
    Fault { reason: String, kernels: Vec<String> },

    /// The call was made in a forked child.
    #[error(
        "this process was forked after the device was opened, and can't use it; \
         fork first, or start the child with `exec`"
    )]
    Forked,

    /// The session was closed or dropped.
    #[error("the session is closed; keep it open for as long as its streams and kernels are used")]
    Closed,

    /// There is no such GPU.
    #[error(
        "no usable GPU: {reason}; check `nvidia-smi`, or use the CPU backend, which \
         DEVSESSION_BACKEND=cpu gives to a session that names no backend"
    )]
    #[non_exhaustive]
    NoGpu { reason: String },

    /// NVRTC could not be loaded.
    #[error(
        "NVRTC can't be loaded ({reason}); install the CUDA toolkit, point DEVSESSION_NVRTC at \
         libnvrtc.so, or load PTX instead of source"
    )]
    #[non_exhaustive]
    NoNvrtc { reason: String },

    /// The CPU backend's C++ compiler could not be started.
    #[error("the C++ compiler `{compiler}` can't be run ({reason}); install g++, or set CXX")]
    #[non_exhaustive]
    NoCompiler { compiler: String, reason: String },

    /// The driver or the operating system failed for a reason that no caller could foresee.
    #[error("{call} failed with error {code}: {reason}")]
    #[non_exhaustive]
    Driver { call: &'static str, code: i32, reason: String },
}

/// The message, since this is what `unwrap` and a failing `main` print.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

const RESET: &str = "other code reset the device while the session was open";
const COMMUNICATOR: &str = "the communicator failed";
const WHOLE_BYTES: &str = "a type of whole bytes";
const DURING_CAPTURE: &str = "this call during a graph capture";

impl Error {
    pub(crate) fn invalid(what: &'static str, reason: impl Into<String>) -> Self {
        Self::Invalid { what, reason: reason.into() }
    }

    /// Refuses a call that needs a stream which other code is capturing into a graph.
    pub(crate) fn captured() -> Self {
        let reason = "it needs a stream that is being captured, and only launches, device copies, \
                      simple fills and `lend` can go into a graph; make it before or after the capture";
        Self::Unsupported { what: DURING_CAPTURE, reason: reason.into() }
    }

    #[cfg(feature = "nccl")]
    pub(crate) fn communicator_failed(call: &str, reason: &str) -> Self {
        Self::Fault { reason: format!("{COMMUNICATOR} in `{call}`: {reason}"), kernels: vec![] }
    }

    pub(crate) fn foreign_in_recording() -> Self {
        let remedy = "no replay could tell whether it has been freed; before the recording, \
                      `adopt` it or `copy` it into a buffer";
        Self::unrecordable("cust's memory in a recording", remedy)
    }

    #[cold]
    pub(crate) fn unrecordable(what: &'static str, remedy: &str) -> Self {
        Self::Unsupported { what, reason: remedy.into() }
    }

    #[cold]
    pub(crate) fn device_reset() -> Self {
        Self::Fault { reason: RESET.into(), kernels: vec![] }
    }

    /// Whether the driver found the device too full for something of its own.
    pub(crate) fn is_drivers_shortage(&self) -> bool {
        matches!(self, Self::Driver { call, code: 2, .. } if call.starts_with("cu"))
    }

    pub(crate) fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::OutOfMemory { .. } | Self::OutOfHostMemory { .. })
    }

    pub(crate) fn is_captured(&self) -> bool {
        matches!(self, Self::Unsupported { what: DURING_CAPTURE, .. })
    }

    pub(crate) fn no_host_memory(requested: usize) -> Self {
        Self::OutOfHostMemory { requested, reason: "work in smaller pieces".into() }
    }

    pub(crate) fn fractional_elements(found: impl ToString) -> Self {
        Self::TensorType { found: found.to_string(), wanted: WHOLE_BYTES.into() }
    }

    pub(crate) fn bad_row(row: usize, reason: impl Into<String>) -> Self {
        Self::BadRow { row, reason: reason.into() }
    }

    pub(crate) fn bad_image(reason: impl ToString) -> Self {
        Self::BadImage { reason: reason.to_string() }
    }

    pub(crate) fn file(path: impl Into<PathBuf>, reason: impl ToString) -> Self {
        Self::File { path: path.into(), reason: reason.to_string() }
    }

    pub(crate) fn system(call: &'static str, error: &std::io::Error) -> Self {
        Self::Driver { call, code: error.raw_os_error().unwrap_or(0), reason: error.to_string() }
    }
}

fn fault(reason: &str, kernels: &[String]) -> String {
    if reason.starts_with(COMMUNICATOR) {
        return format!(
            "{reason}. The session's data can't be trusted; open a new session and communicator on every \
             rank, and run with DEVSESSION_CHECK=1 to have the ranks compare their calls"
        );
    }
    if reason == RESET {
        return format!(
            "{RESET}, so its data is lost; open a new one, and close it before `cudaDeviceReset`"
        );
    }
    let culprit = match kernels {
        [] => "It was launched by other code, as with `<<<>>>`; compute-sanitizer names its line, given DEVSESSION_CHECK=separate".into(),
        _ => format!(
            "Launched since the last good wait: {}. With DEVSESSION_CHECK=1 that is one kernel, and with \
             DEVSESSION_CHECK=separate compute-sanitizer names its line",
            list(kernels)
        ),
    };
    format!(
        "a kernel faulted: {reason}. {culprit}. The device's data is lost, and a GPU stays unusable until the process restarts"
    )
}

/// A view's size, without a depth of 1.
pub(crate) fn dimensions([width, height, depth]: [usize; 3]) -> String {
    if depth == 1 {
        format!("{width} × {height}")
    } else {
        format!("{width} × {height} × {depth}")
    }
}

fn list(names: &[String]) -> String {
    if names.is_empty() { "none".into() } else { format!("`{}`", names.join("`, `")) }
}

/// The kind is the nearest one, and `get_ref` or `downcast` gives the error back.
impl From<Error> for std::io::Error {
    fn from(error: Error) -> Self {
        use Error::*;
        use std::io::ErrorKind;
        let kind = match error {
            OutOfMemory { .. } | OutOfHostMemory { .. } => ErrorKind::OutOfMemory,
            HeapExhausted { .. } | ArenaFull { .. } => ErrorKind::OutOfMemory,
            Unsupported { .. } => ErrorKind::Unsupported,
            NoGpu { .. } | NoNvrtc { .. } | NoCompiler { .. } => ErrorKind::NotFound,
            UnknownKernel { .. } | UnknownSymbol { .. } => ErrorKind::NotFound,
            Compile { .. } | HostCode { .. } | BadImage { .. } | BadRow { .. } => {
                ErrorKind::InvalidData
            }
            ReadOnly { .. } => ErrorKind::PermissionDenied,
            Io { kind, .. } => kind,
            Freed
            | FreedSinceRecording { .. }
            | TensorDevice { .. }
            | TensorType { .. }
            | TensorVersion { .. }
            | WrongSession { .. }
            | ForgedHandle
            | NotOwner { .. }
            | OutOfBounds { .. }
            | LengthMismatch { .. }
            | ShapeMismatch { .. }
            | Overlap { .. }
            | BadCast { .. }
            | SizeOverflow { .. }
            | UnknownAddress { .. }
            | Invalid { .. }
            | Limit { .. }
            | AmbiguousKernel { .. }
            | SymbolType { .. }
            | ArgumentCount { .. }
            | ArgumentType { .. }
            | BadGrid { .. }
            | AlreadyCollected { .. } => ErrorKind::InvalidInput,
            _ => ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
