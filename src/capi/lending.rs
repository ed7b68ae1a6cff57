//! Lends buffers and a stream to a function of the caller's.

use super::arguments::{array, null, size};
use super::buffers::{ds_buffer, ds_device_ptr};
use super::objects::Id;
use super::sessions::{CUstream_st, ds_stream};
use super::status::{Failure, Outcome, boundary, ds_status};
use crate::{Handle, ReadOnly};
use std::ffi::c_void;

/// Gets an address for each buffer, in order, and the `cudaStream_t` to queue its work on. It must
/// return: neither an exception nor a `longjmp` may leave it.
pub type ds_borrower = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        addresses: *const ds_device_ptr,
        stream: *mut CUstream_st,
    ),
>;

/// Calls `borrower` once, with `context`. What it queues counts as one operation that may write all of
/// the buffers, and can be recorded on a GPU. On a GPU it does not block, except in a checking mode. On
/// the CPU backend it blocks first, and the borrower gets host addresses and a null stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_lend(
    stream: ds_stream,
    buffers: *const ds_buffer,
    count: usize,
    borrower: ds_borrower,
    context: *mut c_void,
) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe { ds_lend_reading(stream, buffers, count, 0, borrower, context) }
}

/// Like `ds_lend`, for a borrower that only reads the first `read_only` of the buffers. Other readers
/// of those, on any thread and stream, run beside it. It blocks as `ds_lend` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_lend_reading(
    stream: ds_stream,
    buffers: *const ds_buffer,
    count: usize,
    read_only: usize,
    borrower: ds_borrower,
    context: *mut c_void,
) -> ds_status {
    boundary(|| {
        let borrower = borrower.ok_or_else(|| null("borrower"))?;
        // SAFETY: the header's rule for pointers.
        let buffers = unsafe { &*array("buffers", buffers, count)? };
        let buffers: Vec<Handle<u8>> =
            buffers.iter().map(ds_buffer::get).collect::<Outcome<_>>()?;
        let Some((read, written)) = buffers.split_at_checked(size("read_only", read_only)?) else {
            let message = format!("`read_only` is {read_only}, but there are only {count} buffers");
            return Err(Failure::new(ds_status::DS_ERROR_INVALID, message));
        };
        // The borrower may release the stream's id, so it is not held meanwhile.
        let stream = stream.get()?.clone();
        Ok(stream.lend((ReadOnly(read), written), |(read, written), raw| {
            let all = read.iter().chain(&written);
            let addresses: Vec<_> =
                all.map(|one| ds_device_ptr { address: one.address() }).collect();
            // SAFETY: the header's rule for pointers.
            unsafe { borrower(context, addresses.as_ptr(), raw.cast()) }
        })?)
    })
}
