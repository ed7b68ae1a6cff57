//! `ndarray`'s arrays as the host's side of a copy.
//!
//! Elements go in the array's logical order, whatever its strides. Its last axis is the width, the one
//! before that the height, and all others together the depth. With one axis it has only a length.

use super::host_side::{HostDestination, HostMemory, HostSide, HostSource};
use crate::host::strided::Strided;
use crate::types::handle::{SideLayout, element_size};
use crate::types::limits::byte_size;
use crate::types::pitched::Pitched;
use crate::{Element, Result};
use ndarray::{ArrayBase, ArrayRef, ArrayView, ArrayViewMut, Data, DataMut, Dimension};

/// `start` is the array's first element.
fn host_side<'a, T, D: Dimension>(start: *mut T, array: &ArrayRef<T, D>) -> Result<HostSide<'a>> {
    let element = element_size::<T>();
    // An array that repeats its elements may have more than any memory holds.
    let bytes = byte_size(array.len(), element)?;
    let shape = match *array.shape() {
        [ref outer @ .., height, width] => {
            let size = [byte_size(width, element)?, height, outer.iter().product()];
            SideLayout { layout: Pitched::packed(size), is_view: true }
        }
        _ => SideLayout::flat(bytes),
    };
    // Only the stride of an axis that is never stepped along can overflow.
    let steps = array.strides().iter().map(|stride| stride.wrapping_mul(element as isize));
    let axes = array.shape().iter().copied().zip(steps).rev();
    Ok(HostSide { memory: HostMemory::Array(Strided::new(start.cast(), element, axes)), shape })
}

macro_rules! sources {
    ($($type:ty $(where $storage:ident)?),*) => {$(
        impl<T: Element, D: Dimension $(, $storage: Data<Elem = T>)?> HostSource<T> for $type {
            fn source(&self) -> Result<HostSide<'_>> {
                let array: &ArrayRef<T, D> = self;
                host_side(array.as_ptr().cast_mut(), array)
            }
        }
    )*};
}
sources!(ArrayView<'_, T, D>, &ArrayRef<T, D>, &ArrayBase<S, D> where S);

macro_rules! destinations {
    ($($type:ty $(where $storage:ident)?),*) => {$(
        impl<T: Element, D: Dimension $(, $storage: DataMut<Elem = T>)?> HostDestination<T> for $type {
            fn destination(&mut self) -> Result<HostSide<'_>> {
                // This gives a shared array elements of its own, which may change its strides.
                let array: &mut ArrayRef<T, D> = self;
                host_side(array.as_mut_ptr(), array)
            }
        }
    )*};
}
destinations!(ArrayViewMut<'_, T, D>, &mut ArrayRef<T, D>, &mut ArrayBase<S, D> where S);
