//! The painted zones around a context's buffers, and the kernel that looks at all of them behind each launch.
//!
//! The host never waits for that kernel, so the program's work overlaps and waits as it would without it. The
//! kernel reads its list from pinned memory and writes its findings there, where they outlast a fault.

use super::books::Buffer;
use super::real::{self, OK, within};
use crate::driver::Driver;
use crate::driver::pages::PinnedPages;
use crate::driver::queue::Queue;
use crate::host::crew::Crew;
use crate::session::check::GUARD_BYTES;
use crate::types::lock::{Lock, Rank};
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

const PTX: &str = include_str!("../../kernels/guards.ptx");
static PAINT: [u8; GUARD_BYTES] = [0xa5; GUARD_BYTES];
const ZONES_PER_TABLE: usize = 1 << 16;
/// A launch's word is used again after this many others.
const ENDED_WORDS: usize = 1 << 16;

#[repr(C)]
struct Zone {
    start: AtomicU64,
    launch: AtomicU64,
    written: [AtomicU32; 2],
}

pub(super) struct Overrun {
    pub buffer: Buffer,
    pub launch: u64,
    pub is_before: bool,
    /// How many bytes from the buffer the farthest one is.
    pub reach: usize,
}

#[derive(Default)]
struct Tables {
    pages: Vec<PinnedPages>,
    /// The buffer between each pair of zones, and the pair of each buffer's address.
    buffers: Vec<Option<Buffer>>,
    pairs: HashMap<u64, usize>,
    spare: Vec<usize>,
}

pub(super) struct Guards {
    driver: Arc<Driver>,
    kernel: usize,
    painting: Queue,
    /// The numbers of the launches that have ended, and then whether a zone has a finding.
    words: PinnedPages,
    tables: Lock<Tables>,
}

impl Tables {
    fn zone(&self, index: usize) -> &Zone {
        // SAFETY: the table has that zone, and any bytes are one.
        unsafe {
            &*self.pages[index / ZONES_PER_TABLE]
                .start()
                .cast::<Zone>()
                .add(index % ZONES_PER_TABLE)
        }
    }
}

fn pin(driver: &Arc<Driver>, bytes: usize) -> crate::Result<PinnedPages> {
    PinnedPages::new(driver, bytes, &Crew::new(Some(1)))
}

impl Guards {
    /// The driver's context is current.
    pub fn new(driver: &Arc<Driver>) -> Result<Self, String> {
        let [kernel] = real::load(PTX, [c"devsession_check_guards"])
            .map_err(|code| format!("CUDA error {code}"))?;
        let make = || {
            let (words, painting) =
                (pin(driver, (ENDED_WORDS + 1) * 8)?, Queue::new(driver, false)?);
            let tables = Lock::new(Rank::LayerGuards, Tables::default());
            crate::Result::Ok(Self { driver: driver.clone(), kernel, painting, words, tables })
        };
        make().map_err(|error| error.to_string())
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        // SAFETY: there is such a word.
        unsafe { &*self.words.start().cast::<AtomicU64>().add(index) }
    }

    pub fn has_ended(&self, launch: u64) -> bool {
        self.word(launch as usize % ENDED_WORDS).load(SeqCst) == launch
    }

    /// Paints a new buffer's margins, and has them looked at from now on.
    pub fn add(&self, buffer: &Buffer) {
        let (starts, stream) =
            ([buffer.address - GUARD_BYTES as u64, buffer.end()], self.painting.share());
        // A fill could wait for a free multiprocessor, and a copy can't.
        // SAFETY: the margins are the buffer's.
        let is_painted = within(buffer.context, || unsafe {
            starts.iter().all(|&start| {
                driver!(cuMemcpyHtoDAsync_v2(start, PAINT.as_ptr(), GUARD_BYTES, stream)) == OK
            }) && driver!(cuStreamSynchronize(stream)) == OK
        });
        let tables = &mut *self.tables.lock();
        if tables.spare.is_empty()
            && tables.buffers.len() * 2 == tables.pages.len() * ZONES_PER_TABLE
        {
            let Ok(pages) = pin(&self.driver, ZONES_PER_TABLE * size_of::<Zone>()) else { return };
            tables.pages.push(pages);
        }
        if is_painted {
            let pair = tables.spare.pop().unwrap_or(tables.buffers.len());
            tables.buffers.resize(tables.buffers.len().max(pair + 1), None);
            tables.buffers[pair] = Some(*buffer);
            tables.pairs.insert(buffer.address, pair);
            for (zone, start) in (2 * pair..).map(|index| tables.zone(index)).zip(starts) {
                zone.launch.store(0, SeqCst);
                zone.start.store(start, SeqCst);
            }
        }
    }

    /// A kernel that is running may still look at its zones. The driver's free of their block waits for that.
    pub fn remove(&self, buffer: &Buffer) {
        let tables = &mut *self.tables.lock();
        if let Some(pair) = tables.pairs.remove(&buffer.address) {
            (2 * pair..2 * pair + 2).for_each(|index| tables.zone(index).start.store(0, SeqCst));
            tables.buffers[pair] = None;
            tables.spare.push(pair);
        }
    }

    /// Queues the kernel behind a launch with this number, which is not 0.
    pub fn look_after(&self, launch: u64, stream: usize) {
        let tables = self.tables.lock();
        let zones = 2 * tables.buffers.len();
        let mut starts = Vec::from_iter(tables.pages.iter().map(|pages| pages.start() as u64));
        drop(tables);
        starts.resize(starts.len().max(1), 0);
        let [has_found, ended] = [ENDED_WORDS, launch as usize % ENDED_WORDS]
            .map(|index| self.word(index).as_ptr() as u64);
        for (index, start) in starts.into_iter().enumerate() {
            let count = zones.saturating_sub(index * ZONES_PER_TABLE).min(ZONES_PER_TABLE);
            // SAFETY: the tables and the words stay until the context has ended.
            unsafe {
                real::launch(
                    self.kernel,
                    count,
                    stream,
                    [start, count as u64, launch, has_found, ended],
                )
            };
        }
    }

    /// What has been found since the last call. It makes no driver call.
    pub fn take_overruns(&self) -> Vec<Overrun> {
        if self.word(ENDED_WORDS).load(SeqCst) == 0 {
            return vec![];
        }
        let tables = self.tables.lock();
        self.word(ENDED_WORDS).store(0, SeqCst);
        let found = (0..2 * tables.buffers.len()).filter_map(|index| {
            let (zone, is_before) = (tables.zone(index), index % 2 == 0);
            let launch = Some(zone.launch.load(SeqCst)).filter(|&launch| launch != 0)?;
            let [first, last] = zone.written.each_ref().map(|at| at.load(SeqCst) as usize);
            zone.launch.store(0, SeqCst);
            let reach = if is_before { GUARD_BYTES.saturating_sub(first) } else { last + 1 };
            Some(Overrun { buffer: tables.buffers[index / 2]?, launch, is_before, reach })
        });
        found.collect()
    }
}
