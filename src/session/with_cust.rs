//! cust's buffers wherever ours go, and its launches on our streams.
//!
//! Nothing here calls into cust's driver bindings unless a program uses it, so others still start
//! without a driver.

use super::arg::{Arg, Argument, AsArg};
use super::host_data::{Host, HostDestination, HostSource, Readable, Writable};
use super::lending::Lend;
use super::stream::Stream;
use super::view::{Measured, Viewable};
use super::view_sides::{
    DeviceRef, DeviceView, HostRef, OnDevice, ReadableRows, ViewDestination, ViewSource,
    WritableRows,
};
use crate::types::buffer::{Span, Spanned, element_size};
use crate::types::shape::Type;
use crate::{AsHandle, Buffer, DevicePtr, Element, Error, Handle, Result};
use cust::memory::{DeviceBox, DeviceBuffer, DeviceCopy, DevicePointer, DeviceSlice, LockedBuffer};
use std::mem::ManuallyDrop;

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

macro_rules! viewable {
    ($name:literal, $type:ty, |$this:ident| -> $memory:ty $value:block, $len:expr) => {
        #[diagnostic::do_not_recommend]
        impl<T: Element + DeviceCopy> Viewable for $type {
            type Memory = $memory;

            fn into_memory(self) -> $memory {
                let $this = self;
                $value
            }
        }

        impl<T: Element + DeviceCopy> Measured for $type {
            const ELEMENT_BYTES: usize = element_size::<T>();
            const NAME: &'static str = $name;

            fn elements(&self) -> usize {
                let $this = self;
                $len
            }
        }
    };
}

macro_rules! device_memory {
    ($($type:ty, |$this:ident| $len:expr;)*) => {$(
        impl<T: Element + DeviceCopy> Spanned for $type {
            const PARAMETER: &'static Type = Buffer::<T>::PARAMETER;

            fn span(&$this) -> Span {
                Span::foreign($this.as_device_ptr().as_raw(), $len * size_of::<T>())
            }
        }

        #[diagnostic::do_not_recommend]
        impl<T: Element + DeviceCopy> Handle for $type {
            type Target = T;
        }

        /// The handle, like a `DeviceSlice`, must not be used once cust has freed the memory.
        #[diagnostic::do_not_recommend]
        impl<T: Element + DeviceCopy> AsHandle<Buffer<T>> for $type {
            fn handle(self) -> Buffer<T> {
                self.span().typed()
            }
        }

        #[diagnostic::do_not_recommend]
        impl<T: Element + DeviceCopy> Argument for $type {}
        impl<T: Element + DeviceCopy> AsArg for $type {
            fn arg(&self) -> Arg<'_> {
                Arg::memory(self, false)
            }
        }

        #[diagnostic::do_not_recommend]
        impl<T: Element + DeviceCopy> DeviceView<T> for $type {}
        impl<T: Element + DeviceCopy> OnDevice<T> for $type {
            fn device(&self) -> DeviceRef {
                self.handle().device()
            }
        }

        viewable!("cust's memory", $type, |this| -> Buffer<T> { this.handle() }, this.handle().len());
    )*};
}
device_memory! {
    &DeviceBuffer<T>, |self| self.len();
    &DeviceSlice<T>, |self| self.len();
    DeviceSlice<T>, |self| self.len();
    &DeviceBox<T>, |self| 1;
}

// The copies notice that such a slice is pinned.
#[diagnostic::do_not_recommend]
impl<T: Element + DeviceCopy> HostSource<T> for &LockedBuffer<T> {}
impl<T: Element + DeviceCopy> Readable<T> for &LockedBuffer<T> {
    fn source(&self) -> Host<'_, &[T]> {
        Host::Pageable(self)
    }
}

#[diagnostic::do_not_recommend]
impl<T: Element + DeviceCopy> HostDestination<T> for &mut LockedBuffer<T> {}
impl<T: Element + DeviceCopy> Writable<T> for &mut LockedBuffer<T> {
    fn destination(&mut self) -> Host<'_, &mut [T]> {
        Host::Pageable(self)
    }
}

#[diagnostic::do_not_recommend]
impl<T: Element + DeviceCopy> ViewSource<T> for &LockedBuffer<T> {}
impl<T: Element + DeviceCopy> ReadableRows<T> for &LockedBuffer<T> {
    fn rows(&self) -> Result<HostRef<'_>> {
        Ok(HostRef::reading::<T>(self))
    }
}

#[diagnostic::do_not_recommend]
impl<T: Element + DeviceCopy> ViewDestination<T> for &mut LockedBuffer<T> {}
impl<T: Element + DeviceCopy> WritableRows<T> for &mut LockedBuffer<T> {
    fn rows_mut(&mut self) -> Result<HostRef<'_>> {
        Ok(HostRef::writing::<T>(self))
    }
}

viewable!("the locked buffer", &LockedBuffer<T>, |this| -> Self { this }, this.len());
viewable!("the locked buffer", &mut LockedBuffer<T>, |this| -> Self { this }, this.len());

impl Stream {
    /// Like [`lend`](Self::lend), with the stream as cust's own type, for its `launch!` and its
    /// asynchronous copies. Its blocking copies are in order with the loan only on the default stream.
    pub fn lend_to_cust<L: Lend, R>(
        &self,
        handles: L,
        work: impl FnOnce(L::Addresses, &cust::stream::Stream) -> R,
    ) -> Result<R> {
        if !self.device().is_gpu() {
            let reason = "cust needs a GPU; open the session with `Session::cuda`".into();
            return Err(Error::Unsupported { what: "lending to cust on the CPU backend", reason });
        }
        self.lend(handles, |addresses, raw| {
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
