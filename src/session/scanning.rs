//! Finds the device addresses in host data that is being uploaded.
//!
//! Elements with a `DevicePtr` are searched in full. Bytes and 64-bit integers are searched only in a session
//! that has given out an address or pinned memory, and past their first 4 KiB only if that has one. What is not searched
//! counts as unknown, which costs a kernel that follows pointers there its overlap. So do bytes and integers with a
//! word that may be an address in disguise.

use super::stream::Stream;
use crate::Result;
use crate::host::memcpy;
use crate::host::strided::Strided;
use crate::transfer::sides::Source;
use crate::types::flow::{Holds, Uploaded};
use crate::types::handle::Span;
use crate::types::pitched::Pitched;
use crate::types::pointer::{LIKELY_ADDRESSES, may_hide_address};
use std::ops::Range;

const PIECE: usize = 4 << 10;

impl Stream {
    /// Each word that may be an address, with its offset. `None` unless all of the source was searched.
    ///
    /// # Safety
    /// The source has this many bytes.
    #[inline(always)]
    pub(super) unsafe fn find_addresses(
        &self,
        source: &dyn Source,
        bytes: usize,
        holding: Uploaded,
    ) -> Result<Option<Vec<(usize, u64)>>> {
        match holding {
            // SAFETY: the caller's promise.
            Uploaded::Elements(holds) if holds != Holds::Never && bytes >= 8 => unsafe {
                self.search(source, bytes, holds == Holds::Surely)
            },
            _ => Ok(None),
        }
    }

    /// # Safety
    /// As for `find_addresses`.
    unsafe fn search(
        &self,
        source: &dyn Source,
        bytes: usize,
        is_typed: bool,
    ) -> Result<Option<Vec<(usize, u64)>>> {
        let mut is_table = is_typed;
        let known = if is_table { [0..0, 0..0] } else { self.engine().known_addresses()? };
        let is_known = |word: &u64| known[0].contains(word) | known[1].contains(word);
        let (mut piece, mut found) =
            ([const { std::mem::MaybeUninit::<u64>::uninit() }; PIECE / 8], vec![]);
        if !is_table && known.iter().all(Range::is_empty) {
            return Ok(None);
        }
        for start in (0..bytes).step_by(PIECE) {
            let len = PIECE.min(bytes - start) / 8;
            // SAFETY: the caller's promise, and a source leaves no byte uninitialised.
            let words = unsafe {
                source.fill(start..start + 8 * len, piece.as_mut_ptr().cast(), memcpy::cached);
                std::slice::from_raw_parts(piece.as_ptr().cast::<u64>(), len)
            };
            is_table = is_table || words.iter().any(is_known);
            if !is_table {
                return Ok(None);
            }
            let is_address = |&(_, word): &(usize, u64)| {
                LIKELY_ADDRESSES.contains(&word)
                    || is_known(&word)
                    || !is_typed && may_hide_address(word)
            };
            found.extend((start..).step_by(8).zip(words.iter().copied()).filter(is_address));
        }
        Ok(Some(found))
    }

    /// Notes the addresses in rows of pinned memory whose copy has just been queued. Memory that the device
    /// may still be writing stays unknown.
    ///
    /// # Safety
    /// The host's rows start at `start`, and no other thread writes them.
    #[inline]
    pub(super) unsafe fn note_pinned_upload(
        &self,
        [to, from]: [&Span; 2],
        [device, host]: [Pitched; 2],
        start: *mut u8,
        holding: Uploaded,
    ) -> Result<()> {
        let is_plain = holding == Uploaded::Elements(Holds::Never) || self.recorder().is_some();
        if is_plain
            || !self
                .engine()
                .may_search_pinned(from, holding == Uploaded::Elements(Holds::Surely))?
        {
            return Ok(());
        }
        // SAFETY: the caller's promise, and no download into the rows is left.
        let found =
            unsafe { self.find_addresses(&Strided::pitched(start, &host), host.len(), holding) }?;
        found.map_or(Ok(()), |found| self.engine().note_upload(to, device.is_flat(), &found))
    }
}
