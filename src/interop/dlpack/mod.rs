//! Shares memory with PyTorch, CuPy, JAX, NumPy and others through DLPack, without a copy.
//!
//! [`Stream::export_dlpack`](crate::Stream::export_dlpack) hands a [`Tensor`] to another library, and
//! [`Stream::import_dlpack`](crate::Stream::import_dlpack) takes one from it.
//!
//! Tensors may overlap each other and the session's own exports, and work on them stays in order.
//! Adopted memory can't be exported, unless it was imported. PyTorch takes no negative strides, and
//! JAX only dense layouts.
//!
//! ```
//! use devsession::dlpack::Tensor;
//!
//! let (ours, theirs) = (devsession::Session::new()?, devsession::Session::new()?);
//! let values = ours.upload(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
//! let matrix = Tensor::new(&values, &[2, 3])?;
//! let managed = unsafe { ours.export_dlpack(&matrix, -1) }?;
//! ours.close()?; // The memory stays until its consumer lets go.
//!
//! let seen = unsafe { theirs.import_dlpack(managed.as_ptr()) }?;
//! assert_eq!((seen.shape(), seen.strides()), (&[2, 3][..], &[3, 1][..]));
//! assert_eq!(theirs.get(seen.buffer::<f32>()?, 4)?, 5.0);
//! # devsession::Result::Ok(())
//! ```

mod abi;
mod export;
mod import;
mod tensor;

pub use abi::{DLDevice, DLManagedTensor, DLManagedTensorVersioned, DLTensor, DataType, Scalar};
pub use tensor::Tensor;
