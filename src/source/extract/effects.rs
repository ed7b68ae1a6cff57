//! Tells, by names alone, which functions may change anything but their own variables.

use super::declarations::{Declaration, Kind, Space};
use super::program::Program;
use super::syntax::{Syntax, is_type_keyword};
use std::collections::HashSet;

const BUILT_IN: [&str; 5] = ["atomic", "printf", "malloc", "clock", "curand"];
/// Stands among the names for `operator[]`.
pub(super) const SUBSCRIPT: &str = "[";

pub(super) fn is_assignment(text: &str) -> bool {
    matches!(text, "=" | "+=" | "-=" | "*=" | "/=" | "%=" | "&=" | "|=" | "^=" | "<<=" | ">>=")
}

pub(super) fn is_built_in_effect(name: &str) -> bool {
    BUILT_IN.iter().any(|start| name.starts_with(start))
}

pub(super) fn is_on_device(program: &Program<'_, '_>, name: &str) -> bool {
    program.declared(name).map(|index| &program.declarations[index]).any(|variable| {
        variable.kind == Kind::Variable && matches!(variable.space, Space::Device | Space::Shared)
    })
}

/// Whether the name at `at` follows a type, so that it is being declared.
pub(super) fn follows_type(syntax: &Syntax<'_, '_>, at: usize) -> bool {
    let before = syntax.before(at);
    is_type_keyword(before)
        || before == "const"
        || syntax.is_name(at.wrapping_sub(1)) && !matches!(before, "do" | "new" | "delete")
}

pub(super) fn impure_names<'a>(
    program: &Program<'_, 'a>,
    functions: &[&Declaration<'a>],
) -> HashSet<&'a str> {
    let syntax = &program.syntax;
    let name_of =
        |function: &Declaration<'a>| match function.head.name.map(|at| syntax.text(at + 1)) {
            Some(SUBSCRIPT) => SUBSCRIPT,
            _ => function.name(syntax),
        };
    let mut impure: HashSet<_> = functions
        .iter()
        .filter(|function| writes(program, function))
        .map(|function| name_of(function))
        .collect();
    loop {
        let calls_one = |function: &&&Declaration<'a>| {
            let mut words = (function.head.end..function.tokens.end).map(|at| syntax.text(at));
            !impure.contains(name_of(function)) && words.any(|word| impure.contains(word))
        };
        let callers: Vec<_> =
            functions.iter().filter(calls_one).map(|function| name_of(function)).collect();
        if callers.is_empty() {
            return impure;
        }
        impure.extend(callers);
    }
}

/// Whether the function itself has an effect, or calls something that it was given.
fn writes(program: &Program<'_, '_>, function: &Declaration<'_>) -> bool {
    let (syntax, body) = (&program.syntax, function.body.clone().unwrap_or_default());
    let is_pointer = |at: usize| syntax.before(at) == "*" && follows_type(syntax, at - 1);
    let declared = body
        .clone()
        .filter(|&at| syntax.is_name(at) && (follows_type(syntax, at) || is_pointer(at)));
    let own: HashSet<_> = declared.map(|at| syntax.text(at)).collect();
    // A variable of its own, or a field of one.
    let is_own = |last: usize| {
        let first =
            std::iter::successors(Some(last), |&at| (syntax.before(at) == ".").then(|| at - 2))
                .last()
                .unwrap_or(last);
        own.contains(syntax.text(first))
            && (is_pointer(first) || !matches!(syntax.before(first), "*" | "->" | "::"))
    };
    let params = function.head.params.clone().unwrap_or_default();
    body.clone().any(|at| match syntax.text(at) {
        "static" | "__shared__" => true,
        "++" | "--" if syntax.is_name(at + 1) => {
            !is_own(at + 1) || matches!(syntax.text(at + 2), "[" | "->")
        }
        text if is_assignment(text) || matches!(text, "++" | "--") => !is_own(at - 1),
        name => {
            is_built_in_effect(name)
                || syntax.is_name(at)
                    && syntax.text(at + 1) == "("
                    && !program.classes.contains(name)
                    && params.clone().any(|param| {
                        syntax.text(param) == name && matches!(syntax.text(param + 1), "," | ")")
                    })
        }
    })
}
