//! Compiled code: its kernels and its variables.

use crate::backend::{Function, Resource};
use crate::driver::owned::OwnedResource;
use crate::engine::Key;
use crate::engine::{Engine, Uses};
use crate::source::image::{Functions, Image, VariableDecl};
use crate::source::{names, ptx_flow};
use crate::types::flow::{Flows, Habits};
use crate::types::fork::Shared;
use crate::types::grid::{Clusters, GridSync};
use crate::types::handle::Span;
use crate::types::limits::{ARGUMENT_BYTES, ARGUMENTS, NAME_BYTES};
use crate::{Element, Error, Handle, Result};
use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, OnceLock};

/// How many of a template's launches an error shows.
const MAX_NOTES: usize = 4;

pub(crate) struct Program {
    /// The entry that stands for the module itself, and for what its kernels keep in the heap.
    key: Key,
    kernels: Vec<Signature>,
    /// The kernels that each symbol, and each name in its canonical spelling, stands for.
    by_name: HashMap<String, Vec<usize>>,
    /// For each use of a template kernel that gave no instance, the kernel and a note.
    unresolved: Vec<(String, String)>,
    other_functions: Vec<(String, String, bool)>,
    variables: Vec<(VariableDecl, Span)>,
    /// The entry of each variable, and whether kernels may write it.
    uses: Vec<(Key, bool)>,
    functions: Option<Arc<Functions>>,
    /// `None` only while it is dropped.
    module: Option<OwnedResource>,
    pub engine: Shared<Engine>,
}

pub(crate) struct Signature {
    pub name: Arc<str>,
    symbol: String,
    pub function: Function,
    /// Whether it may have a grid-wide barrier, or asks for clusters.
    pub needs_fitting: bool,
    habits: Habits,
    /// They are worked out when the kernel is first looked up.
    flows: OnceLock<Flows>,
}

/// Code that is loaded in a session. It stays loaded while it or one of its kernels lives, and
/// until its queued work has run. Each module has its own variables.
#[derive(Clone)]
pub struct Module(Arc<Program>);

/// A `__global__` function, ready to [`launch`](crate::Stream::launch).
#[derive(Clone)]
pub struct Kernel {
    pub(crate) program: Arc<Program>,
    index: usize,
}

impl Program {
    /// Declares what any of its kernels may do besides using its arguments.
    #[inline(always)]
    pub fn declare(&self, uses: &mut Uses<'_>, flows: &Flows) {
        // A graph keeps the module loaded by the use of its entry.
        let has_own = flows.reach_the_heap || uses.is_captured();
        let own = has_own.then_some((self.key, flows.reach_the_heap));
        let first = flows.each.len() - self.uses.len() - 1;
        for (&(key, write), flow) in self.uses.iter().chain(&own).zip(&flows.each[first..]) {
            let first = uses.count();
            uses.entry(key, write);
            if !flows.are_plain {
                uses.add_flow(first, *flow);
            }
        }
    }

    /// What a kernel's code does with addresses or, without PTX, what its types allow.
    fn flows_of(&self, kernel: &Signature) -> Flows {
        let params = &kernel.function.params;
        let variables: Vec<_> =
            self.variables.iter().map(|(variable, _)| &variable.element).collect();
        match self
            .functions
            .as_ref()
            .and_then(|code| ptx_flow::analyse(code, &kernel.symbol, params))
        {
            Some((each, of_variables)) => {
                let bodies =
                    self.functions.iter().flat_map(|code| code.reached_from(&kernel.symbol));
                let may_poll = bodies
                    .into_iter()
                    .any(|body| body.contains(".volatile") || body.contains(".sys."));
                Flows { may_poll, ..Flows::of_code(each, of_variables, &variables) }
            }
            None => Flows::of_types(params, &variables, kernel.habits),
        }
    }
}

impl Module {
    pub(crate) fn load(engine: &Shared<Engine>, image: &Image) -> Result<Self> {
        for params in image.kernels.iter().filter_map(|kernel| kernel.params.as_ref()) {
            ARGUMENTS.check(params.len())?;
            ARGUMENT_BYTES.check(params.iter().map(|param| param.size()).sum())?;
        }
        engine.wait_for_running_kernels()?;
        let loaded =
            engine.retrying_with_room(|| engine.driver().call(|backend| backend.load(image)))?;
        // SAFETY: it was just made, and once it has been used, the engine decides when it is dropped.
        let module = unsafe { OwnedResource::new(engine.driver(), Resource::Module(loaded.raw)) };
        let kernels =
            image.kernels.iter().zip(loaded.functions).map(|(kernel, function)| Signature {
                name: kernel.name.as_str().into(),
                symbol: kernel.symbol.clone(),
                needs_fitting: function.grid_sync != GridSync::Never
                    || matches!(function.clusters, Clusters::Needed | Clusters::Fixed(_)),
                function,
                habits: kernel.habits,
                flows: OnceLock::new(),
            });
        let mut program = Program {
            key: engine.register_module()?,
            kernels: kernels.collect(),
            by_name: index_names(image),
            unresolved: image.unresolved.clone(),
            other_functions: image.other_functions.clone(),
            variables: vec![],
            uses: vec![],
            functions: image.functions.clone(),
            module: Some(module),
            engine: engine.clone(),
        };
        for (variable, place) in image.variables.iter().zip(loaded.variables) {
            let Some((address, bytes)) = place else { continue };
            let (span, key) = engine.register_variable(
                if variable.name.is_empty() { "a function's static" } else { &variable.name },
                address,
                bytes,
                variable.element.of.shape(),
            )?;
            program.uses.push((key, !variable.constant_space));
            program.variables.push((variable.clone(), Span { can_free: false, ..span }));
        }
        Ok(Self(Arc::new(program)))
    }

    /// Notes that its kernels, which are the library's own, store no address but in memory that they point into.
    pub(crate) fn store_no_addresses(&self) {
        for kernel in &self.0.kernels {
            kernel.flows.get_or_init(|| self.0.flows_of(kernel).without_stores());
        }
    }

    pub(crate) fn has(&self, kernel: &Kernel) -> bool {
        Arc::ptr_eq(&self.0, &kernel.program)
    }

    /// The kernel with this name, as the source writes it: `add5`, `blas::axpy` or `scale<float>`. An
    /// overload is told by its parameters, as in `scale(float*, int)`. A mangled symbol works too. Does
    /// not block.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        NAME_BYTES.check(name.len())?;
        let Program { kernels, by_name, unresolved, .. } = &*self.0;
        match by_name.get(name).or_else(|| by_name.get(&names::canonical(name))).map(Vec::as_slice)
        {
            Some(&[index]) => {
                kernels[index].flows.get_or_init(|| self.0.flows_of(&kernels[index]));
                Ok(Kernel { program: self.0.clone(), index })
            }
            Some(several) => {
                let symbols = several.iter().map(|&index| &kernels[index].symbol);
                let overloads = symbols
                    .map(|symbol| names::with_parameters(symbol).unwrap_or_else(|| symbol.clone()));
                Err(Error::AmbiguousKernel { name: name.into(), overloads: overloads.collect() })
            }
            None => {
                let template = name.split('<').next().unwrap_or(name).trim();
                let notes = unresolved
                    .iter()
                    .filter(|(kernel, _)| kernel == template)
                    .map(|(_, note)| note);
                let other =
                    self.0.other_functions.iter().find(|(function, ..)| function == template);
                let remedy = match (
                    other.filter(|_| notes.clone().next().is_none()),
                    name.contains('<'),
                ) {
                    (Some((_, place, is_host)), _) => format!(
                        "the one at {place} is a {} function, and only a `__global__` one can be launched",
                        if *is_host { "host" } else { "`__device__`" }
                    ),
                    (_, true) => format!(
                        "if it is a template's instance, add `CompileOptions::instance({:?})`",
                        name.trim()
                    ),
                    (_, false) => format!(
                        "if it is a template, name an instance, as in `CompileOptions::instance(\"{template}<...>\")`"
                    ),
                };
                let advice =
                    notes.take(MAX_NOTES).fold(remedy, |advice, note| format!("{advice}\n{note}"));
                Err(Error::UnknownKernel {
                    name: name.into(),
                    available: sorted(kernels.iter().map(|kernel| &*kernel.name)),
                    advice,
                })
            }
        }
    }

    /// A `__device__` or `__constant__` variable, to read and write like any buffer while the module is
    /// loaded. An array of any rank is a run of its elements; `T` is checked as a launch's
    /// arguments are, but `u8` gives any variable's bytes. Does not block.
    ///
    /// ```
    /// # let session = devsession::Session::new()?;
    /// let module = session.compile("__constant__ float weights[4] = {1, 2, 3, 4};")?;
    /// let weights = module.symbol::<f32>("weights")?;
    /// session.write(weights.slice(2..)?, &[0.5, 0.25])?;
    /// assert_eq!(session.download(weights)?, [1.0, 2.0, 0.5, 0.25]);
    /// # devsession::Result::Ok(())
    /// ```
    pub fn symbol<T: Element>(&self, name: &str) -> Result<Handle<T>> {
        NAME_BYTES.check(name.len())?;
        let variables =
            || self.0.variables.iter().filter(|(variable, _)| !variable.name.is_empty());
        let wanted = name.split_whitespace().collect::<String>();
        let wanted = wanted.trim_start_matches("::");
        let Some((variable, span)) = variables()
            .find(|(variable, _)| variable.name == wanted)
            .or_else(|| variables().find(|(variable, _)| variable.alias == wanted))
        else {
            let available = sorted(variables().map(|(variable, _)| &*variable.name));
            return Err(Error::UnknownSymbol { name: name.into(), available });
        };
        if T::TYPE != u8::TYPE {
            variable.element.check_elements(&T::TYPE).map_err(|misfit| {
                let (declared, requested) = *misfit;
                Error::SymbolType { name: name.into(), declared, requested }
            })?;
        }
        span.typed::<u8>().cast()
    }
}

/// Maps each name, alias and symbol to its kernels. One kernel's own name hides another's equal alias.
fn index_names(image: &Image) -> HashMap<String, Vec<usize>> {
    let (mut own, mut by_name) = (HashMap::<_, Vec<_>>::new(), HashMap::<_, Vec<_>>::new());
    for (index, kernel) in image.kernels.iter().enumerate() {
        let path = names::canonical(&kernel.name);
        for alias in kernel
            .aliases
            .iter()
            .map(|alias| names::canonical(alias))
            .chain([kernel.symbol.clone()])
        {
            let known =
                if alias == path { own.entry(alias) } else { by_name.entry(alias) }.or_default();
            known.extend((!known.contains(&index)).then_some(index));
        }
        let known = own.entry(path).or_default();
        known.extend((!known.contains(&index)).then_some(index));
    }
    by_name.extend(own);
    by_name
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
    pub(crate) fn signature(&self) -> &Signature {
        &self.program.kernels[self.index]
    }

    #[inline(always)]
    pub(crate) fn flows(&self) -> &Flows {
        self.signature().flows.get().expect("looking it up has worked them out")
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
