//! A stencil on a grid that is cut into four tiles. Before each step, every tile gets its neighbours'
//! edges in its halo, with one strided copy for each edge.
//!
//! `cargo run --release --example tiles [SIDE]`, where a tile has `SIDE` by `SIDE` cells.

use devsession::{Buffer, Grid, Result, Session, View};
use std::time::{Duration, Instant};

const STEPS: usize = 8;
const SOURCE: &str = "
    __global__ void relax(float* to, const float* from, size_t pitch, size_t side) {
        const size_t x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
        const size_t i = (y + 1) * pitch + x + 1;
        if (x < side && y < side) to[i] = (from[i - 1] + from[i + 1] + from[i - pitch] + from[i + pitch]) / 4;
    }";

/// With a halo of one cell on each side. Tiles 0 and 1 are above 2 and 3.
type Tile = View<Buffer<f32>>;

fn exchange_halos(session: &Session, tiles: &[Tile], side: usize) -> Result<()> {
    let column = |tile: usize, x| tiles[tile].part(x..=x, 1..=side);
    let row = |tile: usize, y| tiles[tile].part(1..=side, y..=y);
    for (left, right) in [(0, 1), (2, 3)] {
        session.copy(column(left, side + 1)?, column(right, 1)?)?;
        session.copy(column(right, 0)?, column(left, side)?)?;
    }
    for (upper, lower) in [(0, 2), (1, 3)] {
        session.copy(row(upper, side + 1)?, row(lower, 1)?)?;
        session.copy(row(lower, 0)?, row(upper, side)?)?;
    }
    Ok(())
}

/// One step on the whole grid, with zeros around it.
fn relax_on_host(from: &[f32], width: usize) -> Vec<f32> {
    let at = |x: usize, y: usize| if x < width && y < width { from[y * width + x] } else { 0.0 };
    let cell = |x: usize, y: usize| {
        (at(x.wrapping_sub(1), y) + at(x + 1, y) + at(x, y.wrapping_sub(1)) + at(x, y + 1)) / 4.0
    };
    (0..from.len()).map(|index| cell(index % width, index / width)).collect()
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let side: usize = std::env::args().nth(1).map_or(Ok(1024), |side| side.parse())?;
    if !(1..=1 << 14).contains(&side) {
        return Err("a tile's side is from 1 to 16384".into());
    }
    let (session, width) = (Session::new()?, 2 * side);
    let relax = session.compile(SOURCE)?.kernel("relax")?;
    let start: Vec<_> = (0..width * width).map(|index| (index % 251) as f32).collect();
    let columns = |tile: usize| tile % 2 * side..(tile % 2 + 1) * side;
    let rows = |tile: usize| tile / 2 * side..(tile / 2 + 1) * side;

    let (mut result, mut fastest) = (vec![0.0; start.len()], Duration::MAX);
    // A new tile holds zeros, and the halo keeps them at the grid's outer edges.
    let new_tile = |_| session.alloc_2d([side + 2, side + 2]);
    let mut tiles = (0..4).map(new_tile).collect::<Result<Vec<Tile>>>()?;
    let mut next = (0..4).map(new_tile).collect::<Result<Vec<Tile>>>()?;
    for (index, tile) in tiles.iter().enumerate() {
        let cells =
            View::new_2d(&start, [width, width], width)?.part(columns(index), rows(index))?;
        session.write(tile.part(1..=side, 1..=side)?, cells)?;
    }
    let grid = Grid::new((side.div_ceil(32), side.div_ceil(8)), (32, 8));
    for _ in 0..STEPS {
        session.synchronize()?;
        let begun = Instant::now();
        exchange_halos(&session, &tiles, side)?;
        session.synchronize()?;
        fastest = fastest.min(begun.elapsed());
        for (to, from) in next.iter().zip(&tiles) {
            // SAFETY: both tiles have that pitch, and a halo around the cells that it visits.
            unsafe { session.launch(&relax, grid, (to, from, to.pitch(), side)) }?;
        }
        std::mem::swap(&mut tiles, &mut next);
    }
    for (index, tile) in tiles.iter().enumerate() {
        let cells =
            View::new_2d(&mut result, [width, width], width)?.part(columns(index), rows(index))?;
        session.download_into(tile.part(1..=side, 1..=side)?, cells)?;
    }

    assert!(result == (0..STEPS).fold(start, |cells, _| relax_on_host(&cells, width)));
    println!("{}", session.device());
    println!("All {} cells are right after {STEPS} steps.", result.len());
    println!("Exchanging 4 columns and 4 rows of {side} cells takes {fastest:.1?}.");
    Ok(())
}
