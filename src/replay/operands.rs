//! Finds the steps that use a span, so that a swap takes time only for the steps that it changes.

use super::step::Step;
use crate::types::handle::Span;
use std::collections::{BTreeSet, HashMap};

#[derive(Default)]
pub(super) struct OperandIndex {
    /// Each operand's key and offset, with its step.
    starts: BTreeSet<(u64, usize, usize)>,
    /// By key, at least the size of the largest operand.
    longest: HashMap<u64, usize>,
}

impl OperandIndex {
    pub fn of(steps: &[Step]) -> Self {
        let mut index = Self::default();
        steps.iter().enumerate().for_each(|(number, step)| index.insert(number, step));
        index
    }

    pub fn insert(&mut self, number: usize, step: &Step) {
        for Span { key, offset, bytes, .. } in step.operands.iter().map(|operand| operand.span) {
            self.starts.insert((key, offset, number));
            let longest = self.longest.entry(key).or_default();
            *longest = bytes.max(*longest);
        }
    }

    pub fn remove(&mut self, number: usize, step: &Step) {
        for operand in &step.operands {
            self.starts.remove(&(operand.span.key, operand.span.offset, number));
        }
    }

    /// The steps that may use some of the span. One can come more than once.
    pub fn steps_near(&self, span: &Span) -> impl Iterator<Item = usize> {
        let first = span.offset.saturating_sub(self.longest.get(&span.key).copied().unwrap_or(0));
        let near = (span.key, first, 0)..=(span.key, span.range().end, usize::MAX);
        self.starts.range(near).map(|&(.., step)| step)
    }

    /// Forgets the span's buffer, if no step uses any of that. Returns whether it did.
    pub fn forget_unused(&mut self, span: &Span) -> bool {
        let is_unused =
            self.starts.range((span.key, 0, 0)..).next().is_none_or(|next| next.0 != span.key);
        is_unused && self.longest.remove(&span.key).is_some()
    }
}
