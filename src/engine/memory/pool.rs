//! Carves requests out of large blocks, in constant time however many blocks there are.
//!
//! Each free piece is on a shelf: the common one, or one that is set aside, such as for a stream. A request
//! takes the head of the first bin that is sure to fit, on its own shelf or else on the common one, and the
//! rest of that piece goes back. A returned piece merges with its free neighbours on the same shelf. That is
//! put off for the piece returned last, since the next request is often for the same size.
//!
//! Small and large requests use separate blocks, so that a small buffer never keeps a large one's
//! memory from being returned. A block is one driver allocation or, as `gaps.rs` tells, addresses.

use super::bins::{Bins, NONE, bin_of};
use crate::types::handle::{ALIGNMENT, GRANULE};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

pub(crate) const MAX_SMALL_REQUEST: usize = 4 << 20;
const MAX_SHARED_BLOCK: usize = 256 << 20;
/// An idle large block is not cut for a request this many times smaller.
const WORST_FIT: usize = 8;

/// The shelf that serves everybody.
pub(crate) const COMMON: usize = 0;
/// The shelf of addresses that have no memory.
pub(crate) const GAPS: usize = 1;

/// Part of a block, in the hands of whoever took it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Piece(u32);

impl Piece {
    fn at(index: u32) -> Option<Self> {
        (index != NONE).then_some(Self(index))
    }
}

/// Memory that the pool was given, with whatever its user keeps per block.
pub(crate) struct Block<B> {
    address: u64,
    pub bytes: usize,
    pub payload: B,
    first: u32,
    /// Whether it is in `maybe_idle`.
    listed: bool,
}

#[derive(Clone, Copy)]
struct Node {
    address: u64,
    bytes: usize,
    /// The highest stamp that any part of the piece was returned with. A stamp is a number whose
    /// meaning the pool's user chooses, such as a tick count.
    stamp: u64,
    block: u32,
    /// Neighbours in the block.
    before: u32,
    after: u32,
    /// Neighbours in the bin, while free.
    previous: u32,
    next: u32,
    shelf: u16,
    free: bool,
    large: bool,
}

#[derive(Default)]
struct Shelf {
    /// For small requests, then for large ones.
    bins: [Bins; 2],
    pieces: usize,
    /// The pieces by exact size. It is kept only once `scavenge` or `take_part` has needed it.
    by_size: Option<BTreeSet<(usize, u32)>>,
}

pub(crate) struct Pool<B> {
    /// Whether its blocks are addresses, and not driver allocations.
    is_virtual: bool,
    max_small: usize,
    nodes: Vec<Node>,
    spare_nodes: Vec<u32>,
    blocks: Vec<Option<Block<B>>>,
    spare_blocks: Vec<u32>,
    /// Each block's size, by its address.
    extents: BTreeMap<u64, usize>,
    /// Includes every block that is one free piece.
    maybe_idle: Vec<u32>,
    shelves: Vec<Shelf>,
    /// The memory in blocks for small requests, then for large ones.
    reserved: [usize; 2],
    /// The piece returned last, which is in no bin yet.
    recent: Option<Piece>,
}

#[cold]
fn note_size(by_size: &mut BTreeSet<(usize, u32)>, piece: (usize, u32), free: bool) {
    _ = if free { by_size.insert(piece) } else { by_size.remove(&piece) };
}

impl<B> Default for Pool<B> {
    fn default() -> Self {
        Self::new(false, MAX_SMALL_REQUEST)
    }
}

impl<B> Pool<B> {
    pub fn new(is_virtual: bool, max_small: usize) -> Self {
        Self {
            is_virtual,
            max_small,
            nodes: vec![],
            spare_nodes: vec![],
            blocks: vec![],
            spare_blocks: vec![],
            extents: BTreeMap::new(),
            maybe_idle: vec![],
            shelves: vec![Shelf::default(), Shelf::default()],
            reserved: [0; 2],
            recent: None,
        }
    }

    pub fn is_virtual(&self) -> bool {
        self.is_virtual
    }

    #[inline(always)]
    pub fn is_large(&self, bytes: usize) -> bool {
        bytes > self.max_small
    }

    /// Makes sure that there is such a shelf.
    pub fn add_shelf(&mut self, shelf: usize) {
        self.shelves.resize_with(self.shelves.len().max(shelf + 1), Shelf::default);
    }

    /// Takes `bytes`, a positive multiple of `ALIGNMENT`, from a piece that suits it.
    #[inline(always)]
    pub fn take(&mut self, bytes: usize, shelf: usize) -> Option<Piece> {
        let suits = |piece: &mut Piece| {
            let node = &self.nodes[piece.0 as usize];
            let on = usize::from(node.shelf);
            node.bytes == bytes && (on == shelf || on == COMMON && self.shelves[shelf].pieces == 0)
        };
        self.recent.take_if(suits).or_else(|| self.take_from_bins(bytes, shelf))
    }

    fn take_from_bins(&mut self, bytes: usize, shelf: usize) -> Option<Piece> {
        self.merge_recent();
        let index = self.find(bytes, shelf).or_else(|| self.find(bytes, COMMON))?;
        Some(self.cut(index, bytes))
    }

    #[inline(always)]
    fn find(&self, bytes: usize, shelf: usize) -> Option<u32> {
        let (bins, bin) = (self.bins(self.is_large(bytes), shelf), bin_of(bytes));
        let head = bins.head(bin);
        let fits = head != NONE && self.nodes[head as usize].bytes >= bytes;
        let index = if fits { head } else { bins.first_above(bin)? };
        let node = &self.nodes[index as usize];
        let wasteful = node.large && node.is_whole() && node.bytes / WORST_FIT > bytes;
        (self.is_virtual || !wasteful).then_some(index)
    }

    #[inline(always)]
    pub(super) fn bins(&self, large: bool, shelf: usize) -> &Bins {
        &self.shelves[shelf].bins[usize::from(large)]
    }

    /// Takes `bytes` from the shelf's smallest piece that holds them, whatever its block is for:
    /// the last resort before running out of memory.
    pub fn scavenge(&mut self, bytes: usize, shelf: usize) -> Option<Piece> {
        let &(_, index) = self.by_size(shelf).range((bytes, 0)..).next()?;
        Some(self.cut(index, bytes))
    }

    /// Takes as much of `bytes` as the shelf's largest piece holds, if that is at least `least`.
    pub fn take_part(&mut self, bytes: usize, least: usize, shelf: usize) -> Option<Piece> {
        let &(size, index) = self.by_size(shelf).last().filter(|(size, _)| *size >= least)?;
        Some(self.cut(index, bytes.min(size)))
    }

    fn by_size(&mut self, shelf: usize) -> &BTreeSet<(usize, u32)> {
        self.merge_recent();
        if self.shelves[shelf].by_size.is_none() {
            let sizes =
                self.pieces_on(shelf).map(|index| (self.nodes[index as usize].bytes, index));
            self.shelves[shelf].by_size = Some(sizes.collect());
        }
        self.shelves[shelf].by_size.get_or_insert_default()
    }

    /// The size of the block to add when `take` fails. Shared blocks grow by an eighth of what is
    /// reserved, which bounds both their number and the unused part of the last.
    pub fn block_size(&self, bytes: usize) -> usize {
        let shared = if self.is_large(bytes) { 0 } else { self.reserved[0] / 8 };
        bytes.max(shared.min(MAX_SHARED_BLOCK)).next_multiple_of(GRANULE)
    }

    /// Adds a block, takes its first `taken` bytes, and puts the rest on `shelf`.
    pub fn add(&mut self, addresses: Range<u64>, payload: B, taken: usize, shelf: usize) -> Piece {
        let first = self.add_block(addresses, payload, self.is_large(taken), shelf);
        self.count_memory(first, true);
        self.cut(first.0, taken)
    }

    /// Adds a block, and returns its one free piece.
    pub(super) fn add_block(
        &mut self,
        addresses: Range<u64>,
        payload: B,
        large: bool,
        shelf: usize,
    ) -> Piece {
        let (address, bytes) = (addresses.start, (addresses.end - addresses.start) as usize);
        let block = self.spare_blocks.pop().unwrap_or(self.blocks.len() as u32);
        self.blocks.resize_with(self.blocks.len().max(block as usize + 1), || None);
        let first = self.store(Node {
            address,
            bytes,
            stamp: 0,
            block,
            before: NONE,
            after: NONE,
            previous: NONE,
            next: NONE,
            shelf: shelf as u16,
            free: false,
            large,
        });
        self.blocks[block as usize] = Some(Block { address, bytes, payload, first, listed: false });
        self.extents.insert(address, bytes);
        self.link(first);
        Piece(first)
    }

    /// Notes that a piece has got memory, or lost it.
    pub fn count_memory(&mut self, piece: Piece, got: bool) {
        let Node { bytes, large, .. } = self.nodes[piece.0 as usize];
        let reserved = &mut self.reserved[usize::from(large)];
        *reserved = if got { *reserved + bytes } else { *reserved - bytes };
    }

    #[inline(always)]
    pub fn give(&mut self, piece: Piece, shelf: usize, stamp: u64) {
        self.merge_recent();
        let node = &mut self.nodes[piece.0 as usize];
        (node.shelf, node.stamp) = (shelf as u16, stamp);
        self.recent = Some(piece);
    }

    /// Moves to the common shelf each piece that `moves` accepts, given its stamp and its block's
    /// payload. Returns the size of the others.
    pub fn share(&mut self, shelf: usize, mut moves: impl FnMut(u64, &mut B) -> bool) -> usize {
        self.merge_recent();
        let mut left = 0;
        for index in self.pieces_on(shelf).collect::<Vec<_>>() {
            if moves(self.nodes[index as usize].stamp, self.payload(Piece(index))) {
                self.unlink(index);
                self.give(Piece(index), COMMON, 0);
            } else {
                left += self.bytes(Piece(index));
            }
        }
        self.merge_recent();
        left
    }

    /// The number of free pieces on a shelf.
    pub fn pieces(&mut self, shelf: usize) -> usize {
        self.merge_recent();
        self.shelves[shelf].pieces
    }

    fn pieces_on(&self, shelf: usize) -> impl Iterator<Item = u32> {
        let heads = self.shelves[shelf].bins.iter().flat_map(Bins::heads);
        heads.flat_map(|head| self.bin_from(head)).map(|piece| piece.0)
    }

    pub(super) fn bin_from(&self, head: u32) -> impl Iterator<Item = Piece> {
        let next = |piece: &Piece| Piece::at(self.nodes[piece.0 as usize].next);
        std::iter::successors(Piece::at(head), next)
    }

    /// The pieces before and after it in its block.
    pub(super) fn neighbours(&self, piece: Piece) -> (Option<Piece>, Option<Piece>) {
        let node = &self.nodes[piece.0 as usize];
        (Piece::at(node.before), Piece::at(node.after))
    }

    /// The shelf of a piece that is free.
    pub(super) fn free_on(&self, piece: Piece) -> Option<usize> {
        let node = &self.nodes[piece.0 as usize];
        node.free.then_some(node.shelf.into())
    }

    #[inline(always)]
    pub fn merge_recent(&mut self) {
        if let Some(piece) = self.recent.take() {
            self.merge(piece);
        }
    }

    fn merge(&mut self, Piece(mut index): Piece) {
        let Node { before, after, shelf, .. } = self.nodes[index as usize];
        let joins = |nodes: &[Node], other: u32| {
            nodes.get(other as usize).is_some_and(|other| other.free && other.shelf == shelf)
        };
        if joins(&self.nodes, after) {
            self.unlink(after);
            self.absorb(index, after);
        }
        if joins(&self.nodes, before) {
            self.unlink(before);
            self.absorb(before, index);
            index = before;
        }
        self.link(index);
    }

    #[inline]
    pub fn address(&self, piece: Piece) -> u64 {
        self.nodes[piece.0 as usize].address
    }

    #[inline]
    pub fn bytes(&self, piece: Piece) -> usize {
        self.nodes[piece.0 as usize].bytes
    }

    /// The shelf that a piece was taken from, and the stamp that it had there.
    #[inline]
    pub fn taken_from(&self, piece: Piece) -> (usize, u64) {
        let node = &self.nodes[piece.0 as usize];
        (node.shelf.into(), node.stamp)
    }

    /// What the user keeps for the piece's block.
    #[inline]
    pub fn payload(&mut self, piece: Piece) -> &mut B {
        &mut self.block(self.nodes[piece.0 as usize].block).payload
    }

    #[inline]
    fn block(&mut self, block: u32) -> &mut Block<B> {
        self.blocks[block as usize].as_mut().expect("a block outlives its pieces")
    }

    pub fn reserved(&self) -> usize {
        self.reserved[0] + self.reserved[1]
    }

    /// Whether a block holds some of the addresses. The range must not be empty.
    pub fn overlaps(&self, addresses: Range<u64>) -> bool {
        let last = self.extents.range(..addresses.end).next_back();
        last.is_some_and(|(&start, &bytes)| start + bytes as u64 > addresses.start)
    }

    /// The size of the blocks that `remove_idle` would remove.
    pub fn idle_bytes(&mut self) -> usize {
        self.merge_recent();
        let (mut listed, mut bytes) = (std::mem::take(&mut self.maybe_idle), 0);
        listed.retain(|&block| {
            let first = self.block(block).first;
            let first = self.nodes[first as usize];
            let has_memory = usize::from(first.shelf) != GAPS;
            let idle = first.free && first.is_whole() && has_memory != self.is_virtual;
            self.block(block).listed = idle;
            bytes += if idle { first.bytes } else { 0 };
            idle
        });
        self.maybe_idle = listed;
        bytes
    }

    /// Removes the blocks that are one free piece or, in a pool over virtual memory, one gap.
    pub fn remove_idle(&mut self) -> Vec<Block<B>> {
        self.idle_bytes();
        let mut idle = vec![];
        for index in std::mem::take(&mut self.maybe_idle) {
            let Some(block) = self.blocks[index as usize].take() else { continue };
            self.unlink(block.first);
            self.spare_nodes.push(block.first);
            self.spare_blocks.push(index);
            self.extents.remove(&block.address);
            if !self.is_virtual {
                self.count_memory(Piece(block.first), false);
            }
            idle.push(block);
        }
        idle
    }

    /// Takes the start of a free piece and leaves the rest free.
    #[inline]
    fn cut(&mut self, index: u32, bytes: usize) -> Piece {
        self.unlink(index);
        self.split(Piece(index), bytes).into_iter().for_each(|rest| self.link(rest.0));
        Piece(index)
    }

    /// Takes all of a piece that is free.
    pub fn take_whole(&mut self, piece: Piece) {
        self.unlink(piece.0);
    }

    /// Shortens a piece that was taken to `bytes`, and returns the rest, which is taken too.
    #[inline(always)]
    pub fn split(&mut self, Piece(index): Piece, bytes: usize) -> Option<Piece> {
        debug_assert!(bytes > 0 && bytes.is_multiple_of(ALIGNMENT));
        let node = self.nodes[index as usize];
        if node.bytes <= bytes {
            return None;
        }
        let address = node.address + bytes as u64;
        let rest = self.store(Node { address, bytes: node.bytes - bytes, before: index, ..node });
        if node.after != NONE {
            self.nodes[node.after as usize].before = rest;
        }
        self.nodes[index as usize].after = rest;
        self.nodes[index as usize].bytes = bytes;
        Some(Piece(rest))
    }

    /// Adds to a piece that was taken the one behind it, which was taken too.
    pub fn join(&mut self, first: Piece, second: Piece) -> Piece {
        debug_assert_eq!(self.nodes[first.0 as usize].after, second.0);
        self.absorb(first.0, second.0);
        first
    }

    /// Joins `second` to the piece just before it. Neither is in a bin.
    #[inline(always)]
    fn absorb(&mut self, first: u32, second: u32) {
        let Node { bytes, after, stamp, .. } = self.nodes[second as usize];
        let node = &mut self.nodes[first as usize];
        node.bytes += bytes;
        (node.after, node.stamp) = (after, node.stamp.max(stamp));
        if after != NONE {
            self.nodes[after as usize].before = first;
        }
        self.spare_nodes.push(second);
    }

    #[inline(always)]
    fn store(&mut self, node: Node) -> u32 {
        let index = self.spare_nodes.pop().unwrap_or(self.nodes.len() as u32);
        match self.nodes.get_mut(index as usize) {
            Some(spare) => *spare = node,
            None => self.nodes.push(node),
        }
        index
    }

    #[inline(always)]
    fn link(&mut self, index: u32) {
        let node = &mut self.nodes[index as usize];
        let shelf = &mut self.shelves[usize::from(node.shelf)];
        let head = shelf.bins[usize::from(node.large)].set_head(bin_of(node.bytes), index);
        (node.free, node.previous, node.next) = (true, NONE, head);
        shelf.pieces += 1;
        if let Some(by_size) = &mut shelf.by_size {
            note_size(by_size, (node.bytes, index), true);
        }
        let (whole, block) = (node.is_whole(), node.block);
        if head != NONE {
            self.nodes[head as usize].previous = index;
        }
        if whole && !std::mem::replace(&mut self.block(block).listed, true) {
            self.maybe_idle.push(block);
        }
    }

    #[inline(always)]
    fn unlink(&mut self, index: u32) {
        let node = &mut self.nodes[index as usize];
        node.free = false;
        let Node { previous, next, bytes, large, shelf, .. } = *node;
        let shelf = &mut self.shelves[usize::from(shelf)];
        shelf.pieces -= 1;
        if let Some(by_size) = &mut shelf.by_size {
            note_size(by_size, (bytes, index), false);
        }
        if next != NONE {
            self.nodes[next as usize].previous = previous;
        }
        match previous {
            NONE => shelf.bins[usize::from(large)].drop_head(bin_of(bytes), next),
            _ => self.nodes[previous as usize].next = next,
        }
    }
}

impl Node {
    fn is_whole(&self) -> bool {
        self.before == NONE && self.after == NONE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes from the pool, growing it at addresses that leave a gap after each block.
    fn take(pool: &mut Pool<()>, top: &mut u64, bytes: usize) -> Piece {
        pool.take(bytes, 1).unwrap_or_else(|| {
            let size = pool.block_size(bytes);
            *top += (size + GRANULE) as u64;
            pool.add(*top - size as u64..*top, (), bytes, COMMON)
        })
    }

    #[test]
    fn pieces_never_overlap_and_all_merge_again() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut pool, mut top) = (Pool::default(), 0);
            pool.add_shelf(2);
            let (mut live, mut ends) = (vec![], BTreeMap::new());
            for _ in 0..2000 {
                if live.is_empty() || random.u8(..5) < 3 {
                    let bits = random.u32(1..18);
                    let bytes = random.usize(1..1 << bits) * ALIGNMENT;
                    let scavenged = if random.bool() { pool.scavenge(bytes, COMMON) } else { None };
                    let piece = scavenged.unwrap_or_else(|| take(&mut pool, &mut top, bytes));
                    let (start, end) = (pool.address(piece), pool.address(piece) + bytes as u64);
                    assert!(pool.overlaps(start..start + 1) && pool.overlaps(end - 1..end));
                    assert!(ends.range(..end).next_back().is_none_or(|(_, &last)| last <= start));
                    ends.insert(start, end);
                    live.push(piece);
                } else {
                    let piece = live.swap_remove(random.usize(..live.len()));
                    ends.remove(&pool.address(piece));
                    pool.give(piece, random.usize(..3), random.u64(..10));
                    if random.u8(..50) == 0 {
                        pool.share(random.usize(1..3), |stamp, _| stamp < 5);
                        pool.remove_idle();
                    }
                }
            }
            live.into_iter().for_each(|piece| pool.give(piece, COMMON, 0));
            (1..3).for_each(|shelf| _ = pool.share(shelf, |_, _| true));
            pool.remove_idle();
            assert_eq!(pool.reserved(), 0);
        }
    }

    #[test]
    fn churn_reserves_little_more_than_is_live() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut pool, mut top) = (Pool::default(), 0);
        pool.add_shelf(2);
        let (mut live, mut bytes, mut peak) = (vec![], 0, 0);
        for _ in 0..200_000 {
            if live.len() == 10_000 {
                let (piece, size) = live.swap_remove(random.usize(..10_000));
                pool.give(piece, COMMON, 0);
                bytes -= size;
            }
            let size = random.usize(1..=4096) * ALIGNMENT;
            live.push((take(&mut pool, &mut top, size), size));
            bytes += size;
            peak = bytes.max(peak);
        }
        assert!(pool.reserved() <= peak + peak / 4, "{} reserved for {peak}", pool.reserved());
    }

    #[test]
    fn a_large_block_serves_its_own_size_again_but_no_small_request() {
        let mut pool = Pool::default();
        let bytes = (1 << 30) + 3 * ALIGNMENT;
        let piece = pool.add(0..bytes as u64, (), bytes, COMMON);
        pool.give(piece, COMMON, 0);
        assert_eq!(pool.take(ALIGNMENT, COMMON), None);
        assert_eq!(pool.take(8 << 20, COMMON), None);
        assert_eq!(pool.take(bytes, COMMON), Some(piece));
    }
}
