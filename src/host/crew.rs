//! Helper threads that start on first use and sleep when there is no work.
//!
//! A job is a function that takes pieces of work until none is left. The caller always runs it
//! too, and never waits for a helper that has not started. So a job finishes even if every helper
//! is busy with another, and a slow wake-up costs nothing. A work-stealing pool gives neither, and
//! would run a caller's unrelated tasks in the middle of a copy.

use crate::types::lock::{Lock, Rank, Signal};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::JoinHandle;

type Work<'a> = &'a (dyn Fn() + Sync);

struct Job {
    work: Work<'static>,
    running: AtomicUsize,
}

#[derive(Default)]
struct JobQueue {
    /// One entry for each helper that a job still wants.
    offers: Vec<Arc<Job>>,
    closing: bool,
}

struct Shared {
    jobs: Lock<JobQueue>,
    offered: Signal,
}

pub(crate) struct Crew {
    /// The most threads on one job, counting the caller.
    size: usize,
    shared: Arc<Shared>,
    helpers: Lock<Vec<JoinHandle<()>>>,
}

impl Crew {
    pub fn new(size: usize) -> Self {
        let jobs = Lock::new(Rank::CrewJobs, JobQueue::default());
        let shared = Arc::new(Shared { jobs, offered: Signal::default() });
        Self { size, shared, helpers: Lock::new(Rank::CrewHelpers, vec![]) }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Runs `work` on up to `threads` threads, and returns when all that started have finished.
    pub fn run(&self, threads: usize, work: Work<'_>) {
        let wanted = threads.min(self.size).saturating_sub(1);
        if wanted == 0 {
            return work();
        }
        self.hire(wanted);
        // SAFETY: `PostedJob` withdraws the job and waits for its helpers before the borrow ends,
        // even if `work` panics.
        let lasting = unsafe { std::mem::transmute::<Work<'_>, Work<'static>>(work) };
        let job = Arc::new(Job { work: lasting, running: AtomicUsize::new(0) });
        self.shared.jobs.lock().offers.extend(std::iter::repeat_n(job.clone(), wanted));
        let _posted = PostedJob(&self.shared, job);
        (0..wanted).for_each(|_| self.shared.offered.notify_one());
        work();
    }

    /// A thread that can't be started is done without.
    fn hire(&self, wanted: usize) {
        let mut helpers = self.helpers.lock();
        for _ in helpers.len()..wanted {
            let shared = self.shared.clone();
            let builder = std::thread::Builder::new().name("devsession-copy".into());
            helpers.extend(builder.spawn(move || shared.serve()));
        }
    }

    /// Ends the helpers. Later jobs run on their callers alone.
    pub fn dismiss(&self) {
        self.shared.jobs.lock().closing = true;
        self.shared.offered.notify_all();
        let helpers = std::mem::take(&mut *self.helpers.lock());
        for helper in helpers {
            _ = helper.join();
        }
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.dismiss();
    }
}

impl Shared {
    fn serve(&self) {
        let mut jobs = self.jobs.lock();
        while !jobs.closing {
            let Some(job) = jobs.offers.pop() else {
                self.offered.wait(&mut jobs);
                continue;
            };
            job.running.fetch_add(1, Ordering::Relaxed);
            jobs.unlocked(|| {
                let _running = RunningGuard(&job);
                (job.work)();
            });
        }
    }
}

/// A helper's time on a job.
struct RunningGuard<'a>(&'a Job);

impl Drop for RunningGuard<'_> {
    fn drop(&mut self) {
        self.0.running.fetch_sub(1, Ordering::Release);
    }
}

struct PostedJob<'a>(&'a Shared, Arc<Job>);

impl Drop for PostedJob<'_> {
    fn drop(&mut self) {
        self.0.jobs.lock().offers.retain(|offer| !Arc::ptr_eq(offer, &self.1));
        // Each helper is on its last piece, which takes less time than sleeping and waking would.
        while self.1.running.load(Ordering::Acquire) > 0 {
            std::thread::yield_now();
        }
    }
}
