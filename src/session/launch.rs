//! Checks a launch against the kernel's signature, finds what it touches, and queues it.

use super::Stream;
use super::arg::{Arg, Args, Given};
use super::check::Check;
use super::module::{Kernel, Signature};
use super::order::{Use, Uses};
use super::state::State;
use crate::backend::Op;
use crate::types::limits::ARGUMENTS;
use crate::types::shape::{Kind, Type};
use crate::{Error, Grid, Result};
use smallvec::SmallVec;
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
        let (core, signature) = (self.core(), kernel.signature());
        let Signature { name, function, .. } = signature;
        let mut state = core.lock()?;
        core.id.admit(kernel.program.core.id)?;
        ARGUMENTS.check(args.len())?;
        let (expected, given) = (function.params.len(), passed(args).count());
        if given != expected {
            return Err(Error::ArgumentCount { kernel: name.to_string(), expected, given });
        }
        let Some(geometry) = grid.fit(function.max_threads, function.max_shared) else {
            let reason = grid.misfit(function.max_threads, function.max_shared);
            return Err(Error::BadGrid { kernel: name.to_string(), grid: Box::new(*grid), reason });
        };

        let (mut uses, mut addresses) = (Uses::new(), PerArgument::new());
        core.admit_all(&mut state, &mut uses, |state, uses| {
            addresses.clear();
            for (index, (arg, param)) in passed(args).zip(&function.params).enumerate() {
                addresses.push(
                    bind(state, arg, param, uses)
                        .map_err(|refusal| refusal.into_error(name, index))?,
                );
            }
            for arg in args {
                if let Given::Indirect { span, write } = &arg.0 {
                    uses.push(state.using(span, *write)?);
                }
            }
            kernel.program.uses.iter().for_each(|used| uses.push(used.clone()));
            state.follow_links(uses);
            Ok(())
        })?;
        if geometry.is_empty() {
            return Ok(());
        }

        let mut arguments = PerArgument::<*const c_void>::new();
        for (arg, address) in passed(args).zip(&addresses) {
            arguments.push(match &arg.0 {
                Given::Value { bytes, .. } => bytes.start().cast(),
                _ => std::ptr::from_ref(address).cast(),
            });
        }
        let op = Op::Launch { function: function.raw, geometry, arguments: &arguments };
        state.before(self.index(), &uses)?;
        state.schedule.suspect(self.index(), name);
        // SAFETY: the arguments match the parameters, the launch follows all work that conflicts
        // with `uses`, and the caller promises that it touches no more than those.
        let tick = unsafe { state.schedule.submit(self.index(), op) }?;
        state.after(tick, &uses)?;
        if core.check != Check::Off {
            return self.check_work(state, &uses, &format!("kernel `{name}`"));
        }
        Ok(())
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

/// Checks one argument and adds what it reaches to `uses`. Returns the address to pass for a handle.
#[inline(always)]
fn bind(
    state: &mut State,
    arg: &Arg<'_>,
    param: &Type,
    uses: &mut Uses,
) -> std::result::Result<u64, Refusal> {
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
            let key = state.key_for(span, write)?;
            let address = state.buffers[key].address + (span.offset + start) as u64;
            let align = param.pointee().align as u64;
            if address & (align - 1) != 0 && span.bytes > 0 {
                let given = format!("{} bytes past such an address", address % align);
                return Err(Refusal::Mismatch {
                    expected: format!("{param} at a multiple of {align} bytes"),
                    given,
                });
            }
            let may_hold_pointers =
                matches!(of.pointee().kind, Kind::Pointer | Kind::Struct | Kind::Unknown);
            if may_hold_pointers && state.buffers[key].is_nested() {
                uses.push(state.using_whole(key, !read_only && !param.only_reads()));
            } else {
                uses.push(Use::new(key, span, write));
            }
            Ok(address)
        }
        Given::Value { bytes, pointers: Some(pointers), .. } => {
            let mut outcome = Ok(0);
            pointers(0, &mut |offset| {
                // SAFETY: the element has a `DevicePtr` at this offset.
                let address = unsafe { bytes.start().add(offset).cast::<u64>().read_unaligned() };
                match state.owner_of(address) {
                    Ok(key) => {
                        uses.extend(key.map(|key| state.using_whole(key, !param.only_reads())))
                    }
                    Err(error) => outcome = Err(error.into()),
                }
            });
            outcome
        }
        _ => Ok(0),
    }
}
