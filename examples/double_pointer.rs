//! An `int**` matrix goes to a kernel as it is, and comes back.

use devsession::{Grid, Result, Session};

const SOURCE: &str = "
    __global__ void add_place(int** matrix) { matrix[blockIdx.x][threadIdx.x] += 10 * blockIdx.x + threadIdx.x; }
    __global__ void swap_rows(int** matrix, int one, int other) {
        int* held = matrix[one];
        matrix[one] = matrix[other];
        matrix[other] = held;
    }";

fn main() -> Result<()> {
    let session = Session::new()?;
    let module = session.compile(SOURCE)?;
    let matrix = session.upload_rows(&vec![vec![100; 4]; 3])?;
    // SAFETY: the matrix has 3 rows of 4.
    unsafe {
        session.launch(&module.kernel("add_place")?, Grid::new(3, 4), (&matrix,))?;
        session.launch(&module.kernel("swap_rows")?, Grid::new(1, 1), (&matrix, 0, 2))?;
    }
    let result = session.download_rows(&matrix)?.to_vecs();
    println!("{result:?}");
    assert_eq!(result, [[120, 121, 122, 123], [110, 111, 112, 113], [100, 101, 102, 103]]);
    Ok(())
}
