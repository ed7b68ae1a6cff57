//! Which buffers leave a full device for the host, and when they come back.
//!
//! A call whose buffers are not all resident steps out of line, brings them back, and declares its
//! uses again. To make room it spills the least recently used buffers that can move and that no call
//! has claimed.
//!
//! One thread at a time is the mover, so no other can spill what it has brought back. A mover never
//! waits for another call: if only claimed buffers are left, it stops being the mover, and waits to
//! try again.

use super::deadlock::{Wait, Waiter};
use super::memory::allocator::Allocation;
use super::memory::spiller::{Residence, Spiller, Tracked};
use super::order::access::{Access, Key, Role, Use};
use super::order::claims::CallId;
use super::order::registry::Entry;
use super::state::{Engine, LockedState, State};
use super::waits::unless_captured;
use crate::{Error, Result};
use std::time::Duration;

/// A claim can end while a mover has let go of the lock, so one that waits looks again this often.
const RETRY: Duration = Duration::from_millis(10);
/// If a request fits the budget but no free piece, its size divided by this is spilled before each retry.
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

pub(super) type Attempt<R> = Result<std::result::Result<R, Stuck>>;

impl Engine {
    /// Whether a call must first bring some of its buffers back.
    pub(super) fn misses_any(state: &State, uses: &[Use]) -> bool {
        resident_uses(uses)
            .any(|used| state.spiller.residence(used.key) == Some(Residence::Spilled))
    }

    /// Brings back the used buffers. On return each is resident or freed, and stays so while the lock
    /// is held.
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
        let spiller = &state.spiller;
        let moving = wanted.iter().filter_map(|&key| spiller.get(key));
        let bytes = moving
            .filter(|tracked| matches!(tracked.residence, Residence::Movable | Residence::Spilled))
            .map(|tracked| tracked.footprint)
            .sum();
        self.make_room(state, bytes, &wanted, stream, |state| {
            let restored = self.restore_all(state, &wanted)?;
            if restored != Err(Stuck::NothingMovable) {
                return Ok(restored);
            }
            // The wanted buffers that are resident may split the room that the others need, so all are
            // spilled and placed anew.
            for &key in &wanted {
                if state.spiller.residence(key) == Some(Residence::Movable) {
                    match self.obstacle(state, key, 0) {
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

    /// Brings back each spilled buffer in `wanted`, which is sorted.
    fn restore_all(&self, state: &mut LockedState<'_>, wanted: &[Key]) -> Attempt<()> {
        for &key in wanted {
            if state.spiller.residence(key) == Some(Residence::Spilled)
                && let Err(stuck) = self.restore(state, key, state.buffers[key].bytes, wanted)?
            {
                return Ok(Err(stuck));
            }
        }
        Ok(Ok(()))
    }

    /// Brings a spilled buffer back into a new allocation of `bytes`, and spills none of `wanted` for that.
    pub(super) fn restore(
        &self,
        state: &mut LockedState<'_>,
        key: Key,
        bytes: usize,
        wanted: &[Key],
    ) -> Attempt<()> {
        // The buffer's host copy will soon be needless, so a full host can still trade one buffer for
        // another.
        let overdraft = self.settings.footprint(state.buffers[key].bytes);
        match self.spill_until_found(
            state,
            bytes,
            self.spill_streams().back.index(),
            wanted,
            overdraft,
        )? {
            Ok(found) => Ok(self.move_back(state, key, found)?.then_some(()).ok_or(Stuck::Busy)),
            Err(stuck) => Ok(Err(stuck)),
        }
    }

    /// An allocation's last resort: spills other buffers until there is memory for `bytes`.
    pub(super) fn spill_for_new(
        &self,
        state: &mut LockedState<'_>,
        bytes: usize,
        stream: usize,
    ) -> Result<Allocation> {
        self.make_room(state, bytes, &[], stream, |state| {
            self.spill_until_found(state, bytes, stream, &[], 0)
        })
    }

    /// Runs `attempt`, which needs `bytes` on the device besides the buffers that can't leave, and
    /// turns being stuck into an error. `wanted` has the existing buffers that those bytes include.
    fn make_room<R>(
        &self,
        state: &mut LockedState<'_>,
        bytes: usize,
        wanted: &[Key],
        stream: usize,
        attempt: impl FnMut(&mut LockedState<'_>) -> Attempt<R>,
    ) -> Result<R> {
        let mut staying = state.spiller.totals().staying;
        if bytes + staying <= self.limit {
            // With this fence, spilling a buffer later waits only for its last use, and not for all the
            // work that the stream has been given since.
            unless_captured(self.record_fence(state, stream).map(drop))?;
            match self.as_mover(state, attempt)? {
                Ok(done) => return Ok(done),
                Err(Stuck::Host(bytes)) => return Err(self.host_budget_spent(state, bytes)),
                Err(_) => {}
            }
            let wanted = wanted.iter().filter_map(|&key| state.spiller.get(key));
            let here = wanted.filter(|tracked| tracked.residence == Residence::Movable);
            staying =
                state.memory.used().saturating_sub(here.map(|tracked| tracked.footprint).sum());
        }
        let remedy = format!(
            "Spilling can't make room: the call needs its {bytes} bytes on the device at once, and {staying} \
             more can't leave, since they are kept resident, have their addresses out, or are in use by a \
             borrower or a call that is under way. Work on smaller buffers, or free some that stay"
        );
        Err(self.out_of_memory_with(state, bytes, &remedy))
    }

    pub(super) fn host_budget_spent(&self, state: &State, requested: usize) -> Error {
        let (totals, budget) = (state.spiller.totals(), self.settings.spill.unwrap_or(0));
        let reason = format!(
            "they must be spilled, but the host's budget of {budget} already holds {} in {} buffers, with {} more \
             on the device; free some buffers, or open the session with a larger host budget",
            totals.spilled,
            totals.spilled_buffers,
            state.memory.used()
        );
        Error::OutOfHostMemory { requested, reason }
    }

    /// Runs `attempt` as the mover, and again while only other threads' claims are in its way. It gives
    /// up if all of those threads are waiting for this one.
    pub(super) fn as_mover<R>(
        &self,
        state: &mut LockedState<'_>,
        mut attempt: impl FnMut(&mut LockedState<'_>) -> Attempt<R>,
    ) -> Attempt<R> {
        let mut waiter = Waiter::default();
        loop {
            self.await_mover(state)?;
            state.has_mover = true;
            state.collect_unleased();
            let outcome = attempt(state);
            self.driver.defer(self.repay_overdraft(state));
            state.has_mover = false;
            self.mover_left.notify_all();
            if state.closed {
                self.changed.notify_all();
            }
            if !matches!(outcome, Ok(Err(Stuck::Busy))) {
                return state.check_open().and(outcome);
            }
            let wait = Wait::for_any(state.claims.only_holders(), "room on the device".into());
            if waiter.begin(wait).is_err() {
                return outcome;
            }
            self.changed.wait_for(state, RETRY);
        }
    }

    /// Blocks until no thread is the mover. An allocation does that too, so as not to take the room
    /// that a mover has made.
    pub(super) fn await_mover(&self, state: &mut LockedState<'_>) -> Result<()> {
        while state.has_mover {
            self.mover_left.wait(state);
        }
        self.driver.health().and(state.check_open())
    }

    /// Brings the host back within its budget if buffers were spilled to make room for one that then
    /// failed to come back.
    fn repay_overdraft(&self, state: &mut LockedState<'_>) -> Result<()> {
        let (budget, back) = (state.spiller.host_budget(), self.spill_streams().back.index());
        let mut left = std::mem::take(&mut state.just_spilled);
        // The largest buffers go back first, since they fit in the fewest places.
        left.sort_by_key(|&key| state.spiller.get(key).map(|tracked| tracked.footprint));
        for key in left.into_iter().rev() {
            let spiller = &state.spiller;
            if !state.closed
                && spiller.totals().spilled > budget
                && spiller.residence(key) == Some(Residence::Spilled)
            {
                let bytes = state.buffers[key].bytes;
                let found = self.find_memory(state, bytes, back)?;
                found.map(|found| self.move_back(state, key, found)).transpose()?;
            }
        }
        if state.spiller.reserved_host_bytes() > budget {
            state.spiller.drop_spare_copies(budget);
            if state.spiller.idle_host_bytes() > 0 {
                state.retire_idle_spill_blocks();
                self.release_unless_captured(state)?;
            }
        }
        Ok(())
    }

    fn spill_until_found(
        &self,
        state: &mut LockedState<'_>,
        bytes: usize,
        stream: usize,
        wanted: &[Key],
        overdraft: usize,
    ) -> Attempt<Allocation> {
        let footprint = self.settings.footprint(bytes);
        if let Some(refused) = self.host_refuses(state, footprint, wanted, overdraft) {
            return Ok(Err(Stuck::Host(refused)));
        }
        loop {
            let used = state.memory.used();
            if let Some(found) = self.find_memory(state, bytes, stream)? {
                return Ok(Ok(found));
            }
            // Another thread has freed something meanwhile.
            if state.memory.used() < used {
                continue;
            }
            let batch = match state.memory.excess(footprint) {
                0 => footprint / BATCH_DIVISOR,
                excess => excess,
            };
            if let Err(stuck) = self.spill(state, batch, wanted, overdraft)? {
                return Ok(Err(stuck));
            }
        }
    }

    /// If the host's budget would stop spilling before `bytes` more fit the device, returns the size of
    /// a buffer that it has no room for. Then nothing should be spilled.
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
        let (spiller, mut excess) = (&state.spiller, state.memory.excess(bytes));
        let mut room =
            (state.spiller.host_budget() + overdraft).saturating_sub(spiller.totals().spilled);
        let mut refused = None;
        for (key, tracked) in spiller.least_recently_used() {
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
    pub(super) fn spill(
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
                    state.just_spilled.push(key);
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
        let (State { buffers, spiller, claims, .. }, mut stuck) = (state, Stuck::NothingMovable);
        for (key, tracked) in
            spiller.least_recently_used().filter(|(key, _)| wanted.binary_search(key).is_err())
        {
            match obstacle(
                spiller,
                &buffers[key],
                tracked,
                claims.can_wait_for(key, buffers.table_of(key)),
                overdraft,
            ) {
                None => return Ok((key, tracked.footprint)),
                Some(found) if found == Stuck::Busy || stuck == Stuck::NothingMovable => {
                    stuck = found
                }
                Some(_) => {}
            }
        }
        // A leased buffer is not among the least recently used. If it is lent, the loan may be about to end.
        Err(if stuck == Stuck::NothingMovable && claims.has_others_loans() {
            Stuck::Busy
        } else {
            stuck
        })
    }

    /// What keeps a movable buffer from leaving now.
    pub(super) fn obstacle(&self, state: &mut State, key: Key, overdraft: usize) -> Option<Stuck> {
        let State { buffers, spiller, claims, .. } = state;
        obstacle(
            spiller,
            &buffers[key],
            spiller.get(key)?,
            claims.can_wait_for(key, buffers.table_of(key)),
            overdraft,
        )
    }
}

/// `can_wait` is what `Claims::can_wait_for` says of the buffer.
fn obstacle(
    spiller: &Spiller,
    entry: &Entry,
    tracked: &Tracked,
    can_wait: Option<bool>,
    overdraft: usize,
) -> Option<Stuck> {
    match can_wait {
        Some(false) => Some(Stuck::NothingMovable),
        None if tracked.is_leased() || !entry.exposures().is_empty() => Some(Stuck::NothingMovable),
        _ if spiller.totals().spilled + tracked.footprint > spiller.host_budget() + overdraft => {
            Some(Stuck::Host(entry.bytes))
        }
        claimed => claimed.map(|_| Stuck::Busy),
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
            self.spiller.note_use(*key, *write && !range.is_empty());
        }
    }
}
