//! Lists the kernels that may have caused a fault: those launched but not yet seen to end well.
//!
//! Each queue remembers the last few kernels that it has run. Launching a remembered kernel again
//! takes no lock, and nor does clearing the list. Threads that race on one queue can at worst make
//! its list inexact.

use crate::types::lock::{Lock, Rank};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};

/// A fault names at most this many kernels, the latest.
const MAX_SUSPECTS: usize = 32;

#[derive(Default)]
struct Suspect {
    /// The address of the kernel's name, or 0 for an unused entry.
    name: AtomicUsize,
    /// The tick count of the kernel's last launch.
    count: AtomicU64,
    /// The number of the call that launched it first since it was cleared. Orders suspects across queues.
    since: AtomicU64,
}

pub(super) struct QueueSuspects {
    /// Launches up to this tick count have ended well.
    cleared: AtomicU64,
    suspects: [Suspect; MAX_SUSPECTS],
    /// The name of each entry of `suspects`, at the same index.
    names: Lock<Vec<Arc<str>>>,
}

impl QueueSuspects {
    #[inline(always)]
    pub fn add(&self, name: &Arc<str>, count: u64, call: u64) {
        let is_same = |suspect: &&Suspect| suspect.name.load(Relaxed) == name.as_ptr() as usize;
        let suspect = self.suspects.iter().find(is_same).unwrap_or_else(|| self.make_room(name));
        if suspect.count.load(Relaxed) <= self.cleared.load(Relaxed) {
            suspect.since.store(call, Relaxed);
        }
        suspect.count.store(count, Relaxed);
    }

    /// Gives the kernel an unused entry, or else the entry of the kernel that has not run for longest.
    #[cold]
    fn make_room(&self, name: &Arc<str>) -> &Suspect {
        let mut names = self.names.lock();
        let oldest =
            (0..MAX_SUSPECTS).min_by_key(|&index| self.suspects[index].count.load(Relaxed));
        let index = oldest.filter(|_| names.len() == MAX_SUSPECTS).unwrap_or(names.len());
        match names.get_mut(index) {
            Some(replaced) => *replaced = name.clone(),
            None => names.push(name.clone()),
        }
        let suspect = &self.suspects[index];
        suspect.name.store(name.as_ptr() as usize, Relaxed);
        suspect.count.store(0, Relaxed);
        suspect
    }

    pub fn clear_up_to(&self, count: u64) {
        self.cleared.store(count.max(self.cleared.load(Relaxed)), Relaxed);
    }
}

pub(super) struct Suspects(Lock<Vec<Weak<QueueSuspects>>>);

impl Suspects {
    pub fn new() -> Self {
        Self(Lock::new(Rank::Queues, vec![]))
    }

    pub fn for_new_queue(&self) -> Arc<QueueSuspects> {
        let new = Arc::new(QueueSuspects {
            cleared: AtomicU64::new(0),
            suspects: Default::default(),
            names: Lock::new(Rank::Suspects, vec![]),
        });
        let mut queues = self.0.lock();
        if queues.len() == queues.capacity() {
            queues.retain(|queue| queue.strong_count() > 0);
            let live = queues.len();
            queues.reserve(live);
        }
        queues.push(Arc::downgrade(&new));
        new
    }

    /// The suspects of all queues, oldest first, and each name once.
    pub fn names(&self) -> Vec<String> {
        let mut all = vec![];
        for queue in self.0.lock().iter().filter_map(Weak::upgrade) {
            for (suspect, name) in queue.suspects.iter().zip(&*queue.names.lock()) {
                if suspect.count.load(Relaxed) > queue.cleared.load(Relaxed) {
                    all.push((suspect.since.load(Relaxed), name.to_string()));
                }
            }
        }
        all.sort();
        let mut names = vec![];
        for (_, name) in all.drain(all.len().saturating_sub(MAX_SUSPECTS)..) {
            if !names.contains(&name) {
                names.push(name);
            }
        }
        names
    }
}
