//! Reads what the C++ compiler made of a source, and refuses what a GPU would.

use crate::source::image::{Image, KernelDecl, VariableDecl};
use crate::source::{Source, names};
use crate::{Error, Result};
use object::elf::{SHF_WRITE, STT_FUNC, STT_OBJECT, STT_TLS, STV_DEFAULT};
use object::read::elf::{ElfFile64, SectionHeader};
use object::{Endianness, Object, ObjectSection, ObjectSymbol};
use std::collections::HashMap;

const SHF_GNU_RETAIN: u64 = 1 << 21;
const MAX_STATIC_SHARED: u64 = 48 << 10;
const MAX_CONSTANT: u64 = 64 << 10;

pub(super) struct Survey {
    pub image: Image,
    /// The symbols of `extern __shared__` arrays.
    pub dynamic_shared: Vec<String>,
}

fn parse(bytes: &[u8]) -> Result<ElfFile64<'_, Endianness>> {
    ElfFile64::parse(bytes)
        .map_err(|error| Error::bad_image(format!("the compiler's output is unreadable ({error})")))
}

pub(super) fn symbols(bytes: &[u8]) -> Result<Vec<String>> {
    Ok(parse(bytes)?.symbols().filter_map(|symbol| symbol.name().ok().map(String::from)).collect())
}

/// Whether the image's code has writable data besides the variables that the image lists.
pub(super) fn has_hidden_variables(image: &Image) -> Result<bool> {
    let file = parse(&image.code)?;
    let mut writable = file.symbols().filter(|symbol| {
        let section = symbol.section_index().and_then(|index| file.section_by_index(index).ok());
        symbol.size() > 0
            && section.is_some_and(|section| matches!(section.name(), Ok(".data" | ".bss")))
    });
    Ok(writable.any(|symbol| {
        let symbol = symbol.name().unwrap_or_default();
        // The C runtime's start files bring these two.
        let is_runtime = symbol.starts_with("completed.") || symbol == "__dso_handle";
        !is_runtime && !names::variable(symbol).is_some_and(|name| image.has_variable(&name))
    }))
}

/// Reads the first pass, in which the qualifiers leave the marks that `runtime.h` describes.
pub(super) fn survey(source: &Source, bytes: &[u8]) -> Result<Survey> {
    let file = parse(bytes)?;
    let refuse = |log: String| Error::Compile { name: source.name.clone(), log };
    let (mut kernels, mut variables, mut dynamic_shared, mut host) =
        (vec![], vec![], vec![], vec![]);
    let (mut static_shared, mut constant) = (HashMap::<String, u64>::new(), 0);
    let mut dynamic_initialiser = file
        .sections()
        .any(|section| section.name().is_ok_and(|name| name.starts_with(".init_array")));

    for symbol in file.symbols() {
        let (name, raw) = (symbol.name().unwrap_or_default(), symbol.elf_symbol());
        let Some(section) =
            symbol.section_index().and_then(|index| file.section_by_index(index).ok())
        else {
            dynamic_shared.extend((raw.st_type() == STT_TLS).then(|| name.to_owned()));
            continue;
        };
        let flags = section.elf_section_header().sh_flags(file.endian());
        let retained = flags & SHF_GNU_RETAIN != 0;
        let unqualified =
            symbol.is_global() && !symbol.is_weak() && raw.st_visibility() == STV_DEFAULT;
        let read_only = flags & u64::from(SHF_WRITE) == 0
            || section.name().is_ok_and(|name| name.contains(".ro"));
        match raw.st_type() {
            // A kernel's own lambdas and local classes are `_ZZ`.
            STT_FUNC if retained && !name.starts_with("_ZZ") => {
                kernels.push(KernelDecl::new(name, None))
            }
            STT_FUNC if unqualified => host.push(names::demangle(name)),
            STT_OBJECT if name.starts_with("_ZGV") => dynamic_initialiser = true,
            STT_OBJECT if unqualified && !read_only => host.push(names::demangle(name)),
            STT_OBJECT => {
                constant += if retained { symbol.size() } else { 0 };
                variables.extend(VariableDecl::untyped(name, retained));
            }
            STT_TLS if !name.contains("devsession") => {
                let name = names::demangle(name);
                let owner = name.rsplit_once("::").map_or(&*name, |(function, _)| function);
                *static_shared.entry(owner.into()).or_default() += symbol.size();
            }
            _ => {}
        }
    }

    if !host.is_empty() {
        let log = format!("Neither `__global__` nor `__device__`: `{}`", host.join("`, `"));
        return Err(Error::HostCode { name: source.name.clone(), log });
    }
    if dynamic_initialiser {
        return Err(refuse(
            "dynamic initialization is not supported for a variable in device code".into(),
        ));
    }
    if let Some((owner, bytes)) =
        static_shared.iter().find(|&(_, &bytes)| bytes > MAX_STATIC_SHARED)
    {
        return Err(refuse(format!(
            "`{owner}` uses too much shared data ({bytes} bytes, {MAX_STATIC_SHARED} at most); \
             use `extern __shared__` and `Grid::shared_bytes`"
        )));
    }
    if constant > MAX_CONSTANT {
        return Err(refuse(format!(
            "too much global constant data ({constant} bytes, {MAX_CONSTANT} at most)"
        )));
    }
    Ok(Survey { image: Image::new(vec![], kernels, variables), dynamic_shared })
}
