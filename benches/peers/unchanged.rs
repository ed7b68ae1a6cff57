//! One binary under `devsession run` and alone. Both processes stay, and take turns.

use crate::c_calls::{build_folder, succeed};
use crate::race::{Clock, Outcome, Race};
use crate::rig::*;
use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

const ROUNDS: usize = 9;

/// A title, the work's name in the program, its bytes, its repeats, and the target.
type Work = (&'static str, &'static str, usize, usize, Option<f64>);

const CYCLE: &str = "Allocate, upload, launch, download, free";
const IN_C: [Work; 8] = [
    (CYCLE, "cycle", 256 * MIB, 3, Some(6.0)),
    (CYCLE, "cycle", 16 * MIB, 30, Some(5.0)),
    (CYCLE, "cycle", MIB, 300, Some(2.5)),
    (CYCLE, "cycle", 64 << 10, 1000, Some(0.97)),
    (CYCLE, "cycle", 4 << 10, 1000, Some(0.97)),
    ("A launch", "launch", 1 << 10, 20_000, Some(0.97)),
    ("10,000 rows allocated and freed, each up to", "rows", 4 << 10, 1, Some(6.0)),
    ("`cudaMemcpy2D` up and down, in rows of 4 KiB", "2d", 64 * MIB, 3, None),
];
const IN_PYTHON: [Work; 4] = [
    ("PyTorch's `.cuda()`", "cuda", 256 * MIB, 1, Some(6.0)),
    ("PyTorch's `.cpu()`", "cpu", 256 * MIB, 1, Some(6.0)),
    ("CuPy's `set`", "set", 256 * MIB, 1, None),
    ("CuPy's `get`", "get", 256 * MIB, 1, None),
];

pub fn run() -> Outcome {
    let folder = tempfile::tempdir()?;
    let program = folder.path().join("unchanged");
    succeed(
        Command::new("nvcc")
            .args(["-O2", "-arch=native", "benches/unchanged.cu", "-o"])
            .arg(&program),
    )?;
    compare(&[program.as_ref()], &IN_C)?;
    compare(&["python3".as_ref(), "benches/unchanged.py".as_ref()], &IN_PYTHON)
}

fn compare(program: &[&OsStr], works: &[Work]) -> Outcome {
    let built = build_folder(&[
        "--features",
        "run",
        "--bin",
        "devsession",
        "--example",
        "devsession_layer",
    ])?;
    let command = ["devsession", "bin/devsession"]
        .map(|name| built.join(name))
        .into_iter()
        .find(|path| path.is_file());
    let start =
        |command: &mut Command| command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut ours =
        start(Command::new(command.ok_or("the command is missing")?).arg("run").args(program))?;
    let mut alone = start(Command::new(program[0]).args(&program[1..]))?;
    for &(title, name, bytes, repeats, target) in works {
        let ask = |child: &mut Child, clock: &mut Clock| {
            let mut answer = String::new();
            writeln!(child.stdin.as_mut().ok_or("no pipe")?, "{name} {bytes} {repeats}")?;
            BufReader::new(child.stdout.as_mut().ok_or("no pipe")?).read_line(&mut answer)?;
            let times: Vec<f64> =
                answer.split_whitespace().filter_map(|word| word.parse().ok()).collect();
            check(times.len() == 2 && answer.ends_with('\n'))
                .map(|()| clock.add(times[0], times[1]))
        };
        Race::new(format!("{title}: {}", size_name(bytes)), |clock| ask(&mut ours, clock))
            .beside("the program alone", target, |clock| ask(&mut alone, clock))
            .repeats(repeats)
            .run(ROUNDS)?;
    }
    check(ours.wait()?.success() && alone.wait()?.success())
}
