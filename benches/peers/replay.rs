//! Replays beside plain launches and hand-built graphs, and what a long wait costs.

use crate::race::{Clock, Outcome, Race, cpu_time, limit};
use crate::rig::*;
use cudarc::driver::sys;
use cust::memory::{AsyncCopyDestination, LockedBuffer};
use cust::prelude::*;
use devsession::{Element, Grid, Handle, Kernel, Session};
use std::ptr::null_mut;
use std::time::Instant;

const SOURCE: &str = "
    __global__ void step(unsigned* value, unsigned salt) { *value = *value * 3 + salt; }
    __global__ void count_down(int* flag) { --*flag; }
    __global__ void one_second() {
        const auto now = [] { unsigned long long ns; asm volatile(\"mov.u64 %0, %%globaltimer;\" : \"=l\"(ns)); return ns; };
        for (const auto start = now(); now() - start < 1000000000;) {}
    }";

/// A sample runs the pipeline this many times, and then waits.
const RUNS: usize = 10;
const ROUNDS: usize = 41;

pub fn run() -> Outcome {
    let rig = Rig::new(Session::cuda(0)?)?;
    let (ours, theirs) = (rig.session.compile(SOURCE)?, cust_module(SOURCE)?);
    let step = ours.kernel("step")?;
    chains(&rig, &step, &theirs, [1, 100], (3.5, Some(NO_SLOWER)))?;
    chains(&rig, &step, &theirs, [8, 100], (12.0, None))?;
    chains(&rig, &step, &theirs, [8, 12], (12.0, None))?;
    flag_loop(&rig, &ours.kernel("count_down")?, &theirs, 1000, Some(3.0))?;
    flag_loop(&rig, &ours.kernel("count_down")?, &theirs, 2, None)?;
    building(&rig.session, &step)?;
    waiting(&rig.session, &ours.kernel("one_second")?)
}

/// A value that is left with the session, so that no later row gets its address.
fn lasting_zero<T: Element>(session: &Session) -> devsession::Result<Handle<T>> {
    Ok(session.zeros(1)?.into_handle())
}

fn chain(
    stream: &devsession::Stream,
    step: &Kernel,
    value: Handle<u32>,
    len: usize,
) -> devsession::Result<()> {
    (0..len as u32)
        .try_for_each(|salt| unsafe { stream.launch(step, Grid::new(1, 1), (value, salt)) })
}

/// What `runs` runs of a chain make of 0.
fn expected(len: usize, runs: usize) -> u32 {
    (0..runs)
        .flat_map(|_| 0..len as u32)
        .fold(0, |value: u32, salt| value.wrapping_mul(3).wrapping_add(salt))
}

/// A branch for each value, with only the edges that it needs.
fn by_hand(function: &Function<'_>, addresses: &[u64], len: usize) -> Outcome<sys::CUgraphExec> {
    let (mut graph, mut executable) = (null_mut(), null_mut());
    unsafe {
        sys::cuGraphCreate(&mut graph, 0).result()?;
        for mut address in addresses.iter().copied() {
            let mut last = null_mut();
            for mut salt in 0..len as u32 {
                let (before, mut args) =
                    (last, [(&raw mut address).cast(), (&raw mut salt).cast()]);
                let node = sys::CUDA_KERNEL_NODE_PARAMS {
                    func: function.to_raw().cast(),
                    gridDimX: 1,
                    gridDimY: 1,
                    gridDimZ: 1,
                    blockDimX: 1,
                    blockDimY: 1,
                    blockDimZ: 1,
                    kernelParams: args.as_mut_ptr(),
                    ..std::mem::zeroed()
                };
                sys::cuGraphAddKernelNode_v2(
                    &mut last,
                    graph,
                    &before,
                    usize::from(salt > 0),
                    &node,
                )
                .result()?;
            }
        }
        sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result()?;
    }
    Ok(executable)
}

/// The targets are for cust and for the graph.
fn chains(
    rig @ Rig { session, cust, .. }: &Rig,
    step: &Kernel,
    module: &Module,
    [count, len]: [usize; 2],
    targets: (f64, Option<f64>),
) -> Outcome {
    let ours = (0..count).map(|_| lasting_zero::<u32>(session)).collect::<Result<Vec<_>, _>>()?;
    let (recording, ()) = session
        .recording(|stream| ours.iter().try_for_each(|&value| chain(stream, step, value, len)))?;
    let function = module.get_function("step")?;
    let plain = DeviceBuffer::from_slice(&vec![0u32; count])?;
    // Both graphs work on the same values, since a value's address changes a kernel's time by up to a sixth.
    let addresses = ours.iter().map(|&value| session.device_ptr(value).map(|at| at.address()));
    let graph = by_hand(&function, &addresses.collect::<Result<Vec<_>, _>>()?, len)?;
    session.synchronize()?;
    let timed = |clock: &mut Clock, run: &dyn Fn() -> Outcome, wait: &dyn Fn() -> Outcome| {
        clock.time(|| (0..RUNS).try_for_each(|_| run()).and_then(|()| wait()))
    };
    let launches = || {
        for (index, salt) in
            (0..count).flat_map(|index| (0..len as u32).map(move |salt| (index, salt)))
        {
            unsafe {
                launch!(function<<<1, 1, 0, cust>>>(plain.index(index).as_device_ptr(), salt))
            }?;
        }
        Ok(())
    };
    let wait = || Ok(cust.synchronize()?);

    Race::new(format!("A launch among {count} × {len} dependent ones, replayed"), |clock| {
        timed(clock, &|| Ok(unsafe { session.replay(&recording) }?), &|| Ok(session.synchronize()?))
    })
    .beside("cust, on one stream", targets.0, |clock| timed(clock, &launches, &wait))
    .beside("a graph built by hand", targets.1, |clock| {
        timed(
            clock,
            &|| Ok(unsafe { sys::cuGraphLaunch(graph, rig.raw_stream()) }.result()?),
            &wait,
        )
    })
    .repeats(RUNS * count * len)
    .run(ROUNDS)?;
    let ours = ours.iter().map(|&value| session.get(value, 0)).collect::<Result<Vec<_>, _>>()?;
    let right = |contenders| vec![expected(len, contenders * RUNS * (ROUNDS + 1)); count];
    check(ours == right(2) && plain.as_host_vec()? == right(1))
}

fn flag_loop(
    Rig { session, cust, .. }: &Rig,
    count_down: &Kernel,
    module: &Module,
    count: usize,
    target: Option<f64>,
) -> Outcome {
    let (ours, mut theirs) = (lasting_zero::<i32>(session)?, DeviceBuffer::from_slice(&[0])?);
    let (round, ()) = session
        .recording(|stream| unsafe { stream.launch(count_down, Grid::new(1, 1), (ours,)) })?;
    let (function, mut flag) = (module.get_function("count_down")?, LockedBuffer::new(&0, 1)?);
    Race::new(format!("Launch, test a flag, repeat: a round of {count}"), |clock| {
        session.set(ours, 0, count as i32).and(session.synchronize())?;
        let rounds =
            clock.time(|| Ok(unsafe { session.replay_while(&round, ours, 2 * count) }?))?;
        check(rounds == count && session.get(ours, 0)? == 0)
    })
    .beside("cust, with a pinned flag", target, |clock| {
        theirs.copy_from(&[count as i32])?;
        let mut rounds = 0;
        clock.time(|| {
            while rounds == 0 || flag[0] != 0 {
                unsafe {
                    launch!(function<<<1, 1, 0, cust>>>(theirs.as_device_ptr()))?;
                    theirs.async_copy_to(&mut flag, cust)?;
                }
                cust.synchronize()?;
                rounds += 1;
            }
            Ok(())
        })?;
        check(rounds == count)
    })
    .repeats(count)
    .run(21)
    .map(drop)
}

fn building(session: &Session, step: &Kernel) -> Outcome {
    let mut times = vec![];
    for _ in 0..21 {
        let (value, start) = (session.zeros::<u32>(1)?, Instant::now());
        let (recording, ()) =
            session.recording(|stream| chain(stream, step, value.handle(), 100))?;
        unsafe { session.replay(&recording) }?;
        times.push(start.elapsed());
        check(session.get(&value, 0)? == expected(100, 1))?;
    }
    times.sort();
    limit(
        "Recording 100 launches, building them and queueing the first replay",
        times[10].as_secs_f64() * 1e3,
        2.0,
        " ms",
    );
    Ok(())
}

fn waiting(session: &Session, one_second: &Kernel) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    let waits: [(&str, &dyn Fn() -> devsession::Result<()>); 2] = [
        ("A future that waits a second, whole process", &|| runtime.block_on(session.done())),
        ("A second's sleeping wait, whole process", &|| session.done().wait()),
    ];
    for (work, wait) in waits {
        unsafe { session.launch(one_second, Grid::new(1, 1), ()) }?;
        let (cpu, start) = (cpu_time(), Instant::now());
        wait()?;
        let (cpu, wall) = ((cpu_time() - cpu).as_secs_f64(), start.elapsed().as_secs_f64());
        check(session.is_done()? && wall > 0.99)?;
        limit(work, 100.0 * cpu / wall, 2.0, "% of a core");
    }
    Ok(())
}
