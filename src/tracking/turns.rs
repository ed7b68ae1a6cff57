//! The calls that have claimed part of one buffer, and those that wait to.
//!
//! A call gets its turn when it conflicts with no claim and with no call that came earlier. So a
//! writer is served as soon as the readers before it have left, however many more arrive. The list
//! has at most one call for each thread.

use super::access::{Access, Role, Use};
use smallvec::SmallVec;

struct Turn {
    /// Calls are numbered as they arrive.
    ticket: u64,
    access: Access,
    claimed: bool,
}

#[derive(Default)]
pub(crate) struct Turns(SmallVec<[Turn; 1]>);

#[inline(always)]
fn wanted(used: &Use) -> Access {
    Access { range: used.access.range.clone(), write: used.access.write || used.role == Role::Last }
}

impl Turns {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline(always)]
    pub fn may_claim(&self, ticket: u64, used: &Use) -> bool {
        let ahead = |turn: &&Turn| turn.claimed || turn.ticket < ticket;
        !self.0.iter().filter(ahead).any(|turn| turn.access.conflicts(&wanted(used)))
    }

    #[inline(always)]
    pub fn enter(&mut self, ticket: u64, used: &Use, claimed: bool) {
        self.0.push(Turn { ticket, access: wanted(used), claimed });
    }

    #[inline(always)]
    pub fn leave(&mut self, ticket: u64) {
        match &self.0[..] {
            [only] if only.ticket == ticket => self.0.clear(),
            _ => self.0.retain(|turn| turn.ticket != ticket),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_waiting_writer_keeps_out_later_readers_of_its_bytes_only() {
        let using = |range, write| Use::new(Default::default(), range, write);
        let mut turns = Turns::default();
        turns.enter(1, &using(0..10, false), true);
        assert!(turns.may_claim(2, &using(0..10, false)));
        assert!(!turns.may_claim(2, &Use { role: Role::Last, ..using(0..10, false) }));
        assert!(!turns.may_claim(3, &using(4..5, true)));
        turns.enter(3, &using(4..5, true), false);
        assert!(turns.may_claim(2, &using(0..10, false)));
        assert!(!turns.may_claim(4, &using(0..10, false)));
        assert!(turns.may_claim(4, &using(5..10, false)));
        turns.leave(1);
        assert!(turns.may_claim(3, &using(4..5, true)));
    }
}
