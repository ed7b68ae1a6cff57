//! One recorded operation.

use crate::backend::{Direction, Node, Raw, Value};
use crate::driver::owned::OwnedResource;
use crate::engine::{Rehearsal, Uses};
use crate::host::bytes::Bytes;
use crate::host::memcpy;
use crate::session::arg::{Arg, Given};
use crate::session::module::Kernel;
use crate::types::buffer::Span;
use crate::types::grid::Geometry;
use crate::types::param::Param;
use crate::types::pitched::{Pitched, PitchedCopy};
use std::sync::Arc;

/// Keeps something alive for as long as a step is.
pub(super) type Life = Arc<dyn Send + Sync>;

/// Memory that a step uses.
#[derive(Clone, Copy)]
pub(super) struct Operand {
    pub span: Span,
    pub write: bool,
    /// What its address must be a multiple of, if the step is given that address afresh in each
    /// replay. `None` if the work finds the memory some other way, so that no other would do.
    pub align: Option<usize>,
}

pub(super) enum Passed {
    /// `is_plain` unless it is known to hold a pointer.
    Value {
        bytes: Value,
        is_plain: bool,
    },
    Address {
        operand: usize,
        offset: usize,
    },
}

pub(super) enum Work {
    Launch {
        kernel: Kernel,
        geometry: Geometry,
        arguments: Vec<Passed>,
    },
    /// To the first operand, from the second.
    Copy {
        copy: PitchedCopy,
        direction: Direction,
        _pinned: Option<Life>,
    },
    Fill {
        layout: Pitched,
        pattern: u32,
        width: usize,
    },
    /// What a borrower queued.
    Foreign {
        graph: Raw,
        _owned: OwnedResource,
    },
}

/// What a step must stay in order with, besides the steps whose operands conflict with its own.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Order {
    Nothing,
    /// Foreign work, which may use exposed buffers and a library's workspace without telling.
    Foreign,
    /// It may follow a pointer that the session can't see, as work on a single stream may.
    Everything,
}

pub(super) struct Step {
    pub work: Work,
    pub operands: Vec<Operand>,
    pub order: Order,
}

pub(super) fn value_of(bytes: Bytes<'_>) -> Value {
    let mut value = Value::from_elem(0, bytes.len());
    // SAFETY: both have that many bytes, and the copy leaves padding initialised.
    unsafe { memcpy::cached(value.as_mut_ptr(), bytes.start(), bytes.len()) };
    value
}

/// Declares the buffers whose addresses are in a value that may hold pointers, but whose type does not
/// say where, as that of a struct from C doesn't. Returns whether there are any.
pub(super) fn declare_addresses(uses: &mut Uses<'_>, arg: &Arg<'_>, param: &Param) -> bool {
    let Given::Value { bytes, of, pointers: None } = arg.0 else { return false };
    if !param.may_hold_pointers(0, of) {
        return false;
    }
    let value = value_of(bytes);
    value.as_chunks().0.iter().filter(|&&word| uses.maybe_pointer(u64::from_ne_bytes(word))).count()
        > 0
}

impl Step {
    pub fn new(work: Work, rehearsal: Rehearsal) -> Self {
        let align = match work {
            Work::Copy { .. } => Some(1),
            Work::Fill { width, .. } => Some(width),
            Work::Launch { .. } | Work::Foreign { .. } => None,
        };
        let order = match rehearsal {
            Rehearsal { has_alias: true, .. } => Order::Everything,
            Rehearsal { has_links: true, .. } if align.is_none() => Order::Everything,
            Rehearsal { is_exposed: true, .. } => Order::Foreign,
            _ => Order::Nothing,
        };
        let operands =
            rehearsal.uses.into_iter().map(|(span, write)| Operand { span, write, align });
        Self { work, operands: operands.collect(), order }
    }

    /// The rehearsal has checked the arguments, and has a use for each handle among them. `opaque` are
    /// the parameters in whose values `declare_addresses` found one.
    pub fn launch(
        kernel: &Kernel,
        geometry: Geometry,
        args: &[Arg<'_>],
        rehearsal: Rehearsal,
        opaque: &[usize],
    ) -> Self {
        let work = |arguments| Work::Launch { kernel: kernel.clone(), geometry, arguments };
        let (mut step, mut arguments) = (Self::new(work(vec![]), rehearsal), vec![]);
        let mut hides_pointers = kernel.program.may_hold_pointers;
        let given = args.iter().filter(|arg| !matches!(arg.0, Given::Indirect { .. }));
        for (index, (arg, param)) in given.zip(&kernel.signature().function.params).enumerate() {
            arguments.push(match arg.0 {
                Given::Memory { span, start, of, .. } => {
                    hides_pointers |= param.may_hold_pointers(1, Some(of));
                    step.pass(&span, start, param.of.pointee().align)
                }
                Given::Value { bytes, of, pointers } => {
                    hides_pointers |= param.may_hold_pointers(0, of);
                    Passed::Value {
                        bytes: value_of(bytes),
                        is_plain: pointers.is_none() && !opaque.contains(&index),
                    }
                }
                _ => Passed::Value { bytes: Value::from_elem(0, param.size()), is_plain: false },
            });
        }
        let order = if hides_pointers { Order::Everything } else { step.order };
        Self { work: work(arguments), order, ..step }
    }

    /// Finds the use that was declared for a handle, which may be wider than the handle.
    fn pass(&mut self, span: &Span, start: usize, align: usize) -> Passed {
        let is_its = |operand: &Operand| operand.align.is_none() && operand.span.contains(span);
        let is_exact = |operand: &Operand| is_its(operand) && operand.span.bytes == span.bytes;
        let exact = self.operands.iter().position(is_exact);
        let operand = exact.or_else(|| self.operands.iter().position(is_its));
        let operand = operand.expect("a use was declared for it");
        self.operands[operand].align = exact.map(|_| align);
        Passed::Address {
            operand,
            offset: span.offset - self.operands[operand].span.offset + start,
        }
    }

    pub fn kernel(&self) -> Option<&Kernel> {
        if let Work::Launch { kernel, .. } = &self.work { Some(kernel) } else { None }
    }

    /// The work, on the addresses that its operands have now.
    pub fn node(&self, address_of: impl Fn(&Span) -> u64) -> Node {
        let address = |operand: usize| address_of(&self.operands[operand].span);
        match self.work {
            Work::Launch { geometry, .. } if geometry.is_empty() => Node::Empty,
            Work::Launch { ref kernel, geometry, ref arguments } => {
                let arguments = arguments.iter().map(|passed| match *passed {
                    Passed::Value { ref bytes, .. } => bytes.clone(),
                    Passed::Address { operand, offset } => {
                        Value::from_slice(&(address(operand) + offset as u64).to_ne_bytes())
                    }
                });
                let function = kernel.signature().function.raw;
                Node::Launch { function, geometry, arguments: arguments.collect() }
            }
            Work::Copy { copy, direction, .. } => {
                Node::Copy { to: address(0), from: address(1), copy, direction }
            }
            Work::Fill { layout, pattern, width } => {
                Node::Fill { to: address(0), layout, pattern, width }
            }
            Work::Foreign { graph, .. } => Node::Graph(graph),
        }
    }
}
