//! Builds and runs C programs against the shared library, from the crate's root. `CFLAGS` is
//! passed to the C compiler, for sanitizers.

use crate::support::*;
use std::io::Write;
use std::process::Command;

const STRICT: [&str; 5] = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-Iinclude"];

/// Compiles, links and runs a program, and returns what it printed.
fn build_and_run(compiler: Command, args: &[&str]) -> String {
    build_and_run_with(compiler, |program| Command::new(program), args)
}

fn build_and_run_with(
    mut compiler: Command,
    start: impl FnOnce(&std::path::Path) -> Command,
    args: &[&str],
) -> String {
    let (folder, library) = (tempfile::tempdir().unwrap(), built("libdevsession_c.so"));
    let (program, libraries) = (folder.path().join("program"), library.parent().unwrap());
    run(compiler.arg("-L").arg(libraries).args(["-ldevsession_c", "-o"]).arg(&program));
    let inherited = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let paths = std::env::join_paths(
        [libraries.into()].into_iter().chain(std::env::split_paths(&inherited)),
    )
    .unwrap();
    run(start(&program).args(args).env("LD_LIBRARY_PATH", paths))
}

fn cc(source: &str) -> Command {
    let mut compiler = Command::new("cc");
    compiler
        .args(STRICT)
        .args(["-std=c99", "-g", source, "-ldl"])
        .args(std::env::var("CFLAGS").unwrap_or_default().split_whitespace());
    compiler
}

#[test]
fn the_header_is_what_the_source_generates() -> Outcome {
    let (config, mut generated) = (cbindgen::Config::from_file("src/capi/cbindgen.toml")?, vec![]);
    let files = [
        "status",
        "sessions",
        "buffers",
        "pinned",
        "modules",
        "types",
        "layouts",
        "rows",
        "arenas",
        "launches",
        "scopes",
        "spilling",
        "views",
        "files",
        "waiting",
        "lending",
        "recordings",
        "deep",
        "tensors",
    ]
    .map(|file| format!("src/capi/{file}.rs"));
    files
        .iter()
        .fold(cbindgen::Builder::new(), cbindgen::Builder::with_src)
        .with_config(config)
        .generate()?
        .write(&mut generated);
    if std::env::var_os("DEVSESSION_WRITE_HEADER").is_some() {
        std::fs::write("include/devsession.h", &generated)?;
    }
    assert!(
        std::fs::read("include/devsession.h")? == generated,
        "run this test with DEVSESSION_WRITE_HEADER=1"
    );
    Ok(())
}

#[test]
fn the_two_wrappers_run_in_plain_c() {
    assert!(
        build_and_run(cc("examples/c/two_wrappers.c"), &[])
            .contains("25 25 25 25 25 25 25 25 25 25")
    );
}

#[test]
fn every_function_works() {
    assert!(build_and_run(cc("tests/c/features.c"), &[]).contains("all features work"));
}

#[test]
fn every_misuse_has_its_own_status() {
    assert!(build_and_run(cc("tests/c/misuse.c"), &[]).contains("all misuses were refused"));
}

#[test]
fn the_compile_cache_and_the_trace_are_options() -> Outcome {
    let (cache, trace) = (tempfile::tempdir()?, tempfile::NamedTempFile::new()?);
    let paths = [cache.path(), trace.path()].map(|path| path.to_str().unwrap());
    build_and_run(cc("tests/c/options.c"), &paths);
    assert!(std::fs::read_dir(&cache)?.count() > 0);
    assert!(std::fs::read_to_string(trace)?.contains("fill"));
    Ok(())
}

#[test]
fn the_library_and_its_open_session_outlast_dlclose() {
    let mut compiler = cc("tests/c/unloading.c");
    // The program names none of the library's symbols, and so is not linked to it.
    compiler.args(["-pthread", "-Wl,--as-needed"]);
    assert!(build_and_run(compiler, &[]).contains("the session was kept"));
}

#[test]
fn a_device_address_is_refused_as_any_copys_host_pointer() {
    assert!(build_and_run(cc("tests/c/host_pointers.c"), &[]).contains("no device address passed"));
}

#[test]
fn the_callers_own_memory_is_pinned_whatever_it_has_registered() {
    assert!(build_and_run(cc("tests/c/own_memory.c"), &[]).contains("memory came back"));
}

#[test]
fn reports_name_the_line_that_allocated_and_come_at_exit_too() {
    let printed = build_and_run(cc("tests/c/reports.c"), &[]);
    let reports = Vec::from_iter(printed.lines().map(|line| line.rsplit_once("tests/c/").unwrap()));
    let expected = [
        ("wrote 4 bytes past the end of a buffer (40 bytes)", "reports.c:16 in main"),
        ("never freed: a buffer (24 bytes)", "reports.c:20 in main"),
        ("at exit: a foreign or undeclared kernel wrote 4 bytes past", "reports.c:20 in main"),
    ];
    assert_eq!(reports.len(), expected.len(), "{printed}");
    for (found, (what, place)) in reports.into_iter().zip(expected) {
        assert!(found.0.contains(what) && found.1 == place, "{printed}");
    }

    let mut without_lines = cc("tests/c/reports.c");
    without_lines.arg("-g0");
    assert_eq!(build_and_run(without_lines, &[]).matches("allocated at main+0x").count(), 3);
}

#[test]
fn cpp_is_warned_of_a_status_that_it_ignores() -> Outcome {
    let mut source = tempfile::Builder::new().suffix(".cpp").tempfile()?;
    writeln!(
        source,
        "#include <devsession.h>\nvoid f(ds_stream s) {{ ds_stream_synchronize(s); }}"
    )?;
    let said = run(Command::new("c++")
        .args(["-std=c++17", "-Iinclude", "-fsyntax-only"])
        .arg(source.path()));
    assert!(said.contains("nodiscard"), "{said}");
    Ok(())
}

#[test]
fn remedies_have_their_names_in_c() {
    assert!(build_and_run(cc("tests/c/remedies.c"), &[]).contains("the remedies work"));
}

#[test]
fn scopes_free_what_is_not_kept_and_addresses_lead_to_their_handles() {
    assert!(build_and_run(cc("tests/c/ownership.c"), &[]).contains("nothing leaked"));
}

#[test]
fn buffers_spill_and_idle_memory_goes_back() {
    assert!(build_and_run(cc("tests/c/spilling.c"), &[]).contains("spilled and came back"));
}

#[test]
fn strided_copies_move_their_rows_and_nothing_else() {
    assert!(build_and_run(cc("tests/c/strided.c"), &[]).contains("only the rows changed"));
}

#[test]
fn files_and_pipes_are_read_and_written() {
    assert!(build_and_run(cc("tests/c/files.c"), &[]).contains("read and written"));
}

#[test]
fn work_is_asked_about_and_slept_for() {
    assert!(build_and_run(cc("tests/c/waiting.c"), &[]).contains("asked and slept"));
}

#[test]
fn wrappers_are_recorded_and_replayed() {
    assert!(build_and_run(cc("tests/c/recording.c"), &[]).contains("recorded and replayed"));
}

#[test]
fn deep_copies_size_queries_typed_arguments_and_parts_of_buffers_work() {
    assert!(build_and_run(cc("tests/c/nested.c"), &[]).contains("all came back"));
}

#[test]
#[ignore = "needs Open MPI's `mpicc` and `mpirun`"]
fn mpi_ranks_exchange_halos() {
    let mut compiler = Command::new("mpicc");
    compiler.args(STRICT).args(["-std=c11", "examples/c/mpi.c"]);
    let start = |program: &std::path::Path| {
        let mut mpirun = Command::new("mpirun");
        mpirun.args(["--allow-run-as-root", "--oversubscribe", "-n", "2"]).arg(program);
        mpirun
    };
    assert!(build_and_run_with(compiler, start, &[]).contains("2 ranks, 0 wrong cells"));
}

fn exchange_tensors(libraries: &[&str]) -> String {
    run(Command::new("python3")
        .arg("tests/c/tensors.py")
        .arg(built("libdevsession_c.so"))
        .args(libraries))
}

#[test]
#[ignore = "needs NumPy 2.1 or later"]
fn numpy_exchanges_tensors() {
    assert!(exchange_tensors(&["numpy"]).contains("exchanged with numpy"));
}

#[test]
fn handles_host_pointers_and_device_pointers_cannot_be_mixed_in_c_or_cpp() -> Outcome {
    for language in [["-xc", "-std=c99"], ["-xc++", "-std=c++11"]] {
        // No warning counts as an error here, so each refusal is one that every build gets.
        let compile = |mistake: &str| {
            let mut compiler = Command::new("cc");
            compiler
                .args(language)
                .args(["-fsyntax-only", "-Iinclude", "tests/c/mistake.c"])
                .env("LC_ALL", "C");
            compiler
                .arg(format!("-DMISTAKE={mistake}"))
                .args(if mistake == "0" { &STRICT[..] } else { &[] })
                .output()
        };
        assert!(compile("0")?.status.success(), "{}", printed(&compile("0")?));
        let mistakes = [
            ("ds_write(stream, host, buffer, 4)", "ds_buffer"),
            ("ds_write(stream, buffer, device, 4)", "ds_device_ptr"),
            ("ds_download(stream, device, host, 4)", "ds_device_ptr"),
            ("ds_free(stream, pinned)", "ds_pinned"),
            ("ds_adopt(stream, host, 4, &buffer)", "ds_device_ptr"),
            ("ds_arg_buffer(host).kind", "ds_buffer"),
            ("*device", "ds_device_ptr"),
        ];
        for (mistake, culprit) in mistakes {
            let output = compile(mistake)?;
            assert!(
                !output.status.success() && printed(&output).contains(culprit),
                "{mistake}:\n{}",
                printed(&output)
            );
        }
    }
    Ok(())
}

#[test]
fn a_close_that_races_with_calls_gives_them_the_right_data_or_an_error() {
    use devsession::capi::{ds_status::*, *};
    for _ in 0..30 {
        let (mut session, mut data, start) = (
            unsafe { std::mem::zeroed() },
            unsafe { std::mem::zeroed() },
            std::sync::Barrier::new(4),
        );
        assert_eq!(unsafe { ds_session_open(std::ptr::null(), &mut session) }, DS_OK);
        assert_eq!(
            unsafe { ds_upload(session.stream, b"data".as_ptr().cast(), 4, &mut data) },
            DS_OK
        );
        let read = || {
            let mut host = [0u8; 4];
            let status = unsafe { ds_download(session.stream, data, host.as_mut_ptr().cast(), 4) };
            assert_eq!(&host, if status == DS_OK { b"data" } else { &[0; 4] });
            status
        };
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    assert_eq!((read(), start.wait()).0, DS_OK);
                    assert_eq!(
                        std::iter::repeat_with(read).find(|&status| status != DS_OK),
                        Some(DS_ERROR_CLOSED)
                    );
                });
            }
            start.wait();
            assert_eq!(ds_session_close(session), DS_OK);
        });
    }
}

#[test]
fn a_forked_child_can_close_and_open_sessions_whatever_other_threads_were_calling() {
    use devsession::capi::{ds_status::*, *};
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    in_child(&[], || unsafe {
        let (mut session, mut module) = std::mem::zeroed();
        assert_eq!(ds_session_open(std::ptr::null(), &mut session), DS_OK);
        let source = c"__global__ void k() {}".as_ptr();
        assert_eq!(ds_compile(session, source, std::ptr::null(), &mut module), DS_OK);
        let stop = AtomicBool::new(false);
        let call = || {
            let (mut stream, mut kernel) = std::mem::zeroed();
            while !stop.load(Relaxed) {
                assert_eq!(ds_stream_create(session, &mut stream), DS_OK);
                assert_eq!(ds_module_kernel(module, c"k".as_ptr(), &mut kernel), DS_OK);
                assert_eq!(ds_stream_destroy(stream), DS_OK);
            }
        };
        let child = || {
            let (mut own, mut kernel) = std::mem::zeroed();
            let options = ds_options {
                struct_size: size_of::<ds_options>(),
                backend: DS_BACKEND_CPU,
                ..std::mem::zeroed()
            };
            ds_module_kernel(module, c"k".as_ptr(), &mut kernel) == DS_ERROR_FORKED
                && ds_session_close(session) == DS_ERROR_FORKED
                && ds_session_open(&options, &mut own) == DS_OK
                && ds_session_close(own) == DS_OK
        };
        let all_ended = std::thread::scope(|scope| {
            (0..3).for_each(|_| _ = scope.spawn(call));
            let all_ended = (0..50).all(|_| holds_in_a_fork(child));
            stop.store(true, Relaxed);
            all_ended
        });
        assert!(all_ended, "a child hung or got another status");
        Ok(())
    });
}

fn nvcc(args: &str) -> Command {
    let mut compiler = Command::new("nvcc");
    compiler.args(["-O2", "-arch=native", "-Iinclude"]).args(args.split(' '));
    compiler
}

gpu_tests! {
    fn a_c_main_and_nvcc_built_wrappers_share_a_session() -> Outcome {
        let printed = build_and_run(nvcc("examples/c/pipeline.c examples/c/wrappers.cu"), &["1000003", "2"]);
        assert_eq!(printed.lines().filter(|line| line.ends_with(" ms")).count(), 4, "{printed}");
        Ok(())
    }

    fn each_ported_call_waits_for_what_the_runtimes_does() -> Outcome {
        for option in ["legacy", "per-thread"] {
            let compiler = nvcc(&format!("--default-stream {option} tests/c/porting.cu"));
            assert!(build_and_run(compiler, &[]).contains("both sides agree"));
        }
        Ok(())
    }

    fn openmp_threads_have_a_session_each() -> Outcome {
        let printed = build_and_run(nvcc("-Xcompiler -fopenmp examples/c/openmp.c examples/c/wrappers.cu"), &[]);
        assert!(printed.contains("all right"), "{printed}");
        Ok(())
    }

    fn rows_from_an_nvcc_built_kernels_malloc_and_arena_come_back() -> Outcome {
        assert_eq!(build_and_run(nvcc("examples/c/collect.cu"), &[]).matches("row 8 has 9 values, the last 16").count(), 2);
        Ok(())
    }

    fn thrust_and_cublas_run_between_two_kernels() -> Outcome {
        assert!(build_and_run(nvcc("examples/c/libraries.cu -lcublas"), &[]).contains("all right"));
        Ok(())
    }

    fn cublas_is_recorded_and_replayed() -> Outcome {
        assert!(build_and_run(nvcc("tests/c/recorded_cublas.cu -lcublas"), &[]).contains("was replayed"));
        Ok(())
    }

    fn another_process_opens_a_shareable_buffer() -> Outcome {
        assert!(build_and_run(nvcc("tests/c/other_process.cu"), &[]).contains("another process"));
        Ok(())
    }

    fn thrust_allocates_from_the_pool() -> Outcome {
        assert!(build_and_run(nvcc("tests/c/thrust_pool.cu"), &[]).contains("in the pool"));
        Ok(())
    }

    fn nccl_and_peer_copies_work_across_the_pools_chunks() -> Outcome {
        assert!(build_and_run(nvcc("tests/c/collectives.cu -lnccl"), &[]).contains("reduced and copied"));
        Ok(())
    }

    fn a_slow_launch_needs_no_synchronisation_with_either_kind_of_default_stream() -> Outcome {
        for mode in ["legacy", "per-thread"] {
            assert!(build_and_run(nvcc(&format!("--default-stream {mode} tests/c/slow_launch.cu")), &[]).contains("in order"));
        }
        Ok(())
    }

    fn pytorch_cupy_and_jax_exchange_tensors() -> Outcome {
        assert!(exchange_tensors(&["torch", "cupy", "jax"]).contains("exchanged with jax"));
        Ok(())
    }

    fn pytorch_shares_memory_both_ways() -> Outcome {
        assert!(run(Command::new("python3").arg("tests/c/pytorch.py").arg(built("libdevsession_c.so"))).contains("shared both ways"));
        Ok(())
    }
}
