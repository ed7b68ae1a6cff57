//! Takes the device code out of a whole CUDA file, as one text that needs none of the user's
//! headers, and that NVRTC and the CPU backend's compiler both take.

mod casts;
mod declarations;
mod deduction;
#[cfg(feature = "build")]
mod descriptions;
mod dialect;
mod edits;
mod effects;
mod instances;
mod linking;
mod order;
mod probes;
mod program;
mod reduction;
mod resolver;
mod selection;
mod syntax;
mod unit;

#[cfg(feature = "build")]
pub(crate) use descriptions::{Described, Descriptions, Written};
pub(crate) use probes::ProbedKind;
pub(crate) use reduction::Reduced;
pub(crate) use unit::{FOUND_FILE, Guesses, HostName, Listing, Reducible, Unit};
