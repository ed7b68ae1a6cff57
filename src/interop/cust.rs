//! cust's buffers wherever ours go, and its launches on our streams.
//!
//! Nothing here calls into cust's driver bindings unless a program uses it, so other programs still
//! start without a driver.
//!
//! A view of cust's memory borrows it. So this compiles:
//!
//! ```no_run
//! # use devsession::*;
//! # fn run(session: Session, buffer: cust::memory::DeviceBuffer<u8>) -> Result<()> {
//! let view = View::new_2d(&buffer, [8, 8], 8)?;
//! session.fill(view, 7u8)?;
//! drop(buffer);
//! # Ok(()) }
//! ```
//!
//! And this does not:
//!
//! ```compile_fail
//! # use devsession::*;
//! # fn run(session: Session, buffer: cust::memory::DeviceBuffer<u8>) -> Result<()> {
//! let view = View::new_2d(&buffer, [8, 8], 8)?;
//! drop(buffer);
//! session.fill(view, 7u8)?;
//! # Ok(()) }
//! ```

use crate::session::arg::device_memory;
use crate::session::buffer::flat_memory;
use crate::session::host_side::HostSide;
use crate::session::view::viewable;
use crate::types::handle::{DeviceRows, Span, element_size};
use crate::{
    AsHandle, DevicePtr, DeviceView, Element, Error, Handle, HostDestination, HostSource, Lend,
    Result, Stream,
};
use cust::memory::{DeviceBox, DeviceBuffer, DeviceCopy, DevicePointer, DeviceSlice, LockedBuffer};
use std::mem::ManuallyDrop;
use std::sync::Arc;

impl<T: DeviceCopy> From<DevicePointer<T>> for DevicePtr<T> {
    fn from(pointer: DevicePointer<T>) -> Self {
        Self::from_address(pointer.as_raw())
    }
}

impl<T: DeviceCopy> From<DevicePtr<T>> for DevicePointer<T> {
    fn from(pointer: DevicePtr<T>) -> Self {
        Self::from_raw(pointer.address())
    }
}

// SAFETY: a transparent device address, which is what `launch!` expects of a pointer.
unsafe impl<T> DeviceCopy for DevicePtr<T> {}

device_memory!([T: Element + DeviceCopy] DeviceBuffer<T>, {
    type Target = T;

    fn span(&self) -> Span {
        Span::foreign(self.as_device_ptr().as_raw(), self.len() * size_of::<T>())
    }
});

device_memory!([T: Element + DeviceCopy] DeviceBox<T>, {
    type Target = T;

    fn span(&self) -> Span {
        Span::foreign(self.as_device_ptr().as_raw(), size_of::<T>())
    }
});

flat_memory!(DeviceCopy; &DeviceBuffer<T>, &mut DeviceBuffer<T>, &Arc<DeviceBuffer<T>>);
flat_memory!(DeviceCopy; &DeviceBox<T>, &mut DeviceBox<T>, &Arc<DeviceBox<T>>);
viewable!("cust's memory", DeviceCopy; &DeviceBuffer<T>, &mut DeviceBuffer<T>, &Arc<DeviceBuffer<T>>);
viewable!("the locked buffer", DeviceCopy; &LockedBuffer<T>, &mut LockedBuffer<T>);

impl<T: Element + DeviceCopy> Handle<T> {
    /// A handle to a slice of cust's memory, which any session on that GPU takes. A reference to a whole
    /// `DeviceBuffer` or `DeviceBox` needs none.
    ///
    /// # Safety
    /// A `DeviceSlice` borrows nothing, and no session can check this handle. It must not be used once cust
    /// has freed the memory.
    pub unsafe fn from_cust(slice: DeviceSlice<T>) -> Self {
        Span::foreign(slice.as_device_ptr().as_raw(), slice.len() * size_of::<T>()).typed()
    }
}

// These pass as pageable memory: a large copy finds out from the driver that they are pinned.
#[diagnostic::do_not_recommend]
impl<T: Element + DeviceCopy> HostSource<T> for &LockedBuffer<T> {
    fn source(&self) -> Result<HostSide<'_>> {
        Ok(HostSide::flat(self.as_ptr(), self.len()))
    }
}

#[diagnostic::do_not_recommend]
impl<T: Element + DeviceCopy> HostDestination<T> for &mut LockedBuffer<T> {
    fn destination(&mut self) -> Result<HostSide<'_>> {
        Ok(HostSide::flat(self.as_mut_ptr(), self.len()))
    }
}

impl Stream {
    /// Like [`lend`](Self::lend), with the stream as cust's own type, for its `launch!` and its
    /// asynchronous copies. cust's blocking copies are in order with the loan only on the default
    /// stream. It blocks as `lend` does.
    ///
    /// `launch!` takes the addresses as they are. For one side of a copy, use
    /// `DeviceSlice::from_raw_parts(address.into(), len)`.
    pub fn lend_to_cust<L: Lend, R>(
        &self,
        memory: L,
        work: impl FnOnce(L::Addresses, &cust::stream::Stream) -> R,
    ) -> Result<R> {
        if !self.device().is_gpu() {
            let reason = "cust needs a GPU; open the session with `Session::cuda`".into();
            return Err(Error::Unsupported { what: "lending to cust on the CPU backend", reason });
        }
        self.lend(memory, |addresses, raw| {
            // SAFETY: cust's stream has one field, its handle, and no way to be made from one. The sizes
            // are checked when this is built, and it is never dropped.
            let stream = unsafe {
                std::mem::transmute::<*mut std::ffi::c_void, ManuallyDrop<cust::stream::Stream>>(
                    raw,
                )
            };
            work(addresses, &stream)
        })
    }
}
