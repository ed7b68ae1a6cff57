//! Grids that are chosen by how many of a kernel's blocks the device can run at once.

use super::module::Kernel;
use crate::types::grid::{Geometry, GridSync};
use crate::{Error, Grid, Result};

const WARP: usize = 32;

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
        Ok(Grid::new(threads.div_ceil(block), block))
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
        let (function, engine) = (&self.signature().function, &self.program.engine);
        engine.check_open()?;
        let grid = Grid::new(1, threads).shared_bytes(shared_bytes);
        if grid.fit(function.max_threads, function.max_shared).is_none() {
            return Err(
                self.bad_grid(&grid, grid.misfit(function.max_threads, function.max_shared))
            );
        }
        // SAFETY: the kernel keeps its module loaded.
        engine
            .driver()
            .call(|backend| unsafe { backend.resident_blocks(function.raw, threads, shared_bytes) })
    }

    /// Whether to launch all of the blocks at once, as a grid-wide barrier needs.
    #[cold]
    pub(crate) fn is_cooperative(&self, grid: &Grid, geometry: &Geometry) -> Result<bool> {
        if geometry.is_empty() {
            return Ok(false);
        }
        let most = self.resident_blocks(grid.threads(), geometry.shared_bytes as usize)?;
        if grid.blocks() > most && self.signature().function.grid_sync == GridSync::Surely {
            let reason = format!(
                "it has a grid-wide barrier, so all of its blocks must run at once, and only {most} can; \
                 `Kernel::resident_grid` gives such a grid"
            );
            return Err(self.bad_grid(grid, reason));
        }
        Ok(grid.blocks() <= most)
    }

    pub(crate) fn bad_grid(&self, grid: &Grid, reason: String) -> Error {
        Error::BadGrid { kernel: self.name().into(), grid: Box::new(*grid), reason }
    }
}
