//! The kernels that a fault names: those that were launched and that no wait has cleared.
//!
//! Each queue has its own list, so that launches on different streams share no lock here.

use crate::types::lock::{Lock, Rank};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

/// A fault names at most this many kernels, the latest.
const MAX_SUSPECTS: usize = 32;

struct Suspect {
    name: Arc<str>,
    /// Orders the suspects of all queues.
    since: u64,
    /// The tick count of its last launch.
    count: u64,
}

pub(super) struct QueueSuspects(Lock<Vec<Suspect>>);

impl QueueSuspects {
    #[inline(always)]
    pub fn add(&self, name: &Arc<str>, count: u64) {
        static ADDED: AtomicU64 = AtomicU64::new(0);
        let mut list = self.0.lock();
        if let Some(known) = list.iter_mut().rfind(|known| Arc::ptr_eq(&known.name, name)) {
            known.count = count.max(known.count);
            return;
        }
        if list.len() == MAX_SUSPECTS {
            list.remove(0);
        }
        list.push(Suspect {
            name: name.clone(),
            since: ADDED.fetch_add(1, Ordering::Relaxed),
            count,
        });
    }

    pub fn clear_up_to(&self, count: u64) {
        self.0.lock().retain(|suspect| suspect.count > count);
    }
}

pub(super) struct Suspects(Lock<Vec<Weak<QueueSuspects>>>);

impl Suspects {
    pub fn new() -> Self {
        Self(Lock::new(Rank::Queues, vec![]))
    }

    pub fn for_new_queue(&self) -> Arc<QueueSuspects> {
        let (list, mut lists) =
            (Arc::new(QueueSuspects(Lock::new(Rank::Suspects, vec![]))), self.0.lock());
        if lists.len() == lists.capacity() {
            lists.retain(|list| list.strong_count() > 0);
            let live = lists.len();
            lists.reserve(live);
        }
        lists.push(Arc::downgrade(&list));
        list
    }

    /// Oldest first, and each name once.
    pub fn names(&self) -> Vec<String> {
        let mut all = vec![];
        for list in self.0.lock().iter().filter_map(Weak::upgrade) {
            all.extend(list.0.lock().iter().map(|suspect| (suspect.since, suspect.name.clone())));
        }
        all.sort();
        let mut names: Vec<String> = vec![];
        for (_, name) in &all[all.len().saturating_sub(MAX_SUSPECTS)..] {
            if names.iter().all(|known| known != &**name) {
                names.push(name.to_string());
            }
        }
        names
    }
}
