//! The structs of DLPack 1, under the standard's names.

#![allow(missing_docs, reason = "the fields are the standard's")]

use crate::{Device, Element};
use std::ffi::c_void;
use std::fmt;

pub(super) const VERSION: [u32; 2] = [1, 0];
pub(super) const READ_ONLY: u64 = 1;

/// Where a tensor is.
#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DLDevice {
    pub device_type: i32,
    pub device_id: i32,
}

/// The type of a tensor's elements: the standard's `DLDataType`.
#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DataType {
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
}

/// A tensor's place and layout.
#[repr(C)]
#[derive(Debug)]
pub struct DLTensor {
    pub data: *mut c_void,
    pub device: DLDevice,
    pub ndim: i32,
    pub dtype: DataType,
    pub shape: *mut i64,
    pub strides: *mut i64,
    pub byte_offset: u64,
}

/// What a Python capsule named `dltensor_versioned` holds.
#[repr(C)]
#[derive(Debug)]
pub struct DLManagedTensorVersioned {
    /// Major and minor.
    pub version: [u32; 2],
    pub manager_ctx: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
    pub flags: u64,
    pub dl_tensor: DLTensor,
}

/// The form from before version 1, which a Python capsule named `dltensor` holds.
#[repr(C)]
#[derive(Debug)]
pub struct DLManagedTensor {
    pub dl_tensor: DLTensor,
    pub manager_ctx: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

impl From<&Device> for DLDevice {
    fn from(device: &Device) -> Self {
        let (device_type, id) = device.ordinal().map_or((1, 0), |ordinal| (2, ordinal));
        Self { device_type, device_id: id as i32 }
    }
}

impl fmt::Display for DLDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.device_type, self.device_id) {
            (1, 0) => f.write_str("the CPU"),
            (2, id) => write!(f, "GPU {id}"),
            (3, _) => f.write_str("pinned host memory"),
            (other, id) => write!(f, "device {id} of type {other}"),
        }
    }
}

impl DataType {
    /// An element's size, unless that is no whole number of bytes.
    pub(super) fn size(self) -> Option<usize> {
        let bits = usize::from(self.bits) * usize::from(self.lanes);
        (bits > 0 && bits % 8 == 0).then_some(bits / 8)
    }
}

/// As NumPy names it.
impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = ["int", "uint", "float", "handle", "bfloat", "complex", "bool"];
        match names.get(usize::from(self.code)) {
            Some(name) => write!(f, "{name}{}", self.bits),
            None => write!(f, "type {} of {} bits", self.code, self.bits),
        }?;
        if self.lanes == 1 { Ok(()) } else { write!(f, " × {}", self.lanes) }
    }
}

/// An element that DLPack has a type for.
pub trait Scalar: Element {
    /// That type.
    const DATA_TYPE: DataType;
}

macro_rules! scalars {
    ($code:literal: $($scalar:ty),*) => {$(
        impl Scalar for $scalar {
            const DATA_TYPE: DataType = DataType { code: $code, bits: 8 * size_of::<Self>() as u8, lanes: 1 };
        }
    )*};
}
scalars!(0: i8, i16, i32, i64, isize);
scalars!(1: u8, u16, u32, u64, usize);
scalars!(2: f32, f64);
#[cfg(feature = "half")]
scalars!(2: half::f16);
#[cfg(feature = "half")]
scalars!(4: half::bf16);
#[cfg(feature = "num-complex")]
scalars!(5: num_complex::Complex<f32>, num_complex::Complex<f64>);
