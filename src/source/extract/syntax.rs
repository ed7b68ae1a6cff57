//! The little of C++'s grammar that finds where a declaration ends and what it names.
//!
//! It knows no types, so it goes by the shape of the text. Every function accepts any tokens and
//! moves forward, and a declaration that is misread is at worst refused by the compiler.

use crate::source::lexer::Token;
use crate::source::preprocess::expanded::Expanded;
use crate::types::limits::NESTING;
use crate::{Error, Result};
use std::ops::Range;

/// A `<` that is not closed within this many tokens is taken for a comparison, and not for a template's.
const MAX_ANGLE_TOKENS: usize = 4096;

pub(super) fn is_type_keyword(word: &str) -> bool {
    matches!(
        word,
        "void"
            | "bool"
            | "char"
            | "short"
            | "int"
            | "long"
            | "float"
            | "double"
            | "signed"
            | "unsigned"
            | "auto"
            | "wchar_t"
            | "char16_t"
            | "char32_t"
            | "__int128"
            | "concept"
    )
}

fn is_specifier(word: &str) -> bool {
    matches!(
        word,
        "const"
            | "volatile"
            | "static"
            | "extern"
            | "inline"
            | "constexpr"
            | "consteval"
            | "constinit"
            | "typedef"
            | "virtual"
            | "friend"
            | "explicit"
            | "mutable"
            | "register"
            | "thread_local"
            | "typename"
            | "template"
            | "requires"
            | "__restrict__"
            | "__restrict"
            | "__inline__"
            | "__inline"
            | "__forceinline__"
            | "__noinline__"
            | "__extension__"
            | "__host__"
            | "__device__"
            | "__global__"
            | "__constant__"
            | "__shared__"
            | "__managed__"
            | "__grid_constant__"
    )
}

/// Words whose parentheses are no parameter list.
fn is_attribute(word: &str) -> bool {
    matches!(
        word,
        "__attribute__"
            | "__launch_bounds__"
            | "__maxnreg__"
            | "__cluster_dims__"
            | "__align__"
            | "__builtin_align__"
            | "alignas"
            | "__declspec"
            | "decltype"
            | "typeof"
            | "__typeof__"
            | "asm"
            | "__asm__"
            | "_Pragma"
            | "explicit"
            | "requires"
    )
}

pub(super) fn is_keyword(word: &str) -> bool {
    is_type_keyword(word)
        || is_specifier(word)
        || is_attribute(word)
        || matches!(
            word,
            "struct"
                | "class"
                | "union"
                | "enum"
                | "sizeof"
                | "alignof"
                | "true"
                | "false"
                | "nullptr"
                | "static_assert"
                | "operator"
                | "noexcept"
                | "return"
                | "else"
                | "case"
        )
}

pub(super) struct Syntax<'t, 'a> {
    pub tokens: &'t [Token<'a>],
    /// For each opening bracket, where it closes.
    closers: Vec<u32>,
}

/// A `struct`, `class`, `union` or `enum` among a declaration's specifiers.
#[derive(Clone)]
pub(super) struct Tag {
    pub key: usize,
    pub name: Option<usize>,
    /// Where the bases start, or else the body.
    pub after_name: usize,
    /// Between its braces.
    pub body: Option<Range<usize>>,
}

/// Specifiers and one declarator, up to its name.
#[derive(Default)]
pub(super) struct Head {
    pub name: Option<usize>,
    /// The classes and namespaces that the name is qualified with.
    pub qualifiers: Vec<usize>,
    pub tag: Option<Tag>,
    /// Between the parentheses that follow the name.
    pub params: Option<Range<usize>>,
    /// The token after the name and any template arguments.
    pub end: usize,
}

impl<'t, 'a> Syntax<'t, 'a> {
    pub fn new(expanded: &'t Expanded<'a>, name: &str) -> Result<Self> {
        let tokens = &expanded.tokens[..];
        let unpaired = |token: &Token<'_>, what: String| Error::Compile {
            name: name.into(),
            log: format!("{}: error: this `{}` {what}", expanded.place(token), token.text),
        };
        let (mut closers, mut open) = (vec![0; tokens.len()], vec![]);
        for (index, token) in tokens.iter().enumerate() {
            let opener = match token.text {
                "(" | "[" | "{" => {
                    open.push(index);
                    NESTING.check(open.len())?;
                    continue;
                }
                ")" => "(",
                "]" => "[",
                "}" => "{",
                _ => continue,
            };
            let start = open.pop().ok_or_else(|| unpaired(token, "closes nothing".into()))?;
            if tokens[start].text != opener {
                let what = format!(
                    "is not closed before the `{}` at {}",
                    token.text,
                    expanded.place(token)
                );
                return Err(unpaired(&tokens[start], what));
            }
            closers[start] = index as u32;
        }
        match open.pop() {
            Some(start) => Err(unpaired(&tokens[start], "is never closed".into())),
            None => Ok(Self { tokens, closers }),
        }
    }

    /// The text of token `at`, or `""` past the end.
    pub fn text(&self, at: usize) -> &'a str {
        self.tokens.get(at).map_or("", |token| token.text)
    }

    pub fn before(&self, at: usize) -> &'a str {
        self.text(at.wrapping_sub(1))
    }

    pub fn is_name(&self, at: usize) -> bool {
        self.tokens.get(at).is_some_and(|token| token.is_word() && !is_keyword(token.text))
    }

    /// The token after this one or, if it opens brackets, after them.
    pub fn after(&self, at: usize) -> usize {
        self.closers.get(at).map_or(at, |&closer| at.max(closer as usize)) + 1
    }

    /// Each `{` from `start` on that encloses `declared`, and is closed before `used`.
    pub fn closed_between(
        &self,
        start: usize,
        declared: usize,
        used: usize,
    ) -> impl Iterator<Item = usize> {
        (start..declared).filter(move |&open| {
            self.text(open) == "{" && (declared + 1..=used).contains(&self.after(open))
        })
    }

    pub fn inside(&self, open: usize) -> Range<usize> {
        open + 1..self.after(open).max(open + 2) - 1
    }

    /// The tokens of a range that no bracket in it encloses.
    pub fn outermost(&self, range: Range<usize>) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(range.start), |&at| Some(self.after(at)))
            .take_while(move |&at| at < range.end)
    }

    pub fn find(&self, range: Range<usize>, texts: &[&str]) -> Option<usize> {
        self.outermost(range).find(|&at| texts.contains(&self.text(at)))
    }

    /// The names in a range that may refer to something in a namespace.
    pub fn mentions(&self, range: Range<usize>) -> impl Iterator<Item = usize> + Clone {
        range.filter(|&at| {
            self.is_name(at) && !matches!(self.before(at), "." | "->") || self.is_return_type(at)
        })
    }

    fn is_return_type(&self, at: usize) -> bool {
        self.is_name(at)
            && self.before(at) == "->"
            && matches!(self.before(at - 1), ")" | "const" | "noexcept" | "mutable")
    }

    /// The token after the `>` that closes the `<` at `open`.
    pub fn after_angles(&self, open: usize) -> Option<usize> {
        // `values` are the template's value parameters. A `<` after one of them is a comparison.
        let (mut values, mut depth) = (vec![], 0usize);
        for at in self.outermost(open..self.tokens.len()).take(MAX_ANGLE_TOKENS) {
            let before = self.before(at);
            match self.text(at) {
                "<" if at == open
                    || before == "template"
                    || self.is_name(at - 1) && !values.contains(&before) =>
                {
                    depth += 1
                }
                close @ (">" | ">>" | ">>>") if close.len() >= depth => return Some(at + 1),
                close @ (">" | ">>" | ">>>") => depth -= close.len(),
                ";" | ")" | "]" | "}" => return None,
                name if self.is_name(at) && (is_type_keyword(before) || self.is_name(at - 1)) => {
                    values.push(name)
                }
                _ => {}
            }
        }
        None
    }

    /// Like `after`, but also past a name's template arguments.
    pub fn after_operand(&self, at: usize) -> usize {
        let has_arguments = self.is_name(at) && self.text(at + 1) == "<";
        has_arguments.then(|| self.after_angles(at + 1)).flatten().unwrap_or(self.after(at))
    }

    /// The parts of a list, between its commas.
    pub fn split(&self, range: Range<usize>) -> Vec<Range<usize>> {
        let (mut parts, mut start, mut at) = (vec![], range.start, range.start);
        while at < range.end {
            if self.text(at) == "," {
                parts.push(start..at);
                start = at + 1;
            }
            at = self.after_operand(at);
        }
        parts.extend((start < range.end).then_some(start..range.end));
        parts
    }

    /// The token after any attributes that start here.
    pub fn after_attributes(&self, mut at: usize) -> usize {
        loop {
            at = match (self.text(at), self.text(at + 1)) {
                ("[", "[") => self.after(at),
                (word, "(") if is_attribute(word) => self.after(at + 1),
                _ => return at,
            };
        }
    }

    /// The token after the `requires` clause that starts here, if one does.
    pub fn after_constraint(&self, mut at: usize) -> usize {
        let mut joiners: &[&str] = &["requires"];
        while joiners.contains(&self.text(at)) {
            at += 1 + usize::from(self.text(at + 1) == "::");
            at = match self.text(at) {
                "requires" if self.text(at + 1) == "(" => self.after(self.after(at + 1)),
                "requires" => self.after(at + 1),
                _ if self.is_name(at) => self.qualified(at).2,
                _ => self.after(at),
            };
            joiners = &["&&", "||"];
        }
        at
    }

    /// Reads up to a declarator's name. `typed` is whether its type came before the range.
    pub fn head(&self, range: Range<usize>, mut typed: bool) -> Head {
        let (mut head, mut at) = (Head::default(), range.start);
        // Whether the name is inside parentheses, and whether it is a pointer there.
        let (mut nested, mut points) = (false, false);
        while at < range.end {
            let text = self.text(at);
            if self.after_attributes(at) > at {
                typed |= matches!(text, "decltype" | "typeof" | "__typeof__");
                at = self.after_attributes(at);
            } else if matches!(text, "struct" | "class" | "union" | "enum") {
                let tag = self.tag(at..range.end);
                at = tag.body.as_ref().map_or(tag.after_name, |body| body.end + 1);
                (head.tag, typed) = (Some(tag), true);
            } else if self.is_name(at) || text == "operator" {
                let (qualifiers, name, end) = self.qualified(at);
                let (next, second) = (self.text(end), self.text(end + 1));
                let goes_on = end < range.end
                    && (self.tokens[end].is_word() && self.after_attributes(end) == end
                        || matches!(next, "*" | "&" | "&&" | "...")
                        || next == "("
                            && matches!(second, "*" | "&")
                            && self.text(name) != "operator");
                // A macro that is not known may come before the specifiers.
                let is_macro = next == "("
                    && matches!(self.text(self.after(end)), "__global__" | "template" | "static");
                if !goes_on && !is_macro && (typed || next == "(") {
                    let open = if nested && !points && next == ")" { end + 1 } else { end };
                    let params =
                        (open < range.end && self.text(open) == "(").then(|| self.inside(open));
                    return Head { name: Some(name), qualifiers, params, end, ..head };
                }
                typed |= !is_macro;
                at = if is_macro { self.after(end) } else { end };
            } else if is_keyword(text)
                || matches!(text, "(" | "*" | "&" | "&&" | "..." | "~" | "::")
                || text.starts_with('"')
            {
                typed |= is_type_keyword(text);
                points |= nested && matches!(text, "*" | "&");
                nested |= text == "(";
                at += 1;
            } else {
                break;
            }
        }
        Head { end: at.min(range.end), ..head }
    }

    /// Reads `a::b<c>::d`: its qualifiers, its last name, and the token after it.
    fn qualified(&self, mut at: usize) -> (Vec<usize>, usize, usize) {
        let mut qualifiers = vec![];
        loop {
            if self.text(at) == "operator" {
                let start = if self.text(at + 1) == "(" { self.after(at + 1) } else { at + 1 };
                let open = self.find(start..self.tokens.len(), &["(", ";", ")", "}", "]"]);
                return (qualifiers, at, open.unwrap_or(start));
            }
            let end = self.after_operand(at);
            let next = end + 1 + usize::from(matches!(self.text(end + 1), "template" | "~"));
            if self.text(end) != "::" || !(self.is_name(next) || self.text(next) == "operator") {
                return (qualifiers, at, end + usize::from(self.text(end) == "::"));
            }
            qualifiers.push(at);
            at = next;
        }
    }

    fn tag(&self, range: Range<usize>) -> Tag {
        let key = range.start;
        let is_scoped =
            self.text(key) == "enum" && matches!(self.text(key + 1), "class" | "struct");
        let at = self.after_attributes(key + 1 + usize::from(is_scoped));
        let at = at + usize::from(self.text(at) == "::");
        let (name, after_name) = match self.is_name(at).then(|| self.qualified(at)) {
            Some((_, name, end)) => (Some(name), end),
            None => (None, at),
        };
        let has_body = matches!(self.text(after_name), "{" | ":" | "final");
        let open = has_body.then(|| self.find(after_name..range.end, &["{", ";"])).flatten();
        let body = open.filter(|&open| self.text(open) == "{").map(|open| self.inside(open));
        Tag { key, name, after_name, body }
    }

    /// The `{` of a function's body, or the `;` that it has instead. `range` follows its parameters.
    pub fn body_or_end(&self, range: Range<usize>) -> Option<usize> {
        let (mut initialises, mut constrained_until) = (false, 0);
        self.outermost(range).find(|&at| {
            if at >= constrained_until {
                constrained_until = self.after_constraint(at);
            }
            if at < constrained_until {
                return false;
            }
            initialises |= self.text(at) == ":";
            let is_member =
                initialises && (self.is_name(at - 1) || self.before(at).starts_with('>'));
            self.text(at) == ";" || self.text(at) == "{" && !is_member
        })
    }

    /// A parameter's tokens without its default value, and the token of its name.
    pub fn parameter(&self, range: Range<usize>) -> (Range<usize>, Option<usize>) {
        let range = range.start..self.find(range.clone(), &["="]).unwrap_or(range.end);
        (range.clone(), self.head(range, false).name)
    }

    /// The tokens of a parameter list, without names and defaults.
    pub fn parameter_types(&self, params: Range<usize>) -> Vec<&'a str> {
        let params = self.split(params).into_iter().map(|range| self.parameter(range));
        let types = params.flat_map(|(range, name)| range.filter(move |&at| Some(at) != name));
        types.map(|at| self.text(at)).filter(|&text| text != "void").collect()
    }
}
