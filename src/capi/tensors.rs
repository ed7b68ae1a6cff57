//! DLPack, both ways.

use super::arguments::{array, give, null, size};
use super::buffers::ds_buffer;
use super::objects::{self, Id, Kind, Object};
use super::sessions::ds_stream;
use super::status::{Outcome, boundary, ds_status};
use crate::Stream;
use crate::dlpack::{DLManagedTensor, DLManagedTensorVersioned, DataType, Tensor};

/// A buffer with a type, a shape and strides, as DLPack describes one.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct ds_tensor {
    /// Private. It is 0 in one that the caller fills in.
    pub id: u64,
    /// Its memory. After an import, it reaches from the lowest element to the highest.
    pub buffer: ds_buffer,
    /// Where in the buffer the element with all indices 0 is, in elements.
    pub first: usize,
    /// The number of axes.
    pub rank: usize,
    /// The length along each.
    pub shape: *const usize,
    /// How many elements one step along each moves. For an export, null makes the last axis contiguous.
    pub strides: *const isize,
    /// DLPack's code for the kind of element: 0 signed, 1 unsigned, 2 float, 4 bfloat, 5 complex, 6 bool.
    pub code: u8,
    /// The bits in each of an element's lanes.
    pub bits: u8,
    /// The number of those, which is nearly always 1.
    pub lanes: u16,
    /// Not 0 if it must not be written.
    pub read_only: u32,
}

/// # Safety
/// The header's rule for pointers.
unsafe fn read(tensor: *const ds_tensor) -> Outcome<Tensor> {
    // SAFETY: the caller's promise.
    let (given, shape, strides) = unsafe {
        let given = tensor.as_ref().ok_or_else(|| null("tensor"))?;
        let strides =
            (!given.strides.is_null()).then(|| array("strides", given.strides, given.rank));
        (
            given,
            &*array("shape", given.shape, given.rank)?,
            strides.transpose()?.map(|strides| &*strides),
        )
    };
    let ds_tensor { code, bits, lanes, .. } = *given;
    let strides = strides.map_or_else(|| Tensor::packed_strides(shape), Vec::from);
    let (data_type, first) = (DataType { code, bits, lanes }, size("first", given.first)?);
    let tensor = Tensor::strided(given.buffer.get()?, data_type, shape, &strides, first)?;
    Ok(if given.read_only == 0 { tensor } else { tensor.read_only() })
}

/// Describes a tensor for another library, which calls its deleter once. Until then the memory stays, even
/// if its buffer is freed or the session is closed.
///
/// `consumer` is the `stream` of Python's `__dlpack__`, whose work from now on follows the session's on
/// the buffer so far: 0 or 1 is CUDA's legacy stream, 2 the thread's own, -1 none, and any other a
/// `cudaStream_t`. The buffer is also exposed on the default stream. It does not block on a GPU. On the
/// CPU backend it blocks until the buffer's work is done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_tensor_export(
    stream: ds_stream,
    tensor: *const ds_tensor,
    consumer: isize,
    out: *mut *mut DLManagedTensorVersioned,
) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe { give(out, || Ok(stream.get()?.export_dlpack(&read(tensor)?, consumer)?.as_ptr())) }
}

/// Like `ds_tensor_export`, in the form from before DLPack 1. A read-only tensor is refused. It blocks
/// only on the CPU backend.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_tensor_export_legacy(
    stream: ds_stream,
    tensor: *const ds_tensor,
    consumer: isize,
    out: *mut *mut DLManagedTensor,
) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe {
        give(out, || Ok(stream.get()?.export_legacy_dlpack(&read(tensor)?, consumer)?.as_ptr()))
    }
}

/// # Safety
/// The tensor is as `import` asks.
unsafe fn import<M>(
    stream: ds_stream,
    managed: *mut M,
    import: unsafe fn(&Stream, *mut M) -> crate::Result<Tensor>,
) -> Outcome<ds_tensor> {
    if managed.is_null() {
        return Err(null("managed"));
    }
    // The id comes first, since the caller keeps the tensor after any failure.
    let (stream, session) = stream.with_session()?;
    let place = std::sync::Arc::new(std::sync::OnceLock::new());
    let id = objects::insert(Kind::Tensor, session, Object::Tensor(place.clone()))?;
    // SAFETY: the caller's promise.
    let tensor = unsafe { import(&stream, managed) }
        .inspect_err(|_| drop(objects::remove(Kind::Tensor, id)))?;
    let tensor = place.get_or_init(|| tensor);
    let DataType { code, bits, lanes } = tensor.data_type();
    Ok(ds_tensor {
        id,
        buffer: ds_buffer { bits: tensor.bytes().to_bits() },
        first: tensor.first(),
        rank: tensor.shape().len(),
        shape: tensor.shape().as_ptr(),
        strides: tensor.strides().as_ptr(),
        code,
        bits,
        lanes,
        read_only: tensor.is_read_only().into(),
    })
}

/// Takes over another library's tensor, which must be on the session's device, until
/// `ds_tensor_release` or the session's close. After a failure it is still the caller's. It counts as
/// adopted on this stream, so give the producer `ds_stream_raw` to order its work with. Does not block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_tensor_import(
    stream: ds_stream,
    managed: *mut DLManagedTensorVersioned,
    out: *mut ds_tensor,
) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe { give(out, || import(stream, managed, Stream::import_dlpack)) }
}

/// Like `ds_tensor_import`, for the form from before DLPack 1. Does not block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_tensor_import_legacy(
    stream: ds_stream,
    managed: *mut DLManagedTensor,
    out: *mut ds_tensor,
) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe { give(out, || import(stream, managed, Stream::import_legacy_dlpack)) }
}

/// Blocks until the session's work on an imported tensor is done, and gives it back to its producer. Its
/// buffer, shape and strides are then gone. During a loan of it, it goes back when the loan ends.
#[unsafe(no_mangle)]
pub extern "C" fn ds_tensor_release(tensor: ds_tensor) -> ds_status {
    boundary(|| objects::remove(Kind::Tensor, tensor.id).map(drop))
}
