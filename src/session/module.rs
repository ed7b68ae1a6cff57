//! Compiled code: its kernels and its variables.

use super::order::Use;
use super::state::Shared;
use super::{Session, Stream};
use crate::backend::{Function, Resource};
use crate::driver::Owned;
use crate::source::image::{Image, VariableDecl};
use crate::source::{Source, cache, names};
use crate::tracking::registry::{Origin, Tag};
use crate::tracking::usage::Access;
use crate::types::buffer::Span;
use crate::types::limits::{ARGUMENT_BYTES, ARGUMENTS, NAME_BYTES};
use crate::types::shape::{Kind, Type};
use crate::{Buffer, CompileOptions, Element, Error, Result};
use std::fmt;
use std::path::Path;
use std::sync::Arc;

pub(super) struct Program {
    kernels: Vec<Signature>,
    overloaded: Vec<String>,
    variables: Vec<(VariableDecl, Span)>,
    /// What any of its kernels may do to its variables.
    pub uses: Vec<Use>,
    _module: Owned,
    pub core: Shared,
}

pub(super) struct Signature {
    pub name: Arc<str>,
    symbol: String,
    pub function: Function,
}

/// Code that is loaded in a session. It stays loaded while it or one of its kernels lives, and
/// unloading it blocks until the device is idle. Each module has its own variables.
#[derive(Clone)]
pub struct Module(Arc<Program>);

/// A `__global__` function, ready to [`launch`](Stream::launch).
#[derive(Clone)]
pub struct Kernel {
    pub(super) program: Arc<Program>,
    index: usize,
}

impl Session {
    /// Compiles and loads CUDA C++ source: with NVRTC on a GPU, and with the system's C++ compiler
    /// on the CPU backend. The process compiles unchanged source once.
    pub fn compile(&self, source: &str) -> Result<Module> {
        self.compile_with(source, &CompileOptions::new())
    }

    /// Like [`compile`](Self::compile), with defines, include folders and template instances.
    pub fn compile_with(&self, source: &str, options: &CompileOptions) -> Result<Module> {
        self.build(&Source::from_text(source, options)?)
    }

    /// Like [`compile_with`](Self::compile_with), for a file, which can include those beside it.
    pub fn compile_file(&self, path: impl AsRef<Path>, options: &CompileOptions) -> Result<Module> {
        self.build(&Source::from_file(path.as_ref(), options)?)
    }

    /// Loads PTX or a cubin, which needs a GPU but no NVRTC. Launches are checked for the number
    /// and the sizes of their arguments, since compiled code keeps no more of their types.
    pub fn load(&self, image: impl AsRef<[u8]>) -> Result<Module> {
        let image = Image::parse(image.as_ref())?;
        if !self.device().is_gpu() {
            let reason = "the CPU backend runs source only; use `compile`, or a GPU".into();
            return Err(Error::Unsupported { what: "loading PTX or a cubin", reason });
        }
        self.install(&image)
    }
}

impl Stream {
    /// The module of the library's own kernels, loaded on first use.
    pub(crate) fn builtin(&self, source: &str, ptx: &str) -> Result<Module> {
        drop(self.core().lock()?);
        let mut builtin = self.core().builtin.lock();
        if let Some(module) = &*builtin {
            return Ok(module.clone());
        }
        let module = match self.device().is_gpu() {
            true => self.install(&Image::parse(ptx.as_bytes())?)?,
            false => self.build(&Source::from_text(source, &CompileOptions::new())?)?,
        };
        Ok(builtin.insert(module).clone())
    }

    /// The size of the heap behind kernels' `malloc`.
    pub(crate) fn heap_size(&self) -> Result<usize> {
        self.core().driver.call(|backend| backend.heap_size(0))
    }

    fn build(&self, source: &Source) -> Result<Module> {
        let driver = &self.core().driver;
        driver.health()?;
        let compile = || driver.call(|backend| backend.compile(source));
        self.install(&*cache::get_or_compile(self.device().ordinal, source, compile)?)
    }

    fn install(&self, image: &Image) -> Result<Module> {
        for params in image.kernels.iter().filter_map(|kernel| kernel.params.as_ref()) {
            ARGUMENTS.check(params.len())?;
            ARGUMENT_BYTES.check(params.iter().map(|param| param.shape().size).sum())?;
        }
        let core = self.core();
        let loaded = core.driver.call(|backend| backend.load(image))?;
        // SAFETY: it was just made, and `Program` waits for the work on its variables when dropped.
        let module = unsafe { Owned::new(&core.driver, Resource::Module(loaded.raw)) };
        let kernels = image.kernels.iter().zip(loaded.functions).map(|(kernel, function)| {
            Signature { name: kernel.name.as_str().into(), symbol: kernel.symbol.clone(), function }
        });

        let (mut state, mut variables, mut uses) = (core.lock()?, vec![], vec![]);
        for (variable, place) in image.variables.iter().zip(loaded.variables) {
            let Some((address, bytes)) = place else { continue };
            let read_only = variable.element.shape().constant;
            let (span, key) =
                state.buffers.insert(address, bytes, Origin::Variable { read_only }, Tag::BYTES);
            state.buffers[key].extras().label = Some(variable.name.clone());
            uses.push(Use {
                key,
                access: Access { range: 0..bytes, write: !read_only && !variable.constant_space },
            });
            variables.push((variable.clone(), span));
        }
        let (kernels, overloaded) = (kernels.collect(), image.overloaded.clone());
        Ok(Module(Arc::new(Program {
            kernels,
            overloaded,
            variables,
            uses,
            _module: module,
            core: core.clone(),
        })))
    }
}

impl Module {
    /// The kernel with this name, as the source writes it: `add5`, `blas::axpy` or `scale<float>`.
    /// A mangled symbol works too.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        NAME_BYTES.check(name.len())?;
        let Program { kernels, overloaded, .. } = &*self.0;
        if overloaded.iter().any(|shared| names::same(shared, name)) {
            return Err(Error::AmbiguousKernel { name: name.into() });
        }
        match kernels.iter().position(|kernel| {
            names::same(&kernel.name, name) || kernel.symbol == name && !name.is_empty()
        }) {
            Some(index) => Ok(Kernel { program: self.0.clone(), index }),
            None => {
                let available = sorted(
                    kernels
                        .iter()
                        .map(|kernel| &*kernel.name)
                        .chain(overloaded.iter().map(|name| &**name)),
                );
                Err(Error::UnknownKernel { name: name.into(), available })
            }
        }
    }

    /// A `__device__` or `__constant__` variable as a buffer, to read and write like any other
    /// while the module is loaded. An array of any rank is a run of its elements; `u8` gives any
    /// variable's bytes.
    ///
    /// ```
    /// # let session = devsession::Session::new()?;
    /// let module = session.compile("__constant__ float weights[4] = {1, 2, 3, 4};")?;
    /// let weights = module.symbol::<f32>("weights")?;
    /// session.write(weights.slice(2..)?, &[0.5, 0.25])?;
    /// assert_eq!(session.download(weights)?, [1.0, 2.0, 0.5, 0.25]);
    /// # devsession::Result::Ok(())
    /// ```
    pub fn symbol<T: Element>(&self, name: &str) -> Result<Buffer<T>> {
        NAME_BYTES.check(name.len())?;
        let variables = &self.0.variables;
        let Some((variable, span)) =
            variables.iter().find(|(variable, _)| names::same(&variable.name, name))
        else {
            let available = sorted(variables.iter().map(|(variable, _)| &*variable.name));
            return Err(Error::UnknownSymbol { name: name.into(), available });
        };
        let (declared, asked) = (variable.element, T::TYPE);
        let per_element = asked.shape().size / declared.shape().size.max(1);
        let fits = declared.stores(&asked) || declared.repeated(per_element).stores(&asked);
        if !fits && asked != Type::new(Kind::Unsigned, 1) {
            return Err(Error::SymbolType {
                name: name.into(),
                declared: declared.to_string(),
                requested: asked.to_string(),
            });
        }
        span.typed::<u8>().cast()
    }
}

fn sorted<'a>(names: impl Iterator<Item = &'a str>) -> Vec<String> {
    names.collect::<std::collections::BTreeSet<_>>().into_iter().map(String::from).collect()
}

impl Kernel {
    /// Its name, as the source writes it.
    pub fn name(&self) -> &str {
        &self.signature().name
    }

    #[inline]
    pub(super) fn signature(&self) -> &Signature {
        &self.program.kernels[self.index]
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let Ok(mut state) = self.core.lock_anyway() else { return };
        let mut ticks = vec![];
        for (_, span) in &self.variables {
            while state.buffers.resolve(span).is_ok_and(|key| state.claims.hold(key)) {
                self.core.unclaimed.wait(&mut state);
            }
            if let Ok(key) = state.buffers.resolve(span) {
                ticks.extend(state.unregister(key));
            }
        }
        self.core.driver.defer(self.core.wait_for_all(&mut state, ticks));
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Module")
            .field(&sorted(self.0.kernels.iter().map(|kernel| &*kernel.name)))
            .finish()
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({})", self.name())
    }
}
