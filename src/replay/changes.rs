//! Changes to a recording's arguments and buffers.

use super::operands::OperandIndex;
use super::recording::{Recording, edges};
use super::step::{Operand, Order, Passed, RecordedLaunch, is_plain, value_of};
use crate::engine::Origin;
use crate::session::command::Command;
use crate::session::launch::check_type;
use crate::types::handle::{ALIGNMENT, SessionId, Span};
use crate::{Argument, AsHandle, Element, Error, Handle, Result};
use std::collections::BTreeSet;

impl Recording {
    /// Gives one launch another value for one parameter, in later replays. Both count from 0, and
    /// [`launches`](Self::launches) lists the launches. The value is checked as a launch checks it, and
    /// an [`Error::ArgumentType`] counts from 1 as it does there. Neither the new value nor the old may
    /// be a buffer or hold a pointer. Does not block.
    pub fn set_argument(
        &mut self,
        launch: usize,
        parameter: usize,
        value: impl Argument,
    ) -> Result<()> {
        self.stream.engine().check_open()?;
        let (count, arg) = (self.launches.len(), value.arg());
        let command = self.launches.get(launch).map(|&step| &mut self.steps[step].command);
        let Some(Command::Launch(RecordedLaunch { kernel, arguments, .. })) = command else {
            let reason = format!(
                "the recording has {count} launches, counted from 0, so none is number {launch}"
            );
            return Err(Error::invalid("launch", reason));
        };
        let (name, params) = (kernel.name(), &kernel.signature().function.params);
        let Some(param) = params.get(parameter) else {
            let count = params.len();
            let reason = format!(
                "kernel `{name}` has {count} parameters, counted from 0, so none is number {parameter}"
            );
            return Err(Error::invalid("parameter", reason));
        };
        let is_plain =
            self.stream.engine().look_at(|uses| is_plain(uses, &arg, kernel, parameter))?;
        let (Passed::Value { bytes: old, is_plain: true }, true) =
            (&mut arguments[parameter], is_plain)
        else {
            let reason = format!(
                "parameter {parameter} of kernel `{name}` has or would get a pointer; `swap` one buffer for \
                 another, or record again"
            );
            return Err(Error::invalid("argument to set", reason));
        };
        check_type(&arg, param, name, parameter)?;
        *old = value_of(&arg, param);
        self.version += 1;
        Ok(())
    }

    /// Makes later replays use each of two buffers or slices wherever they used the other. Only one
    /// need be in the recording so far, and that one may have been freed. They have the same length.
    ///
    /// It is refused if a step's memory lies only partly in one of the two, or if a step finds one by
    /// other means than its handle: a pointer in an argument, a module's variable, or a loan. An
    /// address in a table goes on leading to the same buffer. Does not block.
    ///
    /// The next replay updates the graph in place. It builds the graph again only if a swap of
    /// slices changes the steps' order, or the driver can't update a strided copy or fill.
    pub fn swap<T: Element>(
        &mut self,
        one: impl AsHandle<T>,
        other: impl AsHandle<T>,
    ) -> Result<()> {
        let (one, other) = (Handle::of(one), Handle::of(other));
        let engine = self.stream.engine();
        engine.check_open()?;
        if [one, other].iter().any(|buffer| buffer.span.session == SessionId::FOREIGN) {
            return Err(Error::foreign_in_recording());
        }
        engine.id().admit(one.span.session).and(engine.id().admit(other.span.session))?;
        if one.len() != other.len() {
            let (what, len) = (self.name(&one.span), one.len());
            return Err(Error::LengthMismatch {
                what,
                len,
                unit: "element",
                other: "the other buffer",
                other_len: other.len(),
            });
        }
        let (one, other) = (one.span, other.span);
        if one.contains(&other) {
            return Ok(());
        }
        if one.overlaps(&other) {
            return Err(self.refusal(&one, "overlaps the other"));
        }

        let mut index = self.index.take().unwrap_or_else(|| OperandIndex::of(&self.steps));
        let swapped = self.swap_spans(&mut index, [one, other]);
        self.index = Some(index);
        swapped
    }

    fn swap_spans(&mut self, index: &mut OperandIndex, [one, other]: [Span; 2]) -> Result<()> {
        let mut changed = self.steps_to_move(index, &one, &other)?;
        changed.extend(self.steps_to_move(index, &other, &one)?);
        if changed.is_empty() {
            let reason = "is not among the buffers that the recording borrows, and neither is the other; one that was \
                 dropped while recording belongs to the recording";
            return Err(self.refusal(&one, reason));
        }
        for number in changed {
            let step = &mut self.steps[number];
            index.remove(number, step);
            step.move_spans(|span| moved(span, &one, &other).or_else(|| moved(span, &other, &one)));
            index.insert(number, step);
        }
        for span in [one, other] {
            match index.forget_unused(&span) {
                true => self.names.forget(&span),
                false => self.names.update(self.stream.engine(), &span),
            }
        }
        // A kernel's edges are those of its whole buffers, so moving a part to another buffer can change them.
        let is_whole = |span: &Span| {
            self.stream.engine().inspect(span, |_, whole| whole.bytes == span.bytes) == Ok(true)
        };
        if one.key != other.key && !(is_whole(&one) && is_whole(&other)) {
            let edges = edges(&self.steps);
            if edges != self.edges {
                (self.edges, *self.graphs.lock()) = (edges, Default::default());
            }
        }
        self.footprint.take();
        self.version += 1;
        Ok(())
    }

    /// The steps that use `from`, if all of them can use `to` instead.
    fn steps_to_move(
        &self,
        index: &OperandIndex,
        from: &Span,
        to: &Span,
    ) -> Result<BTreeSet<usize>> {
        let (mut steps, mut is_written) = (BTreeSet::new(), false);
        let found_otherwise = || {
            self.refusal(
                from,
                "is found by a step through a pointer, as a variable or in a loan; record again",
            )
        };
        if self.hidden.get(&from.key).is_some_and(|(hidden, _)| hidden.overlaps(from)) {
            return Err(found_otherwise());
        }
        for step in index.steps_near(from) {
            let operands = self.steps[step].operands.iter();
            for &Operand { span, write, align, .. } in operands
                .filter(|operand| operand.span.overlaps(from) || from.contains(&operand.span))
            {
                let align = align.ok_or_else(found_otherwise)?;
                let Some(new) = moved(&span, from, to) else {
                    let reason = "is only part of what a step uses; swap all of that, or record again if it \
                                  is in rows, a deep copy or an arena";
                    return Err(self.refusal(from, reason));
                };
                if new.misalignment(align.min(ALIGNMENT)) != 0 && span.bytes > 0 {
                    let reason = format!(
                        "would not give a step the multiple of {align} bytes that it needs"
                    );
                    return Err(self.refusal(to, &reason));
                }
                is_written |= write;
                steps.insert(step);
            }
        }
        if steps.is_empty() {
            return Ok(steps);
        }
        let may_follow_pointers =
            || steps.iter().any(|&step| self.steps[step].order == Order::Everything);
        match self.stream.engine().inspect(to, |entry, _| (entry.origin, entry.is_nested()))? {
            (Origin::Adopted { is_alias: true, .. }, _) => {
                Err(self.refusal(to, "shares its memory with another buffer; record again"))
            }
            (origin, _) if is_written && origin.is_read_only() => {
                Err(Error::ReadOnly { what: self.stream.name(to)? })
            }
            (_, true) if may_follow_pointers() => Err(self
                .refusal(to, "points into itself, so a kernel would use all of it; record again")),
            _ => Ok(steps),
        }
    }

    fn name(&self, span: &Span) -> String {
        self.stream.name(span).unwrap_or_else(|_| self.names.describe(span))
    }

    fn refusal(&self, span: &Span, reason: &str) -> Error {
        Error::invalid("buffer to swap", format!("{} {reason}", self.name(span)))
    }
}

/// The part of `to` that lies where the span lies in `from`, if it does.
fn moved(span: &Span, from: &Span, to: &Span) -> Option<Span> {
    from.contains(span).then(|| to.part(span.offset - from.offset..span.range().end - from.offset))
}
