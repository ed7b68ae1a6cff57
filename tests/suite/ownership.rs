//! Owned buffers, and what scopes take and return.

use crate::support::*;
use devsession::{
    Arena, Arg, AsHandle, Buffer, Check, Deep, DevicePtr, Element, Error, Grid, HeapPtr, Keep,
    Owned, Result, RowLayout, Rows, Session, Stream, element, untyped,
};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::io::{self, ErrorKind};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

const SOURCE: &str = "
    #include <devsession.cuh>
    struct Item { int* values; int len; };
    __device__ int variable;
    __global__ void bump(int* values) { if (values) ++*values; }
    __global__ void bump_row(int** rows) { ++rows[0][0]; }
    __global__ void bump_item(Item* item) { ++*item->values; }
    __global__ void take(devsession::Arena<int> out) { if (int* row = out.take(0, 1)) *row = 7; }
    __global__ void make(int** table) { *table = (int*)malloc(4); **table = 9; }";

element! { struct Item { values: DevicePtr<i32>, len: i32 } }

fn owned(stream: &Stream, values: &[i32]) -> Result<Owned<Buffer<i32>>> {
    stream.own(stream.upload(values)?)
}

fn live(session: &Session) -> usize {
    session.stats().unwrap().live_buffers
}

fn one_thread() -> Grid {
    Grid::new(1, 1)
}

#[test]
fn a_struct_of_every_kind_of_guard_frees_them_on_another_thread() -> Outcome {
    #[derive(Debug)]
    struct Model(Owned<Buffer<i32>>, Owned<Rows<i32>>, Owned<Deep<i32>>, Owned<Arena<i32>>);

    let session = Session::new()?;
    let model = Arc::new(Model(
        owned(&session.stream()?, &[1])?,
        session.own(session.upload_rows(&[[2]])?)?,
        session.own(session.upload_deep(|_| [3])?)?,
        session.own(session.arena(1, 1)?)?,
    ));
    assert_eq!(live(&session), 4);
    assert_eq!(format!("{:?}", model.0), format!("Owned({:?})", *model.0));
    let handles = (*model.0, *model.1, *model.2, *model.3);
    within_a_minute(move || drop(model));
    assert_eq!(live(&session), 0);
    assert_error!(session.lend(handles, |_, _| ()), Freed);
    Ok(session.close()?)
}

#[test]
fn a_guard_outlives_its_session_without_keeping_it_open() -> Outcome {
    for close in [|session: Session| session.close().unwrap(), drop] {
        let session = Session::new()?;
        let stream = session.stream()?;
        let (mut data, last) = (owned(&stream, &[1])?, owned(&session, &[2])?);
        close(session);
        assert_error!(stream.download(&data), Closed);
        assert_error!(data.resize(2), Closed);
        drop((stream, data));
        within_a_minute(move || drop(last));
    }
    Ok(())
}

#[test]
fn a_panic_frees_what_is_owned() -> Outcome {
    let session = Session::new()?;
    let unwound = catch_unwind(AssertUnwindSafe(|| {
        let _data = owned(&session, &[1]).unwrap();
        panic!("{} live", live(&session));
    }));
    assert_eq!(unwound.unwrap_err().downcast_ref::<String>().unwrap(), "1 live");
    assert_eq!(live(&session), 0);
    Ok(())
}

#[test]
fn a_forked_child_can_drop_a_guard_and_the_parent_keeps_the_data() {
    in_child(&[], || {
        let session = Session::new()?;
        let mut data = Some(owned(&session, &[1])?);
        assert!(holds_in_a_fork(|| data.take().unwrap().resize(2) == Err(Error::Forked)));
        assert_eq!(session.download(data.as_ref().unwrap())?, [1]);
        Ok(())
    });
}

#[test]
fn a_guard_that_is_dropped_inside_a_loan_leaves_the_memory_to_the_borrower() -> Outcome {
    let session = Session::new()?;
    let data = owned(&session, &[1])?;
    let (lent, next) = session.lend(*data, |lent, _| {
        drop(data);
        (lent, owned(&session, &[2]).and_then(|next| session.device_ptr(&next)))
    })?;
    assert_ne!(lent, next?);
    assert_eq!(live(&session), 0);
    Ok(session.close()?)
}

#[test]
fn guards_free_in_the_checking_modes() -> Outcome {
    for check in [Check::Guards, Check::Separate] {
        let session = Session::builder().check(check).open()?;
        let mut data = owned(&session, &[1, 2])?;
        data.resize(1)?;
        assert_eq!(session.download(&data)?, [1]);
        drop(data);
        assert_eq!(live(&session), 0);
        session.close()?;
    }
    Ok(())
}

#[test]
fn an_overrun_that_a_drop_finds_is_reported_by_the_next_synchronize() -> Outcome {
    let session = Session::builder().check(Check::Guards).open()?;
    let source = "__global__ void overrun(size_t address) { ((int*)address)[1] = 0; }";
    let (overrun, data) = (kernel(&session, source, "overrun")?, owned(&session, &[1])?);
    session.label(&data, "victim")?;
    unsafe { session.launch(&overrun, one_thread(), (session.device_ptr(&data)?.address(),)) }?;
    drop(data);
    assert_error!(session.synchronize(), Overrun, "past the end", "victim");
    assert_eq!(live(&session), 0);
    Ok(session.close()?)
}

#[test]
fn an_owned_buffer_goes_wherever_a_buffer_does() -> Outcome {
    let (session, other) = (Session::new()?, Session::new()?);
    let bump = kernel(&session, SOURCE, "bump")?;
    let (data, copy, theirs) =
        (owned(&session, &[0; 3])?, owned(&session, &[0; 3])?, owned(&other, &[0; 3])?);
    session.fill(&data, 4)?;
    assert_eq!(session.download(&data)?, [4; 3]);
    session.write(&data, &[1, 2, 0])?;
    session.set(&data, 2, 3)?;
    session.copy(&copy, &data)?;
    other.copy_from_session(&theirs, &session, &copy)?;
    let mut host = [0; 3];
    other.download_into(&theirs, &mut host)?;
    assert_eq!(host, [1, 2, 3]);

    unsafe {
        session.launch(&bump, one_thread(), (&data,))?;
        session.launch(&bump, one_thread(), (Some(&data), Arg::also_reads(&copy)))?;
        session.launch(&bump, one_thread(), &[Arg::new(&data), Arg::also_writes(&copy)][..])?;
        session.launch(&bump, one_thread(), (owned(&session, &[0])?,))?;
    }
    assert_eq!(session.get(&data, 0)?, 4);
    assert_eq!(format!("{:?}", Arg::read_only(&data)), format!("{:?}", Arg::read_only(*data)));

    let (address, slot) = (session.device_ptr(&data)?, session.own(session.alloc(1)?)?);
    session.store_address(&slot, &data)?;
    assert_eq!(session.get(&slot, 0)?, address);
    assert_eq!(session.expose(&data)?, address);
    assert_eq!(session.lend((&data, &[&copy][..]), |(first, _), _| first)?, address);

    let (offsets, total) = session.exclusive_scan(&copy)?;
    assert_eq!((session.download(&session.own(offsets)?)?, total), (vec![0, 1, 3, 6], 6));
    assert_eq!(session.own(session.rows_from_counts::<u8, _>(&copy)?)?.values().len(), 6);
    session.free(&copy)?;
    drop((data, slot));
    assert_eq!(live(&session), 0);
    Ok(())
}

#[test]
fn owned_rows_deep_copies_and_arenas_go_wherever_their_handles_do() -> Outcome {
    let session = Session::new()?;
    let module = session.compile(SOURCE)?;
    let take = |arena| unsafe { session.launch(&module.kernel("take")?, one_thread(), (arena,)) };

    let rows = session.own(session.alloc_rows::<i32>(&[1])?)?;
    session.fill_rows(&rows, take)?;
    unsafe { session.launch(&module.kernel("bump_row")?, one_thread(), (&rows,)) }?;
    assert_eq!(session.download(session.row(&rows, 0)?)?, [8]);
    let layout = RowLayout::new(|item: &Item| &item.values).length_field(|item| &item.len);
    let items = session.own(session.rows_as(&rows, layout)?)?;
    assert_eq!(session.download_rows(&items)?.to_vecs(), [[8]]);

    let deep =
        session.own(session.upload_deep(|packer| [Item { values: packer.add(&[1]), len: 1 }])?)?;
    unsafe { session.launch(&module.kernel("bump_item")?, one_thread(), (&deep,)) }?;
    let host = session.download_deep(&deep)?;
    assert_eq!(host.follow(host.root()[0].values, 1)?, [2]);

    let arena = session.own(session.arena::<i32>(1, 1)?)?;
    unsafe { session.launch(&module.kernel("take")?, one_thread(), (&arena,)) }?;
    assert_eq!(session.download_rows(&session.own(session.arena_rows(&arena)?)?)?[0], [7]);
    drop((rows, items, deep, arena));
    assert_eq!(live(&session), 0);
    Ok(())
}

#[test]
fn an_owned_table_can_be_collected() -> Outcome {
    let session = Session::new()?;
    let make = kernel(&session, SOURCE, "make")?;
    let (table, lengths) =
        (session.own(session.zeros::<HeapPtr<i32>>(1)?)?, owned(&session, &[1])?);
    let layout = RowLayout::new(|pointer| pointer).lengths(&lengths);
    unsafe {
        session.launch(&make, one_thread(), (&table,))?;
        assert_eq!(session.download_rows(session.gather_rows(&table, layout)?)?[0], [9]);
        assert_eq!(session.download_rows(session.collect_rows(&table, layout)?)?[0], [9]);
        session.launch(&make, one_thread(), (&table,))?;
        assert_eq!(session.collect(&table, layout)?[0], [9]);
    }
    Ok(())
}

#[test]
fn a_wrapper_can_take_either_form_and_types_are_still_inferred() -> Outcome {
    fn last(session: &Session, data: impl AsHandle<Buffer<i32>>) -> Result<i32> {
        session.get(data, data.handle().len() - 1)
    }
    let session = Session::new()?;
    let data = owned(&session, &[1, 2])?;
    assert_eq!([last(&session, &data)?, last(&session, *data)?], [2, 2]);
    assert_eq!(session.download::<i32>(*data)?, [1, 2]);
    assert_eq!(session.get::<u32>(data.cast()?, 1)?, 2);
    let bytes: Vec<u8> = session.download(session.zeros(2)?)?;
    assert_eq!(bytes, [0, 0]);
    Ok(())
}

#[test]
fn only_an_allocations_own_handle_can_be_owned_whether_or_not_a_scope_is_open() -> Outcome {
    let (session, other) = (Session::new()?, Session::new()?);
    let (module, data) = (session.compile(SOURCE)?, session.upload(&[1, 2])?);
    let (variable, freed) = (module.symbol::<i32>("variable")?, *owned(&session, &[3])?);
    let found = unsafe { untyped::buffer_at(&session, session.device_ptr(variable.cast()?)?) }?;
    let refuse = |session: &Session| {
        assert_error!(session.own(data.slice(..)?), NotOwner, "a slice of");
        assert_error!(session.own(variable), NotOwner, "variable `variable` can't");
        assert_error!(session.own(found), NotOwner, "variable `variable` can't");
        assert_error!(session.own(other.zeros::<u8>(1)?), WrongSession);
        assert_error!(session.download(&session.own(freed)?), Freed);
        Ok(())
    };
    refuse(&session)?;
    session.scope(refuse)?;
    assert_eq!(session.download(data)?, [1, 2]);
    Ok(session.synchronize()?)
}

#[test]
fn a_second_guard_does_not_free_the_buffer_that_took_the_first_ones_place() -> Outcome {
    let session = Session::new()?;
    let first = owned(&session, &[1])?;
    let second = session.own(*first)?;
    drop(first);
    let next = owned(&session, &[2])?;
    assert_error!(session.download(&second), Freed);
    drop(second);
    assert_eq!(session.download(&next)?, [2]);
    Ok(session.synchronize()?)
}

#[test]
fn a_resized_guard_owns_the_new_buffer_and_a_failed_resize_changes_nothing() -> Outcome {
    let session = Session::builder().budget(1 << 20).open()?;
    let mut data = owned(&session, &[1, 2])?;
    let (old, line) = (*data, line!() + 1);
    data.resize(3)?;
    assert_error!(session.download(old), Freed);
    assert_error!(data.resize(1 << 20), OutOfMemory);
    assert_eq!(session.download(&data)?[..2], [1, 2]);
    assert_eq!(session.live_buffers()?[0].site.unwrap().line(), line);
    drop(data);
    assert_eq!(live(&session), 0);
    Ok(())
}

#[test]
fn a_guard_lets_go_of_adopted_memory_and_leaves_it_alone() -> Outcome {
    let (session, lender) = (Session::new()?, Session::new()?);
    let theirs = owned(&lender, &[0, 0])?;
    lender.synchronize()?;
    for value in [1, 2] {
        let adopted = session.own(unsafe { session.adopt(lender.device_ptr(&theirs)?, 2) }?)?;
        session.fill(&adopted, value)?;
        drop(adopted);
        assert_eq!(lender.download(&theirs)?, [value; 2]);
    }
    Ok(())
}

#[test]
fn a_launch_that_fails_after_an_upload_uses_up_no_budget() -> Outcome {
    let session = Session::builder().budget(1 << 20).open()?;
    let (bump, input) = (kernel(&session, SOURCE, "bump")?, vec![0; 200_000]);
    let wrapper = || -> Result<_> {
        let data = owned(&session, &input)?;
        unsafe { session.launch(&bump, one_thread(), (&data, 1)) }?;
        Ok(data)
    };
    for _ in 0..10 {
        assert_error!(wrapper(), ArgumentCount);
    }
    Ok(())
}

#[test]
fn what_is_owned_leaves_every_scope_and_does_not_go_back() -> Outcome {
    let session = Session::new()?;
    let mut stashed = None;
    let failed = session.scope(|outer| {
        let (mut returned, given_up) = outer.scope(|inner| {
            inner.zeros::<u8>(1)?;
            Ok((owned(inner, &[1])?, owned(inner, &[2])?.into_handle()))
        })?;
        returned.resize(1)?;
        stashed = Some((returned, given_up, session.own(outer.upload(&[3])?)?));
        outer.alloc::<u8>(usize::MAX)
    });
    assert_error!(failed, SizeOverflow);
    let (returned, given_up, taken) = stashed.unwrap();
    let values = [session.get(&returned, 0)?, session.get(given_up, 0)?, session.get(&taken, 0)?];
    assert_eq!((values, live(&session)), ([1, 2, 3], 3));
    drop((returned, taken));
    assert_eq!(live(&session), 1);
    Ok(())
}

#[test]
fn a_scope_takes_the_callers_type_of_error() -> Outcome {
    let session = Session::new()?;
    let parsed = session.try_scope(|session| -> anyhow::Result<i32> {
        session.zeros::<u8>(1)?;
        Ok("seven".parse()?)
    });
    assert!(parsed.unwrap_err().is::<std::num::ParseIntError>());

    let stream = session.stream()?;
    let read = stream.try_scope(|stream| io::Result::Ok(stream.get(stream.upload(&[1])?, 1)?));
    let error = read.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(matches!(error.downcast(), Ok(Error::OutOfBounds { .. })));
    assert_eq!(live(&session), 0);

    let kept =
        session.try_scope::<_, Box<dyn std::error::Error>>(|session| Ok(session.upload(&[4])?))?;
    assert_eq!(session.download(kept)?, [4]);
    Ok(())
}

#[test]
fn errors_become_io_errors_of_the_nearest_kind() -> Outcome {
    let session = Session::builder().budget(256).open()?;
    let cases = [
        (session.alloc::<u8>(512).unwrap_err(), ErrorKind::OutOfMemory),
        (session.compile(SOURCE)?.kernel("absent").unwrap_err(), ErrorKind::NotFound),
        (Error::Freed, ErrorKind::InvalidInput),
        (Error::Closed, ErrorKind::Other),
    ];
    for (error, kind) in cases {
        let converted = io::Error::from(error.clone());
        assert_eq!((converted.kind(), converted.to_string()), (kind, error.to_string()));
    }
    Ok(())
}

#[test]
fn a_scope_keeps_the_handles_in_any_container() -> Outcome {
    fn kept<R: Keep>(pack: impl FnOnce(Buffer<u8>, Buffer<u8>) -> R) -> Result<usize> {
        let session = Session::new()?;
        session.scope(|session| {
            session.alloc::<u8>(1)?;
            Ok(pack(session.alloc(1)?, session.alloc(1)?))
        })?;
        Ok(live(&session))
    }
    assert_eq!(kept(|a, b| [a, b])?, 2);
    assert_eq!(kept(|a, b| [[Some(a), None], [None, Some(b)]])?, 2);
    assert_eq!(kept(|a, b| (Box::new(a), Arc::new(b)))?, 2);
    assert_eq!(kept(|a, b| vec![a, b].into_boxed_slice())?, 2);
    assert_eq!(kept(|a, b| VecDeque::from([a, b]))?, 2);
    assert_eq!(kept(|a, b| HashSet::from([a, b]))?, 2);
    assert_eq!(kept(|a, b| HashMap::from([(a, b)]))?, 2);
    assert_eq!(kept(|a, b| BTreeMap::from([("a", a), ("b", b)]))?, 2);
    assert_eq!(kept(|a, b| [Ok(a), Err(b)])?, 1);
    assert_eq!(kept(|_, _| (BTreeSet::from(['a']), std::path::PathBuf::new(), [[0.5; 2]; 2]))?, 0);
    Ok(())
}

#[test]
fn a_scope_returns_kernels_streams_and_any_element() -> Outcome {
    fn round_trip<T: Element>(session: &Session, value: T) -> Result<(T, [T; 1])> {
        session.scope(|session| Ok((session.get(session.upload(&[value])?, 0)?, [value])))
    }
    let session = Session::new()?;
    assert_eq!(round_trip(&session, Item { values: DevicePtr::from_address(0), len: 3 })?.0.len, 3);

    let (module, bump, stream, event, stats) = session.scope(|session| {
        let (module, _scratch) = (session.compile(SOURCE)?, session.alloc::<u8>(1)?);
        let bump = module.kernel("bump")?;
        Ok((module, bump, session.stream()?, session.record()?, session.stats()?))
    })?;
    let variable = module.symbol::<i32>("variable")?;
    event.synchronize()?;
    unsafe { stream.launch(&bump, one_thread(), (variable,)) }?;
    assert_eq!((stream.get(variable, 0)?, stats.live_buffers, live(&session)), (1, 1, 0));
    Ok(())
}
