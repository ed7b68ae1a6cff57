//! What typed kernels need to know beyond the probes: the names that the source wrote, and the
//! additions that make the compiler describe whole types. `kernels/support/describe.h` has the other side.

use super::declarations::{Declaration, Kind, Template};
use super::probes::{self, ProbedKind, Probes};
use super::program::{Program, Side};
use super::selection::Selection;
use std::fmt::Write;
use std::ops::Range;

/// A name in the source.
#[derive(Clone, Default)]
pub(crate) struct Written {
    /// Empty for a parameter that has none.
    pub name: String,
    /// The words of its declaration, such as `const` and `size_t`.
    pub words: Vec<String>,
    /// The file and the line where its declaration starts, and then those of any prototypes.
    pub places: Vec<(String, u32)>,
}

/// A kernel, a variable, a class or an enum.
#[derive(Clone, Default)]
pub(crate) struct Described {
    pub own: Written,
    /// The names of its template parameters.
    pub generics: Vec<String>,
    /// Its parameters, fields or enumerators.
    pub parts: Vec<Written>,
    /// Whether it is a class with bit-fields, which are not among its parts.
    pub has_bit_fields: bool,
    /// Whether it is an enum that names its underlying type.
    pub is_fixed: bool,
}

/// Each list is indexed by the numbers in the compiler's facts.
#[derive(Default)]
pub(crate) struct Descriptions {
    /// `None` for a constant that is no device variable.
    pub probed: Vec<Option<Described>>,
    pub classes: Vec<Described>,
    pub enums: Vec<Described>,
}

impl Descriptions {
    pub(super) fn add(
        program: &Program<'_, '_>,
        selection: &mut Selection<'_, '_, '_>,
        probes: &mut Probes,
    ) -> Self {
        let (declarations, syntax) = (&program.declarations, &program.syntax);
        let mut all = Self::default();
        for (number, (probed, &index)) in probes.probed.iter().zip(&probes.probed_at).enumerate() {
            let declaration = &declarations[index];
            let mut described = describe(program, declaration, &probed.paths[1]);
            if let (ProbedKind::Kernel, Some(body)) = (probed.kind, &declaration.body) {
                let types = probes::parameters(program, declaration);
                let fact = format!("::devsession_about_kernel<{number}, void({types})>");
                selection.edits.append(body.start, &format!("DEVSESSION_DESCRIBE({fact})"));
                described.parts = parameters(program, declaration);
                described.own.places.extend(prototypes(program, index));
            }
            all.probed.push((program.sides[index] == Side::Root).then_some(described));
        }
        for class in probes.recorded_at.iter().map(|&index| &declarations[index]) {
            let fields = probes::fields(program, class, true).into_iter();
            all.classes.push(Described {
                parts: fields
                    .map(|(at, field)| written(program, at, field.tokens.clone()))
                    .collect(),
                has_bit_fields: has_bit_fields(program, class),
                ..describe(program, class, type_name(program, class))
            });
        }
        let mut preamble = String::from("#include \"devsession/describe.h\"\n");
        for (declaration, _) in declarations.iter().zip(&selection.kept).filter(|(_, kept)| **kept)
        {
            let is_enum = |key| syntax.text(key) == "enum";
            let Some((tag, body)) = declaration.defined().filter(|(tag, _)| is_enum(tag.key))
            else {
                continue;
            };
            let parts = syntax.split(body).into_iter().filter(|part| syntax.is_name(part.start));
            let parts: Vec<_> = parts.map(|part| written(program, part.start, part)).collect();
            let list: String = parts
                .iter()
                .map(|part| format!(", DEVSESSION_ENUMERATOR({})", part.name))
                .collect();
            if !parts.is_empty() {
                _ = writeln!(preamble, "DEVSESSION_ENUM({}{list})", all.enums.len());
                let name = type_name(program, declaration);
                let is_fixed = syntax.text(tag.after_name) == ":";
                all.enums.push(Described {
                    parts,
                    is_fixed,
                    ..describe(program, declaration, name)
                });
            }
        }
        let numbers: String = (0..all.enums.len()).map(|number| format!(", {number}")).collect();
        _ = writeln!(preamble, "DEVSESSION_ENUMS({numbers})");
        probes.preamble.insert_str(0, &preamble);
        all
    }

    /// A kernel that mentions the facts about variables. `listed` has those that the compiler takes.
    pub(super) fn of_variables(&self, probed: &[probes::Probed], listed: &[String]) -> String {
        let variables = probed.iter().enumerate().filter(|(number, probed)| {
            self.probed[*number].is_some() && probed.kind != ProbedKind::Kernel
        });
        let paths = variables.map(|(number, probed)| (number, &probed.paths[0]));
        let facts: String = paths
            .filter(|(_, path)| listed.contains(path))
            .map(|(number, path)| {
                format!(
                    "DEVSESSION_MENTION(::devsession_about_variable<{number}, decltype(::{path})>);"
                )
            })
            .collect();
        format!("\nextern \"C\" __global__ void devsession_variables() {{ {facts} }}\n")
    }
}

fn describe<'a>(program: &Program<'_, 'a>, declaration: &Declaration<'a>, name: &str) -> Described {
    let (syntax, start) = (&program.syntax, declaration.tokens.start);
    let header = (declaration.template == Template::Generic)
        .then(|| Some(start + 2..syntax.after_angles(start + 1)? - 1))
        .flatten();
    let generics = header.into_iter().flat_map(|header| syntax.split(header)).map(|param| {
        let end = syntax.find(param.clone(), &["="]).unwrap_or(param.end);
        let is_named = end > param.start + 1 && syntax.is_name(end - 1);
        if is_named { syntax.before(end).into() } else { String::new() }
    });
    let own = Written { name: name.into(), ..written(program, start, start..declaration.head.end) };
    Described { own, generics: generics.collect(), ..Described::default() }
}

/// `name` is the token of the name, and `tokens` are those of its declaration.
fn written(program: &Program<'_, '_>, name: usize, tokens: Range<usize>) -> Written {
    let syntax = &program.syntax;
    let words = tokens.clone().filter(|&at| at != name && syntax.tokens[at].is_word());
    Written {
        name: syntax.text(name).into(),
        words: words.map(|at| syntax.text(at).into()).collect(),
        places: vec![place(program, tokens.start)],
    }
}

fn place(program: &Program<'_, '_>, at: usize) -> (String, u32) {
    let token = &program.syntax.tokens[at];
    (program.expanded.files[token.file as usize].clone(), token.line)
}

fn parameters<'a>(program: &Program<'_, 'a>, kernel: &Declaration<'a>) -> Vec<Written> {
    let syntax = &program.syntax;
    let params = kernel.head.params.iter().flat_map(|params| syntax.split(params.clone()));
    let params = params.map(|param| syntax.parameter(param));
    params.map(|(tokens, name)| written(program, name.unwrap_or(usize::MAX), tokens)).collect()
}

/// Where the kernel is declared without its body.
fn prototypes(program: &Program<'_, '_>, index: usize) -> Vec<(String, u32)> {
    let (syntax, kernel) = (&program.syntax, &program.declarations[index]);
    let types = |params: &Option<_>| params.clone().map(|params| syntax.parameter_types(params));
    let others = program.declared(kernel.name(syntax)).map(|other| &program.declarations[other]);
    let same = others.filter(|other| {
        other.body.is_none()
            && other.scope.path == kernel.scope.path
            && types(&other.head.params) == types(&kernel.head.params)
    });
    same.map(|other| place(program, other.tokens.start)).collect()
}

/// The name after `struct` or `enum`, or else the one that a `typedef` gives.
fn type_name<'a>(program: &Program<'_, 'a>, declaration: &Declaration<'a>) -> &'a str {
    let tag = declaration.defined().and_then(|(tag, _)| tag.name);
    tag.or(declaration.head.name).map_or("", |at| program.syntax.text(at))
}

fn has_bit_fields<'a>(program: &Program<'_, 'a>, class: &Declaration<'a>) -> bool {
    class.members.iter().map(|&index| &program.declarations[index]).any(|member| {
        let is_narrow = |&at: &usize| program.syntax.text(at + 1) == ":";
        member.kind == Kind::Variable && member.declarators.iter().any(is_narrow)
            || member.names.is_empty() && has_bit_fields(program, member)
    })
}
