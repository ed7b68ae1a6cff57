//! Small changes to kept code, where NVRTC and g++ would not read it as nvcc does.

use super::declarations::{Kind, Space};
use super::edits::Edits;
use super::program::{Program, Side};
use super::syntax::Syntax;
use crate::source::lexer::Kind as TokenKind;
use crate::source::preprocess::expanded::FIRST_USER_FILE;
use std::collections::HashSet;
use std::ops::Range;

pub(super) fn adapt(program: &Program<'_, '_>, kept: &[bool], edits: &mut Edits) {
    let syntax = &program.syntax;
    (0..kept.len())
        .filter(|&index| kept[index])
        .for_each(|index| make_constant(program, index, edits));
    let has_own_pow = program.named("pow").any(|index| !program.is_ours(index));
    for (at, token) in syntax.tokens.iter().enumerate() {
        match token.text {
            _ if !edits.kept[at] || token.file < FIRST_USER_FILE => {}
            // nvcc accepts these, although C++17 removed the first and the second is GCC's.
            "register" | "__extension__" => edits.kept[at] = false,
            // g++ refuses `struct ::a::B {`.
            "::" if matches!(syntax.before(at), "struct" | "class")
                && syntax.before(at - 1).ends_with('>') =>
            {
                edits.kept[at] = false
            }
            // nvcc lets a `constexpr` function throw on a path that no kernel takes. Trap there instead.
            "throw"
                if matches!(syntax.before(at), ")" | "{" | ";" | "}" | "else")
                    && syntax.text(at + 1) != "(" =>
            {
                edits.set(
                    at..syntax.find(at..syntax.tokens.len(), &[";", "}"]).unwrap_or(at),
                    false,
                );
                edits.insert(at, "__trap()");
            }
            // The standard library computes `pow(float, int)` as a `double`, and CUDA's own as a `float`.
            "pow"
                if !has_own_pow && syntax.text(at + 1) == "(" && is_global_or_std(program, at) =>
            {
                if let [_, exponent] = &syntax.split(syntax.inside(at + 1))[..] {
                    edits.insert(exponent.start, "::devsession_exponent(");
                    edits.insert(exponent.end, ")");
                }
            }
            name @ ("isnan" | "isinf" | "isfinite" | "signbit")
                if syntax.text(at + 1) == "(" && is_global_or_std(program, at) =>
            {
                let start = at
                    - usize::from(syntax.before(at) == "::")
                    - usize::from(syntax.before(at) == "::" && syntax.before(at - 1) == "std");
                let start = start - usize::from(start + 2 == at && syntax.before(start) == "::");
                let is_declared =
                    program.declarations.iter().any(|function| function.head.name == Some(at));
                let gives_int =
                    program.declared(name).any(|own| program.declarations[own].has(syntax, "int"));
                if !is_declared && !gives_int {
                    edits.surround(start..syntax.after(at + 1), "::devsession_truth(", ")");
                }
            }
            // NVRTC makes one byte of a universal character name in a narrow string.
            text if text.starts_with('"') && (text.contains("\\u") || text.contains("\\U")) => {
                edits.kept[at] = false;
                edits.insert(at, &with_utf8_escapes(text));
            }
            // NVRTC takes each byte of a wide literal for a character.
            text if token.kind == TokenKind::Literal
                && !text.is_ascii()
                && ["L'", "L\"", "u'", "u\"", "U'", "U\"", "u8\""]
                    .iter()
                    .any(|start| text.starts_with(start)) =>
            {
                let escape = |c: char| {
                    if c.is_ascii() { c.into() } else { format!("\\U{:08x}", u32::from(c)) }
                };
                edits.kept[at] = false;
                edits.insert(at, &text.chars().map(escape).collect::<String>());
            }
            _ => {}
        }
    }
}

/// Makes casts and shifts give the GPU's results where C++ leaves those open. Fails, with a line for the log,
/// on what a GPU's compiler refuses and the host's would take.
pub(super) fn adapt_for_cpu(program: &Program<'_, '_>, edits: &mut Edits) -> Result<(), String> {
    let syntax = &program.syntax;
    let users = |at: &usize| edits.kept[*at] && syntax.tokens[*at].file >= FIRST_USER_FILE;
    let users: Vec<_> = (0..syntax.tokens.len()).filter(users).collect();
    for &at in users.iter().filter(|&&at| syntax.text(at) == "__shared__") {
        let end = syntax.find(at..syntax.tokens.len(), &[";"]).unwrap_or(at);
        let is_value = |at: usize| {
            syntax.text(at) == "="
                || syntax.text(at) == "{"
                    && syntax.inside(at).all(|at| syntax.text(at) != ";")
                    && !syntax.inside(at).is_empty()
        };
        if syntax.outermost(at..end).any(is_value) {
            let place = program.expanded.place(&syntax.tokens[at]);
            return Err(format!(
                "{place}: error: a `__shared__` variable can't have an initializer; have one thread set it, and then call `__syncthreads()`"
            ));
        }
    }
    let has_own_shift = users
        .iter()
        .any(|&at| syntax.before(at) == "operator" && matches!(syntax.text(at), "<<" | ">>"));
    let is_alias = |at: usize| match syntax.before(at) {
        "class" | "typename" => matches!(syntax.text(at + 1), "," | ">" | "="),
        "using" => syntax.text(at + 1) == "=",
        _ => {
            syntax.text(at + 1) == ";"
                && (0..at)
                    .rev()
                    .map(|at| syntax.text(at))
                    .take_while(|text| !matches!(*text, ";" | "{" | "}"))
                    .any(|text| text == "typedef")
        }
    };
    let aliases =
        users.iter().filter(|&&at| syntax.is_name(at) && is_alias(at)).map(|&at| syntax.text(at));
    let aliases: HashSet<_> = aliases.filter(|name| !program.classes.contains(name)).collect();
    let bodies = program.declarations.iter().filter_map(|function| function.body.clone()).flatten();
    for at in bodies.filter(|at| users.binary_search(at).is_ok()) {
        match syntax.text(at) {
            "<<" | ">>" if !has_own_shift && is_shift_by_variable(syntax, at) => {
                edits.insert(at, "<< ::devsession_shift()")
            }
            // An alias's name may be a variable's in another scope, as in `(T) * x`.
            "(" if aliases.contains(syntax.text(at + 1))
                && matches!(syntax.text(at + 3), "-" | "*") => {}
            "(" if is_cast(syntax, at) => {
                if let Some(integer) = integer(syntax, syntax.inside(at), &aliases) {
                    edits.append(syntax.inside(at).end, &format!("(::devsession_cast<{integer}>)"));
                }
            }
            "static_cast" => {
                let open = syntax.after_operand(at);
                if let Some(integer) =
                    integer(syntax, at + 2..open - 1, &aliases).filter(|_| syntax.text(open) == "(")
                {
                    edits.surround(
                        open..syntax.after(open),
                        &format!("((::devsession_cast<{integer}>)"),
                        ")",
                    );
                }
            }
            _ => {}
        }
    }
    Ok(())
}

/// A `>>` that two `<` come before may close templates, and is left alone.
fn is_shift_by_variable(syntax: &Syntax<'_, '_>, at: usize) -> bool {
    let statement = (0..at).rev().take_while(|&at| !matches!(syntax.text(at), ";" | "{"));
    let opened = statement.filter(|&at| syntax.text(at) == "<" && syntax.tokens[at - 1].is_word());
    (syntax.is_name(at + 1) || syntax.text(at + 1) == "(")
        && syntax.before(at) != "..."
        && (syntax.text(at) == "<<" || opened.count() < 2)
}

/// Whether these parentheses stand where a cast's would, before an operand that may be a float.
fn is_cast(syntax: &Syntax<'_, '_>, open: usize) -> bool {
    let (before, operand) = (syntax.before(open), syntax.after(open));
    let follows_operator = !syntax.tokens[open - 1].is_word() && !matches!(before, ")" | "]" | ">")
        || before == "return";
    follows_operator && matches!(syntax.text(operand), "(" | "-" | "*" | "::")
        || (follows_operator || matches!(before, ")" | ">")) && syntax.is_name(operand)
}

/// The text of a type, if it may be an integer of 32 or 64 bits.
fn integer(
    syntax: &Syntax<'_, '_>,
    range: Range<usize>,
    aliases: &HashSet<&str>,
) -> Option<String> {
    const WORDS: [&str; 10] = [
        "int", "long", "signed", "unsigned", "uint", "size_t", "int32_t", "uint32_t", "int64_t",
        "uint64_t",
    ];
    let words: Vec<_> = range.take(5).map(|at| syntax.text(at)).collect();
    (!words.is_empty()
        && words.len() < 5
        && words
            .iter()
            .all(|word| WORDS.contains(word) || words.len() == 1 && aliases.contains(word)))
    .then(|| words.join(" "))
}

fn with_utf8_escapes(literal: &str) -> String {
    let (mut text, mut rest) = (String::new(), literal);
    while let Some((before, escape)) = rest.split_once('\\') {
        let digits = if escape.starts_with('u') {
            4
        } else if escape.starts_with('U') {
            8
        } else {
            0
        };
        let named = escape
            .get(1..=digits)
            .and_then(|hex| char::from_u32(u32::from_str_radix(hex, 16).ok()?));
        let len = if named.is_some() {
            digits + 1
        } else {
            escape.chars().next().map_or(0, char::len_utf8)
        };
        text += before;
        match named {
            Some(named) => {
                text.extend(named.to_string().bytes().map(|byte| format!("\\{byte:03o}")))
            }
            None => text.extend(["\\", &escape[..len]]),
        }
        rest = &escape[len..];
    }
    text + rest
}

fn is_global_or_std(program: &Program<'_, '_>, at: usize) -> bool {
    let syntax = &program.syntax;
    match syntax.before(at) {
        "::" => {
            !syntax.is_name(at.wrapping_sub(2))
                || syntax.before(at - 1) == "std" && syntax.text(at.wrapping_sub(4)) != "cuda"
        }
        before => !matches!(before, "." | "->"),
    }
}

/// nvcc lets a kernel read any `const` number whose value is known, and NVRTC only a `constexpr` one.
fn make_constant(program: &Program<'_, '_>, index: usize, edits: &mut Edits) {
    let (declaration, syntax) = (&program.declarations[index], &program.syntax);
    let is_constant = declaration.kind == Kind::Variable
        && declaration.space == Space::Unstated
        && declaration.scope.class.is_none()
        && declaration.head.qualifiers.is_empty()
        && program.sides[index] != Side::Host
        && ["constexpr", "extern", "volatile", "*", "&"]
            .iter()
            .all(|word| !declaration.has(syntax, word));
    if is_constant
        && syntax.find(declaration.head.end..declaration.tokens.end, &["=", "{", "("]).is_some()
    {
        edits.insert(syntax.after_attributes(declaration.start), "constexpr");
    }
}
