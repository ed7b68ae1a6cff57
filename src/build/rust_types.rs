//! Gives each C++ type its name in Rust.

use super::facts::{Argument, Facts, Ty, split};
use super::layout::{self, Layout};
use super::names::Scope;
use std::collections::{BTreeMap, BTreeSet, HashMap};

/// The type names that generated code uses without a path.
const RESERVED: &str =
    "ds bool char str usize isize u8 u16 u32 u64 u128 i8 i16 i32 i64 i128 f16 bf16 f32 f64 FnMut";

pub(super) struct RustTypes<'f> {
    pub facts: &'f Facts,
    pub layouts: HashMap<&'f str, Layout<'f>>,
    /// The module's type namespace.
    pub scope: Scope,
    /// By its C++ name, each class, enum and class template, and each type that only a template argument names.
    pub names: BTreeMap<String, String>,
    /// The instances of each class template that is a generic struct.
    pub generic: BTreeMap<&'f str, Vec<&'f str>>,
}

impl<'f> RustTypes<'f> {
    /// Every class template starts as a generic struct, until `generics::sift` has run.
    pub fn new(facts: &'f Facts) -> Self {
        let mut generic = BTreeMap::<_, Vec<_>>::new();
        for name in facts.classes.keys() {
            let (template, arguments) = facts.arguments(name);
            if !arguments.is_empty() {
                generic.entry(template).or_default().push(&**name);
            }
        }
        let mut all: BTreeSet<String> =
            facts.classes.keys().chain(facts.enums.keys()).cloned().collect();
        all.extend(generic.keys().map(|template| template.to_string()));
        for argument in facts.kernels.iter().flat_map(|kernel| facts.arguments(&kernel.name).1) {
            let Argument::Type(mut of) = argument else { continue };
            if let Ty::Named(name) = of.innermost() {
                all.insert(name.clone());
            }
        }
        let mut scope = Scope::without(RESERVED);
        let wanted: Vec<_> = all.iter().map(|name| spelled(facts, name)).collect();
        let names = all.into_iter().zip(scope.claim_all(&wanted)).collect();
        Self { facts, layouts: layout::of_all(facts), scope, names, generic }
    }

    /// The type as an element, or as a template's argument.
    pub fn element(&self, of: &Ty) -> String {
        match of {
            Ty::Number(name, _) => name.replace("char", "i8").replace("bool", "u8"),
            Ty::Void => "u8".into(),
            Ty::Pointer(target, _) => format!("ds::DevicePtr<{}>", self.element(target)),
            Ty::Arena(_) => "ds::DevicePtr<u8>".into(),
            Ty::Array(element, count) => format!("[{}; {count}]", self.element(element)),
            Ty::Named(name) => self.names[name].clone(),
        }
    }

    /// Whether it has a Rust type. A class template's argument that no field has may not.
    pub fn is_nameable(&self, of: &Ty) -> bool {
        match of {
            Ty::Pointer(target, _) => self.is_nameable(target),
            Ty::Named(name) => self.names.contains_key(name),
            _ => true,
        }
    }

    /// A template's argument, as a generic one.
    pub fn argument(&self, argument: &Argument) -> String {
        match argument {
            Argument::Type(Ty::Void) => "()".into(),
            Argument::Type(of) => self.element(of),
            Argument::Integer(value) => value.to_string(),
            Argument::Bool(truth) => truth.to_string(),
        }
    }

    /// Like `argument`, without aliases, so that two are equal exactly if they are to Rust.
    pub fn identity(&self, argument: &Argument) -> String {
        match argument {
            Argument::Type(Ty::Pointer(target, _)) => {
                self.identity(&Argument::Type(*target.clone())) + "*"
            }
            Argument::Type(Ty::Named(name)) => match self.facts.arguments(name) {
                (template, arguments) if self.generic.contains_key(template) => {
                    format!(
                        "{template}{:?}",
                        Vec::from_iter(arguments.iter().map(|one| self.identity(one)))
                    )
                }
                _ => name.clone(),
            },
            other => self.argument(other),
        }
    }
}

/// A C++ name, with its template arguments in Rust's words: `scale<float4, -1>` gives `scale f32x4 minus 1`.
pub(super) fn spelled(facts: &Facts, name: &str) -> String {
    fn of_type(facts: &Facts, of: &Ty) -> String {
        match of {
            Ty::Number(name, _) => name.clone(),
            Ty::Void => "void".into(),
            Ty::Pointer(target, _) | Ty::Arena(target) => of_type(facts, target) + " ptr",
            Ty::Array(element, count) => format!("{}x{count}", of_type(facts, element)),
            Ty::Named(name) => spelled(facts, name),
        }
    }
    let segments = split(name, "::").into_iter().flat_map(|segment| {
        let (template, arguments) = facts.arguments(segment);
        let arguments = arguments.into_iter().map(|argument| match argument {
            Argument::Type(of) => of_type(facts, &of),
            Argument::Integer(value) => value.to_string().replace('-', "minus "),
            Argument::Bool(truth) => truth.to_string(),
        });
        std::iter::once(template.into()).chain(arguments)
    });
    segments.collect::<Vec<_>>().join(" ")
}
