//! What the pool reserves, and what its growth and its chunks cost.

use crate::race::{Clock, Outcome, Race, limit};
use crate::rig::*;
use cudarc::driver::{result as driver, sys};
use devsession::{Buffer, Session};
use std::collections::{HashMap, VecDeque};
use std::hint::black_box;
use std::io::Write;
use std::process::{Command, Stdio};

/// Each step makes a buffer, gives it a larger size, or with 0 bytes frees it. What a step adds is
/// filled with the buffer's mark, and nothing waits for the device until the end.
type Trace = Vec<(usize, usize)>;

fn mark(buffer: usize) -> u8 {
    (buffer % 251) as u8
}

pub fn run() -> Outcome {
    let rig = Rig::new(Session::cuda(0)?)?;
    let traces = [
        ("batches of changing size", batches()),
        ("16 growing buffers", growing()),
        ("10,000 mixed buffers", mixed()),
    ];
    for (name, trace) in traces {
        let ours = our_peak(&trace)?;
        let peers =
            [driver_peak(&rig, &trace)?, torch_peak(&trace, false)?, torch_peak(&trace, true)?];
        let [live, reserved, pool, plain, expandable] =
            [ours.0, ours.1, peers[0], peers[1], peers[2]].map(|bytes| bytes / MIB);
        let work = format!(
            "Peak reserved over the best peer's, {name} (MiB: live {live}, ours {reserved}, \
             cuMemAllocAsync {pool}, PyTorch {plain}, with expandable segments {expandable})"
        );
        limit(&work, reserved as f64 / pool.min(plain).min(expandable) as f64, 1.1, "×");
    }
    growth(&rig)?;
    owned(&rig.session)?;
    chunk_costs()
}

/// Each batch runs through six layers, and the results of the last eight batches are kept.
fn batches() -> Trace {
    let (mut random, mut trace, mut kept) = (fastrand::Rng::with_seed(1), vec![], VecDeque::new());
    for _ in 0..1000 {
        let (rows, mut input) = (random.usize(1000..64_000), None);
        for width in [3072, 12_288, 4096, 16_384, 2048, 1024] {
            let output = trace.len();
            trace.push((output, rows * width));
            trace.extend(input.replace(output).map(|input| (input, 0)));
            if width == 4096 {
                kept.push_back(trace.len());
                trace.push((trace.len(), rows * 256));
            }
        }
        trace.extend(input.map(|last| (last, 0)));
        if kept.len() > 8 {
            trace.extend(kept.pop_front().map(|oldest| (oldest, 0)));
        }
    }
    trace
}

fn growing() -> Trace {
    let (mut random, mut sizes) = (fastrand::Rng::with_seed(2), [0; 16]);
    let step = |_| {
        let buffer = random.usize(..sizes.len());
        sizes[buffer] += random.usize(1..4 * MIB);
        (buffer, sizes[buffer])
    };
    (0..2000).map(step).collect()
}

/// Sizes from 256 B to 32 MiB, spread evenly over their powers of two. Each is replaced ten times.
fn mixed() -> Trace {
    const LIVE: usize = 10_000;
    let (mut random, mut trace) = (fastrand::Rng::with_seed(3), vec![]);
    for step in 0..11 * LIVE {
        let buffer = if step < LIVE { step } else { random.usize(..LIVE) };
        trace.extend((step >= LIVE).then_some((buffer, 0)));
        trace.push((buffer, (8.0 + 17.0 * random.f64()).exp2() as usize));
    }
    trace
}

/// The peaks of the live and the reserved bytes.
fn our_peak(trace: &Trace) -> Outcome<(usize, usize)> {
    let (session, mut live, mut peak) = (Session::cuda(0)?, HashMap::<usize, Buffer<u8>>::new(), 0);
    for &(buffer, bytes) in trace {
        let (old, new) = match live.remove(&buffer) {
            Some(old) if bytes == 0 => {
                drop(old);
                continue;
            }
            Some(mut data) => {
                let old = data.len();
                unsafe { data.realloc(bytes) }?;
                (old, data)
            }
            None => (0, unsafe { session.alloc(bytes) }?),
        };
        session.fill(new.slice(old..)?, mark(buffer))?;
        live.insert(buffer, new);
        peak = peak.max(session.stats()?.reserved_bytes);
    }
    for (buffer, data) in live {
        check([session.get(&data, 0)?, session.get(&data, data.len() - 1)?] == [mark(buffer); 2])?;
    }
    Ok((session.stats()?.peak_bytes, peak))
}

fn driver_peak(rig: &Rig, trace: &Trace) -> Outcome<usize> {
    const PEAK: sys::CUmemPool_attribute =
        sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH;
    let (stream, mut pool, mut peak) = (rig.raw_stream(), std::ptr::null_mut(), 0u64);
    let mut live = HashMap::<usize, (u64, usize)>::new();
    unsafe {
        sys::cuDeviceGetDefaultMemPool(&mut pool, 0).result()?;
        sys::cuMemPoolSetAttribute(pool, PEAK, (&raw mut peak).cast()).result()?;
        for &(buffer, bytes) in trace {
            let (old, kept) = live.remove(&buffer).unwrap_or_default();
            if bytes > 0 {
                let new = driver::malloc_async(stream, bytes)?;
                driver::memcpy_dtod_async(new, old, kept, stream)?;
                driver::memset_d8_async(new + kept as u64, mark(buffer), bytes - kept, stream)?;
                live.insert(buffer, (new, bytes));
            }
            if kept > 0 {
                driver::free_async(old, stream)?;
            }
        }
        rig.cust.synchronize()?;
        sys::cuMemPoolGetAttribute(pool, PEAK, (&raw mut peak).cast()).result()?;
        for (buffer, (address, _)) in live {
            let mut first = [0u8];
            driver::memcpy_dtoh_sync(&mut first, address)?;
            driver::free_async(address, stream)?;
            check(first == [mark(buffer)])?;
        }
        rig.cust.synchronize()?;
        sys::cuMemPoolTrimTo(pool, 0).result()?;
    }
    Ok(peak as usize)
}

fn torch_peak(trace: &Trace, expandable: bool) -> Outcome<usize> {
    let setting = format!("expandable_segments:{}", if expandable { "True" } else { "False" });
    let mut python = Command::new("python3")
        .args(["-c", include_str!("../pytorch_trace.py")])
        .env("PYTORCH_CUDA_ALLOC_CONF", setting)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    python.stdin.take().ok_or("no pipe")?.write_all(&serde_json::to_vec(trace)?)?;
    Ok(String::from_utf8(python.wait_with_output()?.stdout)?.trim().parse()?)
}

/// Each step writes the first byte that it adds.
fn growth(Rig { cudarc, .. }: &Rig) -> Outcome {
    let is_right = |all: Vec<u8>| check((0..1024).all(|step| all[step * MIB] == mark(step)));
    let (cold, warm, peak) = (Session::cuda(0)?, Session::cuda(0)?, std::cell::Cell::new(0));
    let ours = |session: &Session, clock: &mut Clock| {
        let grown = clock.time(|| {
            let mut buffer = unsafe { session.alloc::<u8>(0) }?;
            for step in 0..1024 {
                unsafe { buffer.realloc((step + 1) * MIB) }?;
                session.fill(buffer.slice(step * MIB..=step * MIB)?, mark(step))?;
                peak.set(peak.get().max(session.stats()?.reserved_bytes));
            }
            Ok(session.synchronize().map(|()| buffer)?)
        })?;
        is_right(session.download(&grown)?)
    };
    Race::new("Grow a buffer to 1 GiB in steps of 1 MiB, from an empty pool", |clock| {
        cold.trim()?;
        ours(&cold, clock)
    })
    .beside("cudarc, with a warm pool", 20.0, |clock| {
        let grown = clock.time(|| {
            let mut buffer = cudarc.null::<u8>()?;
            for step in 0..1024 {
                let mut new = unsafe { cudarc.alloc::<u8>((step + 1) * MIB) }?;
                cudarc.memcpy_dtod(&buffer, &mut new.slice_mut(..step * MIB))?;
                cudarc.memcpy_htod(&[mark(step)], &mut new.slice_mut(step * MIB..=step * MIB))?;
                buffer = new;
            }
            Ok(cudarc.synchronize().map(|()| buffer)?)
        })?;
        is_right(cudarc.clone_dtoh(&grown)?)
    })
    .beside("devsession, with a warm pool", None, |clock| ours(&warm, clock))
    .run(3)?;
    limit("The most that is reserved meanwhile", peak.get() as f64 / GIB as f64, 3.0, " GiB");
    Ok(())
}

fn owned(session: &Session) -> Outcome {
    const REPEATS: usize = 10_000;
    let pairs = |clock: &mut Clock, pair: &dyn Fn(Buffer<u8>) -> devsession::Result<()>| {
        clock.time(|| {
            Ok((0..REPEATS).try_for_each(|_| pair(unsafe { session.alloc(black_box(MIB)) }?))?)
        })?;
        check(session.stats()?.live_buffers == 0)
    };
    Race::new("Allocate and drop an owned buffer", |clock| {
        pairs(clock, &|buffer| {
            drop(black_box(buffer));
            Ok(())
        })
    })
    .beside("`into_handle` and `free`", None, |clock| {
        pairs(clock, &|buffer| session.free(black_box(buffer.into_handle())))
    })
    .repeats(REPEATS)
    .run(21)?;
    Ok(())
}

/// What virtual memory costs, beside a session without it.
fn chunk_costs() -> Outcome {
    const BYTES: usize = 256 * MIB;
    let open = |builder: devsession::Builder| builder.cuda(0).open();
    let (ours, plain) =
        (open(Session::builder())?, open(Session::builder().virtual_memory(false))?);
    let small = open(Session::builder().budget(1000 * MIB))?;
    let race = |work: &str, run: &dyn Fn(&Session, &mut Clock) -> Outcome| {
        Race::new(work, |clock| run(&ours, clock))
            .beside("without virtual memory", None, |clock| run(&plain, clock))
            .beside("with a budget of 1000 MiB", None, |clock| run(&small, clock))
            .run(9)
    };
    race("Allocate 256 MiB from an empty pool", &|session, clock| {
        session.trim()?;
        clock.time(|| Ok(unsafe { session.alloc::<u8>(BYTES) }?)).map(drop)
    })?;
    race("Fill 256 MiB and copy it on the device", &|session, clock| {
        let (from, to) = (unsafe { session.alloc::<u8>(BYTES) }?, session.zeros::<u8>(BYTES)?);
        session.synchronize()?;
        clock.time(|| {
            Ok(session.fill(&from, 7).and(session.copy(&to, &from)).and(session.synchronize())?)
        })?;
        check(session.get(&to, BYTES - 1)? == 7)
    })?;
    Ok(())
}
