//! Takes a tensor from another library.

use super::abi::{
    DLDevice, DLManagedTensor, DLManagedTensorVersioned, DLTensor, READ_ONLY, VERSION,
};
use super::imported::{Imported, Release};
use super::tensor::{Tensor, element_size, extent};
use crate::session::stream::Stream;
use crate::types::buffer::Span;
use crate::types::fork::Process;
use crate::types::limits::{AXES, byte_size};
use crate::{DevicePtr, Error, Result};
use std::sync::{Arc, Weak};

/// A call of a producer's deleter, which the standard lets any thread make.
fn release<M: 'static>(
    managed: *mut M,
    deleter: Option<unsafe extern "C" fn(*mut M)>,
) -> Box<dyn FnOnce() + Send + Sync> {
    let managed = managed as usize;
    // SAFETY: the importer's promise, and it is called once.
    Box::new(move || deleter.into_iter().for_each(|deleter| unsafe { deleter(managed as *mut M) }))
}

fn null() -> Error {
    Error::invalid("tensor", "it is null")
}

/// # Safety
/// Its shape and strides are null, or have `ndim` items.
unsafe fn layout(tensor: &DLTensor) -> Result<(Vec<usize>, Vec<isize>)> {
    let axes =
        usize::try_from(tensor.ndim).ok().filter(|&axes| axes == 0 || !tensor.shape.is_null());
    let axes = axes.ok_or_else(|| {
        Error::invalid("tensor", format!("it has {} axes, or no shape", tensor.ndim))
    })?;
    AXES.check(axes)?;
    // SAFETY: the caller's promise.
    let items = |start: *mut i64| (0..axes).map(move |axis| unsafe { start.add(axis).read() });
    let shape: Vec<_> = items(tensor.shape).map(|size| size as usize).collect();
    let strides = match tensor.strides.is_null() {
        true => Tensor::packed_strides(&shape),
        false => items(tensor.strides).map(|stride| stride as isize).collect(),
    };
    Ok((shape, strides))
}

impl Stream {
    /// Takes over another library's tensor, which must be on this session's device. After an error it is
    /// still the caller's to release.
    ///
    /// Its memory counts as [`adopt`](Self::adopt)ed on this stream, so give the producer this stream's
    /// [`raw`](Self::raw) handle to order its work with. A read-only one can't be written through the session.
    /// One that lies inside a buffer which the session has already becomes a slice of that.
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

    /// Like [`import_dlpack`](Self::import_dlpack), for the form from before version 1.
    ///
    /// # Safety
    /// As for that.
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
        deleter: Box<dyn FnOnce() + Send + Sync>,
    ) -> Result<Tensor> {
        self.refuse_recording("importing a tensor in a recording", "import it beforehand")?;
        let ours = DLDevice::from(self.device());
        if tensor.device != ours {
            return Err(Error::TensorDevice {
                found: tensor.device.to_string(),
                wanted: ours.to_string(),
            });
        }
        // SAFETY: the caller's promise.
        let ((shape, strides), size) = (unsafe { layout(tensor) }?, element_size(tensor.dtype)?);
        let (first, len) = extent(&shape, &strides)?;
        let bytes = byte_size(len, size)?;
        let lowest = (tensor.data as u64)
            .wrapping_add(tensor.byte_offset)
            .wrapping_sub((first * size) as u64);

        let inside = |(whole, offset): (Span, usize)| {
            (bytes > 0 && offset + bytes <= whole.bytes).then(|| whole.part(offset..offset + bytes))
        };
        let (span, _adopted, _container) = match self.engine().locate(lowest).ok().and_then(inside)
        {
            Some(span) => (span, None, self.import_of(&span)),
            None => {
                let start = DevicePtr::from_address(if bytes == 0 { 0 } else { lowest });
                // SAFETY: the caller's promise.
                let adopted =
                    self.own(unsafe { self.adopt_as::<u8>(start, bytes, is_read_only) }?)?;
                (adopted.span.part(0..bytes), Some(adopted), None)
            }
        };
        let is_new = _adopted.is_some();
        let imported = Arc::new(Imported {
            _adopted,
            _container,
            _release: Release(Some(deleter), Process::current()),
        });
        if is_new {
            let mut imports = self.core().imports.lock();
            if imports.len() == imports.capacity() {
                imports.retain(|_, import| import.strong_count() > 0);
            }
            imports.insert(span.serial, Arc::downgrade(&imported) as _);
        }
        let (bytes, data_type) = (span.typed(), tensor.dtype);
        Ok(Tensor {
            bytes,
            data_type,
            shape,
            strides,
            first,
            is_read_only,
            _imported: Some(imported),
        })
    }

    /// What keeps the span's memory, if that was imported.
    pub(super) fn import_of(&self, span: &Span) -> Option<Arc<dyn Send + Sync>> {
        self.core().imports.lock().get(&span.serial).and_then(Weak::upgrade)
    }
}
