//! Loads the code that a program has embedded: machine code if some suits the GPU, else PTX, else the source.

use crate::source::input::Bundled;
use crate::source::options::Architecture;
use crate::source::target::runs_on;
use crate::source::{Source, nvrtc_output};
use crate::{CompileOptions, Error, Kernel, Module, Result, Session};
use std::sync::{Arc, OnceLock};

/// One `.cu` file, as the build left it.
pub struct Embedded {
    /// The source, and then its headers and the files that are linked with it.
    pub files: &'static [Bundled],
    /// Those that don't name a file or an architecture.
    pub options: fn() -> CompileOptions,
    /// Oldest first.
    pub code: &'static [Code],
    /// The names to look the kernels up with.
    pub kernels: &'static [&'static str],
}

/// What NVRTC made for one architecture.
pub struct Code {
    /// Such as `sm_90a`.
    pub architecture: &'static str,
    /// Its output, or nothing if the build had no NVRTC.
    pub parts: &'static [&'static [u8]],
    /// The unit's `Listing`, as JSON.
    pub listing: &'static str,
}

/// A module whose kernels are looked up once, when they are first launched.
#[derive(Debug, Clone)]
pub struct Loaded {
    module: Module,
    kernels: Arc<[(&'static str, OnceLock<Kernel>)]>,
}

impl Embedded {
    /// Blocks as `Session::load` does or, if it must compile, as `Session::compile`.
    pub fn load(&self, session: &Session) -> Result<Loaded> {
        let module = match session.driver().call(|backend| Ok(backend.capability()))? {
            Some(capability) => self.load_on_gpu(session, capability),
            // The types were described for the newest architecture, so the same conditions must hold.
            None => self.compile(session, self.code.last()),
        }?;
        let kernels = self.kernels.iter().map(|&name| (name, OnceLock::new())).collect();
        Ok(Loaded { module, kernels })
    }

    fn load_on_gpu(&self, session: &Session, device: u32) -> Result<Module> {
        let newest = |is_ptx: bool| {
            self.code.iter().rfind(|code| {
                Architecture::parse(code.architecture).is_ok_and(|named| {
                    (is_ptx || !named.is_virtual)
                        && runs_on(device, named.capability, named.suffix, is_ptx)
                })
            })
        };
        let native = newest(false);
        let why_not = match native.or_else(|| newest(true)) {
            Some(code) if !code.parts.is_empty() => match code.load(session, native.is_some()) {
                // A driver refuses what a later toolkit made.
                Err(refusal @ Error::BadImage { .. }) => {
                    format!("the driver refused the code for {} ({refusal})", code.architecture)
                }
                loaded => return loaded,
            },
            _ if self.code.iter().all(|code| code.parts.is_empty()) => {
                "the program was built without NVRTC, and so has only source".into()
            }
            _ => format!("the program has no code that an sm_{device} runs"),
        };
        self.compile(session, native).map_err(|error| match error {
            Error::NoNvrtc { reason } => Error::NoNvrtc { reason: format!("{why_not}; {reason}") },
            other => other,
        })
    }

    fn compile(&self, session: &Session, like: Option<&Code>) -> Result<Module> {
        let architecture = like.map(|code| code.architecture.into());
        let options = CompileOptions { architecture, ..(self.options)() };
        session.build(Source::from_bundle(self.files, &options)?, true)
    }
}

impl Code {
    fn load(&self, session: &Session, runs_cubin: bool) -> Result<Module> {
        let listing = miniserde::json::from_str(self.listing)
            .map_err(|_| Error::bad_image("another version of devsession generated it"))?;
        Module::load(session.engine(), &nvrtc_output::image(&listing, self.parts, runs_cubin)?)
    }
}

impl Loaded {
    /// For what takes a name.
    pub fn module(&self) -> &Module {
        &self.module
    }

    /// The kernel with this index in `Embedded::kernels`.
    #[inline]
    pub fn kernel(&self, index: usize) -> Result<&Kernel> {
        self.kernels[index].1.get().map_or_else(|| self.look_up(index), Ok)
    }

    #[cold]
    fn look_up(&self, index: usize) -> Result<&Kernel> {
        let (name, known) = &self.kernels[index];
        let kernel = self.module.kernel(name).map_err(|mut error| {
            if let Error::UnknownKernel { advice, .. } = &mut error {
                *advice = "a condition in the source leaves it out for this device".into();
            }
            error
        })?;
        Ok(known.get_or_init(|| kernel))
    }
}
