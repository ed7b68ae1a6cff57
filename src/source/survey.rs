//! How source is compiled twice. The first pass finds the kernels and variables, however they were
//! declared. The second adds a probe for each, whose symbol spells out its type.

use super::image::{Image, KernelDecl};
use super::{Source, names};
use crate::types::shape::{Shape, Type};
use crate::{Error, Result};
use std::fmt::Write;

const PROBE: &str = "_Z15devsession_show";

/// Runs the second pass on what the first one `found`. `compile` gets the wanted declarations and
/// their probes; it fills in the code and the symbols, and returns every function's symbol.
pub(crate) fn complete(
    source: &Source,
    found: Image,
    compile: impl Fn(&mut Image, &str) -> Result<Vec<String>>,
) -> Result<Image> {
    let mut image = found;
    image.kernels.retain(|kernel| !image.overloaded.contains(&kernel.name));
    for name in &source.options.instances {
        if !image.kernels.iter().any(|kernel| names::same(&kernel.name, name)) {
            image.kernels.push(KernelDecl {
                name: name.trim().into(),
                symbol: String::new(),
                params: None,
            });
        }
    }

    let attempt = |image: &mut Image| {
        let probes = probes(image);
        compile(image, &probes)
    };
    let symbols = attempt(&mut image).or_else(|error| {
        // A class's private constant looks like any other qualified variable, but can't be named.
        let Error::Compile { log, .. } = &error else { return Err(error) };
        let count = image.variables.len();
        image
            .variables
            .retain(|variable| !(variable.name.contains("::") && log.contains(&variable.name)));
        if image.variables.len() < count { attempt(&mut image) } else { Err(error) }
    })?;

    for (index, types) in symbols.iter().filter_map(|symbol| read_probe(symbol)) {
        match index.checked_sub(image.kernels.len()) {
            None => image.kernels[index].params = Some(types),
            Some(index) => {
                if let (Some(variable), [element]) = (image.variables.get_mut(index), &types[..]) {
                    variable.element = *element;
                }
            }
        }
    }
    Ok(image)
}

fn probes(image: &Image) -> String {
    let kernels = image.kernels.iter().map(|kernel| ("kernel", "&", &kernel.name));
    let variables = image.variables.iter().map(|variable| ("variable", "", &variable.name));
    let mut text = String::new();
    for (index, (what, address, name)) in kernels.chain(variables).enumerate() {
        let codes = format!("devsession_{what}_codes<{index}, decltype({address}::{name})>");
        _ = writeln!(text, "template __global__ void devsession_show<{codes}>();");
    }
    text
}

/// The index and the types in a probe's symbol, where each integer is mangled as `Ly123E`.
pub(crate) fn read_probe(symbol: &str) -> Option<(usize, Vec<Type>)> {
    let literals = symbol.strip_prefix(PROBE)?.split("Ly").skip(1);
    let codes: Vec<u64> =
        literals.map(|rest| rest.split_once('E')?.0.parse().ok()).collect::<Option<_>>()?;
    let (&index, codes) = codes.split_first()?;
    let shapes: Vec<_> = codes.iter().map(|&code| Shape::decode(code)).collect::<Option<_>>()?;
    let count = shapes.len() / 3;
    let types = (0..count).map(|param| Type([0, 1, 2].map(|depth| shapes[depth * count + param])));
    Some((index as usize, types.collect()))
}
