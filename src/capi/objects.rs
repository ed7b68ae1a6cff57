//! The things that C holds by id, other than buffers, whose handles need no table.
//!
//! An id is a kind, a slot and the slot's version, so a zeroed, forged or released one is told from
//! a live one without following anything. A call holds the slot's lock for reading, and a release
//! waits for it.

use super::status::ds_status::*;
use super::status::{Failure, Outcome};
use crate::{Arena, Error, HostRows, Kernel, Module, Pinned, Rows, Session, Stream};
use parking_lot::{
    MappedRwLockReadGuard, MappedRwLockWriteGuard, Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard,
};
use std::collections::BTreeSet;
use std::sync::OnceLock;

const PAGE: usize = 256;
const SLOT_BITS: u32 = 22;
const VERSION_BITS: u32 = 34;

pub(super) enum Object {
    Session(Session),
    Stream(Stream),
    /// With the ids of its kernels, by name.
    Module(Module, Vec<(String, u64)>),
    Kernel(Kernel),
    Pinned(Pinned<u8>),
    /// With the size of an element, as is the next.
    Rows(Rows<u8, u8>, usize),
    Arena(Arena<u8>, usize),
    /// Only kept, for the pointers that C has into them.
    HostRows(#[expect(dead_code)] HostRows<u8>, #[expect(dead_code)] Vec<usize>),
}

/// An id's top byte, plus `0xd0`.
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
}

#[derive(Default)]
struct Slot {
    /// The last id that was issued for it.
    id: u64,
    /// The id of the session whose closing releases it, or 0.
    owner: u64,
    object: Option<Object>,
}

#[derive(Default)]
#[repr(align(64))]
struct Padded(RwLock<Slot>);

struct Ledger {
    slots: usize,
    spare: Vec<usize>,
    /// Pairs of owner and id.
    owned: BTreeSet<(u64, u64)>,
}

static PAGES: [OnceLock<Box<[Padded; PAGE]>>; (1 << SLOT_BITS) / PAGE] =
    [const { OnceLock::new() }; (1 << SLOT_BITS) / PAGE];
static LEDGER: Mutex<Ledger> =
    Mutex::new(Ledger { slots: 0, spare: vec![], owned: BTreeSet::new() });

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
fn slot(kind: Kind, id: u64) -> Outcome<&'static RwLock<Slot>> {
    let page = PAGES[index(id) / PAGE].get().filter(|_| kind.is_of(id));
    page.map(|page| &page[index(id) % PAGE].0).ok_or_else(|| refusal(kind, id, 0))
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
    let index = {
        let mut ledger = LEDGER.lock();
        match ledger.spare.pop() {
            Some(index) => index,
            None if ledger.slots >> SLOT_BITS != 0 => {
                return Err(Failure::new(
                    DS_ERROR_LIMIT,
                    format!("{} handles other than buffers are in use", ledger.slots),
                ));
            }
            None => (ledger.slots, ledger.slots += 1).0,
        }
    };
    let page =
        PAGES[index / PAGE].get_or_init(|| Box::new(std::array::from_fn(|_| Padded::default())));
    let mut slot = page[index % PAGE].0.write();
    let id = (kind.tag() << VERSION_BITS | (version(slot.id) + 1)) << SLOT_BITS | index as u64;
    *slot = Slot { id, owner, object: Some(object) };
    LEDGER.lock().owned.insert((owner, id));
    Ok(id)
}

/// The part of a live object that `pick` gives, and the object's owner.
#[inline(always)]
pub(super) fn read<T>(
    kind: Kind,
    id: u64,
    pick: impl FnOnce(&Object) -> Option<&T>,
) -> Outcome<(MappedRwLockReadGuard<'static, T>, u64)> {
    let slot = slot(kind, id)?.read();
    let owner = slot.owner;
    let picked = RwLockReadGuard::try_map(slot, |slot| {
        pick(slot.object.as_ref().filter(|_| slot.id == id)?)
    });
    picked.map(|picked| (picked, owner)).map_err(|slot| refusal(kind, id, slot.id))
}

pub(super) fn write(
    kind: Kind,
    id: u64,
) -> Outcome<(MappedRwLockWriteGuard<'static, Object>, u64)> {
    let slot = slot(kind, id)?.write();
    let owner = slot.owner;
    let object =
        RwLockWriteGuard::try_map(
            slot,
            |slot| if slot.id == id { slot.object.as_mut() } else { None },
        );
    object.map(|object| (object, owner)).map_err(|slot| refusal(kind, id, slot.id))
}

pub(super) fn remove(kind: Kind, id: u64) -> Outcome<Object> {
    let mut slot = slot(kind, id)?.write();
    let (latest, owner) = (slot.id, slot.owner);
    let object = slot.object.take_if(|_| latest == id).ok_or_else(|| refusal(kind, id, latest))?;
    drop(slot);
    let mut ledger = LEDGER.lock();
    ledger.owned.remove(&(owner, id));
    // A slot whose versions have run out is not used again.
    ledger.spare.extend((version(id) + 1 < 1 << VERSION_BITS).then_some(index(id)));
    Ok(object)
}

/// Releases what belongs to a session that has been removed.
pub(super) fn remove_owned(owner: u64) {
    // A call that was under way may add more until its stream is gone.
    loop {
        let Some(&(_, id)) = LEDGER.lock().owned.range((owner, 0)..=(owner, u64::MAX)).next()
        else {
            return;
        };
        let kinds = [Kind::Stream, Kind::Module, Kind::Kernel, Kind::Rows, Kind::Arena];
        // Another thread may have got there first.
        drop(kinds.into_iter().find(|kind| kind.is_of(id)).map(|kind| remove(kind, id)));
        LEDGER.lock().owned.remove(&(owner, id));
    }
}
