//! Admits, orders and queues work, and allocates. `docs/architecture.md` defines its words.
//!
//! One lock covers all of its state, and is held for bookkeeping only. Whatever calls the driver
//! lets go of it first, so anything that was looked up before may have changed afterwards.
//!
//! Work comes in by `Engine::submit` or `Engine::acquire`, and `claim.rs` has the one protocol
//! behind both.

mod allocation;
mod claim;
mod entries;
mod export;
mod growth;
mod idle;
mod loan;
mod memory;
mod moves;
mod neighbours;
mod pinned;
mod progress;
mod recording;
mod release;
mod residence;
mod resize;
mod schedule;
mod shortage;
mod spilling;
mod state;
mod streams;
mod tracing;
mod turn;
mod uses;
mod waits;

pub(crate) use claim::{Claim, Command, command};
pub(crate) use export::Export;
pub(crate) use memory::Settings;
pub(crate) use progress::Milestone;
pub(crate) use recording::Rehearsal;
pub(crate) use schedule::OpenStream;
pub(crate) use state::Engine;
pub(crate) use turn::Turn;
pub(crate) use uses::Uses;
