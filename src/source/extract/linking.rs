//! Keeps linked files from seeing each other's private names, although they are compiled as one text.

use super::declarations::Kind;
use super::edits::Edits;
use super::program::{Program, Side};
use crate::source::preprocess::expanded::Linked;

/// Renames what is a linked file's own. Fails, with a line for the log, if the files would share a variable that
/// each should have its own copy of.
pub(super) fn keep_apart(program: &Program<'_, '_>, edits: &mut Edits) -> Result<(), String> {
    let Program { syntax, declarations, expanded, sides, .. } = program;
    let is_static = |index: usize| {
        let declaration = &declarations[index];
        declaration.has(syntax, "static")
            || declaration.scope.path.iter().any(|outer| outer.name.is_empty())
            || declaration.kind == Kind::Variable && sides[index] == Side::Either
    };
    let types = |index: usize| {
        declarations[index].head.params.clone().map(|params| syntax.parameter_types(params))
    };
    for (number, Linked { tokens, repeated }) in expanded.linked.iter().enumerate() {
        let is_repeated =
            |index: usize| repeated.contains(&syntax.tokens[declarations[index].tokens.start].file);
        let names = syntax
            .mentions(tokens.clone())
            .filter(|&at| edits.kept[at] && syntax.text(at) != "operator");
        for at in names.collect::<Vec<_>>() {
            let all = program.declared(syntax.text(at));
            let earlier =
                all.clone().filter(|&index| declarations[index].tokens.start < tokens.start);
            let own = all.filter(|&index| tokens.contains(&declarations[index].tokens.start));
            let is_state = |&index: &usize| {
                let declaration = &declarations[index];
                declaration.kind == Kind::Variable
                    && sides[index] == Side::Root
                    && declaration.has(syntax, "__device__")
                    && !declaration.has(syntax, "const")
                    && !declaration.has(syntax, "constexpr")
            };
            if let Some(index) = earlier
                .clone()
                .filter(is_state)
                .find(|&index| is_static(index) && is_repeated(index))
            {
                let (place, name) = (program.place(index), syntax.text(at));
                return Err(format!(
                    "{place}: error: linked files can't each have a `static` `{name}` from one header; declare it in each file"
                ));
            }
            // A function that has no earlier declaration with its parameters would only be an overload.
            let is_private = |index: usize| match declarations[index].kind {
                Kind::Function if program.is_kernel(index) => false,
                Kind::Function => {
                    is_static(index)
                        || earlier
                            .clone()
                            .all(|other| types(other) != types(index) || is_static(other))
                }
                kind => kind == Kind::Variable && is_static(index),
            };
            if earlier.clone().next().is_some()
                && !earlier.clone().any(is_repeated)
                && own.clone().next().is_some()
                && own.clone().all(is_private)
            {
                edits.kept[at] = false;
                edits.insert(at, &format!("{}_in_linked_file_{number}", syntax.text(at)));
            }
        }
    }
    Ok(())
}
