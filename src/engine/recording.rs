//! Checks the calls that are being recorded, and keeps the buffers that they use.

use super::state::{Engine, State};
use super::uses::Uses;
use crate::tracking::access::{Access, Key, Use};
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
    /// Whether any of them may share its memory with another buffer.
    pub has_alias: bool,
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
        let state = &mut *self.lock()?;
        let (declared, list) = state.dry_run(|uses| {
            let declared = declare(uses).map(|()| uses.list.len());
            uses.follow_links(true);
            declared
        });
        let (declared, State { buffers, recorders, .. }) = (declared?, state);

        if list.iter().any(|used| {
            buffers[used.key].origin == Origin::Pinned(None) && !used.access.range.is_empty()
        }) {
            let remedy = "it is unpinned when `pin` returns; copy it into `Pinned` memory first";
            return Err(Error::unrecordable("recording a copy with memory from `pin`", remedy));
        }
        if list.iter().any(|used| buffers[used.key].origin == Origin::Foreign) {
            return Err(Error::foreign_in_recording());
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
            has_alias: list.iter().any(|used| {
                matches!(buffers[used.key].origin, Origin::Adopted { is_alias: true, .. })
            }),
            is_exposed: list.iter().any(|used| !buffers[used.key].exposures().is_empty()),
        })
    }

    /// Runs `declare` for its answer alone.
    pub fn look_at<R>(&self, declare: impl FnOnce(&mut Uses<'_>) -> R) -> Result<R> {
        Ok(self.lock()?.dry_run(declare).0)
    }

    /// Notes that the calling thread has recorded a step which may follow any pointer.
    pub fn expect_hidden_uses(&self, recorder: ScopeId) -> Result<()> {
        let thread = std::thread::current().id();
        self.lock()?.recorders.get(recorder).map(|open| open.followers.insert(thread));
        Ok(())
    }

    /// Fails unless the handle could be freed, and no recording under way has its buffer.
    pub fn check_resizable(&self, span: &Span) -> Result<()> {
        let state = self.lock()?;
        if state.recorders.have_used(state.buffers.resolve_owner(span)?) {
            let remedy = "its steps need it as it is; allocate the new length, `copy` and `free`";
            return Err(Error::unrecordable("resizing a buffer that is being recorded", remedy));
        }
        Ok(())
    }

    /// The most memory that a recording spends to be quicker.
    pub fn recording_allowance(&self) -> usize {
        (self.limit / 16).min(64 << 20)
    }

    /// Instead of freeing a buffer, gives it to a recording under way that may use it. Returns whether
    /// there is one.
    pub fn pass_to_recording(&self, span: &Span) -> Result<bool> {
        self.lock()?.pass_to_recording(span)
    }
}

impl State {
    fn dry_run<R>(&mut self, declare: impl FnOnce(&mut Uses<'_>) -> R) -> (R, Vec<Use>) {
        let (buffers, pool, mut list) = (&mut self.buffers, &self.memory.device, vec![]);
        let stored = &mut None;
        let declared = declare(&mut Uses {
            buffers,
            pool,
            list: &mut list,
            stored,
            captured: false,
            any_extras: false,
        });
        (declared, list)
    }

    pub(super) fn refuse_recorded_look(&self, pinned: Key, access: &Access) -> Result<()> {
        if self.recorders.conflict_with(pinned, access) {
            let remedy = "the copy runs only in a replay; look at the memory between replays";
            return Err(Error::unrecordable(
                "a look at pinned memory after recording a copy of it",
                remedy,
            ));
        }
        Ok(())
    }

    pub(super) fn pass_to_recording(&mut self, span: &Span) -> Result<bool> {
        let key = self.buffers.resolve_owner(span)?;
        let entry = &self.buffers[key];
        let can_pass = entry.origin.is_owned() && !entry.is_temporary;
        let Some(heir) = self.recorders.heir_of(key).filter(|_| can_pass) else { return Ok(false) };
        let is_plain = heir.buffers.remove(&key)
            && !entry.is_address_known
            && !self.buffers.holds_addresses(key, &span.range());
        let has_data = heir.written.remove(&key);
        heir.freed.push(Temporary { span: self.buffers.reissue(key), is_plain, has_data });
        Ok(true)
    }
}
