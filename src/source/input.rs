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
        })
    }

    pub fn from_file(path: &Path, options: &CompileOptions) -> Result<Self> {
        let mut source =
            Self::from_text(&text::decode(&text::read(path, &SOURCE_BYTES)?), options)?;
        source.name = text::quotable(&path.to_string_lossy());
        source.path = Some(absolute(path)?);
        Ok(source)
    }
}

fn absolute(path: &Path) -> Result<PathBuf> {
    if path.as_os_str().as_encoded_bytes().contains(&0) {
        return Err(Error::file(path, "the path holds a NUL"));
    }
    std::path::absolute(path).map_err(|error| Error::file(path, error))
}
