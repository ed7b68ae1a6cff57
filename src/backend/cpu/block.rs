//! Runs the threads of one block on one core.
//!
//! The threads run one after another on a single fiber, and another fiber starts only when a thread
//! has to wait. Once every thread has exited or is waiting, those whose waits are complete are
//! resumed, and that round repeats. The kernel's side of this is `kernels/support/cpu/block.h`.

use super::heap;
use super::library::Library;
use super::polling::Polling;
use super::shared::SharedMemory;
use super::stacks::{BlockStacks, STACK_BYTES};
use super::traps::{self, Trap};
use crate::types::grid::Geometry;
use crate::{Error, Result};
use corosensei::stack::Stack;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use std::cell::UnsafeCell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::time::Duration;

const WARP: usize = 32;
/// A loop around a barrier may be waiting for another block with plain reads, so after this many rounds one starts.
const LONG_RUN: u32 = 1 << 16;
/// How long a block sleeps between rounds that change nothing.
const NAP: Duration = Duration::from_millis(1);

pub(super) type EntryPoint = unsafe extern "C" fn(*mut ThreadBlock, usize, *const usize);

/// A kernel (`function`), and the wrapper that calls it for each thread, given the arguments' addresses.
#[derive(Clone, Copy)]
pub(super) struct Code {
    pub entry: EntryPoint,
    pub function: usize,
}

/// The launch's other blocks.
pub(super) trait Neighbours {
    /// The grid's barrier. Returns `false` if a block will never arrive.
    fn wait_for_all(&self) -> bool;

    /// For a block that spins. Returns `false` if the launch has failed.
    fn let_others_run(&self) -> bool;

    /// Notes that this block can't go on until another has, or that it can again.
    fn set_blocked(&self, is_blocked: bool);

    /// Whether all have been blocked for long.
    fn are_stuck(&self) -> bool;
}

#[repr(u32)]
#[derive(Clone, Copy, PartialEq)]
#[expect(dead_code, reason = "kernels make these values")]
enum Reason {
    BlockBarrier,
    WarpBarrier,
    Convergence,
    GridBarrier,
    Pause,
    /// Before a `volatile` access.
    Step,
}

#[repr(C)]
struct Wait {
    reason: Reason,
    thread: u32,
    mask: u32,
    value: u64,
    values: [u64; WARP],
}

#[repr(C)]
pub(super) struct ThreadBlock {
    blocks: [u32; 3],
    threads: [u32; 3],
    index: [u32; 3],
    next: u32,
    count: u32,
    rank: u32,
    polls: u32,
    round: u32,
    has_read_clock: bool,
    stack_top: usize,
    wait: unsafe extern "C" fn(*mut ThreadBlock, *mut Wait),
    fail: unsafe extern "C" fn(*mut ThreadBlock, *const c_char, *const c_char, c_int, usize),
    allocate: extern "C" fn(usize) -> *mut c_void,
    release: unsafe extern "C" fn(*mut ThreadBlock, *mut c_void, usize),
    /// The running fiber's yielder. Kernels don't see this field.
    yielder: *const Yielder<(), Stop>,
}

enum Stop {
    Wait(*mut Wait),
    /// With the return address of the call that failed, and the place that the kernel gave, if any.
    Fail(String, usize, String),
    Trap(Trap),
}

/// # Safety
/// Called by a kernel, on a fiber of `block`.
unsafe extern "C" fn wait(block: *mut ThreadBlock, wait: *mut Wait) {
    // SAFETY: the block and the fiber's yielder outlive the fiber.
    unsafe {
        let yielder = (*block).yielder;
        (*yielder).suspend(Stop::Wait(wait));
        (*block).yielder = yielder;
    }
}

/// # Safety
/// As for `wait`; `what` and `file` are C strings or null.
unsafe extern "C" fn fail(
    block: *mut ThreadBlock,
    what: *const c_char,
    file: *const c_char,
    line: c_int,
    code: usize,
) {
    // SAFETY: the caller's promise. The fiber is never resumed.
    unsafe {
        let text =
            |text: *const c_char| (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy());
        let what = text(what).unwrap_or_default();
        let place = text(file).map_or(String::new(), |file| format!(" at {file}:{line}"));
        (*(*block).yielder).suspend(Stop::Fail(what.into(), code, place));
    }
}

/// # Safety
/// As for `wait`.
unsafe extern "C" fn release(block: *mut ThreadBlock, memory: *mut c_void, code: usize) {
    if !heap::release(memory) {
        let what = c"`free` of an address that `malloc` did not give, or that is freed already,";
        // SAFETY: the caller's promise.
        unsafe { fail(block, what.as_ptr(), std::ptr::null(), 0, code) }
    }
}

/// # Safety
/// As for `wait`, in the handler of a signal that the fiber raised.
unsafe fn escape(block: *mut c_void, trap: Trap) {
    // SAFETY: the caller's promise. The fiber is never resumed.
    unsafe { (*(*block.cast::<ThreadBlock>()).yielder).suspend(Stop::Trap(trap)) }
}

type Fiber = Coroutine<(), Stop, ()>;

/// A waiting thread, with a copy of the fields of its `Wait`.
struct Parked {
    fiber: Fiber,
    stack_top: usize,
    wait: *mut Wait,
    reason: Reason,
    mask: u32,
    value: u64,
}

/// Runs blocks of one launch, one after another.
pub(super) struct Scheduler<'a> {
    library: &'a Library,
    code: Code,
    arguments: &'a [usize],
    neighbours: &'a dyn Neighbours,
    shared: Option<&'a SharedMemory>,
    /// Fibers write it, and so does the scheduler while none of them is running.
    block: Box<UnsafeCell<ThreadBlock>>,
    stacks: BlockStacks,
    /// The waiting threads, by index in the block. Between rounds, `None` is a thread that has exited.
    parked: Vec<Option<Parked>>,
    waiting: usize,
    polling: Polling,
    is_blocked: bool,
}

impl<'a> Scheduler<'a> {
    pub fn new(
        library: &'a Library,
        code: Code,
        arguments: &'a [usize],
        Geometry { blocks, threads, .. }: Geometry,
        stacks: BlockStacks,
        shared: Option<&'a SharedMemory>,
        neighbours: &'a dyn Neighbours,
    ) -> Self {
        let count = threads.iter().product();
        let (index, next, rank, polls, round, has_read_clock, stack_top) = Default::default();
        let block = ThreadBlock {
            blocks,
            threads,
            index,
            next,
            count,
            rank,
            polls,
            round,
            has_read_clock,
            stack_top,
            wait,
            fail,
            allocate: heap::allocate,
            release,
            yielder: std::ptr::null(),
        };
        let (block, parked) = (Box::new(block.into()), (0..count).map(|_| None).collect());
        let (waiting, polling, is_blocked) = Default::default();
        Self {
            library,
            code,
            arguments,
            neighbours,
            shared,
            block,
            stacks,
            parked,
            waiting,
            polling,
            is_blocked,
        }
    }

    pub fn block(&self) -> *mut ThreadBlock {
        self.block.get()
    }

    /// # Safety
    /// The entry point and the arguments are alive, and the kernel is sound on them.
    pub unsafe fn run(&mut self, number: u64) -> Result<()> {
        let block = self.block.get_mut();
        let [width, height, _] = block.blocks.map(u64::from);
        let index = [number % width, number / width % height, number / width / height]
            .map(|axis| axis as u32);
        (block.index, block.next, block.round, self.polling) = (index, 0, 0, Polling::default());
        // SAFETY: the caller's promise.
        let outcome = unsafe { self.start_threads() }.and_then(|()| self.run_rounds());
        self.set_blocked(false);
        outcome.map_err(|reason| Error::Fault {
            reason: format!("{reason}, in block {index:?}"),
            kernels: vec![],
        })
    }

    /// # Safety
    /// As for `run`.
    unsafe fn start_threads(&mut self) -> std::result::Result<(), String> {
        let (block, code, arguments) = (self.block(), self.code, self.arguments.as_ptr());
        while let left @ 1.. = self.parked.len() - self.block.get_mut().next as usize {
            if self.waiting == 1 {
                self.set_blocked(true);
                self.stacks.reserve(left);
                self.set_blocked(false);
            }
            let stack = self
                .stacks
                .take()
                .map_err(|error| format!("no memory for a thread's stack ({error})"))?;
            let top = stack.base().get();
            // SAFETY: the caller's promise; no fiber is resumed after `run` returns.
            let body = move |yielder: &Yielder<(), Stop>, ()| unsafe {
                (*block).yielder = yielder;
                (code.entry)(block, code.function, arguments);
            };
            self.resume(Coroutine::with_stack(stack, body), top)?;
        }
        Ok(())
    }

    fn run_rounds(&mut self) -> std::result::Result<(), String> {
        while self.waiting > 0 {
            let block = self.block.get_mut();
            block.round = block.round.wrapping_add(1);
            if self.polling.end_round(std::mem::take(&mut block.has_read_clock)) {
                self.give_way()?;
            } else if self.block.get_mut().round.is_multiple_of(LONG_RUN) {
                self.neighbours.let_others_run();
            }
            let mut released = self.release();
            let at_grid_barrier = |thread: &Parked| thread.reason == Reason::GridBarrier;
            if released.is_empty()
                && self.parked.iter().flatten().all(at_grid_barrier)
                && self.neighbours.wait_for_all()
            {
                released.extend(0..self.parked.len());
            }
            if released.is_empty() {
                return Err(
                    "threads wait at barriers or warp functions that the others never reach".into(),
                );
            }
            for rank in released {
                if let Some(parked) = self.parked[rank].take() {
                    self.waiting -= 1;
                    self.resume(parked.fiber, parked.stack_top)?;
                }
            }
        }
        self.stacks.end_block();
        Ok(())
    }

    /// Lets other blocks run if this one is spinning, and fails if none of them can end that.
    fn give_way(&mut self) -> std::result::Result<(), String> {
        self.set_blocked(self.polling.is_frozen());
        if self.is_blocked {
            std::thread::sleep(NAP);
        }
        if self.polling.is_spinning() && !self.neighbours.let_others_run()
            || self.is_blocked && self.neighbours.are_stuck()
        {
            return Err("every thread that can run waits for memory that none of them writes; if they wait for \
                        later blocks, launch no more than `Kernel::resident_grid` gives"
                .into());
        }
        Ok(())
    }

    fn set_blocked(&mut self, is_blocked: bool) {
        if std::mem::replace(&mut self.is_blocked, is_blocked) != is_blocked {
            self.neighbours.set_blocked(is_blocked);
        }
    }

    fn resume(&mut self, mut fiber: Fiber, stack_top: usize) -> std::result::Result<(), String> {
        self.block.get_mut().stack_top = stack_top;
        let (what, code, place) = match traps::catching((escape, self.block().cast()), || {
            fiber.resume(())
        }) {
            CoroutineResult::Return(()) => {
                self.stacks.unused.push(fiber.into_stack());
                return Ok(());
            }
            CoroutineResult::Yield(Stop::Wait(wait)) => {
                // SAFETY: `wait` is on the suspended fiber's stack, with these fields set.
                let (reason, thread, mask, value) = unsafe {
                    ((*wait).reason, (*wait).thread as usize, (*wait).mask, (*wait).value)
                };
                if matches!(reason, Reason::Pause | Reason::Step) {
                    // SAFETY: such a wait has an address too, and the thread's frames lie above it.
                    let (address, frames) = unsafe {
                        let first = wait.add(1).cast::<u8>();
                        (
                            (*wait).values[0],
                            std::slice::from_raw_parts(first, stack_top - first as usize),
                        )
                    };
                    let shared = self.shared.map_or(0..0, |shared| shared.extent.clone());
                    self.polling.note(thread, value, address, frames, &shared);
                }
                self.parked[thread] = Some(Parked { fiber, stack_top, wait, reason, mask, value });
                self.waiting += 1;
                return Ok(());
            }
            CoroutineResult::Yield(Stop::Fail(what, code, place)) => {
                (what, code.saturating_sub(1), place)
            }
            CoroutineResult::Yield(Stop::Trap(trap)) => {
                (self.describe(trap, stack_top), trap.code, String::new())
            }
        };
        abandon(fiber);
        Err(what
            + &Some(self.library.at_line(code)).filter(|line| !line.is_empty()).unwrap_or(place))
    }

    fn describe(&self, trap: Trap, stack_top: usize) -> String {
        let Some(address) = trap.address else { return "trap".into() };
        match self.shared.filter(|shared| shared.extent.contains(&address)) {
            Some(shared) => shared.overrun(),
            None if (STACK_BYTES - 4096..STACK_BYTES + (128 << 10))
                .contains(&stack_top.wrapping_sub(address)) =>
            {
                "a thread's stack has overflowed".into()
            }
            // The processor names no address that is outside its range.
            None if address < 4096 => {
                "an illegal address, as from a null pointer or a misaligned vector,".into()
            }
            None => format!("the illegal address {address:#x}"),
        }
    }

    /// Writes the result into each wait that is complete, and returns the indices of those threads.
    fn release(&self) -> Vec<usize> {
        let threads = || self.parked.iter().flatten();
        let (mut released, mut at_barrier, mut votes) = (vec![], 0, 0);
        for thread in threads().filter(|thread| thread.reason == Reason::BlockBarrier) {
            (at_barrier, votes) = (at_barrier + 1, votes + thread.value);
        }
        for (warp, lanes) in self.parked.chunks(WARP).enumerate() {
            let select = |test: &dyn Fn(&Parked) -> bool| {
                (0..).zip(lanes).fold(0, |mask, (lane, thread)| {
                    mask | u32::from(thread.as_ref().is_some_and(test)) << lane
                })
            };
            let values = std::cell::LazyCell::new(|| {
                std::array::from_fn(|lane| {
                    lanes.get(lane).and_then(Option::as_ref).map_or(0, |t| t.value)
                })
            });
            let lanes_that_came = |thread: &Parked| {
                let alike =
                    |other: &Parked| other.reason == thread.reason && other.mask == thread.mask;
                match thread.reason {
                    Reason::BlockBarrier => {
                        (at_barrier == self.waiting).then_some(at_barrier as u32)
                    }
                    Reason::WarpBarrier => Some(thread.mask & select(&|_| true))
                        .filter(|&wanted| select(&alike) & wanted == wanted),
                    Reason::Convergence => {
                        Some(select(&|other| alike(other) && other.value == thread.value))
                    }
                    Reason::Pause => Some(self.polling.seems_idle().into()),
                    // The lanes that are furthest back in the code go first, so that those that parted meet again.
                    Reason::Step => {
                        let behind = select(&|other| {
                            other.reason == Reason::Step && other.mask < thread.mask
                        });
                        (behind == 0 || self.polling.is_spinning()).then(|| select(&alike))
                    }
                    Reason::GridBarrier => None,
                }
            };
            let mut last = None;
            for (lane, thread) in lanes.iter().enumerate() {
                let Some(thread) = thread else { continue };
                let key = (
                    thread.reason,
                    thread.mask,
                    if thread.reason == Reason::Convergence { thread.value } else { 0 },
                );
                let came = last
                    .filter(|&(known, _)| known == key)
                    .map_or_else(|| lanes_that_came(thread), |(_, came)| came);
                last = Some((key, came));
                let Some(came) = came else { continue };
                // SAFETY: the `Wait` is on the stack of a fiber that is still suspended.
                unsafe {
                    ((*thread.wait).mask, (*thread.wait).value) = (came, votes);
                    if thread.reason == Reason::WarpBarrier {
                        (*thread.wait).values = *values;
                    }
                }
                released.push(warp * WARP + lane);
            }
        }
        released
    }
}

/// Drops a fiber in the middle of a kernel, whose frames can't be unwound.
fn abandon(mut fiber: Fiber) {
    // SAFETY: its stack holds nothing that needs dropping and nothing that is borrowed.
    unsafe { fiber.force_reset() };
}

impl Drop for Scheduler<'_> {
    fn drop(&mut self) {
        self.parked.drain(..).flatten().for_each(|parked| abandon(parked.fiber));
    }
}
