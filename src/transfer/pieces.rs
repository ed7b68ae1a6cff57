//! A copy that one thread makes a piece at a time, in bounded memory.

use super::staging::{ChunkRequest, Staging};
use crate::Result;
use crate::host::io::Stop;
use crate::host::pages::{self, PAGE};
use std::ops::Range;

/// A piece in ordinary memory is copied again, so it should fit the cache.
const MAX_PAGEABLE: usize = 1 << 20;

/// Gives `copy` each range of the bytes with memory of that length, until it reports a stop within
/// one. The memory starts on a page, as `O_DIRECT` needs. It is a chunk if `staging` has one, and no
/// work may be queued on it afterwards. If `must_clear`, it holds only zeros and earlier ranges.
pub(super) fn in_pieces(
    staging: Option<&Staging>,
    bytes: usize,
    must_clear: bool,
    mut copy: impl FnMut(Range<usize>, &mut [u8]) -> Result<Option<Stop>>,
) -> Result<Option<Stop>> {
    let (mut start, mut pageable) = (0, Vec::<u8>::new());
    let mut borrowed = None;
    while start < bytes {
        let left = bytes - start;
        let request = ChunkRequest::one_chunk(left.min(MAX_PAGEABLE));
        if borrowed.is_none() {
            borrowed = staging.map_or(Ok(None), |staging| staging.borrow(request))?;
            // A reader is the user's code, and must not see what earlier copies left in the chunk.
            if let Some(chunk) = borrowed.as_ref().filter(|_| must_clear) {
                // SAFETY: nothing else uses the chunk while it is borrowed.
                unsafe { chunk.start(0).write_bytes(0, left.min(chunk.chunk_bytes())) };
            }
        }
        let piece = match &borrowed {
            // SAFETY: the chunk is initialised, and nothing else uses it while it is borrowed.
            Some(chunk) => unsafe {
                std::slice::from_raw_parts_mut(chunk.start(0), left.min(chunk.chunk_bytes()))
            },
            None => {
                let len = left.min(MAX_PAGEABLE);
                if pageable.is_empty() {
                    pageable = pages::reserve(len + PAGE)?;
                    pageable.resize(len + PAGE, 0);
                }
                let skipped = pageable.as_ptr().align_offset(PAGE);
                &mut pageable[skipped..][..len]
            }
        };
        let end = start + piece.len();
        if let Some(stop) = copy(start..end, piece)? {
            return Ok(Some(stop.after(start)));
        }
        start = end;
    }
    Ok(None)
}
