//! A source file or text, with what its caller said about compiling it.

use super::options::CompileOptions;
use super::text;
use crate::types::limits::SOURCE_BYTES;
use crate::{Error, Result};
use std::path::{Path, PathBuf};

/// What errors call source that came as text.
pub(crate) const TEXT_NAME: &str = "source.cu";

pub(crate) struct Source {
    pub name: String,
    /// The file's absolute path, or `None` for source that came as text.
    pub path: Option<PathBuf>,
    pub text: String,
    /// Validated, with absolute folders, and with raw flags such as `-D` turned into their own options.
    pub options: CompileOptions,
    /// Whether the session is in a checking mode.
    pub checking: bool,
    /// The folder of the disk cache.
    pub cache: Option<PathBuf>,
    /// Unless it is empty, all of the user's files, and none is looked for on disk.
    pub bundle: &'static [Bundled],
    /// Whether the compiler is to describe whole types, for typed kernels.
    pub describes: bool,
}

/// A source file or a header that is embedded in the program.
pub struct Bundled {
    /// What errors call it.
    pub name: &'static str,
    /// Its contents.
    pub text: &'static str,
    /// Each header that it names, whether in quotes, and the index of that file.
    pub includes: &'static [(&'static str, bool, usize)],
    /// Whether it is from `CompileOptions::link`.
    pub is_linked: bool,
}

impl Source {
    pub fn from_text(text: &str, options: &CompileOptions) -> Result<Self> {
        let mut options = options.clone().validated()?;
        for path in options.include_dirs.iter_mut().chain(&mut options.linked) {
            *path = absolute(path)?;
        }
        Ok(Self {
            name: TEXT_NAME.into(),
            path: None,
            text: text::tidy(text)?,
            options,
            checking: false,
            cache: None,
            bundle: &[],
            describes: false,
        })
    }

    pub fn from_file(path: &Path, options: &CompileOptions) -> Result<Self> {
        let mut source =
            Self::from_text(&text::decode(&text::read(path, &SOURCE_BYTES)?), options)?;
        source.name = text::quotable(&path.to_string_lossy());
        source.path = Some(absolute(path)?);
        Ok(source)
    }

    /// The first file is the source.
    pub fn from_bundle(bundle: &'static [Bundled], options: &CompileOptions) -> Result<Self> {
        let first = bundle.first().ok_or_else(|| Error::invalid("source", "it has no file"))?;
        let mut source = Self::from_text(first.text, options)?;
        let linked = bundle.iter().filter(|file| file.is_linked);
        source.options.linked = linked.map(|file| file.name.into()).collect();
        Ok(Self { name: first.name.into(), path: Some(first.name.into()), bundle, ..source })
    }

    pub(super) fn bundled(&self, path: &Path) -> Option<&Bundled> {
        self.bundle.iter().find(|file| path.as_os_str() == file.name)
    }
}

fn absolute(path: &Path) -> Result<PathBuf> {
    if path.as_os_str().as_encoded_bytes().contains(&0) {
        return Err(Error::file(path, "the path holds a NUL"));
    }
    std::path::absolute(path).map_err(|error| Error::file(path, error))
}
