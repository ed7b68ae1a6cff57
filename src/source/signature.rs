//! Decodes the rows of integers in which `kernels/support/probe.h` describes kernels and variables.

use super::extract::{Listing, ProbedKind};
use super::image::{KernelDecl, VariableDecl};
use super::names;
use crate::types::param::{FlatField, Param};
use crate::types::shape::{Kind, Shape, Type};

pub(crate) type Row = [u64; 3];

/// One kernel's or variable's types.
pub(crate) struct Probe {
    /// Its index in `Listing::probed`.
    pub number: usize,
    pub types: Vec<Param>,
    /// A variable's size, or the most threads that a kernel's launch bounds allow.
    pub bound: usize,
}

/// Reads as many probes as the rows hold.
pub(crate) fn read(listing: &Listing, mut rows: &[Row]) -> Vec<Probe> {
    let mut next = || {
        let &[number, count, bound] = rows.split_off_first()?;
        let types = (0..count).map(|_| param(listing, &mut rows)).collect::<Option<_>>()?;
        listing.probed.get(number as usize).map(|_| Probe {
            number: number as usize,
            types,
            bound: bound as usize,
        })
    };
    std::iter::from_fn(&mut next).collect()
}

fn param(listing: &Listing, rows: &mut &[Row]) -> Option<Param> {
    let [own, first, second] = rows.split_off_first()?.map(Shape::decode);
    let (mut of, mut fields) = (Type([own?, first?, second?]), vec![]);
    if let Some(class) = of.0.iter_mut().find(|shape| shape.kind == Kind::Struct) {
        class.lane = record(listing, rows, "", 0, &mut fields)?;
    }
    Some(Param::new(of, fields))
}

/// Adds the fields of a class and of its bases, and theirs in turn. Returns the class's size.
fn record(
    listing: &Listing,
    rows: &mut &[Row],
    prefix: &str,
    base: usize,
    fields: &mut Vec<FlatField>,
) -> Option<usize> {
    loop {
        let &[list, size, _] = rows.split_off_first()?;
        let Some(list) = (list as usize).checked_sub(1) else { return Some(size as usize) };
        for name in listing.records.get(list)? {
            let &[offset, code, target] = rows.split_off_first()?;
            let (path, offset) = (format!("{prefix}{name}"), base + offset as usize);
            let (index, shape, target) =
                (fields.len(), Shape::decode(code)?, Shape::decode(target)?);
            fields.push(FlatField { path: path.clone(), offset, shape, target });
            if shape.kind == Kind::Struct {
                fields[index].shape.lane =
                    record(listing, rows, &format!("{path}."), offset, fields)?;
            }
        }
    }
}

impl Probe {
    /// `instances` has the symbol of each of the unit's instances.
    pub fn into_kernel(self, listing: &Listing, symbol: &str, instances: &[String]) -> KernelDecl {
        let mut kernel = KernelDecl::new(symbol, Some(self.types));
        kernel.bound = Some(self.bound).filter(|&bound| bound > 0);
        kernel.habits = listing.probed[self.number].habits;
        let arguments = names::template_arguments(&kernel.name).to_owned();
        kernel.aliases.extend(
            listing.probed[self.number].paths.iter().map(|path| format!("{path}{arguments}")),
        );
        name_instance(&mut kernel, listing, instances);
        kernel
    }

    /// `None` if the probe is a kernel's.
    pub fn into_variable(mut self, listing: &Listing, symbol: String) -> Option<VariableDecl> {
        let probed = Some(&listing.probed[self.number])
            .filter(|probed| probed.kind != ProbedKind::Kernel)?;
        let [name, alias] = probed.paths.clone();
        Some(VariableDecl {
            name,
            alias,
            symbol,
            element: self.types.pop()?,
            constant_space: probed.kind == ProbedKind::Constant,
            bytes: self.bound,
        })
    }
}

/// Gives a template's instance the names that the source or the caller wrote for it.
pub(crate) fn name_instance(kernel: &mut KernelDecl, listing: &Listing, instances: &[String]) {
    let written =
        listing.instances.iter().zip(instances).filter(|(_, symbol)| **symbol == kernel.symbol);
    let written: Vec<_> = written.flat_map(|((_, names), _)| names).cloned().collect();
    if let Some(first) = written.first() {
        kernel.aliases.push(std::mem::replace(&mut kernel.name, first.clone()));
        kernel.aliases.extend(written);
    }
}
