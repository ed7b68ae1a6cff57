//! `run`, the one function that queues or records a command, and `launch`, which leads to it.

use super::arg::{Arg, Args, Given};
use super::check::Check;
use super::command::Command;
use super::journal::Writer;
use super::launch::{Launch, passed};
use super::module::Kernel;
use super::stream::Stream;
use crate::backend::Direction;
use crate::engine::Uses;
use crate::types::handle::Span;
use crate::types::limits::ARGUMENTS;
use crate::types::param::Param;
use crate::types::pitched::PitchedCopy;
use crate::{Error, Grid, Result};
use smallvec::SmallVec;
use std::cell::{Cell, OnceCell};
use std::ffi::c_void;
use std::sync::Arc;

/// A launch with up to this many arguments keeps them on the stack.
const MAX_ON_STACK: usize = 16;

impl Stream {
    /// Records the command, or else queues it in order with its uses and, in a checking mode, looks at
    /// what a kernel has done.
    ///
    /// # Safety
    /// A kernel touches nothing but what its launch declares, in the way that it says.
    #[inline(always)]
    pub(crate) unsafe fn run(&self, command: &Command<Launch<'_>>) -> Result<()> {
        if let Some(recorder) = self.recorder() {
            return recorder.record(command);
        }
        let kernel = match command {
            Command::Launch(launch) => Some(&launch.kernel.signature().name),
            _ => None,
        };
        let writer = kernel.map_or(Writer::Data, Writer::Kernel);
        self.journal(writer, |uses| command.declare(uses).map(drop))?;
        if let Some(kernel) = kernel.filter(|_| self.core().check != Check::Off) {
            // SAFETY: the caller's promise.
            return unsafe { self.run_checked(command, kernel) };
        }
        // SAFETY: the caller's promise. The host touches pinned memory only after waiting for its uses.
        unsafe {
            self.engine().submit(
                self.in_engine(),
                kernel,
                #[inline(always)]
                |uses| {
                    let addresses = command.declare(uses)?;
                    if kernel.is_some() {
                        uses.follow_links(false);
                    }
                    Ok(addresses)
                },
                #[inline(always)]
                |addresses| command.op(addresses),
            )
        }
    }

    /// # Safety
    /// As for `run`.
    #[cold]
    unsafe fn run_checked(&self, launch: &Command<Launch<'_>>, kernel: &Arc<str>) -> Result<()> {
        let (mut used, watch) = (None, OnceCell::new());
        let declare = |uses: &mut Uses<'_>| {
            let (addresses, direct) = (launch.declare(uses)?, uses.count());
            uses.follow_links(true);
            used = (launch.has_work() && !uses.is_captured()).then(|| uses.spans());
            Ok((addresses, self.watch(uses, kernel, direct)))
        };
        let op = |(addresses, made): (_, Option<_>)| {
            Some(launch.op(addresses)?.under(made.map(|made| watch.get_or_init(|| made))))
        };
        // SAFETY: as in `run`.
        unsafe { self.engine().submit(self.in_engine(), Some(kernel), declare, op) }?;
        used.map_or(Ok(()), |used| self.check_kernel(&used, kernel, watch.get()))
    }

    /// Runs a `Command::Copy`.
    #[inline]
    pub(crate) fn run_copy(
        &self,
        [to, from]: [Span; 2],
        rows: PitchedCopy,
        direction: Direction,
    ) -> Result<()> {
        // SAFETY: it is no launch.
        unsafe { self.run(&Command::Copy { to, from, rows, direction }) }
    }

    /// Queues a kernel, after checking the grid and each argument against its real signature. Does not
    /// block, except in a checking mode. A kernel with a grid-wide barrier is launched cooperatively.
    ///
    /// An integer parameter takes any integer whose value it can hold.
    ///
    /// A `const T*` parameter reads its buffer, and any other pointer may write it. The kernel is also in
    /// order with its module's variables, and with whatever an address that it may follow leads to, wherever
    /// that address is kept.
    ///
    /// # Safety
    /// The kernel must stay inside the memory that it is given or that addresses lead it to, write nothing
    /// that counts as read, and be free of data races. No slice from `as_slice` or `as_mut_slice` may be in use
    /// for pinned memory that it writes, nor a mutable one for memory that it reads.
    #[inline]
    pub unsafe fn launch(&self, kernel: &Kernel, grid: Grid, args: impl Args) -> Result<()> {
        // SAFETY: the caller's promise.
        args.with_args(|args| unsafe { self.launch_list(kernel, &grid, args) })
    }

    /// # Safety
    /// As for `launch`.
    unsafe fn launch_list(&self, kernel: &Kernel, grid: &Grid, args: &[Arg<'_>]) -> Result<()> {
        let (engine, program, signature) = (self.engine(), &*kernel.program, kernel.signature());
        let function = &signature.function;
        let expected = function.params.len();
        let given = passed(args).count();
        let mut geometry = grid.fit(function.max_threads, function.max_shared);
        let fits =
            engine.id() == program.engine.id() && args.len() <= ARGUMENTS.max && given == expected;
        let (Some(geometry), true) = (&mut geometry, fits) else {
            if args.iter().any(|arg| matches!(arg.0, Given::Slice { .. })) {
                // SAFETY: the caller's promise.
                return unsafe { self.launch_parts(kernel, grid, args) };
            }
            return self.refuse_launch(kernel, grid, args.len(), given);
        };

        if signature.needs_fitting | grid.has_clusters() {
            kernel.fit_to_device(grid, geometry)?;
        }

        let mut few = ([0; MAX_ON_STACK], [std::ptr::null(); MAX_ON_STACK]);
        let mut many;
        let (addresses, values) = if given <= MAX_ON_STACK {
            (&mut few.0[..given], &mut few.1[..given])
        } else {
            many = (vec![0; given], vec![std::ptr::null(); given]);
            (&mut many.0[..], &mut many.1[..])
        };
        let addresses = Cell::from_mut(addresses).as_slice_of_cells();
        let (mut any_copy, mut copies) = (false, None);
        let pairs = passed(args).zip(&function.params);
        for ((value, address), (arg, param)) in values.iter_mut().zip(addresses).zip(pairs) {
            *value = match &arg.0 {
                Given::Value { bytes, .. } => {
                    any_copy |= needs_copy(arg, param);
                    bytes.start().cast()
                }
                _ => address.as_ptr().cast_const().cast(),
            };
        }
        if any_copy {
            pass_copies(args, &function.params, values, copies.insert(SmallVec::new()));
        }
        let launch = Launch { kernel, geometry, args, addresses, values };
        // SAFETY: the caller's promise.
        unsafe { self.run(&Command::Launch(launch)) }
    }

    /// Launches with each slice as two arguments.
    ///
    /// # Safety
    /// As for `launch`.
    #[inline(never)]
    unsafe fn launch_parts(&self, kernel: &Kernel, grid: &Grid, args: &[Arg<'_>]) -> Result<()> {
        let parts: SmallVec<[_; MAX_ON_STACK]> = args.iter().flat_map(Arg::parts).collect();
        // SAFETY: the caller's promise.
        unsafe { self.launch_list(kernel, grid, &parts) }
    }

    /// The first thing that is wrong with a launch of `args` arguments, `given` of them for
    /// parameters.
    #[cold]
    fn refuse_launch(&self, kernel: &Kernel, grid: &Grid, args: usize, given: usize) -> Result<()> {
        self.engine().check_open()?;
        self.engine().id().admit(kernel.program.engine.id())?;
        ARGUMENTS.check(args)?;
        let function = &kernel.signature().function;
        Err(match function.params.len() {
            expected if given != expected => {
                Error::ArgumentCount { kernel: kernel.name().into(), expected, given }
            }
            _ => kernel.bad_grid(grid, grid.misfit(function.max_threads, function.max_shared)),
        })
    }
}

/// Whether a value has padding to clear, or is narrower than its parameter. A wider integer needs no
/// copy, since its low bytes come first.
#[inline(always)]
fn needs_copy(arg: &Arg<'_>, param: &Param) -> bool {
    matches!(arg.0, Given::Value { bytes, padding, .. } if padding.is_some() || bytes.len() < param.size())
}

/// Points the value of each argument that needs a copy to one in `copies`.
fn pass_copies(
    args: &[Arg<'_>],
    params: &[Param],
    values: &mut [*const c_void],
    copies: &mut SmallVec<[u8; 512]>,
) {
    let copied =
        || passed(args).zip(params).enumerate().filter(|(_, (arg, param))| needs_copy(arg, param));
    copied().for_each(|(_, (arg, param))| arg.append_value(param.size(), copies));
    let mut start = 0;
    for (index, (_, param)) in copied() {
        values[index] = copies[start..].as_ptr().cast();
        start += param.size();
    }
}
