//! What reaches the backend and the allocator, counted rather than timed.

use super::probe::Mutex;
use super::probe::{Log, Probe};
use super::{MAKERS, WRAPPERS};
use crate::backend::cpu::Cpu;
use crate::*;
use std::sync::Arc;

/// The calls that `work` makes once the pool has grown to suit it.
fn warm_calls(work: impl Fn(&Session) -> Result<()>) -> Vec<&'static str> {
    let log = Arc::new(Mutex::new(Log::default()));
    let builder = Session::builder().check(Check::Off).staging_threads(1).staging_chunk(32 << 20);
    let session = Probe::open(builder, Cpu::new(), &log).unwrap();
    drop(session.core().transfer.occupy(1).unwrap());
    (0..2).for_each(|_| work(&session).unwrap());
    log.lock().calls.clear();
    work(&session).unwrap();
    std::mem::take(&mut log.lock().calls)
}

#[test]
fn warm_allocation_never_reaches_the_backend() {
    assert_eq!(
        warm_calls(|session| {
            let all = (1..100).map(|size| unsafe { session.alloc::<u8>(size * size * 999) });
            all.collect::<Result<Vec<_>>>().map(drop)
        }),
        [""; 0]
    );
}

#[test]
fn a_replay_is_one_call_and_a_change_touches_only_its_own_steps() {
    let calls = warm_calls(|session| {
        let (add5, data) = (session.compile(WRAPPERS)?.kernel("add5")?, session.zeros::<i32>(9)?);
        let element = |index| data.slice(index..=index);
        let launch = |stream: &Stream, index| unsafe {
            stream.launch(&add5, Grid::new(1, 1), (element(index)?, 1usize))
        };
        let (mut recording, ()) =
            session.recording(|stream| (0..8).try_for_each(|index| launch(stream, index)))?;
        unsafe { session.replay(&recording).and(session.replay(&recording)) }?;
        recording.set_argument(0, 1, 0usize).and(recording.swap(element(7)?, element(8)?))?;
        unsafe { session.replay(&recording) }
    });
    let work: Vec<_> =
        calls.into_iter().filter(|call| call.ends_with("graph") || *call == "launch").collect();
    assert_eq!(work, ["build_graph", "graph", "graph", "change_graph", "change_graph", "graph"]);
}

#[test]
fn work_on_one_stream_needs_no_event() {
    let calls = warm_calls(|session| {
        let (add5, data) = (session.compile(WRAPPERS)?.kernel("add5")?, session.zeros::<i32>(9)?);
        (0..9).try_for_each(|start| unsafe {
            session.launch(&add5, Grid::new(1, 1), (data.slice(start..)?, 9 - start))
        })?;
        drop(data);
        session.download(&session.zeros::<i32>(9)?).map(drop)
    });
    assert_eq!(
        (calls.iter().filter(|&&call| call == "launch").count(), calls.contains(&"event")),
        (9, false)
    );
}

#[test]
fn rows_that_kernels_make_take_as_many_calls_for_ten_as_for_a_million() {
    let calls = |rows: usize| {
        warm_calls(|session| {
            let (module, grid) = (session.compile(MAKERS)?, Grid::covering(rows));
            let make = |arena: &Arena<i32>| unsafe {
                session.launch(&module.kernel("in_arena")?, grid, (arena, rows))
            };
            let _rows =
                [session.with_arena(rows, 2 * rows, make)?, session.size_query(rows, make)?];
            // The default heap holds a tenth of the rows; the others stay null and empty.
            let (table, lengths) =
                (session.zeros::<HeapPtr<i32>>(rows)?, session.zeros::<u8>(rows)?);
            session.fill(lengths.slice(..rows / 10)?, 1)?;
            unsafe { session.launch(&module.kernel("on_heap")?, grid, (&table, rows / 10)) }?;
            let _collected = unsafe {
                session.collect_rows(&table, RowLayout::new(|pointer| pointer).lengths(&lengths))
            }?;
            // Otherwise the module's drop finds the device idle or not, by chance.
            session.synchronize()
        })
    };
    assert_eq!(calls(10), calls(1_000_000));
}

#[test]
fn uploaded_rows_take_calls_for_their_bytes_only() {
    let calls = |rows: usize, len: usize| {
        warm_calls(|session| {
            let values = vec![vec![1u8; len]; rows];
            session.download_rows(&session.upload_rows(&values)?)?;
            session
                .download_deep(&session.upload_deep(|packer| {
                    values.iter().map(|row| packer.add(row)).collect::<Vec<_>>()
                })?)
                .map(drop)
        })
        .len()
    };
    assert_eq!(calls(10, 100), calls(1000, 1));
    assert!(calls(1_000_000, 1) < 1000);
}

#[test]
fn a_large_copy_goes_on_with_whatever_is_left_of_the_ring() -> Result<()> {
    let session = Session::builder().staging_chunk(4096).open()?;
    let rows: Vec<Vec<u32>> = (0..300).map(|row| (row..2 * row).collect()).collect();
    for taken in [15, 16] {
        let _others = session.core().transfer.occupy(taken)?;
        assert!(session.download(&session.upload(&rows.concat())?)? == rows.concat());
        assert!(session.download_rows(&session.upload_rows(&rows)?)?.to_vecs() == rows);
        assert_eq!(session.stats()?.staging_bytes, 16 * 4096);
    }
    Ok(())
}

#[test]
fn a_sessions_first_copies_pin_nothing_and_later_ones_pin_in_few_calls() -> Result<()> {
    for bytes in [4, 1 << 20, 4 << 20] {
        let log = Arc::new(Mutex::new(Log::default()));
        let session = Probe::open(Session::builder().check(Check::Off), Cpu::new(), &log)?;
        let (values, buffer) = (vec![7u8; bytes], session.blank(bytes)?);
        let pins_after = |copies| {
            for _ in 0..copies {
                session.write(buffer, &values)?;
                assert!(session.download(buffer)? == values);
            }
            Result::Ok(log.lock().calls.iter().filter(|&&call| call == "pin").count())
        };
        assert_eq!((pins_after(7)?, session.stats()?.staging_bytes), (0, 0));
        while session.stats()?.staging_bytes == 0 {
            assert_eq!(pins_after(1)?, 0);
        }
        // The memory that is on its way is given up, and then asked for anew.
        session.trim()?;
        assert_eq!(session.stats()?.staging_bytes, 0);
        let start = std::time::Instant::now();
        while pins_after(1)? == 0 {
            assert!(start.elapsed().as_secs() < 60, "nothing was pinned");
        }
        assert!(pins_after(50)? <= 2);
    }
    Ok(())
}
