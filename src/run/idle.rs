//! Blocks without a live buffer. They are kept only while nobody can miss them.
//!
//! Keeping a block saves about 80 µs, so one that has been idle for `LIFETIME` is not worth its memory, and a
//! thread of ours returns it. The driver's free stalls other threads' launches until the device is idle, and a
//! running kernel may be waiting for such a launch. So that thread frees only on a device that is idle already.

use super::books::Block;
use super::layer::{Context, Layer};
use super::real::{Code, LEGACY_STREAM, NOT_READY, OK, OUT_OF_MEMORY, current_context, within};
use super::settings::SETTINGS;
use crate::backend::cuda::UNTIMED;
use crate::host::threads;
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

const LIFETIME: Duration = Duration::from_millis(20);
/// A context's idle blocks are at most this many times smaller than its device's free memory.
const FREE_PER_IDLE: usize = 8;
/// An event on an idle device is reached within this time.
const EVENT_DELAY: Duration = Duration::from_micros(200);

/// Makes a call again if it lacked memory that we were keeping. It needs at least `bytes`.
#[inline]
pub(super) fn with_room(layer: &Layer, bytes: usize, call: &dyn Fn() -> Code) -> Code {
    let released = layer.released.load(Relaxed);
    match call() {
        OUT_OF_MEMORY if make_room(layer, bytes) != released => call(),
        code => code,
    }
}

/// Returns the count of released blocks, which our own thread may have raised meanwhile.
#[cold]
fn make_room(layer: &Layer, bytes: usize) -> usize {
    let (free, idle) = free_and_idle(layer, current_context());
    // A call that must fail should not wait for the device.
    release(layer, |_, _| bytes <= free + idle);
    layer.released.load(Relaxed)
}

/// The bytes that the driver has left, and those in idle blocks. The context is current.
fn free_and_idle(layer: &Layer, context: usize) -> (usize, usize) {
    let (mut free, idle) = (0usize, layer.books.lock().idle_bytes(context));
    // SAFETY: the outputs are locals.
    unsafe { driver!(cuMemGetInfo_v2(&mut free, &mut 0usize)) };
    (free, idle)
}

/// Frees the idle blocks that are `wanted`, which waits for their devices.
fn release(layer: &Layer, wanted: impl Fn(&Block, Instant) -> bool) {
    let _releasing = layer.releasing.lock();
    let blocks = layer.books.lock().remove_idle(wanted);
    blocks.iter().for_each(free);
    layer.released.fetch_add(blocks.len(), Relaxed);
}

/// Whether a block may be idle now. The context is current.
pub(super) fn may_stay(layer: &Layer, context: usize, bytes: usize) -> bool {
    let (free, idle) = free_and_idle(layer, context);
    idle + bytes <= free / FREE_PER_IDLE
        && !layer.graphs_allocate.load(Relaxed)
        && real!(cuCtxRecordEvent).in_driver().is_some()
}

fn free(block: &Block) {
    // SAFETY: the block is out of the books, and the driver waits for the work on it.
    within(block.context, || unsafe { driver!(cuMemFree_v2(block.address)) });
}

/// Keeps or frees a block whose last buffer has been freed, after a wait for the device.
pub(super) fn keep_or_free(layer: &Layer, block: Block) {
    // When checking, a kernel that uses freed memory should fault as it would have.
    let may_reuse = !(SETTINGS.checks || block.is_exported || layer.books.lock().is_shared);
    // SAFETY: nothing uses the block.
    let clear = || unsafe {
        let captures = layer.captures.read();
        captures.as_deref().is_ok_and(|count| *count == 0)
            && may_stay(layer, block.context, block.bytes)
            && driver!(cuMemsetD8Async(block.address, 0, block.used, LEGACY_STREAM)) == OK
            && driver!(cuStreamSynchronize(LEGACY_STREAM)) == OK
    };
    if may_reuse && within(block.context, clear) {
        layer.books.lock().shelve(block.address, true);
    } else if let Some(block) = { layer.books.lock().remove(block.address) } {
        free(&block);
    }
    release(layer, |other, since| {
        other.context == block.context && (SETTINGS.checks || since.elapsed() > LIFETIME)
    });
}

/// Has our thread look at the idle blocks in time.
#[inline]
pub(super) fn watch(layer: &'static Layer) {
    static STARTED: Once = Once::new();
    // Without the thread, blocks go back with a later free.
    STARTED.call_once(|| _ = threads::spawn(c"devsession-idle", move || return_in_time(layer)));
    layer.became_idle.notify_one();
}

fn return_in_time(layer: &Layer) {
    loop {
        let mut books = layer.books.lock();
        while books.idle_since().is_none() {
            layer.became_idle.wait(&mut books);
        }
        books.unlocked(|| std::thread::sleep(LIFETIME));
        let is_due = books.idle_since().is_some_and(|since| since.elapsed() >= LIFETIME);
        drop(books);

        let _upkeep = layer.upkeep.lock();
        if is_due
            && !layer.is_exiting.load(Relaxed)
            && let Ok(captures) = layer.captures.try_read()
            && *captures == 0
            && let Ok(_no_launches) = layer.launching.try_write()
            && layer.all_contexts().iter().all(|context| is_idle(context))
        {
            release(layer, |_, since| since.elapsed() >= LIFETIME);
        }
    }
}

fn is_idle(context: &Context) -> bool {
    let (mut event, start) = (0usize, Instant::now());
    // SAFETY: the output is a local, and nothing else sees the event.
    within(context.raw, || unsafe {
        if driver!(cuEventCreate(&mut event, UNTIMED)) != OK {
            return false;
        }
        let mut code = driver!(cuCtxRecordEvent(context.raw, event));
        if code == OK {
            code = NOT_READY;
        }
        while code == NOT_READY && start.elapsed() < EVENT_DELAY {
            code = driver!(cuEventQuery(event));
        }
        driver!(cuEventDestroy_v2(event));
        code == OK
    })
}
