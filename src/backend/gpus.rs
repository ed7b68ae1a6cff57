//! Lists and opens GPUs, in a build that can.

use super::Backend;
use crate::{Device, Result};

/// The GPUs that the driver sees, in the order that [`Session::cuda`](crate::Session::cuda) numbers them.
pub fn devices() -> Result<Vec<Device>> {
    #[cfg(feature = "cuda")]
    return super::cuda::devices();
    #[cfg(not(feature = "cuda"))]
    Err(crate::Error::NoCudaFeature)
}

#[cfg(feature = "cuda")]
pub(crate) fn open(ordinal: usize) -> Result<Box<dyn Backend>> {
    Ok(Box::new(super::cuda::Cuda::open(ordinal)?))
}

#[cfg(not(feature = "cuda"))]
pub(crate) fn open(_: usize) -> Result<Box<dyn Backend>> {
    Err(crate::Error::NoCudaFeature)
}
