//! A source's declarations, indexed by name, and each classified as device code, host code or either.

use super::declarations::{Declaration, Declarations, Kind, Namespace, Space, Template};
use super::syntax::Syntax;
use crate::Result;
use crate::source::preprocess::expanded::{Expanded, FIRST_USER_FILE};
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::rc::Rc;

/// Which compiler a declaration is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    /// Always kept: a kernel, or a variable on the device.
    Root,
    /// Kept if device code uses it.
    Either,
    Host,
}

pub(super) struct Program<'t, 'a> {
    pub expanded: &'t Expanded<'a>,
    pub syntax: Syntax<'t, 'a>,
    pub declarations: Vec<Declaration<'a>>,
    pub namespaces: Vec<(Rc<[Namespace<'a>]>, usize)>,
    pub sides: Vec<Side>,
    /// By declaration, the qualifiers that nvcc infers for a function, and that NVRTC must be given.
    pub implied: HashMap<usize, &'static str>,
    /// The declarations of each name, including those in classes.
    by_name: HashMap<&'a str, Vec<usize>>,
    /// The names of the user's classes and enums.
    pub classes: HashSet<&'a str>,
    /// Whether the source has a `using namespace std`, in any scope.
    pub uses_std: bool,
}

impl<'t, 'a> Program<'t, 'a> {
    pub fn read(expanded: &'t Expanded<'a>, name: &str) -> Result<Self> {
        let syntax = Syntax::new(expanded, name)?;
        let Declarations { all: declarations, namespaces, .. } = Declarations::read(&syntax);
        let (sides, implied, by_name, classes) = Default::default();
        let uses_std = syntax.tokens.windows(3).any(|using| {
            using[0].text == "using" && using[1].text == "namespace" && using[2].text == "std"
        });
        let mut program = Self {
            expanded,
            syntax,
            declarations,
            namespaces,
            sides,
            implied,
            by_name,
            classes,
            uses_std,
        };
        for index in 0..program.declarations.len() {
            let side = program.side(index);
            program.sides.push(side);
            let declaration = &program.declarations[index];
            declaration
                .names
                .iter()
                .for_each(|name| program.by_name.entry(name).or_default().push(index));
            if declaration.kind == Kind::Type
                && declaration.defined().is_some()
                && !program.is_ours(index)
            {
                program.classes.extend(&declaration.names);
            }
        }
        Ok(program)
    }

    /// Whether the declaration comes from this library's headers, and not from the user's source.
    pub fn is_ours(&self, index: usize) -> bool {
        self.syntax.tokens[self.declarations[index].tokens.start].file < FIRST_USER_FILE
    }

    pub fn named(&self, name: &str) -> impl Iterator<Item = usize> + Clone {
        self.by_name.get(name).into_iter().flatten().copied()
    }

    /// The user's declarations of this name, outside classes.
    pub fn declared(&self, name: &str) -> impl Iterator<Item = usize> + Clone {
        self.named(name)
            .filter(|&index| self.declarations[index].scope.class.is_none() && !self.is_ours(index))
    }

    pub fn is_namespace(&self, name: &str) -> bool {
        self.namespaces.iter().any(|&(_, at)| {
            self.syntax.text(at) == name && self.syntax.tokens[at].file >= FIRST_USER_FILE
        })
    }

    pub fn is_kernel(&self, index: usize) -> bool {
        self.declarations[index].kind == Kind::Function && self.sides[index] == Side::Root
    }

    /// For a member that is defined outside its class, such as `A::f`, the name of that class.
    pub fn owner(&self, declaration: &Declaration<'a>) -> Option<&'a str> {
        declaration
            .head
            .qualifiers
            .iter()
            .map(|&at| self.syntax.text(at))
            .find(|name| self.classes.contains(name))
    }

    /// The declaration's tokens up to its body or its initialiser.
    pub fn signature(&self, index: usize) -> Range<usize> {
        let declaration = &self.declarations[index];
        let end = declaration
            .defined()
            .map_or(declaration.signature_end(&self.syntax), |(_, body)| body.start);
        declaration.tokens.start..end
    }

    pub fn place(&self, index: usize) -> String {
        let declaration = &self.declarations[index];
        self.expanded
            .place(&self.syntax.tokens[declaration.head.name.unwrap_or(declaration.tokens.start)])
    }

    /// `name`, qualified with the namespaces that the declaration is in and with its own qualifiers.
    pub fn path(&self, index: usize, name: &str, with_inline: bool) -> String {
        let Declaration { scope, head, .. } = &self.declarations[index];
        let outer = scope
            .path
            .iter()
            .filter(|outer| !outer.name.is_empty() && (with_inline || !outer.is_inline));
        let qualifiers = head.qualifiers.iter().map(|&at| self.syntax.text(at));
        outer.map(|outer| outer.name).chain(qualifiers).chain([name]).collect::<Vec<_>>().join("::")
    }

    /// Classifies a declaration. Only the declarations before it have been classified yet.
    fn side(&mut self, index: usize) -> Side {
        let (declaration, syntax) = (&self.declarations[index], &self.syntax);
        let has = |word| declaration.has(syntax, word);
        match (declaration.kind, declaration.space) {
            (Kind::Function, Space::Kernel) => Side::Root,
            (Kind::Variable, Space::Device | Space::Constant) => Side::Root,
            (Kind::Function, Space::Unstated) => {
                let end = declaration.signature_end(syntax);
                if syntax.text(end) == "=" && matches!(syntax.text(end + 1), "default" | "delete") {
                    return Side::Either;
                }
                let is_guide = syntax.before(end) != ")"
                    && self.classes.contains(declaration.name(syntax))
                    && declaration.scope.class.is_none()
                    && declaration.head.qualifiers.is_empty();
                let (side, qualifiers) = match self.earlier(declaration) {
                    _ if is_guide => return Side::Either,
                    Some(earlier) if self.is_kernel(earlier) => (Side::Root, "__global__"),
                    Some(_) => (Side::Either, "__device__"),
                    None if has("constexpr") || has("consteval") => {
                        (Side::Either, "__host__ __device__")
                    }
                    None => return Side::Host,
                };
                self.implied.insert(index, qualifiers);
                side
            }
            (Kind::Function, Space::Host) => Side::Host,
            (Kind::Variable, Space::Unstated | Space::Host) => {
                let is_field = declaration.scope.class.is_some() && !has("static");
                let last = syntax
                    .outermost(declaration.start..declaration.head.end)
                    .map(|at| syntax.text(at));
                let is_const =
                    last.filter(|text| matches!(*text, "const" | "*")).last() == Some("const");
                if is_field || is_const || has("constexpr") { Side::Either } else { Side::Host }
            }
            _ => Side::Either,
        }
    }

    /// The device function that this one specialises or declares again. nvcc gives it the same qualifiers.
    fn earlier(&self, declaration: &Declaration<'a>) -> Option<usize> {
        let types = |of: &Declaration<'a>| {
            of.head.params.clone().map(|params| self.syntax.parameter_types(params))
        };
        let is_special =
            matches!(declaration.template, Template::Specialisation | Template::Instantiation);
        let is_member = self.owner(declaration).is_some();
        let candidates = self.named(declaration.name(&self.syntax)).filter(|&earlier| {
            let other = &self.declarations[earlier];
            let is_near = match other.scope.class {
                Some(class) => self.declarations[class].names.iter().any(|name| {
                    declaration.head.qualifiers.iter().any(|&at| self.syntax.text(at) == *name)
                }),
                None => {
                    !is_member
                        && !self.is_ours(earlier)
                        && (other.scope.path == declaration.scope.path
                            || !declaration.head.qualifiers.is_empty())
                }
            };
            let operator = |of: &Declaration<'a>| {
                of.head
                    .name
                    .filter(|&at| self.syntax.text(at) == "operator")
                    .map(|at| self.syntax.text(at + 1))
            };
            other.kind == Kind::Function && is_near && operator(other) == operator(declaration)
        });
        let count = |of: &Declaration<'a>| {
            of.head.params.clone().map(|params| self.syntax.split(params).len())
        };
        let same = candidates.filter(|&earlier| match &self.declarations[earlier] {
            other if is_special => {
                (other.template == Template::Generic || is_member)
                    && count(other) == count(declaration)
            }
            other => {
                (other.template == declaration.template || is_member)
                    && types(other) == types(declaration)
            }
        });
        let is_free = declaration.scope.class.is_none();
        same.filter(|_| is_free).find(|&earlier| self.sides[earlier] != Side::Host)
    }
}
