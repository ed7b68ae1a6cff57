//! A unit is the text for one run of a compiler, with what is needed to understand that run's output.

use super::declarations::Kind;
use super::probes::{Probed, ProbedKind, Probes};
use super::program::{Program, Side};
use super::reduction::{self, Reduced};
use super::selection::Selection;
use super::{casts, dialect, instances, linking, order};
use crate::source::headers;
use crate::source::input::Source;
use crate::source::lexer::lex;
use crate::source::preprocess::expanded::{Expanded, FIRST_USER_FILE, UnknownVersion};
use crate::source::preprocess::{MISJUDGED, preprocess};
use crate::source::target::Target;
use crate::{Error, Result};
use bumpalo::Bump;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::Write;
use std::ops::RangeInclusive;

/// The `#line` file name of the generated list of variables and instances found in the source. Each
/// is on its own line, so an error's line number tells which one failed.
pub(crate) const FOUND_FILE: &str = "<found>";

/// Corrections that the logs of earlier attempts to compile the source have called for.
#[derive(Clone, Default)]
pub(crate) struct Guesses {
    /// The numbers of the `#if` conditions that the compiler evaluates otherwise than our preprocessor.
    pub flipped: BTreeSet<usize>,
    /// The declarations to cut down, by index.
    pub reduced: BTreeMap<usize, Reduced>,
    /// The lines of `FOUND_FILE` that did not compile, and are left out.
    pub rejected: BTreeSet<String>,
    /// Whether `int64_t` is `long long`, as under plain NVRTC, and not `long`, as under nvcc.
    pub long_long: bool,
}

#[derive(Default)]
pub(crate) struct Unit {
    pub text: String,
    /// The error that stopped preprocessing. It is reported unless the compiler finds a misjudged `#if`.
    pub stopped: Option<Error>,
    pub listing: Listing,
    #[cfg(feature = "build")]
    pub descriptions: super::Descriptions,
    /// For each use of a template kernel that gave no instance, the kernel and a note.
    pub unresolved: Vec<(String, String)>,
    /// The name and the place of each function that is no kernel, and whether it is the host's.
    pub functions: Vec<(String, String, bool)>,
    /// The lines of `FOUND_FILE`.
    pub found: Vec<String>,
    /// The declarations that can be cut down if the compiler refuses them, each class before its members.
    pub reducible: Vec<Reducible>,
    /// The host's functions and variables that kept code mentions, to explain an error with.
    pub host_names: Vec<HostName>,
    /// The headers that were left out.
    pub left_out: Vec<String>,
    /// Whether the user's code that is kept has the word `volatile`, other than after `asm`.
    pub has_volatile: bool,
    /// The options that make NVRTC take what nvcc and g++ always do.
    pub extensions: Vec<&'static str>,
    /// Whether the kept code uses one of the types that `Guesses::long_long` decides.
    pub uses_int64: bool,
    pub long_long: bool,
}

/// What the numbers in a compiler's output stand for.
#[derive(Default, miniserde::Serialize, miniserde::Deserialize)]
pub(crate) struct Listing {
    pub probed: Vec<Probed>,
    /// The names of each probed class's fields.
    pub records: Vec<Vec<String>>,
    /// An expression for each instance, and the names that it can be looked up with.
    pub instances: Vec<(String, Vec<String>)>,
}

pub(crate) struct HostName {
    pub name: String,
    pub place: String,
    /// The file and line where a kept function first uses the name, or empty.
    pub first_use: String,
    /// Whether the unit keeps a declaration of the name, so that only the linker finds a use of it.
    pub is_declared: bool,
}

/// A kept declaration that can be cut down to `reduction` if the compiler reports an error in it.
pub(crate) struct Reducible {
    pub index: usize,
    pub file: String,
    pub lines: RangeInclusive<u32>,
    pub names: Vec<String>,
    /// The names that it uses and that no kept declaration declares.
    pub unknown: BTreeSet<String>,
    pub tokens: usize,
    pub reduction: Reduced,
}

impl Unit {
    pub fn new(source: &Source, target: &Target, guesses: &Guesses) -> Result<Self> {
        let arena = Bump::new();
        let (expanded, outcome) = preprocess(&arena, source, target, &guesses.flipped);
        let program = outcome.and_then(|()| Program::read(&expanded, &source.name));
        let program = match program {
            Err(error @ Error::Compile { .. }) if expanded.asked_compiler => {
                return Ok(Self::stopped(&expanded, error, guesses));
            }
            other => other?,
        };
        let (unit, kept) = Self::extract(&arena, &program, source, target, guesses)?;
        // Only a retry reduces anything, and the attempt before it has made the check below.
        if !guesses.reduced.is_empty() {
            return Ok(unit);
        }
        // An `#if` on a library's unknown macro must give the same device code on either branch.
        for UnknownVersion { condition, place, name, header } in &expanded.unknown_versions {
            let flipped = guesses.flipped.range(..condition).chain([condition]).copied().collect();
            let (other, outcome) = preprocess(&arena, source, target, &flipped);
            let other = outcome.and_then(|()| Program::read(&other, &source.name));
            let first_try = Guesses::default();
            let other =
                other.and_then(|other| Self::extract(&arena, &other, source, target, &first_try));
            if other.is_ok_and(|(_, other)| other != kept) {
                let log = format!(
                    "{place}: error: device code depends on `{name}`, which would come from {header}, \
                     and such headers are left out; give its value with `CompileOptions::define`, or \
                     `#undef` it first if it has none"
                );
                return Err(Error::Compile { name: source.name.clone(), log });
            }
        }
        Ok(unit)
    }

    /// A unit for a source whose preprocessing failed. It has only the directives so far, so that
    /// the compiler can tell whether a misjudged `#if` caused the failure.
    fn stopped(expanded: &Expanded<'_>, error: Error, guesses: &Guesses) -> Self {
        let mut edits = super::edits::Edits::new(expanded.tokens.len());
        edits.set(0..expanded.tokens.len(), false);
        let text = format!(
            "{}{}#error {MISJUDGED}\n",
            prelude(guesses),
            edits.render(expanded, |_, implied| !implied)
        );
        Self { text, stopped: Some(error), ..Self::default() }
    }

    /// Makes the unit, and also returns the texts of the tokens that it keeps.
    fn extract<'a>(
        arena: &'a Bump,
        program: &Program<'_, 'a>,
        source: &Source,
        target: &Target,
        guesses: &Guesses,
    ) -> Result<(Self, Vec<&'a str>)> {
        let Program { expanded, syntax, .. } = program;
        let (found, unresolved) = instances::find(program);
        let named = source.options.instances.iter().flat_map(|name| lex(arena.alloc_str(name)));
        let wanted: Vec<_> = named
            .map(|token| token.text)
            .chain(found.iter().flat_map(|instance| instance.words.iter().copied()))
            .collect();
        let mut selection = Selection::make(program, &guesses.reduced, &wanted);
        let kept = || (0..syntax.tokens.len()).filter(|&at| selection.edits.kept[at]);
        if let Some(launch) =
            kept().find(|&at| syntax.text(at) == "<<<" && syntax.before(at) != "operator")
        {
            let reason = format!(
                "{} launches a kernel from device code; launch it from the host",
                expanded.place(&syntax.tokens[launch])
            );
            return Err(Error::Unsupported { what: "dynamic parallelism", reason });
        }
        let is_undecoded = |&at: &usize| syntax.text(at).contains(char::REPLACEMENT_CHARACTER);
        if let Some(literal) = kept().find(is_undecoded) {
            let place = expanded.place(&syntax.tokens[literal]);
            let log = format!(
                "{place}: error: this literal holds a byte that is not UTF-8; save the file as UTF-8, or write the byte as `\\x..`"
            );
            return Err(Error::Compile { name: source.name.clone(), log });
        }
        if let Some(log) = selection.hidden_from_traits() {
            return Err(Error::HostCode { name: source.name.clone(), log });
        }
        let has_volatile = kept().any(|at| {
            syntax.text(at) == "volatile"
                && syntax.text(at + 1) != "("
                && syntax.tokens[at].file >= FIRST_USER_FILE
        });
        let kept: Vec<_> = kept().map(|at| syntax.text(at)).collect();
        let habits = casts::of_kernels(program, &selection);
        dialect::adapt(program, &selection.kept, &mut selection.edits);
        linking::keep_apart(program, &mut selection.edits)
            .map_err(|log| Error::Compile { name: source.name.clone(), log })?;
        if !target.is_gpu {
            dialect::adapt_for_cpu(program, &mut selection.edits)
                .and_then(|()| order::spell_out(program, &mut selection.edits))
                .map_err(|log| Error::Compile { name: source.name.clone(), log })?;
        }
        #[cfg_attr(not(feature = "build"), allow(unused_mut))]
        let mut probes = Probes::add(program, &mut selection, &habits, source.describes);
        #[cfg(feature = "build")]
        let descriptions = source
            .describes
            .then(|| super::Descriptions::add(program, &mut selection, &mut probes));
        let Probes { probed, records, preamble, .. } = probes;

        let used = selection.mentioned.iter().chain(&expanded.unknown);
        let is_used = |header: &str| {
            let starts = headers::device_names(header).unwrap_or_default();
            let is_theirs = |name: &str| program.declared(name).next().is_some();
            used.clone()
                .any(|name| starts.iter().any(|start| name.starts_with(start)) && !is_theirs(name))
        };
        // Most of a compile's time can go to a header that only host code needs.
        let passes = |header: &str, implied: bool| {
            !implied && (!selection.prunes || headers::is_quick(header)) || is_used(header)
        };
        let mut unit = Self {
            text: [prelude(guesses), preamble, selection.edits.render(expanded, passes)].concat(),
            listing: Listing { probed, records, instances: vec![] },
            unresolved: unresolved
                .into_iter()
                .map(|unresolved| (unresolved.kernel, unresolved.note))
                .collect(),
            left_out: expanded.left_out.clone(),
            has_volatile,
            extensions: extensions(&kept),
            uses_int64: kept.contains(&"DEVSESSION_INT64"),
            long_long: guesses.long_long,
            ..Self::default()
        };
        unit.note_declarations(program, &selection);
        unit.list(
            source,
            expanded,
            found.into_iter().map(|instance| (instance.words.join(" "), instance.names)),
            guesses,
        );
        #[cfg(feature = "build")]
        if let Some(descriptions) = descriptions {
            unit.text += &descriptions.of_variables(&unit.listing.probed, &unit.found);
            unit.descriptions = descriptions;
        }
        Ok((unit, kept))
    }

    /// Fills in `host_names` and `reducible`, by which the compiler's errors are traced to declarations.
    fn note_declarations(&mut self, program: &Program<'_, '_>, selection: &Selection<'_, '_, '_>) {
        let Program { expanded, syntax, declarations, .. } = program;
        let mut first_uses = HashMap::new();
        for function in (0..declarations.len())
            .filter(|&index| selection.kept[index] && program.sides[index] != Side::Host)
        {
            declarations[function]
                .body
                .clone()
                .into_iter()
                .flatten()
                .for_each(|at| _ = first_uses.entry(syntax.text(at)).or_insert(at));
        }
        for (index, declaration) in
            declarations.iter().enumerate().filter(|&(index, _)| !program.is_ours(index))
        {
            let (is_host, is_kept) = (program.sides[index] == Side::Host, selection.kept[index]);
            if declaration.kind == Kind::Function
                && declaration.scope.class.is_none()
                && !program.is_kernel(index)
            {
                self.functions.push((
                    program.path(index, declaration.name(syntax), false),
                    program.place(index),
                    is_host,
                ));
            }
            let is_in_kept = declaration.scope.class.is_none_or(|class| selection.kept[class]);
            let is_absent = !is_kept
                && (is_host || reduction::is_about_host_class(program, index))
                && program.owner(declaration).is_none();
            if is_in_kept && (is_host && is_kept || is_absent) {
                let names = declaration.names.iter().filter(|name| {
                    is_kept || selection.has_word(name) && !program.classes.contains(*name)
                });
                self.host_names.extend(names.map(|name| {
                    HostName {
                        name: name.to_string(),
                        place: program.place(index),
                        first_use: first_uses
                            .get(name)
                            .map_or(String::new(), |&at| expanded.place(&syntax.tokens[at])),
                        is_declared: is_kept,
                    }
                }));
            }
            let Some(reduction) = selection.reduction(index) else { continue };
            let [first, last] =
                [declaration.tokens.start, declaration.tokens.end - 1].map(|at| syntax.tokens[at]);
            let words = declaration
                .tokens
                .clone()
                .filter(|&at| selection.edits.kept[at] && syntax.is_name(at))
                .map(|at| syntax.text(at));
            self.reducible.push(Reducible {
                index,
                file: expanded.files[first.file as usize].clone(),
                lines: first.line..=last.line,
                names: declaration.names.iter().map(|name| name.to_string()).collect(),
                unknown: words
                    .filter(|word| !program.named(word).any(|other| selection.kept[other]))
                    .map(String::from)
                    .collect(),
                tokens: declaration.tokens.len(),
                reduction,
            });
        }
    }

    /// Appends the probes of the variables and of the instances.
    fn list(
        &mut self,
        source: &Source,
        expanded: &Expanded<'_>,
        found: impl Iterator<Item = (String, Vec<String>)>,
        guesses: &Guesses,
    ) {
        let (start, Listing { probed, instances, .. }) = (self.text.len(), &mut self.listing);
        self.text += "DEVSESSION_LIST_BEGIN\n#line 1 \"<instances>\"\n";
        for name in &source.options.instances {
            _ = writeln!(self.text, "DEVSESSION_INSTANCE({}, ::{name})", instances.len());
            instances.push((format!("::{name}"), vec![name.trim().into()]));
        }
        let found_start = self.text.len();
        let mut seen = guesses.rejected.clone();
        for (number, Probed { paths: [path, _], kind, .. }) in probed.iter().enumerate() {
            if *kind != ProbedKind::Kernel && seen.insert(path.clone()) {
                _ = writeln!(self.text, "DEVSESSION_VARIABLE({number}, ::{path})");
                self.found.push(path.clone());
            }
        }
        for (expression, names) in found {
            if seen.insert(expression.clone()) {
                _ = writeln!(self.text, "DEVSESSION_INSTANCE({}, {expression})", instances.len());
                self.found.push(expression.clone());
                instances.push((expression, names));
            } else if guesses.rejected.contains(&expression) {
                let kernel = expression.split('<').next().unwrap_or_default().replace(' ', "");
                let note = format!(
                    "the source's own `{}` does not compile here",
                    expression.replace(' ', "")
                );
                self.unresolved.push((kernel.trim_start_matches("::").into(), note));
            } else if let Some((_, known)) =
                instances.iter_mut().find(|(known, _)| *known == expression)
            {
                known.extend(names);
            }
        }
        // These names come from expanded tokens, so a macro must not expand them again.
        let words = self.found.iter().flat_map(|line| line.split([' ', ':']));
        let shadowed: String = words
            .filter(|word| expanded.macros.contains(word))
            .map(|word| format!("#undef {word}\n"))
            .collect();
        self.text.insert_str(found_start, &format!("{shadowed}#line 1 \"{FOUND_FILE}\"\n"));
        self.text += "DEVSESSION_LIST_END\n";
        if self.found.is_empty() && instances.is_empty() {
            self.text.truncate(start);
        }
    }
}

fn extensions(kept: &[&str]) -> Vec<&'static str> {
    let is_designated = kept.windows(2).any(|pair| pair == ["{", "."]);
    let cpp20 = (is_designated || kept.contains(&"no_unique_address")).then_some("-std=c++20");
    let int128 = kept
        .iter()
        .any(|word| word.starts_with("__int128") || *word == "__uint128_t")
        .then_some("--device-int128");
    cpp20.into_iter().chain(int128).collect()
}

fn prelude(guesses: &Guesses) -> String {
    let long = if guesses.long_long { "long long" } else { "long" };
    format!("#define DEVSESSION_INT64 {long}\n#include \"devsession/prelude.h\"\n")
}
