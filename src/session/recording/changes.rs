//! Changes to a recording that leave its edges as they are.

use super::finished::Recording;
use super::footprint::Footprint;
use super::step::{Operand, Order, Passed, Work, declare_addresses, value_of};
use crate::session::arg::Given;
use crate::session::launch::check_type;
use crate::tracking::registry::Origin;
use crate::types::buffer::{ALIGNMENT, SessionId, Span};
use crate::{Argument, AsHandle, Buffer, Element, Error, Result};

impl Recording {
    /// Gives one launch another value for one parameter, in later replays. Both count from 0, and
    /// [`launches`](Self::launches) lists the launches. The value is checked as a launch checks it,
    /// and an [`Error::ArgumentType`] counts from 1 as it does there.
    /// Neither it nor the one that it replaces may be a buffer or hold a pointer.
    pub fn set_argument(
        &mut self,
        launch: usize,
        parameter: usize,
        value: impl Argument,
    ) -> Result<()> {
        self.stream.engine().check_open()?;
        let (count, arg) = (self.launches.len(), value.arg());
        let work = self.launches.get(launch).map(|&step| &mut self.steps[step].work);
        let Some(Work::Launch { kernel, arguments, .. }) = work else {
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
        let has_address =
            self.stream.engine().look_at(|uses| declare_addresses(uses, &arg, param))?;
        let (
            Passed::Value { bytes: old, is_plain: true },
            Given::Value { bytes, pointers: None, .. },
            false,
        ) = (&mut arguments[parameter], arg.0, has_address)
        else {
            let reason = format!(
                "parameter {parameter} of kernel `{name}` has or would get a pointer; `swap` one buffer for \
                 another, or record again"
            );
            return Err(Error::invalid("argument to set", reason));
        };
        check_type(&arg, param, name, parameter)?;
        *old = value_of(bytes);
        self.version += 1;
        Ok(())
    }

    /// Makes later replays use each of two buffers or slices wherever they used the other. Only one
    /// need be in the recording so far, and that one may have been freed. They have the same length.
    ///
    /// It is refused if a step uses only part of its bytes in one of them, or finds one by other means
    /// than its handle: a pointer in an argument, a module's variable, or a loan. A table that holds
    /// the address of one goes on leading to that one.
    pub fn swap<T: Element>(
        &mut self,
        one: impl AsHandle<Buffer<T>>,
        other: impl AsHandle<Buffer<T>>,
    ) -> Result<()> {
        let (one, other) = (one.handle(), other.handle());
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

        let mut moved = self.moves(&one, &other)?;
        moved.extend(self.moves(&other, &one)?);
        if moved.is_empty() {
            return Err(self.refusal(
                &one,
                "is not among the buffers that the recording borrows, and neither is the other",
            ));
        }
        for (step, operand, span) in moved {
            self.steps[step].operands[operand].span = span;
        }
        [one, other].iter().for_each(|span| self.names.update(engine, span));
        self.footprint = Footprint::of(&self.steps, &self.hidden);
        self.names.keep_only(&self.footprint.uses);
        self.version += 1;
        Ok(())
    }

    /// Each step and operand that is in `from`, with its place in `to`.
    fn moves(&self, from: &Span, to: &Span) -> Result<Vec<(usize, usize, Span)>> {
        let mut moves = vec![];
        let mut is_written = false;
        let found_otherwise = || {
            self.refusal(
                from,
                "is found by a step through a pointer, as a variable or in a loan; record again",
            )
        };
        if self.hidden.iter().any(|(hidden, _)| hidden.overlaps(from)) {
            return Err(found_otherwise());
        }
        for (step, operands) in self.steps.iter().map(|step| &step.operands).enumerate() {
            for (operand, &Operand { span, write, align }) in operands.iter().enumerate() {
                if !span.overlaps(from) && !from.contains(&span) {
                    continue;
                }
                let align = align.ok_or_else(found_otherwise)?;
                if !from.contains(&span) {
                    return Err(
                        self.refusal(from, "is only part of what a step uses; swap all of that, or record again if it is in rows, a deep copy or an arena")
                    );
                }
                let start = span.offset - from.offset;
                let new = to.part(start..start + span.bytes);
                if new.misalignment(align.min(ALIGNMENT)) != 0 && span.bytes > 0 {
                    return Err(self.refusal(
                        to,
                        &format!(
                            "would not give a step the multiple of {align} bytes that it needs"
                        ),
                    ));
                }
                is_written |= write;
                moves.push((step, operand, new));
            }
        }
        if !moves.is_empty() {
            let facts =
                self.stream.engine().inspect(to, |entry, _| (entry.origin, entry.is_nested()));
            match facts? {
                (Origin::Adopted { is_alias: true, .. }, _) => {
                    return Err(
                        self.refusal(to, "shares its memory with another buffer; record again")
                    );
                }
                (origin, _) if is_written && origin.is_read_only() => {
                    return Err(Error::ReadOnly { what: self.stream.name(to)? });
                }
                (_, true) if self.is_given_as_table(&moves) => {
                    return Err(self.refusal(
                        to,
                        "points into itself, so a kernel would use all of it; record again",
                    ));
                }
                _ => {}
            }
        }
        Ok(moves)
    }

    /// Whether any of these is in a step that may follow pointers.
    fn is_given_as_table(&self, moves: &[(usize, usize, Span)]) -> bool {
        moves.iter().any(|&(step, ..)| self.steps[step].order == Order::Everything)
    }

    fn name(&self, span: &Span) -> String {
        self.stream.name(span).unwrap_or_else(|_| self.names.describe(span))
    }

    fn refusal(&self, span: &Span, reason: &str) -> Error {
        Error::invalid("buffer to swap", format!("{} {reason}", self.name(span)))
    }
}
