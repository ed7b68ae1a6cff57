//! The layer that `devsession run` preloads into an unchanged program. It stands between the program and the
//! driver, and has one rule: the program can tell only by the clock and by our reports. Where that can't be
//! kept, a call goes to the driver untouched.
//!
//! `hooks.rs` lists the calls that it answers, and `lookup.rs` says how a program comes to make them.
//! It is preloaded because a library in the driver's place would lose to a program's RPATH. Its
//! copies run on the program's stream, since a stream of our own could be queued behind a kernel
//! that waits for the host. `books.rs` explains allocations, and `guards.rs` the overrun check.
//! Only `ipc.rs` and `heap.rs` rest on more than CUDA's manual, and each tests its assumption.

#![allow(
    clippy::missing_safety_doc,
    reason = "each hook's rules are those of the call it stands for"
)]

#[macro_use]
mod real;

mod arguments;
mod books;
mod call;
mod command;
mod contexts;
mod copies;
mod ending;
mod guards;
mod heap;
pub mod hooks;
mod idle;
mod ipc;
mod journal;
mod kernels;
mod launches;
mod layer;
pub mod lookup;
mod memory;
mod pointers;
mod rebinding;
mod reports;
mod settings;
mod shapes;
pub mod signals;

pub use command::main;
pub use ending::{_exit, end, quick_exit};
pub use settings::start;

/// Defines the symbols that the layer is preloaded for. They would take a program's own calls too, so only
/// the layer's shared library has them.
#[doc(hidden)]
#[macro_export]
macro_rules! export_layer {
    () => {
        const _: () = {
            use $crate::run::{lookup, signals};
            $crate::export_hooks!();
            $crate::export_layer!(dlopen = lookup::dlopen);
            $crate::export_layer!(dlsym = lookup::dlsym);
            $crate::export_layer!(cuGetProcAddress = lookup::get_proc_address);
            $crate::export_layer!(cuGetProcAddress_v2 = lookup::get_proc_address_v2);
            $crate::export_layer!(__asan_default_options = lookup::sanitizer_options);
            $crate::export_layer!(sigaction = signals::sigaction);
            $crate::export_layer!(signal = signals::signal);
            $crate::export_layer!(__sysv_signal = signals::__sysv_signal);
            $crate::export_layer!(_exit = $crate::run::_exit);
            $crate::export_layer!(_Exit = $crate::run::_exit);
            $crate::export_layer!(quick_exit = $crate::run::quick_exit);

            #[used]
            #[unsafe(link_section = ".init_array")]
            static START: extern "C" fn() = $crate::run::start;
            #[used]
            #[unsafe(link_section = ".fini_array")]
            static END: extern "C" fn() = $crate::run::end;
        };
    };
    ($name:ident = $target:path) => {
        const _: () = {
            #[unsafe(no_mangle)]
            #[unsafe(naked)]
            extern "C" fn $name() {
                #[cfg(target_arch = "x86_64")]
        std::arch::naked_asm!("jmp {}", sym $target);
                #[cfg(target_arch = "aarch64")]
        std::arch::naked_asm!("b {}", sym $target);
            }
        };
    };
}
