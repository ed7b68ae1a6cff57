//! Keeps data on a GPU between kernels.
//!
//! A [`Session`] holds device memory, so one kernel wrapper can return a [`Buffer`] and a later one use
//! it, with no raw pointer between them. Without a GPU, the same CUDA source runs on the CPU.
//!
//! ```
//! use devsession::{Grid, Session};
//!
//! let session = Session::new()?;
//! let module = session.compile(
//!     "__global__ void add5(int* values, size_t len) {
//!          size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
//!          if (i < len) values[i] += 5;
//!      }",
//! )?;
//! let data = session.upload(&[1, 2, 3])?; // Freed when dropped.
//! unsafe { session.launch(&module.kernel("add5")?, Grid::covering(data.len()), (&data, data.len())) }?;
//! assert_eq!(session.download(&data)?, [6, 7, 8]);
//! # devsession::Result::Ok(())
//! ```
//!
//! A session dereferences to its default [`Stream`], whose page lists the operations.
//!
//! | In CUDA | Here |
//! |---|---|
//! | `cudaMalloc`, `cudaFree` | [`zeros`](Stream::zeros) or [`alloc`](Stream::alloc), and a drop; or [`into_handle`](Buffer::into_handle) and [`free`](Stream::free) |
//! | `cudaMemcpy` | [`upload`](Stream::upload), [`write`](Stream::write), [`download`](Stream::download), [`download_into`](Stream::download_into), [`copy`](Stream::copy), [`duplicate`](Stream::duplicate) |
//! | `cudaMallocPitch`, `cudaMemcpy2D`, `cudaMemcpy3D` | [`alloc_2d`](Stream::alloc_2d), and a [`View`] as either side of a copy |
//! | `fread` or `fwrite`, and `cudaMemcpy` | [`read_file`](Stream::read_file), [`write_file`](Stream::write_file), [`read_from`](Stream::read_from), [`write_to`](Stream::write_to) |
//! | `cudaMallocManaged`, for more than fits | [`Builder::spill`], [`prefetch`](Stream::prefetch) |
//! | `cudaMallocHost` | [`pinned`](Stream::pinned) |
//! | `<<<blocks, threads>>>` | [`launch`](Stream::launch) with a [`Grid`], or your own under [`lend`](Stream::lend) |
//! | `cudaMemcpyToSymbol` | [`Module::symbol`] |
//! | `int**` and structs of pointers | [`Rows`], [`Deep`] |
//! | `malloc` in a kernel | [`collect`](Stream::collect), [`Arena`], [`size_query`](Stream::size_query) |
//! | `cudaStreamQuery`, `cudaLaunchHostFunc` | [`is_done`](Stream::is_done), and [`done`](Stream::done) to await or sleep |
//! | CUDA graphs | [`recording`](Stream::recording), [`replay`](Stream::replay), [`replay_while`](Stream::replay_while) |
//! | `cudaIpcGetMemHandle` | [`alloc_shareable`](Stream::alloc_shareable) |
//! | `DLManagedTensorVersioned` | [`dlpack`] |
//! | Streams, and events between them | [`Session::stream`]; the session places the events |
//!
//! | Cargo feature | What it adds |
//! |---|---|
//! | `cuda` | `cust`'s buffers, pointers and launches with ours. [`Session::new`] then insists on a GPU |
//! | `nccl` | The module `nccl`: collectives and transfers between GPUs and machines |
//! | `half` | `half::f16` and `half::bf16` as [`Element`]s that match `__half` and `__nv_bfloat16` |
//! | `num-complex` | `Complex<f32>` and `Complex<f64>` as elements that match `cuComplex` and `cuDoubleComplex` |
//! | `bytemuck` | `Pod<T>`, which makes an element of any `bytemuck::Pod` |
//! | `ndarray` | Arrays with any strides as the host's side of a copy |
//! | `build` | The module `build`, with which a `build.rs` generates a typed method for each kernel |
//! | `capi` | The C functions |
//! | `run` | The command `devsession run` |

mod backend;
#[cfg(feature = "capi")]
mod bindings;
#[cfg(feature = "build")]
pub mod build;
#[cfg(feature = "capi")]
#[doc(hidden)]
pub mod capi;
mod driver;
mod engine;
mod host;
mod interop;
mod nested;
mod replay;
#[cfg(feature = "run")]
#[doc(hidden)]
pub mod run;
mod session;
mod source;
mod transfer;
mod typed;
mod types;

pub use backend::cuda::devices;
pub use interop::dlpack;
#[cfg(feature = "nccl")]
pub use interop::nccl;
pub use nested::{Arena, Deep, HostDeep, HostRows, Packer, RowLayout, Rows};
pub use replay::Recording;
pub use session::{
    Arg, Args, Argument, Buffer, BufferInfo, Builder, Check, CopyFrom, Done, Event,
    HostDestination, HostSource, Kernel, Lend, Module, Pinned, PinnedSlice, PinnedSliceMut,
    ReadOnly, Session, Stats, Stream, View, Viewable,
};
pub use source::CompileOptions;
pub use typed::{Readable, Writable};
pub use types::device::Device;
pub use types::element::{Element, Integer};
pub use types::error::{Error, Result};
pub use types::grid::{Extent, Grid};
pub use types::handle::{AsHandle, DeviceMemory, DeviceView, Handle};
#[cfg(feature = "bytemuck")]
pub use types::pod::Pod;
pub use types::pointer::{DevicePtr, HeapPtr, HostPtr};

/// What [`element!`] and [`include_kernels!`] expand to.
#[doc(hidden)]
pub mod __private {
    pub use crate::source::input::Bundled;
    #[cfg(feature = "half")]
    pub use crate::typed::halves::*;
    pub use crate::typed::{Byte, Code, Embedded, Loaded, PointerTo, member, set_member};
    pub use crate::types::element::is_element;
    pub use crate::types::shape::{Field, Kind, Type};
}

/// Runs the examples in the manual.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/guide.md")]
#[doc = include_str!("../docs/memory.md")]
#[doc = include_str!("../docs/copies.md")]
#[doc = include_str!("../docs/strided.md")]
#[doc = include_str!("../docs/replay.md")]
#[doc = include_str!("../docs/waiting.md")]
#[doc = include_str!("../docs/compiling.md")]
#[doc = include_str!("../docs/pointers.md")]
#[doc = include_str!("../docs/nested-data.md")]
struct Manual;
