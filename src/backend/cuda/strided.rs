//! Strided copies and fills, as the driver's 2-D and 3-D calls and as nodes of its graphs.

use super::api::CUstream;
use super::api::{self, Copy2d, Copy3d, MemsetNode, Side2d, Side3d, call};
use crate::backend::Direction;
use crate::backend::pieces::{Limits, cut};
use crate::types::pitched::{Pitched, PitchedCopy};
use crate::{Error, Result};
use std::ffi::c_uint;

/// Every GPU that CUDA 12 supports has this maximum pitch. The manual gives no limit for rows and
/// planes, so those stay within a grid's.
const COPIES: Limits =
    Limits { pitch: i32::MAX as usize, rows: i32::MAX as usize, box_side: 65_535 };
const FILLS: Limits = Limits { box_side: 0, ..COPIES };

/// # Safety
/// As for `Backend::enqueue`, and the context is current.
pub(super) unsafe fn copy(
    stream: CUstream,
    starts: [u64; 2],
    copy: &PitchedCopy,
    direction: Direction,
) -> Result<()> {
    let [to_type, from_type] = memory_types(direction);
    cut(starts, copy, COPIES, &mut |[to, from], piece| {
        let [width, height, depth] = piece.to.size;
        // SAFETY: the caller's promise; a piece is part of the copy.
        unsafe {
            if piece.to.is_flat() {
                return call!(cuMemcpyAsync(to, from, width, stream));
            }
            if depth == 1 {
                let rows = Copy2d {
                    from: side_2d(from_type, from, &piece.from),
                    to: side_2d(to_type, to, &piece.to),
                    size: [width, height],
                };
                match call!(cuMemcpy2DAsync_v2(&rows, stream)) {
                    // The manual lets this call, but not the next, refuse a pitch that the driver
                    // did not choose.
                    Err(Error::Driver { code: api::INVALID_VALUE, .. }) => {}
                    queued => return queued,
                }
            }
            call!(cuMemcpy3DAsync_v2(&as_planes([to, from], piece, direction), stream))
        }
    })
}

pub(super) fn copy_nodes(
    starts: [u64; 2],
    copy: &PitchedCopy,
    direction: Direction,
    each: &mut dyn FnMut(&Copy3d) -> Result<()>,
) -> Result<()> {
    cut(starts, copy, COPIES, &mut |starts, piece| each(&as_planes(starts, piece, direction)))
}

/// Of the destination and the source.
fn memory_types(direction: Direction) -> [c_uint; 2] {
    match direction {
        Direction::Up { .. } => [api::DEVICE_MEMORY, api::HOST_MEMORY],
        Direction::Down => [api::HOST_MEMORY, api::DEVICE_MEMORY],
        Direction::Across => [api::UNIFIED_MEMORY; 2],
    }
}

fn as_planes([to, from]: [u64; 2], piece: &PitchedCopy, direction: Direction) -> Copy3d {
    let [to_type, from_type] = memory_types(direction);
    Copy3d {
        from: side_3d(from_type, from, &piece.from),
        to: side_3d(to_type, to, &piece.to),
        size: piece.to.size,
    }
}

/// The driver reads the one of the two addresses that the type names.
fn side_2d(memory_type: c_uint, address: u64, layout: &Pitched) -> Side2d {
    let pitch = layout.pitches[0];
    Side2d { memory_type, host: address as usize, device: address, pitch, ..Side2d::default() }
}

fn side_3d(memory_type: c_uint, address: u64, layout: &Pitched) -> Side3d {
    let [pitch, plane_pitch] = layout.pitches;
    // One row may be longer than any pitch that the driver takes, and needs none.
    let (pitch, height) = if layout.is_flat() { (0, 0) } else { (pitch, plane_pitch / pitch) };
    Side3d {
        memory_type,
        host: address as usize,
        device: address,
        pitch,
        height,
        ..Side3d::default()
    }
}

/// # Safety
/// As for `Backend::enqueue`, and the context is current.
pub(super) unsafe fn fill(
    stream: CUstream,
    to: u64,
    layout: &Pitched,
    pattern: u32,
    width: usize,
) -> Result<()> {
    cut([to; 2], &PitchedCopy { to: *layout, from: *layout }, FILLS, &mut |[to, _], piece| {
        let Pitched { size: [bytes, height, _], pitches: [pitch, _] } = piece.to;
        let count = bytes / width;
        // SAFETY: the caller's promise; a piece is part of the fill.
        unsafe {
            match width {
                _ if height == 1 => fill_flat(stream, to, bytes, pattern, width),
                1 => call!(cuMemsetD2D8Async(to, pitch, pattern as u8, count, height, stream)),
                2 => call!(cuMemsetD2D16Async(to, pitch, pattern as u16, count, height, stream)),
                _ => call!(cuMemsetD2D32Async(to, pitch, pattern, count, height, stream)),
            }
        }
    })
}

pub(super) fn fill_nodes(
    to: u64,
    layout: &Pitched,
    pattern: u32,
    width: usize,
    each: &mut dyn FnMut(&MemsetNode) -> Result<()>,
) -> Result<()> {
    let value = pattern & (u32::MAX >> (32 - 8 * width));
    cut([to; 2], &PitchedCopy { to: *layout, from: *layout }, FILLS, &mut |[to, _], piece| {
        let Pitched { size: [bytes, height, _], pitches: [pitch, _] } = piece.to;
        let pitch = if height == 1 { 0 } else { pitch };
        each(&MemsetNode { to, pitch, value, width: width as c_uint, count: bytes / width, height })
    })
}

/// # Safety
/// As for `fill`.
pub(super) unsafe fn fill_flat(
    stream: CUstream,
    to: u64,
    bytes: usize,
    pattern: u32,
    width: usize,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        match width {
            1 => call!(cuMemsetD8Async(to, pattern as u8, bytes, stream)),
            2 => call!(cuMemsetD16Async(to, pattern as u16, bytes / 2, stream)),
            _ => call!(cuMemsetD32Async(to, pattern, bytes / 4, stream)),
        }
    }
}
