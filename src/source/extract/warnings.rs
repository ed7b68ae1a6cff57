//! Finds code whose result depends on an order that the CPU backend does not share with a GPU.

use super::declarations::Kind;
use super::program::Program;
use super::selection::Selection;
use std::ops::Range;

/// One line of warning for each such place in the kept code.
pub(super) fn find(program: &Program<'_, '_>, selection: &Selection<'_, '_, '_>) -> Vec<String> {
    let syntax = &program.syntax;
    let mut warnings = vec![];
    let bodies =
        program.declarations.iter().enumerate().filter(|&(index, _)| !program.is_ours(index));
    for (function, body) in
        bodies.filter_map(|(_, function)| Some((function, function.body.clone()?)))
    {
        let volatile = volatile_names(program, function.tokens.clone());
        for at in body.clone().filter(|&at| selection.edits.kept[at] && syntax.is_name(at)) {
            let what = if syntax.text(at + 1) == "("
                && changes_one_thing_twice(program, syntax.inside(at + 1))
            {
                "the arguments of this call change the same thing; a GPU evaluates them from the left, and \
                 the CPU backend may not, so give each a statement of its own"
            } else if volatile.contains(&syntax.text(at))
                && reads_another_lane(program, at..body.end)
            {
                "this counts on a warp's lanes moving in step through `volatile` memory, which they don't on \
                 the CPU backend and need not on a GPU; add `__syncwarp()`"
            } else {
                continue;
            };
            warnings.push(format!("{}: {what}", program.expanded.place(&syntax.tokens[at])));
        }
    }
    warnings.dedup();
    warnings
}

fn changes_one_thing_twice(program: &Program<'_, '_>, arguments: Range<usize>) -> bool {
    let changed: Vec<Vec<_>> = program
        .syntax
        .split(arguments)
        .into_iter()
        .map(|argument| changed(program, argument))
        .collect();
    changed
        .iter()
        .enumerate()
        .any(|(index, names)| changed[..index].iter().flatten().any(|name| names.contains(name)))
}

/// The names that an expression increments, or hands to a function that may change them.
fn changed<'a>(program: &Program<'_, 'a>, expression: Range<usize>) -> Vec<&'a str> {
    let (syntax, mut names) = (&program.syntax, vec![]);
    for at in expression.filter(|&at| syntax.is_name(at)) {
        if [syntax.before(at), syntax.text(at + 1)].iter().any(|text| matches!(*text, "++" | "--"))
        {
            names.push(syntax.text(at));
        }
        let functions = program.named(syntax.text(at)).map(|index| &program.declarations[index]);
        for function in functions
            .filter(|function| function.kind == Kind::Function && syntax.text(at + 1) == "(")
        {
            let Some(params) = function.head.params.clone() else { continue };
            let assigns = |text: &str| {
                matches!(text, "=" | "++" | "--" | "+=" | "-=" | "*=" | "^=" | "|=" | "<<=" | ">>=")
            };
            let may_change = function
                .body
                .clone()
                .is_none_or(|mut body| body.any(|at| assigns(syntax.text(at))));
            if may_change
                && matches!(syntax.before(at), "." | "->")
                && syntax.text(params.end + 1) != "const"
            {
                names.push(syntax.before(at - 1));
            }
            for (param, argument) in
                syntax.split(params).into_iter().zip(syntax.split(syntax.inside(at + 1)))
            {
                let is_mutable = syntax.find(param.clone(), &["&", "*"]).is_some()
                    && syntax.text(param.start) != "const";
                let is_plain = argument.len() == 1
                    || argument.len() == 2 && syntax.text(argument.start) == "&";
                names.extend(
                    (may_change && is_mutable && is_plain).then(|| syntax.text(argument.end - 1)),
                );
            }
        }
    }
    names
}

fn volatile_names<'a>(program: &Program<'_, 'a>, function: Range<usize>) -> Vec<&'a str> {
    let syntax = &program.syntax;
    let starts =
        function.clone().filter(|&at| syntax.text(at) == "volatile" && syntax.text(at + 1) != "(");
    let heads = starts.map(|at| {
        syntax.head(
            at..function.end,
            !matches!(syntax.before(at), ";" | "{" | "(" | "," | "}" | "__shared__"),
        )
    });
    heads.filter_map(|head| Some(syntax.text(head.name?))).collect()
}

/// Whether a statement such as `v[t] += v[t + 16];` starts here, and no barrier follows it.
fn reads_another_lane(program: &Program<'_, '_>, rest: Range<usize>) -> bool {
    let (syntax, at) = (&program.syntax, rest.start);
    let index = |name: usize| syntax.inside(name + 1).map(|at| syntax.text(at));
    let (assignment, Some(end)) = (syntax.after(at + 1), syntax.find(rest.clone(), &[";"])) else {
        return false;
    };
    let is_other = |other: usize| {
        syntax.text(other) == syntax.text(at)
            && syntax.text(other + 1) == "["
            && !index(other).eq(index(at))
    };
    let next_use = (end..rest.end)
        .map(|at| syntax.text(at))
        .find(|text| *text == syntax.text(at) || text.contains("sync"));
    syntax.text(at + 1) == "["
        && matches!(syntax.text(assignment), "=" | "+=" | "-=" | "*=" | "|=" | "&=" | "^=")
        && (assignment..end).any(is_other)
        && next_use.is_none_or(|text| !text.contains("sync"))
}
