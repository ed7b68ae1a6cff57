//! Records calls once, and replays them.
//!
//! A stream that has a `Log` adds each call to that as a step, instead of queueing it. Steps name
//! memory by handle, never by address. A replay is one claim on all of their uses, which checks the
//! handles again and gives the addresses for a graph.

mod changes;
mod finished;
mod footprint;
mod graphs;
mod graphviz;
mod hooks;
pub(super) mod log;
mod names;
mod recorder;
mod replay;
pub(super) mod step;

pub use finished::Recording;
pub use recorder::Recorder;
