//! Structs that hold pointers, copied both ways with everything that they point to.
//!
//! The host packs the arrays into one block, in which a pointer is a tagged offset until the block
//! has an address. The arrays' bounds are kept at its end, for following pointers on the way back.

use crate::engine::Tag;
use crate::host::bytes::Blob;
use crate::session::arg::device_memory;
use crate::session::buffer::Owner;
use crate::types::handle::element_size;
use crate::{DevicePtr, Element, Error, Handle, Result, Stream};
use std::fmt;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering};

/// Enough for vector loads.
const ARRAY_ALIGNMENT: usize = 16;
/// Until the block has an address, a pointer is this byte, which no address starts with, then 16 bits
/// that name its packer, and then an offset.
const STAND_IN: u64 = 0xd5;
const OFFSET_BITS: u32 = 40;

/// Where things are in the block.
#[derive(Clone, Copy)]
struct Map {
    root: usize,
    len: usize,
    /// The offset of a list with each array's `[start, end]`, in rising order.
    bounds: usize,
    arrays: usize,
}

/// An array of `R` and everything that it points to, in one allocation that is freed as a
/// [`Buffer`](crate::Buffer) is. A kernel that is given it gets an `R*`.
///
/// ```
/// # use devsession::{DevicePtr, element};
/// # let session = devsession::Session::new()?;
/// element! { struct Mesh { points: DevicePtr<[f32; 3]>, corners: DevicePtr<u32>, faces: i32 } }
/// let mesh = session.upload_deep(|packer| {
///     [Mesh { points: packer.add(&[[0.0; 3]; 3]), corners: packer.add(&[2, 1, 0]), faces: 1 }]
/// })?;
/// let host = session.download_deep(&mesh)?;
/// let Mesh { corners, faces, .. } = host.root()[0];
/// assert_eq!(host.follow(corners, 3 * faces as usize)?, [2, 1, 0]);
/// # devsession::Result::Ok(())
/// ```
#[must_use = "dropping it frees the memory"]
pub struct Deep<R> {
    pub(crate) owner: Owner,
    map: Map,
    root: PhantomData<fn() -> R>,
}

super::owned_memory!(Deep<R>: Pointer of R => R, |self| self.map.root);

impl<R: Element> Deep<R> {
    /// The outermost structs. [`get`](Stream::get) one to pass it to a kernel by value.
    pub fn root(&self) -> Handle<R> {
        self.owner.span().part(self.map.root..self.map.root + self.map.len * size_of::<R>()).typed()
    }
}

/// Gathers the arrays of a deep copy. See [`upload_deep`](Stream::upload_deep).
pub struct Packer {
    block: Blob,
    tag: u64,
    bounds: Vec<[usize; 2]>,
    /// The offset of every pointer.
    pointers: Vec<usize>,
}

impl Packer {
    /// Copies an array in, and returns a pointer to it for the structs that are added later. The
    /// pointer may be moved along the array, and is of no use outside this deep copy.
    pub fn add<T: Element>(&mut self, values: &[T]) -> DevicePtr<T> {
        DevicePtr::from_address(self.tag << OFFSET_BITS | self.place(values) as u64)
    }

    fn place<T: Element>(&mut self, values: &[T]) -> usize {
        // The gap tells a pointer just past one array from one to the next.
        let free = self.bounds.last().map_or(0, |[_, end]| end + 1);
        let start = free.next_multiple_of(align_of::<T>().max(ARRAY_ALIGNMENT));
        self.block.write_elements(start, values);
        self.bounds.push([start, start + size_of_val(values)]);
        if T::HAS_POINTERS {
            for index in 0..values.len() {
                T::pointers(start + index * element_size::<T>(), &mut |offset| {
                    self.pointers.push(offset)
                });
            }
        }
        start
    }
}

/// A deep copy on the host, whose device pointers can be followed.
pub struct HostDeep<R> {
    block: Blob,
    base: u64,
    map: Map,
    root: PhantomData<R>,
}

impl<R: Element> HostDeep<R> {
    /// The outermost structs.
    pub fn root(&self) -> &[R] {
        self.block.view(self.map.root, self.map.len).unwrap_or_default()
    }

    /// The `len` elements at a pointer that was found in this copy. They must lie inside one of its
    /// arrays.
    pub fn follow<T: Element>(&self, pointer: DevicePtr<T>, len: usize) -> Result<&[T]> {
        if len == 0 {
            return Ok(&[]);
        }
        let offset = pointer.address().wrapping_sub(self.base) as usize;
        let bounds =
            self.block.view::<[usize; 2]>(self.map.bounds, self.map.arrays).unwrap_or_default();
        let array = bounds[..bounds.partition_point(|[start, _]| *start <= offset)].last();
        let stray = || {
            Error::invalid(
                "pointer to follow",
                format!("{pointer:?} is at no element of this deep copy"),
            )
        };
        let &[start, end] =
            array.filter(|[start, end]| (*start..=*end).contains(&offset)).ok_or_else(stray)?;
        let size = element_size::<T>();
        if len > (end - offset) / size {
            let first = (offset - start) / size;
            let what = "the array that the pointer is in".into();
            return Err(Error::OutOfBounds {
                what,
                start: first,
                end: first.saturating_add(len),
                len: (end - start) / size,
            });
        }
        self.block.view(offset, len).ok_or_else(stray)
    }
}

impl Stream {
    /// Copies structs to the device with all that they point to, to any depth, in one copy.
    ///
    /// `build` [`add`](Packer::add)s the arrays from the innermost outwards, and returns the outermost.
    /// Pointers to the session's existing buffers stay as they are, and launches on the copy count as
    /// writing those too. It blocks as [`alloc`](Self::alloc) and [`write`](Self::write) do.
    #[track_caller]
    pub fn upload_deep<R: Element, Root: AsRef<[R]>>(
        &self,
        build: impl FnOnce(&mut Packer) -> Root,
    ) -> Result<Deep<R>> {
        static PACKERS: AtomicU64 = AtomicU64::new(0);
        let tag = STAND_IN << 16 | PACKERS.fetch_add(1, Ordering::Relaxed) & 0xffff;
        let mut packer = Packer { block: Blob::default(), tag, bounds: vec![], pointers: vec![] };
        let outermost = build(&mut packer);
        let outermost = outermost.as_ref();
        let root = packer.place(outermost);
        let bounds = packer.bounds.clone();
        let map =
            Map { root, len: outermost.len(), bounds: packer.place(&bounds), arrays: bounds.len() };

        let bytes = map.bounds + size_of_val(&bounds[..]);
        let deep = Deep { owner: self.allocate(bytes, Tag::of::<R>())?, map, root: PhantomData };
        let (base, block) = (self.address_of(&deep.owner.span())?, packer.block.bytes_mut());
        for &offset in &packer.pointers {
            let Some(slot) = block[offset..].first_chunk_mut() else { continue };
            let pointer = u64::from_ne_bytes(*slot);
            if pointer >> OFFSET_BITS == tag {
                *slot = (base + pointer % (1 << OFFSET_BITS)).to_ne_bytes();
            } else if pointer >> 56 == STAND_IN {
                return Err(Error::invalid(
                    "pointer",
                    "it came from the packer of another deep copy",
                ));
            } else if let Some(target) = self.buffer_at(pointer)? {
                self.link(&deep.owner.span().part(offset..offset + 8), &target)?;
            } else if pointer != 0 {
                self.engine().set_unknown(&deep.owner.span())?;
            }
        }
        self.set_nested(&deep.owner.span(), None)?;
        self.write_noted(&deep.owner.span(), &block[..bytes])?;
        Ok(deep)
    }

    /// Copies all of a deep copy back, with whatever kernels changed, pointers included. Blocks.
    pub fn download_deep<R: Element>(&self, deep: &Deep<R>) -> Result<HostDeep<R>> {
        let (base, mut block) =
            (self.address_of(&deep.owner.span())?, Blob::zeroed(deep.owner.span().bytes)?);
        self.download_into(
            deep.owner.span().typed(),
            &mut block.bytes_mut()[..deep.owner.span().bytes],
        )?;
        Ok(HostDeep { block, base, map: deep.map, root: PhantomData })
    }
}

impl<R> fmt::Debug for HostDeep<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostDeep({} arrays)", self.map.arrays)
    }
}

impl fmt::Debug for Packer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Packer({} arrays)", self.bounds.len())
    }
}
