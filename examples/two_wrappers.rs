//! Two wrappers share a buffer: the first uploads and adds 5, and the second multiplies by 5 and
//! downloads.
//!
//! `cargo run --release --example two_wrappers -- [LENGTH] [pageable|pinned]`

use devsession::{Buffer, Error, Grid, HostSource, Kernel, Pinned, Result, Session};
use std::time::Instant;

/// The kernels handle four values in each thread.
fn apply(session: &Session, kernel: &Kernel, data: &Buffer<i32>) -> Result<()> {
    // SAFETY: both kernels change `len` values and touch nothing else.
    unsafe { session.launch(kernel, Grid::covering(data.len().div_ceil(4)), (data, data.len())) }
}

fn wrapper_1(session: &Session, add5: &Kernel, input: impl HostSource<i32>) -> Result<Buffer<i32>> {
    let data = session.upload(input)?;
    apply(session, add5, &data)?;
    Ok(data) // Stays on the device.
}

fn wrapper_2(session: &Session, mul5: &Kernel, data: Buffer<i32>) -> Result<Vec<i32>> {
    apply(session, mul5, &data)?;
    session.download(&data) // Dropping `data` frees it.
}

/// The same into pinned memory. It returns at once, and looking at the output waits.
fn wrapper_2_pinned(
    session: &Session,
    mul5: &Kernel,
    data: Buffer<i32>,
    output: &mut Pinned<i32>,
) -> Result<()> {
    apply(session, mul5, &data)?;
    session.download_into(&data, output)
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let (mut len, mut memory) = (10, "pageable".to_owned());
    for arg in std::env::args().skip(1) {
        match &*arg {
            "pageable" | "pinned" => memory = arg,
            _ => len = arg.parse().map_err(|_| "usage: two_wrappers [LENGTH] [pageable|pinned]")?,
        }
    }
    let session = Session::new()?;
    let module = match session.compile(include_str!("../kernels/wrappers.cu")) {
        // A machine with a driver but no toolkit can't compile, but it can load PTX.
        Err(Error::NoNvrtc { .. }) => session.load(include_str!("../kernels/wrappers.ptx"))?,
        compiled => compiled?,
    };
    let (add5, mul5) = (module.kernel("add5")?, module.kernel("mul5")?);
    println!("{}", session.device());

    // The first ten values are zeros.
    let value = |index: usize| (index / 10) as i32;
    let mut input = vec![];
    input.try_reserve_exact(len)?;
    input.extend((0..len).map(value));
    let mut pinned = (memory == "pinned").then(|| session.pinned::<i32>(len)).transpose()?;
    if let Some(pinned) = &mut pinned {
        pinned.as_mut_slice()?.copy_from_slice(&input);
    }

    let start = Instant::now();
    let data = match &pinned {
        Some(pinned) => wrapper_1(&session, &add5, pinned)?,
        None => wrapper_1(&session, &add5, &input)?,
    };
    // Meanwhile, the CPU does work of its own.
    let sample: i64 = input.iter().take(10_000).map(|&value| i64::from(value)).sum();
    let pageable;
    let output = match &mut pinned {
        Some(pinned) => {
            wrapper_2_pinned(&session, &mul5, data, pinned)?;
            pinned.as_slice()?
        }
        None => {
            pageable = wrapper_2(&session, &mul5, data)?;
            &pageable
        }
    };
    let time = start.elapsed();

    assert!(
        output.iter().copied().eq(input.iter().map(|value| value.wrapping_add(5).wrapping_mul(5)))
    );
    println!("{:?}{}", &output[..len.min(10)], if len > 10 { " ..." } else { "" });
    println!("All {len} values are right, through {memory} memory, in {time:.2?}.");
    println!("Between the wrappers, the CPU summed a sample of the input to {sample}.");
    Ok(session.close()?)
}
