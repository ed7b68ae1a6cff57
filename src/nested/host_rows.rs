//! Rows on their way back: reading the table as a kernel left it, and trusting none of it.

use super::rows::Rows;
use crate::host::pages;
use crate::{Buffer, Element, Error, Keep, Keeper, Result, Stream};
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

impl<T> Keep for HostRows<T> {
    fn keep(&self, _: &mut Keeper) {}
}

/// Finds the values that a table's entry leads to.
struct Reader<'a, T, E> {
    rows: Rows<T, E>,
    base: u64,
    offsets: &'a [u64],
}

impl<'a, T: Element, E: Element> Reader<'a, T, E> {
    fn new(stream: &Stream, rows: Rows<T, E>, offsets: &'a [u64]) -> Result<Self> {
        let total = (rows.value_bytes / rows.format.unit) as u64;
        let fall = offsets.windows(2).position(|ends| ends[0] > ends[1] || ends[1] > total);
        let ends = (offsets[0] != 0)
            .then_some(0)
            .or((offsets[rows.len()] != total).then_some(rows.len().saturating_sub(1)));
        match fall.or(ends) {
            Some(row) => Err(Error::bad_row(
                row,
                "has an offset that was overwritten; kernels may only read the offsets",
            )),
            None => Ok(Self { rows, base: stream.address_of(&rows.span)?, offsets }),
        }
    }

    fn place_of(&self, row: usize) -> u64 {
        match self.offsets[row] == self.offsets[row + 1] {
            true => (self.rows.offsets_start() + 8 * row) as u64,
            false => self.offsets[row] * self.rows.format.unit as u64,
        }
    }

    /// The row, as first made, that starts `place` bytes into the allocation.
    fn row_at(&self, place: u64) -> Option<usize> {
        let row = match place.checked_sub(self.rows.offsets_start() as u64) {
            Some(among_offsets) => among_offsets as usize / 8,
            None => {
                self.offsets
                    .partition_point(|&offset| offset * self.rows.format.unit as u64 <= place)
                    - 1
            }
        };
        (row < self.rows.len() && self.place_of(row) == place).then_some(row)
    }

    /// The range of values, in `T`s, of the entry at `row`.
    fn read(&self, row: usize, entry: &[u64]) -> Result<Range<usize>> {
        let format = &self.rows.format;
        let pointer = entry[format.pointer / 8];
        let place = pointer.wrapping_sub(self.base);
        let found = if place == self.place_of(row) { Some(row) } else { self.row_at(place) };
        let found = found.ok_or_else(|| {
            Error::bad_row(
                row,
                format!("points to {pointer:#x}, which is not the start of one of its rows"),
            )
        })?;
        let (start, room) = (self.offsets[found], self.offsets[found + 1] - self.offsets[found]);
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
    pub fn download_rows<T: Element, E: Element>(&self, rows: Rows<T, E>) -> Result<HostRows<T>> {
        let words =
            self.download(rows.span.part(rows.offsets_start()..rows.span.bytes).typed::<u64>())?;
        let reader = Reader::new(self, rows, &words[..=rows.len()])?;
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
    pub fn row<T: Element, E: Element>(&self, rows: Rows<T, E>, row: usize) -> Result<Buffer<T>> {
        if row >= rows.len() {
            return Err(Error::OutOfBounds {
                what: "the rows".into(),
                start: row,
                end: row.saturating_add(1),
                len: rows.len(),
            });
        }
        let (format, words) = (&rows.format, rows.format.stride / 8);
        let entry =
            self.download(rows.table().span.typed::<u64>().slice(row * words..(row + 1) * words)?)?;
        let ends = self.download(rows.offsets().slice(row..row + 2)?)?;
        let bytes = [0, 1].map(|end| (ends[end] as usize).saturating_mul(format.unit));
        let length =
            format.field().map(|(at, width)| width.read(&entry[at / 8].to_le_bytes()[at % 8..]));
        let unmoved =
            entry[format.pointer / 8] == self.address_of(&rows.span)?.wrapping_add(bytes[0] as u64);
        if unmoved
            && bytes[0] < bytes[1]
            && length.is_none_or(|length| length == (ends[1] - ends[0]).into())
        {
            return rows.values().slice(bytes[0] / size_of::<T>()..bytes[1] / size_of::<T>());
        }
        // Only a row that is empty or was changed needs all of the offsets.
        let offsets = self.download(rows.offsets())?;
        rows.values().slice(Reader::new(self, rows, &offsets)?.read(row, &entry)?)
    }
}
