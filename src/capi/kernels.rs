//! Compiling and launching.

use super::arguments::{Growing, array, bad_enum, output, size, string};
use super::buffers::{ds_buffer, give_buffer};
use super::objects::{self, Id, Kind, Object};
use super::rows::{ds_arena, ds_rows};
use super::sessions::{ds_session, ds_stream};
use super::status::{Outcome, boundary, ds_status};
use crate::{Arg, CompileOptions, Grid, Kernel, Module, Session, untyped};
use parking_lot::Mutex;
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

objects::id!(ds_module: Module((Module, Mutex<Vec<(String, u64)>>)), |self| self.id);
objects::id!(ds_kernel: Kernel(Kernel), |self| self.id);

/// What to tell the compiler. Each list ends with a null pointer, and may itself be null.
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
}

// SAFETY: it holds only an integer and raw pointers.
unsafe impl Growing for ds_compile_options {
    const FIRST_SIZE: usize = 32;
}

/// `<<<blocks, threads, shared_bytes>>>`. Unused axes are 1; a 0 launches nothing.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct ds_grid {
    /// Along x, y and z.
    pub blocks: [usize; 3],
    /// In each block, along x, y and z.
    pub threads: [usize; 3],
    /// Each block's `extern __shared__` memory.
    pub shared_bytes: usize,
}

/// A buffer, for a pointer to any type.
pub const DS_ARG_BUFFER: u32 = 1;
/// A buffer that the kernel only reads, although its signature does not say so.
pub const DS_ARG_READ_ONLY: u32 = 2;
/// No parameter: a buffer that the kernel reads through a struct or a table.
pub const DS_ARG_ALSO_READS: u32 = 3;
/// No parameter: a buffer that the kernel may write through a struct or a table.
pub const DS_ARG_ALSO_WRITES: u32 = 4;
/// The table of rows.
pub const DS_ARG_ROWS: u32 = 5;
/// An arena, for a `devsession::Arena<T>`.
pub const DS_ARG_ARENA: u32 = 6;
/// A null pointer.
pub const DS_ARG_NULL: u32 = 7;
/// A 32-bit integer of either sign.
pub const DS_ARG_INT32: u32 = 8;
/// A 64-bit integer of either sign, such as a `size_t`.
pub const DS_ARG_INT64: u32 = 9;
/// A `float`.
pub const DS_ARG_FLOAT: u32 = 10;
/// A `double`.
pub const DS_ARG_DOUBLE: u32 = 11;
/// Any value of the parameter's size, such as a struct.
pub const DS_ARG_BYTES: u32 = 12;

/// A value in host memory, which is read during `ds_launch`.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct ds_bytes {
    /// Its address.
    pub data: *const c_void,
    /// Its size.
    pub size: usize,
}

/// The member that an argument's kind names.
#[repr(C)]
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "the kinds describe them")]
pub union ds_arg_value {
    pub buffer: ds_buffer,
    pub rows: ds_rows,
    pub arena: ds_arena,
    pub int32: i32,
    pub int64: i64,
    pub real32: f32,
    pub real64: f64,
    pub bytes: ds_bytes,
}

/// One argument of a launch. The `ds_arg_` helpers at the end of this header make them.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ds_arg {
    /// A `DS_ARG_` constant.
    pub kind: u32,
    /// What is passed.
    pub value: ds_arg_value,
}

impl ds_arg {
    /// Builds the argument where it is wanted, since moving it there would cost as much again.
    ///
    /// # Safety
    /// The member that `kind` names is set.
    #[inline(always)]
    unsafe fn store<'a>(&'a self, place: &mut Arg<'a>) -> Outcome {
        let value = &self.value;
        if let DS_ARG_BUFFER | DS_ARG_READ_ONLY = self.kind {
            // SAFETY: the caller's promise.
            *place =
                untyped::handle_arg(unsafe { &value.buffer }.get()?, self.kind == DS_ARG_READ_ONLY);
            return Ok(());
        }
        // SAFETY: the caller's promise, and the header's rule for pointers.
        *place = unsafe {
            match self.kind {
                DS_ARG_ALSO_READS => Arg::also_reads(value.buffer.get()?),
                DS_ARG_ALSO_WRITES => Arg::also_writes(value.buffer.get()?),
                DS_ARG_ROWS => untyped::handle_arg(value.rows.get()?.0, false),
                DS_ARG_ARENA => untyped::handle_arg(value.arena.get()?.0, false),
                DS_ARG_NULL => Arg::NULL,
                DS_ARG_INT32 => Arg::new(&value.int32),
                DS_ARG_INT64 => Arg::new(&value.int64),
                DS_ARG_FLOAT => Arg::new(&value.real32),
                DS_ARG_DOUBLE => Arg::new(&value.real64),
                DS_ARG_BYTES => {
                    untyped::bytes_arg(&*array("data", value.bytes.data.cast(), value.bytes.size)?)
                }
                other => return Err(bad_enum("kind", other)),
            }
        };
        Ok(())
    }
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
        Ok(strings(options.instances)
            .fold(all, |all, instance| all.instance(instance.to_string_lossy())))
    }
}

/// # Safety
/// `out` is null or writable.
unsafe fn give_module(
    session: ds_session,
    out: *mut ds_module,
    make: impl FnOnce(&Session) -> Outcome<Module>,
) -> ds_status {
    boundary(|| {
        // SAFETY: the caller's promise.
        let (out, open) = (unsafe { output(out) }?, session.get()?);
        out.write(ds_module {
            id: objects::insert(
                Kind::Module,
                session.stream.id,
                Object::Module((make(&open)?, Mutex::default())),
            )?,
        });
        Ok(())
    })
}

/// Compiles and loads CUDA C++ source. `options` may be null.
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

/// Like `ds_compile`, for a file.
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

/// Loads PTX or a cubin, which needs a GPU.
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
            Ok(open.load(&*array("image", image.cast::<u8>(), bytes)?)?)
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
        let (module, mut kernels, owner) = (&held.0, held.1.lock(), held.owner);
        let id = match kernels.iter().find(|(known, _)| *known == name) {
            Some(&(_, id)) => id,
            None => {
                let id =
                    objects::insert(Kind::Kernel, owner, Object::Kernel(module.kernel(&name)?))?;
                kernels.push((name.into(), id));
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
        give_buffer(out, || Ok(module.get()?.0.symbol(&string("name", name)?.to_string_lossy())?))
    }
}

/// Releases a module with its kernels and variables. Blocks until the device is idle.
#[unsafe(no_mangle)]
pub extern "C" fn ds_module_unload(module: ds_module) -> ds_status {
    boundary(|| {
        let Object::Module((_module, kernels)) = objects::remove(Kind::Module, module.id)? else {
            unreachable!()
        };
        // A session that is closing may have released them already.
        kernels
            .into_inner()
            .into_iter()
            .for_each(|(_, id)| drop(objects::remove(Kind::Kernel, id)));
        Ok(())
    })
}

/// Queues a kernel, after checking the grid and the arguments against its signature. Does not block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_launch(
    stream: ds_stream,
    kernel: ds_kernel,
    grid: ds_grid,
    args: *const ds_arg,
    count: usize,
) -> ds_status {
    boundary(|| {
        let (stream, kernel) = stream.get_with(kernel)?;
        let ds_grid { blocks: [bx, by, bz], threads: [tx, ty, tz], shared_bytes } = grid;
        if (bx | by | bz | tx | ty | tz | shared_bytes) > isize::MAX as usize {
            size(
                "a count in `grid`",
                [by, bz, tx, ty, tz, shared_bytes].into_iter().fold(bx, usize::max),
            )?;
        }
        let [blocks, threads] =
            [(bx, by, bz), (tx, ty, tz)].map(|(x, y, z)| (x as i64, y as i64, z as i64));
        let grid = Grid::new(blocks, threads).shared_bytes(shared_bytes);
        // SAFETY: the header's rule for pointers.
        let args = unsafe { &*array("args", args, count)? };
        let (mut few, mut many) = ([Arg::NULL; 8], vec![]);
        let list = few.get_mut(..count).unwrap_or_else(|| {
            many.resize(count, Arg::NULL);
            &mut many
        });
        // SAFETY: the header's rule for pointers; the kernel is the caller's to answer for.
        unsafe {
            args.iter().zip(&mut *list).try_for_each(|(arg, place)| arg.store(place))?;
            Ok(stream.launch(&kernel, grid, &*list)?)
        }
    })
}
