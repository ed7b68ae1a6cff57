//! The memory that each form of copy or fill names.

use crate::backend::cuda::api::{
    Copy2d, Copy3d, DEVICE_MEMORY, HOST_MEMORY, MemsetNode, UNIFIED_MEMORY,
};
use std::ffi::c_uint;

/// Where the call says that one side's memory is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Said {
    Host,
    Device,
    Either,
}

#[derive(Clone, Copy)]
pub(super) struct Side {
    pub said: Said,
    pub address: u64,
    /// From one row to the next, and from one plane to the next.
    pub pitches: [usize; 2],
    /// Whether its rows and planes are inside their pitches. The driver has the last word on any others.
    pub is_regular: bool,
}

/// A side is `None` if it is an array or, in a fill, missing.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub to: Option<Side>,
    pub from: Option<Side>,
    /// The width in bytes, the height and the depth.
    pub size: [usize; 3],
    pub is_fill: bool,
}

/// `CUDA_MEMCPY3D_BATCH_OP`.
#[repr(C)]
pub struct BatchCopy {
    from: BatchSide,
    to: BatchSide,
    size: [usize; 3],
    flags: [c_uint; 2],
}

#[repr(C)]
struct BatchSide {
    kind: c_uint,
    address: u64,
    /// The length of a row and the height of a plane, or 0 for the copy's own.
    lengths: [usize; 2],
    hint: u64,
}

impl Side {
    fn flat(said: Said, address: u64) -> Self {
        Self { said, address, pitches: [0; 2], is_regular: true }
    }

    /// `lengths` are the pitch and the rows in a plane, and the copy starts at `corner`.
    fn of(
        kind: c_uint,
        [host, device]: [u64; 2],
        corner: [usize; 3],
        lengths: [usize; 2],
        size: [usize; 3],
    ) -> Option<Self> {
        let (said, start) = match kind {
            HOST_MEMORY => (Said::Host, host),
            DEVICE_MEMORY => (Said::Device, device),
            UNIFIED_MEMORY => (Said::Either, device),
            _ => return None,
        };
        let pitches = [lengths[0], lengths[0].saturating_mul(lengths[1])];
        let fits = |axis: usize| corner[axis].saturating_add(size[axis]) <= lengths[axis];
        let is_regular = fits(0)
            && (size[2] == 1 && corner[2] == 0 || fits(1))
            && lengths[0] <= i32::MAX as usize;
        Some(Self {
            said,
            address: start.saturating_add(offset(corner, pitches) as u64),
            pitches,
            is_regular,
        })
    }
}

fn offset([x, y, z]: [usize; 3], [pitch, plane_pitch]: [usize; 2]) -> usize {
    x.saturating_add(y.saturating_mul(pitch)).saturating_add(z.saturating_mul(plane_pitch))
}

impl Shape {
    const NOTHING: Self = Self { to: None, from: None, size: [0; 3], is_fill: false };

    pub fn flat(to: (Said, u64), from: (Said, u64), bytes: usize) -> Self {
        let [to, from] = [to, from].map(|(said, address)| Some(Side::flat(said, address)));
        Self { to, from, size: [bytes, 1, 1], is_fill: false }
    }

    /// A fill of `rows` of `count` elements of `element` bytes.
    pub fn filling(address: u64, pitch: usize, element: usize, count: usize, rows: usize) -> Self {
        let to = Side { pitches: [pitch, 0], ..Side::flat(Said::Device, address) };
        Self {
            to: Some(to),
            from: None,
            size: [element.saturating_mul(count), rows, 1],
            is_fill: true,
        }
    }

    /// A copy from an array.
    pub fn writing(address: u64, bytes: usize) -> Self {
        Self { is_fill: false, ..Self::filling(address, 0, 1, bytes, 1) }
    }

    /// A copy to an array.
    pub fn reading(address: u64, bytes: usize) -> Self {
        Self {
            to: None,
            from: Some(Side::flat(Said::Device, address)),
            size: [bytes, 1, 1],
            is_fill: false,
        }
    }

    pub fn of_2d(copy: Option<&Copy2d>) -> Self {
        let Some(&Copy2d { ref from, ref to, size: [width, height] }) = copy else {
            return Self::NOTHING;
        };
        let size = [width, height, 1];
        let [to, from] = [to, from].map(|side| {
            let ([x, y], starts) = (side.corner, [side.host as u64, side.device]);
            Side::of(side.memory_type, starts, [x, y, 0], [side.pitch, 0], size)
        });
        Self { to, from, size, is_fill: false }
    }

    pub fn of_3d(copy: Option<&Copy3d>) -> Self {
        let Some(&Copy3d { ref from, ref to, size }) = copy else { return Self::NOTHING };
        let [to, from] = [to, from].map(|side| {
            let starts = [side.host as u64, side.device];
            Side::of(side.memory_type, starts, side.corner, [side.pitch, side.height], size)
        });
        Self { to, from, size, is_fill: false }
    }

    pub fn of_fill(fill: Option<&MemsetNode>) -> Self {
        fill.map_or(Self::NOTHING, |it| {
            Self::filling(it.to, it.pitch, it.width as usize, it.count, it.height)
        })
    }

    /// The program gave lists of that length, or null.
    pub unsafe fn of_lists(
        to: *const u64,
        from: *const u64,
        bytes: *const usize,
        count: usize,
    ) -> impl Iterator<Item = Self> + Clone {
        let count = if to.is_null() || from.is_null() || bytes.is_null() { 0 } else { count };
        // SAFETY: the caller's promise.
        (0..count).map(move |at| unsafe {
            Self::flat((Said::Either, *to.add(at)), (Said::Either, *from.add(at)), *bytes.add(at))
        })
    }

    /// Like `of_lists`. Beside an array a copy's sizes count larger elements, so this is the least that it names.
    pub unsafe fn of_batch(
        copies: *const BatchCopy,
        count: usize,
    ) -> impl Iterator<Item = Self> + Clone {
        const POINTER: c_uint = 1;
        (0..if copies.is_null() { 0 } else { count }).map(move |at| {
            // SAFETY: the caller's promise.
            let &BatchCopy { ref from, ref to, size, .. } = unsafe { &*copies.add(at) };
            let [to, from] = [to, from].map(|side| {
                let lengths = [0, 1].map(|axis| side.lengths[axis].max(size[axis]));
                Side::of(UNIFIED_MEMORY, [0, side.address], [0; 3], lengths, size)
                    .filter(|_| side.kind == POINTER)
            });
            Self { to, from, size, is_fill: false }
        })
    }

    /// `CUgraphNodeParams`: a kind, and from its third word on a fill or, after two more, a copy.
    pub unsafe fn of_node(node: *const u64) -> Self {
        // SAFETY: the program gave such a node, or null.
        unsafe {
            match node.cast::<c_uint>().as_ref() {
                Some(1) => Self::of_3d(node.add(4).cast::<Copy3d>().as_ref()),
                Some(2) => Self::of_fill(node.add(2).cast::<MemsetNode>().as_ref()),
                _ => Self::NOTHING,
            }
        }
    }

    pub fn bytes(&self) -> usize {
        self.size.into_iter().fold(1, usize::saturating_mul)
    }

    /// From the start of a side's first row to the end of its last. The shape must not be empty.
    pub fn extent(&self, side: &Side) -> usize {
        offset([self.size[0], self.size[1] - 1, self.size[2] - 1], side.pitches)
    }

    pub fn sides(&self) -> impl Iterator<Item = Side> + use<> {
        [self.to, self.from].into_iter().flatten()
    }
}
