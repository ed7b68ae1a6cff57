//! Finds and reads the user's own headers.

use super::lexer::{Token, lex, spell, splice};
use crate::Result;
use crate::source::input::Source;
use crate::source::{headers, text};
use crate::types::limits::{ALL_SOURCE_BYTES, INCLUDES, SOURCE_BYTES};
use bumpalo::Bump;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

/// The operand of an `#include`.
pub(super) struct Include {
    pub name: String,
    quoted: bool,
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
        let is_known = headers::is_known(&self.name);
        let beside = from.and_then(Path::parent);
        let named = source.options.include_dirs.iter().map(PathBuf::as_path);
        let named = named.filter(|folder| !(is_known && headers::is_system_folder(folder)));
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

    pub fn read(&mut self, path: &Path) -> Result<Rc<[Token<'a>]>> {
        if let Some(known) = self.read.get(path) {
            return Ok(known.clone());
        }
        INCLUDES.check(self.read.len() + 1)?;
        let text = text::tidy(&text::decode(&text::read(path, &SOURCE_BYTES)?))?;
        self.bytes += text.len();
        ALL_SOURCE_BYTES.check(self.bytes)?;
        let tokens = self.tokens(&text);
        Ok(self.read.entry(path.into()).or_insert(tokens).clone())
    }
}
