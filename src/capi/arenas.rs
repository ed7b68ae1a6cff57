//! Arenas, and size queries.

use super::arguments::{give, null, size};
use super::buffers::{ds_device_ptr, give_address};
use super::objects::{self, Id, Kind, Object};
use super::rows::{ds_rows, free, give_rows};
use super::sessions::ds_stream;
use super::status::{Failure, Outcome, boundary, ds_status};
use crate::{Arena, Error, Stream, untyped};
use std::ffi::{c_int, c_void};

/// Memory that hands rows to a kernel's threads. `devsession.cuh` is the kernel's side.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct ds_arena {
    /// Private.
    pub id: u64,
}

objects::id!(ds_arena: Arena((Arena<u8>, usize)), |self| self.id);

/// Allocates an arena for `rows` rows and `capacity` elements in all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_arena_alloc(
    stream: ds_stream,
    element_size: usize,
    rows: usize,
    capacity: usize,
    out: *mut ds_arena,
) -> ds_status {
    let make = || {
        let scope = stream.scope();
        let (stream, owner) = stream.with_session()?;
        let arena = untyped::arena(
            &stream,
            size("element_size", element_size)?,
            size("rows", rows)?,
            size("capacity", capacity)?,
        )?;
        let id =
            objects::insert_under(scope, Kind::Arena, owner, Object::Arena((arena, element_size)));
        Ok(ds_arena { id: id.inspect_err(|_| _ = stream.free(arena))? })
    };
    // SAFETY: the header's rule for pointers.
    unsafe { give(out, make) }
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
    let make = || {
        let (arena, element_size) = *arena.get()?;
        Ok(stream.get()?.scope(|stream| match stream.arena_rows(arena) {
            Err(Error::ArenaFull { needed, .. }) => Ok(needed),
            rows => Ok(rows?.values().len() / element_size),
        })?)
    };
    // SAFETY: the header's rule for pointers.
    unsafe { give(out, make) }
}

/// Launches kernels on an arena, whose handle is good until it returns. `counting` is 1 in the first pass
/// of a size query and 0 in the second. It returns 0, or else the status of its last call that
/// failed, which the query then returns. Any other value becomes `DS_ERROR_INVALID`.
pub type ds_pass =
    Option<unsafe extern "C" fn(context: *mut c_void, arena: ds_arena, counting: c_int) -> c_int>;

/// Calls `pass` twice, with `context`, and gives rows of exactly the size needed, whose table is a `T**`.
/// In the first pass the kernels' `take` notes each length and returns null, and in the second it
/// returns the row's final place. Blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_size_query(
    stream: ds_stream,
    element_size: usize,
    rows: usize,
    pass: ds_pass,
    context: *mut c_void,
    out: *mut ds_rows,
) -> ds_status {
    let query = |on: &Stream| {
        let (pass, (_, session)) = (pass.ok_or_else(|| null("pass"))?, stream.with_session()?);
        let run = |arena: Arena<u8>| -> Outcome {
            let id = objects::insert(Kind::Arena, session, Object::Arena((arena, element_size)))?;
            // SAFETY: the header's rule for pointers.
            let code = unsafe { pass(context, ds_arena { id }, arena.is_counting().into()) };
            drop(objects::remove(Kind::Arena, id));
            if code == 0 { Ok(()) } else { Err(Failure::returned("pass", code)) }
        };
        let (element_size, mut failure) = (size("element_size", element_size)?, None);
        let made = untyped::size_query(on, element_size, size("rows", rows)?, |arena| {
            run(arena).map_err(|failed| {
                failure = Some(failed);
                Error::invalid("pass", "it failed")
            })
        });
        failure.map_or_else(|| Ok((made?, element_size)), Err)
    };
    // SAFETY: the header's rule for pointers.
    unsafe { give_rows(stream, out, query) }
}

/// Frees an arena. The rows that were made from it stay.
#[unsafe(no_mangle)]
pub extern "C" fn ds_arena_free(stream: ds_stream, arena: ds_arena) -> ds_status {
    boundary(|| free(stream, arena))
}
