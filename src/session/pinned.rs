//! Typed views of page-locked host memory, which wait for the copies that use it.

use super::done::Done;
use super::stream::Stream;
use crate::driver::pages::pin;
use crate::engine::Engine;
use crate::host::memcpy;
use crate::tracking::access::{Access, Key};
use crate::types::buffer::{element_size, resolve};
use crate::types::fork::Shared;
use crate::types::limits::byte_size;
use crate::{Element, Result};
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

/// Part of one pinned allocation.
#[derive(Clone, Copy)]
pub struct Region<'a> {
    pub(super) engine: &'a Shared<Engine>,
    pub(super) key: Key,
    pub(super) entry: &'a Arc<PinnedEntry>,
    /// The address of the whole allocation.
    base: usize,
    offset: usize,
    pub(super) bytes: usize,
}

impl<'a> Region<'a> {
    pub(super) fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.bytes
    }

    fn access(&self, write: bool) -> Access {
        Access { range: self.range(), write }
    }

    pub(super) fn start(&self) -> *mut u8 {
        (self.base + self.offset) as *mut u8
    }

    pub(super) fn part<T>(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = resolve(range, self.bytes / element_size::<T>(), "the pinned memory")?;
        let offset = self.offset + range.start * size_of::<T>();
        Ok(Self { offset, bytes: range.len() * size_of::<T>(), ..self })
    }

    /// Waits until the host may read the elements, or write them too.
    pub(super) fn settled<T>(self, write: bool) -> Result<*mut [T]> {
        self.engine.settle(self.key, &self.access(write))?;
        Ok(std::ptr::slice_from_raw_parts_mut(
            self.start().cast(),
            self.bytes / element_size::<T>(),
        ))
    }
}

/// Page-locked host memory. Copies from and to it run at the link's full speed and return at once.
///
/// Looking at it waits for just the copies that are in the way, and so does dropping it, unless
/// a [`Recording`](crate::Recording) keeps it. It may outlive its session. After a fault it stays readable: only the first look at a range whose
/// download may not have finished fails.
///
/// ```
/// # let session = devsession::Session::new()?;
/// let mut host = session.pinned::<i32>(4)?;
/// host.as_mut_slice()?.copy_from_slice(&[1, 2, 0, 0]);
/// let data = session.upload(host.slice(..2)?)?;
/// session.download_into(data, host.slice_mut(2..)?)?;
/// assert_eq!(host.as_slice()?, [1, 2, 1, 2]);
/// # devsession::Result::Ok(())
/// ```
pub struct Pinned<T> {
    entry: Arc<PinnedEntry>,
    start: usize,
    bytes: usize,
    element: PhantomData<T>,
}

/// Frees the memory when neither its `Pinned` nor a recording is left.
pub(super) struct PinnedEntry {
    engine: Shared<Engine>,
    key: Key,
}

/// A range of [`Pinned`] memory that can be read and uploaded.
#[derive(Clone, Copy)]
pub struct PinnedSlice<'a, T>(pub(super) Region<'a>, PhantomData<&'a [T]>);

/// A range of pinned memory that can also be written and downloaded into.
pub struct PinnedSliceMut<'a, T>(Region<'a>, PhantomData<&'a mut [T]>);

impl<T> Pinned<T> {
    pub(super) fn region(&self) -> Region<'_> {
        Region {
            engine: &self.entry.engine,
            key: self.entry.key,
            entry: &self.entry,
            base: self.start,
            offset: 0,
            bytes: self.bytes,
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
        range: Range<usize>,
    ) -> Result<PinnedSliceMut<'_, T>> {
        Ok(PinnedSliceMut(self.region().part::<T>(range)?, PhantomData))
    }
}

impl<'a, T> PinnedSlice<'a, T> {
    fn region(&self) -> Region<'a> {
        self.0
    }
}

impl<T> PinnedSliceMut<'_, T> {
    pub(super) fn region(&self) -> Region<'_> {
        self.0
    }
}

macro_rules! readable {
    ($name:literal, $type:ty, $borrow:lifetime $(, $declared:lifetime)?) => {
        impl<$($declared,)? T: Element> $type {
            /// The number of elements.
            pub fn len(&self) -> usize {
                self.region().bytes / element_size::<T>()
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
                region.engine.are_copies_done(region.key, &region.access(true))
            }

            /// The end of the copies from and to it that are queued now. Does not block.
            pub fn done(&self) -> Done {
                let region @ Region { engine, key, .. } = self.region();
                Done::at(engine, engine.after_copies(key, &region.access(true)))
            }

            /// A range, to upload or to read by itself. Does not block.
            pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<PinnedSlice<$borrow, T>> {
                Ok(PinnedSlice(self.region().part::<T>(range)?, PhantomData))
            }
        }

        impl<$($declared,)? T> fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({} bytes)", $name, self.region().bytes)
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

impl Drop for PinnedEntry {
    fn drop(&mut self) {
        self.engine.driver().defer(self.engine.free_pinned(self.key));
    }
}

impl Stream {
    /// Allocates `len` elements of pinned host memory with unspecified contents. Pinning is slow,
    /// so the session keeps what is dropped for reuse. Blocks if nothing that it kept fits.
    pub fn pinned<T: Element>(&self, len: usize) -> Result<Pinned<T>> {
        let bytes = byte_size(len, element_size::<T>())?;
        let (key, start) = self.engine().allocate_pinned(bytes, self.core().transfer.crew())?;
        // An earlier user may have left padding here.
        memcpy::freeze(start);
        Ok(Pinned {
            entry: Arc::new(PinnedEntry { engine: self.engine().clone(), key }),
            start: start as usize,
            bytes,
            element: PhantomData,
        })
    }

    /// Pins the caller's own memory while `work` runs, then blocks until its copies are done. On a
    /// GPU, unpinning also waits for every kernel that is running.
    ///
    /// ```
    /// # let session = devsession::Session::new()?;
    /// let (data, mut host) = (session.upload(&[7u8; 100])?, vec![0; 100]);
    /// session.pin(&mut host, |pinned| session.download_into(data, pinned))??;
    /// assert_eq!(host, [7; 100]);
    /// # devsession::Result::Ok(())
    /// ```
    pub fn pin<T: Element, R>(
        &self,
        host: &mut [T],
        work: impl FnOnce(PinnedSliceMut<'_, T>) -> R,
    ) -> Result<R> {
        let (engine, start, bytes) =
            (self.engine(), host.as_mut_ptr().cast::<u8>(), size_of_val(host));
        // SAFETY: the slice is borrowed until after the pin is dropped, and `owner`, which is
        // dropped before that, on a panic too, waits for the copies.
        let pin = (bytes > 0).then(|| unsafe { pin(engine.driver(), start, bytes) }).transpose()?;
        let key = engine.register_pinned(start, bytes)?;
        let owner = Pinned::<T> {
            entry: Arc::new(PinnedEntry { engine: engine.clone(), key }),
            start: start as usize,
            bytes,
            element: PhantomData,
        };
        let result = work(PinnedSliceMut(owner.region(), PhantomData));
        engine.free_pinned(key)?;
        if pin.is_some() {
            engine.wait_for_running_kernels()?;
        }
        Ok(result)
    }
}
