//! From source to kernels that are ready to launch: the first time, and in the next process.

use crate::race::{Clock, Outcome, Race};
use crate::rig::check;
use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::{CompileOptions, compile_ptx_with_opts};
use devsession::{Grid, Session};
use std::process::Command;
use std::time::Instant;

/// Tells a child of this group which source to compile.
const SEED: &str = "DEVSESSION_BENCH_SEED";
const KERNELS: usize = 20;

/// Kernels that each store `seed`. No cache has seen a source with a new one.
fn source(kernels: usize, groups: bool, seed: u32) -> String {
    let (header, sum) = match groups {
        true => (
            "#include <cooperative_groups.h>\n#include <cooperative_groups/reduce.h>\nnamespace cg = cooperative_groups;",
            "sum = cg::reduce(cg::tiled_partition<32>(cg::this_thread_block()), sum, cg::plus<float>());",
        ),
        false => ("", "for (int by = 16; by; by /= 2) sum += __shfl_xor_sync(~0u, sum, by);"),
    };
    let kernel = |index| {
        format!(
            "extern \"C\" __global__ void k{index}(unsigned* mark, float* rows, int width) {{
                float* row = rows + blockIdx.x * width, sum = 0;
                for (int i = threadIdx.x; i < width; i += 32) sum += expf(row[i] * {index}.5f);
                {sum}
                for (int i = threadIdx.x; i < width; i += 32) row[i] = tanhf(row[i]) * rsqrtf(sum);
                *mark = {seed}u;
            }}"
        )
    };
    (0..kernels).map(kernel).fold(header.into(), |all, kernel| format!("{all}\n{kernel}"))
}

fn ours(session: &Session, clock: &mut Clock, kernels: usize, groups: bool, seed: u32) -> Outcome {
    let source = source(kernels, groups, seed);
    let all = clock.time(|| {
        let module = session.compile(&source)?;
        Ok((0..kernels)
            .map(|index| module.kernel(&format!("k{index}")))
            .collect::<Result<Vec<_>, _>>()?)
    })?;
    // A child process times this whole function, so the mark is left for the session to free.
    let mark = session.zeros::<u32>(1)?.into_handle();
    unsafe {
        session.launch(&all[kernels - 1], Grid::new(1, 32), (mark, devsession::Arg::NULL, 0))
    }?;
    check(session.get(mark, 0)? == seed)
}

fn cudarc(clock: &mut Clock, kernels: usize, groups: bool) -> Outcome {
    let (context, seed) = (CudaContext::new(0)?, fastrand::u32(..));
    let (major, minor) = context.compute_capability()?;
    let toolkit = std::env::var("CUDA_HOME").unwrap_or("/usr/local/cuda".into());
    let options = CompileOptions {
        include_paths: vec![format!("{toolkit}/include"), format!("{toolkit}/include/cccl")],
        options: vec![format!("-arch=compute_{major}{minor}")],
        ..CompileOptions::default()
    };
    let source = source(kernels, groups, seed);
    let all = clock.time(|| {
        let module = context.load_module(compile_ptx_with_opts(&source, options)?)?;
        Ok((0..kernels)
            .map(|index| module.load_function(&format!("k{index}")))
            .collect::<Result<Vec<_>, _>>()?)
    })?;
    let stream = context.default_stream();
    let mut mark = stream.alloc_zeros::<u32>(1)?;
    let config = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (32, 1, 1), shared_mem_bytes: 0 };
    unsafe {
        stream.launch_builder(&all[kernels - 1]).arg(&mut mark).arg(&0u64).arg(&0).launch(config)
    }?;
    check(stream.clone_dtoh(&mark)? == [seed])
}

pub fn run() -> Outcome {
    if let Ok(seed) = std::env::var(SEED) {
        let (session, seed) = (Session::cuda(0)?, seed.parse()?);
        let start = Instant::now();
        ours(&session, &mut Clock::default(), KERNELS, true, seed)?;
        println!("{}", start.elapsed().as_secs_f64());
        return Ok(());
    }
    let cache = tempfile::tempdir()?;
    let session = Session::builder().cuda(0).compile_cache(Some(cache.path().into())).open()?;
    for (work, kernels, groups, rounds) in [
        ("A cold compile of 1 kernel", 1, false, 15),
        ("A cold compile of 20 kernels", KERNELS, false, 7),
        ("A cold compile of 20 kernels with cooperative groups", KERNELS, true, 3),
    ] {
        Race::new(work, |clock| ours(&session, clock, kernels, groups, fastrand::u32(..)))
            .beside("cudarc", 1.0 / 1.2, |clock| cudarc(clock, kernels, groups))
            .run(rounds)?;
    }

    let in_new_process = |clock: &mut Clock, seed: u32| {
        let mut child = Command::new(std::env::current_exe()?);
        child
            .args(["--child", "compiling"])
            .env(SEED, seed.to_string())
            .env("DEVSESSION_CACHE", cache.path());
        let seconds = String::from_utf8(child.output()?.stdout)?.trim().parse()?;
        clock.add(seconds, seconds);
        Ok(())
    };
    let known = fastrand::u32(..);
    Race::new("The last of those and its first launch, in the next process", |clock| {
        in_new_process(clock, known)
    })
    .beside("devsession, cold", 50.0, |clock| in_new_process(clock, fastrand::u32(..)))
    .run(3)
    .map(drop)
}
