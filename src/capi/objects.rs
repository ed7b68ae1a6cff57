//! The things that C holds by id, other than buffers, whose handles need no table.
//!
//! An id is a kind, a slot and the slot's version, so a zeroed, forged or released one is told from
//! a live one without following anything.

use super::in_use::{self, Posted};
use super::status::ds_status::*;
use super::status::{Failure, Outcome};
use crate::bindings::{OpenRecording, Unowned};
use crate::dlpack::Tensor;
use crate::types::fork::{PerProcess, Process};
use crate::types::lock::{Lock, Rank};
use crate::{
    Arena, Error, Event, Handle, HostRows, Kernel, Module, Pinned, Recording, Rows, Session, Stream,
};
use std::cell::UnsafeCell;
use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

const PAGE: usize = 256;
const SLOT_BITS: u32 = 22;
const VERSION_BITS: u32 = 34;

pub(super) enum Object {
    Session(Session),
    Stream(Stream),
    /// A scope or a recorder.
    Scope(Box<ScopeObject>),
    Recording(Box<RecordingObject>),
    Module(ModuleObject),
    Kernel(Kernel),
    Pinned(Pinned<u8>),
    Event(Event),
    /// Stored so that it is dropped when its id is released.
    Tensor(#[expect(dead_code)] Arc<OnceLock<Tensor>>),
    Rows(Unowned<Rows<u8, u8>>),
    Arena(Unowned<Arena<u8>>),
    /// Stored because C has pointers into them.
    HostRows(#[expect(dead_code)] HostRows<u8>, #[expect(dead_code)] Vec<usize>),
}

pub(super) struct ScopeObject {
    pub stream: Stream,
    /// The id of the stream or scope that it was begun on.
    pub outer: u64,
    pub recording: Option<OpenRecording>,
    /// What it will free, by serial number. Some may have been freed already.
    pub members: Lock<HashMap<u64, Member>>,
}

#[derive(Clone, Copy)]
pub(super) struct Member {
    /// Can free the allocation.
    pub handle: Handle<u8>,
    /// The kind and the id of the rows or the arena that it is.
    pub object: Option<(Kind, u64)>,
}

pub(super) struct ModuleObject {
    pub module: Module,
    pub process: Process,
    /// The ids of its kernels, by name.
    pub kernels: Lock<HashMap<String, u64>>,
}

pub(super) struct RecordingObject {
    pub recording: Lock<Recording>,
    pub process: Process,
}

/// An id's top byte is `0xd0` plus this.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Session,
    Stream,
    Module,
    Kernel,
    Pinned,
    Rows,
    Arena,
    HostRows,
    Scope,
    Event,
    Recorder,
    Recording,
    Tensor,
}

#[derive(Default)]
struct ObjectSlot {
    /// The id of its object, or 0 if it has none.
    live: AtomicU64,
    /// The last id that was issued for it.
    latest: AtomicU64,
    entry: UnsafeCell<Option<StoredObject>>,
}

// SAFETY: the entry is written only while `live` is 0 and no call uses it, by the one thread that
// took the slot from the ledger or killed its id. Objects are `Send` and `Sync`.
unsafe impl Sync for ObjectSlot {}

struct StoredObject {
    /// The id of the session whose closing releases it, or 0.
    owner: u64,
    object: Object,
}

/// Part of an object that stays alive while this does.
pub(super) struct Held<H: Id> {
    part: &'static H::Part,
    pub owner: u64,
    _posted: Posted,
}

impl<H: Id> std::ops::Deref for Held<H> {
    type Target = H::Part;

    #[inline(always)]
    fn deref(&self) -> &H::Part {
        self.part
    }
}

#[derive(Default)]
struct Ledger {
    spare: Vec<usize>,
    /// Pairs of owner and id.
    owned: BTreeSet<(u64, u64)>,
}

static PAGES: [OnceLock<Box<[ObjectSlot; PAGE]>>; (1 << SLOT_BITS) / PAGE] =
    [const { OnceLock::new() }; (1 << SLOT_BITS) / PAGE];
static LEDGER: PerProcess<Lock<Ledger>> =
    PerProcess::new(|| Lock::new(Rank::CObjects, Ledger::default()));
/// How many slots have been used. It changes under the ledger's lock, but a forked child keeps it.
static USED_SLOTS: AtomicUsize = AtomicUsize::new(0);

impl Kind {
    const fn tag(self) -> u64 {
        0xd0 + self as u64
    }

    #[inline(always)]
    pub fn is_of(self, id: u64) -> bool {
        id >> (SLOT_BITS + VERSION_BITS) == self.tag()
    }
}

fn index(id: u64) -> usize {
    (id % (1 << SLOT_BITS)) as usize
}

fn version(id: u64) -> u64 {
    (id >> SLOT_BITS) % (1 << VERSION_BITS)
}

#[inline(always)]
fn slot(kind: Kind, id: u64) -> Outcome<&'static ObjectSlot> {
    let page = PAGES[index(id) / PAGE].get().filter(|_| kind.is_of(id));
    page.map(|page| &page[index(id) % PAGE]).ok_or_else(|| refusal(kind, id, 0))
}

/// `latest` is the last id issued for the slot.
#[cold]
fn refusal(kind: Kind, id: u64, latest: u64) -> Failure {
    let released = id == latest || (1..version(latest)).contains(&version(id));
    match kind {
        _ if id == 0 => zeroed(&format!("{kind:?}").to_lowercase()),
        Kind::Session if released => Error::Closed.into(),
        _ if released => {
            let message = format!("the {kind:?} handle was released, or its session was closed")
                .to_lowercase();
            Failure::new(DS_ERROR_FREED, message)
        }
        _ => Error::ForgedHandle.into(),
    }
}

#[cold]
pub(super) fn zeroed(what: &str) -> Failure {
    Failure::new(
        DS_ERROR_ZEROED_HANDLE,
        format!("the {what} handle is all zeros: no call has filled it in"),
    )
}

pub(super) fn insert(kind: Kind, owner: u64, object: Object) -> Outcome<u64> {
    let mut ledger = LEDGER.get().lock();
    let index = ledger.spare.pop().unwrap_or(USED_SLOTS.load(Ordering::Relaxed));
    if index >> SLOT_BITS != 0 {
        drop(ledger);
        return Err(Failure::new(
            DS_ERROR_LIMIT,
            format!("{index} handles other than buffers are in use"),
        ));
    }
    USED_SLOTS.fetch_max(index + 1, Ordering::Relaxed);
    let slot = &PAGES[index / PAGE]
        .get_or_init(|| Box::new(std::array::from_fn(|_| ObjectSlot::default())))[index % PAGE];
    let next = version(slot.latest.load(Ordering::Relaxed)) + 1;
    let id = (kind.tag() << VERSION_BITS | next) << SLOT_BITS | index as u64;
    // SAFETY: the slot came from the ledger, so it is not live and no call uses it.
    unsafe { *slot.entry.get() = Some(StoredObject { owner, object }) };
    slot.latest.store(id, Ordering::Relaxed);
    slot.live.store(id, Ordering::Release);
    ledger.owned.insert((owner, id));
    Ok(id)
}

/// The ids of a session's scopes and recorders.
pub(super) fn scopes_of(session: u64) -> Vec<u64> {
    let ledger = LEDGER.get().lock();
    let of_kind = |kind: Kind| {
        let [first, end] = [0, 1].map(|next| (kind.tag() + next) << (SLOT_BITS + VERSION_BITS));
        ledger.owned.range((session, first)..(session, end)).map(|&(_, id)| id)
    };
    of_kind(Kind::Scope).chain(of_kind(Kind::Recorder)).collect()
}

/// A handle that C holds by id.
pub(super) trait Id: Copy {
    type Part: 'static;

    fn kind_and_id(self) -> (Kind, u64);

    /// `None` for an object of another kind.
    fn pick(object: &Object) -> Option<&Self::Part>;

    #[inline(always)]
    fn get(self) -> Outcome<Held<Self>> {
        let [posted] = in_use::post([self.kind_and_id().1]);
        hold(self, posted)
    }

    /// Both objects, for the price of one.
    #[inline(always)]
    fn get_with<Other: Id>(self, other: Other) -> Outcome<(Held<Self>, Held<Other>)> {
        let [first, second] = in_use::post([self.kind_and_id().1, other.kind_and_id().1]);
        Ok((hold(self, first)?, hold(other, second)?))
    }
}

/// Implements `Id` for a handle whose object is one variant of `Object`.
macro_rules! id {
    ($handle:ty: $kind:ident($part:ty), |$this:ident| $id:expr) => {
        impl $crate::capi::objects::Id for $handle {
            type Part = $part;

            #[inline(always)]
            fn kind_and_id($this) -> (Kind, u64) {
                (Kind::$kind, $id)
            }

            #[inline(always)]
            fn pick(object: &Object) -> Option<&$part> {
                if let Object::$kind(part) = object { Some(part) } else { None }
            }
        }
    };
}
pub(super) use id;

/// `posted` is for the handle's id.
#[inline(always)]
fn hold<H: Id>(handle: H, posted: Posted) -> Outcome<Held<H>> {
    let (kind, id) = handle.kind_and_id();
    let slot = slot(kind, id)?;
    // SAFETY: the id is live after it was posted, so the entry stays until the post is dropped, and
    // `Held` lends the reference for no longer than that.
    let entry = (slot.live.load(Ordering::Acquire) == id).then(|| unsafe { &*slot.entry.get() });
    match entry
        .and_then(Option::as_ref)
        .and_then(|entry| Some((H::pick(&entry.object)?, entry.owner)))
    {
        Some((part, owner)) => Ok(Held { part, owner, _posted: posted }),
        None => Err(refusal(kind, id, slot.latest.load(Ordering::Relaxed))),
    }
}

/// Blocks until no call uses the object. The caller holds no object.
pub(super) fn remove(kind: Kind, id: u64) -> Outcome<Object> {
    let slot = slot(kind, id)?;
    let gone = || refusal(kind, id, slot.latest.load(Ordering::Relaxed));
    slot.live.compare_exchange(id, 0, Ordering::AcqRel, Ordering::Relaxed).map_err(|_| gone())?;
    in_use::await_users(id);
    // SAFETY: this thread killed the id, and no call uses it.
    let StoredObject { owner, object } = unsafe { (*slot.entry.get()).take() }.ok_or_else(gone)?;
    let mut ledger = LEDGER.get().lock();
    ledger.owned.remove(&(owner, id));
    // A slot whose versions have run out is not used again.
    ledger.spare.extend((version(id) + 1 < 1 << VERSION_BITS).then_some(index(id)));
    Ok(object)
}

/// Releases what belongs to a session that has been removed.
pub(super) fn remove_owned(owner: u64) {
    // A call that was under way may add more until its stream is gone.
    loop {
        let Some(&(_, id)) = LEDGER.get().lock().owned.range((owner, 0)..=(owner, u64::MAX)).next()
        else {
            return;
        };
        let kinds = [
            Kind::Stream,
            Kind::Scope,
            Kind::Module,
            Kind::Kernel,
            Kind::Rows,
            Kind::Arena,
            Kind::Event,
            Kind::Recorder,
            Kind::Recording,
            Kind::Tensor,
        ];
        // Another thread may have got there first.
        drop(kinds.into_iter().find(|kind| kind.is_of(id)).map(|kind| remove(kind, id)));
        LEDGER.get().lock().owned.remove(&(owner, id));
    }
}
