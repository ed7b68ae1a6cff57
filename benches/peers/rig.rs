//! The libraries under test, on one context, and the data that they move.

use crate::race::Outcome;
use cudarc::driver::{CudaContext, CudaStream};
use cudarc::nvrtc::Ptx;
use cust::prelude::*;
use devsession::Session;
use std::sync::Arc;

pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

pub struct Rig {
    pub session: Session,
    pub cust: Stream,
    /// cudarc's default stream, on which it tracks no events.
    pub cudarc: Arc<CudaStream>,
    _context: Context,
}

impl Rig {
    pub fn new(session: Session) -> Outcome<Self> {
        let context = Context::new(Device::get_device(0)?)?;
        let (cust, cudarc) =
            (Stream::new(StreamFlags::NON_BLOCKING, None)?, CudaContext::new(0)?.default_stream());
        // The driver's pool is at its best when it keeps what it is given back.
        unsafe {
            use cudarc::driver::sys::*;
            let (mut pool, mut all) = (std::ptr::null_mut(), u64::MAX);
            cuDeviceGetDefaultMemPool(&mut pool, 0).result()?;
            cuMemPoolSetAttribute(
                pool,
                CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
                (&raw mut all).cast(),
            )
            .result()?;
        }
        Ok(Self { session, cust, cudarc, _context: context })
    }

    /// The bare driver's name for cust's stream.
    pub fn raw_stream(&self) -> cudarc::driver::sys::CUstream {
        self.cust.as_inner().cast()
    }
}

/// The same source for the peers, which need unmangled names.
pub fn ptx(source: &str) -> Outcome<Ptx> {
    Ok(cudarc::nvrtc::compile_ptx(source.replace("__global__", "extern \"C\" __global__"))?)
}

pub fn cust_module(source: &str) -> Outcome<Module> {
    Ok(Module::from_ptx(ptx(source)?.to_src(), &[])?)
}

pub fn random_ints(bytes: usize) -> Vec<i32> {
    let mut random = fastrand::Rng::with_seed(bytes as u64);
    (0..bytes / 4).map(|_| random.i32(..)).collect()
}

pub fn size_name(bytes: usize) -> String {
    let step = bytes.ilog2() as usize / 10;
    format!("{} {}", bytes >> (10 * step), ["B", "KiB", "MiB", "GiB"][step])
}

pub fn check(right: bool) -> Outcome {
    if right {
        Ok(())
    } else {
        Err(format!("a wrong result at {}", std::backtrace::Backtrace::force_capture()).into())
    }
}
