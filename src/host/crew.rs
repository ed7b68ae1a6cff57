//! Helper threads that work only while they have a core to themselves.
//!
//! A job is a function that does one short step of work. The caller takes steps too, and at the end
//! waits only for steps that have begun. So a job finishes even if no helper ever comes.
//!
//! A helper that lost its core in the middle of a step would hold the job up. So before each step a
//! helper offers its core to other threads, which takes well under a microsecond if none wants it. If one
//! does, the helper loses the core with no work in hand, and then rests. The number of working helpers
//! thus follows the number of idle cores. The caller never yields, since that would cost it a time slice.
//!
//! Helpers start on first use, and wake or start each other. They spin briefly after a job, since
//! waking takes as long as a copy of 1 MiB, and then sleep.

use super::{cores, threads};
use crate::types::lock::{Lock, Locked, Rank, Signal};
use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

const MAX_DEFAULT_THREADS: usize = 16;
/// How long a thread reuses its count of cores before it reads its affinity and its quota again.
const CORE_COUNT_LIFETIME: Duration = Duration::from_millis(250);
/// How long a thread spins for something to do, before it sleeps.
const SPIN: Duration = Duration::from_micros(200);
const NAP: Duration = Duration::from_micros(50);
/// If a yield lasts this long, another thread took the core.
const MIN_LOST_CORE: Duration = Duration::from_micros(500);
const REST: Duration = Duration::from_millis(4);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Step {
    Done,
    /// No step can be taken now, but more will come.
    NotYet,
    NoneLeft,
}

type Work<'a> = &'a (dyn Fn() -> Step + Sync);

/// One helper's place in a job. The flag is set while that helper may be in a step.
#[derive(Default)]
#[repr(align(128))]
struct Seat(AtomicBool);

struct Job {
    work: Work<'static>,
    is_over: AtomicBool,
    seats: Box<[Seat]>,
}

#[derive(Default)]
struct Roster {
    /// The seats that no helper has taken, each as its job and its index there.
    free_seats: Vec<(Arc<Job>, usize)>,
    helpers: Vec<threads::Thread<()>>,
    /// How many helpers have been started, or are starting.
    started: usize,
    /// How many helpers are inside `sleep`, and how many of them nobody has woken yet.
    sleepers: usize,
    asleep: usize,
    /// How many helpers are awake without a seat, and will soon look for one.
    looking: usize,
    closing: bool,
}

struct Shared {
    roster: Lock<Roster>,
    /// How many jobs have been posted. Spinning helpers watch this instead of taking the lock.
    posted: AtomicUsize,
    wanted: Signal,
    closed: Signal,
}

pub(crate) struct Crew {
    /// The most threads on one job, counting the caller. `None` follows the number of cores.
    size: Option<usize>,
    shared: Arc<Shared>,
}

impl Crew {
    pub fn new(size: Option<usize>) -> Self {
        let roster = Lock::new(Rank::CrewRoster, Roster::default());
        let (posted, wanted, closed) = Default::default();
        Self { size, shared: Arc::new(Shared { roster, posted, wanted, closed }) }
    }

    /// The most threads that a job would get if the calling thread started one now.
    pub fn size(&self) -> usize {
        thread_local! {
            static KNOWN: Cell<Option<(Instant, usize)>> = const { Cell::new(None) };
        }
        self.size.unwrap_or_else(|| {
            let known = KNOWN.get().filter(|(when, _)| when.elapsed() < CORE_COUNT_LIFETIME);
            let known = known.unwrap_or_else(|| (Instant::now(), cores()));
            KNOWN.set(Some(known));
            known.1.min(MAX_DEFAULT_THREADS)
        })
    }

    /// Runs `lead` while helpers take steps of `work`, on up to `threads` threads in all. On return no
    /// step is under way.
    pub fn run<R>(&self, threads: usize, work: Work<'_>, lead: impl FnOnce() -> R) -> R {
        let wanted = threads.min(self.size()).saturating_sub(1);
        if wanted == 0 {
            return lead();
        }
        // SAFETY: `PostedJob` ends the job and waits for its steps before the borrow ends, even if
        // `lead` panics.
        let work = unsafe { std::mem::transmute::<Work<'_>, Work<'static>>(work) };
        let seats = std::iter::repeat_with(Seat::default).take(wanted).collect();
        let job = PostedJob(&self.shared, Arc::new(Job { work, is_over: false.into(), seats }));
        let mut roster = self.shared.roster.lock();
        roster.free_seats.extend((0..wanted).map(|seat| (job.1.clone(), seat)));
        self.shared.recruit(roster, 1);
        self.shared.posted.fetch_add(1, Ordering::Relaxed);
        lead()
    }

    /// Ends the helpers. Later jobs run on their callers alone.
    pub fn dismiss(&self) {
        let mut roster = self.shared.roster.lock();
        roster.closing = true;
        self.shared.wanted.notify_all();
        self.shared.closed.notify_all();
        // A helper that is starting another adds that one before it ends.
        while let Some(helper) = roster.helpers.pop() {
            _ = roster.unlocked(|| helper.join());
        }
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.dismiss();
    }
}

impl Shared {
    /// Wakes or starts up to `most` helpers, if there are more free seats than helpers looking for one.
    fn recruit(self: &Arc<Self>, mut roster: Locked<'_, Roster>, most: usize) {
        let missing = roster.free_seats.len().saturating_sub(roster.looking).min(most);
        let woken = missing.min(roster.asleep);
        let largest_job = roster.free_seats.last().map_or(0, |(job, _)| job.seats.len());
        let starts_one = missing > woken && roster.started < largest_job && !roster.closing;
        roster.asleep -= woken;
        roster.looking += woken + usize::from(starts_one);
        roster.started += usize::from(starts_one);
        let lock = &self.roster;
        drop(roster);
        (0..woken).for_each(|_| self.wanted.notify_one());
        if starts_one {
            let shared = self.clone();
            let helper = threads::spawn(c"devsession-copy", move || shared.serve());
            let mut roster = lock.lock();
            // If the thread can't be started, jobs run with fewer helpers.
            roster.looking -= usize::from(helper.is_err());
            roster.helpers.extend(helper);
        }
    }

    /// A helper's main loop. The helper is counted in `looking` whenever it is at the top of the loop.
    fn serve(self: Arc<Self>) {
        let mut roster = self.roster.lock();
        let mut may_spin = true;
        while !roster.closing {
            let has_core = if let Some((job, seat)) = roster.free_seats.pop() {
                roster.looking -= 1;
                self.recruit(roster, 2);
                let has_core = job.take_steps(seat);
                roster = self.roster.lock();
                roster.looking += 1;
                if !has_core && !job.is_over.load(Ordering::Relaxed) {
                    roster.free_seats.push((job, seat));
                }
                may_spin = true;
                has_core
            } else if may_spin {
                let seen = self.posted.load(Ordering::Relaxed);
                let spun = roster.unlocked(|| self.spin_for_job(seen));
                may_spin = spun == Some(true);
                spun.is_some()
            } else {
                self.sleep(&mut roster);
                may_spin = true;
                true
            };
            if !has_core && !roster.closing {
                roster.looking -= 1;
                self.closed.wait_for(&mut roster, REST);
                roster.looking += 1;
                may_spin = false;
            }
        }
    }

    /// Spins for a while, and returns whether a new job was posted, or `None` if the helper lost its core.
    fn spin_for_job(&self, seen: usize) -> Option<bool> {
        let start = Instant::now();
        while self.posted.load(Ordering::Relaxed) == seen {
            if keeps_core()? - start > SPIN {
                return Some(false);
            }
        }
        Some(true)
    }

    fn sleep(&self, roster: &mut Locked<'_, Roster>) {
        roster.looking -= 1;
        roster.asleep += 1;
        roster.sleepers += 1;
        // Whoever wakes a helper moves it from `asleep` to `looking`.
        while roster.sleepers == roster.asleep && !roster.closing {
            self.wanted.wait(roster);
        }
        roster.sleepers -= 1;
    }
}

/// Offers the core to other threads. Returns the time now, or `None` if another thread took the core.
fn keeps_core() -> Option<Instant> {
    let before = Instant::now();
    thread::yield_now();
    Some(Instant::now()).filter(|&now| now - before < MIN_LOST_CORE)
}

impl Job {
    /// Works on the job until no step is left (`true`), or until the helper loses its core (`false`).
    fn take_steps(&self, seat: usize) -> bool {
        let (Seat(in_step), mut idle) = (&self.seats[seat], Idle::default());
        while keeps_core().is_some() {
            // Either the helper sees that the job is over, or the job's caller sees this flag and waits.
            in_step.store(true, Ordering::SeqCst);
            let leave = LeaveStep(in_step);
            let step =
                if self.is_over.load(Ordering::SeqCst) { Step::NoneLeft } else { (self.work)() };
            drop(leave);
            match step {
                Step::Done => idle = Idle::default(),
                Step::NotYet => idle.wait(),
                Step::NoneLeft => return true,
            }
        }
        false
    }
}

struct LeaveStep<'a>(&'a AtomicBool);

impl Drop for LeaveStep<'_> {
    fn drop(&mut self) {
        self.0.store(false, Ordering::Release);
    }
}

/// One stretch of waiting for other threads: it spins at first, and then naps.
#[derive(Default)]
pub(crate) struct Idle(Option<Instant>);

impl Idle {
    pub fn wait(&mut self) {
        match self.0.get_or_insert_with(Instant::now).elapsed() < SPIN {
            true => std::hint::spin_loop(),
            false => thread::sleep(NAP),
        }
    }
}

struct PostedJob<'a>(&'a Shared, Arc<Job>);

impl Drop for PostedJob<'_> {
    fn drop(&mut self) {
        let Self(shared, job) = self;
        job.is_over.store(true, Ordering::SeqCst);
        shared.roster.lock().free_seats.retain(|(other, _)| !Arc::ptr_eq(other, job));
        let mut idle = Idle::default();
        while job.seats.iter().any(|seat| seat.0.load(Ordering::SeqCst)) {
            idle.wait();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Has the caller and the helpers count to `steps`.
    fn count(crew: &Crew, steps: usize) -> usize {
        let (taken, done) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let step = || {
            if taken.fetch_add(1, Ordering::Relaxed) >= steps {
                return Step::NoneLeft;
            }
            thread::yield_now();
            done.fetch_add(1, Ordering::Relaxed);
            Step::Done
        };
        crew.run(usize::MAX, &step, || while step() == Step::Done {});
        done.into_inner()
    }

    fn wait_until(is_so: impl Fn() -> bool) {
        let start = Instant::now();
        while !is_so() {
            assert!(start.elapsed() < Duration::from_secs(60), "it never came to pass");
            thread::yield_now();
        }
    }

    #[test]
    fn a_job_ends_while_every_helper_is_held_up_in_another() {
        let (crew, held, released) =
            (Crew::new(Some(4)), AtomicUsize::new(0), AtomicBool::new(false));
        let stuck = || {
            held.fetch_add(1, Ordering::Relaxed);
            wait_until(|| released.load(Ordering::Relaxed));
            Step::NoneLeft
        };
        crew.run(4, &stuck, || {
            wait_until(|| held.load(Ordering::Relaxed) == 3);
            assert_eq!(count(&crew, 1000), 1000);
            released.store(true, Ordering::Relaxed);
        });
    }

    #[test]
    fn every_step_is_over_on_return_and_then_every_helper_sleeps() {
        let crew = Crew::new(Some(5));
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| (0..200).for_each(|steps| assert_eq!(count(&crew, steps), steps)));
            }
        });
        wait_until(|| {
            let roster = crew.shared.roster.lock();
            assert!((1..=4).contains(&roster.started));
            (roster.asleep, roster.looking) == (roster.started, 0)
        });
    }
}
