//! Kernel source and compiled images: everything about them that needs no compiler and no device.

#![forbid(unsafe_code)]

pub(crate) mod cache;
pub(crate) mod cubin;
pub(crate) mod diagnosis;
pub(crate) mod headers;
pub(crate) mod image;
pub(crate) mod includes;
pub(crate) mod names;
mod options;
pub(crate) mod ptx;
pub(crate) mod survey;
pub(crate) mod text;

pub use options::CompileOptions;

use crate::types::limits::{IMAGE_BYTES, SOURCE_BYTES};
use crate::{Error, Result};
use image::Image;
use includes::Includes;
use std::fmt::Write;
use std::path::{Path, PathBuf};

/// What errors call source that came as text.
pub(crate) const TEXT_NAME: &str = "source.cu";

/// Everything that decides what a compiler makes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Source {
    pub name: String,
    pub text: String,
    /// With absolute folders, the file's own first.
    pub options: CompileOptions,
    pub includes: Includes,
}

impl Source {
    pub fn from_text(text: &str, options: &CompileOptions) -> Result<Self> {
        Self::new(TEXT_NAME.into(), text, None, options)
    }

    pub fn from_file(path: &Path, options: &CompileOptions) -> Result<Self> {
        let text = text::decode(&text::read(path, &SOURCE_BYTES)?);
        let folder = absolute(path)?.parent().map(Path::to_path_buf);
        // The name goes into a `#line` directive.
        let name =
            path.to_string_lossy().replace(|c: char| c.is_control() || "\"\\".contains(c), "_");
        Self::new(name, &text, folder, options)
    }

    fn new(
        name: String,
        text: &str,
        folder: Option<PathBuf>,
        options: &CompileOptions,
    ) -> Result<Self> {
        options.validate()?;
        let text = text::tidy(text)?;
        let folders = options.include_dirs.iter().map(|folder| absolute(folder));
        let include_dirs = folder.map(Ok).into_iter().chain(folders).collect::<Result<Vec<_>>>()?;
        let includes = Includes::find(&text, &include_dirs)?;
        Ok(Self {
            name,
            text,
            options: CompileOptions { include_dirs, ..options.clone() },
            includes,
        })
    }

    /// What the compiler is given. The defines come after the prelude, whose templates a short name
    /// such as `T` would otherwise break.
    pub fn unit(&self, appendix: &str) -> String {
        let mut unit = String::new();
        let (early, late): (Vec<_>, Vec<_>) =
            self.options.defines.iter().partition(|(name, _)| name == "NDEBUG");
        early.iter().for_each(|(name, value)| _ = writeln!(unit, "#define {name} {value}"));
        unit.push_str("#include \"devsession/prelude.h\"\n#line 1 \"<defines>\"\n");
        late.iter()
            .for_each(|(name, value)| _ = writeln!(unit, "#undef {name}\n#define {name} {value}"));
        _ = write!(
            unit,
            "#line 1 \"{}\"\n{}\n\n#line 1 \"<instances>\"\n{appendix}",
            self.name, self.text
        );
        unit
    }
}

/// Reads PTX or a cubin.
pub(crate) fn parse_image(bytes: &[u8]) -> Result<Image> {
    IMAGE_BYTES.check(bytes.len())?;
    if bytes.starts_with(b"\x7fELF") {
        return cubin::parse(bytes);
    }
    let text = text::decode(bytes);
    let text = text.trim_start_matches('\u{feff}').trim_end_matches('\0');
    if text.contains('\0') || !text.contains(".version") {
        return Err(Error::bad_image("it is neither PTX nor a cubin; source goes to `compile`"));
    }
    ptx::parse(text)
}

fn absolute(path: &Path) -> Result<PathBuf> {
    if path.as_os_str().as_encoded_bytes().contains(&0) {
        return Err(Error::file(path, "the path holds a NUL"));
    }
    std::path::absolute(path).map_err(|error| Error::file(path, error))
}
