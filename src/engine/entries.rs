//! Reads and annotates the registry's entries. Nothing here queues work on a stream.

use super::memory::allocator::Live;
use super::memory::spiller;
use super::order::access::Key;
use super::order::registry::{Entry, Exposure, Extras, Life, Origin, Tag};
use super::order::schedule::OpenStream;
use super::order::stores::Stored;
use super::state::{Engine, State};
use super::turn::Turn;
use crate::types::handle::{SessionId, Span};
use crate::types::shape::{Kind, Shape};
use crate::types::watch::RowBounds;
use crate::{DevicePtr, Error, Result};

/// A session's memory, in bytes unless it says otherwise.
pub(crate) struct Totals {
    pub live: Live,
    pub reserved: usize,
    pub pinned: usize,
    pub spill_host: usize,
    pub spill: spiller::Totals,
}

impl State {
    /// Whether some of these addresses are the pool's, or a buffer's.
    pub(super) fn has_any_of(&self, addresses: std::ops::Range<u64>) -> bool {
        let (start, end) = (addresses.start, addresses.end);
        self.memory.pool().overlaps(start..end.max(start.saturating_add(1)))
            || start < end && self.buffers.find(addresses).is_some()
    }
}

impl Engine {
    /// Reads from the entry of a good handle. `read` runs under the lock, and also gets the handle
    /// to the whole buffer.
    pub fn inspect<R>(&self, span: &Span, read: impl FnOnce(&Entry, Span) -> R) -> Result<R> {
        let state = self.lock()?;
        let key = state.buffers.resolve(span)?;
        Ok(read(&state.buffers[key], state.buffers.whole(key)))
    }

    /// Like `inspect`, for each buffer that the session has allocated and for which `read` has an answer.
    pub fn inspect_all<R>(&self, read: impl Fn(&Entry, Span) -> Option<R>) -> Result<Vec<R>> {
        let buffers = &mut self.lock()?.buffers;
        let keys = buffers.keys().into_iter();
        let live =
            keys.filter(|&key| buffers[key].origin.is_owned() && buffers[key].life != Life::Freed);
        Ok(live.filter_map(|key| read(&buffers[key], buffers.whole(key))).collect())
    }

    pub fn totals(&self) -> Result<Totals> {
        let mut state = self.lock()?;
        Ok(Totals {
            live: state.memory.live(),
            reserved: self.reserved(&state),
            pinned: state.memory.pinned().reserved(),
            spill_host: state.spiller.reserved_host_bytes(),
            spill: state.spiller.totals(),
        })
    }

    /// Counts one more owner, which will free the span's buffer.
    pub fn add_owner(&self, span: &Span) -> Result<()> {
        let mut state = self.lock()?;
        let key = state.buffers.resolve(span)?;
        state.buffers[key].has_owner = true;
        state.owners += 1;
        Ok(())
    }

    /// Undoes `add_owner`, even if the buffer is gone or the session closed. The caller holds its own
    /// reference to the default stream, since the last owner drops the engine's.
    pub fn remove_owner(&self, span: &Span) {
        let Ok(mut state) = self.lock_anyway() else { return };
        if let Ok(key) = state.buffers.resolve(span) {
            state.buffers[key].has_owner = false;
        }
        state.owners -= 1;
        let is_last = state.owners == 0;
        let kept = state.kept_for_owners.take_if(|_| is_last);
        drop((state, kept));
    }

    /// The same bytes, in a form that shows whether they overlap even if their handles are unrelated.
    pub fn comparable<S: AsMut<[Span]>>(&self, mut spans: S) -> Result<S> {
        self.lock()?.buffers.make_comparable(spans.as_mut());
        Ok(spans)
    }

    /// Fails unless the handle could be freed.
    #[cfg(feature = "capi")]
    pub fn check_owner(&self, span: &Span) -> Result<()> {
        self.lock()?.buffers.resolve_owner(span).map(drop)
    }

    fn annotate(&self, span: &Span, change: impl FnOnce(&mut Extras)) -> Result<()> {
        let mut state = self.lock()?;
        let key = state.buffers.resolve(span)?;
        change(state.buffers[key].extras());
        state.last_holders = None;
        Ok(())
    }

    pub fn set_label(&self, span: &Span, label: &str) -> Result<()> {
        if span.session == SessionId::FOREIGN {
            return Err(Error::invalid("buffer to label", "it is cust's; `adopt` it first"));
        }
        self.annotate(span, |extras| extras.label = Some(label.into()))
    }

    #[cfg(feature = "capi")]
    pub fn set_place(&self, span: &Span, place: crate::host::place::Place) -> Result<()> {
        self.annotate(span, |extras| extras.place = Some(place))
    }

    pub fn set_guarded(&self, span: &Span) -> Result<()> {
        self.annotate(span, |extras| extras.guarded = true)
    }

    /// Notes that a new buffer holds pointers into itself, from the span's start on.
    pub fn set_nested(&self, span: &Span, rows: Option<RowBounds>) -> Result<()> {
        self.annotate(span, |extras| (extras.nested_from, extras.rows) = (Some(span.offset), rows))
    }

    /// Notes that the first word of `slot`, in a new buffer, points into `target`.
    pub fn link(&self, slot: &Span, target: &Span) -> Result<()> {
        let state = &mut *self.lock()?;
        let (table, target) = (state.buffers.resolve(slot)?, state.buffers.resolve(target)?);
        state.store([Stored::Address { table, offset: Some(slot.offset), target }]);
        Ok(())
    }

    /// Two ranges that have every address which has been given out or stored.
    pub fn known_addresses(&self) -> Result<[std::ops::Range<u64>; 2]> {
        Ok(self.lock()?.buffers.known_addresses())
    }

    /// Notes all the words that may be addresses in an upload, each with its offset in the span. Unless it
    /// `is_flat`, the offsets are not used.
    pub fn note_upload(&self, span: &Span, is_flat: bool, words: &[(usize, u64)]) -> Result<()> {
        let mut turn = Turn::new(self);
        let mut state = self.lock()?;
        turn.take(&mut state, 0, false, |uses| uses.buffer(span, true))?;
        let table = state.buffers.resolve(span)?;
        let cleared = is_flat.then(|| Stored::Cleared { table, range: span.range() });
        let link = |&(offset, word): &(usize, u64)| {
            let offset = is_flat.then_some(span.offset + offset);
            Some(Stored::Address { table, offset, target: state.buffers.target_of(word)? })
        };
        let links: Vec<_> = words.iter().filter_map(link).collect();
        let has_others = links.len() < words.len();
        state.store(cleared.into_iter().chain(links));
        if has_others {
            state.buffers[table].write_unseen(&span.range());
        }
        turn.give_up(&mut state);
        self.release_unleased(&mut state)
    }

    /// Notes that a buffer may hold any address.
    pub fn set_unknown(&self, span: &Span) -> Result<()> {
        let buffers = &mut self.lock()?.buffers;
        buffers.resolve(span).map(|key| buffers[key].is_unknown = true)
    }

    /// The buffer that a pointer leads to, or `None` for null and for foreign memory.
    pub fn buffer_at(&self, address: u64) -> Result<Option<Span>> {
        let state = &mut *self.lock()?;
        Ok(state
            .buffers
            .owner_of(address, state.memory.pool())?
            .map(|key| state.buffers.whole(key)))
    }

    /// The span's address, for use outside the session's own buffers. The buffer must be unable to
    /// move: `fix` was called on it, or it is lent.
    pub fn share_address(&self, span: &Span) -> Result<u64> {
        let mut state = self.lock()?;
        let key = state.buffers.resolve(span)?;
        state.buffers.give_out_address(key);
        state.schedule.expect_foreign_work(0);
        Ok(state.buffers[key].address + span.offset as u64)
    }

    /// Like `share_address`, for an address that is stored only in the session's own buffers.
    pub fn address_to_store(&self, span: &Span) -> Result<u64> {
        let buffers = &mut self.lock()?.buffers;
        let key = buffers.resolve(span)?;
        buffers.give_out_address(key);
        Ok(buffers[key].address + span.offset as u64)
    }

    /// The whole of the buffer that holds `address`, and how far into it that is.
    pub fn locate(&self, address: u64) -> Result<(Span, usize)> {
        let state = &mut *self.lock()?;
        let key = state
            .buffers
            .holder_of(address, state.memory.pool())
            .filter(|&key| state.buffers[key].life == Life::Live)
            .ok_or(Error::UnknownAddress { address })?;
        Ok((state.buffers.whole(key), (address - state.buffers[key].address) as usize))
    }

    /// Makes a buffer of foreign memory, exposed on the stream. `None` if the session has some of
    /// that memory already.
    pub fn adopt(
        &self,
        stream: &OpenStream,
        addresses: std::ops::Range<u64>,
        tag: Tag,
    ) -> Result<Option<Span>> {
        let mut state = self.lock()?;
        let (start, bytes) = (addresses.start, (addresses.end - addresses.start) as usize);
        if state.has_any_of(addresses) {
            return Ok(None);
        }
        let (span, key) = state.buffers.insert(
            start,
            bytes,
            Origin::Adopted { read_only: false, is_alias: false },
            tag,
        );
        state.buffers[key].extras().exposures.push(Exposure::for_good(stream.index(), bytes));
        state.buffers.give_out_address(key);
        state.schedule.expect_foreign_work(0);
        Ok(Some(span))
    }

    /// Makes the entry that stands for a module itself.
    pub fn register_module(&self) -> Result<Key> {
        Ok(self.lock()?.buffers.insert(0, 1, Origin::Module, Tag::BYTES).1)
    }

    pub fn register_variable(
        &self,
        name: &str,
        address: u64,
        bytes: usize,
        element: &Shape,
    ) -> Result<(Span, Key)> {
        let (mut state, origin) = (self.lock()?, Origin::Variable { read_only: element.constant });
        let tag =
            if element.kind == Kind::Pointer { Tag::of::<DevicePtr<u8>>() } else { Tag::BYTES };
        let (span, key) = state.buffers.insert(address, bytes, origin, tag);
        state.buffers[key].extras().label = Some(name.into());
        Ok((span, key))
    }
}
