//! Remedies that change how a process is started.

use crate::support::*;
use devsession::{Error, Grid, Session};

fn round_trip(session: devsession::Result<Session>) -> devsession::Result<bool> {
    session.and_then(|session| Ok(session.download(&session.upload(&[1])?)? == [1]))
}

#[test]
fn the_checking_mode_names_the_one_kernel_that_faulted() {
    for (check, named) in [("0", "`innocent`, `traps`."), ("1", "wait: `traps`.")] {
        let printed = in_child(&[("DEVSESSION_CHECK", check)], || {
            let session = Session::new()?;
            let module = session
                .compile("__global__ void innocent() {} __global__ void traps() { __trap(); }")?;
            let launch =
                |name| unsafe { session.launch(&module.kernel(name)?, Grid::new(1, 1), ()) };
            let fault = launch("innocent").and(launch("traps")).and(session.synchronize());
            println!("{}", fault.unwrap_err());
            Ok(())
        });
        let Some(printed) = printed else { return };
        assert!(printed.contains(named) && printed.contains("DEVSESSION_CHECK=1"), "{printed}");
    }
}

#[test]
fn a_child_that_was_forked_first_opens_its_own_session() {
    in_child(&[], || {
        assert!(holds_in_a_fork(|| round_trip(Session::new()) == Ok(true)));
        let session = Session::new()?;
        let is_advised = |error: Error| error.to_string().contains("fork first");
        assert!(holds_in_a_fork(|| session.synchronize().is_err_and(is_advised)));
        Ok(())
    });
}

#[test]
fn the_compiler_that_cxx_names_is_used() {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut compilers = std::env::split_paths(&path).map(|folder| folder.join("g++"));
    let compiler = compilers.find(|path| path.is_file()).expect("g++ is not on the path");
    for named in ["/no/such/c++", compiler.to_str().unwrap()] {
        in_child(&[("CXX", named), ("DEVSESSION_CACHE", "off")], || {
            let session = Session::cpu()?;
            match std::fs::exists(std::env::var("CXX")?)? {
                true => drop(session.compile(WRAPPERS)?),
                false => assert_error!(session.compile(WRAPPERS), NoCompiler, "set CXX"),
            }
            Ok(())
        });
    }
}

gpu_tests! {
    fn without_a_gpu_a_session_that_names_no_backend_is_sent_to_the_cpu() -> Outcome {
        for backend in ["", "cpu"] {
            in_child(&[("CUDA_VISIBLE_DEVICES", ""), ("DEVSESSION_BACKEND", backend)], || {
                assert_error!(Session::cuda(0), NoGpu, "names no backend", "DEVSESSION_BACKEND=cpu");
                assert_eq!(round_trip(Session::new()).is_ok(), std::env::var("DEVSESSION_BACKEND")? == "cpu");
                Ok(())
            });
        }
        Ok(())
    }

    fn without_nvrtc_ptx_is_loaded() -> Outcome {
        in_child(&[("DEVSESSION_NVRTC", "/no/such/libnvrtc.so")], || {
            let session = Session::cuda(0)?;
            assert_error!(session.compile(WRAPPERS), NoNvrtc, "load PTX");
            let ptx = crate::compiled_code::nvcc("__global__ void k(int* o) { *o = 2; }", "-ptx -arch=native");
            assert_eq!(stored(&session, &session.load(ptx)?, "k")?, 2);
            Ok(())
        });
        Ok(())
    }
}
