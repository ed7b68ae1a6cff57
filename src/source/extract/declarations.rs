//! Splits the tokens into the declarations of namespaces and classes. Function bodies are not read.

use super::syntax::{Head, Syntax, Tag};
use crate::source::lexer::Kind as TokenKind;
use std::collections::HashSet;
use std::ops::Range;
use std::rc::Rc;

/// Where a function runs, or a variable lives, by its own qualifiers.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Space {
    Unstated,
    Host,
    Device,
    Both,
    Kernel,
    Constant,
    Shared,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Function,
    Variable,
    /// A class, an enum, a `typedef`, an alias, or a `using` of one name.
    Type,
    UsingNamespace,
    Assertion,
    /// A declaration without a name, such as `asm` or `_Pragma`.
    Other,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Template {
    No,
    Generic,
    Specialisation,
    Instantiation,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Namespace<'a> {
    /// Empty for an anonymous one.
    pub name: &'a str,
    pub is_inline: bool,
}

#[derive(Clone, Default)]
pub(super) struct Scope<'a> {
    pub path: Rc<[Namespace<'a>]>,
    /// The index of the enclosing class's declaration.
    pub class: Option<usize>,
}

pub(super) struct Declaration<'a> {
    pub tokens: Range<usize>,
    pub scope: Scope<'a>,
    pub kind: Kind,
    pub space: Space,
    pub template: Template,
    /// The token after `template <...>`.
    pub start: usize,
    pub head: Head,
    /// The name of each declarator.
    pub declarators: Vec<usize>,
    /// Every name that it declares: its declarators, its class's or enum's name, and its enumerators.
    pub names: Vec<&'a str>,
    /// A function's body, with its braces.
    pub body: Option<Range<usize>>,
    /// The declarations inside its class.
    pub members: Vec<usize>,
}

#[derive(Default)]
pub(super) struct Declarations<'a> {
    /// In order, each class before its members.
    pub all: Vec<Declaration<'a>>,
    /// For each namespace, the namespaces around it and the token of its name.
    pub namespaces: Vec<(Rc<[Namespace<'a>]>, usize)>,
    /// The names of variables and enumerators, which tell an initialiser from a parameter list.
    values: HashSet<&'a str>,
}

impl Space {
    pub fn is_device(self) -> bool {
        !matches!(self, Self::Unstated | Self::Host)
    }
}

impl<'a> Declaration<'a> {
    /// Whether this word is among its specifiers.
    pub fn has(&self, syntax: &Syntax<'_, 'a>, word: &str) -> bool {
        syntax.find(self.start..self.head.end, &[word]).is_some()
    }

    pub fn name(&self, syntax: &Syntax<'_, 'a>) -> &'a str {
        self.head.name.map_or("", |at| syntax.text(at))
    }

    /// The class or the enum that the declaration defines, with the tokens between its braces.
    pub fn defined(&self) -> Option<(&Tag, Range<usize>)> {
        self.head.tag.as_ref().and_then(|tag| Some((tag, tag.body.clone()?)))
    }

    /// Where a function's body, its members' initialisers, or its `= 0` starts.
    pub fn signature_end(&self, syntax: &Syntax<'_, 'a>) -> usize {
        let after = self.head.params.as_ref().map_or(self.head.end, |params| params.end + 1);
        let end = self.body.as_ref().map_or(self.tokens.end, |body| body.start);
        syntax.find(after..end, &[";", ":", "=", "try"]).unwrap_or(end)
    }
}

impl<'a> Declarations<'a> {
    pub fn read(syntax: &Syntax<'_, 'a>) -> Self {
        let mut found = Self::default();
        found.scope(syntax, 0..syntax.tokens.len(), &Scope::default());
        found
    }

    /// Returns the declarations that lie directly in the range.
    fn scope(
        &mut self,
        syntax: &Syntax<'_, 'a>,
        range: Range<usize>,
        scope: &Scope<'a>,
    ) -> Vec<usize> {
        let (mut at, mut inside) = (range.start, vec![]);
        while at < range.end {
            let key = at + usize::from(syntax.text(at) == "inline");
            let is_namespace = syntax.text(key) == "namespace";
            let open =
                is_namespace.then(|| syntax.find(key..range.end, &["{", "=", ";"])).flatten();
            at = match (syntax.text(at), syntax.text(at + 1), open) {
                (";", ..) => at + 1,
                ("public" | "protected" | "private", ":", _) => at + 2,
                ("extern", ..)
                    if syntax.text(at + 2) == "{" && syntax.text(at + 1).starts_with('"') =>
                {
                    self.scope(syntax, syntax.inside(at + 2), scope);
                    syntax.after(at + 2)
                }
                (.., Some(open)) if syntax.text(open) == "{" => {
                    let mut path = scope.path.to_vec();
                    for name in syntax
                        .outermost(key..open)
                        .filter(|&name| name > key && syntax.is_name(name))
                    {
                        self.namespaces.push((path[..].into(), name));
                        path.push(Namespace {
                            name: syntax.text(name),
                            is_inline: syntax.before(name) == "inline" || key > at,
                        });
                    }
                    if path.len() == scope.path.len() {
                        path.push(Namespace { name: "", is_inline: true });
                    }
                    self.scope(
                        syntax,
                        syntax.inside(open),
                        &Scope { path: path.into(), class: None },
                    );
                    syntax.after(open)
                }
                _ => {
                    inside.push(self.all.len());
                    self.declaration(syntax, at..range.end, scope)
                }
            };
        }
        inside
    }

    /// Reads the declaration that the range starts with, and returns its end.
    fn declaration(
        &mut self,
        syntax: &Syntax<'_, 'a>,
        range: Range<usize>,
        scope: &Scope<'a>,
    ) -> usize {
        let (template, start) = template_headers(syntax, range.clone());
        let until_semicolon =
            |from| syntax.find(from..range.end, &[";"]).map_or(range.end, |at| at + 1);
        let mut new = Declaration {
            tokens: range.clone(),
            scope: scope.clone(),
            kind: Kind::Type,
            space: Space::Unstated,
            template,
            start,
            head: Head { end: start, ..Head::default() },
            declarators: vec![],
            names: vec![],
            body: None,
            members: vec![],
        };
        match (syntax.text(start), syntax.text(start + 1)) {
            ("_Pragma", "(") => (new.kind, new.tokens.end) = (Kind::Other, syntax.after(start + 1)),
            ("asm" | "__asm__", _) => {
                (new.kind, new.tokens.end) = (Kind::Other, until_semicolon(start))
            }
            ("static_assert", _) => {
                (new.kind, new.tokens.end) = (Kind::Assertion, until_semicolon(start))
            }
            ("using", "namespace") => {
                (new.kind, new.tokens.end) = (Kind::UsingNamespace, until_semicolon(start))
            }
            ("using" | "namespace", _) => {
                new.tokens.end = until_semicolon(start);
                let is_alias = syntax.find(start..new.tokens.end, &["="]).is_some();
                let last = |part: Range<usize>| part.rev().find(|&at| syntax.tokens[at].is_word());
                let names = if is_alias {
                    vec![start + 1]
                } else {
                    syntax.split(start..new.tokens.end).into_iter().filter_map(last).collect()
                };
                new.names = names.into_iter().map(|at| syntax.text(at)).collect();
            }
            _ => self.entity(syntax, &mut new),
        }
        let (index, end) = (self.all.len(), new.tokens.end.clamp(range.start + 1, range.end));
        let class =
            new.defined().filter(|(tag, _)| syntax.text(tag.key) != "enum").map(|(_, body)| body);
        self.all.push(Declaration { tokens: range.start..end, ..new });
        if let Some(body) = class.filter(|body| body.end < end) {
            self.all[index].members =
                self.scope(syntax, body, &Scope { class: Some(index), ..scope.clone() });
        }
        end
    }

    /// Parses a function, variables or a type into `new`, whose `tokens` run to the scope's end on entry.
    fn entity(&mut self, syntax: &Syntax<'_, 'a>, new: &mut Declaration<'a>) {
        let limit = new.tokens.end;
        new.head = syntax.head(new.start..limit, false);
        new.space = space(syntax, new.start..new.head.name.unwrap_or(new.head.end));
        new.declarators.extend(new.head.name);
        let is_typedef = new.has(syntax, "typedef") || new.has(syntax, "concept");
        let starts_value = |params: &Range<usize>| {
            matches!(syntax.tokens[params.start].kind, TokenKind::Number | TokenKind::Literal)
                || matches!(syntax.text(params.start), "-" | "true" | "false" | "sizeof")
                || self.values.contains(syntax.text(params.start))
                    && syntax.text(params.end + 1) == ";"
        };
        match new.head.params.clone().filter(|params| !is_typedef && !starts_value(params)) {
            Some(params) => {
                let last = syntax.body_or_end(params.end + 1..limit);
                new.kind = Kind::Function;
                new.body = last
                    .filter(|&open| syntax.text(open) == "{")
                    .map(|open| open..syntax.after(open));
                new.tokens.end = last.map_or(limit, |last| syntax.after(last));
                while syntax.text(new.tokens.end) == "catch" {
                    new.tokens.end = syntax.after(syntax.after(new.tokens.end + 1));
                }
                // A function's qualifiers may also follow its parameters.
                if new.space == Space::Unstated {
                    new.space = space(syntax, params.end + 1..last.unwrap_or(limit));
                }
            }
            None => {
                new.head.params = None;
                // From the start, so that parentheses around the name are passed as a whole.
                let end = syntax.find(new.start..limit, &[";"]);
                new.tokens.end = end.map_or(limit, |at| at + 1);
                let from =
                    syntax.outermost(new.start..new.tokens.end).find(|&at| at >= new.head.end);
                let others =
                    syntax.split(from.unwrap_or(limit)..end.unwrap_or(limit)).into_iter().skip(1);
                new.declarators.extend(others.filter_map(|part| syntax.head(part, true).name));
                new.kind = match (&new.head.tag, new.head.name) {
                    (None, None) => Kind::Other,
                    (_, Some(_)) if !is_typedef => Kind::Variable,
                    _ => Kind::Type,
                };
            }
        }
        new.names = new.declarators.iter().map(|&at| syntax.text(at)).collect();
        if new.kind == Kind::Variable && new.scope.class.is_none() {
            self.values.extend(&new.names);
        }
        if let Some(tag) =
            new.head.tag.clone().filter(|tag| tag.body.is_some() || new.kind == Kind::Type)
        {
            new.names.extend(tag.name.map(|at| syntax.text(at)));
            let is_open_enum = syntax.text(tag.key) == "enum"
                && !matches!(syntax.text(tag.key + 1), "class" | "struct");
            let parts =
                tag.body.filter(|_| is_open_enum).into_iter().flat_map(|body| syntax.split(body));
            let enumerators: Vec<_> = parts.map(|part| syntax.text(part.start)).collect();
            self.values.extend(&enumerators);
            new.names.extend(enumerators);
        }
    }
}

fn template_headers(syntax: &Syntax<'_, '_>, range: Range<usize>) -> (Template, usize) {
    let (mut template, mut at) = (Template::No, range.start);
    if syntax.text(at) == "extern"
        && syntax.text(at + 1).starts_with('"')
        && syntax.text(at + 2) == "template"
    {
        at += 2;
    }
    while syntax.text(at) == "template"
        || syntax.text(at) == "extern" && syntax.text(at + 1) == "template"
    {
        (template, at) = match (syntax.text(at + 1), syntax.text(at + 2)) {
            ("<", ">") if template != Template::Generic => (Template::Specialisation, at + 3),
            ("<", _) => (
                Template::Generic,
                syntax.after_constraint(syntax.after_angles(at + 1).unwrap_or(at + 2)),
            ),
            _ => (Template::Instantiation, at + 1),
        };
    }
    (template, at.min(range.end))
}

fn space(syntax: &Syntax<'_, '_>, specifiers: Range<usize>) -> Space {
    let words: Vec<_> = syntax.outermost(specifiers).map(|at| syntax.text(at)).collect();
    // The toolkit's libraries have macros for the qualifiers, which are not known here.
    let stands_for_both = |word: &&str| {
        ["_CCCL_", "_CG_", "_LIBCUDACXX_", "CUB_", "THRUST_", "__CUDA_"]
            .iter()
            .any(|start| word.starts_with(start))
    };
    match ["__global__", "__constant__", "__shared__", "__managed__", "__device__", "__host__"]
        .map(|word| words.contains(&word))
    {
        [true, ..] => Space::Kernel,
        [_, true, ..] => Space::Constant,
        [_, _, true, ..] => Space::Shared,
        [.., true, true] => Space::Both,
        [.., true, _, _] | [.., true, false] => Space::Device,
        [.., true] => Space::Host,
        _ if words.iter().any(stands_for_both) => Space::Both,
        _ => Space::Unstated,
    }
}
