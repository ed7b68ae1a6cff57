//! A random program that is recorded, and replayed among other work on other streams, gives what its
//! calls give when they are made directly.

use crate::support::*;
use devsession::{Buffer, Check, DevicePtr, Grid, Kernel, Pinned, Result, Session, Stream, View};
use proptest::prelude::*;

const SOURCE: &str = "
    __global__ void mix(unsigned* to, const unsigned* from, size_t len, unsigned salt) {
        for (size_t i = 0; i < len; ++i) to[i] = to[i] * 31 + from[i] + salt; }
    __global__ void stir(unsigned* const* table, size_t at, unsigned salt) { table[0][at] = table[0][at] * 7 + salt; }";

const LEN: usize = 24;
/// The table leads to the last, which is never swapped.
const BUFFERS: usize = 4;

#[derive(Debug, Clone, Copy)]
enum Kind {
    Fill,
    WideFill,
    FillView,
    Copy,
    CopyView,
    Write,
    Upload,
    Download,
    DownloadView,
    Mix,
    MixThroughTemporary,
    Stir,
}

/// A call on `len` elements of two places, each a buffer and an offset.
#[derive(Debug, Clone, Copy)]
struct Call {
    kind: Kind,
    to: (usize, usize),
    from: (usize, usize),
    len: usize,
    salt: u32,
}

#[derive(Debug, Clone)]
enum Event {
    Call(Call),
    Replay,
    Loop(usize),
    SetSalt(prop::sample::Index, u32),
    Swap(usize, usize),
    Evict(usize),
    Look(usize),
}

fn call() -> impl Strategy<Value = Call> {
    use Kind::*;
    let kinds = [Fill, WideFill, FillView, Copy, CopyView, Write, Upload, Download, DownloadView];
    let kind =
        prop::sample::select([&kinds[..], &[Mix, Mix, Mix, MixThroughTemporary, Stir]].concat());
    let place = || (0..BUFFERS, 0..LEN / 2);
    (kind, place(), place(), 0..=LEN / 2, any::<u32>())
        .prop_map(|(kind, to, from, len, salt)| Call { kind, to, from, len, salt })
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        4 => call().prop_map(Event::Call),
        4 => Just(Event::Replay),
        1 => (0..3usize).prop_map(Event::Loop),
        1 => any::<(prop::sample::Index, u32)>().prop_map(|(launch, salt)| Event::SetSalt(launch, salt)),
        1 => (0..BUFFERS - 1, 0..BUFFERS - 1).prop_map(|(one, other)| Event::Swap(one, other)),
        1 => (0..BUFFERS - 1).prop_map(Event::Evict),
        1 => (0..LEN).prop_map(Event::Look),
    ]
}

struct World {
    buffers: Vec<Buffer<u32>>,
    table: Buffer<DevicePtr<u32>>,
    pinned: Pinned<u32>,
    kernels: [Kernel; 2],
}

impl World {
    fn new(session: &Session, kernels: &[Kernel; 2]) -> Result<Self> {
        let buffers = (0..BUFFERS)
            .map(|seed| session.upload(&random(seed as u64, LEN)))
            .collect::<Result<Vec<_>>>()?;
        let (table, mut pinned) = (session.zeros(1)?, session.pinned(LEN)?);
        session.store_address(&table, &buffers[BUFFERS - 1])?;
        pinned.as_mut_slice()?.copy_from_slice(&random(9, LEN));
        Ok(Self { buffers, table, pinned, kernels: kernels.clone() })
    }

    fn make(&mut self, stream: &Stream, Call { kind, to, from, len, salt }: Call) -> Result<()> {
        let (host, at) = (from.1..from.1 + len, to.1);
        let [target, source] =
            [to, from].map(|(buffer, at)| self.buffers[buffer].slice(at..at + len).unwrap());
        let (size, [mix, stir], one) = ([2, len / 3], &self.kernels, Grid::new(1, 1));
        match kind {
            Kind::Fill => stream.fill(target, salt),
            Kind::WideFill => stream.fill(target.slice(..len / 3 * 3)?.cast()?, [salt, 1, 2]),
            Kind::FillView => stream.fill(View::new_2d(target, size, 3)?, salt),
            Kind::Copy => stream.copy(target, source),
            Kind::CopyView if to.0 == from.0 => Ok(()),
            Kind::CopyView => {
                stream.copy(View::new_2d(target, size, 3)?, View::new_2d(source, size, 2)?)
            }
            Kind::Write => stream.write(target, &random(salt.into(), len)),
            Kind::Upload => stream.write(target, self.pinned.slice(host)?),
            Kind::Download => stream.download_into(target, self.pinned.slice_mut(host)?),
            Kind::DownloadView => {
                let host = View::new_2d(self.pinned.slice_mut(host)?, size, 3)?;
                stream.download_into(View::new_2d(target, size, 2)?, host)
            }
            Kind::Mix => unsafe { stream.launch(mix, one, (target, source, len, salt)) },
            Kind::MixThroughTemporary => {
                let between = unsafe { stream.alloc(len) }?;
                stream.copy(&between, source)?;
                unsafe { stream.launch(mix, one, (target, &between, len, salt)) }
            }
            Kind::Stir => unsafe { stream.launch(stir, one, (&self.table, at, salt)) },
        }
    }

    fn contents(&self, session: &Session) -> Result<Vec<Vec<u32>>> {
        let on_device = self.buffers.iter().map(|buffer| session.download(buffer));
        on_device.chain([self.pinned.as_slice().map(Vec::from)]).collect()
    }
}

fn replays_equal_calls(builder: devsession::Builder, spills: bool, cases: u32) -> Outcome {
    let session = &builder.open()?;
    let (module, streams) = (session.compile(SOURCE)?, [session.stream()?, session.stream()?]);
    let (kernels, always) =
        ([module.kernel("mix")?, module.kernel("stir")?], session.upload(&[1])?);
    let (program, events) =
        (prop::collection::vec(call(), 0..25), prop::collection::vec((event(), 0..3usize), 1..25));
    for_all(cases, (program, events), |(mut program, events)| {
        let (mut ours, mut plain) =
            (World::new(session, &kernels)?, World::new(session, &kernels)?);
        let (mut recording, ()) = session
            .recording(|stream| program.iter().try_for_each(|&call| ours.make(stream, call)))?;
        for (event, stream) in events {
            let (stream, mut rounds) = (streams.get(stream).unwrap_or(session), 0);
            match event {
                Event::Call(call) => ours.make(stream, call).and(plain.make(session, call))?,
                Event::Replay => rounds = unsafe { stream.replay(&recording) }.map(|()| 1)?,
                Event::Loop(bound) => {
                    rounds = unsafe { stream.replay_while(&recording, &always, bound) }?;
                    assert_eq!(rounds, bound);
                }
                Event::SetSalt(launch, salt) => {
                    let is_launch = |call: &&mut Call| {
                        matches!(call.kind, Kind::Mix | Kind::MixThroughTemporary | Kind::Stir)
                    };
                    let mut launches: Vec<_> = program.iter_mut().filter(is_launch).collect();
                    let Some(launch) = (!launches.is_empty()).then(|| launch.index(launches.len()))
                    else {
                        continue;
                    };
                    let parameter = if matches!(launches[launch].kind, Kind::Stir) { 2 } else { 3 };
                    recording.set_argument(launch, parameter, salt)?;
                    launches[launch].salt = salt;
                }
                Event::Swap(one, other) => {
                    match recording.swap(&ours.buffers[one], &ours.buffers[other]) {
                        Err(unused) if unused.to_string().contains("neither") => {}
                        swapped => swapped?,
                    }
                    for (buffer, _) in
                        program.iter_mut().flat_map(|call| [&mut call.to, &mut call.from])
                    {
                        *buffer = if *buffer == one {
                            other
                        } else if *buffer == other {
                            one
                        } else {
                            *buffer
                        };
                    }
                }
                Event::Evict(buffer) if spills => stream.evict(&ours.buffers[buffer])?,
                Event::Evict(_) => {}
                Event::Look(at) => assert_eq!(
                    ours.pinned.slice(at..)?.as_slice()?,
                    plain.pinned.slice(at..)?.as_slice()?
                ),
            }
            (0..rounds).flat_map(|_| &program).try_for_each(|&call| plain.make(session, call))?;
        }
        assert_eq!(ours.contents(session)?, plain.contents(session)?);
        assert!(!format!("{recording:?}").contains("refused"), "{recording:?}");
        Ok(())
    });
    assert_eq!(session.stats()?.live_buffers, 1);
    Ok(())
}

#[test]
fn as_graphs() -> Outcome {
    replays_equal_calls(Session::builder().check(Check::Off), false, 300)
}

#[test]
fn while_buffers_spill() -> Outcome {
    replays_equal_calls(Session::builder().check(Check::Off).spill(64 << 20), true, 150)
}

#[test]
fn step_by_step_in_the_checking_mode() -> Outcome {
    replays_equal_calls(Session::builder().check(Check::Guards), false, 40)
}
