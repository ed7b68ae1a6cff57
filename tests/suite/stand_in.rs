//! The GPU backend on the stand-in driver in `tests/stand_in`, which has two GPUs and needs none.

use crate::support::*;
use devsession::nccl::{Communicator, UniqueId};
use devsession::{Check, Session};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

/// The files of the stand-ins, which are built once.
static LIBRARIES: LazyLock<[(&str, Vec<u8>); 2]> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    run(Command::new("bash").arg("tests/stand_in/build").arg(folder.path()));
    ["libcuda.so.1", "libnccl.so.2"]
        .map(|name| (name, std::fs::read(folder.path().join(name)).unwrap()))
});

/// A new folder with the stand-ins.
pub fn folder() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    LIBRARIES
        .iter()
        .for_each(|(name, file)| std::fs::write(folder.path().join(name), file).unwrap());
    folder
}

/// Runs `body` in a process that finds the stand-ins, and has these variables too.
fn on_stand_in(environment: &[(&str, &str)], body: impl FnOnce() -> Outcome) -> Outcome {
    if std::env::var_os("DEVSESSION_TEST_CHILD").is_some() {
        return body();
    }
    let folder = folder();
    let own = [("LD_LIBRARY_PATH", folder.path().to_str().unwrap()), ("DEVSESSION_NCCL", "")];
    in_child(&[&own, environment].concat(), body);
    Ok(())
}

macro_rules! stand_in_tests {
    ($(fn $name:ident() -> Outcome $body:block)*) => {$(
        #[test]
        #[cfg_attr(feature = "cuda", ignore = "cust links to calls that the stand-in lacks")]
        fn $name() -> Outcome $body
    )*};
}

fn current_context() -> usize {
    let mut context = 0;
    driver!(cuCtxGetCurrent(&mut context => *mut usize));
    context
}

stand_in_tests! {
    fn sessions_on_two_gpus_leave_the_threads_context_alone() -> Outcome {
        on_stand_in(&[], || {
            let sessions = [Session::cuda(0)?, Session::cuda(1)?];
            for (session, value) in sessions.iter().zip([1, 2]) {
                let data = session.upload(&vec![value; 1 << 20])?;
                assert_eq!(session.stream()?.get(&data, 1000)?, value);
            }
            let theirs = sessions[1].zeros::<u8>(4)?;
            let adopted = unsafe { sessions[0].adopt(sessions[1].device_ptr(&theirs)?, 4) };
            assert_error!(adopted, Invalid, "is on GPU 1");
            drop((theirs, sessions));
            assert_eq!(current_context(), 0);
            Ok(())
        })
    }

    fn a_borrower_is_on_the_sessions_gpu_whatever_the_threads_own() -> Outcome {
        on_stand_in(&[], || {
            let (first, second) = (Session::cuda(0)?, Session::cuda(1)?);
            let (on_first, data) = (first.zeros::<u8>(1)?, second.zeros::<u8>(2)?);
            let fill = |byte| {
                let before = current_context();
                second.lend(&data, |at, stream| {
                    driver!(cuMemsetD8Async(at.address() => u64, byte => u8, 2 => usize, stream => *mut libc::c_void));
                })?;
                assert_eq!(current_context(), before);
                assert_error!(second.expose(&data), WrongDevice, "cudaSetDevice(1)");
                second.download(&data)
            };
            assert_eq!(fill(1)?, [1, 1]);
            assert_eq!(first.lend(&on_first, |_, _| fill(2))??, [2, 2]);
            Ok(())
        })
    }

    fn buffers_are_copied_between_gpus_whether_or_not_they_are_peers() -> Outcome {
        for peers in ["0", "1"] {
            on_stand_in(&[("STAND_IN_PEERS", peers)], || {
                let values = random::<u8>(1, 5 << 20);
                for virtual_memory in [true, false] {
                    let open = |gpu| Session::builder().cuda(gpu).virtual_memory(virtual_memory).open();
                    let (first, second) = (open(0)?, open(1)?);
                    let (there, back) = (second.zeros(values.len())?, first.zeros(values.len())?);
                    second.copy_from_session(&there, &first, &first.upload(&values)?)?;
                    first.copy_from_session(&back, &second, &there)?;
                    assert!(first.download(&back)? == values);
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    fn memory_is_allocated_where_the_rdma_flag_is_offered_and_then_refused() -> Outcome {
        on_stand_in(&[("STAND_IN_WSL", "1")], || {
            let session = Session::builder().cuda(0).virtual_memory(true).open()?;
            assert_eq!(session.download(&session.upload(&[1, 2])?)?, [1, 2]);
            Ok(session.close()?)
        })
    }

    fn any_lasting_error_is_a_fault_even_with_borrowed_memory_in_use() -> Outcome {
        on_stand_in(&[], || {
            for (gpu, code) in [(0, 220), (1, 12345)] {
                let session = Session::cuda(gpu)?;
                let (data, mut host) = (session.zeros::<u8>(4)?, [0; 4]);
                let outcome = session.pin(&mut host, |pinned| {
                    session.download_into(&data, pinned).unwrap();
                    _ = session.lend(&data, |_, _| driver!(standInFail(code => i32)));
                });
                assert_error!(outcome, Fault, format!("CUDA error {code}"));
                assert_error!(session.zeros::<u8>(1), Fault, format!("CUDA error {code}"));
                assert_error!(session.close(), Fault);
            }
            Ok(())
        })
    }

    fn a_communicator_that_ends_leaves_the_threads_context_alone() -> Outcome {
        on_stand_in(&[], || {
            let session = Session::cuda(1)?;
            drop(Communicator::new(&session, &UniqueId::new()?, 0, 1)?);
            assert_eq!(current_context(), 0);
            let joined = Communicator::with_timeout(&session, &UniqueId::new()?, 0, 2, Duration::ZERO);
            assert_error!(joined, Driver, "no answer");
            assert_eq!(current_context(), 0);
            Ok(())
        })
    }

    fn the_timeout_holds_when_the_environment_asks_for_blocking_communicators() -> Outcome {
        on_stand_in(&[("NCCL_COMM_BLOCKING", "1")], || {
            let (session, id, timeout) = (Session::cuda(0)?, UniqueId::new()?, Duration::from_millis(10));
            let joined = within_a_minute(move || Communicator::with_timeout(&session, &id, 0, 2, timeout));
            assert_error!(joined, Driver, "no answer in 10ms");
            Ok(())
        })
    }

    fn memory_that_the_caller_registered_is_copied_without_blocking() -> Outcome {
        on_stand_in(&[], || {
            let (session, mut host) = (Session::builder().cuda(1).check(Check::Off).open()?, vec![7u8; 4 << 20]);
            let (data, start, bytes) = (session.zeros::<u8>(host.len())?, host.as_mut_ptr(), host.len());
            session.lend(&data, |_, _| driver!(cuMemHostRegister_v2(start => *mut u8, bytes => usize, 0 => u32)))?;
            session.synchronize()?;
            let unfinished = session.pin(&mut host[1..], |pinned| {
                let mut count = 0;
                session.write(data.slice(1..)?, pinned).map(|()| driver!(standInUnfinished(&mut count => *mut usize)))?;
                devsession::Result::Ok(count)
            })??;
            assert!(unfinished > 0);
            assert_eq!(session.download(data.slice(..2)?)?, [0, 7]);
            Ok(session.lend(&data, |_, _| driver!(cuMemHostUnregister(start => *mut u8)))?)
        })
    }
}
