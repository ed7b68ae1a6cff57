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
    fn with_cust() -> Outcome {
        prints("with_cust", &[], &["cust's launch: right", "All ported: right"]);
        Ok(())
    }

    fn ranks() -> Outcome {
        prints("ranks", &[], &["Rank 0 of 2", "Rank 1 of 2", "is right"]);
        Ok(())
    }
}
