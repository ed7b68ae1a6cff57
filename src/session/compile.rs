//! Compiles and loads code.

use super::check::Check;
use super::lifecycle::Session;
use super::module::{Kernel, Module};
use super::stream::Stream;
use crate::source::parse_image;
use crate::source::{CompileOptions, Source};
use crate::{Error, Result};
use std::path::Path;

impl Session {
    /// Compiles and loads the device code in CUDA C++ source: with NVRTC on a GPU, and with the
    /// system's C++ compiler on the CPU backend. Host code in it is left out. Unchanged source is
    /// compiled once, and [kept on disk](crate::Builder::compile_cache) for later processes.
    ///
    /// It blocks while it compiles, and on a GPU until the session's running kernels are done.
    pub fn compile(&self, source: &str) -> Result<Module> {
        self.compile_with(source, &CompileOptions::new())
    }

    /// Like [`compile`](Self::compile), with defines, include folders and other options. It blocks likewise.
    pub fn compile_with(&self, source: &str, options: &CompileOptions) -> Result<Module> {
        self.build(Source::from_text(source, options)?, true)
    }

    /// Like [`compile_with`](Self::compile_with), for a file, which can include those beside it. It
    /// blocks likewise.
    pub fn compile_file(&self, path: impl AsRef<Path>, options: &CompileOptions) -> Result<Module> {
        self.build(Source::from_file(path.as_ref(), options)?, true)
    }

    /// Loads PTX, a cubin or a fatbin, which needs a GPU but no NVRTC. Launches are checked for the
    /// number and the sizes of their arguments, and for what PTX and mangled names say of their types.
    /// It blocks until the session's running kernels are done.
    pub fn load(&self, image: impl AsRef<[u8]>) -> Result<Module> {
        let capability = self.driver().call(|backend| Ok(backend.capability()))?;
        let image = parse_image(image.as_ref(), capability)?;
        if !self.device().is_gpu() {
            let reason = "the CPU backend runs source only; use `compile`, or a GPU".into();
            return Err(Error::Unsupported { what: "loading compiled code", reason });
        }
        Module::load(self.engine(), &image)
    }
}

impl Stream {
    /// The module of the library's own kernels, loaded on first use.
    pub(crate) fn builtin(&self, source: &str, ptx: &str) -> Result<Module> {
        self.engine().check_open()?;
        let mut builtin = self.core().builtin.lock();
        if let Some(module) = &*builtin {
            return Ok(module.clone());
        }
        let module = match self.device().is_gpu() {
            true => Module::load(self.engine(), &parse_image(ptx.as_bytes(), None)?)?,
            false => self.build(Source::from_text(source, &CompileOptions::new())?, false)?,
        };
        module.store_no_addresses();
        Ok(builtin.insert(module).clone())
    }

    /// The kernel that ends a loop in a graph, loaded on first use.
    pub(crate) fn repeat_test(&self) -> Result<Kernel> {
        self.engine().check_open()?;
        let mut test = self.core().repeat_test.lock();
        if let Some(test) = &*test {
            return Ok(test.clone());
        }
        let image = parse_image(include_bytes!("../../kernels/repeat.ptx"), None)?;
        Ok(test.insert(Module::load(self.engine(), &image)?.kernel("repeat_test")?).clone())
    }

    /// The size of the heap behind kernels' `malloc`.
    pub(crate) fn heap_size(&self) -> Result<usize> {
        self.driver().call(|backend| backend.heap_size(0))
    }

    /// Only a user's code is compiled for the checking modes. Our own copies values that nothing wrote, as it should.
    pub(crate) fn build(&self, source: Source, is_users: bool) -> Result<Module> {
        let (driver, core) = (self.driver(), self.core());
        driver.health()?;
        let source = Source {
            checking: is_users && core.check != Check::Off,
            cache: core.compile_cache.clone(),
            ..source
        };
        let image = driver.call(|backend| backend.compile(&source))?;
        Module::load(self.engine(), &image)
    }
}
