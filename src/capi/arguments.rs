//! Checks what C passes: pointers, sizes, strings, and structs that carry their own size.

use super::status::ds_status::*;
use super::status::{Failure, Outcome, boundary, ds_status};
use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

const MAX_STRUCT_BYTES: usize = 4096;

#[cold]
pub(super) fn null(name: &str) -> Failure {
    Failure::new(DS_ERROR_NULL_POINTER, format!("`{name}` is null"))
}

#[cold]
pub(super) fn bad_enum(name: &str, value: u32) -> Failure {
    Failure::new(
        DS_ERROR_BAD_ENUM,
        format!("`{name}` is {}, which is none of its constants", value as i32),
    )
}

#[inline(always)]
pub(super) fn size(name: &str, value: usize) -> Outcome<usize> {
    match value as isize {
        0.. => Ok(value),
        negative => Err(Failure::new(
            DS_ERROR_NEGATIVE_SIZE,
            format!("`{name}` is {negative} cast to size_t"),
        )),
    }
}

/// # Safety
/// The pointer is null or writable.
#[inline(always)]
pub(super) unsafe fn output<'a, T>(pointer: *mut T) -> Outcome<&'a mut MaybeUninit<T>> {
    // SAFETY: the caller's promise.
    unsafe { pointer.cast::<MaybeUninit<T>>().as_mut() }.ok_or_else(|| null("out"))
}

/// The body of a function with one output: checks `out`, and writes it only if `make` succeeds.
///
/// # Safety
/// `out` is null or writable.
#[inline(always)]
pub(super) unsafe fn give<T>(out: *mut T, make: impl FnOnce() -> Outcome<T>) -> ds_status {
    boundary(|| {
        // SAFETY: the caller's promise.
        unsafe { output(out) }?.write(make()?);
        Ok(())
    })
}

/// The array as a raw slice, which is never null. An empty one may be given as null.
#[inline(always)]
pub(super) fn array<T>(name: &str, start: *const T, len: usize) -> Outcome<*mut [T]> {
    if size("the size", len)?.checked_mul(size_of::<T>()).is_none_or(|bytes| bytes >> 60 != 0) {
        let unit = if size_of::<T>() == 1 { "bytes" } else { "entries" };
        return Err(Failure::new(
            DS_ERROR_SIZE_OVERFLOW,
            format!("`{name}` can't have {len} {unit}"),
        ));
    }
    match len {
        0 => Ok(std::ptr::slice_from_raw_parts_mut(std::ptr::dangling_mut(), 0)),
        _ if start.is_null() => Err(null(name)),
        _ => Ok(std::ptr::slice_from_raw_parts_mut(start.cast_mut(), len)),
    }
}

/// # Safety
/// The pointer is null or a C string.
pub(super) unsafe fn string<'a>(name: &str, pointer: *const c_char) -> Outcome<&'a CStr> {
    // SAFETY: the caller's promise.
    if pointer.is_null() { Err(null(name)) } else { Ok(unsafe { CStr::from_ptr(pointer) }) }
}

/// A struct of integers and raw pointers that starts with its own size, so that it can grow.
///
/// # Safety
/// Any bits must be a valid value.
pub(super) unsafe trait Growing: Copy {
    /// Its size in the first release that had it.
    const FIRST_SIZE: usize;

    /// The size that the caller's header gave it.
    ///
    /// # Safety
    /// The pointer is null, or leads to a struct of the size that it states.
    unsafe fn stated_size(name: &str, pointer: *const Self) -> Outcome<usize> {
        // SAFETY: the caller's promise.
        let stated = *unsafe { pointer.cast::<usize>().as_ref() }.ok_or_else(|| null(name))?;
        if !(Self::FIRST_SIZE..=MAX_STRUCT_BYTES).contains(&stated) {
            let message =
                format!("`{name}->struct_size` is {stated}; set it to the struct's `sizeof`");
            return Err(Failure::new(DS_ERROR_STRUCT_SIZE, message));
        }
        Ok(stated)
    }

    /// Writes the fields that both the caller's header and ours have. `make` is given the stated size.
    ///
    /// # Safety
    /// As for `stated_size`, and the struct is writable.
    unsafe fn fill_in(out: *mut Self, make: impl FnOnce(usize) -> Outcome<Self>) -> Outcome<()> {
        // SAFETY: the caller's promise; both structs have the bytes that are copied.
        unsafe {
            let stated = Self::stated_size("out", out)?;
            let value = make(stated)?;
            out.cast::<u8>().copy_from((&raw const value).cast(), stated.min(size_of::<Self>()));
        }
        Ok(())
    }

    /// Reads it. Fields that the caller's header lacks are zero, and ones that ours lacks must be.
    ///
    /// # Safety
    /// As for `stated_size`.
    unsafe fn read(name: &str, pointer: *const Self) -> Outcome<Self> {
        // SAFETY: the caller's promise, and the trait's.
        unsafe {
            let (stated, mut value) =
                (Self::stated_size(name, pointer)?, MaybeUninit::<Self>::zeroed());
            if (size_of::<Self>()..stated).any(|offset| *pointer.cast::<u8>().add(offset) != 0) {
                let message =
                    format!("`{name}` sets a field that this version of the library does not have");
                return Err(Failure::new(DS_ERROR_STRUCT_SIZE, message));
            }
            pointer.cast::<u8>().copy_to(value.as_mut_ptr().cast(), stated.min(size_of::<Self>()));
            Ok(value.assume_init())
        }
    }
}
