//! Compiled code, with what is known of its kernels and variables.

use super::names;
use crate::types::shape::Type;

#[derive(Debug, Default)]
pub(crate) struct Image {
    /// NUL-terminated PTX, a cubin, or the CPU backend's shared object.
    pub code: Vec<u8>,
    pub kernels: Vec<KernelDecl>,
    pub variables: Vec<VariableDecl>,
    /// Names that several kernels share.
    pub overloaded: Vec<String>,
    /// Whether kernels may write a variable that is not listed, such as a function's `static`.
    pub has_hidden_variables: bool,
}

#[derive(Debug, Clone)]
pub(crate) struct KernelDecl {
    pub name: String,
    pub symbol: String,
    /// `None` in a cubin, whose parameters the driver tells.
    pub params: Option<Vec<Type>>,
}

#[derive(Debug, Clone)]
pub(crate) struct VariableDecl {
    pub name: String,
    #[cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "the CPU backend goes by name"))]
    pub symbol: String,
    /// Its type, or its innermost element's if it is an array.
    pub element: Type,
    /// Whether it is `__constant__`, so that kernels only read it.
    pub constant_space: bool,
}

impl VariableDecl {
    /// `None` if the symbol is not a variable of the user's.
    pub fn untyped(symbol: &str, constant_space: bool) -> Option<Self> {
        Some(Self {
            name: names::variable(symbol)?,
            symbol: symbol.into(),
            element: Type::UNKNOWN,
            constant_space,
        })
    }
}

impl KernelDecl {
    pub fn new(symbol: &str, params: Option<Vec<Type>>) -> Self {
        Self { name: names::demangle(symbol), symbol: symbol.into(), params }
    }
}

impl Image {
    pub fn has_variable(&self, name: &str) -> bool {
        self.variables.iter().any(|variable| variable.name == name)
    }

    /// Notes the names that several kernels share.
    pub fn new(code: Vec<u8>, kernels: Vec<KernelDecl>, variables: Vec<VariableDecl>) -> Self {
        let mut names: Vec<_> = kernels.iter().map(|kernel| &kernel.name).collect();
        names.sort();
        let shared = names.chunk_by(|one, other| one == other).filter(|run| run.len() > 1);
        let overloaded = shared.map(|run| run[0].clone()).collect();
        Self { code, kernels, variables, overloaded, has_hidden_variables: false }
    }
}
