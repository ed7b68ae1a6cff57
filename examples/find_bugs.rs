//! Finds three ordinary bugs in kernels with no GPU, each with its line, its thread and its buffer.

use devsession::{Check, Grid, Result, Session};

const SOURCE: &str = "
__global__ void no_bounds_test(const float* in, float* out) {
    out[threadIdx.x] = 2 * in[threadIdx.x];
}
__global__ void never_cleared(const float* in, float* out) {
    if (threadIdx.x < 100) out[threadIdx.x] += in[threadIdx.x];
}
__global__ void no_barrier(const float* in, float* out) {
    __shared__ float tile[100];
    if (threadIdx.x < 100) tile[threadIdx.x] = in[threadIdx.x];
    if (threadIdx.x < 100) out[threadIdx.x] = tile[threadIdx.x / 2];
}";

fn main() -> Result<()> {
    let session = Session::builder().cpu().check(Check::Guards).open()?;
    let (module, input) = (session.compile(SOURCE)?, session.upload(&[1.0f32; 100])?);
    session.label(&input, "input")?;
    for name in ["no_bounds_test", "never_cleared", "no_barrier"] {
        // SAFETY: the host never reads it.
        let output = unsafe { session.alloc::<f32>(100) }?;
        session.label(&output, "output")?;
        // SAFETY: each kernel is unsound, and the checking mode stops it before the access that would do harm.
        let outcome =
            unsafe { session.launch(&module.kernel(name)?, Grid::new(1, 128), (&input, &output)) };
        println!("{}\n", outcome.expect_err("it has a bug"));
    }
    Ok(())
}
