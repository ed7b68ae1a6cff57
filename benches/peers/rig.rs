//! The libraries under test, on one context, and the data that they move.

use crate::race::Outcome;
use cudarc::driver::{CudaContext, CudaStream};
use cudarc::nvrtc::Ptx;
use cust::prelude::*;
use devsession::Session;
use std::sync::Arc;

pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;
/// At most 5% more time.
pub const NO_SLOWER: f64 = 1.0 / 1.05;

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

/// Makes the copies after which a session has all of its staging memory.
pub fn warm_up(session: &Session, values: &[i32]) -> Outcome {
    let large = session.upload(&values[..64 * MIB])?;
    check(session.download(&large)? == values[..64 * MIB])?;
    let small = &values[..MIB / 16];
    (0..200).try_for_each(|_| Ok(session.write(large.slice(..small.len())?, small)?))
}

/// Limits this thread, and those that it starts.
pub fn keep_to_two_cores() -> Outcome {
    unsafe {
        let (mut allowed, mut two) = (std::mem::zeroed::<libc::cpu_set_t>(), std::mem::zeroed());
        libc::sched_getaffinity(0, size_of_val(&allowed), &mut allowed);
        let cores = (0..libc::CPU_SETSIZE as usize).filter(|&core| libc::CPU_ISSET(core, &allowed));
        cores.take(2).for_each(|core| libc::CPU_SET(core, &mut two));
        check(libc::sched_setaffinity(0, size_of_val(&two), &two) == 0)
    }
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
