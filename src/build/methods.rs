//! Writes the struct that stands for a loaded module, with a method for each kernel and each variable.
//!
//! A template's instances each get a method of their own, and share a generic one. That finds its kernel
//! through a trait, which is implemented once for each instance.

use super::comments::Comments;
use super::facts::{Argument, Kernel, Ty};
use super::generics::Family;
use super::names::{Scope, capitalised};
use super::rust_types::{RustTypes, spelled};
use std::collections::HashSet;
use std::fmt::Write;

/// One kernel, or the instances of one template, with each one's index among all kernels.
type Group<'f> = Vec<(usize, &'f Kernel)>;

/// `embedded` is an expression for the module's `Embedded`.
pub(super) fn write(
    module: &str,
    embedded: &str,
    types: &mut RustTypes<'_>,
    comments: &Comments<'_>,
) -> String {
    let (facts, own) = (types.facts, capitalised(module));
    let own = types.scope.claim(&if types.scope.has(&own) { format!("{own}Kernels") } else { own });
    let (templates, mut out, mut traits) = (templates(types), String::new(), String::new());
    let base = |group: &Group<'_>| spelled(facts, facts.arguments(&group[0].1.name).0);
    let wanted = (facts.kernels.iter().map(|kernel| spelled(facts, &kernel.name)))
        .chain(templates.iter().map(base))
        .chain(facts.variables.iter().map(|variable| variable.written.name.clone()));
    let mut names = Scope::without("load module clone into try_into")
        .claim_all(&wanted.collect::<Vec<_>>())
        .into_iter();

    for ((index, kernel), name) in facts.kernels.iter().enumerate().zip(&mut names) {
        let params = kernel.params.iter().map(|param| parameter(types, &param.of)).collect();
        let what = format!("`{}`", kernel.lookup);
        out += &launcher(comments, kernel, &what, &name, params, &index.to_string(), "");
    }
    for (group, name) in templates.iter().zip(&mut names) {
        let trait_name = types.scope.claim(&format!("{}Instance", capitalised(&name)));
        let (method, declared) = generic(types, comments, group, &name, &trait_name, &own);
        out += &method;
        traits += &declared;
    }
    for (variable, name) in facts.variables.iter().zip(names) {
        let (doc, of) =
            (comments.doc(&variable.written, None, "    "), types.element(&variable.of));
        _ = write!(
            out,
            "\n{doc}    ///\n    /// The device variable `{0}`, which lives as long as these kernels.\n    \
             pub fn {name}(&self) -> ds::Result<ds::Handle<{of}>> {{\n        self.loaded.module().symbol({0:?})\n    }}\n",
            variable.written.name
        );
    }
    let absent = facts.uninstantiated.iter().map(|template| {
        format!("///\n/// `{template}` has no method until `CompileOptions::instance` names an instance.\n")
    });
    format!(
        "/// The kernels, loaded in one session.\n{}#[derive(Debug, Clone)]\n\
         pub struct {own} {{\n    loaded: ds::__private::Loaded,\n}}\n\nimpl {own} {{\n    \
         /// Loads the embedded code that suits the session's device, or else compiles the embedded source.\n    \
         /// It blocks as `Session::load` and `Session::compile` do.\n    \
         pub fn load(session: &ds::Session) -> ds::Result<Self> {{\n        \
         static EMBEDDED: ds::__private::Embedded = {embedded};\n        \
         EMBEDDED.load(session).map(|loaded| Self {{ loaded }})\n    }}\n\n    \
         /// The module, to look a kernel up by its name.\n    \
         pub fn module(&self) -> &ds::Module {{\n        self.loaded.module()\n    }}\n{out}}}\n{traits}",
        absent.collect::<String>()
    )
}

/// The instances that can share a generic method.
fn templates<'f>(types: &RustTypes<'f>) -> Vec<Group<'f>> {
    let mut groups: Vec<Group<'f>> = vec![];
    let key = |kernel: &'f Kernel| (types.facts.arguments(&kernel.name).0, kernel.params.len());
    // A `bool` element is a `u8`, but a caller who gives `u8` does not mean that instance.
    let truth = Argument::Type(Ty::Number("bool".into(), 1));
    let kernels = types.facts.kernels.iter().enumerate();
    for (index, kernel) in
        kernels.filter(|(_, one)| !types.facts.arguments(&one.name).1.contains(&truth))
    {
        let is_like = |first: &'f Kernel| {
            // A specialisation names no parameters, and an overload has its own.
            let is_special = |one: &Kernel| one.described.generics.is_empty();
            key(first) == key(kernel)
                && (first.number == kernel.number || is_special(first) || is_special(kernel))
                && Family::new(types, &[&first.name, &kernel.name], &[]).is_some()
        };
        match groups.iter_mut().find(|group| is_like(group[0].1)) {
            Some(group) => group.push((index, kernel)),
            None if is_like(kernel) => groups.push(vec![(index, kernel)]),
            None => {}
        }
    }
    groups
}

/// What a method takes for a kernel's parameter.
fn parameter(types: &RustTypes<'_>, of: &Ty) -> String {
    match of {
        Ty::Number(name, _) if name == "bool" => name.clone(),
        Ty::Number(name, _) if !name.contains('f') => "impl ds::Integer".into(),
        Ty::Arena(element) => format!("&ds::Arena<{}>", types.element(element)),
        Ty::Pointer(target, _) => pointer(&[of], &types.element(target)),
        other => types.element(other),
    }
}

/// `each` is the parameter's type in each instance, and `target` is what they point to.
fn pointer(each: &[&Ty], target: &str) -> String {
    fn writes(of: &Ty) -> bool {
        matches!(of, Ty::Pointer(target, is_const) if !is_const || writes(target))
    }
    let access = if each.iter().any(|of| writes(of)) { "Writable" } else { "Readable" };
    let all_to =
        |wanted: Ty| each.iter().all(|of| matches!(of, Ty::Pointer(to, _) if **to == wanted));
    match target.strip_prefix("ds::DevicePtr") {
        _ if all_to(Ty::Void) => format!("impl ds::{access}"),
        _ if target == "i8" && all_to(Ty::Number("char".into(), 1)) => {
            format!("impl ds::{access}<Of: ds::__private::Byte>")
        }
        Some(inner) => format!("impl ds::{access}<Of: ds::__private::PointerTo{inner}>"),
        None => format!("impl ds::{access}<Of = {target}>"),
    }
}

/// `name` has any generics, and `index` is an expression for the kernel's index.
fn launcher(
    comments: &Comments<'_>,
    kernel: &Kernel,
    what: &str,
    name: &str,
    types: Vec<String>,
    index: &str,
    bounds: &str,
) -> String {
    let wanted =
        kernel.params.iter().enumerate().map(|(index, param)| match &*param.written.name {
            "" => format!("arg {}", index + 1),
            name => name.into(),
        });
    // As a parameter's name, each of these would be a pattern.
    let mut scope = Scope::without("None Some Ok Err");
    let names = scope.claim_all(&wanted.collect::<Vec<_>>());
    kernel.described.generics.iter().for_each(|name| _ = scope.claim(name));
    let [stream, grid] = ["stream", "grid"].map(|name| scope.claim(name));
    let params: String =
        names.iter().zip(types).map(|(name, of)| format!("        {name}: {of},\n")).collect();
    let args: Vec<_> = names.iter().map(|name| format!("ds::Arg::new(&{name})")).collect();
    let args = if args.is_empty() { "()".into() } else { format!("&[{}][..]", args.join(", ")) };
    format!(
        "\n{}    ///\n    /// Launches {what}.\n    ///\n    /// # Safety\n    /// As for `Stream::launch`.\n    #[inline]\n    \
         pub unsafe fn {name}(\n        &self,\n        {stream}: &ds::Stream,\n        {grid}: ds::Grid,\n{params}    ) -> ds::Result<()>{bounds} {{\n        \
         unsafe {{ {stream}.launch(self.loaded.kernel({index})?, {grid}, {args}) }}\n    }}\n",
        comments.doc(&kernel.described.own, None, "    ")
    )
}

/// The generic method, and its trait with the implementations. The trait is on the first type parameter or, if
/// there is none, on the module's struct `own`.
fn generic(
    types: &RustTypes<'_>,
    comments: &Comments<'_>,
    group: &Group<'_>,
    name: &str,
    trait_name: &str,
    own: &str,
) -> (String, String) {
    let kernels = || group.iter().map(|&(_, kernel)| kernel);
    let primary =
        kernels().find(|kernel| !kernel.described.generics.is_empty()).unwrap_or(group[0].1);
    let instances: Vec<_> = kernels().map(|kernel| &*kernel.name).collect();
    let mut family =
        Family::new(types, &instances, &primary.described.generics).expect("they are alike");
    let subject = family.arguments[0].iter().position(|first| matches!(first, Argument::Type(_)));
    // The trait's subject, and the trait with the other items as its arguments.
    let apart = |mut items: Vec<String>| {
        let subject = subject.map_or(own.into(), |index| items.remove(index));
        (subject, format!("{trait_name}<{}>", items.join(", ")).replace("<>", ""))
    };
    let (on, bound) = apart(family.parameters.clone());

    // A type that follows from the arguments in some other way is an associated type, named after its parameter.
    let (mut associated, mut scope) = (vec![], Scope::without("KERNEL"));
    let params = primary.params.iter().enumerate().map(|(index, param)| {
        let each: Vec<_> = kernels().map(|kernel| &kernel.params[index].of).collect();
        let targets = each.iter().map(|&of| match (of, each[0]) {
            (Ty::Pointer(target, _), Ty::Pointer(..)) | (Ty::Arena(target), Ty::Arena(_)) => {
                Some(&**target)
            }
            _ => None,
        });
        let targets = targets.collect::<Option<Vec<_>>>();
        let inner = targets.as_ref().unwrap_or(&each);
        let general = family.generalise(inner, &param.written).unwrap_or_else(|| {
            let name = scope.claim(&capitalised(&param.written.name));
            associated
                .push((name.clone(), inner.iter().map(|of| types.element(of)).collect::<Vec<_>>()));
            format!("<{on} as {bound}>::{name}")
        });
        match each[0] {
            first if general == types.element(inner[0]) && each.iter().all(|of| *of == first) => {
                parameter(types, first)
            }
            Ty::Pointer(..) if targets.is_some() => pointer(&each, &general),
            Ty::Arena(_) if targets.is_some() => format!("&ds::Arena<{general}>"),
            _ => general,
        }
    });
    let params = params.collect();

    let declared = family.parameters.iter().enumerate().map(|(index, name)| {
        let is_negative = |all: &Vec<_>| matches!(all[index], Argument::Integer(..0));
        match family.arguments[0][index] {
            Argument::Type(_) if family.used.contains(&index) => format!("{name}: ds::Element"),
            Argument::Type(_) => name.clone(),
            Argument::Bool(_) => format!("const {name}: bool"),
            Argument::Integer(_) if family.arguments.iter().any(is_negative) => {
                format!("const {name}: i64")
            }
            Argument::Integer(_) => format!("const {name}: usize"),
        }
    });
    let declared: Vec<_> = declared.collect();
    let what =
        format!("the instance of `{}` for the generic arguments", primary.described.own.name);
    let (generics, index) =
        (format!("{name}<{}>", declared.join(", ")), format!("<{on} as {bound}>::KERNEL"));
    let method = launcher(
        comments,
        primary,
        &what,
        &generics,
        params,
        &index,
        &format!(" where {on}: {bound}"),
    );

    let is_element = subject.is_some_and(|index| family.used.contains(&index));
    let items: String =
        associated.iter().map(|(name, _)| format!("    type {name}: ds::Element;\n")).collect();
    let mut out = format!(
        "\n/// The instances that [`{own}::{name}`] can launch.\n#[diagnostic::on_unimplemented(\n    \
         message = \"`{name}` has no instance for these arguments\",\n    \
         note = \"name it in `CompileOptions::instance`, in build.rs\"\n)]\n\
         pub trait {}{} {{\n    #[doc(hidden)]\n    const KERNEL: usize;\n{items}}}\n",
        apart(declared).1,
        if is_element { ": ds::Element" } else { "" },
    );
    // Two C++ types may be one in Rust, as `long` and `long long` are. The first instance then serves.
    let mut seen = HashSet::new();
    // The compiler does not tell `size_t` from `uint64_t`, so such an instance serves both.
    let [wide, size] = ["u64", "usize"].map(|name| Argument::Type(Ty::Number(name.into(), 8)));
    let as_size = |all: &[Argument]| {
        all.iter().map(|one| if *one == wide { &size } else { one }.clone()).collect()
    };
    let lists = family
        .arguments
        .iter()
        .enumerate()
        .flat_map(|(at, all)| [(at, all.clone()), (at, as_size(all))]);
    for (at, arguments) in lists {
        let index = group[at].0;
        if seen
            .insert(arguments.iter().map(|argument| types.identity(argument)).collect::<Vec<_>>())
        {
            let (on, bound) =
                apart(arguments.iter().map(|argument| types.argument(argument)).collect());
            let items: String = associated
                .iter()
                .map(|(name, each)| format!("    type {name} = {};\n", each[at]))
                .collect();
            _ = writeln!(
                out,
                "\nimpl {bound} for {on} {{\n    const KERNEL: usize = {index};\n{items}}}"
            );
        }
    }
    (method, out)
}
