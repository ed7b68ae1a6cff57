//! What preprocessing gives: one run of tokens, and what is needed to write any part of it back as
//! the user wrote it.

use super::lexer::{Token, spell};
use std::collections::HashSet;
use std::ops::Range;

/// The files before this one are the library's own.
pub(crate) const FIRST_USER_FILE: u32 = 2;

#[derive(Default)]
pub(crate) struct Expanded<'a> {
    pub tokens: Vec<Token<'a>>,
    pub files: Vec<String>,
    /// In order.
    pub calls: Vec<Call<'a>>,
    /// In order.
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
}

/// A macro's use in running text.
pub(crate) struct Call<'a> {
    pub written: Vec<Token<'a>>,
    pub expansion: Range<usize>,
    /// Whether the compiler would expand it to something else.
    pub is_private: bool,
    /// The names and the definitions of the macros that the expansion names and must not expand.
    pub frozen: Vec<(&'a str, String)>,
}

pub(crate) struct Directive {
    /// The token that it comes before.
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
    /// An `#include` of the toolkit's header of this name. An `implied` one is what another brings.
    Header {
        name: String,
        implied: bool,
    },
}

/// A condition on a version that only a header which was left out could have defined.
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
