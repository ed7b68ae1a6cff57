//! The model test across threads: random scopes, claims, trims and frees race on one session.
//!
//! Every write fills a whole buffer with one value that carries the buffer's number. So whatever
//! order the calls take, a read gives `Freed` or one such value throughout.

use crate::support::*;
use devsession::*;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, Ordering};

const THREADS: u64 = 6;
const SOURCE: &str = "__global__ void bump(int* values, size_t len) {
    for (size_t i = threadIdx.x; i < len; i += blockDim.x) values[i] ^= 1; }
    __global__ void bump_through(int* const* table, size_t len) {
    for (size_t i = threadIdx.x; i < len; i += blockDim.x) table[0][i] ^= 1; }";

struct World {
    session: Session,
    module: Module,
    /// Buffers that any thread may use or free, each with its number.
    shared: [Mutex<(Buffer<i32>, i32)>; 6],
    /// A stream from some thread's scope, which may have ended.
    stray: Mutex<Option<Stream>>,
    last_number: AtomicI32,
}

fn or_freed(outcome: Result<()>) -> Result<()> {
    outcome.or_else(|error| if error == Error::Freed { Ok(()) } else { Err(error) })
}

fn check(values: &[i32], number: i32) {
    assert!(
        values.iter().all(|&value| value == values[0] && value >> 8 == number),
        "buffer {number}"
    );
}

impl World {
    /// Makes a buffer and shares it in place of another, which it frees.
    fn replace(&self, stream: &Stream, random: &mut fastrand::Rng) -> Result<()> {
        let number = self.last_number.fetch_add(1, Ordering::Relaxed) + 1;
        let len = [0, 1, 700, 3000, 40_000][random.usize(..5)];
        let new = stream.upload(&vec![number << 8; len])?;
        let (old, _) =
            std::mem::replace(&mut *self.shared[random.usize(..6)].lock().unwrap(), (new, number));
        stream.free(old)
    }

    fn step(
        &self,
        session: &Session,
        own: &Stream,
        random: &mut fastrand::Rng,
        depth: usize,
    ) -> Result<()> {
        let stream = if random.bool() { own } else { &**session };
        let place = &self.shared[random.usize(..6)];
        let (buffer, number) = *place.lock().unwrap();
        let (value, grid) = (number << 8 | random.i32(0..256), Grid::new(1, 32));
        or_freed(match random.u8(..16) {
            0 | 1 => self.replace(stream, random),
            2 => stream.free(buffer),
            3 | 4 => stream.download(buffer).map(|values| check(&values, number)),
            5 => stream.write(buffer, &vec![value; buffer.len()]),
            6 => stream.fill(buffer, value),
            7 => unsafe {
                stream.launch(&self.module.kernel("bump")?, grid, (buffer, buffer.len()))
            },
            8 => {
                let mut pinned = stream.pinned(buffer.len())?;
                stream.download_into(buffer, &mut pinned).and_then(|()| {
                    check(pinned.as_slice()?, number);
                    stream.write(buffer, &pinned)
                })
            }
            9 => stream.resize(buffer, buffer.len()).and_then(|resized| {
                let (old, _) = std::mem::replace(&mut *place.lock().unwrap(), (resized, number));
                stream.free(old)
            }),
            10 => stream.scope(|stream| {
                // The buffer is also declared, so that the launch is refused if it has been freed.
                let table = stream.alloc(1)?;
                stream.store_address(table, buffer)?;
                let args = (table, buffer.len(), Arg::also_reads(buffer));
                unsafe { stream.launch(&self.module.kernel("bump_through")?, grid, args) }
            }),
            11 => stream.lend(buffer, |_, _| stream.fill(buffer, value)).and_then(|filled| filled),
            12 => session.trim(),
            13 => {
                let stray = self.stray.lock().unwrap().take();
                stray.map_or(Ok(()), |stray| {
                    (0..5).try_for_each(|_| or_freed(self.replace(&stray, random)))
                })
            }
            _ if depth == 2 => session.synchronize(),
            _ => session.scope(|session| {
                let earlier = self.stray.lock().unwrap().replace(session.stream()?);
                drop(earlier);
                (0..random.usize(..8)).try_for_each(|_| self.step(session, own, random, depth + 1))
            }),
        })
    }
}

#[test]
fn racing_threads_read_whole_values_never_hang_and_end_at_zero_live_bytes() -> Outcome {
    for (round, mode) in (0..).zip([Check::Off, Check::Off, Check::Guards, Check::Separate]) {
        within_a_minute(move || -> Result<()> {
            let builder = Session::builder().staging_chunk(16 << 10).staging_threads(2).check(mode);
            let session = builder.budget(if round == 0 { 16 << 20 } else { 1 << 30 }).open()?;
            let shared = [(); 6].map(|()| Mutex::new((session.alloc(0).unwrap(), 0)));
            let (module, (stray, last_number)) = (session.compile(SOURCE)?, Default::default());
            let world = World { session, module, shared, stray, last_number };
            let work = |thread| -> Result<()> {
                let mut random = fastrand::Rng::with_seed(round * THREADS + thread);
                let own = world.session.stream()?;
                (0..500).try_for_each(|_| world.step(&world.session, &own, &mut random, 0))
            };
            std::thread::scope(|scope| {
                (0..THREADS).for_each(|thread| _ = scope.spawn(move || work(thread).unwrap()))
            });
            for shared in &world.shared {
                let (buffer, number) = *shared.lock().unwrap();
                or_freed(world.session.download(buffer).map(|values| check(&values, number)))?;
                or_freed(world.session.free(buffer))?;
            }
            world.session.trim()?;
            let stats = world.session.stats()?;
            assert_eq!((stats.live_buffers, stats.reserved_bytes, stats.pinned_bytes), (0, 0, 0));
            world.session.close()
        })?;
    }
    Ok(())
}
