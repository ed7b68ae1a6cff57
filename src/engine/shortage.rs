//! Requests that no memory can be found for: the line in which they wait, and the error that says who holds it.

use super::order::registry::{Entry, Life, Origin};
use super::state::{Engine, LockedState, State};
use crate::{Error, Result};
use std::collections::HashMap;
use std::task::Waker;
use std::time::{Duration, Instant};

const MAX_HOLDERS: usize = 5;
const MAX_RECENT: usize = 8;
const FREE_IS_FRESH: Duration = Duration::from_secs(1);

/// Buffers count together if they have the same label or, without one, the same place in the source.
#[derive(PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Holder<'a> {
    Label(&'a str),
    Site(&'a str, u32),
    Recordings,
    Leases,
    Unknown,
}

impl Engine {
    pub fn could_ever_hold(&self, bytes: usize) -> bool {
        bytes <= self.limit
    }

    /// Returns a ticket for `room_for` and `leave_line`.
    pub fn join_line(&self, bytes: usize, deadline: Option<Instant>) -> Result<u64> {
        let mut state = self.lock()?;
        if !self.could_ever_hold(bytes.saturating_sub(self.settings.spill.unwrap_or(0))) {
            let remedy = "No wait can make so much room; work in smaller pieces";
            return Err(self.out_of_memory_with(&mut state, bytes, remedy));
        }
        let ticket = state.line.last_key_value().map_or(0, |(last, _)| last + 1);
        state.line.insert(ticket, (deadline, None));
        Ok(ticket)
    }

    /// If the ticket is the first: whether the bytes may fit, and the memory that is in use.
    pub fn room_for(&self, ticket: u64, bytes: usize) -> Result<Option<(bool, usize)>> {
        let state = self.lock()?;
        let room = || (self.spills() || state.memory.excess(bytes) == 0, state.memory.used());
        // A future that nobody polls stays in line, but holds up others only until its deadline.
        let (now, mut earlier) = (Instant::now(), state.line.range(..ticket));
        Ok(earlier.all(|(_, (deadline, _))| deadline.is_some_and(|end| end < now)).then(room))
    }

    /// Has `waker` woken when the ticket becomes the first. A waker is the executor's code, and so is neither
    /// dropped nor woken under the lock.
    pub fn wake_when_first(&self, ticket: u64, waker: Waker) {
        let _earlier =
            self.lock_anyway().map(|mut state| state.line.get_mut(&ticket)?.1.replace(waker));
    }

    pub fn leave_line(&self, ticket: u64) {
        let Ok(mut state) = self.lock_anyway() else { return };
        let _own = state.line.remove(&ticket);
        let next = state.line.values_mut().next().and_then(|(_, waker)| waker.take());
        drop(state);
        next.into_iter().for_each(Waker::wake);
    }

    #[cold]
    pub(super) fn out_of_memory(&self, state: &mut LockedState<'_>, requested: usize) -> Error {
        let remedy = match requested > self.limit {
            true => "No one buffer can be so large; work in smaller pieces",
            false => {
                "Free some buffers, work in smaller pieces, or let the session spill to the host"
            }
        };
        self.out_of_memory_with(state, requested, remedy)
    }

    pub(super) fn out_of_memory_with(
        &self,
        state: &mut LockedState<'_>,
        requested: usize,
        remedy: &str,
    ) -> Error {
        let (live, reserved) = (state.memory.live().bytes, self.reserved(state));
        let (spilled, idle) = (state.spiller.totals().spilled_bytes, state.memory.idle());
        let mut report = state.remembered_holders();
        if spilled > 0 {
            report += &format!("Of what is live, {spilled} bytes are spilled to the host. ");
        }
        if idle >= requested && state.memory.excess(requested) == 0 {
            report += &format!(
                "{idle} bytes are idle, but lie between live buffers in parts too small to use. "
            );
        }
        // The driver can take a millisecond to say what is free, and a service may refuse many requests.
        let is_budgets = self.settings.budget.is_some() && state.memory.excess(requested) > 0;
        let known =
            state.last_free.filter(|(when, _)| is_budgets && when.elapsed() < FREE_IS_FRESH);
        let ask_driver =
            || Ok((Instant::now(), self.driver.call(|backend| backend.free_memory())?));
        let ask = || (known.map_or_else(ask_driver, Ok), self.reserved_by_other_sessions());
        let (free, others) = match state.unlocked(ask) {
            (Ok(free), others) => (state.last_free.insert(free).1, others),
            (Err(error), _) => return error,
        };
        if others > 0 {
            report += &format!("This process's other sessions have {others} bytes. ");
        }
        report += remedy;
        let (budget, total) = (self.settings.budget, self.driver.device().memory);
        Error::OutOfMemory { requested, live, reserved, budget, total, free, report }
    }
}

impl State {
    /// Like `holders`, which visits every buffer. A run of refusals does that only once.
    fn remembered_holders(&mut self) -> String {
        let now =
            [self.buffers.last_serial() as usize, self.memory.live().buffers, self.memory.used()];
        let known = self.last_holders.take().filter(|(then, _)| *then == now);
        let holders = known.map_or_else(|| self.holders(), |(_, holders)| holders);
        self.last_holders.insert((now, holders)).1.clone()
    }

    /// A sentence on who has the most of the device, if anybody has any.
    fn holders(&self) -> String {
        let mut holders = HashMap::<Holder<'_>, (usize, usize)>::new();
        // Neighbouring entries mostly come from one place, so they are summed first: hashing is the
        // slow part.
        let mut runs = Vec::<(&Entry, usize, usize)>::new();
        let site = |entry: &Entry| entry.tag.site.map(std::ptr::from_ref);
        for (_, entry) in self
            .buffers
            .entries()
            .filter(|(_, entry)| matches!(entry.origin, Origin::Pool(..) | Origin::Separate))
        {
            let mut recent = runs.iter_mut().rev().take(MAX_RECENT);
            match recent.find(|(first, ..)| {
                (site(first), first.label(), first.life) == (site(entry), entry.label(), entry.life)
            }) {
                Some((_, bytes, count)) => (*bytes, *count) = (*bytes + entry.bytes, *count + 1),
                None => runs.push((entry, entry.bytes, 1)),
            }
        }
        for (entry, bytes, count) in runs {
            let unlabelled = entry
                .tag
                .users_site()
                .map_or(Holder::Unknown, |site| Holder::Site(site.file(), site.line()));
            let holder = entry.label().map_or(unlabelled, Holder::Label);
            let held = holders
                .entry(match entry.life {
                    Life::Live => holder,
                    Life::Temporary => Holder::Recordings,
                    Life::Freed => Holder::Leases,
                })
                .or_default();
            *held = (held.0 + bytes, held.1 + count);
        }
        let mut holders: Vec<_> = holders.into_iter().collect();
        // The most first, and equals in an order that does not change from run to run.
        holders.sort_unstable_by(|one, other| other.1.cmp(&one.1).then(one.0.cmp(&other.0)));
        let describe = |(holder, (bytes, count)): &(Holder<'_>, (usize, usize))| {
            let buffers = if *count == 1 { "1 buffer".into() } else { format!("{count} buffers") };
            match holder {
                Holder::Label(label) => format!("{bytes} bytes in {buffers} labelled {label:?}"),
                Holder::Site(file, line) => {
                    format!("{bytes} bytes in {buffers} allocated at {file}:{line}")
                }
                Holder::Recordings => format!(
                    "{bytes} bytes in {buffers} that recordings keep until they are dropped"
                ),
                Holder::Leases => format!(
                    "{bytes} bytes in {buffers} that were freed, but are kept for a graph, a borrower, an exported tensor or a table"
                ),
                Holder::Unknown => format!("{bytes} bytes in {buffers} with no label"),
            }
        };
        let largest: Vec<_> = holders.iter().take(MAX_HOLDERS).map(describe).collect();
        if largest.is_empty() {
            String::new()
        } else {
            format!("The largest holders: {}. ", largest.join("; "))
        }
    }
}
