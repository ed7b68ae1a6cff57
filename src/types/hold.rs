//! CUDA graphs that other code captures from the session's streams.

use std::sync::Weak;

/// A graph that may be replayed at any time, for as long as the driver holds the other end.
#[derive(Clone, Default)]
pub(crate) struct Graph(pub Weak<()>);

impl Graph {
    pub fn is_alive(&self) -> bool {
        self.0.strong_count() > 0
    }
}
