//! Gives a watched launch's memory to `kernels/support/cpu/watch.cpp`, and takes what that finds.

use super::addresses::is_cpu_device_address;
use super::block::ThreadBlock;
use super::heap;
use super::library::Library;
use super::shared::SharedMemory;
use super::unwritten::{Map, Unwritten};
use crate::types::watch::{Given, Watch};
use crate::{Error, Result};
use std::ffi::{CStr, CString, c_char, c_void};
use std::ops::Range;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

const WRITABLE: u32 = 1;
const SHARED: u32 = 2;
const UNWATCHED: u32 = 4;

#[repr(C)]
struct Region {
    start: usize,
    bytes: usize,
    flags: u32,
    name: *const c_char,
    written: *mut u8,
    /// The address of the rows' offsets, their number, the size of a value, and the table's offset.
    rows: [usize; 4],
    /// What only the other side uses.
    rest: [usize; 3],
}

impl Region {
    fn new(range: Range<usize>, flags: u32, name: &CStr) -> Self {
        Self {
            start: range.start,
            bytes: range.len(),
            flags,
            name: name.as_ptr(),
            written: null_mut(),
            rows: [0; 4],
            rest: [0; 3],
        }
    }
}

#[repr(C)]
struct Finding {
    is_outside: bool,
    code: [usize; 2],
    text: [[c_char; 1024]; 2],
}

#[repr(C)]
struct Launch {
    regions: *mut Region,
    count: usize,
    number: usize,
    has_rows: bool,
    in_heap: extern "C" fn(usize) -> *mut Region,
    is_pinned: extern "C" fn(&Launch, usize, bool) -> bool,
    report: extern "C" fn(&Launch, &Finding),
    state: *mut c_void,
    // The struct in `watch.cpp` ends here.
    watch: Arc<Watch>,
    library: Arc<Library>,
    pins: Vec<Range<usize>>,
}

/// One launch's checks.
pub(super) struct Watcher {
    launch: Box<Launch>,
    arguments: Range<usize>,
    /// What the launch points into.
    _kept: (Vec<Region>, Vec<CString>, Vec<Arc<Map>>),
}

// SAFETY: the other side shares the launch among its workers with atomics, and this side only reads it.
unsafe impl Send for Watcher {}
// SAFETY: likewise.
unsafe impl Sync for Watcher {}

/// A worker's part in them, which ends when this is dropped on its thread.
pub(super) struct Joined<'a>(
    &'a Watcher,
    #[expect(dead_code, reason = "the other side uses it")] Vec<Region>,
);

extern "C" fn in_heap(address: usize) -> *mut Region {
    heap::notes_on(address, |range| {
        // Four stamps for each byte, and a byte that says whether it has been written.
        let mut notes = vec![0u64; size_of::<Region>() / 8 + 17 * range.len().div_ceil(4)];
        let region = Region::new(range, WRITABLE, c"memory from `malloc`");
        // SAFETY: they have room for it, and its alignment.
        unsafe { notes.as_mut_ptr().cast::<Region>().write(region) };
        notes
    })
    .cast()
}

/// Whether a kernel may use host memory that is in none of its regions. The session does not follow an address
/// to pinned memory that a kernel polls, or that lies in a table which it has not seen.
extern "C" fn is_pinned(launch: &Launch, address: usize, is_atomic: bool) -> bool {
    let has_pinned =
        || launch.watch.given.iter().any(|given| !is_cpu_device_address(given.addresses.start));
    launch.pins.iter().any(|pin| pin.contains(&address)) && (is_atomic || !has_pinned())
}

extern "C" fn report(launch: &Launch, finding: &Finding) {
    launch.watch.finding.get_or_init(|| {
        let mut report = format!("kernel `{}` ", launch.watch.kernel);
        for (text, &code) in finding.text.iter().zip(&finding.code).filter(|(_, code)| **code != 0)
        {
            // SAFETY: `snprintf` wrote it.
            report += &unsafe { CStr::from_ptr(text.as_ptr()) }.to_string_lossy();
            report += &launch.library.at_line(code - 1);
        }
        if finding.is_outside { Error::Overrun { report } } else { Error::KernelBug { report } }
    });
}

/// Cuts what overlaps into pieces that don't, each with the most that is allowed there.
fn apart(given: &[Given]) -> Vec<(Range<u64>, usize)> {
    let mut edges: Vec<_> =
        given.iter().flat_map(|given| [given.addresses.start, given.addresses.end]).collect();
    let mut starts: Vec<_> = (0..given.len()).collect();
    edges.sort_unstable();
    edges.dedup();
    starts.sort_unstable_by_key(|&index| std::cmp::Reverse(given[index].addresses.start));
    let (mut open, mut pieces) = (vec![], Vec::<(Range<u64>, usize)>::new());
    for pair in edges.windows(2) {
        open.extend(std::iter::from_fn(|| {
            starts.pop_if(|&mut index| given[index].addresses.start <= pair[0])
        }));
        open.retain(|&index| given[index].addresses.end > pair[0]);
        let best =
            open.iter().max_by_key(|&&index| (given[index].write, given[index].addresses.end));
        match (pieces.last_mut(), best) {
            (Some((last, same)), Some(best)) if same == best => last.end = pair[1],
            (_, best) => pieces.extend(best.map(|&index| (pair[0]..pair[1], index))),
        }
    }
    pieces
}

fn no_memory() -> Error {
    Error::Fault { reason: "no memory to check the kernel with".into(), kernels: vec![] }
}

impl Watcher {
    /// `None` for a module that was compiled without checks, whose kernel then counts as writing all that it may.
    pub fn new(
        library: &Arc<Library>,
        watch: Arc<Watch>,
        arguments: Range<usize>,
        unwritten: &mut Unwritten,
        pins: Vec<Range<usize>>,
    ) -> Result<Option<Self>> {
        static LAUNCHES: AtomicUsize = AtomicUsize::new(1);
        if library.exported("devsession_watch_begin").is_none() {
            watch
                .given
                .iter()
                .filter(|given| given.write)
                .for_each(|given| unwritten.note_write(given.addresses.clone()));
            return Ok(None);
        }
        let name = |given: &Given| CString::new(given.name.replace('\0', " ")).unwrap_or_default();
        let (names, mut maps): (Vec<_>, _) = (watch.given.iter().map(name).collect(), vec![]);
        let region = |(range, index): (Range<u64>, usize)| {
            let Given { addresses, write, is_written_unseen, rows, .. } = &watch.given[index];
            let mut region = Region::new(
                range.start as usize..range.end as usize,
                u32::from(*write),
                &names[index],
            );
            if let Some(rows) = rows.filter(|_| range == *addresses) {
                region.rows = [region.start + rows.offsets, rows.count, rows.unit, rows.table];
            }
            if let Some((map, offset)) = unwritten.map_of(range).filter(|_| !is_written_unseen) {
                region.written = map.start().wrapping_add(offset);
                maps.push(map);
            }
            region
        };
        let mut regions: Vec<_> = apart(&watch.given).into_iter().map(region).collect();
        let mut launch = Box::new(Launch {
            regions: regions.as_mut_ptr(),
            count: regions.len(),
            number: LAUNCHES.fetch_add(1, Ordering::Relaxed),
            has_rows: regions.iter().any(|region| region.rows[0] != 0),
            in_heap,
            is_pinned,
            report,
            state: null_mut(),
            watch,
            library: library.clone(),
            pins,
        });
        // SAFETY: this is the function's signature, and the watcher keeps all that the launch points to.
        let has_begun = unsafe {
            function::<unsafe extern "C" fn(*mut Launch) -> bool>(library, "begin")(&mut *launch)
        };
        has_begun
            .then(|| Some(Self { launch, arguments, _kept: (regions, names, maps) }))
            .ok_or_else(no_memory)
    }

    pub fn has_found(&self) -> bool {
        self.launch.watch.finding.get().is_some()
    }

    /// Makes the calling thread's kernels report here. The block must outlive the result.
    pub fn join(
        &self,
        block: *mut ThreadBlock,
        shared: Option<&SharedMemory>,
    ) -> Result<Joined<'_>> {
        let library = &*self.launch.library;
        let (layout, base) = (&library.layout, library.thread_base()?);
        let ours = [self.arguments.clone(), block as usize..block.wrapping_add(1) as usize];
        let mut own: Vec<_> =
            ours.map(|range| Region::new(range, UNWATCHED | WRITABLE, c"")).into();
        own.push(Region::new(
            library.base..library.base + layout.constants_end,
            UNWATCHED,
            c"the module's constants",
        ));
        own.extend(shared.map(|shared| {
            Region::new(shared.dynamic.clone(), WRITABLE | SHARED, c"the dynamic shared memory")
        }));
        own.extend(layout.thread_locals.iter().map(|(range, name)| {
            let flags = WRITABLE | if name.is_some() { SHARED } else { UNWATCHED };
            Region::new(
                base + range.start..base + range.end,
                flags,
                name.as_deref().unwrap_or_default(),
            )
        }));
        type Join =
            unsafe extern "C" fn(*const Launch, *mut ThreadBlock, *mut Region, usize) -> bool;
        // SAFETY: this is the function's signature, and the result keeps the regions.
        let has_joined = unsafe {
            function::<Join>(library, "join")(&*self.launch, block, own.as_mut_ptr(), own.len())
        };
        has_joined.then(|| Joined(self, own)).ok_or_else(no_memory)
    }
}

/// # Safety
/// The library has the checks, and `F` is a pointer to this function of theirs.
unsafe fn function<F>(library: &Library, name: &str) -> F {
    let address = library
        .exported(&format!("devsession_watch_{name}"))
        .map_or(null(), |address| address as *const ());
    // SAFETY: the caller's promise.
    unsafe { std::mem::transmute_copy(&address) }
}

impl Drop for Joined<'_> {
    fn drop(&mut self) {
        // SAFETY: this is the function's signature, and this thread has joined.
        unsafe { function::<unsafe extern "C" fn()>(&self.0.launch.library, "leave")() }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        // SAFETY: this is the function's signature, and every worker has left.
        unsafe {
            function::<unsafe extern "C" fn(*const Launch)>(&self.launch.library, "end")(
                &*self.launch,
            )
        }
    }
}
