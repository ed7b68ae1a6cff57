//! The typed copies.

use super::host_data::{Host, HostDestination, HostSource};
use super::pinned::Region;
use super::stream::Stream;
use crate::backend::Op;
use crate::engine::{Turn, command};
use crate::host::bytes::{Bytes, zeroed};
use crate::host::pages;
use crate::tracking::registry::Tag;
use crate::transfer::sides::{Flat, Landing, Source};
use crate::types::buffer::Span;
use crate::types::pitched::{Pitched, PitchedCopy};
use crate::{AsHandle, Buffer, Element, Error, Result};

impl Stream {
    /// Copies host memory to a new buffer. It blocks as [`write`](Self::write) does.
    #[track_caller]
    pub fn upload<T: Element>(&self, from: impl HostSource<T>) -> Result<Buffer<T>> {
        let len = match from.source() {
            Host::Pageable(values) => values.len(),
            Host::Pinned(region) => region.bytes / size_of::<T>(),
        };
        let buffer = self.alloc(len)?;
        self.or_free(buffer, || self.write(buffer, from))
    }

    /// Copies host memory into a buffer of the same length. It returns when it is done with a
    /// slice, and at once for [`Pinned`](crate::Pinned) memory.
    pub fn write<T: Element>(
        &self,
        to: impl AsHandle<Buffer<T>>,
        from: impl HostSource<T>,
    ) -> Result<()> {
        let to = to.handle();
        let values = match from.source() {
            Host::Pinned(region) if region.engine.id() == self.engine().id() => {
                self.match_len(to, "the pinned memory", region.bytes / size_of::<T>())?;
                return self.copy_pinned(&to.span, &region, true);
            }
            // SAFETY: no download into it is left, and `from` keeps another from starting.
            Host::Pinned(region) => unsafe {
                self.refuse_recording_foreign_pinned()?;
                &*region.settled::<T>(false)?
            },
            Host::Pageable(values) => values,
        };
        self.match_len(to, "the host slice", values.len())?;
        // SAFETY: the sizes are equal.
        unsafe { self.upload_pageable(&to.span, &Bytes::of(values)) }
    }

    /// Copies a buffer to a new `Vec`. Blocks until the data has arrived.
    pub fn download<T: Element>(&self, from: impl AsHandle<Buffer<T>>) -> Result<Vec<T>> {
        let from = from.handle();
        let mut values = pages::reserve::<T>(from.len())?;
        // SAFETY: the `Vec` has room for the buffer, whose bytes are elements whatever they are.
        unsafe {
            self.download_pageable(&from.span, values.as_mut_ptr().cast())?;
            values.set_len(from.len());
        }
        Ok(values)
    }

    /// Copies a buffer into host memory of the same length. It blocks until a slice is filled, and
    /// returns at once for [`Pinned`](crate::Pinned) memory.
    pub fn download_into<T: Element>(
        &self,
        from: impl AsHandle<Buffer<T>>,
        mut to: impl HostDestination<T>,
    ) -> Result<()> {
        let from = from.handle();
        let values = match to.destination() {
            Host::Pinned(region) if region.engine.id() == self.engine().id() => {
                self.match_len(from, "the pinned memory", region.bytes / size_of::<T>())?;
                return self.copy_pinned(&from.span, &region, false);
            }
            // SAFETY: no copy is left, and `to` is borrowed exclusively.
            Host::Pinned(region) => unsafe {
                self.refuse_recording_foreign_pinned()?;
                &mut *region.settled::<T>(true)?
            },
            Host::Pageable(values) => values,
        };
        self.match_len(from, "the host slice", values.len())?;
        // SAFETY: the sizes are equal, and elements accept any bits.
        unsafe { self.download_pageable(&from.span, values.as_mut_ptr().cast()) }
    }

    /// Reads one element. Blocks until it has arrived.
    pub fn get<T: Element>(&self, buffer: impl AsHandle<Buffer<T>>, index: usize) -> Result<T> {
        let mut value = [zeroed::<T>()];
        self.download_into(self.element(buffer.handle(), index)?, &mut value)?;
        Ok(value[0])
    }

    /// Writes one element. It blocks as [`write`](Self::write) does, so not for one of up to 32 KiB.
    pub fn set<T: Element>(
        &self,
        buffer: impl AsHandle<Buffer<T>>,
        index: usize,
        value: T,
    ) -> Result<()> {
        self.write(self.element(buffer.handle(), index)?, &[value])
    }

    /// Copies between buffers of the same length, which may overlap: they then go through a temporary
    /// buffer of that length. Does not block.
    pub fn copy<T: Element>(
        &self,
        to: impl AsHandle<Buffer<T>>,
        from: impl AsHandle<Buffer<T>>,
    ) -> Result<()> {
        let (to, from) = (to.handle(), from.handle());
        self.match_len(to, "the source", from.len())
            .or_else(|mismatch| self.name(&from.span).and(Err(mismatch)))?;
        self.copy_spans(&to.span, &from.span)
    }

    /// Copies a buffer of the session that `source` belongs to, on any device, into one of the same
    /// length in this session. Blocks until the data has arrived.
    pub fn copy_from_session<T: Element>(
        &self,
        to: impl AsHandle<Buffer<T>>,
        source: &Stream,
        from: impl AsHandle<Buffer<T>>,
    ) -> Result<()> {
        let (to, from) = (to.handle(), from.handle());
        let (ours, theirs) = (self.engine(), source.engine());
        source.name(&from.span)?;
        self.match_len(to, "the source", from.len())?;
        if ours.id() == theirs.id() {
            return self.copy(to, from).and_then(|()| self.synchronize());
        }
        let (place, their_place) = (self.place()?, source.place()?);
        if to.is_empty() || self.device().is_gpu() != source.device().is_gpu() {
            return self.write(to, &source.download(from)?).and_then(|()| self.synchronize());
        }
        // Always in the same order, so that two copies in opposite directions can't deadlock.
        let write = || ours.acquire(place, |uses| uses.buffer(&to.span, true));
        let read = || theirs.acquire(their_place, |uses| uses.buffer(&from.span, false));
        let ((mut writing, target), (mut reading, origin)) = if ours.id() < theirs.id() {
            (write()?, read()?)
        } else {
            let reading = read()?;
            (write()?, reading)
        };
        reading.wait()?;
        // SAFETY: both ranges stay claimed until the copy has been waited for.
        unsafe { writing.queue(Op::Copy { to: target, from: origin, bytes: to.span.bytes }) }?;
        writing.drain()?;
        writing.end().and(reading.end())
    }

    /// Copies the source to the span. It is done with the source on return.
    ///
    /// # Safety
    /// The source is valid for the span's size.
    pub(crate) unsafe fn upload_pageable(&self, span: &Span, source: &dyn Source) -> Result<()> {
        if let Some(log) = &self.log {
            // SAFETY: the caller's promise.
            return unsafe { self.record_upload(log, span, Pitched::flat(span.bytes), source) };
        }
        let (mut claim, address) =
            self.engine().acquire(self.place()?, |uses| uses.buffer(span, true))?;
        let device = Flat { address, bytes: span.bytes };
        // SAFETY: the caller's promise; the claim writes the span.
        unsafe { self.core().transfer.upload(&mut claim, &device, source) }
    }

    /// Copies the span to `to`, and blocks until it has arrived.
    ///
    /// # Safety
    /// `to` is writable for the span's size.
    pub(super) unsafe fn download_pageable(&self, span: &Span, to: *mut u8) -> Result<()> {
        self.refuse_recording_a_download()?;
        let (mut claim, address) = match self
            .engine()
            .acquire(self.place()?, |uses| uses.buffer(span, false))
        {
            Err(full @ (Error::OutOfMemory { .. } | Error::OutOfHostMemory { .. })) => {
                // SAFETY: the caller's promise.
                return unsafe { self.engine().read_spilled(span, to) }?.then_some(()).ok_or(full);
            }
            acquired => acquired?,
        };
        let device = Flat { address, bytes: span.bytes };
        // SAFETY: the caller's promise; the claim reads the span.
        unsafe { self.core().transfer.download(&mut claim, &device, &Landing(to)) }
    }

    /// Queues a copy between the span and this session's pinned memory of the same size.
    fn copy_pinned(&self, span: &Span, host: &Region<'_>, upload: bool) -> Result<()> {
        let (start, bytes) = (host.start(), span.bytes);
        if let Some(log) = &self.log {
            return Self::record_pinned_copy(log, span, host, PitchedCopy::flat(bytes), upload);
        }
        // SAFETY: it touches the two uses, and the host can touch or reuse the pinned range only
        // after waiting for its use.
        unsafe {
            self.engine().submit(
                self.place()?,
                &mut command(|uses| {
                    let address = uses.buffer(span, upload)?;
                    uses.pinned(host.key, host.range(), !upload);
                    let op = match upload {
                        true => Op::Upload { to: address, from: start, bytes, pinned: true },
                        false => Op::Download { to: start, from: address, bytes },
                    };
                    Ok((bytes > 0).then_some(op))
                }),
            )
        }
    }

    /// Both have the same size.
    pub(super) fn copy_spans(&self, to: &Span, from: &Span) -> Result<()> {
        let [written, read] = self.engine().comparable([*to, *from])?;
        let (bytes, apart) = (to.bytes, !written.overlaps(&read));
        match &self.log {
            Some(log) => {
                log.copy_across(to, from, PitchedCopy::flat(if apart { bytes } else { 0 }))
            }
            // SAFETY: it touches the two uses, and only if they are apart.
            None => unsafe {
                self.engine().submit(
                    self.place()?,
                    &mut command(|uses| {
                        let (to, from) = uses.copy(to, from)?;
                        Ok((apart && bytes > 0).then_some(Op::Copy { to, from, bytes }))
                    }),
                )
            },
        }?;
        if apart || written.offset == read.offset {
            return Ok(());
        }
        let _turn = self.engine().keep(|uses| uses.copy(to, from).map(drop))?;
        self.scope(|stream| {
            let between = stream.allocate(bytes, Tag::BYTES)?;
            stream.copy_spans(&between, from)?;
            stream.copy_spans(to, &between)
        })
    }

    /// Keeps other threads from writing the span until the result is dropped, so that several reads
    /// of it agree. Meanwhile the caller uses no other buffer but ones that it makes.
    pub(crate) fn keep_unchanged(&self, span: &Span) -> Result<Turn<'_>> {
        self.engine().keep(|uses| uses.buffer(span, false).map(drop))
    }

    fn element<T: Element>(&self, buffer: Buffer<T>, index: usize) -> Result<Buffer<T>> {
        let (end, len) = (index.saturating_add(1), buffer.len());
        buffer.slice(index..=index).or_else(|_| {
            Err(Error::OutOfBounds { what: self.name(&buffer.span)?, start: index, end, len })
        })
    }

    #[inline]
    pub(crate) fn match_len<T: Element>(
        &self,
        buffer: Buffer<T>,
        other: &'static str,
        other_len: usize,
    ) -> Result<()> {
        if buffer.len() == other_len {
            return Ok(());
        }
        Err(Error::LengthMismatch {
            what: self.name(&buffer.span)?,
            len: buffer.len(),
            unit: "element",
            other,
            other_len,
        })
    }

    /// How an error refers to a handle, if it is a good one.
    pub(super) fn name(&self, span: &Span) -> Result<String> {
        self.engine().inspect(span, |entry, _| match span.bytes == entry.bytes {
            true => entry.name(),
            false => format!("a slice of {}", entry.name()),
        })
    }
}
