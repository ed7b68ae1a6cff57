//! Reads a compiler's log, and turns it into the error that says what to do.

use super::extract::Unit;
use super::headers;
use super::input::Source;
use super::target::Target;
use crate::Error;

const MAX_LOG_LINES: usize = 24;
const MAX_LINE_CHARS: usize = 400;

/// How NVRTC, g++ and clang say that a name is not there for the using.
const ABSENT: [&str; 9] = [
    "is undefined",
    "has no member",
    "no member named",
    "not declared",
    "not been declared",
    "undeclared",
    "is not a member",
    "does not name a",
    "deleted function",
];

/// Signs in the CPU backend's log of what only a GPU can run.
const GPU_ONLY: [(&[&str], &str); 4] = [
    (&["Assembler messages", "in 'asm'", "in asm", "<inline asm>", "invalid 'asm'"], "inline PTX"),
    (
        &["'tex1D", "'tex2D", "'tex3D", "'texCube", "'surf1D", "'surf2D", "'surf3D"],
        "textures and surfaces",
    ),
    (&["'cudaGraph"], "a graph's conditions"),
    (&["managed memory"], "managed memory"),
];

pub(super) struct Complaint<'a> {
    pub file: &'a str,
    pub line: u32,
    pub message: &'a str,
}

/// The errors that have a place: `file(12): error: ...` or `file:12:5: error: ...`.
pub(super) fn complaints(log: &str) -> Vec<Complaint<'_>> {
    let complaints = log.lines().filter_map(|text| {
        let splits =
            [": error", ": catastrophic error", ": fatal error"].map(|sign| text.split_once(sign));
        let (place, message) = splits.into_iter().flatten().min_by_key(|(place, _)| place.len())?;
        let (file, line) = match place.strip_suffix(')') {
            Some(place) => place.rsplit_once('(')?,
            None => place.rsplit_once(':').map(|(rest, last)| {
                rest.rsplit_once(':')
                    .filter(|(_, line)| line.parse::<u32>().is_ok())
                    .unwrap_or((rest, last))
            })?,
        };
        Some(Complaint { file, line: line.parse().ok()?, message })
    });
    complaints.collect()
}

/// Whether an error in the log has this name as a word. Quoted source does not count.
pub(super) fn mentions(log: &str, name: &str) -> bool {
    let mut errors = log.lines().filter(|line| {
        ["error", "undefined reference", "fatal"].iter().any(|sign| line.contains(sign))
    });
    let mangled = format!("{}{name}", name.len());
    errors.any(|line| {
        line.split(|c: char| !c.is_alphanumeric() && c != '_')
            .any(|word| word == name || word.starts_with("_Z") && word.contains(&mangled))
    })
}

pub(super) fn refusal(source: &Source, target: &Target, unit: Unit, log: &str) -> Error {
    if let Some(error) = unit.stopped {
        return error;
    }
    let name = source.name.clone();
    // NVRTC 12.0 breaks a message at the place of a declaration that it names.
    let joined = log.replace("\"\n", "\" ");
    let absent = joined
        .lines()
        .filter(|line| line.contains("error") && ABSENT.iter().any(|sign| line.contains(sign)));
    let absent = absent
        .map(|line| line.split("; did you mean").next().unwrap_or(line))
        .collect::<Vec<_>>()
        .join("\n");
    let short = shorten(log);
    if let Some((host, place)) = unit.host_names.iter().find(|(host, _)| mentions(&absent, host)) {
        return Error::HostCode {
            name,
            log: format!("`{host}`, at {place}, is the host's.\n{short}"),
        };
    }
    let sign = GPU_ONLY
        .iter()
        .find(|(signs, _)| signs.iter().any(|sign| log.contains(sign)))
        .map(|(_, what)| what.to_string());
    let header = unit
        .left_out
        .iter()
        .find(|(_, is_used)| *is_used)
        .map(|(header, _)| format!("what <{header}> declares"));
    if let Some(what) = sign.or(header).filter(|_| !target.is_gpu) {
        let reason = format!(
            "the CPU backend can't run {what}; use a GPU, or `#ifndef DEVSESSION_CPU`\n{short}"
        );
        return Error::Unsupported { what: "this source", reason };
    }
    // A name that is missing is most likely a slip, unless it could be a library's.
    let may_declare = |header: &str| {
        !headers::is_built_in(header) && (!headers::is_standard(header) || absent.contains("std"))
    };
    let left_out: Vec<_> = unit
        .left_out
        .iter()
        .filter(|(header, _)| may_declare(header))
        .map(|(header, _)| format!("<{header}>"))
        .collect();
    let note = if log.contains("cannot open source file") && target.toolkit.is_empty() {
        "\nThe toolkit's headers were not found; install them, or set CUDA_HOME.".into()
    } else if !absent.is_empty() && !left_out.is_empty() {
        format!(
            "\nThese are the host's headers, whose declarations device code can't use: {}.",
            left_out.join(", ")
        )
    } else {
        String::new()
    };
    Error::Compile { name, log: short + &note }
}

fn shorten(log: &str) -> String {
    // A warning goes on through its quoted source and its notes.
    let mut in_warning = false;
    let lines = log.lines().filter(|line| {
        in_warning = line.contains(": warning: ")
            || in_warning && (line.starts_with(' ') || line.contains(": note: "));
        !in_warning && !line.trim().is_empty()
    });
    let lines = lines.take(MAX_LOG_LINES);
    lines
        .map(|line| line.chars().take(MAX_LINE_CHARS).collect::<String>())
        .collect::<Vec<_>>()
        .join("\n")
}
