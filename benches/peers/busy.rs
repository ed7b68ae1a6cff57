//! Pageable copies while a thread computes on every core. Each is waited for.

use crate::race::{Clock, Outcome, Race};
use crate::rig::*;
use cudarc::driver::result as driver;
use cust::prelude::*;
use devsession::Session;
use std::cell::RefCell;
use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering};

/// At most 15% more time.
const TARGET: f64 = 1.0 / 1.15;

pub fn on_all_cores() -> Outcome {
    sweep("every core busy")
}

pub fn on_two_cores() -> Outcome {
    keep_to_two_cores()?;
    sweep("2 busy cores")
}

fn sweep(note: &str) -> Outcome {
    let (rig, values) = (Rig::new(Session::cuda(0)?)?, random_ints(GIB));
    let (mut host, stop) = (vec![1; values.len()], AtomicBool::new(false));
    warm_up(&rig.session, &values)?;
    let cores = std::thread::available_parallelism()?.get();
    std::thread::scope(|scope| {
        for _ in 0..cores {
            scope.spawn(|| {
                let mut value = 1u64;
                while !stop.load(Ordering::Relaxed) {
                    value = black_box(value.wrapping_mul(3));
                }
            });
        }
        let lens = [2, 12, 16, 18, 20, 22, 24, 26, 28, 30].map(|power| (1 << power) / 4);
        let outcome =
            lens.into_iter().try_for_each(|len| race(&rig, &values[..len], &mut host[..len], note));
        stop.store(true, Ordering::Relaxed);
        outcome
    })
}

/// The downloads check what the uploads wrote.
fn race(rig: &Rig, values: &[i32], host: &mut [i32], note: &str) -> Outcome {
    let (session, bytes, host) = (&rig.session, size_of_val(values), RefCell::new(host));
    let ours = session.zeros::<i32>(values.len())?;
    let theirs = RefCell::new(unsafe { DeviceBuffer::<i32>::uninitialized(values.len()) }?);
    // A sample spans several of the scheduler's time slices.
    let (repeats, rounds) = ((64 * MIB / bytes).clamp(1, 800), (2 * GIB / bytes).clamp(2, 12));
    let repeat = |clock: &mut Clock, copy: &dyn Fn() -> Outcome| {
        clock.time(|| (0..repeats).try_for_each(|_| copy()))
    };
    let fill = |clock: &mut Clock, copy: &dyn Fn(&mut [i32]) -> Outcome| {
        host.borrow_mut().iter_mut().step_by(1024).for_each(|value| *value = !*value);
        repeat(clock, &|| copy(&mut host.borrow_mut()))?;
        check(*host.borrow() == values)
    };
    let work = |way| format!("Mean {way}, {}, {note}", size_name(bytes));

    Race::new(work("upload and wait"), |clock| {
        repeat(clock, &|| Ok(session.write(&ours, values).and_then(|()| session.synchronize())?))
    })
    .beside("cust", TARGET, |clock| {
        repeat(clock, &|| {
            theirs.borrow_mut().copy_from(values)?;
            Ok(driver::ctx::synchronize()?)
        })
    })
    .bytes(bytes)
    .repeats(repeats)
    .by_mean()
    .run(rounds)?;

    Race::new(work("download"), |clock| {
        fill(clock, &|host| Ok(session.download_into(&ours, host)?))
    })
    .beside("cust", TARGET, |clock| fill(clock, &|host| Ok(theirs.borrow().copy_to(host)?)))
    .bytes(bytes)
    .repeats(repeats)
    .by_mean()
    .run(rounds)
    .map(drop)
}
