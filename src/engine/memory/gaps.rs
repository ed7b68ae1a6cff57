//! A pool over virtual memory: where to put memory behind its addresses, and where to take it from.
//!
//! A block of such a pool is only addresses. Its parts without memory are gaps, which are free pieces
//! on a shelf of their own, and so merge with each other like any. A gap starts and ends on a granule.

use super::bins::bin_of;
use super::pool::{COMMON, GAPS, Piece, Pool};
use crate::types::handle::GRANULE;
use std::ops::Range;

/// How many gaps one request looks at.
const MAX_LOOKS: usize = 64;

/// Neighbouring free pieces that will hold a request once the gap, or its start, has memory. The head
/// is the free memory just before the gap, and the tail that just after it.
#[derive(Clone, Copy)]
pub(crate) struct Site {
    pub head: Option<Piece>,
    pub gap: Option<Piece>,
    pub tail: Option<Piece>,
    /// How much of the gap's start stays a gap.
    pub skipped: usize,
    /// How much of the gap needs memory.
    pub missing: usize,
}

impl<B> Pool<B> {
    /// Adds a block that is one gap, for requests of the size of `bytes`.
    pub fn add_addresses(&mut self, addresses: Range<u64>, payload: B, bytes: usize) {
        self.add_block(addresses, payload, self.is_large(bytes), GAPS);
    }

    /// The site for a request from `shelf` that needs the least memory, and has no tail unless `allows_tail`.
    pub fn site(&mut self, bytes: usize, shelf: usize, allows_tail: bool) -> Option<Site> {
        self.merge_recent();
        let gaps = self.largest_first(self.is_large(bytes), GAPS).take(MAX_LOOKS);
        let sites = gaps.filter_map(|gap| {
            let head = self.neighbours(gap).0.filter(|&head| self.serves(head, shelf));
            self.site_at(head, Some(gap), bytes, shelf)
        });
        let sites = sites.filter(|site| allows_tail || site.tail.is_none());
        sites.min_by_key(|site| (site.missing, site.gap.map(|gap| self.bytes(gap))))
    }

    /// A site in the middle of the largest gap, if that leaves the request room to grow fourfold.
    /// The first half is left to whatever may be growing into it.
    pub fn roomy_site(&mut self, bytes: usize) -> Option<Site> {
        self.merge_recent();
        let gap = self.largest_first(self.is_large(bytes), GAPS).next()?;
        let half = self.bytes(gap) / 2 / GRANULE * GRANULE;
        let missing = bytes.next_multiple_of(GRANULE);
        (half >= 4 * missing).then_some(Site {
            head: None,
            gap: Some(gap),
            tail: None,
            skipped: half,
            missing,
        })
    }

    /// The site for `bytes` more right behind a piece that is in use.
    pub fn site_behind(&mut self, piece: Piece, bytes: usize, shelf: usize) -> Option<Site> {
        self.merge_recent();
        let next = self.neighbours(piece).1?;
        let head = Some(next).filter(|&head| self.serves(head, shelf));
        let gap = head.map_or(Some(next), |head| self.neighbours(head).1);
        self.site_at(head, gap.filter(|&gap| self.free_on(gap) == Some(GAPS)), bytes, shelf)
    }

    fn site_at(
        &self,
        head: Option<Piece>,
        gap: Option<Piece>,
        bytes: usize,
        shelf: usize,
    ) -> Option<Site> {
        let left = bytes.saturating_sub(head.map_or(0, |head| self.bytes(head)));
        if left == 0 {
            return Some(Site { head, gap: None, tail: None, skipped: 0, missing: 0 });
        }
        let size = self.bytes(gap?);
        if left <= size {
            return Some(Site {
                head,
                gap,
                tail: None,
                skipped: 0,
                missing: left.next_multiple_of(GRANULE),
            });
        }
        let tail = self.neighbours(gap?).1.filter(|&tail| self.serves(tail, shelf));
        (size + self.bytes(tail?) >= left).then_some(Site {
            head,
            gap,
            tail,
            skipped: 0,
            missing: size,
        })
    }

    fn serves(&self, piece: Piece, shelf: usize) -> bool {
        self.free_on(piece).is_some_and(|on| on == shelf || on == COMMON)
    }

    /// The free pieces of a shelf, for large requests or small ones, that may hold a whole granule.
    pub fn largest_first(&self, large: bool, shelf: usize) -> impl Iterator<Item = Piece> {
        self.bins(large, shelf).heads_down_to(bin_of(GRANULE)).flat_map(|head| self.bin_from(head))
    }

    /// Takes a site's head, and as much of its tail as a request of `bytes` needs.
    pub fn take_ends(&mut self, site: &Site, bytes: usize) {
        site.head.into_iter().chain(site.tail).for_each(|piece| self.take_whole(piece));
        if let Some(tail) = site.tail {
            let needed = bytes - site.missing - site.head.map_or(0, |head| self.bytes(head));
            self.split(tail, needed).into_iter().for_each(|rest| self.put_back(rest));
        }
    }

    /// Cuts a piece that was taken down to `addresses`, and puts the rest back where it was.
    pub fn narrow(&mut self, mut piece: Piece, addresses: Range<u64>) -> Piece {
        if let Some(front) = Some(addresses.start - self.address(piece)).filter(|&front| front > 0)
        {
            let rest = self.split(piece, front as usize).expect("the addresses are in the piece");
            self.put_back(std::mem::replace(&mut piece, rest));
        }
        let rest = self.split(piece, (addresses.end - addresses.start) as usize);
        rest.into_iter().for_each(|rest| self.put_back(rest));
        piece
    }

    /// Undoes the taking of a piece.
    pub fn put_back(&mut self, piece: Piece) {
        let (shelf, stamp) = self.taken_from(piece);
        self.give(piece, shelf, stamp);
        self.merge_recent();
    }
}
