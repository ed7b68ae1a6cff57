//! A thread for each session runs both wrappers on its share. There is a session on every GPU, and
//! with fewer than four GPUs some have several.

use devsession::{Buffer, Error, Grid, Result, Session};

fn apply(session: &Session, name: &str, data: &Buffer<i32>) -> Result<()> {
    let kernel = session.compile(include_str!("../kernels/wrappers.cu"))?.kernel(name)?;
    // SAFETY: both kernels change `len` values and touch nothing else.
    unsafe { session.launch(&kernel, Grid::covering(data.len().div_ceil(4)), (data, data.len())) }
}

fn both_wrappers(session: &Session, share: &mut [i32]) -> Result<Buffer<i32>> {
    let data = session.upload(&*share)?;
    apply(session, "add5", &data)?;
    apply(session, "mul5", &data)?;
    session.download_into(&data, share).map(|()| data)
}

fn main() -> Result<()> {
    let gpus = if Session::new()?.device().is_gpu() { devsession::devices()?.len() } else { 0 };
    let open = |index| if gpus > 0 { Session::cuda(index % gpus) } else { Session::cpu() };
    let sessions = (0..gpus.max(4)).map(open).collect::<Result<Vec<_>>>()?;

    let mut values: Vec<i32> = (0..100_000 * sessions.len() as i32).collect();
    let results = std::thread::scope(|scope| {
        let shares = sessions.iter().zip(values.chunks_mut(100_000));
        let threads: Vec<_> =
            shares.map(|(session, share)| scope.spawn(|| both_wrappers(session, share))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("no thread panics"))
            .collect::<Result<Vec<_>>>()
    })?;
    assert!((0..).zip(&values).all(|(index, &value)| value == (index + 5) * 5));
    sessions.iter().for_each(|session| println!("{session:?} on {}: right", session.device()));

    // A buffer works only in its own session, and a copy between two is explicit.
    let mistake = sessions[0].download(&results[1]).expect_err("the buffer is another session's");
    println!("A mistake gives: {mistake}");
    assert!(matches!(mistake, Error::WrongSession { .. }));
    sessions[0].copy_from_session(&results[0], &sessions[1], &results[1])?;
    assert!(sessions[0].download(&results[0])? == values[100_000..200_000]);
    Ok(())
}
