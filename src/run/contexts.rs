//! Contexts as they start and end, their access to each other, and captures.

use super::call::Call;
use super::layer::Layer;
use super::real::{Code, OK, context_of_running, current_context};
use super::{ending, kernels};
use crate::host::place::Place;
use std::sync::PoisonError;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum New {
    Primary(i32),
    Own,
    /// A part of a device. Its memory is the primary context's, and a wait for it covers only its own work.
    Green,
}

/// A call that writes a context to `out`.
pub(super) unsafe fn start(call: &Call<'_>, out: *const usize, new: New) -> Code {
    let code = call.pass();
    if code == OK {
        // SAFETY: the driver has just written it.
        let (raw, mut contexts) = (unsafe { *out }, call.layer.contexts.lock());
        match new {
            New::Primary(device) => _ = contexts.primaries.insert(device, raw),
            New::Green => _ = contexts.known.insert(raw, None),
            New::Own => _ = contexts.known.remove(&raw),
        }
        let is_another = *contexts.first.get_or_insert(raw) != raw;
        call.layer.books.lock().is_shared |= is_another;
    }
    code
}

/// A call after which work that we can't wait for may use any buffer.
pub(super) fn share(call: &Call<'_>) -> Code {
    call.layer.books.lock().is_shared = true;
    call.pass()
}

pub(super) fn destroy(call: &Call<'_>, raw: usize) -> Code {
    let _upkeep = call.layer.upkeep.lock();
    settle(call.layer, raw);
    // Our pinned memory goes first, since the handle can't be asked about afterwards.
    forget(call.layer, raw);
    call.pass()
}

/// A reset or a release of a device's primary context. Only the last release ends it.
pub(super) fn release(call: &Call<'_>, device: i32) -> Code {
    let _upkeep = call.layer.upkeep.lock();
    let Some(raw) = call.layer.contexts.lock().primaries.get(&device).copied() else {
        return call.pass();
    };
    call.layer.is_torn_down.store(call.layer.is_exiting.load(Relaxed), Relaxed);
    settle(call.layer, raw);
    let (code, mut is_active) = (call.pass(), 1);
    // SAFETY: the outputs are locals.
    unsafe { driver!(cuDevicePrimaryCtxGetState(device, &mut 0u32, &mut is_active)) };
    if is_active == 0 {
        forget(call.layer, raw);
    }
    code
}

fn settle(layer: &Layer, raw: usize) {
    layer.known_context(raw).inspect(|context| kernels::settle(layer, context));
}

fn forget(layer: &Layer, raw: usize) {
    let (place, mut contexts) = (Place::here(), layer.contexts.lock());
    let context = contexts.known.remove(&raw);
    contexts.peers.retain(|pair| !pair.contains(&raw));
    contexts.first.take_if(|first| *first == raw);
    drop(contexts);
    let left = layer.books.lock().forget(raw, place);
    ending::report_leaks(layer, left);
    if layer.is_exiting.load(Relaxed) {
        // Ending its threads and unmapping its memory would only delay the exit.
        std::mem::forget(context);
    }
}

pub(super) fn set_peer(call: &Call<'_>, peer: usize, has_access: bool) -> Code {
    let (code, pair) = (share(call), [current_context(), peer]);
    if code == OK {
        let peers = &mut call.layer.contexts.lock().peers;
        peers.retain(|other| *other != pair);
        peers.extend(has_access.then_some(pair));
    }
    code
}

fn count_captures(layer: &Layer, change: isize) {
    let mut captures = layer.captures.write().unwrap_or_else(PoisonError::into_inner);
    *captures = captures.saturating_add_signed(change);
}

pub(super) fn begin_capture(call: &Call<'_>) -> Code {
    count_captures(call.layer, 1);
    let code = call.pass();
    if code != OK {
        count_captures(call.layer, -1);
    }
    code
}

/// A capture that was spoilt ends with an error, and one that another thread began goes on.
pub(super) fn end_capture(call: &Call<'_>, stream: usize) -> Code {
    let is_captured = || context_of_running(call.stream(stream)).is_none();
    let (was_captured, code) = (is_captured(), call.pass());
    if was_captured && !is_captured() {
        count_captures(call.layer, -1);
    }
    code
}
