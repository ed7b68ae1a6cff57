//! Rows and planes of elements, in a buffer or in host memory.
//!
//! A view is checked when it is made, so every one lies inside its memory and no size of it overflows.

use super::arg::{Arg, Argument, AsArg};
use super::owned::Owned;
use super::pinned::{Pinned, PinnedSlice, PinnedSliceMut};
use super::stream::Stream;
use crate::types::buffer::{ALIGNMENT, Span, Spanned, element_size, resolve};
use crate::types::error::dimensions;
use crate::types::limits::byte_size;
use crate::types::pitched::Pitched;
use crate::types::shape::Type;
use crate::{AsHandle, Buffer, Element, Error, Handle, Keep, Keeper, Result};
use std::fmt;
use std::ops::{Range, RangeBounds};

/// A rectangle or a box of elements, whose rows lie a pitch apart in a buffer or in host memory.
///
/// Sizes start with the width, and they and the pitches count elements. The element at `x`, `y` and
/// `z` is `x + y * pitch + z * plane_pitch` past the first.
///
/// A view of a buffer is a [`Handle`]. A kernel gets the address of its first element, and one that
/// [`alloc_2d`](Stream::alloc_2d) returned can be owned and freed.
///
/// ```
/// use devsession::View;
///
/// # let session = devsession::Session::new()?;
/// let image = View::new_2d(session.upload(&[1, 2, 3, 4, 5, 6])?, [3, 2], 3)?;
/// session.copy_view(image.part(..1, ..)?, image.part(2.., ..)?)?;
/// assert_eq!(session.download_view(image)?, [3, 2, 3, 6, 5, 6]);
/// # devsession::Result::Ok(())
/// ```
#[derive(Clone, Copy)]
pub struct View<M> {
    pub(super) memory: M,
    /// Where a part starts. A view that is no part stands for all of its memory, as a handle.
    start: Option<usize>,
    pub(super) layout: Pitched,
}

/// What a [`View`] can be made of: a [`Buffer`], a reference to an [`Owned`] one, or any host memory
/// that a plain copy takes.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is neither a buffer nor a reference to host memory"
)]
pub trait Viewable: Measured {
    /// What the view holds: a plain handle for a buffer, and otherwise `Self`.
    type Memory;

    #[doc(hidden)]
    fn into_memory(self) -> Self::Memory;
}

pub trait Measured {
    const ELEMENT_BYTES: usize;
    const NAME: &str;

    fn elements(&self) -> usize;
}

macro_rules! viewable {
    ($name:literal, $this:ident: $memory:ty = $value:expr; $($type:ty $(where $n:ident)?),*) => {$(
        impl<T: Element $(, const $n: usize)?> Viewable for $type {
            type Memory = $memory;

            fn into_memory($this) -> $memory {
                $value
            }
        }

        impl<T: Element $(, const $n: usize)?> Measured for $type {
            const ELEMENT_BYTES: usize = element_size::<T>();
            const NAME: &'static str = $name;

            fn elements(&self) -> usize {
                self.len()
            }
        }
    )*};
}
viewable!("the buffer", self: Buffer<T> = self.handle(); Buffer<T>, &Owned<Buffer<T>>);
viewable!("the host slice", self: Self = self; &[T], &[T; N] where N, &Vec<T>, &Box<[T]>);
viewable!("the host slice", self: Self = self; &mut [T], &mut [T; N] where N, &mut Vec<T>, &mut Box<[T]>);
viewable!("the pinned memory", self: Self = self; &Pinned<T>, PinnedSlice<'_, T>, &PinnedSlice<'_, T>, &PinnedSliceMut<'_, T>);
viewable!("the pinned memory", self: Self = self; &mut Pinned<T>, PinnedSliceMut<'_, T>, &mut PinnedSliceMut<'_, T>);

impl<M> View<M> {
    /// `height` rows of `width` elements, from the start of `memory`, that are `pitch` apart. The
    /// memory may end with the last row's last element.
    pub fn new_2d<V: Viewable<Memory = M>>(
        memory: V,
        [width, height]: [usize; 2],
        pitch: usize,
    ) -> Result<Self> {
        Self::new_3d(memory, [width, height, 1], [pitch, pitch.saturating_mul(height)])
    }

    /// `depth` planes like that of [`new_2d`](Self::new_2d), which are `plane_pitch` elements apart.
    pub fn new_3d<V: Viewable<Memory = M>>(
        memory: V,
        [width, height, depth]: [usize; 3],
        [pitch, plane_pitch]: [usize; 2],
    ) -> Result<Self> {
        let layout = Pitched::new([width, height, depth], [pitch, plane_pitch], V::ELEMENT_BYTES)?;
        let (end, len) = (layout.extent(), memory.elements());
        if end > len {
            let size = dimensions(layout.size);
            let what = format!("{} under a view of {size} at {}", V::NAME, pitches(&layout));
            return Err(Error::OutOfBounds { what, start: 0, end, len });
        }
        Ok(Self { memory: memory.into_memory(), start: None, layout })
    }

    /// These columns and rows, of every plane.
    pub fn part(
        self,
        columns: impl RangeBounds<usize>,
        rows: impl RangeBounds<usize>,
    ) -> Result<Self> {
        let columns = resolve(columns, self.width(), "the view's width")?;
        let rows = resolve(rows, self.height(), "the view's height")?;
        let planes = 0..self.depth();
        Ok(self.narrow([columns, rows, planes]))
    }

    /// These planes.
    pub fn planes(self, planes: impl RangeBounds<usize>) -> Result<Self> {
        let planes = resolve(planes, self.depth(), "the view's depth")?;
        let ranges = [0..self.width(), 0..self.height(), planes];
        Ok(self.narrow(ranges))
    }

    fn narrow(self, ranges: [Range<usize>; 3]) -> Self {
        let layout = Pitched { size: ranges.each_ref().map(Range::len), ..self.layout };
        // The corner of an empty part may lie past the memory's end.
        let corner = if layout.is_empty() { [0; 3] } else { ranges.map(|range| range.start) };
        Self { start: Some(self.bounds().start + layout.offset(corner)), layout, ..self }
    }

    /// The elements in a row.
    pub fn width(&self) -> usize {
        self.layout.size[0]
    }

    /// The rows in a plane.
    pub fn height(&self) -> usize {
        self.layout.size[1]
    }

    /// The number of planes, which is 1 for a 2-D view.
    pub fn depth(&self) -> usize {
        self.layout.size[2]
    }

    /// The elements from the start of one row to the start of the next.
    pub fn pitch(&self) -> usize {
        self.layout.pitches[0]
    }

    /// The elements from the start of one plane to the start of the next.
    pub fn plane_pitch(&self) -> usize {
        self.layout.pitches[1]
    }

    /// The number of elements, without those between the rows.
    pub fn len(&self) -> usize {
        self.layout.len()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.layout.is_empty()
    }

    pub(crate) fn size(&self) -> [usize; 3] {
        self.layout.size
    }

    /// The memory's elements from the view's first to its last.
    #[inline]
    pub(super) fn bounds(&self) -> Range<usize> {
        let start = self.start.unwrap_or(0);
        start..start + self.layout.extent()
    }
}

/// How an error gives a view's pitches.
pub(super) fn pitches(layout: &Pitched) -> String {
    match (layout.size[2], layout.pitches) {
        (1, [pitch, _]) => format!("a pitch of {pitch}"),
        (_, [pitch, plane_pitch]) => format!("pitches of {pitch} and {plane_pitch}"),
    }
}

impl<T: Element> View<Buffer<T>> {
    /// The buffer that it was made of or, for a part, the slice from its first element to its last.
    pub fn buffer(&self) -> Buffer<T> {
        self.span().typed()
    }

    #[inline]
    pub(super) fn bounding_span(&self) -> Span {
        let bounds = self.bounds();
        self.memory.span.part(bounds.start * size_of::<T>()..bounds.end * size_of::<T>())
    }
}

impl Stream {
    /// Like `cudaMallocPitch`: allocates `height` rows of `width` elements with unspecified contents,
    /// at the least pitch that starts each row at a multiple of 256 bytes. It blocks as
    /// [`alloc`](Self::alloc) does.
    #[track_caller]
    pub fn alloc_2d<T: Element>(&self, [width, height]: [usize; 2]) -> Result<View<Buffer<T>>> {
        self.alloc_3d([width, height, 1])
    }

    /// Like `cudaMalloc3D`: `depth` planes like that of [`alloc_2d`](Self::alloc_2d), one after another.
    #[track_caller]
    pub fn alloc_3d<T: Element>(&self, size: [usize; 3]) -> Result<View<Buffer<T>>> {
        let ([width, height, depth], element) = (size, element_size::<T>());
        byte_size(width, element)?;
        let pitch = width.next_multiple_of(ALIGNMENT >> (element | ALIGNMENT).trailing_zeros());
        let layout = Pitched::new(size, [pitch, pitch.saturating_mul(height)], element)?;
        Ok(View { memory: self.alloc(layout.pitches[1] * depth)?, start: None, layout })
    }
}

impl<T: Element> Handle for View<Buffer<T>> {
    type Target = T;
}

impl<T: Element> AsHandle<Self> for View<Buffer<T>> {
    fn handle(self) -> Self {
        self
    }
}

impl<T: Element> Spanned for View<Buffer<T>> {
    const PARAMETER: &'static Type = Buffer::<T>::PARAMETER;

    #[inline]
    fn span(&self) -> Span {
        if self.start.is_some() { self.bounding_span() } else { self.memory.span }
    }
}

impl<T: Element> Argument for View<Buffer<T>> {}
impl<T: Element> AsArg for View<Buffer<T>> {
    #[inline]
    fn arg(&self) -> Arg<'_> {
        Arg::memory(self, false)
    }
}

impl<T> Keep for View<Buffer<T>> {
    fn keep(&self, keeper: &mut Keeper) {
        self.memory.keep(keeper);
    }
}

impl<M> fmt::Debug for View<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (size, start) = (dimensions(self.size()), self.bounds().start);
        write!(f, "View({size} from element {start}, at {})", pitches(&self.layout))
    }
}
