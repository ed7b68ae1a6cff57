//! Starts the library's threads, which take none of the program's signals and also start in a forked
//! child.
//!
//! A program may block a signal in its own threads and wait for it. If one of ours were open to that
//! signal, the system would deliver it there and end the process.
//!
//! A thread of `std` takes a process-wide lock as it starts and ends. A fork at that moment leaves the
//! lock held in the child, where no such thread could ever start. So this module uses pthreads directly.

use std::ffi::{CStr, c_void};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

const STACK: usize = 2 << 20;

/// Signals that concern only the thread that they are sent to: its faults, and a profiler's samples.
const UNBLOCKED_SIGNALS: [libc::c_int; 7] = [
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGTRAP,
    libc::SIGSYS,
    libc::SIGPROF,
];

type Body = Box<dyn FnOnce() + Send>;

/// A running thread. Dropping this lets it run on.
pub(crate) struct Thread<T> {
    id: Option<libc::pthread_t>,
    outcome: Arc<OnceLock<Outcome<T>>>,
}

/// What the work returned, or its panic. The mutex is only there to make the type `Sync`.
type Outcome<T> = std::sync::Mutex<std::thread::Result<T>>;

impl<T> Thread<T> {
    pub fn is_finished(&self) -> bool {
        self.outcome.get().is_some()
    }

    /// Blocks until the thread has ended.
    pub fn join(mut self) -> std::thread::Result<T> {
        // SAFETY: the thread has been neither joined nor detached.
        self.id.take().map(|id| unsafe { libc::pthread_join(id, std::ptr::null_mut()) });
        let outcome = Arc::get_mut(&mut self.outcome).and_then(OnceLock::take);
        outcome.and_then(|outcome| outcome.into_inner().ok()).expect("no thread joins itself")
    }
}

impl<T> Drop for Thread<T> {
    fn drop(&mut self) {
        // SAFETY: the thread has been neither joined nor detached.
        self.id.map(|id| unsafe { libc::pthread_detach(id) });
    }
}

pub(crate) fn spawn<T: Send + 'static>(
    name: &'static CStr,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<Thread<T>> {
    extern "C" fn enter(body: *mut c_void) -> *mut c_void {
        // SAFETY: it is the box that was made for this thread.
        unsafe { Box::from_raw(body.cast::<Body>())() };
        std::ptr::null_mut()
    }
    let outcome = Arc::new(OnceLock::new());
    let reported = outcome.clone();
    let body: Body = Box::new(move || {
        // SAFETY: the name is a C string.
        unsafe { libc::pthread_setname_np(libc::pthread_self(), name.as_ptr()) };
        _ = reported.set(catch_unwind(AssertUnwindSafe(work)).into());
    });
    let body = Box::into_raw(Box::new(body));
    // SAFETY: sets of signals and attributes are plain data. A thread inherits the mask, and the caller
    // gets its own back. The body is the new thread's if there is one.
    unsafe {
        let (mut blocked, mut own, mut attributes, mut id) = std::mem::zeroed();
        libc::sigfillset(&mut blocked);
        UNBLOCKED_SIGNALS.into_iter().for_each(|signal| _ = libc::sigdelset(&mut blocked, signal));
        libc::pthread_attr_init(&mut attributes);
        libc::pthread_attr_setstacksize(&mut attributes, STACK);
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut own);
        let status = libc::pthread_create(&mut id, &attributes, enter, body.cast());
        libc::pthread_sigmask(libc::SIG_SETMASK, &own, std::ptr::null_mut());
        libc::pthread_attr_destroy(&mut attributes);
        if status != 0 {
            drop(Box::from_raw(body));
            return Err(io::Error::from_raw_os_error(status));
        }
        Ok(Thread { id: Some(id), outcome })
    }
}

#[cfg(test)]
mod tests {
    fn blocks(signal: libc::c_int) -> bool {
        // SAFETY: it only reads the thread's mask.
        unsafe {
            let mut mask = std::mem::zeroed();
            libc::pthread_sigmask(libc::SIG_BLOCK, std::ptr::null(), &mut mask);
            libc::sigismember(&mask, signal) == 1
        }
    }

    #[test]
    fn a_thread_takes_its_own_faults_only_and_the_caller_keeps_its_mask() {
        let blocked = || [libc::SIGTERM, libc::SIGINT, libc::SIGSEGV].map(blocks);
        let before = blocked();
        assert_eq!(super::spawn(c"test", blocked).unwrap().join().unwrap(), [true, true, false]);
        assert_eq!(blocked(), before);
    }
}
