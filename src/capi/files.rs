//! Copies between buffers and files, pipes and sockets.

use super::buffers::ds_buffer;
use super::objects::Id;
use super::sessions::ds_stream;
use super::status::{boundary, ds_status};
use crate::{Error, Handle, Result, Stream};
use std::ffi::c_int;
use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;

/// An offset that means the descriptor's own position, which then moves. Pipes and sockets need it.
pub const DS_AT_POSITION: i64 = -1;

/// Fills a buffer with the bytes of the open file `descriptor` from `offset` on, like `pread`, with several
/// threads and bounded host memory. A short file is a `DS_ERROR_IO`. Blocks until the bytes are read.
///
/// `done` may be null. It is written after a `DS_ERROR_IO` too: that many bytes are then in the
/// buffer, and the rest is unchanged.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_read_file(
    stream: ds_stream,
    buffer: ds_buffer,
    descriptor: c_int,
    offset: i64,
    done: *mut usize,
) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe {
        with_file(stream, buffer, descriptor, done, |stream, buffer, file| match offset {
            DS_AT_POSITION => stream.read_from(buffer, file),
            _ => stream.read_file(buffer, file, not_negative(offset)?),
        })
    }
}

/// Writes a buffer's bytes to the open file `descriptor` from `offset` on, like `pwrite`, with bounded
/// host memory. Blocks until the system has them.
///
/// `done` may be null. It is written after a `DS_ERROR_IO` too: that many bytes are then in the file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_write_file(
    stream: ds_stream,
    buffer: ds_buffer,
    descriptor: c_int,
    offset: i64,
    done: *mut usize,
) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe {
        with_file(stream, buffer, descriptor, done, |stream, buffer, file| match offset {
            DS_AT_POSITION => stream.write_to(buffer, file),
            _ => stream.write_file(buffer, file, not_negative(offset)?),
        })
    }
}

fn not_negative(offset: i64) -> Result<u64> {
    let reason = || format!("{offset} is negative, and not `DS_AT_POSITION`");
    offset.try_into().map_err(|_| Error::invalid("file offset", reason()))
}

/// # Safety
/// `done` is null or writable.
unsafe fn with_file(
    stream: ds_stream,
    buffer: ds_buffer,
    descriptor: c_int,
    done: *mut usize,
    copy: impl FnOnce(&Stream, Handle<u8>, &File) -> Result<()>,
) -> ds_status {
    boundary(|| {
        let (stream, buffer) = (stream.get()?, buffer.get()?);
        if descriptor < 0 {
            let reason = format!("{descriptor} is negative; see whether `open` failed");
            return Err(Error::invalid("file descriptor", reason).into());
        }
        // SAFETY: it is only borrowed, and the system refuses a number that is not open.
        let file = ManuallyDrop::new(unsafe { File::from_raw_fd(descriptor) });
        let outcome = copy(&stream, buffer, &file);
        let moved = match outcome {
            Ok(()) => buffer.len(),
            Err(Error::Io { done, .. }) => done,
            Err(error) => return Err(error.into()),
        };
        if !done.is_null() {
            // SAFETY: the caller's promise.
            unsafe { done.write(moved) };
        }
        Ok(outcome?)
    })
}
