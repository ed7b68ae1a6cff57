//! Handles that give another process a buffer in a block.
//!
//! The driver's own small allocations share blocks too, so its handle can name a part of one. The layout is not
//! documented. So it is tried on two such allocations, and unless it holds, the layer makes no blocks.

use super::real::{OK, current_context, within};
use std::sync::OnceLock;

/// `CUipcMemHandle`.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq)]
pub struct IpcHandle {
    exporter: [u64; 2],
    bytes: u64,
    pages: u32,
    offset: u32,
    block: [u64; 4],
}

impl IpcHandle {
    pub(super) fn part(self, offset: u64, bytes: usize) -> Self {
        Self { offset: self.offset.wrapping_add(offset as u32), bytes: bytes as u64, ..self }
    }
}

/// Whether a buffer in a block can go to another process, if any buffer can. Finding out waits for the device, so
/// every launch waits for the answer.
#[inline]
pub(super) fn can_export_parts() -> bool {
    static ANSWER: OnceLock<bool> = OnceLock::new();
    *ANSWER.get_or_init(|| within(current_context(), try_layout) == Some(true))
}

/// `None` if the driver gave no memory.
#[cold]
fn try_layout() -> Option<bool> {
    const SIZES: [usize; 2] = [24, 40];
    // SAFETY: the outputs are locals, and nothing uses the allocations.
    unsafe {
        let addresses = SIZES.map(|bytes| {
            let mut address = 0u64;
            (driver!(cuMemAlloc_v2(&mut address, bytes)) == OK).then_some(address)
        });
        let handles = addresses.map(|address| {
            let mut handle = IpcHandle::default();
            (driver!(cuIpcGetMemHandle(&mut handle, address?)) == OK).then_some(handle)
        });
        addresses.into_iter().flatten().for_each(|address| _ = driver!(cuMemFree_v2(address)));
        let offset = addresses[1]?.wrapping_sub(addresses[0]?);
        Some(handles[0].map(|first| first.part(offset, SIZES[1])) == handles[1])
    }
}
