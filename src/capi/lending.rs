//! Lends buffers and a stream to a function of the caller's.

use super::arguments::{array, null};
use super::buffers::{ds_buffer, ds_device_ptr};
use super::objects::Id;
use super::sessions::{CUstream_st, ds_stream};
use super::status::{Outcome, boundary, ds_status};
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
/// the buffers, and can be recorded on a GPU. On the CPU backend it blocks first, and the borrower gets
/// host addresses and a null stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_lend(
    stream: ds_stream,
    buffers: *const ds_buffer,
    count: usize,
    borrower: ds_borrower,
    context: *mut c_void,
) -> ds_status {
    boundary(|| {
        let borrower = borrower.ok_or_else(|| null("borrower"))?;
        // SAFETY: the header's rule for pointers.
        let buffers = unsafe { &*array("buffers", buffers, count)? };
        let buffers = buffers.iter().map(|buffer| buffer.get()).collect::<Outcome<Vec<_>>>()?;
        // The borrower may release the stream's id, so it is not held meanwhile.
        let stream = stream.get()?.share();
        Ok(stream.lend(&buffers[..], |pointers, raw| {
            let addresses: Vec<_> = pointers
                .iter()
                .map(|pointer| ds_device_ptr { address: pointer.address() })
                .collect();
            // SAFETY: the header's rule for pointers.
            unsafe { borrower(context, addresses.as_ptr(), raw.cast()) }
        })?)
    })
}
