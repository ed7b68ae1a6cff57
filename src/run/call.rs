//! One call of the program's, on its way through the layer.

use super::idle::with_room;
use super::ipc;
use super::journal::Kind;
use super::layer::Layer;
use super::real::{Code, LEGACY_STREAM, PER_THREAD_STREAM};
use std::cell::{Cell, OnceCell};

pub(super) struct Call<'a> {
    pub layer: &'static Layer,
    pub name: &'static str,
    /// The driver's own function, with the program's arguments.
    pub real: &'a dyn Fn() -> Code,
    /// For the statistics and the trace: what it turned out to be, its size in bytes, and its kernel.
    pub counted: Cell<(Kind, usize)>,
    pub kernel: OnceCell<String>,
}

impl Call<'_> {
    /// Leaves it to the driver.
    #[inline]
    pub fn pass(&self) -> Code {
        let (kind, bytes) = self.counted.get();
        with_room(self.layer, if kind == Kind::Allocation { bytes } else { 0 }, self.real)
    }

    /// A handle that means the same stream in any call. Null means another one in a per-thread build.
    #[inline]
    pub fn stream(&self, given: usize) -> usize {
        match given {
            0 if self.name.ends_with("_ptsz") || self.name.ends_with("_ptds") => PER_THREAD_STREAM,
            0 => LEGACY_STREAM,
            _ => given,
        }
    }

    /// Passes on a call that queues work which may wait for the host or for later work.
    #[inline]
    pub fn pass_work(&self) -> Code {
        ipc::can_export_parts();
        let _launching = self.layer.launching.read();
        self.pass()
    }
}
