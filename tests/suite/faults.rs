//! After a kernel faults, and after a fork.

use crate::support::*;
use devsession::{Check, Error, Grid, Session};

const SOURCE: &str = "
    __global__ void innocent(int* value) { *value = 3; }
    __global__ void bystander(int*) {}
    __global__ void asserts(int* value) { assert(*value == 0); }
    __global__ void traps(int*) { __trap(); }
    __global__ void strays(int*) { *(volatile int*)8 = 1; }";

fn survives(culprit: &str, reason: &str) -> Outcome {
    let session = Session::builder().check(Check::Off).open()?;
    let (module, stream, data) =
        (session.compile(SOURCE)?, session.stream()?, session.zeros::<i32>(1 << 20)?);
    let (mut arrived, mut cut_short) = (session.pinned::<i32>(1)?, session.pinned::<i32>(1)?);
    let unowned = session.zeros::<i32>(1)?.into_handle();
    let launch =
        |name| unsafe { session.launch(&module.kernel(name)?, Grid::new(2, 64), (&data,)) };
    launch("innocent")?;
    session.download_into(data.slice(..1)?, &mut arrived)?;
    session.synchronize()?;
    launch("bystander")?;
    launch(culprit)?;
    let queued = session.download_into(data.slice(..1)?, &mut cut_short);

    let fault = session.download(&data).unwrap_err();
    let Error::Fault { kernels, .. } = &fault else { panic!("another error: {fault}") };
    assert_eq!(kernels, &["bystander", culprit]);
    assert!(
        fault.to_string().contains(reason) && fault.to_string().contains("DEVSESSION_CHECK"),
        "{fault}"
    );
    let later = [
        launch("innocent"),
        unsafe { session.alloc::<u8>(1) }.map(drop),
        stream.upload(&vec![0u8; 8 << 20]).map(drop),
        session.pinned::<u8>(1).map(drop),
        session.compile(WRAPPERS).map(drop),
        session.stream().map(drop),
        session.record().map(drop),
        session.free(unowned),
        session.trim(),
        session.synchronize(),
    ];
    assert!(later.iter().all(|outcome| outcome.as_ref() == Err(&fault)), "{later:?}");
    assert_eq!(cut_short.as_slice().is_err(), queued.is_ok());
    drop(data);
    assert_eq!(session.close(), Err(fault));
    assert_eq!((arrived.as_slice()?, cut_short.as_slice()?.len()), (&[3][..], 1));
    Ok(())
}

#[test]
fn a_failed_assert_is_the_answer_to_every_later_call() {
    in_child(&[], || survives("asserts", "assert"));
}

#[test]
fn so_is_a_trap() {
    in_child(&[], || survives("traps", "faulted"));
}

#[test]
fn a_forked_child_can_open_the_cpu_backend_while_its_parent_starts_threads() {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    in_child(&[], || {
        let stop = AtomicBool::new(false);
        let churn = || {
            while !stop.load(Relaxed) {
                std::thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(|| ())));
            }
        };
        let child = || {
            let session = Session::cpu();
            session.and_then(|session| session.download(&session.upload(&[7u8])?)) == Ok(vec![7])
        };
        assert!(child());
        let all_ended = std::thread::scope(|scope| {
            (0..3).for_each(|_| _ = scope.spawn(churn));
            let all_ended = (0..1000).all(|_| holds_in_a_fork(child));
            stop.store(true, Relaxed);
            all_ended
        });
        assert!(all_ended, "a child hung or failed");
        Ok(())
    });
}

gpu_tests! {
    fn a_fault_of_other_codes_is_not_blamed_on_the_sessions_kernels() -> Outcome {
        in_child(&[], || {
            let (ours, theirs) = (Session::cuda(0)?, Session::cuda(0)?);
            let (data, wild) = (ours.upload(&[1])?, kernel(&theirs, "__global__ void wild() { __trap(); }", "wild")?);
            ours.synchronize().and(unsafe { theirs.launch(&wild, Grid::new(1, 1), ()) })?;
            assert_error!(theirs.synchronize(), Fault, "`wild`");
            assert_error!(ours.download(&data), Fault, "launched by other code");
            Ok(())
        });
        Ok(())
    }

    fn a_device_reset_ends_the_open_sessions_and_new_ones_work() -> Outcome {
        in_child(&[], || {
            for round in 0..2 {
                let session = Session::cuda(0)?;
                let (data, stream, pinned) = (session.upload(&[round])?, session.stream()?, session.pinned::<u8>(1)?);
                let innocent = kernel(&session, SOURCE, "innocent")?;
                assert_eq!(session.get(&data, 0)?, round);
                unsafe { cudarc::driver::sys::cuDevicePrimaryCtxReset_v2(0) }.result()?;
                // This starts the context again, under the same handle.
                let _next = (round == 1).then(|| Session::cuda(0)).transpose()?;
                assert_error!(unsafe { stream.launch(&innocent, Grid::new(1, 1), (&data,)) }, Fault, "reset the device");
                drop((data, stream, pinned, innocent));
                assert_error!(session.close(), Fault, "cudaDeviceReset");
            }
            let session = Session::cuda(0)?;
            assert_eq!(session.download(&session.upload(&[1, 2])?)?, [1, 2]);
            Ok(session.close()?)
        });
        Ok(())
    }

    fn a_child_is_told_of_the_fork_when_another_library_started_the_driver() -> Outcome {
        in_child(&[], || {
            cudarc::driver::result::init()?;
            assert!(holds_in_a_fork(|| Session::cuda(0).err() == Some(Error::Forked)));
            Ok(())
        });
        Ok(())
    }

    fn so_is_an_illegal_address() -> Outcome {
        in_child(&[("DEVSESSION_BACKEND", "cuda")], || {
            survives("strays", "700")?;
            assert_error!(Session::new(), Fault);
            Ok(())
        });
        Ok(())
    }
}

#[test]
fn on_the_cpu_backend_a_barrier_that_cannot_complete_is_a_fault() -> Outcome {
    let session = Session::cpu()?;
    let source = "__global__ void split() { if (threadIdx.x) __syncthreads(); else __syncwarp(); }";
    let launched =
        unsafe { session.launch(&kernel(&session, source, "split")?, Grid::new(1, 2), ()) };
    assert_error!(launched.and(session.close()), Fault, "barriers");
    Ok(())
}

#[test]
fn a_forked_child_gets_a_named_error_and_can_drop_everything() {
    in_child(&[], || {
        let session = Session::new()?;
        let (data, stream, pinned) =
            (session.upload(&vec![1; 2 << 20])?, session.stream()?, session.pinned::<u8>(1)?);
        let (module, event) = (session.compile("__device__ int x;")?, session.record()?);
        let child = unsafe { libc::fork() };
        if child == 0 {
            let outcomes = [
                session.get(&data, 0).map(drop),
                unsafe { stream.alloc::<u8>(1) }.map(drop),
                pinned.as_slice().map(drop),
                session.compile("").map(drop),
                event.synchronize(),
                if session.device().is_gpu() {
                    Session::new().map(drop)
                } else {
                    Err(Error::Forked)
                },
                session.close(),
            ];
            drop((data, stream, pinned, module, event));
            unsafe {
                libc::_exit(
                    outcomes
                        .iter()
                        .position(|outcome| *outcome != Err(Error::Forked))
                        .map_or(0, |at| at as i32 + 1),
                )
            };
        }
        let mut status = -1;
        unsafe { libc::waitpid(child, &mut status, 0) };
        assert_eq!((status, session.get(&data, 5)?), (0, 1));
        Ok(())
    });
}

#[test]
fn a_forked_child_gets_no_copy_of_pinned_memory() {
    in_child(&[], || {
        let session = Session::new()?;
        let mut pinned = session.pinned::<u8>(4096)?;
        let start = pinned.as_mut_slice()?.as_mut_ptr();
        let is_mapped = || unsafe { libc::mincore(start.cast(), 1, &mut 0) == 0 };
        assert!(is_mapped() && holds_in_a_fork(|| !is_mapped()));
        pinned.as_mut_slice()?.fill(2);
        assert_eq!(session.download(&session.upload(&pinned)?)?, [2; 4096]);
        Ok(())
    });
}
