//! Memory that the session uses without owning or adopting it, on a backend that poses as a GPU.

use crate::backend::cpu::Cpu;
use crate::types::handle::Span;
use crate::*;

#[test]
fn foreign_memory_is_ordered_by_its_addresses_and_never_owned() -> Result<()> {
    let mut host = [1, 2, 3, 4];
    let theirs = Span::foreign(host.as_mut_ptr() as u64, 16).typed::<i32>();
    let session = Session::builder().open_on(Box::new(Cpu::posing_as_gpu(0)))?;
    let (first, second, ours) = (session.stream()?, session.stream()?, session.zeros::<i32>(4)?);
    first.copy(theirs.slice(1..)?, theirs.slice(..3)?)?;
    second.fill(theirs.slice(3..)?, 9)?;
    first.copy(&ours, theirs)?;
    assert_eq!(second.download(&ours)?, [1, 1, 2, 9]);

    assert!(matches!(session.free(theirs), Err(Error::NotOwner { .. })));
    assert!(
        session.label(theirs, "theirs").is_err_and(|error| error.to_string().contains("adopt"))
    );
    assert!(
        session.evict(theirs).is_err_and(|error| error.to_string().contains("is not memory that"))
    );
    assert_eq!(
        session.recording(|stream| stream.fill(theirs, 0)).err(),
        Some(Error::foreign_in_recording())
    );
    let refusal = Session::cpu()?.fill(theirs, 0).unwrap_err();
    assert!(refusal.to_string().contains("belongs to cust"), "{refusal}");
    assert_eq!(session.stats()?.live_buffers, 1);
    session.close()
}

/// Work runs as late as the ordering allows, so a missing wait shows.
fn lazy_gpu() -> Result<Session> {
    Session::builder().open_on(Box::new(Cpu::posing_as_gpu(0)))
}

fn foreign_form(session: &Session, buffer: &Buffer<i32>) -> Result<Handle<i32>> {
    Ok(Span::foreign(session.device_ptr(buffer)?.address(), 4 * buffer.len()).typed())
}

#[test]
fn a_foreign_handle_to_a_buffers_memory_is_in_order_with_that_buffer() -> Result<()> {
    let session = lazy_gpu()?;
    let (first, second) = (session.stream()?, session.stream()?);
    let ours = first.zeros::<i32>(4)?;
    let theirs = foreign_form(&session, &ours)?;
    first.fill(ours.slice(2..)?, 1)?;
    assert_eq!(second.download(theirs.slice(1..)?)?, [0, 1, 1]);
    second.fill(theirs.slice(..3)?, 2)?;
    assert_eq!(first.download(&ours)?, [2, 2, 2, 1]);
    Ok(())
}

#[test]
fn a_foreign_handle_over_several_adopted_buffers_is_in_order_with_each() -> Result<()> {
    let (mut host, session) = ([0; 5], lazy_gpu()?);
    let (address, streams) = (host.as_mut_ptr() as u64, [session.stream()?, session.stream()?]);
    for (index, stream) in (0..).zip(&streams) {
        let start = DevicePtr::from_address(address + 12 * index);
        // SAFETY: the array outlives the session.
        stream.fill(unsafe { stream.adopt(start, 2) }?.into_handle(), index as i32 + 1)?;
    }
    let middle = Span::foreign(address + 4, 12).typed::<i32>();
    assert_eq!(session.stream()?.download(middle)?, [1, 0, 2]);
    session.close()
}

#[test]
fn an_overlap_is_found_between_a_buffer_and_a_foreign_handle_to_it() -> Result<()> {
    let session = lazy_gpu()?;
    let ours = session.upload(&[1, 2, 3, 4])?;
    let theirs = foreign_form(&session, &ours)?;
    let peak = || session.stats().map(|stats| stats.peak_bytes);
    session.copy(&ours, theirs).and(session.copy(ours.slice(..2)?, theirs.slice(2..)?))?;
    assert_eq!((session.download(&ours)?, peak()?), (vec![3, 4, 3, 4], 16));
    session.copy(ours.slice(1..)?, theirs.slice(..3)?)?;
    assert_eq!((session.download(&ours)?, peak()?), (vec![3, 3, 4, 3], 28), "it had no temporary");

    let [to, from] = [ours.handle(), theirs].map(|buffer| View::new_2d(buffer, [2, 2], 2));
    let (to, from) = (to?, from?);
    assert!(matches!(session.copy(to, from), Err(Error::Overlap { .. })));
    session.copy(to.part(1.., ..)?, from.part(..1, ..)?)?;
    assert_eq!(session.download(&ours)?, [3, 3, 4, 4]);
    Ok(())
}
