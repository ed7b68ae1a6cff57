// Both sides of a copy hold the same type, and it is an element.

fn main() -> devsession::Result<()> {
    let session = devsession::Session::new()?;
    let (ints, floats) = (session.zeros::<i32>(2)?, session.zeros::<f32>(2)?);
    session.write(&ints, &[0.5f32, 0.5])?;
    session.copy(&ints, &floats)?;
    session.zeros::<bool>(1)?;
    Ok(())
}
