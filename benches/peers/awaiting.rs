//! A small request that is awaited under tokio, beside the same one that blocks.

use crate::race::{Outcome, Race, limit};
use crate::rig::*;
use devsession::{Grid, Session};

const REPEATS: usize = 2000;

pub fn run() -> Outcome {
    let session = Session::cuda(0)?;
    let add5 = session.compile(include_str!("../../kernels/wrappers.cu"))?.kernel("add5")?;
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    let (input, data) = (vec![1; 1024], session.zeros::<i32>(1024)?);
    let launch = || unsafe { session.launch(&add5, Grid::covering(1024), (&data, data.len())) };
    let awaited = async || {
        for _ in 0..REPEATS {
            session.write_async(&data, &input).await?;
            launch()?;
            check(session.download_async(&data).await? == [6; 1024])?;
        }
        Ok(())
    };
    let blocking = || {
        session.write(&data, &input)?;
        launch()?;
        check(session.download(&data)? == [6; 1024])
    };
    let times = Race::new("Upload, launch and download 4 KiB, awaited", |clock| {
        clock.time(|| runtime.block_on(awaited()))
    })
    .beside("devsession, blocking", None, |clock| {
        clock.time(|| (0..REPEATS).try_for_each(|_| blocking()))
    })
    .repeats(REPEATS)
    .run(9)?;
    limit("The awaited request", times[0] * 1e6, 40.0, " µs");
    Ok(())
}
