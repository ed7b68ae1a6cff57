//! Reads a compiler's log, and turns it into the error that says what to do.

use super::extract::{HostName, Unit};
use super::headers;
use super::input::Source;
use super::target::Target;
use crate::Error;

const MAX_LOG_LINES: usize = 24;
const MAX_LINE_CHARS: usize = 400;

/// How NVRTC, g++ and clang say that a name is not declared.
const ABSENT: [&str; 9] = [
    "is undefined",
    "is not a namespace-name",
    "has no member",
    "no member named",
    "not declared",
    "not been declared",
    "undeclared",
    "is not a member",
    "does not name a",
];
/// How they say that a function is declared and not defined.
const UNDEFINED: [&str; 4] =
    ["undefined reference", "Unresolved extern", "but not defined", "undefined hidden symbol"];

/// Signs in the CPU backend's log of what only a GPU can run.
const GPU_ONLY: [(&[&str], &str); 5] = [
    (&["'__cluster_dims__'", "'this_cluster'"], "a kernel that names or uses its cluster"),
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

/// The log's errors that name a file and a line: `file(12): error: ...` or `file:12:5: error: ...`.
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

/// The line number in `file(12)`, `file:12` or `line 12 of file`, given the text around the file's name.
pub(super) fn line_beside(before: &str, after: &str) -> Option<usize> {
    let following = after
        .strip_prefix(['(', ':'])
        .and_then(|rest| rest.split(|c: char| !c.is_ascii_digit()).next());
    following
        .or_else(|| before.trim_end_matches('"').strip_suffix(" of ")?.rsplit(' ').next())?
        .parse()
        .ok()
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
    // NVRTC 12.0 breaks a message's line after the quoted file name of a declaration.
    let joined = log.replace("\"\n", "\" ");
    let absent = joined
        .lines()
        .filter(|line| line.contains("error") && ABSENT.iter().any(|sign| line.contains(sign)));
    let absent = absent
        .map(|line| line.split("; did you mean").next().unwrap_or(line))
        .collect::<Vec<_>>()
        .join("\n");
    let short = shorten(log);
    let undefined = log.lines().filter_map(|line| {
        UNDEFINED.iter().find_map(|sign| {
            Some(format!(
                "error {}",
                line.split_once(sign).map(|(before, after)| if after.len() > 1 {
                    after
                } else {
                    before
                })?
            ))
        })
    });
    let undefined = undefined.collect::<Vec<_>>().join("\n");
    let is_used = |host: &&HostName| match host.is_declared {
        true => {
            mentions(&undefined, &host.name) || host.name == "operator" && undefined.contains("'_Z")
        }
        false => mentions(&absent, &host.name),
    };
    // An error about a member also names its class, so prefer the name that a kept function uses.
    if let Some(HostName { name: host, place, first_use, .. }) = unit
        .host_names
        .iter()
        .filter(is_used)
        .max_by_key(|host| (!host.first_use.is_empty(), host.name != "operator"))
    {
        let used = if first_use.is_empty() {
            String::new()
        } else {
            format!(", and {first_use} names it")
        };
        return Error::HostCode {
            name,
            log: format!("`{host}`, at {place}, is the host's{used}.\n{short}"),
        };
    }
    let sign = GPU_ONLY
        .iter()
        .find(|(signs, _)| signs.iter().any(|sign| log.contains(sign)))
        .map(|(_, what)| what.to_string());
    let missing: Vec<_> = quoted_names(&absent).collect();
    let declarers = unit
        .left_out
        .iter()
        .filter(|header| missing.iter().any(|name| headers::may_declare(header, name)));
    let header = declarers.clone().find(|header| headers::device_names(header).is_some());
    let header = header.map(|header| format!("what <{header}> declares"));
    if let Some(what) = sign.or(header).filter(|_| !target.is_gpu) {
        let reason = format!(
            "the CPU backend can't run {what}; use a GPU, or `#ifndef DEVSESSION_CPU`\n{short}"
        );
        return Error::Unsupported { what: "this source", reason };
    }
    let left_out: Vec<_> = declarers.map(|header| format!("<{header}>")).collect();
    let note = if log.contains("cannot open source file") && target.toolkit.is_empty() {
        "\nThe toolkit's headers were not found; install them, or set CUDA_HOME.".into()
    } else if !undefined.is_empty() {
        "\nIf another file defines it, name that in `CompileOptions::link`.".into()
    } else if !left_out.is_empty() {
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

/// Each part of each name that a compiler's message puts in quotes.
pub(super) fn quoted_names(message: &str) -> impl Iterator<Item = &str> + Clone {
    message.split(['"', '\'']).skip(1).step_by(2).flat_map(|name| name.split("::"))
}
