//! Loads PTX or a cubin, and asks the driver about its kernels and variables.

use super::api::{self, call, check};
use super::api::{CUfunction, CUmodule};
use crate::backend::{Function, Loaded, Raw};
use crate::source::image::{Image, KernelDecl};
use crate::source::mangled;
use crate::types::grid::Clusters;
use crate::types::shape::{Kind, Type};
use crate::{Error, Result};
use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::{null, null_mut};

const ERROR_LOG_AND_SIZE: [c_int; 2] = [5, 6];
const CUBIN_INPUT: c_int = 0;
const MAX_THREADS: c_int = 0;
const STATIC_SHARED: c_int = 1;
const MAX_DYNAMIC_SHARED: c_int = 8;
const CLUSTERS_NEEDED_AND_SIZE: [c_int; 4] = [10, 11, 12, 13];
const ALLOWS_LARGE_CLUSTERS: c_int = 14;

/// The context must be current. `max_shared` is what the device gives one block.
pub(super) fn load(image: &Image, max_shared: usize, has_clusters: bool) -> Result<Loaded> {
    let linked = image.is_relocatable.then(|| link(&image.code)).transpose()?;
    let (mut module, code) = (null_mut(), linked.as_ref().unwrap_or(&image.code).as_ptr());
    // SAFETY: PTX ends in a NUL, a cubin was checked to be whole, and there are two options.
    with_log(|options, values| unsafe {
        call!(cuModuleLoadDataEx(&mut module, code, 2, options, values))
    })?;
    let describe = || {
        let functions =
            image.kernels.iter().map(|kernel| function(module, kernel, max_shared, has_clusters));
        let variables = image.variables.iter().map(|declared| variable(module, &declared.symbol));
        let (functions, variables) =
            (functions.collect::<Result<_>>()?, variables.collect::<Result<_>>()?);
        Ok(Loaded { raw: module as Raw, functions, variables })
    };
    // SAFETY: nothing else has seen the module.
    describe().inspect_err(|_| _ = unsafe { api::cuModuleUnload(module) })
}

/// Gives `work` the two options that collect the driver's log, and adds that to its error.
fn with_log<T>(work: impl FnOnce(*const c_int, *mut *mut c_void) -> Result<T>) -> Result<T> {
    let mut log = [0u8; 8192];
    let mut values = [log.as_mut_ptr().cast(), (log.len() - 1) as *mut c_void];
    work(ERROR_LOG_AND_SIZE.as_ptr(), values.as_mut_ptr()).map_err(|error| {
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        match error {
            Error::Driver { reason, .. } => Error::bad_image(format!("{reason}\n{log}").trim_end()),
            fault => fault,
        }
    })
}

/// The driver loads a relocatable cubin as it is, but refuses its kernels if it has variables.
fn link(cubin: &[u8]) -> Result<Vec<u8>> {
    let (mut linker, mut linked, mut bytes) = (null_mut(), null(), 0);
    // SAFETY: the outputs are locals. The linker ends before its log does, and after its result is copied.
    with_log(|options, values| unsafe {
        call!(cuLinkCreate_v2(2, options, values, &mut linker))?;
        let added = call!(cuLinkAddData_v2(
            linker,
            CUBIN_INPUT,
            cubin.as_ptr(),
            cubin.len(),
            c"the cubin".as_ptr(),
            0,
            null(),
            null_mut()
        ));
        let completed = added.and_then(|()| call!(cuLinkComplete(linker, &mut linked, &mut bytes)));
        let copy = completed.map(|()| std::slice::from_raw_parts(linked, bytes).to_vec());
        api::cuLinkDestroy(linker);
        copy
    })
}

fn function(
    module: CUmodule,
    kernel: &KernelDecl,
    max_shared: usize,
    has_clusters: bool,
) -> Result<Function> {
    let symbol = CString::new(&*kernel.symbol).map_err(Error::bad_image)?;
    let (mut function, mut threads, mut shared) = (null_mut(), 0, 0);
    // SAFETY: the module is live, and the outputs are locals.
    let max_shared = unsafe {
        call!(cuModuleGetFunction(&mut function, module, symbol.as_ptr()))?;
        call!(cuFuncGetAttribute(&mut threads, MAX_THREADS, function))?;
        call!(cuFuncGetAttribute(&mut shared, STATIC_SHARED, function))?;
        // This only lifts the 48 KiB limit. A launch gets what it asks for.
        call!(cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED, max_shared as c_int - shared))?;
        max_shared - shared as usize
    };
    let params = match &kernel.params {
        Some(known) => known.clone(),
        None => mangled::params(&kernel.symbol, params(function)?),
    };
    Ok(Function {
        raw: function as Raw,
        params,
        grid_sync: kernel.grid_sync,
        clusters: if has_clusters { clusters(function)? } else { Clusters::Unsupported },
        max_threads: threads as usize,
        max_shared,
    })
}

fn clusters(function: CUfunction) -> Result<Clusters> {
    let mut values = [0; 4];
    // SAFETY: the function is live, and the outputs are locals.
    unsafe {
        call!(cuFuncSetAttribute(function, ALLOWS_LARGE_CLUSTERS, 1))?;
        for (value, attribute) in values.iter_mut().zip(CLUSTERS_NEEDED_AND_SIZE) {
            call!(cuFuncGetAttribute(value, attribute, function))?;
        }
    }
    Ok(match values.map(|value| value.min(255) as u8) {
        [0, 0, ..] => Clusters::Optional,
        [_, 0, ..] => Clusters::Needed,
        [_, size @ ..] => Clusters::Fixed(size),
    })
}

fn params(function: CUfunction) -> Result<Vec<Type>> {
    type GetParamInfo = unsafe extern "C" fn(CUfunction, usize, *mut usize, *mut usize) -> c_int;
    // SAFETY: this is the function's signature in the version asked for.
    let get = unsafe { api::optional::<GetParamInfo>(c"cuFuncGetParamInfo", 12040) };
    let get = get.ok_or_else(|| Error::Unsupported {
        what: "a cubin",
        reason: "checking its launches needs a driver for CUDA 12.4 or later; load PTX instead"
            .into(),
    })?;
    let mut params = vec![];
    loop {
        let (mut offset, mut size) = (0, 0);
        // SAFETY: the function is live, and the outputs are locals.
        match unsafe { get(function, params.len(), &mut offset, &mut size) } {
            api::INVALID_VALUE => return Ok(params),
            code => check("cuFuncGetParamInfo", code)?,
        }
        params.push(Type::new(Kind::Unknown, size));
    }
}

fn variable(module: CUmodule, symbol: &str) -> Result<Option<(u64, usize)>> {
    let symbol = CString::new(symbol).map_err(Error::bad_image)?;
    let (mut address, mut bytes) = (0, 0);
    // SAFETY: the module is live, and the outputs are locals.
    match unsafe { call!(cuModuleGetGlobal_v2(&mut address, &mut bytes, module, symbol.as_ptr())) }
    {
        Err(Error::Driver { code: api::NOT_FOUND | api::INVALID_VALUE, .. }) => Ok(None),
        result => result.map(|()| Some((address, bytes))),
    }
}
