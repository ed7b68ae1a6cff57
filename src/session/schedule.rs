//! Turns the timeline's verdicts into events and waits on the backend's streams.

use crate::backend::Op;
use crate::driver::{Driver, Fence, Queue};
use crate::tracking::timeline::{Tick, Timeline};
use crate::types::limits::STREAMS;
use crate::{Error, Result};
use std::sync::Arc;

/// A fault names at most this many kernels, the latest.
const MAX_SUSPECTS: usize = 32;

struct Slot {
    queue: Arc<Queue>,
    /// Whether an event should follow the last operation. It is recorded only when more work
    /// comes: until then, waiting for the stream is as exact and costs less.
    wants_mark: bool,
}

pub(super) struct Schedule {
    driver: Arc<Driver>,
    pub timeline: Timeline<Arc<Fence>>,
    slots: Vec<Option<Slot>>,
    /// Each of the driver's suspects, by the address of its name, with its last launch on a stream.
    /// With this copy, launching a kernel again takes no second lock.
    suspects: Vec<(usize, Tick)>,
    /// Whether other code has had an address or a stream, and so may have queued work that was
    /// not counted. Only an event waits for work on CUDA's legacy stream.
    pub shared: bool,
}

/// What to block on, outside the lock, to see a tick done.
pub(super) enum Awaited {
    Fence(Arc<Fence>),
    /// With the reason why there is no event, if one was wanted.
    Queue(Arc<Queue>, Result<()>),
}

impl Schedule {
    pub fn new(driver: &Arc<Driver>) -> Self {
        Self {
            driver: driver.clone(),
            timeline: Timeline::new(),
            slots: vec![],
            suspects: vec![],
            shared: false,
        }
    }

    pub fn open(&mut self, queue: Arc<Queue>) -> Result<usize> {
        let stream = self.slots.iter().position(Option::is_none).unwrap_or(self.slots.len());
        STREAMS.check(stream + 1)?;
        self.slots.resize_with(self.slots.len().max(stream + 1), || None);
        self.slots[stream] = Some(Slot { queue, wants_mark: false });
        self.timeline.open(stream);
        Ok(stream)
    }

    /// Forgets a stream that has been waited for.
    pub fn retire(&mut self, stream: usize) {
        if self.driver.is_healthy() {
            self.complete(self.timeline.latest(stream));
        }
        self.timeline.forget_marks(stream);
        self.slots[stream] = None;
    }

    pub fn is_open(&self, stream: usize) -> bool {
        self.slots[stream].is_some()
    }

    pub fn open_streams(&self) -> Vec<usize> {
        (0..self.slots.len()).filter(|&stream| self.is_open(stream)).collect()
    }

    /// A tick that follows everything on `stream`, whoever queued it.
    pub fn end(&mut self, stream: usize) -> Tick {
        if self.shared { self.timeline.advance(stream) } else { self.timeline.latest(stream) }
    }

    /// Must come before anything is queued on `stream`.
    #[inline(always)]
    pub fn prepare(&mut self, stream: usize) -> Result<&Arc<Queue>> {
        if self.slot(stream)?.wants_mark {
            self.mark(stream)?;
        }
        Ok(&self.slot(stream)?.queue)
    }

    /// # Safety
    /// As for `Backend::enqueue`.
    #[inline(always)]
    pub unsafe fn submit(&mut self, stream: usize, op: Op<'_>) -> Result<Tick> {
        let raw = self.prepare(stream)?.raw;
        // SAFETY: the caller's promise.
        unsafe { self.driver.enqueue(raw, op) }?;
        Ok(self.timeline.advance(stream))
    }

    /// Lets the host wait for the stream's last operation without waiting for later ones.
    pub fn single_out(&mut self, stream: usize) -> Result<()> {
        self.slot(stream)?.wants_mark = true;
        if self.shared { self.mark(stream).map(drop) } else { Ok(()) }
    }

    /// Makes later work on `stream` run after `tick`.
    #[inline]
    pub fn follow(&mut self, stream: usize, tick: Tick) -> Result<()> {
        if self.timeline.follows(stream, tick) {
            return Ok(());
        }
        let (reached, fence) = self.fence_after(tick)?;
        fence.hold(self.prepare(stream)?)?;
        self.timeline.note_wait(stream, reached);
        self.timeline.advance(stream);
        Ok(())
    }

    /// `None` if the tick's stream is gone, and so has been waited for.
    pub fn awaited(&mut self, tick: Tick) -> Option<(Tick, Awaited)> {
        let queue = self.slots[tick.stream].as_ref()?.queue.clone();
        let latest = self.timeline.latest(tick.stream);
        if tick == latest && !self.shared {
            return Some((latest, Awaited::Queue(queue, Ok(()))));
        }
        Some(match self.fence_after(tick) {
            Ok((reached, fence)) => (reached, Awaited::Fence(fence)),
            Err(error) => (latest, Awaited::Queue(queue, Err(error))),
        })
    }

    /// Notes the kernel that is about to be launched, in case it faults.
    #[inline(always)]
    pub fn suspect(&mut self, stream: usize, kernel: &Arc<str>) {
        let (name, count) = (kernel.as_ptr() as usize, self.timeline.latest(stream).count + 1);
        match self
            .suspects
            .iter_mut()
            .rfind(|(known, when)| *known == name && when.stream == stream)
        {
            Some((_, when)) => when.count = count,
            None => self.add_suspect(kernel, Tick { stream, count }),
        }
    }

    fn add_suspect(&mut self, kernel: &Arc<str>, tick: Tick) {
        let mut names = self.driver.suspects.lock();
        if names.len() == MAX_SUSPECTS {
            names.remove(0);
            self.suspects.remove(0);
        }
        names.push(kernel.clone());
        self.suspects.push((kernel.as_ptr() as usize, tick));
    }

    /// Notes that the host has waited for `tick`.
    pub fn complete(&mut self, tick: Tick) {
        self.timeline.complete(tick);
        let cleared =
            |(_, when): &(usize, Tick)| when.stream == tick.stream && when.count <= tick.count;
        if self.suspects.iter().any(cleared) {
            let mut verdicts = self.suspects.iter().map(cleared);
            self.driver.suspects.lock().retain(|_| verdicts.next() == Some(false));
            self.suspects.retain(|suspect| !cleared(suspect));
        }
        if let Some(slot) = &mut self.slots[tick.stream] {
            slot.wants_mark &= tick != self.timeline.latest(tick.stream);
        }
    }

    fn fence_after(&mut self, tick: Tick) -> Result<(Tick, Arc<Fence>)> {
        match self.timeline.mark_after(tick) {
            Some((reached, fence)) => Ok((reached, fence.clone())),
            None => Ok((self.timeline.latest(tick.stream), self.mark(tick.stream)?)),
        }
    }

    fn mark(&mut self, stream: usize) -> Result<Arc<Fence>> {
        let fence = Arc::new(Fence::new(&self.driver)?);
        let slot = self.slot(stream)?;
        fence.record(&slot.queue)?;
        slot.wants_mark = false;
        self.timeline.mark(stream, fence.clone());
        Ok(fence)
    }

    #[inline(always)]
    fn slot(&mut self, stream: usize) -> Result<&mut Slot> {
        match &mut self.slots[stream] {
            Some(slot) => Ok(slot),
            None => Err(Error::Closed),
        }
    }
}
