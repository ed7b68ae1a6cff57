//! What keeps freed memory from being reused: other code that may still queue work on it.

use std::sync::Weak;

/// A captured graph, which may be replayed at any time, or a borrower that is still running. It
/// lasts for as long as the other end does.
#[derive(Clone, Default)]
pub(crate) struct Hold(pub Weak<()>);

impl Hold {
    pub fn is_alive(&self) -> bool {
        self.0.strong_count() > 0
    }

    pub fn is(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
    }
}
