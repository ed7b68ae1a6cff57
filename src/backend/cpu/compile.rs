//! Runs the system's C++ compiler on CUDA source, in a private folder and without a shell.

use super::library::OUR_FOLDER;
use super::{object_file, shared};
use crate::source::Source;
use crate::source::build::{Compiled, Compiler, build};
use crate::source::cache::Output;
use crate::source::extract::Unit;
use crate::source::headers;
use crate::source::image::Image;
use crate::source::input::TEXT_NAME;
use crate::source::target::Target;
use crate::source::text::save;
use crate::{Error, Result};
use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::OnceLock;

/// The compute capability that the source sees in its macros.
const CAPABILITY: u32 = 75;

/// Kernels alias freely and let signed integers wrap; they have no exceptions, no arrays of variable
/// length and no system headers.
/// Hidden visibility keeps templates' statics from being shared between modules.
const COMPILE: &str = "-O2 -g1 -Werror=vla -Wno-narrowing -fPIC -pipe -nostdinc -DDEVSESSION_CPU -fno-exceptions -fno-rtti \
    -fno-threadsafe-statics -fno-strict-aliasing -fwrapv -fcheck-new -ffp-contract=off -fno-math-errno \
    -fsigned-char -fvisibility=hidden -ffunction-sections -fdata-sections \
    -fno-delete-null-pointer-checks -fstack-clash-protection -fno-optimize-sibling-calls \
    -fsanitize=integer-divide-by-zero,signed-integer-overflow,return,alignment,shift-exponent,float-cast-overflow \
    -fno-sanitize-recover=alignment,shift-exponent,float-cast-overflow";
/// For g++ and for clang: a call before each access to memory, which `polling.h` and `watch.cpp` take in place
/// of the sanitizer's runtime. Code stays in the source's order and is not doubled, so that the scheduler can
/// tell which lanes are behind, and no load is made that the source does not make.
const INSTRUMENT: [&str; 2] = [
    "--param=tsan-distinguish-volatile=1 --param=tsan-instrument-func-entry-exit=0 -fno-reorder-blocks \
     -fno-reorder-blocks-and-partition -fno-thread-jumps -fno-tree-loop-im -fno-hoist-adjacent-loads",
    "-mllvm -tsan-distinguish-volatile -mllvm -tsan-instrument-func-entry-exit=0 -mllvm -tsan-instrument-memintrinsics=0 \
     -mllvm -tsan-instrument-read-before-write -mllvm -jump-threading-threshold=0 -mllvm -disable-block-placement \
     -mllvm -tsan-instrument-atomics=0 -mllvm -disable-tail-duplicate -mllvm -disable-early-taildup",
];
/// How `watch.cpp` is compiled.
const WATCHER: &str = "-c -O2 -std=gnu++17 -fPIC -pipe -nostdinc -fno-exceptions -fno-rtti -fno-strict-aliasing -fvisibility=hidden";
/// That takes a second, so a process does it once.
static WATCHER_OBJECT: OnceLock<Vec<u8>> = OnceLock::new();
/// In a checking mode, the bytes that belong to nothing before each variable.
const RED_ZONE: usize = 256;
/// Unused sections are dropped, so that a function that no kernel reaches may call an undefined one.
const LINK: &str =
    "-shared -nodefaultlibs -Wl,--gc-sections,-z,defs,-z,noexecstack,-Bsymbolic -lm -lc -lgcc";

struct Cpu<'a> {
    source: &'a Source,
    target: Target,
    options: String,
}

pub(crate) fn compile(source: &Source) -> Result<Compiled> {
    let capability =
        source.options.chosen_architecture()?.map_or(CAPABILITY, |chosen| chosen.capability);
    // Our own headers need C++17.
    let standard = source.options.standard_year().max(17);
    let watched = if source.checking { "-DDEVSESSION_WATCHED" } else { "" };
    let options = format!("{COMPILE} {watched} -std=gnu++{standard} -D__CUDA_ARCH__={capability}0");
    let target = Target::without_toolkit(false, capability);
    build(source, &Cpu { source, target, options })
}

impl Compiler for Cpu<'_> {
    fn target(&self) -> &Target {
        &self.target
    }

    fn settings(&self) -> String {
        format!("{} {LINK} {INSTRUMENT:?} {WATCHER} {RED_ZONE}", self.options)
    }

    fn identity(&self, _: &Unit) -> Result<String> {
        let ours: String = headers::for_cpu().flat_map(|(name, text)| [name, text]).collect();
        let shared = shared::assembly(&[String::new()]);
        Ok(format!("{} {} {shared} {ours}", std::env::consts::ARCH, version()?))
    }

    fn run(&self, unit: &Unit) -> Result<Output> {
        let folder = tempfile::Builder::new().prefix("devsession-").tempdir();
        let folder = folder.map_err(|error| Error::file(std::env::temp_dir(), error))?;
        let [include, input, assembly, object, shared, library] =
            ["include", "unit.cpp", "unit.s", "unit.o", "shared.s", "unit.so"]
                .map(|name| folder.path().join(name));
        for (name, text) in headers::for_cpu() {
            save(&include.join(name), text)?;
        }
        save(&input, &unit.text)?;
        // The compiler quotes lines from the file that `#line` names.
        save(&folder.path().join(TEXT_NAME), &self.source.text)?;
        let is_on_disk = self.source.path.is_some() && self.source.bundle.is_empty();
        let home = if is_on_disk { Path::new(".") } else { folder.path() };
        let read = |path: &Path| std::fs::read(path).map_err(|error| Error::file(path, error));

        let is_instrumented = unit.has_volatile || self.source.checking;
        let mut command = compiler();
        command
            .current_dir(home)
            .arg("-I")
            .args([&include, &input])
            .args(self.options.split_whitespace());
        // The last of these that matches counts.
        for (from, to) in [
            (&*std::path::absolute(home).unwrap_or_default(), "."),
            (&include, OUR_FOLDER),
            (&input, OUR_FOLDER),
        ] {
            command.arg(format!("-fdebug-prefix-map={}={to}", from.display()));
        }
        if is_instrumented {
            command
                .args(["-DDEVSESSION_INSTRUMENTED", "-fsanitize=thread", "-S", "-o"])
                .arg(&assembly);
            if let Err(log) = run(command
                .args(INSTRUMENT[usize::from(version()?.contains("clang"))].split_whitespace()))?
            {
                return Ok(Output::Refused(log));
            }
            let text = String::from_utf8_lossy(&read(&assembly)?).into_owned();
            save(
                &assembly,
                if self.source.checking {
                    with_red_zones(&text)
                } else {
                    without_plain_hooks(&text)
                },
            )?;
            command = compiler();
            command.arg(&assembly);
        }
        if let Err(log) = run(command.args(["-c", "-o"]).arg(&object))? {
            return Ok(Output::Refused(log));
        }
        let (code, mut command) = (read(&object)?, compiler());
        if self.source.checking {
            let path = folder.path().join("watch.o");
            match WATCHER_OBJECT.get() {
                Some(known) => save(&path, known)?,
                None => {
                    let mut command = compiler();
                    command.args(WATCHER.split_whitespace()).arg("-I").arg(&include);
                    if let Err(log) = run(command
                        .arg(include.join("devsession/cpu/watch.cpp"))
                        .arg("-o")
                        .arg(&path))?
                    {
                        return Ok(Output::Refused(log));
                    }
                    _ = WATCHER_OBJECT.set(read(&path)?);
                }
            }
            command.arg(path);
        }
        if let Some(arrays) = object_file::shared_arrays(&code)? {
            save(&shared, shared::assembly(&arrays))?;
            command.arg(&shared);
        }
        Ok(match run(command.arg(&object).arg("-o").arg(&library).args(LINK.split_whitespace()))? {
            Ok(_) => Output::Built([code, read(&library)?].into()),
            Err(log) => Output::Refused(log),
        })
    }

    fn image(&self, unit: &Unit, parts: &[Vec<u8>]) -> Result<Image> {
        let [object, library] = parts else {
            return Err(Error::bad_image("the compiler's output is incomplete"));
        };
        let image = object_file::describe(self.source, &unit.listing, object)?;
        Ok(Image { code: library.clone(), ..image })
    }
}

/// Without checks, only a `volatile` access needs its call.
fn without_plain_hooks(assembly: &str) -> String {
    let is_plain_hook = |line: &&str| {
        let mut words = line.split_whitespace();
        matches!(words.next(), Some("call" | "callq" | "bl"))
            && words.next().is_some_and(|name| {
                name.contains("__tsan_") && !name.contains("volatile") && !name.contains("atomic")
            })
    };
    assembly.split_inclusive('\n').filter(|line| !is_plain_hook(line)).collect()
}

fn with_red_zones(assembly: &str) -> String {
    let pad = |line: &str| {
        let section = line.trim_start().strip_prefix(".section").unwrap_or_default().trim_start();
        let has_variable =
            [".tbss.", ".bss.", ".data."].iter().any(|kind| section.starts_with(kind));
        if has_variable { format!("{line}.zero {RED_ZONE}\n") } else { line.into() }
    };
    assembly.split_inclusive('\n').map(pad).collect()
}

fn compiler() -> Command {
    let name = std::env::var_os("CXX").filter(|name| !name.is_empty());
    let mut command = Command::new(name.unwrap_or(OsString::from("c++")));
    command.env("LC_ALL", "C").stdin(Stdio::null());
    command
}

fn version() -> Result<String> {
    run(compiler().arg("--version")).map(|printed| printed.unwrap_or_default())
}

/// Gives what the compiler printed, or its complaints if it failed.
fn run(command: &mut Command) -> Result<std::result::Result<String, String>> {
    let output = command.output().map_err(|error| Error::NoCompiler {
        compiler: command.get_program().to_string_lossy().into_owned(),
        reason: match error.raw_os_error() {
            Some(libc::ECHILD) => {
                "this process ignores SIGCHLD, and so can't learn how its children end".into()
            }
            _ => error.to_string(),
        },
    })?;
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Ok(if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) })
}
