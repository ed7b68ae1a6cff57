//! Runs each example. They check their own results.

use crate::support::*;
use std::process::Command;

fn prints(example: &str, args: &[&str], phrases: &[&str]) {
    let printed = run(Command::new(built(example)).args(args));
    assert!(phrases.iter().all(|phrase| printed.contains(phrase)), "{printed}");
}

#[test]
fn two_wrappers() {
    prints(
        "two_wrappers",
        &[],
        &["backend", "[25, 25, 25, 25, 25, 25, 25, 25, 25, 25]\n", "pageable"],
    );
    prints(
        "two_wrappers",
        &["1000003", "pinned"],
        &["All 1000003 values are right, through pinned"],
    );
    prints("two_wrappers", &["0"], &["All 0 values"]);
}

#[test]
fn find_bugs() {
    prints(
        "find_bugs",
        &[],
        &["past the end of buffer \"input\"", "nothing has written", "has a race", "source.cu:11"],
    );
}

#[test]
fn the_default_is_the_gpu_and_a_note_tells_of_the_cpu() {
    let note = "kernels run on the CPU";
    let printed = run(Command::new(built("multi_device")).env_remove("DEVSESSION_BACKEND"));
    let has_gpu = devsession::devices().is_ok_and(|gpus| !gpus.is_empty());
    assert_eq!(printed.matches(note).count(), usize::from(!has_gpu), "{printed}");
    let printed = run(Command::new(built("two_wrappers")).env_remove("DEVSESSION_BACKEND"));
    assert_eq!(printed.contains("CUDA backend"), has_gpu, "{printed}");
    assert!(
        !run(Command::new(built("two_wrappers")).env("DEVSESSION_BACKEND", "cpu")).contains(note)
    );
}

#[test]
fn a_driver_that_fails_is_an_error_and_no_reason_to_use_the_cpu() -> Outcome {
    let folder = tempfile::tempdir()?;
    let driver = folder.path().join("libcuda.so.1");
    let is_refused = || -> Outcome {
        let mut example = Command::new(built("two_wrappers"));
        let output = example
            .env_remove("DEVSESSION_BACKEND")
            .env("LD_LIBRARY_PATH", folder.path())
            .output()?;
        assert!(
            !output.status.success() && printed(&output).contains("no usable GPU"),
            "{}",
            printed(&output)
        );
        Ok(())
    };
    std::fs::write(&driver, "cut short")?;
    is_refused()?;
    // One that loads, but has none of the driver's functions.
    run(Command::new("cc").args(["-shared", "-xc", "/dev/null", "-o"]).arg(&driver));
    is_refused()
}

#[test]
fn whole_program() {
    prints("whole_program", &[], &["[25, 25, 25, 25, 25, 25, 25, 25, 25, 25]\n", "multiply<5>"]);
}

#[test]
fn pinned_vs_pageable() -> Outcome {
    let (plot, gpu) =
        (tempfile::NamedTempFile::new()?, devsession::Session::new()?.device().is_gpu());
    let device = if gpu { "CUDA backend" } else { "not a GPU's figures" };
    prints(
        "pinned_vs_pageable",
        &["1", &plot.path().to_string_lossy()],
        &[device, "4 KiB", "1 MiB", "mapped host memory"],
    );
    assert!(std::fs::read_to_string(plot)?.contains("devsession, pageable"));
    Ok(())
}

#[test]
fn nested_data() {
    prints("double_pointer", &[], &["[[120, 121"]);
    prints("deep_copy", &[], &["[1.0, 1.0, 2.0]"]);
    prints("symbols", &[], &["total = 433"]);
}

#[test]
fn output_made_by_kernels() {
    prints("kernel_malloc", &[], &["row 8 has b = 8 and a[8] = 16", "(1, 5)", "64 rows"]);
    prints("arena", &[], &["in 2 runs", "[1, 2, 4, 7, 14, 28]"]);
    prints("size_query", &[], &["970299"]);
}

#[test]
fn streams_and_devices() {
    prints("overlap", &[], &["Both are right"]);
    prints("multi_device", &[], &["belongs to session"]);
}

#[test]
fn replay() -> Outcome {
    let graph = tempfile::NamedTempFile::new()?;
    prints("replay", &["40", &graph.path().to_string_lossy()], &["levels", "Both are right"]);
    assert!(std::fs::read_to_string(graph)?.contains("expand\\nreads open\\nwrites distances"));
    prints("replay", &["1"], &["1 levels"]);
    Ok(())
}

#[test]
fn tiles() {
    prints("tiles", &["70"], &["All 19600 cells are right", "4 columns and 4 rows of 70 cells"]);
}

#[test]
fn weights() {
    prints("weights", &[], &["100% ", "All 3 tensors equal"]);
}

#[test]
fn memory_for_long_runs() {
    prints("spill", &["8"], &["16 MiB are live under a budget of 8 MiB", "All 4194304 values"]);
    prints("service", &["2000", "3"], &["memory stayed flat"]);
}

gpu_tests! {
    fn cublas_runs_through_cudarcs_wrappers() -> Outcome {
        prints("with_cudarc", &[], &["[321.0, 654.0]"]);
        Ok(())
    }

    fn two_wrappers_needs_no_toolkit() -> Outcome {
        let mut example = Command::new(built("two_wrappers"));
        example.env("DEVSESSION_NVRTC", "/missing/libnvrtc.so").env("DEVSESSION_CACHE", "off");
        assert!(run(&mut example).contains("All 10 values are right"));
        Ok(())
    }

    fn with_cust() -> Outcome {
        prints("with_cust", &[], &["cust's launch: right", "All ported: right"]);
        Ok(())
    }

    fn ranks() -> Outcome {
        prints("ranks", &[], &["Rank 0 of 2", "Rank 1 of 2", "is right"]);
        Ok(())
    }
}
