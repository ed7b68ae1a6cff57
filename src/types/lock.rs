//! The library's locks, and the one order in which they are taken.
//!
//! A thread may take a lock only if it ranks after every lock that the thread holds, so no two
//! threads can wait for each other. Debug builds check that; release builds pay nothing.
//!
//! These locks wrap the standard library's, which keep all their state in themselves. A lock that parks
//! threads in a table for the whole process could find that table locked in a forked child.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// Every mutex, in the order in which they may be taken. A queue's `in_use` needs no rank, since nothing
/// ever waits to write it.
#[derive(Debug, Clone, Copy)]
#[allow(dead_code, reason = "some belong to features that a build may leave out")]
pub(crate) enum Rank {
    /// Those of `devsession run`, which `run/layer.rs` describes.
    LayerUpkeep,
    LayerReleasing,
    LayerHeap,
    LayerGuards,
    LayerLaunches,
    LayerContexts,
    LayerBooks,
    LayerReports,
    /// A recording that C holds, while it is replayed or changed.
    CRecording,
    /// Held through each replay of one recording, if that is a loop or its session spills.
    Replays,
    /// The ids that C has for one module's kernels.
    CKernels,
    /// What belongs to one of C's scopes.
    CScope,
    CObjects,
    CThreads,
    /// Held through each call of NCCL.
    Communicator,
    /// The library's own kernels, held while they are compiled and loaded.
    Builtin,
    /// The steps that are being recorded.
    Log,
    /// One recording's graphs, held while one is built, changed or queued.
    Graphs,
    /// One entry of the compile cache, held while it is compiled.
    CachedImage,
    CompileCache,
    UploadSlots,
    Staging,
    CrewRoster,
    RingStop,
    /// The list of the process's sessions, and that of those in a checking mode.
    Engines,
    /// A session's bookkeeping. The backend is never called under it.
    Engine,
    /// The threads that wait for reserved claims.
    Waits,
    /// The list of open traces, one of those, the list of trace files, and then one of those files.
    Tracers,
    Trace,
    TraceFiles,
    TraceFile,
    /// One queue's second stream, held while a graph is launched there.
    Detour,
    Queues,
    Suspects,
    SpareEvents,
    CaptureQueues,
    DeferredError,
    CudaCaptures,
    CpuMemory,
    CpuAddresses,
    CpuEvent,
    CpuTasks,
    CpuUnwritten,
    CpuGrid,
    CpuStacks,
    CpuHeap,
    /// The futures that wait, and then one future's waker.
    Watches,
    Waker,
    Places,
}

thread_local! {
    /// A bit for each rank that the thread holds.
    static HELD: Cell<u64> = const { Cell::new(0) };
}

impl Rank {
    /// Checks, in debug builds, that the thread holds no lock of this rank.
    #[inline(always)]
    pub fn assert_not_held(self) {
        debug_assert!(HELD.get() & 1 << self as u32 == 0, "the {self:?} lock is held");
    }

    #[inline(always)]
    fn enter(self) {
        if cfg!(debug_assertions) {
            assert!(HELD.get() >> self as u32 == 0, "the {self:?} lock is taken out of order");
            HELD.set(HELD.get() | 1 << self as u32);
        }
    }

    #[inline(always)]
    fn leave(self) {
        if cfg!(debug_assertions) {
            HELD.set(HELD.get() & !(1 << self as u32));
        }
    }
}

/// A mutex with a rank. A panic does not poison it, since the `Drop`s that unwind need it.
pub(crate) struct Lock<T> {
    rank: Rank,
    mutex: Mutex<T>,
}

impl<T> Lock<T> {
    pub const fn new(rank: Rank, value: T) -> Self {
        Self { rank, mutex: Mutex::new(value) }
    }

    #[inline(always)]
    pub fn lock(&self) -> Locked<'_, T> {
        Locked { lock: self, guard: Some(self.take()) }
    }

    /// It never waits, so it may be out of order.
    #[cfg(feature = "run")]
    pub fn try_with<R>(&self, work: impl FnOnce(&T) -> R) -> Option<R> {
        self.mutex.try_lock().ok().map(|value| work(&value))
    }

    #[inline(always)]
    fn take(&self) -> MutexGuard<'_, T> {
        self.rank.enter();
        self.mutex.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) struct Locked<'a, T> {
    lock: &'a Lock<T>,
    /// `None` only inside `unlocked` and `Signal::wait`.
    guard: Option<MutexGuard<'a, T>>,
}

impl<T> Locked<'_, T> {
    /// Runs `work` with the lock released.
    pub fn unlocked<R>(&mut self, work: impl FnOnce() -> R) -> R {
        self.guard = None;
        self.lock.rank.leave();
        let result = work();
        self.guard = Some(self.lock.take());
        result
    }
}

impl<T> std::ops::Deref for Locked<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        self.guard.as_ref().expect("the lock is held")
    }
}

impl<T> std::ops::DerefMut for Locked<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        self.guard.as_mut().expect("the lock is held")
    }
}

impl<T> Drop for Locked<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.lock.rank.leave();
    }
}

/// A condition variable that makes no system call when nobody waits. Change the condition under
/// the lock, and then notify.
#[derive(Default)]
pub(crate) struct Signal {
    condvar: Condvar,
    waiters: AtomicUsize,
}

impl Signal {
    /// Blocks, with the lock released, until notified. It may return sooner.
    pub fn wait<T>(&self, locked: &mut Locked<'_, T>) {
        self.wait_for(locked, Duration::MAX);
    }

    /// Like `wait`, but for no longer than `limit`.
    pub fn wait_for<T>(&self, locked: &mut Locked<'_, T>, limit: Duration) {
        self.waiters.fetch_add(1, Ordering::Relaxed);
        let woken = locked.guard.take().map(|guard| self.condvar.wait_timeout(guard, limit));
        locked.guard = woken.map(|woken| woken.unwrap_or_else(PoisonError::into_inner).0);
        self.waiters.fetch_sub(1, Ordering::Relaxed);
    }

    #[inline]
    pub fn notify_one(&self) {
        if self.waiters.load(Ordering::Relaxed) > 0 {
            self.condvar.notify_one();
        }
    }

    #[inline]
    pub fn notify_all(&self) {
        if self.waiters.load(Ordering::Relaxed) > 0 {
            self.condvar.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg_attr(not(debug_assertions), ignore = "only debug builds check the order")]
    #[should_panic(expected = "the UploadSlots lock is taken out of order")]
    fn a_lock_that_is_taken_out_of_order_is_noticed() {
        let (outer, inner) = (Lock::new(Rank::UploadSlots, ()), Lock::new(Rank::Engine, ()));
        let mut held = inner.lock();
        held.unlocked(|| drop(outer.lock()));
        drop(outer.lock());
    }
}
