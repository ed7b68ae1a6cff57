//! What the code that `build/` generates calls when the program runs.
//!
//! A generated method is an ordinary launch, so the kernel's real signature still checks it. The types here
//! only move mistakes forward to the build.

mod embedded;
mod pointers;

pub use embedded::{Code, Embedded, Loaded};
pub use pointers::{Byte, PointerTo, Readable, Writable};

use crate::Element;
use crate::host::bytes::clear_padding;

/// Declares a module for each `.cu` file that the crate's `build.rs` gave to `devsession::build::Kernels`.
///
/// `include_kernels!(pub wrappers);` declares `pub mod wrappers`, with `wrappers::Wrappers` and the types that
/// the kernels of `wrappers.cu` use.
#[macro_export]
macro_rules! include_kernels {
    ($($(#[$attribute:meta])* $visibility:vis $name:ident),+ $(,)?) => {$(
        /// Kernels and their types, generated from CUDA source.
        $(#[$attribute])*
        #[allow(warnings, dead_code, unused, missing_docs, nonstandard_style)]
        #[allow(clippy::all, clippy::pedantic, clippy::nursery, clippy::restriction, rustdoc::all)]
        $visibility mod $name {
            use $crate as ds;
            ::core::include!(::core::concat!(::core::env!("OUT_DIR"), "/devsession/", ::core::stringify!($name), ".rs"));
        }
    )+};
}

/// Aliases, since a re-export would change how rustc's messages name the types.
#[cfg(feature = "half")]
#[allow(non_camel_case_types, missing_docs)]
pub mod halves {
    pub type f16 = half::f16;
    pub type bf16 = half::bf16;
}

/// `half`'s type of this name.
#[cfg(feature = "half")]
#[doc(hidden)]
#[macro_export]
macro_rules! __half {
    ($name:ident) => {
        $crate::__private::$name
    };
}

#[cfg(not(feature = "half"))]
#[doc(hidden)]
#[macro_export]
macro_rules! __half {
    ($name:ident) => {
        ::core::compile_error!("these kernels take 16-bit floats; turn on devsession's feature `half` under [dependencies]")
    };
}

/// Reads a member of a union.
///
/// # Safety
/// The member's bytes lie in `whole`, and none of them is padding there.
pub unsafe fn member<T: Element>(whole: &impl Element, offset: usize) -> T {
    // SAFETY: the caller's promise, and an element takes any bits.
    unsafe { std::ptr::from_ref(whole).byte_add(offset).cast::<T>().read_unaligned() }
}

/// Writes a member of a union, with zeros for its padding.
///
/// # Safety
/// The member's bytes lie in `whole`.
pub unsafe fn set_member<T: Element>(whole: &mut impl Element, offset: usize, value: T) {
    // SAFETY: the caller's promise, and an element takes any bits.
    unsafe {
        let place = std::ptr::from_mut(whole).byte_add(offset).cast::<T>();
        place.write_unaligned(value);
        clear_padding::<T>(0..size_of::<T>(), place.cast());
    }
}
