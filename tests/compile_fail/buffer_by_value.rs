// A buffer is passed by reference, and only it can resize or free itself.

fn main() -> devsession::Result<()> {
    let session = devsession::Session::new()?;
    let (kernel, grid) = (session.compile("")?.kernel("k")?, devsession::Grid::new(1, 1));
    let buffer = || session.zeros::<i32>(2);
    session.download::<i32>(buffer()?)?;
    session.get::<i32>(buffer()?, 0)?;
    unsafe { session.launch(&kernel, grid, (buffer()?,)) }?;
    session.lend(buffer()?, |_, _| ())?;
    session.resize(&buffer()?, 3)?;
    session.free(buffer()?)?;
    Ok(())
}
