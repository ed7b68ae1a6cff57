//! What each recording that is under way has used.
//!
//! Its steps have not run, so a buffer that they use must outlast a `free`, and the host must not look
//! at pinned memory as if they had.

use super::access::{Access, Key, Use};
use super::registry::ScopeId;
use crate::types::buffer::Span;
use std::collections::HashSet;
use std::thread::{self, ThreadId};

/// A buffer whose handles are dead, and that now belongs to a recording.
#[derive(Clone, Copy)]
pub(crate) struct Temporary {
    /// Its only live handle.
    pub span: Span,
    /// Whether it holds no address and none leads to it.
    pub is_plain: bool,
    /// Whether any call that was not recorded has written it since the recording first met it.
    pub has_data: bool,
}

#[derive(Default)]
pub(crate) struct Recorder {
    pub buffers: HashSet<Key>,
    /// Those of them that a call which was not recorded has written.
    pub written: HashSet<Key>,
    /// The threads that have recorded a step which may follow any pointer, and so use any buffer.
    pub followers: HashSet<ThreadId>,
    pub pinned: Vec<Use>,
    /// Those that it has not been told of yet.
    pub freed: Vec<Temporary>,
}

/// Each is named by its scope.
#[derive(Default)]
pub(crate) struct Recorders(Vec<(ScopeId, Recorder)>);

impl Recorders {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn begin(&mut self, scope: ScopeId) {
        self.0.push((scope, Recorder::default()));
    }

    pub fn get(&mut self, scope: ScopeId) -> Option<&mut Recorder> {
        self.0.iter_mut().find(|(id, _)| *id == scope).map(|(_, recorder)| recorder)
    }

    pub fn end(&mut self, scope: ScopeId) -> Option<Recorder> {
        let place = self.0.iter().position(|(id, _)| *id == scope)?;
        Some(self.0.remove(place).1)
    }

    pub fn have_used(&self, key: Key) -> bool {
        self.0.iter().any(|(_, recorder)| recorder.buffers.contains(&key))
    }

    /// The one that gets a buffer if the calling thread frees it now.
    pub fn heir_of(&mut self, key: Key) -> Option<&mut Recorder> {
        let used = self.0.iter().position(|(_, recorder)| recorder.buffers.contains(&key));
        let may_use =
            |(_, recorder): &(_, Recorder)| recorder.followers.contains(&thread::current().id());
        let heir = used.or_else(|| self.0.iter().position(may_use))?;
        Some(&mut self.0[heir].1)
    }

    /// Notes the uses of a call that is not recorded.
    #[cold]
    pub fn note_direct(&mut self, uses: &[Use]) {
        for (_, Recorder { buffers, written, .. }) in &mut self.0 {
            let keys = uses.iter().filter(|used| used.access.write).map(|used| used.key);
            written.extend(keys.filter(|key| buffers.contains(key)));
        }
    }

    pub fn conflict_with(&self, pinned: Key, access: &Access) -> bool {
        let mut uses = self.0.iter().flat_map(|(_, recorder)| &recorder.pinned);
        uses.any(|used| used.key == pinned && used.access.conflicts(access))
    }
}
