//! Remedies for handles, copies, files and a lack of memory.

use crate::support::*;
use devsession::{Builder, Check, Session, View};
use std::io::Read;

const MIB: usize = 1 << 20;

fn with_budget(mebibytes: usize) -> Builder {
    Session::builder().check(Check::Off).budget(mebibytes * MIB)
}

#[test]
fn another_sessions_buffer_is_used_there_or_copied_over() -> Outcome {
    let (session, other) = (Session::new()?, Session::cpu()?);
    let (theirs, ours) = (other.upload(&[1, 2])?, session.zeros::<i32>(2)?);
    assert_error!(session.copy(&ours, &theirs), WrongSession, "own session", "`copy_from_session`");
    assert_eq!(other.download(&theirs)?, [1, 2]);
    session.copy_from_session(&ours, &other, &theirs)?;
    assert_eq!(session.download(&ours)?, [1, 2]);
    Ok(())
}

#[test]
fn a_slice_is_freed_through_its_buffer_and_the_longer_side_is_sliced() -> Outcome {
    let session = Session::new()?;
    let data = session.zeros::<i32>(3)?;
    assert_error!(session.write(&data, &[1, 2]), LengthMismatch, "slice the longer one");
    session.write(data.slice(..2)?, &[1, 2])?;
    assert_eq!(session.download(&data)?, [1, 2, 0]);

    assert_error!(session.free(data.slice(..2)?), NotOwner, "only the buffer itself");
    drop(data);
    let other = session.zeros::<i32>(3)?;
    assert_error!(session.free(other.handle()), NotOwner, "`into_handle` returned");
    session.free(other.into_handle())?;
    assert_eq!(session.stats()?.live_buffers, 0);
    Ok(())
}

#[test]
fn views_are_cut_to_one_size_and_an_overlap_goes_through_another_buffer() -> Outcome {
    let session = Session::new()?;
    let pixels = session.upload(&[1, 2, 3, 4, 5, 6])?;
    let image = View::new_2d(&pixels, [3, 2], 3)?;
    let small = session.alloc_2d::<i32>([2, 2])?;
    let (left, right) = (image.part(..2, ..)?, image.part(1.., ..)?);
    assert_error!(session.copy(&small, image), ShapeMismatch, "take a `part`");
    assert_error!(session.copy(right, left), Overlap, "through another buffer");
    session.copy(&small, left)?;
    session.copy(right, &small)?;
    assert_eq!(session.download(image)?, [1, 1, 2, 4, 4, 5]);
    Ok(())
}

#[test]
fn the_plane_pitch_that_the_error_names_packs_the_planes() -> Outcome {
    let (session, host) = (Session::new()?, Vec::from_iter(0..12));
    let refused = View::new_3d(&host, [2, 2, 2], [3, 4]);
    let plane_pitch = super::advised(refused, "each other are ", " apart").parse()?;
    let packed = session.upload(View::new_3d(&host, [2, 2, 2], [3, plane_pitch])?)?;
    assert_eq!(session.download(&packed)?, [0, 1, 3, 4, 6, 7, 9, 10]);
    Ok(())
}

#[test]
fn a_pipe_and_a_file_that_is_open_for_appending_are_copied_in_order() -> Outcome {
    let (session, file) = (Session::new()?, tempfile::NamedTempFile::new()?);
    let (data, back) = (session.upload(b"data")?, session.zeros::<u8>(4)?);
    let [reader, writer] = std::io::pipe().map(|(reader, writer)| {
        [reader.into(), writer.into()].map(|end: std::os::fd::OwnedFd| std::fs::File::from(end))
    })?;
    assert_error!(session.write_file(&data, &writer, 0), Io, "use `write_to`");
    assert_error!(session.read_file(&back, &reader, 0), Io, "use `read_from`");
    session.write_to(&data, &writer)?;
    session.read_from(&back, &reader)?;

    let appending = std::fs::File::options().append(true).open(&file)?;
    assert_error!(session.write_file(&back, &appending, 0), Invalid, "for writing", "`write_to`");
    session.write_file(&back, file.as_file(), 0)?;
    session.write_to(&back, &appending)?;
    let mut text = String::new();
    file.reopen()?.read_to_string(&mut text)?;
    assert_eq!(text, "datadata");
    Ok(())
}

#[test]
fn a_full_budget_is_met_by_freeing_by_smaller_pieces_or_by_spilling() -> Outcome {
    let session = with_budget(8).open()?;
    assert_error!(session.zeros::<u8>(9 * MIB), OutOfMemory, "work in smaller pieces");
    let first = session.zeros::<u8>(6 * MIB)?;
    assert_error!(session.zeros::<u8>(6 * MIB), OutOfMemory, "Free some", "smaller", "spill");
    drop(session.zeros::<u8>(2 * MIB)?);
    drop(first);
    let _fits = session.zeros::<u8>(6 * MIB)?;

    let spilling = with_budget(8).spill(64 * MIB).open()?;
    let _both = [spilling.zeros::<u8>(6 * MIB)?, spilling.zeros::<u8>(6 * MIB)?];
    assert_eq!(spilling.stats()?.spilled_buffers, 1);
    Ok(())
}

#[test]
fn a_shareable_buffer_gets_room_from_a_larger_budget_a_free_or_an_eviction() -> Outcome {
    for virtual_memory in [true, false] {
        for remedy in ["raise the budget", "free", "`evict`"] {
            let open = |budget| {
                let builder = with_budget(budget).virtual_memory(virtual_memory).spill(64 * MIB);
                builder
                    .open()
                    .and_then(|session| Ok((session.zeros::<u8>(6 * MIB)?.into_handle(), session)))
            };
            let (mut other, mut session) = open(8)?;
            assert_error!(session.alloc_shareable::<u8>(3 * MIB), OutOfMemory, remedy);
            match remedy {
                "free" => session.free(other)?,
                "`evict`" => session.evict(other)?,
                _ => (other, session) = open(10)?,
            }
            let shared = session.alloc_shareable::<u8>(3 * MIB)?;
            drop(shared);
            assert_eq!(session.get(other, 0).ok(), (remedy != "free").then_some(0));
        }
    }
    Ok(())
}

#[test]
fn spilling_makes_room_once_a_buffer_that_stays_is_freed_or_let_go() -> Outcome {
    let plain = with_budget(8).open()?;
    assert_error!(plain.evict(&plain.zeros::<u8>(1)?), Invalid, "give that a host budget");

    let session = with_budget(8).spill(64 * MIB).open()?;
    let [first, second] = [session.zeros::<u8>(3 * MIB)?, session.zeros::<u8>(3 * MIB)?];
    [&first, &second].into_iter().try_for_each(|kept| session.keep_resident(kept, true))?;
    assert_error!(session.zeros::<u8>(4 * MIB), OutOfMemory, "smaller buffers", "some that stay");
    drop(session.zeros::<u8>(MIB)?);
    drop(second);
    let _fits = session.zeros::<u8>(4 * MIB)?;

    assert_error!(session.evict(&first), Invalid, "kept resident; end that first");
    session.keep_resident(&first, false)?;
    session.evict(&first)?;
    assert_eq!(session.stats()?.spilled_bytes, 3 * MIB);
    Ok(())
}

#[test]
fn a_spent_host_budget_is_met_by_freeing_or_by_a_larger_one() -> Outcome {
    let three_buffers = |host_budget| {
        let session = with_budget(4).spill(host_budget * MIB).open()?;
        let buffers = (0..3).map(|_| session.zeros::<u8>(4 * MIB));
        Ok::<_, devsession::Error>((buffers.collect::<Vec<_>>(), session))
    };
    let (mut buffers, session) = three_buffers(4)?;
    assert_error!(buffers.remove(2), OutOfHostMemory, "free some", "a larger host budget");
    drop(buffers.remove(0)?);
    let _fits = session.zeros::<u8>(4 * MIB)?;
    assert!(three_buffers(8)?.0.iter().all(Result::is_ok));
    Ok(())
}
