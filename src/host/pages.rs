//! New host memory. Its cost is page faults, so it asks for huge pages and works without them.

use super::crew::{Crew, Step};
use crate::{Error, Result};
use memmap2::{Advice, MmapMut, MmapRaw};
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

    /// Leaves the pages out of any forked child. `fork` would copy pinned pages at once or, before Linux 5.9,
    /// let the parent's next write move them away from the device.
    pub fn keep_from_children(&self) {
        // A refusal leaves the pages as they were.
        _ = self.map.advise(Advice::DontFork);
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

/// A destination that has never been written, which threads fault in ahead of the copy, one huge
/// page each. Otherwise all threads that copy into the same new huge page would each clear one.
pub(crate) struct Untouched {
    start: usize,
    end: usize,
    /// The first address that no thread has taken.
    next: AtomicUsize,
}

impl Untouched {
    /// `None` if the range is small, or if the page in its middle has been touched already.
    pub fn find(start: *mut u8, bytes: usize) -> Option<Self> {
        let start = start as usize;
        (bytes >= 4 * HUGE_PAGE && !is_resident(start + bytes / 2)).then(|| Self {
            start,
            end: start + bytes,
            next: (start / PAGE * PAGE).into(),
        })
    }

    /// Faults in the next huge page if it starts within the first `bytes`, and returns whether it did.
    pub fn touch_next(&self, bytes: usize) -> bool {
        let after = |address: usize| (address + 1).next_multiple_of(HUGE_PAGE).min(self.end);
        let take = |next| (next < self.end.min(self.start + bytes)).then(|| after(next));
        let taken = self.next.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take);
        // SAFETY: this advice changes no contents. Linux before 5.14 refuses it, and the copy then
        // takes the faults.
        let touch = |first| unsafe {
            libc::madvise(first as *mut _, after(first) - first, libc::MADV_POPULATE_WRITE)
        };
        taken.map(touch).is_ok()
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
fn is_resident(address: usize) -> bool {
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

/// Whether this process can read the byte.
pub(crate) fn is_readable(byte: *const u8) -> bool {
    let word = byte as usize & !7;
    // SAFETY: the system reads a signal mask from the word, and then refuses the request, which is none.
    let status = unsafe { libc::syscall(libc::SYS_rt_sigprocmask, -1, word, 0usize, 8usize) };
    status != 0 && std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn untouched_memory_is_taken_a_huge_page_at_a_time_and_keeps_its_bytes() -> Result<()> {
        let pages = Pages::new(6 * HUGE_PAGE)?;
        let (start, bytes) = (pages.start().wrapping_add(5000), 5 * HUGE_PAGE);
        // SAFETY: it is inside the mapping.
        unsafe { start.write(7) };
        let untouched = Untouched::find(start, bytes).unwrap();
        let steps = |bytes| (0..).take_while(|_| untouched.touch_next(bytes)).count();
        assert_eq!([steps(1), steps(HUGE_PAGE), steps(2 * bytes), steps(2 * bytes)], [1, 1, 4, 0]);
        // SAFETY: both are inside the mapping.
        unsafe {
            assert_eq!(start.read(), 7);
            start.add(bytes / 2).write(1);
        }
        assert!(Untouched::find(start, bytes).is_none());
        Ok(())
    }
}
