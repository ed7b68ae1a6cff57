//! From source to an image. One run of the compiler is the rule; another follows only when its log
//! shows that a guess about the source was wrong.

use super::cache::{self, Output};
use super::diagnosis::{self, Complaint};
use super::disk::{Disk, digest};
use super::extract::{FOUND_FILE, Guesses, Reduced, Reducible, Unit};
use super::image::Image;
use super::input::Source;
use super::preprocess::MISJUDGED;
use super::target::Target;
use crate::{Error, Result};
use std::sync::Arc;

const MAX_ATTEMPTS: usize = 64;

pub(crate) trait Compiler {
    fn target(&self) -> &Target;

    /// The compiler's options. Within a process, they and the unit decide the output.
    fn settings(&self) -> String;

    /// What may also differ in another process and change the output: the compiler's version and headers.
    fn identity(&self, unit: &Unit) -> Result<String>;

    fn run(&self, unit: &Unit) -> Result<Output>;

    fn image(&self, unit: &Unit, parts: &[Vec<u8>]) -> Result<Image>;
}

/// An image, with the unit and the output that it was made of.
#[cfg_attr(not(feature = "build"), allow(dead_code))]
pub(crate) struct Compiled {
    pub image: Image,
    pub unit: Unit,
    pub parts: Arc<[Vec<u8>]>,
}

pub(crate) fn build(source: &Source, compiler: &impl Compiler) -> Result<Compiled> {
    let mut guesses = Guesses::default();
    // The log of each failed attempt, with the names that were left out of the next because of it.
    let mut earlier: Vec<(String, Vec<String>)> = vec![];
    let mut previous = None;
    loop {
        let unit =
            match (Unit::new(source, compiler.target(), &guesses), previous.zip(earlier.last())) {
                // What the last attempt's errors got left out is needed after all.
                (Err(Error::HostCode { .. }), Some((unit, (log, _)))) => {
                    return Err(diagnosis::refusal(source, compiler.target(), unit, log));
                }
                (unit, _) => unit?,
            };
        let output = output(source, compiler, &unit, |log| revise(&unit, log, &guesses).is_some())?;
        let log = match &*output {
            Output::Refused(log) => log,
            Output::Built(parts) => {
                let image = Image {
                    unresolved: unit.unresolved.clone(),
                    other_functions: unit.functions.clone(),
                    ..compiler.image(&unit, parts)?
                };
                return Ok(Compiled { image, unit, parts: parts.clone() });
            }
        };
        if let Some((revised, names)) =
            revise(&unit, log, &guesses).filter(|_| earlier.len() + 1 < MAX_ATTEMPTS)
        {
            earlier.push((log.clone(), names));
            (guesses, previous) = (revised, Some(unit));
            continue;
        }
        let log = if guesses.long_long { earlier.last().map_or(log, |(log, _)| log) } else { log };
        // If a name that was left out is needed after all, report the error that got it left out.
        let needed = earlier
            .iter()
            .find(|(_, names)| names.iter().any(|name| diagnosis::mentions(log, name)));
        return Err(diagnosis::refusal(
            source,
            compiler.target(),
            unit,
            needed.map_or(log, |(log, _)| log),
        ));
    }
}

/// Compiles the unit, or takes the output from the cache. A refusal may have a passing cause, so it
/// is cached only if it `leads_to_retry`.
fn output(
    source: &Source,
    compiler: &impl Compiler,
    unit: &Unit,
    leads_to_retry: impl Fn(&str) -> bool,
) -> Result<Arc<Output>> {
    let run = || {
        let output = compiler.run(unit)?;
        let keeps = !matches!(&output, Output::Refused(log) if !leads_to_retry(log));
        Ok((output, keeps))
    };
    let key = digest(&[compiler.settings().as_bytes(), unit.text.as_bytes()]);
    cache::in_process(key, || match &source.cache {
        Some(folder) => cache::on_disk(
            &Disk::new(folder),
            digest(&[&key, compiler.identity(unit)?.as_bytes()]),
            run,
        ),
        None => run(),
    })
}

/// Corrects the guesses by a failed attempt's log, and lists the names that the next attempt leaves out.
fn revise(unit: &Unit, log: &str, guesses: &Guesses) -> Option<(Guesses, Vec<String>)> {
    let (complaints, mut revised) = (diagnosis::complaints(log), guesses.clone());
    if let Some((_, number)) =
        complaints.iter().find_map(|complaint| complaint.message.split_once(MISJUDGED))
    {
        let condition =
            number.trim().parse().ok().filter(|condition| !guesses.flipped.contains(condition))?;
        let flipped = guesses.flipped.range(..condition).chain([&condition]).copied().collect();
        return Some((
            Guesses { flipped, long_long: guesses.long_long, ..Guesses::default() },
            vec![],
        ));
    }
    if unit.stopped.is_some() || guesses.long_long {
        return None;
    }
    // Later complaints about a line tend to follow from the first.
    let firsts = complaints
        .chunk_by(|one, next| (one.file, one.line) == (next.file, next.line))
        .map(|run| &run[0]);
    let blamed: Vec<_> =
        firsts.flat_map(|complaint| innermost(&unit.reducible, complaint)).collect();
    if !blamed.is_empty() {
        revised
            .reduced
            .extend(blamed.iter().map(|reducible| (reducible.index, reducible.reduction)));
        return Some((
            revised,
            blamed.iter().flat_map(|reducible| reducible.names.clone()).collect(),
        ));
    }
    // nvcc may never make an instance that was found in host code, so leave out those that fail.
    // Looking one up later reports that it does not compile.
    let lines = log
        .match_indices(FOUND_FILE)
        .filter_map(|(at, _)| diagnosis::line_beside(&log[..at], &log[at + FOUND_FILE.len()..]));
    revised.rejected.extend(lines.filter_map(|line| unit.found.get(line.checked_sub(1)?)).cloned());
    if revised.rejected.len() > guesses.rejected.len() {
        return Some((revised, vec![]));
    }
    // Code that was written for NVRTC may count on `int64_t` being `long long`.
    revised.long_long = true;
    (unit.uses_int64 && log.contains("long") || log.contains("int64_t\""))
        .then_some((revised, vec![]))
}

/// The declarations to blame for a complaint: of those that cover its line, the smallest with the
/// unknown name that it quotes, or else all that cover the fewest lines.
fn innermost<'u>(reducible: &'u [Reducible], complaint: &Complaint<'_>) -> Vec<&'u Reducible> {
    let around = reducible.iter().filter(|reducible| {
        reducible.file == complaint.file && reducible.lines.contains(&complaint.line)
    });
    let quoted = diagnosis::quoted_names(complaint.message);
    let names_it =
        |reducible: &&Reducible| quoted.clone().any(|name| reducible.unknown.contains(name));
    let span = |reducible: &Reducible| reducible.lines.end() - reducible.lines.start();
    let least = around.clone().map(span).min();
    match around.clone().filter(names_it).min_by_key(|reducible| reducible.tokens) {
        Some(smallest) => vec![smallest],
        None => {
            let smallest = around.filter(|reducible| Some(span(reducible)) == least);
            // A class that becomes a scope keeps its nested types, which may be all that is needed.
            let scope = smallest.clone().find(|reducible| reducible.reduction == Reduced::Scope);
            scope.map_or_else(|| smallest.collect(), |scope| vec![scope])
        }
    }
}
