//! `devsession run`. Most tests run twice: over the stand-in driver and runtime, and with nvcc on a GPU.

use crate::stand_in;
use crate::support::*;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

const MODES: [&[&str]; 2] = [&[], &["--check"]];

/// A folder for programs, and the driver that they get.
struct Host {
    folder: tempfile::TempDir,
    is_gpu: bool,
}

struct Ran {
    status: ExitStatus,
    output: String,
    /// What the layer said, a report each.
    reports: Vec<String>,
    errors: String,
}

impl Host {
    fn new(is_gpu: bool) -> Self {
        Self {
            folder: if is_gpu { tempfile::tempdir().unwrap() } else { stand_in::folder() },
            is_gpu,
        }
    }

    fn build(&self, source: &str, flags: &[&str]) -> PathBuf {
        let program = self.folder.path().join(format!("program{}", fastrand::u32(..)));
        let mut compiler = Command::new(if self.is_gpu { "nvcc" } else { "c++" });
        if self.is_gpu {
            compiler.args(["-arch=native", source]);
        } else {
            let launch = |line: &str| match line.split_once("<<<") {
                Some((before, rest)) => {
                    let kernel = before.rsplit(' ').next().unwrap();
                    let (before, rest) =
                        (&before[..before.len() - kernel.len()], rest.replace(">>>", ")"));
                    format!("{before}cudaLauncher({kernel:?}, {kernel}, {rest}\n")
                }
                None => format!("{line}\n"),
            };
            let (text, rewritten) =
                (std::fs::read_to_string(source).unwrap(), program.with_extension("cpp"));
            std::fs::write(
                &rewritten,
                format!("#line 1 {source:?}\n{}", String::from_iter(text.lines().map(launch))),
            )
            .unwrap();
            compiler
                .args(["-include", "tests/stand_in/cuda_runtime.h", "-Itests/unchanged"])
                .arg(rewritten);
        }
        run(compiler.args(["-std=c++17", "-ldl"]).args(flags).arg("-o").arg(&program));
        program
    }

    /// With `None`, the program runs alone.
    fn run(&self, options: Option<&[&str]>, program: &Path, arguments: &[&str]) -> Ran {
        let mut command = Command::new(options.map_or(program.into(), |_| built("devsession")));
        options.inspect(|options| _ = command.arg("run").args(*options).arg(program));
        if !self.is_gpu {
            command.env("LD_LIBRARY_PATH", self.folder.path()).env("STAND_IN_PEERS", "1");
        }
        let ran = command.args(arguments).output().unwrap();
        let [output, errors] =
            [ran.stdout, ran.stderr].map(|text| String::from_utf8(text).unwrap());
        let ours = errors.split_inclusive('\n').filter(|line| !line.starts_with("stand-in: "));
        let errors = String::from_iter(ours);
        let reports = errors.split("devsession: ").skip(1).map(String::from).collect();
        Ran { status: ran.status, output, reports, errors }
    }
}

impl Ran {
    #[track_caller]
    fn passed(self) -> Self {
        assert!(self.status.success(), "{}:\n{}", self.status, self.errors);
        self
    }

    /// Asserts that there is one report, and that it has each phrase.
    #[track_caller]
    fn reported(&self, phrases: &[&str]) {
        assert_eq!(self.reports.len(), 1, "{phrases:?}:\n{}", self.errors);
        phrases.iter().for_each(|phrase| {
            assert!(self.reports[0].contains(phrase), "{phrase:?} is not in:\n{}", self.errors)
        });
    }

    /// The calls of this kind that `--stats` has counted.
    fn calls(&self, kind: &str) -> usize {
        let counts = self
            .errors
            .lines()
            .filter_map(|line| line.trim().strip_prefix(kind)?.split_whitespace().next());
        counts.map(|count| count.replace(',', "").parse::<usize>().unwrap()).sum()
    }
}

/// The end of the path, and the number of the line that ends with this comment.
fn line(source: &str, comment: &str) -> String {
    let index =
        std::fs::read_to_string(source).unwrap().lines().position(|line| line.ends_with(comment));
    format!("{source}:{} in ", index.expect(comment) + 1)
}

macro_rules! on_both {
    ($($name:ident),*) => {
        mod over_the_stand_in {$(
            #[test]
            fn $name() {
                super::$name(&super::Host::new(false));
            }
        )*}

        mod on_a_gpu {
            gpu_tests! {$(
                fn $name() -> Outcome {
                    super::$name(&super::Host::new(true));
                    Ok(())
                }
            )*}
        }
    };
}

on_both!(
    each_examples_mistake_is_named,
    mistakes_are_named_with_their_lines,
    kernels_mistakes_are_named_when_checking,
    what_was_never_freed_is_listed_at_any_exit,
    a_place_without_debug_information_is_a_function_and_an_offset,
    what_a_program_counts_on_stays_so,
    random_calls_give_the_same_data_and_statuses,
    a_program_that_links_to_the_driver_goes_through_it_too,
    a_library_that_binds_deeply_goes_through_it_too
);

fn a_library_that_binds_deeply_goes_through_it_too(host: &Host) {
    let (source, host_flag) =
        ("tests/unchanged/deep_bound.cu", if host.is_gpu { "-Xcompiler=" } else { "" });
    let program = host.build(source, &[]);
    for binding in ["-fplt", "-fno-plt"] {
        let flags = ["-fPIC", binding].map(|flag| format!("{host_flag}{flag}"));
        let library = host.build(source, &["-DLIBRARY", "-shared", &flags[0], &flags[1]]);
        for options in MODES {
            let ran =
                host.run(Some(options), &program, &["frees", library.to_str().unwrap()]).passed();
            assert!(ran.reports.is_empty(), "{}", ran.errors);
        }
    }
}

fn each_examples_mistake_is_named(host: &Host) {
    let examples = [
        (
            "host_reads_table",
            "host code reads device memory",
            "32 bytes into a buffer of 64 bytes",
            None,
        ),
        (
            "allocates_into_table",
            "store its result in device memory",
            "cudaMalloc(&row, bytes)",
            None,
        ),
        (
            "copies_past_end",
            "a copy past the end",
            "takes 4,000 bytes from there, and the buffer has 1,000",
            Some("0\n"),
        ),
        (
            "copies_from_heap",
            "a kernel's `malloc`",
            "only under `devsession run`",
            Some("20 21 22\n"),
        ),
        ("kernel_overruns", "kernel `number` writes past the end", "up to 96 bytes", Some("999\n")),
    ];
    for (name, what, detail, output) in examples {
        let source = format!("examples/unchanged/{name}.cu");
        let program = host.build(&source, &["-g"]);
        let ran = host.run(Some(MODES[usize::from(name == "kernel_overruns")]), &program, &[]);
        let buffer = if name == "copies_from_heap" { "The mistake." } else { "The buffer." };
        ran.reported(&[
            what,
            detail,
            &(line(&source, "The mistake.") + "main\n"),
            &line(&source, buffer),
        ]);
        assert_eq!(ran.status, host.run(None, &program, &[]).status);
        assert_eq!(output, ran.status.success().then_some(&*ran.output));
    }
}

const MISTAKES: &str = "tests/unchanged/mistakes.cu";

/// Runs a case, whose one report must have its line and these phrases. One that starts with `@` is a line too.
fn expect_report(
    host: &Host,
    program: &Path,
    options: &[&str],
    case: &[&str],
    phrases: &[&str],
) -> Ran {
    let own = format!("@{}", case[0]);
    let spell = |phrase: &&str| {
        if phrase.starts_with('@') { line(MISTAKES, phrase) } else { phrase.to_string() }
    };
    let phrases = Vec::from_iter(phrases.iter().chain([&&*own]).map(spell));
    let ran = host.run(Some(options), program, case);
    ran.reported(&Vec::from_iter(phrases.iter().map(String::as_str)));
    ran
}

fn mistakes_are_named_with_their_lines(host: &Host) {
    let program = host.build(MISTAKES, &["-g"]);
    let survived: [(_, &[_]); 8] = [
        ("second_free", &["a second free", "@allocated", "@freed"]),
        ("inner_free", &["inside a buffer", "8 bytes into a buffer of 400 bytes", "@allocated"]),
        ("host_free", &["a free of host memory"]),
        ("freed_copy", &["a copy of freed memory", "4 bytes into", "@allocated", "@freed"]),
        ("wrong_direction", &["wrong direction", "Write `cudaMemcpyDeviceToHost`", "@allocated"]),
        ("long_fill", &["a fill past the end", "takes 5 bytes from there, and the buffer has 4"]),
        ("long_rows", &["a copy past the end", "takes 404 bytes"]),
        ("own_handler", &["host code writes device memory", "the start of", "@allocated"]),
    ];
    let fatal: [(_, &[_]); 3] = [
        ("host_write", &["host code writes device memory", "12 bytes into", "@allocated"]),
        ("host_write_in_library", &["host code writes device memory", "@allocated"]),
        ("heap_read", &["host code reads memory from a kernel's `malloc`"]),
    ];
    for in_block in [&[][..], &["in a block"]] {
        for (case, phrases) in survived {
            host.run(None, &program, &[case]).passed();
            for options in MODES {
                expect_report(host, &program, options, &[&[case], in_block].concat(), phrases)
                    .passed();
            }
        }
        for (case, phrases) in fatal {
            let ran = expect_report(host, &program, &[], &[&[case], in_block].concat(), phrases);
            assert_eq!(ran.status.signal(), Some(libc::SIGSEGV));
        }
    }
    for options in MODES {
        let crashed = host.run(Some(options), &program, &["unrelated_crash"]);
        assert_eq!((crashed.status.signal(), &*crashed.errors), (Some(libc::SIGSEGV), ""));
        let copied = host.run(Some(options), &program, &["heap_copies"]).passed();
        assert_eq!(copied.errors.matches("It has been made").count(), 4);
        let twice = host.run(Some(options), &program, &["through_a_helper"]).passed();
        for (report, caller) in ["@first_caller", "@second_caller"].into_iter().enumerate() {
            let heading = twice.reports[report].lines().next().unwrap();
            assert!(
                [caller, "@helper"].iter().all(|at| heading.contains(&line(MISTAKES, at))),
                "{heading}"
            );
        }
    }
    if host.is_gpu {
        expect_report(host, &program, &[], &["full_heap"], &["It has been made"]).passed();
    }
    host.run(Some(&[]), &program, &["fault"]).passed().reported(&["--check` names the kernel"]);
}

fn kernels_mistakes_are_named_when_checking(host: &Host) {
    let program = host.build(MISTAKES, &["-g"]);
    let cases: [(&[_], &[_]); 9] = [
        (&["host_argument"], &["kernel `ignore` is given a host pointer in argument 2"]),
        (&["freed_argument"], &["is given a freed buffer in argument 2", "@allocated", "@freed"]),
        (&["freed_field"], &["`ignore_wrapped` is given a freed buffer in argument 1"]),
        (&["underrun"], &["`set` writes before the start", "up to 8 bytes", "@allocated"]),
        (
            &["overrun_through_table"],
            &["`set_through` writes past the end", "up to 4 bytes", "@allocated"],
        ),
        (&["overrun_of_rows"], &["`set` writes past the end", "a buffer of 1,536 bytes"]),
        (&["fault"], &["kernel `fail` has faulted", "Argument 1 holds a host pointer"]),
        (&["fault", "unheard"], &["kernel `fail` has faulted"]),
        (&["other_gpu"], &["a buffer of another GPU", "cudaDeviceEnablePeerAccess", "@allocated"]),
    ];
    for (case, phrases) in &cases[..cases.len() - usize::from(host.is_gpu)] {
        expect_report(host, &program, &["--check"], case, phrases).passed();
    }
    if host.is_gpu {
        expect_report(host, &program, &["--check"], &["freed_row"], &["`set_through` has faulted"])
            .passed();
    }
    let killed =
        expect_report(host, &program, &["--check"], &["overrun_then_crash"], &["past the end"]);
    assert_eq!(killed.status.signal(), Some(libc::SIGKILL));
}

fn what_was_never_freed_is_listed_at_any_exit(host: &Host) {
    let program = host.build(MISTAKES, &["-g"]);
    for how in ["exit", "reset", "_exit", "quick_exit", "abort", "term"] {
        let [alone, plain, checked] = [None, Some(MODES[0]), Some(MODES[1])]
            .map(|options| host.run(options, &program, &["leak", how]));
        checked
            .reported(&["never freed\n    800 bytes in 2 buffers", &line(MISTAKES, "@allocated")]);
        assert_eq!([plain.status, checked.status], [alone.status; 2]);
        assert_eq!(plain.errors, "");
    }
}

fn a_place_without_debug_information_is_a_function_and_an_offset(host: &Host) {
    let (built, odd) = (host.build(MISTAKES, &[]), host.folder.path().join("a \u{1b}[2J\tprögram"));
    std::fs::rename(built, &odd).unwrap();
    let path = format!("{}/a \\u{{1b}}[2J\\tprögram", host.folder.path().display());
    let ran = host.run(Some(&["--check"]), &odd, &["underrun"]).passed();
    ran.reported(&["at underrun+0x", "allocated at buffer+0x", &format!(" in {path}\n")]);
    run(Command::new("strip").arg(&odd));
    host.run(Some(&[]), &odd, &["second_free"]).passed().reported(&[&format!("at {path}+0x")]);
}

fn what_a_program_counts_on_stays_so(host: &Host) {
    let program = host.build("tests/unchanged/same.cu", &[]);
    let cases = [
        "new_memory_is_zero",
        "a_free_waits_for_every_stream",
        "another_process_opens_a_buffer",
        "threads_and_gpus",
        "resets_and_forks",
        "partly_pinned_memory_is_refused",
        "the_end_of_pinned_memory_is_no_host_pointer",
        "lookups_start_at_their_caller",
    ];
    let more = if host.is_gpu { ["nothing_new_waits", "captures"] } else { FREE_MEMORY };
    for case in cases.into_iter().chain(more) {
        for options in [None, Some(MODES[0]), Some(MODES[1])] {
            assert_eq!(host.run(options, &program, &[case]).passed().reports, [""; 0], "{case}");
        }
    }
    let counted = host.run(Some(&["--stats"]), &program, &["new_memory_is_zero"]).passed();
    assert!(counted.calls("allocations without the driver") > 80, "{}", counted.errors);
    assert_eq!(counted.calls("frees"), 160);
}

/// Cases that no other process may disturb.
const FREE_MEMORY: [&str; 2] = ["freed_memory_counts_as_free", "freed_memory_can_be_had"];

fn random_calls_give_the_same_data_and_statuses(host: &Host) {
    let builds: &[&[&str]] = match host.is_gpu {
        true => &[&["-O2"], &["-O2", "--default-stream=per-thread", "--cudart=shared"]],
        false => &[&["-O2"]],
    };
    let programs = Vec::from_iter(
        builds.iter().map(|flags| host.build("tests/unchanged/random_calls.cu", flags)),
    );
    for seed in 0..4 {
        let (program, arguments) = (&programs[seed % programs.len()], [&*seed.to_string(), "1500"]);
        let alone = host.run(None, program, &arguments).passed();
        assert!(alone.output.contains("statuses 1 0") && alone.output.contains("left: 0"));
        for options in [&["--stats"][..], &["--stats", "--check"]] {
            let ran = host.run(Some(options), program, &arguments).passed();
            let differing =
                ran.output.lines().zip(alone.output.lines()).find(|(ours, own)| ours != own);
            assert_eq!(
                (differing, ran.output.len()),
                (None, alone.output.len()),
                "{seed} {options:?}"
            );
            assert!(
                ran.calls("staged uploads").min(ran.calls("staged downloads")) > 20,
                "{}",
                ran.errors
            );
            assert!(!ran.errors.contains("kernel `"), "{}", ran.errors);
        }
    }
}

fn a_program_that_links_to_the_driver_goes_through_it_too(host: &Host) {
    let program = host.folder.path().join("linked");
    let mut compiler = Command::new("cc");
    compiler
        .args(["-g", "tests/unchanged/linked.c", "-l:libcuda.so.1", "-L"])
        .arg(host.folder.path());
    let folders = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    run(compiler.env("LIBRARY_PATH", folders).arg("-o").arg(&program));
    for options in [&["--stats"][..], &["--stats", "--check"]] {
        let ran = host.run(Some(options), &program, &[]).passed();
        assert!(
            ran.reports.len() == 2 && ran.reports[0].contains("linked.c:28 in main"),
            "{}",
            ran.errors
        );
        assert_eq!([ran.calls("staged uploads"), ran.calls("staged downloads")], [6, 6]);
    }
}

#[test]
fn a_program_with_a_sanitizer_runs_and_gets_its_report() {
    let host = Host::new(false);
    for flags in [
        &["-fsanitize=address"][..],
        &["-fsanitize=address", "-static-libasan"],
        &["-fsanitize=thread"],
    ] {
        let program =
            host.build("examples/unchanged/copies_past_end.cu", &[&["-g"], flags].concat());
        // ThreadSanitizer fails by itself under some kernels' random addresses.
        let arguments = [
            "ASAN_OPTIONS=detect_leaks=0",
            "TSAN_OPTIONS=report_bugs=0",
            "setarch",
            "-R",
            program.to_str().unwrap(),
        ];
        host.run(Some(&[]), "env".as_ref(), &arguments)
            .passed()
            .reported(&["past the end", "copies_past_end.cu:"]);
    }
}

#[test]
fn each_process_has_its_own_statistics_and_trace() -> Outcome {
    let host = Host::new(false);
    let program = host.build("examples/unchanged/kernel_overruns.cu", &[]);
    let trace = host.folder.path().join("a trace.json");
    let options = ["--stats", "--trace", trace.to_str().unwrap()];
    let script = ["-c", "cd /; \"$0\"; \"$0\"; exit 9", program.to_str().unwrap()];
    let ran = host.run(Some(&options), "sh".as_ref(), &script);
    assert_eq!((ran.status.code(), ran.reports.len(), ran.calls("launches")), (Some(9), 2, 2));

    let files = std::fs::read_dir(host.folder.path())?.map(|entry| entry.unwrap().path());
    let traces =
        Vec::from_iter(files.filter(|path| path.to_string_lossy().contains("a trace.json")));
    assert!(traces.len() == 2 && traces.contains(&trace));
    for trace in traces {
        let events: Vec<serde_json::Value> = serde_json::from_slice(&std::fs::read(trace)?)?;
        let names = Vec::from_iter(events.iter().map(|event| event["name"].as_str().unwrap()));
        assert_eq!(names[1..], ["cuMemAlloc_v2", "number", "cuMemcpyDtoH_v2", "cuMemFree_v2"]);
        assert_eq!(events[1]["args"]["bytes"], 4000);
    }
    Ok(())
}

#[test]
fn the_command_explains_itself_and_passes_arguments_on_as_they_are() -> Outcome {
    let host = Host::new(false);
    let command = |arguments: &[&str]| host.run(None, &built("devsession"), arguments);
    assert!(command(&["--help"]).passed().output.contains("devsession run --check"));
    let echoed = command(&["run", "--", "printf", "[%s]", "--check", "a b", "", "$HOME"]).passed();
    assert_eq!((&*echoed.output, &*echoed.errors), ("[--check][a b][][$HOME]", ""));

    let ignoring = |script: &str| {
        host.run(None, "sh".as_ref(), &["-c", script, built("devsession").to_str().unwrap()])
            .passed()
            .output
    };
    for before in ["", "trap '' PIPE;"] {
        let [alone, under] = ["", "\"$0\" run"]
            .map(|run| ignoring(&format!("{before} {run} grep SigIgn /proc/self/status")));
        assert_eq!(alone, under);
    }

    let program = host.folder.path().join("libnccl.so.2");
    let (before, program) = (std::fs::read(&program)?, program.to_str().unwrap());
    let refused: [(&[_], _, _); 9] = [
        (&["run", "--trace", "--check", "true"], 125, "needs a file"),
        (&["run", "Cargo.toml"], 127, "write `./`"),
        (&[], 125, "devsession run PROGRAM"),
        (&["run"], 125, "devsession run PROGRAM"),
        (&["run", "--chek", "true"], 125, "--chek"),
        (&["run", "--trace", "/no/such/folder/t.json", "true"], 125, "/no/such/folder"),
        (&["run", "--trace", program, "true"], 125, "is no trace"),
        (&["run", program], 126, "denied"),
        (&["run", "no-such-program"], 127, "no-such-program"),
    ];
    for (arguments, status, phrase) in refused {
        let ran = command(arguments);
        assert_eq!(ran.status.code(), Some(status));
        ran.reported(&[phrase]);
    }
    assert!(std::fs::read(program)? == before);

    std::fs::write(host.folder.path().join("libcuda.so.1"), "")?;
    command(&["run", "true"]).passed().reported(&["NVIDIA's driver can't be loaded"]);
    Ok(())
}

gpu_tests! {
    fn thrust_cublas_pytorch_and_cupy_are_staged_and_get_no_false_report() -> Outcome {
        let host = Host::new(true);
        let libraries = host.build("tests/unchanged/libraries.cu", &["-O2", "-lcublas"]);
        for (program, arguments) in [(&*libraries, &[][..]), ("python3".as_ref(), &["tests/unchanged/frameworks.py"])] {
            for options in [&["--stats"][..], &["--stats", "--check"]] {
                let ran = host.run(Some(options), program, arguments).passed();
                let is_expected = |report: &String| ["the calls of", "never freed"].iter().any(|start| report.starts_with(start));
                assert!(ran.reports.iter().all(is_expected), "{}", ran.errors);
                assert!(ran.calls("staged uploads").min(ran.calls("staged downloads")) >= 4, "{}", ran.errors);
            }
        }
        Ok(())
    }

    #[ignore = "needs a GPU that nothing else uses"]
    fn endurance_freed_memory_is_free_for_anyone() -> Outcome {
        let host = Host::new(true);
        let program = host.build("tests/unchanged/same.cu", &[]);
        for (case, options) in FREE_MEMORY.into_iter().flat_map(|case| MODES.map(|options| (case, options))) {
            host.run(Some(options), &program, &[case]).passed();
        }
        Ok(())
    }
}
