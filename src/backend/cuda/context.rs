//! The devices, and the primary context that sessions share with the runtime API and PyTorch.

use super::api::{self, call};
use crate::types::fork::Process;
use crate::{Device, Error, Result};
use cust::sys::CUcontext;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::OnceLock;

const MULTIPROCESSORS: c_int = 16;

fn no_gpu(reason: impl ToString) -> Error {
    Error::NoGpu { reason: reason.to_string() }
}

pub(crate) fn devices() -> Result<Vec<Device>> {
    static FIRST_USE: OnceLock<Process> = OnceLock::new();
    FIRST_USE.get_or_init(Process::current).check()?;
    // SAFETY: it has no precondition.
    unsafe { call!(cuInit(0)) }.map_err(no_gpu)?;
    let describe = |ordinal: u32| {
        let device = cust::device::Device::get_device(ordinal).map_err(no_gpu)?;
        Ok(Device {
            ordinal: Some(ordinal as usize),
            name: device.name().map_err(no_gpu)?,
            memory: device.total_memory().map_err(no_gpu)?,
            processors: attribute(ordinal as usize, MULTIPROCESSORS)?,
        })
    };
    (0..cust::device::Device::num_devices().map_err(no_gpu)?).map(describe).collect()
}

pub(super) fn attribute(ordinal: usize, attribute: c_int) -> Result<usize> {
    let mut value = 0;
    // SAFETY: the output is a local.
    unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, ordinal as c_int)) }?;
    Ok(value as usize)
}

/// A device's primary context. It is retained once and never released, because the last release
/// would reset it under whoever else uses it.
#[derive(Clone, Copy)]
pub(super) struct Context(usize);

impl Context {
    pub fn primary(ordinal: usize) -> Result<Self> {
        static RETAINED: Mutex<BTreeMap<usize, Context>> = Mutex::new(BTreeMap::new());
        let mut retained = RETAINED.lock();
        if let Some(&context) = retained.get(&ordinal) {
            return Ok(context);
        }
        let mut context = null_mut();
        // SAFETY: the output is a local.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, ordinal as c_int)) }?;
        Ok(*retained.entry(ordinal).or_insert(Self(context as usize)))
    }

    pub fn raw(self) -> CUcontext {
        self.0 as CUcontext
    }

    /// Makes it current until the guard is dropped.
    #[inline]
    pub fn enter(self) -> Result<Entered> {
        let mut current = null_mut();
        // SAFETY: the output is a local, and the context is never released.
        unsafe {
            call!(cuCtxGetCurrent(&mut current))?;
            if current != self.raw() {
                call!(cuCtxPushCurrent_v2(self.raw()))?;
            }
        }
        Ok(Entered { pushed: current != self.raw() })
    }
}

pub(super) struct Entered {
    pushed: bool,
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: it undoes this guard's own push, so it can't fail.
            unsafe { api::cuCtxPopCurrent_v2(&mut null_mut()) };
        }
    }
}
