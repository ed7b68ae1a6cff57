//! The model test across threads: random claims, trims, drops and frees race on one session.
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

/// A buffer that any thread may use.
#[derive(Clone, Copy)]
struct Shared {
    buffer: Handle<i32>,
    number: i32,
    /// Whether one thread has its owner, and may drop that at any time. Otherwise any thread may free it.
    is_owned: bool,
}

impl Shared {
    fn free(self, stream: &Stream) -> Result<()> {
        match stream.free(self.buffer) {
            Ok(()) if self.is_owned => panic!("buffer {} was freed under its owner", self.number),
            Err(Error::NotOwner { .. }) if self.is_owned => Ok(()),
            outcome => outcome,
        }
    }
}

/// One thread's owners, each with its buffer's number.
type Owners = Vec<(Buffer<i32>, i32)>;

struct World {
    session: Session,
    module: Module,
    shared: [Mutex<Shared>; 6],
    /// A stream that one thread made, and that another may use and drop.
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
    /// Shares a buffer in place of another, which it frees.
    fn share(&self, stream: &Stream, place: usize, new: Shared) -> Result<()> {
        let old = std::mem::replace(&mut *self.shared[place].lock().unwrap(), new);
        old.free(stream)
    }

    /// Makes a buffer, with or without an owner, and shares it.
    fn replace(
        &self,
        stream: &Stream,
        owners: &mut Owners,
        random: &mut fastrand::Rng,
    ) -> Result<()> {
        let number = self.last_number.fetch_add(1, Ordering::Relaxed) + 1;
        let len = [0, 1, 700, 3000, 40_000][random.usize(..5)];
        let (new, is_owned) = (stream.upload(&vec![number << 8; len])?, random.bool());
        let buffer = if is_owned {
            owners.insert(0, (new, number));
            owners.truncate(2);
            owners[0].0.handle()
        } else {
            new.into_handle()
        };
        self.share(stream, random.usize(..6), Shared { buffer, number, is_owned })
    }

    fn step(
        &self,
        session: &Session,
        own: &Stream,
        owners: &mut Owners,
        random: &mut fastrand::Rng,
        depth: usize,
    ) -> Result<()> {
        let stream = if random.bool() { own } else { &**session };
        let place = random.usize(..6);
        let shared @ Shared { buffer, number, is_owned } = *self.shared[place].lock().unwrap();
        let (value, grid) = (number << 8 | random.i32(0..256), Grid::new(1, 32));
        or_freed(match random.u8(..16) {
            0 | 1 => self.replace(stream, owners, random),
            2 => shared.free(stream),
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
            9 if is_owned => owners.first_mut().map_or(Ok(()), |(owner, number)| {
                owner.resize(owner.len())?;
                self.share(
                    stream,
                    place,
                    Shared { buffer: owner.handle(), number: *number, is_owned },
                )
            }),
            9 => stream
                .resize(buffer, buffer.len())
                .and_then(|buffer| self.share(stream, place, Shared { buffer, ..shared })),
            10 => stream.zeros(1).and_then(|table| {
                // The buffer is also declared, so that the launch is refused if it has been freed.
                stream.store_address(&table, buffer)?;
                let args = (&table, buffer.len(), Arg::also_reads(buffer));
                unsafe { stream.launch(&self.module.kernel("bump_through")?, grid, args) }
            }),
            11 => stream.lend(buffer, |_, _| stream.fill(buffer, value)).and_then(|filled| filled),
            12 => session.trim(),
            13 => {
                let stray = self.stray.lock().unwrap().take();
                stray.map_or(Ok(()), |stray| {
                    (0..5).try_for_each(|_| or_freed(self.replace(&stray, owners, random)))
                })
            }
            _ if depth == 2 => session.synchronize(),
            _ => {
                let earlier = self.stray.lock().unwrap().replace(session.stream()?);
                drop(earlier);
                let mut brief = Owners::new();
                (0..random.usize(..8))
                    .try_for_each(|_| self.step(session, own, &mut brief, random, depth + 1))
            }
        })
    }
}

#[test]
fn racing_threads_read_whole_values_never_hang_and_end_at_zero_live_bytes() -> Outcome {
    for (round, mode) in (0..).zip([Check::Off, Check::Off, Check::Guards, Check::Separate]) {
        within_a_minute(move || -> Result<()> {
            let builder = Session::builder().staging_chunk(16 << 10).staging_threads(2).check(mode);
            let session = builder.budget(if round == 0 { 16 << 20 } else { 1 << 30 }).open()?;
            let empty = || session.zeros(0).unwrap().into_handle();
            let shared = [(); 6]
                .map(|()| Mutex::new(Shared { buffer: empty(), number: 0, is_owned: false }));
            let (module, (stray, last_number)) = (session.compile(SOURCE)?, Default::default());
            let world = World { session, module, shared, stray, last_number };
            let work = |thread| -> Result<()> {
                let mut random = fastrand::Rng::with_seed(round * THREADS + thread);
                let (own, mut owners) = (world.session.stream()?, Owners::new());
                (0..500)
                    .try_for_each(|_| world.step(&world.session, &own, &mut owners, &mut random, 0))
            };
            std::thread::scope(|scope| {
                (0..THREADS).for_each(|thread| _ = scope.spawn(move || work(thread).unwrap()))
            });
            for shared in &world.shared {
                let shared @ Shared { buffer, number, .. } = *shared.lock().unwrap();
                or_freed(world.session.download(buffer).map(|values| check(&values, number)))?;
                or_freed(shared.free(&world.session))?;
            }
            world.session.trim()?;
            let stats = world.session.stats()?;
            assert_eq!((stats.live_buffers, stats.reserved_bytes, stats.pinned_bytes), (0, 0, 0));
            world.session.close()
        })?;
    }
    Ok(())
}
