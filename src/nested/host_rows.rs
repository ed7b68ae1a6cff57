//! Rows on their way back: reading the table as a kernel left it, and trusting none of it.

use super::rows::Rows;
use crate::host::pages;
use crate::{Element, Error, Handle, Result, Stream};
use std::ops::{Index, Range};

/// Rows on the host: flat values with offsets. Index it by row.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HostRows<T> {
    values: Vec<T>,
    offsets: Vec<usize>,
}

impl<T> HostRows<T> {
    /// The number of rows.
    pub fn len(&self) -> usize {
        self.offsets.len() - 1
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// All values, in row order.
    pub fn values(&self) -> &[T] {
        &self.values
    }

    /// Where each row starts in [`values`](Self::values), and then where the last one ends.
    pub fn offsets(&self) -> &[usize] {
        &self.offsets
    }

    /// One row, or `None` past the last.
    pub fn get(&self, row: usize) -> Option<&[T]> {
        (row < self.len()).then(|| &self[row])
    }

    /// The rows in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[T]> {
        self.offsets.windows(2).map(|ends| &self.values[ends[0]..ends[1]])
    }

    /// A `Vec` for each row.
    pub fn to_vecs(&self) -> Vec<Vec<T>>
    where
        T: Clone,
    {
        self.iter().map(<[T]>::to_vec).collect()
    }
}

/// Panics past the last row, as a slice does.
impl<T> Index<usize> for HostRows<T> {
    type Output = [T];

    fn index(&self, row: usize) -> &[T] {
        &self.values[self.offsets[row]..self.offsets[row + 1]]
    }
}

/// How many rows' offsets one step of a search brings from the device.
const WINDOW: usize = 512;

/// Finds the values that a table's entry leads to, from the offsets of some or all of the rows.
struct Reader<'a, T, E> {
    rows: &'a Rows<T, E>,
    base: u64,
    /// The row that `offsets` starts with.
    first: usize,
    offsets: &'a [u64],
}

impl<'a, T: Element, E: Element> Reader<'a, T, E> {
    fn new(rows: &'a Rows<T, E>, base: u64, first: usize, offsets: &'a [u64]) -> Result<Self> {
        let (total, last) = (rows.total() as u64, offsets.len() - 1);
        let fall = offsets.windows(2).position(|ends| ends[0] > ends[1] || ends[1] > total);
        let bad_start = (first == 0 && offsets[0] != 0).then_some(0);
        let bad_end = first + last == rows.len() && offsets[last] != total;
        match fall.or(bad_start).or(bad_end.then_some(last.saturating_sub(1))) {
            Some(index) => Err(Error::bad_row(
                first + index,
                "has an offset that was overwritten; kernels may only read the offsets",
            )),
            None => Ok(Self { rows, base, first, offsets }),
        }
    }

    /// How far into the allocation an entry points.
    fn place(&self, entry: &[u64]) -> u64 {
        entry[self.rows.format.pointer / 8].wrapping_sub(self.base)
    }

    /// The range of elements that the row was made with, if it starts at `place` and `offsets` includes it.
    fn made_at(&self, row: usize, place: u64) -> Option<Range<u64>> {
        let &[start, end] = self.offsets.get(row.checked_sub(self.first)?..)?.first_chunk()?;
        let own_place = match start == end {
            true => (self.rows.offsets_start() + 8 * row) as u64,
            false => start * self.rows.format.unit as u64,
        };
        (own_place == place).then_some(start..end)
    }

    /// The only row that could start at `place`, as far as `offsets` tells.
    fn candidate(&self, place: u64) -> Option<usize> {
        if let Some(among_offsets) = place.checked_sub(self.rows.offsets_start() as u64) {
            return Some(among_offsets as usize / 8);
        }
        let element = place / self.rows.format.unit as u64;
        Some(
            self.first
                + self.offsets.partition_point(|&offset| offset <= element).checked_sub(1)?,
        )
    }

    /// The range of values, in `T`s, of the entry at `row`.
    fn read(&self, row: usize, entry: &[u64]) -> Result<Range<usize>> {
        let (format, place) = (&self.rows.format, self.place(entry));
        let made = self.made_at(row, place).or_else(|| self.made_at(self.candidate(place)?, place));
        let Range { start, end } = made.ok_or_else(|| {
            let pointer = entry[format.pointer / 8];
            Error::bad_row(
                row,
                format!("points to {pointer:#x}, which is not the start of one of its rows"),
            )
        })?;
        let room = end - start;
        let length = format
            .field()
            .map_or(room.into(), |(at, width)| width.read(&entry[at / 8].to_le_bytes()[at % 8..]));
        if !(0..=room.into()).contains(&length) {
            return Err(Error::bad_row(
                row,
                format!("has the length {length}, but room for 0 to {room}; a row can't grow"),
            ));
        }
        let scale = format.unit / size_of::<T>();
        Ok(start as usize * scale..(start as usize + length as usize) * scale)
    }
}

impl Stream {
    /// Copies rows to the host, as their table has them now: a kernel may have permuted its pointers
    /// or shortened its lengths. Any other change is an error that names the row. Blocks.
    pub fn download_rows<T: Element, E: Element>(&self, rows: &Rows<T, E>) -> Result<HostRows<T>> {
        let _unchanged = self.freeze(&rows.owner.span())?;
        let words = self.download(
            rows.owner.span().part(rows.offsets_start()..rows.owner.span().bytes).typed::<u64>(),
        )?;
        let reader =
            Reader::new(rows, self.address_of(&rows.owner.span())?, 0, &words[..=rows.len()])?;
        let table = &words[(rows.table_start() - rows.offsets_start()) / 8..];
        let ranges = || {
            table
                .chunks_exact(rows.format.stride / 8)
                .enumerate()
                .map(|(row, entry)| reader.read(row, entry))
        };

        let (mut offsets, mut end, mut in_place) = (pages::reserve(rows.len() + 1)?, 0usize, true);
        offsets.push(0);
        for range in ranges() {
            let range = range?;
            in_place &= range.start == end || range.is_empty();
            end = end.saturating_add(range.len());
            offsets.push(end);
        }
        if in_place {
            return Ok(HostRows { values: self.download(rows.values().slice(..end)?)?, offsets });
        }
        let (stored, mut values) = (self.download(rows.values())?, pages::reserve(end)?);
        for range in ranges() {
            values.extend_from_slice(&stored[range?]);
        }
        Ok(HostRows { values, offsets })
    }

    /// One row, as the table has it now, as a slice of the rows' values. Blocks to read the table.
    pub fn row<T: Element, E: Element>(&self, rows: &Rows<T, E>, row: usize) -> Result<Handle<T>> {
        if row >= rows.len() {
            return Err(Error::OutOfBounds {
                what: "the rows".into(),
                start: row,
                end: row.saturating_add(1),
                len: rows.len(),
            });
        }
        let _unchanged =
            self.freeze(&rows.owner.span().part(rows.offsets_start()..rows.owner.span().bytes))?;
        let (base, words) = (self.address_of(&rows.owner.span())?, rows.format.stride / 8);
        let entry =
            self.download(rows.table().span.typed::<u64>().slice(row * words..(row + 1) * words)?)?;
        let ends = self.download(rows.offsets().slice(row..row + 2)?)?;
        let reader = Reader::new(rows, base, row, &ends)?;
        let place = reader.place(&entry);
        if reader.made_at(row, place).is_some() {
            return rows.values().slice(reader.read(row, &entry)?);
        }
        let (first, offsets) = self.offsets_around(rows, place)?;
        rows.values().slice(Reader::new(rows, base, first, &offsets)?.read(row, &entry)?)
    }

    /// A run of offsets that includes those of the row that starts at `place`, if there is one,
    /// and the row that the run starts with.
    ///
    /// Steps take turns to guess by proportion, which finds even rows at once, and to halve, which
    /// bounds the search whatever the rows are.
    fn offsets_around<T: Element, E: Element>(
        &self,
        rows: &Rows<T, E>,
        place: u64,
    ) -> Result<(usize, Vec<u64>)> {
        if let Some(among_offsets) = place.checked_sub(rows.offsets_start() as u64) {
            let row = (among_offsets as usize / 8).min(rows.len() - 1);
            return Ok((row, self.download(rows.offsets().slice(row..row + 2)?)?));
        }
        let element = place / rows.format.unit as u64;
        let (mut left, mut elements, mut halve) = (0..rows.len(), 0..rows.total() as u64, false);
        loop {
            let share = (element - elements.start) as f64
                / elements.end.saturating_sub(elements.start) as f64;
            let guess = (left.len() as f64 * if halve { 0.5 } else { share }) as usize;
            let skipped = guess.saturating_sub(WINDOW / 2).min(left.len().saturating_sub(WINDOW));
            let window = left.start + skipped..left.end.min(left.start + skipped + WINDOW);
            let offsets = self.download(rows.offsets().slice(window.start..=window.end)?)?;
            let (low, high) = (offsets[0], offsets[window.len()]);
            if element < low && window.start > left.start {
                (left.end, elements.end) = (window.start, low);
            } else if element >= high && window.end < left.end {
                (left.start, elements.start) = (window.end, high);
            } else {
                return Ok((window.start, offsets));
            }
            halve = !halve;
        }
    }
}
