//! The `devsession` command. Rust's own start would ignore `SIGPIPE` and reopen closed standard streams, and the
//! program would inherit that.

#![no_main]

#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    devsession::run::main().into()
}
