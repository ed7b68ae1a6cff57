//! C-style copies between addresses, whose direction follows from their types.

use super::host_side::{HostSide, check_host_pointer};
use super::stream::Stream;
use crate::types::handle::{Span, element_size};
use crate::types::limits::byte_size;
use crate::{DevicePtr, Element, Error, HostPtr, Result};

/// A pointer that [`copy_raw`](Stream::copy_raw) can copy to from a `Source`: a [`DevicePtr`] from
/// either kind, and a [`HostPtr`] from a `DevicePtr`, of the same element type.
#[diagnostic::on_unimplemented(
    message = "there is no copy from `{Source}` to `{Self}`",
    note = "one side must be a `DevicePtr` and the other a `DevicePtr` or `HostPtr` to the same type; \
            a `HeapPtr` can only be collected"
)]
pub trait CopyFrom<Source> {
    /// # Safety
    /// As for `Stream::copy_raw`.
    #[doc(hidden)]
    unsafe fn copy(self, from: Source, len: usize, stream: &Stream) -> Result<()>;
}

impl<T: Element> CopyFrom<HostPtr<T>> for DevicePtr<T> {
    unsafe fn copy(self, from: HostPtr<T>, len: usize, stream: &Stream) -> Result<()> {
        let span = stream.locate(self, len)?;
        // SAFETY: the caller's promise.
        unsafe {
            stream.write_rows::<T>(span.into(), HostSide::flat(checked("from", from, len)?, len))
        }
    }
}

impl<T: Element> CopyFrom<DevicePtr<T>> for HostPtr<T> {
    unsafe fn copy(self, from: DevicePtr<T>, len: usize, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            stream.read_rows(
                stream.locate(from, len)?.into(),
                HostSide::flat(checked("to", self, len)?, len),
                size_of::<T>(),
            )
        }
    }
}

impl<T: Element> CopyFrom<DevicePtr<T>> for DevicePtr<T> {
    unsafe fn copy(self, from: DevicePtr<T>, len: usize, stream: &Stream) -> Result<()> {
        stream.copy_rows(
            stream.locate(self, len)?.into(),
            stream.locate(from, len)?.into(),
            size_of::<T>(),
        )
    }
}

fn checked<T>(name: &str, pointer: HostPtr<T>, len: usize) -> Result<*mut T> {
    let pointer = pointer.as_ptr();
    if pointer.is_null() {
        return Err(Error::invalid("host pointer", "it is null"));
    }
    if len == 0 { Ok(pointer) } else { check_host_pointer(name, pointer.cast()).map(|()| pointer) }
}

impl Stream {
    /// Copies `len` elements, like `cudaMemcpy`. Each device range must lie inside one of the session's
    /// live buffers, and a device address in a [`HostPtr`] is an error. It blocks as [`write`](Self::write),
    /// [`download_into`](Self::download_into) or [`copy`](Self::copy) does, and is done with the host's memory
    /// on return.
    ///
    /// ```
    /// # use devsession::HostPtr;
    /// # let session = devsession::Session::new()?;
    /// let data = session.upload(&[1, 2, 3])?;
    /// let device = session.device_ptr(&data)?;
    /// let mut host = [0; 2];
    /// unsafe { session.copy_raw(HostPtr::new(host.as_mut_ptr()), device.wrapping_add(1), 2) }?;
    /// assert_eq!(host, [2, 3]);
    /// # devsession::Result::Ok(())
    /// ```
    ///
    /// # Safety
    /// A host pointer must be valid for `len` elements, which no other thread writes (or, for a
    /// destination, reads) meanwhile. It need not be aligned. A device pointer must not lead into
    /// an [`Arena`](crate::Arena), or between the parts of [`Rows`](crate::Rows).
    pub unsafe fn copy_raw<Source>(
        &self,
        to: impl CopyFrom<Source>,
        from: Source,
        len: usize,
    ) -> Result<()> {
        if len == 0 {
            return self.engine().check_open();
        }
        // SAFETY: the caller's promise.
        unsafe { to.copy(from, len, self) }
    }

    fn locate<T>(&self, pointer: DevicePtr<T>, len: usize) -> Result<Span> {
        let (address, size) = (pointer.address(), element_size::<T>());
        let bytes = byte_size(len, size)?;
        let (whole, offset) = self.engine().locate(address)?;
        if offset + bytes > whole.bytes {
            let (what, start) = (self.buffer_name(&whole)?, offset.div_ceil(size));
            return Err(Error::OutOfBounds {
                what,
                start,
                end: start + len,
                len: whole.bytes / size,
            });
        }
        Ok(whole.part(offset..offset + bytes))
    }
}
