//! Checks a launch against the kernel's signature, finds what it touches, and queues it.

use super::arg::{Arg, Args, Given};
use super::check::{Check, report};
use super::module::{Kernel, Program, Signature};
use super::recording::log::Log;
use super::stream::Stream;
use crate::backend::Op;
use crate::engine::{Command, Uses};
use crate::types::buffer::Span;
use crate::types::grid::{Geometry, GridSync};
use crate::types::limits::ARGUMENTS;
use crate::types::param::Param;
use crate::types::shape::{Kind, Type};
use crate::{Error, Grid, Result};
use std::cell::Cell;
use std::ffi::c_void;
use std::fmt::Arguments;
use std::sync::Arc;
use std::sync::atomic::Ordering;

/// A launch with up to this many arguments keeps them on the stack.
const MAX_ON_STACK: usize = 16;

/// A launch whose number of arguments and whose grid have been checked.
struct Launch<'a> {
    program: &'a Program,
    signature: &'a Signature,
    geometry: Geometry,
    args: &'a [Arg<'a>],
    /// For each parameter: the address, if it is given a handle, and where its value is.
    addresses: &'a [Cell<u64>],
    values: &'a mut [*const c_void],
    checking: bool,
    /// The buffers whose guards to look at afterwards.
    checked: Option<Vec<Span>>,
}

impl Launch<'_> {
    /// Checks the arguments, and declares all but what stored addresses lead to.
    #[inline(always)]
    fn bind(&mut self, uses: &mut Uses<'_>) -> Result<()> {
        let Signature { name, function, .. } = self.signature;
        let mut index = 0;
        for arg in self.args {
            if let Given::Indirect { span, write } = &arg.0 {
                uses.buffer(span, *write)?;
                continue;
            }
            self.addresses[index].set(bind(uses, arg, &function.params[index], name, index)?);
            self.values[index] = match &arg.0 {
                Given::Value { bytes, .. } => bytes.start().cast(),
                _ => self.addresses[index].as_ptr().cast_const().cast(),
            };
            index += 1;
        }
        self.program.declare(uses);
        Ok(())
    }

    #[cold]
    fn record(&mut self, log: &Log, kernel: &Kernel) -> Result<()> {
        log.launch(kernel, self.geometry, self.args, |uses| self.bind(uses))
    }
}

impl Command for Launch<'_> {
    #[inline(always)]
    fn declare(&mut self, uses: &mut Uses<'_>) -> Result<()> {
        self.bind(uses)?;
        uses.follow_links(self.checking);
        if self.checking && !self.geometry.is_empty() && !uses.is_captured() {
            self.checked = Some(uses.spans());
        }
        Ok(())
    }

    #[inline(always)]
    fn op(&self) -> Option<Op<'_>> {
        let (function, geometry) = (self.signature.function.raw, self.geometry);
        (!geometry.is_empty()).then_some(Op::Launch { function, geometry, arguments: self.values })
    }

    #[inline(always)]
    fn kernel(&self) -> Option<&Arc<str>> {
        Some(&self.signature.name)
    }
}

impl Stream {
    /// Queues a kernel, after checking the grid and each argument against its real signature. Does
    /// not block. A kernel with a grid-wide barrier is launched cooperatively.
    ///
    /// A `const T*` parameter reads its buffer, and any other pointer may write it. The session
    /// also sees the buffers behind `DevicePtr`s in arguments that are passed by value, the module's
    /// variables, and addresses that [`store_address`](Self::store_address) stored. For other ways
    /// to a buffer, see [`Arg::also_reads`].
    ///
    /// # Safety
    /// The kernel must stay inside the memory that it is given, write nothing that counts as read,
    /// and be free of data races. With several streams, every buffer that it touches must be one
    /// that the session sees. In a session that spills, a buffer whose address a kernel stores for a
    /// later one must be [kept resident](Self::keep_resident) meanwhile.
    #[inline]
    pub unsafe fn launch(&self, kernel: &Kernel, grid: Grid, args: impl Args) -> Result<()> {
        // SAFETY: the caller's promise.
        args.with_args(|args| unsafe { self.launch_list(kernel, &grid, args) })
    }

    /// # Safety
    /// As for `launch`.
    unsafe fn launch_list(&self, kernel: &Kernel, grid: &Grid, args: &[Arg<'_>]) -> Result<()> {
        let (engine, program, signature) = (self.engine(), &*kernel.program, kernel.signature());
        let Signature { name, function, .. } = signature;
        let expected = function.params.len();
        let given = args.iter().filter(|arg| !matches!(arg.0, Given::Indirect { .. })).count();
        let geometry = grid.fit(function.max_threads, function.max_shared);
        let fits =
            engine.id() == program.engine.id() && args.len() <= ARGUMENTS.max && given == expected;
        let Some(mut geometry) = geometry.filter(|_| fits) else {
            return self.refuse_launch(kernel, grid, args.len(), given);
        };

        if function.grid_sync != GridSync::Never {
            geometry.cooperative = kernel.is_cooperative(grid, &geometry)?;
        }
        let checking = self.core().check != Check::Off;
        if checking {
            warn_of_signs(signature, args);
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
        let mut launch = Launch {
            program,
            signature,
            geometry,
            args,
            addresses,
            values,
            checking,
            checked: None,
        };
        if let Some(log) = &self.log {
            return launch.record(log, kernel);
        }
        // SAFETY: the arguments match the parameters, and the caller promises that the kernel
        // touches no more than what was declared.
        engine.making_way(|| unsafe { engine.submit(self.home(), &mut launch) })?;
        match launch.checked {
            Some(used) => self.check_work(&used, &format!("kernel `{name}`")),
            None => Ok(()),
        }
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

/// Reports, once for a kernel, an integer that it will read as another number.
#[cold]
fn warn_of_signs(signature: &Signature, args: &[Arg<'_>]) {
    let given = args.iter().filter(|arg| !matches!(arg.0, Given::Indirect { .. }));
    for (position, (arg, param)) in (1..).zip(given.zip(&signature.function.params)) {
        let Given::Value { bytes, of: Some(of), .. } = arg.0 else { continue };
        let (want, have) = (param.best_guess().shape(), of.shape());
        let differ = matches!(
            (want.kind, have.kind),
            (Kind::Signed, Kind::Unsigned) | (Kind::Unsigned, Kind::Signed)
        );
        if !differ || have.is_compound() || want.size != have.size {
            continue;
        }
        let mut wide = [0; 16];
        // SAFETY: an integer has no padding, and at most 8 bytes.
        unsafe { bytes.start().copy_to(wide.as_mut_ptr(), bytes.len()) };
        let unsigned = i128::from_le_bytes(wide);
        let signed = unsigned << (128 - 8 * bytes.len()) >> (128 - 8 * bytes.len());
        let (passed, read) =
            if want.kind == Kind::Signed { (unsigned, signed) } else { (signed, unsigned) };
        if passed != read && !signature.warned.swap(true, Ordering::Relaxed) {
            let (name, param) = (&signature.name, param.best_guess());
            report(format_args!(
                "argument {position} of kernel `{name}` is the {of} {passed}, which its {param} parameter reads as {read}"
            ));
        }
    }
}

#[cold]
fn mismatch(kernel: &str, index: usize, expected: Arguments<'_>, given: Arguments<'_>) -> Error {
    let (expected, given) = (expected.to_string(), given.to_string());
    Error::ArgumentType { kernel: kernel.into(), position: index + 1, expected, given }
}

#[inline(always)]
pub(super) fn check_type(
    arg: &Arg<'_>,
    declared: &Param,
    kernel: &str,
    index: usize,
) -> Result<()> {
    let param = &declared.of;
    let fits = match arg.0 {
        Given::Value { of: Some(of), .. } | Given::Memory { of, .. } => param.accepts(of),
        Given::Value { bytes, .. } => param.shape().size == bytes.len(),
        Given::Null | Given::Indirect { .. } => param.accepts(&Type::UNKNOWN.behind(Kind::Pointer)),
    };
    if !fits {
        return Err(mismatch(kernel, index, format_args!("{param}"), format_args!("{arg:?}")));
    }
    if let Given::Value { of: Some(of), .. } | Given::Memory { of, .. } = arg.0 {
        declared.check(of).map_err(|misfit| {
            mismatch(kernel, index, format_args!("{}", misfit.0), format_args!("{}", misfit.1))
        })?;
    }
    Ok(())
}

/// Checks one argument and declares what it reaches. Returns the address to pass for a handle.
#[inline(always)]
fn bind(
    uses: &mut Uses<'_>,
    arg: &Arg<'_>,
    declared: &Param,
    kernel: &str,
    index: usize,
) -> Result<u64> {
    let param = &declared.of;
    check_type(arg, declared, kernel, index)?;
    match &arg.0 {
        Given::Memory { span, start, of, read_only } => {
            let write = !read_only && !param.pointee().constant;
            let base = match of.pointee().kind {
                Kind::Pointer | Kind::Struct | Kind::Unknown => {
                    uses.pointers(span, write, !read_only && !param.only_reads())?
                }
                _ => uses.buffer(span, write)?,
            };
            let (address, align) = (base + *start as u64, param.pointee().align as u64);
            if address & (align - 1) != 0 && span.bytes > 0 {
                let past = address % align;
                return Err(mismatch(
                    kernel,
                    index,
                    format_args!("{param} at a multiple of {align} bytes"),
                    format_args!("{past} bytes past such an address"),
                ));
            }
            Ok(address)
        }
        Given::Value { bytes, pointers: Some(pointers), .. } => {
            let mut outcome = Ok(0);
            pointers(0, &mut |offset| {
                // SAFETY: the element has a `DevicePtr` at this offset.
                let address = unsafe { bytes.start().add(offset).cast::<u64>().read_unaligned() };
                if let Err(error) = uses.pointer(address, !param.only_reads()) {
                    outcome = Err(error);
                }
            });
            outcome
        }
        _ => Ok(0),
    }
}
