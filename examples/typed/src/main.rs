//! The two wrappers, with a method for each kernel that `build.rs` generated from `kernels/wrappers.cu`.
//!
//! `cargo run -p typed`

use devsession::{Buffer, Grid, Result, Session};
use wrappers::Wrappers;

devsession::include_kernels!(wrappers);

fn wrapper_1(session: &Session, kernels: &Wrappers, input: &[i32]) -> Result<Buffer<i32>> {
    let (mut data, len) = (session.upload(input)?, input.len());
    // SAFETY: the kernel changes `len` values and touches nothing else.
    unsafe { kernels.add5(session, Grid::covering(len), &mut data, len) }?;
    Ok(data) // Stays on the device.
}

fn wrapper_2(session: &Session, kernels: &Wrappers, mut data: Buffer<i32>) -> Result<Vec<i32>> {
    let len = data.len();
    // SAFETY: as above.
    unsafe { kernels.mul5(session, Grid::covering(len), &mut data, len) }?;
    session.download(&data)
}

fn main() -> Result<()> {
    let session = Session::new()?;
    let kernels = Wrappers::load(&session)?;
    let data = wrapper_1(&session, &kernels, &[0; 10])?;
    // The CPU is free to work here.
    let output = wrapper_2(&session, &kernels, data)?;
    assert_eq!(output, [25; 10]);
    println!("{output:?}");
    Ok(())
}
