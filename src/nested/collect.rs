//! Brings back what kernels allocated with `malloc`, which no copy can reach.

use super::builtin::{Column, Problem, Status};
use super::layout::{Format, Length, RowLayout, Width};
use super::{HostRows, Rows};
use crate::{AsHandle, Element, Error, Handle, HeapPtr, Result, Stream};

/// More than a GPU's `malloc` adds to a small request.
const MALLOC_OVERHEAD: usize = 128;

/// A table's pointers and lengths, ready for the kernels.
struct Table {
    pointers: Column,
    lengths: Column,
    rows: usize,
    unit: usize,
}

impl Table {
    fn new<E: Element>(stream: &Stream, table: Handle<E>, format: Format) -> Result<Self> {
        let Format { unit, stride, pointer, length } = format.validate()?;
        let span = table.cast::<u64>()?.span;
        if !span.bytes.is_multiple_of(stride) {
            return Err(Error::invalid(
                "table",
                format!("{} bytes are not a whole number of {stride}-byte entries", span.bytes),
            ));
        }
        let rows = span.bytes / stride;
        let lengths = match length {
            Length::Field(offset, width) => Column::new(span, stride, offset, width),
            Length::Constant(length) => Column::constant(length),
            Length::Buffer(lengths, width) if lengths.bytes / width.size == rows => {
                Column::new(lengths, width.size, 0, width)
            }
            Length::Buffer(lengths, width) => {
                let (what, other_len) = ("the table".into(), lengths.bytes / width.size);
                return Err(Error::LengthMismatch {
                    what,
                    len: rows,
                    unit: "row",
                    other: "the buffer of lengths",
                    other_len,
                });
            }
            Length::Unknown => {
                return Err(Error::invalid(
                    "row layout",
                    "it needs `length_field`, `constant_length` or `lengths`",
                ));
            }
        };
        stream.check_handle(&span)?;
        Ok(Self {
            pointers: Column::new(span, stride, pointer, Width::of::<u64>()),
            lengths,
            rows,
            unit,
        })
    }

    /// Why the rows can't be gathered, if they can't.
    fn refusal(
        &self,
        stream: &Stream,
        status: &Status,
        offsets: Handle<u64>,
        heap: usize,
    ) -> Result<Option<Error>> {
        // The driver may round the heap up, so the sum is given some slack.
        let most = (2 * heap / self.unit) as u64;
        let absurd = |row, what| {
            let length = self.lengths.fetch(stream, row)?;
            Ok(Some(Error::bad_row(
                row,
                format!("has the length {length}, {what} the device heap's {heap} bytes"),
            )))
        };
        match status.problem() {
            Some((row, Problem::Negative)) => Ok(Some(self.lengths.negative(stream, row))),
            Some((row, Problem::Exhausted)) => {
                let wanted = (status.total as usize).saturating_mul(self.unit);
                let enough =
                    wanted.saturating_add(self.rows * MALLOC_OVERHEAD).max(heap).saturating_mul(2);
                Ok(Some(Error::HeapExhausted { row, heap, wanted, enough }))
            }
            Some((row, _)) => absurd(row, "which does not fit in"),
            None if status.total > most => {
                let first_past =
                    stream.download(offsets)?.partition_point(|&offset| offset <= most);
                absurd(first_past.saturating_sub(1), "with which the rows so far are well past")
            }
            None => Ok(None),
        }
    }
}

impl Stream {
    /// Copies to the host the rows that kernels allocated with `malloc`, and frees them. Blocks.
    ///
    /// A null row of length 0 is empty. A null row with a length, and a negative or impossible
    /// length, are errors that name the row; the rows are freed all the same. Each pointer in the
    /// table is replaced by a marker, so that collecting again is an error and frees nothing.
    /// Kernels must not follow or free that marker.
    ///
    /// ```
    /// # use devsession::{Grid, HeapPtr, RowLayout, element};
    /// # let session = devsession::Session::new()?;
    /// element! { struct Item { values: HeapPtr<i32>, len: i32 } }
    /// let source = "struct Item { int* values; int len; };
    ///     __global__ void make(Item* item) { *item = {(int*)malloc(4), 1}; *item->values = 5; }";
    /// let (make, items) = (session.compile(source)?.kernel("make")?, session.zeros::<Item>(1)?);
    /// unsafe { session.launch(&make, Grid::new(1, 1), (&items,)) }?;
    /// let layout = RowLayout::new(|item: &Item| &item.values).length_field(|item| &item.len);
    /// assert_eq!(unsafe { session.collect(&items, layout) }?[0], [5]);
    /// # devsession::Result::Ok(())
    /// ```
    ///
    /// # Safety
    /// Each pointer is null, the marker, or the result of a `malloc` of its own that has not been
    /// freed. No length, unless it is negative or larger than the heap, exceeds what was allocated.
    /// Nothing else uses the rows meanwhile.
    pub unsafe fn collect<T: Element, E: Element>(
        &self,
        table: impl AsHandle<E>,
        layout: RowLayout<HeapPtr<T>, E>,
    ) -> Result<HostRows<T>> {
        // SAFETY: the caller's promise.
        self.download_rows(&unsafe { self.collect_rows(table, layout) }?)
    }

    /// Like [`collect`](Self::collect), but keeps the rows on the device. Blocks for their total.
    ///
    /// # Safety
    /// As for `collect`.
    #[track_caller]
    pub unsafe fn collect_rows<T: Element, E: Element>(
        &self,
        table: impl AsHandle<E>,
        layout: RowLayout<HeapPtr<T>, E>,
    ) -> Result<Rows<T>> {
        let table = Handle::of(table);
        let entries = Table::new(self, table, layout.0)?;
        let free = || {
            let args = (entries.pointers.writes(), entries.pointers.stride, entries.rows);
            // SAFETY: the caller's promise; no entry holds the marker.
            unsafe { self.run_builtin("free_heap_rows", entries.rows, args) }
        };
        // SAFETY: the caller's promise.
        match unsafe { self.gather_rows(table, layout) } {
            Ok(rows) => free().map(|()| rows),
            Err(refusal @ (Error::BadRow { .. } | Error::HeapExhausted { .. })) => {
                free().and(Err(refusal))
            }
            Err(other) => Err(other),
        }
    }

    /// Like [`collect_rows`](Self::collect_rows), but only copies: the table and the heap stay as
    /// they are, after an error too. Blocks for the rows' total.
    ///
    /// # Safety
    /// As for `collect`, except that rows may share memory.
    #[track_caller]
    pub unsafe fn gather_rows<T: Element, E: Element>(
        &self,
        table: impl AsHandle<E>,
        layout: RowLayout<HeapPtr<T>, E>,
    ) -> Result<Rows<T>> {
        let table = Handle::of(table);
        let (entries, heap) = (Table::new(self, table, layout.0)?, self.heap_size()?);
        let Table { pointers, lengths, rows: count, unit } = entries;
        // SAFETY: the scan writes all of them.
        let (offsets, status) = (unsafe { self.alloc::<u64>(count + 1) }?, self.new_status()?);
        let args = (
            pointers.reads(),
            pointers.stride,
            lengths.reads(),
            lengths.stride,
            lengths.kind(),
            count,
            heap / unit,
            &status,
        );
        // SAFETY: both columns have `count` aligned fields, and no pointer is followed.
        unsafe { self.run_builtin("check_heap_rows", count, args) }?;
        let status = self.scan(&lengths, offsets.handle(), status.handle())?;
        if let Some(row) = status.first_collected() {
            return Err(Error::AlreadyCollected { row });
        }
        entries.refusal(self, &status, offsets.handle(), heap)?.map_or(Ok(()), Err)?;
        let rows = self.rows_at(offsets.handle(), status.total as usize, Format::pointers(unit))?;
        // SAFETY: the caller's promise, for the lengths that were just scanned.
        unsafe { self.gather(&pointers, &rows, table.span) }.map(|()| rows)
    }
}
