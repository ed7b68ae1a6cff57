//! Buffers that leave a full device for the host. `ds_memory_options` turns that on.

use super::arguments::Growing;
use super::buffers::ds_buffer;
use super::objects::Id;
use super::sessions::{ds_session, ds_stream};
use super::status::{boundary, ds_status};
use std::ffi::c_int;

/// What spilling has done in a session.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct ds_spill_stats {
    /// `sizeof(ds_spill_stats)`, set by the caller.
    pub struct_size: usize,
    /// The live allocations that are on the host now.
    pub spilled_buffers: usize,
    /// Their size, which is part of `live_bytes`.
    pub spilled_bytes: usize,
    /// The host memory that is taken for spilling, in use or not.
    pub spill_host_bytes: usize,
    /// All that has been copied to the host so far.
    pub copied_out_bytes: u64,
    /// All that has been copied back.
    pub copied_back_bytes: u64,
}

// SAFETY: it holds only integers.
unsafe impl Growing for ds_spill_stats {
    const FIRST_SIZE: usize = 48;
}

/// Fills in the fields that both `out->struct_size` and this version of the library have. Does not block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_session_spill_stats(
    session: ds_session,
    out: *mut ds_spill_stats,
) -> ds_status {
    let make = |struct_size| {
        let stats = session.get()?.stats()?;
        Ok(ds_spill_stats {
            struct_size,
            spilled_buffers: stats.spilled_buffers,
            spilled_bytes: stats.spilled_bytes,
            spill_host_bytes: stats.spill_host_bytes,
            copied_out_bytes: stats.copied_out_bytes,
            copied_back_bytes: stats.copied_back_bytes,
        })
    };
    // SAFETY: the header's rule for pointers.
    boundary(|| unsafe { ds_spill_stats::fill_in(out, make) })
}

/// Starts to bring a spilled buffer back, and counts as a use of it. Does not block. A slice stands for
/// its whole buffer, here and in the next two.
#[unsafe(no_mangle)]
pub extern "C" fn ds_prefetch(stream: ds_stream, buffer: ds_buffer) -> ds_status {
    boundary(|| Ok(stream.get()?.prefetch(buffer.get()?)?))
}

/// Spills a buffer now, behind the work on it. It fails if the session does not spill, or if the buffer
/// must stay, as one does from `ds_expose`, `ds_address` or `ds_store_address` on. Does not block, but
/// may have to pin host memory.
#[unsafe(no_mangle)]
pub extern "C" fn ds_evict(stream: ds_stream, buffer: ds_buffer) -> ds_status {
    boundary(|| Ok(stream.get()?.evict(buffer.get()?)?))
}

/// Brings a buffer back and keeps it at one address on the device, or with 0 lets it be spilled again.
/// Does not block.
#[unsafe(no_mangle)]
pub extern "C" fn ds_keep_resident(stream: ds_stream, buffer: ds_buffer, keep: c_int) -> ds_status {
    boundary(|| Ok(stream.get()?.keep_resident(buffer.get()?, keep != 0)?))
}
