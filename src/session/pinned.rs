//! Typed views of page-locked host memory, which wait for the copies that use it.

use super::arg::{AsArg, Given};
use super::done::Done;
use super::stream::Stream;
use crate::driver::pages::Pinning;
use crate::engine::{Engine, Tag};
use crate::types::fork::Shared;
use crate::types::handle::{Span, element_size, resolve};
use crate::types::limits::byte_size;
use crate::{Arg, Argument, DeviceMemory, Element, Handle, Result};
use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;

/// Part of one pinned allocation.
#[derive(Clone, Copy)]
pub(crate) struct Region<'a> {
    pub engine: &'a Shared<Engine>,
    pub span: Span,
    /// The address of the whole allocation.
    base: usize,
    /// Whether the device can copy it by itself.
    is_direct: bool,
}

impl Region<'_> {
    pub fn start(&self) -> *mut u8 {
        (self.base + self.span.offset) as *mut u8
    }

    /// Whether this stream can queue a copy of it and return.
    #[inline]
    pub fn is_direct_for(&self, stream: &Stream) -> bool {
        self.is_direct && self.span.session == stream.engine().id()
    }

    pub fn part<T>(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = resolve(range, self.span.bytes / element_size::<T>(), "the pinned memory")?;
        Ok(Self {
            span: self.span.part(range.start * size_of::<T>()..range.end * size_of::<T>()),
            ..self
        })
    }

    /// Waits until the host may read the elements, or write them too.
    pub fn settled<T>(self, write: bool) -> Result<*mut [T]> {
        self.engine.wait_for_pinned(&self.span, write)?;
        let len = self.span.bytes / element_size::<T>();
        Ok(std::ptr::slice_from_raw_parts_mut(self.start().cast(), len))
    }
}

/// Page-locked host memory. Copies from and to it run at the link's full speed and return at once. It is also a
/// kernel's argument, which the kernel reads and writes in place, over the link.
///
/// Looking at it waits for just the copies and kernels that are in the way. Dropping it waits for nothing, and the
/// session uses the memory again after that work. It may outlive its session. After a fault it stays
/// readable: only the first look at a range whose download may not have finished fails.
///
/// ```
/// # let session = devsession::Session::new()?;
/// let mut host = session.pinned::<i32>(4)?;
/// host.as_mut_slice()?.copy_from_slice(&[1, 2, 0, 0]);
/// let data = session.upload(host.slice(..2)?)?;
/// session.download_into(&data, host.slice_mut(2..)?)?;
/// assert_eq!(host.as_slice()?, [1, 2, 1, 2]);
/// # devsession::Result::Ok(())
/// ```
pub struct Pinned<T> {
    engine: Shared<Engine>,
    span: Span,
    start: usize,
    /// `None` unless the memory is the caller's own.
    pinning: Option<Pinning>,
    element: PhantomData<T>,
}

/// A range of [`Pinned`] memory that can be read and uploaded.
#[derive(Clone, Copy)]
pub struct PinnedSlice<'a, T>(Region<'a>, PhantomData<&'a [T]>);

/// A range of pinned memory that can also be written and downloaded into.
pub struct PinnedSliceMut<'a, T>(Region<'a>, PhantomData<&'a mut [T]>);

impl<T> Pinned<T> {
    /// Takes over what the stream's engine has just allocated.
    pub(super) fn own(stream: &Stream, (span, start): (Span, *mut u8)) -> Self {
        Self {
            engine: stream.engine().clone(),
            span,
            start: start as usize,
            pinning: None,
            element: PhantomData,
        }
    }

    pub(crate) fn region(&self) -> Region<'_> {
        let is_direct = !matches!(self.pinning, Some(Pinning::Partly));
        Region { engine: &self.engine, span: self.span, base: self.start, is_direct }
    }

    /// Ends its copies, and then any pin of its own. A second call does nothing.
    fn release(&mut self) -> Result<()> {
        let freed = self.engine.free_pinned(&self.span);
        match self.pinning.take() {
            Some(Pinning::Ours { _pin }) => {
                freed.and_then(|()| self.engine.wait_for_running_kernels())
            }
            _ => freed,
        }
    }
}

#[cfg(feature = "capi")]
impl<T> Pinned<T> {
    /// Like `slice_mut`, for C, whose threads may each use a range of their own.
    ///
    /// # Safety
    /// No other thread reads or writes the range through a slice while this one is used.
    pub(crate) unsafe fn slice_mut_unchecked(
        &self,
        range: std::ops::Range<usize>,
    ) -> Result<PinnedSliceMut<'_, T>> {
        Ok(PinnedSliceMut(self.region().part::<T>(range)?, PhantomData))
    }
}

impl<'a, T> PinnedSlice<'a, T> {
    pub(crate) fn region(&self) -> Region<'a> {
        self.0
    }
}

impl<T> PinnedSliceMut<'_, T> {
    pub(crate) fn region(&self) -> Region<'_> {
        self.0
    }
}

macro_rules! readable {
    ($name:literal, $type:ty, $borrow:lifetime $(, $declared:lifetime)?) => {
        impl<$($declared,)? T: Element> $type {
            /// The number of elements.
            pub fn len(&self) -> usize {
                self.region().span.bytes / element_size::<T>()
            }

            /// Whether it has no elements.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// The elements. Blocks until the downloads into them are done.
            pub fn as_slice(&self) -> Result<&$borrow [T]> {
                // SAFETY: no download is left, and none can start while this is borrowed.
                self.region().settled(false).map(|values| unsafe { &*values })
            }

            /// Whether the copies from and to it are done, so that no look would block. Does not block.
            pub fn is_done(&self) -> Result<bool> {
                let region = self.region();
                region.engine.are_copies_done(&region.span)
            }

            /// The end of the copies from and to it that are queued now. Does not block.
            pub fn done(&self) -> Done {
                let Region { engine, span, .. } = self.region();
                Done::at(engine, engine.after_copies(&span))
            }

            /// A range, to upload or to read by itself. Does not block.
            pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<PinnedSlice<$borrow, T>> {
                Ok(PinnedSlice(self.region().part::<T>(range)?, PhantomData))
            }
        }

        impl<$($declared,)? T> fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({} bytes)", $name, self.region().span.bytes)
            }
        }
    };
}
readable!("Pinned", Pinned<T>, '_);
readable!("PinnedSlice", PinnedSlice<'a, T>, 'a, 'a);
readable!("PinnedSliceMut", PinnedSliceMut<'_, T>, '_);

macro_rules! writable {
    ($($type:ty),*) => {$(
        impl<T: Element> $type {
            /// The elements, to change. Blocks until the copies from and to them are done.
            pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
                // SAFETY: no copy is left, and none can start while this is borrowed.
                self.region().settled(true).map(|values| unsafe { &mut *values })
            }

            /// A range, to download into or to change by itself. Does not block.
            pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<PinnedSliceMut<'_, T>> {
                Ok(PinnedSliceMut(self.region().part::<T>(range)?, PhantomData))
            }
        }
    )*};
}
writable!(Pinned<T>, PinnedSliceMut<'_, T>);

macro_rules! arguments {
    ($($type:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<T: Element> Argument for $type {}
        impl<T: Element> AsArg for $type {
            fn arg(&self) -> Arg<'_> {
                let (Region { span, is_direct, .. }, of) = (self.region(), Handle::<T>::PARAMETER);
                Arg(if is_direct { Given::Memory { span, start: 0, of, read_only: false } } else { Given::PartlyPinned })
            }
        }
    )*};
}
arguments!(
    &Pinned<T>,
    &mut Pinned<T>,
    PinnedSlice<'_, T>,
    PinnedSliceMut<'_, T>,
    &mut PinnedSliceMut<'_, T>
);

impl<T> Drop for Pinned<T> {
    fn drop(&mut self) {
        let released = self.release();
        self.engine.driver().defer(released);
    }
}

impl Stream {
    /// Allocates `len` elements of pinned host memory whose bytes are all zero. Pinning is slow, so the
    /// session keeps what is dropped for reuse. If nothing that it kept fits, it blocks while it pins
    /// more, and for all streams if idle pinned memory must go back first.
    pub fn pinned<T: Element>(&self, len: usize) -> Result<Pinned<T>> {
        let bytes = byte_size(len, element_size::<T>())?;
        let crew = self.core().transfer.crew();
        Ok(Pinned::own(self, self.engine().allocate_pinned(bytes, Tag::of::<T>(), crew)?))
    }

    /// Pins the caller's own memory while `work` runs, then blocks until its copies are done. On a
    /// GPU, unpinning also waits for every kernel that is running.
    ///
    /// Memory that other code has pinned is used as it is, and stays pinned. If that holds for only some of
    /// its pages, its copies block as a slice's do.
    ///
    /// ```
    /// # let session = devsession::Session::new()?;
    /// let (data, mut host) = (session.upload(&[7u8; 100])?, vec![0; 100]);
    /// session.pin(&mut host, |pinned| session.download_into(&data, pinned))??;
    /// assert_eq!(host, [7; 100]);
    /// # devsession::Result::Ok(())
    /// ```
    pub fn pin<T: Element, R>(
        &self,
        host: &mut [T],
        work: impl FnOnce(PinnedSliceMut<'_, T>) -> R,
    ) -> Result<R> {
        // SAFETY: the slice is borrowed until after `owner` is dropped, on a panic too.
        let mut owner = unsafe { self.pin_raw(host) }?;
        let result = work(PinnedSliceMut(owner.region(), PhantomData));
        owner.release().map(|()| result)
    }

    /// Like `pin`, until the result is dropped.
    ///
    /// # Safety
    /// The memory stays valid until then, and is touched only as the result's own slices could be.
    pub(crate) unsafe fn pin_raw<T: Element>(&self, host: *mut [T]) -> Result<Pinned<T>> {
        let (engine, start, bytes) =
            (self.engine().clone(), host.cast::<u8>(), host.len() * size_of::<T>());
        // SAFETY: the caller's promise, and `release` waits for the copies before it drops the pin.
        let pinning = Some(unsafe { Pinning::of(engine.driver(), start, bytes) }?);
        let span = engine.register_pinned(start, bytes, Tag::of::<T>())?;
        Ok(Pinned { engine, span, start: start as usize, pinning, element: PhantomData })
    }
}
