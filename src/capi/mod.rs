//! The C functions, on the Rust API and `bindings`. `include/devsession.h` is generated from these
//! files, so their doc comments are written for C.
//!
//! Every function checks its outputs before it acts and writes them last, so a failure leaks nothing
//! and leaves them alone, but for the count of a file copy that stopped.

#![allow(non_camel_case_types, reason = "these are the C names")]
#![allow(
    clippy::missing_safety_doc,
    reason = "one rule, at the top of the header, covers every pointer"
)]

mod arenas;
mod arguments;
mod buffers;
mod deep;
mod files;
mod in_use;
mod launches;
mod layouts;
mod lending;
mod members;
mod modules;
mod objects;
mod pinned;
mod recordings;
mod remedies;
mod rows;
mod scopes;
mod sessions;
mod spilling;
mod status;
mod tensors;
mod types;
mod views;
mod waiting;

pub use arenas::*;
pub use buffers::*;
pub use deep::*;
pub use files::*;
pub use launches::*;
pub use layouts::*;
pub use lending::*;
pub use modules::*;
pub use pinned::*;
pub use recordings::*;
pub use rows::*;
pub use scopes::*;
pub use sessions::*;
pub use spilling::*;
pub use status::*;
pub use tensors::*;
pub use types::*;
pub use views::*;
pub use waiting::*;
