//! The driver's and the C library's own functions, behind those of the layer that have their names.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub(super) use crate::backend::cuda::api::{INVALID_VALUE, NOT_FOUND, NOT_READY, OUT_OF_MEMORY};

/// What a driver call returns.
pub(super) type Code = c_int;
pub(super) const OK: Code = 0;
pub(super) const LEGACY_STREAM: usize = 1;
pub(super) const PER_THREAD_STREAM: usize = 2;

pub(super) type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// A function that is looked up on first use. That takes no lock of ours, since `dlsym` may be called at any time.
pub(super) struct Real {
    pub name: &'static CStr,
    address: AtomicUsize,
}

fn remembered(known: &AtomicUsize, find: impl FnOnce() -> *mut c_void) -> Option<usize> {
    if known.load(Relaxed) == 0 {
        known.store(find() as usize, Relaxed);
    }
    Some(known.load(Relaxed)).filter(|&address| address != 0)
}

pub(super) fn system_dlsym() -> Dlsym {
    /// The oldest version, which every glibc has.
    const VERSION: &CStr =
        if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };
    static KNOWN: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: that is the function's name and signature.
    unsafe {
        let find = || libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), VERSION.as_ptr());
        std::mem::transmute::<usize, Dlsym>(remembered(&KNOWN, find).expect("glibc has dlsym"))
    }
}

impl Real {
    /// `name` ends in a zero.
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!() };
        Self { name, address: AtomicUsize::new(0) }
    }

    /// `None` if the program has not loaded the driver, or that has no such function.
    #[inline]
    pub fn in_driver(&self) -> Option<usize> {
        // SAFETY: the names are C strings, and the flags let `dlopen` load nothing.
        remembered(&self.address, || unsafe {
            let driver =
                libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if driver.is_null() { null_mut() } else { system_dlsym()(driver, self.name.as_ptr()) }
        })
    }

    /// The next of its name after the layer's.
    pub fn in_system(&self) -> Option<usize> {
        // SAFETY: the name is a C string.
        remembered(&self.address, || unsafe { system_dlsym()(libc::RTLD_NEXT, self.name.as_ptr()) })
    }
}

macro_rules! real {
    ($name:ident) => {{
        static REAL: $crate::run::real::Real =
            $crate::run::real::Real::new(concat!(stringify!($name), "\0"));
        &REAL
    }};
}

/// An argument of a C function. None here is a float or a struct, so each is passed as a whole word.
pub(super) trait Word {
    fn word(self) -> u64;
}

macro_rules! words {
    ($($type:ty $(where $generic:ident)? => |$value:ident| $word:expr),*) => {$(
        impl$(<$generic>)? Word for $type {
            fn word(self) -> u64 {
                let $value = self;
                $word as u64
            }
        }
    )*};
}

words!(u64 => |n| n, usize => |n| n, i32 => |n| n, u32 => |n| n, *const T where T => |p| p,
    *mut T where T => |p| p, &mut T where T => |r| std::ptr::from_mut(r));

/// Calls what `find` gives with these arguments. It is unsafe as that function is.
macro_rules! call_at {
    (@word $argument:expr) => { u64 };
    ($find:expr => $result:ty, $missing:expr; $($argument:expr),*) => {
        match $find {
            Some(address) => std::mem::transmute::<
                usize,
                unsafe extern "C-unwind" fn($(call_at!(@word $argument)),*) -> $result,
            >(address)($($crate::run::real::Word::word($argument)),*),
            None => $missing,
        }
    };
}

/// Calls the driver's own function.
macro_rules! driver {
    ($name:ident($($argument:expr),* $(,)?)) => {
        call_at!(real!($name).in_driver() => $crate::run::real::Code, $crate::run::real::NOT_FOUND;
            $($argument),*)
    };
}

/// Calls one of the C library's own functions below.
macro_rules! system {
    ($name:ident($($argument:expr),*) -> $result:ty) => {
        call_at!($crate::run::real::$name.in_system() => $result, std::process::abort(); $($argument),*)
    };
}

pub(super) static SIGACTION: Real = Real::new("sigaction\0");
pub(super) static SIGNAL: Real = Real::new("signal\0");
pub(super) static SYSV_SIGNAL: Real = Real::new("__sysv_signal\0");
pub(super) static EXIT: Real = Real::new("_exit\0");
pub(super) static QUICK_EXIT: Real = Real::new("quick_exit\0");

pub(super) fn find_system_functions() {
    _ = [&SIGACTION, &SIGNAL, &SYSV_SIGNAL, &EXIT, &QUICK_EXIT].map(Real::in_system);
}

pub(super) fn succeeds(code: Code) -> Result<(), Code> {
    if code == OK { Ok(()) } else { Err(code) }
}

/// Why the thread's context can't be used, such as a kernel's fault. Asking takes 20 ns.
#[inline]
pub(super) fn health() -> Code {
    // SAFETY: the output is a local.
    unsafe { driver!(cuCtxGetId(0, &mut 0u64)) }
}

/// 0 if the thread has none.
#[inline]
pub(super) fn current_context() -> usize {
    let mut context = 0usize;
    // SAFETY: the output is a local.
    unsafe { driver!(cuCtxGetCurrent(&mut context)) };
    context
}

/// The context of a stream that is live and is not being captured.
pub(super) fn context_of_running(stream: usize) -> Option<usize> {
    let (mut status, mut context) = (0, 0usize);
    // SAFETY: the program gave the stream to a call, and the outputs are locals.
    unsafe {
        let is_running = driver!(cuStreamIsCapturing(stream, &mut status)) == OK && status == 0;
        (is_running && driver!(cuStreamGetCtx(stream, &mut context)) == OK).then_some(context)
    }
}

/// Runs calls of the layer's own in a live context. They are allowed while the program captures a graph.
pub(super) fn within<R>(context: usize, work: impl FnOnce() -> R) -> R {
    let mut mode = crate::backend::cuda::api::RELAXED_CAPTURE;
    // SAFETY: the outputs are locals, and the thread gets its own context and mode back.
    unsafe {
        let is_pushed = driver!(cuCtxPushCurrent_v2(context)) == OK;
        let is_relaxed = driver!(cuThreadExchangeStreamCaptureMode(&mut mode)) == OK;
        let outcome = work();
        if is_relaxed {
            driver!(cuThreadExchangeStreamCaptureMode(&mut mode));
        }
        if is_pushed {
            driver!(cuCtxPopCurrent_v2(&mut 0usize));
        }
        outcome
    }
}

/// Loads PTX into the thread's context, where it stays, and finds its kernels.
pub(super) fn load<const N: usize>(ptx: &str, names: [&CStr; N]) -> Result<[usize; N], Code> {
    let (text, mut module, mut kernels) = (format!("{ptx}\0"), 0usize, [0usize; N]);
    // SAFETY: the text and the names are C strings, and the outputs are locals.
    unsafe {
        succeeds(driver!(cuModuleLoadData(&mut module, text.as_ptr())))?;
        for (kernel, name) in kernels.iter_mut().zip(names) {
            succeeds(driver!(cuModuleGetFunction(kernel, module, name.as_ptr())))?;
        }
    }
    Ok(kernels)
}

/// Launches a kernel from `load` on at least this many threads, in blocks of 128.
///
/// # Safety
/// The arguments are the kernel's, each of 8 bytes, and it may use what they point to.
pub(super) unsafe fn launch<const N: usize>(
    kernel: usize,
    threads: usize,
    stream: usize,
    arguments: [u64; N],
) -> Code {
    let (pointers, blocks) = (arguments.each_ref().map(std::ptr::from_ref), threads.div_ceil(128));
    // SAFETY: the caller's promise.
    unsafe {
        driver!(cuLaunchKernel(
            kernel,
            blocks.max(1),
            1,
            1,
            128,
            1,
            1,
            0,
            stream,
            pointers.as_ptr(),
            0
        ))
    }
}
