//! The recorded form of the calls that are more than one step, or need the stream itself.

use super::log::Log;
use super::step::{Order, Step, Work};
use crate::backend::{Direction, Resource};
use crate::driver::owned::OwnedResource;
use crate::driver::queue::Queue;
use crate::engine::Uses;
use crate::host::memcpy;
use crate::session::pinned::Region;
use crate::session::stream::Stream;
use crate::tracking::registry::Tag;
use crate::transfer::sides::Source;
use crate::types::buffer::Span;
use crate::types::pitched::{Pitched, PitchedCopy};
use crate::{Error, Result};
use std::ffi::c_void;

impl Stream {
    /// Allocates now, for all replays.
    #[cold]
    pub(in crate::session) fn record_allocation(
        &self,
        log: &Log,
        bytes: usize,
        tag: Tag,
    ) -> Result<Span> {
        let direct = self.direct();
        direct.free_all(log.shed()?)?;
        let span = direct.allocate(bytes, tag)?;
        direct.or_free(span.typed::<u8>(), || log.note_birth(&span)).map(|_| span)
    }

    /// Reads the source now, and keeps it for each replay to copy: on the device, unless it is large.
    ///
    /// # Safety
    /// The source has as many bytes as the rows, which fill the span from end to end.
    #[cold]
    pub(in crate::session) unsafe fn record_upload(
        &self,
        log: &Log,
        span: &Span,
        rows: Pitched,
        source: &dyn Source,
    ) -> Result<()> {
        self.check_handle(span)?;
        let copy = PitchedCopy::new(rows, Pitched::packed(rows.size));
        if rows.len() > self.engine().recording_allowance() {
            let kept = self.pinned::<u8>(rows.len())?;
            // SAFETY: the caller's promise, and the pinned memory is new.
            unsafe { source.fill(0..rows.len(), kept.region().start(), memcpy::cached) };
            return Self::record_pinned_copy(log, span, &kept.region(), copy, true);
        }
        self.direct().scope(|direct| {
            let kept = direct.allocate(rows.len(), Tag::BYTES)?;
            direct.label(kept.typed::<u8>(), "recorded host data")?;
            // SAFETY: the caller's promise.
            unsafe { direct.upload_pageable(&kept, source) }?;
            log.copy_across(span, &kept, copy)
        })
    }

    #[cold]
    pub(in crate::session) fn record_pinned_copy(
        log: &Log,
        span: &Span,
        host: &Region<'_>,
        copy: PitchedCopy,
        upload: bool,
    ) -> Result<()> {
        let declare = |uses: &mut Uses<'_>| {
            if !upload {
                uses.pinned(host.key, host.range(), true);
            }
            uses.buffer(span, upload)?;
            if upload {
                uses.pinned(host.key, host.range(), false);
            }
            Ok(())
        };
        let direction = if upload { Direction::Up { pinned: true } } else { Direction::Down };
        log.copy(copy, direction, Some(host.entry.clone()), declare)
    }

    /// Captures what `work` queues on the stream that it is given. The spans don't move from then on.
    pub(in crate::session) fn record_loan(
        &self,
        log: &Log,
        spans: &[Span],
        work: &mut dyn FnMut(*mut c_void),
    ) -> Result<()> {
        let (driver, hold) = (self.driver(), log.hold()?);
        let (lending, rehearsal) = log.lend(spans)?;
        spans.iter().try_for_each(|span| self.engine().hold(self.home(), span, &hold))?;

        // Libraries remember the stream that they were given, so it lives as long as the session.
        let spare = self.core().capture_queues.lock().pop();
        let queue = spare.map_or_else(|| Queue::new(driver, false), Ok)?;
        let (raw, mut outcome) = (queue.share(), Ok(()));
        let mut work = || {
            outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(raw as _)));
        };
        // SAFETY: the queue is this thread's until it is put back.
        let captured = driver.call(|backend| unsafe { backend.capture_graph(raw, &mut work) });
        self.core().capture_queues.lock().push(queue);
        drop(lending);
        let work = captured.map(|captured| {
            captured.map(|graph| {
                // SAFETY: it was just made, and a graph can be released at any time.
                let _owned = unsafe { OwnedResource::new(driver, Resource::Graph(graph)) };
                Work::Foreign { graph, _owned }
            })
        });
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));

        match work? {
            Some(work) => {
                let step = Step::new(work, rehearsal);
                let is_free = step.order == Order::Nothing;
                log.push(Step { order: if is_free { Order::Foreign } else { step.order }, ..step })
            }
            None if spans.iter().all(|span| span.bytes == 0) => Ok(()),
            None => Err(Error::unrecordable(
                "recording a borrower that queues nothing",
                "only work on the stream that `lend` gives is recorded, and any other has run \
                 already; pass that stream to the launch or the library",
            )),
        }
    }
}
