//! Decides how to cut down a declaration that the compiler refused. Selection goes by names alone,
//! so it may keep one that needs host code and that no kernel really uses.
//!
//! Cutting one down must not change what the kernels compute. So a specialisation or an overload
//! goes only if it is about a host type, which no device code can name.

use super::declarations::{Kind, Space, Template};
use super::program::{Program, Side};
use std::collections::HashSet;
use std::ops::Range;

const HOST_CLASSES: &str = "any atomic basic_istream basic_ostream basic_string basic_string_view bitset complex \
    deque exception fstream function ifstream istream list map multimap multiset mutex ofstream optional \
    ostream ostringstream queue set shared_ptr span stack string string_view stringstream thread tuple \
    unique_ptr unordered_map unordered_set valarray variant vector weak_ptr wstring";

/// What is left of a declaration that the compiler refused because it needs host code.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reduced {
    /// A class or a function without its body, so that using it is an error.
    Declared,
    /// A namespace with a class's types and constants, for one that kept code names only before `::`.
    Scope,
    Gone,
}

pub(super) fn is_about_host_class(program: &Program<'_, '_>, index: usize) -> bool {
    !host_classes(program, index).is_empty()
}

/// The tokens of each of the standard library's host classes in a declaration's signature. A class
/// that only qualifies another type, as in `std::string::size_type`, does not count.
pub(super) fn host_classes(program: &Program<'_, '_>, index: usize) -> Vec<Range<usize>> {
    let (declaration, syntax) = (&program.declarations[index], &program.syntax);
    let end = match declaration.kind {
        Kind::Variable => declaration.head.end,
        Kind::Type => {
            declaration.defined().map_or(declaration.tokens.end, |(tag, _)| tag.after_name)
        }
        _ => program.signature(index).end,
    };
    let named = syntax
        .mentions(declaration.start..end)
        .filter(|&at| HOST_CLASSES.split(' ').any(|class| class == syntax.text(at)));
    let classes = named.filter_map(|at| {
        let is_type = matches!(syntax.text(at + 1), "<" | "&") || syntax.is_name(at + 1);
        let start = match syntax.before(at) {
            "::" => (syntax.before(at - 1) == "std" && syntax.text(at.wrapping_sub(4)) != "cuda")
                .then(|| at - 2),
            _ => (program.uses_std && is_type && program.named(syntax.text(at)).next().is_none())
                .then_some(at),
        };
        Some(start?..syntax.after_operand(at)).filter(|class| syntax.text(class.end) != "::")
    });
    classes.collect()
}

/// What to leave of a kept declaration if the compiler finds an error in it. `is_whole` is whether
/// it has not been reduced before, `kept` and `tokens` tell the declarations and tokens that are kept, and
/// `arguments` are the names that kept code gives to templates.
pub(super) fn next(
    program: &Program<'_, '_>,
    [kept, tokens]: [&[bool]; 2],
    arguments: &HashSet<&str>,
    index: usize,
    is_whole: bool,
) -> Option<Reduced> {
    let (declaration, syntax) = (&program.declarations[index], &program.syntax);
    let is_member = declaration.scope.class.is_some();
    let namesakes = declaration.names.iter().flat_map(|name| program.named(name));
    let mut namesakes = namesakes
        .filter(|&other| other != index && kept[other])
        .map(|other| &program.declarations[other]);
    let class = declaration
        .defined()
        .map(|(tag, _)| tag)
        .filter(|tag| tag.name.is_some() && syntax.text(tag.key) != "enum");
    let is_special = declaration.template == Template::Specialisation
        || declaration
            .head
            .tag
            .as_ref()
            .and_then(|tag| tag.name)
            .or(declaration.head.name)
            .is_some_and(|at| syntax.text(at + 1) == "<");
    match declaration.kind {
        _ if program.is_ours(index) || program.sides[index] == Side::Root => None,
        Kind::Function if program.sides[index] == Side::Host => Some(Reduced::Gone),
        Kind::Function if declaration.space == Space::Device => None,
        Kind::Function
            if is_whole && declaration.body.is_some() && program.owner(declaration).is_none() =>
        {
            Some(Reduced::Declared)
        }
        Kind::Function
            if namesakes.clone().any(|other| {
                other.kind == Kind::Function && other.scope.class == declaration.scope.class
            }) =>
        {
            None
        }
        // A template could tell that it is incomplete, and give another answer.
        Kind::Type
            if class.is_some()
                && !is_special
                && declaration.names.iter().any(|name| arguments.contains(name)) =>
        {
            None
        }
        Kind::Type if is_whole && declaration.declarators.is_empty() && class.is_some() => {
            let outside = (0..syntax.tokens.len())
                .filter(|at| tokens[*at] && !declaration.tokens.contains(at));
            let mut uses =
                outside.filter(|&at| declaration.names.contains(&syntax.text(at))).peekable();
            let is_plain = !is_member && declaration.template == Template::No;
            let is_scope =
                is_plain && uses.peek().is_some() && uses.all(|at| syntax.text(at + 1) == "::");
            Some(if is_scope { Reduced::Scope } else { Reduced::Declared })
        }
        Kind::Variable if is_member && !declaration.has(syntax, "static") => None,
        Kind::Assertion | Kind::UsingNamespace | Kind::Other => None,
        _ if is_special || declaration.names.is_empty() && is_member => None,
        // Without it, its name would mean something in an outer scope.
        Kind::Type | Kind::Variable
            if namesakes.any(|other| {
                other.scope.class.is_none()
                    && other.scope.path.len()
                        < declaration.scope.path.len() + usize::from(is_member)
            }) =>
        {
            None
        }
        _ => Some(Reduced::Gone),
    }
}
