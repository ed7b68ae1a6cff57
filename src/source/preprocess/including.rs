//! Obeys an `#include`: reads the user's header, or passes another on, or leaves it out.

use super::expanded::{FIRST_USER_FILE, Role};
use super::files::{Include, given_text, real_path};
use super::macros::source_error;
use super::reader::{NO_ASSERT, Reader};
use crate::Result;
use crate::source::headers::{self, Origin};
use crate::source::lexer::Token;
use std::path::PathBuf;

impl<'a> Reader<'a, '_> {
    pub(super) fn find(&self, include: &Include) -> Option<PathBuf> {
        include.find(self.open.last()?.path.as_deref(), self.source)
    }

    pub(super) fn include(&mut self, operands: &[Token<'a>]) -> Result<()> {
        let include = match Include::parse(operands) {
            Some(include) => include,
            None => {
                let include =
                    Include::parse(&self.macros.expanded(operands)?).ok_or_else(|| {
                        source_error("`#include` needs a name in quotes or in angle brackets")
                    })?;
                let from = self.open.last().and_then(|open| open.path.clone());
                self.out.computed_includes.extend(from.map(|from| (from, include.clone())));
                include
            }
        };
        match self.find(&include) {
            Some(path) => self.read_file(path),
            None => self.include_system(include),
        }
    }

    pub(super) fn read_file(&mut self, path: PathBuf) -> Result<()> {
        let (given, real) = (given_text(&path, self.source), real_path(&path, self.source)?);
        if self.once.contains(&real) {
            return Ok(());
        }
        let (tokens, file) =
            (self.files.read(&real, given)?, self.name_file(&path.to_string_lossy()));
        let (reader, first) =
            *self.first_readers.entry(real).or_insert((self.out.linked.len(), file));
        let is_repeat = reader < self.out.linked.len();
        self.out
            .linked
            .last_mut()
            .filter(|_| is_repeat)
            .into_iter()
            .for_each(|linked| linked.repeated.push(first));
        self.push(tokens, file, Some(path))?;
        self.open.last_mut().into_iter().for_each(|open| open.is_repeat = is_repeat);
        Ok(())
    }

    fn include_system(&mut self, include: Include) -> Result<()> {
        let name = include.name.clone();
        let pass = |reader: &mut Self, name: &str, implied| {
            reader.passed_header = true;
            reader.emit_directive(
                format!("#include <{name}>"),
                Role::Header { name: name.into(), implied },
            );
        };
        match headers::origin(&name, self.target) {
            // The machine that made a bundle had the header, and left it out.
            Origin::Missing if self.source.bundle.is_empty() => {
                let remedy = include
                    .remedy(self.open.last().and_then(|open| open.path.as_deref()), self.source);
                return Err(source_error(format!("the header \"{name}\" was not found; {remedy}")));
            }
            Origin::Device => pass(self, &name, false),
            _ if self.out.left_out.contains(&name) => {}
            _ => self.out.left_out.push(name.clone()),
        }
        headers::brought_by(&name, self.target).for_each(|brought| pass(self, brought, true));
        match &*name {
            "assert.h" | "cassert" if self.macros.defined.contains_key("NDEBUG") => {
                self.emit_directive(NO_ASSERT.into(), Role::Always)
            }
            "cuda.h" => self.define_privately("CUDA_VERSION CUDART_VERSION\n__cuda_cuda_h__")?,
            "stdio.h" | "cstdio" | "iostream" | "fstream" | "string" => {
                self.define_privately(headers::STDIO_MACROS)?
            }
            "sys/param.h" => self.define_privately(headers::PARAM_MACROS)?,
            "errno.h" | "cerrno" => self.define_privately(headers::ERRNO_MACROS)?,
            _ => {}
        }
        if headers::brings_limits(&name) && self.once.insert(PathBuf::new()) {
            self.push(self.files.tokens(headers::LIMITS), FIRST_USER_FILE - 1, None)?;
        }
        Ok(())
    }
}
