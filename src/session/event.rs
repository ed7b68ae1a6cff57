//! Points in a stream, for timing.

use super::Stream;
use super::state::Shared;
use crate::Result;
use crate::backend::{Goal, Op, Raw, Resource};
use crate::driver::Owned;
use std::fmt;
use std::time::Duration;

/// A point in a stream, for timing the device's work. Ordering needs no events.
///
/// ```
/// # let session = devsession::Session::new()?;
/// let start = session.record()?;
/// session.zeros::<f32>(1 << 20)?;
/// println!("clearing took {:?}", session.record()?.since(&start)?);
/// # devsession::Result::Ok(())
/// ```
pub struct Event {
    raw: Raw,
    _owned: Owned,
    core: Shared,
}

impl Stream {
    /// Puts an event behind everything that is on the stream now. Does not block.
    pub fn record(&self) -> Result<Event> {
        let core = self.core();
        let raw = core.driver.call(|backend| backend.create_event(true))?;
        // SAFETY: it was just made, and an event can be released at any time.
        let owned = unsafe { Owned::new(&core.driver, Resource::Event(raw)) };
        let event = Event { raw, _owned: owned, core: core.clone() };
        // SAFETY: the event is alive, and no memory is named.
        unsafe { core.lock()?.schedule.submit(self.index(), Op::Record(raw)) }?;
        Ok(event)
    }
}

impl Event {
    /// Blocks until the stream has reached this event.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { self.core.driver.wait(Goal::Event(self.raw)) }
    }

    /// The device's time from `start` to this event, or zero if this came first. Blocks until both
    /// are reached.
    pub fn since(&self, start: &Event) -> Result<Duration> {
        self.core.id.admit(start.core.id)?;
        start.synchronize()?;
        self.synchronize()?;
        // SAFETY: both are timed events of this backend, and have been waited for.
        self.core.driver.call(|backend| unsafe { backend.elapsed(start.raw, self.raw) })
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Event(of {})", self.core.id)
    }
}
