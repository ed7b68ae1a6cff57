//! Reads source text as editors save it.

use crate::types::limits::{Limit, NESTING, SOURCE_BYTES};
use crate::{Error, Result};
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

/// UTF-8 or UTF-16. Other encodings agree with these on everything outside comments and strings.
pub(crate) fn decode(bytes: &[u8]) -> String {
    let unit: fn([u8; 2]) -> u16 = match bytes {
        [0xff, 0xfe, ..] | [1..=255, 0, 1..=255, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=255, 0, 1..=255, ..] => u16::from_be_bytes,
        _ => return String::from_utf8_lossy(bytes).into_owned(),
    };
    String::from_utf16_lossy(
        &bytes.chunks_exact(2).map(|pair| unit([pair[0], pair[1]])).collect::<Vec<_>>(),
    )
}

/// Checks the limits, and gives text that both compilers read alike, with the same line numbers.
pub(crate) fn tidy(text: &str) -> Result<String> {
    SOURCE_BYTES.check(text.len())?;
    let text = text.trim_start_matches('\u{feff}').trim_end_matches(['\0', '\u{1a}']);
    if text.contains('\0') {
        return Err(Error::invalid("source", "it holds a NUL byte, so it is not text"));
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
    for line in without_comments(text).split(['\n', '\r']) {
        let directive = line.trim_start().strip_prefix('#').map_or("", str::trim_start);
        if directive.starts_with("if") {
            conditions.push((depth, 0));
        } else if directive.starts_with("endif") {
            depth = conditions.pop().map_or(depth, |(_, deepest)| depth.max(deepest));
        } else if let (true, Some((start, deepest))) =
            (directive.starts_with("el"), conditions.last_mut())
        {
            *deepest = depth.max(*deepest);
            depth = *start;
        }
        for byte in line.bytes() {
            match byte {
                b'(' | b'[' | b'{' => depth += 1,
                b')' | b']' | b'}' => depth = depth.saturating_sub(1),
                _ => continue,
            }
            NESTING.check(depth)?;
        }
    }
    Ok(())
}

/// The text with a space in place of each comment and each quoted literal.
pub(crate) fn without_comments(text: &str) -> String {
    let (mut code, mut rest) = (String::with_capacity(text.len()), text);
    while let Some(start) = rest.find(['/', '"', '\'']) {
        code.push_str(&rest[..start]);
        rest = &rest[start..];
        let (end, keep) = match rest.as_bytes() {
            [b'/', b'/', ..] => (rest.find('\n').unwrap_or(rest.len()), false),
            [b'/', b'*', ..] => (rest[2..].find("*/").map_or(rest.len(), |end| end + 4), false),
            [b'/', ..] => (1, true),
            // A digit separator, as in 1'000.
            [b'\'', ..] if code.ends_with(|c: char| c.is_ascii_hexdigit()) => (1, true),
            _ => (literal_len(rest), false),
        };
        code.push_str(if keep { &rest[..end] } else { " " });
        rest = &rest[end..];
    }
    code + rest
}

/// The length of the literal that `text` starts with. An unclosed one ends with its line.
pub(super) fn literal_len(text: &str) -> usize {
    let mut characters = text.char_indices();
    let quote = characters.next().map(|(_, quote)| quote);
    while let Some((index, character)) = characters.next() {
        match character {
            '\\' => _ = characters.next(),
            '\n' => return index,
            _ if Some(character) == quote => return index + 1,
            _ => {}
        }
    }
    text.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_and_literals_hide_what_is_in_them() {
        let text = "a/b /* ( */ \"// \\\" (\" '(' 1'000 // (\nc /*";
        assert_eq!(without_comments(text), "a/b       1'000  \nc  ");
    }
}
