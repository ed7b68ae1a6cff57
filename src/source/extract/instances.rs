//! Finds the instances of template kernels that the source spells out, in host code too.

use super::declarations::{Kind, Template};
use super::program::{Program, Side};
use super::syntax::is_keyword;
use std::ops::Range;

/// The most constants and aliases of a launching function that are substituted for one instance.
const MAX_SUBSTITUTIONS: usize = 64;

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
            let mut resolver = Resolver { program, site, budget: MAX_SUBSTITUTIONS };
            match complete.and_then(|end| Some((end, resolver.resolve(at + 1..end)?))) {
                Some((end, arguments)) => {
                    let outer = declarations[kernel]
                        .scope
                        .path
                        .iter()
                        .map(|outer| outer.name)
                        .filter(|name| !name.is_empty());
                    let words = outer
                        .chain([syntax.text(at)])
                        .flat_map(|name| ["::", name])
                        .chain(arguments.iter().copied());
                    // A launching function's local names may mean something else in the next one.
                    let is_global = resolver.budget == MAX_SUBSTITUTIONS;
                    let written = is_global.then(|| {
                        [
                            expanded.as_written(at + 1..end),
                            (at + 1..end).map(|at| syntax.text(at)).collect::<Vec<_>>().join(" "),
                        ]
                    });
                    let names =
                        written.into_iter().flatten().map(|arguments| format!("{path}{arguments}"));
                    instances.push(Instance { names: names.collect(), words: words.collect() });
                }
                None if program.sides[site] == Side::Host => {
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
                None => {}
            }
        }
    }
    (instances, unresolved)
}

/// Rewrites template arguments so that they mean the same outside the function that has them.
struct Resolver<'p, 't, 'a> {
    program: &'p Program<'t, 'a>,
    site: usize,
    budget: usize,
}

impl<'a> Resolver<'_, '_, 'a> {
    fn resolve(&mut self, range: Range<usize>) -> Option<Vec<&'a str>> {
        let Program { declarations, syntax, namespaces, sides, .. } = self.program;
        let (site, mut words) = (&declarations[self.site], vec![]);
        for at in range {
            let name = syntax.text(at);
            if !syntax.is_name(at) || matches!(syntax.before(at), "::" | "." | "->") {
                words.push(name);
                continue;
            }
            let mut earlier =
                (site.tokens.start + 1..at).rev().filter(|&other| syntax.text(other) == name);
            if let Some(local) =
                earlier.find(|&other| self.may_declare(other) && self.is_in_scope(other, at))
            {
                words.extend(self.value_of(local)?);
                continue;
            }
            let is_in = |depth: usize| {
                let outer = &site.scope.path[..depth];
                self.program.declared(name).any(|index| *declarations[index].scope.path == *outer)
                    || namespaces
                        .iter()
                        .any(|(path, at)| **path == *outer && syntax.text(*at) == name)
            };
            let is_in_class = site.scope.class.is_some() || self.program.owner(site).is_some();
            let is_member = |index: usize| is_in_class && declarations[index].scope.class.is_some();
            let is_hosts = self.program.declared(name).any(|index| {
                sides[index] == Side::Host && declarations[index].kind == Kind::Variable
            });
            if is_hosts || self.program.named(name).any(is_member) {
                return None;
            }
            let depth = (0..=site.scope.path.len()).rev().find(|&depth| is_in(depth)).unwrap_or(0);
            let outer = site.scope.path[..depth].iter().filter(|outer| !outer.name.is_empty());
            words.extend(outer.flat_map(|outer| [outer.name, "::"]).chain([name]));
        }
        Some(words)
    }

    /// Whether the name at `at`, in the launching function, could be a declaration rather than a use.
    fn may_declare(&self, at: usize) -> bool {
        let syntax = &self.program.syntax;
        let (before, next) = (syntax.before(at), syntax.text(at + 1));
        let mut statement =
            (0..at).rev().map(|at| syntax.text(at)).take_while(|text| !matches!(*text, ";" | "}"));
        syntax.is_name(at - 1)
            || is_keyword(before) && !matches!(before, "return" | "case" | "else")
            || matches!(before, "..." | ">")
            || matches!(before, "," | "&" | "*") && next == "="
            || matches!(before, "{" | "," | "::")
                && matches!(next, "=" | "," | "}" | ";")
                && statement.any(|text| matches!(text, "enum" | "using"))
    }

    /// Whether no block that encloses `declared` ends before `used`. An enum's braces are no block.
    fn is_in_scope(&self, declared: usize, used: usize) -> bool {
        let syntax = &self.program.syntax;
        let start = self.program.declarations[self.site].tokens.start;
        let is_enum = |open: usize| {
            (start..open)
                .rev()
                .map(|at| syntax.text(at))
                .take_while(|text| !matches!(*text, ";" | "{" | "}"))
                .any(|text| text == "enum")
        };
        !(start..declared).any(|open| {
            syntax.text(open) == "{"
                && (declared + 1..=used).contains(&syntax.after(open))
                && !is_enum(open)
        })
    }

    /// The tokens that the launching function's constant or alias, declared at `local`, stands for.
    fn value_of(&mut self, local: usize) -> Option<Vec<&'a str>> {
        let (syntax, body) =
            (&self.program.syntax, self.program.declarations[self.site].body.clone()?);
        self.budget = self.budget.checked_sub(1).filter(|_| body.contains(&local))?;
        let start =
            (body.start..local).rev().find(|&at| matches!(syntax.text(at), ";" | "{" | "}"))? + 1;
        let end = syntax.find(local..body.end, &[";", ")", "}"])?;
        let value = syntax
            .split(local + 2..end)
            .into_iter()
            .next()
            .filter(|_| syntax.text(local + 1) == "=");
        match syntax.text(start) {
            "typedef" => self.resolve(start + 1..local),
            "using" if start + 1 == local => self.resolve(value?),
            _ => {
                syntax.find(start..local, &["const", "constexpr"])?;
                Some([&["("][..], &self.resolve(value?)?, &[")"]].concat())
            }
        }
    }
}
