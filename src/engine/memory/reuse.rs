//! Which stream may reuse freed memory, and when.
//!
//! `free` does not wait, so work may still be queued on the memory. If that work is on one stream,
//! the memory goes on that stream's shelf: the stream can reuse it at once, since it runs in order,
//! and no other gets it until the work is done. Memory with work on several streams is parked until
//! then. So a new buffer does not wait for a stranger's kernel.
//!
//! To share memory is to move it to the common shelf, from which any stream takes. A stray is freed
//! memory that is parked, or on another shelf than that of the stream that allocated it. Waiting is
//! better than failing, and better than growing without bound. So when there is no room, or when there
//! are too many strays, memory is shared before its work is done. Its block then remembers the work,
//! and every buffer that is cut from the block's common pieces starts out waiting for that work.
//!
//! A session that has only ever had one stream keeps everything on that stream's shelf.
//!
//! Taking and giving cost constant time. A miss, which is a request that no free piece fits, looks at a few
//! streams, and goes through a stream's pieces only when the frees since the last time have paid for that.

use super::pool::{Block, COMMON, GAPS, Piece, Pool};
use crate::engine::order::timeline::{Tick, Ticks, Timeline, keep_latest};
use std::collections::VecDeque;
use std::ops::Range;

/// How many streams, and how many unfinished parked pieces, one miss looks at.
const MAX_LOOKS: usize = 8;
/// Once strays exceed this many bytes, and this many times a request's size, a stream that has lost
/// memory to them takes strays back instead of growing the pool.
const MAX_STRAY_BYTES: usize = 256 << 20;
const MAX_STRAY_REQUESTS: usize = 4;

#[derive(Default)]
struct StreamMemory {
    /// The highest tick count of any piece that was put on the stream's shelf.
    latest: u64,
    /// How many pieces were put on the shelf since `share` last went through it.
    gives: usize,
    /// Whether the stream is in `streams_with_memory`.
    listed: bool,
    /// An upper bound on the bytes on the shelf that other streams allocated.
    stray_bytes: usize,
    /// The latest `period` in which memory that this stream allocated became a stray.
    lost_memory_in: Option<u64>,
}

/// `B` is what the user keeps for each block.
pub(crate) struct StreamPool<B> {
    pool: Pool<(Ticks, B)>,
    streams: Vec<StreamMemory>,
    /// Includes every stream whose shelf has a piece. They take turns to be looked at.
    streams_with_memory: VecDeque<usize>,
    parked: VecDeque<(Piece, Ticks)>,
    /// The size of all strays, whether on shelves or parked.
    stray_bytes: usize,
    /// Counts the times that `stray_bytes` has fallen to zero.
    period: u64,
}

const FIRST_STREAM_SHELF: usize = GAPS + 1;

pub(crate) fn shelf_of(stream: usize) -> usize {
    FIRST_STREAM_SHELF + stream
}

/// The shelf for memory that no work is left on.
fn finished_shelf<E>(timeline: &Timeline<E>) -> usize {
    if timeline.has_one_stream() { shelf_of(0) } else { COMMON }
}

impl<B> Default for StreamPool<B> {
    fn default() -> Self {
        Self::over(Pool::default())
    }
}

impl<B> StreamPool<B> {
    pub fn over(mut pool: Pool<(Ticks, B)>) -> Self {
        let first = StreamMemory { listed: true, ..StreamMemory::default() };
        pool.add_shelf(shelf_of(0));
        Self {
            pool,
            streams: vec![first],
            streams_with_memory: [0].into(),
            parked: VecDeque::new(),
            stray_bytes: 0,
            period: 0,
        }
    }

    pub fn add_stream(&mut self, stream: usize) {
        self.pool.add_shelf(shelf_of(stream));
        self.streams.resize_with(self.streams.len().max(stream + 1), StreamMemory::default);
    }

    #[inline]
    pub fn take(&mut self, bytes: usize, stream: usize) -> Option<Piece> {
        self.pool.take(bytes, shelf_of(stream))
    }

    /// Visits the work that may still use a piece that was just taken.
    #[inline(always)]
    pub fn unfinished<E>(
        &mut self,
        piece: Piece,
        timeline: &Timeline<E>,
        mut visit: impl FnMut(Tick),
    ) {
        match self.pool.taken_from(piece) {
            (COMMON, _) => {
                let (ticks, _) = self.pool.payload(piece);
                ticks.retain(|tick| !timeline.is_done(*tick));
                ticks.iter().copied().for_each(visit);
            }
            (shelf, count) => {
                let tick = Tick { stream: shelf - FIRST_STREAM_SHELF, count };
                if !timeline.is_done(tick) {
                    visit(tick);
                }
            }
        }
    }

    /// Takes back a piece that the stream `taker` allocated, and that the `unfinished` work may still use.
    pub fn give<E>(
        &mut self,
        piece: Piece,
        taker: usize,
        mut unfinished: Ticks,
        timeline: &Timeline<E>,
    ) {
        keep_latest(&mut unfinished);
        match unfinished.len() {
            0 | 1 => self.give_after(piece, taker, unfinished.pop(), timeline),
            _ => self.give_shared(piece, taker, &unfinished, timeline),
        }
    }

    /// Like `give`, for at most one tick.
    #[inline(always)]
    pub fn give_after<E>(
        &mut self,
        piece: Piece,
        taker: usize,
        unfinished: Option<Tick>,
        timeline: &Timeline<E>,
    ) {
        match unfinished.or(timeline.has_one_stream().then_some(Tick { stream: 0, count: 0 })) {
            Some(tick) => self.keep(piece, taker, tick),
            None => self.pool.give(piece, COMMON, 0),
        }
    }

    fn give_shared<E>(
        &mut self,
        piece: Piece,
        taker: usize,
        ticks: &Ticks,
        timeline: &Timeline<E>,
    ) {
        let is_last = |one: &&Tick| ticks.iter().all(|&other| timeline.follows(one.stream, other));
        match ticks.iter().take(MAX_LOOKS).find(is_last) {
            // This stream has waited for all the other ticks, so its latest tick follows all of the work.
            Some(last) => self.keep(piece, taker, timeline.latest(last.stream)),
            None => {
                self.add_stray(piece, taker);
                self.parked.push_back((piece, ticks.clone()));
            }
        }
    }

    #[inline(always)]
    fn keep(&mut self, piece: Piece, taker: usize, tick: Tick) {
        self.pool.give(piece, shelf_of(tick.stream), tick.count);
        let keeper = &mut self.streams[tick.stream];
        keeper.latest = keeper.latest.max(tick.count);
        keeper.gives += 1;
        self.list(tick.stream);
        if taker != tick.stream {
            self.streams[tick.stream].stray_bytes += self.add_stray(piece, taker);
        }
    }

    #[inline(always)]
    fn list(&mut self, stream: usize) {
        if !std::mem::replace(&mut self.streams[stream].listed, true) {
            self.streams_with_memory.push_back(stream);
        }
    }

    /// Undoes the taking of a piece, however long ago.
    pub fn put_back(&mut self, piece: Piece) {
        let (shelf, _) = self.pool.taken_from(piece);
        shelf.checked_sub(FIRST_STREAM_SHELF).into_iter().for_each(|stream| self.list(stream));
        self.pool.put_back(piece);
    }

    /// Counts a piece that the stream `taker` allocated as a stray, and returns the piece's size.
    fn add_stray(&mut self, piece: Piece, taker: usize) -> usize {
        self.stray_bytes += self.pool.bytes(piece);
        self.streams[taker].lost_memory_in = Some(self.period);
        self.pool.bytes(piece)
    }

    fn drop_strays(&mut self, bytes: usize) {
        self.stray_bytes -= bytes;
        self.period += u64::from(self.stray_bytes == 0);
    }

    fn unpark(&mut self, piece: Piece) {
        self.drop_strays(self.pool.bytes(piece));
        self.pool.give(piece, COMMON, 0);
    }

    /// Shares the pieces of a stream's shelf that `moves` accepts.
    fn share(&mut self, stream: usize, moves: impl FnMut(u64, &mut (Ticks, B)) -> bool) {
        let left = self.pool.share(shelf_of(stream), moves);
        let keeper = &mut self.streams[stream];
        let gone = keeper.stray_bytes.saturating_sub(left);
        (keeper.stray_bytes, keeper.gives) = (keeper.stray_bytes - gone, 0);
        self.drop_strays(gone);
    }

    /// The work that keeps the next `reclaim` from sharing all that it looks at.
    pub fn awaited<E>(&self, timeline: &Timeline<E>) -> Ticks {
        if timeline.has_one_stream() {
            return Ticks::new();
        }
        let kept = self
            .streams_with_memory
            .iter()
            .map(|&stream| Tick { stream, count: self.streams[stream].latest });
        let parked = self.parked.front().into_iter().flat_map(|(_, ticks)| ticks).copied();
        let unfinished = |tick: &Tick| !timeline.is_done(*tick);
        let kept = kept.take(MAX_LOOKS).filter(unfinished);
        let mut ticks = kept.chain(parked.filter(unfinished).take(MAX_LOOKS)).collect();
        keep_latest(&mut ticks);
        ticks
    }

    /// Shares memory whose work is done: `all` of it, or what `MAX_LOOKS` shelves and parked pieces hold.
    pub fn reclaim<E>(&mut self, all: bool, timeline: &Timeline<E>) {
        if timeline.has_one_stream() {
            return;
        }
        let looks = if all { usize::MAX } else { MAX_LOOKS };
        for _ in 0..self.streams_with_memory.len().min(looks) {
            let Some(stream) = self.streams_with_memory.pop_front() else { break };
            let is_done = |count| timeline.is_done(Tick { stream, count });
            let StreamMemory { latest, gives, .. } = self.streams[stream];
            if all || is_done(latest) || 2 * gives >= self.pool.pieces(shelf_of(stream)) {
                self.share(stream, |count, _| is_done(count));
            }
            self.relist(stream);
        }
        let mut unfinished = 0;
        while unfinished < looks.min(self.parked.len()) {
            let Some((piece, ticks)) = self.parked.pop_front() else { break };
            if ticks.iter().all(|&tick| timeline.is_done(tick)) {
                self.unpark(piece);
            } else {
                self.parked.push_back((piece, ticks));
                unfinished += 1;
            }
        }
    }

    /// Puts a stream that was taken out of `streams_with_memory` back at its end, unless its shelf is empty.
    fn relist(&mut self, stream: usize) {
        let keeper = &mut self.streams[stream];
        keeper.listed = self.pool.pieces(shelf_of(stream)) > 0;
        self.streams_with_memory.extend(keeper.listed.then_some(stream));
    }

    /// What to try after `take` has failed and before the pool grows.
    pub fn take_after_miss<E>(
        &mut self,
        bytes: usize,
        stream: usize,
        timeline: &Timeline<E>,
    ) -> Option<Piece> {
        self.reclaim(false, timeline);
        let too_many =
            self.stray_bytes > MAX_STRAY_BYTES.max(bytes.saturating_mul(MAX_STRAY_REQUESTS));
        match too_many && self.streams[stream].lost_memory_in == Some(self.period) {
            true => self.take_unfinished(bytes, stream, true, timeline),
            false => self.take(bytes, stream),
        }
    }

    /// Shares memory that work is still queued on, until the request fits or none is left.
    pub fn take_unfinished<E>(
        &mut self,
        bytes: usize,
        stream: usize,
        strays_only: bool,
        timeline: &Timeline<E>,
    ) -> Option<Piece> {
        self.share_until(strays_only, timeline, |pool| pool.take(bytes, stream))
    }

    /// Shares all memory that work is still queued on.
    pub fn share_unfinished<E>(&mut self, timeline: &Timeline<E>) {
        self.share_until(false, timeline, |_| None);
    }

    fn share_until<E>(
        &mut self,
        strays_only: bool,
        timeline: &Timeline<E>,
        take: impl Fn(&mut Self) -> Option<Piece>,
    ) -> Option<Piece> {
        let remember = |remembered: &mut Ticks, ticks: &[Tick]| {
            remembered.extend_from_slice(ticks);
            remembered.retain(|tick| !timeline.is_done(*tick));
            keep_latest(remembered);
        };
        let mut streams_with_memory =
            if timeline.has_one_stream() { 0 } else { self.streams_with_memory.len() };
        loop {
            if let Some(piece) = take(self) {
                return Some(piece);
            }
            if let Some((piece, ticks)) = self.parked.pop_front() {
                remember(&mut self.pool.payload(piece).0, &ticks);
                self.unpark(piece);
                continue;
            }
            streams_with_memory = streams_with_memory.checked_sub(1)?;
            let keeper = self.streams_with_memory.pop_front()?;
            if !strays_only || self.streams[keeper].stray_bytes > 0 {
                self.share(keeper, |count, (ticks, _)| {
                    remember(ticks, &[Tick { stream: keeper, count }]);
                    true
                });
            }
            self.relist(keeper);
        }
    }

    /// The last resort, once `take_unfinished` has shared everything.
    pub fn scavenge<E>(&mut self, bytes: usize, timeline: &Timeline<E>) -> Option<Piece> {
        self.pool.scavenge(bytes, finished_shelf(timeline))
    }

    /// Adds a block and takes its first `taken` bytes.
    pub fn add<E>(
        &mut self,
        addresses: Range<u64>,
        payload: B,
        taken: usize,
        timeline: &Timeline<E>,
    ) -> Piece {
        self.pool.add(addresses, (Ticks::new(), payload), taken, finished_shelf(timeline))
    }

    /// Removes the blocks that are one free piece. Work may still be queued on them.
    pub fn remove_idle(&mut self) -> Vec<Block<(Ticks, B)>> {
        self.pool.remove_idle()
    }

    /// Whether any memory is kept for a stream or parked, and so may hide an idle block.
    pub fn keeps_any<E>(&self, timeline: &Timeline<E>) -> bool {
        !(timeline.has_one_stream()
            || self.streams_with_memory.is_empty() && self.parked.is_empty())
    }

    /// The shelves that may have free pieces.
    pub fn shelves(&self) -> Vec<usize> {
        [COMMON]
            .into_iter()
            .chain(self.streams_with_memory.iter().map(|&stream| shelf_of(stream)))
            .collect()
    }

    /// The pool underneath, to split and join its pieces.
    pub fn pool_mut(&mut self) -> &mut Pool<(Ticks, B)> {
        &mut self.pool
    }

    /// The pool underneath, to ask about its blocks and pieces.
    #[inline]
    pub fn pool(&self) -> &Pool<(Ticks, B)> {
        &self.pool
    }
}
