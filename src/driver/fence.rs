//! Events that only order work.

use super::Driver;
use super::queue::Queue;
use crate::Result;
use crate::backend::{Goal, Op, Raw};
use std::sync::Arc;

/// An untimed event, which is kept for reuse when dropped.
pub(crate) struct Fence {
    driver: Arc<Driver>,
    raw: Raw,
}

impl Fence {
    pub fn new(driver: &Arc<Driver>) -> Result<Self> {
        let spare = driver.spare_events.lock().pop();
        let raw = spare.map_or_else(|| driver.call(|backend| backend.create_event(false)), Ok)?;
        Ok(Self { driver: driver.clone(), raw })
    }

    /// A new fence behind everything that is on `queue` now.
    pub fn behind(queue: &Queue) -> Result<Self> {
        let fence = Self::new(&queue.driver)?;
        fence.record(queue).map(|()| fence)
    }

    /// Moves the fence behind everything that is on `queue` now.
    pub fn record(&self, queue: &Queue) -> Result<()> {
        queue.refuse_capture()?;
        // SAFETY: the event is alive, and no memory is named.
        unsafe { queue.enqueue(Op::Record(self.raw)) }
    }

    /// Makes later work on `queue` wait for the fence.
    pub fn hold(&self, queue: &Queue) -> Result<()> {
        queue.refuse_capture()?;
        // SAFETY: the event is alive, and no memory is named.
        unsafe { queue.enqueue(Op::Wait(self.raw)) }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { self.driver.wait(Goal::Event(self.raw)) }
    }

    pub fn is_reached(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        unsafe { self.driver.is_reached(Goal::Event(self.raw)) }
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        self.driver.spare_events.lock().push(self.raw);
    }
}
