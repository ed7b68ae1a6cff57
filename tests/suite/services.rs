//! What a service needs: drops that do not wait, copies that can be awaited and cancelled, and waiting for room.

use crate::gate::*;
use crate::support::*;
use devsession::{Check, Grid, Result, Session};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

const MIB: usize = 1 << 20;
const MINUTE: Duration = Duration::from_secs(60);

fn poll<F: Future>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

/// Also shows that the future can go to another thread.
fn block_on<F: Future + Send>(future: F) -> F::Output {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
}

fn with_budget(bytes: usize) -> Result<Session> {
    Session::builder().check(Check::Off).budget(bytes).open()
}

#[test]
fn no_drop_waits_for_work_and_the_work_still_ends_well() {
    with_gate(|session, gate| {
        let (stream, other) = (session.stream()?, session.stream()?);
        let module = session.compile(WRAPPERS)?;
        let (data, shareable) = (session.upload(&[1, 0])?, session.alloc_shareable::<i32>(1)?);
        let (mut sent, mut kept) = (session.pinned::<i32>(1)?, session.pinned::<i32>(2)?);
        sent.as_mut_slice()?[0] = 7;
        let recording = session.recording(|stream| stream.fill(&shareable, 3))?.0;

        gate.hold(&stream, data.slice(..1)?, data.slice(1..)?)?;
        stream.write(data.slice(..1)?, &sent)?;
        unsafe { stream.replay(&recording) }?;
        unsafe { other.launch(&module.kernel("add5")?, Grid::new(1, 1), (&data, 2usize)) }?;
        other.download_into(&data, &mut kept)?;
        drop((sent, recording, shareable, module, data, stream, other));
        // Neither the dropped memory nor a dropped stream is given out while it has work.
        session.pinned::<i32>(1)?.as_mut_slice()?[0] = 9;
        session.stream()?.synchronize()?;
        gate.open(session)?;
        assert_eq!(kept.as_slice()?, [12, 7]);
        Ok(())
    });
}

#[test]
fn what_was_dropped_with_work_left_does_not_pile_up() -> Outcome {
    let session = with_budget(64 * MIB)?;
    let data = session.zeros::<u8>(MIB)?;
    for round in 0..3000 {
        let (stream, mut host) = (session.stream()?, session.pinned::<u8>(MIB)?);
        stream.download_into(&data, &mut host)?;
        let done = stream.done();
        drop((stream, host));
        if round % 10 == 0 {
            done.wait()?;
        }
    }
    assert!(session.stats()?.pinned_bytes < 200 * MIB);
    Ok(())
}

#[test]
fn awaited_copies_make_round_trips() -> Outcome {
    let session = Session::new()?;
    for len in [0, 1, 1000, 65_536, 65_537, 3 * MIB + 1, 1000] {
        let (first, second) = (random::<u32>(1, len), random::<u32>(2, len / 2));
        let data = block_on(session.upload_async(&first))?;
        block_on(session.write_async(data.slice(..len / 2)?, &second))?;
        assert!(block_on(session.download_async(&data))? == [&second, &first[len / 2..]].concat());
        assert_error!(block_on(session.write_async(&data, &[0; 3])), LengthMismatch);
    }
    let freed = session.zeros::<u8>(1)?.handle();
    assert_error!(block_on(session.download_async(freed)), Freed);
    Ok(())
}

#[test]
fn awaited_copies_behind_a_kernel_hold_no_thread_and_can_be_cancelled() {
    with_gate(|session, gate| {
        let (stream, data) = (session.stream()?, session.zeros::<i32>(MIB)?);
        drop([session.pinned::<i32>(MIB)?, session.pinned(MIB)?, session.pinned(MIB)?]);
        gate.hold(&stream, data.slice(..1)?, data.slice(1..2)?)?;
        block_on(stream.write_async(&data, &vec![5; MIB]))?;
        for _ in 0..3 {
            assert!(poll(pin!(stream.write_async(&data, &vec![6; MIB]))).is_pending());
        }
        assert!(poll(pin!(stream.download_async(&data))).is_pending());
        let mut download = pin!(stream.download_async(&data));
        assert!(poll(download.as_mut()).is_pending());
        gate.open(session)?;
        assert!(block_on(download)? == vec![5; MIB]);
        Ok(())
    });
}

#[test]
fn awaited_copies_wait_for_a_slow_stream_rather_than_pin_without_end() {
    with_gate(|session, gate| {
        let ([stream, other], data) =
            ([session.stream()?, session.stream()?], session.zeros::<i32>(MIB)?);
        let (values, others) = (vec![5; MIB], other.zeros::<i32>(MIB)?);
        gate.hold(&stream, data.slice(..1)?, data.slice(1..2)?)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
        let mut written = 0;
        for _ in 0..30 {
            let write = async {
                tokio::time::timeout(Duration::from_millis(40), stream.write_async(&data, &values))
                    .await
            };
            written += runtime.block_on(write).ok().transpose()?.iter().len();
        }
        assert!(written <= 16 && session.stats()?.pinned_bytes <= 80 * MIB, "{written} writes");
        block_on(other.write_async(&others, &values))?;
        gate.open(session)?;
        block_on(stream.write_async(&data, &values))?;
        assert!(session.download(&data)? == values);
        Ok(())
    });
}

#[test]
fn max_idle_covers_pinned_memory_that_was_dropped_with_work_left() {
    in_child(&[], || {
        let session = Session::builder().check(Check::Off).max_idle(0).open()?;
        let (gate, data) = (Gate::new(&session)?, session.zeros::<i32>(4 * MIB)?);
        let (before, pinned) = (session.stats()?.pinned_bytes, session.pinned(4 * MIB)?);
        gate.hold(&session, data.slice(..1)?, data.slice(1..2)?)?;
        session.write(&data, &pinned)?;
        drop(pinned);
        gate.open(&session)?;
        assert_eq!(session.stats()?.pinned_bytes, before);
        Ok(())
    });
}

#[test]
fn a_waiter_that_nobody_polls_holds_up_others_only_until_its_deadline() -> Outcome {
    let session = with_budget(8 * MIB)?;
    let held = session.zeros::<u8>(6 * MIB)?;
    let mut forgotten =
        pin!(session.wait_for_room_async(4 * MIB, Duration::from_secs(2), || Ok(())));
    assert!(poll(forgotten.as_mut()).is_pending());
    drop(held);
    let session = session.clone();
    Ok(within_a_minute(move || session.wait_for_room(1, Duration::MAX, || Ok(())))?)
}

#[test]
fn a_session_that_spills_waits_for_room_on_the_host() -> Outcome {
    let session = Session::builder().check(Check::Off).budget(8 * MIB).spill(8 * MIB).open()?;
    let mut held = Vec::from_iter(std::iter::from_fn(|| session.zeros::<u8>(2 * MIB).ok()));
    assert_error!(session.zeros::<u8>(2 * MIB), OutOfHostMemory);
    session.wait_for_room(2 * MIB, MINUTE, || {
        let outcome = session.zeros::<u8>(2 * MIB).map(drop);
        held.clear();
        outcome
    })?;
    Ok(())
}

#[test]
fn callers_get_room_in_turn_and_one_that_leaves_holds_up_nobody() -> Outcome {
    let session = with_budget(8 * MIB)?;
    let ask = |mib| {
        let session = &session;
        Box::pin(
            session.wait_for_room_async(mib * MIB, MINUTE, move || session.zeros::<u8>(mib * MIB)),
        )
    };
    let held = block_on(ask(6))?;
    let mut line = [ask(8), ask(4), ask(1)];
    for _ in 0..2 {
        assert!(line.iter_mut().all(|waiter| poll(waiter.as_mut()).is_pending()));
    }
    let [whole, half, mut small] = line;
    drop((whole, held));
    assert!(poll(small.as_mut()).is_pending());
    assert_eq!([block_on(half)?.len(), block_on(small)?.len()], [4 * MIB, MIB]);
    Ok(())
}

#[test]
fn a_wait_for_room_ends_with_its_timeout_an_error_or_the_session() -> Outcome {
    let session = with_budget(8 * MIB)?;
    let ask =
        |said, bytes, timeout| session.wait_for_room(said, timeout, || session.zeros::<u8>(bytes));
    let _held = ask(6 * MIB, 6 * MIB, Duration::ZERO)?;
    assert_error!(ask(4 * MIB, 4 * MIB, Duration::from_millis(10)), OutOfMemory, "largest holders");
    assert_error!(ask(9 * MIB, 1, Duration::MAX), OutOfMemory, "No wait can make");
    assert_error!(ask(usize::MAX, 1, Duration::MAX), OutOfMemory, "No wait can make");
    assert_error!(ask(1, 9 * MIB, Duration::MAX), OutOfMemory, "No one buffer");
    assert_error!(ask(1, usize::MAX, Duration::MAX), SizeOverflow);

    let mut waiting = pin!(session.wait_for_room_async(4 * MIB, Duration::MAX, || Ok(())));
    assert!(poll(waiting.as_mut()).is_pending());
    session.clone().close()?;
    assert_error!(block_on(waiting), Closed);
    Ok(())
}

#[test]
fn many_threads_share_a_budget_that_they_fill_whatever_they_say_they_need() -> Outcome {
    let session = with_budget(32 * MIB)?;
    Ok(on_threads(16, || {
        let stream = session.stream()?;
        for _ in 0..20 {
            let lens = [fastrand::usize(1..=4 * MIB), fastrand::usize(1..=12 * MIB)];
            let said = if fastrand::bool() { lens[0] + lens[1] } else { 1 };
            let both = || Ok([stream.zeros::<u8>(lens[0])?, stream.zeros(lens[1])?]);
            let [first, second] = stream.wait_for_room(said, MINUTE, both)?;
            assert_eq!((stream.get(&first, 0)?, stream.get(&second, lens[1] - 1)?), (0, 0));
        }
        Result::Ok(())
    })?)
}
