//! Starts the library's threads, which take none of the program's signals.
//!
//! A program may block a signal in its own threads and wait for it. If one of ours were open to that
//! signal, the system would deliver it there and end the process.

use std::thread::{Builder, JoinHandle};

/// These concern the thread that they are sent to: its faults, and a profiler's samples.
const KEPT: [libc::c_int; 7] = [
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGTRAP,
    libc::SIGSYS,
    libc::SIGPROF,
];

pub(crate) fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> std::io::Result<JoinHandle<T>> {
    // SAFETY: a set of signals is plain data. A thread inherits the mask, and the caller gets its own back.
    unsafe {
        let (mut blocked, mut own) = std::mem::zeroed();
        libc::sigfillset(&mut blocked);
        KEPT.into_iter().for_each(|signal| _ = libc::sigdelset(&mut blocked, signal));
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut own);
        let thread = Builder::new().name(name.into()).spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, &own, std::ptr::null_mut());
        thread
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
        assert_eq!(super::spawn("test", blocked).unwrap().join().unwrap(), [true, true, false]);
        assert_eq!(blocked(), before);
    }
}
