//! What the pool reserves, what it gives back, and what it says when it is full.

use crate::support::*;
use devsession::{Buffer, Builder, Check, Element, Error, Session, Stream};
use proptest::prelude::*;

const MIB: usize = 1 << 20;

fn builder() -> Builder {
    Session::builder().check(Check::Off).virtual_memory(true)
}

/// A buffer that no work has touched, for tests that never read it before they write it.
#[track_caller]
pub fn uncleared<T: Element>(stream: &Stream, len: usize) -> devsession::Result<Buffer<T>> {
    unsafe { stream.alloc(len) }
}

fn reserved(session: &Session) -> usize {
    session.stats().unwrap().reserved_bytes
}

/// A buffer with a mark in each MiB, which shows if another buffer gets any of its memory.
struct Marked(Buffer<u32>, u32);

impl Marked {
    fn new(session: &Session, bytes: usize, mark: u32) -> devsession::Result<Self> {
        let marked = Self(uncleared(session, bytes.div_ceil(4))?, mark);
        marked.places().try_for_each(|place| session.set(&marked.0, place, mark)).map(|()| marked)
    }

    fn places(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.0.len()).step_by(MIB / 4).chain([self.0.len() - 1])
    }

    /// Checks the marks, and drops the buffer.
    fn free(self, session: &Session) -> devsession::Result<()> {
        for place in self.places() {
            assert_eq!(session.get(&self.0, place)?, self.1);
        }
        Ok(())
    }
}

#[test]
fn a_small_survivor_keeps_little_of_the_memory_that_it_was_cut_from() -> Outcome {
    for (before, kept) in [(0, 66), (200, 66), (450, 5), (100, 1)] {
        let session = builder().budget(1000 * MIB).open()?;
        drop(uncleared::<u8>(&session, 520 * MIB)?);
        let front = uncleared::<u8>(&session, before * MIB)?;
        let survivor = Marked::new(&session, kept * MIB, 7)?;
        drop(front);
        drop(uncleared::<u8>(&session, (996 - kept) * MIB)?);
        session.trim()?;
        assert!(reserved(&session) <= (kept + 3) * MIB, "{:?}", session.stats());
        survivor.free(&session)?;
    }
    Ok(())
}

#[test]
fn a_budget_is_full_only_when_the_live_bytes_nearly_fill_it() {
    const BUDGET: usize = 512 * MIB;
    let size = prop_oneof![1..20_000usize, 8 * MIB..40 * MIB, 40 * MIB..300 * MIB];
    let steps = prop::collection::vec((size, any::<prop::sample::Index>(), any::<bool>()), 100);
    for_all(8, steps, |steps| {
        let (session, mut live) = (builder().budget(BUDGET).open()?, Vec::<Marked>::new());
        for (mark, (bytes, victim, frees)) in (0..).zip(steps) {
            if frees && !live.is_empty() {
                live.swap_remove(victim.index(live.len())).free(&session)?;
            }
            match Marked::new(&session, bytes, mark) {
                Ok(new) => live.push(new),
                Err(Error::OutOfMemory { live, .. }) => assert!(live + bytes > BUDGET / 10 * 9),
                Err(other) => return Err(other.into()),
            }
            assert!(reserved(&session) <= BUDGET);
        }
        live.into_iter().try_for_each(|marked| marked.free(&session))?;
        session.trim()?;
        assert_eq!(reserved(&session), 0);
        Ok(())
    });
}

#[test]
fn an_empty_session_has_its_whole_budget_after_any_history() {
    let step = (0..10u8, 0.0..8f64, any::<prop::sample::Index>());
    for_all(
        150,
        (prop::sample::select(&[16, 64, 1024][..]), prop::collection::vec(step, 60)),
        |(mib, steps)| {
            let (session, mut live) =
                (builder().budget(mib * MIB).open()?, Vec::<Buffer<u8>>::new());
            for (action, halvings, pick) in steps {
                let bytes = ((mib * MIB) as f64 / (1.0 + halvings).exp2()) as usize;
                let index = pick.index(live.len().max(1));
                // A refusal is part of the history.
                match action {
                    0..3 if !live.is_empty() => drop(live.swap_remove(index)),
                    3..6 if !live.is_empty() => _ = unsafe { live[index].realloc(bytes) },
                    _ => live.extend(uncleared(&session, bytes)),
                }
            }
            drop(live);
            for bytes in [mib * MIB / 5 * 4, mib * MIB] {
                drop(uncleared::<u8>(&session, bytes)?);
            }
            Ok(())
        },
    );
}

#[test]
fn sizes_that_keep_changing_reserve_little_more_than_the_peak() -> Outcome {
    let (session, mut random) = (builder().budget(4000 * MIB).open()?, fastrand::Rng::with_seed(1));
    let mut kept = std::collections::VecDeque::new();
    for batch in 1..150 {
        let sizes = [1, 3, 2].map(|factor| factor * random.usize(MIB..(batch + 1) * MIB));
        let temporaries = sizes.map(|bytes| uncleared::<u8>(&session, bytes));
        kept.push_back(Marked::new(&session, 5 * MIB + batch, batch as u32)?);
        temporaries.into_iter().try_for_each(|buffer| buffer.map(drop))?;
        if kept.len() > 4 {
            kept.pop_front().unwrap().free(&session)?;
        }
        let peak = session.stats()?.peak_bytes;
        assert!(reserved(&session) <= peak + peak / 10 + 32 * MIB, "{:?}", session.stats());
    }
    Ok(())
}

#[test]
fn work_on_freed_memory_finishes_before_its_chunks_serve_another_buffer() -> Outcome {
    let session = builder().budget(64 * MIB).open()?;
    let (slow_set, stream) =
        (kernel(&session, crate::streams::SOURCE, "slow_set")?, session.stream()?);
    for (first, second) in [(&*session, &*session), (&session, &stream), (&stream, &session)] {
        let [old, wall, other] =
            [24, 8, 24].map(|mib| uncleared::<i32>(first, mib * MIB / 4).unwrap());
        for buffer in [old, other] {
            let last = buffer.slice(buffer.len() - 1..)?;
            unsafe { first.launch(&slow_set, devsession::Grid::new(1, 1), (last, 1)) }?;
            drop(buffer);
        }
        let new = second.zeros::<i32>(54 * MIB / 4)?;
        session.synchronize()?;
        assert!(second.download(&new)?.iter().all(|&value| value == 0));
        drop((new, wall));
        session.trim()?;
    }
    Ok(())
}

#[test]
fn a_buffer_that_grows_keeps_its_contents_and_reserves_little_more_than_its_size() -> Outcome {
    for virtual_memory in [true, false] {
        let session = builder().virtual_memory(virtual_memory).open()?;
        let mut buffer = uncleared::<u32>(&session, 0)?;
        for mib in 1..=300 {
            unsafe { buffer.realloc(mib * MIB / 4) }?;
            session.set(&buffer, buffer.len() - 1, mib as u32)?;
            let most = if virtual_memory { mib + mib / 8 + 8 } else { 5 * mib + 300 };
            assert!(reserved(&session) <= most * MIB, "{:?}", session.stats());
        }
        for mib in (1..=300).rev() {
            unsafe { buffer.realloc(mib * MIB / 4) }?;
            assert_eq!(session.get(&buffer, buffer.len() - 1)?, mib as u32);
        }
        session.trim()?;
        assert!(reserved(&session) <= 4 * MIB, "{:?}", session.stats());
    }
    Ok(())
}

#[test]
fn one_buffer_can_grow_to_the_whole_budget_and_its_spare_memory_yields() -> Outcome {
    let session = builder().budget(200 * MIB).open()?;
    let mut buffer = session.upload(&[7u8])?;
    for mib in 1..=200 {
        unsafe { buffer.realloc(mib * MIB) }?;
        if mib == 180 {
            drop(uncleared::<u8>(&session, 20 * MIB)?);
        }
    }
    assert_error!(buffer.resize(200 * MIB + 1), OutOfMemory);
    assert_eq!((session.get(&buffer, 0)?, session.stats()?.live_bytes), (7, 200 * MIB));
    Ok(())
}

#[test]
fn idle_memory_beyond_the_cap_goes_back() -> Outcome {
    for virtual_memory in [true, false] {
        let session = builder().virtual_memory(virtual_memory).max_idle(8 * MIB).open()?;
        let (stream, kept) = (session.stream()?, session.upload(&[1])?);
        session.synchronize()?;
        drop(uncleared::<u8>(&session, 100 * MIB)?);
        assert!(reserved(&session) <= 10 * MIB, "with no work on it, {:?}", session.stats());
        let used_by_both = session.zeros::<u8>(50 * MIB)?;
        stream.fill(used_by_both.slice(..10)?, 1)?;
        session.fill(used_by_both.slice(10..)?, 1)?;
        drop(used_by_both);
        drop(stream.zeros::<u8>(60 * MIB)?);
        drop(session.pinned::<u8>(20 * MIB)?);
        session.synchronize()?;
        assert!(reserved(&session) <= 10 * MIB, "{:?}", session.stats());
        assert_eq!((session.get(&kept, 0)?, session.stats()?.pinned_bytes), (1, 0));
    }
    Ok(())
}

/// One of the sizes that Linux gives for this process, in bytes.
fn process_bytes(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).expect(field);
    line.trim_matches(|letter: char| !letter.is_ascii_digit()).parse::<usize>().unwrap() << 10
}

#[test]
fn under_an_address_limit_the_pool_gives_back_the_addresses_that_it_has_outgrown() {
    in_child(&[], || {
        let session = builder().cpu().open()?;
        let bytes = (process_bytes("VmSize") + 4096 * MIB) as u64;
        let limit = libc::rlimit { rlim_cur: bytes, rlim_max: bytes };
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
        for mib in 1..=600 {
            let buffer = uncleared::<u8>(&session, mib * MIB)?;
            session.set(&buffer, buffer.len() - 1, mib as u8)?;
            assert_eq!(session.get(&buffer, buffer.len() - 1)?, mib as u8);
            let mut own = Vec::<u8>::new();
            assert!(own.try_reserve(64 * MIB).is_ok(), "the pool left no addresses at {mib} MiB");
            std::hint::black_box(own);
        }
        Ok(())
    });
}

#[test]
fn on_the_cpu_backend_chunks_that_move_keep_the_process_near_its_budget() {
    const BUDGET: usize = 256 * MIB;
    in_child(&[], || {
        let (session, before) = (builder().cpu().budget(BUDGET).open()?, process_bytes("VmRSS"));
        let mut buffers =
            (0..40).map(|mark| session.upload(&[mark])).collect::<Result<Vec<Buffer<u8>>, _>>()?;
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..10_000 {
            let buffer = &mut buffers[random.usize(..40)];
            let grown = buffer.len() + random.usize(..MIB);
            match buffer.resize(if grown < 7 * MIB { grown } else { 1 }) {
                Ok(()) | Err(Error::OutOfMemory { .. }) => {}
                Err(other) => return Err(other.into()),
            }
        }
        for (mark, buffer) in (0..).zip(&buffers) {
            assert_eq!(session.get(buffer, 0)?, mark);
        }
        let most = process_bytes("VmHWM") - before;
        assert!((BUDGET / 4..=2 * BUDGET).contains(&most), "{} MiB were resident", most / MIB);
        Ok(())
    });
}

#[test]
fn the_error_names_who_holds_the_memory() -> Outcome {
    let session = builder().budget(100 * MIB).open()?;
    let weights = uncleared::<u8>(&session, 40 * MIB)?;
    session.label(&weights, "weights\n")?;
    let (parts, line) = ((0..5).map(|_| uncleared::<u8>(&session, 10 * MIB)), line!());
    let _parts = parts.collect::<Result<Vec<_>, _>>()?;
    let holders = format!(
        "52428800 bytes in 5 buffers allocated at {}:{line}; 41943040 bytes in 1 buffer labelled \"weights\\n\"",
        file!()
    );
    assert_error!(uncleared::<u8>(&session, 11 * MIB), OutOfMemory, holders, "the device has");
    let Err(Error::OutOfMemory { free, total, .. }) = uncleared::<u8>(&session, 11 * MIB) else {
        panic!()
    };
    assert!(0 < free && free <= total - 90 * MIB);
    Ok(())
}

#[test]
fn the_error_says_when_the_memory_lies_between_small_buffers() -> Outcome {
    let session = builder().budget(8 * MIB).open()?;
    let mut all = (0..8).map(|_| uncleared::<u8>(&session, MIB)).collect::<Result<Vec<_>, _>>()?;
    (0..4).for_each(|index| drop(all.remove(index)));
    assert_error!(
        uncleared::<u8>(&session, 3 * MIB),
        OutOfMemory,
        "4194304 bytes are idle, but lie between"
    );
    Ok(())
}

#[test]
fn a_bad_setting_for_virtual_memory_is_refused() {
    in_child(&[("DEVSESSION_VIRTUAL_MEMORY", "no")], || {
        assert_error!(Session::new(), Invalid, "DEVSESSION_VIRTUAL_MEMORY", "\"no\"");
        Ok(builder().open()?.close()?)
    });
}

#[test]
fn a_shareable_buffer_takes_whole_steps_of_the_budget_and_stays_where_it_is() -> Outcome {
    const STEP: usize = 2 << 20;
    for check in [Check::Off, Check::Guards, Check::Separate] {
        let session = Session::builder().check(check).budget(4 * STEP).spill(1 << 30).open()?;
        drop(uncleared::<u8>(&session, 3 * STEP)?);
        let (mut small, large) =
            (session.alloc_shareable::<i32>(3)?, session.alloc_shareable::<u8>(2 * STEP + 1)?);
        assert_eq!(
            (session.stats()?.reserved_bytes, session.stats()?.live_bytes),
            (4 * STEP, 2 * STEP + 13)
        );
        assert_error!(session.alloc_shareable::<u8>(0), OutOfMemory, "`evict`");
        assert_error!(uncleared::<u8>(&session, 1), OutOfMemory);
        assert_error!(session.evict(&small), Invalid);
        session.write(&small, &[1, 2, 3])?;
        drop(large);
        small.resize(2)?;
        assert_eq!(session.download(&small)?, [1, 2]);
        drop(small);
        session.trim()?;
        assert_eq!(session.stats()?.reserved_bytes, 0);
    }
    Ok(())
}
