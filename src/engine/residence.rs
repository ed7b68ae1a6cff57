//! What a caller decides about where a buffer is, in a session that spills.

use super::schedule::OpenStream;
use super::spilling::Stuck;
use super::state::{Engine, LockedState, State};
use super::turn::Turn;
use crate::tracking::access::Key;
use crate::tracking::residency::Standing;
use crate::types::buffer::Span;
use crate::types::hold::Hold;
use crate::{Error, Result};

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

    /// Keeps a buffer where it is for as long as the hold lasts.
    pub fn hold(&self, stream: &OpenStream, span: &Span, hold: &Hold) -> Result<()> {
        self.with_resident(stream, span, |state, key| {
            state.buffers[key].extras().add_hold(hold);
            Ok(())
        })
    }

    fn make_stay(&self, state: &mut LockedState<'_>, key: Key, standing: Standing) -> Result<()> {
        // A kernel on the default stream may now reach it without declaring that.
        let (lanes, mut moves) =
            (self.lanes(), state.buffers[key].usage.unfinished(&state.schedule.timeline));
        moves.retain(|tick| [lanes.out.index, lanes.back.index].contains(&tick.stream));
        moves.into_iter().try_for_each(|tick| self.follow(state, 0, tick, Some(key)))?;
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
        turn.take(&mut state, stream.index, false, |uses| uses.whole(span, false))?;
        work(&mut state, key)
    }

    /// Spills a buffer now. Does not wait for it to arrive.
    pub fn evict(&self, span: &Span) -> Result<()> {
        let mut state = self.lock()?;
        let refusal = |state: &State, key: Key, reason: &str| {
            Error::invalid("buffer to evict", format!("{} {reason}", state.buffers[key].name()))
        };
        let key = state.buffers.resolve(span)?;
        if !state.buffers[key].origin.is_owned() && state.buffers[key].bytes > 0 {
            return Err(refusal(&state, key, "is not memory that the session allocated"));
        }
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
                None => "is shareable, and so must stay where it is",
                Some(Standing::Kept) => "is kept resident; end that first",
                Some(Standing::Fixed) => "must stay where it is, since its address was given out or is stored in device memory",
                Some(Standing::Movable) => match self.obstacle(state, key) {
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
}
