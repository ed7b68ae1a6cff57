//! Takes a tensor from another library.

use super::abi::{
    DLDevice, DLManagedTensor, DLManagedTensorVersioned, DLTensor, READ_ONLY, VERSION,
};
use super::tensor::{Tensor, element_size, extent};
use crate::engine::Tag;
use crate::session::buffer::Owner;
use crate::session::stream::Stream;
use crate::types::limits::{AXES, byte_size};
use crate::{DevicePtr, Error, Result};
use std::sync::Arc;

type Deleter = Box<dyn FnOnce() + Send + Sync>;

/// Calls the producer's deleter when it is dropped. The buffer's entry holds it, so the deleter runs
/// after the work on the buffer, whether the tensor or the session ends first.
struct Release(Option<Deleter>);

impl Drop for Release {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|deleter| deleter());
    }
}

/// A call of a producer's deleter, which the standard lets any thread make.
fn release<M: 'static>(managed: *mut M, deleter: Option<unsafe extern "C" fn(*mut M)>) -> Deleter {
    let managed = managed as usize;
    // SAFETY: the importer's promise, and it is called once.
    Box::new(move || deleter.into_iter().for_each(|deleter| unsafe { deleter(managed as *mut M) }))
}

fn null() -> Error {
    Error::invalid("tensor", "it is null")
}

/// # Safety
/// Its shape and strides are null, or have `ndim` items.
unsafe fn layout(tensor: &DLTensor, element_size: usize) -> Result<(Vec<usize>, Vec<isize>)> {
    let axes =
        usize::try_from(tensor.ndim).ok().filter(|&axes| axes == 0 || !tensor.shape.is_null());
    let axes = axes.ok_or_else(|| {
        Error::invalid("tensor", format!("it has {} axes, or no shape", tensor.ndim))
    })?;
    AXES.check(axes)?;
    // SAFETY: the caller's promise.
    let items = |start: *mut i64| (0..axes).map(move |axis| unsafe { start.add(axis).read() });
    let shape: Vec<_> = items(tensor.shape).collect();
    if shape.iter().any(|&len| len < 0) {
        return Err(Error::invalid("tensor", format!("its shape {shape:?} has a negative length")));
    }
    let shape: Vec<_> = shape.into_iter().map(|len| len as usize).collect();
    // CuPy divides a negative stride in bytes as if it were unsigned. This undoes that, and changes no
    // other stride.
    let signed = |stride: i64| match (stride as usize).checked_mul(element_size) {
        Some(bytes) => bytes as isize / element_size as isize,
        None => stride as isize,
    };
    let strides = match tensor.strides.is_null() {
        true => Tensor::packed_strides(&shape),
        false => items(tensor.strides).map(signed).collect(),
    };
    Ok((shape, strides))
}

impl Stream {
    /// Takes over another library's tensor, which must be on this session's device. After an error it is
    /// still the caller's to release. Does not block.
    ///
    /// Its memory counts as [`adopt`](Self::adopt)ed on this stream, so give the producer this stream's
    /// [`raw`](Self::raw) handle to order its work with. A read-only one can't be written through the
    /// session. The producer's deleter is called once: after the session's work on the tensor and
    /// any loan or export of it or, after a fault, when the session closes.
    ///
    /// # Safety
    /// It must be null or valid as the standard says, and nothing else may release it after a success.
    #[track_caller]
    pub unsafe fn import_dlpack(&self, managed: *mut DLManagedTensorVersioned) -> Result<Tensor> {
        // SAFETY: the caller's promise. Another version may have other fields after its number.
        unsafe {
            let [major, minor] = *managed.cast::<[u32; 2]>().as_ref().ok_or_else(null)?;
            if major != VERSION[0] {
                return Err(Error::TensorVersion { major, minor });
            }
            let DLManagedTensorVersioned { deleter, flags, dl_tensor, .. } = &*managed;
            self.import(dl_tensor, flags & READ_ONLY != 0, release(managed, *deleter))
        }
    }

    /// Like [`import_dlpack`](Self::import_dlpack), for the form from before version 1. Does not block.
    ///
    /// # Safety
    /// As for `import_dlpack`.
    #[track_caller]
    pub unsafe fn import_legacy_dlpack(&self, managed: *mut DLManagedTensor) -> Result<Tensor> {
        // SAFETY: the caller's promise.
        unsafe {
            let DLManagedTensor { deleter, dl_tensor, .. } = managed.as_ref().ok_or_else(null)?;
            self.import(dl_tensor, false, release(managed, *deleter))
        }
    }

    /// # Safety
    /// The tensor is valid until `deleter` is called.
    #[track_caller]
    unsafe fn import(
        &self,
        tensor: &DLTensor,
        is_read_only: bool,
        deleter: Deleter,
    ) -> Result<Tensor> {
        self.unrecorded("importing a tensor in a recording", "import it beforehand")?;
        let ours = DLDevice::from(self.device());
        if tensor.device != ours {
            return Err(Error::TensorDevice {
                found: tensor.device.to_string(),
                wanted: ours.to_string(),
            });
        }
        let size = element_size(tensor.dtype)?;
        // SAFETY: the caller's promise.
        let (shape, strides) = unsafe { layout(tensor, size) }?;
        let (first, len) = extent(&shape, &strides)?;
        let bytes = byte_size(len, size)?;
        let lowest = (tensor.data as u64)
            .wrapping_add(tensor.byte_offset)
            .wrapping_sub((first * size) as u64);

        let addresses = self.check_adoptable(
            DevicePtr::<u8>::from_address(if bytes == 0 { 0 } else { lowest }),
            bytes,
        )?;
        let span = self.engine().import(
            self.in_engine(),
            addresses,
            Tag::of::<u8>(),
            is_read_only,
            || Arc::new(Release(Some(deleter))),
        )?;
        let _imported = Some(Arc::new(Owner::new(self, span)?));
        let (bytes, data_type) = (span.part(0..bytes).typed(), tensor.dtype);
        Ok(Tensor { bytes, data_type, shape, strides, first, is_read_only, _imported })
    }
}
