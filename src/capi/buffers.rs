//! Device memory, and copies from and to pageable memory.

use super::arguments::{array, give, size, string};
use super::objects::{Id, Member, zeroed};
use super::sessions::ds_stream;
use super::status::{Failure, Outcome, boundary, ds_status};
use crate::{DevicePtr, Handle, Stream, bindings};
use std::ffi::{c_char, c_void};

/// A handle to bytes in device memory. Copy it freely: a copy that outlives the buffer, or goes to
/// another session, is refused.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct ds_buffer {
    /// Private.
    pub bits: [u64; 6],
}

/// A device address, which the host can't follow. `DS_KERNEL_PTR` makes a kernel's argument of it.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct ds_device_ptr {
    /// The address, as a `CUdeviceptr`.
    pub address: u64,
}

impl ds_buffer {
    #[inline(always)]
    pub(super) fn get(&self) -> Outcome<Handle<u8>> {
        Handle::from_bits(self.bits)
            .map_err(|error| if self.bits == [0; 6] { zeroed("buffer") } else { error.into() })
    }

    fn part(&self, name: &str, offset: usize, bytes: usize) -> Outcome<Handle<u8>> {
        let (whole, range) = (self.get()?, offset..size("offset", offset)? + size("bytes", bytes)?);
        whole.slice(range.clone()).map_err(|_| {
            let message = format!(
                "the range {range:?} is out of bounds for `{name}`, of {} bytes",
                whole.len()
            );
            Failure::new(ds_status::DS_ERROR_OUT_OF_BOUNDS, message)
        })
    }
}

/// Like `array`, for data to copy, where a device address is an easy mistake.
#[inline]
pub(super) fn host_array<T>(name: &str, start: *const T, len: usize) -> Outcome<*mut [T]> {
    let values = array(name, start, len)?;
    if len > 0 {
        bindings::check_host_pointer(name, start.cast())?;
    }
    Ok(values)
}

/// Writes the buffer that `make` gives to `out`.
///
/// # Safety
/// `out` is null or writable.
#[inline(always)]
pub(super) unsafe fn give_buffer(
    out: *mut ds_buffer,
    make: impl FnOnce() -> Outcome<Handle<u8>>,
) -> ds_status {
    // SAFETY: the caller's promise.
    unsafe { give(out, || Ok(ds_buffer { bits: make()?.to_bits() })) }
}

/// Like `give_buffer`, for a new one, which belongs to the stream if that is a scope.
///
/// # Safety
/// `out` is null or writable.
#[inline(always)]
pub(super) unsafe fn give_new_buffer(
    stream: ds_stream,
    out: *mut ds_buffer,
    make: impl FnOnce(&Stream) -> Outcome<Handle<u8>>,
) -> ds_status {
    let enlisted = || {
        let handle = make(&*stream.get()?)?;
        stream.enlist(Member { handle, object: None });
        Ok(handle)
    };
    // SAFETY: the caller's promise.
    unsafe { give_buffer(out, enlisted) }
}

/// Writes the address that `make` gives to `out`.
///
/// # Safety
/// `out` is null or writable.
pub(super) unsafe fn give_address(
    out: *mut ds_device_ptr,
    make: impl FnOnce() -> Outcome<DevicePtr<u8>>,
) -> ds_status {
    // SAFETY: the caller's promise.
    unsafe { give(out, || Ok(ds_device_ptr { address: make()?.address() })) }
}

/// Like `cudaMalloc`. The contents are unspecified, and the start is a multiple of 512, which suits a
/// texture. It does not block while the pool has room, but may wait for queued work if memory must first
/// go back to the driver or be spilled.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_alloc(
    stream: ds_stream,
    bytes: usize,
    out: *mut ds_buffer,
) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe { give_new_buffer(stream, out, |on| Ok(bindings::alloc(on, size("bytes", bytes)?)?)) }
}

/// Allocates bytes that are all zero. It blocks as `ds_alloc` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_zeros(
    stream: ds_stream,
    bytes: usize,
    out: *mut ds_buffer,
) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe { give_new_buffer(stream, out, |on| Ok(on.zeros(size("bytes", bytes)?)?.into_handle())) }
}

/// Like `ds_zeros`, in a driver allocation of its own, for `cudaIpcGetMemHandle`. It takes whole steps
/// of 2 MiB and is never spilled. Allocating it blocks until it is clear.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_alloc_shareable(
    stream: ds_stream,
    bytes: usize,
    out: *mut ds_buffer,
) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe {
        give_new_buffer(stream, out, |on| {
            Ok(on.alloc_shareable(size("bytes", bytes)?)?.into_handle())
        })
    }
}

/// Like `cudaFree`, and work that is queued on the buffer still finishes. For a buffer that was exposed on a
/// default stream, it waits for all work on the GPU. Otherwise it waits for the buffer's work only in
/// a checking mode, and for memory that is adopted.
#[unsafe(no_mangle)]
pub extern "C" fn ds_free(stream: ds_stream, buffer: ds_buffer) -> ds_status {
    boundary(|| Ok(stream.get()?.free(buffer.get()?)?))
}

/// Gives a new handle with another size and the same contents, as far as they fit. The old handle dies,
/// and added bytes are unspecified. It blocks as `ds_alloc` and `ds_free` do.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_resize(
    stream: ds_stream,
    buffer: ds_buffer,
    bytes: usize,
    out: *mut ds_buffer,
) -> ds_status {
    let resize = || {
        let (on, old) = (stream.get()?, buffer.get()?);
        let new = bindings::resize(&on, old, size("bytes", bytes)?)?;
        // If the stream's id has just been released, the buffer stays with the session.
        _ = stream.replace_member(old, new);
        Ok(new)
    };
    // SAFETY: the header's rule for pointers.
    unsafe { give_buffer(out, resize) }
}

/// A handle to part of a buffer. It dies with the buffer, and can't be freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_slice(
    buffer: ds_buffer,
    offset: usize,
    bytes: usize,
    out: *mut ds_buffer,
) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe { give_buffer(out, || buffer.part("buffer", offset, bytes)) }
}

/// The buffer's size in bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_size(buffer: ds_buffer, out: *mut usize) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe { give(out, || Ok(buffer.get()?.len())) }
}

/// Names a buffer in errors and reports. Does not block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_label(
    stream: ds_stream,
    buffer: ds_buffer,
    label: *const c_char,
) -> ds_status {
    boundary(|| {
        // SAFETY: the header's rule for pointers.
        let label = unsafe { string("label", label) }?.to_string_lossy();
        Ok(stream.get()?.label(buffer.get()?, &label)?)
    })
}

/// Like `cudaMemsetAsync`. Does not block.
#[unsafe(no_mangle)]
pub extern "C" fn ds_fill(stream: ds_stream, buffer: ds_buffer, byte: u8) -> ds_status {
    boundary(|| Ok(stream.get()?.fill(buffer.get()?, byte)?))
}

/// Copies host memory to a new buffer. It is done with `from` on return. It blocks as `ds_alloc` and
/// `ds_write` do.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_upload(
    stream: ds_stream,
    from: *const c_void,
    bytes: usize,
    out: *mut ds_buffer,
) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe {
        give_new_buffer(stream, out, |on| {
            Ok(on.upload(&*host_array("from", from.cast::<u8>(), bytes)?)?.into_handle())
        })
    }
}

/// Copies host memory into a buffer of exactly that size. It is done with `from` on return. It does not
/// block for a few KiB. More may have to wait until the stream's earlier work has run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_write(
    stream: ds_stream,
    to: ds_buffer,
    from: *const c_void,
    bytes: usize,
) -> ds_status {
    boundary(|| {
        // SAFETY: the header's rule for pointers.
        let from = unsafe { &*host_array("from", from.cast::<u8>(), bytes)? };
        Ok(stream.get()?.write(to.get()?, from)?)
    })
}

/// Copies a buffer into host memory of exactly its size. Blocks until the data has arrived.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_download(
    stream: ds_stream,
    from: ds_buffer,
    to: *mut c_void,
    bytes: usize,
) -> ds_status {
    boundary(|| {
        // SAFETY: the header's rule for pointers.
        let to = unsafe { &mut *host_array("to", to.cast::<u8>(), bytes)? };
        Ok(stream.get()?.download_into(from.get()?, to)?)
    })
}

/// Copies between buffers of the same size. Does not block, unless they overlap: the copy then goes
/// through a temporary buffer, and blocks as `ds_alloc` and `ds_free` do.
#[unsafe(no_mangle)]
pub extern "C" fn ds_copy(stream: ds_stream, to: ds_buffer, from: ds_buffer) -> ds_status {
    boundary(|| Ok(stream.get()?.copy(to.get()?, from.get()?)?))
}

/// Like `ds_write`, into the bytes of `to` from `offset` on. It blocks likewise.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_write_at(
    stream: ds_stream,
    to: ds_buffer,
    offset: usize,
    from: *const c_void,
    bytes: usize,
) -> ds_status {
    boundary(|| {
        // SAFETY: the header's rule for pointers.
        let from = unsafe { &*host_array("from", from.cast::<u8>(), bytes)? };
        Ok(stream.get()?.write(to.part("to", offset, bytes)?, from)?)
    })
}

/// Like `ds_download`, of the bytes of `from` from `offset` on. Blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_download_at(
    stream: ds_stream,
    from: ds_buffer,
    offset: usize,
    to: *mut c_void,
    bytes: usize,
) -> ds_status {
    boundary(|| {
        // SAFETY: the header's rule for pointers.
        let to = unsafe { &mut *host_array("to", to.cast::<u8>(), bytes)? };
        Ok(stream.get()?.download_into(from.part("from", offset, bytes)?, to)?)
    })
}

/// Like `ds_copy`, of so many bytes from an offset in each buffer. It blocks likewise.
#[unsafe(no_mangle)]
pub extern "C" fn ds_copy_at(
    stream: ds_stream,
    to: ds_buffer,
    to_offset: usize,
    from: ds_buffer,
    from_offset: usize,
    bytes: usize,
) -> ds_status {
    boundary(|| {
        Ok(stream
            .get()?
            .copy(to.part("to", to_offset, bytes)?, from.part("from", from_offset, bytes)?)?)
    })
}

/// Copies a buffer of the session that `source` belongs to, on any device. Blocks.
#[unsafe(no_mangle)]
pub extern "C" fn ds_copy_from_session(
    stream: ds_stream,
    to: ds_buffer,
    source: ds_stream,
    from: ds_buffer,
) -> ds_status {
    boundary(|| {
        let (stream, source) = stream.get_with(source)?;
        Ok(stream.copy_from_session(to.get()?, &source, from.get()?)?)
    })
}

/// The buffer's address for launches of the caller's own, at any time until it is freed.
///
/// On a default stream, use it as an address from `cudaMalloc`: the session's calls on the buffer then wait for
/// what `cudaMemcpy`, `cudaMemset` and `cudaFree` would. The first call blocks until the buffer's work so far is
/// done. On another stream, use it in work on that stream (see `ds_stream_raw`), which overlaps better.
///
/// Fails if the calling thread's current device is not the session's. `cudaIpcGetMemHandle` on the
/// address fails, or shows another process a neighbour, unless it is from `ds_alloc_shareable`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_expose(
    stream: ds_stream,
    buffer: ds_buffer,
    out: *mut ds_device_ptr,
) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe { give_address(out, || Ok(stream.get()?.expose(buffer.get()?)?)) }
}

/// The buffer's address, to put in a struct or a table for `ds_launch`. It orders nothing, and does not
/// block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_address(
    stream: ds_stream,
    buffer: ds_buffer,
    out: *mut ds_device_ptr,
) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe { give_address(out, || Ok(stream.get()?.device_ptr(buffer.get()?)?)) }
}

/// The handle for an address, so that code which keeps raw pointers can free and copy by them. A
/// buffer's first byte gives its own handle, and any other a slice from there to its end.
///
/// Null, and any other address in no live buffer of the session, is `DS_ERROR_UNKNOWN_ADDRESS`. An
/// address that was freed may since have gone to another buffer. Don't write into an arena this way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_buffer_at(
    stream: ds_stream,
    pointer: ds_device_ptr,
    out: *mut ds_buffer,
) -> ds_status {
    let pointer = DevicePtr::from_address(pointer.address);
    // SAFETY: the header's rule for pointers.
    unsafe { give_buffer(out, || Ok(bindings::buffer_at(&*stream.get()?, pointer)?)) }
}

/// Stores the address of `target` in the 8 bytes of `slot`: a pointer variable from `ds_module_symbol`,
/// or an entry of a table. Launches that use the slot then count as writing `target`. Does not block.
#[unsafe(no_mangle)]
pub extern "C" fn ds_store_address(
    stream: ds_stream,
    slot: ds_buffer,
    target: ds_buffer,
) -> ds_status {
    boundary(|| {
        let (stream, slot) = (stream.get()?, slot.get()?);
        if slot.len() % 8 == 0 {
            stream.match_len(slot, "an address", 8)?;
        }
        Ok(stream.store_address(slot.cast()?, target.get()?)?)
    })
}

/// Makes a buffer of device memory that the caller owns and keeps allocated until `ds_free`, which waits for
/// the session's work on it and leaves it alone. It counts as exposed on this stream. Does not block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_adopt(
    stream: ds_stream,
    start: ds_device_ptr,
    bytes: usize,
    out: *mut ds_buffer,
) -> ds_status {
    // SAFETY: the header's rule for pointers, and the caller's promise.
    unsafe {
        give_new_buffer(stream, out, |on| {
            let start = DevicePtr::from_address(start.address);
            Ok(on.adopt(start, size("bytes", bytes)?)?.into_handle())
        })
    }
}
