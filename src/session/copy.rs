//! Copies between the host and the device, and on the device.
//!
//! Each side is rows, and a plain buffer or slice is one row. A copy uses the whole range from a side's
//! first byte to its last, and touches only the rows.

use super::buffer::Buffer;
use super::host_side::{HostDestination, HostMemory, HostSide, HostSource};
use super::journal::Writer;
use super::pinned::Region;
use super::stream::{Route, Stream};
use super::view::pitches;
use crate::backend::{Direction, Op};
use crate::engine::{Tag, Uses};
use crate::host::bytes::{Bytes, zeroed};
use crate::host::pages;
use crate::host::strided::Strided;
use crate::transfer::sides::{DeviceSide, Source, Unpadded, drain_rows};
use crate::types::error::dimensions;
use crate::types::flow::Uploaded;
use crate::types::handle::{DeviceRows, SideLayout, Span, element_size};
use crate::types::overlap::overlaps;
use crate::types::pitched::{Pitched, PitchedCopy};
use crate::{AsHandle, DeviceView, Element, Error, Handle, Result};

/// Host rows with gaps that are smaller than this are staged, without asking the driver whether other
/// code has pinned them.
const MIN_ASKED: usize = 256 << 10;

impl Stream {
    /// Copies host memory to a new buffer, in which a view's rows are packed. It blocks as
    /// [`alloc`](Self::alloc) and [`write`](Self::write) do.
    #[track_caller]
    pub fn upload<T: Element>(&self, from: impl HostSource<T>) -> Result<Buffer<T>> {
        let from = from.source()?;
        let owner = self.allocate(from.shape.layout.len(), Tag::of::<T>())?;
        // SAFETY: the rows are borrowed.
        unsafe { self.write_rows::<T>(owner.span().into(), from) }.map(|()| owner.into())
    }

    /// Copies host memory into a buffer, a slice or a view. Two views must have the same width, height
    /// and depth, and otherwise both sides as many elements.
    ///
    /// It does not block for this session's [`Pinned`](crate::Pinned) memory, or for a few KiB without
    /// gaps. Otherwise it blocks until it is done with the host's memory, which may take until the
    /// stream's earlier work has run.
    ///
    /// From pinned memory, a struct with padding costs an extra fill for each gap.
    pub fn write<T: Element>(
        &self,
        to: impl DeviceView<T>,
        from: impl HostSource<T>,
    ) -> Result<()> {
        // SAFETY: the rows are borrowed.
        unsafe { self.write_rows::<T>(to.rows(), from.source()?) }
    }

    /// Copies a buffer, a slice or a view to a new `Vec`, in which a view's rows are packed. Blocks until
    /// the data has arrived.
    pub fn download<T: Element>(&self, from: impl DeviceView<T>) -> Result<Vec<T>> {
        let from = from.rows();
        let len = from.shape.layout.len() / element_size::<T>();
        let mut values = pages::reserve::<T>(len)?;
        // SAFETY: the `Vec` has room for the rows, whose bytes are elements whatever they are.
        unsafe {
            self.read_rows(from, HostSide::flat(values.as_mut_ptr(), len), size_of::<T>())?;
            values.set_len(len);
        }
        Ok(values)
    }

    /// The reverse of [`write`](Self::write). It does not block for this session's
    /// [`Pinned`](crate::Pinned) memory, and otherwise blocks until the data has arrived.
    pub fn download_into<T: Element>(
        &self,
        from: impl DeviceView<T>,
        mut to: impl HostDestination<T>,
    ) -> Result<()> {
        // SAFETY: the rows are borrowed exclusively, and elements accept any bits.
        unsafe { self.read_rows(from.rows(), to.destination()?, element_size::<T>()) }
    }

    /// Reads one element. Blocks until it has arrived.
    pub fn get<T: Element>(&self, buffer: impl AsHandle<T>, index: usize) -> Result<T> {
        let mut value = [zeroed::<T>()];
        self.download_into(self.element(Handle::of(buffer), index)?, &mut value)?;
        Ok(value[0])
    }

    /// Writes one element. It blocks as [`write`](Self::write) does, so by default not for one of up to
    /// 32 KiB.
    pub fn set<T: Element>(&self, buffer: impl AsHandle<T>, index: usize, value: T) -> Result<()> {
        self.write(self.element(Handle::of(buffer), index)?, &[value])
    }

    /// Copies a buffer, a slice or a view to a new buffer on the device, in which a view's rows are
    /// packed. It blocks as [`alloc`](Self::alloc) does.
    #[track_caller]
    pub fn duplicate<T: Element>(&self, from: impl DeviceView<T>) -> Result<Buffer<T>> {
        let from = from.rows();
        self.check_handle(&from.span)?;
        let owner = self.allocate(from.shape.layout.len(), Tag::of::<T>())?;
        self.copy_rows(owner.span().into(), from, element_size::<T>()).map(|()| owner.into())
    }

    /// Copies on the device, between sides whose sizes agree as in [`write`](Self::write). Does not block.
    ///
    /// Two slices may overlap, and then go through a temporary buffer of their length, which blocks as
    /// [`alloc`](Self::alloc) and [`free`](Self::free) do. Views may interleave in one buffer, but for
    /// a view to share an element with the other side is an [`Error::Overlap`].
    pub fn copy<T: Element>(&self, to: impl DeviceView<T>, from: impl DeviceView<T>) -> Result<()> {
        self.copy_rows(to.rows(), from.rows(), element_size::<T>())
    }

    /// Copies a buffer of the session that `source` belongs to, on any device, into one of the same
    /// length in this session. Blocks until the data has arrived.
    pub fn copy_from_session<T: Element>(
        &self,
        to: impl AsHandle<T>,
        source: &Stream,
        from: impl AsHandle<T>,
    ) -> Result<()> {
        let (to, from) = (Handle::of(to), Handle::of(from));
        let (ours, theirs) = (self.engine().id(), source.engine().id());
        source.check_handle(&from.span)?;
        self.match_len(to, "the source", from.len())?;
        if ours == theirs {
            return self.copy(to, from).and_then(|()| self.synchronize());
        }
        self.for_work().and(source.for_work())?;
        if to.is_empty() || self.device().is_gpu() != source.device().is_gpu() {
            let bytes = source.download(from.span.typed::<u8>())?;
            return self.write(to.span.typed(), &bytes).and_then(|()| self.synchronize());
        }
        // Always in the same order, so that two copies in opposite directions can't deadlock.
        let (write, read) = (|| self.acquire(&to.span, true), || source.acquire(&from.span, false));
        let ((mut writing, target), (mut reading, origin)) = if ours < theirs {
            (write()?, read()?)
        } else {
            let reading = read()?;
            (write()?, reading)
        };
        reading.wait()?;
        let (to, from, bytes) = (target, origin, to.span.bytes);
        let copy = match source.device().ordinal.filter(|&gpu| Some(gpu) != self.device().ordinal) {
            Some(ordinal) => Op::CopyFromGpu { to, from, bytes, ordinal },
            None => Op::Copy { to, from, bytes },
        };
        // SAFETY: both ranges stay claimed until the copy has been waited for.
        unsafe { writing.queue(copy) }?;
        writing.drain()?;
        writing.end().and(reading.end())
    }

    /// Every copy to the device.
    ///
    /// # Safety
    /// The host's rows are readable, and no other thread writes them meanwhile.
    #[inline]
    pub(crate) unsafe fn write_rows<T: Element>(
        &self,
        to: DeviceRows,
        from: HostSide,
    ) -> Result<()> {
        let [device, host] =
            self.match_shapes(&to, from.shape, host_name(&from), size_of::<T>())?;
        let (span, up) = (&to.span, Direction::Up { pinned: true });
        let holding = Uploaded::Elements(T::TYPE.shape().holds());
        let rows = match from.memory {
            HostMemory::Pinned(region) if region.is_direct_for(self) => {
                let _one = T::HAS_PADDING.then(|| self.as_one_upload(span, &region)).transpose()?;
                self.run_copy([*span, region.span], PitchedCopy::new(device, host), up)?;
                self.clear_padding::<T>(span, device)?;
                // SAFETY: the caller's promise.
                return unsafe {
                    self.note_pinned_upload(
                        [span, &region.span],
                        [device, host],
                        region.start(),
                        holding,
                    )
                };
            }
            HostMemory::Pinned(region) => {
                Strided::pitched(self.wait_for_pinned(region, false)?, &host)
            }
            HostMemory::Pageable(start)
                if !T::HAS_PADDING && self.is_pinned_by_others(start, &host)? =>
            {
                let (mut claim, address) = self.acquire(span, true)?;
                let copy = PitchedCopy::new(device, host);
                // SAFETY: the caller's promise; the rows are claimed, and the copy is over on return,
                // even if the driver fails after taking some rows.
                unsafe { claim.queue(Op::copy(address, start as u64, &copy, up)) }
                    .and(claim.drain())?;
                return claim.end();
            }
            HostMemory::Pageable(start) => Strided::pitched(start, &host),
            #[cfg(feature = "ndarray")]
            HostMemory::Array(array) => array,
        };
        // SAFETY: the caller's promise, and the sizes agree.
        unsafe {
            self.upload_pageable(span, device, &Unpadded::<T>::new(&rows, device.len()), holding)
        }
    }

    fn as_one_upload(&self, to: &Span, from: &Region<'_>) -> Result<impl Sized> {
        self.as_one_call(|uses| uses.buffer(to, true).and(uses.buffer(&from.span, false)).map(drop))
    }

    /// Copies the source to the rows, and is done with the source on return.
    ///
    /// # Safety
    /// The source has as many bytes as the rows, which fill the span from end to end.
    pub(crate) unsafe fn upload_pageable(
        &self,
        to: &Span,
        rows: Pitched,
        source: &dyn Source,
        holding: Uploaded,
    ) -> Result<()> {
        // SAFETY: the caller's promise; the claim writes the span.
        unsafe {
            if let Some(recorder) = self.recorder() {
                return recorder.record_upload(to, rows, source, holding);
            }
            let found = self.find_addresses(source, rows.len(), holding)?;
            let write = |uses: &mut Uses<'_>| uses.buffer(to, true);
            self.journal(Writer::Data, |uses| write(uses).map(drop))?;
            let _one = found
                .as_ref()
                .map(|_| self.as_one_call(|uses| write(uses).map(drop)))
                .transpose()?;
            let is_seen = found.is_some() || holding == Uploaded::Noted;
            let (mut claim, address) = self.engine().acquire(self.in_engine(), |uses| {
                if is_seen { write(uses) } else { uses.overwrite(to) }
            })?;
            claim.block_like_memcpy();
            self.core().transfer.upload(&mut claim, &DeviceSide::new(address, rows), source)?;
            drop(claim);
            found.map_or(Ok(()), |found| self.engine().note_upload(to, rows.is_flat(), &found))
        }
    }

    /// Copies bytes that the library has made, and whose addresses it has noted, to all of the span.
    pub(crate) fn write_noted<T: Element>(&self, to: &Span, from: &[T]) -> Result<()> {
        assert_eq!(to.bytes, size_of_val(from));
        // SAFETY: both have that many bytes.
        unsafe {
            self.upload_pageable(to, Pitched::flat(to.bytes), &Bytes::of(from), Uploaded::Noted)
        }
    }

    /// Every copy to the host, of elements of `unit` bytes.
    ///
    /// # Safety
    /// The host's rows are writable, and no other thread uses them meanwhile.
    pub(crate) unsafe fn read_rows(
        &self,
        from: DeviceRows,
        to: HostSide,
        unit: usize,
    ) -> Result<()> {
        let [device, host] = self.match_shapes(&from, to.shape, host_name(&to), unit)?;
        let (span, copy) = (&from.span, || PitchedCopy::new(host, device));
        if self.engine().spills() && self.recorder().is_none() {
            self.engine().settle_before_download(self.in_engine(), span)?;
        }
        let (sink, pinned_start) = match to.memory {
            HostMemory::Pinned(region) if region.is_direct_for(self) => {
                return self.run_copy([region.span, *span], copy(), Direction::Down);
            }
            HostMemory::Pinned(region) => {
                (Strided::pitched(self.wait_for_pinned(region, true)?, &host), None)
            }
            HostMemory::Pageable(start) => (
                Strided::pitched(start, &host),
                self.is_pinned_by_others(start, &host)?.then_some(start),
            ),
            #[cfg(feature = "ndarray")]
            HostMemory::Array(array) => (array, None),
        };
        // Through another handle than a recording's own, the engine refuses only what a step would write.
        let stream = match self.route {
            Route::Recorded(_) => self.for_download()?,
            _ => self.in_engine(),
        };
        let (mut claim, address) =
            match self.engine().acquire(stream, |uses| uses.buffer(span, false)) {
                // A spilled buffer that can't come back can still be read.
                Err(full) if full.is_out_of_memory() => {
                    // SAFETY: the caller's promise; each stretch is readable while it is visited.
                    let mut drain = |stretch, from: *mut u8| unsafe {
                        drain_rows(device, stretch, from, &sink)
                    };
                    return self
                        .engine()
                        .visit_spilled(span, false, &mut drain)?
                        .then_some(())
                        .ok_or(full);
                }
                acquired => acquired?,
            };
        // SAFETY: the caller's promise; the claim reads the span, and the copy is over on return.
        unsafe {
            let Some(start) = pinned_start else {
                return self.core().transfer.download(
                    &mut claim,
                    &DeviceSide::new(address, device),
                    &sink,
                );
            };
            claim
                .queue(Op::copy(start as u64, address, &copy(), Direction::Down))
                .and(claim.drain())?;
        }
        claim.end()
    }

    /// Every copy on the device, of elements of `unit` bytes.
    pub(crate) fn copy_rows(&self, to: DeviceRows, from: DeviceRows, unit: usize) -> Result<()> {
        let [written, read] = match self.match_shapes(&to, from.shape, "the source", unit) {
            Ok(layouts) => layouts,
            Err(mismatch) => return self.check_handle(&from.span).and(Err(mismatch)),
        };
        let (spans, rows) = ([to.span, from.span], PitchedCopy::new(written, read));
        let [target, source] = self.engine().comparable(spans)?;
        if !target.overlaps(&source) || !overlaps(&rows, [target.offset, source.offset]) {
            return self.run_copy(spans, rows, Direction::Across);
        }
        if to.shape.is_view || from.shape.is_view {
            return Err(self.overlap([(&to.span, written), (&from.span, read)], unit)?);
        }
        // An empty copy checks both handles.
        self.run_copy(spans, PitchedCopy::flat(0), Direction::Across)?;
        if target.offset == source.offset {
            return Ok(());
        }
        // Allocating first lets a session that spills make room without a claim in its way.
        let between = self.allocate(to.span.bytes, Tag::BYTES)?;
        let _one = self.as_one_call(|uses| {
            uses.buffer(&between.span(), true).and(uses.copy(&to.span, &from.span, false)).map(drop)
        })?;
        self.run_copy([between.span(), from.span], rows, Direction::Across)?;
        self.run_copy([to.span, between.span()], rows, Direction::Across)
    }

    /// Waits until the host may use pinned memory that this stream can't copy directly, and returns its start.
    fn wait_for_pinned(&self, region: Region<'_>, write: bool) -> Result<*mut u8> {
        let remedy = "a recording can't keep it; use `Pinned` memory from this session";
        self.unrecorded(
            "recording a copy with pinned memory that is not the session's own",
            remedy,
        )?;
        region.settled::<u8>(write).map(<*mut [u8]>::cast)
    }

    /// Whether these are large rows, with gaps, that other code has pinned. `transfer` asks the same of
    /// memory without gaps.
    #[inline]
    fn is_pinned_by_others(&self, start: *const u8, rows: &Pitched) -> Result<bool> {
        if rows.len() < MIN_ASKED || rows.len() == rows.extent() || self.recorder().is_some() {
            return Ok(false);
        }
        self.driver().call(|backend| backend.is_pinned(start, rows.extent()))
    }

    /// The layouts of both sides, with one size. An error calls the second side `other`.
    #[inline(always)]
    fn match_shapes(
        &self,
        device: &DeviceRows,
        shape: SideLayout,
        other: &'static str,
        unit: usize,
    ) -> Result<[Pitched; 2]> {
        let bytes = device.span.bytes;
        if !device.shape.is_view && !shape.is_view && shape.layout.size[0] == bytes {
            return Ok([Pitched::flat(bytes); 2]);
        }
        self.match_unlike_shapes(device, shape, other, unit)
    }

    fn match_unlike_shapes(
        &self,
        device: &DeviceRows,
        shape: SideLayout,
        other: &'static str,
        unit: usize,
    ) -> Result<[Pitched; 2]> {
        let (ours, theirs) = (device.shape.layout, shape.layout);
        let in_elements = |[bytes, height, depth]: [usize; 3]| [bytes / unit, height, depth];
        match (device.shape.is_view, shape.is_view) {
            _ if ours.size == theirs.size => Ok([ours, theirs]),
            (true, true) => Err(Error::ShapeMismatch {
                what: self.buffer_name(&device.span)?,
                size: in_elements(ours.size),
                other_size: in_elements(theirs.size),
            }),
            (is_view, _) if ours.len() != theirs.len() => Err(Error::LengthMismatch {
                what: match is_view {
                    true => format!("the view of {}", self.buffer_name(&device.span)?),
                    false => self.name(&device.span)?,
                },
                len: ours.len() / unit,
                unit: "element",
                other,
                other_len: theirs.len() / unit,
            }),
            (false, _) => Ok([Pitched::packed(theirs.size), theirs]),
            (true, false) => Ok([ours, Pitched::packed(ours.size)]),
        }
    }

    #[inline]
    pub(crate) fn match_len<T: Element>(
        &self,
        buffer: Handle<T>,
        other: &'static str,
        other_len: usize,
    ) -> Result<()> {
        let shape = SideLayout::flat(other_len * size_of::<T>());
        self.match_shapes(&buffer.span.into(), shape, other, size_of::<T>()).map(drop)
    }

    #[cold]
    fn overlap(&self, sides: [(&Span, Pitched); 2], unit: usize) -> Result<Error> {
        // All of C's elements are bytes.
        let word = if unit == 1 { "byte" } else { "element" };
        let (span, Pitched { size: [bytes, height, depth], .. }) = sides[0];
        let [to, from] = sides.map(|(span, layout)| {
            let layout = Pitched { pitches: layout.pitches.map(|pitch| pitch / unit), ..layout };
            format!("{word} {} at {}", span.offset / unit, pitches(&layout))
        });
        let size = dimensions([bytes / unit, height, depth]);
        let views = format!("it moves {size} {word}s from {from} to {to}");
        Ok(Error::Overlap { what: self.buffer_name(span)?, views })
    }

    fn element<T: Element>(&self, buffer: Handle<T>, index: usize) -> Result<Handle<T>> {
        let (end, len) = (index.saturating_add(1), buffer.len());
        buffer.slice(index..=index).or_else(|_| {
            Err(Error::OutOfBounds { what: self.name(&buffer.span)?, start: index, end, len })
        })
    }
}

/// What an error calls the host's side.
#[inline]
fn host_name(side: &HostSide<'_>) -> &'static str {
    match side.memory {
        _ if side.shape.is_view => "the host's side",
        HostMemory::Pinned(_) => "the pinned memory",
        _ => "the host slice",
    }
}
