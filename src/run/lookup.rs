//! How a program comes to call a hook in place of the driver's function.
//!
//! A program that links to the driver binds to the layer's symbols, which are preloaded. The runtime and most
//! libraries ask `dlsym` for `cuGetProcAddress`, and that for the rest. Both are asked for real, and an answer is
//! replaced only if it is the address of a function that has a hook. So no version or variant is ever guessed.

use super::hooks;
use super::layer::{LAYER, WANTS_REAL};
use super::real::{Code, Dlsym, OK, Real, system_dlsym};
use super::rebinding::{DEEP_OPENS, rebind};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;

/// The hooks cover every form of their calls up to this version of CUDA.
const KNOWN_VERSION: c_int = 13000;

fn all() -> impl Iterator<Item = (&'static Real, usize)> {
    let own = [
        (real!(cuGetProcAddress), get_proc_address as *const () as usize),
        (real!(cuGetProcAddress_v2), get_proc_address_v2 as *const () as usize),
    ];
    own.into_iter().chain(hooks::ALL.iter().map(|(real, hook)| (*real, hook())))
}

/// Defines a function of two arguments that jumps to the one that `$choose` gives for them. The system's must see
/// the program's return address, from which it knows where `RTLD_NEXT` starts and whose RPATH counts.
macro_rules! jumping {
    ($name:ident($($argument:ident: $type:ty),*) by $choose:ident) => {
        #[unsafe(naked)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> *mut c_void {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!(
                "push rdi", "push rsi", "push rdx", "call {}", "pop rdx", "pop rsi", "pop rdi", "jmp rax",
                sym $choose
            );
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!(
                "stp x0, x1, [sp, -32]!", "str x30, [sp, 16]", "bl {}", "mov x16, x0", "ldr x30, [sp, 16]",
                "ldp x0, x1, [sp], 32", "br x16",
                sym $choose
            );
        }
    };
}

jumping!(dlsym(library: *mut c_void, name: *const c_char) by choose);
jumping!(dlopen(name: *const c_char, flags: c_int) by note_flags);

extern "C" fn note_flags(_name: *const c_char, flags: c_int) -> usize {
    DEEP_OPENS.fetch_add(usize::from(flags & libc::RTLD_DEEPBIND != 0), Relaxed);
    real!(dlopen).in_system().expect("glibc has dlopen")
}

/// A sanitizer calls this while it sets up its own `strlen` and the like, so it may use none of them.
unsafe extern "C" fn choose(library: *mut c_void, name: *const c_char) -> Dlsym {
    // A search that starts anywhere finds the layer's own symbols by itself.
    let is_one_library = library != libc::RTLD_NEXT && library != libc::RTLD_DEFAULT;
    if is_one_library && DEEP_OPENS.load(Relaxed) > 0 {
        let is_hooked = |name: &CStr| {
            name.to_bytes().starts_with(b"cu") && all().any(|(real, _)| real.name == name)
        };
        // SAFETY: the program has the library open.
        unsafe {
            rebind(library, &|name| [c"dlsym", c"dlopen"].contains(&name) || is_hooked(name))
        };
    }
    // SAFETY: the name is a C string.
    let is_drivers =
        || unsafe { !name.is_null() && *name as u8 == b'c' && *name.add(1) as u8 == b'u' };
    if is_one_library && is_drivers() && !WANTS_REAL.get() { find_in } else { system_dlsym() }
}

/// AddressSanitizer would refuse to start behind the layer.
pub extern "C" fn sanitizer_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

unsafe extern "C" fn find_in(library: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the arguments are the program's. Its own lookup comes last, so `dlerror` speaks of that.
    unsafe {
        let hooked = all().find(|(real, _)| real.name == CStr::from_ptr(name));
        let hooked = hooked.and_then(|(real, hook)| Some((real.in_driver()?, hook)));
        let found = system_dlsym()(library, name);
        hooked.filter(|(real, _)| *real == found as usize).map_or(found, |(_, hook)| hook as _)
    }
}

/// `name` has no suffix for its version or its stream.
unsafe fn replace(code: Code, name: *const c_char, function: *mut usize, version: c_int) -> Code {
    // SAFETY: the driver has accepted both pointers.
    unsafe {
        if code != OK || *function == 0 {
            return code;
        }
        let name = CStr::from_ptr(name).to_bytes();
        let is_form = |real: &Real| {
            real.name
                .to_bytes()
                .strip_prefix(name)
                .is_some_and(|rest| matches!(rest, [] | [b'_', ..]))
        };
        let mut forms = all().filter(|(real, _)| is_form(real)).peekable();
        let has_hooks = forms.peek().is_some();
        match forms.find(|(real, _)| real.in_driver() == Some(*function)) {
            Some((_, hook)) => *function = hook,
            None if has_hooks && version > KNOWN_VERSION => {
                LAYER.get().is_bypassed.store(true, Relaxed)
            }
            None => {}
        }
        // A form that this driver lacks has left a message.
        if has_hooks {
            libc::dlerror();
        }
        code
    }
}

pub unsafe extern "C" fn get_proc_address(
    name: *const c_char,
    function: *mut usize,
    version: c_int,
    flags: u64,
) -> Code {
    // SAFETY: the arguments are the program's.
    unsafe {
        replace(driver!(cuGetProcAddress(name, function, version, flags)), name, function, version)
    }
}

pub unsafe extern "C" fn get_proc_address_v2(
    name: *const c_char,
    function: *mut usize,
    version: c_int,
    flags: u64,
    status: *mut c_int,
) -> Code {
    // SAFETY: the arguments are the program's.
    unsafe {
        replace(
            driver!(cuGetProcAddress_v2(name, function, version, flags, status)),
            name,
            function,
            version,
        )
    }
}
