//! The words that every other folder uses: handles, elements, pointers, grids, limits and errors.

pub(crate) mod capture;
pub(crate) mod device;
pub(crate) mod element;
pub(crate) mod error;
pub(crate) mod flow;
pub(crate) mod fork;
pub(crate) mod grid;
pub(crate) mod handle;
pub(crate) mod limits;
pub(crate) mod lock;
#[cfg(feature = "capi")]
pub(crate) mod number;
pub(crate) mod overlap;
pub(crate) mod param;
pub(crate) mod pitched;
#[cfg(feature = "bytemuck")]
pub(crate) mod pod;
pub(crate) mod pointer;
pub(crate) mod shape;
mod span;
pub(crate) mod tuples;
pub(crate) mod watch;
