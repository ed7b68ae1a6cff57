//! Bookkeeping: which handles live, which bytes are free, and which stream waits for which.
//! Nothing here touches a device.

#![forbid(unsafe_code)]

pub(crate) mod pool;
pub(crate) mod registry;
pub(crate) mod timeline;
pub(crate) mod usage;
