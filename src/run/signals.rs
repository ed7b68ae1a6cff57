//! Names a host access to device memory, which is a segmentation fault, and lets any fatal signal end our reports.
//!
//! Our handler stands in front of the program's, with its mask and flags, and then does what the program asked for.
//! The program sees and sets its own action as ever, since `sigaction` and `signal` are the layer's.

use super::books::Buffer;
use super::layer::Layer;
use super::reports::{self, TIME_LIMIT, report};
use super::settings::SETTINGS;
use super::{ending, heap};
use crate::backend::cuda::api::DEVICE_MEMORY;
use crate::backend::cuda::pointers::locate;
use crate::host::pages::is_readable;
use crate::host::place::Stack;
use crate::host::process::finish_within;
use libc::{SA_ONSTACK, SA_SIGINFO, SIG_DFL, SIG_IGN, SIGSEGV};
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering::SeqCst};

/// The signals that commonly end a program, beside `SIGSEGV`.
const FATAL: [c_int; 7] = [
    libc::SIGABRT,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGHUP,
    libc::SIGILL,
    libc::SIGINT,
    libc::SIGTERM,
];
const NO_ACCESS: c_int = 2;

static IS_WATCHING: AtomicBool = AtomicBool::new(false);
/// The program's handler and flags, for each signal that has ours.
static THEIRS: [(AtomicUsize, AtomicI32); 32] =
    [const { (AtomicUsize::new(0), AtomicI32::new(0)) }; 32];

thread_local!(static GIVING_TO: Cell<usize> = const { Cell::new(0) });

/// Runs a call that writes an address to `out`, so that a fault there is known for what it is.
#[inline(always)]
pub(super) fn giving_address<R>(out: *mut u64, call: impl FnOnce() -> R) -> R {
    GIVING_TO.set(out as usize);
    let outcome = call();
    GIVING_TO.set(0);
    outcome
}

/// Called once the program has a context.
pub(super) fn watch() {
    IS_WATCHING.store(true, SeqCst);
    FATAL.into_iter().chain([SIGSEGV]).for_each(stand_before);
}

fn ours() -> usize {
    handle as *const () as usize
}

fn theirs(signal: c_int) -> (usize, c_int) {
    THEIRS
        .get(signal as usize)
        .map_or((0, 0), |(handler, flags)| (handler.load(SeqCst), flags.load(SeqCst)))
}

/// Puts our handler in front of the signal's action, if it has anything to do there.
fn stand_before(signal: c_int) {
    if !IS_WATCHING.load(SeqCst)
        || signal != SIGSEGV && (SETTINGS.is_plain() || !FATAL.contains(&signal))
    {
        return;
    }
    // SAFETY: an action is plain data, and the layer stays loaded.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        system!(SIGACTION(signal, 0, &mut action) -> c_int);
        let (handler, flags) = (action.sa_sigaction, action.sa_flags);
        if handler == SIG_DFL || signal == SIGSEGV && handler != SIG_IGN && handler != ours() {
            THEIRS[signal as usize].0.store(handler, SeqCst);
            THEIRS[signal as usize].1.store(flags, SeqCst);
            action.sa_sigaction = ours();
            action.sa_flags |= SA_SIGINFO | if handler == SIG_DFL { SA_ONSTACK } else { 0 };
            system!(SIGACTION(signal, &mut action, 0) -> c_int);
        }
    }
}

pub unsafe extern "C" fn sigaction(
    signal: c_int,
    new: *const libc::sigaction,
    old: *mut libc::sigaction,
) -> c_int {
    // SAFETY: the arguments are the program's, and the system has written `old` on success.
    unsafe {
        let (before, status) = (theirs(signal), system!(SIGACTION(signal, new, old) -> c_int));
        if status == 0 {
            if let Some(old) = old.as_mut().filter(|old| old.sa_sigaction == ours()) {
                (old.sa_sigaction, old.sa_flags) = before;
            }
            stand_before(signal);
        }
        status
    }
}

fn setting(signal: c_int, set: impl FnOnce() -> usize) -> usize {
    let ((before, _), old) = (theirs(signal), set());
    stand_before(signal);
    if old == ours() { before } else { old }
}

pub unsafe extern "C" fn signal(signal: c_int, handler: usize) -> usize {
    // SAFETY: the arguments are the program's.
    setting(signal, || unsafe { system!(SIGNAL(signal, handler) -> usize) })
}

/// `signal`, in a program that is built as strict C.
pub unsafe extern "C" fn __sysv_signal(signal: c_int, handler: usize) -> usize {
    // SAFETY: the arguments are the program's.
    setting(signal, || unsafe { system!(SYSV_SIGNAL(signal, handler) -> usize) })
}

unsafe extern "C-unwind" fn handle(
    signal: c_int,
    info: *mut libc::siginfo_t,
    context: *mut c_void,
) {
    // SAFETY: the system gives both pointers, and the program's handler is called in the form that its flags say.
    unsafe {
        let ((handler, flags), was_sent, errno) =
            (theirs(signal), (*info).si_code <= 0, *libc::__errno_location());
        let is_fatal = handler == SIG_DFL;
        if is_fatal {
            die_in_time(signal);
        }
        if let Some(layer) = ending::own_layer().filter(|_| signal == SIGSEGV && !was_sent) {
            name_access(layer, &*info, &*context.cast(), is_fatal);
        }
        if is_fatal {
            ending::end();
            // A fault comes again on return, at the program's own instruction.
            if was_sent || ![SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL].contains(&signal) {
                libc::raise(signal);
            }
            return;
        }
        *libc::__errno_location() = errno;
        type Full = extern "C-unwind" fn(c_int, *mut libc::siginfo_t, *mut c_void);
        match flags & SA_SIGINFO {
            0 => std::mem::transmute::<usize, extern "C-unwind" fn(c_int)>(handler)(signal),
            _ => std::mem::transmute::<usize, Full>(handler)(signal, info, context),
        }
    }
}

/// Gives the signal its default action, and has it sent again after a while. The signal may have come while this
/// thread held the allocator's lock, and a report would then never end.
fn die_in_time(signal: c_int) {
    // SAFETY: all of these are plain data, and the calls are allowed in a signal handler.
    unsafe {
        let (mut event, mut time, mut timer): (libc::sigevent, libc::itimerspec, _) =
            std::mem::zeroed();
        system!(SIGNAL(signal, SIG_DFL) -> usize);
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, signal);
        time.it_value.tv_sec = TIME_LIMIT.as_secs() as _;
        if libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer) == 0 {
            libc::timer_settime(timer, 0, &time, null_mut());
        }
        let mut only = std::mem::zeroed();
        libc::sigaddset(&mut only, signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &only, null_mut());
    }
}

/// A program that handles faults may have many, so an address that is in no buffer costs it only one lookup.
fn name_access(
    layer: &'static Layer,
    info: &libc::siginfo_t,
    context: &libc::ucontext_t,
    is_fatal: bool,
) {
    // SAFETY: the signal is a fault.
    let address = unsafe { info.si_addr() } as u64;
    // Another thread holds the lock only briefly.
    let mut tries =
        (0..10_000).inspect(|&tried| (tried > 0).then(std::thread::yield_now).unwrap_or(()));
    let buffer =
        tries.find_map(|_| layer.books.try_with(|books| books.buffer_near(address))).flatten();
    let is_inside =
        buffer.is_some_and(|it| it.freed.is_none() && (it.address..it.end()).contains(&address));
    if !is_inside && !(is_fatal && (buffer.is_some() || info.si_code == NO_ACCESS))
        || is_readable(address as _)
    {
        return;
    }
    #[cfg(target_arch = "x86_64")]
    let (code, verb) = {
        let register = |name: c_int| context.uc_mcontext.gregs[name as usize] as usize;
        (register(libc::REG_RIP), if register(libc::REG_ERR) & 2 == 0 { "reads" } else { "writes" })
    };
    #[cfg(not(target_arch = "x86_64"))]
    let (code, verb) = (context.uc_mcontext.pc as usize, "uses");
    let (stack, is_result) = (Stack::walk(Some(code)), GIVING_TO.get() as u64 == address);

    finish_within(TIME_LIMIT, move || {
        let (memory, remedy) = match buffer {
            Some(Buffer { freed: Some(_), .. }) => ("freed device memory", HOST_ACCESS),
            Some(_) => ("device memory", HOST_ACCESS),
            None if locate(address).is_ok_and(|found| found.memory_type == DEVICE_MEMORY) => {
                ("device memory", HOST_ACCESS)
            }
            None if heap::has(layer, address) => ("memory from a kernel's `malloc`", HEAP_ACCESS),
            None => return,
        };
        let (what, remedy) = match is_result {
            true => ("an allocation is told to store its result in device memory".into(), RESULT),
            false => (format!("host code {verb} {memory}"), remedy),
        };
        report(&what, stack.place(), move || vec![reports::locate(address, buffer), remedy.into()]);
    });
}

const HOST_ACCESS: &str = "Only a kernel can follow that pointer. Work on a copy on the host, and move it with \
                           `cudaMemcpy`; for a table of pointers, copy the table first and then each row. Only \
                           `cudaFree` can free it.";
const HEAP_ACCESS: &str = "Only a kernel can follow that pointer. Have one copy the data to a buffer from \
                           `cudaMalloc`, and download that with `cudaMemcpy`.";
const RESULT: &str = "The host writes the result. Allocate into a pointer on the host, and then store that in the \
                      table: `cudaMalloc(&row, bytes); cudaMemcpy(&table[i].row, &row, sizeof row, \
                      cudaMemcpyHostToDevice);`";
