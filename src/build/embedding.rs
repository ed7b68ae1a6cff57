//! Saves a module's source and compiled code beside its Rust, and writes the `Embedded` that includes them.
//!
//! The user's text goes into files of its own or into string literals, and never into code.

use super::facts::Facts;
use crate::source::Source;
use crate::source::build::Compiled;
use crate::source::preprocess::bundle::Gathered;
use crate::source::text::{quotable, save};
use crate::{CompileOptions, Result};
use std::collections::HashSet;
use std::fmt::Write;
use std::path::Path;

/// `code` has each architecture's name, and what NVRTC made for it if there was one.
pub(super) fn write(
    folder: &Path,
    module: &str,
    source: &Source,
    files: &[Gathered],
    code: &[(&str, Option<Compiled>)],
    facts: &Facts,
) -> Result<String> {
    let mut count = 0;
    let mut include = |kind: &str, contents: &[u8]| -> Result<_> {
        count += 1;
        let name = format!("{module}.{count}");
        save(&folder.join(&name), contents)?;
        Ok(format!("::core::include_{kind}!({name:?})"))
    };
    let mut out = String::from("ds::__private::Embedded {\n            files: &[\n");
    let (root, mut names) = (std::env::current_dir().unwrap_or_default(), HashSet::new());
    for file in files {
        let path = &file.paths[0];
        let mut name = quotable(&path.strip_prefix(&root).unwrap_or(path).to_string_lossy());
        while !names.insert(name.clone()) {
            name.push('_');
        }
        let (text, includes) =
            (include("str", file.text.as_bytes())?, Vec::from_iter(&file.includes));
        _ = writeln!(
            out,
            "                ds::__private::Bundled {{ name: {name:?}, text: {text}, includes: &{includes:?}, is_linked: {} }},",
            file.is_linked
        );
    }
    _ = writeln!(
        out,
        "            ],\n            options: || {},\n            code: &[",
        options(&source.options)
    );
    for (architecture, compiled) in code {
        let parts = compiled.iter().flat_map(|compiled| &*compiled.parts);
        let parts =
            parts.map(|part| include("bytes", part)).collect::<Result<Vec<_>>>()?.join(", ");
        let listing =
            compiled.as_ref().map(|compiled| miniserde::json::to_string(&compiled.unit.listing));
        let listing = include("str", listing.unwrap_or_default().as_bytes())?;
        _ = writeln!(
            out,
            "                ds::__private::Code {{ architecture: {architecture:?}, parts: &[{parts}], listing: {listing} }},"
        );
    }
    let kernels: Vec<_> = facts.kernels.iter().map(|kernel| &kernel.lookup).collect();
    Ok(format!("{out}            ],\n            kernels: &{kernels:?},\n        }}"))
}

/// An expression for the options, without those that the bundle and the list of code stand for.
fn options(all: &CompileOptions) -> String {
    let CompileOptions {
        defines,
        instances,
        fast_math,
        fmad,
        line_info,
        standard,
        max_registers,
        flags,
        include_dirs: _,
        headers: _,
        linked: _,
        architecture: _,
    } = all;
    let calls = (defines.iter().map(|(name, value)| format!(".define({name:?}, {value:?})")))
        .chain(instances.iter().map(|name| format!(".instance({name:?})")))
        .chain(fast_math.then(|| ".fast_math(true)".into()))
        .chain(fmad.map(|on| format!(".fmad({on})")))
        .chain(line_info.map(|on| format!(".line_info({on})")))
        .chain(standard.map(|year| format!(".standard({year})")))
        .chain(max_registers.map(|count| format!(".max_registers({count})")))
        .chain(flags.iter().map(|flag| format!(".flag({flag:?})")));
    calls.fold("ds::CompileOptions::new()".into(), |all, call| all + &call)
}
