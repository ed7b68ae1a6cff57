//! The steps of a recording that is under way, and its temporaries.
//!
//! Each temporary has memory of its own, so that nothing orders the steps that use different ones.
//! Past the engine's allowance, a temporary gives way to an earlier one of its size that was freed before
//! it was allocated. So a loop that allocates in each round does not need memory for all rounds.

use super::names::Names;
use super::step::{Life, Order, Step, Work, declare_addresses};
use crate::backend::Direction;
use crate::engine::{Engine, Rehearsal, Uses};
use crate::session::arg::{Arg, Given};
use crate::session::module::Kernel;
use crate::tracking::recorders::Temporary;
use crate::tracking::registry::ScopeId;
use crate::types::buffer::Span;
use crate::types::fork::Shared;
use crate::types::grid::Geometry;
use crate::types::hold::Hold;
use crate::types::lock::{Lock, Rank};
use crate::types::pitched::{Pitched, PitchedCopy};
use crate::{Error, Result};
use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::thread::{self, ThreadId};

pub(in crate::session) struct Log {
    engine: Shared<Engine>,
    id: ScopeId,
    /// `None` once it has ended.
    contents: Lock<Option<Contents>>,
}

#[derive(Default)]
pub(super) struct Contents {
    pub steps: Vec<Step>,
    pub temporaries: Vec<Temporary>,
    /// All of each buffer whose address was given out, and whether that can be written.
    pub pointed_to: HashMap<u64, (Span, bool)>,
    pub names: Names,
    /// The other end of the holds on buffers that must not be spilled.
    pub life: Arc<()>,
    temporary_bytes: usize,
    /// For the key of each buffer that it has allocated, how many steps came before that.
    births: HashMap<u64, usize>,
    /// The keys of the buffers whose addresses a step may have stored.
    maybe_stored: HashSet<u64>,
    /// Plain temporaries by size, each with the first step that may use it anew, in that order.
    spare: HashMap<usize, VecDeque<(Span, usize)>>,
    /// The threads that are inside `lend`.
    borrowers: Vec<ThreadId>,
}

impl Contents {
    /// Keeps a temporary, or returns it if another has taken its place.
    fn keep(&mut self, mut temporary: Temporary, allowance: usize) -> Option<Span> {
        let (span, now) = (temporary.span, self.steps.len());
        let birth = self.births.remove(&span.key);
        temporary.is_plain &= !self.maybe_stored.remove(&span.key);
        if let Some(birth) = birth.filter(|_| temporary.is_plain && !temporary.has_data) {
            let spare = self.spare.entry(span.bytes).or_default();
            let must_share = self.temporary_bytes + span.bytes > allowance;
            if let Some(&(earlier, _)) =
                spare.front().filter(|(_, since)| must_share && *since <= birth)
            {
                let operands = self.steps[birth..].iter_mut().flat_map(|step| &mut step.operands);
                for operand in operands.filter(|operand| operand.span.key == span.key) {
                    operand.span = earlier.part(operand.span.range());
                }
                spare.pop_front();
                spare.push_back((earlier, now));
                return Some(span);
            }
            spare.push_back((span, now));
        }
        self.temporary_bytes += span.bytes;
        self.temporaries.push(temporary);
        None
    }

    /// Returns those that it has no use for.
    fn keep_all(&mut self, temporaries: Vec<Temporary>, engine: &Engine) -> Vec<Span> {
        let allowance = engine.recording_allowance();
        temporaries.into_iter().filter_map(|temporary| self.keep(temporary, allowance)).collect()
    }
}

/// Marks the calling thread as a borrower until it is dropped.
pub(super) struct Lending<'a>(&'a Log);

impl Drop for Lending<'_> {
    fn drop(&mut self) {
        if self.0.engine.driver().is_healthy()
            && let Some(contents) = &mut *self.0.contents.lock()
        {
            contents.borrowers.retain(|&borrower| borrower != thread::current().id());
        }
    }
}

impl Log {
    pub(super) fn begin(engine: &Shared<Engine>, id: ScopeId) -> Result<Self> {
        engine.begin_recording(id)?;
        Ok(Self {
            engine: engine.clone(),
            id,
            contents: Lock::new(Rank::Log, Some(Contents::default())),
        })
    }

    /// Returns its contents, and buffers for the caller to free.
    pub(super) fn end(&self) -> Result<(Contents, Vec<Span>)> {
        self.engine.driver().process.check()?;
        let mut contents = self.contents.lock().take().unwrap_or_default();
        let unused = contents.keep_all(self.engine.end_recording(self.id)?, &self.engine);
        Ok((contents, unused))
    }

    fn with<R>(&self, work: impl FnOnce(&mut Contents) -> Result<R>) -> Result<R> {
        self.engine.driver().health()?;
        let ended = || {
            Error::invalid("stream", "its recording has ended; use the stream that was recorded on")
        };
        work(self.contents.lock().as_mut().ok_or_else(ended)?)
    }

    #[cold]
    pub fn check_open(&self) -> Result<()> {
        self.with(|_| self.engine.check_open())
    }

    /// Lasts as long as the recording.
    pub fn hold(&self) -> Result<Hold> {
        self.with(|contents| Ok(Hold(Arc::downgrade(&contents.life))))
    }

    /// Notes that a step may find the span's buffer by its address.
    pub fn point_to(&self, span: &Span) -> Result<()> {
        self.with(|contents| {
            let rehearsal = self.engine.rehearse(self.id, |uses| uses.whole(span, true))?;
            contents.pointed_to.extend(rehearsal.uses.into_iter().map(|used| (span.key, used)));
            contents.names.meet(&self.engine, span);
            Ok(())
        })
    }

    fn append(&self, contents: &mut Contents, step: Step) -> Result<()> {
        if step.order == Order::Everything {
            self.engine.expect_hidden_uses(self.id)?;
            contents.maybe_stored.extend(step.operands.iter().map(|operand| operand.span.key));
        }
        step.operands.iter().for_each(|operand| contents.names.meet(&self.engine, &operand.span));
        contents.steps.push(step);
        Ok(())
    }

    /// Returns the temporaries that it can do without, for the caller to free.
    pub(super) fn shed(&self) -> Result<Vec<Span>> {
        self.with(|contents| {
            Ok(contents.keep_all(self.engine.take_temporaries(self.id)?, &self.engine))
        })
    }

    pub(super) fn note_birth(&self, span: &Span) -> Result<()> {
        self.with(|contents| {
            contents.births.insert(span.key, contents.steps.len());
            self.engine.rehearse(self.id, |uses| uses.whole(span, true)).map(drop)
        })
    }

    fn rehearse(
        &self,
        contents: &Contents,
        declare: impl FnOnce(&mut Uses<'_>) -> Result<()>,
    ) -> Result<Rehearsal> {
        if !contents.borrowers.is_empty() && contents.borrowers.contains(&thread::current().id()) {
            let remedy = "what the borrower queues is one step; end the loan first, and lend again afterwards";
            return Err(Error::unrecordable("recording a call inside `lend`", remedy));
        }
        self.engine.rehearse(self.id, declare)
    }

    fn add(
        &self,
        declare: impl FnOnce(&mut Uses<'_>) -> Result<()>,
        step: impl FnOnce(Rehearsal) -> Option<Step>,
    ) -> Result<()> {
        self.with(|contents| {
            let rehearsal = self.rehearse(contents, declare)?;
            step(rehearsal).map_or(Ok(()), |step| self.append(contents, step))
        })
    }

    /// Checks a loan, whose step comes by `push` once the borrower is done.
    pub(super) fn lend(&self, spans: &[Span]) -> Result<(Lending<'_>, Rehearsal)> {
        self.with(|contents| {
            let rehearsal =
                self.rehearse(contents, |uses| spans.iter().try_for_each(|span| uses.lent(span)))?;
            contents.borrowers.push(thread::current().id());
            Ok((Lending(self), rehearsal))
        })
    }

    pub(super) fn push(&self, step: Step) -> Result<()> {
        self.with(|contents| self.append(contents, step))
    }

    /// `declare` checks the arguments, and declares what they and the module's variables use.
    pub fn launch(
        &self,
        kernel: &Kernel,
        geometry: Geometry,
        args: &[Arg<'_>],
        declare: impl FnOnce(&mut Uses<'_>) -> Result<()>,
    ) -> Result<()> {
        self.with(|contents| {
            let (given, mut opaque) =
                (args.iter().filter(|arg| !matches!(arg.0, Given::Indirect { .. })), vec![]);
            let rehearsal = self.rehearse(contents, |uses| {
                declare(uses)?;
                for (index, (arg, param)) in
                    given.zip(&kernel.signature().function.params).enumerate()
                {
                    opaque.extend(declare_addresses(uses, arg, param).then_some(index));
                }
                Ok(())
            })?;
            self.append(contents, Step::launch(kernel, geometry, args, rehearsal, &opaque))
        })
    }

    /// `declare` declares the destination, and then the source.
    pub(super) fn copy(
        &self,
        copy: PitchedCopy,
        direction: Direction,
        _pinned: Option<Life>,
        declare: impl FnOnce(&mut Uses<'_>) -> Result<()>,
    ) -> Result<()> {
        let work = (!copy.to.is_empty()).then_some(Work::Copy { copy, direction, _pinned });
        self.add(declare, |rehearsal| Some(Step::new(work?, rehearsal)))
    }

    /// No byte is on both sides.
    pub fn copy_across(&self, to: &Span, from: &Span, copy: PitchedCopy) -> Result<()> {
        self.copy(copy, Direction::Across, None, |uses| uses.copy(to, from).map(drop))
    }

    /// As `Op::fill` takes them.
    pub fn fill(&self, span: &Span, layout: Pitched, pattern: u32, width: usize) -> Result<()> {
        let work = (span.bytes > 0).then_some(Work::Fill { layout, pattern, width });
        self.add(
            |uses| uses.buffer(span, true).map(drop),
            |rehearsal| Some(Step::new(work?, rehearsal)),
        )
    }
}
