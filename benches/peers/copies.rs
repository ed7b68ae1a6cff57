//! Copies between the host and the device.

use crate::race::{Clock, Outcome, Race, limit};
use crate::rig::*;
use cudarc::driver::result as driver;
use cust::memory::LockedBuffer;
use cust::prelude::*;
use devsession::Session;

pub fn on_all_cores() -> Outcome {
    sweep("")
}

pub fn on_two_cores() -> Outcome {
    keep_to_two_cores()?;
    sweep(", on 2 cores")
}

fn sweep(note: &str) -> Outcome {
    let rig = Rig::new(Session::cuda(0)?)?;
    let values = random_ints(GIB);
    warm_up(&rig.session, &values)?;
    for power in [2, 8, 12, 14, 16, 17, 18, 19, 20, 21, 22, 24, 26, 28, 30] {
        pageable(&rig, &values[..(1 << power) / 4], note)?;
        if note.is_empty() && [2, 12, 16, 20, 24, 28].contains(&power) {
            pinned(&rig, &values[..(1 << power) / 4])?;
        }
    }
    Ok(())
}

fn repeats_and_rounds(bytes: usize) -> (usize, usize) {
    ((8 * MIB / bytes).clamp(1, 100), (2 * GIB / bytes).clamp(3, 15))
}

/// Does `copy` again and again, then `wait`.
fn copying(
    clock: &mut Clock,
    bytes: usize,
    mut copy: impl FnMut() -> Outcome,
    wait: impl FnOnce() -> Outcome,
) -> Outcome {
    clock.time(|| (0..repeats_and_rounds(bytes).0).try_for_each(|_| copy()).and_then(|()| wait()))
}

/// Has `copy` fill memory that was touched before, and checks it.
fn filling(
    clock: &mut Clock,
    host: &mut [i32],
    values: &[i32],
    mut copy: impl FnMut(&mut [i32]) -> Outcome,
) -> Outcome {
    host.iter_mut().step_by(1024).for_each(|value| *value = !*value);
    copying(clock, size_of_val(values), || copy(host), || Ok(()))?;
    check(host == values)
}

/// The downloads check what the uploads wrote.
fn pageable(rig: &Rig, values: &[i32], note: &str) -> Outcome {
    let (Rig { session, cudarc, .. }, bytes, len) = (rig, size_of_val(values), values.len());
    let (ours, mut theirs) =
        (session.zeros::<i32>(len)?, unsafe { DeviceBuffer::<i32>::uninitialized(len) }?);
    let (mut arcs, (repeats, rounds)) =
        (cudarc.alloc_zeros::<i32>(len)?, repeats_and_rounds(bytes));
    let all_cores = note.is_empty();
    let [up, down] = match bytes / MIB {
        16 if all_cores => [2.0, 2.0],
        256 if all_cores => [5.0, 3.0],
        _ => [NO_SLOWER; 2],
    };
    let idle = || Ok(driver::ctx::synchronize()?);

    let mut race = Race::new(format!("Pageable upload, {}{note}", size_name(bytes)), |clock| {
        copying(clock, bytes, || Ok(session.write(&ours, values)?), || Ok(session.synchronize()?))
    });
    race = race
        .beside("cust", up, |clock| copying(clock, bytes, || Ok(theirs.copy_from(values)?), idle));
    if all_cores {
        race = race.beside("cudarc", None, |clock| {
            copying(clock, bytes, || Ok(cudarc.memcpy_htod(values, &mut arcs)?), idle)
        });
    }
    race.bytes(bytes).repeats(repeats).run(rounds)?;

    // Above, uploads may overlap. Here each is waited for.
    if bytes <= MIB {
        let write = || Ok(session.write(&ours, values).and_then(|()| session.synchronize())?);
        Race::new(format!("Pageable upload and wait, {}{note}", size_name(bytes)), |clock| {
            copying(clock, bytes, write, || Ok(()))
        })
        .beside("cust", NO_SLOWER, |clock| {
            copying(clock, bytes, || theirs.copy_from(values).map(|()| idle())?, || Ok(()))
        })
        .bytes(bytes)
        .repeats(repeats)
        .run(rounds)?;
    }

    let host = std::cell::RefCell::new(vec![1; len]);
    let mut race = Race::new(format!("Pageable download, {}{note}", size_name(bytes)), |clock| {
        filling(clock, &mut host.borrow_mut(), values, |host| {
            Ok(session.download_into(&ours, host)?)
        })
    });
    race = race.beside("cust", down, |clock| {
        filling(clock, &mut host.borrow_mut(), values, |host| Ok(theirs.copy_to(host)?))
    });
    if all_cores {
        race = race.beside("cudarc", None, |clock| {
            filling(clock, &mut host.borrow_mut(), values, |host| {
                Ok(cudarc.memcpy_dtoh(&arcs, host)?)
            })
        });
    }
    race.bytes(bytes).repeats(repeats).run(rounds)?;
    Ok(())
}

/// Each copy is waited for.
fn pinned(rig: &Rig, values: &[i32]) -> Outcome {
    let (Rig { session, cust, .. }, bytes, len) = (rig, size_of_val(values), values.len());
    let (ours, theirs) =
        (session.zeros::<i32>(len)?, unsafe { DeviceBuffer::<i32>::uninitialized(len) }?);
    let (mut pinned, mut locked) = (session.pinned::<i32>(len)?, LockedBuffer::from_slice(values)?);
    pinned.as_mut_slice()?.copy_from_slice(values);
    let (address, stream, (repeats, rounds)) =
        (theirs.as_device_ptr().as_raw(), rig.raw_stream(), repeats_and_rounds(bytes));

    let upload = || Ok(session.write(&ours, &pinned).and_then(|()| session.synchronize())?);
    let bare = || {
        Ok(unsafe { driver::memcpy_htod_async(address, &locked, stream) }
            .map(|()| cust.synchronize())??)
    };
    Race::new(format!("Pinned upload, {}", size_name(bytes)), |clock| {
        copying(clock, bytes, upload, || Ok(()))
    })
    .beside("driver", 0.97, |clock| copying(clock, bytes, bare, || Ok(())))
    .bytes(bytes)
    .repeats(repeats)
    .run(2 * rounds)?;

    let bare = |host: &mut [i32]| {
        Ok(unsafe { driver::memcpy_dtoh_async(host, address, stream) }
            .map(|()| cust.synchronize())??)
    };
    Race::new(format!("Pinned download, {}", size_name(bytes)), |clock| {
        pinned.as_mut_slice()?.iter_mut().step_by(1024).for_each(|value| *value = !*value);
        copying(
            clock,
            bytes,
            || {
                Ok(session
                    .download_into(&ours, &mut pinned)
                    .and_then(|()| session.synchronize())?)
            },
            || Ok(()),
        )?;
        check(pinned.as_slice()? == values)
    })
    .beside("driver", 0.97, |clock| filling(clock, &mut locked, values, bare))
    .bytes(bytes)
    .repeats(repeats)
    .run(2 * rounds)?;
    Ok(())
}

/// The work that page faults bound.
pub fn large() -> Outcome {
    let Rig { session, cudarc, .. } = &Rig::new(Session::cuda(0)?)?;
    let values = random_ints(GIB);
    let (ours, theirs, arcs) =
        (session.upload(&values)?, DeviceBuffer::from_slice(&values)?, cudarc.clone_htod(&values)?);
    Race::new("Download into a new Vec, 1 GiB", |clock| {
        check(clock.time(|| Ok(session.download(&ours)?))? == values)
    })
    .beside("cust", 8.0, |clock| check(clock.time(|| Ok(theirs.as_host_vec()?))? == values))
    .beside("cudarc", None, |clock| check(clock.time(|| Ok(cudarc.clone_dtoh(&arcs)?))? == values))
    .bytes(GIB)
    .run(3)?;
    limit(
        "Staging memory after copies of 1 GiB",
        (session.stats()?.staging_bytes / MIB) as f64,
        64.0,
        " MiB",
    );

    Race::new("Pinning 1 GiB the first time", |clock| {
        session.trim()?;
        check(clock.time(|| Ok(session.pinned::<u8>(GIB)?))?.len() == GIB)
    })
    .beside("cuMemHostAlloc", 5.0, |clock| {
        check(clock.time(|| Ok(unsafe { LockedBuffer::<u8>::uninitialized(GIB) }?))?.len() == GIB)
    })
    .run(3)?;
    session.trim()?;
    let _odd = session.pinned::<u8>(GIB + 1)?;
    limit(
        "Pinned for a request of 1 GiB and a byte",
        (session.stats()?.pinned_bytes / MIB) as f64,
        1026.0,
        " MiB",
    );
    Ok(())
}
