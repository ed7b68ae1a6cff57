//! Deep copies of arrays that already point into each other on the host, as C's do.
//!
//! The arrays lie in one block, the first at its start. Arrays that touch on the host also touch in the block
//! where they can, since a pointer between two may be the end of one or the start of the other. The block
//! ends with each array's offset and size, and its own address, by which a download recognises it.

use crate::engine::Tag;
use crate::host::bytes::{Blob, Bytes};
use crate::types::handle::ALIGNMENT;
use crate::types::limits::byte_size;
use crate::{Buffer, Error, Handle, Result, Stream};

/// Enough for vector loads.
const MIN_ALIGNMENT: usize = 16;

/// An array on the host.
#[derive(Debug, Clone, Copy)]
pub(crate) struct HostArray<'a> {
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
struct Position {
    host: u64,
    offset: usize,
    bytes: usize,
}

impl Position {
    fn end(&self) -> u64 {
        self.host.saturating_add(self.bytes as u64)
    }
}

/// Checks the arrays. Returns each one's place on the host, and their indices in the order of their
/// addresses.
fn on_the_host(arrays: &[HostArray<'_>]) -> Result<(Vec<Position>, Vec<usize>)> {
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
        places.push(Position {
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
fn lay_out(arrays: &[HostArray<'_>], places: &mut [Position], order: &[usize]) -> Result<usize> {
    let (before, from_first) =
        order.split_at(order.iter().position(|&index| index == 0).unwrap_or(0));
    let mut order = [from_first, before].concat();
    // An empty array must not come between two that touch.
    order.sort_by_key(|&index| index > 0 && places[index].bytes == 0);
    let hosts = places.to_vec();
    let align = |index: usize| 1 << (arrays[index].element_size | ALIGNMENT).trailing_zeros();
    let host_align =
        |index: usize| 1 << (hosts[index].host as usize | align(index)).trailing_zeros();
    let mut end = 0usize;
    for run in
        order.chunk_by(|&one, &next| hosts[one].end() == hosts[next].host && hosts[next].bytes > 0)
    {
        let widest: usize = run.iter().map(|&index| host_align(index)).max().unwrap_or(1);
        for &index in run {
            let place = &mut places[index];
            place.offset = if index == 0 || index != run[0] && end.is_multiple_of(host_align(index))
            {
                end
            } else {
                // A gap tells a pointer just past one array from one to the next. From this start, the
                // rest of the run is as well aligned as on the host.
                let step = align(index).max(widest).max(MIN_ALIGNMENT);
                (end + 1).next_multiple_of(step) + place.host as usize % widest
            };
            end = byte_size(place.offset + place.bytes, 1)?;
        }
    }
    Ok(end)
}

/// Where the arrays go, either way between the host and the block.
struct Moves(Vec<Move>);

struct Move {
    from: u64,
    bytes: u64,
    to: u64,
    array: usize,
}

/// Why a pointer can't follow the arrays.
enum Lost {
    Stray,
    /// The pointer is the end of one array and the start of another, and the two no longer touch.
    Between(usize, usize),
}

type Moved = std::result::Result<u64, Lost>;

impl Moves {
    /// `way` gives an array's old address and its new one.
    fn new(places: &[Position], way: impl Fn(&Position) -> [u64; 2]) -> Self {
        let one = |(array, place)| {
            let [from, to] = way(place);
            Move { from, bytes: place.bytes as u64, to, array }
        };
        let mut moves: Vec<_> = places.iter().enumerate().map(one).collect();
        moves.sort_by_key(|one| (one.from, one.bytes));
        Self(moves)
    }

    fn follow(&self, pointer: u64) -> Moved {
        let earlier = self.0[..self.0.partition_point(|one| one.from <= pointer)].iter().rev();
        let moved = |one: &Move| one.to + (pointer - one.from);
        let filled = earlier.clone().filter(|one| one.bytes > 0).take(2);
        let mut holders = filled.filter(|one| pointer - one.from <= one.bytes);
        match [holders.next(), holders.next()] {
            [Some(starts), Some(ends)] if moved(starts) != moved(ends) => {
                Err(Lost::Between(ends.array, starts.array))
            }
            [holder, _] => holder
                .or(earlier.take(1).find(|one| one.from == pointer))
                .map(moved)
                .ok_or(Lost::Stray),
        }
    }
}

/// Has `change` replace each pointer that is not null. It is also given the pointer's offset in the
/// block.
fn relocate(
    block: &mut [u8],
    arrays: &[HostArray<'_>],
    places: &[Position],
    mut change: impl FnMut(u64, usize) -> Result<Moved>,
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
            let refuse = |lost| {
                let why = match lost {
                    Lost::Stray => {
                        "leads into none of the arrays; list what it points to, or make it null"
                            .into()
                    }
                    Lost::Between(ends, starts) => format!(
                        "is both the end of array {ends} and the start of array {starts}, which don't touch in the \
                         copy; upload from where array {ends} has a spare element after it"
                    ),
                };
                let reason = format!(
                    "{pointer:#x}, at byte {field} of element {element} of array {index}, {why}"
                );
                Error::invalid("pointer", reason)
            };
            *slot = change(pointer, offset)?.map_err(refuse)?.to_ne_bytes();
        }
    }
    Ok(())
}

impl Stream {
    /// The buffer starts with the first array.
    ///
    /// # Safety
    /// The arrays must be readable, and no other thread may write them meanwhile.
    #[track_caller]
    pub(crate) unsafe fn upload_arrays(&self, arrays: &[HostArray<'_>]) -> Result<Buffer<u8>> {
        let (mut places, order) = on_the_host(arrays)?;
        let trailer = (lay_out(arrays, &mut places, &order)? + 1).next_multiple_of(8);
        let bytes = trailer + 16 * places.len() + 8;
        let mut block = Blob::zeroed(bytes)?;
        for place in places.iter().filter(|place| place.bytes > 0) {
            // SAFETY: the caller's promise.
            block.write(place.offset, unsafe {
                Bytes::from_raw(place.host as *const u8, place.bytes)
            });
        }
        let deep = Buffer::<u8>::from(self.allocate(bytes, Tag::of::<u8>())?);
        let base = self.address_of(&deep.owner.span())?;
        let moves = Moves::new(&places, |place| [place.host, base + place.offset as u64]);
        relocate(block.bytes_mut(), arrays, &places, |pointer, offset| {
            let moved = moves.follow(pointer);
            let Err(Lost::Stray) = moved else { return Ok(moved) };
            let Some(target) = self.buffer_at(pointer)? else { return Ok(moved) };
            self.link(&deep.owner.span().part(offset..offset + 8), &target).map(|()| Ok(pointer))
        })?;
        let words =
            places.iter().flat_map(|place| [place.offset, place.bytes]).chain([base as usize]);
        block.write(trailer, Bytes::of(&Vec::from_iter(words)));
        self.set_nested(&deep.owner.span(), None)?;
        self.write_noted(&deep.owner.span(), &block.bytes_mut()[..bytes])?;
        Ok(deep)
    }

    /// Copies what `upload_arrays` made into arrays of the same sizes, whose pointers then lead into those.
    /// After an error they are unchanged.
    ///
    /// # Safety
    /// The arrays must be writable, and no other thread may use them meanwhile.
    pub(crate) unsafe fn download_arrays(
        &self,
        deep: Handle<u8>,
        arrays: &[HostArray<'_>],
    ) -> Result<()> {
        let (mut places, bytes) = (on_the_host(arrays)?.0, deep.len());
        let mut block = Blob::zeroed(bytes)?;
        self.download_into(deep, &mut block.bytes_mut()[..bytes])?;
        let (base, words) = (self.address_of(&deep.span)?, 2 * places.len() + 1);
        let trailer =
            bytes.checked_sub(8 * words).and_then(|start| block.view::<usize>(start, words));
        let is_its = |trailer: &&[usize]| {
            let fits = |(pair, place): (&[usize], &Position)| {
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
        let moves = Moves::new(&places, |place| [base + place.offset as u64, place.host]);
        relocate(block.bytes_mut(), arrays, &places, |pointer, _| {
            let is_inside = pointer.wrapping_sub(base) <= bytes as u64;
            Ok(if is_inside { moves.follow(pointer) } else { Ok(pointer) })
        })?;
        for place in places.iter().filter(|place| place.bytes > 0) {
            let from = block.bytes_mut()[place.offset..].as_ptr();
            // SAFETY: the caller's promise; the block has the array's bytes there.
            unsafe { from.copy_to_nonoverlapping(place.host as *mut u8, place.bytes) };
        }
        Ok(())
    }
}
