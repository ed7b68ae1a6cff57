//! Turns a signal that a kernel's code raises into a call, so that the process lives. Every other signal
//! goes to the handler that was there before.

use crate::host::pages::Pages;
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

const SIGNALS: [c_int; 4] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGTRAP];
const STACK_BYTES: usize = 128 << 10;

static EARLIER: [OnceLock<libc::sigaction>; 4] = [const { OnceLock::new() }; 4];

#[derive(Clone, Copy)]
pub(super) struct Trap {
    /// What the instruction tried to reach, if it was an access.
    pub address: Option<usize>,
    pub code: usize,
}

/// A function that leaves the kernel for good, and its first argument.
type Escape = (unsafe fn(*mut c_void, Trap), *mut c_void);

/// A stack for the handler, which can't run on one that a kernel has used up.
struct SignalStack(Option<Pages>);

thread_local! {
    static ESCAPE: Cell<Option<Escape>> = const { Cell::new(None) };
    static STACK: SignalStack = SignalStack::unless_there_is_one();
}

impl SignalStack {
    fn unless_there_is_one() -> Self {
        // SAFETY: the description is plain data, and the pages stay until the thread has given them up.
        unsafe {
            let mut stack: libc::stack_t = std::mem::zeroed();
            libc::sigaltstack(null(), &mut stack);
            let is_missing = stack.ss_flags & libc::SS_DISABLE != 0;
            Self(is_missing.then(|| Pages::new(STACK_BYTES).ok()).flatten().inspect(|pages| {
                stack = libc::stack_t {
                    ss_sp: pages.start().cast(),
                    ss_flags: 0,
                    ss_size: STACK_BYTES,
                };
                libc::sigaltstack(&stack, null_mut());
            }))
        }
    }
}

impl Drop for SignalStack {
    fn drop(&mut self) {
        let none = libc::stack_t { ss_sp: null_mut(), ss_flags: libc::SS_DISABLE, ss_size: 0 };
        // SAFETY: no handler is running on this thread.
        self.0.iter().for_each(|_| _ = unsafe { libc::sigaltstack(&none, null_mut()) });
    }
}

/// Readies the process and the calling thread for `catching`.
pub(super) fn prepare() {
    _ = STACK.try_with(|_| ());
    for (signal, earlier) in SIGNALS.into_iter().zip(&EARLIER) {
        // SAFETY: an action is plain data, and the library stays loaded.
        earlier.get_or_init(|| unsafe {
            let (mut ours, mut theirs): (libc::sigaction, _) = std::mem::zeroed();
            ours.sa_sigaction = handle as *const () as usize;
            // An escape never returns from the handler, and so must leave no signal blocked.
            ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_NODEFER;
            libc::sigaction(signal, &ours, &mut theirs);
            theirs
        });
    }
}

/// Runs `work`, during which a trap on this thread calls `escape`.
pub(super) fn catching<R>(escape: Escape, work: impl FnOnce() -> R) -> R {
    ESCAPE.set(Some(escape));
    let outcome = work();
    ESCAPE.set(None);
    outcome
}

unsafe extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the system gives both pointers. `catching`'s caller vouches for its function, and the earlier
    // handler is called in the form that its flags say.
    unsafe {
        let was_sent = (*info).si_code <= 0;
        if let Some((escape, data)) = ESCAPE.get().filter(|_| !was_sent) {
            let registers = &(*context.cast::<libc::ucontext_t>()).uc_mcontext;
            #[cfg(target_arch = "x86_64")]
            let code = registers.gregs[libc::REG_RIP as usize] as usize;
            #[cfg(not(target_arch = "x86_64"))]
            let code = registers.pc as usize;
            let is_access = matches!(signal, libc::SIGSEGV | libc::SIGBUS);
            escape(data, Trap { address: is_access.then(|| (*info).si_addr() as usize), code });
        }
        let earlier = SIGNALS.iter().zip(&EARLIER).find(|(known, _)| **known == signal);
        // A fault in the moment before it is noted comes again.
        let Some(earlier) = earlier.and_then(|(_, action)| action.get()) else { return };
        match earlier.sa_sigaction {
            libc::SIG_IGN if was_sent => {}
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::signal(signal, libc::SIG_DFL);
                if was_sent || signal == libc::SIGTRAP {
                    libc::raise(signal);
                }
            }
            handler => {
                if earlier.sa_flags & libc::SA_RESETHAND != 0 {
                    libc::signal(signal, libc::SIG_DFL);
                }
                type Full = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
                match earlier.sa_flags & libc::SA_SIGINFO {
                    0 => std::mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal),
                    _ => std::mem::transmute::<usize, Full>(handler)(signal, info, context),
                }
            }
        }
    }
}
