// A kernel takes no host pointer and no slice.

fn main() -> devsession::Result<()> {
    let session = devsession::Session::new()?;
    let (kernel, grid, host) = (session.compile("")?.kernel("k")?, devsession::Grid::new(1, 1), [1, 2]);
    unsafe { session.launch(&kernel, grid, (devsession::HostPtr::new(host.as_ptr()),)) }?;
    unsafe { session.launch(&kernel, grid, (host.as_ptr(),)) }?;
    unsafe { session.launch(&kernel, grid, (&host[..],)) }?;
    Ok(())
}
