//! Lists a cubin's kernels and variables, and checks that it is whole: the driver is not told an
//! image's length, and would read past the end of a truncated one.

use super::image::{Image, KernelDecl, VariableDecl};
use super::names;
use super::sections::reached;
use crate::types::grid::GridSync;
use crate::{Error, Result};
use object::elf::{ET_REL, FileHeader64, SHT_SYMTAB, STT_FUNC, STT_OBJECT};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym};
use object::{LittleEndian as Le, SymbolIndex};
use std::collections::HashMap;

const EM_CUDA: u16 = 190;
/// In a symbol's `st_other`: it is a kernel, not a device function.
const ENTRY: u8 = 0x10;
/// NVIDIA's own symbol type for variables.
const STT_CUDA_OBJECT: u8 = 13;
/// The section types that a relocatable cubin gives its global, local and shared memory.
const WITHOUT_DATA: [u32; 3] = [0x7000_0007, 0x7000_0009, 0x7000_000a];
/// From sm_70 on, the opcodes of a trap and of the atomics that give a result.
const TRAP: u64 = 0x95c;
const ATOMICS: [u64; 4] = [0x38a, 0x98a, 0x3a8, 0x9a8];
/// An instruction's second word if it reads the constant with the address of the grid's barrier: before sm_90,
/// on that, and in two forms after it.
const READS_WORKSPACE: [u64; 4] = [0x2400, 0x1200, 0x4a80, 0x9500];
/// The same if it has the number by which the barrier flips its counter's sign.
const FLIPS_SIGN: [u64; 2] = [0x8000_0000, 0x8000_0001];

/// Whether a kernel has a grid-wide barrier, given the code of each function that it may reach.
fn grid_sync(functions: &[&[u8]]) -> GridSync {
    let any = |shift: u32, mask: u64, values: &[u64]| {
        let mut halves =
            functions.iter().flat_map(|code| code.as_chunks::<8>().0.iter().step_by(2));
        halves.any(|&half| values.contains(&(u64::from_le_bytes(half) >> shift & mask)))
    };
    GridSync::by_signs(
        any(0, 0xfff, &ATOMICS) && any(0, 0xfff, &[TRAP]),
        any(32, !0, &READS_WORKSPACE),
        any(32, !0, &FLIPS_SIGN),
    )
}

pub(crate) fn parse(bytes: &[u8]) -> Result<Image> {
    let damaged = |error| Error::bad_image(format!("the cubin is truncated or damaged ({error})"));
    let header = FileHeader64::<Le>::parse(bytes).map_err(damaged)?;
    if header.e_machine(Le) != EM_CUDA {
        return Err(Error::bad_image("it is an ELF file for the host, not a cubin"));
    }
    let segments = header.program_headers(Le, bytes).map_err(damaged)?;
    if segments.iter().any(|segment| segment.data(Le, bytes).is_err()) {
        return Err(Error::bad_image(
            "the cubin is truncated or damaged (a segment passes its end)",
        ));
    }
    let sections = header.sections(Le, bytes).map_err(damaged)?;
    for section in sections.iter() {
        if !WITHOUT_DATA.contains(&section.sh_type(Le)) {
            section.data(Le, bytes).map_err(damaged)?;
        }
    }

    let symbols = sections.symbols(Le, bytes, SHT_SYMTAB).map_err(damaged)?;
    let mut callees = HashMap::<_, Vec<_>>::new();
    for section in sections.iter() {
        let plain = section
            .rel(Le, bytes)
            .map_err(damaged)?
            .into_iter()
            .flat_map(|(all, _)| all)
            .map(|one| one.r_sym(Le));
        let added = section
            .rela(Le, bytes)
            .map_err(damaged)?
            .into_iter()
            .flat_map(|(all, _)| all)
            .map(|one| one.r_sym(Le, false));
        let function = |index: u32| {
            let index = SymbolIndex(index as usize);
            let symbol =
                symbols.symbol(index).ok().filter(|symbol| symbol.st_type() == STT_FUNC)?;
            symbols.symbol_section(Le, symbol, index).ok()?
        };
        callees
            .entry(section.info_link(Le))
            .or_default()
            .extend(plain.chain(added).filter_map(function));
    }
    let (mut kernels, mut variables) = (vec![], vec![]);
    for (index, symbol) in symbols.enumerate() {
        let Some(own) = symbols.symbol_section(Le, symbol, index).map_err(damaged)? else {
            continue;
        };
        let header = sections.section(own).map_err(damaged)?;
        let section = sections.section_name(Le, header).map_err(damaged)?;
        let name = String::from_utf8_lossy(symbols.symbol_name(Le, symbol).map_err(damaged)?);
        let constant_space = section.starts_with(b".nv.constant");
        match symbol.st_type() {
            STT_FUNC if symbol.st_other() & ENTRY != 0 => {
                let code = reached(&callees, Some(own))
                    .into_iter()
                    .filter_map(|index| sections.section(index).ok()?.data(Le, bytes).ok());
                let grid_sync = grid_sync(&code.collect::<Vec<_>>());
                kernels.push(KernelDecl { grid_sync, ..KernelDecl::new(&name, None) })
            }
            STT_OBJECT | STT_CUDA_OBJECT
                if constant_space || section.starts_with(b".nv.global") =>
            {
                let variable = VariableDecl::untyped(&name, constant_space);
                let is_constant = variable.is_incidental() || names::is_library_constant(&name);
                variables.extend((!is_constant).then_some(variable));
            }
            _ => {}
        }
    }
    Ok(Image {
        code: bytes.to_vec(),
        is_relocatable: header.e_type(Le) == ET_REL,
        kernels,
        variables,
        ..Image::default()
    })
}
