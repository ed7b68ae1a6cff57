//! The two wrappers over twice as much data as the session's budget holds. They are written as if it
//! all fitted: the session moves what was used longest ago to the host, and brings it back.
//!
//! `cargo run --release --example spill -- [BUDGET_IN_MIB]`

use devsession::{Buffer, Grid, Kernel, Result, Session};

const BUFFERS: usize = 16;

fn apply(session: &Session, kernel: &Kernel, data: &Buffer<i32>) -> Result<()> {
    // SAFETY: both kernels change `len` values and touch nothing else.
    unsafe { session.launch(kernel, Grid::covering(data.len().div_ceil(4)), (data, data.len())) }
}

fn wrapper_1(session: &Session, add5: &Kernel, input: &[i32]) -> Result<Buffer<i32>> {
    let data = session.upload(input)?;
    apply(session, add5, &data)?;
    Ok(data)
}

fn wrapper_2(session: &Session, mul5: &Kernel, data: Buffer<i32>) -> Result<Vec<i32>> {
    apply(session, mul5, &data)?;
    session.download(&data)
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let mib = std::env::args()
        .nth(1)
        .map_or(Ok(64), |arg| arg.parse::<std::num::NonZeroU32>().map(u32::from));
    let budget = (mib.map_err(|_| "usage: spill [BUDGET_IN_MIB]")? as usize) << 20;
    let session = Session::builder().budget(budget).spill(2 * budget).open()?;
    let module = session.compile(include_str!("../kernels/wrappers.cu"))?;
    let (add5, mul5) = (module.kernel("add5")?, module.kernel("mul5")?);
    println!("{}", session.device());

    let len = 2 * budget / BUFFERS / size_of::<i32>();
    let input = |part: usize| (0..len).map(move |index| (part * len + index) as i32);
    let first = |part| wrapper_1(&session, &add5, &input(part).collect::<Vec<_>>());
    let parts = (0..BUFFERS).map(first).collect::<Result<Vec<_>>>()?;
    let between = session.stats()?;
    assert!(between.reserved_bytes <= budget && between.spilled_bytes >= budget);
    println!(
        "Between the wrappers, {} MiB are live under a budget of {} MiB, and {} buffers are on the host.",
        between.live_bytes >> 20,
        budget >> 20,
        between.spilled_buffers
    );

    for (part, data) in parts.into_iter().enumerate() {
        let expected = input(part).map(|value| value.wrapping_add(5).wrapping_mul(5));
        assert!(wrapper_2(&session, &mul5, data)?.into_iter().eq(expected));
    }
    let end = session.stats()?;
    println!(
        "All {} values are right. {} MiB went to the host, and {} MiB came back.",
        BUFFERS * len,
        end.copied_out_bytes >> 20,
        end.copied_back_bytes >> 20
    );
    Ok(session.close()?)
}
