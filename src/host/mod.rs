//! Host memory and host threads: what makes copies fast on this side of the link.

pub(crate) mod available;
pub(crate) mod bytes;
pub(crate) mod crew;
pub(crate) mod io;
pub(crate) mod memcpy;
pub(crate) mod pages;
#[cfg(any(feature = "capi", feature = "run"))]
pub(crate) mod place;
pub(crate) mod process;
mod runs;
pub(crate) mod sleep;
pub(crate) mod strided;
pub(crate) mod threads;
pub(crate) mod trace_file;
pub(crate) mod watch;

pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
