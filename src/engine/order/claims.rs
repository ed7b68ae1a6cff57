//! The calls that have claimed memory, and those that wait to.
//!
//! A call gets its claim when it conflicts with no claim and with no call that came earlier. So a
//! writer is served as soon as the readers before it have left, however many more arrive.
//!
//! A call that must wait sleeps until the last of the calls ahead of it leaves, so each wakes only its
//! own followers.
//!
//! A claim can be reserved for a thread, whose own calls on those bytes then go ahead of everyone's.
//!
//! Uses are spread over many lists by their buffer, so a call seldom looks at one on another buffer.
//! A call that is alone in its session is listed only once another arrives.

use super::access::{Access, Key, Role, Use};
use crate::host::sleep::system_id;
use crate::types::lock::Signal;
use slotmap::Key as _;
use std::cell::OnceCell;
use std::sync::{Arc, Weak};
use std::thread::{self, Thread};

const LISTS: usize = 1024;

/// Names a call from its arrival until it leaves.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct CallId(usize);

#[derive(Default)]
#[repr(align(64))]
struct Call {
    /// The call's number, from 1 in the order of arrival. Zero while this element of `calls` is vacant.
    ticket: u64,
    uses: Vec<Use>,
    listed: bool,
    /// Whether it is listed with its claim, rather than in line.
    claimed: bool,
    /// Wakes the calls that wait behind this one.
    followers: Arc<Signal>,
}

/// A claim that is reserved for a thread.
struct Reserved {
    call: CallId,
    ticket: u64,
    thread: Thread,
    system_id: i32,
    /// Whether the reservation is a loan, so that the thread is running a borrower's code.
    is_loan: bool,
    /// Ends with the reservation. It is made when the first call waits.
    life: OnceCell<Arc<()>>,
}

/// The thread of a reservation that a call waits for.
pub(crate) struct Holder {
    pub thread: Thread,
    pub system_id: i32,
    life: Weak<()>,
}

impl Holder {
    pub fn still_holds(&self) -> bool {
        self.life.strong_count() > 0
    }
}

impl Reserved {
    fn is_own(&self) -> bool {
        self.thread.id() == thread::current().id()
    }

    fn holder(&self) -> Holder {
        let life = Arc::downgrade(self.life.get_or_init(Arc::default));
        Holder { thread: self.thread.clone(), system_id: self.system_id, life }
    }
}

/// One use of a call.
struct Listed {
    key: Key,
    call: CallId,
    ticket: u64,
    access: Access,
    claimed: bool,
}

#[derive(Default)]
pub(crate) struct Claims {
    /// A stream's first call goes at twice the stream's index, which so stays in the cache of the
    /// thread that uses the stream. Further calls on a stream take odd indices.
    calls: Vec<Call>,
    under_way: usize,
    /// Empty until the first call is listed.
    lists: Vec<Vec<Listed>>,
    /// The call that has a claim but is not listed.
    alone: Option<CallId>,
    reserved: Vec<Reserved>,
    last_ticket: u64,
}

/// Neighbouring keys get lists in different cache lines.
fn list_of(key: Key) -> usize {
    key.data().as_ffi() as u32 as usize * 7 % LISTS
}

fn wanted(used: &Use) -> Access {
    Access { range: used.access.range.clone(), write: used.access.write || used.role == Role::Last }
}

impl Claims {
    /// The number of calls that have arrived and not left.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.under_way
    }

    /// Starts a call with no uses.
    #[inline(always)]
    pub fn arrive(&mut self, stream: usize) -> CallId {
        let place = if self.is_vacant(2 * stream) { 2 * stream } else { self.make_room(stream) };
        self.under_way += 1;
        self.last_ticket += 1;
        self.calls[place].ticket = self.last_ticket;
        CallId(place)
    }

    #[inline(always)]
    fn is_vacant(&self, place: usize) -> bool {
        self.calls.get(place).is_some_and(|call| call.ticket == 0)
    }

    #[cold]
    fn make_room(&mut self, stream: usize) -> usize {
        let mut place = 2 * stream;
        while place < self.calls.len() && !self.is_vacant(place) {
            place = (place + 1) | 1;
        }
        self.calls.resize_with(self.calls.len().max(place + 1), Call::default);
        place
    }

    /// The number of the call that arrived last.
    #[inline(always)]
    pub fn last_ticket(&self) -> u64 {
        self.last_ticket
    }

    #[inline(always)]
    pub fn uses(&self, id: CallId) -> &[Use] {
        &self.calls[id.0].uses
    }

    /// The uses to fill in. The call must neither be in line nor have its claim.
    #[inline(always)]
    pub fn uses_mut(&mut self, id: CallId) -> &mut Vec<Use> {
        &mut self.calls[id.0].uses
    }

    /// Claims all of the call's uses if it may. Otherwise it puts the call in line, and returns the signal
    /// to wait for.
    #[inline(always)]
    pub fn try_claim(&mut self, id: CallId) -> Result<(), Arc<Signal>> {
        if self.len() == 1 {
            self.alone = Some(id);
            return Ok(());
        }
        self.claim_among_others(id)
    }

    fn claim_among_others(&mut self, id: CallId) -> Result<(), Arc<Signal>> {
        self.list_the_lone_call();
        let Call { ticket, uses, .. } = &self.calls[id.0];
        let thread = (!self.reserved.is_empty()).then(|| thread::current().id());
        let own = || self.reserved.iter().filter(|reserved| Some(reserved.thread.id()) == thread);
        let is_ahead = |other: &&Listed| match own().next() {
            None => other.claimed || other.ticket < *ticket,
            // A thread with a reservation skips the line, since the calls in line may be waiting for it.
            Some(_) => other.claimed && own().all(|reserved| reserved.ticket != other.ticket),
        };
        let in_the_way = uses.iter().flat_map(|used| {
            let wanted = wanted(used);
            self.listed_for(used.key)
                .filter(is_ahead)
                .filter(move |other| other.access.conflicts(&wanted))
        });
        let last = in_the_way.max_by_key(|other| other.ticket).map(|other| other.call);
        self.list(id, last.is_none());
        last.map_or(Ok(()), |last| Err(self.calls[last.0].followers.clone()))
    }

    /// Makes the calls behind this one look again.
    #[inline(always)]
    pub fn wake_followers(&self, id: CallId) {
        self.calls[id.0].followers.notify_all();
    }

    pub fn wake_all(&self) {
        self.calls.iter().for_each(|call| call.followers.notify_all());
    }

    fn list_the_lone_call(&mut self) {
        self.lists.resize_with(LISTS, Vec::new);
        self.alone.take().into_iter().for_each(|alone| self.list(alone, true));
    }

    fn list(&mut self, id: CallId, claimed: bool) {
        self.calls[id.0].claimed = claimed;
        let Call { ticket, uses, listed, .. } = &mut self.calls[id.0];
        *listed = true;
        for used in uses.iter() {
            self.lists[list_of(used.key)].push(Listed {
                key: used.key,
                call: id,
                ticket: *ticket,
                access: wanted(used),
                claimed,
            });
        }
    }

    /// Reserves a call's claim for the calling thread, until the call leaves.
    pub fn reserve(&mut self, call: CallId, is_loan: bool) {
        let (ticket, thread) = (self.calls[call.0].ticket, thread::current());
        self.list_the_lone_call();
        let (system_id, life) = (system_id(), OnceCell::new());
        self.reserved.push(Reserved { call, ticket, thread, system_id, is_loan, life });
        // The calls behind it must wake to watch for a deadlock.
        self.wake_followers(call);
    }

    pub fn loans(&self) -> usize {
        self.reserved.iter().filter(|reserved| reserved.is_loan || reserved.is_own()).count()
    }

    /// The holders of all other threads' reservations, if no other claim is left that would end by itself.
    pub fn only_holders(&mut self) -> Vec<Holder> {
        self.list_the_lone_call();
        let claims = self.calls.iter().filter(|call| call.listed && call.claimed).count();
        let others = self.reserved.iter().filter(|reserved| !reserved.is_own());
        others.filter(|_| claims == self.reserved.len()).map(Reserved::holder).collect()
    }

    pub fn has_others_loans(&self) -> bool {
        self.reserved.iter().any(|reserved| reserved.is_loan && !reserved.is_own())
    }

    fn has_own(&self) -> bool {
        self.reserved.iter().any(Reserved::is_own)
    }

    /// Whether the calling thread can wait for the calls that keep it from claiming all of the entry.
    /// It can't wait for its own reservation. `None` if no call is in the way. `table` has the entry's group.
    pub fn can_wait_for(&mut self, key: Key, table: Option<Key>) -> Option<bool> {
        self.list_the_lone_call();
        let is_own = |other: &Listed| {
            self.reserved
                .iter()
                .any(|reserved| reserved.ticket == other.ticket && reserved.is_own())
        };
        let of_group = table.into_iter().flat_map(|table| self.listed_for(table));
        let listed = self
            .listed_for(key)
            .chain(of_group.filter(|other| other.access.write && !is_own(other)));
        // A thread with a reservation goes ahead of the line.
        let has_own = self.has_own();
        let mut in_the_way = listed.filter(|other| other.claimed || !has_own).peekable();
        in_the_way.peek()?;
        Some(!in_the_way.any(is_own))
    }

    /// The holder of each other thread's reservation that conflicts with a call in line, with the entry
    /// that they conflict on.
    pub fn holders_in_the_way(&self, waiting: CallId) -> Vec<(Holder, Key)> {
        let in_the_way = |reserved: &Reserved| {
            let used = self.uses(waiting).iter().find(|used| {
                let mut its = self.listed_for(used.key).filter(|other| other.call == reserved.call);
                its.any(|other| other.access.conflicts(&wanted(used)))
            });
            used.map(|used| (reserved.holder(), used.key))
        };
        self.reserved.iter().filter(|reserved| !reserved.is_own()).filter_map(in_the_way).collect()
    }

    fn listed_for(&self, key: Key) -> impl Iterator<Item = &Listed> {
        self.lists[list_of(key)].iter().filter(move |other| other.key == key)
    }

    /// Takes a call out of line and returns its uses. It keeps its place for when it tries again.
    pub fn withdraw(&mut self, id: CallId) -> Vec<Use> {
        self.unlist(id);
        std::mem::take(self.uses_mut(id))
    }

    fn unlist(&mut self, id: CallId) {
        let Call { ticket, uses, listed, .. } = &mut self.calls[id.0];
        if !std::mem::take(listed) {
            return;
        }
        for used in uses.iter() {
            self.lists[list_of(used.key)].retain(|other| other.ticket != *ticket);
        }
    }

    #[inline(always)]
    pub fn leave(&mut self, id: CallId) {
        if self.alone.take_if(|alone| *alone == id).is_none() {
            self.unlist(id);
            self.reserved.retain(|reserved| reserved.call != id);
            self.wake_followers(id);
        }
        let call = &mut self.calls[id.0];
        call.uses.clear();
        call.ticket = 0;
        self.under_way -= 1;
    }

    /// Whether a call has claimed, or waits for, any of the entry.
    #[inline(always)]
    pub fn involve(&mut self, key: Key) -> bool {
        self.len() > 0 && {
            self.list_the_lone_call();
            self.listed_for(key).next().is_some()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_waiting_writer_keeps_out_later_readers_of_its_bytes_only() {
        let key = Key::default();
        let mut claims = Claims::default();
        let call = |claims: &mut Claims, used: Use| {
            let id = claims.arrive(0);
            claims.uses_mut(id).push(used);
            (claims.try_claim(id).is_ok(), id)
        };
        let (true, reader) = call(&mut claims, Use::new(key, 0..10, false)) else { panic!() };
        let (false, writer) = call(&mut claims, Use::new(key, 4..5, true)) else { panic!() };
        assert!(!call(&mut claims, Use::new(key, 0..5, false)).0);
        assert!(call(&mut claims, Use::new(key, 5..10, false)).0);
        assert!(!call(&mut claims, Use { role: Role::Last, ..Use::new(key, 9..10, false) }).0);
        claims.leave(reader);
        *claims.uses_mut(writer) = claims.withdraw(writer);
        assert!(claims.try_claim(writer).is_ok() && claims.involve(key));
    }
}
