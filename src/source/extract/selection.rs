//! Chooses what the compiler sees.
//!
//! A source without host code is kept whole. In any other, a declaration is kept if it is a kernel
//! or a device variable, or if something that is kept mentions its name. That takes every overload
//! and specialisation of the name, so the compiler chooses among them as nvcc does. Host functions
//! and variables are never kept, but leave behind what keeps their absence from changing an answer:
//! a deleted overload, a constructor, a table of virtual functions.

use super::declarations::{Declaration, Kind, Space, Template};
use super::edits::Edits;
use super::program::{Program, Side};
use super::syntax::is_keyword;
use crate::source::headers;
use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

/// Functions that are called without being named.
const UNNAMED_CALLS: [&str; 5] = ["operator", "begin", "end", "get", "swap"];

/// What is left of a declaration that the compiler refused, for needing something of the host's.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Reduced {
    /// A class or a function without its body, so that using it is an error.
    Declared,
    Gone,
}

pub(super) struct Selection<'p, 't, 'a> {
    program: &'p Program<'t, 'a>,
    reduced: &'p BTreeMap<usize, Reduced>,
    pub edits: Edits,
    pub kept: Vec<bool>,
    /// The names in what is kept.
    pub mentioned: HashSet<&'a str>,
    /// Whether the source has host code, so that only what kernels reach is kept.
    pub prunes: bool,
    /// The names that were qualified with `std::`.
    in_std: HashSet<&'a str>,
    uses_std: bool,
    unread: Vec<usize>,
}

impl<'p, 't, 'a> Selection<'p, 't, 'a> {
    /// `wanted` are names that are used from outside the source.
    pub fn make(
        program: &'p Program<'t, 'a>,
        reduced: &'p BTreeMap<usize, Reduced>,
        wanted: &[&'a str],
    ) -> Self {
        let Program { declarations, syntax, sides, expanded, .. } = program;
        let has_host_header = expanded.left_out.iter().any(|name| !headers::is_built_in(name));
        let mut selection = Self {
            program,
            reduced,
            edits: Edits::new(syntax.tokens.len()),
            kept: vec![false; declarations.len()],
            mentioned: HashSet::new(),
            prunes: sides.contains(&Side::Host) || has_host_header,
            in_std: HashSet::new(),
            uses_std: declarations.iter().any(|using| {
                using.kind == Kind::UsingNamespace && syntax.text(using.start + 2) == "std"
            }),
            unread: vec![],
        };
        let outermost =
            || (0..declarations.len()).filter(|&index| declarations[index].scope.class.is_none());
        outermost()
            .for_each(|index| selection.edits.set(declarations[index].tokens.clone(), false));
        wanted.iter().for_each(|name| selection.mention(name, true));
        loop {
            selection.unread.extend(
                outermost()
                    .filter(|&index| !selection.kept[index] && selection.is_wanted_unnamed(index))
                    .collect::<Vec<_>>(),
            );
            if selection.unread.is_empty() {
                break;
            }
            while let Some(index) = selection.unread.pop() {
                if !selection.kept[index] && selection.can_keep(index) {
                    selection.keep(index);
                }
            }
        }
        selection.keep_assertions();
        selection.delete_host_overloads();
        selection
    }

    fn can_keep(&self, index: usize) -> bool {
        let has_type = self.program.declarations[index].kind == Kind::Variable
            && self.program.declarations[index].defined().is_some();
        (self.program.sides[index] != Side::Host || has_type)
            && self.reduced.get(&index) != Some(&Reduced::Gone)
    }

    /// Whether a declaration outside classes is wanted although nothing may mention its name.
    fn is_wanted_unnamed(&self, index: usize) -> bool {
        let Program { declarations, syntax, sides, classes, .. } = self.program;
        let declaration = &declarations[index];
        if self.program.is_ours(index) || !self.can_keep(index) {
            return false;
        }
        if !self.prunes || sides[index] == Side::Root {
            return true;
        }
        if let Some(class) = self.program.owner(declaration) {
            return self.mentioned.contains(class);
        }
        let about = syntax.mentions(self.program.signature(index)).map(|at| syntax.text(at));
        let about: Vec<_> = about
            .filter(|name| classes.contains(name) && !declaration.names.contains(name))
            .collect();
        let is_about_kept = about.iter().any(|name| self.mentioned.contains(name));
        match declaration.kind {
            Kind::UsingNamespace => self.names_namespace(declaration),
            Kind::Other => {
                syntax.text(declaration.start) == "_Pragma" || declaration.space.is_device()
            }
            Kind::Function if is_about_kept => true,
            Kind::Function if UNNAMED_CALLS.contains(&declaration.name(syntax)) => about.is_empty(),
            // A library's template may use its specialisation.
            _ => self.specialises_library(index) && (is_about_kept || about.is_empty()),
        }
    }

    fn specialises_library(&self, index: usize) -> bool {
        let (declaration, syntax) = (&self.program.declarations[index], &self.program.syntax);
        let name = declaration.head.tag.as_ref().and_then(|tag| tag.name).or(declaration.head.name);
        let is_special =
            |at| declaration.template == Template::Specialisation || syntax.text(at + 1) == "<";
        let is_std = |at| {
            syntax.before(at - 1) == "std" && syntax.before(at - 2) != "::"
                || declaration.scope.path.first().is_some_and(|outer| outer.name == "std")
        };
        let has_primary = |at| {
            self.program.declared(syntax.text(at)).any(|other| {
                other < index && self.program.declarations[other].template == Template::Generic
            })
        };
        let is_template =
            matches!(declaration.template, Template::Generic | Template::Specialisation);
        name.is_some_and(|at| is_template && is_special(at) && !has_primary(at) && !is_std(at))
    }

    /// Whether the namespace of a `using namespace` is one that device code can have.
    fn names_namespace(&self, using: &Declaration<'a>) -> bool {
        let syntax = &self.program.syntax;
        let names: Vec<_> =
            syntax.mentions(using.start + 2..using.tokens.end).map(|at| syntax.text(at)).collect();
        match names[..] {
            ["std"]
            | ["cooperative_groups" | "devsession" | "nvcuda" | "nv" | "cub" | "cuda", ..]
            | ["thrust"] => true,
            ["std", ..] | [] => false,
            [first, ..] => {
                self.program.is_namespace(first) || self.program.declared(first).next().is_some()
            }
        }
    }

    fn mention(&mut self, name: &'a str, in_std: bool) {
        let is_new_in_std = (in_std || self.uses_std) && self.in_std.insert(name);
        if !self.mentioned.insert(name) && !is_new_in_std && !in_std {
            return;
        }
        let program = self.program;
        let theirs = program
            .declared(name)
            .map(|index| &program.declarations[index])
            .filter(|theirs| theirs.scope.path.is_empty());
        let is_taken = theirs.clone().next().is_some();
        let can_overload = theirs
            .clone()
            .all(|theirs| theirs.kind == Kind::Function && theirs.template == Template::No);
        let outside_classes =
            program.named(name).filter(|&index| program.declarations[index].scope.class.is_none());
        self.unread.extend(outside_classes.filter(|&index| match &program.declarations[index] {
            _ if self.kept[index] => false,
            // The user's own `uint` or `min` takes the place of the library's.
            ours if program.is_ours(index) && ours.scope.path.is_empty() => {
                !is_taken || can_overload && ours.template == Template::Generic
            }
            _ if program.is_ours(index) => in_std || self.uses_std && !is_taken,
            theirs => program.owner(theirs).is_none(),
        }));
    }

    fn keep_tokens(&mut self, range: Range<usize>, index: usize) {
        let syntax = &self.program.syntax;
        let is_in_std = self.program.declarations[index]
            .scope
            .path
            .first()
            .is_some_and(|outer| outer.name == "std");
        // nvcc lets `register` pass in C++17, and NVRTC does not.
        range.clone().for_each(|at| self.edits.kept[at] = syntax.text(at) != "register");
        for at in syntax.mentions(range) {
            self.mention(
                syntax.text(at),
                is_in_std || syntax.before(at) == "::" && syntax.before(at - 1) == "std",
            );
        }
    }

    fn keep(&mut self, index: usize) {
        let Program { declarations, syntax, sides, implied, .. } = self.program;
        let declaration = &declarations[index];
        let Range { start, mut end } = declaration.tokens;
        self.kept[index] = true;
        if let Some(qualifiers) = implied.get(&index) {
            let linkage = syntax.text(declaration.start) == "extern"
                && syntax.text(declaration.start + 1).starts_with('"');
            self.edits.insert(
                syntax.after_attributes(declaration.start + 2 * usize::from(linkage)),
                qualifiers,
            );
        }
        if self.reduced.contains_key(&index) {
            end = declaration
                .defined()
                .map_or(declaration.signature_end(syntax), |(tag, _)| tag.after_name);
            self.keep_tokens(start..end, index);
            return self.edits.insert(end, ";");
        }
        match declaration.kind {
            Kind::Variable
                if declaration.space == Space::Unstated && declaration.scope.class.is_none() =>
            {
                self.make_constant(index)
            }
            // The toolkit's header may be left out.
            Kind::UsingNamespace
                if declaration.scope.path.is_empty()
                    && matches!(syntax.text(start + 2), "nvcuda" | "cub" | "thrust" | "cuda") =>
            {
                self.edits.insert(start, &format!("namespace {} {{}}", syntax.text(start + 2)));
            }
            _ => {}
        }
        // Of a host variable that defines its type, only the type is kept.
        if let (Side::Host, Some((tag, body))) = (sides[index], declaration.defined()) {
            end = body.end + 1;
            self.edits.insert(end, ";");
            return self.keep_class(index, tag.key..end);
        }
        self.keep_class(index, start..end);
    }

    /// Keeps the range, but for the members in it that are the host's.
    fn keep_class(&mut self, index: usize, range: Range<usize>) {
        let Program { declarations, syntax, sides, .. } = self.program;
        let (mut at, mut has_constructor) = (range.start, false);
        for &inner in &declarations[index].members {
            let member = &declarations[inner];
            self.keep_tokens(at..member.tokens.start, index);
            at = member.tokens.end;
            let (name, name_at) = (member.name(syntax), member.head.name.unwrap_or(member.start));
            let is_constructor =
                declarations[index].names.contains(&name) && syntax.before(name_at) != "~";
            let is_empty = member
                .body
                .as_ref()
                .is_some_and(|body| body.len() == 2 && syntax.before(body.start - 1) == "(");
            if self.can_keep(inner) {
                self.keep(inner);
            } else if member.kind != Kind::Function
                || sides[inner] != Side::Host && !member.has(syntax, "virtual")
            {
                continue;
            } else if member.has(syntax, "virtual") {
                self.edits.insert(
                    member.tokens.start,
                    &format!("__device__ virtual void devsession_virtual_{inner}() {{}}"),
                );
            } else if is_constructor && is_empty {
                // A variable on the device may have a type whose constructor does nothing.
                self.edits.insert(member.tokens.start, &format!("__device__ {name}() {{}}"));
            } else if is_constructor && !std::mem::replace(&mut has_constructor, true) {
                // It stays no aggregate, which also decides whether a derived class may use its padding.
                self.edits.insert(
                    member.tokens.start,
                    &format!("__device__ {name}(::devsession_host&);"),
                );
            }
        }
        self.keep_tokens(at..range.end, index);
    }

    /// nvcc lets a kernel read any `const` number whose value is known, and NVRTC only a `constexpr` one.
    fn make_constant(&mut self, index: usize) {
        let (declaration, syntax) = (&self.program.declarations[index], &self.program.syntax);
        let is_plain = ["constexpr", "extern", "volatile", "*", "&"]
            .iter()
            .all(|word| !declaration.has(syntax, word));
        let has_value =
            syntax.find(declaration.head.end..declaration.tokens.end, &["=", "{", "("]).is_some();
        if is_plain
            && has_value
            && self.program.sides[index] != Side::Host
            && declaration.head.qualifiers.is_empty()
        {
            self.edits.insert(syntax.after_attributes(declaration.start), "constexpr");
        }
    }

    fn keep_assertions(&mut self) {
        let Program { declarations, syntax, .. } = self.program;
        for (index, assertion) in declarations.iter().enumerate() {
            let mut names = syntax.mentions(assertion.tokens.clone()).map(|at| syntax.text(at));
            let is_unkept = assertion.kind == Kind::Assertion
                && assertion.scope.class.is_none()
                && !self.kept[index];
            if is_unkept && self.can_keep(index) && names.all(|name| self.mentioned.contains(name))
            {
                self.keep(index);
            }
        }
    }

    /// Where nvcc would choose a host function and refuse the call, no device overload may be chosen.
    fn delete_host_overloads(&mut self) {
        let Program { declarations, syntax, sides, .. } = self.program;
        let mut deleted = HashSet::new();
        for (index, host) in declarations.iter().enumerate() {
            let Some(params) = host.head.params.clone().filter(|_| sides[index] == Side::Host)
            else {
                continue;
            };
            let name = host.name(syntax);
            let competes = |other: usize| {
                let Declaration { kind, scope, .. } = &declarations[other];
                self.kept[other]
                    && *kind == Kind::Function
                    && sides[other] == Side::Either
                    && scope.class == host.scope.class
                    && !self.program.is_ours(other)
            };
            let is_plain = host.head.qualifiers.is_empty()
                && matches!(host.template, Template::No | Template::Generic)
                && !is_keyword(name)
                && !host.has(syntax, "virtual")
                && !host.has(syntax, "friend");
            if !is_plain
                || self.reduced.contains_key(&index)
                || !self.program.named(name).any(competes)
            {
                continue;
            }
            let (signature, types) =
                (self.program.signature(index), syntax.parameter_types(params));
            let is_absent = |name: &str| {
                name == "std"
                    || self.program.classes.contains(name) && !self.mentioned.contains(name)
            };
            // Deleting a copy or a default constructor would stop what nvcc allows.
            let is_special =
                host.scope.class.is_some_and(|class| declarations[class].names.contains(&name))
                    && (types.is_empty() || types.contains(&name));
            let key = (
                host.scope.class,
                host.scope.path.iter().map(|outer| outer.name).collect::<Vec<_>>(),
                name,
                types,
            );
            if is_special
                || signature.clone().any(|at| is_absent(syntax.text(at)))
                || !deleted.insert(key)
            {
                continue;
            }
            signature.clone().for_each(|at| self.edits.kept[at] = syntax.text(at) != "__host__");
            self.edits.insert(syntax.after_attributes(host.start), "__device__");
            self.edits.insert(signature.end, "= delete;");
            self.kept[index] = true;
        }
    }

    /// What to leave of a declaration in which the compiler found an error, if it can be done without.
    pub fn reduction(&self, index: usize) -> Option<Reduced> {
        let (program, declaration) = (self.program, &self.program.declarations[index]);
        let (is_member, has) =
            (declaration.scope.class.is_some(), |word| declaration.has(&program.syntax, word));
        // Without it, its name would mean something in an outer scope.
        let is_special = declaration
            .head
            .tag
            .as_ref()
            .and_then(|tag| tag.name)
            .is_some_and(|at| program.syntax.text(at + 1) == "<");
        let hides = !is_special
            && declaration.names.iter().any(|name| {
                program.declared(name).any(|other| {
                    self.kept[other]
                        && program.declarations[other].scope.path.len()
                            < declaration.scope.path.len() + usize::from(is_member)
                })
            });
        let is_whole = !self.reduced.contains_key(&index);
        match declaration.kind {
            _ if !self.prunes
                || !self.kept[index]
                || program.is_ours(index)
                || program.sides[index] == Side::Root =>
            {
                None
            }
            Kind::Function if declaration.space == Space::Device => None,
            Kind::Function
                if is_whole
                    && declaration.body.is_some()
                    && program.sides[index] != Side::Host
                    && program.owner(declaration).is_none() =>
            {
                Some(Reduced::Declared)
            }
            Kind::Variable if is_member && !has("static") => None,
            Kind::Type
                if is_whole
                    && declaration.declarators.is_empty()
                    && declaration.defined().is_some_and(|(tag, _)| {
                        tag.name.is_some() && program.syntax.text(tag.key) != "enum"
                    }) =>
            {
                Some(Reduced::Declared)
            }
            Kind::Type if is_member && declaration.names.is_empty() => None,
            Kind::Type | Kind::Variable if hides => None,
            Kind::Assertion | Kind::Other => None,
            _ => Some(Reduced::Gone),
        }
    }
}
