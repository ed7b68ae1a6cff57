//! Turns lengths into offsets on the device.

use super::builtin::{Column, Status, THREADS};
use super::layout::Width;
use crate::{Arg, AsHandle, Buffer, Error, Handle, Integer, Result, Stream};

/// The rows that a block scans at a time.
const TILE: usize = THREADS * 8;
const MAX_BLOCKS: usize = 1024;

impl Stream {
    /// The running sums of `counts`, from 0 to their total, and that total. Only the total crosses
    /// to the host, and it blocks for that. A negative count is an error that names its row.
    ///
    /// ```
    /// # let session = devsession::Session::new()?;
    /// let (offsets, total) = session.exclusive_scan(&session.upload(&[3, 0, 2])?)?;
    /// assert_eq!((session.download(&offsets)?, total), (vec![0, 3, 3, 5], 5));
    /// # devsession::Result::Ok(())
    /// ```
    #[track_caller]
    pub fn exclusive_scan<I: Integer>(
        &self,
        counts: impl AsHandle<I>,
    ) -> Result<(Buffer<u64>, usize)> {
        let counts = Handle::of(counts);
        let lengths = Column::new(counts.span, size_of::<I>(), 0, Width::of::<I>());
        self.offsets_of(&lengths, counts.len())
    }

    /// Like `exclusive_scan`, for lengths in a column of a table.
    #[track_caller]
    pub(super) fn offsets_of(&self, lengths: &Column, rows: usize) -> Result<(Buffer<u64>, usize)> {
        let _unchanged = lengths.span.map(|span| self.freeze(&span)).transpose()?;
        // SAFETY: the scan writes all of them.
        let (offsets, status) = (unsafe { self.alloc::<u64>(rows + 1) }?, self.new_status()?);
        let status = self.scan(lengths, offsets.handle(), status.handle())?;
        match status.problem() {
            Some((row, _)) => Err(lengths.negative(self, row)),
            None if status.total == u64::MAX => {
                Err(Error::invalid("counts", "their sum does not fit in 64 bits"))
            }
            None => Ok((offsets, status.total as usize)),
        }
    }

    /// Fills `offsets`, which has one element more than `lengths`, and waits for the status. A
    /// negative length counts as 0.
    pub(super) fn scan(
        &self,
        lengths: &Column,
        offsets: Handle<u64>,
        status: Handle<Status>,
    ) -> Result<Status> {
        let rows = offsets.len() - 1;
        let share = rows.div_ceil(MAX_BLOCKS).next_multiple_of(TILE).max(TILE);
        let blocks = rows.div_ceil(share).max(1);
        let (from, stride, kind) = (lengths.reads(), lengths.stride, lengths.kind());
        // SAFETY: the column has `rows` aligned integers, and the first kernel writes a sum for each block.
        unsafe {
            let sums = self.alloc::<u64>(blocks)?;
            self.run_builtin(
                "sum_lengths",
                blocks * THREADS,
                (from, stride, kind, rows, share, &sums, status),
            )?;
            let args = (from, stride, kind, rows, share, Arg::read_only(&sums), status, offsets);
            self.run_builtin("scan_lengths", blocks * THREADS, args)?;
        }
        self.get(status, 0)
    }
}
