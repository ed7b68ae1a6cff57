//! Checks a launch against the kernel's signature, and finds what it touches.

use super::arg::{Arg, Given};
use super::module::{Kernel, Signature};
use crate::backend::Op;
use crate::engine::Uses;
use crate::types::flow::Flows;
use crate::types::grid::Geometry;
use crate::types::param::Param;
use crate::types::pointer::{LIKELY_ADDRESSES, may_hide_address};
use crate::types::shape::{Kind, Type};
use crate::{Error, Result};
use smallvec::SmallVec;
use std::cell::Cell;
use std::ffi::c_void;
use std::fmt::Arguments;

/// A launch whose grid and whose number of arguments have been checked.
pub(crate) struct Launch<'a> {
    pub kernel: &'a Kernel,
    pub geometry: &'a Geometry,
    pub args: &'a [Arg<'a>],
    /// For each parameter, the address that it gets if it is given device memory.
    pub(super) addresses: &'a [Cell<u64>],
    /// For each parameter, where the driver finds its value.
    pub(super) values: &'a [*const c_void],
}

impl Launch<'_> {
    /// Checks the arguments, and declares what they and the module's variables use.
    #[inline(always)]
    pub fn declare(&self, uses: &mut Uses<'_>) -> Result<()> {
        let Signature { name, function, .. } = self.kernel.signature();
        let (flows, mut index) = (self.kernel.flows(), 0);
        for arg in self.args {
            if let Given::Indirect { span, write } = &arg.0 {
                uses.buffer(span, *write)?;
                continue;
            }
            let (param, first) = (&function.params[index], uses.count());
            self.addresses[index].set(bind(uses, arg, param, flows, name, index)?);
            if !flows.are_plain {
                uses.add_flow(first, flows.each[index]);
            }
            if flows.are_plain || !flows.each[index].has_addresses_inside() {
                uses.add_plain_writes(first);
            }
            index += 1;
        }
        self.kernel.program.declare(uses, flows);
        Ok(())
    }

    /// The operation, once `declare` has filled in the addresses.
    #[inline(always)]
    pub fn op(&self) -> Op<'_> {
        let function = self.kernel.signature().function.raw;
        Op::Launch { function, geometry: self.geometry, arguments: self.values }
    }
}

/// The arguments that match a parameter.
#[inline(always)]
pub(crate) fn passed<'a, 'b>(args: &'a [Arg<'b>]) -> impl Iterator<Item = &'a Arg<'b>> {
    args.iter().filter(|arg| !matches!(arg.0, Given::Indirect { .. }))
}

#[cold]
fn mismatch(kernel: &str, index: usize, expected: Arguments<'_>, given: Arguments<'_>) -> Error {
    let (expected, given) = (expected.to_string(), given.to_string());
    Error::ArgumentType { kernel: kernel.into(), position: index + 1, expected, given }
}

#[inline(always)]
pub(crate) fn check_type(
    arg: &Arg<'_>,
    declared: &Param,
    kernel: &str,
    index: usize,
) -> Result<()> {
    let param = &declared.of;
    let fits = match arg.0 {
        Given::Value { of: Some(of), .. } | Given::Memory { of, .. } => {
            return match declared.has_passed(of) {
                true => Ok(()),
                false => check_other_type(arg, of, declared, kernel, index),
            };
        }
        Given::Value { bytes, .. } => param.shape().size == bytes.len(),
        Given::Slice { .. } | Given::PartlyPinned => false,
        Given::Null | Given::Indirect { .. } => param.accepts(&Type::UNKNOWN.behind(Kind::Pointer)),
    };
    if !fits {
        return Err(mismatch(kernel, index, format_args!("{param}"), format_args!("{arg:?}")));
    }
    Ok(())
}

/// Checks an argument whose type, `of`, is not the one that last passed.
#[inline(never)]
fn check_other_type(
    arg: &Arg<'_>,
    of: &'static Type,
    declared: &Param,
    kernel: &str,
    index: usize,
) -> Result<()> {
    match declared.range_for(of).zip(arg.integer()) {
        Some((range, value)) if range.contains(&value) => Ok(()),
        Some((range, value)) => Err(mismatch(
            kernel,
            index,
            format_args!("{}, from {} to {}", declared.of, range.start(), range.end()),
            format_args!("{value}"),
        )),
        None => declared.check(of).map_err(|misfit| {
            mismatch(kernel, index, format_args!("{}", misfit.0), format_args!("{}", misfit.1))
        }),
    }
}

/// Checks one argument and declares what it reaches. Returns the address to pass for a handle.
#[inline(always)]
fn bind(
    uses: &mut Uses<'_>,
    arg: &Arg<'_>,
    declared: &Param,
    flows: &Flows,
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
        Given::Value { pointers, .. } if pointers.is_some() || flows.each[index].is_address() => {
            declare_value(uses, arg, declared, flows, index).map(|()| 0)
        }
        _ => Ok(0),
    }
}

/// Declares what a value's pointers lead to and, if the kernel may take them for addresses, its other words.
#[inline(never)]
pub(crate) fn declare_value(
    uses: &mut Uses<'_>,
    arg: &Arg<'_>,
    param: &Param,
    flows: &Flows,
    index: usize,
) -> Result<()> {
    let Given::Value { of, pointers, .. } = arg.0 else { return Ok(()) };
    let (write, mut value) = (!param.of.only_reads(), SmallVec::<[u8; 64]>::new());
    arg.append_value(param.size(), &mut value);
    let mut offsets = SmallVec::<[usize; 8]>::new();
    pointers.into_iter().for_each(|pointers| pointers(0, &mut |offset| offsets.push(offset)));
    let has_others = flows.each[index].is_address()
        && of.is_none_or(|of| pointers.is_none() || of.shape().has_wide_integers());
    let is_disguised = |word| {
        param.size() == 8
            && flows.each[index].follows[0]
            && may_hide_address(word)
            && word >= LIKELY_ADDRESSES.end
    };
    for (offset, &word) in (0..).step_by(8).zip(value.as_chunks().0) {
        match u64::from_ne_bytes(word) {
            word if offsets.binary_search(&offset).is_ok() => uses.pointer(word, write)?,
            word if has_others && is_disguised(word) => uses.any_address(),
            // A look at pinned memory must not wait for a kernel that is waiting for the host.
            word if has_others => uses.maybe_pointer(
                word,
                write,
                !flows.may_poll || param.of.shape().kind == Kind::Pointer,
            ),
            _ => {}
        }
    }
    Ok(())
}
