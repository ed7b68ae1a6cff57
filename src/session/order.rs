//! Orders an operation among the streams by what it reads and writes.

use super::state::{Core, Locked, State};
use crate::backend::Op;
use crate::tracking::registry::{Key, Origin};
use crate::tracking::timeline::Tick;
use crate::tracking::usage::Access;
use crate::types::buffer::Span;
use crate::{Error, Result};
use smallvec::SmallVec;

/// What an operation does to one buffer.
#[derive(Clone)]
pub(super) struct Use {
    pub key: Key,
    pub access: Access,
}

impl Use {
    #[inline(always)]
    pub fn new(key: Key, span: &Span, write: bool) -> Self {
        Self { key, access: Access { range: span.range(), write } }
    }
}

pub(super) type Uses = SmallVec<[Use; 16]>;

impl Core {
    /// Calls `resolve` to fill `uses` until no other thread is copying what it finds. Each try starts
    /// afresh, since a buffer may be freed while the lock is released.
    #[inline(always)]
    pub(super) fn admit_all(
        &self,
        state: &mut Locked<'_>,
        uses: &mut Uses,
        mut resolve: impl FnMut(&mut State, &mut Uses) -> Result<()>,
    ) -> Result<()> {
        loop {
            resolve(state, uses)?;
            if !state.claims.conflict_with(uses) {
                return Ok(());
            }
            uses.clear();
            self.await_claims(state)?;
        }
    }

    /// Like `admit_all`, for one handle.
    #[inline(always)]
    pub(super) fn admit(
        &self,
        state: &mut Locked<'_>,
        span: &Span,
        write: bool,
    ) -> Result<[Use; 1]> {
        loop {
            let uses = [state.using(span, write)?];
            if !state.claims.conflict_with(&uses) {
                return Ok(uses);
            }
            self.await_claims(state)?;
        }
    }

    /// Blocks, with the lock released, until some claim has ended.
    #[cold]
    pub(super) fn await_claims(&self, state: &mut Locked<'_>) -> Result<()> {
        self.unclaimed.wait(state);
        state.check_open()
    }
}

impl State {
    /// Checks a handle for reading or writing.
    #[inline(always)]
    pub fn key_for(&self, span: &Span, write: bool) -> Result<Key> {
        let key = self.buffers.resolve(span)?;
        if write && matches!(self.buffers[key].origin, Origin::Variable { read_only: true }) {
            return Err(Error::ReadOnly { what: self.buffers[key].name() });
        }
        Ok(key)
    }

    #[inline(always)]
    pub fn using(&self, span: &Span, write: bool) -> Result<Use> {
        self.key_for(span, write).map(|key| Use::new(key, span, write))
    }

    /// Uses all of a buffer, for writing if it can be written.
    pub fn using_whole(&self, key: Key, write: bool) -> Use {
        let entry = &self.buffers[key];
        let write = write && entry.origin != Origin::Variable { read_only: true };
        Use { key, access: Access { range: 0..entry.bytes, write } }
    }

    #[inline]
    pub fn address(&self, used: &Use) -> u64 {
        self.buffers[used.key].address + used.access.range.start as u64
    }

    /// Adds the buffers whose addresses are stored in the ones used, and so on from there.
    #[inline(always)]
    pub fn follow_links(&self, uses: &mut Uses) {
        if self.buffers.has_links {
            self.add_linked(uses);
        }
    }

    fn add_linked(&self, uses: &mut Uses) {
        let mut seen = std::collections::BTreeSet::new();
        let mut next = 0;
        while let Some(used) = uses.get(next) {
            next += 1;
            let Some(extras) = &self.buffers[used.key].extras else { continue };
            // A link to a freed buffer is harmless unless the kernel follows it.
            for key in extras.links.values().filter_map(|target| self.buffers.resolve(target).ok())
            {
                if seen.insert(key) {
                    uses.push(self.using_whole(key, true));
                }
            }
        }
    }

    /// Makes `stream` wait for the earlier work that conflicts with `uses`.
    #[inline]
    pub fn before(&mut self, stream: usize, uses: &[Use]) -> Result<()> {
        if self.schedule.timeline.has_one_stream() {
            return Ok(());
        }
        for used in uses {
            let entry = &self.buffers[used.key];
            for tick in entry.usage.hazards(&used.access) {
                self.schedule.follow(stream, tick)?;
            }
            for &other in entry.exposed() {
                if other != stream && self.schedule.is_open(other) {
                    let foreign_work = self.schedule.end(other);
                    self.schedule.follow(stream, foreign_work)?;
                }
            }
        }
        Ok(())
    }

    /// Records the operation that was queued as `tick`, and puts it before whatever foreign code
    /// queues next on the same buffers.
    #[inline]
    pub fn after(&mut self, tick: Tick, uses: &[Use]) -> Result<()> {
        let mut outcome = Ok(());
        for used in uses {
            let entry = &mut self.buffers[used.key];
            if self.schedule.timeline.has_one_stream() {
                entry.usage.record_merged(used.access.clone(), tick);
                continue;
            }
            entry.usage.record(used.access.clone(), tick, &self.schedule.timeline);
            for &other in entry.exposed() {
                if self.schedule.is_open(other) {
                    outcome = outcome.and(self.schedule.follow(other, tick));
                }
            }
        }
        outcome
    }

    /// Queues `op` in its place.
    ///
    /// # Safety
    /// `op` touches nothing but `uses`, in the way that they say.
    #[inline]
    pub unsafe fn run(&mut self, stream: usize, uses: &[Use], op: Op<'_>) -> Result<Tick> {
        self.before(stream, uses)?;
        // SAFETY: the buffers are live, their memory is reused only in order, and `op` now follows
        // all work that could race with it.
        let tick = unsafe { self.schedule.submit(stream, op) }?;
        self.after(tick, uses).map(|()| tick)
    }
}
