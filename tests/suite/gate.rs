//! A kernel that holds its stream until the test lets it go.
//!
//! Each test has a process of its own, since another test's `cuMemFree` would wait for that kernel.

use crate::support::*;
use devsession::{Check, Grid, Kernel, Pinned, Result, Session, Stream};

/// It gives up after some seconds, and says so, where a call that wrongly waited would hang.
pub const HOLD: &str = "__global__ void hold(size_t gate, const int* reads, int* writes) {
    volatile int* const flags = (int*)gate;
    const long long start = clock64();
    while (!flags[0] && clock64() - start < 20000000000) {}
    flags[1] = flags[0];
    *writes = *reads + 1;
}";

pub struct Gate {
    kernel: Kernel,
    flags: Pinned<i32>,
    pub address: usize,
}

impl Gate {
    pub fn new(session: &Session) -> Result<Self> {
        let mut flags = session.pinned::<i32>(2)?;
        let address = flags.as_mut_slice()?.as_mut_ptr() as usize;
        Ok(Self { kernel: kernel(session, HOLD, "hold")?, flags, address })
    }

    pub fn hold(
        &self,
        stream: &Stream,
        reads: impl Into<devsession::Handle<i32>>,
        writes: impl Into<devsession::Handle<i32>>,
    ) -> Result<()> {
        let args = (self.address, reads.into(), writes.into());
        unsafe { stream.launch(&self.kernel, Grid::new(1, 1), args) }
    }

    /// Lets the kernel go on, without waiting for it.
    pub fn release(&self) {
        unsafe { (self.address as *mut i32).write_volatile(1) };
    }

    pub fn open(&self, session: &Session) -> Outcome {
        self.release();
        session.synchronize()?;
        assert_eq!(self.flags.as_slice()?[1], 1, "something waited for the held stream");
        Ok(())
    }
}

pub fn with_gate(test: impl FnOnce(&Session, &Gate) -> Outcome) {
    in_child(&[], || {
        let session = Session::builder().check(Check::Off).open()?;
        test(&session, &Gate::new(&session)?)
    });
}
