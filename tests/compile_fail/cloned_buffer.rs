// A buffer has one owner, so neither it nor a reference to it can be cloned into another.

fn main() -> devsession::Result<()> {
    let session = devsession::Session::new()?;
    let buffer = session.zeros::<i32>(2)?;
    let _: devsession::Buffer<i32> = buffer.clone();
    let reference = &buffer;
    let _: devsession::Buffer<i32> = reference.clone();
    Ok(())
}
