//! Recording calls, and replaying them.

use super::arguments::{array, give, output, size};
use super::buffers::ds_buffer;
use super::launches::ds_arg;
use super::members::free_all;
use super::objects::{self, Id, Kind, Object, RecordingObject};
use super::scopes;
use super::sessions::ds_stream;
use super::status::ds_status::*;
use super::status::{Failure, Outcome, boundary, ds_status};
use crate::bindings::OpenRecording;
use crate::types::fork::Process;
use crate::types::lock::{Lock, Rank};
use crate::{Arg, Recording, Stream};
use std::ffi::c_char;

/// Calls that were recorded, to be replayed as one. It owns the buffers that were freed while it was
/// recorded, and keeps its modules and pinned memory alive. Threads take turns with it.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct ds_recording {
    /// Private.
    pub id: u64,
}

objects::id!(ds_recording: Recording(Box<RecordingObject>), |self| self.id);

impl RecordingObject {
    fn with<R>(&self, work: impl FnOnce(&mut Recording) -> Outcome<R>) -> Outcome<R> {
        self.process.check()?;
        work(&mut self.recording.lock())
    }
}

/// Gives a handle whose launches, fills and copies are recorded instead of queued, until `ds_recording_end`.
/// Allocation through it happens at once. Host memory that is uploaded is read at once, and a `ds_pinned` in
/// each replay. A call that needs results on the host is refused. Does not block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_recording_begin(stream: ds_stream, out: *mut ds_stream) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe { give(out, || scopes::begin(stream, Kind::Recorder)) }
}

/// Releases a recorder's handle, and gives the recording and its session's id to `end`. What was
/// allocated through the recorder goes to the outer scope if that gives a value, and is freed if not.
fn end_recorder<R>(
    recorder: ds_stream,
    end: impl FnOnce(OpenRecording, u64) -> Outcome<Option<R>>,
) -> Outcome<Option<R>> {
    let (_, session) = recorder.with_session()?;
    if !Kind::Recorder.is_of(recorder.id) {
        let message = "the stream is no recorder; pass the one that `ds_recording_begin` gave";
        return Err(Failure::new(DS_ERROR_INVALID, message));
    }
    let (scope, members) = scopes::end(recorder)?;
    let ended = end(scope.recording.expect("a recorder has one"), session);
    match ended {
        Ok(Some(_)) => {
            members.into_iter().for_each(|one| ds_stream { id: scope.outer }.enlist(one))
        }
        _ => _ = free_all(&scope.stream, members),
    }
    ended
}

/// Releases the handle that `ds_recording_begin` gave, and gives what was recorded. It is refused while
/// a scope on that handle is open, or if `out` is null; any other failure cancels the recording. It
/// blocks as `ds_alloc` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_recording_end(
    recorder: ds_stream,
    out: *mut ds_recording,
) -> ds_status {
    let end = |open: OpenRecording, session| {
        let recording = Lock::new(Rank::CRecording, open.end()?);
        let object =
            Object::Recording(Box::new(RecordingObject { recording, process: Process::current() }));
        Ok(Some(ds_recording { id: objects::insert(Kind::Recording, session, object)? }))
    };
    // SAFETY: the header's rule for pointers.
    unsafe { give(out, || Ok(end_recorder(recorder, end)?.expect("`end` gives one"))) }
}

/// Like `ds_recording_end`, but forgets the calls, and frees all that was allocated through the handle.
/// It blocks as `ds_recording_destroy` does.
#[unsafe(no_mangle)]
pub extern "C" fn ds_recording_cancel(recorder: ds_stream) -> ds_status {
    boundary(|| end_recorder(recorder, |_, _| Ok(None::<()>)).map(drop))
}

/// Releases a recording. Replays that are queued still run. It blocks only if it is the last to keep a
/// buffer whose `ds_free` would block.
#[unsafe(no_mangle)]
pub extern "C" fn ds_recording_destroy(recording: ds_recording) -> ds_status {
    boundary(|| objects::remove(Kind::Recording, recording.id).map(drop))
}

/// Queues a recording, in order with all other work as one call is. If a buffer that it uses is gone,
/// nothing runs, and the status is `DS_ERROR_FREED`. Does not block, except in a checking mode, and
/// while another thread's `ds_replay_while` has the recording.
#[unsafe(no_mangle)]
pub extern "C" fn ds_replay(stream: ds_stream, recording: ds_recording) -> ds_status {
    boundary(|| {
        let (stream, recording) = stream.get_with(recording)?;
        // SAFETY: the kernels are the caller's to answer for.
        recording.with(|recording| Ok(unsafe { stream.replay(recording) }?))
    })
}

/// Replays a recording while `flag`, an integer of 1, 2, 4 or 8 bytes, is not zero, but no more than
/// `max_rounds` times. The flag is tested before each round, on the device if its driver can. Blocks
/// until the loop has ended, and gives the number of rounds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_replay_while(
    stream: ds_stream,
    recording: ds_recording,
    flag: ds_buffer,
    max_rounds: usize,
    out: *mut usize,
) -> ds_status {
    let repeat = |stream: &Stream, recording: &mut Recording| {
        let flag = flag.get()?;
        // SAFETY: the kernels are the caller's to answer for.
        Ok(unsafe {
            match flag.len() {
                1 => stream.replay_while(recording, flag, max_rounds),
                2 => stream.replay_while(recording, flag.cast::<u16>()?, max_rounds),
                4 => stream.replay_while(recording, flag.cast::<u32>()?, max_rounds),
                8 => stream.replay_while(recording, flag.cast::<u64>()?, max_rounds),
                bytes => {
                    let message =
                        format!("`flag` has {bytes} bytes; slice one integer of 1, 2, 4 or 8");
                    return Err(Failure::new(DS_ERROR_INVALID, message));
                }
            }
        }?)
    };
    let make = || {
        let (stream, recording) = stream.get_with(recording)?;
        recording.with(|recording| repeat(&stream, recording))
    };
    // SAFETY: the header's rule for pointers.
    unsafe { give(out, make) }
}

/// The number of launches in a recording.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_recording_launches(
    recording: ds_recording,
    out: *mut usize,
) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe { give(out, || recording.get()?.with(|recording| Ok(recording.launches().len()))) }
}

/// Gives one launch another value for one parameter, in later replays. Both count from 0. Neither the
/// value nor the one that it replaces may be a buffer or hold the address of one. Does not block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_recording_set_argument(
    recording: ds_recording,
    launch: usize,
    parameter: usize,
    value: ds_arg,
) -> ds_status {
    boundary(|| {
        let (launch, parameter, mut arg) =
            (size("launch", launch)?, size("parameter", parameter)?, Arg::NULL);
        // SAFETY: the header's rule for pointers.
        unsafe { value.store(&mut arg) }?;
        recording.get()?.with(|recording| Ok(recording.set_argument(launch, parameter, arg)?))
    })
}

/// Makes later replays use each of two buffers or slices of one size wherever they used the other. Only
/// one need be in the recording so far, and that one may have been freed. Does not block.
#[unsafe(no_mangle)]
pub extern "C" fn ds_recording_swap(
    recording: ds_recording,
    one: ds_buffer,
    other: ds_buffer,
) -> ds_status {
    boundary(|| recording.get()?.with(|recording| Ok(recording.swap(one.get()?, other.get()?)?)))
}

/// Gives the length of the graph's text in Graphviz's language. Like `snprintf`, it writes as much of
/// that as fits in `capacity` bytes with a NUL, and `text` may be null if `capacity` is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_recording_graphviz(
    recording: ds_recording,
    text: *mut c_char,
    capacity: usize,
    out: *mut usize,
) -> ds_status {
    boundary(|| {
        // SAFETY: the header's rule for pointers.
        let (room, out) = (array("text", text, capacity)?.cast::<u8>(), unsafe { output(out) }?);
        let graph = recording.get()?.with(|recording| Ok(recording.graphviz()))?;
        if let Some(most) = capacity.checked_sub(1) {
            let len = graph.len().min(most);
            // SAFETY: the header's rule for pointers.
            unsafe {
                room.copy_from(graph.as_ptr(), len);
                room.add(len).write(0);
            }
        }
        out.write(graph.len());
        Ok(())
    })
}
