//! Grids that are chosen by occupancy, and kernels with a grid-wide barrier.

use crate::support::*;
use devsession::{Grid, Kernel, Session};

pub const ROUND: &str = "#include <cooperative_groups.h>
    namespace cg = cooperative_groups;
    __device__ __noinline__ void wait() { cg::this_grid().sync(); }
    __device__ __noinline__ void wait_for(cg::thread_group group) { group.sync(); }
    __global__ void any_group() { wait_for(cg::this_grid()); }
    __global__ void pass(unsigned* values) {
        __shared__ unsigned taken;
        for (int round = 0; round < 3; ++round) {
            if (!threadIdx.x) taken = values[(blockIdx.x + 1) % gridDim.x];
            wait();
            if (threadIdx.x == blockDim.x - 1) values[blockIdx.x] = taken;
            wait();
        }
    }
    __global__ void count(unsigned* total) { atomicAdd(total, cg::this_grid().thread_rank() > 0); }";

/// Each block takes its neighbour's value three times over, on the largest grid that can.
pub fn pass_values_round(session: &Session, pass: &Kernel) -> Outcome {
    let grid = pass.resident_grid(Some(128), 0)?;
    let blocks = grid.blocks() as u32;
    let values = session.upload(&(0..blocks).collect::<Vec<_>>())?;
    unsafe { session.launch(pass, grid, (&values,)) }?;
    assert!(blocks > 1);
    assert_eq!(
        session.download(&values)?,
        (0..blocks).map(|block| (block + 3) % blocks).collect::<Vec<_>>()
    );
    Ok(())
}

#[test]
fn a_grid_wide_barrier_runs_or_is_refused_before_it_does() -> Outcome {
    let session = Session::new()?;
    let (module, total) = (session.compile(ROUND)?, session.zeros::<u32>(1)?);
    let pass = module.kernel("pass")?;
    std::thread::scope(|scope| {
        (0..2).for_each(|_| _ = scope.spawn(|| pass_values_round(&session, &pass).unwrap()))
    });

    let most = pass.resident_grid(Some(128), 0)?.blocks();
    let grid = Grid::new(most + 1, 128);
    assert_error!(
        unsafe { session.launch(&pass, grid, (&total,)) },
        BadGrid,
        "grid-wide barrier",
        format!("only {most} can")
    );
    assert_error!(
        unsafe { session.launch(&module.kernel("any_group")?, Grid::new(1 << 20, 32), ()) },
        BadGrid
    );
    // Its neighbour in the module has no such limit.
    unsafe { session.launch(&module.kernel("count")?, grid, (&total,)) }?;
    assert_eq!(session.get(&total, 0)? as usize, (most + 1) * 128 - 1);
    Ok(())
}

#[test]
fn a_block_that_never_reaches_the_barrier_is_a_fault_on_the_cpu() -> Outcome {
    let source = "#include <cooperative_groups.h>
        __global__ void k() { if (blockIdx.x) cooperative_groups::this_grid().sync(); }";
    let outcome = within_a_minute(move || {
        let session = Session::cpu()?;
        unsafe { session.launch(&kernel(&session, source, "k")?, Grid::new(3, 2), ()) }?;
        session.synchronize()
    });
    assert_error!(outcome, Fault, "never reach");
    Ok(())
}

#[test]
fn a_chosen_grid_covers_the_work_within_the_kernels_bounds() -> Outcome {
    let source = "template <int N> __global__ void __launch_bounds__(N) mark(int* v, size_t len) {
            const size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
            if (i < len) v[i] = 1;
        }
        template __global__ void mark<100>(int*, size_t);";
    let session = Session::new()?;
    let mark = kernel(&session, source, "mark<100>")?;
    for len in [0, 1, 33, 100_001] {
        let (grid, marks) = (mark.covering_grid(len)?, session.zeros::<i32>(len)?);
        assert!(grid.threads() <= 100 && grid.blocks() == len.div_ceil(grid.threads()), "{grid}");
        unsafe { session.launch(&mark, grid, (&marks, len)) }?;
        assert_eq!(session.download(&marks)?, vec![1; len]);
    }
    let resident = mark.resident_grid(None, 1024)?;
    assert_eq!(resident, Grid::new(resident.blocks(), resident.threads()).shared_bytes(1024));
    assert!(
        resident.blocks() >= session.device().processors()
            && (32..=100).contains(&resident.threads())
    );
    assert_error!(mark.resident_grid(Some(101), 0), BadGrid, "1 to 100 threads");
    assert_error!(mark.resident_grid(None, 1 << 30), BadGrid, "shared memory");
    session.close()?;
    assert_error!(mark.covering_grid(1), Closed);
    Ok(())
}
