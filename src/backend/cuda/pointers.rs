//! What the driver knows of an address, whoever allocated it. Asking needs no context.

use super::api::{DEVICE_MEMORY, call};
use super::context;
use crate::Result;
use std::ffi::{c_int, c_uint};
use std::ptr::from_mut;

/// Everything is 0 for ordinary host memory.
#[derive(Default)]
pub(crate) struct Located {
    pub memory_type: c_uint,
    pub is_managed: c_uint,
    pub ordinal: c_int,
    /// The allocation that the address is in.
    pub start: u64,
    pub bytes: usize,
}

pub(crate) fn locate(address: u64) -> Result<Located> {
    const ATTRIBUTES: [c_int; 5] = [2, 8, 9, 11, 12];
    let mut found = Located::default();
    let Located { memory_type, is_managed, ordinal, start, bytes } = &mut found;
    let values = [
        from_mut(memory_type).cast(),
        from_mut(is_managed).cast(),
        from_mut(ordinal).cast(),
        from_mut(start).cast(),
        from_mut(bytes).cast(),
    ];
    // SAFETY: each output has room for its attribute; the address is not followed.
    unsafe { call!(cuPointerGetAttributes(5, ATTRIBUTES.as_ptr(), values.as_ptr(), address)) }?;
    Ok(found)
}

/// Whether the driver says that the address is in memory of its own, on a GPU or pinned.
#[cfg(feature = "run")]
pub(crate) fn is_known(address: u64) -> bool {
    locate(address).is_ok_and(|found| found.memory_type != 0)
}

/// Whether the driver says that it is not. Neither holds if the driver gives no answer.
#[cfg(feature = "run")]
pub(crate) fn is_unknown(address: u64) -> bool {
    locate(address).is_ok_and(|found| found.memory_type == 0)
}

/// Whether the address is in the memory of any GPU. Managed memory is the host's too, and does not count.
pub(crate) fn is_gpu_address(address: u64) -> bool {
    context::has_started()
        && locate(address)
            .is_ok_and(|found| found.memory_type == DEVICE_MEMORY && found.is_managed == 0)
}
