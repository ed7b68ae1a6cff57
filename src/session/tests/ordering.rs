//! Random programs over several streams and threads equal running their calls one by one.

use super::WRAPPERS;
use super::probe::Mutex;
use super::probe::{Log, Probe};
use crate::backend::cpu::Cpu;
use crate::*;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use std::sync::Arc;

const STREAMS: usize = 4;
const BUFFERS: usize = 3;
const LEN: usize = 2048;
const SOURCE: &str = "
    __global__ void mix(int* to, const int* from, size_t len) { for (size_t i = 0; i < len; ++i) to[i] ^= from[i] >> 1; }
    __global__ void through(int* const* table, size_t len) { for (size_t i = 0; i < len; ++i) table[0][i] ^= 9; }";

#[derive(Debug, Clone)]
struct Call {
    action: u8,
    stream: usize,
    buffer: usize,
    starts: [usize; 2],
    len: usize,
    value: i32,
}

fn programs() -> impl Strategy<Value = Vec<Call>> {
    let len = prop_oneof![1..40usize, 1..LEN];
    let call = (
        prop_oneof![12 => 0..12u8, 2 => Just(13), 4 => 14..18u8],
        0..STREAMS,
        0..BUFFERS,
        [0..LEN, 0..LEN],
        len,
        any::<i32>(),
    );
    let call = call.prop_map(|(action, stream, buffer, starts, len, value)| Call {
        action,
        stream,
        buffer,
        starts: starts.map(|start| start % (LEN - len + 1)),
        len,
        value,
    });
    prop::collection::vec(call, 0..150)
}

fn runner(cases: u32) -> TestRunner {
    TestRunner::new(Config {
        cases,
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..Config::default()
    })
}

fn builder() -> Builder {
    Session::builder().check(Check::Off).staging_chunk(4096).staging_threads(2)
}

/// What the buffers and the pinned memory hold at the end, if every read gave what the model has.
fn outcome(
    session: &Session,
    streams: &[Stream],
    program: &[Call],
) -> Result<Option<Vec<Vec<i32>>>> {
    let (module, one) = (session.compile(&format!("{WRAPPERS}{SOURCE}"))?, Grid::new(1, 1));
    let (mut model, mut host_model, mut agreed) = (vec![vec![0; LEN]; BUFFERS], vec![0; LEN], true);
    let (mut buffers, mut host) = (
        (0..BUFFERS)
            .map(|_| session.zeros::<i32>(LEN).map(Buffer::into_handle))
            .collect::<Result<Vec<_>>>()?,
        session.pinned::<i32>(LEN)?,
    );
    for &Call { action, stream, buffer, starts, len, value } in program {
        let (stream, other) = (streams.get(stream).unwrap_or(session), (buffer + 1) % BUFFERS);
        let [here, there] = starts.map(|start| start..start + len);
        let (part, source) =
            (buffers[buffer].slice(here.clone())?, buffers[other].slice(there.clone())?);
        let (read, expected) = (model[other][there.clone()].to_vec(), &mut model[buffer][here]);
        // Every other element, from the first.
        let (size, evens) = ([1, len.div_ceil(2)], (0..len).step_by(2));
        let column = View::new_2d(part, size, 2)?;
        // Some calls are recorded, replayed, and dropped while the replay waits to run.
        let is_recorded = matches!(action, 0..=4 | 7..=9 | 14..) && value % 4 == 0;
        let recorder = is_recorded.then(|| replay::OpenRecording::begin(stream)).transpose()?;
        let (direct, stream) = (stream, recorder.as_ref().map_or(stream, |open| &open.stream));
        match action {
            0 => stream.fill(part, value).map(|()| expected.fill(value))?,
            1 => stream.write(part, &vec![value; len]).map(|()| expected.fill(value))?,
            2 => stream.copy(part, source).map(|()| expected.copy_from_slice(&read))?,
            3 => stream
                .write(part, host.slice(there.clone())?)
                .map(|()| expected.copy_from_slice(&host_model[there]))?,
            4 => stream
                .download_into(part, host.slice_mut(there.clone())?)
                .map(|()| host_model[there].copy_from_slice(expected))?,
            5 => agreed &= stream.download(part)? == expected,
            6 => {
                let mut range = host.slice_mut(there.clone())?;
                agreed &= range.as_slice()? == &host_model[there.clone()];
                range.as_mut_slice()?.fill(value);
                host_model[there].fill(value);
            }
            7 => {
                unsafe { stream.launch(&module.kernel("add5")?, one, (part, len)) }?;
                expected.iter_mut().for_each(|value| *value = value.wrapping_add(5));
            }
            8 | 9 => {
                unsafe { stream.launch(&module.kernel("mix")?, one, (part, source, len)) }?;
                expected.iter_mut().zip(read).for_each(|(value, read)| *value ^= read >> 1);
            }
            10 => {
                let table = stream.blank(1)?;
                stream.store_address(table, part)?;
                unsafe { stream.launch(&module.kernel("through")?, one, (table, len)) }?;
                stream.free(table).map(|()| expected.iter_mut().for_each(|value| *value ^= 9))?;
            }
            11 => {
                let longer = stream.resize(buffers[buffer], LEN + len)?;
                buffers[buffer] = stream.resize(longer, LEN)?;
            }
            // It is refused if the session does not spill, or the buffer's address was stored.
            13 => assert!(matches!(stream.evict(part), Ok(()) | Err(Error::Invalid { .. }))),
            14 => {
                stream.fill(column, value)?;
                evens.for_each(|at| expected[at] = value);
            }
            15 => {
                stream.copy(column, View::new_2d(source, size, 2)?)?;
                evens.for_each(|at| expected[at] = read[at]);
            }
            16 => {
                stream.write(column, View::new_2d(host.slice(there.clone())?, size, 2)?)?;
                evens.for_each(|at| expected[at] = host_model[there.start + at]);
            }
            17 => {
                let to = View::new_2d(host.slice_mut(there.clone())?, size, 2)?;
                stream.download_into(column, to)?;
                evens.for_each(|at| host_model[there.start + at] = expected[at]);
            }
            _ => session.synchronize()?,
        }
        if let Some(recorder) = recorder {
            unsafe { direct.replay(&recorder.end()?) }?;
        }
    }
    // Late streams first, so that whatever is not ordered runs against the order of the calls.
    streams.iter().rev().try_for_each(Stream::synchronize)?;
    for (buffer, expected) in buffers.into_iter().zip(&model) {
        agreed &= session.download(buffer)? == *expected;
        session.free(buffer)?;
    }
    agreed &= host.as_slice()? == host_model;
    Ok(agreed.then(|| [model, vec![host_model]].concat()))
}

/// Runs each program on a thread of its own, all on the same streams and pool.
fn all_agree(session: Session, programs: &[Vec<Call>]) -> bool {
    let streams: Vec<_> = (1..STREAMS).map(|_| session.stream().unwrap()).collect();
    std::thread::scope(|scope| {
        let threads: Vec<_> = programs
            .iter()
            .map(|program| scope.spawn(|| outcome(&session, &streams, program).unwrap().is_some()))
            .collect();
        threads.into_iter().all(|thread| thread.join().unwrap())
    })
}

fn always_agree(cases: u32, open: impl Fn() -> Result<Session>) {
    let check = |programs: Vec<_>| {
        if all_agree(open()?, &programs) {
            Ok(())
        } else {
            Err(TestCaseError::fail("a read differs"))
        }
    };
    runner(cases).run(&prop::collection::vec(programs(), 1..4), check).unwrap();
}

#[test]
fn on_a_backend_that_runs_everything_as_late_as_it_may() {
    always_agree(150, || builder().open_on(Box::new(Cpu::lazy())));
}

#[test]
fn and_while_buffers_are_spilled() {
    // Each of three threads has 24 KiB that may have to stay, and more while it resizes.
    let spilling = || builder().budget(128 << 10).spill(1 << 20);
    always_agree(100, || spilling().open_on(Box::new(Cpu::lazy())));
    always_agree(20, || spilling().open());
}

#[test]
fn on_the_real_backend() {
    always_agree(40, || builder().open());
}

#[test]
fn uploads_that_outrun_their_streams_keep_their_own_data() -> Result<()> {
    let session = builder().open_on(Box::new(Cpu::lazy()))?;
    let streams = [session.stream()?, session.stream()?];
    // The first stream takes every slot, and the second must do without.
    let uploads = (0..40).map(|index| streams[usize::from(index / 8 % 2)].upload(&[index; 2000]));
    for (index, buffer) in (0u8..).zip(uploads.collect::<Result<Vec<_>>>()?) {
        assert_eq!(session.download(&buffer)?, [index; 2000]);
    }
    Ok(())
}

/// The tests above mean something only if a missing wait shows. So for every two calls on different
/// streams whose order matters, this takes out the waits between them.
#[test]
fn but_never_once_a_wait_that_matters_is_taken_out() {
    let call = |action, stream, buffer, value| Call {
        action,
        stream,
        buffer,
        starts: [0; 2],
        len: 9,
        value,
    };
    let mut setup: Vec<_> =
        (0..BUFFERS).map(|buffer| call(0, STREAMS, buffer, 20 << buffer)).collect();
    setup.extend([call(6, STREAMS, 0, 1000), call(12, STREAMS, 0, 0)]);
    let run = |calls: &[Call], skipped_waits| {
        let log = Arc::new(Mutex::new(Log { skipped_waits, ..Log::default() }));
        let session = Probe::open(builder().staging_threads(1), Cpu::lazy(), &log).unwrap();
        let streams = [session.stream().unwrap(), session.stream().unwrap()];
        outcome(&session, &streams, &[&setup, calls].concat()).unwrap()
    };
    let (queued, mut mattered) = ([0, 1, 2, 3, 4, 7, 8, 10, 14, 15, 16, 17], 0);
    for first in
        queued.into_iter().flat_map(|action| [0, 1].map(|buffer| call(action, 0, buffer, 3)))
    {
        for second in
            queued.into_iter().flat_map(|action| [0, 1].map(|buffer| call(action, 1, buffer, 4)))
        {
            let calls = [first.clone(), second.clone()];
            let in_order = run(&calls, 0..0).expect("it is right with its waits");
            let matters = run(&[second, first.clone()], 0..0) != Some(in_order);
            assert_eq!(run(&calls, 0..usize::MAX).is_none(), matters, "{calls:?}");
            mattered += usize::from(matters);
        }
    }
    assert!(mattered > 100, "only {mattered} pairs");
}
