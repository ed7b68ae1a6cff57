// A copy has one direction.

fn main() -> devsession::Result<()> {
    let session = devsession::Session::new()?;
    let (buffer, mut host) = (session.zeros::<i32>(2)?, [0, 0]);
    session.write(&host, &buffer)?;
    session.download_into(&mut host, &buffer)?;
    session.download_into(&buffer, &host)?;
    let pointer = devsession::HostPtr::new(host.as_mut_ptr());
    unsafe { session.copy_raw(pointer, pointer, 2) }?;
    Ok(())
}
