//! Compiles CUDA source with NVRTC, which needs no GPU.

use super::nvrtc::Nvrtc;
use crate::source::image::{Image, VariableDecl};
use crate::source::{Source, diagnosis, headers, ptx, survey, text};
use crate::types::limits::SOURCE_BYTES;
use crate::{Error, Result};
use std::ffi::{CString, c_int};
use std::os::unix::ffi::OsStrExt;

/// `capability` is the device's, such as 90.
pub(super) fn compile(source: &Source, capability: c_int) -> Result<Image> {
    let nvrtc = Nvrtc::get()?;
    let known = nvrtc.architectures.iter().copied().filter(|&known| known <= capability).max();
    let known = known.ok_or_else(|| Error::NoNvrtc {
        reason: format!("this one is too new for sm_{capability}"),
    })?;

    let theirs = &source.includes.headers;
    let ours =
        headers::shared().filter(|(name, _)| theirs.iter().all(|header| header.name != *name));
    let mut in_memory = ours
        .map(|(name, text)| Ok((c_string(name)?, c_string(text)?)))
        .collect::<Result<Vec<_>>>()?;
    let mut folders: Vec<_> = source.options.include_dirs.iter().map(|folder| &**folder).collect();
    // NVRTC refuses a byte-order mark, so it is handed a copy without one.
    for header in theirs.iter().filter(|header| header.has_byte_order_mark) {
        let contents = text::decode(&text::read(&header.path, &SOURCE_BYTES)?);
        in_memory.push((c_string(&header.name)?, c_string(text::tidy(&contents)?)?));
        folders.extend(header.path.parent());
    }
    folders.extend(nvrtc.include_dirs.iter().map(|folder| &**folder));

    let run = |architecture: String, appendix: &str, names: &[CString]| {
        let includes =
            folders.iter().map(|folder| c_string([b"-I", folder.as_os_str().as_bytes()].concat()));
        let options = [&architecture, "-std=c++17", "-w"].map(c_string).into_iter().chain(includes);
        let (unit, options) =
            (c_string(source.unit(appendix))?, options.collect::<Result<Vec<_>>>()?);
        nvrtc
            .run(&unit, &in_memory, &options, names)
            .map_err(|log| diagnosis::refusal(source, &log))
    };
    let found = ptx::parse(&run(format!("-arch=compute_{known}"), "", &[])?.ptx)?;
    survey::complete(source, found, |image, probes| {
        // Machine code loads on a driver that is older than NVRTC; PTX may not.
        let kind = if known == capability { "sm" } else { "compute" };
        let names = image.kernels.iter().map(|kernel| c_string(format!("&::{}", kernel.name)));
        let output =
            run(format!("-arch={kind}_{known}"), probes, &names.collect::<Result<Vec<_>>>()?)?;
        let declared = ptx::parse(&output.ptx)?;
        image
            .kernels
            .iter_mut()
            .zip(output.symbols)
            .for_each(|(kernel, symbol)| kernel.symbol = symbol);
        // The symbol of a static variable holds a hash that may differ between the passes.
        for variable in &mut image.variables {
            if let Some(now) = declared.variables.iter().find(|now| now.name == variable.name) {
                variable.symbol.clone_from(&now.symbol);
            }
        }
        // A template's instance may bring variables that the first pass did not see.
        let is_new = |now: &VariableDecl| !now.constant_space && !image.has_variable(&now.name);
        image.has_hidden_variables =
            declared.has_hidden_variables || declared.variables.iter().any(is_new);
        image.code = if output.cubin.is_empty() { declared.code } else { output.cubin };
        Ok(declared.kernels.into_iter().map(|kernel| kernel.symbol).collect())
    })
}

fn c_string(text: impl AsRef<[u8]>) -> Result<CString> {
    CString::new(text.as_ref())
        .map_err(|_| Error::invalid("source", "it holds a NUL byte, so it is not text"))
}
