//! Reads and writes `__constant__` and `__device__` variables by name.

use devsession::{Grid, Result, Session};

const SOURCE: &str = "
    __constant__ int weights[4] = {1, 1, 1, 1};
    __device__ int* values;
    __device__ int total;
    __global__ void weigh() { atomicAdd(&total, weights[threadIdx.x] * values[threadIdx.x]); }";

fn main() -> Result<()> {
    let session = Session::new()?;
    let module = session.compile(SOURCE)?;
    session.write(module.symbol::<i32>("weights")?.slice(2..)?, &[10, 100])?;
    let values = session.upload(&[1, 2, 3, 4])?;
    session.store_address(module.symbol("values")?, &values)?;
    // SAFETY: `values` points to one element for each thread.
    unsafe { session.launch(&module.kernel("weigh")?, Grid::new(1, 4), ()) }?;

    let total: i32 = session.get(module.symbol("total")?, 0)?;
    println!("total = {total}");
    assert_eq!(total, 433);
    Ok(())
}
