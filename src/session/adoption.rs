//! Uses memory and streams that other code owns.

use super::{Session, Stream};
use crate::backend::{Foreign, Raw};
use crate::driver::Queue;
use crate::tracking::registry::{Origin, Tag};
use crate::types::buffer::element_size;
use crate::types::limits::byte_size;
use crate::{Buffer, DevicePtr, Element, Error, Result};
use std::ffi::c_void;

impl Stream {
    /// Makes a buffer of `len` elements that another library owns. Other code may go on using it as
    /// if it were [`expose`](Self::expose)d on this stream. [`free`](Self::free) blocks until the
    /// session's work on it is done, and leaves the memory alone.
    ///
    /// # Safety
    /// The memory must stay allocated until the buffer is freed or the session is closed, and work
    /// on other streams that uses it must have finished. On the CPU backend it is host memory,
    /// which must be initialised.
    #[track_caller]
    pub unsafe fn adopt<T: Element>(&self, pointer: DevicePtr<T>, len: usize) -> Result<Buffer<T>> {
        let (address, bytes) = (pointer.address(), byte_size(len, element_size::<T>())?);
        let refuse = |reason: String| Err(Error::invalid("memory to adopt", reason));
        let Some(end) = address.checked_add(bytes as u64).filter(|_| address != 0 || bytes == 0)
        else {
            return refuse(format!("{bytes} bytes can't start at {address:#x}"));
        };
        if !address.is_multiple_of(align_of::<T>() as u64) {
            return refuse(format!("{address:#x} is not a multiple of {}", align_of::<T>()));
        }
        if bytes > 0 {
            // SAFETY: it is no stream.
            self.core().driver.call(|backend| unsafe {
                backend.check_foreign(Foreign::Memory { address, bytes })
            })?;
        }
        let mut state = self.core().lock()?;
        let shares = |start: u64, size: usize| start.max(address) < end.min(start + size as u64);
        if state.buffers.iter().any(|(_, entry)| shares(entry.address, entry.bytes))
            || state.device.pool.contains(address)
        {
            return refuse("the session has some of it already; slice that buffer instead".into());
        }
        let (span, key) = state.buffers.insert(address, bytes, Origin::Adopted, Tag::of::<T>());
        let extras = state.buffers[key].extras();
        (extras.exposed, extras.exposed_for_good) = (vec![self.index()], vec![self.index()]);
        state.schedule.shared = true;
        self.scope.iter().for_each(|scope| scope.add(span));
        Ok(span.typed())
    }
}

impl Session {
    /// Works on another library's `CUstream` or `cudaStream_t`, which stays that library's. Null is
    /// CUDA's legacy stream.
    ///
    /// # Safety
    /// It must be a live stream until the returned one is dropped or the session is closed.
    pub unsafe fn adopt_stream(&self, stream: *mut c_void) -> Result<Stream> {
        let core = self.core();
        // SAFETY: the caller's promise.
        let queue = unsafe {
            core.driver.call(|backend| backend.check_foreign(Foreign::Stream(stream as Raw)))?;
            Queue::adopt(stream as Raw)
        };
        core.lock()?.schedule.shared = true;
        Stream::open(core, queue, self.scope.clone())
    }
}
