//! What ordinary kernels use gives the same results on both backends.

use crate::support::*;
use devsession::{Grid, Session};

/// Runs `body` with `t` as the thread's rank in the grid, and returns each thread's `out[t]`.
fn per_thread(grid: Grid, threads: usize, body: &str) -> devsession::Result<Vec<i32>> {
    let session = Session::new()?;
    let source = format!(
        "__global__ void k(int* out) {{ const int t = blockIdx.x * blockDim.x + threadIdx.x; {body} }}"
    );
    let out = session.zeros::<i32>(threads)?;
    unsafe { session.launch(&kernel(&session, &source, "k")?, grid, (&out,)) }?;
    session.download(&out)
}

#[test]
fn shared_memory_and_barriers_reduce_each_block() -> Outcome {
    let body = "__shared__ int sums[128];
        sums[threadIdx.x] = t;
        for (int step = 64; step; step /= 2) {
            __syncthreads();
            if (threadIdx.x < step) sums[threadIdx.x] += sums[threadIdx.x + step];
        }
        const int odd = __syncthreads_count(t % 2), all = __syncthreads_and(t != 5), any = __syncthreads_or(t == 5);
        if (threadIdx.x == 0) out[blockIdx.x] = sums[0] * 1000 + odd * 4 + 2 * !!all + !!any;";
    assert_eq!(per_thread(Grid::new(3, 128), 3, body)?, [8_128_257, 24_512_258, 40_896_258]);
    Ok(())
}

#[test]
fn warps_shuffle_and_vote() -> Outcome {
    let body = "int* mine = out + 8 * t;
        mine[0] = __shfl_sync(~0u, t, 3, 8);
        mine[1] = __shfl_up_sync(~0u, t, 2);
        mine[2] = __shfl_down_sync(~0u, (double)t, 5, 16);
        mine[3] = __shfl_xor_sync(~0u, t, 1);
        mine[4] = __ballot_sync(~0u, t % 4 == 0);
        mine[5] = !!__any_sync(~0u, t == 40) + 2 * !!__all_sync(~0u, t < 32);
        mine[6] = __popc(__match_any_sync(~0u, t % 32 / 5));
        __syncwarp();
        if (t % 2) mine[7] = __shfl_sync(0xaaaaaaaa, t, 1);";
    let expected = (0..64).flat_map(|t| {
        let (up, down) = (if t % 32 < 2 { t } else { t - 2 }, if t % 16 < 11 { t + 5 } else { t });
        let (votes, peers) = (if t < 32 { 2 } else { 1 }, if t % 32 < 30 { 5 } else { 2 });
        [t / 8 * 8 + 3, up, down, t ^ 1, 0x1111_1111, votes, peers, t % 2 * (t / 32 * 32 + 1)]
    });
    assert_eq!(per_thread(Grid::new(1, 64), 512, body)?, expected.collect::<Vec<_>>());
    Ok(())
}

#[test]
fn atomics_count_across_blocks() -> Outcome {
    let body = "atomicAdd(out, 1); atomicMax(out + 1, t); atomicMin(out + 2, -t); atomicOr(out + 3, 1 << t % 8);
        atomicInc((unsigned*)out + 4, 999); atomicAdd((float*)out + 5, 1.0f); atomicAdd((unsigned long long*)(out + 6), 1ull << 32);
        if (t < 64) for (int seen = 0, was; (was = atomicCAS(out + 8, seen, seen + 2)) != seen;) seen = was;";
    let n = 600 * 256;
    let expected = [n, n - 1, 1 - n, 255, n % 1000, (n as f32).to_bits() as i32, 0, n, 128];
    assert_eq!(per_thread(Grid::new(600, 256), 9, body)?, expected);
    Ok(())
}

#[test]
fn vectors_maths_and_intrinsics_agree() -> Outcome {
    let body = "const float x = t + 4;
        const float3 v = make_float3(sqrtf(x), fmaxf(x, 7), __fdividef(8, x));
        const uchar4 bytes = make_uchar4(1, 2, 3, 4);
        const int results[] = {
            int(v.x + v.y + v.z), bytes.w + (int)alignof(int4), (int)rintf(expf(logf(x))), (int)rint(pow(2.0, x)),
            __popc(0xf0 + t), __clz(1 + t), __ffs(8 + t), (int)(__brev(1 + t) >> 28), __float2int_rn(x + 0.5f),
            __float2int_rz(x * 1e20f), __float_as_int(x) >> 23, (int)__umulhi(1u << 31, 6 + t), min(t, -3) + abs(t - 9),
            (int)__byte_perm(0x04030201, t, 0x0123), __ldg(out + 15) + warpSize};
        for (int i = 0; i < 15; ++i) out[i] = results[i];";
    assert_eq!(
        per_thread(Grid::new(1, 1), 16, body)?,
        [11, 20, 4, 16, 4, 31, 4, 8, 4, i32::MAX, 129, 3, 6, 0x0102_0304, 32, 0]
    );
    Ok(())
}

#[test]
fn qualifiers_classes_and_new_work() -> Outcome {
    let source = "
        struct __align__(16) Counter {
            int count;
            __host__ __device__ Counter(int start) : count(start) {}
            __device__ __forceinline__ int next() { return ++count; }
        };
        __constant__ int step = 3;
        constexpr int BASE = 10;
        template <class T> __device__ __noinline__ T triangle(T n) { return n ? n + triangle(n - 1) : 0; }
        __global__ void k(int* out) {
            Counter* counter = new Counter(BASE);
            #pragma unroll
            for (int i = 0; i < 2; ++i) out[i] = counter->next() + triangle(step);
            delete counter;
            int room[2];
            out[0] += *new (room) int[2]();
        }";
    let session = Session::new()?;
    let out = session.zeros::<i32>(2)?;
    unsafe { session.launch(&kernel(&session, source, "k")?, Grid::new(1, 1), (&out,)) }?;
    assert_eq!(session.download(&out)?, [17, 18]);
    Ok(())
}

#[test]
fn every_half_converts_as_the_half_crate_does() -> Outcome {
    use half::f16;
    let source = "#include <cuda_fp16.h>
        __global__ void k(__half* halves, float* floats) {
            const int t = blockIdx.x * blockDim.x + threadIdx.x;
            floats[t] = __half2float(halves[t]);
            halves[t] = __float2half(floats[t] * 1.25f);
        }";
    let (session, all) = (Session::new()?, (0..=u16::MAX).map(f16::from_bits).collect::<Vec<_>>());
    let (halves, floats) = (session.upload(&all)?, session.zeros::<f32>(all.len())?);
    unsafe {
        session.launch(
            &kernel(&session, source, "k")?,
            Grid::covering(all.len()),
            (&halves, &floats),
        )
    }?;
    let same =
        |one: f32, other: f32| one.to_bits() == other.to_bits() || one.is_nan() && other.is_nan();
    for ((half, float), scaled) in
        all.iter().zip(session.download(&floats)?).zip(session.download(&halves)?)
    {
        assert!(
            same(float, half.to_f32())
                && same(scaled.to_f32(), f16::from_f32(float * 1.25).to_f32()),
            "{half}"
        );
    }
    Ok(())
}

#[test]
fn more_threads_wait_at_barriers_than_a_process_can_have_stacks() -> Outcome {
    // Each block stays at its barriers long enough for all of the others to have started.
    let source = "__global__ void wait(int* done) {
        for (int round = 0; round < 300; ++round) __syncthreads();
        atomicAdd(done, 1); }";
    let session = Session::new()?;
    let (wait, done) = (kernel(&session, source, "wait")?, session.zeros::<i32>(64)?);
    let streams = (0..64).map(|_| session.stream()).collect::<Result<Vec<_>, _>>()?;
    for (index, stream) in streams.iter().enumerate() {
        unsafe { stream.launch(&wait, Grid::new(1, 1024), (done.slice(index..=index)?,)) }?;
    }
    assert_eq!(session.download(&done)?, [1024; 64]);
    Ok(())
}

#[test]
fn printf_reaches_standard_output() {
    let printed = in_child(&[], || {
        Ok(per_thread(Grid::new(1, 2), 1, r#"printf("thread %d has %.1f\n", t, t / 2.0);"#)
            .map(drop)?)
    });
    printed.inspect(|printed| assert!(printed.contains("thread 1 has 0.5"), "{printed}"));
}

#[test]
fn a_launch_ends_while_another_thread_holds_a_c_stream() {
    unsafe extern "C" {
        fn flockfile(file: *mut libc::FILE);
        fn funlockfile(file: *mut libc::FILE);
    }
    in_child(&[], || {
        let session = Session::cpu()?;
        let nothing = kernel(&session, "__global__ void nothing() {}", "nothing")?;
        // `getchar` holds this lock for as long as it waits.
        let file = unsafe { libc::fopen(c"/dev/null".as_ptr(), c"r".as_ptr()) };
        unsafe { flockfile(file) };
        let launch =
            move || unsafe { session.launch(&nothing, Grid::new(1, 1), ()) }.and(session.close());
        let launched = within_a_minute(launch);
        unsafe { funlockfile(file) };
        Ok(launched?)
    });
}
