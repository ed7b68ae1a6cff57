//! Reads source text as editors save it.

use super::lexer::lex;
use crate::types::limits::{Limit, NESTING, SOURCE_BYTES};
use crate::{Error, Result};
use std::borrow::Cow;
use std::path::Path;

pub(crate) fn read(path: &Path, limit: &Limit) -> Result<Vec<u8>> {
    let failed = |error| Error::file(path, error);
    let metadata = path.metadata().map_err(failed)?;
    if !metadata.is_file() {
        return Err(Error::file(path, "it is not a regular file"));
    }
    limit.check(metadata.len() as usize)?;
    std::fs::read(path).map_err(failed)
}

/// Writes a file, and makes its folder if need be.
pub(crate) fn save(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    let created = path.parent().map_or(Ok(()), std::fs::create_dir_all);
    created.and_then(|()| std::fs::write(path, contents)).map_err(|error| Error::file(path, error))
}

/// UTF-8, or UTF-16 after its byte order mark. Any other byte becomes U+FFFD, which is refused where it matters.
pub(crate) fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// Checks the limits, and gives text that both compilers read alike, with the same line numbers.
pub(crate) fn tidy(text: &str) -> Result<String> {
    SOURCE_BYTES.check(text.len())?;
    let text = text.trim_start_matches('\u{feff}').trim_end_matches(['\0', '\u{1a}']);
    if text.contains('\0') {
        return Err(Error::invalid(
            "source",
            "it holds a NUL byte, so it is not text, or is UTF-16 with no byte order mark; save it as UTF-8",
        ));
    }
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    check_nesting(&text).map(|()| text)
}

/// A file's name as a `#line` directive can hold it.
pub(crate) fn quotable(name: &str) -> String {
    name.replace(|c: char| c.is_control() || "\"\\".contains(c), "_")
}

/// Refuses brackets that are deep enough to hang or crash a compiler.
pub(crate) fn check_nesting(text: &str) -> Result<()> {
    // The branches of an `#if` often open the same bracket, so each starts where the first did. For
    // each open `#if`, this has that depth, and the deepest at which a branch has ended.
    let (mut depth, mut conditions) = (0usize, vec![]);
    let tokens = lex(text);
    for (at, token) in tokens.iter().enumerate() {
        let is_directive = at > 0 && tokens[at - 1].starts_line && tokens[at - 1].text == "#";
        match token.text {
            "if" | "ifdef" | "ifndef" if is_directive => conditions.push((depth, 0)),
            "endif" if is_directive => {
                depth = conditions.pop().map_or(depth, |(_, deepest)| depth.max(deepest))
            }
            "else" | "elif" | "elifdef" | "elifndef" if is_directive => {
                if let Some((start, deepest)) = conditions.last_mut() {
                    (*deepest, depth) = (depth.max(*deepest), *start);
                }
            }
            "(" | "[" | "{" => {
                depth += 1;
                NESTING.check(depth)?;
            }
            ")" | "]" | "}" => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    Ok(())
}
