//! Holds part of a buffer for work that happens outside the session's lock.
//!
//! Only calls that conflict with a claim wait for it. Nobody holds two of one session at once.

use super::Stream;
use super::order::Use;
use super::outbox::Slot;
use crate::Result;
use crate::tracking::registry::Key;
use crate::tracking::timeline::Tick;
use crate::types::buffer::Span;

#[derive(Default)]
pub(super) struct Claims(Vec<Use>);

impl Claims {
    #[inline]
    pub fn conflict_with(&self, uses: &[Use]) -> bool {
        self.0.iter().any(|held| {
            uses.iter().any(|used| used.key == held.key && used.access.conflicts(&held.access))
        })
    }

    #[inline]
    pub fn hold(&self, key: Key) -> bool {
        self.0.iter().any(|held| held.key == key)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// While it lives, the memory stays allocated, and work that is queued on the stream is in order.
pub(super) struct Claim<'a> {
    stream: &'a Stream,
    used: Use,
    pub address: u64,
    /// Follows all that was queued before the claim, and all that it must wait for.
    start: Tick,
    /// The outbox slot that its work reads.
    pub slot: Option<usize>,
    ended: bool,
}

impl Stream {
    pub(super) fn claim(&self, span: &Span, write: bool) -> Result<Claim<'_>> {
        let mut state = self.core().lock()?;
        let uses = self.core().admit(&mut state, span, write)?;
        state.before(self.index(), &uses)?;
        state.schedule.prepare(self.index())?;
        let ([used], start) = (uses, state.schedule.end(self.index()));
        state.claims.0.push(used.clone());
        Ok(Claim {
            stream: self,
            address: state.address(&used),
            used,
            start,
            slot: None,
            ended: false,
        })
    }
}

impl Claim<'_> {
    /// Blocks until the memory may be touched from outside the stream.
    pub fn wait(&self) -> Result<()> {
        let core = self.stream.core();
        core.wait_for(&mut core.lock_anyway()?, self.start)
    }

    /// Ends a claim whose work may still be on the stream.
    pub fn queued(mut self) -> Result<()> {
        self.end(false)
    }

    /// Ends a claim whose work, and all before it on the stream, has been waited for.
    pub fn finished(mut self) -> Result<()> {
        self.end(true)
    }

    fn end(&mut self, finished: bool) -> Result<()> {
        self.ended = true;
        let core = self.stream.core();
        let mut state = core.lock_anyway()?;
        let same = |held: &Use| held.key == self.used.key && held.access == self.used.access;
        if let Some(place) = state.claims.0.iter().position(same) {
            state.claims.0.swap_remove(place);
        }
        core.unclaimed.notify_all();
        if finished {
            state.schedule.complete(self.start);
            return Ok(());
        }
        let tick = state.schedule.timeline.advance(self.stream.index());
        if let (Some(index), Some(outbox)) = (self.slot, &mut state.outbox) {
            outbox.slots[index] = Slot::Sent(tick);
        }
        state.after(tick, std::slice::from_ref(&self.used))
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if !self.ended {
            // The caller is already returning the error that cut its work short.
            _ = self.end(false);
        }
    }
}
