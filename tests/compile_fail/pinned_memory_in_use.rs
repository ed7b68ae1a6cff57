// Pinned memory that the host is looking at takes no download, and a pin ends with its closure.

fn main() -> devsession::Result<()> {
    let session = devsession::Session::new()?;
    let (buffer, mut pinned, mut own) = (session.zeros::<i32>(1)?, session.pinned::<i32>(1)?, [0]);
    let view = pinned.as_slice()?;
    session.download_into(&buffer, &mut pinned)?;
    let _ = view[0];
    session.pin(&mut own, |pinned| pinned)?;
    Ok(())
}
