//! For bindings to other languages, where types are known only at run time, as sizes and offsets.
//! The C interface is built on this and on the rest of the public API.
//!
//! Everything here is in bytes: a `Rows<u8, u8>` may stand for rows of any element type under any
//! table, and its [`HostRows`](crate::HostRows) has offsets in bytes.

use crate::host::bytes::Bytes;
use crate::session::HostRef;
use crate::{
    Arena, Arg, Buffer, DevicePtr, Element, Handle, Integer, Result, RowLayout, Rows, Stream, View,
};

pub use crate::nested::HostArray;
pub use crate::session::{Recorder, Scope};
pub use crate::types::number::Number;

/// A handle as plain integers, which mean something only to [`from_bits`] in this process.
#[inline]
pub fn to_bits(buffer: Buffer<u8>) -> [u64; 6] {
    buffer.to_bits()
}

/// Undoes [`to_bits`]. Bits that are zeroed, uninitialised or damaged are an error.
///
/// # Safety
/// The bits must not be made to pass for a handle on purpose, which could expose the inside of an
/// [`Arena`].
#[inline]
pub unsafe fn from_bits(bits: [u64; 6]) -> Result<Buffer<u8>> {
    Buffer::from_bits(bits)
}

/// The handle that owns a buffer, for its first byte, and a slice from there to its end for any
/// other. An address in no live buffer is an [`Error::UnknownAddress`](crate::Error::UnknownAddress).
///
/// # Safety
/// If the address is in an [`Arena`], the handle must not be used to write.
pub unsafe fn buffer_at(stream: &Stream, pointer: DevicePtr<u8>) -> Result<Buffer<u8>> {
    stream.span_from(pointer.address()).map(|span| span.typed())
}

/// Whether the handle's allocation is alive in the stream's session.
pub fn is_live(stream: &Stream, handle: impl Handle) -> bool {
    stream.check_handle(&handle.span()).is_ok()
}

/// An argument that matches a pointer to any type or, for an arena, an arena of any type.
#[inline]
pub fn handle_arg(handle: impl Handle, read_only: bool) -> Arg<'static> {
    Arg::memory(&handle, read_only).erased()
}

/// An argument that matches a pointer as a buffer of such numbers does.
pub fn numbers_arg(buffer: Buffer<u8>, number: Number, read_only: bool) -> Arg<'static> {
    Arg::memory(&buffer, read_only).typed(number.pointer())
}

/// An argument that matches any parameter of its size. The session sees no pointers in it.
#[inline]
pub fn bytes_arg(bytes: &[u8]) -> Arg<'_> {
    Arg::bytes(Bytes::of(bytes))
}

/// A table whose entries have `entry_size` bytes and, at `pointer_offset`, a pointer to elements
/// of `element_size` bytes. `P` is `DevicePtr<u8>` or `HeapPtr<u8>`. It is checked when used.
pub fn row_layout<P>(
    element_size: usize,
    entry_size: usize,
    pointer_offset: usize,
) -> RowLayout<P, u8> {
    RowLayout::from_sizes(element_size, entry_size, pointer_offset)
}

/// Like [`RowLayout::length_field`], for an `I` at this offset.
pub fn length_field<I: Integer, P>(layout: RowLayout<P, u8>, offset: usize) -> RowLayout<P, u8> {
    layout.length_at::<I>(offset)
}

/// The same rows, without the type of their table.
pub fn erase_table<E: Element>(rows: Rows<u8, E>) -> Rows<u8, u8> {
    rows.retyped()
}

/// Like [`Stream::arena`], for elements of `element_size` bytes.
#[track_caller]
pub fn arena(
    stream: &Stream,
    element_size: usize,
    rows: usize,
    capacity: usize,
) -> Result<Arena<u8>> {
    stream.arena_of(element_size, rows, capacity)
}

/// Like [`Stream::size_query`], for elements of `element_size` bytes.
#[track_caller]
pub fn size_query(
    stream: &Stream,
    element_size: usize,
    rows: usize,
    launch: impl FnMut(Arena<u8>) -> Result<()>,
) -> Result<Rows<u8, u8>> {
    stream.size_query_of(element_size, rows, launch).map(erase_table)
}

/// Like [`Stream::upload_deep`], for arrays that point into each other on the host. The buffer starts
/// with the first of them.
///
/// # Safety
/// The arrays must be readable, and no other thread may write them meanwhile.
#[track_caller]
pub unsafe fn upload_deep(stream: &Stream, arrays: &[HostArray<'_>]) -> Result<Buffer<u8>> {
    // SAFETY: the caller's promise.
    unsafe { stream.upload_arrays(arrays) }
}

/// Copies what [`upload_deep`] made into arrays of the same sizes, whose pointers then lead into those.
/// After an error they are unchanged.
///
/// # Safety
/// The arrays must be writable, and no other thread may use them meanwhile.
pub unsafe fn download_deep(
    stream: &Stream,
    deep: Buffer<u8>,
    arrays: &[HostArray<'_>],
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { stream.download_arrays(deep, arrays) }
}

/// Like [`Stream::write_view`], from rows that start at `from` and have this pitch and plane pitch.
/// Unlike a slice, that makes no claim on the bytes between the rows.
///
/// # Safety
/// The rows must be readable, and no other thread may write them meanwhile.
pub unsafe fn write_view(
    stream: &Stream,
    to: View<Buffer<u8>>,
    from: *const u8,
    pitches: [usize; 2],
) -> Result<()> {
    let from = HostRef::raw(from.cast_mut(), to.size(), pitches)?;
    // SAFETY: the caller's promise.
    unsafe { stream.write_from(to, from) }
}

/// Like [`Stream::download_view_into`], to rows as [`write_view`] takes them.
///
/// # Safety
/// The rows must be writable, and no other thread may use them meanwhile.
pub unsafe fn download_view(
    stream: &Stream,
    from: View<Buffer<u8>>,
    to: *mut u8,
    pitches: [usize; 2],
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { stream.download_to(from, HostRef::raw(to, from.size(), pitches)?) }
}
