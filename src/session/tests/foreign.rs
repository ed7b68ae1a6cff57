//! Memory that the session uses without owning or adopting it, on a backend that poses as a GPU.

use crate::backend::cpu::Cpu;
use crate::types::buffer::Span;
use crate::*;

#[test]
fn foreign_memory_is_ordered_by_its_addresses_and_never_owned() -> Result<()> {
    let mut host = [1, 2, 3, 4];
    let theirs = Span::foreign(host.as_mut_ptr() as u64, 16).typed::<i32>();
    let session = Session::builder().open_on(Box::new(Cpu::posing_as_gpu(0)))?;
    let (first, second, ours) = (session.stream()?, session.stream()?, session.zeros::<i32>(4)?);
    first.copy(theirs.slice(1..)?, theirs.slice(..3)?)?;
    second.fill(theirs.slice(3..)?, 9)?;
    first.copy(ours, theirs)?;
    assert_eq!(second.download(ours)?, [1, 1, 2, 9]);

    assert!(matches!(session.free(theirs), Err(Error::NotOwner { .. })));
    assert!(matches!(session.own(theirs), Err(Error::NotOwner { .. })));
    assert_eq!(
        session.recording(|stream| stream.fill(theirs, 0)).err(),
        Some(Error::foreign_in_recording())
    );
    let refusal = Session::cpu()?.fill(theirs, 0).unwrap_err();
    assert!(refusal.to_string().contains("belongs to cust"), "{refusal}");
    assert_eq!(session.stats()?.live_buffers, 1);
    session.close()
}
