//! Sessions and streams.

use super::arguments::{Growing, bad_enum, give, output, size, string};
use super::objects::{self, Held, Id, Kind, Object, ScopeObject};
use super::status::{Failure, Outcome, boundary, ds_status};
use crate::{Builder, Check, Session, Stream};
use std::ffi::{OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;

/// A queue of work. Results are those of running the calls in the order in which they were made,
/// whatever their streams. A call that "does not block" waits for no work on the device. It still waits
/// while another thread is in a call on the same bytes, while a spilled buffer finds room, and while
/// the driver's own queue is full. On a stream that is being captured, it also waits for earlier work
/// on its buffers on other streams.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct ds_stream {
    /// Private.
    pub id: u64,
}

/// Owns buffers on one device. Threads can share it.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct ds_session {
    /// Its default stream, which is in order with plain `<<<>>>` launches.
    pub stream: ds_stream,
}

/// What a `cudaStream_t` and a `CUstream` point to.
pub struct CUstream_st;

/// `DEVSESSION_BACKEND`, or else GPU 0. Without NVIDIA's driver it is the CPU, with a note on standard
/// error, unless the library was built with the feature `cuda`.
pub const DS_BACKEND_DEFAULT: u32 = 0;
/// The CPU, running the same kernel source.
pub const DS_BACKEND_CPU: u32 = 1;
/// The GPU that `device` names.
pub const DS_BACKEND_CUDA: u32 = 2;
/// GPU 0 if the driver and the machine have one, and the CPU if not.
pub const DS_BACKEND_GPU_OR_CPU: u32 = 3;

/// What `DEVSESSION_CHECK` says.
pub const DS_CHECK_DEFAULT: u32 = 0;
/// No checks.
pub const DS_CHECK_OFF: u32 = 1;
/// Guard zones around buffers, poisoned memory, and a wait after each launch.
pub const DS_CHECK_GUARDS: u32 = 2;
/// A driver allocation for each buffer, for compute-sanitizer.
pub const DS_CHECK_SEPARATE: u32 = 3;

/// A session's settings. Zero is each field's default.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct ds_options {
    /// `sizeof(ds_options)`.
    pub struct_size: usize,
    /// A `DS_BACKEND_` constant.
    pub backend: u32,
    /// A `DS_CHECK_` constant.
    pub check: u32,
    /// The GPU's number. Any other than 0 needs `DS_BACKEND_CUDA`.
    pub device: usize,
    /// The most device memory to reserve.
    pub budget: usize,
    /// The least size of the heap behind kernels' `malloc`. It is fixed once a kernel has used it.
    pub heap_size: usize,
    /// The most threads on one large pageable copy.
    pub staging_threads: usize,
    /// The most that such a copy sends at a time: a power of two from 4 KiB to 32 MiB.
    pub staging_chunk: usize,
    /// The folder that keeps compiled code for later processes, or "" for none. Null leaves that to
    /// `DEVSESSION_CACHE`.
    pub compile_cache: *const c_char,
    /// The file that gets a timeline for Perfetto, or "" for none. Null leaves that to `DEVSESSION_TRACE`.
    pub trace: *const c_char,
}

// SAFETY: it holds only integers and raw pointers.
unsafe impl Growing for ds_options {
    const FIRST_SIZE: usize = 56;
}

/// What `DEVSESSION_VIRTUAL_MEMORY` says, and otherwise on.
pub const DS_VIRTUAL_MEMORY_DEFAULT: u32 = 0;
/// The pool uses the driver's virtual memory, where there is any.
pub const DS_VIRTUAL_MEMORY_ON: u32 = 1;
/// The pool uses plain allocations, which some MPI libraries are quicker with, and can give back only
/// whole ones.
pub const DS_VIRTUAL_MEMORY_OFF: u32 = 2;

/// How a session manages its memory. Zero is each field's default.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct ds_memory_options {
    /// `sizeof(ds_memory_options)`.
    pub struct_size: usize,
    /// The most host memory for the least recently used buffers, which then leave a full budget or
    /// device until they are used again. By default none leaves.
    pub spill: usize,
    /// Idle memory beyond this much goes back to the driver. By default there is no cap; 1 keeps none.
    pub max_idle: usize,
    /// A `DS_VIRTUAL_MEMORY_` constant.
    pub virtual_memory: u32,
    /// Zero.
    pub reserved: u32,
}

// SAFETY: it holds only integers.
unsafe impl Growing for ds_memory_options {
    const FIRST_SIZE: usize = 32;
}

/// A session's use of memory.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct ds_stats {
    /// `sizeof(ds_stats)`, set by the caller.
    pub struct_size: usize,
    /// The allocations that have not been freed.
    pub live_buffers: usize,
    /// Their size.
    pub live_bytes: usize,
    /// The most that `live_bytes` has been.
    pub peak_bytes: usize,
    /// The device memory taken from the driver.
    pub reserved_bytes: usize,
    /// The host memory pinned for `ds_pinned`.
    pub pinned_bytes: usize,
    /// The host memory pinned for pageable copies.
    pub staging_bytes: usize,
}

// SAFETY: it holds only integers.
unsafe impl Growing for ds_stats {
    const FIRST_SIZE: usize = 56;
}

objects::id!(ds_session: Session(Session), |self| self.stream.id);

impl ds_session {
    fn add(self, stream: Stream) -> Outcome<ds_stream> {
        Ok(ds_stream { id: objects::insert(Kind::Stream, self.stream.id, Object::Stream(stream))? })
    }
}

/// A default stream has its session's id.
impl Id for ds_stream {
    type Part = Stream;

    #[inline(always)]
    fn kind_and_id(self) -> (Kind, u64) {
        match self.id {
            id if Kind::Session.is_of(id) => (Kind::Session, id),
            id if Kind::Scope.is_of(id) => (Kind::Scope, id),
            id if Kind::Recorder.is_of(id) => (Kind::Recorder, id),
            id => (Kind::Stream, id),
        }
    }

    #[inline(always)]
    fn pick(object: &Object) -> Option<&Stream> {
        match object {
            Object::Session(session) => Some(session),
            Object::Stream(stream) => Some(stream),
            Object::Scope(scope) => Some(&scope.stream),
            _ => None,
        }
    }
}

/// The id of a `ds_stream` that is a scope or a recorder.
#[derive(Clone, Copy)]
pub(super) struct ScopeId(pub u64);

impl Id for ScopeId {
    type Part = ScopeObject;

    fn kind_and_id(self) -> (Kind, u64) {
        ds_stream { id: self.0 }.kind_and_id()
    }

    fn pick(object: &Object) -> Option<&ScopeObject> {
        if let Object::Scope(scope) = object { Some(scope) } else { None }
    }
}

impl ds_stream {
    /// The stream, and its session's id.
    pub(super) fn with_session(self) -> Outcome<(Held<Self>, u64)> {
        let stream = self.get()?;
        let session = if Kind::Session.is_of(self.id) { self.id } else { stream.owner };
        Ok((stream, session))
    }

    /// Whether it is a scope or a recorder, which is a scope too.
    #[inline(always)]
    pub(super) fn is_scope(self) -> bool {
        Kind::Scope.is_of(self.id) || Kind::Recorder.is_of(self.id)
    }

    /// The scopes and recorders of its session.
    pub(super) fn open_scopes(self) -> Outcome<impl Iterator<Item = Held<ScopeId>>> {
        let ids = objects::scopes_of(self.with_session()?.1).into_iter();
        Ok(ids.filter_map(|id| ScopeId(id).get().ok()))
    }

    /// Fails if a scope or a recording that was begun on it has not ended.
    pub(super) fn check_no_open_scope(self) -> Outcome {
        let message = match self.open_scopes()?.find(|scope| scope.outer == self.id) {
            None => return Ok(()),
            Some(scope) if scope.recording.is_none() => {
                "a scope that was begun on it is still open; call `ds_scope_end` on that first"
            }
            Some(_) => {
                "a recording that was begun on it is still open; call `ds_recording_end` or \
                 `ds_recording_cancel` on that first"
            }
        };
        Err(Failure::new(ds_status::DS_ERROR_INVALID, message))
    }
}

/// The number of GPUs. The first call blocks while the driver starts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_device_count(out: *mut usize) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe { give(out, || Ok(crate::devices()?.len())) }
}

/// Opens a session. `options` may be null. The first on a GPU blocks while the driver starts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_session_open(
    options: *const ds_options,
    out: *mut ds_session,
) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe { ds_session_open_with(options, std::ptr::null(), out) }
}

/// Like `ds_session_open`, with settings for its memory. Both may be null. It blocks likewise.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_session_open_with(
    options: *const ds_options,
    memory: *const ds_memory_options,
    out: *mut ds_session,
) -> ds_status {
    boundary(|| {
        // SAFETY: the header's rule for pointers.
        let (options, memory, out) = unsafe {
            (
                (!options.is_null()).then(|| ds_options::read("options", options)).transpose()?,
                (!memory.is_null())
                    .then(|| ds_memory_options::read("memory", memory))
                    .transpose()?,
                output(out)?,
            )
        };
        // SAFETY: the header's rule for pointers.
        let mut builder =
            options.map_or(Ok(Session::builder()), |options| unsafe { builder(options) })?;
        if let Some(memory) = memory {
            builder = with_memory(builder, memory)?;
        }
        let session = builder.open()?;
        out.write(ds_session {
            stream: ds_stream { id: objects::insert(Kind::Session, 0, Object::Session(session))? },
        });
        Ok(())
    })
}

/// # Safety
/// The header's rule for pointers.
unsafe fn builder(options: ds_options) -> Outcome<Builder> {
    let builder = match (options.backend, size("device", options.device)?) {
        (DS_BACKEND_CUDA, device) => Session::builder().cuda(device),
        (DS_BACKEND_DEFAULT, 0) => Session::builder(),
        (DS_BACKEND_CPU, 0) => Session::builder().cpu(),
        (DS_BACKEND_GPU_OR_CPU, 0) => Session::builder().gpu_or_cpu(),
        (DS_BACKEND_DEFAULT | DS_BACKEND_CPU | DS_BACKEND_GPU_OR_CPU, device) => {
            return Err(Failure::new(
                ds_status::DS_ERROR_INVALID,
                format!("`device` is {device}, so `backend` must be DS_BACKEND_CUDA"),
            ));
        }
        (other, _) => return Err(bad_enum("backend", other)),
    };
    let builder = match options.check {
        DS_CHECK_DEFAULT => builder,
        DS_CHECK_OFF => builder.check(Check::Off),
        DS_CHECK_GUARDS => builder.check(Check::Guards),
        DS_CHECK_SEPARATE => builder.check(Check::Separate),
        other => return Err(bad_enum("check", other)),
    };
    // SAFETY: the caller's promise.
    let path =
        |text| unsafe { string("", text) }.ok().map(|text| OsStr::from_bytes(text.to_bytes()));
    let builder = match path(options.compile_cache) {
        Some(folder) => builder.compile_cache((!folder.is_empty()).then(|| folder.into())),
        None => builder,
    };
    let builder = path(options.trace).into_iter().fold(builder, Builder::trace);
    let builder = set(builder, "budget", options.budget, Builder::budget)?;
    let builder = set(builder, "heap_size", options.heap_size, Builder::heap_size)?;
    let builder =
        set(builder, "staging_threads", options.staging_threads, Builder::staging_threads)?;
    set(builder, "staging_chunk", options.staging_chunk, Builder::staging_chunk)
}

fn with_memory(builder: Builder, memory: ds_memory_options) -> Outcome<Builder> {
    if memory.reserved != 0 {
        return Err(Failure::new(ds_status::DS_ERROR_INVALID, "`reserved` must be 0"));
    }
    let builder = match memory.virtual_memory {
        DS_VIRTUAL_MEMORY_DEFAULT => builder,
        DS_VIRTUAL_MEMORY_ON => builder.virtual_memory(true),
        DS_VIRTUAL_MEMORY_OFF => builder.virtual_memory(false),
        other => return Err(bad_enum("virtual_memory", other)),
    };
    let builder = set(builder, "spill", memory.spill, Builder::spill)?;
    set(builder, "max_idle", memory.max_idle, Builder::max_idle)
}

/// Applies a size, unless it is 0.
fn set(
    builder: Builder,
    name: &str,
    value: usize,
    setting: fn(Builder, usize) -> Builder,
) -> Outcome<Builder> {
    Ok(if size(name, value)? == 0 { builder } else { setting(builder, value) })
}

/// Waits for the session's work, and releases everything of its own but pinned memory and host
/// rows. The session is closed even if this reports an earlier failure.
#[unsafe(no_mangle)]
pub extern "C" fn ds_session_close(session: ds_session) -> ds_status {
    boundary(|| {
        let Object::Session(open) = objects::remove(Kind::Session, session.stream.id)? else {
            unreachable!()
        };
        let closed = open.close();
        objects::remove_owned(session.stream.id);
        Ok(closed?)
    })
}

/// The session's GPU, as `cudaSetDevice` takes it, or -1 on the CPU backend.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_session_device(session: ds_session, out: *mut c_int) -> ds_status {
    let make = || Ok(session.get()?.device().ordinal().map_or(-1, |ordinal| ordinal as c_int));
    // SAFETY: the header's rule for pointers.
    unsafe { give(out, make) }
}

/// Like `cudaDeviceSynchronize`: blocks until the session's work has run, and all other work on its GPU.
#[unsafe(no_mangle)]
pub extern "C" fn ds_session_synchronize(session: ds_session) -> ds_status {
    boundary(|| Ok(crate::bindings::synchronize_device(&*session.get()?)?))
}

/// Returns to the system the memory that nothing uses. If there is any, it blocks until all streams are idle.
#[unsafe(no_mangle)]
pub extern "C" fn ds_session_trim(session: ds_session) -> ds_status {
    boundary(|| Ok(session.get()?.trim()?))
}

/// Fills in the fields that both `out->struct_size` and this version of the library have. Does not block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_session_stats(session: ds_session, out: *mut ds_stats) -> ds_status {
    let make = |struct_size| {
        let stats = session.get()?.stats()?;
        Ok(ds_stats {
            struct_size,
            live_buffers: stats.live_buffers,
            live_bytes: stats.live_bytes,
            peak_bytes: stats.peak_bytes,
            reserved_bytes: stats.reserved_bytes,
            pinned_bytes: stats.pinned_bytes,
            staging_bytes: stats.staging_bytes,
        })
    };
    // SAFETY: the header's rule for pointers.
    boundary(|| unsafe { ds_stats::fill_in(out, make) })
}

/// Makes another stream, whose work can overlap with that of the others. Does not block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_stream_create(session: ds_session, out: *mut ds_stream) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe { ds_stream_create_with_priority(session, 0, out) }
}

/// Like `ds_stream_create`. A GPU starts its kernels' blocks before those that wait on streams with a lower
/// number. Other streams have 0, and a number past the device's highest counts as that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_stream_create_with_priority(
    session: ds_session,
    priority: u32,
    out: *mut ds_stream,
) -> ds_status {
    let make = || {
        let open = session.get()?;
        session.add(open.stream_with_priority(priority)?)
    };
    // SAFETY: the header's rule for pointers.
    unsafe { give(out, make) }
}

/// Works on a stream of the caller's, which must live until `ds_stream_destroy` or the session's close.
/// Null is CUDA's legacy stream. Does not block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_stream_adopt(
    session: ds_session,
    raw: *mut CUstream_st,
    out: *mut ds_stream,
) -> ds_status {
    boundary(|| {
        let open = session.get()?;
        // SAFETY: the header's rule for pointers, and the caller's promise.
        unsafe { output(out)?.write(session.add(open.adopt_stream(raw.cast())?)?) };
        Ok(())
    })
}

/// The stream as a `cudaStream_t`, for launches of the caller's own. Null on the CPU backend. Does not block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_stream_raw(stream: ds_stream, out: *mut *mut CUstream_st) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe { give(out, || Ok(stream.get()?.raw()?.cast())) }
}

/// Blocks until the work on this stream has run.
#[unsafe(no_mangle)]
pub extern "C" fn ds_stream_synchronize(stream: ds_stream) -> ds_status {
    boundary(|| Ok(stream.get()?.synchronize()?))
}

/// Blocks until the stream's work has run, and releases it. A default stream goes with its session.
/// Scopes that were begun on it must have ended.
#[unsafe(no_mangle)]
pub extern "C" fn ds_stream_destroy(stream: ds_stream) -> ds_status {
    boundary(|| {
        if Kind::Session.is_of(stream.id) {
            drop(stream.get()?);
            return Err(Failure::new(
                ds_status::DS_ERROR_NOT_OWNER,
                "a default stream is released by `ds_session_close`",
            ));
        }
        if stream.is_scope() {
            drop(stream.get()?);
            let message =
                "a scope is released by `ds_scope_end`, and a recorder by `ds_recording_end`";
            return Err(Failure::new(ds_status::DS_ERROR_NOT_OWNER, message));
        }
        stream.check_no_open_scope()?;
        if let Object::Stream(stream) = objects::remove(Kind::Stream, stream.id)? {
            stream.drop_when_done();
        }
        Ok(())
    })
}
