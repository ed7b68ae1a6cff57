//! Rows with gaps between them, as either side of a pageable copy. They are staged packed.

use super::sides::{DeviceSide, Packed, Sink, Source};
use crate::Result;
use crate::backend::{Direction, Op};
use crate::host::memcpy::{self, Memcpy};
use crate::host::strided::Strided;
use crate::types::pitched::{Pitched, PitchedCopy};
use std::ops::Range;

pub(crate) struct DeviceRows {
    address: u64,
    layout: Pitched,
}

impl DeviceRows {
    pub fn new(address: u64, layout: Pitched) -> Self {
        Self { address, layout: layout.simplified() }
    }
}

impl DeviceSide for DeviceRows {
    fn bytes(&self) -> usize {
        self.layout.len()
    }

    fn row_bytes(&self) -> Option<usize> {
        (!self.layout.is_flat()).then_some(self.layout.size[0])
    }

    fn cut(
        &self,
        range: Range<usize>,
        host: Packed,
        queue: &mut dyn FnMut(Op<'_>) -> Result<()>,
    ) -> Result<()> {
        let first = range.start;
        self.layout.boxes(range).try_for_each(|(start, offset, rows)| {
            let (device, skipped) = (self.address + offset as u64, (start - first) as u64);
            let packed = Pitched::packed(rows.size);
            match host {
                Packed::From { start, pinned } => {
                    let (copy, up) = (PitchedCopy::new(rows, packed), Direction::Up { pinned });
                    queue(Op::copy(device, start as u64 + skipped, &copy, up))
                }
                Packed::To(start) => {
                    let copy = PitchedCopy::new(packed, rows);
                    queue(Op::copy(start as u64 + skipped, device, &copy, Direction::Down))
                }
            }
        })
    }
}

impl Source for Strided {
    fn flat(&self) -> Option<*const u8> {
        self.as_flat().map(<*mut u8>::cast_const)
    }

    unsafe fn fill(&self, range: Range<usize>, staged: *mut u8, copy: Memcpy) {
        // SAFETY: the caller's promise.
        unsafe { self.gather(range, staged, copy) }
    }
}

impl Sink for Strided {
    fn flat(&self) -> Option<*mut u8> {
        self.as_flat()
    }

    unsafe fn drain(&self, range: Range<usize>, staged: *const u8, copy: Memcpy) {
        // SAFETY: the caller's promise.
        unsafe { self.scatter(range, staged, copy) }
    }
}

/// Gives the sink what the rows have in a stretch of their extent, which is in host memory at `from`.
///
/// # Safety
/// The stretch is readable, and the sink is writable for as many bytes as the rows have.
pub(crate) unsafe fn drain_rows(
    layout: Pitched,
    stretch: Range<usize>,
    from: *const u8,
    sink: &dyn Sink,
) {
    if layout.is_empty() {
        return;
    }
    let packed = layout.len_before(stretch.start)..layout.len_before(stretch.end);
    for (start, offset, part) in layout.boxes(packed) {
        let width = part.size[0];
        for (start, row) in (start..).step_by(width).zip(part.rows()) {
            // SAFETY: the caller's promise; these bytes of the row are inside the stretch.
            unsafe {
                sink.drain(
                    start..start + width,
                    from.add(offset + row - stretch.start),
                    memcpy::cached,
                )
            };
        }
    }
}
