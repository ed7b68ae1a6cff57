//! What the layer knows of one process, and of each context in it.
//!
//! No lock on the books or the list of contexts is held through a driver call, or while the program's own
//! memory is touched.

use super::books::Books;
use super::guards::Guards;
use super::launches::Launches;
use super::real::{OK, current_context, health};
use crate::backend::cuda::{Cuda, api};
use crate::driver::Driver;
use crate::transfer::{Settings, Transfer};
use crate::types::fork::PerProcess;
use crate::types::lock::{Lock, Rank, Signal};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock, RwLock};

pub(super) struct Layer {
    /// A child of `vfork` shares this memory, and must not act on it.
    pub process: u32,
    pub books: Lock<Books>,
    pub became_idle: Signal,
    pub contexts: Lock<Contexts>,
    /// How many streams are being captured. A wait for the device would spoil a capture, so it holds this
    /// for reading.
    pub captures: RwLock<usize>,
    /// Each launch holds it for reading. Our own thread holds it for writing, to keep the device idle.
    pub launching: RwLock<()>,
    /// Held by our own thread while it calls the driver, and by a call that may end a context.
    pub upkeep: Lock<()>,
    /// Held while idle blocks are freed, and how many have been.
    pub releasing: Lock<()>,
    pub released: AtomicUsize,
    /// Whether a graph may allocate. A launch of one that lacked memory fails again, so no block is kept.
    pub graphs_allocate: AtomicBool,
    pub is_exiting: AtomicBool,
    /// Whether the exit has got as far as the runtime's release of its context.
    pub is_torn_down: AtomicBool,
    pub has_faulted: AtomicBool,
    /// Whether the program has a newer form of one of our calls, which goes past us.
    pub is_bypassed: AtomicBool,
}

#[derive(Default)]
pub(super) struct Contexts {
    /// By handle. `None` for one that the layer leaves alone.
    pub known: BTreeMap<usize, Option<Arc<Context>>>,
    pub first: Option<usize>,
    /// The primary context of each device.
    pub primaries: BTreeMap<i32, usize>,
    /// A context, and another whose memory it has been given access to.
    pub peers: Vec<[usize; 2]>,
}

pub(super) struct Context {
    pub raw: usize,
    pub device: i32,
    /// The device's memory in bytes.
    pub memory: usize,
    transfer: OnceLock<Option<(Arc<Driver>, Transfer)>>,
    pub guards: OnceLock<Option<Guards>>,
    pub launches: Lock<Launches>,
    pub heap: Lock<Heap>,
}

/// What `heap.rs` has found out.
#[derive(Default)]
pub(super) struct Heap {
    pub kernels: Option<[usize; 2]>,
    /// Addresses that are sure to be in the heap behind kernels' `malloc`.
    pub addresses: Range<u64>,
}

pub(super) static LAYER: PerProcess<Layer> = PerProcess::new(|| Layer {
    process: std::process::id(),
    books: Lock::new(Rank::LayerBooks, Books::default()),
    became_idle: Signal::default(),
    contexts: Lock::new(Rank::LayerContexts, Contexts::default()),
    captures: RwLock::new(0),
    launching: RwLock::new(()),
    upkeep: Lock::new(Rank::LayerUpkeep, ()),
    releasing: Lock::new(Rank::LayerReleasing, ()),
    released: 0.into(),
    graphs_allocate: false.into(),
    is_exiting: false.into(),
    is_torn_down: false.into(),
    has_faulted: false.into(),
    is_bypassed: false.into(),
});

thread_local! {
    /// Set while the library's own backend looks up the driver, which must give it no hooks.
    pub(super) static WANTS_REAL: Cell<bool> = const { Cell::new(false) };
}

impl Layer {
    /// The thread's context, unless that can't be used or is left alone.
    #[inline]
    pub fn context(&self) -> Option<Arc<Context>> {
        let raw = Some(current_context()).filter(|&raw| raw != 0 && health() == OK)?;
        if let Some(known) = self.contexts.lock().known.get(&raw) {
            return known.clone();
        }
        let new = Context::current(raw).map(Arc::new);
        self.contexts.lock().known.entry(raw).or_insert(new).clone()
    }

    /// A context that the layer has already met and looks after.
    pub fn known_context(&self, raw: usize) -> Option<Arc<Context>> {
        self.contexts.lock().known.get(&raw).cloned().flatten()
    }

    pub fn all_contexts(&self) -> Vec<Arc<Context>> {
        self.contexts.lock().known.values().flatten().cloned().collect()
    }

    pub fn is_capturing(&self) -> bool {
        self.captures.read().is_ok_and(|count| *count > 0)
    }
}

impl Context {
    /// Its guards, if they have been made.
    pub fn guards(&self) -> Option<&Guards> {
        self.guards.get()?.as_ref()
    }
}

impl Contexts {
    pub fn has_access(&self, user: usize, owner: usize) -> bool {
        let [ours, theirs] = [user, owner].map(|raw| Some(self.known.get(&raw)?.as_ref()?.device));
        ours.zip(theirs).is_none_or(|(ours, theirs)| ours == theirs)
            || self.peers.contains(&[user, owner])
    }
}

/// Readies the library's own table of the driver's calls.
pub(super) fn load_backend() -> bool {
    WANTS_REAL.set(true);
    let loaded = api::load();
    WANTS_REAL.set(false);
    loaded.is_ok()
}

impl Context {
    #[cold]
    fn current(raw: usize) -> Option<Self> {
        let (mut device, mut memory) = (0, 0usize);
        // SAFETY: the outputs are locals.
        let is_described = unsafe {
            driver!(cuCtxGetDevice(&mut device)) == OK
                && driver!(cuDeviceTotalMem_v2(&mut memory, device)) == OK
        };
        (load_backend() && is_described).then(|| Self {
            raw,
            device,
            memory,
            transfer: OnceLock::new(),
            guards: OnceLock::new(),
            launches: Lock::new(Rank::LayerLaunches, Launches::default()),
            heap: Lock::new(Rank::LayerHeap, Heap::default()),
        })
    }

    /// The library's backend and staging memory. The context must be current.
    pub fn transfer(&self) -> Option<&(Arc<Driver>, Transfer)> {
        let open = || {
            let driver =
                Driver::new(Box::new(Cuda::in_current_context(self.device as usize).ok()?));
            Transfer::new(&driver, Settings::default()).ok().map(|transfer| (driver, transfer))
        };
        self.transfer.get_or_init(open).as_ref()
    }
}
