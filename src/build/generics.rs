//! Finds one generic Rust type for the types that a field or a parameter has in each instance of a template.
//!
//! It goes by what the compiler gave the instances, so the result is right for each of them. The source's
//! words only decide where that leaves a choice, as between `T` and `int` when `T` is always `int`.

use super::facts::{Argument, Ty};
use super::rust_types::RustTypes;
use crate::source::extract::Written;
use std::collections::BTreeSet;
use std::mem::discriminant;

/// The instances of one template.
pub(super) struct Family<'t, 'f> {
    types: &'t RustTypes<'f>,
    template: &'t str,
    /// The names that the source gives its parameters.
    written: &'t [String],
    /// Their names in Rust.
    pub parameters: Vec<String>,
    /// Each instance's.
    pub arguments: Vec<Vec<Argument>>,
    /// The parameters that `generalise` has used.
    pub used: BTreeSet<usize>,
}

impl<'t, 'f> Family<'t, 'f> {
    /// `None` unless all instances have arguments of the same kinds.
    pub fn new(
        types: &'t RustTypes<'f>,
        instances: &[&'t str],
        written: &'t [String],
    ) -> Option<Self> {
        let (template, first) = types.facts.arguments(instances[0]);
        let arguments: Vec<_> =
            instances.iter().map(|name| types.facts.arguments(name).1).collect();
        let is_alike =
            |other: &Vec<_>| other.iter().map(discriminant).eq(first.iter().map(discriminant));
        let name = |index| {
            written.get(index).filter(|name: &&String| !name.is_empty()).map_or("T", |name| name)
        };
        let mut scope = types.scope.clone();
        let parameters = scope.claim_all(&(0..first.len()).map(name).collect::<Vec<_>>());
        (!first.is_empty() && arguments.iter().all(is_alike)).then(|| Self {
            types,
            template,
            written,
            parameters,
            arguments,
            used: BTreeSet::new(),
        })
    }

    /// `each` has the type of `part` in each instance.
    pub fn generalise(&mut self, each: &[&Ty], part: &Written) -> Option<String> {
        let is_same = each.iter().all(|of| *of == each[0]);
        let is_named =
            |index: usize| self.written.get(index).is_some_and(|name| part.words.contains(name));
        let fits = |&index: &usize| {
            let mut pairs = self.arguments.iter().zip(each);
            (is_named(index) || !is_same)
                && pairs.all(|(arguments, &of)| matches!(&arguments[index], Argument::Type(own) if own == of && *of != Ty::Void))
        };
        if let Some(index) =
            (0..self.parameters.len()).filter(fits).max_by_key(|&index| is_named(index))
        {
            self.used.insert(index);
            return Some(self.parameters[index].clone());
        }
        self.compound(each, part).or_else(|| is_same.then(|| self.types.element(each[0])))
    }

    fn compound(&mut self, each: &[&Ty], part: &Written) -> Option<String> {
        let inner = each.iter().map(|&of| match (of, each[0]) {
            (Ty::Pointer(inner, _), Ty::Pointer(..)) => Some(&**inner),
            (Ty::Array(inner, count), Ty::Array(_, first)) if count == first => Some(&**inner),
            _ => None,
        });
        match (each[0], inner.collect::<Option<Vec<_>>>()) {
            (Ty::Pointer(..), inner) => {
                Some(format!("ds::DevicePtr<{}>", self.generalise(&inner?, part)?))
            }
            (Ty::Array(_, count), inner) => {
                Some(format!("[{}; {count}]", self.generalise(&inner?, part)?))
            }
            (Ty::Named(name), _) => {
                self.instance_of(self.types.facts.arguments(name).0, each, part)
            }
            _ => None,
        }
    }

    fn instance_of(&mut self, template: &str, each: &[&Ty], part: &Written) -> Option<String> {
        let instances = self.types.generic.get(template)?;
        let lists = each.iter().map(|of| match of {
            Ty::Named(name) if instances.contains(&&**name) => {
                Some(self.types.facts.arguments(name).1)
            }
            _ => None,
        });
        let (lists, used) = (lists.collect::<Option<Vec<_>>>()?, self.used.clone());
        let arguments = (0..lists[0].len()).map(|index| {
            let each = lists.iter().map(|list| match list.get(index)? {
                Argument::Type(of) if self.types.is_nameable(of) => Some(of),
                _ => None,
            });
            self.generalise(&each.collect::<Option<Vec<_>>>()?, part)
        });
        let arguments = arguments.collect::<Option<Vec<_>>>();
        // To Rust, a struct that passes a parameter only to itself does not use it.
        if template == self.template || arguments.is_none() {
            self.used = used;
        }
        Some(format!("{}<{}>", self.types.names[template], arguments?.join(", ")))
    }
}

/// Keeps only the class templates that can be generic structs. One that can't may keep another from it, whose field it is.
pub(super) fn sift(types: &mut RustTypes<'_>) {
    while let Some(&template) =
        types.generic.keys().find(|name| generic_struct(types, name).is_none())
    {
        types.generic.remove(template);
    }
}

/// The parameters and the fields' types of one struct that has the layout of each of the template's instances.
pub(super) fn generic_struct(
    types: &RustTypes<'_>,
    template: &str,
) -> Option<(Vec<String>, Vec<String>)> {
    let instances = &types.generic[template];
    let classes: Vec<_> = instances.iter().map(|&name| &types.facts.classes[name]).collect();
    let names = |index: usize| classes[index].fields.iter().map(|field| &field.written.name);
    let is_alike =
        |index| types.layouts[instances[index]].is_natural() && names(index).eq(names(0));
    let mut family = Family::new(types, instances, &classes[0].described.generics)
        .filter(|_| (0..classes.len()).all(is_alike))?;
    let fields = classes[0].fields.iter().enumerate().map(|(index, field)| {
        let each: Vec<_> = classes.iter().map(|class| &class.fields[index].of).collect();
        family.generalise(&each, &field.written)
    });
    let fields = fields.collect::<Option<_>>()?;
    (family.used.len() == family.parameters.len()).then_some((family.parameters, fields))
}
