//! Gathers a source's files, so that it compiles the same where none of them exists.
//!
//! Each `#include` is resolved here, once, also in the branches that no condition takes, since the
//! source may be compiled for a device that nobody named.

use super::files::{Include, given_text, real_path, tidy_text};
use super::reader::preprocess;
use crate::Result;
use crate::source::input::Source;
use crate::source::lexer::{lex, splice};
use crate::source::target::Target;
use crate::types::limits::INCLUDES;
use std::collections::BTreeSet;
use std::path::PathBuf;

/// What becomes a `Bundled`.
pub(crate) struct Gathered {
    /// Each path that leads to it.
    pub paths: Vec<PathBuf>,
    /// Its canonical path, or `None` for a header that came as text.
    pub real: Option<PathBuf>,
    pub text: String,
    pub includes: BTreeSet<(String, bool, usize)>,
    pub is_linked: bool,
}

/// The source's own file comes first. A name that a macro gives is followed as it is for `targets`.
pub(crate) fn gather(source: &Source, targets: &[Target]) -> Result<Vec<Gathered>> {
    let computed = targets.iter().flat_map(|target| {
        preprocess(&bumpalo::Bump::new(), source, target, &BTreeSet::new()).0.computed_includes
    });
    let (computed, mut files): (Vec<_>, _) = (computed.collect(), vec![]);
    for path in source.path.iter().chain(&source.options.linked) {
        let index = add(&mut files, path.clone(), source)?;
        files[index].is_linked = index > 0;
    }
    let mut next = 0;
    while let Some(file) = files.get(next) {
        let (from, spliced) = (file.paths[0].clone(), splice(&file.text));
        let tokens = lex(&spliced);
        let operands =
            (1..tokens.len()).filter_map(|at| match [at - 1, at].map(|at| tokens[at].text) {
                ["#", "include" | "include_next"] | ["__has_include", "("] => {
                    Some(&tokens[at + 1..])
                }
                _ => None,
            });
        let of_macros = computed.iter().filter(|(path, _)| file.paths.contains(path));
        let includes: Vec<_> = operands
            .filter_map(Include::parse)
            .chain(of_macros.map(|(_, include)| include.clone()))
            .collect();
        for include in includes {
            // The compile reports a header that can't be read, if it needs that one.
            let found = include.find(Some(&from), source);
            if let Some(index) = found.and_then(|path| add(&mut files, path, source).ok()) {
                files[next].includes.insert((include.name, include.quoted, index));
            }
        }
        INCLUDES.check(files.len())?;
        next += 1;
    }
    Ok(files)
}

fn add(files: &mut Vec<Gathered>, path: PathBuf, source: &Source) -> Result<usize> {
    let given = given_text(&path, source);
    let real = given.is_none().then(|| real_path(&path, source)).transpose()?;
    let is_same = |file: &Gathered| file.real == real && (real.is_some() || file.paths[0] == path);
    if let Some(index) = files.iter().position(is_same) {
        files[index].paths.push(path);
        return Ok(index);
    }
    let text = tidy_text(&path, given)?;
    let (paths, includes) = (vec![path], BTreeSet::new());
    files.push(Gathered { paths, real, text, includes, is_linked: false });
    Ok(files.len() - 1)
}
