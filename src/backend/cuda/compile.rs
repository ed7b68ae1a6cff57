//! Compiles CUDA source with NVRTC, which needs no GPU.

use super::nvrtc::Nvrtc;
use super::patches;
use crate::source::build::{Compiled, Compiler, build};
use crate::source::cache::Output;
use crate::source::extract::Unit;
use crate::source::image::Image;
use crate::source::options::Architecture;
use crate::source::target::{Target, runs_on};
use crate::source::{Source, headers, nvrtc_output};
use crate::{Error, Result};
use std::fmt::Write;

struct Gpu {
    nvrtc: &'static Nvrtc,
    target: Target,
    options: Vec<String>,
    /// Whether the device runs the cubin, or else only the PTX.
    runs_cubin: bool,
}

/// `capability` is the device's, such as 90, and `driver` the major version of CUDA that it has.
pub(crate) fn compile(source: &Source, capability: u32, driver: u32) -> Result<Compiled> {
    compile_with(Nvrtc::choose(capability, driver)?, source, capability)
}

/// Fails if there is no NVRTC at all.
#[cfg(feature = "build")]
pub(crate) fn find_nvrtc() -> Result<()> {
    Nvrtc::choose(75, u32::MAX).map(drop)
}

pub(super) fn compile_with(
    nvrtc: &'static Nvrtc,
    source: &Source,
    capability: u32,
) -> Result<Compiled> {
    let chosen = source.options.chosen_architecture()?;
    let newest = nvrtc.newest_up_to(capability).unwrap_or(capability);
    let Architecture { capability: number, suffix, is_virtual } =
        chosen.unwrap_or(Architecture { capability: newest, suffix: None, is_virtual: false });
    let name = format!("{number}{}", String::from_iter(suffix));
    if !runs_on(capability, number, suffix, true) {
        return Err(Error::invalid(
            "architecture",
            format!("this GPU is sm_{capability}, and can't run code for sm_{name}"),
        ));
    }
    // Machine code loads on a driver that is older than NVRTC; PTX may not.
    let runs_cubin = runs_on(capability, number, suffix, false) && !is_virtual;
    let given = &source.options;
    let mut options = vec![
        format!("-arch={}_{name}", if runs_cubin { "sm" } else { "compute" }),
        format!("-std=c++{}", given.standard_year()),
        "-w".into(),
    ];
    // NVRTC's own cache has answered `--use_fast_math` with code that was compiled without it.
    options.extend((nvrtc.version >= (12, 9)).then(|| "--no-cache".into()));
    options.extend(given.fast_math.then(|| "--use_fast_math".into()));
    options.extend(given.fmad.map(|on| format!("--fmad={on}")));
    options.extend(given.line_info.unwrap_or(source.checking).then(|| "-lineinfo".into()));
    options.extend(given.max_registers.map(|count| format!("--maxrregcount={count}")));
    options.extend(given.flags.iter().cloned());

    let theirs = given.include_dirs.iter().filter(|folder| headers::is_toolkit_folder(folder));
    let toolkit: Vec<_> = theirs.chain(&nvrtc.include_dirs).cloned().collect();
    options.extend(toolkit.iter().map(|folder| format!("-I{}", folder.display())));
    let target = Target { is_gpu: true, capability: number, version: nvrtc.version, toolkit };
    build(source, &Gpu { nvrtc, target, options, runs_cubin })
}

impl Compiler for Gpu {
    fn target(&self) -> &Target {
        &self.target
    }

    fn settings(&self) -> String {
        format!("NVRTC {:?} {:?}", self.nvrtc.version, self.options)
    }

    fn identity(&self, unit: &Unit) -> Result<String> {
        let included =
            unit.text.lines().filter_map(|line| line.strip_prefix("#include <")?.strip_suffix('>'));
        // An update of the toolkit changes at least one of these.
        let names: Vec<_> = included
            .chain(["", "cuda_fp16.hpp", "cuda/std/version", "cuda/std/__cccl/version.h"])
            .collect();
        let files = self
            .target
            .toolkit
            .iter()
            .flat_map(|folder| names.iter().map(|name| folder.join(name)));
        let mut identity: String =
            headers::for_gpu().flat_map(|(name, text)| [name, text]).collect();
        for file in files.chain([self.nvrtc.path.clone()]) {
            let stamp = file.metadata().map(|found| (found.len(), found.modified().ok()));
            _ = write!(identity, "{file:?} {:?}", stamp.ok());
        }
        Ok(identity)
    }

    fn run(&self, unit: &Unit) -> Result<Output> {
        let mut in_memory: Vec<_> =
            headers::for_gpu().map(|(name, text)| (name, text.to_owned())).collect();
        if unit.text.contains("\n#include <") {
            in_memory.extend(patches::patched(&self.target.toolkit, unit.long_long));
        }
        let names: Vec<_> =
            unit.listing.instances.iter().map(|(expression, _)| format!("&{expression}")).collect();
        let mut options = self.options.clone();
        for extension in &unit.extensions {
            options.retain(|option| option.split('=').next() != extension.split('=').next());
            options.push(extension.to_string());
        }
        Ok(match self.nvrtc.run(&unit.text, &in_memory, &options, &names)? {
            Ok(built) => Output::Built(
                [built.ptx, built.cubin, built.symbols.join("\n").into_bytes()].into(),
            ),
            Err(log) => Output::Refused(log),
        })
    }

    fn image(&self, unit: &Unit, parts: &[Vec<u8>]) -> Result<Image> {
        nvrtc_output::image(&unit.listing, parts, self.runs_cubin)
    }
}
