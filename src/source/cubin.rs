//! Lists a cubin's kernels and variables, and checks that it is whole: the driver is not told an
//! image's length, and would read past the end of a truncated one.

use super::image::{Image, KernelDecl, VariableDecl};
use super::names;
use crate::{Error, Result};
use object::LittleEndian as Le;
use object::elf::{FileHeader64, SHT_SYMTAB, STT_FUNC, STT_OBJECT};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym};

const EM_CUDA: u16 = 190;
/// In a symbol's `st_other`: it is a kernel, not a device function.
const ENTRY: u8 = 0x10;
/// NVIDIA's own symbol type for variables.
const STT_CUDA_OBJECT: u8 = 13;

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
        section.data(Le, bytes).map_err(damaged)?;
    }

    let symbols = sections.symbols(Le, bytes, SHT_SYMTAB).map_err(damaged)?;
    let (mut kernels, mut variables) = (vec![], vec![]);
    let mut has_hidden_variables = false;
    for (index, symbol) in symbols.enumerate() {
        let Some(section) = symbols.symbol_section(Le, symbol, index).map_err(damaged)? else {
            continue;
        };
        let section =
            sections.section(section).and_then(|section| sections.section_name(Le, section));
        let section = section.map_err(damaged)?;
        let name = String::from_utf8_lossy(symbols.symbol_name(Le, symbol).map_err(damaged)?);
        let constant_space = section.starts_with(b".nv.constant");
        match symbol.st_type() {
            STT_FUNC if symbol.st_other() & ENTRY != 0 => {
                kernels.push(KernelDecl::new(&name, None))
            }
            STT_OBJECT | STT_CUDA_OBJECT
                if constant_space || section.starts_with(b".nv.global") =>
            {
                let variable = VariableDecl::untyped(&name, constant_space);
                has_hidden_variables |= variable.is_none()
                    && !(constant_space
                        || names::is_compiler_constant(&name)
                        || names::is_library_constant(&name));
                variables.extend(variable);
            }
            _ => {}
        }
    }
    Ok(Image { has_hidden_variables, ..Image::new(bytes.to_vec(), kernels, variables) })
}
