//! How C describes a table of its own structs.

use super::arguments::{Growing, bad_enum, size};
use super::buffers::ds_buffer;
use super::status::{Failure, Outcome, ds_status};
use super::types::*;
use crate::{HeapPtr, RowLayout};

/// The entries have no length.
pub const DS_LENGTH_NONE: u32 = 0;
/// Each entry has its length at `length_offset`.
pub const DS_LENGTH_FIELD: u32 = 1;
/// For `ds_collect`: every row has `constant_length` elements.
pub const DS_LENGTH_CONSTANT: u32 = 2;
/// For `ds_collect`: `lengths` holds one for each row.
pub const DS_LENGTH_BUFFER: u32 = 3;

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
    /// The type of the length field, or of `lengths`: `DS_INT32` or another integer.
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
    pub(super) fn in_entries<P>(&self) -> Outcome<RowLayout<P, u8>> {
        let entry_size =
            if self.entry_size == 0 { 8 } else { size("entry_size", self.entry_size)? };
        let layout = RowLayout::from_sizes(
            size("element_size", self.element_size)?,
            entry_size,
            size("pointer_offset", self.pointer_offset)?,
        );
        match self.length_source {
            DS_LENGTH_NONE => Ok(layout),
            DS_LENGTH_FIELD => Ok(with_integer!(self.length_type, |I| layout
                .length_at::<I>(size("length_offset", self.length_offset)?))),
            DS_LENGTH_CONSTANT | DS_LENGTH_BUFFER => Err(Failure::new(
                ds_status::DS_ERROR_INVALID,
                "that `length_source` is only for `ds_collect`",
            )),
            other => Err(bad_enum("length_source", other)),
        }
    }

    pub(super) fn on_the_heap(&self) -> Outcome<RowLayout<HeapPtr<u8>, u8>> {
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
