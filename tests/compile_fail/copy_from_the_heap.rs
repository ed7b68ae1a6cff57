// What a kernel allocated can be neither copied from nor freed.

fn main() -> devsession::Result<()> {
    let session = devsession::Session::new()?;
    let (heap, mut host) = (devsession::HeapPtr::<i32>::NULL, 0i32);
    unsafe { session.copy_raw(devsession::HostPtr::new(&raw mut host), heap, 1) }?;
    session.free(heap)?;
    Ok(())
}
