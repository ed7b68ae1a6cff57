//! Spreads a launch's blocks over host threads, its workers.
//!
//! A worker runs one block after another. A block that spins may be waiting for one that has not started,
//! so it starts another worker. With a grid-wide barrier, each block has a worker from the start.

use super::block::{Code, Neighbours, Scheduler};
use super::library::Library;
use super::shared::{MARKS, SharedMemory};
use super::stacks::{self, BlockStacks};
use super::traps;
use super::watch::Watcher;
use crate::host::cores;
use crate::host::threads::{self, Thread};
use crate::types::grid::Geometry;
use crate::types::lock::{Lock, Rank, Signal};
use crate::{Error, Result};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

/// The most workers of a launch. `watch.cpp` has room for as many.
const MAX_WORKERS: usize = 512;
/// A launch starts with one worker for every this many of its threads.
const THREADS_PER_CORE: u64 = 1 << 16;
/// How long a launch whose blocks all wait gives other launches to write what they wait for.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) fn resident_blocks(threads: usize) -> usize {
    (stacks::MAX_RESERVED / threads).min(MAX_WORKERS)
}

#[derive(Default)]
struct Workers {
    threads: Vec<Thread<()>>,
    started: usize,
    ended: usize,
    /// How many can't go on unless another does, and since when that is all of them.
    blocked: usize,
    all_blocked: Option<Instant>,
    /// How many wait at the grid's barrier, and how often it has opened.
    arrived: usize,
    openings: u64,
    /// The stacks for all blocks, if they run at once.
    stacks: BlockStacks,
}

struct Grid {
    /// It ends before the library that has its code.
    watcher: Option<Watcher>,
    library: Arc<Library>,
    code: Code,
    geometry: Geometry,
    arguments: Vec<usize>,
    blocks: u64,
    next: AtomicU64,
    fault: OnceLock<Error>,
    workers: Lock<Workers>,
    changed: Signal,
}

/// # Safety
/// The code is the library's, `arguments` are the addresses of its values, and the kernel is sound on them.
pub(super) unsafe fn run(
    library: Arc<Library>,
    code: Code,
    geometry: Geometry,
    arguments: Vec<usize>,
    watcher: Option<Watcher>,
) -> Result<()> {
    let [blocks, threads] =
        [geometry.blocks, geometry.threads].map(|axes| axes.map(u64::from).iter().product::<u64>());
    let mut workers = Workers { started: 1, ..Workers::default() };
    let wanted = match blocks.saturating_mul(threads) / THREADS_PER_CORE {
        _ if geometry.cooperative => blocks,
        0 | 1 => 1,
        many => many.min(cores() as u64),
    };
    if geometry.cooperative {
        // All stacks are reserved at once: two launches that each held some could wait for each other.
        workers.stacks.reserve((blocks * threads) as usize);
    }
    let (next, fault, changed) = Default::default();
    let workers = Lock::new(Rank::CpuGrid, workers);
    let grid = Arc::new(Grid {
        watcher,
        library,
        code,
        geometry,
        arguments,
        blocks,
        next,
        fault,
        workers,
        changed,
    });
    // If a thread can't be started, the others run its blocks.
    if let (Err(error), true) =
        ((1..wanted).try_for_each(|_| grid.add_worker()), geometry.cooperative)
    {
        let reason = format!("no thread for one of {blocks} blocks ({error})");
        _ = grid.fault.set(Error::Fault { reason, kernels: vec![] });
    }
    grid.work();
    let last = || grid.workers.lock().threads.pop();
    let ended: Vec<_> = std::iter::from_fn(last).map(|thread| thread.join()).collect();
    if let Some(panic) = ended.into_iter().find_map(std::thread::Result::err) {
        std::panic::resume_unwind(panic);
    }
    let fault = grid.fault.get().filter(|_| !grid.watcher.as_ref().is_some_and(Watcher::has_found));
    fault.map_or(Ok(()), |fault| Err(fault.clone()))
}

impl Grid {
    fn add_worker(self: &Arc<Self>) -> std::io::Result<()> {
        let (grid, mut workers) = (self.clone(), self.workers.lock());
        if workers.started < MAX_WORKERS {
            let thread = threads::spawn(c"devsession-cpu", move || grid.work())?;
            workers.threads.push(thread);
            (workers.started, workers.all_blocked) = (workers.started + 1, None);
        }
        Ok(())
    }

    fn work(self: &Arc<Self>) {
        _ = self.run_blocks().map_err(|fault| self.fault.set(fault));
        let mut workers = self.workers.lock();
        (workers.ended, workers.all_blocked) = (workers.ended + 1, None);
        self.changed.notify_all();
    }

    fn run_blocks(self: &Arc<Self>) -> Result<()> {
        let Self { library, geometry, .. } = &**self;
        traps::prepare();
        let stacks = match geometry.cooperative {
            true => self
                .workers
                .lock()
                .stacks
                .split_off(geometry.threads.iter().product::<u32>() as usize),
            false => BlockStacks::default(),
        };
        let shared = match MARKS.map(|mark| library.layout.offsets.get(mark)) {
            [Some(fixed), Some(dynamic), Some(end)] => {
                let base = library.thread_base()?;
                let marks = [fixed, dynamic, end].map(|offset| base + offset);
                // SAFETY: they are this thread's.
                Some(unsafe { SharedMemory::guard(marks, geometry.shared_bytes as usize) })
            }
            _ => None,
        };
        let mut scheduler = Scheduler::new(
            library,
            self.code,
            &self.arguments,
            *geometry,
            stacks,
            shared.as_ref(),
            self,
        );
        let joined =
            self.watcher.as_ref().map(|watcher| watcher.join(scheduler.block(), shared.as_ref()));
        let _joined = joined.transpose()?;
        while self.fault.get().is_none() {
            let block = self.next.fetch_add(1, Ordering::Relaxed);
            if block >= self.blocks {
                break;
            }
            // SAFETY: the promise of `run`'s caller.
            unsafe { scheduler.run(block) }?;
            if geometry.cooperative {
                break;
            }
        }
        let damaged = shared.as_ref().filter(|shared| !shared.is_intact());
        damaged.map_or(Ok(()), |shared| {
            Err(Error::Fault {
                reason: format!("{} that wrote there", shared.overrun()),
                kernels: vec![],
            })
        })
    }
}

impl Neighbours for Arc<Grid> {
    fn wait_for_all(&self) -> bool {
        self.set_blocked(true);
        let mut workers = self.workers.lock();
        let opening = workers.openings;
        workers.arrived += 1;
        if workers.arrived as u64 == self.blocks {
            (workers.arrived, workers.openings) = (0, opening + 1);
            self.changed.notify_all();
        }
        while workers.openings == opening && workers.ended == 0 && self.geometry.cooperative {
            self.changed.wait(&mut workers);
        }
        (workers.blocked, workers.all_blocked) = (workers.blocked - 1, None);
        workers.openings != opening
    }

    fn let_others_run(&self) -> bool {
        if !self.geometry.cooperative && self.next.load(Ordering::Relaxed) < self.blocks {
            _ = self.add_worker();
        }
        std::thread::yield_now();
        self.fault.get().is_none()
    }

    fn set_blocked(&self, is_blocked: bool) {
        let mut workers = self.workers.lock();
        workers.blocked = if is_blocked { workers.blocked + 1 } else { workers.blocked - 1 };
        workers.all_blocked = None;
    }

    fn are_stuck(&self) -> bool {
        let mut workers = self.workers.lock();
        workers.blocked == workers.started - workers.ended
            && workers.all_blocked.get_or_insert_with(Instant::now).elapsed() > PATIENCE
    }
}
