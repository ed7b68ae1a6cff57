//! Where the rows of a view lie, counted from the start of the first.
//!
//! A pitch is at least as long as the row or the plane that it steps over. So rows never overlap,
//! and they lie in the order in which they would be packed.

use super::limits::byte_size;
use crate::{Error, Result};
use std::ops::Range;

/// The layout of strided rows. A `View` measures it in elements, and all other code in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Pitched {
    /// Width, height and depth.
    pub size: [usize; 3],
    /// From one row to the next, and from one plane to the next.
    pub pitches: [usize; 2],
}

impl Pitched {
    /// Refuses a pitch that is too short, and a size that overflows with elements of `element` bytes.
    pub fn new(size: [usize; 3], pitches: [usize; 2], element: usize) -> Result<Self> {
        let ([width, height, depth], [pitch, plane_pitch]) = (size, pitches);
        byte_size(width, element)?;
        byte_size(height, byte_size(pitch, element)?)?;
        byte_size(depth, byte_size(plane_pitch, element)?)?;
        if pitch < width {
            let reason = format!(
                "{pitch} is less than the width of {width}; it is the distance from the start of \
                 one row to the start of the next, in the width's unit"
            );
            return Err(Error::invalid("pitch", reason));
        }
        let plane = Self { size: [width, height, 1], pitches }.extent();
        if plane_pitch < plane {
            let reason = format!(
                "{plane_pitch} is less than the {plane} that {height} rows of {width} take at a \
                 pitch of {pitch}; planes that follow each other are {} apart",
                height * pitch
            );
            return Err(Error::invalid("plane pitch", reason));
        }
        Ok(Self { size, pitches })
    }

    /// With nothing between the rows.
    #[inline]
    pub fn packed(size: [usize; 3]) -> Self {
        Self { size, pitches: [size[0], size[0].saturating_mul(size[1])] }
    }

    /// One row.
    #[inline]
    pub fn flat(len: usize) -> Self {
        Self::packed([len, 1, 1])
    }

    /// From elements of `element` bytes to bytes.
    #[inline]
    pub fn scaled(self, element: usize) -> Self {
        let [width, height, depth] = self.size;
        let pitches = self.pitches.map(|pitch| pitch * element);
        Self { size: [width * element, height, depth], pitches }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.size.contains(&0)
    }

    /// Whether the layout is one row. A simplified layout is contiguous only if it is one row.
    #[inline]
    pub fn is_flat(&self) -> bool {
        self.size[1] == 1 && self.size[2] == 1
    }

    /// The length of all rows together.
    #[inline]
    pub fn len(&self) -> usize {
        if self.is_empty() { 0 } else { self.size.iter().product() }
    }

    /// From the start of the first row to the end of the last.
    #[inline]
    pub fn extent(&self) -> usize {
        if self.is_empty() { 0 } else { self.offset(self.size.map(|len| len - 1)) + 1 }
    }

    #[inline]
    pub fn offset(&self, [x, y, z]: [usize; 3]) -> usize {
        x + y * self.pitches[0] + z * self.pitches[1]
    }

    /// The offset of each row.
    pub fn rows(self) -> impl Iterator<Item = usize> {
        let [_, height, depth] = self.size;
        (0..depth).flat_map(move |z| (0..height).map(move |y| self.offset([0, y, z])))
    }

    /// The same bytes in as few and as long rows as they allow.
    #[inline]
    pub fn simplified(self) -> Self {
        PitchedCopy::new(self, self).to
    }

    /// How many of the rows' bytes lie before `offset`. The layout must not be empty.
    pub fn len_before(&self, offset: usize) -> usize {
        let ([width, height, depth], [pitch, plane_pitch]) = (self.size, self.pitches);
        let z = (offset / plane_pitch).min(depth - 1);
        let y = ((offset - z * plane_pitch) / pitch).min(height - 1);
        (z * height + y) * width + (offset - self.offset([0, y, z])).min(width)
    }

    /// Cuts a range of the packed bytes into five boxes at most: whole planes, with whole rows and
    /// part of a row on each side. Yields each box's start in the packed bytes, its offset in this
    /// layout, and the box.
    pub fn boxes(self, mut range: Range<usize>) -> impl Iterator<Item = (usize, usize, Self)> {
        let [width, height, _] = self.size;
        std::iter::from_fn(move || {
            let (start, left) = (range.start, Some(range.len()).filter(|&left| left > 0)?);
            let [x, y, z] = [start % width, start / width % height, start / width / height];
            let size = match left / width {
                rows if x > 0 || rows == 0 => [left.min(width - x), 1, 1],
                rows if y > 0 || rows < height => [width, rows.min(height - y), 1],
                rows => [width, height, rows / height],
            };
            let part = Self { size, ..self };
            range.start += part.len();
            Some((start, self.offset([x, y, z]), part))
        })
    }
}

/// The two sides of a copy, which have one size.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct PitchedCopy {
    pub to: Pitched,
    pub from: Pitched,
}

impl PitchedCopy {
    #[inline]
    pub fn flat(bytes: usize) -> Self {
        Self { to: Pitched::flat(bytes), from: Pitched::flat(bytes) }
    }

    /// Simplifies a copy by joining the rows and planes that are adjacent on both sides. Any axis
    /// of length 1 then comes last, with the pitch that it would have if it were packed.
    #[inline(always)]
    pub fn new(to: Pitched, from: Pitched) -> Self {
        debug_assert_eq!(to.size, from.size);
        if to.is_flat() { Self::flat(to.size[0]) } else { Self::of_several_rows(to, from) }
    }

    fn of_several_rows(to: Pitched, from: Pitched) -> Self {
        if to.is_empty() {
            return Self { to: Pitched::flat(0), from: Pitched::flat(0) };
        }
        let mut size = [to.size[0], 1, 1];
        let mut steps = [[1; 2]; 3];
        let mut last = 0;
        for axis in 1..3 {
            let (len, step) = (to.size[axis], [to.pitches[axis - 1], from.pitches[axis - 1]]);
            if len == 1 || step == steps[last].map(|inner| inner * size[last]) {
                size[last] *= len;
            } else {
                last += 1;
                (size[last], steps[last]) = (len, step);
            }
        }
        for axis in last + 1..3 {
            steps[axis] = steps[axis - 1].map(|inner| inner * size[axis - 1]);
        }
        let side = |side: usize| Pitched { size, pitches: [steps[1][side], steps[2][side]] };
        Self { to: side(0), from: side(1) }
    }
}

#[cfg(test)]
impl Pitched {
    /// Small, and often with no gap between its rows or planes.
    pub fn random(random: &mut fastrand::Rng, size: [usize; 3]) -> Pitched {
        let pitch = size[0] + random.usize(..2) * random.usize(..12);
        let plane_pitch = match random.usize(..3) {
            0 => (size[1] - 1) * pitch + size[0] + random.usize(..40),
            more => (size[1] + more - 1) * pitch,
        };
        Pitched::new(size, [pitch, plane_pitch], 1).unwrap()
    }

    /// The offset of each byte.
    pub fn offsets(self, start: usize) -> impl Iterator<Item = usize> {
        self.rows().flat_map(move |row| start + row..start + row + self.size[0])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn simplifying_and_cutting_keep_every_byte_in_its_place() {
        let rng = &mut fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let size = [(); 3].map(|()| rng.usize(1..5));
            let (to, from) = (Pitched::random(rng, size), Pitched::random(rng, size));
            let (copy, all) = (PitchedCopy::new(to, from), Vec::from_iter(to.offsets(0)));
            assert!(copy.to.offsets(0).eq(to.offsets(0)));
            assert!(copy.from.offsets(0).eq(from.offsets(0)));
            assert_eq!(to.simplified().is_flat(), to.extent() == to.len());

            let start = rng.usize(..=all.len());
            let range = start..rng.usize(start..=all.len());
            let mut cut = vec![];
            for (packed, offset, part) in to.boxes(range.clone()) {
                assert_eq!(packed, start + cut.len());
                cut.extend(part.offsets(offset));
            }
            assert!(cut == all[range.clone()] && to.boxes(range).count() <= 5);
            let offset = rng.usize(..to.extent() + 9);
            assert_eq!(to.len_before(offset), all.partition_point(|&at| at < offset));
        }
    }
}
