//! Each way to a buffer is ordered between streams. The first kernel is slow, so that work which
//! failed to wait for it would get there first.

use crate::support::*;
use devsession::{
    Arg, Args, CompileOptions, DevicePtr, Grid, Module, Result, Session, Stream, element,
};

pub const SOURCE: &str = "
    __device__ void dawdle() { for (const long long start = clock64(); clock64() - start < 20000000;) {} }
    struct Holder { int* value; };
    __global__ void slow_set(int* value, int to) { dawdle(); *value = to; }
    __global__ void slow_copy(int* to, const int* from) { dawdle(); *to = *from; }
    __global__ void slow_table(int* const* table) { dawdle(); *table[0] = 1; }
    __global__ void slow_struct(Holder holder) { dawdle(); *holder.value = 1; }";

const WITH_VARIABLES: &str = "__device__ int* stored; __constant__ int amount;
    __global__ void slow_stored() { dawdle(); *stored = amount; }";

element! { struct Holder { value: DevicePtr<i32> } }

fn once(stream: &Stream, module: &Module, name: &str, args: impl Args) -> Result<()> {
    unsafe { stream.launch(&module.kernel(name)?, Grid::new(1, 1), args) }
}

fn rig() -> Result<(Session, Module, [Stream; 2])> {
    let session = Session::new()?;
    let (module, streams) = (session.compile(SOURCE)?, [session.stream()?, session.stream()?]);
    Ok((session, module, streams))
}

#[test]
fn a_reader_waits_for_a_writer_and_a_writer_for_every_reader() -> Outcome {
    let (session, module, [one, two]) = rig()?;
    let (value, copies) = (session.zeros::<i32>(1)?, session.zeros::<i32>(2)?);
    once(&session, &module, "slow_set", (&value, 1))?;
    once(&one, &module, "slow_copy", (copies.slice(..1)?, &value))?;
    once(&two, &module, "slow_copy", (copies.slice(1..)?, &value))?;
    session.fill(&value, 2)?;
    assert_eq!((session.download(&copies)?, two.get(&value, 0)?), (vec![1, 1], 2));
    Ok(())
}

#[test]
fn buffers_behind_tables_structs_rows_and_symbols_are_ordered() -> Outcome {
    let (session, module, [one, two]) = rig()?;
    let [declared, linked, held, stored] = [(); 4].map(|()| session.zeros::<i32>(1).unwrap());
    let uploaded = session.upload(&[session.device_ptr(&declared)?])?;
    once(&one, &module, "slow_table", (&uploaded, Arg::also_writes(&declared)))?;
    assert_eq!(two.get(&declared, 0)?, 1);

    let table = session.zeros(1)?;
    session.store_address(&table, &linked)?;
    once(&one, &module, "slow_table", (&table,))?;
    assert_eq!(two.get(&linked, 0)?, 1);

    let mut copy = session.zeros(1)?;
    session.copy(&copy, &table)?;
    two.set(&linked, 0, 0)?;
    copy.resize(2)?;
    once(&one, &module, "slow_table", (&copy,))?;
    assert_eq!(two.get(&linked, 0)?, 1);

    once(&one, &module, "slow_struct", (Holder { value: session.device_ptr(&held)? },))?;
    assert_eq!(two.get(&held, 0)?, 1);

    let rows = session.upload_rows(&[[0]])?;
    once(&one, &module, "slow_table", (rows.table(),))?;
    assert_eq!(two.download(rows.values())?, [1]);

    let module = session.compile(&format!("{SOURCE}{WITH_VARIABLES}"))?;
    two.store_address(module.symbol("stored")?, &stored)?;
    two.set(module.symbol("amount")?, 0, 5)?;
    once(&one, &module, "slow_stored", ())?;
    session.set(module.symbol("amount")?, 0, 6)?;
    assert_eq!(two.get(&stored, 0)?, 5);
    Ok(())
}

#[test]
fn variables_that_have_no_handle_are_ordered_too() -> Outcome {
    let (session, _, [one, two]) = rig()?;
    let declarations = [
        "__device__ int& get() { static int v; return v; }\n#define V get()",
        "template <class U> __device__ U v;\n#define V v<T>",
        "namespace cuda { static __device__ int v; }\n#define V cuda::v",
        "__device__ int __v;\n#define V __v",
        "static __device__ int v;\n#define V v",
    ];
    for declaration in declarations {
        let source = format!(
            "{SOURCE}\n{declaration}
            template <class T> __global__ void put() {{ dawdle(); V = 7; }}
            template <class T> __global__ void take(int* out) {{ *out = V; }}"
        );
        let options = CompileOptions::new().instance("put<int>").instance("take<int>");
        let (module, out) = (session.compile_with(&source, &options)?, two.zeros::<i32>(1)?);
        once(&one, &module, "put<int>", ())?;
        once(&two, &module, "take<int>", (&out,))?;
        assert_eq!(two.get(&out, 0)?, 7, "{declaration}");
    }
    Ok(())
}

#[test]
fn memory_that_was_freed_on_one_stream_is_reused_in_order_on_another() -> Outcome {
    // The budget leaves no other memory.
    let session = Session::builder().budget(2 << 20).check(devsession::Check::Off).open()?;
    let (module, stream) = (session.compile(SOURCE)?, session.stream()?);
    for (first, second) in [(&*session, &stream), (&stream, &*session)] {
        let old = unsafe { first.alloc::<i32>(1 << 19) }?;
        let address = first.device_ptr(&old)?;
        once(first, &module, "slow_set", (&old, 1))?;
        drop(old);
        let new = second.upload(&[2])?;
        assert_eq!(second.device_ptr(&new)?, address);
        session.synchronize()?;
        assert_eq!(second.get(&new, 0)?, 2);
    }
    Ok(())
}

#[test]
fn pinned_memory_is_ordered_between_streams_and_with_the_host() -> Outcome {
    let (session, module, [one, two]) = rig()?;
    let (first, second, mut host) =
        (session.zeros::<i32>(1)?, session.zeros::<i32>(1)?, session.pinned::<i32>(1)?);
    once(&one, &module, "slow_set", (&first, 1))?;
    one.download_into(&first, &mut host)?;
    two.write(&second, &host)?;
    host.as_mut_slice()?[0] += 10;
    assert_eq!((session.get(&second, 0)?, host.as_slice()?[0]), (1, 11));
    Ok(())
}

#[test]
fn a_large_pageable_copy_waits_for_the_kernel_before_it() -> Outcome {
    let (session, module, [one, _]) = rig()?;
    let (data, seen) = (session.zeros::<i32>(2 << 20)?, session.zeros::<i32>(1)?);
    once(&one, &module, "slow_set", (&data, 1))?;
    assert_eq!(session.download(&data)?[0], 1);
    once(&one, &module, "slow_copy", (&seen, &data))?;
    session.write(&data, &vec![2; 2 << 20])?;
    assert_eq!(session.get(&seen, 0)?, 1);
    Ok(())
}

#[test]
fn events_measure_from_the_first_to_the_second() -> Outcome {
    let (session, module, [one, _]) = rig()?;
    let (value, start) = (session.zeros::<i32>(1)?, one.record()?);
    once(&one, &module, "slow_set", (&value, 1))?;
    let end = one.record()?;
    assert!(!end.since(&start)?.is_zero() && start.since(&end)?.is_zero());
    Ok(())
}

#[test]
fn a_streams_priority_changes_no_result() -> Outcome {
    let session = Session::new()?;
    let (total, add) = (
        session.zeros::<i32>(1)?,
        kernel(&session, "__global__ void add(int* n, int by) { *n = *n * 10 + by; }", "add")?,
    );
    let streams = [0, 1, u32::MAX].map(|priority| session.stream_with_priority(priority));
    for (digit, stream) in (1..).zip(streams) {
        unsafe { stream?.launch(&add, devsession::Grid::new(1, 1), (&total, digit)) }?;
    }
    assert_eq!(session.get(&total, 0)?, 123);
    Ok(())
}

gpu_tests! {
    fn the_driver_sees_a_streams_priority() -> Outcome {
        let session = Session::cuda(0)?;
        let (word, mut seen) = (session.zeros::<i32>(1)?, [1; 3]);
        for (priority, seen) in [0, 1, u32::MAX].into_iter().zip(&mut seen) {
            let stream = session.stream_with_priority(priority)?;
            stream.lend(&word, |_, raw| driver!(cuStreamGetPriority(raw => *mut std::ffi::c_void, seen => *mut i32)))?;
        }
        assert!(seen[..2] == [0, -1] && seen[2] <= -1, "{seen:?}");
        Ok(())
    }
}
