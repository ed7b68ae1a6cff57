//! The CPU backend's time for ordinary kernels, without checks and with them. Each is the best of five runs.

use devsession::{Check, Grid, Result, Session};
use std::time::{Duration, Instant};

const SIDE: usize = 256;
const LEN: usize = 1 << 22;

const SOURCE: &str = "
    #define KERNEL(name) __global__ void name(const float* in, float* out, int n, int side)
    #define I (blockIdx.x * blockDim.x + threadIdx.x)
    #define X (blockIdx.x * 16 + threadIdx.x)
    #define Y (blockIdx.y * 16 + threadIdx.y)
    KERNEL(saxpy) { if (I < n) out[I] = 2 * in[I] + out[I]; }
    KERNEL(stencil) { if (I > 0 && I < n - 1) out[I] = in[I - 1] + 2 * in[I] + in[I + 1]; }
    KERNEL(histogram) { if (I < n) atomicAdd((int*)out + (int)in[I], 1); }
    KERNEL(mandelbrot) {
        float x = 0, y = 0;
        int steps = 0;
        for (float t; x * x + y * y < 4 && steps < 500; ++steps) t = x * x - y * y + X * 2.5f / side - 2, y = 2 * x * y + Y * 2.f / side - 1, x = t;
        out[Y * side + X] = steps;
    }
    KERNEL(matrix_product) {
        float sum = 0;
        for (int k = 0; k < side; ++k) sum += in[Y * side + k] * in[k * side + X];
        out[Y * side + X] = sum;
    }
    KERNEL(tiled_product) {
        __shared__ float a[16][16], b[16][16];
        float sum = 0;
        for (int start = 0; start < side; start += 16) {
            a[threadIdx.y][threadIdx.x] = in[Y * side + start + threadIdx.x], b[threadIdx.y][threadIdx.x] = in[(start + threadIdx.y) * side + X];
            __syncthreads();
            for (int k = 0; k < 16; ++k) sum += a[threadIdx.y][k] * b[k][threadIdx.x];
            __syncthreads();
        }
        out[Y * side + X] = sum;
    }
    KERNEL(shared_reduction) {
        __shared__ float sums[256];
        sums[threadIdx.x] = in[I];
        for (int half = 128; __syncthreads(), half; half /= 2) if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
        if (threadIdx.x == 0) out[blockIdx.x] = sums[0];
    }
    KERNEL(warp_reduction) {
        float sum = in[I];
        for (int by = 16; by; by /= 2) sum += __shfl_down_sync(~0u, sum, by);
        if (threadIdx.x % 32 == 0) out[I / 32] = sum;
    }";

/// A module with `volatile` anywhere in it is compiled otherwise.
const VOLATILE: &str = "__global__ void unused(volatile int* flag) { *flag = 1; }";

fn measure(check: Check, source: &str, name: &str, grid: Grid) -> Result<(Duration, Vec<u32>)> {
    let session = Session::builder().cpu().check(check).open()?;
    let kernel = session.compile(source)?.kernel(name)?;
    let input = session.upload(&Vec::from_iter((0..LEN).map(|index| (index * 7 % 251) as f32)))?;
    let (out, mut best) = (session.zeros::<f32>(LEN)?, Duration::MAX);
    for _ in 0..5 {
        session.synchronize()?;
        let start = Instant::now();
        // SAFETY: each kernel stays within `LEN` values.
        unsafe { session.launch(&kernel, grid, (&input, &out, LEN, SIDE)) }?;
        session.synchronize()?;
        best = best.min(start.elapsed());
    }
    Ok((best, session.download(out.handle().cast()?)?))
}

fn main() -> Result<()> {
    let (line, short) = (Grid::covering(LEN), Grid::covering(LEN / 16));
    let square = Grid::new((SIDE / 16, SIDE / 16), (16, 16));
    let kernels = [
        ("saxpy", line),
        ("stencil", line),
        ("histogram", line),
        ("mandelbrot", square),
        ("matrix_product", square),
        ("tiled_product", square),
        ("shared_reduction", short),
        ("warp_reduction", short),
    ];
    println!("{:18}{:>10}{:>18}{:>10}", "kernel", "ms", "beside volatile", "checked");
    for (name, grid) in kernels {
        let (plain, expected) = measure(Check::Off, SOURCE, name, grid)?;
        let ratio = |check, source: &str| {
            let (time, result) = measure(check, source, name, grid)?;
            assert!(result == expected, "{name} gives another result");
            Ok::<_, devsession::Error>(time.div_duration_f64(plain))
        };
        let (beside, checked) =
            (ratio(Check::Off, &[SOURCE, VOLATILE].concat())?, ratio(Check::Guards, SOURCE)?);
        println!("{name:18}{:>10.2}{beside:>17.2}×{checked:>9.1}×", plain.as_secs_f64() * 1e3);
    }
    Ok(())
}
