//! Leases, which keep an entry's memory after it has been freed.
//!
//! A loan, a captured graph, an export and a recording each count one lease on the entry, and all tables that
//! link to it count one together. Freeing kills
//! the handles at once, but the entry stays, and goes on noting the work on it, until its last lease has
//! ended. Most leases also keep the buffer at its address. A recording's leases on its temporaries do not,
//! since each replay looks the addresses up.

use super::order::access::Key;
use super::order::recorders::{RecorderId, Temporary};
use super::order::registry::{Life, Reach};
use super::order::schedule::OpenStream;
use super::order::stores::Stored;
use super::state::{Engine, State};
use crate::Result;
use crate::types::fork::Shared;
use crate::types::handle::Span;
use std::sync::atomic::Ordering;

/// A lease that ends when it is dropped.
pub(crate) struct Lease {
    engine: Shared<Engine>,
    key: Key,
    in_place: bool,
}

impl Lease {
    /// A lease that keeps the memory allocated, but does not keep a buffer from being spilled.
    pub fn new(engine: &Shared<Engine>, span: &Span) -> Result<Self> {
        let mut state = engine.lock()?;
        let key = state.buffers.resolve(span)?;
        state.add_lease(key, false);
        Ok(Self { engine: engine.clone(), key, in_place: false })
    }

    /// Brings the buffer back if it is spilled, and keeps it at that address.
    pub fn in_place(engine: &Shared<Engine>, stream: &OpenStream, span: &Span) -> Result<Self> {
        let key = engine.with_resident(stream, span, |state, key| {
            state.add_lease(key, true);
            Ok(key)
        })?;
        Ok(Self { engine: engine.clone(), key, in_place: true })
    }

    /// Makes a new buffer a temporary of the recording that gets the lease.
    pub fn on_temporary(engine: &Shared<Engine>, span: &Span) -> Result<(Temporary, Self)> {
        let mut state = engine.lock()?;
        let key = state.buffers.resolve(span)?;
        state.add_lease(key, false);
        let temporary = Temporary {
            span: state.buffers.make_temporary(key),
            key,
            is_plain: true,
            has_data: false,
        };
        Ok((temporary, Self { engine: engine.clone(), key, in_place: false }))
    }

    /// The buffers that were left to a recording under way since it last asked, each with the lease
    /// that freeing it counted. With `is_last`, no more buffers are left to that recording.
    pub fn on_freed(
        engine: &Shared<Engine>,
        recorder: RecorderId,
        is_last: bool,
    ) -> Result<Vec<(Temporary, Self)>> {
        let mut state = engine.lock_anyway()?;
        let freed = state.recorders.take_freed(recorder, is_last);
        engine.has_recorders.store(!state.recorders.is_empty(), Ordering::Relaxed);
        let with_lease = |temporary: Temporary| {
            (temporary, Self { engine: engine.clone(), key: temporary.key, in_place: false })
        };
        Ok(freed.into_iter().map(with_lease).collect())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Ok(mut state) = self.engine.lock_anyway() {
            state.end_lease(self.key, self.in_place);
            self.engine.driver.defer(self.engine.release_unleased(&mut state));
        }
    }
}

impl State {
    pub(super) fn store(&mut self, stored: impl IntoIterator<Item = Stored>) {
        stored.into_iter().for_each(|stored| self.buffers.store(stored, &self.schedule.timeline));
        self.count_link_leases();
    }

    /// Counts the leases that links have begun or ended.
    pub(super) fn count_link_leases(&mut self) {
        for (key, begins) in std::mem::take(&mut self.buffers.lease_changes) {
            // A launch writes a table's group without visiting its members.
            self.spiller.note_use(key, true);
            if self.buffers[key].life == Life::Freed {
                self.count_kept(key, begins);
            }
            if begins { self.add_lease(key, true) } else { self.end_lease(key, true) }
        }
    }

    /// Counts a freed buffer that tables begin or cease to keep. A small one counts for more than its
    /// bytes, since its link costs the host time.
    pub(super) fn count_kept(&mut self, key: Key, begins: bool) {
        let cost = self.buffers[key].bytes.max(256 << 10);
        for kept in [&mut self.kept_by_tables, &mut self.newly_kept] {
            *kept = if begins { *kept + cost } else { kept.saturating_sub(cost) };
        }
    }

    pub(super) fn add_lease(&mut self, key: Key, in_place: bool) {
        self.buffers[key].extras().leases += 1;
        if in_place {
            self.spiller.count_lease(key, true);
        }
    }

    /// The caller goes on to `Engine::release_unleased`, or to `collect_unleased` if it can't block.
    pub(super) fn end_lease(&mut self, key: Key, in_place: bool) {
        // Closing removes entries whatever their leases.
        let Some(entry) = self.buffers.entry_mut(key) else { return };
        entry.extras().leases -= 1;
        self.unleased.extend(entry.is_unwanted().then_some(key));
        if in_place {
            self.spiller.count_lease(key, false);
        }
    }

    /// Ends the leases of the graphs that are gone. The driver reports a graph's end on a thread that
    /// may make no driver call, so the leases can't end there.
    pub(super) fn end_graph_leases(&mut self) {
        for key in self.graph_leases.take_ended() {
            if let Some(entry) = self.buffers.entry_mut(key).filter(|_| !self.graph_leases.has(key))
            {
                // The graph's last launch may still be running.
                entry.inherit(&[self.schedule.end(0)]);
                entry.extras().exposures.retain(|exposure| exposure.reach != Reach::Graph);
            }
            self.end_lease(key, true);
        }
    }
}
