//! Packs and unpacks host memory with any strides.
//!
//! The memory is runs of bytes, one at each point of a grid. Only the runs are touched, and only
//! through raw pointers, since the bytes between them may be another thread's. A range costs one
//! division for each axis, and its runs are moved by a loop that is compiled for their length.

use super::memcpy::{self, Memcpy};
use super::runs::{Cached, Ends, Exact, RunCopier, Streamed};
use crate::types::pitched::Pitched;
use smallvec::SmallVec;
use std::ops::Range;

/// A transposed array is walked this many runs at a time along each of its rows, so that the cache
/// lines of those runs serve all the rows.
const TILE: usize = 16;
/// Runs this long cover enough whole cache lines to be written around the cache.
const MIN_STREAMED: usize = 256;
/// A longer run is worth a call of the plain `Memcpy` by itself.
const MAX_STREAMED: usize = 32 << 10;
/// How far ahead of a run its successors are prefetched.
const PREFETCHED_BYTES: usize = 2048;

#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    /// In bytes.
    step: isize,
}

pub(crate) struct Strided {
    start: *mut u8,
    /// The bytes in a run.
    run: usize,
    /// The innermost first. Axes of length 1 are dropped, and one that continues the previous is merged.
    axes: SmallVec<[Axis; 4]>,
}

// SAFETY: its memory is reached only through `gather` and `scatter`, whose callers rule out races.
unsafe impl Sync for Strided {}

impl Strided {
    /// `axes` has each one's length and step, the innermost first. If none is empty, the bytes of all
    /// runs together fit an `isize`.
    pub fn new(start: *mut u8, run: usize, axes: impl IntoIterator<Item = (usize, isize)>) -> Self {
        let mut strided = Self { start, run, axes: SmallVec::new() };
        for (len, step) in axes.into_iter().filter(|&(len, _)| len != 1) {
            match strided.axes.last_mut() {
                None if step == strided.run as isize => strided.run = strided.run.wrapping_mul(len),
                Some(inner) if inner.step.checked_mul(inner.len as isize) == Some(step) => {
                    inner.len = inner.len.wrapping_mul(len);
                }
                _ => strided.axes.push(Axis { len, step }),
            }
        }
        strided
    }

    pub fn pitched(start: *mut u8, layout: &Pitched) -> Self {
        let Pitched { size: [width, height, depth], pitches: [pitch, plane_pitch] } = *layout;
        Self::new(start, width, [(height, pitch as isize), (depth, plane_pitch as isize)])
    }

    /// Its start, if it is one run.
    pub fn as_flat(&self) -> Option<*mut u8> {
        self.axes.is_empty().then_some(self.start)
    }

    /// Packs a range of the runs' bytes into `packed`. It writes around the cache if `copy` does.
    ///
    /// # Safety
    /// The range is inside the runs, which are readable. `packed` is writable for its length.
    pub unsafe fn gather(&self, range: Range<usize>, packed: *mut u8, copy: Memcpy) {
        // SAFETY: the caller's promise.
        unsafe { self.copy::<true>(range, packed, copy) };
        memcpy::freeze(packed);
    }

    /// The reverse of `gather`.
    ///
    /// # Safety
    /// The range is inside the runs, and only this thread uses it. `packed` is readable for its length.
    pub unsafe fn scatter(&self, range: Range<usize>, packed: *const u8, copy: Memcpy) {
        // SAFETY: the caller's promise.
        unsafe { self.copy::<false>(range, packed.cast_mut(), copy) };
        memcpy::freeze(self.start);
    }

    /// # Safety
    /// As for `gather` if `PACK`, and else as for `scatter`.
    unsafe fn copy<const PACK: bool>(&self, range: Range<usize>, packed: *mut u8, copy: Memcpy) {
        if let Some(run) = self.as_flat().map(|start| start.wrapping_add(range.start)) {
            let (to, from) = if PACK { (packed, run) } else { (run, packed) };
            // SAFETY: the caller's promise.
            return unsafe { copy(to, from, range.len()) };
        }
        if range.is_empty() {
            return;
        }
        // Function addresses need not be unique, but a wrong answer here would only cost time.
        let streams = std::ptr::fn_addr_eq(copy, memcpy::streaming as Memcpy);
        // SAFETY: the caller's promise, and each copier suits the length of a run.
        unsafe {
            match (self.run, self.axes.first()) {
                (1, _) => self.walk::<PACK>(range, packed, copy, Exact::<1>),
                (2, _) => self.walk::<PACK>(range, packed, copy, Exact::<2>),
                (4, _) => self.walk::<PACK>(range, packed, copy, Exact::<4>),
                (8, _) => self.walk::<PACK>(range, packed, copy, Exact::<8>),
                (16, _) => self.walk::<PACK>(range, packed, copy, Exact::<16>),
                (3, _) => self.walk::<PACK>(range, packed, copy, Ends::<2>),
                (5..8, _) => self.walk::<PACK>(range, packed, copy, Ends::<4>),
                (9..16, _) => self.walk::<PACK>(range, packed, copy, Ends::<8>),
                (17..=32, _) => self.walk::<PACK>(range, packed, copy, Ends::<16>),
                (33..=64, _) => self.walk::<PACK>(range, packed, copy, Ends::<32>),
                (65..=MAX_STREAMED, Some(inner)) => {
                    let ahead =
                        inner.step.wrapping_mul(PREFETCHED_BYTES.div_ceil(self.run) as isize);
                    match Streamed::<PACK>::new(ahead)
                        .filter(|_| streams && self.run >= MIN_STREAMED)
                    {
                        Some(copier) => self.walk::<PACK>(range, packed, copy, copier),
                        None => self.walk::<PACK>(range, packed, copy, Cached::<PACK> { ahead }),
                    }
                }
                _ => self.walk::<PACK>(range, packed, copy, copy),
            }
        }
    }

    /// Moves the whole runs with `copier`, and the parts of runs at both ends with `copy`.
    ///
    /// # Safety
    /// As for `copy`. The range is not empty, and the copier takes runs of this length.
    #[inline(never)]
    unsafe fn walk<const PACK: bool>(
        &self,
        range: Range<usize>,
        mut packed: *mut u8,
        copy: Memcpy,
        mut copier: impl RunCopier,
    ) {
        let ordered = |strided, packed| if PACK { (packed, strided) } else { (strided, packed) };
        let (run, skipped) = (self.run, range.start % self.run);
        let axis = |index| self.axes.get(index).copied().unwrap_or(Axis { len: 1, step: 0 });
        let (inner, outer) = (axis(0), axis(1));
        let is_transposed = run < 64 && outer.step.unsigned_abs() < inner.step.unsigned_abs();
        let mut cursor = Cursor::new(self, range.start / run);
        let head = if skipped == 0 { 0 } else { range.len().min(run - skipped) };
        let (mut runs, tail) = ((range.len() - head) / run, (range.len() - head) % run);
        // SAFETY: the caller's promise; the cursor and `packed` advance together through the range.
        unsafe {
            if head > 0 {
                let (to, from) = ordered(cursor.at.add(skipped), packed);
                copy(to, from, head);
                packed = packed.add(head);
                cursor.advance(0, 1);
            }
            let mut line = |mut strided: *mut u8, mut packed: *mut u8, count: usize| {
                for _ in 0..count {
                    let (to, from) = ordered(strided, packed);
                    copier.copy(to, from, run);
                    (strided, packed) = (strided.wrapping_offset(inner.step), packed.add(run));
                }
            };
            while runs > 0 {
                let mut moved = runs.min(inner.len - cursor.index[0]);
                if is_transposed && moved == inner.len && inner.len > TILE {
                    let rows = (runs / inner.len).min(outer.len - cursor.index[1]);
                    for first in (0..inner.len).step_by(TILE) {
                        let corner = cursor.at.offset(first as isize * inner.step);
                        for row in 0..rows {
                            let packed = packed.add((row * inner.len + first) * run);
                            let count = TILE.min(inner.len - first);
                            line(corner.offset(row as isize * outer.step), packed, count);
                        }
                    }
                    moved *= rows;
                    cursor.advance(1, rows);
                } else {
                    line(cursor.at, packed, moved);
                    cursor.advance(0, moved);
                }
                (packed, runs) = (packed.add(moved * run), runs - moved);
            }
            copier.finish();
            if tail > 0 {
                let (to, from) = ordered(cursor.at, packed);
                copy(to, from, tail);
            }
        }
    }
}

/// A run, by its address and its place on each axis.
struct Cursor<'a> {
    axes: &'a [Axis],
    /// The run's index on each axis, padded with zeros to two entries at least.
    index: SmallVec<[usize; 4]>,
    at: *mut u8,
}

impl<'a> Cursor<'a> {
    fn new(strided: &'a Strided, mut run: usize) -> Self {
        let index = smallvec::smallvec![0; strided.axes.len().max(2)];
        let mut cursor = Self { axes: &strided.axes, index, at: strided.start };
        for (axis, index) in strided.axes.iter().zip(&mut cursor.index) {
            (*index, run) = (run % axis.len, run / axis.len);
            cursor.at = cursor.at.wrapping_offset(*index as isize * axis.step);
        }
        cursor
    }

    /// Goes `count` steps along an axis, as far as its end at most, and from there on to the next row.
    #[inline(always)]
    fn advance(&mut self, first: usize, mut count: usize) {
        for (axis, index) in self.axes.iter().zip(&mut self.index).skip(first) {
            if *index + count < axis.len {
                *index += count;
                self.at = self.at.wrapping_offset(count as isize * axis.step);
                return;
            }
            self.at = self.at.wrapping_offset(-(*index as isize) * axis.step);
            (*index, count) = (0, 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_of_any_strides_moves_what_a_plain_loop_does() {
        let rng = &mut fastrand::Rng::with_seed(4);
        for case in 0..3000 {
            let run = match case % 10 {
                0..7 => rng.usize(1..=1 << (case % 10 + 1)),
                7 | 8 => rng.usize(200..700),
                _ => rng.usize(MAX_STREAMED - 99..MAX_STREAMED + 99),
            };
            let most = if run < 20 { 40 } else { 3 };
            let (mut axes, mut extent) = (vec![], run);
            for _ in 0..rng.usize(..=3) {
                let (len, step) = (rng.usize(1..=most), extent + rng.usize(..2) * rng.usize(..70));
                axes.push((len, if rng.u8(..4) == 0 { -(step as isize) } else { step as isize }));
                extent = step * len;
            }
            rng.shuffle(&mut axes);
            let first = axes.iter().map(|&(len, step)| (len - 1) as isize * (-step).max(0)).sum();
            let mut places: Vec<isize> = (first..first + run as isize).collect();
            for &(len, step) in &axes {
                let shifted = |index| places.iter().map(move |place| place + index * step);
                places = (0..len as isize).flat_map(shifted).collect();
            }
            let start = rng.usize(..=places.len());
            let range = start..rng.usize(start..=places.len());
            let places = &places[range.clone()];

            let (mut memory, mut written) = (vec![0; extent], vec![0; extent]);
            rng.fill(&mut memory);
            let (skew, copy) =
                (rng.usize(..64), [memcpy::cached, memcpy::streaming][case / 10 % 2]);
            let mut packed = vec![0; skew + range.len() + 64];
            let (mut expected_packed, mut expected) = (packed.clone(), written.clone());
            for (index, &place) in places.iter().enumerate() {
                expected_packed[skew + index] = memory[place as usize];
                expected[place as usize] = memory[place as usize];
            }
            // SAFETY: the runs are inside both vectors, and `packed` has room for the range.
            unsafe {
                let over = |memory: &mut [u8]| {
                    Strided::new(memory.as_mut_ptr().offset(first), run, axes.clone())
                };
                over(&mut memory).gather(range.clone(), packed.as_mut_ptr().add(skew), copy);
                over(&mut written).scatter(range.clone(), packed.as_ptr().add(skew), copy);
            }
            assert!(packed == expected_packed && written == expected, "{run}, {axes:?}, {range:?}");
        }
    }
}
