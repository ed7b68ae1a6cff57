//! Kernel source and compiled images: everything about them that needs no compiler and no device.

#![forbid(unsafe_code)]

pub(crate) mod build;
pub(crate) mod cache;
mod cubin;
mod diagnosis;
pub(crate) mod disk;
pub(crate) mod extract;
mod fatbin;
pub(crate) mod headers;
pub(crate) mod image;
pub(crate) mod input;
pub(crate) mod lexer;
pub(crate) mod mangled;
pub(crate) mod names;
pub(crate) mod nvrtc_output;
pub(crate) mod options;
pub(crate) mod preprocess;
pub(crate) mod ptx;
pub(crate) mod ptx_flow;
pub(crate) mod sections;
pub(crate) mod signature;
pub(crate) mod target;
pub(crate) mod text;

pub(crate) use input::Source;
pub use options::CompileOptions;

use crate::Result;
use crate::types::limits::IMAGE_BYTES;

/// Reads PTX, a cubin or a fatbin. `capability` is the GPU's, such as 90.
pub(crate) fn parse_image(bytes: &[u8], capability: Option<u32>) -> Result<image::Image> {
    IMAGE_BYTES.check(bytes.len())?;
    match bytes.first_chunk() {
        Some(b"\x7fELF") => cubin::parse(bytes),
        Some(&fatbin::MAGIC) => fatbin::parse(bytes, capability),
        _ => ptx::parse_bytes(bytes),
    }
}
