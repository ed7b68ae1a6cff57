//! The devices, and the primary context that sessions share with the runtime API and PyTorch.

use super::api::CUcontext;
use super::api::{self, call};
use crate::types::fork::{Process, is_forked_without_exec};
use crate::{Device, Error, Result};
use std::ffi::{CStr, c_int};
use std::ptr::null_mut;
use std::sync::OnceLock;

const MULTIPROCESSORS: c_int = 16;

static FIRST_USE: OnceLock<Process> = OnceLock::new();

/// Whether this process, and not one that it was forked from, has begun to use the driver.
pub(super) fn has_started() -> bool {
    FIRST_USE.get().is_some_and(|process| !process.has_forked())
}

fn no_gpu(reason: impl ToString) -> Error {
    Error::NoGpu { reason: reason.to_string() }
}

/// The GPUs that the driver sees, in the order that [`Session::cuda`](crate::Session::cuda) numbers them.
/// The first call blocks while the driver starts.
pub fn devices() -> Result<Vec<Device>> {
    FIRST_USE.get_or_init(Process::current).check()?;
    api::load().map_err(no_gpu)?;
    // SAFETY: it has no precondition.
    unsafe { call!(cuInit(0)) }.map_err(|error| match error {
        // This is the driver's answer in a child whose parent had started it.
        Error::Driver { code: api::NOT_INITIALIZED, .. } if is_forked_without_exec() => {
            Error::Forked
        }
        other => no_gpu(other),
    })?;
    let describe = |ordinal: c_int| {
        let (mut name, mut memory) = ([0; 256], 0);
        // SAFETY: the outputs are locals, and the name has more room than it is said to.
        unsafe {
            call!(cuDeviceGetName(name.as_mut_ptr(), 255, ordinal))?;
            call!(cuDeviceTotalMem_v2(&mut memory, ordinal))?;
        }
        let name =
            CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        Ok(Device {
            ordinal: Some(ordinal as usize),
            name,
            memory,
            processors: attribute(ordinal as usize, MULTIPROCESSORS)?,
        })
    };
    let mut count = 0;
    // SAFETY: the output is a local.
    unsafe { call!(cuDeviceGetCount(&mut count)) }.map_err(no_gpu)?;
    (0..count).map(describe).collect()
}

pub(super) fn attribute(ordinal: usize, attribute: c_int) -> Result<usize> {
    let mut value = 0;
    // SAFETY: the output is a local.
    unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, ordinal as c_int)) }?;
    Ok(value as usize)
}

/// A device's primary context. It is never released, because the last release would reset it under
/// whoever else uses it.
#[derive(Clone, Copy)]
pub(super) struct Context {
    raw: usize,
    /// Changes when other code resets the device, which the handle does not.
    id: u64,
}

impl Context {
    /// Retains it anew each time, which starts it again after a reset.
    pub fn primary(ordinal: usize) -> Result<Self> {
        let mut context = null_mut();
        // SAFETY: the output is a local.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, ordinal as c_int)) }?;
        Self::at(context)
    }

    /// The thread's own, which must outlive its uses unless it is a primary one.
    #[cfg(feature = "run")]
    pub fn current() -> Result<Self> {
        let mut context = null_mut();
        // SAFETY: the output is a local.
        unsafe { call!(cuCtxGetCurrent(&mut context)) }?;
        Self::at(context)
    }

    fn at(context: CUcontext) -> Result<Self> {
        let mut id = 0;
        // SAFETY: the output is a local, and the driver has just given the context.
        unsafe { call!(cuCtxGetId(context, &mut id)) }?;
        Ok(Self { raw: context as usize, id })
    }

    pub fn raw(self) -> CUcontext {
        self.raw as CUcontext
    }

    /// Fails after a reset, since the driver crashes on a stream or a kernel from before it.
    #[inline]
    pub fn check(self) -> Result<()> {
        let mut id = 0;
        // SAFETY: the output is a local, and the context is never released.
        match unsafe { api::cuCtxGetId(self.raw(), &mut id) } {
            0 if id == self.id => Ok(()),
            0 | api::CONTEXT_DESTROYED => Err(Error::device_reset()),
            code => api::check("cuCtxGetId", code),
        }
    }

    /// Makes it current until the guard is dropped.
    #[inline]
    pub fn make_current(self) -> Result<Current> {
        self.check()?;
        let mut current = null_mut();
        // SAFETY: the output is a local, and the context is never released.
        unsafe {
            call!(cuCtxGetCurrent(&mut current))?;
            if current != self.raw() {
                call!(cuCtxPushCurrent_v2(self.raw()))?;
            }
        }
        Ok(Current { pushed: current != self.raw() })
    }

    /// Prepares the thread for our own calls, until the guard is dropped.
    ///
    /// While any thread captures a graph in the usual mode, the driver refuses waits and allocations
    /// on every other, and spoils the capture. It allows them on a thread whose mode is relaxed.
    #[inline]
    pub fn enter(self) -> Result<Entered> {
        let (current, mut mode) = (self.make_current()?, api::RELAXED_CAPTURE);
        // SAFETY: the mode is a local.
        unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        Ok(Entered { mode, _current: current })
    }
}

pub(super) struct Current {
    pushed: bool,
}

impl Drop for Current {
    #[inline]
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: it undoes this guard's own push, so it can't fail.
            unsafe { api::cuCtxPopCurrent_v2(&mut null_mut()) };
        }
    }
}

pub(super) struct Entered {
    /// The thread's own capture mode.
    mode: c_int,
    _current: Current,
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the driver gave this mode, so it takes it back.
        unsafe { api::cuThreadExchangeStreamCaptureMode(&mut self.mode) };
    }
}
