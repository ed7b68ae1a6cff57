//! Adds what makes the compiler tell the types of kernels, variables and fields, in the one pass
//! that also compiles them. `kernels/support/probe.h` has the other side.

use super::declarations::{Declaration, Kind, Space, Template};
use super::program::{Program, Side};
use super::selection::Selection;
use crate::types::flow::Habits;
use std::collections::HashMap;
use std::fmt::Write;

/// A kernel or a variable, by the names that it can be looked up with.
#[derive(miniserde::Serialize, miniserde::Deserialize)]
pub(crate) struct Probed {
    /// The qualified name with its inline namespaces, and without them.
    pub paths: [String; 2],
    pub kind: ProbedKind,
    pub habits: Habits,
}

#[derive(Clone, Copy, PartialEq, miniserde::Serialize, miniserde::Deserialize)]
pub(crate) enum ProbedKind {
    Kernel,
    Global,
    Constant,
}

#[derive(Default)]
pub(super) struct Probes {
    /// A probe's number is its index.
    pub probed: Vec<Probed>,
    /// The names of each class's fields.
    pub records: Vec<Vec<String>>,
    /// The declaration that each of `probed` is from, and each of `records`.
    pub probed_at: Vec<usize>,
    pub recorded_at: Vec<usize>,
    /// What goes before the source.
    pub preamble: String,
}

impl Probes {
    /// Only a unit that `describes` its types lists a union's members, since a launch takes any bytes for them.
    pub fn add(
        program: &Program<'_, '_>,
        selection: &mut Selection<'_, '_, '_>,
        habits: &HashMap<usize, Habits>,
        describes: bool,
    ) -> Self {
        let mut probes = Self::default();
        for (index, declaration) in program.declarations.iter().enumerate() {
            if !selection.kept[index] {
                continue;
            }
            let paths =
                |name| [true, false].map(|with_inline| program.path(index, name, with_inline));
            if let (true, Some(body)) = (program.is_kernel(index), &declaration.body) {
                let probe = format!(
                    "DEVSESSION_KERNEL({}, {}, void({}))",
                    probes.probed.len(),
                    bound(program, declaration),
                    parameters(program, declaration)
                );
                selection.edits.append(body.start, &probe);
                probes.probed.push(Probed {
                    paths: paths(declaration.name(&program.syntax)),
                    kind: ProbedKind::Kernel,
                    habits: habits[&index],
                });
            }
            if is_symbol(program, index) {
                let kind = if declaration.space == Space::Constant {
                    ProbedKind::Constant
                } else {
                    ProbedKind::Global
                };
                let names = declaration.declarators.iter().map(|&at| program.syntax.text(at));
                probes.probed.extend(names.map(|name| Probed {
                    paths: paths(name),
                    kind,
                    habits: Habits::ANY,
                }));
            }
            if let Some((_, body)) =
                declaration.defined().filter(|(_, body)| selection.edits.kept[body.end])
            {
                probes
                    .record(program, declaration, describes)
                    .inspect(|probe| selection.edits.insert(body.end, probe));
            }
            probes.probed_at.resize(probes.probed.len(), index);
            probes.recorded_at.resize(probes.records.len(), index);
        }
        if !probes.records.is_empty() {
            let all: Vec<_> = (0..probes.records.len()).map(|number| number.to_string()).collect();
            _ = writeln!(probes.preamble, "DEVSESSION_DERIVED({})", all.join(", "));
        }
        probes
    }

    /// Lists a class's own fields, and returns the members that lead from the class, and from any that
    /// derives from it, to that list.
    fn record<'a>(
        &mut self,
        program: &Program<'_, 'a>,
        class: &Declaration<'a>,
        describes: bool,
    ) -> Option<String> {
        let syntax = &program.syntax;
        let (tag, body) = class.defined().filter(|_| !class.names.is_empty())?;
        if !is_listed(syntax.text(tag.key), describes) {
            return None;
        }
        let names = fields(program, class, describes).into_iter();
        let names: Vec<_> = names.map(|(at, _)| syntax.text(at).to_owned()).collect();
        let number = self.records.len();
        let mut members = String::from("public: friend ::devsession_access;");
        // Only the compiler knows what the bases are, so it tries every list.
        match syntax.find(tag.after_name..body.start, &[":"]) {
            Some(_) => members += "typedef ::devsession_derived devsession_record;",
            None if names.is_empty() => return None,
            None => _ = write!(members, "typedef ::devsession_number<{number}> devsession_record;"),
        }
        if !names.is_empty() {
            let list: Vec<_> =
                names.iter().map(|name| format!("DEVSESSION_FIELD({name})")).collect();
            _ = writeln!(self.preamble, "DEVSESSION_RECORD({number}, {})", list.join(", "));
            _ = write!(members, "__device__ void devsession_list_{number}();");
            self.records.push(names);
        }
        Some(members)
    }
}

fn is_listed(key: &str, describes: bool) -> bool {
    key != "enum" && (describes || key != "union")
}

/// The name and the declaration of a class's own fields, with those of its anonymous structs. Bit-fields
/// have no offset, and are left out.
pub(super) fn fields<'p, 'a>(
    program: &'p Program<'_, 'a>,
    class: &Declaration<'a>,
    describes: bool,
) -> Vec<(usize, &'p Declaration<'a>)> {
    let (syntax, mut found) = (&program.syntax, vec![]);
    for member in class.members.iter().map(|&index| &program.declarations[index]) {
        if member.kind == Kind::Variable && !member.has(syntax, "static") {
            // A reference has no offset either, and would hide the whole list.
            let is_reference = |at| describes && matches!(syntax.before(at), "&" | "&&");
            let whole = member
                .declarators
                .iter()
                .filter(|&&at| syntax.text(at + 1) != ":" && !is_reference(at));
            found.extend(whole.map(|&at| (at, member)));
        } else if member.names.is_empty()
            && member.defined().is_some_and(|(tag, _)| is_listed(syntax.text(tag.key), describes))
        {
            found.extend(fields(program, member, describes));
        }
    }
    found
}

/// Whether it defines variables that the host can read.
fn is_symbol(program: &Program<'_, '_>, index: usize) -> bool {
    let (declaration, syntax) = (&program.declarations[index], &program.syntax);
    let has_value =
        syntax.find(declaration.head.end..declaration.tokens.end, &["=", "{"]).is_some();
    declaration.kind == Kind::Variable
        && declaration.template == Template::No
        && declaration.space != Space::Shared
        && declaration.scope.class.is_none()
        && program.owner(declaration).is_none()
        && program.sides[index] != Side::Host
        && !program.is_ours(index)
        && (has_value || !declaration.has(syntax, "extern"))
}

/// The types of a kernel's parameters, as its own body can name them.
pub(super) fn parameters<'a>(program: &Program<'_, 'a>, kernel: &Declaration<'a>) -> String {
    let syntax = &program.syntax;
    let types =
        kernel.head.params.iter().flat_map(|params| syntax.split(params.clone())).map(|param| {
            match syntax.parameter(param) {
                (_, Some(name)) => format!(
                    "decltype({}){}",
                    syntax.text(name),
                    if syntax.before(name) == "..." { "..." } else { "" }
                ),
                (range, None) => range
                    .map(|at| syntax.text(at))
                    .filter(|&text| text != "__grid_constant__")
                    .collect::<Vec<_>>()
                    .join(" "),
            }
        });
    types.collect::<Vec<_>>().join(", ")
}

/// An expression for the most threads that a kernel's launch bounds allow, or 0.
fn bound<'a>(program: &Program<'_, 'a>, kernel: &Declaration<'a>) -> String {
    let syntax = &program.syntax;
    let bounds = syntax.find(kernel.start..kernel.head.end, &["__launch_bounds__"]);
    let first = bounds.and_then(|at| syntax.split(syntax.inside(at + 1)).into_iter().next());
    // In the body, a parameter would hide a constant of its name.
    let params = kernel.head.params.iter().flat_map(|params| syntax.split(params.clone()));
    let names: Vec<_> =
        params.filter_map(|param| Some(syntax.text(syntax.parameter(param).1?))).collect();
    let words = first.map(|first| first.map(|at| syntax.text(at)).collect::<Vec<_>>());
    let words = words.filter(|words| words.iter().all(|word| !names.contains(word)));
    words.map_or("0".into(), |words| format!("(unsigned)({})", words.join(" ")))
}
