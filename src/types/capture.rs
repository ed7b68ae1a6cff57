//! Tells whether a graph that other code captured still exists.

use std::sync::Weak;

/// A captured graph, which may be launched at any time until the driver drops the `Arc` behind this `Weak`.
#[derive(Clone, Default)]
pub(crate) struct Capture(pub Weak<()>);

impl Capture {
    pub fn is_alive(&self) -> bool {
        self.0.strong_count() > 0
    }

    pub fn is(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
    }
}
