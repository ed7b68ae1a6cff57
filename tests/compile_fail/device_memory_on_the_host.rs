// The host can neither follow nor index device memory.

fn main() -> devsession::Result<()> {
    let session = devsession::Session::new()?;
    let buffer = session.zeros::<i32>(4)?;
    let pointer = session.device_ptr(&buffer)?;
    let _ = *buffer;
    let _ = buffer[0];
    let _ = *buffer.handle();
    let _ = buffer.handle()[0];
    let _ = *pointer;
    let _ = pointer as *const i32;
    Ok(())
}
