//! The heap behind kernels' `malloc`. As on a GPU, the process has one, its size is bounded, and it
//! can grow only until a kernel has used it.

use crate::types::fork::PerProcess;
use crate::types::limits;
use crate::types::lock::{Lock, Rank};
use crate::{Error, Result};
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;

const DEFAULT_SIZE: usize = 8 << 20;
const GRAIN: usize = 16;

struct Heap {
    size: usize,
    taken: usize,
    used: bool,
    /// By its address, the size of each allocation and what the checking mode notes of it.
    sizes: BTreeMap<usize, (usize, Vec<u64>)>,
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

pub(super) extern "C" fn allocate(asked: usize) -> *mut c_void {
    let mut heap = HEAP.get().lock();
    heap.used = true;
    let bytes = asked
        .checked_next_multiple_of(GRAIN)
        .filter(|&bytes| bytes > 0 && bytes <= heap.size - heap.taken);
    let Some(bytes) = bytes else { return std::ptr::null_mut() };
    // SAFETY: `calloc` takes any size.
    let memory = unsafe { libc::calloc(bytes, 1) };
    if !memory.is_null() {
        heap.taken += bytes;
        heap.sizes.insert(memory as usize, (asked, vec![]));
    }
    memory
}

/// Returns `false` for an address that is neither null nor an allocation's.
pub(super) fn release(memory: *mut c_void) -> bool {
    let mut heap = HEAP.get().lock();
    let Some((bytes, _)) = heap.sizes.remove(&(memory as usize)) else { return memory.is_null() };
    heap.taken -= bytes.next_multiple_of(GRAIN);
    // SAFETY: `allocate` got it from `calloc`, and it has just left the list.
    unsafe { libc::free(memory) };
    true
}

/// The notes on the allocation that holds an address, which `make` gives the first time, or null.
pub(super) fn notes_on(address: usize, make: impl FnOnce(Range<usize>) -> Vec<u64>) -> *mut u64 {
    match HEAP.get().lock().sizes.range_mut(..=address).next_back() {
        Some((&start, (bytes, notes))) if address - start < *bytes => {
            if notes.is_empty() {
                *notes = make(start..start + *bytes);
            }
            notes.as_mut_ptr()
        }
        _ => std::ptr::null_mut(),
    }
}

pub(crate) fn is_cpu_heap_address(address: u64) -> bool {
    let (heap, address) = (HEAP.get().lock(), address as usize);
    heap.sizes
        .range(..=address)
        .next_back()
        .is_some_and(|(start, (bytes, _))| address - start < *bytes)
}
