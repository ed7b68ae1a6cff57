//! New host memory. Its cost is page faults, so it asks for huge pages and works without them.

use super::crew::{Crew, Step};
use crate::{Error, Result};
use memmap2::{MmapMut, MmapRaw};
use std::sync::atomic::{AtomicUsize, Ordering};

pub(crate) const HUGE_PAGE: usize = 2 << 20;
pub(crate) const PAGE: usize = 4096;

/// Zeroed memory that starts on a huge page.
pub(crate) struct Pages {
    map: MmapRaw,
    bytes: usize,
}

impl Pages {
    pub fn new(bytes: usize) -> Result<Self> {
        let map = MmapMut::map_anon(bytes + HUGE_PAGE);
        let map = map.map_err(|_| Error::no_host_memory(bytes))?.into();
        let pages = Self { map, bytes };
        ask_for_huge_pages(pages.start(), bytes);
        Ok(pages)
    }

    pub fn start(&self) -> *mut u8 {
        let base = self.map.as_mut_ptr();
        base.wrapping_add(base.align_offset(HUGE_PAGE))
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Faults every page in, on all of the crew's threads.
    pub fn touch(&mut self, crew: &Crew) {
        let next = AtomicUsize::new(0);
        let step = || {
            let first = next.fetch_add(HUGE_PAGE, Ordering::Relaxed);
            for offset in (first..self.bytes.min(first + HUGE_PAGE)).step_by(PAGE) {
                // SAFETY: the offset is inside the mapping, and only this thread was given it.
                unsafe { self.start().add(offset).write_volatile(0) };
            }
            if first < self.bytes { Step::Done } else { Step::NoneLeft }
        };
        crew.run(self.bytes.div_ceil(HUGE_PAGE), &step, || while step() == Step::Done {});
    }
}

/// An empty `Vec` with room for `len` elements that has not been written to.
pub(crate) fn reserve<T>(len: usize) -> Result<Vec<T>> {
    let requested = len.saturating_mul(size_of::<T>());
    let mut values = Vec::<T>::new();
    values.try_reserve_exact(len).map_err(|_| Error::no_host_memory(requested))?;
    ask_for_huge_pages(values.as_mut_ptr().cast(), requested);
    Ok(values)
}

pub(crate) fn ask_for_huge_pages(start: *mut u8, bytes: usize) {
    let skipped = start.align_offset(HUGE_PAGE);
    let whole = bytes.saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if whole > 0 {
        // SAFETY: this advice changes no contents, and a refusal leaves ordinary pages.
        unsafe { libc::madvise(start.wrapping_add(skipped).cast(), whole, libc::MADV_HUGEPAGE) };
    }
}

/// Whether the page at `address` has been touched, as far as the system tells.
pub(crate) fn is_resident(address: usize) -> bool {
    let mut flags = 0u8;
    // SAFETY: it writes one byte for the one page, and only looks at the address.
    unsafe {
        libc::mincore((address / PAGE * PAGE) as *mut _, 1, &mut flags) != 0 || flags & 1 == 1
    }
}

/// The machine's memory in bytes.
pub(crate) fn physical_memory() -> usize {
    // SAFETY: `sysconf` only reads settings.
    let (pages, size) =
        unsafe { (libc::sysconf(libc::_SC_PHYS_PAGES), libc::sysconf(libc::_SC_PAGESIZE)) };
    pages.max(0) as usize * size.max(0) as usize
}
