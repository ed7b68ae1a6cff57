//! The public types and operations, with a file for each topic of the guide. They validate once, for
//! both backends, and then call the engine.

mod addresses;
mod adoption;
mod alloc;
pub(crate) mod arg;
#[cfg(feature = "ndarray")]
mod arrays;
mod awaited;
pub(crate) mod buffer;
pub(crate) mod buffer_info;
mod builder;
pub(crate) mod check;
pub(crate) mod command;
mod compile;
mod copy;
mod core;
mod done;
mod event;
mod files;
mod fill;
mod guards;
pub(crate) mod host_side;
pub(crate) mod journal;
pub(crate) mod launch;
mod lending;
mod lifecycle;
pub(crate) mod module;
mod occupancy;
mod pinned;
mod raw_copy;
mod room;
mod scanning;
mod spilling;
mod stats;
pub(crate) mod stream;
mod submit;
#[cfg(test)]
mod tests;
pub(crate) mod view;

pub use arg::{Arg, Args, Argument};
pub use buffer::Buffer;
pub use buffer_info::BufferInfo;
pub use builder::Builder;
pub use check::Check;
pub use done::Done;
pub use event::Event;
pub use host_side::{HostDestination, HostSource};
pub use lending::{Lend, ReadOnly};
pub use lifecycle::Session;
pub use module::{Kernel, Module};
pub use pinned::{Pinned, PinnedSlice, PinnedSliceMut};
pub use raw_copy::CopyFrom;
pub use stats::Stats;
pub use stream::Stream;
pub use view::{View, Viewable};
