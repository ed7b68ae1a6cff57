//! Which buffers leave a full device for the host, and when they come back.
//!
//! A call whose buffers are not all resident steps out of line, brings them back, and declares its
//! uses again. To make room it spills the least recently used buffers that can move and that no call
//! has claimed.
//!
//! One thread at a time is the mover, so no other can spill what it has brought back. A mover never
//! waits for another call: if only claimed buffers are left, it stops being the mover, and waits to
//! try again.

use super::memory::Place;
use super::schedule::OpenStream;
use super::state::{Engine, LockedState, State};
use super::turn::{LOAN_PATIENCE, Turn};
use super::waits::unless_captured;
use crate::tracking::access::{Access, Key, Role, Use};
use crate::tracking::claims::CallId;
use crate::tracking::registry::Origin;
use crate::tracking::residency::Standing;
use crate::tracking::reuse::shelf_of;
use crate::types::buffer::Span;
use crate::{Error, Result};
use std::time::{Duration, Instant};

/// A claim can end while a mover has let go of the lock, so one that waits looks again this often.
const RETRY: Duration = Duration::from_millis(10);
/// If a request fits the budget but finds no place, this part of it is spilled before each next try.
const BATCH_DIVISOR: usize = 4;

/// Why no more can be spilled.
#[derive(Clone, Copy, PartialEq)]
enum Stuck {
    /// Other threads' calls have claimed what could move.
    Busy,
    /// The host's budget has no room for a buffer of this size.
    Host(usize),
    NothingMovable,
}

type Attempt<R> = Result<std::result::Result<R, Stuck>>;

impl Engine {
    /// Makes the buffer resident, and the one that was used last. Does not wait for it to arrive.
    pub fn prefetch(&self, stream: &OpenStream, span: &Span) -> Result<()> {
        self.with_resident(stream, span, |_, _| Ok(()))
    }

    /// Keeps a buffer resident, or lets it move again.
    pub fn keep_resident(&self, stream: &OpenStream, span: &Span, keep: bool) -> Result<()> {
        if keep {
            return self.with_resident(stream, span, |state, key| {
                self.make_stay(state, key, Standing::Kept)
            });
        }
        let state = &mut *self.lock()?;
        let key = state.buffers.resolve(span)?;
        if state.memory.residency.standing(key) == Some(Standing::Kept) {
            let undeclared = state.schedule.end(0);
            state.buffers[key].inherit(&[undeclared]);
            state.memory.residency.set_standing(key, Standing::Movable);
        }
        Ok(())
    }

    /// Makes a buffer resident for the rest of its life, before its address is given out.
    pub fn fix(&self, stream: &OpenStream, span: &Span) -> Result<()> {
        if !self.spills() {
            return Ok(());
        }
        let state = self.lock()?;
        let standing = state.memory.residency.standing(state.buffers.resolve(span)?);
        drop(state);
        match standing {
            None | Some(Standing::Fixed) => Ok(()),
            _ => self.with_resident(stream, span, |state, key| {
                self.make_stay(state, key, Standing::Fixed)
            }),
        }
    }

    fn make_stay(&self, state: &mut LockedState<'_>, key: Key, standing: Standing) -> Result<()> {
        // A kernel on the default stream may now reach it without declaring that.
        let (lanes, mut moves) =
            (self.lanes(), state.buffers[key].usage.unfinished(&state.schedule.timeline));
        moves.retain(|tick| [lanes.out.index, lanes.back.index].contains(&tick.stream));
        moves.into_iter().try_for_each(|tick| self.follow(state, 0, tick))?;
        state.memory.residency.set_standing(key, standing);
        Ok(())
    }

    /// Runs `work` while the buffer is claimed, if it is one that could be spilled.
    fn with_resident(
        &self,
        stream: &OpenStream,
        span: &Span,
        work: impl FnOnce(&mut LockedState<'_>, Key) -> Result<()>,
    ) -> Result<()> {
        let mut turn = Turn::new(self);
        let mut state = self.lock()?;
        let key = state.buffers.resolve(span)?;
        if state.memory.residency.get(key).is_none() {
            return Ok(());
        }
        turn.take(&mut state, stream.index, false, |uses| {
            uses.buffers.resolve(span).map(|key| uses.entry(key, false))
        })?;
        work(&mut state, key)
    }

    /// Spills a buffer now. Does not wait for it to arrive.
    pub fn evict(&self, span: &Span) -> Result<()> {
        let mut state = self.lock()?;
        let refusal = |state: &State, key: Key, reason: &str| {
            Error::invalid("buffer to evict", format!("{} {reason}", state.buffers[key].name()))
        };
        let key = state.buffers.resolve(span)?;
        if !self.spills() {
            return Err(refusal(
                &state,
                key,
                "is in a session that does not spill; give that a host budget when it is opened",
            ));
        }
        let stuck = self.as_mover(&mut state, |state| {
            let entry = &state.buffers[state.buffers.resolve(span)?];
            let reason = match state.memory.residency.standing(key) {
                Some(Standing::Spilled) => return Ok(Ok(())),
                None if entry.bytes == 0 => return Ok(Ok(())),
                None => "is not memory that the session allocated",
                Some(Standing::Kept) => "is kept resident; end that first",
                Some(Standing::Fixed) => "must stay where it is, since its address was given out or is stored in device memory",
                Some(Standing::Movable) => match self.obstacle(state, key, 0) {
                    None => return self.move_out(state, key, 0).map(Ok),
                    Some(Stuck::NothingMovable) => "is lent, or is part of a graph",
                    Some(stuck) => return Ok(Err(stuck)),
                },
            };
            Err(refusal(state, key, reason))
        })?;
        stuck.map_err(|stuck| match stuck {
            Stuck::Host(bytes) => self.host_budget_spent(&state, bytes),
            _ => Error::invalid("buffer to evict", "another thread has borrowed it"),
        })
    }

    /// Whether a call must first bring some of its buffers back.
    pub(super) fn misses_any(state: &State, uses: &[Use]) -> bool {
        resident_uses(uses)
            .any(|used| state.memory.residency.standing(used.key) == Some(Standing::Spilled))
    }

    /// On return they are all resident, or freed, and stay so for as long as the lock is held.
    #[cold]
    pub(super) fn bring_back(
        &self,
        state: &mut LockedState<'_>,
        uses: &[Use],
        stream: usize,
    ) -> Result<()> {
        let mut wanted: Vec<_> = resident_uses(uses).map(|used| used.key).collect();
        wanted.sort_unstable();
        wanted.dedup();
        let residency = &state.memory.residency;
        let moving = wanted.iter().filter_map(|&key| residency.get(key));
        let bytes = moving
            .filter(|tracked| matches!(tracked.standing, Standing::Movable | Standing::Spilled))
            .map(|tracked| tracked.footprint)
            .sum();
        self.make_room(state, bytes, stream, |state| {
            let restored = self.restore_all(state, &wanted)?;
            if restored != Err(Stuck::NothingMovable) {
                return Ok(restored);
            }
            // What is left is in the way of the rest, so all of it is laid out anew.
            for &key in &wanted {
                let is_movable = state.memory.residency.standing(key) == Some(Standing::Movable);
                if is_movable && self.obstacle(state, key, 0).is_none() {
                    self.move_out(state, key, 0)?;
                }
            }
            self.restore_all(state, &wanted)
        })
    }

    /// `wanted` is sorted.
    fn restore_all(&self, state: &mut LockedState<'_>, wanted: &[Key]) -> Attempt<()> {
        for &key in wanted {
            if state.memory.residency.standing(key) == Some(Standing::Spilled)
                && let Err(stuck) = self.restore(state, key, state.buffers[key].bytes, wanted)?
            {
                return Ok(Err(stuck));
            }
        }
        Ok(Ok(()))
    }

    /// Brings a spilled buffer back to a place of `bytes`.
    fn restore(
        &self,
        state: &mut LockedState<'_>,
        key: Key,
        bytes: usize,
        wanted: &[Key],
    ) -> Attempt<()> {
        // Its copy is about to become spare, so a full host can still trade one buffer for another.
        let overdraft = self.settings.footprint(state.buffers[key].bytes);
        match self.spill_until_placed(state, bytes, self.lanes().back.index, wanted, overdraft)? {
            Ok(place) => self.move_back(state, key, place, bytes).map(Ok),
            Err(stuck) => Ok(Err(stuck)),
        }
    }

    /// The last step of an allocation.
    pub(super) fn spill_for_new(
        &self,
        state: &mut LockedState<'_>,
        bytes: usize,
        stream: usize,
    ) -> Result<Place> {
        self.make_room(state, bytes, stream, |state| {
            self.spill_until_placed(state, bytes, stream, &[], 0)
        })
    }

    /// Gives a buffer a place of `bytes` by way of the host, if it can neither grow where it is nor be
    /// on the device twice.
    pub(super) fn regrow_through_host(
        &self,
        state: &mut LockedState<'_>,
        span: &Span,
        bytes: usize,
        stream: usize,
    ) -> Result<()> {
        let key = state.buffers.resolve(span)?;
        if bytes <= span.bytes
            || bytes + span.bytes + state.memory.residency.totals.staying <= self.limit
        {
            return Ok(());
        }
        if let Origin::Pool(piece, _) = state.buffers[key].origin {
            let pool = state.memory.device.pool_mut();
            let more = self.settings.footprint(bytes).saturating_sub(pool.bytes(piece));
            if more == 0 || pool.site_behind(piece, more, shelf_of(stream)).is_some() {
                return Ok(());
            }
        }
        let regrow = |state: &mut LockedState<'_>| {
            if state.memory.residency.standing(key) == Some(Standing::Movable)
                && self.obstacle(state, key, 0).is_none()
            {
                self.move_out(state, key, 0)?;
            }
            if state.memory.residency.standing(key) != Some(Standing::Spilled) {
                return Ok(Ok(()));
            }
            let restored = self.restore(state, key, bytes, &[]);
            state.memory.has_spare = true;
            restored
        };
        // If that fails, the copy that is tried next says why.
        self.as_mover(state, regrow).map(drop)
    }

    /// Spills up to `bytes` for a caller that has a claim, and so must not wait for other calls.
    /// Returns whether any buffer has left.
    pub(super) fn spill_if_possible(
        &self,
        state: &mut LockedState<'_>,
        bytes: usize,
    ) -> Result<bool> {
        let spill = |state: &mut LockedState<'_>| {
            self.spill(state, bytes, &[], 0).map(|spilled| Ok(spilled.is_ok()))
        };
        Ok(self.as_mover(state, spill)? == Ok(true))
    }

    /// Runs an attempt to have `bytes` resident besides what stays, and explains its failure.
    fn make_room<R>(
        &self,
        state: &mut LockedState<'_>,
        bytes: usize,
        stream: usize,
        attempt: impl FnMut(&mut LockedState<'_>) -> Attempt<R>,
    ) -> Result<R> {
        let mut outcome = Err(Stuck::NothingMovable);
        if bytes + state.memory.residency.totals.staying <= self.limit {
            // A buffer that leaves later then waits for its own last use only, and not for all the
            // work that its stream has been given since.
            unless_captured(self.record_fence(state, stream).map(drop))?;
            outcome = self.as_mover(state, attempt)?;
        }
        outcome.map_err(|stuck| match stuck {
            Stuck::Host(bytes) => self.host_budget_spent(state, bytes),
            _ => {
                let staying = state.memory.residency.totals.staying;
                let remedy = format!(
                    "Spilling can't make room: the call needs its {bytes} bytes on the device at once, \
                     and {staying} more are kept resident or have their addresses out{}. Work on smaller \
                     buffers, or free some that stay",
                    if stuck == Stuck::Busy { ", and other threads have borrowed the rest" } else { "" }
                );
                self.out_of_memory_with(state, bytes, &remedy)
            }
        })
    }

    fn host_budget_spent(&self, state: &State, requested: usize) -> Error {
        let (totals, budget) = (state.memory.residency.totals, self.settings.spill.unwrap_or(0));
        let reason = format!(
            "they must be spilled, but the host's budget of {budget} already holds {} in {} buffers, with {} more \
             on the device; free some buffers, or open the session with a larger host budget",
            totals.spilled, totals.spilled_buffers, state.memory.used_bytes
        );
        Error::OutOfHostMemory { requested, reason }
    }

    /// Repeats an attempt while only other threads' claims are in its way. It gives up on those after
    /// a while if they may be waiting for this thread.
    fn as_mover<R>(
        &self,
        state: &mut LockedState<'_>,
        mut attempt: impl FnMut(&mut LockedState<'_>) -> Attempt<R>,
    ) -> Attempt<R> {
        let mut deadline = None;
        loop {
            while state.memory.residency.has_mover {
                self.mover_left.wait(state);
            }
            self.driver.health().and(state.check_open())?;
            state.memory.residency.has_mover = true;
            let outcome = attempt(state);
            self.repay_overdraft(state);
            state.memory.residency.has_mover = false;
            self.mover_left.notify_all();
            if state.closed {
                self.changed.notify_all();
            }
            if !matches!(outcome, Ok(Err(Stuck::Busy))) {
                return state.check_open().and(outcome);
            }
            deadline = state
                .claims
                .may_wait_for_this_thread()
                .then(|| deadline.unwrap_or_else(|| Instant::now() + LOAN_PATIENCE));
            if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                return outcome;
            }
            self.changed.wait_for(state, RETRY);
        }
    }

    fn repay_overdraft(&self, state: &mut LockedState<'_>) {
        let budget = self.lanes().host_budget;
        if state.memory.residency.host.reserved() > budget {
            state.memory.residency.drop_spare_copies(budget);
            if state.memory.residency.host.idle_bytes() > 0 {
                state.memory.retire_idle_spill_blocks();
                self.driver.defer(self.release_unless_captured(state));
            }
        }
    }

    fn spill_until_placed(
        &self,
        state: &mut LockedState<'_>,
        bytes: usize,
        stream: usize,
        wanted: &[Key],
        overdraft: usize,
    ) -> Attempt<Place> {
        let footprint = self.settings.footprint(bytes);
        loop {
            if let Some(place) = self.find_place(state, bytes, stream)? {
                return Ok(Ok(place));
            }
            let batch = match (state.memory.used_bytes + footprint).saturating_sub(self.limit) {
                0 => footprint / BATCH_DIVISOR,
                excess => excess,
            };
            if let Err(stuck) = self.spill(state, batch, wanted, overdraft)? {
                return Ok(Err(stuck));
            }
        }
    }

    /// Spills buffers of `bytes` in all, but none of `wanted`. It succeeds if any has left.
    fn spill(
        &self,
        state: &mut LockedState<'_>,
        bytes: usize,
        wanted: &[Key],
        overdraft: usize,
    ) -> Attempt<()> {
        let mut spilled = 0;
        while spilled < bytes {
            match self.choose_victim(state, wanted, overdraft) {
                Ok((key, footprint)) => {
                    self.move_out(state, key, overdraft)?;
                    spilled += footprint;
                }
                Err(stuck) if spilled == 0 => return Ok(Err(stuck)),
                Err(_) => break,
            }
        }
        Ok(Ok(()))
    }

    fn choose_victim(
        &self,
        state: &mut State,
        wanted: &[Key],
        overdraft: usize,
    ) -> std::result::Result<(Key, usize), Stuck> {
        state.claims.list_the_lone_call();
        let mut stuck = Stuck::NothingMovable;
        let candidates = state.memory.residency.least_recently_used();
        for (key, tracked) in candidates.filter(|(key, _)| wanted.binary_search(key).is_err()) {
            match self.listed_obstacle(state, key, overdraft) {
                None => return Ok((key, tracked.footprint)),
                Some(obstacle) if obstacle == Stuck::Busy || stuck == Stuck::NothingMovable => {
                    stuck = obstacle
                }
                Some(_) => {}
            }
        }
        Err(stuck)
    }

    /// What keeps a movable buffer from leaving now.
    fn obstacle(&self, state: &mut State, key: Key, overdraft: usize) -> Option<Stuck> {
        state.claims.list_the_lone_call();
        self.listed_obstacle(state, key, overdraft)
    }

    fn listed_obstacle(&self, state: &State, key: Key, overdraft: usize) -> Option<Stuck> {
        let (residency, entry) = (&state.memory.residency, &state.buffers[key]);
        let tracked = residency.get(key)?;
        match state.claims.is_others(key) {
            Some(true) => Some(Stuck::Busy),
            Some(false) => Some(Stuck::NothingMovable),
            None if entry.is_held() || !entry.exposures().is_empty() => Some(Stuck::NothingMovable),
            None => {
                let fits = residency.totals.spilled + tracked.footprint
                    <= self.lanes().host_budget + overdraft;
                (!fits).then_some(Stuck::Host(entry.bytes))
            }
        }
    }
}

/// The uses that touch a buffer's own bytes on the device.
fn resident_uses(uses: &[Use]) -> impl Iterator<Item = &Use> {
    uses.iter().filter(|used| used.role == Role::Plain)
}

impl State {
    /// Notes the uses of a call that has just got its claim.
    pub(super) fn note_uses(&mut self, call: CallId) {
        for Use { key, access: Access { range, write }, .. } in
            resident_uses(self.claims.uses(call))
        {
            self.memory.residency.note_use(*key, *write && !range.is_empty());
        }
    }
}
