//! Checks the calls that are being recorded, and keeps the buffers that they use.

use super::state::{Engine, State};
use super::uses::Uses;
use crate::tracking::recorders::Temporary;
use crate::tracking::registry::{Origin, ScopeId};
use crate::types::buffer::Span;
use crate::{Error, Result};

/// What a call would use, if it were made.
pub(crate) struct Rehearsal {
    /// Each span that it declared, and whether it may write that.
    pub uses: Vec<(Span, bool)>,
    /// Whether those hold addresses of other buffers.
    pub has_links: bool,
    /// Whether other code may use any of them without a loan.
    pub is_exposed: bool,
}

impl Engine {
    pub fn begin_recording(&self, recorder: ScopeId) -> Result<()> {
        self.lock().map(|mut state| state.recorders.begin(recorder))
    }

    /// Returns the last of its temporaries.
    pub fn end_recording(&self, recorder: ScopeId) -> Result<Vec<Temporary>> {
        Ok(self.lock_anyway()?.recorders.end(recorder).unwrap_or_default().freed)
    }

    /// The buffers that have passed to the recording since it last asked.
    pub fn take_temporaries(&self, recorder: ScopeId) -> Result<Vec<Temporary>> {
        let recorders = &mut self.lock()?.recorders;
        Ok(recorders.get(recorder).map(|open| std::mem::take(&mut open.freed)).unwrap_or_default())
    }

    /// Runs `declare` without claiming or queueing anything, and counts its uses as the recording's.
    pub fn rehearse(
        &self,
        recorder: ScopeId,
        declare: impl FnOnce(&mut Uses<'_>) -> Result<()>,
    ) -> Result<Rehearsal> {
        let State { buffers, memory, recorders, .. } = &mut *self.lock()?;
        let (mut list, pool, stored) = (vec![], &memory.device, &mut None);
        let mut uses =
            Uses { buffers, pool, list: &mut list, stored, captured: false, any_extras: false };
        declare(&mut uses)?;
        let declared = uses.list.len();
        uses.follow_links(true);

        if list.iter().any(|used| {
            buffers[used.key].origin == Origin::Pinned(None) && !used.access.range.is_empty()
        }) {
            let remedy = "it is unpinned when `pin` returns; copy it into `Pinned` memory first";
            return Err(Error::unrecordable("recording a copy with memory from `pin`", remedy));
        }
        if let Some(open) = recorders.get(recorder) {
            open.buffers.extend(list.iter().map(|used| used.key));
            let is_pinned = |key| matches!(buffers[key].origin, Origin::Pinned(_));
            open.pinned.extend(list.iter().filter(|used| is_pinned(used.key)).cloned());
        }
        let spans = list[..declared].iter().map(|used| {
            (buffers.whole(used.key).part(used.access.range.clone()), used.access.write)
        });
        Ok(Rehearsal {
            uses: spans.collect(),
            has_links: list.len() > declared,
            is_exposed: list.iter().any(|used| !buffers[used.key].exposures().is_empty()),
        })
    }

    /// Instead of freeing a buffer, gives it to a recording under way that has used it. Returns whether
    /// there is one.
    pub fn pass_to_recording(&self, span: &Span) -> Result<bool> {
        self.lock()?.pass_to_recording(span)
    }
}

impl State {
    pub(super) fn pass_to_recording(&mut self, span: &Span) -> Result<bool> {
        let key = self.buffers.resolve_owner(span)?;
        let entry = &self.buffers[key];
        let Some(heir) = self.recorders.heir_of(key).filter(|_| entry.origin.is_owned()) else {
            return Ok(false);
        };
        let is_plain = !entry.is_address_known && !self.buffers.holds_addresses(key, &span.range());
        heir.buffers.remove(&key);
        heir.freed.push(Temporary { span: self.buffers.reissue(key), is_plain });
        Ok(true)
    }
}
