//! Chunks go up, through a kernel and down on three streams, with no event in sight, timed beside
//! the same calls on one stream. `DEVSESSION_TRACE=overlap.json` writes its timeline.

use devsession::{Grid, Result, Session, Stream};
use std::time::Instant;

const CHUNKS: usize = 16;
const CHUNK: usize = 2 << 20;

fn main() -> Result<()> {
    let session = Session::new()?;
    let add5 = session.compile(include_str!("../kernels/wrappers.cu"))?.kernel("add5")?;
    let (mut input, mut output) =
        (session.pinned::<i32>(CHUNKS * CHUNK)?, session.pinned::<i32>(CHUNKS * CHUNK)?);
    (0..).zip(input.as_mut_slice()?).for_each(|(index, value)| *value = index);
    let data = session.zeros::<i32>(CHUNKS * CHUNK)?;
    session.label(&data, "data")?;

    let mut run = |[up, work, down]: [&Stream; 3]| -> Result<_> {
        output.as_mut_slice()?.fill(0);
        session.synchronize()?;
        let start = Instant::now();
        for range in (0..CHUNKS).map(|chunk| chunk * CHUNK..(chunk + 1) * CHUNK) {
            let chunk = data.slice(range.clone())?;
            up.write(chunk, input.slice(range.clone())?)?;
            // SAFETY: the kernel changes `len` values and touches nothing else.
            unsafe { work.launch(&add5, Grid::covering(CHUNK / 4), (chunk, chunk.len())) }?;
            down.download_into(chunk, output.slice_mut(range)?)?;
        }
        let (result, time) = (output.as_slice()?, start.elapsed());
        assert!((5..).zip(result).all(|(expected, &value)| value == expected));
        Ok(time)
    };

    let streams = [session.stream()?, session.stream()?, session.stream()?];
    run(streams.each_ref())?; // Warms up.
    let (serial, overlapped) = (run([&session; 3])?, run(streams.each_ref())?);
    println!("{}", session.device());
    println!("One stream: {serial:.2?}. Three streams: {overlapped:.2?}. Both are right.");
    Ok(())
}
