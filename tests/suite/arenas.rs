//! Arenas, size queries, and the scan under them.

use crate::support::*;
use devsession::{Arena, Element, Error, Grid, Module, Result, Rows, Session};
use proptest::prelude::*;
use std::fmt::Debug;

const SOURCE: &str = "
    #include <devsession.cuh>
    template <class T> __device__ void echo(devsession::Arena<T> out, const T* values, const size_t* offsets, size_t rows) {
        const size_t row = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
        if (row >= rows) return;
        const size_t start = offsets[row], len = offsets[row + 1] - start;
        // Lanes of one warp take their rows at different places, and some take none.
        T* to = nullptr;
        if (row % 3 == 0) to = out.take(row, len);
        else for (size_t i = 1; i <= len % 5 + 1; ++i) if (len && i == len % 5 + 1) to = out.take(row, len);
        if (to) for (size_t i = 0; i < len; ++i) to[i] = values[start + i];
    }
    #define ECHO(name, T) __global__ void name(devsession::Arena<T> out, const T* values, const size_t* offsets, size_t rows) \
        { echo(out, values, offsets, rows); }
    ECHO(bytes, unsigned char) ECHO(triples, uchar3) ECHO(ints, int) ECHO(wide, ulonglong2)

    __global__ void ask(devsession::Arena<int> out, const long long* lengths, size_t shift) {
        const long long len = lengths[threadIdx.x];
        if (int* to = out.take(threadIdx.x + shift, len)) for (int i = 0; i < len; ++i) to[i] = threadIdx.x;
    }";

fn echo<T: Element>(
    session: &Session,
    module: &Module,
    name: &str,
    arena: &Arena<T>,
    rows: &Rows<T>,
) -> Result<()> {
    unsafe {
        session.launch(
            &module.kernel(name)?,
            Grid::covering(rows.len()),
            (arena, rows.values(), rows.offsets(), rows.len()),
        )
    }
}

fn ask(session: &Session, arena: &Arena<i32>, lengths: &[i64], shift: usize) -> Result<()> {
    let (ask, lengths) = (kernel(session, SOURCE, "ask")?, session.upload(lengths)?);
    unsafe { session.launch(&ask, Grid::new(1, lengths.len()), (arena, &lengths, shift)) }
}

fn come_back<T: Element + PartialEq + Debug>(name: &str) -> Outcome {
    let session = Session::new()?;
    let module = session.compile(SOURCE)?;
    for_all(12, (row_lengths(), 0..5000usize), |(lengths, guess)| {
        let (expected, mut runs) = (random_rows::<T>(&lengths), 0);
        let input = session.upload_rows(&expected)?;
        let bumped = session.with_arena(lengths.len(), guess, |arena| {
            runs += 1;
            echo(&session, &module, name, arena, &input)
        })?;
        assert_eq!(runs, if guess < lengths.iter().sum() { 2 } else { 1 });
        let queried = session
            .size_query(lengths.len(), |arena| echo(&session, &module, name, arena, &input))?;
        for rows in [input, bumped, queried] {
            assert!(session.download_rows(&rows)?.to_vecs() == expected);
            assert_eq!(rows.values().len(), lengths.iter().sum::<usize>());
        }
        Ok(())
    });
    assert_eq!(session.stats()?.live_buffers, 0);
    Ok(())
}

#[test]
fn rows_of_any_element_size_come_back_in_row_order() -> Outcome {
    come_back::<u8>("bytes")?;
    come_back::<[u8; 3]>("triples")?;
    come_back::<i32>("ints")?;
    come_back::<[u64; 2]>("wide")
}

#[test]
fn a_full_arena_tells_the_exact_size() -> Outcome {
    let (session, lengths) = (Session::new()?, (0..100).collect::<Vec<_>>());
    let small = session.arena(100, 4949)?;
    ask(&session, &small, &lengths, 0)?;
    assert!(matches!(
        session.arena_rows(&small),
        Err(Error::ArenaFull { capacity: 4949, needed: 4950, .. })
    ));
    let exact = session.arena(100, 4950)?;
    ask(&session, &exact, &lengths, 0)?;
    assert_eq!(session.download_rows(&session.arena_rows(&exact)?)?[99], [99; 99]);
    Ok(())
}

#[test]
fn a_misused_arena_names_the_row() -> Outcome {
    let session = Session::new()?;
    assert_error!(
        session.with_arena(3, 9, |arena| ask(&session, arena, &[1, 1, 1], 1)),
        BadRow,
        "row 3",
        "only 3 rows"
    );
    assert_error!(
        session.with_arena(3, 9, |arena| ask(&session, arena, &[1, -1, 1], 0)),
        BadRow,
        "row 1",
        "negative"
    );
    let twice =
        |arena: &Arena<i32>| ask(&session, arena, &[1, 1], 0).and(ask(&session, arena, &[1], 1));
    assert_error!(session.size_query(2, twice), BadRow, "row 1 was taken twice");
    let (module, floats) = (session.compile(SOURCE)?, session.upload_rows(&[[0f32]])?);
    assert_error!(
        session.with_arena(1, 1, |arena| echo(&session, &module, "ints", arena, &floats)),
        ArgumentType,
        "an arena of i32"
    );
    let mut lengths = [1];
    let ever_more = |arena: &Arena<i32>| {
        lengths[0] *= 3;
        ask(&session, arena, &lengths, 0)
    };
    assert_error!(session.with_arena(1, 0, ever_more), ArenaFull);
    assert_eq!(session.stats()?.live_buffers, 1);
    Ok(())
}

#[test]
fn a_filling_pass_that_wants_another_size_is_caught_with_its_neighbours_intact() -> Outcome {
    let session = Session::new()?;
    for wanted in [1, 3] {
        let rows = session.rows_from_counts::<i32, _>(&session.upload(&[2u8, 2, 2])?)?;
        session.fill(rows.values(), -1)?;
        let message =
            format!("row 1 asked for {wanted} elements in the filling pass, but was counted as 2");
        assert_error!(
            session.fill_rows(&rows, |arena| ask(&session, arena, &[2, wanted, 2], 0)),
            BadRow,
            message
        );
        assert_eq!(session.download_rows(&rows)?.to_vecs(), [[0, 0], [-1, -1], [2, 2]]);
    }
    let skips_the_last = |arena: &Arena<i32>| {
        ask(&session, arena, if arena.is_counting() { &[1, 1] } else { &[1] }, 0)
    };
    assert_error!(session.size_query(2, skips_the_last), BadRow, "row 1 asked for 0");
    Ok(())
}

const STATEFUL: &str = "
    #include <devsession.cuh>
    __device__ int runs;
    __global__ void draw(devsession::Arena<int> out, int* seeds, int** totals) {
        const int seed = ++seeds[threadIdx.x];
        atomicAdd(totals[0], seed);
        if (!threadIdx.x) ++runs;
        if (int* row = out.take(threadIdx.x, seed)) for (int i = 0; i < seed; ++i) row[i] = seed;
    }
    __global__ void advance(int* seeds) { seeds[threadIdx.x] += 1; }
    __global__ void count(devsession::Arena<int> out, int* note) { out.take(0, *note = 2); }
    __global__ void fill(devsession::Arena<int> out, int* note) { if (int* row = out.take(0, *note)) row[1] = 7; }
    __global__ void either(devsession::Arena<int> out, int* note) {
        if (out.counting()) *note = 2;
        if (int* row = out.take(0, *note)) row[1] = 7;
    }";

#[test]
fn a_kernels_other_writes_count_once() -> Outcome {
    let session = Session::new()?;
    for capacity in [Some(100), Some(1), None] {
        let (module, other) = (session.compile(STATEFUL)?, session.stream()?);
        let (seeds, total) = (session.upload(&[0, 1, 2])?, session.upload(&[100])?);
        let totals = session.zeros::<devsession::DevicePtr<i32>>(1)?;
        session.store_address(&totals, &total)?;
        let launch = |arena: &Arena<i32>| unsafe {
            other.launch(&module.kernel("advance")?, Grid::new(1, 1), (seeds.slice(2..)?,))?;
            session.launch(&module.kernel("draw")?, Grid::new(1, 3), (arena, &seeds, &totals))
        };
        let rows = match capacity {
            Some(capacity) => session.with_arena(3, capacity, launch)?,
            None => session.size_query(3, launch)?,
        };
        assert_eq!(session.download_rows(&rows)?.to_vecs(), [vec![1], vec![2; 2], vec![4; 4]]);
        assert_eq!(session.download(&seeds)?, [1, 2, 4]);
        assert_eq!((session.get(&total, 0)?, session.get(module.symbol("runs")?, 0)?), (107, 1));
        assert_eq!(session.stats()?.live_buffers, 4);
    }
    Ok(())
}

#[test]
fn a_replay_and_a_copy_in_the_closure_count_once_and_so_does_a_static() -> Outcome {
    let session = Session::new()?;
    let (module, seeds) = (session.compile(STATEFUL)?, session.upload(&[0, 1, 2, 5])?);
    let (total, drawing) = (session.upload(&[100])?, seeds.slice(..3)?);
    let totals = session.upload(&[session.device_ptr(&total)?])?;
    let (advance, ()) = session.recording(|session| unsafe {
        session.launch(&module.kernel("advance")?, Grid::new(1, 1), (seeds.slice(2..3)?,))
    })?;
    let earlier = session.upload(&[8, 9])?;
    let rows = session.with_arena::<i32>(3, 1, |arena| unsafe {
        session.replay(&advance)?;
        session.launch(&module.kernel("draw")?, Grid::new(1, 3), (arena, drawing, &totals))?;
        session.copy(earlier.slice(..1)?, earlier.slice(1..)?).and(session.set(&earlier, 1, 3))
    })?;
    assert_eq!(session.download_rows(&rows)?.to_vecs(), [vec![1], vec![2; 2], vec![4; 4]]);
    assert_eq!((session.download(&earlier)?, session.get(&total, 0)?), (vec![9, 3], 107));

    let source = "#include <devsession.cuh>
        __global__ void count(devsession::Arena<int> out) { static int runs; ++runs; if (int* to = out.take(0, 2)) to[0] = to[1] = runs; }
        __global__ void plain(devsession::Arena<int> out) { if (int* to = out.take(0, 2)) to[0] = to[1] = 7; }";
    let module = session.compile(source)?;
    let (count, plain) = (module.kernel("count")?, module.kernel("plain")?);
    let sevens = session.with_arena::<i32>(1, 1, |arena| unsafe {
        session.launch(&plain, Grid::new(1, 1), (arena,))
    })?;
    assert_eq!(session.download(sevens.values())?, [7, 7]);
    let run = |capacity| {
        session.with_arena::<i32>(1, capacity, |arena| unsafe {
            session.launch(&count, Grid::new(1, 1), (arena,))
        })
    };
    assert_eq!(session.download(run(1)?.values())?, [1, 1]);
    assert_eq!(session.download(run(2)?.values())?, [2, 2]);
    let asked = session.size_query::<i32>(1, |arena| unsafe {
        session.launch(&count, Grid::new(1, 1), (arena,))
    })?;
    assert_eq!(session.download(asked.values())?, [3, 3]);
    assert_error!(module.symbol::<u8>(""), UnknownSymbol);
    Ok(())
}

#[test]
fn a_second_run_loses_no_write_of_another_thread() -> Outcome {
    let session = Session::new()?;
    let (advance, seeds) = (kernel(&session, STATEFUL, "advance")?, session.zeros::<i32>(1)?);
    let ask = kernel(&session, SOURCE, "ask")?;
    let length = session.upload(&[5i64])?;
    let launch = |arena: &Arena<i32>| unsafe {
        session.launch(&advance, Grid::new(1, 1), (&seeds,))?;
        session.launch(&ask, Grid::new(1, 1), (arena, &length, 0))
    };
    on_threads(4, || (0..25).try_for_each(|_| session.with_arena(1, 0, launch).map(drop)))?;
    assert_eq!(session.get(&seeds, 0)?, 100);
    Ok(())
}

#[test]
fn two_threads_that_write_the_same_buffers_in_turned_order_both_finish() -> Outcome {
    let session = Session::new()?;
    let (module, pair) =
        (session.compile(STATEFUL)?, [session.zeros::<i32>(1)?, session.zeros(1)?]);
    let (advance, note) = (module.kernel("advance")?, module.kernel("count")?);
    let next = std::sync::atomic::AtomicUsize::new(0);
    on_threads(2, || {
        let (first, own) =
            (next.fetch_add(1, std::sync::atomic::Ordering::Relaxed), session.zeros::<i32>(1)?);
        let launch = |arena: &Arena<i32>| unsafe {
            session.launch(&advance, Grid::new(1, 1), (&pair[first],))?;
            std::thread::yield_now();
            session.launch(&advance, Grid::new(1, 1), (&pair[1 - first],))?;
            session.launch(&note, Grid::new(1, 1), (arena, &own))
        };
        (0..100).try_for_each(|_| session.with_arena(1, 1, launch).map(drop))
    })?;
    assert_eq!([session.get(&pair[0], 0)?, session.get(&pair[1], 0)?], [200, 200]);
    Ok(())
}

#[test]
fn a_buffer_that_the_closure_resizes_is_still_written_once() -> Outcome {
    let session = Session::new()?;
    let (module, note) = (session.compile(STATEFUL)?, session.zeros::<i32>(1)?);
    for step in [1, 1 << 20] {
        let (mut seeds, _neighbour) = (session.zeros::<i32>(1)?, session.zeros::<i32>(1)?);
        let _rows = session.with_arena::<i32>(1, 1, |arena| unsafe {
            seeds.resize(seeds.len() + step)?;
            session.launch(&module.kernel("advance")?, Grid::new(1, 1), (&seeds,))?;
            session.launch(&module.kernel("count")?, Grid::new(1, 1), (arena, &note))
        })?;
        assert_eq!(session.get(&seeds, 0)?, 1, "{step}");
    }
    Ok(())
}

#[test]
fn writes_are_put_back_on_a_full_device_and_after_a_loan() -> Outcome {
    let session = Session::builder().cpu().budget(8 << 20).open()?;
    let large = session.zeros::<i32>(5 << 18)?;
    let rows = session.with_arena(1, 0, |arena| {
        session.lend(&large, |at, _| unsafe { *(at.address() as *mut i32) += 1 })?;
        ask(&session, arena, &[2], 0)
    })?;
    assert_eq!((rows.values().len(), session.get(&large, 0)?), (2, 1));
    Ok(())
}

#[test]
fn passes_that_are_told_apart_can_hand_results_on() -> Outcome {
    let session = Session::new()?;
    let module = session.compile(STATEFUL)?;
    for (names, asks) in
        [(["count", "fill"], false), (["either"; 2], false), (["count", "fill"], true)]
    {
        let (note, spare, mut pass) = (session.zeros::<i32>(1)?, session.zeros::<i32>(1)?, 0);
        let rows = session.size_query::<i32>(1, |arena| unsafe {
            if asks {
                assert_eq!(arena.is_counting(), pass == 0);
                session.launch(&module.kernel("advance")?, Grid::new(1, 1), (&spare,))?;
            }
            pass += 1;
            session.launch(&module.kernel(names[pass - 1])?, Grid::new(1, 1), (arena, &note))
        })?;
        assert_eq!(session.download(rows.values())?, [0, 7]);
    }
    Ok(())
}

#[test]
fn the_scan_equals_a_running_sum() -> Outcome {
    let session = Session::new()?;
    let check = |len: usize| {
        let counts = random::<u32>(len as u64, len);
        let sums = counts
            .iter()
            .scan(0, |sum, &count| Some(std::mem::replace(sum, *sum + u64::from(count))));
        let total = counts.iter().map(|&count| u64::from(count)).sum();
        let (offsets, reported) = session.exclusive_scan(&session.upload(&counts)?)?;
        assert!(
            session.download(&offsets)? == sums.chain([total]).collect::<Vec<_>>()
                && reported as u64 == total
        );
        Ok(())
    };
    for_all(20, prop_oneof![0..20usize, 2046..2051usize, 0..20_000usize], check);
    check((1 << 21) + 77)?;
    assert_error!(
        session.exclusive_scan(&session.upload(&[1i8, 2, -3, -4])?),
        BadRow,
        "row 2 has the negative length -3"
    );
    assert_error!(
        session.exclusive_scan(&session.upload(&[1u64 << 63, 1 << 63])?),
        Invalid,
        "64 bits"
    );
    Ok(())
}
