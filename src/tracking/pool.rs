//! Carves requests out of large blocks, in constant time however many blocks there are.
//!
//! Free pieces of all blocks sit in bins by size, 32 bins to each power of two, under two levels
//! of bitmaps (a two-level segregated fit). A request takes the head of the first bin that is sure
//! to fit, and the rest of that piece goes back. A returned piece merges with its free neighbours,
//! so no two free pieces ever touch, and a block with nothing taken is one piece. That is put off
//! for the piece returned last, since a wrapper that is called again wants the same size again.
//!
//! Small and large requests use separate blocks, so that a small buffer never keeps a large block
//! from being returned.

use crate::types::buffer::ALIGNMENT;

/// The driver's own granule, and a huge page.
const GRANULE: usize = 2 << 20;
const MAX_SMALL_REQUEST: usize = 4 << 20;
const MAX_SHARED_BLOCK: usize = 256 << 20;
/// An idle large block is not cut for a request this many times smaller.
const WORST_FIT: usize = 8;
const STEP_BITS: u32 = 5;
const STEPS: usize = 1 << STEP_BITS;
const LEVELS: usize = usize::BITS as usize;
const NONE: u32 = u32::MAX;

/// Part of a block, in the hands of whoever took it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Piece(u32);

/// Memory that the pool was given, with whatever its user keeps per block.
pub(crate) struct Block<B> {
    pub address: u64,
    pub bytes: usize,
    pub payload: B,
    first: u32,
}

#[derive(Clone, Copy)]
struct Node {
    address: u64,
    bytes: usize,
    block: u32,
    /// Neighbours in the block.
    before: u32,
    after: u32,
    /// Neighbours in the bin, while free.
    previous: u32,
    next: u32,
    free: bool,
    large: bool,
}

struct Bins {
    levels: u64,
    steps: [u32; LEVELS],
    heads: Vec<u32>,
    reserved: usize,
}

pub(crate) struct Pool<B> {
    nodes: Vec<Node>,
    spare_nodes: Vec<u32>,
    blocks: Vec<Option<Block<B>>>,
    /// For small requests, then for large ones.
    bins: [Bins; 2],
    /// The piece returned last, which is in no bin yet.
    recent: Option<Piece>,
}

fn is_large(bytes: usize) -> bool {
    bytes > MAX_SMALL_REQUEST
}

/// The bin whose sizes include `bytes`, which is at least `ALIGNMENT`.
#[inline]
fn bin_of(bytes: usize) -> usize {
    let level = bytes.ilog2();
    level as usize * STEPS + (bytes >> (level - STEP_BITS)) % STEPS
}

impl Bins {
    fn new() -> Self {
        Self { levels: 0, steps: [0; LEVELS], heads: vec![NONE; LEVELS * STEPS], reserved: 0 }
    }

    /// The head of the first bin above `bin` that holds anything.
    #[inline]
    fn first_above(&self, bin: usize) -> Option<u32> {
        let mut level = bin / STEPS;
        let mut steps = self.steps[level] & (!1 << (bin % STEPS));
        if steps == 0 {
            level = (self.levels & (!1 << level)).trailing_zeros() as usize;
            steps = *self.steps.get(level)?;
        }
        Some(self.heads[level * STEPS + steps.trailing_zeros() as usize])
    }
}

impl<B> Default for Pool<B> {
    fn default() -> Self {
        Self {
            nodes: vec![],
            spare_nodes: vec![],
            blocks: vec![],
            bins: [Bins::new(), Bins::new()],
            recent: None,
        }
    }
}

impl<B> Pool<B> {
    /// Takes `bytes`, a positive multiple of `ALIGNMENT`, from a piece that suits it.
    #[inline]
    pub fn take(&mut self, bytes: usize) -> Option<Piece> {
        if let Some(piece) =
            self.recent.take_if(|piece| self.nodes[piece.0 as usize].bytes == bytes)
        {
            return Some(piece);
        }
        self.merge_recent();
        let (bins, bin) = (&self.bins[usize::from(is_large(bytes))], bin_of(bytes));
        let head = bins.heads[bin];
        let fits = head != NONE && self.nodes[head as usize].bytes >= bytes;
        let index = if fits { head } else { bins.first_above(bin)? };
        let node = &self.nodes[index as usize];
        if node.large && node.is_whole() && node.bytes / WORST_FIT > bytes {
            return None;
        }
        Some(self.cut(index, bytes))
    }

    /// Takes `bytes` from any piece that holds them, in time linear in the number of pieces: the
    /// last resort before running out of memory.
    pub fn scavenge(&mut self, bytes: usize) -> Option<Piece> {
        self.merge_recent();
        let fitting = (0..).zip(&self.nodes).filter(|(_, node)| node.free && node.bytes >= bytes);
        let (index, _) = fitting.min_by_key(|(_, node)| node.bytes)?;
        Some(self.cut(index, bytes))
    }

    /// The size of the block to add when `take` fails. Shared blocks grow by an eighth of what is
    /// reserved, which bounds both their number and the unused part of the last.
    pub fn block_size(&self, bytes: usize) -> usize {
        let shared = if is_large(bytes) { 0 } else { self.bins[0].reserved / 8 };
        bytes.max(shared.min(MAX_SHARED_BLOCK)).next_multiple_of(GRANULE)
    }

    /// Adds a block and takes its first `taken` bytes.
    pub fn add(&mut self, address: u64, bytes: usize, payload: B, taken: usize) -> Piece {
        let slot = self.blocks.iter().position(Option::is_none).unwrap_or(self.blocks.len());
        if slot == self.blocks.len() {
            self.blocks.push(None);
        }
        let large = is_large(taken);
        let (before, after, previous, next) = (NONE, NONE, NONE, NONE);
        let block = slot as u32;
        let first = self.insert(Node {
            address,
            bytes,
            block,
            before,
            after,
            previous,
            next,
            free: true,
            large,
        });
        self.blocks[slot] = Some(Block { address, bytes, payload, first });
        self.bins[usize::from(large)].reserved += bytes;
        self.cut(first, taken)
    }

    #[inline]
    pub fn give(&mut self, piece: Piece) {
        self.merge_recent();
        self.recent = Some(piece);
    }

    #[inline]
    fn merge_recent(&mut self) {
        let Some(Piece(mut index)) = self.recent.take() else { return };
        let Node { before, after, .. } = self.nodes[index as usize];
        if after != NONE && self.nodes[after as usize].free {
            self.unlink(after);
            self.absorb(index, after);
        }
        if before != NONE && self.nodes[before as usize].free {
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

    /// What the user keeps for the piece's block.
    #[inline]
    pub fn payload(&mut self, piece: Piece) -> &mut B {
        let block = self.blocks[self.nodes[piece.0 as usize].block as usize].as_mut();
        &mut block.expect("a block outlives the pieces taken from it").payload
    }

    pub fn reserved(&self) -> usize {
        self.bins[0].reserved + self.bins[1].reserved
    }

    pub fn contains(&self, address: u64) -> bool {
        let mut blocks = self.blocks.iter().flatten();
        blocks.any(|block| address.wrapping_sub(block.address) < block.bytes as u64)
    }

    /// Removes the blocks from which nothing is taken.
    pub fn remove_idle(&mut self) -> Vec<Block<B>> {
        self.merge_recent();
        let mut idle = vec![];
        for slot in 0..self.blocks.len() {
            let nodes = &self.nodes;
            let is_idle = |block: &mut Block<B>| {
                let first = &nodes[block.first as usize];
                first.free && first.is_whole()
            };
            if let Some(block) = self.blocks[slot].take_if(is_idle) {
                self.unlink(block.first);
                self.spare_nodes.push(block.first);
                self.bins[usize::from(self.nodes[block.first as usize].large)].reserved -=
                    block.bytes;
                idle.push(block);
            }
        }
        idle
    }

    /// Takes the start of a free piece and leaves the rest free.
    #[inline]
    fn cut(&mut self, index: u32, bytes: usize) -> Piece {
        debug_assert!(bytes > 0 && bytes.is_multiple_of(ALIGNMENT));
        self.unlink(index);
        let node = self.nodes[index as usize];
        if node.bytes > bytes {
            let address = node.address + bytes as u64;
            let rest =
                self.insert(Node { address, bytes: node.bytes - bytes, before: index, ..node });
            if node.after != NONE {
                self.nodes[node.after as usize].before = rest;
            }
            self.nodes[index as usize].after = rest;
            self.nodes[index as usize].bytes = bytes;
        }
        Piece(index)
    }

    /// Joins `second` to the piece just before it. Neither is in a bin.
    #[inline(always)]
    fn absorb(&mut self, first: u32, second: u32) {
        let Node { bytes, after, .. } = self.nodes[second as usize];
        self.nodes[first as usize].bytes += bytes;
        self.nodes[first as usize].after = after;
        if after != NONE {
            self.nodes[after as usize].before = first;
        }
        self.spare_nodes.push(second);
    }

    /// Stores a new free piece.
    #[inline(always)]
    fn insert(&mut self, node: Node) -> u32 {
        let index = self.spare_nodes.pop().unwrap_or(self.nodes.len() as u32);
        match self.nodes.get_mut(index as usize) {
            Some(spare) => *spare = node,
            None => self.nodes.push(node),
        }
        self.link(index);
        index
    }

    #[inline(always)]
    fn link(&mut self, index: u32) {
        let node = &mut self.nodes[index as usize];
        let (bins, bin) = (&mut self.bins[usize::from(node.large)], bin_of(node.bytes));
        let head = std::mem::replace(&mut bins.heads[bin], index);
        (node.free, node.previous, node.next) = (true, NONE, head);
        if head != NONE {
            self.nodes[head as usize].previous = index;
        }
        bins.steps[bin / STEPS] |= 1 << (bin % STEPS);
        bins.levels |= 1 << (bin / STEPS);
    }

    #[inline(always)]
    fn unlink(&mut self, index: u32) {
        let node = &mut self.nodes[index as usize];
        node.free = false;
        let Node { previous, next, bytes, large, .. } = *node;
        if next != NONE {
            self.nodes[next as usize].previous = previous;
        }
        if previous != NONE {
            self.nodes[previous as usize].next = next;
            return;
        }
        let (bins, bin) = (&mut self.bins[usize::from(large)], bin_of(bytes));
        bins.heads[bin] = next;
        if next == NONE {
            bins.steps[bin / STEPS] &= !(1 << (bin % STEPS));
            if bins.steps[bin / STEPS] == 0 {
                bins.levels &= !(1 << (bin / STEPS));
            }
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
    use std::collections::BTreeMap;

    /// Takes from the pool, growing it at addresses that leave a gap after each block.
    fn take(pool: &mut Pool<()>, top: &mut u64, bytes: usize) -> Piece {
        pool.take(bytes).unwrap_or_else(|| {
            let size = pool.block_size(bytes);
            *top += (size + GRANULE) as u64;
            pool.add(*top - size as u64, size, (), bytes)
        })
    }

    #[test]
    fn pieces_never_overlap_and_all_merge_again() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut pool, mut top) = (Pool::default(), 0);
            let (mut live, mut ends) = (vec![], BTreeMap::new());
            for _ in 0..2000 {
                if live.is_empty() || random.u8(..5) < 3 {
                    let bits = random.u32(1..18);
                    let bytes = random.usize(1..1 << bits) * ALIGNMENT;
                    let scavenged = if random.bool() { pool.scavenge(bytes) } else { None };
                    let piece = scavenged.unwrap_or_else(|| take(&mut pool, &mut top, bytes));
                    let (start, end) = (pool.address(piece), pool.address(piece) + bytes as u64);
                    assert!(pool.contains(start) && pool.contains(end - 1));
                    assert!(ends.range(..end).next_back().is_none_or(|(_, &last)| last <= start));
                    ends.insert(start, end);
                    live.push(piece);
                } else {
                    let piece = live.swap_remove(random.usize(..live.len()));
                    ends.remove(&pool.address(piece));
                    pool.give(piece);
                    if random.u8(..50) == 0 {
                        pool.remove_idle();
                    }
                }
            }
            live.into_iter().for_each(|piece| pool.give(piece));
            pool.remove_idle();
            assert_eq!(pool.reserved(), 0);
        }
    }

    #[test]
    fn churn_reserves_little_more_than_is_live() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut pool, mut top) = (Pool::default(), 0);
        let (mut live, mut bytes, mut peak) = (vec![], 0, 0);
        for _ in 0..200_000 {
            if live.len() == 10_000 {
                let (piece, size) = live.swap_remove(random.usize(..10_000));
                pool.give(piece);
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
        let piece = pool.add(0, bytes, (), bytes);
        pool.give(piece);
        assert_eq!(pool.take(ALIGNMENT), None);
        assert_eq!(pool.take(8 << 20), None);
        assert_eq!(pool.take(bytes), Some(piece));
    }
}
