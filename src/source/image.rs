//! Compiled code, with what is known of its kernels and variables.

use super::names;
use crate::types::flow::Habits;
use crate::types::grid::GridSync;
use crate::types::param::Param;
use crate::types::shape::Type;
use std::collections::HashMap;
use std::sync::Arc;

#[derive(Debug, Default)]
pub(crate) struct Image {
    /// NUL-terminated PTX, a cubin, or the CPU backend's shared object.
    pub code: Vec<u8>,
    /// Whether it is a cubin that must be linked before it runs.
    pub is_relocatable: bool,
    pub kernels: Vec<KernelDecl>,
    pub variables: Vec<VariableDecl>,
    /// Its functions, if it came with PTX.
    pub functions: Option<Arc<Functions>>,
    /// For each use of a template kernel that gave no instance, the kernel's name and a note for errors.
    pub unresolved: Vec<(String, String)>,
    /// The name and the place of each function in the source that is no kernel, and whether it is the host's.
    pub other_functions: Vec<(String, String, bool)>,
}

/// By its symbol, the text of each PTX function's body and the names of a kernel's parameters.
#[derive(Debug, Default)]
pub(crate) struct Functions {
    pub bodies: HashMap<String, String>,
    pub parameters: HashMap<String, Vec<String>>,
}

#[derive(Debug, Clone)]
pub(crate) struct KernelDecl {
    pub name: String,
    /// Other ways to write the name.
    pub aliases: Vec<String>,
    pub symbol: String,
    /// `None` in a cubin, where the driver is asked for the parameters instead.
    pub params: Option<Vec<Param>>,
    pub grid_sync: GridSync,
    /// The most threads that its `__launch_bounds__` allows, if it is from source.
    pub bound: Option<usize>,
    /// The bytes of its `__shared__` variables, on the CPU backend.
    pub static_shared: usize,
    pub habits: Habits,
}

#[derive(Debug, Clone)]
pub(crate) struct VariableDecl {
    /// Empty if it can't be looked up, like a function's `static`.
    pub name: String,
    /// The name without its inline namespaces.
    pub alias: String,
    pub symbol: String,
    /// Its type, or its innermost element's if it is an array.
    pub element: Param,
    /// Whether it is `__constant__`, so that kernels only read it.
    pub constant_space: bool,
    /// Its size, if it was compiled from source.
    pub bytes: usize,
}

impl VariableDecl {
    pub fn untyped(symbol: &str, constant_space: bool) -> Self {
        let name = names::variable(symbol).unwrap_or_default();
        let element = Param::new(Type::UNKNOWN, vec![]);
        Self { alias: name.clone(), name, symbol: symbol.into(), element, constant_space, bytes: 0 }
    }

    /// Whether it has no name, and no kernel can write it.
    pub fn is_incidental(&self) -> bool {
        self.name.is_empty() && (self.constant_space || names::is_compiler_constant(&self.symbol))
    }
}

impl KernelDecl {
    pub fn new(symbol: &str, params: Option<Vec<Param>>) -> Self {
        let aliases = names::with_parameters(symbol).into_iter().collect();
        Self {
            name: names::demangle(symbol),
            aliases,
            symbol: symbol.into(),
            params,
            grid_sync: GridSync::Never,
            bound: None,
            static_shared: 0,
            habits: Habits::ANY,
        }
    }
}
