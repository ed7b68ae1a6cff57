//! What a recording keeps, checks and shares of the memory that its steps use.

use crate::recording::{Holder, Kernels, in_each_mode, replay};
use crate::support::*;
use devsession::{Check, DevicePtr, Error, Grid, Session, Stream, untyped};

#[test]
fn what_is_freed_inside_belongs_to_the_recording() -> Outcome {
    in_each_mode(|session, kernels| {
        let (consumed, total) = (session.upload(&[100])?, session.zeros::<i32>(1)?);
        let (recording, dead) = session.recording(|session| {
            let guarded = session.own(session.upload(&[1])?)?;
            let scoped = session.scope(|session| {
                let scoped = session.upload(&[5])?;
                let table = session.upload(&[session.device_ptr(scoped)?])?;
                kernels.run(session, "through_table", (table,))?;
                kernels.run(session, "add_from", (total, scoped))?;
                Ok(devsession::untyped::to_bits(scoped.cast()?))
            })?;
            kernels.run(session, "add_from", (total, &guarded))?;
            kernels.run(session, "add_from", (total, consumed))?;
            session.free(consumed).and(session.free(session.alloc::<u8>(99)?))?;
            Ok([*guarded, consumed, unsafe { devsession::untyped::from_bits(scoped) }?.cast()?])
        })?;
        for handle in dead {
            assert_eq!(
                (session.fill(handle, 0), session.free(handle)),
                (Err(Error::Freed), Err(Error::Freed))
            );
        }
        for round in 1..3 {
            session.scope(|session| (0..20).try_for_each(|_| session.upload(&[-1]).map(drop)))?;
            replay(session, &recording)?;
            assert_eq!(session.get(total, 0)?, 111 * round);
        }
        drop(recording);
        assert_eq!(session.stats()?.live_buffers, 1);
        Ok(())
    })
}

#[test]
fn a_loop_that_allocates_in_each_round_needs_memory_for_a_few() -> Outcome {
    let session = Session::builder().check(Check::Off).budget(96 << 20).open()?;
    let (kernels, total) = (Kernels::new(&session)?, session.zeros::<i32>(1)?);
    let (recording, ()) = session.recording(|stream| {
        let mut last = stream.own(stream.alloc::<i32>(4 << 20)?)?;
        stream.set(&last, 0, 0)?;
        for round in 1..=40 {
            let next = stream.own(stream.alloc::<i32>(4 << 20)?)?;
            stream.fill(next.slice(..1)?, round)?;
            kernels.run(stream, "add_from", (&next, &last))?;
            last = next;
        }
        kernels.run(stream, "add_from", (total, &last))
    })?;
    replay(&session, &recording).and(replay(&session, &recording))?;
    assert_eq!(session.get(total, 0)?, 2 * 820);
    Ok(())
}

#[test]
fn a_temporary_that_was_filled_at_once_keeps_its_own_memory() -> Outcome {
    let session = Session::builder().check(Check::Off).budget(16 << 20).open()?;
    let (kernels, total) = (Kernels::new(&session)?, session.zeros::<i32>(1)?);
    let (recording, ()) = session.recording(|stream| {
        (1..=4).try_for_each(|value| {
            let filled = stream.own(stream.alloc::<i32>(1 << 19)?)?;
            session.set(&filled, 0, value)?;
            kernels.run(stream, "add_from", (total, &filled))
        })
    })?;
    replay(&session, &recording)?;
    assert_eq!(session.get(total, 0)?, 10);
    assert_error!(session.alloc::<u8>(12 << 20), OutOfMemory, "4 buffers that recordings keep");
    Ok(())
}

#[test]
fn a_large_upload_needs_no_second_copy_on_the_device() -> Outcome {
    let session = Session::builder().check(Check::Off).budget(8 << 20).open()?;
    let values = random::<u8>(1, 6 << 20);
    let (recording, data) = session.recording(|stream| stream.upload(&values))?;
    replay(&session, &recording)?;
    assert!(session.download(data)? == values);
    Ok(())
}

#[test]
fn an_input_that_only_a_table_leads_to_is_kept_if_it_is_freed_inside() -> Outcome {
    in_each_mode(|session, kernels| {
        let input = session.own(session.upload(&[3])?)?;
        let (table, total) =
            (session.upload(&[session.device_ptr(&input)?])?, session.zeros::<i32>(1)?);
        let (recording, ()) = session.recording(|stream| {
            kernels.run(stream, "add_through", (total, table))?;
            drop(input);
            Ok(())
        })?;
        (0..20).try_for_each(|_| session.upload(&[-1]).map(drop))?;
        replay(session, &recording)?;
        assert_eq!(session.get(total, 0)?, 3);
        Ok(())
    })
}

#[test]
fn a_buffer_whose_address_was_recorded_is_missed_when_it_is_gone() -> Outcome {
    let session = Session::new()?;
    let kernels = Kernels::new(&session)?;
    type Way<'a> =
        &'a dyn Fn(&Stream, devsession::Buffer<i32>, DevicePtr<i32>) -> devsession::Result<()>;
    let ways: [Way<'_>; 3] = [
        &|stream, target, _| {
            kernels.run(stream, "through_table", (stream.upload(&[stream.device_ptr(target)?])?,))
        },
        &|stream, _, address| {
            kernels.run(stream, "through_table", (stream.upload_deep(|_| [address])?,))
        },
        &|stream, _, address| {
            kernels.run(
                stream,
                "through_struct",
                (untyped::bytes_arg(&address.address().to_ne_bytes()),),
            )
        },
    ];
    for way in ways {
        let target = session.upload(&[4])?;
        let address = session.device_ptr(target)?;
        let (mut recording, ()) = session.recording(|stream| way(stream, target, address))?;
        replay(&session.stream()?, &recording)?;
        assert_eq!(session.get(target, 0)?, 8);
        assert_error!(recording.swap(target, session.zeros(1)?), Invalid, "through a pointer");
        assert_error!(
            recording.set_argument(0, 0, untyped::bytes_arg(&[0; 8])),
            Invalid,
            "pointer"
        );
        session.free(target)?;
        assert_error!(replay(&session, &recording), FreedSinceRecording, "1 × i32");
    }
    let null = (untyped::bytes_arg(&[0; 8]),);
    let (mut recording, ()) =
        session.recording(|stream| kernels.run(stream, "through_struct", null))?;
    let holder = Holder { value: session.device_ptr(session.zeros(1)?)? };
    let bytes = holder.value.address().to_ne_bytes();
    assert_error!(recording.set_argument(0, 0, untyped::bytes_arg(&bytes)), Invalid, "pointer");
    Ok(())
}

#[test]
fn what_is_gone_before_the_recording_ends_is_named_and_can_be_replaced() -> Outcome {
    let session = Session::new()?;
    let (data, empty, result) =
        (session.upload(&[5])?, session.alloc::<i32>(0)?, session.zeros::<i32>(1)?);
    let (kernels, module) = (Kernels::new(&session)?, session.compile("__device__ int variable;")?);
    let [first, second] =
        [untyped::Recorder::begin(&session)?, untyped::Recorder::begin(&session)?];
    first.copy(result, data).and(second.copy(result, data))?;
    second.copy(result, module.symbol("variable")?)?;
    unsafe { second.launch(&kernels.0.kernel("add")?, Grid::new(0, 1), (empty, 1)) }?;
    let variable = module.symbol::<i32>("variable")?;
    session.free(data)?;
    drop(module);
    let (first, mut second) = (first.end()?, second.end()?);
    replay(&session, &first)?;
    assert_eq!(session.get(result, 0)?, 5);
    assert_error!(replay(&session, &second), FreedSinceRecording, "1 × i32");
    second.swap(data, session.upload(&[6])?)?;
    assert_error!(replay(&session, &second), FreedSinceRecording, "variable `variable`");
    second.swap(variable, session.upload(&[7])?).and(session.free(empty))?;
    assert_error!(replay(&session, &second), FreedSinceRecording, "0 × i32");
    second.swap(empty, session.alloc(0)?).and(replay(&session, &second))?;
    assert_eq!(session.get(result, 0)?, 7);
    Ok(())
}

#[test]
fn a_buffer_that_is_kept_resident_inside_stays_for_the_recordings_life() -> Outcome {
    let session = Session::builder().spill(64 << 20).open()?;
    let data = session.own(session.zeros::<i32>(1)?)?;
    let (recording, ()) = session.recording(|stream| {
        stream.keep_resident(&data, true).and(stream.keep_resident(&data, false))
    })?;
    assert_error!(session.evict(&data), Invalid, "graph");
    drop(recording);
    Ok(session.evict(&data)?)
}

#[test]
fn replays_that_spill_step_by_step_take_turns_with_their_temporaries() -> Outcome {
    let session = Session::builder().check(Check::Off).budget(8 << 20).spill(64 << 20).open()?;
    let (kernels, total) = (Kernels::new(&session)?, session.zeros::<i32>(1)?);
    let (recording, ()) = session.recording(|stream| {
        stream.scope(|stream| {
            let parts =
                (0..6).map(|_| stream.zeros::<i32>(1 << 19)).collect::<Result<Vec<_>, _>>()?;
            parts.iter().try_for_each(|&part| kernels.run(stream, "add", (part, 1)))?;
            parts.iter().try_for_each(|&part| kernels.run(stream, "add_from", (total, part)))
        })
    })?;
    let work = || (0..10).try_for_each(|_| replay(&session.stream()?, &recording));
    on_threads(2, work)?;
    assert_eq!(session.get(total, 0)?, 120);
    Ok(())
}

#[test]
fn the_librarys_own_kernels_are_not_among_the_launches() -> Outcome {
    let session = Session::new()?;
    let (kernels, rows) = (Kernels::new(&session)?, session.upload_rows(&[[1], [2]])?);
    let (recording, copy) = session.recording(|stream| {
        let copy = stream
            .rows_as(rows, devsession::RowLayout::<_, DevicePtr<i32>>::new(|pointer| pointer))?;
        kernels.run(stream, "through_table", (copy,)).map(|()| copy)
    })?;
    assert_eq!(recording.launches().len(), 1);
    replay(&session, &recording)?;
    assert_eq!(session.download(copy.values())?, [2, 2]);
    Ok(())
}
