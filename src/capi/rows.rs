//! Rows, what kernels allocated, and arenas.

use super::arguments::{Growing, array, bad_enum, output, size};
use super::buffers::{ds_buffer, ds_device_ptr, give_address, give_buffer};
use super::objects::{self, Id, Kind, Object};
use super::sessions::ds_stream;
use super::status::{Failure, Outcome, boundary, ds_status};
use crate::{Arena, Error, Handle, HeapPtr, RowLayout, Rows, Stream, untyped};
use std::ffi::c_void;

/// Rows of different lengths and a table with an entry for each, in one allocation.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct ds_rows {
    /// Private.
    pub id: u64,
}

/// Memory that hands rows to a kernel's threads. `devsession.cuh` is the kernel's side.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct ds_arena {
    /// Private.
    pub id: u64,
}

/// Rows on the host, in memory of the library's until `ds_host_rows_free`.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct ds_host_rows {
    /// Private.
    pub id: u64,
    /// The number of rows.
    pub count: usize,
    /// All elements, in row order.
    pub values: *const c_void,
    /// Row `i` is the elements from `offsets[i]` up to `offsets[i + 1]`.
    pub offsets: *const usize,
}

/// The entries have no length.
pub const DS_LENGTH_NONE: u32 = 0;
/// Each entry has its length at `length_offset`.
pub const DS_LENGTH_FIELD: u32 = 1;
/// For `ds_collect`: every row has `constant_length` elements.
pub const DS_LENGTH_CONSTANT: u32 = 2;
/// For `ds_collect`: `lengths` holds one for each row.
pub const DS_LENGTH_BUFFER: u32 = 3;

/// `int`.
pub const DS_INT32: u32 = 0;
/// `unsigned`.
pub const DS_UINT32: u32 = 1;
/// `long long`.
pub const DS_INT64: u32 = 2;
/// `size_t`.
pub const DS_UINT64: u32 = 3;
/// `short`.
pub const DS_INT16: u32 = 4;
/// `unsigned short`.
pub const DS_UINT16: u32 = 5;
/// `signed char`.
pub const DS_INT8: u32 = 6;
/// `unsigned char`.
pub const DS_UINT8: u32 = 7;

/// Describes a table of rows. With only the first two fields set, it is a `T**`.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct ds_row_layout {
    /// `sizeof(ds_row_layout)`.
    pub struct_size: usize,
    /// The size of one element of a row.
    pub element_size: usize,
    /// The size of the caller's struct, or 0 for a bare pointer.
    pub entry_size: usize,
    /// Where the row's pointer is in the struct.
    pub pointer_offset: usize,
    /// A `DS_LENGTH_` constant.
    pub length_source: u32,
    /// The type of the length field, or of `lengths`: `DS_INT32` or one of those after it.
    pub length_type: u32,
    /// Where the row's length is in the struct.
    pub length_offset: usize,
    /// For `DS_LENGTH_CONSTANT`.
    pub constant_length: usize,
    /// For `DS_LENGTH_BUFFER`.
    pub lengths: ds_buffer,
}

// SAFETY: it holds only integers.
unsafe impl Growing for ds_row_layout {
    const FIRST_SIZE: usize = 104;
}

/// Evaluates `$body` with `$integer` as the type that a constant names.
macro_rules! with_integer {
    ($constant:expr, |$integer:ident| $body:expr) => {
        with_integer!($constant, $integer, $body, DS_INT32 i32 DS_UINT32 u32 DS_INT64 i64 DS_UINT64 u64 DS_INT16 i16 DS_UINT16 u16 DS_INT8 i8 DS_UINT8 u8)
    };
    ($constant:expr, $integer:ident, $body:expr, $($name:ident $type:ty)*) => {
        match $constant {
            $($name => {
                type $integer = $type;
                $body
            })*
            other => return Err(bad_enum("length_type", other)),
        }
    };
}

impl ds_row_layout {
    fn in_entries<P>(&self) -> Outcome<RowLayout<P, u8>> {
        let entry_size =
            if self.entry_size == 0 { 8 } else { size("entry_size", self.entry_size)? };
        let layout = untyped::row_layout(
            size("element_size", self.element_size)?,
            entry_size,
            size("pointer_offset", self.pointer_offset)?,
        );
        match self.length_source {
            DS_LENGTH_NONE => Ok(layout),
            DS_LENGTH_FIELD => {
                Ok(with_integer!(self.length_type, |I| untyped::length_field::<I, P>(
                    layout,
                    size("length_offset", self.length_offset)?
                )))
            }
            DS_LENGTH_CONSTANT | DS_LENGTH_BUFFER => Err(Failure::new(
                ds_status::DS_ERROR_INVALID,
                "that `length_source` is only for `ds_collect`",
            )),
            other => Err(bad_enum("length_source", other)),
        }
    }

    fn on_the_heap(&self) -> Outcome<RowLayout<HeapPtr<u8>, u8>> {
        let bare = || Self { length_source: DS_LENGTH_NONE, ..*self }.in_entries::<HeapPtr<u8>>();
        match self.length_source {
            DS_LENGTH_CONSTANT => {
                Ok(bare()?.constant_length(size("constant_length", self.constant_length)?))
            }
            DS_LENGTH_BUFFER => Ok(with_integer!(self.length_type, |I| bare()?
                .lengths(self.lengths.get()?.cast::<I>()?))),
            _ => self.in_entries(),
        }
    }
}

objects::id!(ds_rows: Rows((Rows<u8, u8>, usize)), |self| self.id);
objects::id!(ds_arena: Arena((Arena<u8>, usize)), |self| self.id);

/// Writes the rows that `make` gives, with the size of their elements, to `out`.
///
/// # Safety
/// `out` is null or writable.
unsafe fn give_rows(
    stream: ds_stream,
    out: *mut ds_rows,
    make: impl FnOnce(&Stream) -> Outcome<(Rows<u8, u8>, usize)>,
) -> ds_status {
    boundary(|| {
        // SAFETY: the caller's promise.
        let (out, (stream, owner)) = (unsafe { output(out) }?, stream.with_session()?);
        let (rows, element_size) = make(&stream)?;
        let id = objects::insert(Kind::Rows, owner, Object::Rows((rows, element_size)));
        out.write(ds_rows { id: id.inspect_err(|_| _ = stream.free(rows))? });
        Ok(())
    })
}

/// Frees an allocation, and forgets its id unless the session refused.
fn free<H: Handle + 'static>(stream: ds_stream, handle: impl Id<Part = (H, usize)>) -> Outcome {
    let (kind, id) = handle.kind_and_id();
    let freed = stream.get_with(handle).map(|(stream, held)| stream.free(held.0))?;
    if let Ok(()) | Err(Error::Overrun { .. }) = freed {
        objects::remove(kind, id)?;
    }
    Ok(freed?)
}

/// Copies `count` rows to the device: row `i` is `lengths[i]` elements at `rows[i]`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_rows_upload(
    stream: ds_stream,
    layout: *const ds_row_layout,
    rows: *const *const c_void,
    lengths: *const usize,
    count: usize,
    out: *mut ds_rows,
) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe {
        give_rows(stream, out, |stream| {
            let layout = ds_row_layout::read("layout", layout)?;
            let (table, pairs) = (
                layout.in_entries()?,
                (*array("rows", rows, count)?).iter().zip(&*array("lengths", lengths, count)?),
            );
            let slices = pairs.map(|(row, &len)| {
                let bytes = size("a length", len)?
                    .saturating_mul(layout.element_size)
                    .min(isize::MAX as usize);
                Ok(&*array("a row", row.cast::<u8>(), bytes)?)
            });
            Ok((
                stream.upload_rows_as(&slices.collect::<Outcome<Vec<_>>>()?, table)?,
                layout.element_size,
            ))
        })
    }
}

/// Allocates `count` rows of these lengths, with unspecified elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_rows_alloc(
    stream: ds_stream,
    layout: *const ds_row_layout,
    lengths: *const usize,
    count: usize,
    out: *mut ds_rows,
) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe {
        give_rows(stream, out, |stream| {
            let (layout, lengths) =
                (ds_row_layout::read("layout", layout)?, &*array("lengths", lengths, count)?);
            lengths.iter().try_for_each(|&len| size("a length", len).map(drop))?;
            Ok((stream.alloc_rows_as(lengths, layout.in_entries()?)?, layout.element_size))
        })
    }
}

/// The table, to pass to `ds_expose` for a launch of the caller's own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_rows_table(rows: ds_rows, out: *mut ds_buffer) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe { give_buffer(out, || Ok(rows.get()?.0.table())) }
}

/// All elements, end to end, in the order in which the rows were made.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_rows_values(rows: ds_rows, out: *mut ds_buffer) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe { give_buffer(out, || Ok(rows.get()?.0.values())) }
}

/// A `uint64_t` for each row, the index of its first element, and then their total.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_rows_offsets(rows: ds_rows, out: *mut ds_buffer) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe { give_buffer(out, || Ok(rows.get()?.0.offsets().cast()?)) }
}

/// One row, as the table has it now. Blocks to read the table.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_rows_row(
    stream: ds_stream,
    rows: ds_rows,
    row: usize,
    out: *mut ds_buffer,
) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe { give_buffer(out, || Ok(stream.get()?.row(rows.get()?.0, size("row", row)?)?)) }
}

/// Copies rows to the host, as their table has them now: a kernel may have permuted its pointers or
/// shortened its lengths. Blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_rows_download(
    stream: ds_stream,
    rows: ds_rows,
    out: *mut ds_host_rows,
) -> ds_status {
    boundary(|| {
        // SAFETY: the header's rule for pointers.
        let (out, (rows, element_size)) = (unsafe { output(out) }?, *rows.get()?);
        let host = stream.get()?.download_rows(rows)?;
        let ends: Vec<_> = host.offsets().iter().map(|bytes| bytes / element_size).collect();
        let (count, values, offsets) = (host.len(), host.values().as_ptr().cast(), ends.as_ptr());
        out.write(ds_host_rows {
            id: objects::insert(Kind::HostRows, 0, Object::HostRows(host, ends))?,
            count,
            values,
            offsets,
        });
        Ok(())
    })
}

/// Releases what `ds_rows_download` gave.
#[unsafe(no_mangle)]
pub extern "C" fn ds_host_rows_free(rows: ds_host_rows) -> ds_status {
    boundary(|| objects::remove(Kind::HostRows, rows.id).map(drop))
}

/// Frees the rows and their table.
#[unsafe(no_mangle)]
pub extern "C" fn ds_rows_free(stream: ds_stream, rows: ds_rows) -> ds_status {
    boundary(|| free(stream, rows))
}

/// Gathers the rows that kernels allocated with `malloc`, from a table of the caller's structs, and
/// frees them. Each pointer must be null or the result of a `malloc` of its own, and is replaced by
/// a marker, so that collecting again is an error. The new rows' table is a `T**`. Blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_collect(
    stream: ds_stream,
    table: ds_buffer,
    layout: *const ds_row_layout,
    out: *mut ds_rows,
) -> ds_status {
    // SAFETY: the header's rule for pointers, and the caller's promise.
    unsafe {
        give_rows(stream, out, |stream| {
            let layout = ds_row_layout::read("layout", layout)?;
            Ok((
                untyped::erase_table(stream.collect_rows(table.get()?, layout.on_the_heap()?)?),
                layout.element_size,
            ))
        })
    }
}

/// Allocates an arena for `rows` rows and `capacity` elements in all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_arena_alloc(
    stream: ds_stream,
    element_size: usize,
    rows: usize,
    capacity: usize,
    out: *mut ds_arena,
) -> ds_status {
    boundary(|| {
        // SAFETY: the header's rule for pointers.
        let (out, (stream, owner)) = (unsafe { output(out) }?, stream.with_session()?);
        let arena = untyped::arena(
            &stream,
            size("element_size", element_size)?,
            size("rows", rows)?,
            size("capacity", capacity)?,
        )?;
        let id = objects::insert(Kind::Arena, owner, Object::Arena((arena, element_size)));
        out.write(ds_arena { id: id.inspect_err(|_| _ = stream.free(arena))? });
        Ok(())
    })
}

/// Like `ds_expose`. `devsession::Arena<T>::at(out->address)` is the kernel's argument.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_arena_expose(
    stream: ds_stream,
    arena: ds_arena,
    out: *mut ds_device_ptr,
) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe { give_address(out, || Ok(stream.get()?.expose(arena.get()?.0)?)) }
}

/// Copies what kernels took from the arena into new rows, in row order, whose table is a `T**`.
/// Fails with `DS_ERROR_ARENA_FULL` if they asked for more than it holds. Blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_arena_rows(
    stream: ds_stream,
    arena: ds_arena,
    out: *mut ds_rows,
) -> ds_status {
    let rows = |stream: &Stream| {
        let (arena, element_size) = *arena.get()?;
        Ok((untyped::erase_table(stream.arena_rows(arena)?), element_size))
    };
    // SAFETY: the header's rule for pointers.
    unsafe { give_rows(stream, out, rows) }
}

/// The number of elements that kernels asked for: the capacity with which to run them again. Blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_arena_needed(
    stream: ds_stream,
    arena: ds_arena,
    out: *mut usize,
) -> ds_status {
    boundary(|| {
        // SAFETY: the header's rule for pointers.
        let (out, (arena, element_size)) = (unsafe { output(out) }?, *arena.get()?);
        out.write(stream.get()?.scope(|stream| match stream.arena_rows(arena) {
            Err(Error::ArenaFull { needed, .. }) => Ok(needed),
            rows => Ok(rows?.values().len() / element_size),
        })?);
        Ok(())
    })
}

/// Frees an arena. The rows that were made from it stay.
#[unsafe(no_mangle)]
pub extern "C" fn ds_arena_free(stream: ds_stream, arena: ds_arena) -> ds_status {
    boundary(|| free(stream, arena))
}
