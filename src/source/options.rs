//! The options that a caller can give the compiler, and the checks that none of them injects code.

use crate::types::limits::NAME_BYTES;
use crate::{Error, Result};
use std::borrow::Cow;
use std::path::PathBuf;

/// Defines, include folders, template instances and compiler options for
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
    pub(crate) headers: Vec<(String, Cow<'static, str>)>,
    pub(crate) linked: Vec<PathBuf>,
    pub(crate) instances: Vec<String>,
    pub(crate) fast_math: bool,
    pub(crate) fmad: Option<bool>,
    pub(crate) line_info: Option<bool>,
    pub(crate) standard: Option<u32>,
    pub(crate) architecture: Option<String>,
    pub(crate) max_registers: Option<u32>,
    pub(crate) flags: Vec<String>,
}

/// What code is compiled for.
#[derive(Clone, Copy)]
pub(crate) struct Architecture {
    pub capability: u32,
    /// `a` if the code runs only on that architecture, and `f` if it runs on its family.
    pub suffix: Option<char>,
    /// Whether only PTX is made.
    pub is_virtual: bool,
}

impl Architecture {
    pub fn parse(name: &str) -> Result<Self> {
        let parsed = name
            .split_once('_')
            .filter(|(kind, _)| ["sm", "compute"].contains(kind))
            .and_then(|(kind, rest)| {
                let suffix = rest.chars().last().filter(|last| "af".contains(*last));
                let capability = rest[..rest.len() - suffix.iter().len()]
                    .parse()
                    .ok()
                    .filter(|number| (30..1000).contains(number))?;
                Some(Self { capability, suffix, is_virtual: kind == "compute" })
            });
        parsed.ok_or_else(|| {
            Error::invalid(
                "architecture",
                format!("{name:?} is not of the form `sm_90`, `sm_90a` or `compute_90`"),
            )
        })
    }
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

    /// Gives a header as text, such as `include_str!` makes. An `#include` finds it before any file.
    ///
    /// ```
    /// # use devsession::{CompileOptions, Session};
    /// let options = CompileOptions::new().header("lib/scale.cuh", "constexpr int factor = 3;");
    /// let source = "#include <lib/scale.cuh>\n__global__ void scale(int* x) { *x *= factor; }";
    /// let scale = Session::new()?.compile_with(source, &options)?.kernel("scale")?;
    /// # devsession::Result::Ok(())
    /// ```
    pub fn header(mut self, name: impl Into<String>, text: impl Into<Cow<'static, str>>) -> Self {
        self.headers.push((name.into(), text.into()));
        self
    }

    /// Adds another file's device code to the module, as `-rdc` and a link would, so that kernels can use its
    /// functions and variables. Each file keeps its own macros and `static` functions.
    pub fn link(mut self, file: impl Into<PathBuf>) -> Self {
        self.linked.push(file.into());
        self
    }

    /// Instantiates a template kernel, such as `scale<float>`, so that it can be looked up by that
    /// name. Its arguments can be type names and integers.
    pub fn instance(mut self, name: impl Into<String>) -> Self {
        self.instances.push(name.into());
        self
    }

    /// Like `--use_fast_math`: approximate functions and divisions, and no denormal `float`s.
    pub fn fast_math(self, on: bool) -> Self {
        Self { fast_math: on, ..self }
    }

    /// Whether `a * b + c` may be fused and rounded once, as it is by default. The CPU backend
    /// never fuses, so `false` makes the two agree.
    pub fn fmad(self, on: bool) -> Self {
        Self { fmad: Some(on), ..self }
    }

    /// Whether profilers and compute-sanitizer can name lines. It is on in the checking modes.
    pub fn line_info(self, on: bool) -> Self {
        Self { line_info: Some(on), ..self }
    }

    /// The C++ standard: 11, 14, 17 or 20. The default is 17.
    pub fn standard(self, year: u32) -> Self {
        Self { standard: Some(year), ..self }
    }

    /// Like `-arch`, such as `sm_90a` or `compute_80`. The default is the GPU's own, and `sm_75`
    /// on the CPU backend, where it only sets `__CUDA_ARCH__`.
    pub fn architecture(self, name: impl Into<String>) -> Self {
        Self { architecture: Some(name.into()), ..self }
    }

    /// Like `--maxrregcount`: the most registers that a thread may use, from 16 to 255.
    pub fn max_registers(self, count: u32) -> Self {
        Self { max_registers: Some(count), ..self }
    }

    /// Any other option of NVRTC's, as one argument, such as `--extra-device-vectorization`.
    /// The CPU backend heeds only `-D`, `-I`, `-std` and `-arch`.
    pub fn flag(mut self, flag: impl Into<String>) -> Self {
        self.flags.push(flag.into());
        self
    }

    pub(crate) fn standard_year(&self) -> u32 {
        self.standard.unwrap_or(17)
    }

    pub(crate) fn chosen_architecture(&self) -> Result<Option<Architecture>> {
        self.architecture
            .as_deref()
            .filter(|&name| name != "native")
            .map(Architecture::parse)
            .transpose()
    }

    /// Validates the options, after turning raw flags that affect preprocessing into their own options.
    pub(crate) fn validated(mut self) -> Result<Self> {
        for flag in std::mem::take(&mut self.flags) {
            NAME_BYTES.check(flag.len())?;
            let refuse =
                |reason: &str| Error::invalid("compiler flag", format!("{flag:?} {reason}"));
            let value = |names: &[&str]| {
                names.iter().find_map(|name| flag.trim().strip_prefix(name)).map(str::trim)
            };
            self = if let Some(define) = value(&["--define-macro=", "-D"]) {
                let (name, value) = define.split_once('=').unwrap_or((define, "1"));
                self.define(name, value)
            } else if let Some(folder) = value(&["--include-path=", "-I"]) {
                self.include_dir(folder)
            } else if let Some(year) = value(&["--std=c++", "-std=c++"]) {
                self.standard(year.parse().map_err(|_| refuse("names no standard"))?)
            } else if let Some(name) = value(&["--gpu-architecture=", "-arch="]) {
                self.architecture(name)
            } else if value(&["-U", "--undefine-macro", "-include", "--pre-include"]).is_some() {
                return Err(refuse(
                    "is not supported; put an `#undef` or an `#include` in the source",
                ));
            } else if value(&["-dlto", "--dlink-time-opt", "--optix-ir", "-optix-ir"]).is_some() {
                return Err(refuse("would make code that can't be loaded"));
            } else if !flag.starts_with('-') || flag.contains(char::is_control) {
                return Err(refuse(
                    "is not one option that starts with `-`; write a value as `--name=value`",
                ));
            } else {
                self.flag(flag)
            };
        }
        self.validate().map(|()| self)
    }

    fn validate(&self) -> Result<()> {
        self.chosen_architecture()?;
        if ![11, 14, 17, 20].contains(&self.standard_year()) {
            return Err(Error::invalid(
                "C++ standard",
                format!("{} is none of 11, 14, 17 and 20", self.standard_year()),
            ));
        }
        if let Some(count) = self.max_registers.filter(|count| !(16..=255).contains(count)) {
            return Err(Error::invalid("register cap", format!("{count} is not from 16 to 255")));
        }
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
