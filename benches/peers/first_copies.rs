//! The first pageable copies of a new session, beside a driver that has long been warm.

use crate::race::{Outcome, Race};
use crate::rig::*;
use cudarc::driver::result as driver;
use cust::prelude::*;
use devsession::Session;
use std::cell::RefCell;

/// Sizes, and how many pairs of copies are timed. The middle counts end about where the session pins
/// its staging memory, which is the worst place.
const RUNS: [(usize, &[usize]); 6] = [
    (4 << 10, &[1, 256, 320, 1024]),
    (MIB, &[1, 32, 38, 128]),
    (4 * MIB, &[1, 8, 10, 16, 32]),
    (16 * MIB, &[1, 2, 3, 4, 8]),
    (32 * MIB, &[1]),
    (256 * MIB, &[1]),
];

pub fn run() -> Outcome {
    let (_rig, values) = (Rig::new(Session::cuda(0)?)?, random_ints(256 * MIB));
    for (bytes, counts) in RUNS {
        counts.iter().try_for_each(|&pairs| race(&values[..bytes / 4], pairs))?;
    }
    Ok(())
}

fn race(values: &[i32], pairs: usize) -> Outcome {
    let (bytes, host) = (size_of_val(values), RefCell::new(vec![1; values.len()]));
    let mut theirs = DeviceBuffer::from_slice(&host.borrow())?;
    let work = format!("A session's first {pairs} × up and down, {}", size_name(bytes));
    Race::new(work, |clock| {
        let (session, host) = (Session::cuda(0)?, &mut *host.borrow_mut());
        let ours = session.zeros::<i32>(values.len())?;
        session.synchronize()?;
        host.fill(1);
        clock.time(|| {
            (0..pairs).try_for_each(|_| {
                session.write(&ours, values)?;
                Ok(session.download_into(&ours, &mut *host)?)
            })
        })?;
        check(host == values)
    })
    .beside("cust", NO_SLOWER, |clock| {
        let host = &mut *host.borrow_mut();
        driver::ctx::synchronize()?;
        host.fill(1);
        clock.time(|| {
            (0..pairs).try_for_each(|_| {
                theirs.copy_from(values)?;
                Ok(theirs.copy_to(&mut *host)?)
            })
        })?;
        check(host == values)
    })
    .bytes(2 * bytes)
    .repeats(pairs)
    .run(5)
    .map(drop)
}
