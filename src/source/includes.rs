//! Finds the user's own headers, so that a changed one is compiled again.
//!
//! Conditions are not evaluated, so it may find more than the compiler reads. It holds one file's
//! text at a time, and counts a file's headers before it reads any of them.

use super::text;
use crate::Result;
use crate::types::limits::{INCLUDES, SOURCE_BYTES};
use sha2::{Digest, Sha256};
use std::collections::{HashSet, VecDeque};
use std::path::{Path, PathBuf};

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Header {
    /// As written in the directive.
    pub name: String,
    pub path: PathBuf,
    pub has_byte_order_mark: bool,
    digest: [u8; 32],
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Includes {
    pub headers: Vec<Header>,
    /// Whether a macro names a header, so that the list may be incomplete.
    pub computed: bool,
}

impl Includes {
    /// Also holds each header to the limits on source.
    pub fn find(source: &str, folders: &[PathBuf]) -> Result<Self> {
        let (mut found, mut seen, mut unread) = (Self::default(), HashSet::new(), VecDeque::new());
        let (mut code, mut beside) = (source.to_owned(), None::<PathBuf>);
        loop {
            for name in directives(&code) {
                let Some(name) = name else {
                    found.computed = true;
                    continue;
                };
                // An absolute name replaces the folder that it is joined to.
                let root = Path::new(&name).is_absolute().then(PathBuf::new);
                let mut paths =
                    beside.iter().chain(folders).chain(&root).map(|folder| folder.join(&name));
                let Some(path) = paths.find(|path| path.exists() && !path.is_dir()) else {
                    continue;
                };
                if seen.insert((name.clone(), path.canonicalize().ok())) {
                    INCLUDES.check(seen.len())?;
                    unread.push_back((name, path));
                }
            }
            let Some((name, path)) = unread.pop_front() else { return Ok(found) };
            let contents = text::read(&path, &SOURCE_BYTES)?;
            (code, beside) = (text::decode(&contents), path.parent().map(Path::to_path_buf));
            text::check_nesting(&code)?;
            let has_byte_order_mark = contents.starts_with("\u{feff}".as_bytes());
            let digest = Sha256::digest(&contents).into();
            found.headers.push(Header { name, path, has_byte_order_mark, digest });
        }
    }
}

/// The name in each `#include`, or `None` where it is not a literal.
pub(crate) fn directives(source: &str) -> Vec<Option<String>> {
    let code = text::without_comments(source.trim_start_matches('\u{feff}'), true);
    let operands = code.split(['\n', '\r']).filter_map(|line| {
        Some(
            line.trim_start().strip_prefix('#')?.trim_start().strip_prefix("include")?.trim_start(),
        )
    });
    operands
        .map(|operand| Some(operand.strip_prefix(['"', '<'])?.split_once(['"', '>'])?.0.into()))
        .collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn directives_are_found_however_they_are_spaced() {
        let source =
            "#include \"a.h\"\n  # include<b/c.h> // d\n// #include \"e.h\"\n#include NAME";
        assert_eq!(super::directives(source), [Some("a.h".into()), Some("b/c.h".into()), None]);
    }
}
