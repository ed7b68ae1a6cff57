//! Rewrites template arguments so that they mean the same outside the function that has them.

use super::declarations::Kind;
use super::program::{Program, Side};
use super::syntax::is_keyword;
use std::ops::Range;

/// The most constants and aliases of a launching function that are substituted for one instance.
const MAX_SUBSTITUTIONS: usize = 64;

/// The words that each of a template's parameters stands for.
pub(super) type Bindings<'a> = Vec<(&'a str, Vec<&'a str>)>;

pub(super) struct Resolver<'p, 't, 'a> {
    pub program: &'p Program<'t, 'a>,
    pub site: usize,
    /// What the function's own template parameters stand for.
    bindings: Bindings<'a>,
    budget: usize,
}

impl<'p, 't, 'a> Resolver<'p, 't, 'a> {
    pub fn new(program: &'p Program<'t, 'a>, site: usize, bindings: Bindings<'a>) -> Self {
        Self { program, site, bindings, budget: MAX_SUBSTITUTIONS }
    }

    /// Whether it has met any of the function's own constants and aliases.
    pub fn has_substituted(&self) -> bool {
        self.budget < MAX_SUBSTITUTIONS
    }

    pub fn resolve(&mut self, range: Range<usize>) -> Option<Vec<&'a str>> {
        let Program { declarations, syntax, namespaces, sides, .. } = self.program;
        let (site, mut words) = (&declarations[self.site], vec![]);
        for at in range {
            let name = syntax.text(at);
            if !syntax.is_name(at) || matches!(syntax.before(at), "::" | "." | "->") {
                words.push(name);
                continue;
            }
            if let Some((_, bound)) = self.bindings.iter().find(|(param, _)| *param == name) {
                words.extend(bound);
                continue;
            }
            if name == "scalar_t"
                && (site.tokens.start..at).any(|at| syntax.text(at).starts_with("AT_DISPATCH_"))
            {
                return None;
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
        syntax.closed_between(start, declared, used).all(is_enum)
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
