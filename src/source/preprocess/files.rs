//! Finds and reads the user's own headers.

use crate::source::input::Source;
use crate::source::lexer::{Token, lex, spell, splice};
use crate::source::{headers, text};
use crate::types::limits::{ALL_SOURCE_BYTES, INCLUDES, SOURCE_BYTES};
use crate::{Error, Result};
use bumpalo::Bump;
use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

/// The folder that headers which were given as text count as being in.
const GIVEN: &str = "<given>";

/// The operand of an `#include`.
#[derive(Clone)]
pub(crate) struct Include {
    pub name: String,
    pub quoted: bool,
}

impl Include {
    pub fn parse(tokens: &[Token<'_>]) -> Option<Self> {
        let first = tokens.first()?.text;
        if first == "<" {
            let close = tokens.iter().position(|token| token.text == ">")?;
            return Some(Self { name: spell(&tokens[1..close]), quoted: false });
        }
        Some(Self { name: first.strip_prefix('"')?.strip_suffix('"')?.into(), quoted: true })
    }

    /// The header's path, unless it is the system's or the toolkit's. `from` is the including file.
    pub fn find(&self, from: Option<&Path>, source: &Source) -> Option<PathBuf> {
        if let Some(from) = from.and_then(|from| source.bundled(from)) {
            let mut known = from.includes.iter();
            let found =
                known.find(|(name, quoted, _)| (*name, *quoted) == (&self.name, self.quoted));
            return Some(source.bundle.get(found?.2)?.name.into());
        }
        let is_known = headers::is_known(&self.name);
        let beside_given =
            from.and_then(|from| from.strip_prefix(GIVEN).ok()?.parent()).filter(|_| self.quoted);
        let given = beside_given
            .into_iter()
            .chain([Path::new("")])
            .map(|folder| Path::new(GIVEN).join(folder).join(&self.name));
        if let Some(path) =
            given.map(|path| without_dots(&path)).find(|path| given_text(path, source).is_some())
        {
            return Some(path);
        }
        let beside = from.and_then(Path::parent);
        let named = source.options.include_dirs.iter().map(PathBuf::as_path);
        let named = named.filter(|folder| {
            !(is_known && headers::is_system_folder(folder) || headers::is_framework(&self.name))
        });
        // These folders come after those that nvcc searches, so the user need not name the source's own.
        let near = beside.into_iter().chain(source.path.as_deref().and_then(Path::parent));
        let near = near.filter(|_| self.quoted || !is_known);
        // An absolute name replaces the folder that it is joined to.
        let root = Path::new(&self.name).is_absolute().then_some(Path::new("/"));
        let folders =
            beside.filter(|_| self.quoted).into_iter().chain(named).chain(near).chain(root);
        // A header of the user's may wrap another of the same name.
        let mut paths = folders.map(|folder| folder.join(&self.name));
        paths.find(|path| (self.quoted || Some(&**path) != from) && path.exists() && !path.is_dir())
    }

    /// What to do about a header that is nowhere.
    pub fn remedy(&self, from: Option<&Path>, source: &Source) -> String {
        let named = source.options.include_dirs.iter().map(PathBuf::as_path);
        let mut folders = [from, source.path.as_deref()]
            .into_iter()
            .filter_map(|file| file?.parent())
            .chain(named);
        let in_any_case = |folder: &Path| {
            self.name.split(['/', '\\']).try_fold(PathBuf::new(), |path, part| {
                let entries =
                    folder.join(&path).read_dir().ok()?.flatten().map(|entry| entry.file_name());
                Some(
                    path.join(
                        entries
                            .chain([".", ".."].map(Into::into))
                            .find(|name| name.eq_ignore_ascii_case(part))?,
                    ),
                )
            })
        };
        match folders.find_map(in_any_case) {
            Some(path) => format!(
                "there is {path:?}; here letter case counts, and only `/` separates folders"
            ),
            None => "name its folder in `CompileOptions::include_dir`".into(),
        }
    }
}

fn without_dots(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut plain, part| {
        if part == Component::ParentDir {
            _ = plain.pop()
        } else {
            plain.push(part)
        }
        plain
    })
}

/// The one path that all ways to a file share.
pub(super) fn real_path(path: &Path, source: &Source) -> Result<PathBuf> {
    match given_text(path, source) {
        Some(_) => Ok(path.into()),
        None => path.canonicalize().map_err(|error| Error::file(path, error)),
    }
}

/// The text of a bundled file or of a header from `CompileOptions::header`, if the path is one's.
pub(super) fn given_text<'s>(path: &Path, source: &'s Source) -> Option<&'s str> {
    if let Some(file) = source.bundled(path) {
        return Some(file.text);
    }
    let name = path.strip_prefix(GIVEN).ok()?;
    source
        .options
        .headers
        .iter()
        .rfind(|(given, _)| without_dots(Path::new(given)) == name)
        .map(|(_, text)| &**text)
}

/// The `given` text, or else the file's, as the compilers get it.
pub(super) fn tidy_text(path: &Path, given: Option<&str>) -> Result<String> {
    match given {
        Some(text) => text::tidy(text),
        None => text::tidy(&text::decode(&text::read(path, &SOURCE_BYTES)?)),
    }
}

/// The files that have been read, each once.
pub(super) struct Files<'a> {
    arena: &'a Bump,
    read: HashMap<PathBuf, Rc<[Token<'a>]>>,
    bytes: usize,
}

impl<'a> Files<'a> {
    pub fn new(arena: &'a Bump) -> Self {
        Self { arena, read: HashMap::new(), bytes: 0 }
    }

    /// The tokens of text that `text::tidy` gave.
    pub fn tokens(&self, text: &str) -> Rc<[Token<'a>]> {
        lex(self.arena.alloc_str(&splice(text))).into()
    }

    pub fn read(&mut self, path: &Path, given: Option<&str>) -> Result<Rc<[Token<'a>]>> {
        if let Some(known) = self.read.get(path) {
            return Ok(known.clone());
        }
        INCLUDES.check(self.read.len() + 1)?;
        let text = tidy_text(path, given).map_err(|error| match error {
            Error::Invalid { reason, .. } => Error::file(path, reason),
            other => other,
        })?;
        self.bytes += text.len();
        ALL_SOURCE_BYTES.check(self.bytes)?;
        let tokens = self.tokens(&text);
        Ok(self.read.entry(path.into()).or_insert(tokens).clone())
    }
}
