//! Finds the instances of template kernels that the source spells out, in host code too.

use super::declarations::Template;
use super::deduction;
use super::program::{Program, Side};
use super::resolver::Resolver;
use std::ops::Range;

pub(super) struct Instance<'a> {
    /// The instance's name as the source writes it, with and without its macros expanded.
    pub names: Vec<String>,
    /// The tokens of an expression that names the instance from the global namespace.
    pub words: Vec<&'a str>,
}

/// A use of a template kernel whose arguments only the host compiler could work out.
pub(super) struct Unresolved {
    pub kernel: String,
    pub note: String,
}

pub(super) fn find<'a>(program: &Program<'_, 'a>) -> (Vec<Instance<'a>>, Vec<Unresolved>) {
    let Program { declarations, syntax, expanded, .. } = program;
    let (mut instances, mut unresolved) = (vec![], vec![]);
    for (site, declaration) in declarations.iter().enumerate() {
        let is_special =
            matches!(declaration.template, Template::Specialisation | Template::Instantiation);
        let range = match program.sides[site] {
            Side::Host if declaration.members.is_empty() => declaration.tokens.clone(),
            Side::Root if is_special && syntax.text(declaration.tokens.start) != "extern" => {
                declaration.head.name.map_or(0..0, |name| name..name + 1)
            }
            _ => continue,
        };
        for at in syntax.mentions(range).filter(|&at| matches!(syntax.text(at + 1), "<" | "<<<")) {
            let is_template = |&index: &usize| {
                program.is_kernel(index) && declarations[index].template == Template::Generic
            };
            let qualifier = (syntax.before(at) == "::").then(|| syntax.before(at - 1));
            let nearness = |&index: &usize| {
                let path = &declarations[index].scope.path;
                (
                    path.last().map(|outer| outer.name) == qualifier,
                    declaration.scope.path.starts_with(path),
                    path.len(),
                )
            };
            let Some(kernel) =
                program.declared(syntax.text(at)).filter(is_template).max_by_key(nearness)
            else {
                continue;
            };
            let end = (syntax.text(at + 1) == "<").then(|| syntax.after_angles(at + 1)).flatten();
            let (header, path) = (
                declarations[kernel].tokens.start..declarations[kernel].start,
                program.path(kernel, syntax.text(at), false),
            );
            let is_required =
                |param: &Range<usize>| syntax.find(param.clone(), &["=", "..."]).is_none();
            let required = syntax
                .split(
                    header.start + 2..syntax.after_angles(header.start + 1).unwrap_or(header.end),
                )
                .iter()
                .filter(|param| is_required(param))
                .count();
            let complete = end.filter(|&end| {
                end > at + 3 && syntax.split(at + 2..end).len() >= required || required == 0
            });
            let qualified = |arguments: Vec<&'a str>| {
                let outer = declarations[kernel]
                    .scope
                    .path
                    .iter()
                    .map(|outer| outer.name)
                    .filter(|name| !name.is_empty());
                outer
                    .chain([syntax.text(at)])
                    .flat_map(|name| ["::", name])
                    .chain(arguments)
                    .collect()
            };
            let mut resolver = Resolver::new(program, site, vec![]);
            match complete.and_then(|end| Some((end, resolver.resolve(at + 1..end)?))) {
                Some((end, arguments)) => {
                    // A launching function's local names may mean something else in the next one.
                    let is_global = !resolver.has_substituted();
                    let written = is_global.then(|| {
                        [
                            expanded.as_written(at + 1..end),
                            (at + 1..end).map(|at| syntax.text(at)).collect::<Vec<_>>().join(" "),
                        ]
                    });
                    let names =
                        written.into_iter().flatten().map(|arguments| format!("{path}{arguments}"));
                    instances
                        .push(Instance { names: names.collect(), words: qualified(arguments) });
                }
                None => {
                    for bindings in deduction::arguments(program, site, at, kernel) {
                        let listed = bindings
                            .into_iter()
                            .map(|(_, words)| words)
                            .collect::<Vec<_>>()
                            .join(&",");
                        instances.push(Instance {
                            names: vec![],
                            words: qualified([vec!["<"], listed, vec![">"]].concat()),
                        });
                    }
                    if program.sides[site] != Side::Host {
                        continue;
                    }
                    let (used, place) = (
                        expanded.as_written(at..end.unwrap_or(at + 1)),
                        expanded.place(&syntax.tokens[at]),
                    );
                    let note = format!(
                        "{place} uses `{used}`, which is `{}`",
                        expanded.as_written(header)
                    );
                    unresolved.push(Unresolved { kernel: path, note });
                }
            }
        }
    }
    (instances, unresolved)
}
