//! What a caller can tell the compiler, and the checks that keep it data.

use crate::types::limits::NAME_BYTES;
use crate::{Error, Result};
use std::path::PathBuf;

/// Defines, include folders and template instances for
/// [`compile_with`](crate::Session::compile_with) and [`compile_file`](crate::Session::compile_file).
///
/// ```
/// # use devsession::{CompileOptions, Session};
/// let source = "template <class T> __global__ void scale(T* x) { *x *= FACTOR; }";
/// let options = CompileOptions::new().define("FACTOR", 3).instance("scale<float>");
/// let scale = Session::new()?.compile_with(source, &options)?.kernel("scale<float>")?;
/// # devsession::Result::Ok(())
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct CompileOptions {
    pub(crate) defines: Vec<(String, String)>,
    pub(crate) include_dirs: Vec<PathBuf>,
    pub(crate) instances: Vec<String>,
}

impl CompileOptions {
    /// No options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Like `-Dname=value`. The value must fit on one line.
    pub fn define(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.defines.push((name.into(), value.to_string()));
        self
    }

    /// Like `-Ifolder`.
    pub fn include_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.include_dirs.push(folder.into());
        self
    }

    /// Instantiates a template kernel, such as `scale<float>`, so that it can be looked up by that
    /// name. Its arguments can be type names and integers.
    pub fn instance(mut self, name: impl Into<String>) -> Self {
        self.instances.push(name.into());
        self
    }

    pub(super) fn validate(&self) -> Result<()> {
        for (name, value) in &self.defines {
            NAME_BYTES.check(name.len().max(value.len()))?;
            super::text::check_nesting(value)?;
            if !is_identifier(name) {
                return Err(Error::invalid("define", format!("{name:?} is not an identifier")));
            }
            let breaks_out = value.contains(|c: char| c.is_control() && c != '\t')
                || value.contains("/*")
                || value.trim_end().ends_with('\\');
            if breaks_out {
                return Err(Error::invalid(
                    "define",
                    format!("{name}'s value {value:?} goes past its line"),
                ));
            }
        }
        for name in &self.instances {
            NAME_BYTES.check(name.len())?;
            if !is_instance(name) {
                let reason = format!("{name:?} is not of the form `kernel<float, 256>`");
                return Err(Error::invalid("template instance", reason));
            }
        }
        Ok(())
    }
}

fn is_identifier(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// A qualified name, then one balanced list of types and integers.
fn is_instance(name: &str) -> bool {
    let Some((path, rest)) = name.trim().split_once('<') else { return false };
    let Some(arguments) = rest.strip_suffix('>') else { return false };
    let depth = arguments.chars().try_fold(0usize, |depth, c| match c {
        '<' => Some(depth + 1),
        '>' => depth.checked_sub(1),
        _ => (c.is_ascii_alphanumeric() || "_:,*- ".contains(c)).then_some(depth),
    });
    depth == Some(0) && path.trim_end().split("::").all(is_identifier)
}
