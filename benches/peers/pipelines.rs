//! Copies and kernels together.

use crate::race::{Clock, Outcome, Race};
use crate::rig::*;
use cudarc::driver::{LaunchConfig, PushKernelArg, result as driver, sys};
use cust::memory::LockedBuffer;
use cust::prelude::*;
use devsession::{Grid, Session};
use std::cell::RefCell;
use std::time::Instant;

const WRAPPERS: &str = include_str!("../../kernels/wrappers.cu");
const SLOW: &str = "__global__ void slow_add5(int* values, size_t len, long long cycles) {
    const long long start = clock64();
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < len; i += gridDim.x * blockDim.x) values[i] += 5u;
    while (clock64() - start < cycles) {}
}";

pub fn run() -> Outcome {
    let rig = Rig::new(Session::cuda(0)?)?;
    main_job(&rig)?;
    bandwidth(&rig)?;
    overlap(&rig)
}

fn main_job(Rig { session, cust, cudarc, .. }: &Rig) -> Outcome {
    let values = random_ints(256 * MIB);
    let expected: Vec<_> =
        values.iter().map(|value| value.wrapping_add(5).wrapping_mul(5)).collect();
    let (len, blocks, names) = (values.len(), (values.len() / 4 / 256) as u32, ["add5", "mul5"]);
    let (ours, theirs, arcs) = (
        session.compile(WRAPPERS)?,
        cust_module(WRAPPERS)?,
        cudarc.context().load_module(ptx(WRAPPERS)?)?,
    );
    let job = |clock: &mut Clock, work: &dyn Fn() -> Outcome<Vec<i32>>| {
        check(clock.time(work)? == expected)
    };

    let with_devsession = || {
        let data = session.upload(&values)?;
        for name in names {
            unsafe { session.launch(&ours.kernel(name)?, Grid::new(blocks, 256), (&data, len)) }?;
        }
        Ok(session.download(&data)?)
    };
    let with_cust = || {
        let data = DeviceBuffer::from_slice(&values)?;
        for name in names {
            let function = theirs.get_function(name)?;
            unsafe { launch!(function<<<blocks, 256, 0, cust>>>(data.as_device_ptr(), len)) }?;
        }
        cust.synchronize()?;
        Ok(data.as_host_vec()?)
    };
    let with_cudarc = || {
        let mut data = cudarc.clone_htod(&values)?;
        let grid =
            LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };
        for name in names {
            unsafe {
                cudarc
                    .launch_builder(&arcs.load_function(name)?)
                    .arg(&mut data)
                    .arg(&len)
                    .launch(grid)
            }?;
        }
        Ok(cudarc.clone_dtoh(&data)?)
    };
    Race::new("The main job on 256 MiB, Vec in and new Vec out", |clock| {
        job(clock, &with_devsession)
    })
    .beside("cust", 15.0, |clock| job(clock, &with_cust))
    .beside("cudarc", None, |clock| job(clock, &with_cudarc))
    .run(7)?;
    Ok(())
}

fn bandwidth(rig @ Rig { session, cust, .. }: &Rig) -> Outcome {
    const REPEATS: usize = 8;
    let (values, module) = (random_ints(GIB + 16), session.compile(WRAPPERS)?);
    let (from, to) =
        (DeviceBuffer::from_slice(&values)?, unsafe { DeviceBuffer::<u8>::uninitialized(GIB) }?);
    let changes: [fn(i32) -> i32; 2] =
        [|value| value.wrapping_add(5), |value| value.wrapping_mul(5)];
    for (name, skew, change) in
        [("add5", 0, changes[0]), ("mul5", 0, changes[1]), ("add5", 1, changes[0])]
    {
        let (whole, kernel, rounds) = (session.upload(&values)?, module.kernel(name)?, 7);
        let data = whole.slice(skew..skew + GIB / 4)?;
        let launch = |_| unsafe {
            session.launch(&kernel, Grid::covering(data.len() / 4), (data, data.len()))
        };
        let copy = |_| unsafe {
            driver::memcpy_dtod_async(
                to.as_device_ptr().as_raw(),
                from.as_device_ptr().as_raw(),
                GIB,
                rig.raw_stream(),
            )
        };
        Race::new(format!("{name} over 1 GiB, {} bytes past alignment", 4 * skew), |clock| {
            clock.time(|| {
                Ok((0..REPEATS).try_for_each(launch).and_then(|()| session.synchronize())?)
            })
        })
        .beside("a device copy", 0.95, |clock| {
            clock.time(|| Ok((0..REPEATS).try_for_each(copy).map(|()| cust.synchronize())??))
        })
        .bytes(2 * GIB)
        .repeats(REPEATS)
        .run(rounds)?;
        // Any number of either change is one multiplication and one addition.
        let [zero, one] =
            [0, 1].map(|start| (0..REPEATS * (rounds + 1)).fold(start, |value, _| change(value)));
        let expected = values[skew..]
            .iter()
            .map(|value| value.wrapping_mul(one.wrapping_sub(zero)).wrapping_add(zero));
        check(session.download(data)?.into_iter().eq(expected.take(data.len())))?;
    }
    Ok(())
}

fn overlap(Rig { session, .. }: &Rig) -> Outcome {
    const CHUNKS: usize = 16;
    const LEN: usize = 16 * MIB / 4;
    let values = random_ints(CHUNKS * LEN * 4);
    let right = |result: &[i32]| {
        check(result.iter().copied().eq(values.iter().map(|value| value.wrapping_add(5))))
    };
    let (mut input, output) =
        (session.pinned::<i32>(values.len())?, RefCell::new(session.pinned::<i32>(values.len())?));
    input.as_mut_slice()?.copy_from_slice(&values);
    let (data, kernel) = (
        unsafe { session.alloc::<i32>(values.len()) }?,
        session.compile(SLOW)?.kernel("slow_add5")?,
    );
    let (blocks, streams) = (
        session.device().processors() as u32,
        [session.stream()?, session.stream()?, session.stream()?],
    );
    let chunk = |index: usize| index * LEN..(index + 1) * LEN;
    let launch = |stream: &devsession::Stream, index, cycles: i64| unsafe {
        stream.launch(&kernel, Grid::new(blocks, 1024), (data.slice(chunk(index))?, LEN, cycles))
    };

    let seconds = |work: &dyn Fn() -> devsession::Result<()>| {
        work().and_then(|()| session.synchronize())?;
        let start = Instant::now();
        work().and_then(|()| session.synchronize()).map(|()| start.elapsed().as_secs_f64())
    };
    let one_copy = seconds(&|| session.write(&data, &input))? / CHUNKS as f64;
    let cycles = (1e7 * one_copy / seconds(&|| launch(session, 0, 10_000_000))?) as i64;

    // `order` lists the calls as (stage, chunk).
    let ours = |clock: &mut Clock, streams: [&devsession::Stream; 3], order: &[(usize, usize)]| {
        let mut output = output.borrow_mut();
        output.as_mut_slice()?.fill(0);
        clock.time(|| {
            for &(stage, index) in order {
                match stage {
                    0 => streams[0].write(data.slice(chunk(index))?, input.slice(chunk(index))?)?,
                    1 => launch(streams[1], index, cycles)?,
                    _ => streams[2].download_into(
                        data.slice(chunk(index))?,
                        output.slice_mut(chunk(index))?,
                    )?,
                }
            }
            Ok(session.synchronize()?)
        })?;
        right(output.as_slice()?)
    };
    let by_chunk: Vec<_> = (0..3 * CHUNKS).map(|call| (call % 3, call / 3)).collect();
    let by_stage: Vec<_> = (0..3 * CHUNKS).map(|call| (call / CHUNKS, call % CHUNKS)).collect();

    let (from, mut to) = (LockedBuffer::from_slice(&values)?, LockedBuffer::new(&0, values.len())?);
    let (device, module) =
        (unsafe { DeviceBuffer::<i32>::uninitialized(values.len()) }?, cust_module(SLOW)?);
    let function = module.get_function("slow_add5")?.to_raw().cast();
    let [up, work, down] =
        [(); 3].map(|()| driver::stream::create(driver::stream::StreamKind::NonBlocking));
    let (up, work, down, event) =
        (up?, work?, down?, driver::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)?);
    let by_hand = |clock: &mut Clock| {
        to.fill(0);
        clock.time(|| unsafe {
            let then = |first, second| {
                driver::event::record(event, first)?;
                driver::stream::wait_event(
                    second,
                    event,
                    sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT,
                )
            };
            for index in 0..CHUNKS {
                let (mut address, mut len, mut cycles) =
                    (device.as_device_ptr().as_raw() + (4 * index * LEN) as u64, LEN, cycles);
                driver::memcpy_htod_async(address, &from[chunk(index)], up)?;
                then(up, work)?;
                let mut args =
                    [(&raw mut address).cast(), (&raw mut len).cast(), (&raw mut cycles).cast()];
                driver::launch_kernel(function, (blocks, 1, 1), (1024, 1, 1), 0, work, &mut args)?;
                then(work, down)?;
                driver::memcpy_dtoh_async(&mut to[chunk(index)], address, down)?;
            }
            Ok(driver::stream::synchronize(down)?)
        })?;
        right(&to)
    };
    Race::new("Overlap: 16 chunks of 16 MiB up, through a kernel and down", |clock| {
        ours(clock, streams.each_ref(), &by_chunk)
    })
    .beside("driver, hand-placed events", 1.0 / 1.05, by_hand)
    .beside("devsession, calls by stage", None, |clock| ours(clock, streams.each_ref(), &by_stage))
    .beside("devsession, one stream", None, |clock| ours(clock, [session; 3], &by_chunk))
    .run(9)?;
    Ok(())
}
