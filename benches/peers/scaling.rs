//! What a launch costs beside other threads, and in a session that holds a great deal.

use crate::race::{Clock, Outcome, Race};
use crate::rig::*;
use cudarc::driver::result as driver;
use cust::memory::DeviceBox;
use devsession::{Buffer, DevicePtr, Grid, Result, Session, Stream, element};

const SOURCE: &str = "
    struct Holder { int* sum; };
    __global__ void bump(int* sum) { *sum += 1; }
    __global__ void by_pointer(Holder holder) { *holder.sum += 1; }
    __global__ void by_table(int* const* table) { *table[0] += 1; }
    __global__ void weigh(const int* weight, int* sum) { *sum += *weight; }";

const REPEATS: usize = 2000;
const ROUNDS: usize = 15;
/// What a counter reaches when every launch of every round, and of the warm-up, has added 1.
const TOTAL: i32 = (REPEATS * (ROUNDS + 1)) as i32;

element! { struct Holder { sum: DevicePtr<i32> } }

pub fn run() -> Outcome {
    threads(&Rig::new(Session::cuda(0)?)?)?;
    priority()?;
    pointers()?;
    readers()?;
    tables()?;
    unseen_tables()
}

fn priority() -> Outcome {
    const LARGE: &str = "__global__ void large() { for (long long start = clock64(); clock64() - start < 500000;) {} }";
    let session = Session::cuda(0)?;
    let (bump, large) =
        (session.compile(SOURCE)?.kernel("bump")?, session.compile(LARGE)?.kernel("large")?);
    let (busy, sum) = (session.stream()?, session.zeros::<i32>(1)?);
    let waves = Grid::new(200 * large.resident_grid(Some(1024), 0)?.blocks(), 1024);
    let behind_large = |stream: &Stream, clock: &mut Clock| {
        unsafe { busy.launch(&large, waves, ()) }?;
        std::thread::sleep(std::time::Duration::from_millis(1));
        clock.time(|| {
            Ok(unsafe { stream.launch(&bump, one(), (&sum,)) }.and(stream.synchronize())?)
        })?;
        Ok(busy.synchronize()?)
    };
    let (urgent, plain) = (session.stream_with_priority(1)?, session.stream()?);
    Race::new("A small kernel beside a large one, on a stream of higher priority", |clock| {
        behind_large(&urgent, clock)
    })
    .beside("the same priority", None, |clock| behind_large(&plain, clock))
    .run(ROUNDS)?;
    check(session.get(&sum, 0)? as usize == 2 * (ROUNDS + 1))
}

fn one() -> Grid {
    Grid::new(1, 1)
}

fn threads(rig: &Rig) -> Outcome {
    const THREADS: usize = 16;
    let session = &rig.session;
    let kernel = session.compile(SOURCE)?.kernel("bump")?;
    let ours = (0..THREADS).map(|_| Ok((session.stream()?, session.zeros::<i32>(1)?)));
    let ours = ours.collect::<Result<Vec<_>>>()?;

    let (module, context) = (cust_module(SOURCE)?, rig.cudarc.context());
    let function = module.get_function("bump")?.to_raw() as usize;
    let sums =
        (0..THREADS).map(|_| DeviceBox::new(&0)).collect::<std::result::Result<Vec<_>, _>>()?;
    let theirs = sums.iter().map(|sum| {
        let stream = driver::stream::create(driver::stream::StreamKind::NonBlocking)?;
        Ok((stream as usize, sum.as_device_ptr().as_raw()))
    });
    let theirs = theirs.collect::<Outcome<Vec<_>>>()?;

    Race::new("A launch from each of 16 threads, on its own stream", |clock| {
        clock.time_threads(THREADS, &|thread| {
            let (stream, sum) = &ours[thread];
            (0..REPEATS).for_each(|_| unsafe { stream.launch(&kernel, one(), (sum,)) }.unwrap());
            stream.synchronize().unwrap();
        })
    })
    .beside("driver", 0.85, |clock| {
        clock.time_threads(THREADS, &|thread| unsafe {
            let (stream, mut sum) = theirs[thread];
            let (mut args, shape) = ([(&raw mut sum).cast()], (1, 1, 1));
            context.bind_to_thread().unwrap();
            for _ in 0..REPEATS {
                driver::launch_kernel(function as _, shape, shape, 0, stream as _, &mut args)
                    .unwrap();
            }
            driver::stream::synchronize(stream as _).unwrap();
        })
    })
    .repeats(THREADS * REPEATS)
    .run(ROUNDS)?;
    for ((_, ours), theirs) in ours.iter().zip(&sums) {
        check([session.get(ours, 0)?, theirs.as_host_value()?] == [TOTAL; 2])?;
    }
    Ok(())
}

/// Times launches and the wait for them, and checks in the last round that `count` has seen all.
fn contender<'a>(
    session: &'a Session,
    mut launch: impl FnMut(usize) -> Result<()> + 'a,
    count: impl Fn() -> Result<i32> + 'a,
) -> impl FnMut(&mut Clock) -> Outcome + 'a {
    let mut launched = 0;
    move |clock| {
        clock.time(|| Ok((0..REPEATS).try_for_each(&mut launch).and(session.synchronize())?))?;
        launched += REPEATS as i32;
        check(launched < TOTAL || count()? == TOTAL)
    }
}

/// Races a session that holds a great deal beside one that holds little, each with its name.
fn stays_flat<F: FnMut(&mut Clock) -> Outcome>(many: (&str, F), few: (&'static str, F)) -> Outcome {
    Race::new(many.0, many.1).beside(few.0, 0.5, few.1).repeats(REPEATS).run(ROUNDS).map(drop)
}

fn pointers() -> Outcome {
    let [many, few] = [Session::cuda(0)?, Session::cuda(0)?];
    let among = |session, buffers| -> Outcome<_> {
        let session: &Session = session;
        let kernel = session.compile(SOURCE)?.kernel("by_pointer")?;
        // The buffers are left with the session, so that those that are not chosen stay live too.
        let all = (0..buffers)
            .map(|_| unsafe { session.alloc::<i32>(1) }.map(Buffer::into_handle))
            .collect::<Result<Vec<_>>>()?;
        let mut random = fastrand::Rng::with_seed(1);
        let used: Vec<_> = random.choose_multiple(all, REPEATS);
        used.iter().try_for_each(|&sum| session.fill(sum, 0))?;
        let counted = used.clone();
        let launch = move |index: usize| {
            let sum = session.device_ptr(used[index % used.len()])?;
            unsafe { session.launch(&kernel, one(), (Holder { sum },)) }
        };
        Ok(contender(session, launch, move || counted.iter().map(|&sum| session.get(sum, 0)).sum()))
    };
    stays_flat(
        ("A launch with a DevicePtr, among a million buffers", among(&many, 1_000_000)?),
        ("among 100", among(&few, 100)?),
    )
}

fn readers() -> Outcome {
    let [many, few] = [Session::cuda(0)?, Session::cuda(0)?];
    let among = |session, streams| -> Outcome<_> {
        let session: &Session = session;
        let (kernel, weight) = (session.compile(SOURCE)?.kernel("weigh")?, session.upload(&[1])?);
        let lanes = (0..streams).map(|_| Ok((session.stream()?, session.zeros::<i32>(1)?)));
        let lanes: Vec<(Stream, Buffer<i32>)> = lanes.collect::<Result<_>>()?;
        let sums: Vec<_> = lanes.iter().map(|(_, sum)| sum.handle()).collect();
        let launch = move |index: usize| {
            let (stream, sum) = &lanes[index % lanes.len()];
            unsafe { stream.launch(&kernel, one(), (&weight, sum)) }
        };
        Ok(contender(session, launch, move || sums.iter().map(|&sum| session.get(sum, 0)).sum()))
    };
    stays_flat(
        ("A launch among 1,000 streams that read one buffer", among(&many, 1000)?),
        ("one stream", among(&few, 1)?),
    )
}

fn tables() -> Outcome {
    let [many, few] = [Session::cuda(0)?, Session::cuda(0)?];
    let with = |session, addresses| -> Outcome<_> {
        let session: &Session = session;
        let kernel = session.compile(SOURCE)?.kernel("by_table")?;
        // The table's targets are left with the session, so that they stay live.
        let (table, sum) =
            (unsafe { session.alloc(addresses) }?, session.zeros::<i32>(1)?.into_handle());
        for slot in 0..addresses {
            let target = if slot == 0 { sum } else { unsafe { session.alloc(1) }?.into_handle() };
            session.store_address(table.slice(slot..=slot)?, target)?;
        }
        let launch = move |_| unsafe { session.launch(&kernel, one(), (&table,)) };
        Ok(contender(session, launch, move || session.get(sum, 0)))
    };
    stays_flat(
        ("A launch on a table of 100,000 stored addresses", with(&many, 100_000)?),
        ("of 10", with(&few, 10)?),
    )
}

/// The table comes from a file, so the kernel may reach any buffer whose address was given out.
fn unseen_tables() -> Outcome {
    let [many, few] = [Session::cuda(0)?, Session::cuda(0)?];
    let among = |session, addresses| -> Outcome<_> {
        let session: &Session = session;
        let kernel = session.compile(SOURCE)?.kernel("by_table")?;
        let (table, sum) =
            (session.zeros::<DevicePtr<i32>>(1)?, session.zeros::<i32>(1)?.into_handle());
        for _ in 1..addresses {
            session.device_ptr(unsafe { session.alloc::<i32>(1) }?.into_handle())?;
        }
        let file = tempfile::tempfile()?;
        std::os::unix::fs::FileExt::write_all_at(
            &file,
            &session.device_ptr(sum)?.address().to_ne_bytes(),
            0,
        )?;
        session.read_file(&table, &file, 0)?;
        let launch = move |_| unsafe { session.launch(&kernel, one(), (&table,)) };
        Ok(contender(session, launch, move || session.get(sum, 0)))
    };
    stays_flat(
        ("A launch on a table from a file, among 100,000 addresses", among(&many, 100_000)?),
        ("among 10", among(&few, 10)?),
    )
}
