//! Chooses what the compiler sees.
//!
//! A source without host code is kept whole. In any other, a declaration is kept if it is a kernel
//! or a device variable, or if something that is kept mentions its name. That takes every overload
//! and specialisation of the name, so the compiler chooses among them as nvcc does. A host function
//! is kept as a declaration that nothing defines: overloads, traits and layouts then stay what they
//! were, and a call of it is an error when the code is linked.

use super::declarations::{Declaration, Kind, Template};
use super::edits::Edits;
use super::program::{Program, Side};
use super::reduction::{self, Reduced};
use crate::source::headers;
use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;

/// Functions that are called without being named.
const UNNAMED_CALLS: [&str; 5] = ["operator", "begin", "end", "get", "swap"];

pub(super) struct Selection<'p, 't, 'a> {
    program: &'p Program<'t, 'a>,
    reduced: &'p BTreeMap<usize, Reduced>,
    pub edits: Edits,
    pub kept: Vec<bool>,
    /// The names in what is kept.
    pub mentioned: HashSet<&'a str>,
    /// Whether the source has host code, in which case only what kernels reach is kept.
    pub prunes: bool,
    /// The names that kept code passes as a template's first or last argument, except in the head
    /// of a specialisation.
    arguments: HashSet<&'a str>,
    /// The names after `.` and `->`.
    members: HashSet<&'a str>,
    unread: Vec<usize>,
}

impl<'p, 't, 'a> Selection<'p, 't, 'a> {
    /// `wanted` are extra names to keep: those in the template instances that will be compiled.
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
            arguments: HashSet::new(),
            members: HashSet::new(),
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
            if selection.unread.is_empty() && !selection.declare_host_functions() {
                break;
            }
            while let Some(index) = selection.unread.pop() {
                if !selection.kept[index] && selection.can_keep(index) {
                    selection.keep(index);
                }
            }
        }
        selection.keep_assertions();
        selection.keep_constructors();
        selection.keep_member_types();
        selection
    }

    fn can_keep(&self, index: usize) -> bool {
        let (program, declaration) = (self.program, &self.program.declarations[index]);
        let is_field = declaration.kind == Kind::Variable
            && declaration.scope.class.is_some()
            && !declaration.has(&program.syntax, "static");
        match program.sides[index] {
            Side::Root => true,
            Side::Host if declaration.kind != Kind::Variable || declaration.defined().is_none() => {
                false
            }
            _ => {
                self.reduced.get(&index) != Some(&Reduced::Gone)
                    && (is_field || !self.prunes || !reduction::is_about_host_class(program, index))
            }
        }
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
            // A library's template may use the user's specialisation of it.
            _ => self.specialises_library(index) && (is_about_kept || about.is_empty()),
        }
    }

    fn specialises_library(&self, index: usize) -> bool {
        let (declaration, syntax) = (&self.program.declarations[index], &self.program.syntax);
        let name = declaration.head.tag.as_ref().and_then(|tag| tag.name).or(declaration.head.name);
        let is_special =
            |at| declaration.template == Template::Specialisation || syntax.text(at + 1) == "<";
        // Of the standard library, only our own stand-ins are there to specialise.
        let is_absent = |at: usize| {
            let is_std = syntax.text(at.wrapping_sub(2)) == "std"
                && syntax.text(at.wrapping_sub(4)) != "cuda"
                || declaration.scope.path.first().is_some_and(|outer| outer.name == "std");
            is_std && !self.program.named(syntax.text(at)).any(|other| self.program.is_ours(other))
        };
        let has_primary = |at| {
            self.program.declared(syntax.text(at)).any(|other| {
                other < index && self.program.declarations[other].template == Template::Generic
            })
        };
        let is_template =
            matches!(declaration.template, Template::Generic | Template::Specialisation);
        name.is_some_and(|at| is_template && is_special(at) && !has_primary(at) && !is_absent(at))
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
        if !self.mentioned.insert(name) && !in_std {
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
            _ if program.is_ours(index) => in_std || self.program.uses_std && !is_taken,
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
        self.edits.set(range.clone(), true);
        self.members.extend(
            range
                .clone()
                .filter(|&at| matches!(syntax.before(at), "." | "->" | "template"))
                .map(|at| syntax.text(at)),
        );
        let head = &self.program.declarations[index].head;
        let specialised = head.tag.as_ref().map_or(0..0, |tag| tag.key..tag.after_name);
        for at in syntax.mentions(range) {
            let closes =
                syntax.text(at + 1).starts_with('>') && matches!(syntax.before(at), "<" | ",");
            if (closes || syntax.before(at) == "<" && syntax.text(at + 1) == ",")
                && !specialised.contains(&at)
            {
                self.arguments.insert(syntax.text(at));
            }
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
        implied.get(&index).inspect(|qualifiers| self.qualify(declaration, qualifiers));
        if let (Some(Reduced::Scope), Some((tag, body))) =
            (self.reduced.get(&index), declaration.defined())
        {
            self.edits.insert(
                tag.key,
                &format!("namespace {} {{", tag.name.map_or("", |at| syntax.text(at))),
            );
            self.edits.append(body.end, "}");
            let is_loose = |&inner: &usize| {
                declarations[inner].kind == Kind::Type || declarations[inner].has(syntax, "static")
            };
            for inner in declaration.members.iter().copied().filter(is_loose) {
                if self.can_keep(inner) {
                    self.keep(inner);
                }
            }
            return;
        }
        if self.reduced.contains_key(&index) {
            end = declaration
                .defined()
                .map_or(declaration.signature_end(syntax), |(tag, _)| tag.after_name);
            self.keep_tokens(start..end, index);
            return self.edits.insert(end, ";");
        }
        // The toolkit's header may be left out, so declare the namespace that the `using` names.
        let library = syntax.text(start + 2);
        if declaration.kind == Kind::UsingNamespace
            && declaration.scope.path.is_empty()
            && matches!(library, "nvcuda" | "cub" | "thrust" | "cuda")
        {
            self.edits.insert(start, &format!("namespace {library} {{}}"));
        }
        // Of a host variable that defines its type, only the type is kept.
        if let (Side::Host, Some((tag, body))) = (sides[index], declaration.defined()) {
            end = body.end + 1;
            self.edits.insert(end, ";");
            return self.keep_class(index, tag.key..end);
        }
        self.keep_class(index, start..end);
    }

    fn qualify(&mut self, function: &Declaration<'a>, qualifiers: &str) {
        let syntax = &self.program.syntax;
        let has_linkage = syntax.text(function.start) == "extern"
            && syntax.text(function.start + 1).starts_with('"');
        self.edits.insert(
            syntax.after_attributes(function.start + 2 * usize::from(has_linkage)),
            qualifiers,
        );
    }

    /// Keeps the tokens in `range`, except for the host-only members of the class that they define.
    fn keep_class(&mut self, index: usize, range: Range<usize>) {
        let Program { declarations, syntax, .. } = self.program;
        let mut at = range.start;
        for &inner in &declarations[index].members {
            let member = &declarations[inner];
            self.keep_tokens(at..member.tokens.start, index);
            at = member.tokens.end;
            if self.can_keep(inner) {
                self.keep(inner);
            } else if member.has(syntax, "virtual") {
                // The class keeps its table of virtual functions, and so its layout.
                self.edits.insert(
                    member.tokens.start,
                    &format!("__device__ virtual void devsession_virtual_{inner}() {{}}"),
                );
            }
        }
        self.keep_tokens(at..range.end, index);
    }

    /// Whether this host function could affect kept code's overloads or traits, and can be declared.
    fn is_noticed(&self, index: usize) -> bool {
        let (program, syntax) = (self.program, &self.program.syntax);
        let (host, signature) = (&program.declarations[index], program.signature(index));
        let is_plain = host.kind == Kind::Function
            && program.sides[index] == Side::Host
            && host.head.qualifiers.is_empty()
            && matches!(host.template, Template::No | Template::Generic);
        if !is_plain || self.kept[index] || self.reduced.contains_key(&index) {
            return false;
        }
        let name = host.name(syntax);
        let is_called = UNNAMED_CALLS.contains(&name) || self.mentioned.contains(name);
        let mut classes = syntax
            .mentions(signature.clone())
            .map(|at| syntax.text(at))
            .filter(|name| program.classes.contains(name));
        let is_noticed = match host.scope.class {
            Some(class) => {
                self.kept[class]
                    && !self.reduced.contains_key(&class)
                    && (is_called || self.members.contains(name))
            }
            None => self.mentioned.contains(name) || is_called && classes.clone().next().is_some(),
        };
        let is_named_member =
            host.scope.class.is_some() && name != "operator" && !program.classes.contains(name);
        let is_virtual =
            host.has(syntax, "virtual") || syntax.find(signature, &["override", "final"]).is_some();
        is_noticed
            && !is_virtual
            && classes.all(|class| self.mentioned.contains(class))
            && (is_named_member || !reduction::is_about_host_class(program, index))
    }

    /// Keeps a bodiless declaration of each host function that `is_noticed`. Returns whether it added any.
    fn declare_host_functions(&mut self) -> bool {
        let Program { declarations, syntax, .. } = self.program;
        let noticed: Vec<_> =
            (0..declarations.len()).filter(|&index| self.is_noticed(index)).collect();
        for &index in &noticed {
            let (host, signature) = (&declarations[index], self.program.signature(index));
            let params = host.head.params.iter().flat_map(|params| syntax.split(params.clone()));
            let names: Vec<_> = params.filter_map(|param| syntax.parameter(param).1).collect();
            for at in signature.clone().filter(|&at| syntax.text(at) != "__host__") {
                if names.contains(&at) {
                    self.edits.kept[at] = true
                } else {
                    self.keep_tokens(at..at + 1, index)
                }
            }
            for class in reduction::host_classes(self.program, index) {
                if self.edits.kept[class.start] {
                    self.edits
                        .insert(class.start, &format!("::devsession_number<{}>", class.start));
                    self.edits.set(class, false);
                }
            }
            // A variable on the device may have a type whose constructor and destructor do nothing.
            let is_empty = host
                .body
                .as_ref()
                .is_some_and(|body| body.len() == 2 && syntax.before(body.start - 1) == "(");
            let is_special = host
                .scope
                .class
                .is_some_and(|class| declarations[class].names.contains(&host.name(syntax)));
            self.qualify(host, "__device__");
            self.edits.insert(signature.end, if is_empty && is_special { "{}" } else { ";" });
            self.kept[index] = true;
        }
        !noticed.is_empty()
    }

    /// Gives a stand-in constructor to each class that lost one, so that the class does not become
    /// an aggregate. That also decides whether a derived class may use its padding.
    fn keep_constructors(&mut self) {
        let Program { declarations, syntax, .. } = self.program;
        let classes = declarations
            .iter()
            .enumerate()
            .filter(|&(index, _)| self.kept[index] && !self.reduced.contains_key(&index));
        for (_, class) in classes {
            let is_constructor =
                |at: usize| class.names.contains(&syntax.text(at)) && syntax.before(at) != "~";
            let mut left_out = class
                .members
                .iter()
                .filter(|&&inner| !self.kept[inner])
                .map(|&inner| &declarations[inner]);
            if let Some(member) = left_out.find(|member| {
                member.kind == Kind::Function && member.head.name.is_some_and(is_constructor)
            }) {
                self.edits.insert(
                    member.tokens.start,
                    &format!("__device__ {}(::devsession_host&);", member.name(syntax)),
                );
            }
        }
    }

    /// The members that are left out of classes that are kept whole.
    fn lost_members(&self) -> impl Iterator<Item = usize> + use<'_, 'p, 't, 'a> {
        let is_whole = |class: usize| self.kept[class] && !self.reduced.contains_key(&class);
        let declarations = &self.program.declarations;
        (0..declarations.len()).filter(move |&index| {
            !self.kept[index] && declarations[index].scope.class.is_some_and(is_whole)
        })
    }

    /// Gives a stand-in to each alias of a host type that kept code names. Types that are spelled alike get the same.
    fn keep_member_types(&mut self) {
        let Program { declarations, syntax, .. } = self.program;
        let aliases = self.lost_members().filter(|&index| {
            declarations[index].kind == Kind::Type && declarations[index].template == Template::No
        });
        for alias in aliases.map(|index| &declarations[index]).collect::<Vec<_>>() {
            let words = alias.tokens.clone().map(|at| syntax.text(at));
            let spelling: Vec<_> = words
                .filter(|word| {
                    !matches!(*word, "using" | "typedef" | "=") && !alias.names.contains(word)
                })
                .collect();
            let number = BuildHasherDefault::<DefaultHasher>::default().hash_one(spelling);
            for name in alias.names.iter().filter(|name| self.mentioned.contains(*name)) {
                self.edits.insert(
                    alias.tokens.start,
                    &format!("typedef ::devsession_host_type<{number}ull> {name};"),
                );
            }
        }
    }

    /// Why the source can't be compiled, if a template tests for a function or a variable that is left out. The
    /// source is refused, because nvcc answers such a test with the host's declarations in view.
    pub fn hidden_from_traits(&self) -> Option<String> {
        let Program { declarations, syntax, sides, .. } = self.program;
        let templates = (0..declarations.len()).filter(|&index| {
            self.kept[index]
                && declarations[index].template == Template::Generic
                && !self.program.is_ours(index)
        });
        let tests = templates.flat_map(|index| {
            let is_concept = declarations[index].has(syntax, "concept");
            let range = if is_concept {
                declarations[index].tokens.clone()
            } else {
                self.program.signature(index)
            };
            range.filter_map(move |at| match syntax.text(at) {
                "decltype" | "sizeof" | "noexcept" => Some(syntax.inside(at + 1)),
                "requires" => {
                    Some(at..syntax.after_constraint(at).max(syntax.after(syntax.after(at + 1))))
                }
                _ => None,
            })
        });
        let tested: HashSet<_> = tests
            .flatten()
            .filter(|&at| syntax.is_name(at))
            .map(|at| {
                (
                    syntax.text(at),
                    matches!(syntax.before(at), "." | "->" | "::"),
                    syntax.text(at + 1) == "(",
                )
            })
            .collect();
        let is_tested = |index: usize, as_member| {
            let (name, kind) = (declarations[index].name(syntax), declarations[index].kind);
            kind != Kind::Type
                && (tested.contains(&(name, as_member, true))
                    || as_member && tested.contains(&(name, true, false)))
        };
        let is_sole = |index: usize| {
            self.program.named(declarations[index].name(syntax)).all(|other| {
                !self.kept[other]
                    || declarations[other].scope.class != declarations[index].scope.class
            })
        };
        let about_kept = |index: usize| {
            syntax.mentions(self.program.signature(index)).any(|at| {
                self.program.classes.contains(syntax.text(at))
                    && self.mentioned.contains(syntax.text(at))
            })
        };
        let free = (0..declarations.len()).filter(|&index| {
            let Declaration { kind, scope, head, .. } = &declarations[index];
            !self.kept[index]
                && sides[index] == Side::Host
                && *kind == Kind::Function
                && scope.class.is_none()
                && head.qualifiers.is_empty()
        });
        let mut lost = (self.lost_members().filter(|&index| is_tested(index, true)))
            .chain(free.filter(|&index| is_tested(index, false) && about_kept(index)));
        lost.find(|&index| is_sole(index)).map(|index| {
            let (name, place) = (declarations[index].name(syntax), self.program.place(index));
            format!("A template in device code tests for `{name}`, at {place}, which needs the host's libraries or is virtual.")
        })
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

    /// What to leave of a declaration if the compiler finds an error in it.
    pub fn reduction(&self, index: usize) -> Option<Reduced> {
        let is_whole = !self.reduced.contains_key(&index);
        (self.prunes && self.kept[index]).then(|| {
            reduction::next(
                self.program,
                [&self.kept, &self.edits.kept],
                &self.arguments,
                index,
                is_whole,
            )
        })?
    }

    /// Whether kept code has this word.
    pub fn has_word(&self, word: &str) -> bool {
        self.mentioned.contains(word) || self.members.contains(word)
    }
}
