//! Events, and waiting without keeping a core busy. A call that sleeps holds no object meanwhile, so
//! other threads can release what it waits for.

use super::arguments::give;
use super::objects::{self, Id, Kind, Object};
use super::pinned::ds_pinned;
use super::sessions::ds_stream;
use super::status::{boundary, ds_status};
use crate::Event;
use std::ffi::c_int;

/// A point in a stream, to wait for or to time the device's work. Ordering needs no events.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct ds_event {
    /// Private.
    pub id: u64,
}

objects::id!(ds_event: Event(Event), |self| self.id);

/// Gives 1 if the work on this stream has run, and 0 if not. Does not block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_stream_is_done(stream: ds_stream, out: *mut c_int) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe { give(out, || Ok(stream.get()?.is_done()?.into())) }
}

/// Like `ds_stream_synchronize`, but it sleeps instead of keeping a core busy. It returns late by a
/// sixteenth of the time waited or 5 ms, whichever is less, and the system's delay in waking a thread.
#[unsafe(no_mangle)]
pub extern "C" fn ds_stream_sleep(stream: ds_stream) -> ds_status {
    boundary(|| {
        let done = stream.get()?.done();
        Ok(done.wait()?)
    })
}

/// Gives 1 if the copies that use the range are done, so that `ds_pinned_data` would not block, and 0
/// if not. Does not block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_pinned_is_done(
    pinned: ds_pinned,
    offset: usize,
    bytes: usize,
    out: *mut c_int,
) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe { give(out, || Ok(pinned.with(offset, bytes, |range| range.is_done())?.into())) }
}

/// Like `ds_stream_sleep`, for the copies that use the range.
#[unsafe(no_mangle)]
pub extern "C" fn ds_pinned_sleep(pinned: ds_pinned, offset: usize, bytes: usize) -> ds_status {
    boundary(|| Ok(pinned.with(offset, bytes, |range| Ok(range.done()))?.wait()?))
}

/// Puts a new event behind everything that is on the stream now. Does not block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_event_record(stream: ds_stream, out: *mut ds_event) -> ds_status {
    let make = || {
        let (stream, session) = stream.with_session()?;
        Ok(ds_event { id: objects::insert(Kind::Event, session, Object::Event(stream.record()?))? })
    };
    // SAFETY: the header's rule for pointers.
    unsafe { give(out, make) }
}

/// Gives 1 if the stream has reached the event, and 0 if not. Does not block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_event_is_done(event: ds_event, out: *mut c_int) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe { give(out, || Ok(event.get()?.is_done()?.into())) }
}

/// Blocks until the stream has reached the event.
#[unsafe(no_mangle)]
pub extern "C" fn ds_event_synchronize(event: ds_event) -> ds_status {
    boundary(|| Ok(event.get()?.synchronize()?))
}

/// Like `ds_stream_sleep`, until the stream has reached the event.
#[unsafe(no_mangle)]
pub extern "C" fn ds_event_sleep(event: ds_event) -> ds_status {
    boundary(|| {
        let done = event.get()?.done();
        Ok(done.wait()?)
    })
}

/// The device's time from `start` to `end`, or 0 if `end` came first. Blocks until both are reached.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_event_seconds(
    start: ds_event,
    end: ds_event,
    out: *mut f64,
) -> ds_status {
    let make = || {
        let (start, end) = start.get_with(end)?;
        Ok(end.since(&start)?.as_secs_f64())
    };
    // SAFETY: the header's rule for pointers.
    unsafe { give(out, make) }
}

/// Releases an event, whether or not it has been reached. Does not block.
#[unsafe(no_mangle)]
pub extern "C" fn ds_event_destroy(event: ds_event) -> ds_status {
    boundary(|| objects::remove(Kind::Event, event.id).map(drop))
}
