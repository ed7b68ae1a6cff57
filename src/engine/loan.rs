//! Buffers that foreign code may queue work on.
//!
//! Such work has no ticks. So while a buffer is exposed on a stream, a use on another stream waits
//! for all that is on that one, and makes that one wait for it in turn. A loan keeps no claim, since
//! the borrower may call the session with the same buffers.

use super::claim::Claim;
use super::state::Engine;
use super::streams::OpenStream;
use super::uses::Uses;
use crate::Result;
use crate::tracking::access::{Role, Use};
use crate::types::buffer::Span;

/// Takes back what was lent when it is dropped.
pub(crate) struct Loan<'a> {
    engine: &'a Engine,
    stream: &'a OpenStream,
    /// Each use, with the whole of its buffer.
    lent: Vec<(Span, Use)>,
}

impl Engine {
    /// Puts the stream behind all work on the spans and on what they link to, and exposes those on
    /// it until the loan ends.
    pub fn lend<'a>(&'a self, stream: &'a OpenStream, spans: &[Span]) -> Result<Loan<'a>> {
        let lent = self.hand_over(stream, false, |uses| {
            for span in spans {
                let key = uses.buffers.resolve(span)?;
                let writable = !uses.buffers[key].origin.is_read_only();
                uses.pointers(span, writable, true)?;
            }
            Ok(())
        })?;
        Ok(Loan { engine: self, stream, lent })
    }

    /// Like `lend`, for all of a buffer and the rest of its life.
    pub fn expose(&self, stream: &OpenStream, span: &Span) -> Result<()> {
        let declare =
            |uses: &mut Uses<'_>| uses.buffers.resolve(span).map(|key| uses.entry(key, true));
        self.hand_over(stream, true, declare).map(drop)
    }

    fn hand_over(
        &self,
        stream: &OpenStream,
        for_good: bool,
        mut declare: impl FnMut(&mut Uses<'_>) -> Result<()>,
    ) -> Result<Vec<(Span, Use)>> {
        let mut claim = Claim::new(self, stream);
        claim.notice_capture()?;
        claim.admit(|uses| declare(uses).map(|()| uses.follow_links(true)))?;
        let (state, mut lent) = (&mut *self.lock_anyway()?, vec![]);
        for used in claim.uses(state).into_iter().filter(|used| used.role != Role::Group) {
            // A claim on no bytes does not keep its buffer from being freed.
            if state.buffers.entry(used.key).is_none() {
                continue;
            }
            state.buffers.leave_group(used.key, &state.schedule.timeline);
            let extras = state.buffers[used.key].extras();
            if !(for_good && extras.exposed_for_good.contains(&stream.index)) {
                extras.exposed.push(stream.index);
                extras.exposed_for_good.extend(for_good.then_some(stream.index));
            }
            lent.push((state.buffers.whole(used.key), used));
        }
        claim.give_up(state);
        Ok(lent)
    }
}

impl Loan<'_> {
    /// Counts what the borrower has queued as one operation. Returns the buffers if that work will
    /// run now, and not in a graph. After an error they stay exposed.
    pub fn take_back(&mut self) -> Result<Option<Vec<Span>>> {
        let (lent, mut claim) =
            (std::mem::take(&mut self.lent), Claim::new(self.engine, self.stream));
        claim.notice_capture()?;
        claim.admit(|uses| {
            let alive = lent.iter().filter(|(span, _)| uses.buffers.get(span).is_some());
            uses.list.extend(alive.map(|(_, used)| used.clone()));
            Ok(())
        })?;
        claim.queued = true;
        let mut state = self.engine.lock_anyway()?;
        let recorded = claim.record_uses(&mut state);
        for used in claim.uses(&state) {
            let Some(entry) = state.buffers.entry_mut(used.key) else { continue };
            let exposed = &mut entry.extras().exposed;
            if let Some(place) = exposed.iter().position(|&other| other == self.stream.index) {
                exposed.swap_remove(place);
            }
        }
        claim.give_up(&mut state);
        recorded?;
        Ok(claim.graph.is_none().then(|| lent.into_iter().map(|(span, _)| span).collect()))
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
