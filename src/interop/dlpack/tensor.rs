//! A buffer with a type, a shape and strides.

use super::abi::{DataType, Scalar};
use crate::session::buffer::Owner;
use crate::types::handle::SessionId;
use crate::types::limits::AXES;
use crate::{AsHandle, Error, Handle, Result};
use std::fmt;
use std::sync::Arc;

/// A buffer with a type, a shape and strides, as DLPack describes one.
///
/// An imported tensor keeps the other library's memory until its last clone is dropped, which blocks
/// until the session's work on it is done, or until its session closes. Any other tensor only names its
/// buffer, which must live until the tensor has been exported.
#[derive(Clone)]
pub struct Tensor {
    pub(super) bytes: Handle<u8>,
    pub(super) data_type: DataType,
    pub(super) shape: Vec<usize>,
    pub(super) strides: Vec<isize>,
    pub(super) first: usize,
    pub(super) is_read_only: bool,
    pub(super) _imported: Option<Arc<Owner>>,
}

/// How many elements lie before a tensor's first, and how many from its lowest to its highest.
pub(super) fn extent(shape: &[usize], strides: &[isize]) -> Result<(usize, usize)> {
    let refuse = |reason| {
        Error::invalid(
            "tensor",
            format!("the shape {shape:?} with the strides {strides:?} {reason}"),
        )
    };
    AXES.check(shape.len())?;
    if shape.len() != strides.len() {
        return Err(refuse("does not have one stride for each axis"));
    }
    let overflow = || refuse("overflows the address space; look for a negative length");
    let (mut before, mut len) = (0usize, 1usize);
    for (&size, &stride) in shape.iter().zip(strides) {
        let reach =
            isize::try_from(size.saturating_sub(1)).ok().and_then(|last| last.checked_mul(stride));
        let reach = reach.ok_or_else(overflow)?;
        len = len.checked_add(reach.unsigned_abs()).ok_or_else(overflow)?;
        before += reach.min(0).unsigned_abs();
    }
    Ok(if shape.contains(&0) { (0, 0) } else { (before, len) })
}

pub(super) fn element_size(data_type: DataType) -> Result<usize> {
    data_type.size().ok_or_else(|| Error::fractional_elements(data_type))
}

impl Tensor {
    /// All of a buffer, with its last axis contiguous.
    pub fn new<T: Scalar>(buffer: impl AsHandle<T>, shape: &[usize]) -> Result<Self> {
        let (buffer, strides) = (Handle::of(buffer), Self::packed_strides(shape));
        let (len, other_len) = (buffer.len(), extent(shape, &strides)?.1);
        if len != other_len {
            let (what, unit, other) = ("the buffer".into(), "element", "the shape");
            return Err(Error::LengthMismatch { what, len, unit, other, other_len });
        }
        Self::strided(buffer.cast()?, T::DATA_TYPE, shape, &strides, 0)
    }

    /// Any layout of any type. The strides count elements, and so does `first`, which is where in the
    /// buffer the element with all indices 0 is.
    pub fn strided(
        bytes: impl AsHandle<u8>,
        data_type: DataType,
        shape: &[usize],
        strides: &[isize],
        first: usize,
    ) -> Result<Self> {
        let bytes = Handle::of(bytes);
        if bytes.span.session == SessionId::FOREIGN {
            let reason = "it is cust's, so the session can't keep it; export a copy";
            return Err(Error::invalid("buffer to export", reason));
        }
        let ((before, len), size) = (extent(shape, strides)?, element_size(data_type)?);
        let room = bytes.len() / size;
        if first.checked_sub(before).is_none_or(|lowest| lowest.saturating_add(len) > room) {
            let reason = format!(
                "the shape {shape:?} with the strides {strides:?}, from element {first} on, does not lie inside \
                 a buffer of {room} elements"
            );
            return Err(Error::invalid("tensor", reason));
        }
        let (shape, strides) = (shape.to_vec(), strides.to_vec());
        Ok(Self { bytes, data_type, shape, strides, first, is_read_only: false, _imported: None })
    }

    /// The strides of a shape whose last axis is contiguous.
    pub(crate) fn packed_strides(shape: &[usize]) -> Vec<isize> {
        let mut strides = vec![1isize; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] =
                strides[axis].saturating_mul(shape[axis].clamp(1, isize::MAX as usize) as isize);
        }
        strides
    }

    /// Tells a consumer not to write it.
    #[must_use]
    pub fn read_only(self) -> Self {
        Self { is_read_only: true, ..self }
    }

    /// Its memory, if that holds `T`s. For an imported tensor, the handle reaches from the lowest
    /// element to the highest, and dies with the tensor.
    pub fn buffer<T: Scalar>(&self) -> Result<Handle<T>> {
        if T::DATA_TYPE != self.data_type {
            return Err(Error::TensorType {
                found: self.data_type.to_string(),
                wanted: T::DATA_TYPE.to_string(),
            });
        }
        self.bytes.cast()
    }

    /// The same memory, whatever its type.
    pub fn bytes(&self) -> Handle<u8> {
        self.bytes
    }

    /// The type of its elements.
    pub fn data_type(&self) -> DataType {
        self.data_type
    }

    /// Its length along each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// For each axis, how many elements one step along it moves.
    pub fn strides(&self) -> &[isize] {
        &self.strides
    }

    /// Where in its buffer the element with all indices 0 is. After an import, it is 0 unless a stride
    /// is negative.
    pub fn first(&self) -> usize {
        self.first
    }

    /// Whether it must not be written.
    pub fn is_read_only(&self) -> bool {
        self.is_read_only
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({:?} × {}, strides {:?})", self.shape, self.data_type, self.strides)
    }
}
