//! Rows, and output that kernels make.

use crate::race::{Clock, Outcome, Race, limit};
use crate::rig::*;
use cudarc::driver::result as driver;
use cust::prelude::*;
use devsession::{Grid, HeapPtr, HostRows, RowLayout, Session, element};

const HEAP: &str = "
    struct Item { int* values; size_t len; };
    __device__ size_t row() { return blockIdx.x * (size_t)blockDim.x + threadIdx.x; }
    __device__ size_t short_len() { return 1 + ((unsigned)row() * 2654435761u >> 27); }
    __global__ void short_rows(Item* items) {
        const Item item = items[row()] = {(int*)malloc(4 * short_len()), short_len()};
        if (item.values) for (size_t i = 0; i < item.len; ++i) item.values[i] = row() + i;
    }
    __global__ void given_rows(Item* items, size_t rows, size_t len) {
        if (row() < rows) items[row()] = {(int*)malloc(4 * len), len};
    }
    __global__ void write_rows(const Item* items) {
        const Item item = items[blockIdx.x];
        if (item.values) for (size_t i = threadIdx.x; i < item.len; i += blockDim.x) item.values[i] = blockIdx.x + i;
    }";

const ARENA: &str = "
    #include <devsession.cuh>
    __global__ void short_rows_in(devsession::Arena<int> out) {
        if (int* values = out.take(row(), short_len())) for (size_t i = 0; i < short_len(); ++i) values[i] = row() + i;
    }";

element! { struct Item { values: HeapPtr<i32>, len: usize } }

fn layout() -> RowLayout<HeapPtr<i32>, Item> {
    RowLayout::new(|item: &Item| &item.values).length_field(|item| &item.len)
}

/// Each row counts up from its own number.
fn check_rows(rows: &HostRows<i32>, count: usize, len: impl Fn(usize) -> usize) -> Outcome {
    let right = |(row, values): (usize, &[i32])| {
        values.iter().copied().eq(row as i32..(row + len(row)) as i32)
    };
    check(rows.len() == count && rows.iter().enumerate().all(right))
}

pub fn rows() -> Outcome {
    let Rig { session, .. } = &Rig::new(Session::cuda(0)?)?;
    let table = |count: usize| {
        random_ints(count * 400).chunks(100).map(<[i32]>::to_vec).collect::<Vec<_>>()
    };
    let ours = |clock: &mut Clock, rows: &[Vec<i32>]| {
        let back = clock.time(|| Ok(session.download_rows(&session.upload_rows(rows)?)?))?;
        check(back.iter().eq(rows))
    };
    let rows = table(10_000);
    let per_row = || {
        let buffers =
            rows.iter().map(|row| DeviceBuffer::from_slice(row)).collect::<Result<Vec<_>, _>>()?;
        let _table = DeviceBuffer::from_slice(
            &buffers.iter().map(|buffer| buffer.as_device_ptr().as_raw()).collect::<Vec<_>>(),
        )?;
        Ok(buffers.iter().map(|buffer| buffer.as_host_vec()).collect::<Result<Vec<_>, _>>()?)
    };
    let packed = || {
        let values = DeviceBuffer::from_slice(&rows.concat())?;
        let starts = rows.iter().scan(values.as_device_ptr().as_raw(), |next, row| {
            Some(std::mem::replace(next, *next + 4 * row.len() as u64))
        });
        let _table = DeviceBuffer::from_slice(&starts.collect::<Vec<_>>())?;
        Ok(values.as_host_vec()?)
    };
    Race::new("10,000 rows of 100 ints, there and back", |clock| ours(clock, &rows))
        .beside("cust, a buffer for each row", 50.0, |clock| check(clock.time(per_row)? == rows))
        .beside("cust, packed by hand", 1.0, |clock| {
            check(clock.time(packed)?.chunks(100).eq(&rows))
        })
        .run(11)?;

    let (some, many) = (table(100_000), table(1_000_000));
    let times = Race::new("100,000 such rows", |clock| ours(clock, &some))
        .beside("devsession, 1,000,000", None, |clock| ours(clock, &many))
        .run(5)?;
    limit("The time for ten times the rows", times[1] / times[0], 15.0, "×");
    Ok(())
}

pub fn arena() -> Outcome {
    const ROWS: usize = 1 << 20;
    let Rig { session, cust, .. } = &Rig::new(Session::builder().cuda(0).heap_size(GIB).open()?)?;
    let len = |row: usize| 1 + ((row as u32).wrapping_mul(2_654_435_761) >> 27) as usize;
    let (kernel, items) = (
        session.compile(&format!("{HEAP}{ARENA}"))?.kernel("short_rows_in")?,
        session.zeros::<Item>(ROWS)?,
    );
    let (module, table) = (cust_module(HEAP)?, session.device_ptr(&items)?);
    Race::new("A kernel that makes 2^20 rows of 1 to 32 ints", |clock| {
        let arena = session.arena::<i32>(ROWS, 17 * ROWS)?;
        session.synchronize()?;
        clock.time(|| {
            Ok(unsafe { session.launch(&kernel, Grid::covering(ROWS), (&arena,)) }
                .and_then(|()| session.synchronize())?)
        })?;
        check_rows(&session.download_rows(&session.arena_rows(&arena)?)?, ROWS, len)
    })
    .beside("cust, malloc on a 1 GiB heap", 600.0, |clock| {
        session.synchronize()?;
        clock.time(|| {
            Ok(unsafe { launch!(module.short_rows<<<ROWS as u32 / 256, 256, 0, cust>>>(table)) }
                .and_then(|()| cust.synchronize())?)
        })?;
        check_rows(&unsafe { session.collect(&items, layout()) }?, ROWS, len)
    })
    .run(3)?;
    Ok(())
}

pub fn gather() -> Outcome {
    // `malloc` gives one row only a small share of the heap.
    let rig @ Rig { session, cust, .. } =
        &Rig::new(Session::builder().cuda(0).heap_size(16 * GIB).open()?)?;
    let module = session.compile(HEAP)?;
    let (from, to) = (DeviceBuffer::from_slice(&random_ints(GIB))?, unsafe {
        DeviceBuffer::<u8>::uninitialized(GIB)
    }?);
    let shapes = [
        ("one row holds half", 1 << 17, (GIB / 8) + 1024),
        ("even rows of 4 KiB", 1 << 18, 1024usize),
    ];
    for (shape, count, first) in shapes {
        let items = session.zeros::<Item>(count)?;
        for (part, len) in [(items.slice(..1)?, first), (items.slice(1..)?, 1024)] {
            unsafe {
                session.launch(
                    &module.kernel("given_rows")?,
                    Grid::covering(part.len()),
                    (part, part.len(), len),
                )
            }?;
        }
        unsafe {
            session.launch(&module.kernel("write_rows")?, Grid::new(count, 1024), (&items,))
        }?;
        let copy = || unsafe {
            driver::memcpy_dtod_async(
                to.as_device_ptr().as_raw(),
                from.as_device_ptr().as_raw(),
                GIB,
                rig.raw_stream(),
            )
        };
        Race::new(format!("Measure and gather 1 GiB from the heap, {shape}"), |clock| {
            let rows = clock.time(|| {
                Ok(unsafe { session.gather_rows(&items, layout()) }
                    .and_then(|rows| session.synchronize().map(|()| rows))?)
            })?;
            check_rows(
                &session.download_rows(&rows)?,
                count,
                |row| if row == 0 { first } else { 1024 },
            )
        })
        .beside("a device copy", 0.5, |clock| {
            clock.time(|| Ok(copy().map(|()| cust.synchronize())??))
        })
        .bytes(2 * GIB)
        .run(5)?;
    }
    Ok(())
}
