//! A range of a file to the device. Every thread reads its shares straight into the ring.

use super::pageable::{SCATTERED_WORTH, Transfer, queue};
use super::pieces::in_pieces;
use super::relay::Relay;
use super::sides::{DeviceSide, Packed};
use crate::Result;
use crate::engine::Claim;
use crate::host::io::{self, FileAt, Stop};
use std::fs::File;
use std::ops::Range;

/// The system writes through a core's own cache, where the link reads slowly. So the ring is long
/// enough for a unit to have left that cache when its turn comes.
const CHUNKS: usize = 6;

impl Transfer {
    /// Copies the file's bytes from `offset` on, and ends the claim. After a stop, the bytes before
    /// it have been copied, and no others.
    ///
    /// # Safety
    /// The claim writes the device's side.
    pub unsafe fn read_file(
        &self,
        claim: &mut Claim<'_>,
        device: &DeviceSide,
        file: &File,
        offset: u64,
    ) -> Result<Option<Stop>> {
        if device.bytes() == 0 {
            return claim.end().map(|()| None);
        }
        let read = |start: usize, place: &mut [u8]| {
            io::read_all(&mut FileAt { file, offset: offset + start as u64 }, place).err()
        };
        claim.wait()?;
        let worth = device.bytes().saturating_mul(SCATTERED_WORTH);
        let stop = match Relay::up(&self.staging, device, worth, CHUNKS)? {
            Some(relay) => {
                let mover = |range: Range<usize>, staged| {
                    // SAFETY: a mover has initialised memory for its range to itself.
                    let place = unsafe { std::slice::from_raw_parts_mut(staged, range.len()) };
                    read(range.start, place).map(|stop| stop.after(range.start))
                };
                // SAFETY: the caller's promise, and the wait above.
                unsafe { relay.run(None, false, &mover) }
            }
            None => in_pieces(None, device.bytes(), false, |range, piece| {
                let stop = read(range.start, piece);
                let end = stop.as_ref().map_or(range.end, |stop| range.start + stop.at);
                if end > range.start {
                    let packed = Packed::From { start: piece.as_ptr(), pinned: false };
                    // SAFETY: the caller's promise; the backend is done with the piece on return.
                    unsafe { queue(claim, device, range.start..end, packed) }?;
                }
                Ok(stop)
            }),
        }?;
        claim.end().map(|()| stop)
    }
}
