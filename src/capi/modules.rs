//! Compiling and loading, and a module's kernels and variables.

use super::arguments::{Growing, bad_enum, give, output, size, string};
use super::buffers::{ds_buffer, give_buffer};
use super::objects::{self, Id, Kind, ModuleObject, Object};
use super::sessions::ds_session;
use super::status::{Outcome, boundary, ds_status};
use crate::types::fork::Process;
use crate::types::lock::{Lock, Rank};
use crate::{CompileOptions, Error, Kernel, Module, Session};
use std::collections::HashMap;
use std::ffi::{OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;

/// Code that is loaded in a session.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct ds_module {
    /// Private.
    pub id: u64,
}

/// A `__global__` function. It lives as long as its module.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct ds_kernel {
    /// Private.
    pub id: u64,
}

objects::id!(ds_module: Module(ModuleObject), |self| self.id);
objects::id!(ds_kernel: Kernel(Kernel), |self| self.id);

/// The option's own default.
pub const DS_SWITCH_DEFAULT: u32 = 0;
/// The option is on.
pub const DS_SWITCH_ON: u32 = 1;
/// The option is off.
pub const DS_SWITCH_OFF: u32 = 2;

/// What to tell the compiler. Zero is each field's default. Each list ends with a null pointer.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct ds_compile_options {
    /// `sizeof(ds_compile_options)`.
    pub struct_size: usize,
    /// Each is `NAME=VALUE`, or `NAME` for the value 1.
    pub defines: *const *const c_char,
    /// Folders to search for headers.
    pub include_dirs: *const *const c_char,
    /// The instances of template kernels, such as `scale<float>`.
    pub instances: *const *const c_char,
    /// Other options of NVRTC's, each as one argument.
    pub flags: *const *const c_char,
    /// Such as `sm_90a`. The default is the GPU's own.
    pub architecture: *const c_char,
    /// The most registers that a thread may use.
    pub max_registers: usize,
    /// The C++ standard: 11, 14, 17 or 20. The default is 17.
    pub standard: u32,
    /// A `DS_SWITCH_` constant, for `--use_fast_math`. The default is off.
    pub fast_math: u32,
    /// A `DS_SWITCH_` constant: whether `a * b + c` may be fused. The default is on.
    pub fmad: u32,
    /// A `DS_SWITCH_` constant, for `-lineinfo`. The default is on in the checking modes.
    pub line_info: u32,
    /// Other files, whose functions and variables the kernels can use.
    pub linked_files: *const *const c_char,
    /// Headers as text, which an `#include` finds before any file: a name, its text, the next name, and so on.
    pub headers: *const *const c_char,
}

// SAFETY: it holds only integers and raw pointers.
unsafe impl Growing for ds_compile_options {
    const FIRST_SIZE: usize = 32;
}

/// # Safety
/// The header's rule for pointers.
unsafe fn compile_options(options: *const ds_compile_options) -> Outcome<CompileOptions> {
    let mut all = CompileOptions::new();
    if options.is_null() {
        return Ok(all);
    }
    // SAFETY: the caller's promise; each list is read up to its null.
    unsafe {
        let strings = |list: *const *const c_char| {
            let pointers = (0..)
                .map(move |index| if list.is_null() { std::ptr::null() } else { *list.add(index) });
            pointers.map_while(|pointer| string("", pointer).ok())
        };
        let options = ds_compile_options::read("options", options)?;
        for define in strings(options.defines).map(|define| define.to_string_lossy()) {
            let (name, value) = define.split_once('=').unwrap_or((&define, "1"));
            all = all.define(name, value);
        }
        all = strings(options.include_dirs)
            .fold(all, |all, folder| all.include_dir(OsStr::from_bytes(folder.to_bytes())));
        all = strings(options.linked_files)
            .fold(all, |all, file| all.link(OsStr::from_bytes(file.to_bytes())));
        let mut headers = strings(options.headers).map(|part| part.to_string_lossy().into_owned());
        while let Some(name) = headers.next() {
            let missing = || Error::invalid("headers", format!("{name:?} has no text after it"));
            all = all.header(&name, headers.next().ok_or_else(missing)?);
        }
        all = strings(options.instances)
            .fold(all, |all, instance| all.instance(instance.to_string_lossy()));
        all = strings(options.flags).fold(all, |all, flag| all.flag(flag.to_string_lossy()));
        if let Ok(name) = string("", options.architecture) {
            all = all.architecture(name.to_string_lossy());
        }
        with_numbers(all, &options)
    }
}

fn with_numbers(mut all: CompileOptions, options: &ds_compile_options) -> Outcome<CompileOptions> {
    if options.max_registers != 0 {
        let count = size("max_registers", options.max_registers)?;
        all = all.max_registers(count.try_into().unwrap_or(u32::MAX));
    }
    if options.standard != 0 {
        all = all.standard(options.standard);
    }
    let switch = |all, name, value, set: fn(CompileOptions, bool) -> CompileOptions| match value {
        DS_SWITCH_DEFAULT => Ok(all),
        DS_SWITCH_ON | DS_SWITCH_OFF => Ok(set(all, value == DS_SWITCH_ON)),
        other => Err(bad_enum(name, other)),
    };
    all = switch(all, "fast_math", options.fast_math, CompileOptions::fast_math)?;
    all = switch(all, "fmad", options.fmad, CompileOptions::fmad)?;
    switch(all, "line_info", options.line_info, CompileOptions::line_info)
}

/// # Safety
/// `out` is null or writable.
unsafe fn give_module(
    session: ds_session,
    out: *mut ds_module,
    make: impl FnOnce(&Session) -> Outcome<Module>,
) -> ds_status {
    let register = || {
        let open = session.get()?;
        let kernels = Lock::new(Rank::CKernels, HashMap::new());
        let module = Object::Module(ModuleObject {
            module: make(&open)?,
            process: Process::current(),
            kernels,
        });
        Ok(ds_module { id: objects::insert(Kind::Module, session.stream.id, module)? })
    };
    // SAFETY: the caller's promise.
    unsafe { give(out, register) }
}

/// Compiles and loads the device code in CUDA C++ source. `options` may be null. It blocks while it
/// compiles, and on a GPU until the session's running kernels are done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_compile(
    session: ds_session,
    source: *const c_char,
    options: *const ds_compile_options,
    out: *mut ds_module,
) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe {
        give_module(session, out, |open| {
            Ok(open.compile_with(
                &string("source", source)?.to_string_lossy(),
                &compile_options(options)?,
            )?)
        })
    }
}

/// Like `ds_compile`, for a file. It blocks likewise.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_compile_file(
    session: ds_session,
    path: *const c_char,
    options: *const ds_compile_options,
    out: *mut ds_module,
) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe {
        give_module(session, out, |open| {
            Ok(open.compile_file(
                OsStr::from_bytes(string("path", path)?.to_bytes()),
                &compile_options(options)?,
            )?)
        })
    }
}

/// Loads PTX, a cubin or a fatbin, which needs a GPU. It blocks until the session's running kernels are done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_load(
    session: ds_session,
    image: *const c_void,
    bytes: usize,
    out: *mut ds_module,
) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe {
        give_module(session, out, |open| {
            Ok(open.load(&*super::buffers::host_array("image", image.cast::<u8>(), bytes)?)?)
        })
    }
}

/// The kernel with this name, as the source writes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_module_kernel(
    module: ds_module,
    name: *const c_char,
    out: *mut ds_kernel,
) -> ds_status {
    boundary(|| {
        // SAFETY: the header's rule for pointers.
        let (name, out) = unsafe { (string("name", name)?.to_string_lossy(), output(out)?) };
        let held = module.get()?;
        held.process.check()?;
        let mut kernels = held.kernels.lock();
        let id = match kernels.get(&*name) {
            Some(&id) => id,
            None => {
                let id = objects::insert(
                    Kind::Kernel,
                    held.owner,
                    Object::Kernel(held.module.kernel(&name)?),
                )?;
                kernels.insert(name.into(), id);
                id
            }
        };
        out.write(ds_kernel { id });
        Ok(())
    })
}

/// A `__device__` or `__constant__` variable as a buffer, to read and write like any other.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_module_symbol(
    module: ds_module,
    name: *const c_char,
    out: *mut ds_buffer,
) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe {
        give_buffer(out, || {
            Ok(module.get()?.module.symbol(&string("name", name)?.to_string_lossy())?)
        })
    }
}

/// Releases a module with its kernels and variables. Does not block: the code stays loaded for queued
/// work, and for a recording or a graph that uses it.
#[unsafe(no_mangle)]
pub extern "C" fn ds_module_unload(module: ds_module) -> ds_status {
    boundary(|| {
        let Object::Module(removed) = objects::remove(Kind::Module, module.id)? else {
            unreachable!()
        };
        if removed.process.has_forked() {
            return Ok(());
        }
        let kernels = std::mem::take(&mut *removed.kernels.lock());
        // A session that is closing may have released them already.
        kernels.into_values().for_each(|id| drop(objects::remove(Kind::Kernel, id)));
        Ok(())
    })
}
