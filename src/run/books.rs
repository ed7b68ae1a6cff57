//! Which buffers the program has, and where the next one comes from. It only keeps books, with no driver call.
//!
//! A buffer is what one `cudaMalloc` gave. It is the driver's own allocation until the program shows that it
//! allocates often. From then on it is part of a *block*, which is an allocation that the layer has made. A
//! large buffer has a block to itself, and small ones follow each other in a *slab*.
//!
//! New memory from the driver is zero, and programs count on that without knowing. So no byte of a block is given
//! out twice until all of the block is free and has been cleared. That leaves nothing for a pool to do. The price
//! is the freed bytes of slabs that are still in use, so no slab is added while there are many.

#![forbid(unsafe_code)]

use crate::host::place::Place;
use crate::types::handle::{ALIGNMENT, GRANULE};
use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

const SLAB: usize = GRANULE;
const MAX_SMALL: usize = SLAB / 2;
const MAX_WASTED: usize = 16 << 20;
/// A context's first small buffers are the driver's, unless it frees one.
const SMALL_BEFORE_SLABS: usize = 32;
const REMEMBERED_SIZES: usize = 32;
const REMEMBERED_FREES: usize = 1 << 16;
/// An address this close to a buffer is taken to be meant for it.
const NEAR: u64 = 4096;

#[derive(Clone, Copy)]
pub(super) struct Buffer {
    pub address: u64,
    pub bytes: usize,
    pub context: usize,
    pub serial: u64,
    pub origin: Origin,
    pub allocated: Place,
    pub freed: Option<Place>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    Driver,
    /// One of the driver's pools, as for `cudaMallocAsync`.
    Pool,
    /// The block at this address, of which it takes so many bytes.
    Block(u64, usize),
}

#[derive(Clone, Copy)]
pub(super) struct Block {
    pub address: u64,
    pub bytes: usize,
    pub context: usize,
    /// How many bytes from its start have been given out since it was clear, and how many of those are live.
    pub used: usize,
    live: usize,
    is_slab: bool,
    /// Whether another process or a network card may know it, so that it must never be used again.
    pub is_exported: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Request {
    pub context: usize,
    pub bytes: usize,
    /// The bytes to leave free before it and after it.
    pub margins: [usize; 2],
    /// The most memory that may be in slabs.
    pub max_slabs: usize,
    pub place: Place,
}

pub(super) enum Supply {
    Buffer(Buffer),
    /// A new block of this size, for `add_block`.
    NewBlock(usize),
    Driver,
}

/// What one context has done so far.
#[derive(Default)]
struct Habits {
    small_buffers: usize,
    /// The sizes of the blocks that its latest large buffers would have had, if they have been freed.
    freed_sizes: VecDeque<usize>,
    open_slab: Option<u64>,
}

#[derive(Default)]
pub(super) struct Books {
    /// By address. A freed buffer stays until its addresses are used again, or many others have been freed.
    buffers: BTreeMap<u64, Buffer>,
    frees: VecDeque<(u64, u64)>,
    serial: u64,
    blocks: BTreeMap<u64, Block>,
    /// The blocks without a live buffer, the longest idle first.
    idle: VecDeque<(u64, Instant)>,
    habits: BTreeMap<usize, Habits>,
    /// The sizes of the host memory that the program has pinned, by address.
    pub registered: BTreeMap<u64, usize>,
    /// Whether only the driver may give memory out, as with a second context, whose work only its free waits for.
    pub is_shared: bool,
}

impl Buffer {
    pub fn end(&self) -> u64 {
        self.address + self.bytes as u64
    }

    pub fn is_in_block(&self) -> bool {
        matches!(self.origin, Origin::Block(..))
    }
}

impl Request {
    fn size(&self) -> usize {
        (self.margins[0] + self.bytes + self.margins[1]).next_multiple_of(ALIGNMENT)
    }
}

impl Books {
    /// The buffer that has this address, live or freed.
    #[inline]
    pub fn buffer_at(&self, address: u64) -> Option<Buffer> {
        self.buffers
            .range(..=address)
            .next_back()
            .map(|(_, it)| *it)
            .filter(|it| address < it.end())
    }

    /// Like `buffer_at`, or else the one that is closest, if any is close.
    pub fn buffer_near(&self, address: u64) -> Option<Buffer> {
        let sides =
            [self.buffers.range(..=address).next_back(), self.buffers.range(address..).next()];
        let distance = |it: &Buffer| {
            (address + 1).saturating_sub(it.end()).max(it.address.saturating_sub(address))
        };
        sides
            .into_iter()
            .flatten()
            .map(|(_, it)| *it)
            .min_by_key(distance)
            .filter(|it| distance(it) <= NEAR)
    }

    #[inline]
    pub fn is_in_block(&self, address: u64) -> bool {
        let last = self.blocks.range(..=address).next_back();
        last.is_some_and(|(start, block)| address - start < block.bytes as u64)
    }

    pub fn has_registered(&self, start: u64, bytes: usize) -> bool {
        let last = self.registered.range(..start.saturating_add(bytes as u64)).next_back();
        last.is_some_and(|(&first, &len)| first + len as u64 > start)
    }

    pub fn export(&mut self, buffer: &Buffer) {
        if let Origin::Block(block, _) = buffer.origin {
            self.blocks.entry(block).and_modify(|block| block.is_exported = true);
        }
    }

    /// Decides where a buffer comes from. One with margins is always in a block.
    #[inline]
    pub fn supply(&mut self, request: &Request) -> Supply {
        let (size, needs_block) = (request.size(), request.margins[1] > 0);
        let (habits, bytes) =
            (self.habits.entry(request.context).or_default(), size.next_multiple_of(GRANULE));
        habits.small_buffers += usize::from(size <= MAX_SMALL);
        let is_habit = match size <= MAX_SMALL {
            true => habits.small_buffers > SMALL_BEFORE_SLABS,
            false => habits.freed_sizes.contains(&bytes),
        };
        if !needs_block && (self.is_shared || !is_habit) {
            return Supply::Driver;
        }
        let has_room = |slab: &u64| size <= MAX_SMALL && self.blocks[slab].used + size <= SLAB;
        let is_clear = |address: &u64| {
            let block = &self.blocks[address];
            (block.context, block.bytes, block.used) == (request.context, bytes, 0)
        };
        let open = habits.open_slab.filter(has_room);
        match open.or_else(|| self.idle.iter().rev().map(|idle| idle.0).find(is_clear)) {
            Some(block) => Supply::Buffer(self.cut(block, request)),
            None if size > MAX_SMALL || self.may_add_slab(request.max_slabs) => {
                Supply::NewBlock(bytes)
            }
            None if needs_block => Supply::NewBlock(size),
            None => Supply::Driver,
        }
    }

    fn may_add_slab(&self, max_slabs: usize) -> bool {
        let slabs = self.blocks.values().filter(|block| block.is_slab && block.live > 0);
        let (bytes, live) =
            slabs.fold((0, 0), |(bytes, live), slab| (bytes + SLAB, live + slab.live));
        bytes < max_slabs && bytes - live < MAX_WASTED
    }

    /// Notes a new block, and gives the buffer from it.
    pub fn add_block(&mut self, address: u64, bytes: usize, request: &Request) -> Buffer {
        let (context, is_slab, is_exported) = (request.context, false, false);
        let block = Block { address, bytes, context, used: 0, live: 0, is_slab, is_exported };
        self.blocks.insert(address, block);
        self.cut(address, request)
    }

    /// Whether a buffer has been at some of these addresses.
    pub fn has_had(&self, address: u64, bytes: usize) -> bool {
        self.buffers.range(address..address + bytes as u64).next().is_some()
    }

    /// Notes a new block that no buffer is to get.
    pub fn set_aside(&mut self, address: u64, bytes: usize, context: usize) {
        let (is_slab, is_exported) = (false, false);
        self.blocks.insert(
            address,
            Block { address, bytes, context, used: bytes, live: 0, is_slab, is_exported },
        );
        self.shelve(address, false);
    }

    fn cut(&mut self, address: u64, request: &Request) -> Buffer {
        let block = self.blocks.get_mut(&address).expect("it was just found");
        let (size, start) = (request.size(), address + (block.used + request.margins[0]) as u64);
        if block.live == 0 {
            self.idle.retain(|idle| idle.0 != address);
            block.is_slab = size <= MAX_SMALL && block.bytes == SLAB;
            if block.is_slab {
                self.habits.entry(request.context).or_default().open_slab = Some(address);
            }
        }
        (block.used, block.live) = (block.used + size, block.live + size);
        self.add(start, request, Origin::Block(address, size))
    }

    /// Notes a new buffer.
    pub fn add(&mut self, address: u64, request: &Request, origin: Origin) -> Buffer {
        self.serial += 1;
        let Request { context, bytes, place: allocated, .. } = *request;
        let new =
            Buffer { address, bytes, context, serial: self.serial, origin, allocated, freed: None };
        while let Some((&start, old)) = self.buffers.range(..new.end()).next_back()
            && old.end() > address
            && start != address
        {
            self.buffers.remove(&start);
        }
        self.buffers.insert(address, new);
        new
    }

    /// Marks the live buffer that starts here as freed, before its memory can go to another thread.
    #[inline]
    pub fn free(&mut self, address: u64, place: Place) -> Option<Buffer> {
        let buffer = self.buffers.get_mut(&address).filter(|buffer| buffer.freed.is_none())?;
        buffer.freed = Some(place);
        let (buffer, habits) = (*buffer, self.habits.entry(buffer.context).or_default());
        let bytes = buffer.bytes.next_multiple_of(GRANULE);
        if buffer.bytes <= MAX_SMALL {
            habits.small_buffers = habits.small_buffers.max(SMALL_BEFORE_SLABS);
        } else if !habits.freed_sizes.contains(&bytes) {
            habits.freed_sizes.truncate(REMEMBERED_SIZES - 1);
            habits.freed_sizes.push_front(bytes);
        }
        self.frees.push_back((address, buffer.serial));
        if self.frees.len() > REMEMBERED_FREES
            && let Some((oldest, serial)) = self.frees.pop_front()
            && self.buffers.get(&oldest).is_some_and(|it| it.serial == serial && it.freed.is_some())
        {
            self.buffers.remove(&oldest);
        }
        Some(buffer)
    }

    /// Undoes `free`, for one that the driver has refused.
    pub fn revive(&mut self, buffer: Buffer) {
        self.buffers.insert(buffer.address, Buffer { freed: None, ..buffer });
    }

    /// Ends a freed buffer's use of its block. If that leaves a block to clear or release, it is the caller's, to
    /// `shelve` or `remove`. With `keeps_slab`, the open slab stays open while it has room.
    #[inline]
    pub fn give_back(&mut self, buffer: &Buffer, keeps_slab: bool) -> Option<Block> {
        let Origin::Block(address, size) = buffer.origin else { return None };
        let block = self.blocks.get_mut(&address)?;
        block.live -= size;
        if block.live > 0 {
            return None;
        }
        let open = &mut self.habits.entry(block.context).or_default().open_slab;
        if keeps_slab && *open == Some(address) && block.used <= SLAB - MAX_SMALL {
            self.idle.push_back((address, Instant::now()));
            return None;
        }
        open.take_if(|open| *open == address);
        Some(*block)
    }

    pub fn shelve(&mut self, address: u64, is_clear: bool) {
        if let Some(block) = self.blocks.get_mut(&address) {
            block.used = if is_clear { 0 } else { block.used };
            self.idle.push_back((address, Instant::now()));
        }
    }

    pub fn remove(&mut self, address: u64) -> Option<Block> {
        let block = self.blocks.remove(&address)?;
        self.habits.entry(block.context).or_default().open_slab.take_if(|open| *open == address);
        Some(block)
    }

    /// Removes the idle blocks that are `wanted`, given when they became idle.
    pub fn remove_idle(&mut self, wanted: impl Fn(&Block, Instant) -> bool) -> Vec<Block> {
        let idle = std::mem::take(&mut self.idle).into_iter();
        let (removed, kept): (VecDeque<_>, _) =
            idle.partition(|(at, since)| wanted(&self.blocks[at], *since));
        self.idle = kept;
        removed.into_iter().filter_map(|(address, _)| self.remove(address)).collect()
    }

    pub fn idle_since(&self) -> Option<Instant> {
        self.idle.front().map(|idle| idle.1)
    }

    pub fn idle_bytes(&self, context: usize) -> usize {
        let blocks = self.idle.iter().map(|(address, _)| &self.blocks[address]);
        blocks.filter(|block| block.context == context).map(|block| block.bytes).sum()
    }

    /// Forgets the blocks of a context that is gone, and returns its live buffers, which are freed with it.
    pub fn forget(&mut self, context: usize, place: Place) -> Vec<Buffer> {
        self.remove_idle(|block, _| block.context == context);
        self.blocks.retain(|_, block| block.context != context);
        // The driver's pools belong to the device, and outlast its contexts.
        let ended = self.live().filter(|it| it.context == context && it.origin != Origin::Pool);
        let ended: Vec<_> = ended.collect();
        ended.iter().for_each(|buffer| _ = self.free(buffer.address, place));
        self.habits.remove(&context);
        ended
    }

    pub fn live(&self) -> impl Iterator<Item = Buffer> {
        self.buffers.values().filter(|buffer| buffer.freed.is_none()).copied()
    }
}
