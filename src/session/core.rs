//! What a session's streams share.

use super::check::Check;
use super::module::{Kernel, Module};
use crate::driver::queue::Queue;
use crate::engine::Engine;
use crate::transfer::Transfer;
use crate::types::fork::Shared;
use crate::types::lock::Lock;

pub(crate) struct Core {
    /// Modules, events and pinned memory have shares in it too.
    pub engine: Shared<Engine>,
    pub check: Check,
    pub compile_cache: Option<std::path::PathBuf>,
    pub transfer: Transfer,
    /// The library's own kernels, once they are needed.
    pub builtin: Lock<Option<Module>>,
    pub repeat_test: Lock<Option<Kernel>>,
    /// Idle streams for recording borrowers' work.
    pub capture_queues: Lock<Vec<Queue>>,
}
