//! Strided copies and fills, row by row.

use crate::Result;
use crate::host::{memcpy, pages};
use crate::types::pitched::{Pitched, PitchedCopy};
use std::mem::MaybeUninit;

/// # Safety
/// The rows of both sides are valid, and free of races, when the task runs.
pub(super) unsafe fn copy(to: u64, from: u64, copy: PitchedCopy) -> impl FnOnce() -> Result<()> {
    move || {
        let (to, from) = (to as *mut u8, from as *const u8);
        for (to_row, from_row) in copy.to.rows().zip(copy.from.rows()) {
            // SAFETY: the caller's promise.
            unsafe { memcpy::cached(to.add(to_row), from.add(from_row), copy.to.size[0]) };
        }
        Ok(())
    }
}

/// Like `copy`, but reads the source into a temporary buffer now, so that the caller may reuse it.
///
/// # Safety
/// As for `copy`, but for the source only until this returns.
pub(super) unsafe fn copy_buffered(
    to: u64,
    from: u64,
    sides: PitchedCopy,
) -> Result<impl FnOnce() -> Result<()>> {
    let packed = Pitched::packed(sides.to.size);
    let mut held = pages::reserve::<MaybeUninit<u8>>(packed.len())?;
    // SAFETY: the caller's promise; `held` has room for the packed rows, and the task owns it.
    unsafe {
        copy(held.as_mut_ptr() as u64, from, PitchedCopy { to: packed, ..sides })()?;
        held.set_len(packed.len());
        Ok(move || copy(to, held.as_ptr() as u64, PitchedCopy { from: packed, ..sides })())
    }
}

/// # Safety
/// As for `copy`, and the rows are aligned to `width`.
pub(super) unsafe fn fill(
    to: u64,
    layout: Pitched,
    pattern: u32,
    width: usize,
) -> impl FnOnce() -> Result<()> {
    move || {
        let count = layout.size[0] / width;
        for row in layout.rows().map(|offset| to + offset as u64) {
            // SAFETY: the caller's promise.
            unsafe {
                match width {
                    1 => (row as *mut u8).write_bytes(pattern as u8, count),
                    2 => {
                        std::slice::from_raw_parts_mut(row as *mut u16, count).fill(pattern as u16)
                    }
                    _ => std::slice::from_raw_parts_mut(row as *mut u32, count).fill(pattern),
                }
            }
        }
        Ok(())
    }
}
