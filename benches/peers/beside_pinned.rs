//! Pageable copies as a share of the link's own speed. Each is waited for.

use crate::race::{Clock, Outcome, Race, cpu_time, limit};
use crate::rig::*;
use cudarc::driver::result as driver;
use cust::memory::LockedBuffer;
use cust::prelude::*;
use devsession::Session;
use std::sync::Barrier;
use std::time::{Duration, Instant};

/// Sizes in MiB, each with its targets up and down.
const SHARES: [(usize, [f64; 2]); 3] = [(1, [0.65, 0.5]), (4, [0.8, 0.7]), (16, [0.9, 0.85])];
const LARGE_SHARE: f64 = 0.9;

pub fn run() -> Outcome {
    let rig = Rig::new(Session::cuda(0)?)?;
    let (values, mut host) = (random_ints(GIB), vec![1; GIB / 4]);
    warm_up(&rig.session, &values)?;
    for (mib, targets) in SHARES {
        let len = mib * MIB / 4;
        race(&rig, &values[..len], &mut host[..len], len, targets.map(Some), "")?;
        race(&rig, &values, &mut host, len, targets.map(Some), ", not in the cache")?;
    }
    for len in [256 * MIB / 4, GIB / 4] {
        let (values, host) = (&values[..len], &mut host[..len]);
        let memcpy = best_memcpy(values, host)?;
        let times = race(&rig, values, host, len, [None; 2], "")?;
        for (way, [ours, pinned]) in ["upload", "download"].into_iter().zip(times) {
            let work = format!(
                "The {way} of {}, over the slower of pinned and the best memcpy ({:.1} GB/s)",
                size_name(4 * len),
                4e-9 * len as f64 / memcpy
            );
            limit(&work, ours / pinned.max(memcpy), 1.0 / LARGE_SHARE, "×");
        }
    }
    afterwards(&rig.session)
}

/// What the session keeps and uses once the copies are over.
fn afterwards(session: &Session) -> Outcome {
    let staging = session.stats()?.staging_bytes as f64 / MIB as f64;
    limit("Staging memory after those copies", staging, 64.0, "MiB");
    let before = cpu_time();
    std::thread::sleep(Duration::from_secs(1));
    let used = 1e3 * (cpu_time() - before).as_secs_f64();
    limit("The process's CPU time in the idle second after them", used, 10.0, "ms");
    Ok(())
}

/// Copies `len` values at a time, each time the next ones. Returns our time and the driver's, up and
/// down.
fn race(
    rig: &Rig,
    values: &[i32],
    host: &mut [i32],
    len: usize,
    [up, down]: [Option<f64>; 2],
    note: &str,
) -> Outcome<[[f64; 2]; 2]> {
    let (Rig { session, cust, .. }, bytes) = (rig, 4 * len);
    let (repeats, rounds) = ((64 * MIB / bytes).max(1), 7);
    let ours = session.zeros::<i32>(values.len())?;
    let theirs = unsafe { DeviceBuffer::<i32>::uninitialized(len) }?;
    let (address, stream) = (theirs.as_device_ptr().as_raw(), rig.raw_stream());
    let mut locked = LockedBuffer::from_slice(&values[..len])?;
    let parts = || (0..values.len()).step_by(len).map(|start| start..start + len).cycle();
    let repeat = |clock: &mut Clock, copy: &mut dyn FnMut() -> Outcome| {
        clock.time(|| (0..repeats).try_for_each(|_| copy()))
    };

    let mut next = parts();
    let work = format!("Pageable upload and wait, {}{note}", size_name(bytes));
    let ups = Race::new(work, |clock| {
        repeat(clock, &mut || {
            let part = next.next().ok_or("no part")?;
            session.write(ours.slice(part.clone())?, &values[part])?;
            Ok(session.synchronize()?)
        })
    })
    .beside("driver, pinned", up, |clock| {
        repeat(clock, &mut || {
            unsafe { driver::memcpy_htod_async(address, &locked, stream) }?;
            Ok(cust.synchronize()?)
        })
    })
    .bytes(bytes)
    .repeats(repeats)
    .run(rounds)?;

    // The downloads go over the same parts as the uploads, and so check them.
    let (mut next, reached) = (parts(), values.len().min((rounds + 1) * repeats * len));
    host.fill(1);
    locked.fill(1);
    let downs = Race::new(format!("Pageable download, {}{note}", size_name(bytes)), |clock| {
        repeat(clock, &mut || {
            let part = next.next().ok_or("no part")?;
            Ok(session.download_into(ours.slice(part.clone())?, &mut host[part])?)
        })
    })
    .beside("driver, pinned", down, |clock| {
        repeat(clock, &mut || {
            unsafe { driver::memcpy_dtoh_async(&mut locked, address, stream) }?;
            Ok(cust.synchronize()?)
        })
    })
    .bytes(bytes)
    .repeats(repeats)
    .run(rounds)?;
    check(host[..reached] == values[..reached] && *locked == values[..len])?;
    Ok([ups, downs].map(|times| [times[0], times[1]]))
}

/// The least median time, over numbers of threads and with stores through the cache or around it.
fn best_memcpy(from: &[i32], to: &mut [i32]) -> Outcome<f64> {
    let (cores, mut best) = (std::thread::available_parallelism()?.get(), f64::MAX);
    for threads in [cores.div_ceil(2), (3 * cores).div_ceil(4), cores] {
        for copy in [<[i32]>::copy_from_slice, streaming] {
            let mut times = [0; 3].map(|_| parallel(from, to, threads, copy));
            times.sort_by(f64::total_cmp);
            best = best.min(times[1]);
        }
    }
    check(from == to).map(|()| best)
}

/// The time from when all threads have started.
fn parallel(from: &[i32], to: &mut [i32], threads: usize, copy: fn(&mut [i32], &[i32])) -> f64 {
    let share = from.len().div_ceil(threads);
    let started = &Barrier::new(from.len().div_ceil(share));
    let spans: Vec<_> = std::thread::scope(|scope| {
        let work = |(to, from)| {
            scope.spawn(move || {
                started.wait();
                let start = Instant::now();
                copy(to, from);
                (start, Instant::now())
            })
        };
        let threads: Vec<_> = to.chunks_mut(share).zip(from.chunks(share)).map(work).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let (first, last) =
        spans.iter().fold(spans[0], |all, one| (all.0.min(one.0), all.1.max(one.1)));
    (last - first).as_secs_f64()
}

fn streaming(to: &mut [i32], from: &[i32]) {
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::*;
        let (head, body, tail) = to.align_to_mut::<__m128i>();
        head.copy_from_slice(&from[..head.len()]);
        for (to, from) in body.iter_mut().zip(from[head.len()..].chunks_exact(4)) {
            _mm_stream_si128(to, _mm_loadu_si128(from.as_ptr().cast()));
        }
        _mm_sfence();
        tail.copy_from_slice(&from[from.len() - tail.len()..]);
    }
    #[cfg(not(target_arch = "x86_64"))]
    to.copy_from_slice(from);
}
