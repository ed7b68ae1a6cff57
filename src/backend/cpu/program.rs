//! Loads a compiled module into the process, and spreads a launch's blocks over the cores.

use super::addresses::Listed;
use super::block::{Code, EntryPoint, Scheduler};
use super::grid_barrier::GridBarrier;
use super::object_file;
use super::raw::into_raw;
use super::stacks::{self, BlockStacks};
use crate::backend::{Function, Loaded, Raw};
use crate::host::bytes::{Blob, Bytes};
use crate::host::{cores, threads};
use crate::source::image::Image;
use crate::types::grid::Geometry;
use crate::types::handle::ALIGNMENT;
use crate::types::param::Param;
use crate::{Error, Result};
use libloading::Library;
use std::ffi::c_void;
use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

const ANCHOR: &str = "devsession_anchor";
const MAX_THREADS: usize = 1024;
/// The shared memory that an H100 gives one block.
pub(super) const MAX_SHARED: usize = 227 << 10;
/// The most blocks of a launch with a grid-wide barrier, since each takes a host thread.
const MAX_RESIDENT_BLOCKS: usize = 512;
/// A launch uses one core for every this many of its threads.
const THREADS_PER_CORE: u64 = 1 << 16;

unsafe extern "C" {
    static stdout: *mut libc::FILE;
}

/// Owns what a module's functions and variables point to.
pub(super) struct CpuModule {
    _variables: Vec<Listed>,
    _entries: Vec<CpuKernel>,
    _library: Arc<Library>,
}

pub(super) struct CpuKernel {
    library: Arc<Library>,
    code: Code,
    sizes: Vec<usize>,
}

pub(super) fn resident_blocks(threads: usize) -> usize {
    (stacks::MAX_RESERVED / threads).min(MAX_RESIDENT_BLOCKS)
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
    // SAFETY: `compile` refused code that would run on loading, and `runtime.h` defines this symbol.
    let (library, anchor) = unsafe {
        let library = Arc::new(Library::new(file.path()).map_err(unloadable)?);
        let anchor = *library.get::<*const u8>(ANCHOR).map_err(unloadable)?;
        (library, anchor)
    };
    // Most symbols are hidden, so they are found by their distance from one that is not.
    let offsets = object_file::offsets(&image.code)?;
    let find = |symbols: &[String]| {
        let found =
            symbols.iter().find_map(|symbol| offsets.get(&**symbol)).zip(offsets.get(ANCHOR));
        let (offset, from) = found
            .ok_or_else(|| Error::bad_image(format!("the compiler left out `{}`", symbols[0])))?;
        Ok(anchor.wrapping_offset(offset.wrapping_sub(*from) as isize))
    };

    let params = image.kernels.iter().map(|kernel| kernel.params.clone().unwrap_or_default());
    let entries = image.kernels.iter().zip(params.clone()).map(|(kernel, params)| {
        let (function, entry) = (
            find(std::slice::from_ref(&kernel.symbol))?,
            find(&object_file::entry_symbols(&kernel.symbol))?,
        );
        let code = Code {
            // SAFETY: `DEVSESSION_KERNEL` defines this pointer in the kernel.
            entry: unsafe { entry.cast::<EntryPoint>().read() },
            function: function as usize,
        };
        Ok(CpuKernel {
            library: library.clone(),
            code,
            sizes: params.iter().map(Param::size).collect(),
        })
    });
    let entries = entries.collect::<Result<Vec<_>>>()?;
    let functions =
        entries.iter().zip(params).zip(&image.kernels).map(|((entry, params), kernel)| Function {
            raw: std::ptr::from_ref(entry) as Raw,
            params,
            grid_sync: kernel.grid_sync,
            max_threads: MAX_THREADS,
            max_shared: MAX_SHARED,
        });
    let variables = image.variables.iter().map(|variable| {
        let address = find(std::slice::from_ref(&variable.symbol));
        if variable.name.is_empty() {
            // The linker drops a `static` that no kernel reaches.
            return Ok(address.ok().map(|address| (address as u64, variable.bytes)));
        }
        // SAFETY: `DEVSESSION_VARIABLE` defines this pointer.
        Ok(Some((unsafe { address?.cast::<u64>().read() }, variable.bytes)))
    });
    let (functions, variables) = (functions.collect(), variables.collect::<Result<Vec<_>>>()?);
    let _variables =
        variables.iter().flatten().map(|&(start, bytes)| Listed::new(start, bytes)).collect();
    Ok(Loaded {
        functions,
        variables,
        raw: into_raw(CpuModule { _variables, _entries: entries, _library: library }),
    })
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
        let (library, code) = (self.library.clone(), self.code);
        let run = if geometry.cooperative { run_together } else { run_grid };
        move || {
            let base = values.0.as_ptr() as usize;
            // SAFETY: the caller's promise; the library and the values are held until the end.
            let outcome = unsafe {
                run(code, geometry, &offsets.iter().map(|offset| base + offset).collect::<Vec<_>>())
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
unsafe fn run_grid(code: Code, geometry: Geometry, arguments: &[usize]) -> Result<()> {
    let blocks: u64 = geometry.blocks.map(u64::from).iter().product();
    let (next, fault) = (AtomicU64::new(0), OnceLock::new());
    let work = || {
        let mut scheduler = Scheduler::new(code, arguments, geometry, BlockStacks::default(), None);
        while fault.get().is_none() {
            let block = next.fetch_add(1, Ordering::Relaxed);
            if block >= blocks {
                return;
            }
            // SAFETY: the caller's promise.
            _ = unsafe { scheduler.run(block) }.map_err(|error| fault.set(error));
        }
    };
    let wanted =
        blocks.saturating_mul(geometry.threads.iter().product::<u32>().into()) / THREADS_PER_CORE;
    let others = (1..if wanted > 1 { wanted.min(cores() as u64) } else { 1 }).map(|_| work);
    // If a thread can't be started, the others run its blocks.
    threads::beside(c"devsession-cpu", others, |_| work());
    fault.into_inner().map_or(Ok(()), Err)
}

/// Runs every block on a thread of its own, so that they can wait for each other.
///
/// # Safety
/// As for `run_grid`.
unsafe fn run_together(code: Code, geometry: Geometry, arguments: &[usize]) -> Result<()> {
    let [blocks, threads] =
        [geometry.blocks, geometry.threads].map(|axes| axes.iter().product::<u32>() as usize);
    // All stacks are reserved at once: two launches that each held some could wait for each other.
    let mut all = BlockStacks::default();
    all.reserve(blocks * threads);
    let (barrier, fault) = (GridBarrier::new(blocks), OnceLock::new());
    let fail = |error| {
        _ = fault.set(error);
        barrier.leave();
    };
    let works = (0..blocks).map(|block| {
        let (stacks, barrier) = (all.split_off(threads), &barrier);
        move || {
            // SAFETY: the caller's promise.
            let outcome = unsafe {
                Scheduler::new(code, arguments, geometry, stacks, Some(barrier)).run(block as u64)
            };
            outcome.map_or_else(fail, |()| barrier.leave());
        }
    });
    threads::beside(c"devsession-cpu", works, |started| {
        if let Err(error) = started {
            let reason = format!("no thread for one of {blocks} blocks ({error})");
            fail(Error::Fault { reason, kernels: vec![] });
        }
    });
    fault.into_inner().map_or(Ok(()), Err)
}
