//! Keeps another library's tensor for as long as anything here uses its memory.

use crate::Buffer;
use crate::session::owned::Owned;
use crate::types::fork::Process;
use std::sync::Arc;

/// Its fields are dropped in this order: the session's work ends before the producer is told.
pub(super) struct Imported {
    /// `None` if the session had the memory already.
    pub _adopted: Option<Owned<Buffer<u8>>>,
    /// The import that has this one's memory, if another does.
    pub _container: Option<Arc<dyn Send + Sync>>,
    pub _release: Release,
}

/// Calls the producer's deleter when it is dropped, unless that is in a forked child.
pub(super) struct Release(pub Option<Box<dyn FnOnce() + Send + Sync>>, pub Process);

impl Drop for Release {
    fn drop(&mut self) {
        self.0.take().filter(|_| !self.1.has_forked()).into_iter().for_each(|deleter| deleter());
    }
}
