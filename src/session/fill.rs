//! Sets every element of a buffer or a view, without a kernel.

use super::stream::Stream;
use super::view_sides::DeviceView;
use crate::backend::{Direction, Op};
use crate::engine::command;
use crate::host::bytes::Bytes;
use crate::host::memcpy;
use crate::types::buffer::Span;
use crate::types::pitched::{Pitched, PitchedCopy};
use crate::{AsHandle, Buffer, Element, Result};
use std::mem::MaybeUninit;

/// How much of a pattern that no `memset` can write is uploaded before it is doubled on the device.
const SEED_BYTES: usize = 16 << 10;

impl Stream {
    /// Sets every element to `value`. Does not wait for the device.
    pub fn fill<T: Element>(&self, buffer: impl AsHandle<Buffer<T>>, value: T) -> Result<()> {
        let span = buffer.handle().span;
        with_bytes(value, |value| self.repeat(&span, &Pitched::flat(span.bytes), value))
    }

    /// Sets every element of a view to `value`, and leaves the bytes between its rows alone. Does not
    /// wait for the device.
    pub fn fill_view<T: Element>(&self, view: impl DeviceView<T>, value: T) -> Result<()> {
        let view = view.device();
        with_bytes(value, |value| self.repeat(&view.span, &view.shape.layout.simplified(), value))
    }

    /// Repeats `value`, whose size divides the width and the pitches, in the rows of the span.
    fn repeat(&self, span: &Span, layout: &Pitched, value: &[u8]) -> Result<()> {
        let engine = self.engine();
        let repeats = |&width: &usize| {
            span.misalignment(width) == 0
                && value.chunks(width).all(|part| Some(part) == value.get(..width))
        };
        if let Some(width) = [1, 2, 4].into_iter().find(repeats) {
            let pattern = u32::from_le_bytes(std::array::from_fn(|byte| value[byte % width]));
            if let Some(log) = &self.log {
                return log.fill(span, *layout, pattern, width);
            }
            // SAFETY: it writes in its use, which is aligned to `width`, and `width` divides the value.
            return unsafe {
                engine.submit(
                    self.place()?,
                    &mut command(|uses| {
                        let to = uses.buffer(span, true)?;
                        Ok((span.bytes > 0).then(|| Op::fill(to, layout, pattern, width)))
                    }),
                )
            };
        }
        let seed = value.repeat(layout.size[0].min(SEED_BYTES).div_ceil(value.len()));
        let doublings = doublings(layout, if span.bytes == 0 { 0 } else { seed.len() });
        if let Some(log) = &self.log {
            let first = span.part(0..seed.len().min(span.bytes));
            // SAFETY: the seed is no shorter than that.
            unsafe { self.upload_pageable(&first, &Bytes::of(&seed[..first.bytes])) }?;
            return doublings.into_iter().try_for_each(|(offset, copy)| {
                let [to, from] =
                    [offset, 0].map(|start| span.part(start..start + copy.to.extent()));
                log.copy_across(&to, &from, copy)
            });
        }
        let (mut claim, to) = engine.acquire(self.place()?, |uses| uses.buffer(span, true))?;
        if span.bytes == 0 {
            return claim.end();
        }
        claim.describe("copy", "fill", layout.len());
        // SAFETY: the seed fits in the first row, the rows are claimed, and each copy reads what is
        // before what it writes.
        unsafe {
            claim.queue(Op::Upload {
                to,
                from: seed.as_ptr(),
                bytes: seed.len(),
                pinned: false,
            })?;
            for (offset, copy) in doublings {
                claim.queue(Op::copy(to + offset as u64, to, &copy, Direction::Across))?;
            }
        }
        claim.end()
    }
}

/// The copies that spread the first `seed` bytes over all rows, each from the start to an offset. The
/// seed doubles until it is a row, the row until it is a plane, and so on.
fn doublings(layout: &Pitched, seed: usize) -> Vec<(usize, PitchedCopy)> {
    let (mut done, mut copies) = ([seed, 1, 1], vec![]);
    for (axis, len) in layout.size.into_iter().enumerate().filter(|_| seed > 0) {
        while done[axis] < len {
            let (mut corner, mut part) = ([0; 3], Pitched { size: done, ..*layout });
            corner[axis] = done[axis];
            part.size[axis] = done[axis].min(len - done[axis]);
            copies.push((layout.offset(corner), PitchedCopy::new(part, part)));
            done[axis] += part.size[axis];
        }
    }
    copies
}

/// Gives `work` the bytes of a value, whose padding counts as initialised.
fn with_bytes<T: Element, R>(value: T, work: impl FnOnce(&[u8]) -> R) -> R {
    let mut slot = MaybeUninit::new(value);
    let start = slot.as_mut_ptr().cast::<u8>();
    memcpy::freeze(start);
    // SAFETY: the slot has that many bytes, and they are frozen.
    work(unsafe { std::slice::from_raw_parts(start, size_of::<T>()) })
}
