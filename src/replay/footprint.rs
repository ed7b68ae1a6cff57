//! All that some steps use, as the uses of one operation.

use super::names::Names;
use super::step::Step;
use crate::Result;
use crate::backend::Direction;
use crate::engine::{Uses, merge_spans};
use crate::session::command::Command;
use crate::types::handle::Span;
use smallvec::SmallVec;
use std::collections::HashSet;
use std::sync::Arc;

pub(super) struct Footprint {
    /// Each span and whether it is written, in the order of their keys.
    pub uses: Vec<(Span, bool)>,
    /// The copies on the device, as `Uses::carry_addresses` takes them.
    copies: Vec<(Span, Span, bool)>,
    pub kernels: Vec<Arc<str>>,
}

/// For each buffer of a footprint, in the order of their keys: its key, its address, and how many times it
/// has come back from the host.
#[derive(Clone, PartialEq, Default)]
pub(super) struct Addresses(SmallVec<[(u64, u64, u64); 8]>);

impl Addresses {
    pub fn of(&self, span: &Span) -> u64 {
        self.0[self.0.partition_point(|&(key, ..)| key < span.key)].1 + span.offset as u64
    }
}

impl Footprint {
    /// `hidden` are buffers that the steps may use without naming them.
    pub fn of<'a>(steps: &[Step], hidden: impl Iterator<Item = &'a (Span, bool)>) -> Self {
        let operands =
            steps.iter().flat_map(|step| &step.operands).map(|used| (used.span, used.write));
        let uses = merge_spans(operands.chain(hidden.copied()).collect());
        let copies = steps.iter().filter_map(|step| match step.command {
            Command::Copy { to, from, rows, direction: Direction::Across } => {
                Some((to, from, !rows.to.is_flat()))
            }
            _ => None,
        });
        let mut seen = HashSet::new();
        let names = steps.iter().filter_map(Step::kernel).map(|kernel| &kernel.signature().name);
        let kernels = names.filter(|name| seen.insert(name.as_ptr())).cloned().collect();
        Self { uses, copies: copies.collect(), kernels }
    }

    /// Declares the uses, but follows no links. Returns the buffers' addresses, and whether a copy
    /// moves links.
    pub fn declare(&self, uses: &mut Uses<'_>, names: &Names) -> Result<(Addresses, bool)> {
        let mut addresses = Addresses::default();
        for (span, write) in &self.uses {
            let address = uses.buffer(span, *write).map_err(|error| names.explain(error, span))?;
            if addresses.0.last().is_none_or(|&(key, ..)| key != span.key) {
                addresses.0.push((
                    span.key,
                    address - span.offset as u64,
                    uses.times_restored(span),
                ));
            }
        }
        Ok((addresses, uses.carry_addresses(&self.copies)?))
    }
}
