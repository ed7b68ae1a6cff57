//! The shape of a launch.

use std::fmt;

const MAX_BLOCKS: [i64; 3] = [i32::MAX as i64, 65_535, 65_535];
const MAX_THREADS: [i64; 3] = [1024, 1024, 64];
const MAX_CLUSTER: usize = 16;
const COVERING_THREADS: usize = 256;

/// The blocks, threads and dynamic shared memory of a launch: CUDA's `<<<blocks, threads, bytes>>>`.
///
/// Its limits are checked at the launch. A grid of no blocks launches nothing, which suits empty data.
/// A block of no threads is an error.
///
/// ```
/// use devsession::Grid;
///
/// assert_eq!(Grid::covering(1000), Grid::new(4, 256));
/// let tiles = Grid::new((8, 8), (16, 16)).shared_bytes(1024);
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Grid {
    blocks: [i64; 3],
    threads: [i64; 3],
    shared_bytes: usize,
    cluster: Option<[i16; 3]>,
}

/// A [`Grid`] that has been checked against a kernel's limits, in the types that the driver takes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Geometry {
    pub blocks: [u32; 3],
    pub threads: [u32; 3],
    pub shared_bytes: u32,
    /// Whether all of its blocks must run at once.
    pub cooperative: bool,
    /// The blocks in each cluster, or zeros.
    pub cluster: [u8; 3],
}

/// What a kernel and its device ask of a grid's clusters.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Clusters {
    Unsupported,
    Optional,
    Needed,
    Fixed([u8; 3]),
}

/// Whether a kernel has a grid-wide barrier.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum GridSync {
    Never,
    /// The kernel has some of a barrier's instructions, which may also serve something else.
    Perhaps,
    Surely,
}

impl GridSync {
    /// The barrier traps unless the driver has given it a workspace, and flips the sign of a counter there with an atomic.
    pub fn by_signs(has_atomic_and_trap: bool, reads_workspace: bool, flips_sign: bool) -> Self {
        match (has_atomic_and_trap, reads_workspace, flips_sign) {
            (false, ..) | (_, false, false) => Self::Never,
            (true, true, true) => Self::Surely,
            _ => Self::Perhaps,
        }
    }
}

impl Grid {
    /// `blocks` blocks of `threads` threads. Each is a number, or a tuple of two or three.
    pub fn new(blocks: impl Extent, threads: impl Extent) -> Self {
        Self { blocks: blocks.axes(), threads: threads.axes(), shared_bytes: 0, cluster: None }
    }

    /// A 1-D grid with at least `threads` threads.
    pub fn covering(threads: usize) -> Self {
        Self::new(threads.div_ceil(COVERING_THREADS), COVERING_THREADS)
    }

    /// Gives each block this much `extern __shared__` memory. More than 48 KiB needs no other step.
    #[must_use]
    pub fn shared_bytes(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }

    /// Groups its blocks into clusters of this many, which needs sm_90 or later. Each axis must divide the
    /// grid's. A kernel with sizes in `__cluster_dims__` needs no such call.
    #[must_use]
    pub fn cluster(self, blocks: impl Extent) -> Self {
        let clamped =
            blocks.axes().map(|count| count.clamp(i16::MIN.into(), i16::MAX.into()) as i16);
        Self { cluster: Some(clamped), ..self }
    }

    #[inline(always)]
    pub(crate) fn has_clusters(&self) -> bool {
        self.cluster.is_some()
    }

    /// The size of its clusters for a kernel that asks this of them, or why it can have none.
    pub(crate) fn fit_cluster(&self, asked: Clusters) -> Result<[u8; 3], String> {
        let size = match (self.cluster, asked) {
            (None, Clusters::Unsupported | Clusters::Optional) => return Ok([0; 3]),
            (Some(_), Clusters::Unsupported) => {
                return Err("clusters need a GPU of sm_90 or later".into());
            }
            (None, Clusters::Needed) => {
                return Err(
                    "its `__cluster_dims__` has no sizes, so give them with `Grid::cluster`".into(),
                );
            }
            (Some(given), Clusters::Fixed(size)) if given != size.map(i16::from) => {
                return Err(format!(
                    "its `__cluster_dims__` asks for clusters of {}",
                    show(size.map(i64::from))
                ));
            }
            (_, Clusters::Fixed(size)) => size.map(i64::from),
            (Some(given), _) => given.map(i64::from),
        };
        if !(1..=MAX_CLUSTER).contains(&product(size)) {
            return Err(format!(
                "a cluster can have 1 to {MAX_CLUSTER} blocks, and an unused axis is 1"
            ));
        }
        match (0..3).all(|axis| self.blocks[axis] % size[axis] == 0) {
            true => Ok(size.map(|count| count as u8)),
            false => Err(format!(
                "along each axis its blocks must be a multiple of a cluster's, which has {}",
                show(size)
            )),
        }
    }

    /// How many blocks it has, along all axes together.
    pub fn blocks(&self) -> usize {
        product(self.blocks)
    }

    /// How many threads each block has, along all axes together.
    pub fn threads(&self) -> usize {
        product(self.threads)
    }

    /// The grid as the device takes it, if it is within a kernel's limits.
    #[inline(always)]
    pub(crate) fn fit(&self, max_threads: usize, max_shared: usize) -> Option<Geometry> {
        let fits = outside(&self.blocks, 0, MAX_BLOCKS).is_none()
            && outside(&self.threads, 1, MAX_THREADS).is_none()
            && self.threads_per_block() <= max_threads
            && self.shared_bytes <= max_shared;
        fits.then(|| Geometry {
            blocks: self.blocks.map(|count| count as u32),
            threads: self.threads.map(|count| count as u32),
            shared_bytes: self.shared_bytes as u32,
            cooperative: false,
            cluster: [0; 3],
        })
    }

    /// Why `fit` refused.
    #[cold]
    pub(crate) fn misfit(&self, max_threads: usize, max_shared: usize) -> String {
        for (what, counts, least, limits) in
            [("blocks", self.blocks, 0, MAX_BLOCKS), ("threads", self.threads, 1, MAX_THREADS)]
        {
            if let Some(axis) = outside(&counts, least, limits) {
                return format!(
                    "there can be {least} to {} {what} along {}, and an unused axis is 1",
                    limits[axis],
                    ["x", "y", "z"][axis]
                );
            }
        }
        match self.threads_per_block() {
            threads if threads > max_threads => {
                format!("a block of {threads} threads is past its limit of {max_threads}")
            }
            _ => format!(
                "{} bytes of shared memory are past its limit of {max_shared}",
                self.shared_bytes
            ),
        }
    }

    #[inline(always)]
    fn threads_per_block(&self) -> usize {
        self.threads.iter().product::<i64>() as usize
    }
}

fn product(axes: [i64; 3]) -> usize {
    axes.iter().fold(1, |product, &count| product.saturating_mul(count.max(0) as usize))
}

/// The first axis whose count is below `least` or past its limit.
#[inline(always)]
fn outside(counts: &[i64; 3], least: i64, limits: [i64; 3]) -> Option<usize> {
    (0..3).find(|&axis| counts[axis].wrapping_sub(least) as u64 > (limits[axis] - least) as u64)
}

impl Geometry {
    /// Whether it needs none of a launch's attributes.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        !self.cooperative && self.cluster[0] == 0
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        let [x, y, z] = self.blocks;
        // Only `x` can be large enough to overflow a product.
        x == 0 || y * z == 0
    }
}

fn show(axes: [i64; 3]) -> String {
    match axes {
        [x, 1, 1] => format!("{x}"),
        [x, y, 1] => format!("{x}×{y}"),
        [x, y, z] => format!("{x}×{y}×{z}"),
    }
}

impl fmt::Display for Grid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} blocks of {} threads", show(self.blocks), show(self.threads))?;
        self.cluster
            .map_or(Ok(()), |size| write!(f, " in clusters of {}", show(size.map(i64::from))))
    }
}

/// A count in one, two or three dimensions: an integer, or a tuple of them.
pub trait Extent: Axes {}

impl<T: Axes> Extent for T {}

pub trait Axes {
    fn axes(self) -> [i64; 3];
}

pub trait Count {
    fn count(self) -> i64;
}

macro_rules! counts {
    ($($integer:ty),*) => {$(
        impl Count for $integer {
            #[inline]
            fn count(self) -> i64 {
                i128::min(self as i128, i64::MAX.into()) as i64
            }
        }
    )*};
}
counts!(i32, u32, i64, u64, usize);

impl<X: Count> Axes for X {
    fn axes(self) -> [i64; 3] {
        [self.count(), 1, 1]
    }
}

impl<X: Count, Y: Count> Axes for (X, Y) {
    fn axes(self) -> [i64; 3] {
        [self.0.count(), self.1.count(), 1]
    }
}

impl<X: Count, Y: Count, Z: Count> Axes for (X, Y, Z) {
    fn axes(self) -> [i64; 3] {
        [self.0.count(), self.1.count(), self.2.count()]
    }
}
