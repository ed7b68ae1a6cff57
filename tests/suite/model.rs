//! Random programs over the whole API, valid and invalid calls alike, against a model of plain
//! vectors.

mod steps;
mod threads;

use crate::support::*;
use devsession::*;
use proptest::prelude::*;
use std::ops::Range;

const HEAP: &str = "
    #include <devsession.cuh>
    __device__ int variable[8];
    __global__ void to_heap(int** slot, const int* from, size_t len) {
        *slot = len ? (int*)malloc(4 * len) : nullptr;
        for (size_t i = 0; i < len; ++i) (*slot)[i] = from[i];
    }
    __global__ void to_arena(devsession::Arena<int> out, const int* from, size_t len) {
        if (int* to = out.take(0, len)) for (size_t i = 0; i < len; ++i) to[i] = from[i];
    }";

/// A handle that was once issued, and its contents while it lives.
struct Known(Handle<i32>, Option<Vec<i32>>);

struct World {
    session: Session,
    other: Session,
    streams: Vec<Stream>,
    wrappers: Wrappers,
    module: Module,
    known: Vec<Known>,
    spills: bool,
}

#[derive(Debug, Clone)]
struct Step {
    action: u8,
    stream: usize,
    buffers: [prop::sample::Index; 2],
    /// Fractions of a length, in 64ths, which may pass its end.
    ends: [usize; 2],
    len: usize,
    value: i32,
}

/// The error that the model expects, if any, and whether the call gave it.
fn agree<T>(outcome: Result<T>, expected: Option<fn(&Error) -> bool>) -> Option<T> {
    match (outcome, expected) {
        (Ok(value), None) => Some(value),
        (Err(error), Some(is_expected)) if is_expected(&error) => None,
        (outcome, _) => panic!("the model expected otherwise than {:?}", outcome.map(drop)),
    }
}

fn unless(fine: bool, error: fn(&Error) -> bool) -> Option<fn(&Error) -> bool> {
    (!fine).then_some(error)
}

impl World {
    fn step(&mut self, step: &Step) -> Result<()> {
        let stream = self.streams.get(step.stream).unwrap_or(&self.session);
        if self.known.is_empty() || step.action < 3 {
            let values = if step.action == 0 {
                vec![0; step.len]
            } else {
                random(step.value as u64, step.len)
            };
            let buffer =
                if step.action == 0 { stream.zeros(step.len)? } else { stream.upload(&values)? };
            self.known.push(Known(buffer.into_handle(), Some(values)));
            return Ok(());
        }
        let [index, second] = step.buffers.map(|pick| pick.index(self.known.len()));
        let whole = self.known[index].0;
        let range: Range<usize> = step.ends[0] * whole.len() / 64..step.ends[1] * whole.len() / 64;
        let in_bounds = range.start <= range.end && range.end <= whole.len();
        let Some(part) = agree(
            whole.slice(range.clone()),
            unless(in_bounds, |e| matches!(e, Error::OutOfBounds { .. })),
        ) else {
            return Ok(());
        };
        let before = self.known[index].1.as_ref().map(|values| values[range.clone()].to_vec());
        let freed = unless(before.is_some(), |error| *error == Error::Freed);
        let reads = |outcome: Result<Vec<i32>>| assert_eq!(agree(outcome, freed), before);
        let (fresh, one) = (random::<i32>(step.value as u64, part.len()), Grid::new(1, 1));
        let mapped = |change: fn(i32) -> i32| {
            before.iter().flatten().copied().map(change).collect::<Vec<_>>()
        };

        let written = match step.action {
            3 => agree(stream.write(part, &fresh), freed).map(|()| fresh),
            4 => {
                let mut pinned = stream.pinned(part.len())?;
                pinned.as_mut_slice()?.copy_from_slice(&fresh);
                agree(stream.write(part, &pinned), freed).map(|()| fresh)
            }
            5 => agree(stream.fill(part, step.value), freed).map(|()| vec![step.value; part.len()]),
            6 => agree(self.wrappers.run(stream, "add5", part), freed)
                .map(|()| mapped(|value| value.wrapping_add(5))),
            7 => agree(self.wrappers.run(stream, "mul5", part), freed)
                .map(|()| mapped(|value| value.wrapping_mul(5))),
            8 => {
                let Known(source, contents) = &self.known[second];
                let source = source.slice(..source.len().min(part.len()))?;
                let mismatch = unless(source.len() == part.len(), |e| {
                    matches!(e, Error::LengthMismatch { .. })
                });
                let expected = freed
                    .or(unless(contents.is_some(), |error| *error == Error::Freed))
                    .or(mismatch);
                agree(stream.copy(part, source), expected)
                    .and(contents.as_ref())
                    .map(|values| values[..part.len()].to_vec())
            }
            9 => {
                let far = self.other.upload(&fresh)?;
                assert!(matches!(stream.download(&far), Err(Error::WrongSession { .. })));
                agree(stream.copy_from_session(part, &self.other, &far), freed).map(|()| fresh)
            }
            10 => {
                let outside =
                    unless(step.len < part.len(), |e| matches!(e, Error::OutOfBounds { .. }));
                let (set, mut after) = (
                    agree(stream.set(part, step.len, step.value), freed.or(outside)),
                    before.clone(),
                );
                set.and_then(|()| after.take()).map(|mut after| {
                    after[step.len] = stream.get(part, step.len).unwrap();
                    assert_eq!(after[step.len], step.value);
                    after
                })
            }
            11 => {
                agree(stream.free(part), freed.or(Some(|e| matches!(e, Error::NotOwner { .. }))));
                agree(stream.free(whole), freed);
                self.known[index].1 = None;
                None
            }
            12 => {
                if let Some(resized) = agree(stream.resize(whole, step.len), freed) {
                    let mut values = self.known[index].1.take().unwrap();
                    values.resize(step.len, 0);
                    self.known.push(Known(resized, Some(values)));
                }
                None
            }
            26..=30 => {
                // Two bands of columns, side by side.
                let (width, pitch) = (1 + step.len % 5, 2 + 2 * (step.len % 5) + step.len % 3);
                let both = View::new_2d(part, [2 * width, part.len() / pitch], pitch)?;
                let (left, right) = (both.part(..width, ..)?, both.part(width.., ..)?);
                let places = (0..left.len()).map(|index| index / width * pitch + index % width);
                let beside = before.iter().flat_map(|old| places.clone().map(|at| old[at + width]));
                let (beside, fresh) = (beside.collect::<Vec<_>>(), &fresh[..left.len()]);
                let (outcome, values) = match step.action {
                    26 => (stream.write(left, fresh), fresh.to_vec()),
                    27 => (stream.fill(left, step.value), vec![step.value; left.len()]),
                    28 => (stream.copy(left, right), beside),
                    29 => {
                        let read = stream.download(right);
                        (read.and_then(|read| stream.write(left, &read)), beside)
                    }
                    _ => {
                        let mut pinned = stream.pinned(left.len())?;
                        let read = stream.download_into(right, &mut pinned);
                        (read.and_then(|()| self.session.write(left, &pinned)), beside)
                    }
                };
                agree(outcome, freed).and(before.clone()).map(|mut after| {
                    places.zip(values).for_each(|(at, value)| after[at] = value);
                    after
                })
            }
            31 | 32 => {
                let (file, offset) = (tempfile::tempfile().unwrap(), step.len as u64);
                let mut saved = vec![];
                let outcome = match step.action {
                    31 => (stream.write_file(part, &file, offset))
                        .and_then(|()| stream.fill(part, step.value))
                        .and_then(|()| self.session.read_file(part, &file, offset)),
                    _ => (stream.write_to(part, &mut saved))
                        .and_then(|()| self.session.read_from(part, bits(&fresh))),
                };
                agree(outcome, freed).and(before.clone()).map(|before| {
                    assert!(step.action == 31 || saved == bits(&before));
                    if step.action == 31 { before } else { fresh }
                })
            }
            action => {
                let spills = self.spills;
                let read = || match action {
                    13 => stream
                        .download(part.cast::<[u8; 4]>()?)
                        .map(|all| all.into_iter().map(i32::from_ne_bytes).collect()),
                    14 => {
                        let mut host = fresh;
                        stream
                            .pin(&mut host, |pinned| stream.download_into(part, pinned))?
                            .map(|()| host)
                    }
                    15 => {
                        let rows = stream.alloc_rows::<i32>(&[
                            part.len() / 2,
                            0,
                            part.len().div_ceil(2),
                        ])?;
                        stream.copy(rows.values(), part)?;
                        Ok(stream.download_rows(&rows)?.to_vecs().concat())
                    }
                    16 => {
                        let values = stream.download(part)?;
                        let host = stream
                            .download_deep(&stream.upload_deep(|packer| [packer.add(&values)])?)?;
                        Ok(host.follow(host.root()[0], part.len())?.to_vec())
                    }
                    17 => unsafe {
                        let slot = stream.zeros::<HeapPtr<i32>>(1)?;
                        stream.launch(
                            &self.module.kernel("to_heap")?,
                            one,
                            (&slot, part, part.len()),
                        )?;
                        Ok(stream.collect(
                            &slot,
                            RowLayout::new(|pointer| pointer).constant_length(part.len()),
                        )?[0]
                            .to_vec())
                    },
                    18 | 19 => {
                        let launch = |arena: &Arena<i32>| unsafe {
                            stream.launch(
                                &self.module.kernel("to_arena")?,
                                one,
                                (arena, part, part.len()),
                            )
                        };
                        let rows = if action == 18 {
                            stream.with_arena(1, step.len, launch)
                        } else {
                            stream.size_query(1, launch)
                        };
                        let rows = rows?;
                        stream.download(stream.row(&rows, 0)?)
                    }
                    20 => {
                        let (variable, shared) =
                            (self.module.symbol::<i32>("variable")?, part.len().min(8));
                        stream.copy(variable.slice(..shared)?, part.slice(..shared)?)?;
                        Ok([
                            self.session.download(variable.slice(..shared)?)?,
                            stream.download(part.slice(shared..)?)?,
                        ]
                        .concat())
                    }
                    21 => {
                        let mut host = fresh;
                        stream.lend(part, |from, _| unsafe {
                            stream.copy_raw(HostPtr::new(host.as_mut_ptr()), from, part.len())
                        })??;
                        Ok(host)
                    }
                    22 | 23 => {
                        match stream.evict(part) {
                            Err(Error::Invalid { .. }) if !spills => {}
                            evicted => evicted?,
                        }
                        (action == 23).then(|| stream.prefetch(part)).transpose()?;
                        stream.download(part)
                    }
                    24 => {
                        stream.keep_resident(part, true)?;
                        stream
                            .download(part)
                            .and_then(|read| stream.keep_resident(part, false).map(|()| read))
                    }
                    _ => {
                        assert!(matches!(
                            stream.zeros::<i32>(1 << 40),
                            Err(Error::OutOfMemory { .. })
                        ));
                        self.session
                            .trim()
                            .and_then(|()| stream.label(part, "label"))
                            .and_then(|()| stream.download(part))
                    }
                };
                reads(read());
                None
            }
        };
        if let (Some(written), Some(values)) = (written, &mut self.known[index].1) {
            values[range].copy_from_slice(&written);
        }
        Ok(())
    }
}

#[test]
fn any_program_agrees_with_the_model_and_ends_at_zero_live_bytes() {
    let ends = prop_oneof![Just([0, 64]), [0..40usize, 25..68]];
    let step = (
        0..33u8,
        0..3usize,
        any::<[prop::sample::Index; 2]>(),
        ends,
        prop_oneof![0..9usize, 0..5000usize],
        any::<i32>(),
    );
    let step = step.prop_map(|(action, stream, buffers, ends, len, value)| Step {
        action,
        stream,
        buffers,
        ends,
        len,
        value,
    });
    let checks =
        prop::sample::select(&[Check::Off, Check::Off, Check::Guards, Check::Separate][..]);
    // Whether it spills, uses virtual memory, and caps idle memory.
    let pools = (any::<bool>(), prop::bool::weighted(0.75), prop::bool::weighted(0.25));
    let programs = (prop::collection::vec(step, 0..120), checks, pools);
    for_all(80, programs, |(steps, check, (spills, virtual_memory, capped))| {
        // The smaller budget holds four of the largest buffers.
        let builder = if spills {
            Session::builder().budget(96 << 10).spill(64 << 20)
        } else {
            Session::builder().budget(64 << 20)
        };
        let session = if capped { builder.max_idle(0) } else { builder }
            .virtual_memory(virtual_memory)
            .staging_chunk(4096)
            .staging_threads(2)
            .check(check)
            .open()?;
        let (wrappers, module) = (Wrappers::new(&session)?, session.compile(HEAP)?);
        let streams = vec![session.stream()?, session.stream()?];
        let mut world = World {
            session,
            other: Session::new()?,
            streams,
            wrappers,
            module,
            known: vec![],
            spills,
        };
        for step in &steps {
            world.step(step)?;
            let live = world.known.iter().filter_map(|known| known.1.as_ref());
            assert_eq!(
                world.session.stats()?.live_bytes,
                live.map(|values| 4 * values.len()).sum::<usize>()
            );
        }
        for Known(buffer, values) in world.known.iter().filter(|known| known.1.is_some()) {
            assert_eq!(&world.session.download(*buffer).ok(), values);
            world.session.free(*buffer)?;
        }
        world.session.trim()?;
        let stats = world.session.stats()?;
        assert_eq!(
            (
                stats.live_buffers,
                stats.live_bytes,
                stats.reserved_bytes,
                stats.pinned_bytes,
                stats.spill_host_bytes
            ),
            (0, 0, 0, 0, 0)
        );
        Ok(world.session.close()?)
    });
}
