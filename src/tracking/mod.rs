//! Bookkeeping: which handles live, which bytes are free, and which work must wait for which.
//! Nothing here touches a device or takes a lock.

#![forbid(unsafe_code)]

pub(crate) mod access;
mod addresses;
mod aliases;
pub(crate) mod allowance;
mod bins;
pub(crate) mod claims;
pub(crate) mod edges;
pub(crate) mod gaps;
mod links;
pub(crate) mod pool;
pub(crate) mod reach;
pub(crate) mod recorders;
pub(crate) mod registry;
pub(crate) mod residency;
pub(crate) mod reuse;
pub(crate) mod timeline;
pub(crate) mod usage;
mod use_index;
