//! The program's copies and fills: which are refused, which take the staged path, and why one has failed.

use super::books::Buffer;
use super::call::Call;
use super::heap;
use super::journal::Kind;
use super::layer::Layer;
use super::memory::refusal;
use super::real::{self, Code, INVALID_VALUE, OK};
use super::reports::{self, count, report};
use super::shapes::{Said, Shape, Side};
use crate::backend::cuda::api::DEVICE_MEMORY;
use crate::backend::cuda::pointers::{is_known, locate};
use crate::driver::queue::Queue;
use crate::host::pages::is_readable;
use crate::host::place::Place;
use crate::host::strided::Strided;
use crate::transfer::sides::DeviceSide;
use crate::types::pitched::Pitched;
use std::sync::atomic::Ordering::Relaxed;

/// The driver is as quick up to here.
const MAX_UNSTAGED: usize = 256 << 10;
/// An asynchronous upload of pageable memory waits for its stream only when the driver's own buffer can't hold
/// it. That holds less than 4 MiB.
const SURE_TO_WAIT: usize = 16 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum When {
    Now,
    /// In order on this stream.
    Queued(usize),
    /// The call names several copies, or one that a graph will make.
    Later,
}

pub(super) unsafe fn copy(call: &Call<'_>, shape: Shape, when: When) -> Code {
    if shape.bytes() == 0 {
        return call.pass();
    }
    if shape.to.and(shape.from).is_some() && when != When::Later {
        call.counted.set((Kind::Copy, shape.bytes()));
    }
    if !may_pass(call.layer, &shape) {
        return refusal();
    }
    // SAFETY: the shape is the program's.
    if shape.bytes() > MAX_UNSTAGED && unsafe { stage(call, &shape, when) }.is_some() {
        return OK;
    }
    let code = call.pass();
    if code == INVALID_VALUE {
        // SAFETY: likewise.
        let in_heap = (when != When::Later).then(|| unsafe { heap::copy(call.layer, &shape) });
        if let Some(code) = in_heap.flatten() {
            return code;
        }
        explain(call.layer, &shape);
    }
    code
}

pub(super) fn batch(call: &Call<'_>, shapes: impl Iterator<Item = Shape> + Clone) -> Code {
    let mut shapes = shapes.filter(|shape| shape.bytes() > 0);
    if !shapes.clone().all(|shape| may_pass(call.layer, &shape)) {
        return refusal();
    }
    let code = call.pass();
    if code == INVALID_VALUE {
        shapes.by_ref().for_each(|shape| explain(call.layer, &shape));
    }
    code
}

fn holds(buffer: &Buffer, side: &Side, shape: &Shape) -> bool {
    buffer.freed.is_none() && shape.extent(side) as u64 <= buffer.end() - side.address
}

/// The driver knows only a block's bounds, so those of a buffer in one are checked here. This also names a wrong
/// direction that the driver would forgive.
#[inline]
fn may_pass(layer: &Layer, shape: &Shape) -> bool {
    let (books, mut fits, mut is_misdirected) = (layer.books.lock(), true, false);
    for side in shape.sides() {
        let buffer = books.buffer_at(side.address);
        fits &=
            buffer.is_some_and(|it| holds(&it, &side, shape)) || !books.is_in_block(side.address);
        is_misdirected |= side.said == Said::Host && buffer.is_some_and(|it| it.freed.is_none());
    }
    drop(books);
    if !fits || is_misdirected {
        explain(layer, shape);
    }
    fits
}

/// Makes a copy between the device and pageable memory. `None` leaves all of it to the driver, also after an error.
unsafe fn stage(call: &Call<'_>, shape: &Shape, when: When) -> Option<()> {
    let (to, from, layer) = (shape.to?, shape.from?, call.layer);
    let stream = match when {
        When::Now => call.stream(0),
        When::Queued(stream) => call.stream(stream),
        When::Later => return None,
    };
    let may_stage = to.is_regular && from.is_regular && !layer.is_exiting.load(Relaxed);
    let context = layer.context().filter(|_| may_stage)?;
    let (written, read) = (locate(to.address).ok()?, locate(from.address).ok()?);
    let is_up = written.memory_type == DEVICE_MEMORY;
    let ((device, found), (host, other)) =
        if is_up { ((to, written), (from, read)) } else { ((from, read), (to, written)) };
    let (end, host_bytes) =
        (device.address.checked_add(shape.extent(&device) as u64)?, shape.extent(&host));
    let is_ours = (found.memory_type, found.is_managed, found.ordinal)
        == (DEVICE_MEMORY, 0, context.device)
        && device.said != Said::Host
        && end <= found.start + found.bytes as u64
        && is_mapped(device.address, end);
    // A bad pointer should fault on the program's thread, and the driver refuses memory that is pinned in part.
    let is_pageable = other.memory_type == 0
        && host.said != Said::Device
        && [0, host_bytes - 1]
            .iter()
            .all(|&at| is_readable((host.address as usize).saturating_add(at) as _))
        && !layer.books.lock().has_registered(host.address, host_bytes);
    // While a graph is captured, only the driver knows whether a thread may wait.
    if !is_ours
        || !is_pageable
        || layer.is_capturing()
        || real::context_of_running(stream)? != context.raw
    {
        return None;
    }

    let layout = |side: Side| match shape.size {
        [width, 1, 1] => Pitched::flat(width),
        [_, height, 1] => Pitched {
            size: shape.size,
            pitches: [side.pitches[0], side.pitches[0].saturating_mul(height)],
        },
        size => Pitched { size, pitches: side.pitches },
    };
    let (driver, transfer) = context.transfer()?;
    // SAFETY: the program gave the stream and the memory, whose bounds have been checked.
    let is_staged = unsafe {
        let may_wait = when == When::Now || !is_up || shape.bytes() >= SURE_TO_WAIT;
        real::succeeds(if may_wait {
            driver!(cuStreamSynchronize(stream))
        } else {
            driver!(cuStreamQuery(stream))
        })
        .ok()?;
        let (queue, device) =
            (Queue::adopt(driver, stream), DeviceSide::new(device.address, layout(device)));
        let host = Strided::pitched(host.address as _, &layout(host));
        match is_up {
            true => transfer.relay_up(Some(&queue), &device, &host),
            false => transfer.relay_down(Some(&queue), &device, &host),
        }
    };
    let kind = if is_up { Kind::StagedUpload } else { Kind::StagedDownload };
    (is_staged == Ok(true)).then(|| call.counted.set((kind, shape.bytes())))
}

/// Reserved addresses may have several mappings, and gaps between them.
fn is_mapped(mut address: u64, end: u64) -> bool {
    let (mut start, mut bytes) = (0u64, 0u64);
    // SAFETY: the outputs are locals.
    unsafe {
        while address < end
            && driver!(cuMemGetAddressRange_v2(&mut start, &mut bytes, address)) == OK
        {
            address = (start + bytes).max(address + 1);
        }
    }
    address >= end
}

/// Reports the mistake in a copy or a fill, if it is one that has a name.
#[cold]
fn explain(layer: &Layer, shape: &Shape) {
    let (place, shape) = (Place::here(), *shape);
    let noun = if shape.is_fill { "fill" } else { "copy" };
    let nearest = |side: &Side| layer.books.lock().buffer_near(side.address);
    // The host may since have got the addresses of a freed buffer.
    let was_freed = |side: &Side| {
        side.said == Said::Device && nearest(side).is_some_and(|it| it.address == side.address)
    };
    let is_host = |side: &Side| is_readable(side.address as _) && !was_freed(side);
    let is_misdirected = |side: &Side| match side.said {
        Said::Host => !is_host(side) && is_known(side.address),
        Said::Device => is_host(side) && !is_known(side.address),
        Said::Either => false,
    };

    if shape.sides().any(|side| is_misdirected(&side)) {
        let on_host = [shape.from, shape.to].map(|side| side.map(|side| is_host(&side)));
        let remedy = match on_host {
            [Some(true), Some(false)] => {
                "The source is on the host and the destination on the device. Write `cudaMemcpyHostToDevice`, or swap the pointers: the destination comes first."
            }
            [Some(false), Some(true)] => {
                "The source is on the device and the destination on the host. Write `cudaMemcpyDeviceToHost`, or swap the pointers: the destination comes first."
            }
            [Some(false), Some(false)] => {
                "Both are on the device. Write `cudaMemcpyDeviceToDevice`."
            }
            [Some(true), Some(true)] => {
                "Both are on the host. Give it the pointer from `cudaMalloc`, and not the address of that pointer or of a `__device__` variable."
            }
            _ => "That is host memory. Give it the pointer from `cudaMalloc`.",
        };
        let on_device =
            shape.sides().find(|side| !is_host(side)).map(|side| (side.address, nearest(&side)));
        let what =
            if shape.is_fill { "a fill of host memory" } else { "a copy in the wrong direction" };
        return report(what, place, move || {
            on_device
                .map(|(at, buffer)| reports::locate(at, buffer))
                .into_iter()
                .chain([remedy.into()])
                .collect()
        });
    }
    for side in shape.sides().filter(|side| !is_host(side)) {
        let (buffer, bytes) = (nearest(&side), shape.extent(&side));
        let (what, remedy) = match buffer {
            Some(it)
                if (it.address..it.end()).contains(&side.address) && holds(&it, &side, &shape) =>
            {
                continue;
            }
            Some(Buffer { freed: Some(_), .. }) => {
                ("of freed memory", "Free the buffer after its last use.".into())
            }
            Some(it) if side.address < it.address => {
                ("before the start of a buffer", "Check the offset.".into())
            }
            Some(it) => {
                let room = count(it.end().saturating_sub(side.address) as usize, "byte");
                let remedy = format!(
                    "It takes {} from there, and the buffer has {room} left. Use one size for the allocation and the {noun}; both count bytes.",
                    count(bytes, "byte")
                );
                ("past the end of a buffer", remedy)
            }
            None if is_known(side.address) => continue,
            None if heap::has(layer, side.address) => (
                "of memory from a kernel's `malloc`",
                "CUDA refuses that, and `devsession run` makes only flat copies that stay inside the heap. Have a kernel do it.".into(),
            ),
            None => (
                "with an address that no allocation gave",
                "Check that the allocation succeeded, and that its pointer reached this call."
                    .into(),
            ),
        };
        let what = format!("a {noun} {what}");
        return report(&what, place, move || vec![reports::locate(side.address, buffer), remedy]);
    }
}
