//! The typed copies.

use super::Stream;
use super::host_data::{Host, HostDestination, HostSource};
use super::order::Uses;
use crate::backend::Op;
use crate::host::bytes::{Bytes, zeroed};
use crate::host::pages;
use crate::tracking::registry::Tag;
use crate::types::buffer::Span;
use crate::{Buffer, Element, Error, Result};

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
    pub fn write<T: Element>(&self, to: Buffer<T>, from: impl HostSource<T>) -> Result<()> {
        let values = match from.source() {
            Host::Pinned(region) if region.core.id == self.core().id => {
                self.match_len(to, "the pinned memory", region.bytes / size_of::<T>())?;
                return self.copy_pinned(&to.span, &region, true);
            }
            // SAFETY: no download into it is left, and `from` keeps another from starting.
            Host::Pinned(region) => unsafe { &*region.settled::<T>(false)? },
            Host::Pageable(values) => values,
        };
        self.match_len(to, "the host slice", values.len())?;
        self.upload_pageable(&to.span, &[(0, Bytes::of(values))])
    }

    /// Copies a buffer to a new `Vec`. Blocks until the data has arrived.
    pub fn download<T: Element>(&self, from: Buffer<T>) -> Result<Vec<T>> {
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
        from: Buffer<T>,
        mut to: impl HostDestination<T>,
    ) -> Result<()> {
        let values = match to.destination() {
            Host::Pinned(region) if region.core.id == self.core().id => {
                self.match_len(from, "the pinned memory", region.bytes / size_of::<T>())?;
                return self.copy_pinned(&from.span, &region, false);
            }
            // SAFETY: no copy is left, and `to` is borrowed exclusively.
            Host::Pinned(region) => unsafe { &mut *region.settled::<T>(true)? },
            Host::Pageable(values) => values,
        };
        self.match_len(from, "the host slice", values.len())?;
        // SAFETY: the sizes are equal, and elements accept any bits.
        unsafe { self.download_pageable(&from.span, values.as_mut_ptr().cast()) }
    }

    /// Reads one element. Blocks until it has arrived.
    pub fn get<T: Element>(&self, buffer: Buffer<T>, index: usize) -> Result<T> {
        let mut value = [zeroed::<T>()];
        self.download_into(self.element(buffer, index)?, &mut value)?;
        Ok(value[0])
    }

    /// Writes one element. Does not wait for the device.
    pub fn set<T: Element>(&self, buffer: Buffer<T>, index: usize, value: T) -> Result<()> {
        self.write(self.element(buffer, index)?, &[value])
    }

    /// Copies between buffers of the same length, which may overlap. Does not block.
    pub fn copy<T: Element>(&self, to: Buffer<T>, from: Buffer<T>) -> Result<()> {
        self.match_len(to, "the source", from.len())
            .or_else(|mismatch| self.name(&from.span).and(Err(mismatch)))?;
        self.copy_spans(&to.span, &from.span)
    }

    /// Copies a buffer of the session that `source` belongs to, on any device, into one of the same
    /// length in this session. Blocks until the data has arrived.
    pub fn copy_from_session<T: Element>(
        &self,
        to: Buffer<T>,
        source: &Stream,
        from: Buffer<T>,
    ) -> Result<()> {
        let (ours, theirs) = (self.core(), source.core());
        source.name(&from.span)?;
        self.match_len(to, "the source", from.len())?;
        if ours.id == theirs.id {
            return self.copy(to, from).and_then(|()| self.synchronize());
        }
        if to.is_empty() || self.device().is_gpu() != source.device().is_gpu() {
            return self.write(to, &source.download(from)?).and_then(|()| self.synchronize());
        }
        // Always in the same order, so that two copies in opposite directions can't deadlock.
        let (writing, reading) = if ours.id < theirs.id {
            (self.claim(&to.span, true)?, source.claim(&from.span, false)?)
        } else {
            let reading = source.claim(&from.span, false)?;
            (self.claim(&to.span, true)?, reading)
        };
        reading.wait()?;
        let op = Op::Copy { to: writing.address, from: reading.address, bytes: to.span.bytes };
        // SAFETY: both ranges stay claimed until the copy has been waited for.
        unsafe { ours.driver.enqueue(self.queue().raw, op) }?;
        ours.driver.drain(self.queue())?;
        writing.finished().and(reading.finished())
    }

    /// Both have the same size.
    pub(super) fn copy_spans(&self, to: &Span, from: &Span) -> Result<()> {
        let mut state = self.core().lock()?;
        let mut uses = Uses::new();
        self.core().admit_all(&mut state, &mut uses, |state, uses| {
            uses.extend([state.using(to, true)?, state.using(from, false)?]);
            Ok(())
        })?;
        let (target, source, bytes) = (state.address(&uses[0]), state.address(&uses[1]), to.bytes);
        if bytes == 0 || target == source {
            return Ok(());
        }
        if target.abs_diff(source) >= bytes as u64 {
            // SAFETY: it touches the two ranges, which are apart.
            return unsafe {
                state.run(self.index(), &uses, Op::Copy { to: target, from: source, bytes })
            }
            .map(drop);
        }
        drop(state);
        self.scope(|stream| {
            let between = stream.allocate(bytes, Tag::BYTES)?;
            stream.copy_spans(&between, from)?;
            stream.copy_spans(to, &between)
        })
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
            other,
            other_len,
        })
    }

    /// How an error refers to a handle, if it is a good one.
    fn name(&self, span: &Span) -> Result<String> {
        self.annotate(span, |entry| match span.bytes == entry.bytes {
            true => entry.name(),
            false => format!("a slice of {}", entry.name()),
        })
    }
}
