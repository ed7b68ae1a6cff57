//! Rows that kernels allocated with `malloc`.

use crate::support::*;
use devsession::{
    Buffer, DevicePtr, Element, Grid, HeapPtr, HostPtr, Result, RowLayout, Session, element,
};
use std::fmt::Debug;

const SOURCE: &str = "
    struct Item { int len; unsigned char* bytes; };
    __global__ void make(void* table, const void* values, const size_t* offsets, size_t unit) {
        Item& item = ((Item*)table)[blockIdx.x];
        item.len = offsets[blockIdx.x + 1] - offsets[blockIdx.x];
        item.bytes = item.len ? (unsigned char*)malloc(item.len * unit) : nullptr;
        if (item.bytes) memcpy(item.bytes, (const char*)values + offsets[blockIdx.x] * unit, item.len * unit);
    }";

element! {
    struct Bytes { len: i32, values: HeapPtr<u8> }
    struct Triples { len: i32, values: HeapPtr<[u8; 3]> }
    struct Ints { len: i32, values: HeapPtr<i32> }
    struct Wide { len: i32, values: HeapPtr<[u64; 3]> }
}

/// Has a kernel put each row on the heap.
fn on_the_heap<T: Element, E: Element>(session: &Session, rows: &[Vec<T>]) -> Result<Buffer<E>> {
    let (rows, table) = (session.upload_rows(rows)?, session.zeros::<E>(rows.len())?);
    let args = (&table, rows.values(), rows.offsets(), size_of::<T>());
    unsafe { session.launch(&kernel(session, SOURCE, "make")?, Grid::new(rows.len(), 1), args) }
        .map(|()| table)
}

fn ints() -> RowLayout<HeapPtr<i32>, Ints> {
    RowLayout::new(|item: &Ints| &item.values).length_field(|item| &item.len)
}

fn come_back<T: Element + PartialEq + Debug, E: Element>(
    layout: RowLayout<HeapPtr<T>, E>,
) -> Outcome {
    let session = Session::new()?;
    for_all(12, row_lengths(), |lengths| {
        let expected = random_rows::<T>(&lengths);
        let table = on_the_heap(&session, &expected)?;
        let copy = unsafe { session.gather_rows(&table, layout) }?;
        assert!(session.download_rows(&copy)?.to_vecs() == expected);
        assert!(unsafe { session.collect(&table, layout) }?.to_vecs() == expected);
        Ok(())
    });
    assert_eq!(session.stats()?.live_buffers, 0);
    Ok(())
}

#[test]
fn rows_of_any_element_size_are_collected() -> Outcome {
    come_back(RowLayout::new(|item: &Bytes| &item.values).length_field(|item| &item.len))?;
    come_back(RowLayout::new(|item: &Triples| &item.values).length_field(|item| &item.len))?;
    come_back(RowLayout::new(|item: &Wide| &item.values).length_field(|item| &item.len))?;
    come_back(ints())
}

#[test]
fn the_length_may_be_a_constant_or_in_a_buffer() -> Outcome {
    let session = Session::new()?;
    let table = on_the_heap(&session, &[vec![1, 2, 3], vec![4, 5]])?;
    let layout = RowLayout::new(|item: &Ints| &item.values);
    unsafe {
        assert_error!(session.collect(&table, layout), Invalid, "length_field");
        assert_error!(
            session.collect(&table, layout.lengths(&session.upload(&[1u8])?)),
            LengthMismatch
        );
        assert_eq!(
            session
                .download_rows(&session.gather_rows(&table, layout.constant_length(2))?)?
                .to_vecs(),
            [[1, 2], [4, 5]]
        );
        let rows = session.collect_rows(&table, layout.lengths(&session.upload(&[3u64, 1])?))?;
        assert_eq!(session.download(session.row(&rows, 1)?)?, [4]);
    }
    Ok(())
}

#[test]
fn a_second_collect_is_an_error_of_its_own_and_frees_nothing() -> Outcome {
    let session = Session::new()?;
    let table = on_the_heap(&session, &[vec![1], vec![], vec![3]])?;
    unsafe {
        session.collect(table.slice(1..)?, ints())?;
        assert_error!(session.collect(&table, ints()), AlreadyCollected, "row 1");
        assert_eq!(session.collect(table.slice(..1)?, ints())?[0], [1]);
    }
    Ok(())
}

#[test]
fn a_heap_address_in_a_raw_copy_points_to_collect() -> Outcome {
    let (session, mut host) = (Session::new()?, 0);
    let table = on_the_heap::<i32, Ints>(&session, &[vec![1]])?;
    let smuggled = DevicePtr::from_address(session.get(&table, 0)?.values.address());
    assert_error!(
        unsafe { session.copy_raw(HostPtr::new(&raw mut host), smuggled, 1) },
        UnknownAddress,
        "`malloc`",
        "`collect`"
    );
    assert_eq!(unsafe { session.collect(&table, ints()) }?[0], [1]);
    Ok(())
}

/// Each round takes a quarter of the 8 MiB heap, so a leak would exhaust it.
#[test]
fn a_bad_row_is_named_and_the_others_do_not_leak() {
    in_child(&[], || {
        let session = Session::new()?;
        let rows = vec![vec![1; 1 << 14]; 32];
        for (length, phrase) in [
            (-4, "row 9 has the negative length -4"),
            (i32::MAX, "row 9 has the length 2147483647"),
        ]
        .repeat(5)
        {
            let table = on_the_heap::<i32, Ints>(&session, &rows)?;
            session.set(&table, 9, Ints { len: length, ..session.get(&table, 9)? })?;
            assert_error!(unsafe { session.collect(&table, ints()) }, BadRow, phrase);
        }
        let table = on_the_heap(&session, &rows)?;
        assert_error!(
            unsafe { session.gather_rows(&table, ints().constant_length(1 << 20)) },
            BadRow,
            "row 4 "
        );
        assert!(unsafe { session.collect(&table, ints()) }?.to_vecs() == rows);

        let table = on_the_heap(&session, &vec![vec![1; 1 << 14]; 256])?;
        assert_error!(
            unsafe { session.collect(&table, ints()) },
            HeapExhausted,
            "8388608",
            "want 16777216 in all",
            "heap_size"
        );
        assert!(
            unsafe { session.collect(&on_the_heap(&session, &rows)?, ints()) }?.to_vecs() == rows
        );
        Ok(())
    });
}

#[test]
fn the_heap_can_grow_until_it_is_used() {
    in_child(&[], || {
        assert_error!(Session::builder().heap_size(1 << 50).open(), Limit, "heap");
        let session = Session::builder().heap_size(64 << 20).open()?;
        let rows = vec![vec![1; 1 << 14]; 256];
        assert!(
            unsafe { session.collect(&on_the_heap(&session, &rows)?, ints()) }?.to_vecs() == rows
        );
        Session::builder().heap_size(32 << 20).open()?;
        assert_error!(Session::builder().heap_size(128 << 20).open(), HeapInUse, "first session");
        Ok(())
    });
}

#[test]
fn the_heap_size_that_the_error_names_is_enough() {
    let body = || {
        let number = |name| std::env::var(name).unwrap().parse::<usize>();
        let session = Session::builder().heap_size(number("HEAP")?).open()?;
        let rows = vec![vec![1; number("LEN")?]; number("ROWS")?];
        match unsafe { session.collect(&on_the_heap(&session, &rows)?, ints()) } {
            Err(devsession::Error::HeapExhausted { enough, .. }) => println!("needs {enough} "),
            collected => assert!(collected?.to_vecs() == rows),
        }
        Ok(())
    };
    for (rows, len) in [("600000", "1"), ("5000", "1025"), ("3", "3000000")] {
        let needs = |heap: &str| {
            let printed = in_child(&[("HEAP", heap), ("ROWS", rows), ("LEN", len)], body)?;
            Some(
                printed
                    .split("needs ")
                    .nth(1)
                    .and_then(|rest| rest.split(' ').next())
                    .map(String::from),
            )
        };
        let Some(first) = needs("1") else { return };
        assert_eq!(
            needs(&first.expect("the default heap is too small")),
            Some(None),
            "{rows} rows"
        );
    }
}
