//! What a session runs on.

use std::fmt;

/// A GPU, or the CPU standing in for one. [`devices`](crate::devices) lists the GPUs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Device {
    pub(crate) ordinal: Option<usize>,
    pub(crate) name: String,
    pub(crate) memory: usize,
    pub(crate) processors: usize,
}

impl Device {
    /// The GPU's number, as `cudaSetDevice` takes it, or `None` on the CPU backend.
    pub fn ordinal(&self) -> Option<usize> {
        self.ordinal
    }

    /// Whether this is a real GPU.
    pub fn is_gpu(&self) -> bool {
        self.ordinal.is_some()
    }

    /// The product name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its memory in bytes.
    pub fn memory(&self) -> usize {
        self.memory
    }

    /// The number of multiprocessors, or of cores on the CPU backend.
    pub fn processors(&self) -> usize {
        self.processors
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.ordinal {
            Some(ordinal) => write!(f, "CUDA backend, GPU {ordinal} ({})", self.name),
            None => write!(f, "CPU backend ({})", self.name),
        }
    }
}
