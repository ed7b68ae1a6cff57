//! Runs the threads of one block on one core.
//!
//! The threads run one after another on a single fiber, and another fiber starts only when a thread
//! has to wait. Once every thread has exited or is waiting, those whose waits are complete are
//! resumed, and that round repeats. The kernel's side of this is `kernels/support/cpu/runtime.h`.

use super::grid_barrier::GridBarrier;
use super::heap;
use super::stacks::BlockStacks;
use crate::types::grid::Geometry;
use crate::{Error, Result};
use corosensei::{Coroutine, CoroutineResult, Yielder};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::io::Write;

const WARP: usize = 32;

pub(super) type EntryPoint = unsafe extern "C" fn(*mut ThreadBlock, usize, *const usize);

/// A kernel (`function`), and the wrapper that calls it for each thread, given the arguments' addresses.
#[derive(Clone, Copy)]
pub(super) struct Code {
    pub entry: EntryPoint,
    pub function: usize,
}

#[repr(u32)]
#[derive(Clone, Copy, PartialEq)]
#[expect(dead_code, reason = "kernels make these values")]
enum Reason {
    BlockBarrier,
    WarpBarrier,
    Convergence,
    Pause,
    GridBarrier,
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
    wait: unsafe extern "C" fn(*mut ThreadBlock, *mut Wait),
    fail: unsafe extern "C" fn(*mut ThreadBlock, *const c_char, *const c_char, c_int),
    warn: unsafe extern "C" fn(*const c_char, *const c_char, c_int),
    allocate: extern "C" fn(usize) -> *mut c_void,
    release: extern "C" fn(*mut c_void),
    /// The running fiber's yielder. Kernels don't see this field.
    yielder: *const Yielder<(), Stop>,
}

enum Stop {
    Wait(*mut Wait),
    Fail(String),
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
/// As for `wait`; `what` is a C string, and so is `file` unless it is null.
unsafe extern "C" fn fail(
    block: *mut ThreadBlock,
    what: *const c_char,
    file: *const c_char,
    line: c_int,
) {
    // SAFETY: the caller's promise. The fiber is never resumed.
    unsafe {
        let mut message = CStr::from_ptr(what).to_string_lossy().into_owned();
        if !file.is_null() {
            message += &format!(" at {}:{line}", CStr::from_ptr(file).to_string_lossy());
        }
        (*(*block).yielder).suspend(Stop::Fail(message));
    }
}

/// # Safety
/// `what` and `file` are C strings.
unsafe extern "C" fn warn(what: *const c_char, file: *const c_char, line: c_int) {
    // SAFETY: the caller's promise.
    let [what, file] = [what, file].map(|text| unsafe { CStr::from_ptr(text) }.to_string_lossy());
    _ = writeln!(std::io::stderr(), "devsession: {file}:{line}: {what}");
}

type Fiber = Coroutine<(), Stop, ()>;

/// A waiting thread, with a copy of the fields of its `Wait`.
struct Parked {
    fiber: Fiber,
    wait: *mut Wait,
    reason: Reason,
    mask: u32,
    value: u64,
}

/// Runs blocks of one launch, one after another.
pub(super) struct Scheduler<'a> {
    code: Code,
    arguments: &'a [usize],
    /// `None` unless all of the launch's blocks run at once.
    barrier: Option<&'a GridBarrier>,
    geometry: Geometry,
    stacks: BlockStacks,
    /// The waiting threads, by index in the block. Between rounds, `None` is a thread that has exited.
    parked: Vec<Option<Parked>>,
    waiting: usize,
}

impl<'a> Scheduler<'a> {
    pub fn new(
        code: Code,
        arguments: &'a [usize],
        geometry: Geometry,
        stacks: BlockStacks,
        barrier: Option<&'a GridBarrier>,
    ) -> Self {
        let parked = (0..geometry.threads.iter().product()).map(|_: u32| None).collect();
        Self { code, arguments, barrier, geometry, stacks, parked, waiting: 0 }
    }

    /// # Safety
    /// The entry point and the arguments are alive, and the kernel is sound on them.
    pub unsafe fn run(&mut self, number: u64) -> Result<()> {
        let Geometry { blocks, threads, .. } = self.geometry;
        let [width, height, _] = blocks.map(u64::from);
        let index = [number % width, number / width % height, number / width / height]
            .map(|axis| axis as u32);
        let (count, yielder) = (self.parked.len() as u32, std::ptr::null());
        let (allocate, release) = (heap::allocate, heap::release);
        let mut block = ThreadBlock {
            blocks,
            threads,
            index,
            next: 0,
            count,
            wait,
            fail,
            warn,
            allocate,
            release,
            yielder,
        };
        let (block, code, arguments) = (&raw mut block, self.code, self.arguments.as_ptr());
        let fault = |reason| Error::Fault {
            reason: format!("{reason}, in block {index:?}"),
            kernels: vec![],
        };

        // SAFETY: this is called only while no fiber is running, so nothing else touches the block.
        let started = || unsafe { (*block).next };
        while started() < count {
            if self.waiting > 0 {
                self.stacks.reserve((count - started()) as usize);
            }
            let stack = self
                .stacks
                .take()
                .map_err(|error| fault(format!("no memory for a thread's stack ({error})")))?;
            // SAFETY: the caller's promise; no fiber is resumed after this function returns.
            let body = move |yielder: &Yielder<(), Stop>, ()| unsafe {
                (*block).yielder = yielder;
                (code.entry)(block, code.function, arguments);
            };
            self.resume(Coroutine::with_stack(stack, body)).map_err(fault)?;
        }
        while self.waiting > 0 {
            let mut released = self.release();
            let at_grid_barrier = |thread: &Parked| thread.reason == Reason::GridBarrier;
            if released.is_empty()
                && self.parked.iter().flatten().all(at_grid_barrier)
                && self.barrier.is_some_and(GridBarrier::wait)
            {
                released.extend(0..self.parked.len());
            }
            if released.is_empty() {
                return Err(fault(
                    "threads wait at barriers or warp functions that the others never reach".into(),
                ));
            }
            for rank in released {
                if let Some(parked) = self.parked[rank].take() {
                    self.waiting -= 1;
                    self.resume(parked.fiber).map_err(fault)?;
                }
            }
        }
        self.stacks.end_block();
        Ok(())
    }

    fn resume(&mut self, mut fiber: Fiber) -> std::result::Result<(), String> {
        match fiber.resume(()) {
            CoroutineResult::Return(()) => self.stacks.unused.push(fiber.into_stack()),
            CoroutineResult::Yield(Stop::Wait(wait)) => {
                // SAFETY: `wait` is on the suspended fiber's stack, with these fields set.
                let (reason, thread, mask, value) =
                    unsafe { ((*wait).reason, (*wait).thread, (*wait).mask, (*wait).value) };
                self.parked[thread as usize] = Some(Parked { fiber, wait, reason, mask, value });
                self.waiting += 1;
            }
            CoroutineResult::Yield(Stop::Fail(message)) => {
                abandon(fiber);
                return Err(message);
            }
        }
        Ok(())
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
            let alive = select(&|_| true);
            let values = std::array::from_fn(|lane| {
                lanes.get(lane).and_then(Option::as_ref).map_or(0, |t| t.value)
            });
            for (lane, thread) in lanes.iter().enumerate() {
                let Some(thread) = thread else { continue };
                let alike =
                    |other: &Parked| other.reason == thread.reason && other.mask == thread.mask;
                let came = match thread.reason {
                    Reason::BlockBarrier => {
                        (at_barrier == self.waiting).then_some(at_barrier as u32)
                    }
                    Reason::WarpBarrier => Some(thread.mask & alive)
                        .filter(|&wanted| select(&alike) & wanted == wanted),
                    Reason::Convergence => {
                        Some(select(&|other| alike(other) && other.value == thread.value))
                    }
                    Reason::Pause => Some(0),
                    Reason::GridBarrier => None,
                };
                if let Some(came) = came {
                    // SAFETY: the `Wait` is on the stack of a fiber that is still suspended.
                    unsafe {
                        ((*thread.wait).mask, (*thread.wait).value, (*thread.wait).values) =
                            (came, votes, values)
                    };
                    released.push(warp * WARP + lane);
                }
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
