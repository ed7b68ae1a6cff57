//! Statuses, the message of each thread's last failure, and the boundary that no panic crosses.

use super::remedies::message_for_c;
use crate::Error;
use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// What a call returns. Later versions add values, so treat any other than `DS_OK` as a failure.
#[repr(i32)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "docs/errors.md describes each")]
pub enum ds_status {
    DS_OK = 0,
    DS_ERROR_NULL_POINTER = 1,
    DS_ERROR_ZEROED_HANDLE = 2,
    DS_ERROR_BAD_ENUM = 3,
    DS_ERROR_NEGATIVE_SIZE = 4,
    DS_ERROR_STRUCT_SIZE = 5,
    DS_ERROR_PANIC = 6,
    DS_ERROR_FREED = 10,
    DS_ERROR_WRONG_SESSION = 11,
    DS_ERROR_FORGED_HANDLE = 12,
    DS_ERROR_NOT_OWNER = 13,
    DS_ERROR_OUT_OF_BOUNDS = 14,
    DS_ERROR_LENGTH_MISMATCH = 15,
    DS_ERROR_BAD_CAST = 16,
    DS_ERROR_SIZE_OVERFLOW = 17,
    DS_ERROR_OUT_OF_MEMORY = 18,
    DS_ERROR_OUT_OF_HOST_MEMORY = 19,
    DS_ERROR_UNKNOWN_ADDRESS = 20,
    DS_ERROR_READ_ONLY = 21,
    DS_ERROR_INVALID = 22,
    DS_ERROR_LIMIT = 23,
    DS_ERROR_OVERLAP = 24,
    DS_ERROR_IO = 25,
    DS_ERROR_FILE = 30,
    DS_ERROR_COMPILE = 31,
    DS_ERROR_HOST_CODE = 32,
    DS_ERROR_BAD_IMAGE = 33,
    DS_ERROR_UNSUPPORTED = 34,
    DS_ERROR_UNKNOWN_KERNEL = 35,
    DS_ERROR_AMBIGUOUS_KERNEL = 36,
    DS_ERROR_UNKNOWN_SYMBOL = 37,
    DS_ERROR_SYMBOL_TYPE = 38,
    DS_ERROR_ARGUMENT_COUNT = 39,
    DS_ERROR_ARGUMENT_TYPE = 40,
    DS_ERROR_BAD_GRID = 41,
    DS_ERROR_BAD_ROW = 50,
    DS_ERROR_HEAP_EXHAUSTED = 51,
    DS_ERROR_HEAP_IN_USE = 52,
    DS_ERROR_ALREADY_COLLECTED = 53,
    DS_ERROR_ARENA_FULL = 54,
    DS_ERROR_OVERRUN = 60,
    DS_ERROR_WRONG_DEVICE = 61,
    DS_ERROR_FAULT = 62,
    DS_ERROR_FORKED = 63,
    DS_ERROR_CLOSED = 64,
    DS_ERROR_DEADLOCK = 65,
    DS_ERROR_KERNEL_BUG = 66,
    DS_ERROR_NO_CUDA_FEATURE = 70,
    DS_ERROR_NO_GPU = 71,
    DS_ERROR_NO_NVRTC = 72,
    DS_ERROR_NO_COMPILER = 73,
    DS_ERROR_DRIVER = 74,
    DS_ERROR_TENSOR_DEVICE = 80,
    DS_ERROR_TENSOR_TYPE = 81,
    DS_ERROR_TENSOR_VERSION = 82,
}

use ds_status::*;

/// Boxed, so that results stay small on the way through.
pub(super) struct Failure(Box<(ds_status, String)>);

pub(super) type Outcome<T = ()> = Result<T, Failure>;

impl Failure {
    #[cold]
    pub fn new(status: ds_status, message: impl ToString) -> Self {
        Self(Box::new((status, message.to_string())))
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(mut error: Error) -> Self {
        // The elements of C's buffers are bytes.
        if let Error::LengthMismatch { unit: unit @ "element", .. } = &mut error {
            *unit = "byte";
        }
        let status = match error {
            Error::Freed | Error::FreedSinceRecording { .. } => DS_ERROR_FREED,
            Error::WrongSession { .. } => DS_ERROR_WRONG_SESSION,
            Error::ForgedHandle => DS_ERROR_FORGED_HANDLE,
            Error::NotOwner { .. } => DS_ERROR_NOT_OWNER,
            Error::OutOfBounds { .. } => DS_ERROR_OUT_OF_BOUNDS,
            Error::LengthMismatch { .. } | Error::ShapeMismatch { .. } => DS_ERROR_LENGTH_MISMATCH,
            Error::Overlap { .. } => DS_ERROR_OVERLAP,
            Error::BadCast { .. } => DS_ERROR_BAD_CAST,
            Error::SizeOverflow { .. } => DS_ERROR_SIZE_OVERFLOW,
            Error::OutOfMemory { .. } => DS_ERROR_OUT_OF_MEMORY,
            Error::OutOfHostMemory { .. } => DS_ERROR_OUT_OF_HOST_MEMORY,
            Error::UnknownAddress { .. } => DS_ERROR_UNKNOWN_ADDRESS,
            Error::ReadOnly { .. } => DS_ERROR_READ_ONLY,
            Error::Invalid { .. } => DS_ERROR_INVALID,
            Error::Limit { .. } => DS_ERROR_LIMIT,
            Error::File { .. } => DS_ERROR_FILE,
            Error::Io { .. } => DS_ERROR_IO,
            Error::Compile { .. } => DS_ERROR_COMPILE,
            Error::HostCode { .. } => DS_ERROR_HOST_CODE,
            Error::BadImage { .. } => DS_ERROR_BAD_IMAGE,
            Error::Unsupported { .. } => DS_ERROR_UNSUPPORTED,
            Error::UnknownKernel { .. } => DS_ERROR_UNKNOWN_KERNEL,
            Error::AmbiguousKernel { .. } => DS_ERROR_AMBIGUOUS_KERNEL,
            Error::UnknownSymbol { .. } => DS_ERROR_UNKNOWN_SYMBOL,
            Error::SymbolType { .. } => DS_ERROR_SYMBOL_TYPE,
            Error::ArgumentCount { .. } => DS_ERROR_ARGUMENT_COUNT,
            Error::ArgumentType { .. } => DS_ERROR_ARGUMENT_TYPE,
            Error::BadGrid { .. } => DS_ERROR_BAD_GRID,
            Error::BadRow { .. } => DS_ERROR_BAD_ROW,
            Error::HeapExhausted { .. } => DS_ERROR_HEAP_EXHAUSTED,
            Error::HeapInUse { .. } => DS_ERROR_HEAP_IN_USE,
            Error::AlreadyCollected { .. } => DS_ERROR_ALREADY_COLLECTED,
            Error::ArenaFull { .. } => DS_ERROR_ARENA_FULL,
            Error::KernelBug { .. } => DS_ERROR_KERNEL_BUG,
            Error::Overrun { .. } => DS_ERROR_OVERRUN,
            Error::WrongDevice { .. } => DS_ERROR_WRONG_DEVICE,
            Error::Fault { .. } => DS_ERROR_FAULT,
            Error::Forked => DS_ERROR_FORKED,
            Error::Closed => DS_ERROR_CLOSED,
            Error::Deadlock { .. } => DS_ERROR_DEADLOCK,
            Error::NoGpu { .. } => DS_ERROR_NO_GPU,
            Error::NoNvrtc { .. } => DS_ERROR_NO_NVRTC,
            Error::NoCompiler { .. } => DS_ERROR_NO_COMPILER,
            Error::TensorDevice { .. } => DS_ERROR_TENSOR_DEVICE,
            Error::TensorType { .. } => DS_ERROR_TENSOR_TYPE,
            Error::TensorVersion { .. } => DS_ERROR_TENSOR_VERSION,
            Error::Driver { .. } => DS_ERROR_DRIVER,
        };
        Self::new(status, message_for_c(&error))
    }
}

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
    static STATUS: Cell<ds_status> = const { Cell::new(DS_OK) };
}

impl Failure {
    /// What a function of the caller's means by returning this: the thread's last failure, if that had
    /// this status.
    pub fn returned(name: &str, code: c_int) -> Self {
        let last = MESSAGE.try_with(|message| message.borrow().to_string_lossy().into_owned());
        match STATUS.get() {
            status if status as c_int == code => Self::new(status, last.unwrap_or_default()),
            _ => Self::new(DS_ERROR_INVALID, format!("`{name}` returned {code}")),
        }
    }
}

/// Runs the body of a C function.
#[inline(always)]
pub(super) fn boundary(body: impl FnOnce() -> Outcome) -> ds_status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => DS_OK,
        Ok(Err(failure)) => remember(failure),
        Err(panic) => {
            let text = panic
                .downcast_ref::<String>()
                .map(String::as_str)
                .or(panic.downcast_ref::<&str>().copied());
            remember(Failure::new(
                DS_ERROR_PANIC,
                format!("a bug in devsession: {}", text.unwrap_or("a panic")),
            ))
        }
    }
}

#[cold]
fn remember(failure: Failure) -> ds_status {
    let (status, message) = *failure.0;
    STATUS.set(status);
    // A thread that is ending may have lost its message already.
    _ = MESSAGE.try_with(|slot| {
        slot.replace(CString::new(message.replace('\0', "\\0")).unwrap_or_default())
    });
    status
}

/// The message of the calling thread's last failure, or "". It is valid until that thread's next
/// failure.
#[unsafe(no_mangle)]
pub extern "C" fn ds_last_error() -> *const c_char {
    MESSAGE.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_whose_message_only_its_thread_sees() {
        // SAFETY: the message is a C string until this thread's next failure.
        let message =
            || unsafe { std::ffi::CStr::from_ptr(ds_last_error()) }.to_str().unwrap().to_owned();
        assert_eq!(boundary(|| panic!("{}", "out of cheese")), DS_ERROR_PANIC);
        assert_eq!(message(), "a bug in devsession: out of cheese");
        assert_eq!(std::thread::spawn(message).join().unwrap(), "");
    }
}
