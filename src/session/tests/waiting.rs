//! Who waits for whom, shown by holding one backend call in the middle.

use super::WRAPPERS;
use super::probe::{Log, Mutex, Probe, while_held};
use crate::backend::cpu::Cpu;
use crate::engine::Tag;
use crate::*;
use std::sync::Arc;

fn open(builder: Builder, backend: Cpu) -> (Session, Arc<Mutex<Log>>) {
    let log = Arc::new(Mutex::new(Log::default()));
    (Probe::open(builder.check(Check::Off), backend, &log).unwrap(), log)
}

fn until_calls_are(session: &Session, calls: usize) {
    let start = std::time::Instant::now();
    while session.engine().calls_under_way() != calls {
        assert!(start.elapsed().as_secs() < 30, "a call did not wait");
        std::thread::yield_now();
    }
}

#[test]
fn no_backend_call_holds_up_a_thread_that_has_its_own_stream_and_bytes() -> Result<()> {
    let (session, log) = open(Session::builder().budget(64 << 20), Cpu::new());
    let (add5, one) = (session.compile(WRAPPERS)?.kernel("add5")?, Grid::new(1, 1));
    let (theirs, ours, data) = (session.stream()?, session.stream()?, session.zeros::<i32>(2)?);
    let (their_half, our_half) = (data.slice(..1)?, data.slice(1..)?);
    let calls: [(_, &(dyn Fn() -> Result<()> + Sync)); 9] = [
        // As when the driver's queue is full.
        ("launch", &|| unsafe { theirs.launch(&add5, one, (their_half, 1usize)) }),
        ("copy", &|| theirs.fill(their_half, 1)),
        ("event", &|| session.get(their_half, 0).map(drop)),
        ("wait", &|| theirs.get(their_half, 0).map(drop)),
        ("create_chunk", &|| theirs.free(theirs.blank::<u8>(30 << 20)?)),
        ("map", &|| theirs.free(theirs.blank::<u8>(40 << 20)?)),
        ("release", &|| session.trim()),
        ("pin", &|| theirs.pinned::<u8>(8 << 20).map(drop)),
        ("load", &|| session.compile(WRAPPERS).map(drop)),
    ];
    for (round, (call, held)) in (1..).zip(calls) {
        while_held(&log, call, held, |_| {
            ours.blank::<u8>(2 << 20)?;
            unsafe { ours.launch(&add5, one, (our_half, 1usize)) }?;
            assert_eq!(ours.get(our_half, 0)?, 5 * round, "beside {call}");
            Ok(())
        })??;
    }
    Ok(())
}

#[test]
fn calls_on_the_same_bytes_are_served_in_the_order_in_which_they_came() -> Result<()> {
    let (session, log) = open(Session::builder(), Cpu::new());
    let data = session.upload(&[1])?.into_handle();
    let first = while_held(
        &log,
        "wait",
        || session.get(data, 0),
        |let_go| {
            std::thread::scope(|scope| {
                let writer = scope.spawn(|| session.set(data, 0, 2));
                until_calls_are(&session, 2);
                let reader = scope.spawn(|| session.get(data, 0));
                until_calls_are(&session, 3);
                let freer = scope.spawn(|| session.free(data));
                until_calls_are(&session, 4);
                let late = scope.spawn(|| session.get(data, 0));
                until_calls_are(&session, 5);
                let_go();
                assert_eq!(
                    [reader, late].map(|thread| thread.join().unwrap()),
                    [Ok(2), Err(Error::Freed)]
                );
                writer.join().unwrap().and(freer.join().unwrap())
            })
        },
    )?;
    assert_eq!(first, Ok(1));
    Ok(())
}

#[test]
fn no_write_comes_between_the_steps_of_one_call() -> Result<()> {
    let (session, log) = open(Session::builder(), Cpu::new());
    type Call<'a> = &'a (dyn Fn(Handle<u32>) -> Result<Vec<u32>> + Sync);
    let calls: [(_, Call<'_>, _); 3] = [
        ("launch", &|data| Ok(vec![session.exclusive_scan(data)?.1 as u32]), (vec![6], Ok(()))),
        (
            "copy",
            &|data| session.copy(data.slice(1..)?, data.slice(..2)?).map(|()| vec![]),
            (vec![], Ok(())),
        ),
        (
            "copy",
            &|data| session.download(session.resize(data, 2 << 20)?.slice(..2)?),
            (vec![1, 2], Err(Error::Freed)),
        ),
    ];
    for (held, call, expected) in calls {
        let (data, mut filled) = (session.upload(&[1, 2, 3])?.into_handle(), Ok(()));
        let result = while_held(
            &log,
            held,
            || call(data),
            |let_go| {
                let before = session.engine().calls_under_way();
                std::thread::scope(|scope| {
                    let writer = scope.spawn(|| session.fill(data, 9));
                    until_calls_are(&session, before + 1);
                    let_go();
                    filled = writer.join().unwrap();
                });
                Ok(())
            },
        )??;
        assert!(filled.is_err() || session.download(data)? == [9; 3]);
        assert_eq!((result, filled), expected);
    }
    Ok(())
}

#[test]
fn memory_is_kept_for_as_long_as_waits_fail() -> Result<()> {
    let (session, log) = open(Session::builder(), Cpu::posing_as_gpu(0));
    let (data, mut dropped, mut host) =
        (session.upload(&[7; 64])?.into_handle(), session.pinned(64)?, [0; 64]);
    let adopted = unsafe { session.adopt(DevicePtr::from_address(host.as_mut_ptr() as u64), 64) }?
        .into_handle();
    let (stream, module) = (session.stream()?, session.compile("__device__ int v[64];")?);
    stream.download_into(data, &mut dropped)?;
    stream.copy(adopted, data)?;
    stream.copy(module.symbol("v")?, data)?;
    session.free(data)?;
    let resources = log.lock().live.len();

    log.lock().waits_fail = true;
    assert!(dropped.as_slice().is_err());
    drop((dropped, module, stream));
    assert!(session.free(adopted).is_err() && session.trim().is_err());
    let mut next = session.pinned::<i32>(64)?;
    next.as_mut_slice()?.fill(-1);
    assert!(log.lock().live.len() >= resources && !log.lock().calls.contains(&"release"));

    log.lock().waits_fail = false;
    session.free(adopted)?;
    session.synchronize()?;
    assert_eq!((next.as_slice()?, host), (&[-1; 64][..], [7; 64]));
    drop(next);
    session.trim()?;
    let stats = session.stats()?;
    assert_eq!((stats.reserved_bytes, stats.pinned_bytes), (0, 0));
    Ok(())
}

#[test]
fn a_session_that_can_never_wait_leaks_what_its_work_uses() -> Result<()> {
    let (session, log) = open(Session::builder(), Cpu::lazy());
    let _data = session.zeros::<u8>(1)?;
    log.lock().waits_fail = true;
    assert!(session.close().is_err());
    assert!(log.lock().live.iter().any(|left| matches!(left, backend::Resource::Mapping { .. })));
    Ok(())
}

#[test]
fn borrowed_memory_is_not_handed_back_after_a_failed_wait() -> Result<()> {
    let (session, log) = open(Session::builder(), Cpu::lazy());
    let (data, mut host) = (session.upload(&[7])?, [0]);
    let outcome = session.pin(&mut host, |pinned| {
        session.download_into(&data, pinned).unwrap();
        let mut log = log.lock();
        log.failing = Some(log.calls.len());
    });
    assert!(matches!(outcome, Err(Error::Driver { call: "wait", .. })) && host == [7]);
    Ok(())
}

#[test]
fn a_stream_reuses_its_own_unfinished_memory_and_no_others() -> Result<()> {
    let (session, log) = open(Session::builder(), Cpu::lazy());
    let freed = |stream: &Stream| {
        let buffer = stream.zeros::<u8>(1000)?.into_handle();
        stream.address_of(&buffer.span).and_then(|address| stream.free(buffer).map(|()| address))
    };
    let first = freed(&session)?;
    let streams = [session.stream()?, session.stream()?];
    let [second, third] = [freed(&streams[0])?, freed(&streams[1])?];
    assert!(first != second && second != third && third != first);
    assert_eq!(
        [freed(&streams[0])?, freed(&session)?, freed(&streams[1])?],
        [second, first, third]
    );
    assert_eq!(log.lock().waits, 0);
    Ok(())
}

#[test]
fn a_producer_that_runs_ahead_of_its_consumers_grows_the_pool_only_so_far() -> Result<()> {
    for consumers in [1, 2] {
        let (session, _) = open(Session::builder(), Cpu::lazy());
        let streams = (0..consumers).map(|_| Ok((session.stream()?, session.blank::<u8>(1)?)));
        let streams = streams.collect::<Result<Vec<_>>>()?;
        for round in 0..3000 {
            let data = session.blank::<u8>(1 << 20)?;
            streams.iter().try_for_each(|(stream, out)| stream.copy(*out, data.slice(..1)?))?;
            session.free(data)?;
            if round % 700 == 0 {
                session.synchronize()?;
            }
        }
        let reserved = session.stats()?.reserved_bytes >> 20;
        assert!((256..320).contains(&reserved), "{reserved} MiB for {consumers}");
    }
    Ok(())
}

/// As when another thread closes the session in the middle of `alloc`.
#[test]
fn a_buffer_whose_guards_are_not_yet_painted_has_no_overrun() -> Result<()> {
    let session = Session::builder().check(Check::Guards).cpu().open()?;
    let unpainted = || session.engine().allocate(session.in_engine(), 64, Tag::BYTES, None);
    session.free(unpainted()?.typed::<u8>())?;
    unpainted()?;
    session.close()
}

#[test]
fn the_last_export_releases_a_closed_sessions_memory_but_not_under_a_call() -> Result<()> {
    let release = |managed: std::ptr::NonNull<dlpack::DLManagedTensorVersioned>| unsafe {
        managed.as_ref().deleter.unwrap()(managed.as_ptr())
    };
    for is_closed_first in [true, false] {
        let log = Arc::new(Mutex::new(Log::default()));
        let session = Probe::open(Session::builder().check(Check::Off), Cpu::new(), &log)?;
        let (data, stream) = (session.zeros::<u8>(9)?, session.stream()?);
        let managed = unsafe { session.export_dlpack(&dlpack::Tensor::new(&data, &[9])?, -1) }?;
        let has_memory = || !log.lock().sizes.is_empty();
        if is_closed_first {
            session.close()?;
            assert!(has_memory());
            release(managed);
        } else {
            let stopping = |let_go: &dyn Fn()| {
                std::thread::scope(|scope| {
                    let stop =
                        scope.spawn(|| session.engine().stop(Box::new(session.default_stream())));
                    while session.engine().check_open().is_ok() {}
                    release(managed);
                    let was_kept = has_memory();
                    let_go();
                    assert!(was_kept);
                    stop.join().unwrap().map(drop)
                })
            };
            while_held(&log, "copy", || stream.fill(&data, 1), stopping)??;
            session.engine().close()?;
        }
        assert!(!has_memory());
    }
    Ok(())
}

#[test]
fn a_graph_is_never_launched_on_a_stream_that_another_call_is_using() -> Result<()> {
    let (session, log) = open(Session::builder(), Cpu::new());
    let (ours, theirs) = (session.zeros::<i32>(1)?, session.zeros::<i32>(1)?);
    let (recording, ()) = session.recording(|stream| stream.fill(&ours, 7))?;
    let stream_of = |name| log.lock().streams.iter().rfind(|(call, _)| *call == name).unwrap().1;
    unsafe { session.replay(&recording) }?;
    assert_eq!(stream_of("graph"), stream_of("copy"), "alone, it takes no detour");

    session.fill(&ours, 0)?;
    let replay = |_: &dyn Fn()| unsafe { session.replay(&recording) };
    while_held(&log, "copy", || session.fill(&theirs, 1), replay)??;
    assert_ne!(stream_of("graph"), stream_of("copy"));
    assert_eq!([session.get(&ours, 0)?, session.get(&theirs, 0)?], [7, 1]);
    Ok(())
}
