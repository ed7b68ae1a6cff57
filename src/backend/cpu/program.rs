//! Loads a compiled module into the process, and spreads a launch's blocks over the cores.

use super::block::{EntryPoint, Scheduler};
use super::raw::into_raw;
use crate::backend::{Function, Loaded, Raw};
use crate::host::bytes::{Blob, Bytes};
use crate::host::cores;
use crate::source::image::Image;
use crate::types::buffer::ALIGNMENT;
use crate::types::grid::Geometry;
use crate::{Error, Result};
use libloading::Library;
use std::ffi::c_void;
use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

const MAX_THREADS: usize = 1024;
/// What an H100 gives one block.
const MAX_SHARED: usize = 227 << 10;
/// A launch gets one more core for each this many threads.
const THREADS_PER_CORE: u64 = 1 << 16;

unsafe extern "C" {
    static stdout: *mut libc::FILE;
}

/// Owns what a module's functions and variables point to.
pub(super) struct CpuModule {
    entries: Vec<CpuKernel>,
    _library: Arc<Library>,
}

pub(super) struct CpuKernel {
    library: Arc<Library>,
    run: EntryPoint,
    sizes: Vec<usize>,
}

/// A row of the table that `compile` appends to the source: kernels first, then variables.
#[repr(C)]
struct Export {
    address: *const c_void,
    bytes: usize,
}

pub(super) fn load(image: &Image) -> Result<Loaded> {
    // A file of its own each time, since loading one path twice would share its variables.
    let unwritable = |error| Error::file(std::env::temp_dir(), error);
    static LOADS: AtomicU64 = AtomicU64::new(0);
    let prefix = format!("devsession-{}-", LOADS.fetch_add(1, Ordering::Relaxed));
    let mut file =
        tempfile::Builder::new().prefix(&prefix).suffix(".so").tempfile().map_err(unwritable)?;
    file.write_all(&image.code).map_err(unwritable)?;
    let unloadable = |error: libloading::Error| {
        let cause =
            std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
        Error::bad_image(format!("{cause}; TMPDIR must name a folder that allows running code"))
    };
    // SAFETY: `compile` refused code that would run on loading, and defined this table.
    let (library, exports) = unsafe {
        let library = Arc::new(Library::new(file.path()).map_err(unloadable)?);
        let table = *library.get::<*const Export>(b"devsession_exports").map_err(unloadable)?;
        (library, std::slice::from_raw_parts(table, image.kernels.len() + image.variables.len()))
    };

    let (kernels, variables) = exports.split_at(image.kernels.len());
    let params = image.kernels.iter().map(|kernel| kernel.params.clone().unwrap_or_default());
    let entries = kernels.iter().zip(params.clone()).map(|(export, params)| CpuKernel {
        library: library.clone(),
        // SAFETY: the table holds an instance of `devsession_entry` for each kernel.
        run: unsafe { std::mem::transmute::<*const c_void, EntryPoint>(export.address) },
        sizes: params.iter().map(|param| param.shape().size).collect(),
    });
    let program = CpuModule { entries: entries.collect(), _library: library };
    let functions = program.entries.iter().zip(params).map(|(entry, params)| Function {
        raw: std::ptr::from_ref(entry) as Raw,
        params,
        max_threads: MAX_THREADS,
        max_shared: MAX_SHARED,
    });
    let functions = functions.collect();
    let variables =
        variables.iter().map(|export| Some((export.address as u64, export.bytes))).collect();
    Ok(Loaded { functions, variables, raw: into_raw(program) })
}

impl CpuKernel {
    /// Copies the arguments, and returns the task that runs the launch.
    ///
    /// # Safety
    /// The arguments match the kernel's parameters, and it is sound on them when the task runs.
    pub unsafe fn launch(
        &self,
        geometry: Geometry,
        arguments: &[*const c_void],
    ) -> impl FnOnce() -> Result<()> + use<> {
        let (mut values, mut offsets, mut end) = (Blob::default(), vec![], 0usize);
        for (&argument, &size) in arguments.iter().zip(&self.sizes) {
            let offset = end.next_multiple_of(size.next_power_of_two().min(ALIGNMENT));
            // SAFETY: the caller's promise.
            values.write(offset, unsafe { Bytes::from_raw(argument.cast(), size) });
            offsets.push(offset);
            end = offset + size;
        }
        let (library, run) = (self.library.clone(), self.run);
        move || {
            let base = values.0.as_ptr() as usize;
            // SAFETY: the caller's promise; the library and the values are held until the end.
            let outcome = unsafe {
                run_grid(
                    run,
                    geometry,
                    &offsets.iter().map(|offset| base + offset).collect::<Vec<_>>(),
                )
            };
            // Shows the kernel's `printf`. Flushing every stream would wait for any that is being read.
            // SAFETY: it is the C library's own stream.
            unsafe { libc::fflush(stdout) };
            drop((library, values));
            outcome
        }
    }
}

/// # Safety
/// As for `Scheduler::run`; `arguments` are the addresses of the values.
unsafe fn run_grid(run: EntryPoint, geometry: Geometry, arguments: &[usize]) -> Result<()> {
    let [width, height, depth] = geometry.blocks.map(u64::from);
    let blocks = width * height * depth;
    let (next, fault) = (AtomicU64::new(0), OnceLock::new());
    let work = || {
        let arguments: Vec<_> = arguments.iter().map(|&address| address as *const c_void).collect();
        let mut scheduler = Scheduler::new(run, &arguments, geometry);
        while fault.get().is_none() {
            let block = next.fetch_add(1, Ordering::Relaxed);
            if block >= blocks {
                return;
            }
            let index = [block % width, block / width % height, block / width / height];
            // SAFETY: the caller's promise.
            _ = unsafe { scheduler.run(index.map(|axis| axis as u32)) }
                .map_err(|error| fault.set(error));
        }
    };
    let wanted =
        blocks.saturating_mul(geometry.threads.iter().product::<u32>().into()) / THREADS_PER_CORE;
    std::thread::scope(|scope| {
        // A thread that can't be started is done without.
        for _ in 1..if wanted > 1 { wanted.min(cores() as u64) } else { 1 } {
            _ = std::thread::Builder::new().spawn_scoped(scope, work);
        }
        work();
    });
    fault.into_inner().map_or(Ok(()), Err)
}
