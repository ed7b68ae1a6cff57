//! Finds the user's own headers, so that a changed one is compiled again.
//!
//! Conditions are not evaluated, so it may find more than the compiler reads.

use super::text;
use crate::Result;
use crate::types::limits::{INCLUDES, SOURCE_BYTES};
use std::collections::HashSet;
use std::path::{Path, PathBuf};

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Header {
    /// As written in the directive.
    pub name: String,
    pub path: PathBuf,
    pub contents: Vec<u8>,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Includes {
    pub headers: Vec<Header>,
    /// Whether a macro names a header, so that the list may be incomplete.
    pub computed: bool,
}

impl Includes {
    pub fn find(source: &str, folders: &[PathBuf]) -> Result<Self> {
        let (mut found, mut seen) = (Self::default(), HashSet::new());
        let mut unread = vec![(source.to_owned(), None::<PathBuf>)];
        while let Some((code, beside)) = unread.pop() {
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
                    let contents = text::read(&path, &SOURCE_BYTES)?;
                    unread.push((text::decode(&contents), path.parent().map(Path::to_path_buf)));
                    found.headers.push(Header { name, path, contents });
                }
            }
        }
        Ok(found)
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
