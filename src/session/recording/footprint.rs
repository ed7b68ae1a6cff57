//! All that some steps use, as the uses of one operation.

use super::names::Names;
use super::step::{Step, Work};
use crate::Result;
use crate::backend::Direction;
use crate::engine::Uses;
use crate::types::buffer::Span;
use smallvec::SmallVec;
use std::collections::HashSet;
use std::sync::Arc;

/// Past this many, a buffer's reads count as one range, and so do its writes.
const MAX_RANGES: usize = 64;

pub(super) struct Footprint {
    /// Each span and whether it is written, in the order of their keys.
    pub uses: Vec<(Span, bool)>,
    /// As `Uses::carry_addresses` takes them.
    copies: Vec<(Span, Span, bool)>,
    pub kernels: Vec<Arc<str>>,
}

/// Where each buffer of a footprint starts, in the order of their keys.
#[derive(Clone, PartialEq, Default)]
pub(super) struct Addresses(SmallVec<[(u64, u64); 8]>);

impl Addresses {
    pub fn of(&self, span: &Span) -> u64 {
        self.0[self.0.partition_point(|&(key, _)| key < span.key)].1 + span.offset as u64
    }
}

impl Footprint {
    /// `hidden` are buffers that the steps may use without naming them.
    pub fn of(steps: &[Step], hidden: &[(Span, bool)]) -> Self {
        let operands =
            steps.iter().flat_map(|step| &step.operands).map(|used| (used.span, used.write));
        let mut uses: Vec<_> = operands.chain(hidden.iter().copied()).collect();
        uses.sort_unstable_by_key(|&(span, write)| (span.key, write, span.offset));
        let mut merged = vec![];
        for alike in uses.chunk_by(|one, other| (one.0.key, one.1) == (other.0.key, other.1)) {
            let ranges = join(alike, 0);
            merged.extend(if ranges.len() > MAX_RANGES { join(alike, usize::MAX) } else { ranges });
        }

        let copies = steps.iter().filter_map(|step| match (&step.work, &step.operands[..]) {
            (Work::Copy { copy, direction: Direction::Across, .. }, [to, from]) => {
                Some((to.span, from.span, !copy.to.is_flat()))
            }
            _ => None,
        });
        let mut seen = HashSet::new();
        let names = steps.iter().filter_map(Step::kernel).map(|kernel| &kernel.signature().name);
        let kernels = names.filter(|name| seen.insert(name.as_ptr())).cloned().collect();
        Self { uses: merged, copies: copies.collect(), kernels }
    }

    /// Also returns whether a copy moves addresses. The caller follows the links.
    pub fn declare(&self, uses: &mut Uses<'_>, names: &Names) -> Result<(Addresses, bool)> {
        let mut addresses = Addresses::default();
        for (span, write) in &self.uses {
            let address = uses.buffer(span, *write).map_err(|error| names.explain(error, span))?;
            if addresses.0.last().is_none_or(|&(key, _)| key != span.key) {
                addresses.0.push((span.key, address - span.offset as u64));
            }
        }
        Ok((addresses, uses.carry_addresses(&self.copies)?))
    }
}

/// Joins the uses of one buffer that are no more than `gap` apart. They are in order.
fn join(uses: &[(Span, bool)], gap: usize) -> Vec<(Span, bool)> {
    let mut joined = uses.to_vec();
    joined.dedup_by(|(next, _), (span, _)| {
        let joins = next.offset <= span.range().end.saturating_add(gap);
        if joins {
            span.bytes = span.bytes.max(next.range().end - span.offset);
        }
        joins
    });
    joined
}
