//! Grids that are chosen by how many of a kernel's blocks the device can run at once.

use super::module::Kernel;
use crate::types::grid::{Clusters, Geometry, GridSync};
use crate::{Error, Grid, Result};

const WARP: usize = 32;
const PORTABLE_CLUSTER: u8 = 8;

impl Kernel {
    /// A 1-D grid with at least `threads` threads, in blocks of the size that keeps the device fullest.
    /// Unlike [`Grid::covering`], it heeds the kernel's registers and launch bounds. Does not block.
    ///
    /// ```
    /// # let session = devsession::Session::new()?;
    /// let source = "__global__ void __launch_bounds__(128) clear(int* v, size_t len) {
    ///     size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    ///     if (i < len) v[i] = 0; }";
    /// let (clear, data) = (session.compile(source)?.kernel("clear")?, session.zeros::<i32>(5000)?);
    /// unsafe { session.launch(&clear, clear.covering_grid(data.len())?, (&data, data.len())) }?;
    /// assert_eq!(session.download(&data)?, [0; 5000]);
    /// # devsession::Result::Ok(())
    /// ```
    pub fn covering_grid(&self, threads: usize) -> Result<Grid> {
        let block = self.best_block(0)?.min(threads.max(1).saturating_add(WARP - 1) / WARP * WARP);
        Ok(Grid::new(
            threads.div_ceil(block).next_multiple_of(self.fixed_cluster()[0].max(1).into()),
            block,
        ))
    }

    /// As many blocks as the device can run at once, each of `threads` threads with `shared_bytes` of
    /// dynamic shared memory. `None` chooses the block's size as well. Does not block.
    ///
    /// It suits a kernel that loops over its work, and is the most that one with a grid-wide barrier
    /// can have.
    pub fn resident_grid(&self, threads: Option<usize>, shared_bytes: usize) -> Result<Grid> {
        let threads = threads.map_or_else(|| self.best_block(shared_bytes), Ok)?;
        let bound = self.signature().function.max_threads;
        if !(1..=bound).contains(&threads) {
            return Err(self.bad_grid(
                &Grid::new(1, threads),
                format!("a block must have 1 to {bound} threads"),
            ));
        }
        let blocks = self.resident_blocks(threads, shared_bytes)?;
        Ok(Grid::new(blocks, threads).shared_bytes(shared_bytes))
    }

    /// The largest block with which the most threads run at once.
    fn best_block(&self, shared_bytes: usize) -> Result<usize> {
        let most = self.signature().function.max_threads;
        let sizes = (1..=most / WARP).map(|warps| warps * WARP).chain([most]);
        let running =
            sizes.map(|size| Ok((self.resident_blocks(size, shared_bytes)? * size, size)));
        Ok(running.collect::<Result<Vec<_>>>()?.into_iter().max().map_or(most, |(_, size)| size))
    }

    fn resident_blocks(&self, threads: usize, shared_bytes: usize) -> Result<usize> {
        let (function, grid) =
            (&self.signature().function, Grid::new(1, threads).shared_bytes(shared_bytes));
        self.program.engine.check_open()?;
        match grid.fit(function.max_threads, function.max_shared) {
            Some(geometry) => {
                self.blocks_at_once(&Geometry { cluster: self.fixed_cluster(), ..geometry })
            }
            None => {
                Err(self.bad_grid(&grid, grid.misfit(function.max_threads, function.max_shared)))
            }
        }
    }

    fn fixed_cluster(&self) -> [u8; 3] {
        if let Clusters::Fixed(size) = self.signature().function.clusters { size } else { [0; 3] }
    }

    fn blocks_at_once(&self, geometry: &Geometry) -> Result<usize> {
        let (function, driver) = (self.signature().function.raw, self.program.engine.driver());
        // SAFETY: the kernel keeps its module loaded.
        driver.call(|backend| unsafe { backend.resident_blocks(function, geometry) })
    }

    /// Settles a launch's clusters, and whether all of its blocks run at once, as a grid-wide barrier needs.
    #[cold]
    pub(crate) fn fit_to_device(&self, grid: &Grid, geometry: &mut Geometry) -> Result<()> {
        let function = &self.signature().function;
        geometry.cluster =
            grid.fit_cluster(function.clusters).map_err(|reason| self.bad_grid(grid, reason))?;
        let is_portable = geometry.cluster.iter().product::<u8>() <= PORTABLE_CLUSTER;
        if geometry.is_empty() || is_portable && function.grid_sync == GridSync::Never {
            return Ok(());
        }
        let reason = match self.blocks_at_once(geometry)? {
            0 => format!(
                "this GPU has no room for one such cluster; {PORTABLE_CLUSTER} blocks always fit"
            ),
            most if grid.blocks() > most && function.grid_sync == GridSync::Surely => format!(
                "it has a grid-wide barrier, so all of its blocks must run at once, and only {most} can; \
                 `Kernel::resident_grid` gives such a grid"
            ),
            most => {
                geometry.cooperative =
                    grid.blocks() <= most && function.grid_sync != GridSync::Never;
                return Ok(());
            }
        };
        Err(self.bad_grid(grid, reason))
    }

    pub(crate) fn bad_grid(&self, grid: &Grid, reason: String) -> Error {
        Error::BadGrid { kernel: self.name().into(), grid: Box::new(*grid), reason }
    }
}
