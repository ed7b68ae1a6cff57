//! Structs of pointers, several levels deep.

use crate::support::*;
use devsession::{DevicePtr, Grid, Session, element};
use proptest::prelude::*;

const SOURCE: &str = "
    struct Sparse { double* values; unsigned char* columns; int len; };
    struct Batch { char tag; Sparse* matrices; int count; int* calls; };
    __device__ void scale(const Batch& batch) {
        for (int m = 0; m < batch.count; ++m)
            for (int i = 0; i < batch.matrices[m].len; ++i) batch.matrices[m].values[i] *= batch.matrices[m].columns[i]++;
        ++*batch.calls;
    }
    __global__ void by_pointer(const Batch* batches) { scale(batches[blockIdx.x]); }
    __global__ void by_value(Batch batch) { scale(batch); }";

element! {
    struct Sparse { values: DevicePtr<f64>, columns: DevicePtr<u8>, len: i32 }
    struct Batch { tag: i8, matrices: DevicePtr<Sparse>, count: i32, calls: DevicePtr<i32> }
}

#[test]
fn arrays_of_sparse_matrices_go_there_and_back() -> Outcome {
    let session = Session::new()?;
    let (module, stream) = (session.compile(SOURCE)?, session.stream()?);
    for_all(
        20,
        (prop::collection::vec(row_lengths(), 1..3), any::<bool>()),
        |(batches, by_value)| {
            let counters = session.zeros::<i32>(batches.len())?;
            let calls = session.device_ptr(&counters)?;
            let deep = session.upload_deep(|packer| {
                let batch = |(index, lengths): (usize, &Vec<usize>)| {
                    let matrices: Vec<_> = (random_rows::<u8>(lengths).iter())
                        .map(|columns| Sparse {
                            values: packer.add(&vec![0.5; columns.len()]),
                            columns: packer.add(columns),
                            len: columns.len() as i32,
                        })
                        .collect();
                    Batch {
                        tag: 7,
                        matrices: packer.add(&matrices),
                        count: matrices.len() as i32,
                        calls: calls.wrapping_add(index),
                    }
                };
                batches.iter().enumerate().map(batch).collect::<Vec<_>>()
            })?;
            if by_value {
                for batch in session.download(deep.root())? {
                    unsafe {
                        stream.launch(&module.kernel("by_value")?, Grid::new(1, 1), (batch,))
                    }?;
                }
            } else {
                unsafe {
                    stream.launch(
                        &module.kernel("by_pointer")?,
                        Grid::new(batches.len(), 1),
                        (&deep,),
                    )
                }?;
            }

            assert_eq!(session.download(&counters)?, vec![1; batches.len()]);
            let host = session.download_deep(&deep)?;
            assert_eq!(host.root().len(), batches.len());
            for (batch, lengths) in host.root().iter().zip(&batches) {
                assert_eq!((batch.tag, batch.count as usize), (7, lengths.len()));
                for (matrix, columns) in host
                    .follow(batch.matrices, lengths.len())?
                    .iter()
                    .zip(random_rows::<u8>(lengths))
                {
                    assert!(
                        host.follow(matrix.values, columns.len())?
                            .iter()
                            .copied()
                            .eq(columns.iter().map(|&c| f64::from(c) / 2.0))
                    );
                    assert!(
                        host.follow(matrix.columns, columns.len())?
                            .iter()
                            .copied()
                            .eq(columns.iter().map(|c| c.wrapping_add(1)))
                    );
                }
            }
            Ok(())
        },
    );
    Ok(())
}

#[test]
fn a_pointer_is_followed_only_inside_its_own_array() -> Outcome {
    let (session, mut escaped) = (Session::new()?, DevicePtr::NULL);
    let deep = session.upload_deep(|packer| {
        escaped = packer.add(&[1, 2, 3, 4]);
        [escaped.wrapping_add(1), packer.add(&[5]), DevicePtr::NULL]
    })?;
    let host = session.download_deep(&deep)?;
    let &[inner, _, null] = host.root() else { panic!("the root has three pointers") };
    assert_eq!((host.follow(inner, 3)?, host.follow(null, 0)?), (&[2, 3, 4][..], &[][..]));
    assert_error!(host.follow(inner, 4), OutOfBounds, "1..5");
    assert_error!(host.follow(inner, usize::MAX), OutOfBounds);
    assert_error!(host.follow(null, 1), Invalid);
    assert_error!(host.follow(DevicePtr::<i32>::from_address(inner.address() + 1), 1), Invalid);
    assert_error!(session.upload_deep(|_| [escaped]), Invalid, "another deep copy");
    assert_eq!(session.stats()?.live_buffers, 1);
    Ok(())
}

/// The first array holds each other's start and end. Those lie in one block, with or without gaps.
#[test]
fn arrays_that_touch_keep_their_starts_ends_and_alignment() -> Outcome {
    use devsession::capi::{ds_status::DS_OK, *};
    let mut session = unsafe { std::mem::zeroed() };
    assert_eq!(unsafe { ds_session_open(std::ptr::null(), &mut session) }, DS_OK);
    let describe = |data: *mut u8, count, element_size, pointers: &'static [usize]| ds_array {
        data: data.cast(),
        count,
        element_size,
        pointers: pointers.as_ptr(),
        pointer_count: pointers.len(),
    };
    let array = (proptest::sample::select(vec![1usize, 2, 4, 8, 16, 32]), 0..4usize, 0..3usize);
    for_all(300, proptest::collection::vec(array, 1..8), |shapes| {
        let mut block = random::<u8>(1, 4096);
        let (before, mut end) = (block.clone(), block.as_mut_ptr().wrapping_add(64));
        let mut arrays = vec![];
        for &(element_size, len, gap) in &shapes {
            let start = end.wrapping_add(gap / 2 * element_size);
            let start = start.wrapping_add(start.align_offset(element_size));
            end = start.wrapping_add(len * element_size);
            arrays.push(describe(start, len, element_size, &[]));
        }
        let ends = |array: &ds_array| {
            [0, array.count * array.element_size].map(|at| array.data as u64 + at as u64)
        };
        let mut table: Vec<_> = arrays.iter().map(ends).collect();
        let (expected, len) = (table.clone(), table.len());
        table.reserve(1);
        arrays.insert(0, describe(table.as_mut_ptr().cast(), len, 16, &[0, 8]));

        let (stream, mut on_device) = (session.stream, vec![[0u64; 2]; len]);
        unsafe {
            let (mut deep, mut first) = std::mem::zeroed();
            assert_eq!(ds_deep_upload(stream, arrays.as_ptr(), arrays.len(), &mut deep), DS_OK);
            assert_eq!(ds_slice(deep, 0, 16 * len, &mut first), DS_OK);
            assert_eq!(ds_download(stream, first, on_device.as_mut_ptr().cast(), 16 * len), DS_OK);
            assert_eq!(ds_deep_download(stream, deep, arrays.as_ptr(), arrays.len()), DS_OK);
            assert_eq!(ds_free(stream, deep), DS_OK);
        }
        for ([start, end], &(element_size, len, _)) in on_device.into_iter().zip(&shapes) {
            assert_eq!(end - start, (len * element_size) as u64);
            assert!(len == 0 || start % element_size as u64 == 0);
        }
        assert!(table == expected && block == before);
        Ok(())
    });
    assert_eq!(ds_session_close(session), DS_OK);
    Ok(())
}
