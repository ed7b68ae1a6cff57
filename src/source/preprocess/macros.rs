//! Defines and expands macros. Depth and total work are limited, so that no input can hang it.

use crate::source::lexer::{Kind, Token, lex, spell};
use crate::types::limits::{NESTING, TOKENS};
use crate::{Error, Result};
use bumpalo::Bump;
use std::cell::Cell;
use std::collections::HashMap;
use std::rc::Rc;

pub(super) struct Macro<'a> {
    /// What follows `#define`.
    pub text: String,
    params: Option<Vec<&'a str>>,
    variadic: bool,
    body: Vec<Token<'a>>,
    /// Whether the compiler is not told of this macro, so that its uses must reach the compiler expanded.
    pub private: bool,
    expanding: Cell<bool>,
}

pub(super) struct Macros<'a> {
    arena: &'a Bump,
    pub defined: HashMap<&'a str, Rc<Macro<'a>>>,
    /// Whether an expansion used something that the compiler would expand differently.
    pub used_private: bool,
    /// Whether an `#if` is being expanded, where the operand of `defined` stays as it is.
    pub in_condition: bool,
    counter: usize,
    work: usize,
    depth: usize,
}

/// The text after a macro's name, from which its arguments may come.
pub(super) trait Following<'a> {
    fn macros(&mut self) -> &mut Macros<'a>;
    fn opens_arguments(&self) -> bool;
    fn take(&mut self) -> Result<Option<Token<'a>>>;
}

/// Lets a list of tokens be expanded by itself, with no text after it.
impl<'a> Following<'a> for Macros<'a> {
    fn macros(&mut self) -> &mut Self {
        self
    }

    fn opens_arguments(&self) -> bool {
        false
    }

    fn take(&mut self) -> Result<Option<Token<'a>>> {
        Ok(None)
    }
}

/// An error in the source. The reader adds the file and the line later.
pub(super) fn source_error(log: impl Into<String>) -> Error {
    Error::Compile { name: String::new(), log: log.into() }
}

enum Pending<'a> {
    Token(Token<'a>),
    End(Rc<Macro<'a>>),
}

impl<'a> Macros<'a> {
    pub fn new(arena: &'a Bump) -> Self {
        let defined = HashMap::new();
        Self {
            arena,
            defined,
            used_private: false,
            in_condition: false,
            counter: 0,
            work: 0,
            depth: 0,
        }
    }

    pub fn spend(&mut self, tokens: usize) -> Result<()> {
        self.work += tokens;
        TOKENS.check(self.work)
    }

    /// Takes the tokens after `#define`, and returns the name.
    pub fn define(&mut self, tokens: &[Token<'a>], private: bool) -> Result<&'a str> {
        let name = tokens.first().filter(|name| name.is_word());
        let name = name.ok_or_else(|| source_error("`#define` needs a name"))?.text;
        let (mut params, mut variadic, mut body) = (None, false, &tokens[1..]);
        if body.first().is_some_and(|open| open.text == "(" && !open.spaced) {
            let close = body.iter().position(|token| token.text == ")");
            let close = close
                .ok_or_else(|| source_error(format!("the parameters of `{name}` have no `)`")))?;
            let list = body[1..close].split(|token| token.text == ",").filter_map(<[_]>::first);
            let list =
                list.map(|first| if first.text == "..." { "__VA_ARGS__" } else { first.text });
            params = Some(list.collect::<Vec<_>>());
            variadic = body[close - 1].text == "...";
            body = &body[close + 1..];
        }
        let (text, body, expanding) = (spell(tokens), body.to_vec(), Cell::new(false));
        self.defined
            .insert(name, Rc::new(Macro { text, params, variadic, body, private, expanding }));
        Ok(name)
    }

    pub fn may_expand(&self, token: &Token<'_>) -> bool {
        token.is_word()
            && (self.defined.contains_key(token.text)
                || matches!(token.text, "__LINE__" | "__COUNTER__"))
    }

    /// Expands a list that nothing follows.
    pub fn expanded(&mut self, tokens: &[Token<'a>]) -> Result<Vec<Token<'a>>> {
        self.depth += 1;
        NESTING.check(self.depth)?;
        self.spend(tokens.len())?;
        let expanded = expand(self, tokens);
        self.depth -= 1;
        expanded
    }

    /// A token with new text, at the position of `at`.
    pub fn new_token(&mut self, text: &str, at: Token<'a>) -> Result<Token<'a>> {
        self.spend(text.len() / 16)?;
        let kind = lex(text).first().map_or(Kind::Mark, |token| token.kind);
        Ok(Token { text: self.arena.alloc_str(text), kind, frozen: false, ..at })
    }

    /// The body of `called` with its arguments put in. `at` is the call.
    fn substitute(
        &mut self,
        called: &Macro<'a>,
        arguments: &[Vec<Token<'a>>],
        at: Token<'a>,
    ) -> Result<Vec<Token<'a>>> {
        let params = called.params.as_deref().unwrap_or_default();
        let param = |token: &Token<'_>| params.iter().position(|&name| name == token.text);
        let has_rest = called.variadic && arguments.last().is_some_and(|rest| !rest.is_empty());
        let body = resolve_options(&called.body, has_rest);
        let mut expanded = vec![None; arguments.len()];
        // `pastes` is whether a `##` came just before, and `left` whether it has a left side.
        let (mut out, mut pastes, mut left) = (Vec::<Token<'a>>::new(), false, false);
        let mut body = body.iter().peekable();
        while let Some(&token) = body.next() {
            if token.text == "##" {
                pastes = true;
                continue;
            }
            let quotes = token.text == "#" && called.params.is_some();
            let quoted = body.next_if(|next| quotes && param(next).is_some()).and_then(param);
            let is_raw = pastes || body.peek().is_some_and(|next| next.text == "##");
            let mut part = match (quoted, param(&token)) {
                (Some(index), _) => vec![self.new_token(&quote(&arguments[index]), at)?],
                (_, Some(index)) if is_raw => arguments[index].clone(),
                (_, Some(index)) => match &expanded[index] {
                    Some(known) => Vec::clone(known),
                    None => expanded[index].insert(self.expanded(&arguments[index])?).clone(),
                },
                _ => vec![Token { line: at.line, ..token }],
            };
            self.spend(part.len() + 1)?;
            if let Some(first) = part.first_mut() {
                first.spaced = token.spaced;
            }
            let is_rest =
                called.variadic && param(&token).is_some_and(|index| index + 1 == params.len());
            let has_tokens = !part.is_empty();
            match out.last().copied().filter(|_| pastes && left) {
                // `, ## __VA_ARGS__` drops the comma when nothing follows it.
                Some(comma) if comma.text == "," && is_rest => _ = out.pop_if(|_| !has_tokens),
                Some(last) if has_tokens => {
                    out.pop();
                    part[0] = self.new_token(&[last.text, part[0].text].concat(), last)?;
                }
                _ => {}
            }
            out.append(&mut part);
            left = has_tokens || pastes && left;
            pastes = false;
        }
        if let Some(first) = out.first_mut() {
            first.spaced = at.spaced;
        }
        Ok(out)
    }
}

/// Expands `tokens`, and as much of what follows as their last macro takes for its arguments.
pub(super) fn expand<'a>(
    following: &mut impl Following<'a>,
    tokens: &[Token<'a>],
) -> Result<Vec<Token<'a>>> {
    let mut pending: Vec<_> = tokens.iter().rev().copied().map(Pending::Token).collect();
    let mut out = Vec::<Token<'a>>::new();
    while let Some(token) = pop(&mut pending, following.macros()) {
        let macros = following.macros();
        if token.frozen || !macros.may_expand(&token) || macros.in_condition && is_operand(&out) {
            out.push(token);
            continue;
        }
        let Some(called) = macros.defined.get(token.text).cloned() else {
            let counts = token.text == "__COUNTER__";
            out.push(macros.new_token(
                &if counts { macros.counter } else { token.line as usize }.to_string(),
                token,
            )?);
            macros.counter += usize::from(counts);
            macros.used_private |= counts;
            continue;
        };
        let next = pending.iter().rev().find_map(|next| match next {
            Pending::Token(next) => Some(next.text == "("),
            Pending::End(_) => None,
        });
        let arguments = match called.params {
            None => vec![],
            Some(_) if next.unwrap_or_else(|| following.opens_arguments()) => {
                arguments(following, &mut pending, &called, token.text)?
            }
            Some(_) => {
                out.push(token);
                continue;
            }
        };
        let macros = following.macros();
        let body = macros.substitute(&called, &arguments, token)?;
        // NVRTC has `__VA_OPT__` only in C++20.
        macros.used_private |=
            called.private || called.variadic && called.text.contains("__VA_OPT__");
        called.expanding.set(true);
        pending.push(Pending::End(called));
        pending.extend(body.into_iter().rev().map(Pending::Token));
    }
    Ok(out)
}

fn pop<'a>(pending: &mut Vec<Pending<'a>>, macros: &Macros<'a>) -> Option<Token<'a>> {
    loop {
        match pending.pop()? {
            Pending::End(called) => called.expanding.set(false),
            Pending::Token(mut token) => {
                token.frozen |=
                    macros.defined.get(token.text).is_some_and(|named| named.expanding.get());
                return Some(token);
            }
        }
    }
}

/// Whether the token after these is the operand of `defined`, or in that of `__has_include`.
fn is_operand(before: &[Token<'_>]) -> bool {
    let recent = before.iter().rev().map(|token| token.text).take(64);
    let mut since_call = recent.clone().take_while(|&text| text != ")");
    recent.clone().find(|&text| text != "(") == Some("defined")
        || since_call.clone().any(|text| text == "<")
            && since_call.any(|text| text == "__has_include")
}

fn arguments<'a>(
    following: &mut impl Following<'a>,
    pending: &mut Vec<Pending<'a>>,
    called: &Macro<'a>,
    name: &str,
) -> Result<Vec<Vec<Token<'a>>>> {
    let wanted = called.params.as_ref().map_or(0, Vec::len);
    let (mut arguments, mut current, mut depth) = (vec![], vec![], 0);
    loop {
        let token = match pop(pending, following.macros()) {
            Some(token) => token,
            None => following
                .take()?
                .ok_or_else(|| source_error(format!("the arguments of `{name}` have no `)`")))?,
        };
        depth += i32::from(token.text == "(") - i32::from(token.text == ")");
        match (token.text, depth) {
            ("(", 1) => {}
            (_, 0) => break,
            (",", 1) if !(called.variadic && arguments.len() + 1 == wanted) => {
                arguments.push(std::mem::take(&mut current))
            }
            _ => current.push(token),
        }
    }
    if wanted > 0 || !arguments.is_empty() || !current.is_empty() {
        arguments.push(current);
    }
    if called.variadic && arguments.len() + 1 == wanted {
        arguments.push(vec![]);
    }
    if arguments.len() != wanted {
        return Err(source_error(format!(
            "macro `{name}` takes {wanted} arguments, but has {}",
            arguments.len()
        )));
    }
    Ok(arguments)
}

/// Replaces each `__VA_OPT__(...)` by its contents, or by nothing.
fn resolve_options<'a>(body: &[Token<'a>], has_rest: bool) -> Vec<Token<'a>> {
    let (mut resolved, mut depth) = (vec![], None);
    for &token in body {
        let (after, keeps) = match (depth, token.text) {
            (None, "__VA_OPT__") => (Some(0), false),
            (None, _) => (None, true),
            (Some(0 | 1), ")") => (None, false),
            (Some(open), "(") => (Some(open + 1), has_rest && open > 0),
            (Some(open), ")") => (Some(open - 1), has_rest),
            (Some(_), _) => (depth, has_rest),
        };
        depth = after;
        resolved.extend(keeps.then_some(token));
    }
    resolved
}

fn quote(tokens: &[Token<'_>]) -> String {
    format!("\"{}\"", spell(tokens).replace('\\', "\\\\").replace('"', "\\\""))
}
