//! Reads what the compiler said of a source's types, in the symbols of `kernels/support/describe.h`.

use crate::source::extract::{Described, Descriptions, Written};
use crate::source::{mangled, names};
use crate::types::shape::{Kind, Shape};
use crate::{Error, Result};
use std::collections::{BTreeMap, HashMap};

/// A C++ type.
#[derive(Clone, PartialEq)]
pub(super) enum Ty {
    /// Its name in Rust, or `char`; and its size.
    Number(String, usize),
    /// Also whatever else has no size.
    Void,
    /// With whether it points to `const`.
    Pointer(Box<Ty>, bool),
    Arena(Box<Ty>),
    /// Also a vector such as `float4`.
    Array(Box<Ty>, usize),
    /// A class, a union or an enum, by its demangled name.
    Named(String),
}

impl Ty {
    /// What is left without its pointers and arrays.
    pub fn innermost(&mut self) -> &mut Self {
        match self {
            Self::Pointer(inner, _) | Self::Array(inner, _) | Self::Arena(inner) => {
                inner.innermost()
            }
            _ => self,
        }
    }
}

/// A template's argument.
#[derive(Clone, PartialEq)]
pub(super) enum Argument {
    Type(Ty),
    Integer(i128),
    Bool(bool),
}

/// A parameter or a field.
pub(super) struct Part {
    pub written: Written,
    pub of: Ty,
    pub offset: usize,
}

pub(super) struct Kernel {
    /// Its place among the source's kernels and variables.
    pub number: usize,
    /// With any template arguments, and without parameters.
    pub name: String,
    /// What `Module::kernel` takes for it.
    pub lookup: String,
    pub described: Described,
    pub params: Vec<Part>,
}

pub(super) struct Class {
    pub described: Described,
    pub shape: Shape,
    /// Also those of its bases, by offset.
    pub fields: Vec<Part>,
    pub has_bit_fields: bool,
}

pub(super) struct Enum {
    pub written: Written,
    pub number: Ty,
    /// Each enumerator, with the bits of its value.
    pub values: Vec<(Written, u64)>,
}

#[derive(Default)]
pub(super) struct Facts {
    /// In the source's order, as are the variables.
    pub kernels: Vec<Kernel>,
    /// The type of each is that of its innermost element.
    pub variables: Vec<Part>,
    pub classes: BTreeMap<String, Class>,
    pub enums: BTreeMap<String, Enum>,
    /// The template kernels that have no instance.
    pub uninstantiated: Vec<String>,
    /// By its demangled name, each type that is no pointer and no array.
    leaves: HashMap<String, Ty>,
}

impl Facts {
    /// `symbols` are all that the compiler made, each with the fact that it mentions if it is a kernel.
    pub fn read(symbols: &[(String, Option<String>)], descriptions: &Descriptions) -> Result<Self> {
        let mut facts = Self::default();
        for (symbol, mentioned) in symbols {
            let (fact, kernel) = match mentioned {
                _ if symbol.contains("15devsession_fact") => (symbol, None),
                Some(fact) => (fact, Some(&**symbol)),
                None => continue,
            };
            let text = names::demangle(fact);
            facts.add(&text, kernel, descriptions).ok_or_else(|| {
                Error::bad_image(format!(
                    "the compiler's description of a type is unreadable: {text}"
                ))
            })?;
        }
        for (name, of) in &facts.leaves {
            let is_defined = facts.classes.contains_key(name) || facts.enums.contains_key(name);
            if matches!(of, Ty::Named(_)) && !is_defined {
                return Err(Error::bad_image(format!("the compiler did not describe `{name}`")));
            }
        }
        let names: Vec<_> = facts.kernels.iter().map(|kernel| kernel.name.clone()).collect();
        for kernel in &mut facts.kernels {
            if names.iter().filter(|name| **name == kernel.name).count() == 1 {
                kernel.lookup = kernel.name.clone();
            }
        }
        facts.kernels.sort_by_key(|kernel| (kernel.number, kernel.name.clone()));
        facts.variables.sort_by_key(|variable| variable.offset);
        let templates = descriptions.probed.iter().flatten().filter(|one| !one.generics.is_empty());
        let is_used =
            |name: &String| facts.kernels.iter().any(|one| one.described.own.name == *name);
        facts.uninstantiated =
            templates.map(|one| one.own.name.clone()).filter(|name| !is_used(name)).collect();
        Ok(facts)
    }

    fn add(&mut self, fact: &str, kernel: Option<&str>, all: &Descriptions) -> Option<()> {
        let (kind, parts) = node(node(fact).1.first()?);
        let probed =
            |number: &str| Some((index(number)?, all.probed.get(index(number)?)?.clone()?));
        match (kind, &parts[..], kernel) {
            ("AboutKernel", [number, types @ ..], Some(symbol)) => {
                let (number, described) = probed(number)?;
                // A pack is last, and stands for all parameters from there on.
                let written =
                    described.parts.iter().chain(described.parts.last().into_iter().cycle());
                let params =
                    types.iter().zip(written).map(|(of, written)| self.part(written, of, 0));
                let (params, name) = (params.collect::<Option<_>>()?, names::demangle(symbol));
                let lookup = names::with_parameters(symbol).unwrap_or_else(|| name.clone());
                self.kernels.push(Kernel { number, name, lookup, described, params });
            }
            ("AboutVariable", [number, of], _) => {
                let (number, described) = probed(number)?;
                let variable = self.part(&described.own, of, number)?;
                self.variables.push(variable);
            }
            ("AboutClass", [leaf, lists @ ..], _) => self.add_class(leaf, lists, all)?,
            ("AboutEnum", [leaf, number, lists @ ..], _) => {
                self.add_enum(leaf, number, lists, all)?
            }
            _ => {}
        }
        Some(())
    }

    fn add_class(&mut self, leaf: &str, lists: &[&str], all: &Descriptions) -> Option<()> {
        let (name, shape) = name_and_shape(leaf)?;
        let (described, fields) = Default::default();
        let mut class = Class { described, shape, fields, has_bit_fields: false };
        for (described, fields) in numbered(lists, &all.classes) {
            class.has_bit_fields |= described.has_bit_fields;
            if described.own.name == unqualified(name) {
                class.described = described.clone();
            }
            for (written, field) in described.parts.iter().zip(fields) {
                let [offset, of] = node(field).1[..] else { return None };
                class.fields.push(self.part(written, of, index(offset)?)?);
            }
        }
        if class.fields.is_empty() {
            class.fields = toolkit_fields(name, shape.size);
        }
        class.fields.retain(|field| field.of != Ty::Void);
        class.fields.sort_by_key(|field| field.offset);
        self.classes.insert(name.into(), class);
        Some(())
    }

    fn add_enum(
        &mut self,
        leaf: &str,
        number: &str,
        lists: &[&str],
        all: &Descriptions,
    ) -> Option<()> {
        let (name, mut number) = (name_and_shape(leaf)?.0, self.tree(number)?.0);
        // The list of another enum fits too, if this one has all of its names.
        let own = numbered(lists, &all.enums).max_by_key(|(described, values)| {
            (values.len(), described.own.name == unqualified(name))
        });
        let (described, values) =
            own.map(|(own, values)| (own.clone(), values)).unwrap_or_default();
        let values = values.into_iter().map(|value| Some(integer(node(value).1.first()?)? as u64));
        let values = values.collect::<Option<Vec<_>>>()?;
        // Where the choice is theirs, NVRTC takes `int` and g++ `unsigned`.
        let is_open =
            !described.is_fixed && values.iter().all(|&value| i32::try_from(value).is_ok());
        if is_open && number == Ty::Number("u32".into(), 4) {
            number = Ty::Number("i32".into(), 4);
        }
        let values = described.parts.into_iter().zip(values).collect();
        self.enums.insert(name.into(), Enum { written: described.own, number, values });
        Some(())
    }

    fn part(&mut self, written: &Written, tree: &str, offset: usize) -> Option<Part> {
        let mut of = self.tree(tree)?.0;
        // The compiler does not tell `size_t` from `uint64_t`.
        let is_size = |word: &String| ["size_t", "ssize_t", "ptrdiff_t"].contains(&&**word);
        if let (Ty::Number(name, 8), true) = (of.innermost(), written.words.iter().any(is_size)) {
            *name = name.replace("i64", "isize").replace("u64", "usize");
        }
        Some(Part { written: written.clone(), of, offset })
    }

    /// The type, and whether it is `const`.
    fn tree(&mut self, text: &str) -> Option<(Ty, bool)> {
        let (kind, parts) = node(text);
        if kind == "Leaf" {
            let (name, shape) = name_and_shape(text)?;
            let of = number(&shape, name).unwrap_or_else(|| Ty::Named(name.into()));
            self.leaves.insert(name.into(), of.clone());
            return Some((of, false));
        }
        let (inner, is_const) = self.tree(parts.first()?)?;
        Some(match kind {
            "Const" => (inner, true),
            "Pointer" => (Ty::Pointer(inner.into(), is_const), false),
            "InArena" => (Ty::Arena(inner.into()), false),
            _ => (Ty::Array(inner.into(), index(parts.get(1)?)?), false),
        })
    }

    /// The name before a last list of template arguments, and those.
    pub fn arguments<'n>(&self, name: &'n str) -> (&'n str, Vec<Argument>) {
        let last = split(name, "::").pop().unwrap_or_default();
        let start = name.len() - last.len() + last.find('<').unwrap_or(last.len());
        let argument = |text: &str| match (text.parse(), integer(text)) {
            (Ok(truth), _) => Argument::Bool(truth),
            (_, Some(value)) => Argument::Integer(value),
            _ => Argument::Type(self.named_type(text)),
        };
        (&name[..start], node(last).1.into_iter().map(argument).collect())
    }

    /// Whether a type or a template's argument has this number in it.
    pub fn uses_number(&self, wanted: &str) -> bool {
        let arguments = self.kernels.iter().flat_map(|kernel| self.arguments(&kernel.name).1);
        let mut all = arguments.chain(self.leaves.values().cloned().map(Argument::Type));
        all.any(|one| match one {
            Argument::Type(mut of) => {
                matches!(of.innermost(), Ty::Number(name, _) if name == wanted)
            }
            _ => false,
        })
    }

    fn named_type(&self, text: &str) -> Ty {
        let text = text.trim_end_matches(" volatile").trim_end_matches(" const");
        if let Some(target) = text.strip_suffix('*') {
            return Ty::Pointer(self.named_type(target).into(), target.ends_with(" const"));
        }
        let known =
            self.leaves.get(text).cloned().or_else(|| number(mangled::parse(text).shape(), text));
        known
            .filter(|of| *of != Ty::Void || text == "void")
            .unwrap_or_else(|| Ty::Named(text.into()))
    }
}

/// The fields of the runtime's plain structs, which NVRTC has built in, so that no probe can list them.
fn toolkit_fields(name: &str, size: usize) -> Vec<Part> {
    let (names, number, bytes): (&[_], _, _) = match name {
        "dim3" => (&["x", "y", "z"], "u32", 4),
        "cudaPos" => (&["x", "y", "z"], "usize", 8),
        "cudaExtent" => (&["width", "height", "depth"], "usize", 8),
        "cudaPitchedPtr" => (&["ptr", "pitch", "xsize", "ysize"], "usize", 8),
        _ => return vec![],
    };
    let field = |(index, &name): (usize, &&str)| Part {
        written: Written { name: name.into(), ..Written::default() },
        of: if name == "ptr" {
            Ty::Pointer(Ty::Void.into(), false)
        } else {
            Ty::Number(number.into(), bytes)
        },
        offset: index * bytes,
    };
    names.iter().enumerate().filter(|_| names.len() * bytes == size).map(field).collect()
}

/// `None` for a class or an enum.
fn number(shape: &Shape, name: &str) -> Option<Ty> {
    let bits = 8 * shape.lane;
    let scalar = match shape.kind {
        _ if shape.size == 0 => return Some(Ty::Void),
        Kind::Bool | Kind::Integer if ["bool", "char"].contains(&name) => name.into(),
        Kind::Signed => format!("i{bits}"),
        Kind::Unsigned => format!("u{bits}"),
        Kind::Float | Kind::Half => format!("f{bits}"),
        Kind::BFloat => "bf16".into(),
        _ => return None,
    };
    let scalar = Ty::Number(scalar, shape.lane);
    Some(if shape.lane == shape.size {
        scalar
    } else {
        Ty::Array(scalar.into(), shape.size / shape.lane)
    })
}

fn name_and_shape(leaf: &str) -> Option<(&str, Shape)> {
    let [name, code] = node(leaf).1[..] else { return None };
    Some((name, Shape::decode(integer(code)? as u64)?))
}

/// For each list that starts with a number, that one of `all` and the rest of the list.
fn numbered<'a>(
    lists: &[&'a str],
    all: &'a [Described],
) -> impl Iterator<Item = (&'a Described, Vec<&'a str>)> {
    lists.iter().filter_map(|list| {
        let parts = node(list).1;
        let (number, rest) = parts.split_first()?;
        Some((all.get(index(number)?)?, rest.to_vec()))
    })
}

/// The last word of a qualified name, without template arguments.
fn unqualified(name: &str) -> &str {
    node(split(name, "::").pop().unwrap_or_default()).0
}

/// `a::b<c, d>` gives `b`, and `c` and `d`.
fn node(text: &str) -> (&str, Vec<&str>) {
    let (path, list) = text.split_once('<').unwrap_or((text, ""));
    let list = list.strip_suffix('>').unwrap_or(list);
    (path.rsplit("::").next().unwrap_or(path), split(list, ","))
}

/// The parts between the separators that no bracket encloses. An empty pack leaves an empty part, which is dropped.
pub(super) fn split<'t>(text: &'t str, separator: &str) -> Vec<&'t str> {
    let (mut parts, mut depth, mut start) = (vec![], 0, 0);
    for (at, character) in text.char_indices() {
        depth += i32::from("<([{".contains(character)) - i32::from(">)]}".contains(character));
        if depth == 0 && at >= start && text[at..].starts_with(separator) {
            parts.push(&text[start..at]);
            start = at + separator.len();
        }
    }
    parts.push(&text[start..]);
    parts.into_iter().map(str::trim).filter(|part| !part.is_empty()).collect()
}

/// The value of `-3`, `3u` or `(unsigned long)3`.
fn integer(text: &str) -> Option<i128> {
    text.rsplit(')').next()?.trim_end_matches(['u', 'l']).parse().ok()
}

/// The value of `Number<3>`.
fn index(number: &str) -> Option<usize> {
    integer(node(number).1.first()?)?.try_into().ok()
}
