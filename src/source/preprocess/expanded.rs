//! What preprocessing gives: one run of tokens, and what is needed to write any part of it back as
//! the user wrote it.

use super::files::Include;
use crate::source::lexer::{Token, spell};
use std::collections::HashSet;
use std::ops::Range;
use std::path::PathBuf;

/// In `Expanded::files`, the files before this index are the library's own.
pub(crate) const FIRST_USER_FILE: u32 = 2;

#[derive(Default)]
pub(crate) struct Expanded<'a> {
    pub tokens: Vec<Token<'a>>,
    pub files: Vec<String>,
    pub linked: Vec<Linked>,
    /// The uses of macros, in the order of the tokens.
    pub calls: Vec<Call<'a>>,
    /// The directives to pass on to the compiler, in the order of the tokens.
    pub directives: Vec<Directive>,
    /// The system's and the toolkit's headers that the compiler is not given.
    pub left_out: Vec<String>,
    /// The undefined names that conditions asked about.
    pub unknown: Vec<&'a str>,
    /// The macros that are defined at the end.
    pub macros: HashSet<&'a str>,
    pub unknown_versions: Vec<UnknownVersion>,
    /// Whether a condition was about a name that only the compiler could have defined.
    pub asked_compiler: bool,
    /// Each `#include` whose name a macro gave, with the file that has it.
    pub computed_includes: Vec<(PathBuf, Include)>,
}

/// A file from `CompileOptions::link`, with its headers.
pub(crate) struct Linked {
    pub tokens: Range<usize>,
    /// The headers whose tokens came with an earlier file, by their index in `files`.
    pub repeated: Vec<u32>,
}

/// A macro's use in running text.
pub(crate) struct Call<'a> {
    pub written: Vec<Token<'a>>,
    pub expansion: Range<usize>,
    /// Whether the compiler would expand the use differently, so that it must be given our expansion.
    pub is_private: bool,
    /// The name and definition of each macro that is left in its own expansion, and must not expand again.
    pub frozen: Vec<(&'a str, String)>,
}

pub(crate) struct Directive {
    /// The index of the token that the directive comes before.
    pub before: usize,
    pub file: u32,
    pub line: u32,
    pub text: String,
    pub role: Role,
}

pub(crate) enum Role {
    Always,
    /// A pragma that is about the token after it.
    WithNextToken,
    /// An `#include` of a toolkit header. It is `implied` if the source includes it only through another.
    Header {
        name: String,
        implied: bool,
    },
}

/// An `#if` on a library's macro, whose value is unknown because the header was left out.
pub(crate) struct UnknownVersion {
    pub condition: usize,
    pub place: String,
    pub name: String,
    pub header: String,
}

impl Expanded<'_> {
    /// Such as `kernel.cu:12`.
    pub fn place(&self, token: &Token<'_>) -> String {
        format!("{}:{}", self.files[token.file as usize], token.line)
    }

    /// These tokens, with the macros that lie wholly among them as they were written.
    pub fn as_written(&self, range: Range<usize>) -> String {
        let (mut written, mut at) = (vec![], range.start);
        let first = self.calls.partition_point(|call| call.expansion.start < range.start);
        for call in self.calls[first..].iter().take_while(|call| call.expansion.end <= range.end) {
            written.extend(self.tokens[at..call.expansion.start].iter().chain(&call.written));
            at = call.expansion.end;
        }
        written.extend(&self.tokens[at..range.end]);
        spell(&written)
    }
}
