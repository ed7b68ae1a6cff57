//! Measures every speed target beside cust, cudarc and the bare driver, and checks every result.
//!
//! `cargo bench --features cuda [-- GROUP...] [--json FILE]`
//!
//! Each group runs in a process of its own, because the device heap's size and the first use of a
//! context happen once in a process.

#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "the peers' calls are unsafe, and results are checked"
)]

mod awaiting;
mod beside_pinned;
mod busy;
mod c_calls;
mod calls;
mod compiling;
mod copies;
mod files;
mod first_copies;
mod lending;
mod nested;
mod pipelines;
mod pool;
mod race;
mod replay;
mod rig;
mod scaling;
mod spilling;
mod strided;
mod table;
mod typed;
mod unchanged;

use race::Outcome;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

type Group = (&'static str, fn() -> Outcome);

const GROUPS: &[Group] = &[
    ("pipelines", pipelines::run),
    ("unchanged", unchanged::run),
    ("large-copies", copies::large),
    ("copies", copies::on_all_cores),
    ("copies-on-2-cores", copies::on_two_cores),
    ("beside-pinned", beside_pinned::run),
    ("busy", busy::on_all_cores),
    ("busy-on-2-cores", busy::on_two_cores),
    ("first-copies", first_copies::run),
    ("strided", strided::run),
    ("files", files::run),
    ("calls", calls::run),
    ("replay", replay::run),
    ("awaiting", awaiting::run),
    ("scaling", scaling::run),
    ("lending", lending::run),
    ("pool", pool::run),
    ("spilling", spilling::run),
    ("c", c_calls::run),
    ("compiling", compiling::run),
    ("typed", typed::run),
    ("rows", nested::rows),
    ("arena", nested::arena),
    ("gather", nested::gather),
];

fn main() -> Outcome {
    let (mut chosen, mut file) = (vec![], "benchmark.json".to_owned());
    let mut args = std::env::args().skip(1);
    let find = |name: Option<String>| {
        let names: Vec<_> = GROUPS.iter().map(|(name, _)| name).collect();
        GROUPS
            .iter()
            .find(|group| Some(group.0) == name.as_deref())
            .ok_or(format!("the groups are {names:?}"))
    };
    while let Some(arg) = args.next() {
        match &*arg {
            "--bench" => {}
            "--json" => file = args.next().ok_or("--json needs a file")?,
            "--child" => return find(args.next())?.1(),
            _ => chosen.push(find(Some(arg))?),
        }
    }

    let device = devsession::devices()?.first().ok_or("there is no GPU")?.name().to_owned();
    let (cores, mut results, mut failed) =
        (std::thread::available_parallelism()?.get(), vec![], vec![]);
    println!("{device}, {cores} cores. Times are medians; spread is the middle half's width.\n");
    table::print_heading();
    for (name, _) in if chosen.is_empty() { GROUPS.iter().collect() } else { chosen } {
        let mut child = Command::new(std::env::current_exe()?)
            .args(["--child", name])
            .stdout(Stdio::piped())
            .spawn()?;
        for line in BufReader::new(child.stdout.take().ok_or("no pipe")?).lines() {
            let result: Value = serde_json::from_str(&line?)?;
            table::print(&result);
            results.push(result);
        }
        if !child.wait()?.success() {
            failed.push(name);
        }
    }
    table::print_misses(&results);
    std::fs::write(
        &file,
        serde_json::to_string_pretty(
            &json!({ "device": device, "cores": cores, "results": results }),
        )?,
    )?;
    println!("Wrote {file}.");
    if failed.is_empty() { Ok(()) } else { Err(format!("these groups failed: {failed:?}").into()) }
}
