//! Generates a typed method for each kernel of a `.cu` file, from a `build.rs`.
//!
//! ```no_run
//! // build.rs
//! fn main() -> devsession::Result<()> {
//!     devsession::build::Kernels::new("kernels/wrappers.cu").architecture("sm_90").generate()
//! }
//! ```
//!
//! The crate then declares the module with [`include_kernels!`](crate::include_kernels).

mod comments;
mod embedding;
mod facts;
mod generics;
mod layout;
mod methods;
mod names;
mod rust_types;
mod structs;

use crate::backend::{cpu, cuda};
use crate::source::Source;
use crate::source::build::Compiled;
use crate::source::options::Architecture;
use crate::source::preprocess::bundle;
use crate::source::ptx;
use crate::source::target::Target;
use crate::source::text::save;
use crate::{CompileOptions, Error, Result};
use comments::Comments;
use facts::Facts;
use rust_types::RustTypes;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, Once, PoisonError};

/// The oldest architecture that every supported NVRTC knows.
const DEFAULT_ARCHITECTURE: &str = "sm_75";

/// One `.cu` file to generate a module from. It may be a whole program.
#[derive(Debug, Clone)]
#[must_use = "call `generate`"]
pub struct Kernels {
    file: PathBuf,
    name: String,
    options: CompileOptions,
    architectures: Vec<String>,
}

impl Kernels {
    /// A relative path starts at the crate's root. The module is named after the file.
    pub fn new(file: impl Into<PathBuf>) -> Self {
        let file = file.into();
        let name = file.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        Self { file, name, options: CompileOptions::new(), architectures: vec![] }
    }

    /// Gives the module another name.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Defines, include folders, template instances and linked files, as for `Session::compile_file`.
    pub fn options(self, options: CompileOptions) -> Self {
        Self { options, ..self }
    }

    /// Adds a GPU to embed machine code and PTX for, such as `sm_90`, or only PTX, as in `compute_90`.
    /// Later GPUs run the PTX. With none added, it is `sm_75`.
    pub fn architecture(mut self, name: impl Into<String>) -> Self {
        self.architectures.push(name.into());
        self
    }

    /// Compiles the file, writes the module under `OUT_DIR`, and tells cargo which files to watch. It uses
    /// NVRTC if that is installed, and otherwise the C++ compiler, in which case only the source is embedded.
    pub fn generate(self) -> Result<()> {
        let name = names::Scope::default().claim(&self.name);
        let folder = output_folder(&name)?;
        let source = |architecture: &str, describes| -> Result<_> {
            let options = self.options.clone().architecture(architecture);
            let cache = Some(folder.join("cache"));
            Ok(Source { describes, cache, ..Source::from_file(&self.file, &options)? })
        };
        let architectures = self.sorted_architectures()?;
        let (newest, newest_name) = architectures.last().expect("there is a default");
        // The machine code's compiler finds mistakes that PTX can hold, such as a call of a host function.
        let described = source(&newest_name.replace("compute", "sm"), true)?;
        let targets = architectures.iter().flat_map(|(architecture, _)| {
            [false, true].map(|is_gpu| Target::without_toolkit(is_gpu, architecture.capability))
        });
        let files = bundle::gather(&described, &targets.collect::<Vec<_>>())?;
        // What the script writes itself is newer than its own start, and would make cargo run it every time.
        let out = folder.parent().and_then(|out| out.canonicalize().ok());
        let is_input = |real: &PathBuf| out.as_ref().is_none_or(|out| !real.starts_with(out));
        let inputs = files.iter().filter(|file| file.real.as_ref().is_some_and(is_input));
        watch(inputs.flat_map(|file| &file.paths))?;

        let nvrtc = cuda::compile::find_nvrtc();
        let facts = match &nvrtc {
            Ok(()) => facts_from_ptx(with_nvrtc(&described, newest.capability)?),
            Err(_) => facts_from_object(&described),
        }?;
        let wants_code = !self.architectures.is_empty() || self.options.architecture.is_some();
        if let (Err(Error::NoNvrtc { reason }), true) = (&nvrtc, wants_code) {
            static WARNING: Once = Once::new();
            let reason = reason.replace(char::is_control, " ");
            WARNING.call_once(|| println!("cargo::warning=kernels are embedded only as source, since NVRTC was not found: {reason}"));
        }
        let code = architectures.iter().map(|(architecture, name)| {
            let compile = || with_nvrtc(&source(name, false)?, architecture.capability);
            Ok((&**name, nvrtc.is_ok().then(compile).transpose()?))
        });
        let code = code.collect::<Result<Vec<_>>>()?;

        let embedded = embedding::write(&folder, &name, &described, &files, &code, &facts)?;
        let (comments, mut types) = (Comments::new(&described, &files), RustTypes::new(&facts));
        generics::sift(&mut types);
        let methods = methods::write(&name, &embedded, &mut types, &comments);
        save(&folder.join(name + ".rs"), methods + &structs::write(&types, &comments))
    }

    /// Oldest first. Of two with one number, the later makes more use of that GPU.
    fn sorted_architectures(&self) -> Result<Vec<(Architecture, String)>> {
        let mut named = self.architectures.clone();
        named.extend(self.options.clone().validated()?.architecture);
        named.extend(named.is_empty().then(|| DEFAULT_ARCHITECTURE.into()));
        let parsed = named.into_iter().map(|name| Ok((Architecture::parse(&name)?, name)));
        let mut all = parsed.collect::<Result<Vec<_>>>()?;
        all.sort_by_key(|(one, _)| {
            (one.capability, one.suffix.map(|end| end == 'a'), !one.is_virtual)
        });
        all.dedup_by(|one, other| one.1 == other.1);
        Ok(all)
    }
}

/// No driver is asked, since the program may run anywhere.
fn with_nvrtc(source: &Source, capability: u32) -> Result<Compiled> {
    cuda::compile::compile(source, capability, u32::MAX).map_err(|error| match error {
        Error::NoNvrtc { reason } => Error::invalid(
            "architecture",
            format!("{reason}; name a later one, or use an older NVRTC"),
        ),
        other => other,
    })
}

/// The folder that `include_kernels!` reads, in which no earlier module may have this name.
fn output_folder(name: &str) -> Result<PathBuf> {
    static WRITTEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let out = std::env::var_os("OUT_DIR").ok_or_else(|| {
        Error::invalid("call", "OUT_DIR is not set; call `generate` from a `build.rs`")
    })?;
    let folder = Path::new(&out).join("devsession");
    let mut written = WRITTEN.lock().unwrap_or_else(PoisonError::into_inner);
    if written.is_empty() {
        // An earlier run's module must not outlive its call of `generate`. The cache, a folder, stays.
        folder
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .for_each(|old| _ = std::fs::remove_file(old.path()));
    }
    if !written.insert(name.into()) {
        let reason = format!("two files would both become `{name}`; give one another `name`");
        return Err(Error::invalid("module name", reason));
    }
    Ok(folder)
}

fn watch<'a>(paths: impl Iterator<Item = &'a PathBuf>) -> Result<()> {
    for path in paths.collect::<BTreeSet<_>>() {
        let text = path.to_str().filter(|text| !text.contains(char::is_control));
        let refused = || Error::file(path, "cargo can watch only a path that is UTF-8 on one line");
        println!("cargo::rerun-if-changed={}", text.ok_or_else(refused)?);
    }
    println!("cargo::rerun-if-env-changed=DEVSESSION_NVRTC");
    Ok(())
}

fn facts_from_ptx(compiled: Compiled) -> Result<Facts> {
    let functions = compiled.image.functions.iter().flat_map(|functions| &functions.bodies);
    let symbols = functions.map(|(symbol, body)| {
        let about = ptx::tokens(body).find(|word| word.contains("AboutKernel"));
        (symbol.clone(), about.map(String::from))
    });
    Facts::read(&symbols.collect::<Vec<_>>(), &compiled.unit.descriptions)
}

fn facts_from_object(source: &Source) -> Result<Facts> {
    let compiled = cpu::compile::compile(source).map_err(|error| match error {
        Error::Unsupported { what, reason } => {
            let advice =
                "With NVRTC installed, or named in DEVSESSION_NVRTC, the build uses that instead.";
            Error::Unsupported { what, reason: format!("{reason}\n{advice}") }
        }
        other => other,
    })?;
    let symbols = cpu::object_file::symbols_with_facts(&compiled.parts[0])?;
    Facts::read(&symbols, &compiled.unit.descriptions)
}
