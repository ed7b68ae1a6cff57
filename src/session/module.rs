//! Compiled code: its kernels and its variables.

use crate::backend::{Function, Resource};
use crate::driver::owned::Owned;
use crate::engine::{Engine, Uses};
use crate::source::image::{Image, VariableDecl};
use crate::source::names;
use crate::tracking::access::Key;
use crate::types::buffer::Span;
use crate::types::fork::Shared;
use crate::types::limits::{ARGUMENT_BYTES, ARGUMENTS, NAME_BYTES};
use crate::types::shape::{Kind, Type};
use crate::{Buffer, Element, Error, Result};
use std::fmt;
use std::sync::Arc;

pub(super) struct Program {
    /// The entry that stands for the module itself.
    key: Key,
    kernels: Vec<Signature>,
    overloaded: Vec<String>,
    variables: Vec<(VariableDecl, Span)>,
    /// The entry of each variable, and whether kernels may write it.
    uses: Vec<(Key, bool)>,
    has_hidden_variables: bool,
    /// `None` only while it is dropped.
    module: Option<Owned>,
    pub engine: Shared<Engine>,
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

/// A `__global__` function, ready to [`launch`](crate::Stream::launch).
#[derive(Clone)]
pub struct Kernel {
    pub(super) program: Arc<Program>,
    index: usize,
}

impl Program {
    /// Declares what any of its kernels may do besides using its arguments.
    #[inline(always)]
    pub fn declare(&self, uses: &mut Uses<'_>) {
        self.uses.iter().for_each(|&(key, write)| uses.entry(key, write));
        // A graph keeps the module loaded by this use.
        if self.has_hidden_variables || uses.is_captured() {
            uses.entry(self.key, self.has_hidden_variables);
        }
    }
}

impl Module {
    pub(super) fn load(engine: &Shared<Engine>, image: &Image) -> Result<Self> {
        for params in image.kernels.iter().filter_map(|kernel| kernel.params.as_ref()) {
            ARGUMENTS.check(params.len())?;
            ARGUMENT_BYTES.check(params.iter().map(|param| param.shape().size).sum())?;
        }
        engine.wait_for_running_kernels()?;
        let loaded = engine.driver().call(|backend| backend.load(image))?;
        // SAFETY: it was just made, and once it has been used, the engine decides when it is dropped.
        let module = unsafe { Owned::new(engine.driver(), Resource::Module(loaded.raw)) };
        let kernels = image.kernels.iter().zip(loaded.functions).map(|(kernel, function)| {
            Signature { name: kernel.name.as_str().into(), symbol: kernel.symbol.clone(), function }
        });
        let mut program = Program {
            key: engine.register_module()?,
            kernels: kernels.collect(),
            overloaded: image.overloaded.clone(),
            variables: vec![],
            uses: vec![],
            has_hidden_variables: image.has_hidden_variables,
            module: Some(module),
            engine: engine.clone(),
        };
        for (variable, place) in image.variables.iter().zip(loaded.variables) {
            let Some((address, bytes)) = place else { continue };
            let read_only = variable.element.shape().constant;
            let (span, key) =
                engine.register_variable(&variable.name, address, bytes, read_only)?;
            program.uses.push((key, !variable.constant_space));
            program.variables.push((variable.clone(), span));
        }
        Ok(Self(Arc::new(program)))
    }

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
        let entries: Vec<_> = self.uses.iter().map(|&(key, _)| key).chain([self.key]).collect();
        if let Some(module) = self.module.take() {
            self.engine.driver().defer(self.engine.unload(module, &entries));
        }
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
