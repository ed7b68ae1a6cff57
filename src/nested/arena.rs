//! Memory from which each thread of a kernel takes its row, in place of `malloc`.
//!
//! The allocation holds the header, a slot for each row, and the values. `include/devsession.cuh`
//! is the kernel's side.

use super::Rows;
use super::builtin::{Column, row_and_code};
use super::layout::Width;
use crate::engine::Tag;
use crate::host::bytes::zeroed;
use crate::session::arg::device_memory;
use crate::session::buffer::Owner;
use crate::session::journal::Journal;
use crate::types::handle::{ALIGNMENT, element_size};
use crate::types::limits::byte_size;
use crate::{Element, Error, Handle, Result, Stream, element};
use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, Ordering};

const SLOT_BYTES: usize = 16;
/// A kernel that asks for more each time it runs is given up on after this many runs.
const MAX_RUNS: usize = 8;

element! {
    pub(super) struct Header {
        cursor: u64,
        misuse: u64,
        pub was_asked: u64,
        apart: [u64; 13],
        mode: u64,
        rows: u64,
        capacity: u64,
        element_bytes: u64,
        values: u64,
        slots: u64,
        offsets: u64,
    }
}

#[derive(Clone, Copy)]
pub(super) enum Mode {
    Bump {
        capacity: usize,
    },
    Count,
    /// The filling pass of a size query, with the addresses of the rows' values and offsets.
    Fill {
        values: u64,
        offsets: u64,
    },
}

/// Memory that hands rows of `T` to a kernel's threads, and is freed as a [`Buffer`](crate::Buffer) is.
/// The kernel includes `<devsession.cuh>` and takes it as a `devsession::Arena<T>`.
///
/// ```
/// # use devsession::Grid;
/// # let session = devsession::Session::new()?;
/// let source = "#include <devsession.cuh>
///     __global__ void make(devsession::Arena<int> out) {
///         int row = threadIdx.x;
///         if (int* values = out.take(row, row))
///             for (int i = 0; i < row; ++i) values[i] = row;
///     }";
/// let make = session.compile(source)?.kernel("make")?;
/// let rows = session.with_arena::<i32>(3, 100, |arena| unsafe {
///     session.launch(&make, Grid::new(1, 3), (arena,))
/// })?;
/// assert_eq!(session.download_rows(&rows)?.to_vecs(), [vec![], vec![1], vec![2, 2]]);
/// # devsession::Result::Ok(())
/// ```
#[must_use = "dropping it frees the memory"]
pub struct Arena<T> {
    pub(crate) owner: Owner,
    rows: usize,
    unit: usize,
    mode: Mode,
    /// Whether the host has asked which pass it is.
    pub(super) was_asked: AtomicBool,
    element: PhantomData<fn() -> T>,
}

super::owned_memory!(Arena<T>: Arena of T => u8, |self| 0);

impl<T: Element> Arena<T> {
    /// Whether this is the counting pass of a [`size_query`](Stream::size_query). A pass that asks keeps
    /// what it writes to other buffers.
    pub fn is_counting(&self) -> bool {
        self.was_asked.store(true, Ordering::Relaxed);
        matches!(self.mode, Mode::Count)
    }

    /// The same arena, in a form that does not free it.
    #[cfg(feature = "capi")]
    pub(crate) fn alias(&self) -> Self {
        Self { owner: self.owner.alias(), was_asked: false.into(), ..*self }
    }

    fn header(&self) -> Handle<Header> {
        self.owner.span().part(0..size_of::<Header>()).typed()
    }

    /// For each row, its address and the length that it asked for.
    pub(super) fn slots(&self) -> Handle<u64> {
        self.owner.span().part(ALIGNMENT..ALIGNMENT + self.rows * SLOT_BYTES).typed()
    }

    pub(super) fn lengths(&self) -> Column {
        Column::new(self.slots().span, SLOT_BYTES, 8, Width::of::<u64>())
    }
}

impl Stream {
    /// Allocates an arena for `rows` rows and `capacity` values in all. It blocks as [`alloc`](Self::alloc)
    /// does. [`with_arena`](Self::with_arena) does all of the steps, and grows it if need be.
    #[track_caller]
    pub fn arena<T: Element>(&self, rows: usize, capacity: usize) -> Result<Arena<T>> {
        self.arena_of(element_size::<T>(), rows, capacity)
    }

    /// Copies what kernels took from the arena into new rows, in row order. Blocks for the total.
    ///
    /// If they asked for more than it holds, the error is [`Error::ArenaFull`] with the exact size.
    #[track_caller]
    pub fn arena_rows<T: Element>(&self, arena: &Arena<T>) -> Result<Rows<T>> {
        let Mode::Bump { capacity } = arena.mode else {
            return Err(Error::invalid(
                "arena",
                "it belongs to a size query, which returns the rows itself",
            ));
        };
        let _unchanged = self.freeze(&arena.owner.span())?;
        let needed = self.inspect(arena)?.cursor as usize;
        if needed > capacity {
            return Err(Error::ArenaFull { capacity, needed });
        }
        let rows = self.rows_from_lengths(&arena.lengths(), arena.rows, arena.unit)?;
        let pointers = Column::new(arena.slots().span, SLOT_BYTES, 0, Width::of::<u64>());
        // Foreign code may have launched on an exposed arena between the two readings.
        if rows.value_bytes != needed * arena.unit {
            return Err(Error::invalid(
                "arena",
                "a kernel changed it while its rows were being read",
            ));
        }
        // SAFETY: every request was granted, so each slot leads to its length of the arena's values.
        unsafe { self.gather(&pointers, &rows, arena.owner.span()) }?;
        Ok(rows)
    }

    /// Calls `launch` with an arena of `capacity` values, and returns the rows that its kernels
    /// took. If that was too small, it puts back what those kernels wrote elsewhere, and calls `launch`
    /// again with one that is large enough. Blocks.
    ///
    /// For that, each launch or loan on this thread first copies what it may write, and other threads'
    /// calls on those bytes wait until this returns. A `const` parameter or [`Arg::read_only`](crate::Arg::read_only)
    /// spares a buffer both.
    #[track_caller]
    pub fn with_arena<T: Element>(
        &self,
        rows: usize,
        capacity: usize,
        mut launch: impl FnMut(&Arena<T>) -> Result<()>,
    ) -> Result<Rows<T>> {
        self.for_download()?;
        let (mut capacity, mut runs) = (capacity, 0);
        loop {
            let arena = self.arena(rows, capacity)?;
            let journal = Journal::new(self, &arena.owner.span());
            journal.saving(|| launch(&arena))?;
            let (outcome, freed) = (self.arena_rows(&arena), arena.owner.free());
            runs += 1;
            match outcome {
                // A second overflow means that the sizes vary from run to run.
                Err(Error::ArenaFull { needed, .. }) if runs < MAX_RUNS => {
                    capacity = needed.saturating_mul(runs.min(2))
                }
                outcome => return outcome.and_then(|rows| freed.map(|()| rows)),
            }
            freed.and(journal.undo())?;
        }
    }

    #[track_caller]
    pub(crate) fn arena_of<T: Element>(
        &self,
        unit: usize,
        rows: usize,
        capacity: usize,
    ) -> Result<Arena<T>> {
        super::layout::Format::pointers(unit).validate()?;
        self.allocate_arena(unit, rows, Mode::Bump { capacity })
    }

    #[track_caller]
    pub(super) fn allocate_arena<T: Element>(
        &self,
        unit: usize,
        rows: usize,
        mode: Mode,
    ) -> Result<Arena<T>> {
        let capacity = if let Mode::Bump { capacity } = mode { capacity } else { 0 };
        let before_values = ALIGNMENT + byte_size(rows, SLOT_BYTES)?.next_multiple_of(ALIGNMENT);
        let owner = self
            .allocate(byte_size(before_values + byte_size(capacity, unit)?, 1)?, Tag::of::<T>())?;
        let (span, arena) = (
            owner.span(),
            Arena { owner, rows, unit, mode, was_asked: false.into(), element: PhantomData },
        );
        let base = self.address_of(&span)?;
        let (mode, values, offsets) = match mode {
            Mode::Bump { .. } => (0, base + before_values as u64, 0),
            Mode::Count => (1, base, 0),
            Mode::Fill { values, offsets } => (2, values, offsets),
        };
        let [rows, capacity, element_bytes] = [rows, capacity, unit].map(|count| count as u64);
        let slots = base + ALIGNMENT as u64;
        let header = Header {
            misuse: u64::MAX,
            mode,
            rows,
            capacity,
            element_bytes,
            values,
            slots,
            offsets,
            ..zeroed()
        };
        self.set_nested(&span.part(span.bytes..span.bytes), None)?;
        self.write_noted(&arena.header().span, &[header])?;
        self.fill(span.part(ALIGNMENT..span.bytes).typed(), 0u8)?;
        Ok(arena)
    }

    /// Reports the kernels' first misuse, or returns the header as they left it.
    pub(super) fn inspect<T: Element>(&self, arena: &Arena<T>) -> Result<Header> {
        let header = self.get(arena.header(), 0)?;
        let Some((row, misuse)) = row_and_code(header.misuse) else {
            return Ok(header);
        };
        let reason = match misuse {
            1 => format!("was taken from an arena that has only {} rows", arena.rows),
            2 => "was taken twice; an arena serves each row once".into(),
            3 => "asked for a negative or absurd length".into(),
            _ => format!(
                "was taken as another type than the arena's, whose elements have {} bytes",
                arena.unit
            ),
        };
        Err(Error::bad_row(row, reason))
    }
}
