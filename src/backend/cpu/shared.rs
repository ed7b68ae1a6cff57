//! Shared memory, which is thread-local data of the thread that runs a block, and the guards around it.
//!
//! In a module's thread-local data the runtime's own comes first, then a guard, the static arrays, the
//! dynamic area and another guard. While a launch runs, the whole pages before the arrays and after its
//! dynamic bytes are inaccessible, and the rest of the last page has a pattern that shows writes.

use rustix::mm::{MprotectFlags, mprotect};
use std::fmt::Write;
use std::ops::Range;
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The shared memory that an H100 gives one block.
pub(super) const MAX_SHARED: usize = 227 << 10;
/// The symbols of the static arrays' start, and of the dynamic area's start and end.
pub(super) const MARKS: [&str; 3] =
    ["devsession_static", "devsession_dynamic", "devsession_dynamic_end"];
const GUARD: usize = 64 << 10;
const PATTERN: u8 = 0xa5;
/// A GPU rounds a block's shared memory up to a multiple of this.
const GRAIN: usize = 128;

/// The start and the size of each inaccessible range. They are in the C library's heap, which a forked child reuses.
static CLOSED: [[AtomicUsize; 2]; 2048] = [const { [const { AtomicUsize::new(0) }; 2] }; 2048];

/// Assembly that lays this out if it is linked first, with every `extern __shared__` array at the area's start.
pub(super) fn assembly(arrays: &[String]) -> String {
    let [fixed, dynamic, end] = MARKS;
    let mut text = format!(
        ".globl {fixed}, {dynamic}, {end}\n.section .tbss.devsession,\"awTR\",%nobits\n.zero {GUARD}\n{fixed}:\n"
    );
    _ = writeln!(text, ".section .tcommon,\"awTR\",%nobits\n.balign 1024\n{dynamic}:");
    for symbol in arrays {
        _ = writeln!(text, ".globl {symbol}\n.hidden {symbol}\n{symbol}:");
    }
    text + &format!(
        ".zero {}\n{end}:\n.zero {GUARD}\n",
        if arrays.is_empty() { 0 } else { MAX_SHARED }
    )
}

fn open([start, bytes]: &[AtomicUsize; 2]) {
    let flags = MprotectFlags::READ | MprotectFlags::WRITE;
    // SAFETY: the pages had these rights before.
    _ = unsafe { mprotect(start.load(Relaxed) as _, bytes.swap(0, Relaxed), flags) };
    start.store(0, Relaxed);
}

extern "C" fn open_all() {
    CLOSED.iter().filter(|slot| slot[0].load(Relaxed) != 0).for_each(open);
}

/// One thread's shared memory for one launch.
pub(super) struct SharedMemory {
    /// With both guards.
    pub extent: Range<usize>,
    pub dynamic: Range<usize>,
    patterned: Range<usize>,
    closed: [Option<&'static [AtomicUsize; 2]>; 2],
}

impl SharedMemory {
    /// # Safety
    /// The addresses are those of `MARKS` on the calling thread, which drops the result before it ends.
    pub unsafe fn guard([fixed, dynamic, end]: [usize; 3], bytes: usize) -> Self {
        static AT_FORK: Once = Once::new();
        // SAFETY: the function makes only system calls.
        AT_FORK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(open_all)) });
        let (page, dynamic) = (rustix::param::page_size(), dynamic..end.min(dynamic + bytes));
        let slack = dynamic.end.next_multiple_of(GRAIN);
        let patterned = slack..slack.next_multiple_of(page).min(end + GUARD);
        // SAFETY: the caller's promise. Neither range holds anything.
        let closed = unsafe {
            (slack as *mut u8).write_bytes(PATTERN, patterned.len());
            [fixed - GUARD..fixed, slack..end + GUARD].map(|range| {
                let start = range.start.next_multiple_of(page);
                let bytes = (range.end / page * page).checked_sub(start)?;
                let slot = CLOSED
                    .iter()
                    .find(|slot| slot[0].compare_exchange(0, start, Relaxed, Relaxed).is_ok())?;
                slot[1].store(bytes, Relaxed);
                _ = mprotect(start as _, bytes, MprotectFlags::empty());
                Some(slot)
            })
        };
        Self { extent: fixed - GUARD..end + GUARD, dynamic, patterned, closed }
    }

    pub fn is_intact(&self) -> bool {
        // SAFETY: these bytes are this thread's, and are not closed.
        let bytes = unsafe {
            std::slice::from_raw_parts(self.patterned.start as *const u8, self.patterned.len())
        };
        bytes
            .first()
            .is_none_or(|&first| first == PATTERN && bytes[1..] == bytes[..bytes.len() - 1])
    }

    pub fn overrun(&self) -> String {
        format!(
            "an access outside the block's shared memory, of which `Grid::shared_bytes` gives {} bytes,",
            self.dynamic.len()
        )
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        self.closed.into_iter().flatten().for_each(open);
    }
}
