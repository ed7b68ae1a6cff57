//! The C interface.

use crate::race::{Clock, Outcome, Race, limit};
use crate::rig::*;
use devsession::capi::*;
use devsession::{Grid, Session};
use std::hint::black_box;
use std::mem::MaybeUninit;
use std::path::PathBuf;
use std::process::Command;

pub fn run() -> Outcome {
    overhead()?;
    pipeline()
}

fn ok(status: ds_status) -> Outcome {
    check(status == ds_status::DS_OK)
}

fn output<T>(call: impl FnOnce(*mut T) -> ds_status) -> Outcome<T> {
    let mut value = MaybeUninit::uninit();
    ok(call(value.as_mut_ptr())).map(|()| unsafe { value.assume_init() })
}

/// The functions are called through pointers that the compiler can't see through, as C calls them.
fn overhead() -> Outcome {
    const REPEATS: usize = 20_000;
    const SOURCE: &std::ffi::CStr =
        c"__global__ void add(const int* a, const int* b, int* sum) { *sum = *a + *b; }";
    fn repeat(clock: &mut Clock, call: impl Fn() -> Outcome) -> Outcome {
        clock.time(|| (0..REPEATS).try_for_each(|_| call()))
    }
    let (rust, c) =
        (Session::cuda(0)?, output(|out| unsafe { ds_session_open(std::ptr::null(), out) })?);
    let (alloc, free, launch) = black_box((
        ds_alloc as unsafe extern "C" fn(_, _, _) -> _,
        ds_free as extern "C" fn(_, _) -> _,
        ds_launch as unsafe extern "C" fn(_, _, _, _, usize) -> _,
    ));
    let c_alloc = |bytes| output(|out| unsafe { alloc(c.stream, bytes, out) });

    let times = Race::new("Allocate and free, from Rust and from C", |clock| {
        repeat(clock, || {
            drop(black_box(unsafe { rust.alloc::<u8>(black_box(MIB)) }?));
            Ok(())
        })
    })
    .beside("devsession, through C", None, |clock| {
        repeat(clock, || ok(free(c.stream, c_alloc(MIB)?)))
    })
    .repeats(REPEATS)
    .run(15)?;
    limit("What C adds to each of the two calls", (times[1] - times[0]) / 2.0 * 1e9, 30.0, " ns");

    // An empty grid is checked like any other, and leaves out the driver's time, which would drown this.
    let (kernel, (a, b, sum)) = (rust.compile(SOURCE.to_str()?)?.kernel("add")?, unsafe {
        (rust.alloc::<i32>(1)?, rust.alloc::<i32>(1)?, rust.alloc::<i32>(1)?)
    });
    let module = output(|out| unsafe { ds_compile(c, SOURCE.as_ptr(), std::ptr::null(), out) })?;
    let c_kernel = output(|out| unsafe { ds_module_kernel(module, c"add".as_ptr(), out) })?;
    let args = [c_alloc(4)?, c_alloc(4)?, c_alloc(4)?]
        .map(|buffer| ds_arg { kind: DS_ARG_BUFFER, value: ds_arg_value { buffer } });
    let grid = ds_grid { blocks: [0, 1, 1], threads: [1; 3], shared_bytes: 0 };
    let times =
        Race::new("The checks of a launch with three buffers, from Rust and from C", |clock| {
            repeat(clock, || {
                Ok(unsafe { rust.launch(&kernel, black_box(Grid::new(0, 1)), (&a, &b, &sum)) }?)
            })
        })
        .beside("devsession, through C", None, |clock| {
            repeat(clock, || ok(unsafe { launch(c.stream, c_kernel, grid, args.as_ptr(), 3) }))
        })
        .repeats(REPEATS)
        .run(15)?;
    limit("What C adds to a launch", (times[1] - times[0]) * 1e9, 30.0, " ns");
    ok(ds_session_close(c))
}

pub fn succeed(command: &mut Command) -> Outcome<String> {
    let output = command
        .stderr(std::process::Stdio::inherit())
        .output()
        .map_err(|error| format!("{command:?}: {error}"))?;
    if output.status.success() {
        Ok(String::from_utf8(output.stdout)?)
    } else {
        Err(format!("{command:?} failed").into())
    }
}

/// Builds what `cargo bench` does not build by itself, and returns the folder that has its folder.
pub fn build_folder(targets: &[&str]) -> Outcome<PathBuf> {
    if let Some(cargo) = std::env::var_os("CARGO") {
        succeed(
            Command::new(cargo).args(["build", "--release", "--features", "cuda"]).args(targets),
        )?;
    }
    Ok(std::env::current_exe()?.ancestors().nth(2).ok_or("no build folder")?.into())
}

/// The example interleaves the two forms, checks them, and prints each one's times.
fn pipeline() -> Outcome {
    const ROUNDS: usize = 7;
    let (built, folder) = (build_folder(&["--example", "devsession_c"])?, tempfile::tempdir()?);
    let libraries = built.join(if built.join("lib").is_dir() { "lib" } else { "examples" });
    let program = folder.path().join("pipeline");
    let sources = [
        "-O2",
        "-arch=native",
        "-Iinclude",
        "examples/c/pipeline.c",
        "examples/c/wrappers.cu",
        "-ldevsession_c",
        "-L",
    ];
    succeed(
        Command::new("nvcc")
            .args(sources)
            .arg(&libraries)
            .args(["-Xlinker", "-rpath", "-Xlinker"])
            .arg(&libraries)
            .arg("-o")
            .arg(&program),
    )?;
    let printed = succeed(
        Command::new(program).args([64 * MIB, ROUNDS + 1].map(|number| number.to_string())),
    )?;

    let replay = |form: &'static str| {
        let mut lines = printed.lines().filter(move |line| line.starts_with(form));
        move |clock: &mut Clock| {
            let times: Vec<f64> = lines
                .next()
                .unwrap_or_default()
                .split(' ')
                .filter_map(|word| word.parse().ok())
                .collect();
            check(times.len() == 2).map(|()| clock.add(times[0] / 1e3, times[1] / 1e3))
        }
    };
    Race::new("The C pipeline on 256 MiB", replay("devsession"))
        .beside("cudaMalloc and cudaMemcpy", 4.0, replay("plain"))
        .run(ROUNDS)?;
    Ok(())
}
