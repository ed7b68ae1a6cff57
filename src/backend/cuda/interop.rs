//! Conversions for programs that also use `cust`.

use crate::DevicePtr;
use cust::memory::{DeviceCopy, DevicePointer};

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
