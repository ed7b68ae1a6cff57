//! Takes the device code out of a whole CUDA file, as one text that needs none of the user's
//! headers, and that NVRTC and the CPU backend's compiler both take.

mod declarations;
mod dialect;
mod edits;
mod hazards;
mod instances;
mod probes;
mod program;
mod reduction;
mod selection;
mod syntax;
mod unit;

pub(crate) use probes::Place;
pub(crate) use unit::{FOUND, Guesses, HostName, Optional, Unit};
