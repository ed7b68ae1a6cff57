// An owned buffer is passed by reference, and only it can resize itself.

fn main() -> devsession::Result<()> {
    let session = devsession::Session::new()?;
    let data = session.own(session.zeros::<i32>(2)?)?;
    session.resize(&data, 3)?;
    session.download::<i32>(data)?;
    Ok(())
}
