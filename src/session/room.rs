//! Waiting for room under a budget or on a full device.
//!
//! Whether some bytes fit depends on rounding, on where the free ones lie, and on callers that do not wait. So no
//! count is promised. A caller whose turn it is makes its allocations, and if one does not fit, keeps its turn.

use super::done::Done;
use super::stream::Stream;
use crate::engine::Engine;
use crate::types::fork::Shared;
use crate::{Error, Result};
use std::future::poll_fn;
use std::pin::pin;
use std::time::{Duration, Instant};

/// Other processes free memory unseen, so the first caller also tries this often.
const RETRY: Duration = Duration::from_millis(50);

/// A caller's place in the session's line, which it leaves when it is dropped.
struct Waiter {
    engine: Shared<Engine>,
    ticket: u64,
    bytes: usize,
    deadline: Option<Instant>,
    /// The memory that was in use after its last try.
    used: Option<usize>,
}

impl Waiter {
    /// Ends when it is time for a try.
    fn turn(&self) -> Done {
        let Self { ticket, bytes, deadline, used, .. } = *self;
        let (engine, retry) = (self.engine.clone(), Instant::now() + RETRY);
        Done::when(move || {
            let (now, room) = (Instant::now(), engine.room_for(ticket, bytes)?);
            let may_fit =
                |(fits, now_used)| fits && used.is_none_or(|used| now_used < used) || now >= retry;
            Ok(room.is_some_and(may_fit) || deadline.is_some_and(|deadline| now >= deadline))
        })
    }

    /// `None` if it should wait again.
    fn try_once<R>(&mut self, allocate: impl FnOnce() -> Result<R>) -> Option<Result<R>> {
        let outcome = allocate();
        let may_fit_later = match &outcome {
            Err(Error::OutOfMemory { requested, .. }) => self.engine.could_ever_hold(*requested),
            Err(Error::OutOfHostMemory { .. }) => self.engine.spills(),
            _ => false,
        };
        if !may_fit_later || self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return Some(outcome);
        }
        self.used =
            self.engine.room_for(self.ticket, self.bytes).ok().flatten().map(|(_, used)| used);
        None
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.engine.leave_line(self.ticket);
    }
}

impl Stream {
    /// Waits until there is room for `bytes` on the device, and returns what `allocate` then makes. Callers are
    /// served in the order in which they came, and sleep meanwhile.
    ///
    /// `allocate` should make all the buffers that the work needs, of about `bytes` together, and do little else.
    /// If it fails with [`OutOfMemory`](Error::OutOfMemory) all the same, or finds no room to spill to, it is called
    /// again once memory has been freed.
    /// After `timeout` it is called a last time, and that outcome is returned. A request that is larger than
    /// the budget or the device fails at once.
    ///
    /// ```
    /// # use std::time::Duration;
    /// let session = devsession::Session::builder().budget(64 << 20).open()?;
    /// let (input, output) = session.wait_for_room(12 << 20, Duration::from_secs(5), || {
    ///     Ok((session.zeros::<f32>(1 << 20)?, session.zeros::<f64>(1 << 20)?))
    /// })?;
    /// # devsession::Result::Ok(())
    /// ```
    pub fn wait_for_room<R>(
        &self,
        bytes: usize,
        timeout: Duration,
        mut allocate: impl FnMut() -> Result<R>,
    ) -> Result<R> {
        let mut waiter = self.join_line(bytes, timeout)?;
        loop {
            waiter.turn().wait()?;
            if let Some(outcome) = waiter.try_once(&mut allocate) {
                return outcome;
            }
        }
    }

    /// Like [`wait_for_room`](Self::wait_for_room), as a future. It joins the same line at its first poll, and
    /// leaves it when it is dropped.
    pub async fn wait_for_room_async<R>(
        &self,
        bytes: usize,
        timeout: Duration,
        mut allocate: impl FnMut() -> Result<R>,
    ) -> Result<R> {
        let mut waiter = self.join_line(bytes, timeout)?;
        loop {
            let mut turn = pin!(waiter.turn());
            // The polling thread would take 100 µs for each caller in line.
            let poll = poll_fn(|context| {
                waiter.engine.wake_when_first(waiter.ticket, context.waker().clone());
                turn.as_mut().poll(context)
            });
            poll.await?;
            if let Some(outcome) = waiter.try_once(&mut allocate) {
                return outcome;
            }
        }
    }

    fn join_line(&self, bytes: usize, timeout: Duration) -> Result<Waiter> {
        let (engine, deadline) = (self.engine().clone(), Instant::now().checked_add(timeout));
        Ok(Waiter {
            ticket: engine.join_line(bytes, deadline)?,
            engine,
            bytes,
            deadline,
            used: None,
        })
    }
}
