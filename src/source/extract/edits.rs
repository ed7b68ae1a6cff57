//! Writes the tokens that are kept back as text, on the user's own lines and columns.

use crate::source::lexer::Token;
use crate::source::preprocess::expanded::{Directive, Expanded, Role};
use std::collections::BTreeMap;
use std::fmt::Write;
use std::ops::Range;

/// A gap of fewer lines than this is written as empty lines, and a longer one as a `#line`.
const MAX_EMPTY_LINES: u32 = 8;
/// A wider gap within a line is cut to this.
const MAX_GAP: u32 = 200;

pub(super) struct Edits {
    pub kept: Vec<bool>,
    /// Text to put before a token, whether or not that is kept.
    inserted: BTreeMap<usize, String>,
    /// Likewise, to put after one.
    appended: BTreeMap<usize, String>,
}

impl Edits {
    pub fn new(tokens: usize) -> Self {
        Self { kept: vec![true; tokens], inserted: BTreeMap::new(), appended: BTreeMap::new() }
    }

    pub fn set(&mut self, range: Range<usize>, kept: bool) {
        self.kept.get_mut(range).into_iter().for_each(|tokens| tokens.fill(kept));
    }

    pub fn insert(&mut self, before: usize, text: &str) {
        _ = write!(self.inserted.entry(before).or_default(), "{text} ");
    }

    pub fn append(&mut self, after: usize, text: &str) {
        _ = write!(self.appended.entry(after).or_default(), " {text}");
    }

    /// Puts text around these tokens, and around what has been put beside them.
    pub fn surround(&mut self, range: Range<usize>, before: &str, after: &str) {
        self.inserted.entry(range.start).or_default().insert_str(0, before);
        self.append(range.end - 1, after);
    }

    /// Removes these tokens with what has been put beside them, and returns the text of all that.
    pub fn take(&mut self, tokens: &[Token<'_>], range: Range<usize>) -> String {
        let text = self.words(tokens, range.clone());
        range.clone().for_each(|at| _ = (self.inserted.remove(&at), self.appended.remove(&at)));
        self.set(range, false);
        text
    }

    fn words(&self, tokens: &[Token<'_>], range: Range<usize>) -> String {
        let words = range.flat_map(|at| {
            let [before, after] =
                [&self.inserted, &self.appended].map(|all| all.get(&at).map(String::as_str));
            [before, self.kept[at].then_some(tokens[at].text), after]
        });
        words.flatten().collect::<Vec<_>>().join(" ")
    }

    /// Writes the kept tokens and the insertions as text. `passes` says which toolkit headers to
    /// include. A macro's use is written as the user wrote it, unless its expansion was edited. So
    /// the compiler has the last word on what it means, and can quote it in an error.
    pub fn render(&self, expanded: &Expanded<'_>, passes: impl Fn(&str, bool) -> bool) -> String {
        let mut out =
            Writer { files: &expanded.files, text: String::new(), file: None, line: 0, column: 0 };
        let (mut calls, mut directives) =
            (expanded.calls.iter().peekable(), expanded.directives.iter().peekable());
        let mut at = 0;
        loop {
            while let Some(directive) = directives.next_if(|directive| directive.before <= at) {
                let is_wanted = match &directive.role {
                    Role::Always => true,
                    Role::WithNextToken => self.kept.get(at) == Some(&true),
                    Role::Header { name, implied } => passes(name, *implied),
                };
                is_wanted.then(|| out.directive(directive));
            }
            let call = calls.next_if(|call| call.expansion.start == at);
            let range = call.map_or(at..at + 1, |call| call.expansion.clone());
            let Some(kept) = self.kept.get(range.clone()) else { return out.text + "\n" };
            at = range.end;
            let is_edited =
                self.inserted.range(range.clone()).any(|(&before, _)| before > range.start)
                    || self.appended.range(range.clone()).any(|(&after, _)| after + 1 < range.end);
            let written = match call {
                None => &expanded.tokens[range.clone()],
                Some(call)
                    if !call.is_private
                        && !is_edited
                        && kept.windows(2).all(|pair| pair[0] == pair[1]) =>
                {
                    &call.written
                }
                Some(call) => {
                    call.frozen
                        .iter()
                        .for_each(|(name, _)| out.own_line(&format!("#undef {name}")));
                    out.aside(&call.written[0], &self.words(&expanded.tokens, range));
                    call.frozen
                        .iter()
                        .for_each(|(_, text)| out.own_line(&format!("#define {text}")));
                    continue;
                }
            };
            if let Some(text) = self.inserted.get(&range.start).filter(|_| !range.is_empty()) {
                out.aside(&written[0], text);
            }
            if kept.first() == Some(&true) {
                written.iter().for_each(|token| out.token(token));
            }
            if let Some(text) = range.last().and_then(|last| self.appended.get(&last)) {
                out.aside(&written[written.len() - 1], text);
            }
        }
    }
}

struct Writer<'f> {
    files: &'f [String],
    text: String,
    /// Where the compiler takes the end of the text to be. `None` asks for a `#line`.
    file: Option<u32>,
    line: u32,
    column: u32,
}

impl Writer<'_> {
    fn go_to(&mut self, file: u32, line: u32) {
        match line
            .checked_sub(self.line)
            .filter(|&gap| gap < MAX_EMPTY_LINES && self.file == Some(file))
        {
            Some(0) => return,
            Some(gap) => self.text.extend((0..gap).map(|_| '\n')),
            None => {
                _ = write!(
                    self.text,
                    "\n#line {} \"{}\"\n",
                    line.clamp(1, i32::MAX as u32),
                    self.files[file as usize]
                )
            }
        }
        (self.file, self.line, self.column) = (Some(file), line, 0);
    }

    fn token(&mut self, token: &Token<'_>) {
        self.go_to(token.file, token.line);
        // A header may be included twice in a row, so a column may lie before the previous one.
        let gap = token.column.checked_sub(self.column).unwrap_or(1).min(MAX_GAP);
        self.text.extend((0..gap).map(|_| ' '));
        self.text.push_str(token.text);
        self.column = token.column + token.text.len() as u32;
        if token.text.contains('\n') {
            self.file = None;
        }
    }

    /// Writes text of our own under the token's line number, but on a separate line from the user's code.
    fn aside(&mut self, token: &Token<'_>, text: &str) {
        if !text.is_empty() {
            self.file = None;
            self.go_to(token.file, token.line);
            self.text.push_str(text);
            self.file = None;
        }
    }

    fn directive(&mut self, directive: &Directive) {
        if self.column > 0 {
            self.file = None;
        }
        self.go_to(directive.file, directive.line);
        self.text.push_str(&directive.text);
        self.text.push('\n');
        self.line = self.line.wrapping_add(1 + directive.text.matches('\n').count() as u32);
    }

    fn own_line(&mut self, text: &str) {
        _ = write!(self.text, "\n{text}");
        self.file = None;
    }
}
