//! Notices that the process has forked, for the cost of one load.
//!
//! A child has none of its parent's threads, and may have inherited locks that they held. So it
//! must neither lock nor join nor call the driver through anything that its parent made.

use super::pointer::copy_for_any;
use crate::{Error, Result};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use std::sync::{Arc, Once, Weak};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process in which something was made.
#[derive(Clone, Copy)]
pub(crate) struct Process(u32);

impl Process {
    pub fn current() -> Self {
        extern "C" fn count_fork() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static WATCH: Once = Once::new();
        // SAFETY: the handler touches one atomic, which is allowed in a forked child.
        WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count_fork)) });
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether the calling process is a forked descendant of this one.
    #[inline]
    pub fn has_forked(self) -> bool {
        FORKS.load(Ordering::Relaxed) != self.0
    }

    #[inline]
    pub fn check(self) -> Result<()> {
        if self.has_forked() { Err(Error::Forked) } else { Ok(()) }
    }
}

/// Whether this process is a forked child, even of one that never called this library.
pub(crate) fn is_forked_without_exec() -> bool {
    const PF_FORKNOEXEC: u32 = 0x40;
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap_or_default();
    // The flags are the seventh field after the name, which may itself hold any character.
    let flags = stat.rsplit_once(')').and_then(|(_, fields)| fields.split_whitespace().nth(6));
    flags
        .and_then(|flags| flags.parse::<u32>().ok())
        .is_some_and(|flags| flags & PF_FORKNOEXEC != 0)
}

/// A value for the whole process. A forked child leaves its parent's alone, and makes its own.
pub(crate) struct PerProcess<T: 'static> {
    make: fn() -> T,
    value: AtomicPtr<(Process, T)>,
}

impl<T: Sync> PerProcess<T> {
    pub const fn new(make: fn() -> T) -> Self {
        Self { make, value: AtomicPtr::new(std::ptr::null_mut()) }
    }

    /// The value, if this process has made it.
    #[cfg(feature = "run")]
    pub fn existing(&'static self) -> Option<&'static T> {
        Self::own(self.value.load(Ordering::Acquire))
    }

    #[inline]
    fn own(known: *mut (Process, T)) -> Option<&'static T> {
        // SAFETY: it is null or a box that is never freed.
        unsafe { known.as_ref() }
            .filter(|(process, _)| !process.has_forked())
            .map(|(_, value)| value)
    }

    #[inline]
    pub fn get(&'static self) -> &'static T {
        loop {
            let known = self.value.load(Ordering::Acquire);
            if let Some(value) = Self::own(known) {
                return value;
            }
            // A thread that loses this race leaks an empty value, once.
            let new = Box::into_raw(Box::new((Process::current(), (self.make)())));
            _ = self.value.compare_exchange(known, new, Ordering::AcqRel, Ordering::Relaxed);
        }
    }
}

/// An `Arc` whose value a forked child leaks, since dropping it would lock and join.
pub(crate) struct Shared<T: ?Sized>(Arc<T>, Process);

impl<T: ?Sized> From<Arc<T>> for Shared<T> {
    fn from(value: Arc<T>) -> Self {
        Self(value, Process::current())
    }
}

/// A pointer to a `Shared` value that does not keep the value alive.
pub(crate) struct Uncounted<T>(NonNull<T>, Process);

copy_for_any!(Uncounted<T>);

// SAFETY: it gives only what an `Arc` does.
unsafe impl<T: Send + Sync> Send for Uncounted<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for Uncounted<T> {}

impl<T> Uncounted<T> {
    /// # Safety
    /// Some `Shared` keeps the value for as long as the reference is used.
    #[inline(always)]
    pub unsafe fn get(&self) -> &T {
        // SAFETY: the caller's promise.
        unsafe { self.0.as_ref() }
    }

    /// # Safety
    /// Some `Shared` keeps the value during the call.
    pub unsafe fn share(self) -> Shared<T> {
        // SAFETY: the caller's promise, and the pointer is an `Arc`'s own.
        unsafe {
            Arc::increment_strong_count(self.0.as_ptr());
            Shared(Arc::from_raw(self.0.as_ptr()), self.1)
        }
    }
}

impl<T> Shared<T> {
    #[inline(always)]
    pub fn uncounted(this: &Self) -> Uncounted<T> {
        // SAFETY: an `Arc` is never null.
        Uncounted(unsafe { NonNull::new_unchecked(Arc::as_ptr(&this.0).cast_mut()) }, this.1)
    }

    pub fn new(value: T) -> Self {
        Self(Arc::new(value), Process::current())
    }

    /// The caller must keep the weak reference where no forked child will upgrade it.
    pub fn downgrade(&self) -> Weak<T> {
        Arc::downgrade(&self.0)
    }
}

impl<T: ?Sized> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), self.1)
    }
}

impl<T: ?Sized> std::ops::Deref for Shared<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: ?Sized> Drop for Shared<T> {
    fn drop(&mut self) {
        if self.1.has_forked() {
            std::mem::forget(self.0.clone());
        }
    }
}
