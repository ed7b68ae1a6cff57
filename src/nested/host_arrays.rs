//! Deep copies of arrays that already point into each other on the host, as C's do.
//!
//! The arrays lie in one block, the first at its start. Those that touch on the host touch there too, since
//! a pointer between two may be the end of one or the start of the other. The block ends with each array's
//! offset and size, and its own address, by which the way back knows it.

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

impl Place {
    fn end(&self) -> u64 {
        self.host.saturating_add(self.bytes as u64)
    }
}

/// Each array's place on the host, and the indices of those that have one, in the order of their addresses.
fn on_the_host(arrays: &[HostArray<'_>]) -> Result<(Vec<Place>, Vec<usize>)> {
    let mut places = vec![];
    for (index, array) in arrays.iter().enumerate() {
        let size = array.element_size;
        let is_misplaced = |&&at: &&usize| at % 8 != 0 || size % 8 != 0 || at >= size;
        if let Some(at) = array.pointers.iter().find(is_misplaced) {
            let reason = format!(
                "array {index} can't have a pointer at byte {at} of elements of {size} bytes"
            );
            return Err(Error::invalid("pointer offset", reason));
        }
        places.push(Place {
            host: array.start as u64,
            offset: 0,
            bytes: byte_size(array.len, size)?,
        });
    }
    let mut order: Vec<_> = (0..places.len()).collect();
    order.sort_by_key(|&index| (places[index].host, places[index].bytes));
    let filled: Vec<_> = order.iter().filter(|&&index| places[index].bytes > 0).collect();
    if let Some([one, other]) =
        filled.windows(2).find(|pair| places[*pair[0]].end() > places[*pair[1]].host)
    {
        return Err(Error::invalid(
            "arrays",
            format!("{one} and {other} overlap; list their memory once"),
        ));
    }
    Ok((places, order))
}

/// Gives each array its offset, and returns where the last ends.
fn lay_out(arrays: &[HostArray<'_>], places: &mut [Place], order: &[usize]) -> Result<usize> {
    let (before, from_first) =
        order.split_at(order.iter().position(|&index| index == 0).unwrap_or(0));
    let (mut end, mut last) = (0usize, None::<Place>);
    for &index in from_first.iter().chain(before) {
        let (place, size) = (&mut places[index], arrays[index].element_size);
        let align = 1 << (size | ALIGNMENT).trailing_zeros();
        let host_align = 1 << (place.host | align as u64).trailing_zeros();
        let touches = last.is_none_or(|last| last.end() == place.host && end % host_align == 0);
        // A gap tells a pointer just past one array from one to the next.
        place.offset =
            if touches { end } else { (end + 1).next_multiple_of(align.max(MIN_ALIGNMENT)) };
        end = byte_size(place.offset + place.bytes, 1)?;
        last = Some(*place);
    }
    Ok(end)
}

/// The offset of what a pointer of the host's leads to. `by_host` is in the order of addresses.
fn offset_of(pointer: u64, by_host: &[Place]) -> Result<Option<usize>> {
    let earlier = by_host[..by_host.partition_point(|place| place.host <= pointer)].iter().rev();
    let offset = |place: &Place| place.offset + (pointer - place.host) as usize;
    let mut filled = earlier
        .clone()
        .filter(|place| place.bytes > 0)
        .take(2)
        .filter(|place| pointer <= place.end());
    match [filled.next().map(offset), filled.next().map(offset)] {
        [Some(one), Some(other)] if one != other => {
            let reason = format!(
                "{pointer:#x} is the end of one array and the start of another, which can't touch on the device; \
                 give the first array memory of its own"
            );
            Err(Error::invalid("pointer", reason))
        }
        [found, _] => Ok(found.or(earlier.take(1).find(|place| place.host == pointer).map(offset))),
    }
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
        let (mut places, order) = on_the_host(arrays)?;
        let trailer = (lay_out(arrays, &mut places, &order)? + 1).next_multiple_of(8);
        let bytes = trailer + 16 * places.len() + 8;
        let (by_host, mut block) =
            (Vec::from_iter(order.iter().map(|&index| places[index])), Blob::zeroed(bytes)?);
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
                if let Some(found) = offset_of(pointer, &by_host)? {
                    return Ok(Some(base + found as u64));
                }
                let Some(target) = self.buffer_at(pointer)? else { return Ok(None) };
                self.link(&deep.span.part(offset..offset + 8), &target).map(|()| Some(pointer))
            })?;
            let words =
                places.iter().flat_map(|place| [place.offset, place.bytes]).chain([base as usize]);
            block.write(trailer, Bytes::of(&Vec::from_iter(words)));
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
        let (mut places, bytes) = (on_the_host(arrays)?.0, deep.len());
        let mut block = Blob::zeroed(bytes)?;
        self.download_into(deep, &mut block.bytes_mut()[..bytes])?;
        let (base, words) = (self.address_of(&deep.span)?, 2 * places.len() + 1);
        let trailer =
            bytes.checked_sub(8 * words).and_then(|start| block.view::<usize>(start, words));
        let is_its = |trailer: &&[usize]| {
            let fits = |(pair, place): (&[usize], &Place)| {
                pair[1] == place.bytes && pair[0].saturating_add(pair[1]) < bytes - 8 * words
            };
            let starts_it = places.is_empty() || trailer[0] == 0;
            trailer[words - 1] == base as usize
                && starts_it
                && trailer.chunks(2).zip(&places).all(fits)
        };
        let Some(trailer) = trailer.filter(is_its) else {
            let reason = "the buffer was not made from as many arrays of these sizes, or is a copy of one that was";
            return Err(Error::invalid("deep copy", reason));
        };
        places.iter_mut().zip(trailer.chunks(2)).for_each(|(place, pair)| place.offset = pair[0]);
        let mut by_offset = places.clone();
        by_offset.sort_by_key(|place| (place.offset, place.bytes));
        relocate(block.bytes_mut(), arrays, &places, |pointer, _| {
            let offset = pointer.wrapping_sub(base) as usize;
            if offset > bytes {
                return Ok(Some(pointer));
            }
            let place =
                by_offset[..by_offset.partition_point(|place| place.offset <= offset)].last();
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
