//! The CPU backend's device memory. Allocations are counted against the machine's memory, since
//! Linux would promise more than it has, and kill the process when that is touched.
//!
//! A chunk is only an amount in that count. Each mapping gets pages of its own, since nobody reads
//! a chunk's old contents through a new mapping.

use super::addresses::Listed;
use crate::backend::Raw;
use crate::host::pages::{Pages, ask_for_huge_pages};
use crate::types::handle::GRANULE;
use crate::{Error, Result};
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};
use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering};

pub(super) struct Memory {
    free: usize,
    allocations: HashMap<u64, (Listed, Pages)>,
    pub reservations: HashMap<u64, Listed>,
    chunk_sizes: HashMap<Raw, usize>,
    /// The size of each pinned range of host memory.
    pub pins: HashMap<usize, usize>,
}

impl Memory {
    pub fn new(bytes: usize) -> Self {
        Self {
            free: bytes,
            allocations: HashMap::new(),
            reservations: HashMap::new(),
            chunk_sizes: HashMap::new(),
            pins: HashMap::new(),
        }
    }

    pub fn free(&self) -> usize {
        self.free
    }

    pub fn alloc(&mut self, bytes: usize) -> Option<u64> {
        let left = self.free.checked_sub(bytes)?;
        let pages = Pages::new(bytes).ok()?;
        let address = pages.start() as u64;
        self.allocations.insert(address, (Listed::new(address, bytes), pages));
        self.free = left;
        Some(address)
    }

    /// The caller drops the pages outside the lock.
    pub fn remove_allocation(&mut self, address: u64) -> Option<Pages> {
        self.allocations
            .remove(&address)
            .map(|(_, pages)| pages)
            .inspect(|pages| self.free += pages.bytes())
    }

    pub fn create_chunk(&mut self, bytes: usize) -> Option<Raw> {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        self.free = self.free.checked_sub(bytes)?;
        let chunk = NEXT.fetch_add(1, Ordering::Relaxed);
        self.chunk_sizes.insert(chunk, bytes);
        Some(chunk)
    }

    pub fn release_chunk(&mut self, chunk: Raw) {
        self.free += self.chunk_sizes.remove(&chunk).unwrap_or(0);
    }
}

/// Reserves inaccessible addresses at `start`, replacing what is there, or anywhere if `start` is null.
///
/// # Safety
/// Nothing uses what is at `start`.
unsafe fn map_inaccessible(start: *mut c_void, bytes: usize) -> rustix::io::Result<*mut c_void> {
    let place = if start.is_null() { MapFlags::empty() } else { MapFlags::FIXED };
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | place;
    // SAFETY: the caller's promise.
    unsafe { mm::mmap_anonymous(start, bytes, ProtFlags::empty(), flags) }
}

pub(super) fn reserve(bytes: usize) -> Option<u64> {
    // SAFETY: the addresses are new, and the two ends that are cut off lie inside them.
    unsafe {
        let first = map_inaccessible(std::ptr::null_mut(), bytes + GRANULE).ok()?.cast::<u8>();
        let skipped = first.align_offset(GRANULE);
        _ = mm::munmap(first.cast(), skipped);
        _ = mm::munmap(first.add(skipped + bytes).cast(), GRANULE - skipped);
        Some(first.add(skipped) as u64)
    }
}

/// # Safety
/// The range is what `reserve` gave, and is not used again.
pub(super) unsafe fn release_addresses(address: u64, bytes: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { mm::munmap(address as _, bytes) }
        .map_err(|error| Error::system("munmap", &error.into()))
}

/// # Safety
/// The range is reserved.
pub(super) unsafe fn map(address: u64, bytes: usize) -> bool {
    ask_for_huge_pages(address as _, bytes);
    // SAFETY: the caller's promise.
    unsafe { mm::mprotect(address as _, bytes, MprotectFlags::READ | MprotectFlags::WRITE) }.is_ok()
}

/// # Safety
/// The range is reserved, and no work uses it.
pub(super) unsafe fn unmap(address: u64, bytes: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { map_inaccessible(address as _, bytes) }
        .map(drop)
        .map_err(|error| Error::system("mmap", &error.into()))
}
