//! Grids, arguments, and the launch.

use super::arenas::ds_arena;
use super::arguments::{array, bad_enum, give, size};
use super::buffers::ds_buffer;
use super::modules::ds_kernel;
use super::objects::Id;
use super::rows::ds_rows;
use super::sessions::ds_stream;
use super::status::{Failure, Outcome, boundary, ds_status};
use super::types::number;
use crate::{Arg, Grid, bindings};
use std::ffi::c_void;

/// `<<<blocks, threads, shared_bytes>>>`. Unused axes are 1. A grid of no blocks launches nothing, which suits
/// empty data, and a block of no threads is a `DS_ERROR_BAD_GRID`.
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

fn one_dimensional(grid: Grid, shared_bytes: usize) -> ds_grid {
    ds_grid { blocks: [grid.blocks(), 1, 1], threads: [grid.threads(), 1, 1], shared_bytes }
}

/// A 1-D grid with at least `threads` threads, in blocks of the size that keeps the device fullest.
/// Does not block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_kernel_covering_grid(
    kernel: ds_kernel,
    threads: usize,
    out: *mut ds_grid,
) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe {
        give(out, || {
            Ok(one_dimensional(kernel.get()?.covering_grid(size("threads", threads)?)?, 0))
        })
    }
}

/// As many blocks of `threads` threads as the device can run at once, which is the most that a kernel with a
/// grid-wide barrier can have. If `threads` is 0, the block's size is chosen too. Does not block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_kernel_resident_grid(
    kernel: ds_kernel,
    threads: usize,
    shared_bytes: usize,
    out: *mut ds_grid,
) -> ds_status {
    let choose = || {
        let threads = Some(size("threads", threads)?).filter(|&threads| threads > 0);
        let grid = kernel.get()?.resident_grid(threads, size("shared_bytes", shared_bytes)?)?;
        Ok(one_dimensional(grid, shared_bytes))
    };
    // SAFETY: the header's rule for pointers.
    unsafe { give(out, choose) }
}

/// A buffer, for a pointer to any type.
pub const DS_ARG_BUFFER: u32 = 1;
/// A buffer that the kernel only reads, although its signature does not say so.
pub const DS_ARG_READ_ONLY: u32 = 2;
/// No parameter: a buffer that the kernel reads by an address that it computes.
pub const DS_ARG_ALSO_READS: u32 = 3;
/// No parameter: a buffer that the kernel may write by an address that it computes.
pub const DS_ARG_ALSO_WRITES: u32 = 4;
/// The table of rows.
pub const DS_ARG_ROWS: u32 = 5;
/// An arena, for a `devsession::Arena<T>`.
pub const DS_ARG_ARENA: u32 = 6;
/// A null pointer.
pub const DS_ARG_NULL: u32 = 7;
/// A 32-bit integer of either sign. For an integer of another size it counts as signed, and must fit.
pub const DS_ARG_INT32: u32 = 8;
/// A 64-bit integer of either sign, such as a `size_t`. For a smaller integer it counts as signed, and must fit.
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
    /// A `DS_ARG_` constant, or what `ds_arg_of` makes of one.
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
    pub(super) unsafe fn store<'a>(&'a self, place: &mut Arg<'a>) -> Outcome {
        let value = &self.value;
        if let DS_ARG_BUFFER | DS_ARG_READ_ONLY = self.kind {
            // SAFETY: the caller's promise.
            *place = bindings::handle_arg(
                unsafe { &value.buffer }.get()?,
                self.kind == DS_ARG_READ_ONLY,
            );
            return Ok(());
        }
        // SAFETY: the caller's promise, and the header's rule for pointers.
        *place = unsafe {
            match self.kind {
                DS_ARG_ALSO_READS => Arg::also_reads(value.buffer.get()?),
                DS_ARG_ALSO_WRITES => Arg::also_writes(value.buffer.get()?),
                DS_ARG_ROWS => bindings::handle_arg(&value.rows.get()?.memory, false),
                DS_ARG_ARENA => bindings::handle_arg(&value.arena.get()?.memory, false),
                DS_ARG_NULL => Arg::NULL,
                DS_ARG_INT32 => bindings::integer_arg(&value.int32),
                DS_ARG_INT64 => bindings::integer_arg(&value.int64),
                DS_ARG_FLOAT => Arg::new(&value.real32),
                DS_ARG_DOUBLE => Arg::new(&value.real64),
                DS_ARG_BYTES => bindings::bytes_arg(&*super::buffers::host_array(
                    "data",
                    value.bytes.data.cast(),
                    value.bytes.size,
                )?),
                other => match (other % (1 << 16), (other >> 16).checked_sub(1)) {
                    (kind @ (DS_ARG_BUFFER | DS_ARG_READ_ONLY), Some(of)) => bindings::numbers_arg(
                        value.buffer.get()?,
                        number("type", of)?,
                        kind == DS_ARG_READ_ONLY,
                    ),
                    (_, Some(_)) => return Err(bad_typed_kind(other)),
                    _ => return Err(bad_enum("kind", other)),
                },
            }
        };
        Ok(())
    }
}

#[cold]
fn bad_typed_kind(kind: u32) -> Failure {
    let message = format!(
        "`kind` is {}, which is none of its constants; `ds_arg_of` takes only what `ds_arg_buffer` or \
         `ds_arg_read_only` makes",
        kind as i32
    );
    Failure::new(ds_status::DS_ERROR_BAD_ENUM, message)
}

/// Queues a kernel, after checking the grid and the arguments against its signature. Does not block,
/// except in a checking mode. A kernel with a grid-wide barrier is launched cooperatively.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_launch(
    stream: ds_stream,
    kernel: ds_kernel,
    grid: ds_grid,
    args: *const ds_arg,
    count: usize,
) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe { launch(stream, kernel, grid, None, args, count) }
}

/// Like `ds_launch`, with the blocks in clusters of `cluster[0]` by `cluster[1]` by `cluster[2]`. That needs
/// sm_90 or later, and each must divide the grid's count. A kernel with sizes in `__cluster_dims__` needs only
/// `ds_launch`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ds_launch_clusters(
    stream: ds_stream,
    kernel: ds_kernel,
    grid: ds_grid,
    cluster: *const usize,
    args: *const ds_arg,
    count: usize,
) -> ds_status {
    // SAFETY: the header's rule for pointers.
    unsafe { launch(stream, kernel, grid, Some(cluster), args, count) }
}

/// # Safety
/// The header's rule for pointers.
#[inline(always)]
unsafe fn launch(
    stream: ds_stream,
    kernel: ds_kernel,
    grid: ds_grid,
    cluster: Option<*const usize>,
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
        let mut grid = Grid::new(blocks, threads).shared_bytes(shared_bytes);
        if let Some(cluster) = cluster {
            // SAFETY: the header's rule for pointers.
            let size = unsafe { &*array("cluster", cluster, 3)? };
            grid = grid.cluster((size[0], size[1], size[2]));
        }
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
