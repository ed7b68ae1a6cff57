//! Reads what the C++ compiler made of a source, and refuses what a GPU would.
//!
//! Each function and variable has a section of its own, so relocations show what refers to what.

use crate::source::extract::Listing;
use crate::source::image::{Image, VariableDecl};
use crate::source::sections::reached;
use crate::source::signature::{self, Probe, Row};
use crate::source::{Source, names};
use crate::types::grid::GridSync;
use crate::{Error, Result};
use object::elf::STT_TLS;
use object::read::elf::{ElfFile64, ElfSymbol64};
use object::{
    Endianness, Object, ObjectSection, ObjectSymbol, RelocationTarget, SectionIndex, SymbolKind,
};
use std::collections::{HashMap, HashSet};
use std::ffi::CString;
use std::ops::Range;

const MAX_STATIC_SHARED: u64 = 48 << 10;
const MAX_CONSTANT: usize = 64 << 10;

/// The endings of the symbols of the two statics that `DEVSESSION_KERNEL` declares in each kernel.
const ROWS: &str = "E15devsession_rows";
const ENTRY: &str = "E16devsession_entry";

type File<'a> = ElfFile64<'a, Endianness>;
type Symbol<'a, 'f> = ElfSymbol64<'a, 'f, Endianness>;

fn parse(bytes: &[u8]) -> Result<File<'_>> {
    File::parse(bytes)
        .map_err(|error| Error::bad_image(format!("the compiler's output is unreadable ({error})")))
}

fn name<'a>(symbol: &Symbol<'a, '_>) -> &'a str {
    symbol.name().unwrap_or_default()
}

/// The symbols of `extern __shared__` arrays, or `None` if it has no shared memory at all.
pub(super) fn shared_arrays(object: &[u8]) -> Result<Option<Vec<String>>> {
    let file = parse(object)?;
    let shared: Vec<_> = file.symbols().filter(is_shared).collect();
    let arrays = shared.iter().filter(|symbol| symbol.is_undefined());
    Ok((!shared.is_empty()).then(|| arrays.map(|symbol| name(symbol).into()).collect()))
}

fn is_shared(symbol: &Symbol<'_, '_>) -> bool {
    let is_index = || {
        ["threadIdx", "blockIdx", "blockDim", "gridDim"].contains(&&*names::demangle(name(symbol)))
    };
    symbol.elf_symbol().st_type() == STT_TLS
        && !is_index()
        && !is_ours(name(symbol))
        && ["_ZGV", "_ZZN18cooperative_groups", "_ZN12_GLOBAL__N_14self", "_TLS_MODULE_BASE_", "."]
            .iter()
            .all(|start| !name(symbol).starts_with(start))
}

/// Where things are in a shared object: from its start or, if they are thread-local, from the start of those.
pub(super) struct Layout {
    pub offsets: HashMap<String, usize>,
    /// All that kernels can write lies past this.
    pub constants_end: usize,
    /// For a `__shared__` variable, what a report calls it.
    pub thread_locals: Vec<(Range<usize>, Option<CString>)>,
}

pub(super) fn layout(library: &[u8]) -> Result<Layout> {
    let file = parse(library)?;
    let offsets = file.symbols().map(|symbol| (name(&symbol).into(), symbol.address() as usize));
    let writable = [".data", ".bss"].into_iter().filter_map(|name| file.section_by_name(name));
    let locals = file
        .symbols()
        .filter(|symbol| symbol.kind() == SymbolKind::Tls && symbol.size() > 0)
        .map(|symbol| {
            let (start, path) = (symbol.address() as usize, names::with_parameters(name(&symbol)));
            let short =
                path.as_deref().unwrap_or(name(&symbol)).rsplit("::").next().unwrap_or_default();
            let called = CString::new(format!("the shared variable `{short}`")).ok();
            (start..start + symbol.size() as usize, called.filter(|_| is_shared(&symbol)))
        });
    Ok(Layout {
        offsets: offsets.collect(),
        constants_end: writable
            .map(|section| section.address() as usize)
            .min()
            .unwrap_or(library.len()),
        thread_locals: locals.collect(),
    })
}

/// The symbols that a static variable of `function` may have, given the `ending` that names the variable.
fn statics_of(function: &str, ending: &str) -> Vec<String> {
    match function.strip_prefix("_Z") {
        Some(mangled) => vec![format!("_ZZ{mangled}{ending}")],
        None => ["", "L"]
            .map(|linkage| format!("_ZZ{linkage}{}{function}{ending}", function.len()))
            .into(),
    }
}

/// The symbols that the pointer to a kernel's entry point may have.
pub(super) fn entry_symbols(kernel: &str) -> Vec<String> {
    statics_of(kernel, ENTRY)
}

/// The sections that each section refers to.
fn references(file: &File<'_>) -> HashMap<SectionIndex, Vec<SectionIndex>> {
    let target = |target| match target {
        RelocationTarget::Symbol(index) => file.symbol_by_index(index).ok()?.section_index(),
        _ => None,
    };
    file.sections()
        .map(|section| {
            (
                section.index(),
                section.relocations().filter_map(|(_, to)| target(to.target())).collect(),
            )
        })
        .collect()
}

/// Each symbol, with that of the fact about it if it is a kernel in a unit that describes its types.
#[cfg(feature = "build")]
pub(crate) fn symbols_with_facts(object: &[u8]) -> Result<Vec<(String, Option<String>)>> {
    let file = parse(object)?;
    let references = references(&file);
    let sections: HashMap<_, _> = file
        .symbols()
        .filter_map(|symbol| Some((name(&symbol), symbol.section_index()?)))
        .collect();
    let functions = file.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text);
    let functions: HashMap<_, _> =
        functions.filter_map(|symbol| Some((symbol.section_index()?, name(&symbol)))).collect();
    let fact = |kernel: &str| {
        let pointers = statics_of(kernel, "E16devsession_about");
        let pointer = pointers.iter().find_map(|pointer| sections.get(&**pointer))?;
        Some(functions.get(references.get(pointer)?.first()?)?.to_string())
    };
    Ok(sections.keys().map(|&symbol| (symbol.into(), fact(symbol))).collect())
}

fn probe(listing: &Listing, file: &File<'_>, symbol: &Symbol<'_, '_>) -> Option<Probe> {
    let section = file.section_by_index(symbol.section_index()?).ok()?;
    // A table of nothing but zeros has no bytes in the file.
    let zeros = [0; size_of::<Row>()];
    let bytes = section.data_range(symbol.address(), symbol.size()).ok()?.unwrap_or(&zeros);
    let codes: Vec<_> = bytes.as_chunks().0.iter().map(|&code| u64::from_ne_bytes(code)).collect();
    signature::read(listing, codes.as_chunks().0).pop()
}

/// Describes an object file's kernels and variables, as an image whose `code` is left empty.
pub(super) fn describe(source: &Source, listing: &Listing, object: &[u8]) -> Result<Image> {
    let file = parse(object)?;
    let refuse = |log: String| Err(Error::Compile { name: source.name.clone(), log });
    let symbols: HashMap<_, _> = file
        .symbols()
        .filter(|symbol| !symbol.is_undefined())
        .map(|symbol| (name(&symbol), symbol))
        .collect();
    let references = references(&file);
    let section_of = |symbol: &str| symbols.get(symbol)?.section_index();
    let pointed_at = |pointer: String| references.get(&section_of(&pointer)?)?.first().copied();

    let is_guard = |symbol: Symbol<'_, '_>| {
        name(&symbol).starts_with("_ZGV") && symbol.kind() != SymbolKind::Tls
    };
    if file.sections().any(|section| section.name().is_ok_and(|name| name == ".init_array"))
        || file.symbols().any(is_guard)
    {
        return refuse(
            "dynamic initialization is not supported for a variable in device code".into(),
        );
    }

    let functions = || {
        file.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text && !symbol.is_undefined())
    };
    let rows_of = |function: &Symbol<'_, '_>| {
        statics_of(name(function), ROWS).iter().find_map(|rows| symbols.get(&**rows))
    };
    let kernels: Vec<_> = functions()
        .filter_map(|function| Some((function, probe(listing, &file, rows_of(&function)?)?)))
        .collect();
    let instances = (0..listing.instances.len()).map(|number| {
        let section = pointed_at(format!("devsession_instance_{number}"));
        kernels
            .iter()
            .find(|(kernel, _)| kernel.section_index() == section)
            .map_or(String::new(), |(kernel, _)| name(kernel).into())
    });
    let instances: Vec<_> = instances.collect();

    let mut image = Image::default();
    let shared: Vec<_> = file.symbols().filter(is_shared).collect();
    for (function, probe) in kernels {
        let mut kernel = probe.into_kernel(listing, name(&function), &instances);
        let reached = reached(&references, function.section_index());
        let is_reached = |section: Option<SectionIndex>| {
            section.is_some_and(|section| reached.contains(&section))
        };
        let calls = |function: &str| is_reached(section_of(function));
        if calls("devsession_sync_grid")
            || calls("devsession_sync_group") && calls("devsession_name_grid")
        {
            kernel.grid_sync = GridSync::Surely;
        }
        let arrays = shared.iter().filter(|symbol| is_reached(symbol.section_index()));
        let bytes: u64 = arrays.map(|symbol| symbol.size()).sum();
        if bytes > MAX_STATIC_SHARED {
            return refuse(format!(
                "`{}` uses too much shared data ({bytes} bytes, {MAX_STATIC_SHARED} at most); use `extern __shared__` and `Grid::shared_bytes`",
                kernel.name
            ));
        }
        kernel.static_shared = bytes as usize;
        image.kernels.push(kernel);
    }

    let mut listed = HashSet::new();
    for number in 0..listing.probed.len() {
        let (rows, address) = (
            symbols.get(&*format!("devsession_rows_{number}")),
            format!("devsession_address_{number}"),
        );
        listed.extend(pointed_at(address.clone()));
        image.variables.extend(
            rows.and_then(|rows| probe(listing, &file, rows)?.into_variable(listing, address)),
        );
    }
    let constant: usize = image
        .variables
        .iter()
        .filter(|variable| variable.constant_space)
        .map(|variable| variable.bytes)
        .sum();
    if constant > MAX_CONSTANT {
        return refuse(format!(
            "too much global constant data ({constant} bytes, {MAX_CONSTANT} at most)"
        ));
    }
    let is_writable = |index| {
        let section =
            file.section_by_index(index).and_then(|section| section.name()).unwrap_or_default();
        (section.starts_with(".data") || section.starts_with(".bss"))
            && !section.starts_with(".data.rel.ro")
    };
    let data = file.symbols().filter(|symbol| {
        symbol.kind() == SymbolKind::Data
            && !is_ours(name(symbol))
            && !name(symbol).starts_with('.')
    });
    let statics = data.filter(|symbol| {
        symbol.section_index().is_some_and(|index| is_writable(index) && !listed.contains(&index))
    });
    image.variables.extend(statics.map(|symbol| VariableDecl {
        name: String::new(),
        alias: String::new(),
        bytes: symbol.size() as usize,
        ..VariableDecl::untyped(name(&symbol), false)
    }));
    Ok(image)
}

/// A user's static has our namespace in its symbol too, if its function takes one of our types.
fn is_ours(symbol: &str) -> bool {
    let scope = symbol.trim_start_matches(|c: char| c == '_' || c.is_ascii_uppercase());
    symbol.contains("devsession_") || scope.starts_with("10devsession")
}
