//! Rows of different lengths on the device: making them, from lengths on the host or on the device.
//!
//! The allocation holds the values, then the offsets, then the table. An empty row points at its
//! own offset, so that every row has an address of its own.

use super::builtin::{Column, THREADS};
use super::layout::{Format, Length, RowLayout, Width};
use crate::engine::Tag;
use crate::host::bytes::Bytes;
use crate::host::pages;
use crate::session::arg::device_memory;
use crate::session::buffer::Owner;
use crate::transfer::sides::{Parts, Unpadded};
use crate::types::flow::Uploaded;
use crate::types::handle::{ALIGNMENT, Span, element_size};
use crate::types::limits::byte_size;
use crate::types::pitched::Pitched;
use crate::types::watch::RowBounds;
use crate::{Arg, AsHandle, DevicePtr, Element, Error, Handle, Integer, Result, Stream};
use std::marker::PhantomData;

/// What a block of `gather_rows` copies at a time.
const GATHER_TILE: usize = 64 << 10;

/// Rows of `T` and a table with an entry `E` for each, in one allocation that is freed as a
/// [`Buffer`](crate::Buffer) is.
///
/// A kernel that is given it gets the table: a `T**`, or an array of the caller's own structs. It
/// can take [`values`](Self::values) and [`offsets`](Self::offsets) instead.
///
/// ```
/// # use devsession::Grid;
/// # let session = devsession::Session::new()?;
/// let source = "__global__ void bump(int** rows) { rows[threadIdx.x][0] += 10; }";
/// let bump = session.compile(source)?.kernel("bump")?;
/// let rows = session.upload_rows(&[vec![1, 2], vec![3]])?;
/// unsafe { session.launch(&bump, Grid::new(1, rows.len()), (&rows,)) }?;
/// assert_eq!(session.download_rows(&rows)?.to_vecs(), [vec![11, 2], vec![13]]);
/// # devsession::Result::Ok(())
/// ```
#[must_use = "dropping it frees the memory"]
pub struct Rows<T, E = DevicePtr<T>> {
    pub(crate) owner: Owner,
    rows: usize,
    pub(super) value_bytes: usize,
    pub(super) format: Format,
    types: PhantomData<fn() -> (T, E)>,
}

super::owned_memory!(Rows<T, E>: Pointer of E => E, |self| self.table_start());

impl<T: Element, E: Element> Rows<T, E> {
    /// The number of rows.
    pub fn len(&self) -> usize {
        self.rows
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.rows == 0
    }

    /// All values, end to end, in the order in which the rows were made.
    pub fn values(&self) -> Handle<T> {
        self.owner.span().part(0..self.value_bytes).typed()
    }

    /// Where each row starts in [`values`](Self::values), and then where the last one ends.
    pub fn offsets(&self) -> Handle<u64> {
        self.owner
            .span()
            .part(self.offsets_start()..self.offsets_start() + 8 * (self.rows + 1))
            .typed()
    }

    /// The table. Fields other than the pointer and the length start as zero.
    pub fn table(&self) -> Handle<E> {
        self.owner.span().part(self.table_start()..self.owner.span().bytes).typed()
    }

    /// The number of elements in all rows.
    pub(super) fn total(&self) -> usize {
        self.value_bytes / self.format.unit
    }

    pub(super) fn offsets_start(&self) -> usize {
        self.value_bytes.next_multiple_of(ALIGNMENT)
    }

    pub(super) fn table_start(&self) -> usize {
        self.owner.span().bytes - self.rows * self.format.stride
    }

    #[cfg(feature = "capi")]
    pub(crate) fn retyped<F>(self) -> Rows<T, F> {
        Rows {
            owner: self.owner,
            rows: self.rows,
            value_bytes: self.value_bytes,
            format: self.format,
            types: PhantomData,
        }
    }
}

fn too_long(row: usize, width: Width) -> Error {
    Error::bad_row(
        row,
        format!("is longer than its length field can tell, which is {}", width.max()),
    )
}

impl Stream {
    /// Copies rows to the device, with a table that a kernel takes as `T**`. It blocks as
    /// [`alloc`](Self::alloc) and [`write`](Self::write) do.
    #[track_caller]
    pub fn upload_rows<T: Element>(&self, rows: &[impl AsRef<[T]>]) -> Result<Rows<T>> {
        self.upload_rows_as(rows, RowLayout::new(|pointer| pointer))
    }

    /// Like [`upload_rows`](Self::upload_rows), with a table of the caller's own structs. It blocks likewise.
    #[track_caller]
    pub fn upload_rows_as<T: Element, E: Element>(
        &self,
        rows: &[impl AsRef<[T]>],
        layout: RowLayout<DevicePtr<T>, E>,
    ) -> Result<Rows<T, E>> {
        let format = layout.0.validate()?;
        let (mut parts, mut offsets) =
            (pages::reserve(rows.len() + 2)?, pages::reserve(rows.len() + 1)?);
        let mut end = 0usize;
        offsets.push(0);
        for (index, row) in rows.iter().enumerate() {
            let bytes = Bytes::of(row.as_ref());
            if format.unit != size_of::<T>() && !bytes.len().is_multiple_of(format.unit) {
                return Err(Error::bad_row(
                    index,
                    format!("is not a whole number of {}-byte elements", format.unit),
                ));
            }
            parts.push((end, bytes));
            end = byte_size(end.saturating_add(bytes.len()), 1)?;
            offsets.push(if format.unit == size_of::<T>() {
                end / size_of::<T>()
            } else {
                end / format.unit
            } as u64);
        }
        self.send_rows(format, &offsets, Some(parts))
    }

    /// Allocates rows of these lengths whose values are zero, and a table that a kernel takes as `T**`.
    /// It blocks as [`alloc`](Self::alloc) and [`write`](Self::write) do.
    #[track_caller]
    pub fn alloc_rows<T: Element>(&self, lengths: &[usize]) -> Result<Rows<T>> {
        self.alloc_rows_as(lengths, RowLayout::new(|pointer| pointer))
    }

    /// Like [`alloc_rows`](Self::alloc_rows), with a table of the caller's own structs. It blocks likewise.
    #[track_caller]
    pub fn alloc_rows_as<T: Element, E: Element>(
        &self,
        lengths: &[usize],
        layout: RowLayout<DevicePtr<T>, E>,
    ) -> Result<Rows<T, E>> {
        self.cleared(self.uncleared_rows(lengths, layout)?)
    }

    #[track_caller]
    pub(crate) fn uncleared_rows<T: Element, E: Element>(
        &self,
        lengths: &[usize],
        layout: RowLayout<DevicePtr<T>, E>,
    ) -> Result<Rows<T, E>> {
        let (mut offsets, mut end) = (pages::reserve(lengths.len() + 1)?, 0u64);
        offsets.push(0);
        for &length in lengths {
            end = end.saturating_add(length as u64);
            offsets.push(end);
        }
        self.send_rows(layout.0.validate()?, &offsets, None)
    }

    /// Allocates rows whose lengths a kernel has counted, and whose values are zero. Only the total
    /// crosses to the host, and it blocks for that.
    #[track_caller]
    pub fn rows_from_counts<T: Element, I: Integer>(
        &self,
        counts: impl AsHandle<I>,
    ) -> Result<Rows<T>> {
        let counts = Handle::of(counts);
        let lengths = Column::new(counts.span, size_of::<I>(), 0, Width::of::<I>());
        self.cleared(self.rows_from_lengths(&lengths, counts.len(), element_size::<T>())?)
    }

    pub(super) fn cleared<T: Element, E: Element>(&self, rows: Rows<T, E>) -> Result<Rows<T, E>> {
        self.fill(rows.values().span.typed(), 0u8).map(|()| rows)
    }

    /// A copy of the rows, in the order and with the lengths that they were made with, under a table of
    /// another layout. With a length field it blocks until the table is made. Otherwise it blocks as
    /// [`alloc`](Self::alloc) and [`launch`](Self::launch) do, and as [`compile`](crate::Session::compile)
    /// does if this is the session's first use of the library's own kernels.
    #[track_caller]
    pub fn rows_as<T: Element, E: Element, F: Element>(
        &self,
        rows: &Rows<T, E>,
        layout: RowLayout<DevicePtr<T>, F>,
    ) -> Result<Rows<T, F>> {
        let format = Format { unit: rows.format.unit, ..layout.0 }.validate()?;
        let _unchanged = self.freeze(&rows.owner.span())?;
        let copy = self.rows_at(rows.offsets(), rows.total(), format)?;
        self.copy(copy.values(), rows.values()).map(|()| copy)
    }

    #[track_caller]
    pub(super) fn rows_from_lengths<T: Element>(
        &self,
        lengths: &Column,
        count: usize,
        unit: usize,
    ) -> Result<Rows<T>> {
        let (offsets, total) = self.offsets_of(lengths, count)?;
        self.rows_at(offsets.handle(), total, Format::pointers(unit))
    }

    /// Allocates rows for offsets that are on the device, and makes their table there.
    #[track_caller]
    pub(super) fn rows_at<T: Element, E: Element>(
        &self,
        offsets: Handle<u64>,
        total: usize,
        format: Format,
    ) -> Result<Rows<T, E>> {
        if let Length::Field(..) = format.length {
            self.for_download()?;
        }
        let rows = self.allocate_rows::<T, E>(offsets.len() - 1, total, format)?;
        let link = |status: Arg<'_>| {
            let (at, kind) = format.field().map_or((0, 0), |(at, width)| (at, width.kind()));
            let [values, table] = [rows.values().span, rows.table().span].map(Span::typed::<u8>);
            let args = (
                rows.offsets(),
                rows.len(),
                values,
                format.unit,
                table,
                format.stride,
                format.pointer,
                at,
                kind,
                status,
            );
            // SAFETY: the format is valid, and the kernel writes only the table, and `status` if there
            // is a length field. It follows none of the pointers that it makes.
            unsafe { self.run_builtin("link_rows", rows.len(), args) }
        };
        self.copy(rows.offsets(), offsets)?;
        if format.stride > 8 {
            self.fill(rows.table().span.typed(), 0u8)?;
        }
        let Length::Field(_, width) = format.length else { return link(Arg::NULL).map(|()| rows) };
        let status = self.new_status()?;
        link(Arg::new(&status))?;
        self.get(&status, 0)?.problem().map_or(Ok(rows), |(row, _)| Err(too_long(row, width)))
    }

    /// Copies into `rows` what the pointers lead to.
    ///
    /// # Safety
    /// There is a pointer for each row, to at least that row's length of values, in memory that
    /// `holder` covers or that is the heap's.
    pub(super) unsafe fn gather<T: Element>(
        &self,
        pointers: &Column,
        rows: &Rows<T>,
        holder: Span,
    ) -> Result<()> {
        let (bytes, values) = (rows.value_bytes, rows.values().span.typed::<u8>());
        let (from, also) = (pointers.reads(), Arg::also_reads(holder.typed::<u8>()));
        let args = (
            from,
            pointers.stride,
            Arg::read_only(rows.offsets()),
            rows.len(),
            rows.format.unit,
            values,
            bytes,
            also,
        );
        // SAFETY: the caller's promise.
        unsafe { self.run_builtin("gather_rows", bytes.div_ceil(GATHER_TILE) * THREADS, args) }
    }

    #[track_caller]
    fn allocate_rows<T: Element, E: Element>(
        &self,
        rows: usize,
        total: usize,
        format: Format,
    ) -> Result<Rows<T, E>> {
        let value_bytes = byte_size(total, format.unit)?;
        let before_table =
            [value_bytes, byte_size(rows + 1, 8)?].map(|bytes| bytes.next_multiple_of(ALIGNMENT));
        let bytes =
            byte_size(before_table.iter().sum::<usize>() + byte_size(rows, format.stride)?, 1)?;
        let rows = Rows {
            owner: self.allocate(bytes, Tag::of::<T>())?,
            rows,
            value_bytes,
            format,
            types: PhantomData,
        };
        let bounds = RowBounds {
            offsets: rows.offsets_start(),
            table: rows.table_start(),
            count: rows.rows,
            unit: format.unit,
        };
        self.set_nested(&rows.table().span, Some(bounds)).map(|()| rows)
    }

    /// Makes the table on the host, and sends it with the offsets and any values in one copy.
    #[track_caller]
    fn send_rows<T: Element, E: Element>(
        &self,
        format: Format,
        offsets: &[u64],
        values: Option<Vec<(usize, Bytes<'_>)>>,
    ) -> Result<Rows<T, E>> {
        let count = offsets.len() - 1;
        let rows = self.allocate_rows::<T, E>(count, offsets[count] as usize, format)?;
        let (base, words) = (self.address_of(&rows.owner.span())?, format.stride / 8);
        let mut table = pages::reserve::<u64>(count * words)?;
        table.resize(count * words, 0);
        for (row, (entry, ends)) in
            table.chunks_exact_mut(words).zip(offsets.windows(2)).enumerate()
        {
            let length = ends[1] - ends[0];
            let place = if length == 0 {
                (rows.offsets_start() + 8 * row) as u64
            } else {
                ends[0] * format.unit as u64
            };
            entry[format.pointer / 8] = base + place;
            match format.field() {
                Some((_, width)) if length > width.max() => return Err(too_long(row, width)),
                Some((at, _)) => entry[at / 8] = length << (at % 8 * 8),
                None => {}
            }
        }
        let skipped = if values.is_some() { 0 } else { rows.offsets_start() };
        let padded = if values.is_some() { rows.value_bytes } else { 0 };
        let mut parts = values.unwrap_or_default();
        parts.push((rows.offsets_start() - skipped, Bytes::of(offsets)));
        parts.push((rows.table_start() - skipped, Bytes::of(&table)));
        let span = rows.owner.span().part(skipped..rows.owner.span().bytes);
        // SAFETY: no more is gathered from the parts than they hold.
        unsafe {
            self.upload_pageable(
                &span,
                Pitched::flat(span.bytes),
                &Unpadded::<T>::new(&Parts(&parts), padded),
                Uploaded::Noted,
            )
        }?;
        Ok(rows)
    }
}
