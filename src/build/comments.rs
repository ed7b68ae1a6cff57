//! Finds the comment of a declaration, and writes it as documentation in which it stays plain text.

use crate::source::Source;
use crate::source::extract::Written;
use crate::source::lexer::{Token, lex};
use crate::source::preprocess::bundle::Gathered;
use crate::source::text::quotable;
use std::collections::HashMap;

/// The text and the tokens of each file, by the name that places give.
pub(super) struct Comments<'a>(HashMap<String, (&'a str, Vec<Token<'a>>)>);

impl<'a> Comments<'a> {
    pub fn new(source: &Source, files: &'a [Gathered]) -> Self {
        let mut by_name = HashMap::new();
        for (index, file) in files.iter().enumerate() {
            let names = file.paths.iter().map(|path| quotable(&path.to_string_lossy()));
            for name in names.chain((index == 0).then(|| source.name.clone())) {
                by_name.entry(name).or_insert_with(|| (&*file.text, lex(&file.text)));
            }
        }
        Self(by_name)
    }

    /// The comment above the declaration, or else at the end of its line, as attributes. A part that is on the
    /// same line as its `whole` has none.
    pub fn doc(&self, written: &Written, whole: Option<&Written>, indent: &str) -> String {
        let places = written
            .places
            .iter()
            .filter(|place| whole.is_none_or(|whole| !whole.places.contains(place)));
        let mut found = places.filter_map(|(file, line)| Some(beside(self.0.get(file)?, *line)));
        let comments = found.find(|comments| !comments.is_empty()).unwrap_or_default();
        let lines: Vec<_> =
            comments.iter().flat_map(|comment| comment.lines()).map(as_text).collect();
        let text = lines.join("\n");
        text.trim()
            .lines()
            .map(|line| format!("{indent}#[doc = {:?}]\n", format!(" {line}")))
            .collect()
    }
}

fn beside<'a>((text, tokens): &(&'a str, Vec<Token<'a>>), line: u32) -> Vec<&'a str> {
    let offset = |token: &Token<'_>| token.text.as_ptr().addr() - text.as_ptr().addr();
    // The space and the comments before the first token from this line on, after what ends the line before.
    let gap = |line: u32| {
        let next = tokens.partition_point(|token| token.line < line);
        let start = tokens[..next].last().map_or(0, |last| offset(last) + last.text.len());
        let all = comments(&text[start..tokens.get(next).map_or(text.len(), offset)]);
        let trailing = all.iter().take_while(|(breaks, _)| *breaks == 0 && next > 0).count();
        (all, trailing)
    };
    let (before, trailing) = gap(line);
    let after_blank = before.iter().rposition(|(breaks, _)| *breaks > 1).unwrap_or(trailing);
    let (after, trailing) = gap(line.saturating_add(1));
    let found = [&before[after_blank..], &after[..trailing]].map(|comments| {
        comments.iter().map(|(_, comment)| *comment).filter(|comment| !comment.is_empty()).collect()
    });
    found.into_iter().find(|comments: &Vec<_>| !comments.is_empty()).unwrap_or_default()
}

/// Each comment in a gap between tokens, with how many line breaks come before it. The last is empty.
fn comments(mut gap: &str) -> Vec<(usize, &str)> {
    let mut found = vec![];
    loop {
        let rest = gap.trim_start();
        let len = match rest.strip_prefix("/*") {
            Some(inside) => inside.find("*/").map(|end| end + 4),
            None => rest.find('\n'),
        };
        let (comment, after) = rest.split_at(len.unwrap_or(rest.len()));
        found.push((gap[..gap.len() - rest.len()].matches('\n').count(), comment));
        if comment.is_empty() {
            return found;
        }
        gap = after;
    }
}

/// A comment's line without its marks. It has no indentation and no Markdown, so no part of it becomes a doctest.
fn as_text(line: &str) -> String {
    let line = line.trim().trim_end_matches("*/").trim_start_matches(['/', '*', '!']);
    let words = line.strip_prefix("< ").unwrap_or(line).split_whitespace();
    let escaped = |c: char| "\\`*_[]<>#&~|".contains(c).then_some('\\').into_iter().chain([c]);
    words.collect::<Vec<_>>().join(" ").chars().flat_map(escaped).collect()
}
