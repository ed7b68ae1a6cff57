//! The copies between views.
//!
//! Each one uses the whole range from a view's first byte to its last, and touches only the rows.

use super::pinned::Region;
use super::stream::Stream;
use super::view::pitches;
use super::view_sides::{
    DeviceRef, DeviceView, HostMemory, HostRef, Shape, ViewDestination, ViewSource,
};
use crate::backend::{Direction, Op};
use crate::engine::command;
use crate::host::pages;
use crate::host::strided::Strided;
use crate::transfer::strided::{DeviceRows, drain_rows};
use crate::types::buffer::{Span, element_size};
use crate::types::error::dimensions;
use crate::types::overlap::overlaps;
use crate::types::pitched::{Pitched, PitchedCopy};
use crate::{Buffer, Element, Error, Result};

/// A smaller copy is staged without asking the driver whether other code has pinned its memory.
const MIN_ASKED: usize = 256 << 10;

impl Stream {
    /// Copies a view of host memory to a new buffer, with its rows packed. It blocks as
    /// [`write_view`](Self::write_view) does.
    #[track_caller]
    pub fn upload_view<T: Element>(&self, from: impl ViewSource<T>) -> Result<Buffer<T>> {
        let buffer = self.alloc(from.rows()?.shape.layout.len() / element_size::<T>())?;
        self.or_free(buffer, || self.write_view(buffer, from))
    }

    /// Like `cudaMemcpy2D` and `cudaMemcpy3D` to the device. Two views must have the same size, and a
    /// side that is no view as many elements as the other. It returns when it is done with pageable
    /// memory, and at once for [`Pinned`](crate::Pinned) memory.
    pub fn write_view<T: Element>(
        &self,
        to: impl DeviceView<T>,
        from: impl ViewSource<T>,
    ) -> Result<()> {
        // SAFETY: the rows are borrowed from `from`.
        unsafe { self.write_from(to, from.rows()?) }
    }

    /// Copies a view to a new `Vec`, with its rows packed. Blocks until the data has arrived.
    pub fn download_view<T: Element>(&self, from: impl DeviceView<T>) -> Result<Vec<T>> {
        let bytes = from.device().shape.layout.len();
        let len = bytes / element_size::<T>();
        let mut values = pages::reserve::<T>(len)?;
        // SAFETY: the `Vec` has room for the rows, whose bytes are elements whatever they are.
        unsafe {
            self.download_to(from, HostRef::plain(values.as_mut_ptr().cast(), bytes))?;
            values.set_len(len);
        }
        Ok(values)
    }

    /// The reverse of [`write_view`](Self::write_view). It blocks until pageable memory is filled, and
    /// returns at once for [`Pinned`](crate::Pinned) memory.
    pub fn download_view_into<T: Element>(
        &self,
        from: impl DeviceView<T>,
        mut to: impl ViewDestination<T>,
    ) -> Result<()> {
        // SAFETY: the rows are borrowed exclusively from `to`, and elements accept any bits.
        unsafe { self.download_to(from, to.rows_mut()?) }
    }

    /// Copies between views of buffers, whose sizes agree as in [`write_view`](Self::write_view). They
    /// may interleave in one buffer, but to share an element is an [`Error::Overlap`]. Does not block.
    pub fn copy_view<T: Element>(
        &self,
        to: impl DeviceView<T>,
        from: impl DeviceView<T>,
    ) -> Result<()> {
        let (to, from) = (to.device(), from.device());
        let [written, read] = self
            .match_shapes::<T>(&to, from.shape, "the source")
            .or_else(|mismatch| self.name(&from.span).and(Err(mismatch)))?;
        let (to, from, copy) = (&to.span, &from.span, &PitchedCopy::new(written, read));
        let [target, source] = self.engine().comparable([*to, *from])?;
        if target.overlaps(&source) && overlaps(copy, [target.offset, source.offset]) {
            return self.refuse_overlap([(to, written), (from, read)], size_of::<T>());
        }
        if let Some(log) = &self.log {
            return log.copy_across(to, from, *copy);
        }
        // SAFETY: it touches rows inside the two uses, and no byte is on both sides.
        unsafe {
            self.engine().submit(
                self.place()?,
                &mut command(|uses| {
                    let (target, origin) = match copy.to.is_flat() {
                        true => uses.copy(to, from),
                        false => uses.strided_copy(to, from),
                    }?;
                    Ok((to.bytes > 0).then(|| Op::copy(target, origin, copy, Direction::Across)))
                }),
            )
        }
    }

    /// # Safety
    /// The host's rows are readable, and no other thread writes them meanwhile.
    pub(crate) unsafe fn write_from<T>(&self, to: impl DeviceView<T>, from: HostRef) -> Result<()> {
        let to = to.device();
        let [device, host] = self.match_shapes::<T>(&to, from.shape, "the host's side")?;
        let (span, copy) = (&to.span, &PitchedCopy::new(device, host));
        let start = match from.memory {
            HostMemory::Pinned(region) if region.engine.id() == self.engine().id() => {
                return self.copy_pinned_rows(span, &region, copy, true);
            }
            HostMemory::Pinned(region) => {
                self.refuse_recording_foreign_pinned()?;
                region.settled::<u8>(false)?.cast()
            }
            HostMemory::Pageable(start) => start,
            #[cfg(feature = "ndarray")]
            // SAFETY: the caller's promise, and the sizes agree.
            HostMemory::Array(array) => return unsafe { self.stage_up(span, device, &array) },
        };
        if self.log.is_some() || !self.is_pinned_by_others(start, &host)? {
            // SAFETY: the caller's promise, and the sizes agree.
            return unsafe { self.stage_up(span, device, &Strided::pitched(start, &host)) };
        }
        let (mut claim, to) =
            self.engine().acquire(self.place()?, |uses| uses.buffer(span, true))?;
        let op = Op::copy(to, start as u64, copy, Direction::Up { pinned: true });
        // The driver may have taken some rows before it fails.
        // SAFETY: the caller's promise; the rows are claimed, and the copy is over on return.
        unsafe { claim.queue(op) }.and(claim.drain())?;
        claim.end()
    }

    /// # Safety
    /// The source has as many bytes as the rows, which fill the span from end to end.
    unsafe fn stage_up(&self, span: &Span, layout: Pitched, source: &Strided) -> Result<()> {
        if let Some(log) = &self.log {
            // SAFETY: the caller's promise.
            return unsafe { self.record_upload(log, span, layout, source) };
        }
        let (mut claim, to) =
            self.engine().acquire(self.place()?, |uses| uses.buffer(span, true))?;
        // SAFETY: the caller's promise; the claim writes the span.
        unsafe { self.core().transfer.upload(&mut claim, &DeviceRows::new(to, layout), source) }
    }

    /// # Safety
    /// The host's rows are writable, and no other thread uses them meanwhile.
    pub(crate) unsafe fn download_to<T>(
        &self,
        from: impl DeviceView<T>,
        to: HostRef,
    ) -> Result<()> {
        let from = from.device();
        let [device, host] = self.match_shapes::<T>(&from, to.shape, "the host's side")?;
        let (span, copy) = (&from.span, &PitchedCopy::new(host, device));
        let start = match to.memory {
            HostMemory::Pinned(region) if region.engine.id() == self.engine().id() => {
                return self.copy_pinned_rows(span, &region, copy, false);
            }
            HostMemory::Pinned(region) => {
                self.refuse_recording_foreign_pinned()?;
                region.settled::<u8>(true)?.cast()
            }
            HostMemory::Pageable(start) => start,
            #[cfg(feature = "ndarray")]
            // SAFETY: the caller's promise, and the sizes agree.
            HostMemory::Array(array) => return unsafe { self.fetch(span, device, &array, None) },
        };
        let direct = self.is_pinned_by_others(start, &host)?.then_some((start, copy));
        // SAFETY: the caller's promise, and the sizes agree.
        unsafe { self.fetch(span, device, &Strided::pitched(start, &host), direct) }
    }

    /// `direct` is the sink's start and the whole copy, if the device can make that by itself.
    ///
    /// # Safety
    /// The sink is writable for as many bytes as the rows, which fill the span from end to end.
    unsafe fn fetch(
        &self,
        span: &Span,
        layout: Pitched,
        sink: &Strided,
        direct: Option<(*mut u8, &PitchedCopy)>,
    ) -> Result<()> {
        self.refuse_recording_a_download()?;
        let engine = self.engine();
        let (mut claim, from) = match engine.acquire(self.place()?, |uses| uses.buffer(span, false))
        {
            Err(full @ (Error::OutOfMemory { .. } | Error::OutOfHostMemory { .. })) => {
                // SAFETY: the caller's promise; each stretch is readable while it is visited.
                let mut drain =
                    |stretch, from: *mut u8| unsafe { drain_rows(layout, stretch, from, sink) };
                return engine.visit_spilled(span, false, &mut drain)?.then_some(()).ok_or(full);
            }
            acquired => acquired?,
        };
        // SAFETY: the caller's promise; the claim reads the span, and the copy is over on return.
        unsafe {
            let Some((to, copy)) = direct else {
                let device = DeviceRows::new(from, layout);
                return self.core().transfer.download(&mut claim, &device, sink);
            };
            claim.queue(Op::copy(to as u64, from, copy, Direction::Down)).and(claim.drain())?;
        }
        claim.end()
    }

    /// Whether these are large rows, with gaps, that the device can reach by itself. The staged routes
    /// ask that of memory without gaps.
    fn is_pinned_by_others(&self, start: *const u8, rows: &Pitched) -> Result<bool> {
        if rows.len() < MIN_ASKED || rows.len() == rows.extent() {
            return Ok(false);
        }
        self.driver().call(|backend| backend.is_pinned(start, rows.extent()))
    }

    /// Queues a copy between rows that fill the span and this session's pinned region from end to end.
    fn copy_pinned_rows(
        &self,
        span: &Span,
        host: &Region<'_>,
        copy: &PitchedCopy,
        upload: bool,
    ) -> Result<()> {
        if let Some(log) = &self.log {
            return Self::record_pinned_copy(log, span, host, *copy, upload);
        }
        let start = host.start() as u64;
        // SAFETY: it touches rows inside the two uses, and the host can touch or reuse the pinned
        // range only after waiting for its use.
        unsafe {
            self.engine().submit(
                self.place()?,
                &mut command(|uses| {
                    let address = uses.buffer(span, upload)?;
                    uses.pinned(host.key, host.range(), !upload);
                    Ok((span.bytes > 0).then(|| match upload {
                        true => Op::copy(address, start, copy, Direction::Up { pinned: true }),
                        false => Op::copy(start, address, copy, Direction::Down),
                    }))
                }),
            )
        }
    }

    /// The layouts of both sides, with one size.
    #[inline]
    fn match_shapes<T>(
        &self,
        device: &DeviceRef,
        shape: Shape,
        other: &'static str,
    ) -> Result<[Pitched; 2]> {
        let (ours, theirs) = (device.shape.layout, shape.layout);
        let in_elements =
            |[bytes, height, depth]: [usize; 3]| [bytes / element_size::<T>(), height, depth];
        match (device.shape.is_plain, shape.is_plain) {
            _ if ours.size == theirs.size => Ok([ours, theirs]),
            (false, false) => Err(Error::ShapeMismatch {
                what: self.buffer_name(&device.span)?,
                size: in_elements(ours.size),
                other_size: in_elements(theirs.size),
            }),
            (is_plain, _) if ours.len() != theirs.len() => Err(Error::LengthMismatch {
                what: match is_plain {
                    true => self.name(&device.span)?,
                    false => format!("the view of {}", self.buffer_name(&device.span)?),
                },
                len: ours.len() / size_of::<T>(),
                unit: "element",
                other,
                other_len: theirs.len() / size_of::<T>(),
            }),
            (true, _) => Ok([Pitched::packed(theirs.size), theirs]),
            (false, true) => Ok([ours, Pitched::packed(ours.size)]),
        }
    }

    #[cold]
    fn refuse_overlap(&self, sides: [(&Span, Pitched); 2], element: usize) -> Result<()> {
        let (span, Pitched { size: [bytes, height, depth], .. }) = sides[0];
        let [to, from] = sides.map(|(span, layout)| {
            let layout = Pitched { pitches: layout.pitches.map(|pitch| pitch / element), ..layout };
            format!("{} {} at {}", unit(element), span.offset / element, pitches(&layout))
        });
        let size = dimensions([bytes / element, height, depth]);
        let views = format!("it moves {size} {}s from {from} to {to}", unit(element));
        Err(Error::Overlap { what: self.buffer_name(span)?, views })
    }

    fn buffer_name(&self, span: &Span) -> Result<String> {
        self.engine().inspect(span, |entry, _| entry.name())
    }
}

/// What a length of elements of this size counts. All of C's are bytes.
fn unit(size: usize) -> &'static str {
    if size == 1 { "byte" } else { "element" }
}
