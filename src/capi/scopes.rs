//! Scopes: streams that free what was allocated through them.

use super::arenas::ds_arena;
use super::arguments::give;
use super::buffers::ds_buffer;
use super::members::free_all;
use super::objects::{self, Held, Id, Kind, Member, Object, ScopeObject};
use super::rows::ds_rows;
use super::sessions::{ScopeId, ds_stream};
use super::status::{Failure, Outcome, boundary, ds_status};
use crate::Handle;
use crate::bindings::{self, OpenRecording};
use crate::types::lock::{Lock, Rank};

fn open(scope: ds_stream) -> Outcome<Held<ScopeId>> {
    if Kind::Scope.is_of(scope.id) {
        return ScopeId(scope.id).get();
    }
    drop(scope.get()?);
    let message = "the stream is no scope; pass the one that `ds_scope_begin` gave";
    Err(Failure::new(ds_status::DS_ERROR_INVALID, message))
}

/// Begins a scope, or with `Kind::Recorder` one that also records.
pub(super) fn begin(on: ds_stream, kind: Kind) -> Outcome<ds_stream> {
    let (outer, session) = on.with_session()?;
    let recording = (kind == Kind::Recorder).then(|| OpenRecording::begin(&outer)).transpose()?;
    let stream = recording.as_ref().map_or(&*outer, |open| &open.stream).clone();
    let members = Lock::new(Rank::CScope, Default::default());
    let scope = Box::new(ScopeObject { stream, outer: on.id, recording, members });
    Ok(ds_stream { id: objects::insert(kind, session, Object::Scope(scope))? })
}

/// Releases the id of a scope or a recorder, and returns it and its members, oldest first.
pub(super) fn end(scope: ds_stream) -> Outcome<(ScopeObject, Vec<Member>)> {
    scope.check_no_open_scope()?;
    let Object::Scope(ended) = objects::remove(scope.kind_and_id().0, scope.id)? else {
        unreachable!()
    };
    let mut members: Vec<_> = ended.members.lock().drain().map(|(_, member)| member).collect();
    members.sort_unstable_by_key(|member| bindings::serial(member.handle));
    Ok((*ended, members))
}

fn keep(scope: ds_stream, part: impl FnOnce() -> Outcome<Handle<u8>>) -> ds_status {
    boundary(|| {
        let (scope, part) = (open(scope)?, part()?);
        bindings::check_live(&scope.stream, part)?;
        scope.take(part).into_iter().for_each(|kept| ds_stream { id: scope.outer }.enlist(kept));
        Ok(())
    })
}

/// Gives another handle to the same stream. The buffers, rows and arenas that are made through it
/// belong to the scope, and `ds_scope_end` frees them. A scope that is begun on a scope is inside it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_scope_begin(stream: ds_stream, out: *mut ds_stream) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe { give(out, || begin(stream, Kind::Scope)) }
}

/// Lets a buffer outlive the scope: it now belongs to the outer scope, if there is one. A slice
/// keeps all of its buffer or rows. One that is not the scope's stays as it is.
#[unsafe(no_mangle)]
pub extern "C" fn ds_scope_keep(scope: ds_stream, buffer: ds_buffer) -> ds_status {
    keep(scope, || buffer.get())
}

/// Like `ds_scope_keep`, for rows.
#[unsafe(no_mangle)]
pub extern "C" fn ds_scope_keep_rows(scope: ds_stream, rows: ds_rows) -> ds_status {
    keep(scope, || Ok(rows.get()?.handle))
}

/// Like `ds_scope_keep`, for an arena.
#[unsafe(no_mangle)]
pub extern "C" fn ds_scope_keep_arena(scope: ds_stream, arena: ds_arena) -> ds_status {
    keep(scope, || Ok(arena.get()?.handle))
}

/// Frees what still belongs to the scope, which blocks as `ds_free` does, and releases its handle. It
/// is refused while a scope inside it is open; otherwise the scope ends even if this reports a failure.
/// Closing the session ends its scopes too.
#[unsafe(no_mangle)]
pub extern "C" fn ds_scope_end(scope: ds_stream) -> ds_status {
    boundary(|| {
        drop(open(scope)?);
        let (ended, members) = end(scope)?;
        Ok(free_all(&ended.stream, members)?)
    })
}
