//! The heap behind kernels' `malloc`. As on a GPU, the process has one, its size is bounded, and it
//! can grow only until a kernel has used it.

use crate::types::fork::PerProcess;
use crate::types::limits;
use crate::types::lock::{Lock, Rank};
use crate::{Error, Result};
use std::collections::BTreeMap;
use std::ffi::c_void;

const DEFAULT_SIZE: usize = 8 << 20;
const GRAIN: usize = 16;

struct Heap {
    size: usize,
    taken: usize,
    used: bool,
    sizes: BTreeMap<usize, usize>,
}

static HEAP: PerProcess<Lock<Heap>> = PerProcess::new(|| {
    let heap = Heap { size: DEFAULT_SIZE, taken: 0, used: false, sizes: BTreeMap::new() };
    Lock::new(Rank::CpuHeap, heap)
});

pub(super) fn resize(at_least: usize, memory: usize) -> Result<usize> {
    let mut heap = HEAP.get().lock();
    if at_least > heap.size && heap.used {
        return Err(Error::HeapInUse { heap: heap.size, requested: at_least });
    }
    limits::heap(memory).check(at_least)?;
    heap.size = heap.size.max(at_least);
    Ok(heap.size)
}

pub(super) extern "C" fn allocate(bytes: usize) -> *mut c_void {
    let mut heap = HEAP.get().lock();
    heap.used = true;
    let bytes = bytes
        .checked_next_multiple_of(GRAIN)
        .filter(|&bytes| bytes > 0 && bytes <= heap.size - heap.taken);
    let Some(bytes) = bytes else { return std::ptr::null_mut() };
    // SAFETY: `calloc` takes any size.
    let memory = unsafe { libc::calloc(bytes, 1) };
    if !memory.is_null() {
        heap.taken += bytes;
        heap.sizes.insert(memory as usize, bytes);
    }
    memory
}

/// Ignores an address that is not the heap's.
pub(super) extern "C" fn release(memory: *mut c_void) {
    let mut heap = HEAP.get().lock();
    if let Some(bytes) = heap.sizes.remove(&(memory as usize)) {
        heap.taken -= bytes;
        // SAFETY: `allocate` got it from `calloc`, and it has just left the list.
        unsafe { libc::free(memory) };
    }
}

pub(crate) fn is_cpu_heap_address(address: u64) -> bool {
    let (heap, address) = (HEAP.get().lock(), address as usize);
    heap.sizes.range(..=address).next_back().is_some_and(|(start, &bytes)| address - start < bytes)
}
