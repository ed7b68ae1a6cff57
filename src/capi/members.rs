//! The list of what belongs to a scope.
//!
//! Freeing a member leaves the list alone, so that it costs nothing. A full list drops its dead members
//! before it grows, which keeps it within a few times the number of the living.

use super::objects::{self, Id, Member, ScopeObject};
use super::sessions::{ScopeId, ds_stream};
use super::status::Outcome;
use crate::{Error, Handle, Result, Stream, bindings};

impl ScopeObject {
    fn add(&self, member: Member) {
        let mut members = self.members.lock();
        if members.len() == members.capacity() {
            members.retain(|_, old| bindings::check_live(&self.stream, old.handle).is_ok());
            let living = members.len();
            members.reserve(living);
        }
        members.insert(bindings::serial(member.handle), member);
    }

    /// Takes the allocation that the handle is part of off the list.
    pub(super) fn take(&self, handle: Handle<u8>) -> Option<Member> {
        self.members.lock().remove(&bindings::serial(handle))
    }
}

impl ds_stream {
    /// Makes an allocation belong to this stream, if it is a scope.
    #[inline(always)]
    pub(super) fn enlist(self, member: Member) {
        if let Some(Ok(scope)) = self.is_scope().then(|| ScopeId(self.id).get()) {
            scope.add(member);
        }
    }

    /// Puts a resized buffer into the scope that the old one was in, whichever that is.
    pub(super) fn replace_member(self, old: Handle<u8>, new: Handle<u8>) -> Outcome {
        for scope in self.open_scopes()? {
            if let Some(member) = scope.take(old) {
                scope.add(Member { handle: new, ..member });
            }
        }
        Ok(())
    }
}

/// Frees the members that are still alive, whatever fails, and releases their ids.
pub(super) fn free_all(stream: &Stream, members: Vec<Member>) -> Result<()> {
    let mut outcome = Ok(());
    for Member { handle, object } in members {
        match stream.free(handle) {
            Err(Error::Freed) => {}
            freed => outcome = outcome.and(freed),
        }
        // The caller may have released the id already.
        drop(object.map(|(kind, id)| objects::remove(kind, id)));
    }
    outcome
}
