//! Loads a compiled module, and makes the tasks that launch its kernels.

use super::addresses::Listed;
use super::block::{Code, EntryPoint};
use super::library::Library;
use super::raw::into_raw;
use super::shared::MAX_SHARED;
use super::watch::Watcher;
use super::{grid, object_file};
use crate::Result;
use crate::backend::{Function, Loaded, Raw};
use crate::host::bytes::{Blob, Bytes};
use crate::source::image::Image;
use crate::types::grid::{Clusters, Geometry};
use crate::types::handle::ALIGNMENT;
use crate::types::param::Param;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

const MAX_THREADS: usize = 1024;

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

pub(super) fn load(image: &Image) -> Result<Loaded> {
    let library = Arc::new(Library::load(&image.code)?);
    let find = |symbols: &[String]| library.find(symbols).map(|address| address as *const u8);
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
            clusters: Clusters::Optional,
            max_threads: kernel.bound.unwrap_or(MAX_THREADS).min(MAX_THREADS),
            max_shared: MAX_SHARED - kernel.static_shared,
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
    /// Copies the arguments, and returns the task that runs the launch. That asks `watch` for any checks, given
    /// where the arguments are.
    ///
    /// # Safety
    /// The arguments match the kernel's parameters, and it is sound on them when the task runs.
    pub unsafe fn launch<W: FnOnce(&Arc<Library>, Range<usize>) -> Result<Option<Watcher>>>(
        &self,
        geometry: Geometry,
        arguments: &[*const c_void],
        watch: W,
    ) -> impl FnOnce() -> Result<()> + use<W> {
        let (mut values, mut offsets, mut end) = (Blob::default(), vec![], 0usize);
        for (&argument, &size) in arguments.iter().zip(&self.sizes) {
            let offset = end.next_multiple_of(size.next_power_of_two().min(ALIGNMENT));
            // SAFETY: the caller's promise.
            values.write(offset, unsafe { Bytes::from_raw(argument.cast(), size) });
            offsets.push(offset);
            end = offset + size;
        }
        let (library, code) = (self.library.clone(), self.code);
        move || {
            let base = values.0.as_ptr() as usize;
            let watcher = watch(&library, base..base + end)?;
            let arguments = offsets.iter().map(|offset| base + offset).collect();
            // SAFETY: the caller's promise; the values are held until the end.
            let outcome = unsafe { grid::run(library, code, geometry, arguments, watcher) };
            // Shows the kernel's `printf`. Flushing every stream would wait for any that is being read.
            // SAFETY: it is the C library's own stream.
            unsafe { libc::fflush(stdout) };
            drop(values);
            outcome
        }
    }
}
