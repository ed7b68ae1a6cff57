//! Asks for the size, then runs: each thread writes the decimal digits of a number's cube.

use devsession::{Grid, Result, Session};

const SOURCE: &str = "
    #include <devsession.cuh>
    __device__ int cube() { return threadIdx.x * threadIdx.x * threadIdx.x; }
    __device__ int count_digits() { int count = 1; for (int n = cube(); n >= 10; n /= 10) ++count; return count; }
    __device__ void write_digits(char* to) { for (int i = count_digits(), n = cube(); i--; n /= 10) to[i] = '0' + n % 10; }

    // One kernel for both passes, with the header's checked call.
    __global__ void digits(devsession::Arena<char> out) {
        if (char* to = out.take(threadIdx.x, count_digits())) write_digits(to);
    }

    // Two kernels that know nothing of the library.
    __global__ void count(int* counts) { counts[threadIdx.x] = count_digits(); }
    __global__ void fill(char** rows) { write_digits(rows[threadIdx.x]); }";

fn main() -> Result<()> {
    let session = Session::new()?;
    let (module, grid) = (session.compile(SOURCE)?, Grid::new(1, 100));

    // SAFETY: each thread writes only the row that it was given.
    let checked = session.size_query::<u8>(100, |arena| unsafe {
        session.launch(&module.kernel("digits")?, grid, (arena,))
    })?;

    let counts = session.zeros::<i32>(100)?;
    // SAFETY: there is a count for each thread.
    unsafe { session.launch(&module.kernel("count")?, grid, (&counts,)) }?;
    let unchecked = session.rows_from_counts::<u8, _>(&counts)?;
    // SAFETY: each thread writes as many digits as it counted.
    unsafe { session.launch(&module.kernel("fill")?, grid, (&unchecked,)) }?;

    for rows in [&checked, &unchecked] {
        let host = session.download_rows(rows)?;
        println!(
            "{} digits; 99 cubed is {}",
            host.values().len(),
            String::from_utf8_lossy(&host[99])
        );
        assert!((0u32..).zip(host.iter()).all(|(n, row)| row == n.pow(3).to_string().as_bytes()));
    }
    Ok(())
}
