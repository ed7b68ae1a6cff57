//! Waits for conditions that can only be polled, without keeping a core busy.
//!
//! The pause between two polls grows with the time waited, so an answer is late by a small share of
//! the wait at most. One thread polls for all of the process's futures, and ends when there are none.

use super::threads;
use crate::types::fork::PerProcess;
use crate::types::lock::{Lock, Rank, Signal};
use crate::{Error, Result};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

const SHORTEST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(5);
/// The thread stays for this long after the last wait, since starting one costs more than a short wait.
const LINGER: Duration = Duration::from_millis(200);

/// A round trip through the polling thread takes 100 µs, so a lone future first asks by itself for this long.
const SPIN: Duration = Duration::from_micros(40);

/// How many futures the polling thread has.
static WAITING: AtomicUsize = AtomicUsize::new(0);

fn pause(since: Instant) -> Duration {
    (since.elapsed() / 16).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
}

/// Sleeps until `is_over` says so, or fails.
pub(crate) fn sleep_until(is_over: impl Fn() -> Result<bool>) -> Result<()> {
    let since = Instant::now();
    while !is_over()? {
        std::thread::sleep(pause(since));
    }
    Ok(())
}

/// The condition that one future waits for. The polling thread forgets it once it is dropped.
pub(crate) struct Watch {
    is_over: Box<dyn Fn() -> bool + Send + Sync>,
    since: Instant,
    /// `Some` for as long as the watch is on the polling thread's list.
    waker: Lock<Option<Waker>>,
}

#[derive(Default)]
struct Watches {
    /// The watches that the polling thread has not picked up yet.
    new: Vec<Weak<Watch>>,
    has_thread: bool,
}

static WATCHES: PerProcess<(Lock<Watches>, Signal)> =
    PerProcess::new(|| (Lock::new(Rank::Watches, Watches::default()), Signal::default()));

impl Watch {
    pub fn new(is_over: impl Fn() -> bool + Send + Sync + 'static) -> Arc<Self> {
        let waker = Lock::new(Rank::Waker, None);
        Arc::new(Self { is_over: Box::new(is_over), since: Instant::now(), waker })
    }

    /// Whether to ask again at once. While other futures wait, their tasks may need the executor's thread.
    pub fn should_spin(&self) -> bool {
        self.since.elapsed() < SPIN && WAITING.load(Ordering::Relaxed) == 0
    }

    /// Arranges for `waker` to be woken when the wait is over. It replaces any earlier waker.
    pub fn wake_later(self: &Arc<Self>, waker: &Waker) -> Result<()> {
        // Cloning and dropping a waker run the executor's code, so neither happens under a lock.
        let waker = waker.clone();
        let earlier = self.waker.lock().replace(waker);
        if earlier.is_some() {
            return Ok(());
        }
        let (watches, added) = WATCHES.get();
        let mut watches = watches.lock();
        if !watches.has_thread {
            threads::spawn(c"devsession-wait", serve)
                .map_err(|error| Error::system("pthread_create", &error))?;
        }
        watches.has_thread = true;
        watches.new.push(Arc::downgrade(self));
        added.notify_one();
        Ok(())
    }

    /// Polls once. Wakes the future if the wait is over, and otherwise returns when to poll again.
    fn poll(&self) -> Option<Instant> {
        if !(self.is_over)() {
            return Some(Instant::now() + pause(self.since));
        }
        let waker = self.waker.lock().take();
        waker.into_iter().for_each(Waker::wake);
        None
    }
}

/// The polling thread's main loop.
fn serve() {
    let (watches, added) = WATCHES.get();
    let mut list: Vec<(Weak<Watch>, Instant)> = vec![];
    loop {
        let start = Instant::now();
        list.retain_mut(|(watch, due)| {
            // An executor's panic must not keep other futures from being woken.
            let poll = || catch_unwind(AssertUnwindSafe(|| watch.upgrade()?.poll())).ok().flatten();
            *due > start || poll().map(|next| *due = next).is_some()
        });
        WAITING.store(list.len(), Ordering::Relaxed);
        // However many futures there are, asking takes a small share of a core.
        let rested = Instant::now() + (start.elapsed() * 8).min(20 * LONGEST_PAUSE);
        let due = list.iter().map(|&(_, due)| due.max(rested)).min();
        let mut watches = watches.lock();
        if watches.new.is_empty() {
            let rest = due.map_or(LINGER, |due| due.saturating_duration_since(Instant::now()));
            added.wait_for(&mut watches, rest);
        }
        if watches.new.is_empty() && list.is_empty() {
            watches.has_thread = false;
            return;
        }
        let first = Instant::now() + SHORTEST_PAUSE;
        list.extend(watches.new.drain(..).map(|watch| (watch, first)));
    }
}
