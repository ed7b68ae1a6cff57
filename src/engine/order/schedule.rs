//! The open streams: their queues, their clocks, and which of them have unfinished work.

use super::timeline::{Tick, Ticks, Timeline};
use crate::Result;
use crate::driver::fence::Fence;
use crate::driver::queue::Queue;
use crate::types::limits::STREAMS;
use std::sync::Arc;

/// A stream's place in the schedule. Its owner ends it with `Engine::close_stream`.
pub(crate) struct OpenStream {
    index: usize,
    queue: Arc<Queue>,
}

impl OpenStream {
    #[inline(always)]
    pub fn index(&self) -> usize {
        self.index
    }

    #[inline(always)]
    pub fn queue(&self) -> &Queue {
        &self.queue
    }
}

pub(crate) struct StreamState {
    pub queue: Arc<Queue>,
    /// Whether a fence should follow the last operation. It is recorded only when more work comes:
    /// until then, waiting for the stream is as exact and costs less.
    pub wants_fence: bool,
    /// Whether other code may queue work that has no tick: on the stream itself or, for the default
    /// stream, on CUDA's legacy stream. Draining the default stream does not wait for the legacy
    /// stream's work, but a fence on the default stream does.
    pub has_foreign_work: bool,
    /// Whether it is being closed, and so is given no more waits.
    pub closing: bool,
    /// How many threads are using the queue outside the lock.
    pub users: usize,
}

pub(crate) struct Schedule {
    pub timeline: Timeline<Arc<Fence>>,
    streams: Vec<Option<StreamState>>,
    spare: Vec<usize>,
    /// Includes every stream that has unfinished or foreign work, so that waiting for all of them
    /// costs nothing for the idle ones.
    active: Vec<usize>,
    is_active: Vec<bool>,
    /// The streams, other than the default one, whose handles other code may use at any time.
    given_out: Vec<usize>,
    /// The ends of the streams whose owners are gone, but whose work was not over.
    pub abandoned: Vec<Tick>,
}

impl Schedule {
    pub fn new() -> Self {
        Self {
            timeline: Timeline::new(),
            streams: vec![],
            spare: vec![],
            active: vec![],
            is_active: vec![],
            given_out: vec![],
            abandoned: vec![],
        }
    }

    pub fn is_full(&self) -> bool {
        self.spare.is_empty() && self.streams.len() >= STREAMS.max
    }

    pub fn open(&mut self, queue: &Arc<Queue>) -> Result<OpenStream> {
        if self.spare.is_empty() {
            STREAMS.check(self.streams.len() + 1)?;
        }
        let stream = self.spare.pop().unwrap_or_else(|| {
            self.streams.push(None);
            self.is_active.push(false);
            self.streams.len() - 1
        });
        self.streams[stream] = Some(StreamState {
            queue: queue.clone(),
            wants_fence: false,
            has_foreign_work: false,
            closing: false,
            users: 0,
        });
        self.timeline.open(stream);
        Ok(OpenStream { index: stream, queue: queue.clone() })
    }

    /// Forgets a stream whose work is over. The caller drops what it returns outside the lock.
    pub fn close(&mut self, stream: usize) -> Option<StreamState> {
        self.timeline.forget_marks(stream);
        self.given_out.retain(|&other| other != stream);
        self.streams[stream].take().inspect(|_| self.spare.push(stream))
    }

    /// `None` if it is closed, and so has been waited for.
    #[inline(always)]
    pub fn stream(&mut self, stream: usize) -> Option<&mut StreamState> {
        self.streams[stream].as_mut()
    }

    pub fn open_streams(&self) -> Vec<usize> {
        (0..self.streams.len()).filter(|&stream| self.streams[stream].is_some()).collect()
    }

    pub fn expect_foreign_work(&mut self, stream: usize) {
        if let Some(open) = self.stream(stream).filter(|open| !open.closing) {
            open.has_foreign_work = true;
            self.activate(stream);
        }
    }

    pub fn give_out(&mut self, stream: usize) {
        self.expect_foreign_work(stream);
        if stream != 0 && !self.given_out.contains(&stream) {
            self.given_out.push(stream);
        }
    }

    pub fn given_out(&self) -> Vec<usize> {
        let is_open =
            |&stream: &usize| self.streams[stream].as_ref().is_some_and(|open| !open.closing);
        self.given_out.iter().copied().filter(is_open).collect()
    }

    /// Whether an idle queue proves the stream's work done. Not so for the default stream if foreign
    /// work may be on CUDA's legacy stream.
    pub fn idle_means_done(&self, stream: usize) -> bool {
        stream != 0 || self.streams[0].as_ref().is_none_or(|open| !open.has_foreign_work)
    }

    #[inline(always)]
    fn activate(&mut self, stream: usize) {
        if !std::mem::replace(&mut self.is_active[stream], true) {
            self.active.push(stream);
        }
    }

    /// Counts an operation that was just queued.
    #[inline(always)]
    pub fn advance(&mut self, stream: usize) -> Tick {
        self.activate(stream);
        self.timeline.advance(stream)
    }

    /// A tick that follows everything on `stream`, whoever queued it.
    #[inline(always)]
    pub fn end(&mut self, stream: usize) -> Tick {
        match self.stream(stream) {
            Some(open) if open.has_foreign_work => self.timeline.advance(stream),
            _ => self.timeline.latest(stream),
        }
    }

    /// The ends of the streams that may have unfinished work.
    pub fn unfinished_ends(&mut self) -> Ticks {
        let (mut ends, mut place) = (Ticks::new(), 0);
        while let Some(&stream) = self.active.get(place) {
            let end = self.end(stream);
            if self.streams[stream].is_some() && !self.timeline.is_done(end) {
                ends.push(end);
                place += 1;
            } else {
                self.is_active[self.active.swap_remove(place)] = false;
            }
        }
        ends
    }

    /// Notes that the host has seen `tick` done.
    pub fn complete(&mut self, tick: Tick) {
        self.timeline.complete(tick);
        let is_latest = tick == self.timeline.latest(tick.stream);
        if let Some(open) = self.stream(tick.stream) {
            open.queue.clear_suspects(tick.count);
            open.wants_fence &= !is_latest;
        }
    }
}
