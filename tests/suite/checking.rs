//! The checking modes.

use crate::support::*;
use devsession::{Buffer, Check, Element, Grid, Handle, Result, Session};

const SOURCE: &str = "
    __global__ void scale(float* values, long long index) { values[index] = 2; }
    __global__ void hidden(float** table) { table[0][1] = 2; }";

fn scale(session: &Session, data: &Buffer<f32>, index: i64) -> Result<()> {
    unsafe { session.launch(&kernel(session, SOURCE, "scale")?, Grid::new(1, 1), (data, index)) }
}

#[test]
fn an_overrun_names_the_kernel_the_buffer_and_where_it_was_allocated() -> Outcome {
    let session = Session::builder().check(Check::Guards).open()?;
    let (weights, line) = (session.zeros::<f32>(1000)?, line!());
    session.label(&weights, "weights")?;
    let report = format!(
        "kernel `scale` wrote 4 bytes past the end of buffer \"weights\" (1,000 × f32), allocated at {}:{line}",
        file!()
    );
    assert_error!(scale(&session, &weights, 1000), Overrun, report);
    scale(&session, &weights, 999)?;
    assert_error!(scale(&session, &weights, -3), Overrun, "12 bytes before the start");
    assert_eq!(session.get(&weights, 999)?, 2.0);
    drop(weights);
    Ok(session.close()?)
}

/// Writes past the buffer in a way that no launch can notice: from the host, or by a kernel that gets the address in halves.
pub fn overrun_unseen<T: Element>(session: &Session, buffer: Handle<T>) -> Result<()> {
    let address = session.device_ptr(buffer)?.address() + 4;
    if !session.device().is_gpu() {
        return session.synchronize().map(|()| unsafe { (address as *mut i32).write(0) });
    }
    let source = "__global__ void unseen(unsigned low, unsigned high) { *(int*)((size_t)high << 32 | low) = 0; }";
    unsafe {
        session.launch(
            &kernel(session, source, "unseen")?,
            Grid::new(1, 1),
            (address as u32, (address >> 32) as u32),
        )
    }
}

#[test]
fn an_overrun_through_a_table_is_found_at_the_launch_and_an_unseen_one_at_the_end() -> Outcome {
    let session = Session::builder().check(Check::Guards).open()?;
    let hidden = kernel(&session, SOURCE, "hidden")?;
    let (first, second) = (session.zeros::<f32>(1)?.into_handle(), session.zeros::<f32>(1)?);
    let table = session.upload(&[session.device_ptr(first)?])?;
    assert_error!(
        unsafe { session.launch(&hidden, Grid::new(1, 1), (&table,)) },
        Overrun,
        "`hidden`"
    );
    overrun_unseen(&session, first).and(overrun_unseen(&session, second.handle()))?;
    assert_error!(session.free(first), Overrun, "undeclared kernel");
    assert_error!(session.free(first), Freed);
    assert_error!(session.close(), Overrun);
    Ok(())
}

#[test]
fn a_look_at_the_guards_does_not_wait_for_a_reader() -> Outcome {
    let session = Session::builder().check(Check::Guards).open()?;
    let (data, both_inside) = (session.upload(&[1])?, std::sync::Barrier::new(2));
    let peek =
        kernel(&session, "__global__ void peek(const int* from) { assert(*from); }", "peek")?;
    Ok(on_threads(2, || {
        let stream = session.stream()?;
        stream.lend(devsession::ReadOnly(&data), |_, _| {
            both_inside.wait();
            unsafe { stream.launch(&peek, Grid::new(1, 1), (&data,)) }
        })?
    })?)
}

#[test]
fn an_overrun_of_exposed_memory_is_reported_by_the_next_synchronize() -> Outcome {
    let session = Session::builder().check(Check::Guards).open()?;
    let data = session.zeros::<f32>(1)?;
    session.expose(&data).and(overrun_unseen(&session, data.handle()))?;
    assert_error!(session.synchronize(), Overrun, "4 bytes past the end");
    Ok(session.synchronize()?)
}

#[test]
fn a_resize_that_finds_an_overrun_leaves_the_old_buffer_alive() -> Outcome {
    let session = Session::builder().check(Check::Guards).open()?;
    let mut data = session.upload(&[1.5f32])?;
    overrun_unseen(&session, data.handle())?;
    assert_error!(data.resize(2), Overrun);
    data.resize(2)?;
    assert_eq!(session.get(&data, 0)?, 1.5);
    drop(data);
    Ok(session.close()?)
}

#[test]
fn new_and_freed_memory_is_poisoned() -> Outcome {
    let session = Session::builder().check(Check::Guards).open()?;
    let (data, seen) = (unsafe { session.alloc::<f32>(100) }?, session.zeros::<u32>(1)?);
    assert!(session.download(&data)?.iter().all(|value| value.is_nan()));
    let dangling = session.device_ptr(&data)?.address();
    drop(data);
    let peek = kernel(
        &session,
        "__global__ void peek(unsigned* to, size_t from) { *to = *(unsigned*)from; }",
        "peek",
    )?;
    let peeked = unsafe { session.launch(&peek, Grid::new(1, 1), (&seen, dangling)) };
    if session.device().is_gpu() {
        assert_eq!(peeked.and(session.get(&seen, 0))?, 0xdddd_dddd);
    } else {
        assert_error!(peeked, Overrun, "has been freed");
        assert_eq!(unsafe { (dangling as *const u32).read() }, 0xdddd_dddd);
    }
    drop(seen);
    Ok(session.close()?)
}

#[test]
fn the_environment_switches_it_on_and_leaks_are_listed_at_close() {
    let printed = in_child(&[("DEVSESSION_CHECK", "1")], || {
        let session = Session::new()?;
        session.free(session.zeros::<u8>(1)?.into_handle())?;
        drop(session.zeros::<u8>(2)?);
        let _outlives_the_session = session.zeros::<u8>(3)?;
        session.label(session.zeros::<u16>(1_234_567)?.into_handle(), "forgotten")?;
        Ok(session.close()?)
    });
    let Some(printed) = printed else { return };
    assert_eq!(printed.matches("never freed").count(), 1);
    assert!(printed.contains("never freed: buffer \"forgotten\" (1,234,567 × u16), allocated at tests/suite/checking.rs:"), "{printed}");
}

#[test]
fn separate_allocations_go_back_to_the_driver_as_soon_as_it_is_idle() -> Outcome {
    let session = Session::builder().check(Check::Separate).budget(1024).open()?;
    let (dropped, kept) = (session.upload(&[1u8; 512])?, session.upload(&[2u8; 300])?);
    assert_error!(session.zeros::<u8>(1), OutOfMemory);
    session.synchronize()?;
    drop(dropped);
    assert_eq!((session.stats()?.reserved_bytes, session.get(&kept, 299)?), (512, 2));
    drop(kept);
    Ok(session.close()?)
}

gpu_tests! {
    fn compute_sanitizer_finds_a_planted_overrun_only_in_separate_allocations() -> Outcome {
        if std::env::var_os("DEVSESSION_TEST_CHILD").is_some() {
            let session = Session::cuda(0)?;
            return Ok(scale(&session, &session.zeros(1000)?, 1000).and(session.close())?);
        }
        for (mode, finding) in [("separate", "Invalid __global__ write of size 4"), ("0", "ERROR SUMMARY: 0 errors")] {
            let mut sanitizer = std::process::Command::new("compute-sanitizer");
            sanitizer.arg(std::env::current_exe()?).env("DEVSESSION_CHECK", mode);
            let report = printed(&this_test(sanitizer).output()?);
            assert!(report.contains(finding), "{report}");
        }
        Ok(())
    }
}
