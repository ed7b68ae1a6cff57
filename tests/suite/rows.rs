//! Rows, against plain `Vec<Vec<T>>`.

use crate::support::*;
use devsession::{DevicePtr, Element, Grid, RowLayout, Rows, Session, element};
use std::fmt::Debug;

const SOURCE: &str = "
    struct Row { short tag; int len; int* values; };
    __global__ void by_pointers(int** rows, const size_t* offsets) {
        for (size_t i = 0; i < offsets[blockIdx.x + 1] - offsets[blockIdx.x]; ++i) rows[blockIdx.x][i] ^= blockIdx.x;
    }
    __global__ void by_structs(const Row* rows) {
        for (int i = 0; i < rows[blockIdx.x].len; ++i) rows[blockIdx.x].values[i] ^= blockIdx.x + rows[blockIdx.x].tag;
    }
    __global__ void by_offsets(int* values, const size_t* offsets) {
        for (size_t i = offsets[blockIdx.x]; i < offsets[blockIdx.x + 1]; ++i) values[i] ^= blockIdx.x;
    }
    template <class T> __device__ void reverse(T* table, size_t len) {
        for (size_t i = 0; i < len / 2; ++i) { T held = table[i]; table[i] = table[len - 1 - i]; table[len - 1 - i] = held; }
    }
    __global__ void reverse_pointers(int** rows, size_t len) { reverse(rows, len); }
    __global__ void reverse_and_halve(Row* rows, size_t len) {
        reverse(rows, len);
        for (size_t i = 0; i < len; ++i) rows[i].len /= 2;
    }";

element! {
    struct Row { tag: i16, len: i32, values: DevicePtr<i32> }
    struct Short { values: DevicePtr<i32>, len: u8 }
}

fn layout() -> RowLayout<DevicePtr<i32>, Row> {
    RowLayout::new(|row: &Row| &row.values).length_field(|row| &row.len)
}

fn come_back<T: Element + PartialEq + Debug>() -> Outcome {
    let session = Session::builder().staging_chunk(16 << 10).open()?;
    for_all(25, row_lengths(), |lengths| {
        let expected = random_rows::<T>(&lengths);
        let rows = session.upload_rows(&expected)?;
        let host = session.download_rows(&rows)?;
        assert!(
            host.to_vecs() == expected
                && host.values() == expected.concat()
                && host.get(lengths.len()).is_none()
        );
        for index in (0..lengths.len()).step_by(17) {
            assert!(
                session.download(session.row(&rows, index)?)? == expected[index]
                    && host[index] == expected[index]
            );
        }
        Ok(())
    });
    assert_eq!(session.stats()?.live_buffers, 0);
    Ok(())
}

#[test]
fn rows_of_any_element_size_come_back() -> Outcome {
    come_back::<u8>()
        .and(come_back::<[u8; 3]>())
        .and(come_back::<i32>())
        .and(come_back::<[u64; 5]>())
}

#[test]
fn kernels_take_rows_as_pointers_as_structs_or_by_offsets() -> Outcome {
    let session = Session::new()?;
    let module = session.compile(SOURCE)?;
    for_all(15, row_lengths(), |lengths| {
        let (mut expected, grid) = (random_rows::<i32>(&lengths), Grid::new(lengths.len(), 1));
        let (first, second) =
            (session.upload_rows(&expected)?, session.alloc_rows::<i32>(&lengths)?);
        session.write(second.values(), &expected.concat())?;
        let (third, fourth) =
            (session.upload_rows_as(&expected, layout())?, session.rows_as(&first, layout())?);
        unsafe {
            session.launch(&module.kernel("by_pointers")?, grid, (&first, first.offsets()))?;
            session.launch(
                &module.kernel("by_offsets")?,
                grid,
                (second.values(), second.offsets()),
            )?;
            session.launch(&module.kernel("by_structs")?, grid, (&third,))?;
            session.launch(&module.kernel("by_structs")?, grid, (fourth.table(),))?;
        }
        (0..)
            .zip(&mut expected)
            .for_each(|(row, values)| values.iter_mut().for_each(|value| *value ^= row));
        let results = [
            session.download_rows(&first)?,
            session.download_rows(&second)?,
            session.download_rows(&third)?,
            session.download_rows(&fourth)?,
        ];
        assert!(results.iter().all(|rows| rows.to_vecs() == expected));
        Ok(())
    });
    Ok(())
}

#[test]
fn permuted_pointers_and_shortened_lengths_come_back_as_they_were_left() -> Outcome {
    let session = Session::new()?;
    let module = session.compile(SOURCE)?;
    for_all(20, row_lengths(), |lengths| {
        let mut expected = random_rows::<i32>(&lengths);
        let (pointers, structs) =
            (session.upload_rows(&expected)?, session.upload_rows_as(&expected, layout())?);
        unsafe {
            session.launch(
                &module.kernel("reverse_pointers")?,
                Grid::new(1, 1),
                (&pointers, lengths.len()),
            )
        }?;
        unsafe {
            session.launch(
                &module.kernel("reverse_and_halve")?,
                Grid::new(1, 1),
                (&structs, lengths.len()),
            )
        }?;
        expected.reverse();
        assert!(session.download_rows(&pointers)?.to_vecs() == expected);
        expected.iter_mut().for_each(|row| row.truncate(row.len() / 2));
        assert!(session.download_rows(&structs)?.to_vecs() == expected);
        for index in (0..lengths.len()).step_by(23) {
            assert!(session.download(session.row(&structs, index)?)? == expected[index]);
        }
        Ok(())
    });
    Ok(())
}

#[test]
fn a_stray_pointer_or_a_length_that_grew_names_its_row() -> Outcome {
    let session = Session::new()?;
    let damaged = |row, change: &dyn Fn(Row) -> Row| -> devsession::Result<Rows<i32, Row>> {
        let rows = session.upload_rows_as(&[vec![1, 2], vec![], vec![3, 4, 5]], layout())?;
        session.set(rows.table(), row, change(session.get(rows.table(), row)?)).map(|()| rows)
    };
    let inside = damaged(2, &|row| Row { values: row.values.wrapping_add(1), len: 1, ..row })?;
    assert_error!(session.download_rows(&inside), BadRow, "row 2 points to");
    assert_error!(session.row(&inside, 2), BadRow, "row 2");
    assert_error!(session.row(&inside, 3), OutOfBounds);
    assert_error!(
        session.download_rows(&damaged(1, &|row| Row { values: DevicePtr::NULL, ..row })?),
        BadRow,
        "row 1"
    );
    assert_error!(
        session.download_rows(&damaged(0, &|row| Row { len: 3, ..row })?),
        BadRow,
        "row 0 has the length 3"
    );
    assert_error!(
        session.download_rows(&damaged(1, &|row| Row { len: 1, ..row })?),
        BadRow,
        "row 1"
    );
    assert_error!(
        session.download_rows(&damaged(2, &|row| Row { len: -1, ..row })?),
        BadRow,
        "row 2 has the length -1"
    );
    let rows = damaged(0, &|row| row)?;
    session.set(rows.offsets(), 2, u64::MAX)?;
    assert_error!(session.download_rows(&rows), BadRow, "row 1", "offset");
    Ok(())
}

#[test]
fn a_layout_that_cannot_hold_the_rows_is_refused() -> Outcome {
    let session = Session::new()?;
    let short = RowLayout::new(|row: &Short| &row.values).length_field(|row| &row.len);
    drop(session.alloc_rows_as(&[255], short)?);
    assert_error!(session.alloc_rows_as(&[255, 256], short), BadRow, "row 1", "255");
    let rows = session.alloc_rows::<i32>(&[255, 1, 256])?;
    assert_error!(session.rows_as(&rows, short), BadRow, "row 2", "255");
    assert_error!(session.alloc_rows_as(&[1], layout().length_field(|_| &7)), Invalid, "layout");
    assert_error!(session.free(rows.values()), NotOwner);
    assert_eq!(session.stats()?.live_buffers, 1);
    Ok(())
}

#[test]
fn any_one_of_many_moved_rows_is_found() -> Outcome {
    let session = Session::new()?;
    let reverse = kernel(&session, SOURCE, "reverse_pointers")?;
    let shapes: [fn(usize) -> usize; 3] =
        [|row| row % 3, |row| if row == 7 { 1 << 20 } else { 1 }, |row| row / 19_000];
    for length in shapes {
        let expected: Vec<_> = (0..20_000).map(|row| vec![row as i32; length(row)]).collect();
        let rows = session.upload_rows(&expected)?;
        unsafe { session.launch(&reverse, Grid::new(1, 1), (&rows, rows.len())) }?;
        for row in (0..20_000).step_by(61).chain([19_992, 19_999]) {
            assert!(session.download(session.row(&rows, row)?)? == expected[19_999 - row], "{row}");
        }
    }
    Ok(())
}
