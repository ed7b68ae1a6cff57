//! Addresses that carry, in their type, the memory they belong to.

use std::fmt;
use std::marker::PhantomData;

/// Where drivers and systems put large allocations. A number outside this is taken for no address.
pub(crate) const LIKELY_ADDRESSES: std::ops::Range<u64> = 1 << 32..1 << 49;

/// Whether the word is large enough to be an address with a tag, or the part of an unaligned one.
pub(crate) fn may_hide_address(word: u64) -> bool {
    i32::try_from(word as i64).is_err()
}

/// A device address, for struct fields, symbols and foreign launches. The host can't follow it.
///
/// Unlike a [`Handle`](crate::Handle), it does not notice when its memory is freed.
#[repr(transparent)]
pub struct DevicePtr<T>(u64, PhantomData<fn() -> T>);

/// What a kernel's own `malloc` returned. No copy can reach that memory:
/// [`collect`](crate::Stream::collect) brings it back.
#[repr(transparent)]
pub struct HeapPtr<T>(u64, PhantomData<fn() -> T>);

/// A host address, for [`copy_raw`](crate::Stream::copy_raw). It can't be a kernel argument or be
/// stored in device memory.
#[repr(transparent)]
pub struct HostPtr<T>(*mut T);

impl<T> DevicePtr<T> {
    /// The null pointer.
    pub const NULL: Self = Self::from_address(0);

    /// Wraps a device address that came from another library.
    pub const fn from_address(address: u64) -> Self {
        Self(address, PhantomData)
    }

    /// The address as the driver's `CUdeviceptr`.
    pub const fn address(self) -> u64 {
        self.0
    }

    /// Whether this is the null pointer.
    pub const fn is_null(self) -> bool {
        self.0 == 0
    }

    /// The address `count` elements further on. Bounds are checked where it is used.
    pub const fn wrapping_add(self, count: usize) -> Self {
        Self::from_address(self.0.wrapping_add(count.wrapping_mul(size_of::<T>()) as u64))
    }
}

impl<T> HeapPtr<T> {
    /// The null pointer.
    pub const NULL: Self = Self(0, PhantomData);

    /// The address, for diagnostics.
    pub const fn address(self) -> u64 {
        self.0
    }
}

impl<T> HostPtr<T> {
    /// Wraps a raw pointer. One that will be written through must come from a `*mut T`.
    pub const fn new(pointer: *const T) -> Self {
        Self(pointer.cast_mut())
    }

    /// The raw pointer.
    pub const fn as_ptr(self) -> *mut T {
        self.0
    }
}

/// `Clone` and `Copy` for a type whose parameters are only markers, where `derive` would ask the
/// same of them.
macro_rules! copy_for_any {
    ($name:ident<$($parameter:ident),+>) => {
        impl<$($parameter),+> Clone for $name<$($parameter),+> {
            fn clone(&self) -> Self {
                *self
            }
        }
        impl<$($parameter),+> Copy for $name<$($parameter),+> {}
    };
}
pub(crate) use copy_for_any;

macro_rules! address_traits {
    ($($name:ident),*) => {$(
        copy_for_any!($name<T>);

        impl<T> PartialEq for $name<T> {
            fn eq(&self, other: &Self) -> bool {
                self.0 == other.0
            }
        }
        impl<T> Eq for $name<T> {}

        impl<T> fmt::Debug for $name<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({:#x})", stringify!($name), self.0 as u64)
            }
        }
    )*};
}
address_traits!(DevicePtr, HeapPtr, HostPtr);

impl<T> Default for DevicePtr<T> {
    fn default() -> Self {
        Self::NULL
    }
}

impl<T> Default for HeapPtr<T> {
    fn default() -> Self {
        Self::NULL
    }
}
