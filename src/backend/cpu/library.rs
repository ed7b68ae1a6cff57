//! A compiled module in the process: where its symbols are, and which line its code comes from.

use super::object_file::{self, Layout};
use crate::{Error, Result};
use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use tempfile::NamedTempFile;

/// Most symbols are hidden, so they are found by their distance from one of these, which are not. The second
/// is thread-local.
const ANCHORS: [&str; 2] = ["devsession_anchor", "devsession_thread_anchor"];
/// The folder that the debug information gives our own headers.
pub(super) const OUR_FOLDER: &str = "/<devsession>";

pub(super) struct Library {
    loaded: libloading::Library,
    code: Vec<u8>,
    pub layout: Layout,
    pub base: usize,
}

/// A file of its own each time, since loading one path twice would share its variables.
fn as_file(code: &[u8]) -> std::io::Result<NamedTempFile> {
    static FILES: AtomicU64 = AtomicU64::new(0);
    let prefix = format!("devsession-{}-", FILES.fetch_add(1, Ordering::Relaxed));
    let mut file = tempfile::Builder::new().prefix(&prefix).suffix(".so").tempfile()?;
    file.write_all(code).map(|()| file)
}

impl Library {
    pub fn load(code: &[u8]) -> Result<Self> {
        let file = as_file(code).map_err(|error| Error::file(std::env::temp_dir(), error))?;
        // SAFETY: `compile` refused code that would run on loading.
        let loaded = unsafe { libloading::Library::new(file.path()) }.map_err(|error| {
            let cause =
                std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
            Error::bad_image(format!("{cause}; TMPDIR must name a folder that allows running code"))
        })?;
        let library =
            Self { loaded, code: code.into(), layout: object_file::layout(code)?, base: 0 };
        let base = library.base_by(ANCHORS[0]).ok_or_else(|| left_out(ANCHORS[0]))?;
        Ok(Self { base, ..library })
    }

    fn base_by(&self, anchor: &str) -> Option<usize> {
        Some(self.exported(anchor)? - self.layout.offsets.get(anchor)?)
    }

    pub fn exported(&self, symbol: &str) -> Option<usize> {
        // SAFETY: only its address is taken.
        unsafe { self.loaded.get::<*const u8>(symbol) }.ok().map(|address| *address as usize)
    }

    /// The start of the calling thread's thread-local data.
    pub fn thread_base(&self) -> Result<usize> {
        self.base_by(ANCHORS[1]).ok_or_else(|| left_out(ANCHORS[1]))
    }

    /// The address of the first of these symbols that it has.
    pub fn find(&self, symbols: &[String]) -> Result<usize> {
        let offset = symbols.iter().find_map(|symbol| self.layout.offsets.get(symbol));
        offset.map(|offset| self.base + offset).ok_or_else(|| left_out(&symbols[0]))
    }

    /// Such as ` at kernel.cu:12`: the innermost line of the user's that an instruction comes from. It is
    /// empty if there is none, or if the `addr2line` that comes with the compiler's linker can't be run.
    pub fn at_line(&self, code: usize) -> String {
        let lines = || {
            let (offset, file) = (code.checked_sub(self.base)?, as_file(&self.code).ok()?);
            let mut command = Command::new("addr2line");
            command.args(["-i", &format!("{offset:#x}"), "-e"]).arg(file.path());
            let child =
                command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
            let mut child = child.ok()?;
            (std::io::read_to_string(child.stdout.take()?).ok(), child.wait()).0
        };
        let lines = lines().unwrap_or_default();
        let places = lines.lines().map(|line| line.split(" (discriminator").next().unwrap_or(line));
        let mut users = places.filter(|place| {
            !place.contains(OUR_FOLDER)
                && !place.contains("devsession/library.h")
                && !place.starts_with('?')
        });
        users
            .next()
            .map_or(String::new(), |place| format!(" at {}", place.trim_start_matches("./")))
    }
}

fn left_out(symbol: &str) -> Error {
    Error::bad_image(format!("the compiler left out `{symbol}`"))
}
