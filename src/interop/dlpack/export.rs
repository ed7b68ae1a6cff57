//! Hands a tensor to another library.

use super::abi::{DLManagedTensor, DLManagedTensorVersioned, DLTensor, READ_ONLY, VERSION};
use super::tensor::{Tensor, element_size};
use crate::backend::{Foreign, Raw};
use crate::driver::queue::Queue;
use crate::engine::Export;
use crate::session::stream::Stream;
use crate::{Error, Result};
use std::ptr::NonNull;

/// What a managed tensor's `manager_ctx` leads to.
struct Context {
    /// The shape, and then the strides.
    layout: Vec<i64>,
    _export: Export,
}

/// # Safety
/// Both came from `Box::into_raw`, and are not used again.
unsafe fn delete<M>(managed: *mut M, context: *mut Context) {
    // SAFETY: the caller's promise.
    drop(unsafe { (Box::from_raw(context), Box::from_raw(managed)) });
}

impl Stream {
    /// Describes a tensor for another library, which calls its deleter once. Until then the memory stays,
    /// even if its buffer is freed or the session is closed.
    ///
    /// `consumer` is the `stream` of Python's `__dlpack__`. Work on it from now on follows the session's work
    /// on the buffer so far: 0 or 1 is CUDA's legacy stream, 2 the calling thread's own, -1 none, and any
    /// other a `cudaStream_t`. The buffer is also [`expose`](Self::expose)d on the default stream, so later
    /// calls are in order with the legacy stream. It blocks only on the CPU backend.
    ///
    /// A `consumer` above 1 may be destroyed at any time, so no event can be placed on it. Each
    /// later call on the buffer then waits for the whole GPU, and blocks until it has run.
    ///
    /// # Safety
    /// A `consumer` above 2 must be a live stream.
    pub unsafe fn export_dlpack(
        &self,
        tensor: &Tensor,
        consumer: isize,
    ) -> Result<NonNull<DLManagedTensorVersioned>> {
        unsafe extern "C" fn deleter(managed: *mut DLManagedTensorVersioned) {
            // SAFETY: the consumer calls it once, on what was made below.
            unsafe { delete(managed, (*managed).manager_ctx.cast()) }
        }
        let flags = if self.is_read_only(tensor)? { READ_ONLY } else { 0 };
        // SAFETY: the caller's promise.
        let (dl_tensor, context) = unsafe { self.export(tensor, consumer) }?;
        let (version, manager_ctx) = (VERSION, Box::into_raw(context).cast());
        let managed = DLManagedTensorVersioned {
            version,
            manager_ctx,
            deleter: Some(deleter),
            flags,
            dl_tensor,
        };
        Ok(Box::leak(Box::new(managed)).into())
    }

    /// Like [`export_dlpack`](Self::export_dlpack), in the form from before version 1. That can't say
    /// that a tensor is read-only, so a read-only tensor is refused. It blocks only on the CPU backend.
    ///
    /// # Safety
    /// As for `export_dlpack`.
    pub unsafe fn export_legacy_dlpack(
        &self,
        tensor: &Tensor,
        consumer: isize,
    ) -> Result<NonNull<DLManagedTensor>> {
        unsafe extern "C" fn deleter(managed: *mut DLManagedTensor) {
            // SAFETY: the consumer calls it once, on what was made below.
            unsafe { delete(managed, (*managed).manager_ctx.cast()) }
        }
        if self.is_read_only(tensor)? {
            let reason =
                "that form can't mark it; export it with a version, or export a copy".into();
            return Err(Error::Unsupported { what: "a read-only tensor before DLPack 1", reason });
        }
        // SAFETY: the caller's promise.
        let (dl_tensor, context) = unsafe { self.export(tensor, consumer) }?;
        let manager_ctx = Box::into_raw(context).cast();
        Ok(Box::leak(Box::new(DLManagedTensor { dl_tensor, manager_ctx, deleter: Some(deleter) }))
            .into())
    }

    fn is_read_only(&self, tensor: &Tensor) -> Result<bool> {
        self.engine().inspect(&tensor.bytes.span, |entry, _| {
            tensor.is_read_only || entry.origin.is_read_only()
        })
    }

    /// # Safety
    /// As for `export_dlpack`.
    unsafe fn export(&self, tensor: &Tensor, consumer: isize) -> Result<(DLTensor, Box<Context>)> {
        self.unrecorded("exporting a tensor in a recording", "export it afterwards")?;
        // SAFETY: the caller's promise.
        let consumer = unsafe { self.consumer_queue(consumer) }?;
        let (default, mut span) = (self.default_stream(), tensor.bytes.span);
        let mut offset = tensor.first * element_size(tensor.data_type)?;
        // PyTorch asks the driver about the address even of an empty tensor.
        let stand_in = (span.bytes == 0).then(|| default.zeros::<u8>(1)).transpose()?;
        if let Some(stand_in) = &stand_in {
            (span, offset) = (stand_in.handle().span, 0);
        }

        let data = default.device_ptr(span.typed::<u8>())?.address() + offset as u64;
        let _export = Export::new(self.engine(), default.in_engine(), &span, consumer.as_ref())?;

        let axes = tensor.shape.len();
        let sizes = tensor.shape.iter().map(|&size| size as i64);
        let layout = sizes.chain(tensor.strides.iter().map(|&stride| stride as i64)).collect();
        let mut context = Box::new(Context { layout, _export });
        let shape = context.layout.as_mut_ptr();
        let described = DLTensor {
            data: data as _,
            device: self.device().into(),
            ndim: axes as i32,
            dtype: tensor.data_type,
            shape,
            strides: shape.wrapping_add(axes),
            byte_offset: 0,
        };
        Ok((described, context))
    }

    /// `None` for a stream that needs no wait of its own.
    ///
    /// # Safety
    /// As for `export_dlpack`.
    unsafe fn consumer_queue(&self, consumer: isize) -> Result<Option<Queue>> {
        match consumer {
            -1..=1 => return Ok(None),
            2.. if self.device().is_gpu() => {}
            _ => {
                let reason =
                    format!("{consumer} names no stream on {}; pass -1 for none", self.device());
                return Err(Error::invalid("consumer's stream", reason));
            }
        }
        // SAFETY: the caller's promise; the queue is used only by this thread, during the call.
        unsafe {
            if consumer > 2 {
                self.driver()
                    .call(|backend| backend.check_foreign(Foreign::Stream(consumer as Raw)))?;
            }
            Ok(Some(Queue::adopt(self.driver(), consumer as Raw)))
        }
    }
}
