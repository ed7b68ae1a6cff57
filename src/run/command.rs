//! The `devsession` command. It sets the environment and then becomes the program, so the process id, the
//! signals and the exit status are the program's own.

use super::settings::{CHECK, STATS, TRACE};
use crate::backend::cuda::api;
use crate::session::check::report;
use lexopt::prelude::*;
use std::ffi::{OsStr, OsString};
use std::io::{ErrorKind, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

const HELP: &str = "\
Runs a CUDA program as it is, makes its copies and allocations faster, and names its mistakes.

Usage: devsession run [OPTIONS] PROGRAM [ARGUMENTS...]

    devsession run ./simulation input.dat
    devsession run --check python3 train.py
    mpirun -n 4 devsession run ./solver

Options:
    --check        Also name kernels that are given a bad pointer, write past a buffer or fault,
                   and list what was never freed. Launches are slower
    --stats        Say at exit which calls went through, and how long they took
    --trace FILE   Write a timeline of those calls, for ui.perfetto.dev
    -h, --help     Print this
    -V, --version  Print the version

Reports go to standard error. They give a file and a line if the program was built with -g, and otherwise
a function and an offset. The exit status is the program's, or 125 to 127 if it could not be started.
";

const LAYER: &str = "libdevsession_layer.so";
/// Where the layer is, from the command's own folder: in an installed tree, and where Cargo puts it.
const FOLDERS: [&str; 3] = ["../lib/devsession", "examples", "../lib"];

/// As `env` and `timeout` have them.
const OWN_FAILURE: u8 = 125;
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

type Failure = Box<dyn std::error::Error>;

/// Returns only if it does not become the program.
pub fn main() -> u8 {
    let mut command = match prepare() {
        Ok(Some(command)) => command,
        Ok(None) => return 0,
        Err(error) => {
            report(format_args!("{error}"));
            return OWN_FAILURE;
        }
    };
    // `Command` would reset this signal.
    // SAFETY: these only read an action and set it again.
    let error = unsafe {
        let action = libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        command.pre_exec(move || Ok(_ = libc::signal(libc::SIGPIPE, action))).exec()
    };
    let (program, is_missing) =
        (Path::new(command.get_program()), error.kind() == ErrorKind::NotFound);
    let hint = (is_missing && program.is_file() && program.iter().count() == 1)
        .then_some("; write `./` before a program in this folder");
    report(format_args!("{program:?} can't be started: {error}{}", hint.unwrap_or_default()));
    if is_missing { NOT_FOUND } else { NOT_EXECUTABLE }
}

fn print(text: &str) -> Result<Option<Command>, Failure> {
    Ok(std::io::stdout().write_all(text.as_bytes()).map(|()| None)?)
}

fn prepare() -> Result<Option<Command>, Failure> {
    let (mut parser, mut settings, mut runs) = (lexopt::Parser::from_env(), vec![], false);
    let misused = |error: lexopt::Error| format!("{error}; see `devsession --help`");
    let mut command = loop {
        match parser.next().map_err(misused)? {
            Some(Short('h') | Long("help")) => return print(HELP),
            Some(Short('V') | Long("version")) => {
                return print(concat!("devsession ", env!("CARGO_PKG_VERSION"), "\n"));
            }
            Some(Value(word)) if !runs && word == "run" => runs = true,
            Some(Value(word)) if !runs && word == "help" => return print(HELP),
            Some(Long("check")) if runs => settings.push((CHECK, "1".into())),
            Some(Long("stats")) if runs => settings.push((STATS, "1".into())),
            Some(Long("trace")) if runs => settings.push((TRACE, parser.value().map_err(misused)?)),
            Some(Value(program)) if runs => break Command::new(program),
            Some(other) if runs => return Err(misused(other.unexpected()).into()),
            _ => return Err("write `devsession run PROGRAM`; see `devsession --help`".into()),
        }
    };
    command.args(parser.raw_args().map_err(misused)?);
    preload(&mut command)?;
    for (name, value) in settings {
        command.env(name, if name == TRACE { empty_trace(value.into())?.into() } else { value });
    }
    if let Err(reason) = api::load() {
        report(format_args!("{reason}, so there is nothing to speed up or check"));
    }
    Ok(Some(command))
}

/// The program may change its folder, so the path that is returned is absolute.
fn empty_trace(path: PathBuf) -> Result<PathBuf, Failure> {
    let failure =
        |reason: &dyn std::fmt::Display| format!("the trace can't go to {path:?}: {reason}");
    // If the file's name was forgotten, this is the next option or the program.
    if path.to_string_lossy().starts_with('-') {
        return Err(failure(&"that is an option; `--trace` needs a file").into());
    }
    let start = std::fs::File::open(&path)
        .ok()
        .filter(|_| path.is_file())
        .map(|file| std::io::Read::bytes(std::io::BufReader::new(file)).next());
    if path.exists() && !matches!(start, Some(None | Some(Ok(b'[')))) {
        return Err(failure(&"that exists, and is no trace").into());
    }
    std::fs::write(&path, "")
        .and_then(|()| std::path::absolute(&path))
        .map_err(|error| failure(&error).into())
}

fn preload(command: &mut Command) -> Result<(), Failure> {
    let own = std::env::current_exe()?;
    let places = FOLDERS.map(|folder| own.with_file_name(folder).join(LAYER));
    let layer = places.iter().find_map(|path| path.canonicalize().ok());
    let layer = layer
        .ok_or_else(|| format!("{:?} is missing; the README says how to install", places[0]))?;
    let mut prepend = |name, first: &OsStr| {
        let rest = std::env::var_os(name).filter(|rest| !rest.is_empty());
        command.env(
            name,
            Vec::from_iter([OsString::from(first)].into_iter().chain(rest)).join(":".as_ref()),
        );
    };
    match layer.to_string_lossy() {
        path if path.contains([':', ';']) => {
            return Err(format!(
                "the loader can't preload {layer:?}; move it to a path without `:` or `;`"
            )
            .into());
        }
        // The list of libraries to preload is also split at spaces, and that of folders is not.
        path if path.contains(' ') => {
            prepend("LD_LIBRARY_PATH", layer.with_file_name("").as_os_str());
            prepend("LD_PRELOAD", LAYER.as_ref());
        }
        _ => prepend("LD_PRELOAD", layer.as_os_str()),
    }
    Ok(())
}
