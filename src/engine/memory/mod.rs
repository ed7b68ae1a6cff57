//! Which memory the session has, which of it is free, and which buffers are on the host.
//!
//! Nothing here calls the driver, waits or takes a lock. Where a driver call is needed, a method says what
//! to ask for, and another takes the answer.

#![forbid(unsafe_code)]

pub(crate) mod allocator;
mod allowance;
mod bins;
pub(super) mod gaps;
pub(super) mod growth;
mod idle;
pub(super) mod pinned;
pub(super) mod pool;
pub(super) mod retired;
mod reuse;
pub(super) mod spiller;
