//! The public types and operations, with a file for each topic of the guide. They validate once, for
//! both backends, and then call the engine.

mod addresses;
mod adoption;
mod alloc;
mod arg;
#[cfg(feature = "ndarray")]
mod arrays;
mod buffer_info;
mod builder;
mod check;
mod compile;
mod copy;
mod core;
pub mod dlpack;
mod done;
mod event;
mod files;
mod fill;
mod guards;
mod host_data;
mod launch;
mod lending;
mod lifecycle;
mod module;
#[cfg(feature = "nccl")]
pub mod nccl;
mod occupancy;
mod owned;
mod pinned;
mod raw_copy;
mod recording;
mod scope;
mod spilling;
mod stats;
mod stream;
mod strided;
#[cfg(test)]
mod tests;
mod view;
mod view_sides;
#[cfg(feature = "cuda")]
mod with_cust;

pub(crate) use arg::AsArg;
pub use arg::{Arg, Args, Argument};
pub use buffer_info::BufferInfo;
pub use builder::Builder;
pub use check::Check;
pub use done::Done;
pub use event::Event;
pub use host_data::{HostDestination, HostSource};
pub use lending::Lend;
pub use lifecycle::Session;
pub use module::{Kernel, Module};
pub use owned::Owned;
pub use pinned::{Pinned, PinnedSlice, PinnedSliceMut};
pub use raw_copy::CopyFrom;
pub use recording::{Recorder, Recording};
pub use scope::Scope;
pub use stats::Stats;
pub use stream::Stream;
pub use view::{View, Viewable};
pub(crate) use view_sides::HostRef;
pub use view_sides::{DeviceView, ViewDestination, ViewSource};
