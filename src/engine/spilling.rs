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
use super::state::{Engine, LockedState, State};
use super::turn::LOAN_PATIENCE;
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
pub(super) enum Stuck {
    /// Other threads' calls have claimed what could move.
    Busy,
    /// The host's budget has no room for a buffer of this size.
    Host(usize),
    NothingMovable,
}

type Attempt<R> = Result<std::result::Result<R, Stuck>>;

impl Engine {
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
        self.make_room(state, bytes, &wanted, stream, |state| {
            let restored = self.restore_all(state, &wanted)?;
            if restored != Err(Stuck::NothingMovable) {
                return Ok(restored);
            }
            // What is left may be in the way of the rest, so all of it is laid out anew.
            for &key in &wanted {
                if state.memory.residency.standing(key) == Some(Standing::Movable) {
                    match self.obstacle(state, key) {
                        None => self.move_out(state, key, 0)?,
                        Some(Stuck::NothingMovable) => {}
                        Some(stuck) => return Ok(Err(stuck)),
                    }
                }
            }
            self.release_idle(state)?;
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
            Ok(place) => self.move_back(state, key, place).map(Ok),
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
        self.make_room(state, bytes, &[], stream, |state| {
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
                && self.obstacle(state, key).is_none()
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

    /// Runs an attempt to have `bytes` resident besides what stays, and explains its failure. `wanted`
    /// has the buffers among those bytes that exist already.
    fn make_room<R>(
        &self,
        state: &mut LockedState<'_>,
        bytes: usize,
        wanted: &[Key],
        stream: usize,
        attempt: impl FnMut(&mut LockedState<'_>) -> Attempt<R>,
    ) -> Result<R> {
        let mut staying = state.memory.residency.totals.staying;
        if bytes + staying <= self.limit {
            // A buffer that leaves later then waits for its own last use only, and not for all the
            // work that its stream has been given since.
            unless_captured(self.record_fence(state, stream).map(drop))?;
            match self.as_mover(state, attempt)? {
                Ok(done) => return Ok(done),
                Err(Stuck::Host(bytes)) => return Err(self.host_budget_spent(state, bytes)),
                Err(_) => {}
            }
            let wanted = wanted.iter().filter_map(|&key| state.memory.residency.get(key));
            let here = wanted.filter(|tracked| tracked.standing == Standing::Movable);
            staying =
                state.memory.used_bytes.saturating_sub(here.map(|tracked| tracked.footprint).sum());
        }
        let remedy = format!(
            "Spilling can't make room: the call needs its {bytes} bytes on the device at once, and {staying} \
             more can't leave, since they are kept resident, have their addresses out, or are in use by a \
             borrower or a call that is under way. Work on smaller buffers, or free some that stay"
        );
        Err(self.out_of_memory_with(state, bytes, &remedy))
    }

    pub(super) fn host_budget_spent(&self, state: &State, requested: usize) -> Error {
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
    pub(super) fn as_mover<R>(
        &self,
        state: &mut LockedState<'_>,
        mut attempt: impl FnMut(&mut LockedState<'_>) -> Attempt<R>,
    ) -> Attempt<R> {
        let mut deadline = None;
        loop {
            self.await_mover(state)?;
            state.memory.residency.has_mover = true;
            let outcome = attempt(state);
            self.driver.defer(self.repay_overdraft(state));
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
            state.claims.set_wants_room(true);
            self.changed.wait_for(state, RETRY);
            state.claims.set_wants_room(false);
        }
    }

    /// Blocks until no thread is the mover. An allocation does that too, so as not to take the room
    /// that a mover has made.
    pub(super) fn await_mover(&self, state: &mut LockedState<'_>) -> Result<()> {
        while state.memory.residency.has_mover {
            self.mover_left.wait(state);
        }
        self.driver.health().and(state.check_open())
    }

    /// Brings the host back within its budget, by undoing a trade that has failed half way.
    fn repay_overdraft(&self, state: &mut LockedState<'_>) -> Result<()> {
        let (budget, back) = (self.lanes().host_budget, self.lanes().back.index);
        let mut left = std::mem::take(&mut state.memory.residency.just_spilled);
        // The largest have the fewest places to go back to.
        left.sort_by_key(|&key| state.memory.residency.get(key).map(|tracked| tracked.footprint));
        for key in left.into_iter().rev() {
            let residency = &state.memory.residency;
            if !state.closed
                && residency.totals.spilled > budget
                && residency.standing(key) == Some(Standing::Spilled)
            {
                let bytes = state.buffers[key].bytes;
                let place = self.find_place(state, bytes, back)?;
                place.map_or(Ok(()), |place| self.move_back(state, key, place))?;
            }
        }
        if state.memory.residency.host.reserved() > budget {
            state.memory.residency.drop_spare_copies(budget);
            if state.memory.residency.host.idle_bytes() > 0 {
                state.memory.retire_idle_spill_blocks();
                self.release_unless_captured(state)?;
            }
        }
        Ok(())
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
        if let Some(refused) = self.host_refuses(state, footprint, wanted, overdraft) {
            return Ok(Err(Stuck::Host(refused)));
        }
        loop {
            let used = state.memory.used_bytes;
            if let Some(place) = self.find_place(state, bytes, stream)? {
                return Ok(Ok(place));
            }
            // Another thread has freed something meanwhile.
            if state.memory.used_bytes < used {
                continue;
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

    /// The size of a buffer that the host's budget would refuse, if that would keep `bytes` more from
    /// fitting the device whatever else left. Then nothing should leave.
    fn host_refuses(
        &self,
        state: &mut State,
        bytes: usize,
        wanted: &[Key],
        overdraft: usize,
    ) -> Option<usize> {
        if self.has_room_for(state, bytes) {
            return None;
        }
        let (residency, mut excess) =
            (&state.memory.residency, state.memory.used_bytes + bytes - self.limit);
        let mut room =
            (self.lanes().host_budget + overdraft).saturating_sub(residency.totals.spilled);
        let mut refused = None;
        for (key, tracked) in residency.least_recently_used() {
            match room.checked_sub(tracked.footprint) {
                _ if wanted.binary_search(&key).is_ok() => {}
                Some(_) if tracked.footprint >= excess => return None,
                Some(left) => (room, excess) = (left, excess - tracked.footprint),
                None => refused = refused.or(Some(state.buffers[key].bytes)),
            }
        }
        refused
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
                    state.memory.residency.just_spilled.push(key);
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
    pub(super) fn obstacle(&self, state: &mut State, key: Key) -> Option<Stuck> {
        state.claims.list_the_lone_call();
        self.listed_obstacle(state, key, 0)
    }

    fn listed_obstacle(&self, state: &State, key: Key, overdraft: usize) -> Option<Stuck> {
        let (residency, entry) = (&state.memory.residency, &state.buffers[key]);
        let tracked = residency.get(key)?;
        let fits =
            residency.totals.spilled + tracked.footprint <= self.lanes().host_budget + overdraft;
        match state.claims.can_wait_for(key) {
            Some(false) => Some(Stuck::NothingMovable),
            None if entry.is_held() || !entry.exposures().is_empty() => Some(Stuck::NothingMovable),
            _ if !fits => Some(Stuck::Host(entry.bytes)),
            claimed => claimed.map(|_| Stuck::Busy),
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
