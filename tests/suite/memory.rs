//! Allocation, lifetimes, and the operations on a buffer's contents.

use crate::support::*;
use devsession::{Buffer, Check, Element, Error, Grid, HostPtr, Session};
use proptest::prelude::*;
use std::any::Any;

#[test]
fn zeros_clears_memory_that_was_used_before() -> Outcome {
    let session = Session::new()?;
    session.free(session.upload(&[7u16; 999])?)?;
    assert_eq!(session.download(session.zeros::<u16>(999)?)?, [0; 999]);
    Ok(())
}

fn fills<T: Element>(session: &Session, value: T) -> Outcome {
    for (len, skew) in [(0, 0), (1, 1), (5, 0), (1000, 3), (70_001, 1)] {
        let bytes = session.upload(&vec![9u8; (len + 2) * size_of::<T>() + 3])?;
        let start = skew * align_of::<T>() % (size_of::<T>() + 3);
        let start = start - start % align_of::<T>();
        session.fill(bytes.slice(start..start + len * size_of::<T>())?.cast()?, value)?;
        let mut expected = [vec![9; start], bits(&[value]).repeat(len)].concat();
        expected.resize(bytes.len(), 9);
        assert!(session.download(bytes)? == expected, "{len} × {}", std::any::type_name::<T>());
    }
    Ok(())
}

#[test]
fn fill_repeats_any_element_at_any_offset() -> Outcome {
    let session = Session::new()?;
    fills(&session, 3u8)?;
    fills(&session, 0x0102u16)?;
    fills(&session, -1.5f32)?;
    fills(&session, 0.0f64)?;
    fills(&session, 0x0102_0304_0506_0708u64)?;
    fills(&session, [1u8, 2, 1])?;
    fills(&session, [1u8, 2, 3, 4])?;
    fills(&session, [1u16, 2, 1, 2, 1, 2])
}

#[test]
fn a_copy_within_a_buffer_may_overlap() -> Outcome {
    let session = Session::new()?;
    for_all(60, (0..500usize, 0..500usize, 0..500usize), |(to, from, len)| {
        let mut expected = random::<u32>(1, 1000);
        let buffer = session.upload(&expected)?;
        session.copy(buffer.slice(to..to + len)?, buffer.slice(from..from + len)?)?;
        expected.copy_within(from..from + len, to);
        assert_eq!(session.download(buffer)?, expected);
        Ok(session.free(buffer)?)
    });
    assert_eq!(session.stats()?.live_buffers, 0);
    Ok(())
}

#[test]
fn a_cast_keeps_the_bytes_and_checks_size_and_alignment() -> Outcome {
    let session = Session::new()?;
    let bytes = session.upload(&[1u8, 0, 0, 0, 2, 0, 0, 0])?;
    assert_eq!(session.download(bytes.cast::<u32>()?)?, [1, 2]);
    assert_error!(bytes.slice(..6)?.cast::<u32>(), BadCast, "6 bytes");
    assert_error!(bytes.slice(2..6)?.cast::<u32>(), BadCast, "offset 2");
    session.free(bytes.cast::<u64>()?)?;
    assert_error!(session.download(bytes), Freed);
    Ok(())
}

#[test]
fn resize_keeps_the_contents_and_the_label_and_kills_the_old_handles() -> Outcome {
    let session = Session::new()?;
    let old = session.upload(&[1, 2, 3])?;
    session.label(old, "weights")?;
    let grown = session.resize(old, 5000)?;
    assert_eq!(session.download(grown.slice(..3)?)?, [1, 2, 3]);
    assert_error!(session.get(old.slice(1..)?, 0), Freed);
    let shrunk = session.resize(grown, 2)?;
    assert_eq!(session.download(shrunk)?, [1, 2]);
    assert_error!(
        session.write(shrunk, &[0; 3]),
        LengthMismatch,
        "buffer \"weights\" holds 2",
        "has 3"
    );
    assert_error!(session.resize(shrunk, 1 << 50), OutOfMemory);
    assert_eq!((session.download(shrunk)?, session.stats()?.live_buffers), (vec![1, 2], 1));
    Ok(())
}

#[test]
fn statistics_and_the_list_follow_the_buffers() -> Outcome {
    let session = Session::new()?;
    let (first, line) = (session.alloc::<f32>(1000)?, line!());
    session.label(first, "weights")?;
    session.free(session.alloc::<u8>(5000)?)?;
    let stats = session.stats()?;
    assert_eq!((stats.live_buffers, stats.live_bytes, stats.peak_bytes), (1, 4000, 9000));
    assert!(stats.reserved_bytes >= 4000);
    let listed: Vec<_> = session.live_buffers()?.iter().map(ToString::to_string).collect();
    assert_eq!(
        listed,
        [format!("buffer \"weights\" (1,000 × f32), allocated at {}:{line}", file!())]
    );
    session.free(first)?;
    session.trim()?;
    assert_eq!(session.stats()?.reserved_bytes, 0);
    Ok(())
}

#[test]
fn an_empty_session_can_use_its_whole_budget_whatever_it_did_before() -> Outcome {
    for budget in [1000, 1 << 20, (9 << 20) + 1] {
        let session = Session::builder().budget(budget).check(Check::Off).open()?;
        for earlier in [1, budget / 3, budget] {
            session.free(session.alloc::<u8>(earlier)?)?;
            let all = session.alloc::<u8>(budget)?;
            assert_error!(session.alloc::<u8>(256), OutOfMemory, format!("a budget of {budget}"));
            assert!(session.stats()?.reserved_bytes < budget + 256);
            session.free(all)?;
        }
    }
    Ok(())
}

#[test]
fn pinned_memory_is_reused_and_not_rounded_to_a_power_of_two() -> Outcome {
    let session = Session::new()?;
    for _ in 0..3 {
        drop(session.pinned::<u8>(33 << 20)?);
        assert_eq!(session.stats()?.pinned_bytes, 34 << 20);
    }
    session.trim()?;
    assert_eq!(session.stats()?.pinned_bytes, 0);
    Ok(())
}

#[test]
fn a_scope_frees_its_temporaries_on_every_exit() -> Outcome {
    let session = Session::new()?;
    let outer = session.upload(&[1])?;
    let (kept, resized) = session.scope(|session| {
        session.stream()?.alloc::<u8>(10)?;
        let inner: Vec<Buffer<i32>> = session.scope(|session| {
            session.upload_rows(&[[1u8]])?;
            Ok(vec![session.upload(&[2])?, session.upload(&[3, 4])?])
        })?;
        assert_eq!(session.stats()?.live_buffers, 4);
        session.resize(inner[0], 9)?;
        Ok((inner[1].slice(1..)?, session.resize(outer, 1)?.len()))
    })?;
    assert_eq!((session.download(kept)?, resized, session.stats()?.live_buffers), (vec![4], 1, 2));

    assert_error!(session.scope(|session| session.zeros::<u8>(10)?.slice(11..)), OutOfBounds);
    let panicking = || session.scope::<()>(|session| panic!("{:?}", session.alloc::<u8>(10)));
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(panicking)).is_err());
    assert_eq!(session.stats()?.live_buffers, 2);
    Ok(())
}

#[test]
fn a_buffer_keeps_its_scope_whichever_stream_resizes_or_frees_it() -> Outcome {
    let session = Session::new()?;
    let (outside, mut survivor) = (session.stream()?, None);
    session.scope(|outer| {
        outside.resize(outer.alloc::<u8>(8)?, 16)?;
        let (freed, resized) = (outer.alloc::<u8>(1)?, outer.alloc::<u8>(1)?);
        outer.scope(|inner| inner.free(freed).and(inner.resize(resized, 2).map(drop)))?;
        assert_eq!(session.stats()?.live_bytes, 18);
        outer.stream().map(|stream| survivor = Some(stream))
    })?;
    assert_eq!(session.stats()?.live_buffers, 0);
    let late = survivor.unwrap().upload(&[1])?;
    session.scope(|_| Ok(()))?;
    assert_eq!(session.get(late, 0)?, 1);
    Ok(())
}

#[test]
fn a_panic_in_a_launching_closure_leaks_nothing() -> Outcome {
    let session = Session::new()?;
    let calls: [&dyn Fn() -> devsession::Result<devsession::Rows<i32>>; 3] = [
        &|| session.with_arena(10, 100, |_| panic!("expected")),
        &|| session.size_query(10, |_| panic!("expected")),
        &|| {
            session.size_query(
                10,
                |arena| if arena.is_counting() { Ok(()) } else { panic!("expected") },
            )
        },
    ];
    for call in calls {
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(call)).is_err());
        assert_eq!(session.stats()?.live_buffers, 0);
    }
    Ok(())
}

#[test]
fn an_address_that_no_call_gave_out_is_found_all_the_same() -> Outcome {
    let session = Session::builder().check(Check::Off).open()?;
    let buffers =
        (0..3).map(|value| session.upload(&[value; 64])).collect::<Result<Vec<_>, _>>()?;
    let first = session.device_ptr(buffers[0])?;
    let read = |index: usize| {
        let mut value = -1;
        unsafe { session.copy_raw(HostPtr::new(&raw mut value), first.wrapping_add(64 * index), 1) }
            .map(|()| value)
    };
    assert_eq!([read(0)?, read(2)?], [0, 2]);
    session.free(buffers[2])?;
    assert_error!(read(2), UnknownAddress);
    session.upload(&[5; 64])?;
    assert_eq!(read(2)?, 5);
    Ok(())
}

#[test]
fn empty_buffers_work_everywhere() -> Outcome {
    let session = Session::new()?;
    let (empty, other) = (session.upload::<i32>(&[])?, session.zeros::<i32>(0)?);
    session.fill(empty, 1)?;
    session.copy(empty, other)?;
    Session::new().and_then(|far| session.copy_from_session(empty, &far, far.alloc(0)?))?;
    let mut pinned = session.pinned::<i32>(0)?;
    session.write(empty, &pinned)?;
    session.download_into(empty, &mut pinned)?;
    session.pin(&mut [], |pinned| session.write(empty, pinned))??;
    unsafe { session.copy_raw(session.device_ptr(empty)?, HostPtr::new(std::ptr::null()), 0) }?;
    unsafe {
        session.launch(&kernel(&session, WRAPPERS, "add5")?, Grid::new(1, 32), (empty, 0usize))
    }?;
    assert_eq!(
        (session.download(empty.cast::<u8>()?.slice(..)?)?, pinned.as_slice()?),
        (vec![], &[][..])
    );
    assert_eq!(
        session.exclusive_scan(empty).and_then(|(offsets, _)| session.download(offsets))?,
        [0]
    );
    session.free(session.resize(session.resize(empty, 4)?, 0)?)?;
    assert_eq!(session.free(empty), Err(Error::Freed));
    Ok(())
}

#[test]
fn everything_can_be_dropped_in_any_order_on_any_thread() {
    for_all(12, Just((0..6).collect::<Vec<usize>>()).prop_shuffle(), |order| {
        let session = Session::new()?;
        let (module, stream, mut pinned) =
            (session.compile(WRAPPERS)?, session.stream()?, session.pinned::<i32>(1 << 16)?);
        let (kernel, data) = (module.kernel("add5")?, stream.zeros::<i32>(1 << 16)?);
        unsafe { stream.launch(&kernel, Grid::new(4, 64), (data, data.len())) }?;
        stream.download_into(data, &mut pinned)?;
        let event = stream.record()?;
        let things: [Box<dyn Any + Send>; 6] = [
            Box::new(session),
            Box::new(module),
            Box::new(kernel),
            Box::new(stream),
            Box::new(pinned),
            Box::new(event),
        ];
        let mut things = things.map(Some);
        for index in order {
            let thing = things[index].take().unwrap();
            if let Some(pinned) = thing.downcast_ref::<devsession::Pinned<i32>>() {
                assert!(pinned.as_slice()?.iter().all(|&value| value == 5));
            }
            std::thread::spawn(|| drop(thing)).join().unwrap();
        }
        Ok(())
    });
}

#[test]
fn what_outlives_its_session_says_so() -> Outcome {
    let session = Session::new()?;
    let (stream, data) = (session.stream()?, session.upload(&[1])?);
    session.close()?;
    assert_error!(stream.download(data), Closed);
    assert_error!(stream.alloc::<u8>(1), Closed);
    assert_error!(stream.pinned::<u8>(1), Closed);
    Ok(())
}

#[test]
fn forgotten_pinned_memory_is_never_handed_out_again() -> Outcome {
    let session = Session::new()?;
    let mut forgotten = session.pinned::<u8>(1 << 20)?;
    let address = forgotten.as_slice()?.as_ptr();
    session.download_into(session.zeros(1 << 20)?, &mut forgotten)?;
    std::mem::forget(forgotten);
    assert_ne!(session.pinned::<u8>(1 << 20)?.as_slice()?.as_ptr(), address);
    Ok(())
}
