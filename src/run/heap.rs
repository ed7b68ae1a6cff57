//! Copies of memory that a kernel's `malloc` gave, which the driver refuses. A kernel of ours makes them.
//!
//! That kernel would end the context if the address were in no heap, and no CUDA call says where the heap is. So
//! another kernel gets one address from `malloc`. The driver's kernel module then confirms which range around it
//! is one allocation of the heap's size.

use super::layer::{Context, Layer};
use super::real::{self, Code, INVALID_VALUE, LEGACY_STREAM, OK, succeeds, within};
use super::reports::{self, report};
use super::shapes::{Said, Shape};
use crate::backend::cuda::HEAP_LIMIT;
use crate::backend::cuda::pointers::{is_known, is_unknown};
use crate::host::pages::{PAGE, is_readable};
use crate::host::place::Place;
use crate::types::handle::GRANULE;
use std::ffi::c_int;
use std::ops::Range;

const PTX: &str = include_str!("../../kernels/heap.ptx");
const MODULE: &str = "/dev/nvidia-uvm";
/// `UVM_VALIDATE_VA_RANGE`, from NVIDIA's `uvm_ioctl.h`. It says whether a range is exactly one of the process's.
const VALIDATE_RANGE: libc::Ioctl = 72;
/// Each thread copies at least this many bytes.
const BYTES_PER_THREAD: usize = 64;

/// Whether the driver may have the address without admitting it. It keeps all of its own from the host.
fn may_be_in_heap(address: u64) -> bool {
    // SAFETY: it only asks whether the page is mapped.
    let is_reserved =
        unsafe { libc::msync((address as usize / PAGE * PAGE) as _, 1, libc::MS_ASYNC) } == 0;
    is_reserved && !is_readable(address as _) && is_unknown(address)
}

/// The kernel that copies, if the context's heap has these addresses. Waits for the device.
fn in_heap(layer: &Layer, context: &Context, addresses: Range<u64>) -> Option<usize> {
    let is_freed = layer.books.lock().buffer_at(addresses.start).is_some();
    let captures = layer.captures.read().ok()?;
    if is_freed || *captures > 0 || !may_be_in_heap(addresses.start) {
        return None;
    }
    // SAFETY: the output is a local.
    within(context.raw, || unsafe {
        let (mut size, mut heap) = (0usize, context.heap.lock());
        succeeds(driver!(cuCtxGetLimit(&mut size, HEAP_LIMIT))).ok()?;
        // The size is fixed once a kernel has used the heap. Until then there is none, and ours must not make one.
        if heap.kernels.is_none() && driver!(cuCtxSetLimit(HEAP_LIMIT, size)) == INVALID_VALUE {
            heap.kernels = real::load(PTX, [c"devsession_try_heap", c"devsession_copy_bytes"]).ok();
        }
        let [try_heap, copy] = heap.kernels?;
        succeeds(driver!(cuCtxSynchronize())).ok()?;
        if heap.addresses.is_empty() {
            heap.addresses = find(try_heap, size as u64, addresses.start)?;
        }
        (heap.addresses.start <= addresses.start && addresses.end <= heap.addresses.end)
            .then_some(copy)
    })
}

/// Gives `work` new device memory, and waits for what it queues.
unsafe fn with_scratch(
    bytes: usize,
    work: impl FnOnce(u64) -> Result<(), Code>,
) -> Result<(), Code> {
    let mut scratch = 0u64;
    // SAFETY: the output is a local, and the free waits for the work.
    unsafe {
        succeeds(driver!(cuMemAlloc_v2(&mut scratch, bytes)))?;
        work(scratch).and(succeeds(driver!(cuMemFree_v2(scratch))))
    }
}

/// A heap that is full gives no address, and is then looked for around the one that is `wanted`.
unsafe fn find(try_heap: usize, size: u64, wanted: u64) -> Option<Range<u64>> {
    let mut given = 0u64;
    // SAFETY: the kernel writes one word.
    unsafe {
        with_scratch(8, |out| {
            succeeds(real::launch(try_heap, 1, LEGACY_STREAM, [out]))?;
            succeeds(driver!(cuMemcpyDtoH_v2(&mut given, out, 8)))
        })
    }
    .ok()?;
    let (page, inside) = (GRANULE as u64, if given == 0 { wanted } else { given });
    let files = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let files =
        files.filter(|file| file.path().read_link().is_ok_and(|path| path.as_os_str() == MODULE));
    let files: Vec<c_int> =
        files.filter_map(|file| file.file_name().to_str()?.parse().ok()).collect();
    let is_range = |start: u64, bytes: u64| {
        files.iter().any(|&file| {
            let mut question = [start, bytes, u64::MAX];
            // SAFETY: it reads two words, and writes a status to half of the third.
            unsafe {
                libc::ioctl(file, VALIDATE_RANGE, &mut question) == 0 && question[2] as u32 == 0
            }
        })
    };
    // The allocation is whole pages, and may have a few more bytes than the heap.
    let (last, sizes) =
        (inside / page * page, [size, size + 1].map(|size| size.next_multiple_of(page)));
    let mut starts = (last.saturating_sub(sizes[0] - page)..=last).rev().step_by(GRANULE);
    match starts.find(|&start| sizes.iter().any(|&bytes| is_range(start, bytes))) {
        Some(start) => Some(start..start + size),
        // Without that module, as under WSL, only the page is sure.
        None => (given != 0).then_some(last..last + page),
    }
}

/// Whether a kernel's `malloc` may have given the address, in any context.
pub(super) fn has(layer: &Layer, address: u64) -> bool {
    let is_in = |context: &Context| in_heap(layer, context, address..address + 1).is_some();
    layer.all_contexts().iter().any(|context| is_in(context))
}

/// Makes a copy that the driver has refused, if it has a side in the heap.
#[cold]
pub(super) unsafe fn copy(layer: &Layer, shape: &Shape) -> Option<Code> {
    let (to, from, bytes, context) = (shape.to?, shape.from?, shape.size[0], layer.context()?);
    let range = |start: u64| Some(start..start.checked_add(bytes as u64)?);
    let [to_heap, from_heap] = [to, from].map(|side| {
        let is_inside = || in_heap(layer, &context, range(side.address)?);
        (side.said != Said::Host && shape.bytes() == bytes).then(is_inside).flatten()
    });
    to_heap.or(from_heap)?;
    // SAFETY: a side is in the heap, or the driver checks it as in any copy.
    let copied = unsafe {
        let step = |kernel: Option<usize>, to: u64, from: u64| match kernel {
            Some(kernel) => real::launch(
                kernel,
                (bytes / BYTES_PER_THREAD).min(1 << 20),
                LEGACY_STREAM,
                [to, from, bytes as u64],
            ),
            None => driver!(cuMemcpy(to, from, bytes)),
        };
        // Only the driver's own refusal is harmless for an address that is nowhere.
        let is_somewhere = |address: u64| is_readable(address as _) || is_known(address);
        (to_heap.is_some() || is_somewhere(to.address)).then_some(())?;
        (from_heap.is_some() || is_somewhere(from.address)).then_some(())?;
        with_scratch(bytes, |scratch| {
            succeeds(step(from_heap, scratch, from.address))?;
            succeeds(step(to_heap, to.address, scratch))
        })
    };
    let address = if from_heap.is_some() { from.address } else { to.address };
    let outcome = match copied {
        Ok(()) => {
            "CUDA refuses that copy. It has been made, but it works only under `devsession run`."
        }
        Err(INVALID_VALUE) => return None,
        Err(_) => "CUDA refuses that copy.",
    };
    let remedy = "Have a kernel copy the data to a buffer from `cudaMalloc`, or give it such a buffer to write into.";
    report("a copy of memory from a kernel's `malloc`", Place::here(), move || {
        vec![reports::locate(address, None), outcome.into(), remedy.into()]
    });
    Some(copied.err().unwrap_or(OK))
}
