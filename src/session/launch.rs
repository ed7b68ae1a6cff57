//! Checks a launch against the kernel's signature, finds what it touches, and queues it.

use super::arg::{Arg, Args, Given};
use super::check::Check;
use super::module::{Kernel, Signature};
use super::stream::Stream;
use crate::backend::Op;
use crate::engine::{Command, Uses};
use crate::types::limits::ARGUMENTS;
use crate::types::shape::{Kind, Type};
use crate::{Error, Grid, Result};
use smallvec::SmallVec;
use std::cell::Cell;
use std::ffi::c_void;

type PerArgument<T> = SmallVec<[T; 16]>;

impl Stream {
    /// Queues a kernel, after checking the grid and each argument against its real signature. Does
    /// not block.
    ///
    /// A `const T*` parameter reads its buffer, and any other pointer may write it. The session
    /// also sees the buffers behind `DevicePtr`s in arguments that are passed by value, the module's
    /// variables, and addresses that [`store_address`](Self::store_address) stored. For other ways
    /// to a buffer, see [`Arg::also_reads`].
    ///
    /// # Safety
    /// The kernel must stay inside the memory that it is given, write nothing that counts as read,
    /// and be free of data races. With several streams, every buffer that it touches must be one
    /// that the session sees.
    #[inline]
    pub unsafe fn launch(&self, kernel: &Kernel, grid: Grid, args: impl Args) -> Result<()> {
        // SAFETY: the caller's promise.
        args.with_args(|args| unsafe { self.launch_list(kernel, &grid, args) })
    }

    /// # Safety
    /// As for `launch`.
    unsafe fn launch_list(&self, kernel: &Kernel, grid: &Grid, args: &[Arg<'_>]) -> Result<()> {
        let (engine, program) = (self.engine(), &*kernel.program);
        let Signature { name, function, .. } = kernel.signature();
        // A session that takes no work says so before anything else is wrong.
        let refuse = |error| engine.check_open().and(Err(error));
        if let Err(error) = engine.id().admit(program.engine.id()).and(ARGUMENTS.check(args.len()))
        {
            return refuse(error);
        }
        let (expected, given) = (function.params.len(), passed(args).count());
        if given != expected {
            return refuse(Error::ArgumentCount { kernel: name.to_string(), expected, given });
        }
        let Some(geometry) = grid.fit(function.max_threads, function.max_shared) else {
            let reason = grid.misfit(function.max_threads, function.max_shared);
            return refuse(Error::BadGrid {
                kernel: name.to_string(),
                grid: Box::new(*grid),
                reason,
            });
        };

        // The addresses of handles are filled in once the engine has checked them.
        let (mut addresses, mut arguments) =
            (PerArgument::new(), PerArgument::<*const c_void>::new());
        addresses.resize(given, Cell::new(0u64));
        for (arg, address) in passed(args).zip(&addresses) {
            arguments.push(match &arg.0 {
                Given::Value { bytes, .. } => bytes.start().cast(),
                _ => address.as_ptr().cast_const().cast(),
            });
        }
        let (checking, mut checked) = (self.core().check != Check::Off, None);
        let declare = |uses: &mut Uses<'_>| {
            for (index, (arg, param)) in passed(args).zip(&function.params).enumerate() {
                let address =
                    bind(uses, arg, param).map_err(|refusal| refusal.into_error(name, index));
                addresses[index].set(address?);
            }
            if given < args.len() {
                for arg in args {
                    if let Given::Indirect { span, write } = &arg.0 {
                        uses.buffer(span, *write)?;
                    }
                }
            }
            program.declare(uses);
            uses.follow_links(checking);
            if geometry.is_empty() {
                return Ok(None);
            }
            if checking {
                checked = (!uses.is_captured()).then(|| uses.spans());
            }
            let op = Op::Launch { function: function.raw, geometry, arguments: &arguments };
            Ok(Some(Command { op, kernel: Some(name) }))
        };
        // SAFETY: the arguments match the parameters, and the caller promises that the kernel
        // touches no more than what was declared.
        unsafe { engine.submit(self.place(), declare) }?;
        checked.map_or(Ok(()), |used| self.check_work(&used, &format!("kernel `{name}`")))
    }
}

/// The arguments that stand for a parameter.
#[inline]
fn passed<'a, 'b>(args: &'a [Arg<'b>]) -> impl Iterator<Item = &'a Arg<'b>> {
    args.iter().filter(|arg| !matches!(arg.0, Given::Indirect { .. }))
}

enum Refusal {
    Mismatch { expected: String, given: String },
    Other(Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl Refusal {
    #[cold]
    fn into_error(self, kernel: &str, index: usize) -> Error {
        match self {
            Self::Mismatch { expected, given } => {
                Error::ArgumentType { kernel: kernel.into(), position: index + 1, expected, given }
            }
            Self::Other(error) => error,
        }
    }
}

/// Checks one argument and declares what it reaches. Returns the address to pass for a handle.
#[inline(always)]
fn bind(uses: &mut Uses<'_>, arg: &Arg<'_>, param: &Type) -> std::result::Result<u64, Refusal> {
    let fits = match arg.0 {
        Given::Value { of: Some(of), .. } | Given::Memory { of, .. } => param.accepts(of),
        Given::Value { bytes, .. } => param.shape().size == bytes.len(),
        Given::Null | Given::Indirect { .. } => param.accepts(&Type::UNKNOWN.behind(Kind::Pointer)),
    };
    if !fits {
        return Err(Refusal::Mismatch { expected: param.to_string(), given: format!("{arg:?}") });
    }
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
                let given = format!("{} bytes past such an address", address % align);
                return Err(Refusal::Mismatch {
                    expected: format!("{param} at a multiple of {align} bytes"),
                    given,
                });
            }
            Ok(address)
        }
        Given::Value { bytes, pointers: Some(pointers), .. } => {
            let mut outcome = Ok(0);
            pointers(0, &mut |offset| {
                // SAFETY: the element has a `DevicePtr` at this offset.
                let address = unsafe { bytes.start().add(offset).cast::<u64>().read_unaligned() };
                if let Err(error) = uses.pointer(address, !param.only_reads()) {
                    outcome = Err(error.into());
                }
            });
            outcome
        }
        _ => Ok(0),
    }
}
