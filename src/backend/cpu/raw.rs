//! Streams, events, modules and functions are named by the address of a box.

use crate::backend::Raw;

pub(super) fn into_raw<T>(value: T) -> Raw {
    Box::into_raw(Box::new(value)) as Raw
}

/// # Safety
/// `raw` is the address of a live `T`.
pub(super) unsafe fn borrow<'a, T>(raw: Raw) -> &'a T {
    // SAFETY: the caller's promise.
    unsafe { &*(raw as *const T) }
}
