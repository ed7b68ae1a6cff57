//! Buffers that foreign code may queue work on.
//!
//! Such work has no ticks. So while bytes are exposed on a stream, a use of them on another stream
//! waits for all that is on that one, and makes that one wait for it in turn.
//!
//! A loan also keeps its claim for the borrower's thread, and holds its memory, so that a buffer
//! which is freed before the loan ends is not reused until then.

use super::claim::Claim;
use super::memory::Memory;
use super::schedule::OpenStream;
use super::state::{Engine, State};
use super::uses::Uses;
use crate::Result;
use crate::tracking::access::Use;
use crate::tracking::registry::Exposure;
use crate::types::buffer::Span;
use crate::types::hold::Hold;
use std::sync::Arc;

/// Takes back what was lent when it is dropped.
pub(crate) struct Loan<'a> {
    claim: Claim<'a>,
    /// Each use, with the whole of its buffer.
    lent: Vec<(Span, Use)>,
    /// The other end of its hold.
    life: Arc<()>,
}

impl Engine {
    /// Puts the stream behind all work on the spans and on what they link to, and exposes those on
    /// it until the loan ends.
    pub fn lend<'a>(&'a self, stream: &'a OpenStream, spans: &[Span]) -> Result<Loan<'a>> {
        let declare = |uses: &mut Uses<'_>| spans.iter().try_for_each(|span| uses.lent(span));
        let (mut claim, lent) = self.hand_over(stream, false, declare)?;
        claim.describe("loan", "a borrower's work", 0);
        let loan = Loan { claim, lent, life: Arc::new(()) };
        let (mut state, hold) = (self.lock_anyway()?, loan.hold());
        for (_, used) in &loan.lent {
            state
                .buffers
                .entry_mut(used.key)
                .into_iter()
                .for_each(|entry| entry.extras().add_hold(&hold));
        }
        loan.claim.turn.call.into_iter().for_each(|call| state.claims.keep(call, true));
        // Those who are waiting already must now count the time.
        self.changed.notify_all();
        drop(state);
        Ok(loan)
    }

    /// Like `lend`, for all of a buffer and the rest of its life.
    pub fn expose(&self, stream: &OpenStream, span: &Span) -> Result<()> {
        self.hand_over(stream, true, |uses| uses.whole(span, true)).map(drop)
    }

    fn hand_over<'a>(
        &'a self,
        stream: &'a OpenStream,
        for_good: bool,
        mut declare: impl FnMut(&mut Uses<'_>) -> Result<()>,
    ) -> Result<(Claim<'a>, Vec<(Span, Use)>)> {
        let mut claim = Claim::new(self, stream);
        claim.notice_capture()?;
        claim.admit(|uses| declare(uses).map(|()| uses.follow_links(true)))?;
        // On the CPU backend other code has no stream to queue on, and follows an address at once.
        if !self.driver.device().is_gpu() {
            claim.wait()?;
        }
        let (mut state, mut lent) = (self.lock_anyway()?, vec![]);
        let State { buffers, schedule, claims, .. } = &mut *state;
        for used in claim.turn.uses(claims) {
            // A claim on no bytes does not keep its buffer from being freed.
            if used.role.is_for_group() || buffers.entry(used.key).is_none() {
                continue;
            }
            buffers.leave_group(used.key, &schedule.timeline);
            let exposure =
                Exposure { stream: stream.index, range: used.access.range.clone(), for_good };
            let exposures = &mut buffers[used.key].extras().exposures;
            if !(for_good && exposures.contains(&exposure)) {
                exposures.push(exposure);
            }
            lent.push((buffers.whole(used.key), used.clone()));
        }
        drop(state);
        Ok((claim, lent))
    }
}

impl Loan<'_> {
    fn hold(&self) -> Hold {
        Hold(Arc::downgrade(&self.life))
    }

    /// Counts what the borrower has queued as one operation. Returns the buffers if that work will
    /// run now, and not in a graph. After an error they stay exposed.
    pub fn take_back(&mut self) -> Result<Option<Vec<Span>>> {
        let (engine, stream) = (self.claim.engine(), self.claim.stream);
        let (lent, mut claim) = (std::mem::take(&mut self.lent), Claim::new(engine, stream));
        self.claim.end_span();
        self.follow_freed(&lent)?;
        claim.notice_capture()?;
        claim.admit(|uses| {
            let alive = lent.iter().filter(|(span, _)| uses.buffers.get(span).is_some());
            uses.list.extend(alive.map(|(_, used)| used.clone()));
            Ok(())
        })?;
        claim.queued = true;
        let mut state = engine.lock_anyway()?;
        let recorded = claim.record_uses(&mut state);
        for (span, used) in &lent {
            let Some((key, _)) = state.buffers.get(span) else { continue };
            let ended = Exposure {
                stream: stream.index,
                range: used.access.range.clone(),
                for_good: false,
            };
            let exposures = &mut state.buffers[key].extras().exposures;
            if let Some(place) = exposures.iter().position(|exposure| *exposure == ended) {
                exposures.swap_remove(place);
            }
        }
        // The hold ends with the claim, so that whoever waits to spill the buffers finds them free.
        self.life = Arc::new(());
        claim.turn.give_up(&mut state);
        self.claim.turn.give_up(&mut state);
        engine.driver.defer(engine.release_imports(&mut state));
        recorded?;
        Ok(claim.graph.is_none().then(|| lent.into_iter().map(|(span, _)| span).collect()))
    }

    /// Makes the next user of memory that was freed during the loan wait for the borrower's work.
    fn follow_freed(&self, lent: &[(Span, Use)]) -> Result<()> {
        let (state, hold) = (&mut *self.claim.engine().lock_anyway()?, self.hold());
        if lent.iter().any(|(span, _)| state.buffers.get(span).is_none()) {
            state.follow_held(&hold, self.claim.stream.index);
        }
        Ok(())
    }
}

impl State {
    /// Makes the next user of freed memory with this hold on it wait for all that is on the stream.
    pub(super) fn follow_held(&mut self, hold: &Hold, stream: usize) {
        let end = self.schedule.end(stream);
        let Memory { held, held_imports, .. } = &mut self.memory;
        let pieces = held.iter_mut().map(|held| (&held.holds, &mut held.unfinished));
        let imports = held_imports.iter_mut().map(|held| (&held.holds, &mut held.unfinished));
        let ours =
            pieces.chain(imports).filter(|(holds, _)| holds.iter().any(|other| other.is(hold)));
        ours.for_each(|(_, unfinished)| unfinished.push(end));
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        if !self.lent.is_empty() {
            // The caller is already getting an error or a panic.
            _ = self.take_back();
        }
    }
}
