//! The program's allocations and frees.

use super::books::{Buffer, Origin, Request, Supply};
use super::call::Call;
use super::idle::{self, with_room};
use super::journal::Kind;
use super::layer::{Context, Layer};
use super::real::{self, Code, INVALID_VALUE, OK, current_context, health, within};
use super::rebinding::DEEP_OPENS;
use super::reports::{self, report};
use super::settings::SETTINGS;
use super::{ipc, kernels, signals};
use crate::backend::cuda::pointers::is_known;
use crate::host::pages::is_readable;
use crate::host::place::Place;
use crate::session::check::GUARD_BYTES;
use std::sync::atomic::Ordering::Relaxed;

/// Slabs may have this share of a device's memory, up to `MAX_SLABS`.
const MEMORY_PER_SLAB: usize = 64;
const MAX_SLABS: usize = 512 << 20;

/// Runs a call that writes a new buffer's address to `out`.
#[inline(always)]
fn allocating(
    call: &Call<'_>,
    out: *mut u64,
    bytes: usize,
    allocate: impl FnOnce(&Context, Request) -> Code,
) -> Code {
    call.counted.set((Kind::Allocation, bytes));
    signals::giving_address(out, || match call.layer.context() {
        Some(context) if !out.is_null() && (1..context.memory).contains(&bytes) => {
            let (place, max_slabs) =
                (Place::here(), MAX_SLABS.min(context.memory / MEMORY_PER_SLAB));
            allocate(
                &context,
                Request { context: context.raw, bytes, margins: [0; 2], max_slabs, place },
            )
        }
        _ => call.pass(),
    })
}

/// Leaves the call to the driver, and notes its buffer.
unsafe fn pass_and_note(call: &Call<'_>, out: *mut u64, request: &Request, origin: Origin) -> Code {
    let code = call.pass();
    if code == OK {
        // SAFETY: the driver has just written it.
        let address = unsafe { out.read_unaligned() };
        call.layer.books.lock().add(address, request, origin);
    }
    code
}

/// While a graph is captured, only the driver knows whether a thread may allocate.
fn may_use_blocks(layer: &Layer) -> bool {
    // A library that binds deeply may have found the driver's calls in a constructor, before it was rebound.
    let is_bypassed =
        layer.is_bypassed.load(Relaxed) || DEEP_OPENS.load(Relaxed) > 0 && !SETTINGS.checks;
    !is_bypassed && !layer.is_exiting.load(Relaxed) && !layer.is_capturing()
}

pub(super) unsafe fn allocate(call: &Call<'_>, out: *mut u64, bytes: usize) -> Code {
    allocating(call, out, bytes, |context, request| {
        let ours = may_use_blocks(call.layer).then(|| from_block(call, context, request));
        // SAFETY: the program gave `out` for this.
        unsafe {
            match ours.flatten() {
                Some(buffer) => (out.write_unaligned(buffer.address), OK).1,
                None => pass_and_note(call, out, &request, Origin::Driver),
            }
        }
    })
}

/// `None` leaves the buffer to the driver, which also gives any error.
#[inline]
fn from_block(call: &Call<'_>, context: &Context, mut request: Request) -> Option<Buffer> {
    let (layer, guards) = (call.layer, kernels::guards_of(context));
    if !ipc::can_export_parts() {
        return None;
    }
    request.margins = [if guards.is_some() { GUARD_BYTES } else { 0 }; 2];
    let supply = layer.books.lock().supply(&request);
    let buffer = match supply {
        Supply::Driver => return None,
        Supply::Buffer(buffer) => {
            call.counted.set((Kind::QuickAllocation, request.bytes));
            buffer
        }
        Supply::NewBlock(bytes) => {
            let mut address = new_block(layer, bytes)?;
            // When checking, a stale pointer should not lead to the very next buffer.
            if guards.is_some()
                && layer.books.lock().has_had(address, bytes)
                && idle::may_stay(layer, context.raw, bytes)
            {
                layer.books.lock().set_aside(address, bytes, context.raw);
                idle::watch(layer);
                address = new_block(layer, bytes)?;
            }
            layer.books.lock().add_block(address, bytes, &request)
        }
    };
    guards.inspect(|guards| guards.add(&buffer));
    Some(buffer)
}

fn new_block(layer: &Layer, bytes: usize) -> Option<u64> {
    let mut address = 0u64;
    let out = &raw mut address;
    // SAFETY: the output is a local.
    (with_room(layer, bytes, &|| unsafe { driver!(cuMemAlloc_v2(out, bytes)) }) == OK)
        .then_some(address)
}

/// A call that gives a graph memory of its own.
pub(super) fn allocate_for_graph(call: &Call<'_>) -> Code {
    call.layer.graphs_allocate.store(true, Relaxed);
    call.pass()
}

/// `cuMemAllocPitch`, for `rows` of `width` bytes.
pub(super) unsafe fn allocate_rows(
    call: &Call<'_>,
    out: *mut u64,
    pitch: *mut usize,
    [width, rows]: [usize; 2],
    element: u32,
) -> Code {
    // SAFETY: the program gave `out` and `pitch` for this, and the other output is a local.
    allocating(call, out, width.saturating_mul(rows), |context, mut request| unsafe {
        let layer = call.layer;
        if let Some(guards) = kernels::guards_of(context)
            && may_use_blocks(layer)
            && ipc::can_export_parts()
        {
            // Only the driver knows the pitch, so the guards are paid for in rows.
            let (mut address, all_rows) = (0u64, rows + (3 * GUARD_BYTES).div_ceil(width));
            if driver!(cuMemAllocPitch_v2(&mut address, pitch, width, all_rows, element)) == OK {
                let pitch = pitch.read_unaligned();
                request = Request { bytes: pitch * rows, margins: [GUARD_BYTES; 2], ..request };
                let buffer = layer.books.lock().add_block(address, pitch * all_rows, &request);
                guards.add(&buffer);
                out.write_unaligned(buffer.address);
                return OK;
            }
        }
        let code = call.pass();
        if code == OK {
            let (address, bytes) = (out.read_unaligned(), pitch.read_unaligned() * rows);
            layer.books.lock().add(address, &Request { bytes, ..request }, Origin::Driver);
        }
        code
    })
}

/// `cuMemAllocAsync` and its like. In a capture they allocate for a graph, which frees by itself.
pub(super) unsafe fn allocate_in_order(call: &Call<'_>, out: *mut u64, bytes: usize) -> Code {
    allocating(call, out, bytes, |_, request| match call.layer.is_capturing() {
        true => allocate_for_graph(call),
        // SAFETY: the program gave `out` for this.
        false => unsafe { pass_and_note(call, out, &request, Origin::Pool) },
    })
}

/// `cuMemFree`, or with a stream `cuMemFreeAsync`.
pub(super) fn free(call: &Call<'_>, address: u64, stream: Option<usize>) -> Code {
    let layer = call.layer;
    let is_captured = |stream| layer.is_capturing() && real::context_of_running(stream).is_none();
    if address == 0 || stream.is_some_and(is_captured) {
        return call.pass();
    }
    let (place, mut books) = (Place::here(), layer.books.lock());
    let Some(buffer) = books.free(address, place) else {
        let is_in_block = books.is_in_block(address);
        drop(books);
        let code = if is_in_block { refusal() } else { call.pass() };
        if code == INVALID_VALUE {
            explain_free(layer, address, place);
        }
        return code;
    };
    drop(books);
    call.counted.set((Kind::Free, buffer.bytes));
    let code = match (buffer.origin, stream) {
        (Origin::Block(..), None) => wait_as_free_does(layer, buffer.context),
        (Origin::Block(..), Some(_)) => health(),
        _ => call.pass(),
    };
    if code != OK {
        layer.books.lock().revive(buffer);
    } else if buffer.is_in_block() {
        give_back(layer, &buffer, stream.is_none());
    }
    code
}

/// What the driver says of memory that it does not have.
pub(super) fn refusal() -> Code {
    Some(health()).filter(|&code| code != OK).unwrap_or(INVALID_VALUE)
}

/// Waits for all work in the buffer's context, or fails where the driver's free would.
#[inline]
fn wait_as_free_does(layer: &Layer, context: usize) -> Code {
    // SAFETY: the output is a local, and nothing uses the byte.
    unsafe {
        let captures = layer.captures.read();
        if captures.as_deref().is_ok_and(|count| *count == 0) {
            let wait = || driver!(cuCtxSynchronize());
            return if current_context() == context { wait() } else { within(context, wait) };
        }
        drop(captures);
        // That would spoil a capture. A free waits for the same work, and is refused just where it should be.
        let mut byte = 0u64;
        match within(context, || driver!(cuMemAlloc_v2(&mut byte, 1))) {
            OK => {
                let code = driver!(cuMemFree_v2(byte));
                if code != OK {
                    within(context, || driver!(cuMemFree_v2(byte)));
                }
                code
            }
            code => code,
        }
    }
}

#[inline]
fn give_back(layer: &'static Layer, buffer: &Buffer, has_waited: bool) {
    if SETTINGS.checks {
        kernels::stop_guarding(layer, buffer);
    }
    let mut books = layer.books.lock();
    let (emptied, has_idle) =
        (books.give_back(buffer, !SETTINGS.checks), books.idle_since().is_some());
    drop(books);
    match emptied {
        Some(block) if has_waited => idle::keep_or_free(layer, block),
        Some(block) => layer.books.lock().shelve(block.address, false),
        None if has_idle => {}
        None => return,
    }
    idle::watch(layer);
}

#[cold]
fn explain_free(layer: &Layer, address: u64, place: Place) {
    let buffer = layer.books.lock().buffer_at(address);
    let (what, remedy) = match buffer {
        _ if is_readable(address as _) => (
            "a free of host memory as if it were the device's",
            "Use `free` or `delete`, or `cudaFreeHost` for pinned memory.",
        ),
        Some(Buffer { freed: Some(_), .. }) => (
            "a second free of one buffer",
            "Free it once, and then set every copy of the pointer to null, which `cudaFree` ignores.",
        ),
        Some(_) => {
            ("a free of an address inside a buffer", "Free the address that the allocation gave.")
        }
        None if is_known(address) => (
            "a free of memory that `cudaMalloc` did not give",
            "Give it back to what allocated it: `ds_free` for a session's buffer, or `cuMemUnmap`.",
        ),
        None => (
            "a free of an address that no allocation gave",
            "Start the pointer as null. Memory from a kernel's `malloc` must be freed by a kernel.",
        ),
    };
    report(what, place, move || vec![reports::locate(address, buffer), remedy.into()]);
}

/// `cuMemGetInfo`. Idle blocks count as free, since an allocation that needs them gets them.
pub(super) unsafe fn describe(call: &Call<'_>, free: *mut usize) -> Code {
    let (code, context) = (call.pass(), current_context());
    if code == OK && !free.is_null() {
        let idle = call.layer.books.lock().idle_bytes(context);
        // SAFETY: the driver has just written it.
        unsafe { free.write_unaligned(free.read_unaligned() + idle) };
    }
    code
}

/// `cuMemHostRegister`, or without a size `cuMemHostUnregister`.
pub(super) fn register(call: &Call<'_>, start: u64, bytes: Option<usize>) -> Code {
    let code = call.pass();
    let registered = &mut call.layer.books.lock().registered;
    match bytes {
        _ if code != OK => None,
        Some(bytes) => registered.insert(start, bytes),
        None => registered.remove(&start),
    };
    code
}
