//! Lists a cubin's kernels and variables, and checks that it is whole: the driver is not told an
//! image's length, and would read past the end of a truncated one.

use super::image::{Image, KernelDecl, VariableDecl};
use super::names;
use crate::types::grid::GridSync;
use crate::{Error, Result};
use object::LittleEndian as Le;
use object::elf::{ET_REL, FileHeader64, SHT_SYMTAB, STT_FUNC, STT_OBJECT};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym};

const EM_CUDA: u16 = 190;
/// In a symbol's `st_other`: it is a kernel, not a device function.
const ENTRY: u8 = 0x10;
/// NVIDIA's own symbol type for variables.
const STT_CUDA_OBJECT: u8 = 13;
/// The section types that a relocatable cubin gives its global, local and shared memory.
const WITHOUT_DATA: [u32; 3] = [0x7000_0007, 0x7000_0009, 0x7000_000a];
/// The opcodes of a trap and of a cache's invalidation, from sm_70 on. The grid's barrier has both.
const GRID_SYNC_OPCODES: [u16; 2] = [0x95c, 0x98f];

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
    let (mut kernels, mut variables) = (vec![], vec![]);
    for (index, symbol) in symbols.enumerate() {
        let Some(section) = symbols.symbol_section(Le, symbol, index).map_err(damaged)? else {
            continue;
        };
        let header = sections.section(section).map_err(damaged)?;
        let section = sections.section_name(Le, header).map_err(damaged)?;
        let name = String::from_utf8_lossy(symbols.symbol_name(Le, symbol).map_err(damaged)?);
        let constant_space = section.starts_with(b".nv.constant");
        match symbol.st_type() {
            STT_FUNC if symbol.st_other() & ENTRY != 0 => {
                let instructions = header.data(Le, bytes).map_err(damaged)?.chunks_exact(16);
                let opcodes = instructions.map(|bits| u16::from_le_bytes([bits[0], bits[1] & 15]));
                let may_sync = GRID_SYNC_OPCODES
                    .iter()
                    .all(|sign| opcodes.clone().any(|opcode| opcode == *sign));
                let grid_sync = if may_sync { GridSync::Perhaps } else { GridSync::Never };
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
