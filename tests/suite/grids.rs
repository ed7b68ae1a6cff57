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
    __global__ void count(unsigned* total) { atomicAdd(total, cg::this_grid().thread_rank() > 0); }
    __global__ void count_in_step(unsigned* total) { wait_for(cg::this_thread_block()); atomicAdd(total, cg::this_grid().thread_rank() == 0); }";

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
    unsafe { session.launch(&module.kernel("count_in_step")?, grid, (&total,)) }?;
    assert_eq!(session.get(&total, 0)? as usize, (most + 1) * 128);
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

const CLUSTERED: &str = "#include <cooperative_groups.h>
    __device__ void take_from_next(int* out) {
        __shared__ int own;
        if (!out) __trap();
        auto cluster = cooperative_groups::this_cluster();
        own = blockIdx.y * gridDim.x + blockIdx.x, cluster.sync();
        out[own] = *cluster.map_shared_rank(&own, (cluster.block_rank() + 1) % cluster.num_blocks());
        cluster.sync();
    }
    __global__ void any(int* out) { take_from_next(out); }
    __global__ void __cluster_dims__(8) eight(int* out) { take_from_next(out); }
    __global__ void __cluster_dims__() some(int* out) { take_from_next(out); }";

#[test]
fn a_cluster_that_does_not_suit_its_grid_is_refused() -> Outcome {
    let session = Session::new()?;
    let (k, count) = (
        kernel(&session, "__global__ void k(int* n) { atomicAdd(n, 1); }", "k")?,
        session.zeros::<i32>(1)?,
    );
    let launch = |grid| unsafe { session.launch(&k, grid, (&count,)) };
    assert_error!(launch(Grid::new(6, 1).cluster(4)), BadGrid, "in clusters of 4", "multiple");
    assert_error!(launch(Grid::new(8, 1).cluster((2, 2))), BadGrid, "multiple");
    for size in [0, -1, 32, 65_537] {
        assert_error!(launch(Grid::new(32, 1).cluster(size)), BadGrid, "1 to 16 blocks");
    }
    launch(Grid::new(0, 1).cluster(2)).and(launch(Grid::new((4, 2), 1).cluster((2, 2))))?;
    assert_eq!(session.get(&count, 0)?, 8);
    Ok(())
}

gpu_tests! {
    fn a_grid_wide_barrier_is_found_in_every_kind_of_compiled_code() -> Outcome {
        let (session, kinds) = (Session::cuda(0)?, ["-cubin", "-cubin -G", "-cubin -rdc=true", "-ptx -G"]);
        let build = |kind| move || crate::compiled_code::nvcc(ROUND, &format!("{kind} -arch=native"));
        let images = std::thread::scope(|scope| kinds.map(|kind| scope.spawn(build(kind))).map(|built| built.join().unwrap()));
        for (kind, image) in kinds.into_iter().zip(images) {
            println!("{kind}");
            let (module, total, large) = (session.load(image)?, session.zeros::<u32>(1)?, Grid::new(10_000, 128));
            pass_values_round(&session, &module.kernel("pass")?)?;
            assert_error!(unsafe { session.launch(&module.kernel("pass")?, large, (&total,)) }, BadGrid, "grid-wide barrier");
            unsafe { session.launch(&module.kernel("count")?, large, (&total,)) }?;
            assert_eq!(session.get(&total, 0)?, 10_000 * 128 - 1);
        }
        Ok(())
    }

    fn clusters_run_from_source_from_a_cubin_and_in_a_replay() -> Outcome {
        let session = Session::cuda(0)?;
        let cubin = crate::compiled_code::nvcc(CLUSTERED, "-cubin -arch=native");
        for module in [session.compile(CLUSTERED)?, session.load(cubin)?] {
            let out = session.zeros::<i32>(1024)?;
            let launch = |stream: &devsession::Stream, name, grid| unsafe { stream.launch(&module.kernel(name)?, grid, (&out,)) };
            let check = |blocks: i32, size: i32| {
                let expected = (0..blocks).map(|block| block / size * size + (block + 1) % size);
                assert_eq!(session.download(out.slice(..blocks as usize)?)?, Vec::from_iter(expected));
                session.fill(&out, 0)
            };
            for blocks in [8, 248, 256, 264, 1024] {
                launch(&session, "eight", Grid::new(blocks, 1024)).and(check(blocks, 8))?;
            }
            for size in [1, 2, 16] {
                launch(&session, "any", Grid::new(64, 32).cluster(size)).and(check(64, size))?;
            }
            let (recording, ()) = session.recording(|recorded| {
                launch(recorded, "eight", Grid::new(8, 32)).and(launch(recorded, "some", Grid::new(64, 32).cluster(4)))
            })?;
            unsafe { session.replay(&recording) }.and(check(64, 4))?;
            assert_error!(launch(&session, "eight", Grid::new(12, 32)), BadGrid, "multiple");
            assert_error!(launch(&session, "eight", Grid::new(16, 32).cluster(4)), BadGrid, "clusters of 8");
            assert_error!(launch(&session, "some", Grid::new(16, 32)), BadGrid, "`Grid::cluster`");
            let eight = module.kernel("eight")?;
            assert_eq!([eight.covering_grid(100)?.blocks() % 8, eight.resident_grid(None, 0)?.blocks() % 8], [0, 0]);
        }
        Ok(())
    }
}
