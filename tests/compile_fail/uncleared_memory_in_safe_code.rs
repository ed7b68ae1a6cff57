// Memory that still holds earlier bytes is only for unsafe code.

fn main() -> devsession::Result<()> {
    let session = devsession::Session::new()?;
    let mut buffer = session.alloc::<i32>(2)?;
    buffer.realloc(3)?;
    Ok(())
}
