//! Deep copies of arrays that already point into each other on the host, as C's do.
//!
//! The arrays lie in one block in their own order, at places that follow from their sizes alone. So the
//! way back needs nothing but a list of arrays of the same sizes.

use crate::host::bytes::{Blob, Bytes};
use crate::types::buffer::ALIGNMENT;
use crate::types::limits::byte_size;
use crate::{Buffer, Error, Result, Stream};

/// Enough for vector loads.
const MIN_ALIGNMENT: usize = 16;

/// An array on the host, for [`upload_deep`](crate::untyped::upload_deep).
#[derive(Debug, Clone, Copy)]
pub struct HostArray<'a> {
    /// Its first element.
    pub start: *mut u8,
    /// The number of its elements.
    pub len: usize,
    /// The size of each.
    pub element_size: usize,
    /// The offset of each pointer in an element.
    pub pointers: &'a [usize],
}

/// Where an array is, on the host and in the block.
#[derive(Clone, Copy)]
struct Place {
    host: u64,
    offset: usize,
    bytes: usize,
}

/// Each array's place, and the block's size.
fn places(arrays: &[HostArray<'_>]) -> Result<(Vec<Place>, usize)> {
    let (mut places, mut end) = (vec![], 0usize);
    for (index, array) in arrays.iter().enumerate() {
        let size = array.element_size;
        let is_misplaced = |&&at: &&usize| at % 8 != 0 || size % 8 != 0 || at >= size;
        if let Some(at) = array.pointers.iter().find(is_misplaced) {
            let reason = format!(
                "array {index} can't have a pointer at byte {at} of elements of {size} bytes"
            );
            return Err(Error::invalid("pointer offset", reason));
        }
        // The gap tells a pointer just past one array from one to the next.
        let align = (size & size.wrapping_neg()).clamp(MIN_ALIGNMENT, ALIGNMENT);
        let (offset, bytes) =
            ((end + usize::from(index > 0)).next_multiple_of(align), byte_size(array.len, size)?);
        end = byte_size(offset + bytes, 1)?;
        places.push(Place { host: array.start as u64, offset, bytes });
    }
    Ok((places, end))
}

/// In the order of their addresses on the host.
fn apart(places: &[Place]) -> Result<Vec<Place>> {
    let mut sorted: Vec<_> =
        places.iter().copied().enumerate().filter(|(_, place)| place.host != 0).collect();
    sorted.sort_by_key(|(_, place)| (place.host, place.bytes));
    let mut filled = sorted.iter().filter(|(_, place)| place.bytes > 0).peekable();
    while let Some(((one, first), (other, next))) = filled.next().zip(filled.peek()) {
        if first.host + first.bytes as u64 > next.host {
            return Err(Error::invalid(
                "arrays",
                format!("{one} and {other} overlap; list their memory once"),
            ));
        }
    }
    Ok(sorted.into_iter().map(|(_, place)| place).collect())
}

/// Has `change` replace each pointer that is not null. It is also given the pointer's offset in the
/// block, and returns `None` for one that leads nowhere.
fn relocate(
    block: &mut [u8],
    arrays: &[HostArray<'_>],
    places: &[Place],
    mut change: impl FnMut(u64, usize) -> Result<Option<u64>>,
) -> Result<()> {
    for (index, (array, place)) in arrays.iter().zip(places).enumerate() {
        let fields: std::collections::BTreeSet<_> = array.pointers.iter().collect();
        for (field, element) in
            fields.into_iter().flat_map(|field| (0..array.len).map(move |at| (field, at)))
        {
            let offset = place.offset + element * array.element_size + field;
            let Some(slot) = block[offset..].first_chunk_mut().filter(|slot| **slot != [0; 8])
            else {
                continue;
            };
            let pointer = u64::from_ne_bytes(*slot);
            let stray = || {
                let reason = format!(
                    "{pointer:#x}, at byte {field} of element {element} of array {index}, leads into none of the \
                     arrays; list what it points to, or make it null"
                );
                Error::invalid("pointer", reason)
            };
            *slot = change(pointer, offset)?.ok_or_else(stray)?.to_ne_bytes();
        }
    }
    Ok(())
}

impl Stream {
    /// # Safety
    /// As for `untyped::upload_deep`.
    #[track_caller]
    pub(crate) unsafe fn upload_arrays(&self, arrays: &[HostArray<'_>]) -> Result<Buffer<u8>> {
        let (places, bytes) = places(arrays)?;
        let (by_host, mut block) = (apart(&places)?, Blob::zeroed(bytes)?);
        for place in places.iter().filter(|place| place.bytes > 0) {
            // SAFETY: the caller's promise.
            block.write(place.offset, unsafe {
                Bytes::from_raw(place.host as *const u8, place.bytes)
            });
        }
        let deep = self.alloc::<u8>(bytes)?;
        self.or_free(deep, || {
            let base = self.address_of(&deep.span)?;
            relocate(block.bytes_mut(), arrays, &places, |pointer, offset| {
                let earlier = &by_host[..by_host.partition_point(|place| place.host <= pointer)];
                // An empty array may lie inside another.
                let last_filled = earlier.iter().rposition(|place| place.bytes > 0).unwrap_or(0);
                let holds = |place: &&Place| pointer - place.host <= place.bytes as u64;
                if let Some(place) = earlier[last_filled..].iter().find(holds) {
                    return Ok(Some(base + place.offset as u64 + (pointer - place.host)));
                }
                let Some(target) = self.buffer_at(pointer)? else { return Ok(None) };
                self.link(&deep.span.part(offset..offset + 8), &target).map(|()| Some(pointer))
            })?;
            self.set_nested(&deep.span)?;
            self.write(deep, &block.bytes_mut()[..bytes])
        })
    }

    /// # Safety
    /// As for `untyped::download_deep`.
    pub(crate) unsafe fn download_arrays(
        &self,
        deep: Buffer<u8>,
        arrays: &[HostArray<'_>],
    ) -> Result<()> {
        let (places, bytes) = places(arrays)?;
        apart(&places)?;
        self.match_len(deep, "a deep copy of those arrays", bytes)?;
        let mut block = Blob::zeroed(bytes)?;
        self.download_into(deep, &mut block.bytes_mut()[..bytes])?;
        let base = self.address_of(&deep.span)?;
        relocate(block.bytes_mut(), arrays, &places, |pointer, _| {
            let offset = pointer.wrapping_sub(base) as usize;
            if offset > bytes {
                return Ok(Some(pointer));
            }
            let place = places[..places.partition_point(|place| place.offset <= offset)].last();
            let holder = place.filter(|place| offset - place.offset <= place.bytes);
            Ok(holder.map(|place| place.host + (offset - place.offset) as u64))
        })?;
        for place in places.iter().filter(|place| place.bytes > 0) {
            let from = block.bytes_mut()[place.offset..].as_ptr();
            // SAFETY: the caller's promise; the block has the array's bytes there.
            unsafe { from.copy_to_nonoverlapping(place.host as *mut u8, place.bytes) };
        }
        Ok(())
    }
}
