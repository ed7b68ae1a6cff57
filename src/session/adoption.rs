//! Uses memory and streams that other code owns.

use super::buffer::{Buffer, Owner};
use super::lifecycle::Session;
use super::stream::Stream;
use crate::backend::{Foreign, Raw};
use crate::driver::queue::Queue;
use crate::engine::Tag;
use crate::types::handle::element_size;
use crate::types::limits::byte_size;
use crate::{DevicePtr, Element, Error, Result};
use std::ffi::c_void;

impl Stream {
    /// Makes a buffer of `len` elements that another library owns. Other code may go on using it as if
    /// it were [`expose`](Self::expose)d on this stream. Does not block. Dropping the buffer blocks
    /// until the session's work on it is done, and leaves the memory alone.
    ///
    /// # Safety
    /// The memory must stay allocated until the buffer is dropped or freed, or the session is closed,
    /// and work on other streams that uses it must have finished. On the CPU backend it is host memory,
    /// which must be initialised.
    #[track_caller]
    pub unsafe fn adopt<T: Element>(&self, pointer: DevicePtr<T>, len: usize) -> Result<Buffer<T>> {
        let addresses = self.check_adoptable(pointer, len)?;
        let adopted = self.engine().adopt(self.in_engine(), addresses, Tag::of::<T>())?;
        let known = || {
            Error::invalid(
                "memory to adopt",
                "the session has some of it already; slice that buffer instead",
            )
        };
        Ok(Owner::new(self, adopted.ok_or_else(known)?)?.into())
    }

    /// Returns the elements' addresses, if the device can use those.
    pub(crate) fn check_adoptable<T: Element>(
        &self,
        pointer: DevicePtr<T>,
        len: usize,
    ) -> Result<std::ops::Range<u64>> {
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
            self.driver().call(|backend| unsafe {
                backend.check_foreign(Foreign::Memory { address, bytes })
            })?;
        }
        Ok(address..end)
    }
}

impl Session {
    /// Works on another library's `CUstream` or `cudaStream_t`, which stays that library's. Null is
    /// CUDA's legacy stream. Does not block.
    ///
    /// # Safety
    /// `stream` must stay live until the last clone of the result is dropped, or the session is closed.
    /// If that drop comes during a capture, `stream` must live until the session's next `synchronize`.
    pub unsafe fn adopt_stream(&self, stream: *mut c_void) -> Result<Stream> {
        self.for_work()?;
        let driver = self.driver();
        // SAFETY: the caller's promise.
        let queue = unsafe {
            driver.call(|backend| backend.check_foreign(Foreign::Stream(stream as Raw)))?;
            Queue::adopt(driver, stream as Raw)
        };
        self.open_another(queue)
    }
}
