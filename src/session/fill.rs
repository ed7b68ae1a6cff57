//! Sets every element of a buffer, without a kernel.

use super::stream::Stream;
use crate::backend::Op;
use crate::engine::command;
use crate::host::bytes::{Blob, Bytes};
use crate::types::buffer::Span;
use crate::{AsHandle, Buffer, Element, Result};

/// How much of a pattern that no `memset` can write is uploaded before it is doubled on the device.
const SEED_BYTES: usize = 16 << 10;

impl Stream {
    /// Sets every element to `value`. Does not wait for the device.
    pub fn fill<T: Element>(&self, buffer: impl AsHandle<Buffer<T>>, value: T) -> Result<()> {
        let mut blob = Blob::default();
        blob.write(0, Bytes::of(&[value]));
        self.repeat(&buffer.handle().span, &blob.bytes_mut()[..size_of::<T>()])
    }

    /// Repeats `value`, whose size divides the span's.
    fn repeat(&self, span: &Span, value: &[u8]) -> Result<()> {
        let (engine, bytes) = (self.engine(), span.bytes);
        let repeats = |&width: &usize| {
            span.misalignment(width) == 0
                && value.chunks(width).all(|part| Some(part) == value.get(..width))
        };
        if let Some(width) = [1, 2, 4].into_iter().find(repeats) {
            let pattern = u32::from_le_bytes(std::array::from_fn(|byte| value[byte % width]));
            // SAFETY: it writes its use, which is aligned to `width`, and `width` divides its size.
            return unsafe {
                engine.submit(
                    self.place(),
                    &mut command(|uses| {
                        let to = uses.buffer(span, true)?;
                        Ok((bytes > 0).then_some(Op::Fill { to, bytes, pattern, width }))
                    }),
                )
            };
        }
        let (mut claim, to) = engine.acquire(self.place(), |uses| uses.buffer(span, true))?;
        let seed = value.repeat(bytes.min(SEED_BYTES).div_ceil(value.len()));
        let mut done = seed.len();
        // SAFETY: the range is claimed, and each copy reads what is before what it writes.
        unsafe {
            if done > 0 {
                claim.queue(Op::Upload { to, from: seed.as_ptr(), bytes: done, pinned: false })?;
            }
            while done < bytes {
                claim.queue(Op::Copy {
                    to: to + done as u64,
                    from: to,
                    bytes: done.min(bytes - done),
                })?;
                done *= 2;
            }
        }
        claim.end()
    }
}
