//! Scopes. The session frees a scope's memory, and this releases the ids of its rows and arenas.

use super::arenas::ds_arena;
use super::arguments::give;
use super::buffers::ds_buffer;
use super::objects::{self, Held, Id, Kind, Object};
use super::rows::ds_rows;
use super::sessions::ds_stream;
use super::status::{Failure, Outcome, boundary, ds_status};
use crate::untyped::{self, Scope};
use crate::{Handle, Stream};

/// The id of a `ds_stream` that is a scope.
#[derive(Clone, Copy)]
struct ScopeId(u64);

objects::id!(ScopeId: Scope(Scope), |self| self.0);

fn open(scope: ds_stream) -> Outcome<Held<ScopeId>> {
    if Kind::Scope.is_of(scope.id) {
        return ScopeId(scope.id).get();
    }
    drop(scope.get()?);
    let message = "the stream is no scope; pass the one that `ds_scope_begin` gave";
    Err(Failure::new(ds_status::DS_ERROR_INVALID, message))
}

/// Releases the id of rows or an arena whose memory is gone.
fn release_if_freed<H: Handle + 'static>(stream: &Stream, handle: impl Id<Part = (H, usize)>) {
    if handle.get().is_ok_and(|held| !untyped::is_live(stream, held.0)) {
        let (kind, id) = handle.kind_and_id();
        // Another thread may have got there first.
        drop(objects::remove(kind, id));
    }
}

/// Gives another handle to the same stream. The buffers, rows and arenas that are made through it
/// belong to the scope, and `ds_scope_end` frees them. A scope that is begun on a scope is inside it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_scope_begin(stream: ds_stream, out: *mut ds_stream) -> ds_status {
    let make = || {
        let (outer, session) = stream.with_session()?;
        let scope = Object::Scope(Scope::begin(&outer)?);
        Ok(ds_stream { id: objects::insert_under(Some(stream.id), Kind::Scope, session, scope)? })
    };
    // SAFETY: the header's rule for pointers.
    unsafe { give(out, make) }
}

/// Lets a buffer outlive the scope: it now belongs to the outer scope, if there is one. A slice
/// keeps all of its buffer or rows. One that is not the scope's stays as it is.
#[unsafe(no_mangle)]
pub extern "C" fn ds_scope_keep(scope: ds_stream, buffer: ds_buffer) -> ds_status {
    boundary(|| Ok(open(scope)?.keep(buffer.get()?)?))
}

/// Like `ds_scope_keep`, for rows.
#[unsafe(no_mangle)]
pub extern "C" fn ds_scope_keep_rows(scope: ds_stream, rows: ds_rows) -> ds_status {
    boundary(|| Ok(open(scope)?.keep(rows.get()?.0)?))
}

/// Like `ds_scope_keep`, for an arena.
#[unsafe(no_mangle)]
pub extern "C" fn ds_scope_keep_arena(scope: ds_stream, arena: ds_arena) -> ds_status {
    boundary(|| Ok(open(scope)?.keep(arena.get()?.0)?))
}

/// Frees what still belongs to the scope, as `ds_free` does, and releases its handle. It is refused
/// while a scope inside it is open; otherwise the scope ends even if this reports a failure.
/// Closing the session ends its scopes too.
#[unsafe(no_mangle)]
pub extern "C" fn ds_scope_end(scope: ds_stream) -> ds_status {
    boundary(|| {
        drop(open(scope)?);
        end_scope(scope, |object| {
            let Object::Scope(ending) = object else { unreachable!() };
            Ok(ending.end()?)
        })
    })
}

/// Releases the id of a scope or a recorder, and has `end` end it.
pub(super) fn end_scope<R>(scope: ds_stream, end: impl FnOnce(Object) -> Outcome<R>) -> Outcome<R> {
    objects::check_no_open_scope(scope.id)?;
    let outer = objects::parent(scope.id).map(|id| ds_stream { id });
    let ended = end(objects::remove(scope.kind_and_id().0, scope.id)?);
    // If the outer stream is gone, the ids go with the session.
    if let Some(Ok(stream)) = outer.map(Id::get) {
        for id in objects::children(scope.id) {
            match Kind::Rows.is_of(id) {
                true => release_if_freed(&stream, ds_rows { id }),
                false => release_if_freed(&stream, ds_arena { id }),
            }
        }
    }
    objects::move_children(scope.id, outer.and_then(ds_stream::scope));
    ended
}
