//! Splits C++ text into preprocessing tokens. It accepts any text: what is wrong is found later.

/// Longest first.
const MARKS: [&str; 28] = [
    "<<<", ">>>", "<<=", ">>=", "...", "->*", "<=>", "::", "->", "++", "--", "<<", ">>", "<=",
    ">=", "==", "!=", "&&", "||", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "##",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// An identifier or a keyword.
    Word,
    Number,
    /// A string or a character.
    Literal,
    Mark,
    /// A character that C++ has no use for, such as a no-break space.
    Stray,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Token<'a> {
    pub text: &'a str,
    pub kind: Kind,
    /// An index into `Expanded::files`.
    pub file: u32,
    pub line: u32,
    pub column: u32,
    pub starts_line: bool,
    /// Whether space or a comment comes before it.
    pub spaced: bool,
    /// Whether the token names a macro inside that macro's own expansion, and so is never expanded.
    pub frozen: bool,
}

impl Token<'_> {
    pub fn is_word(&self) -> bool {
        self.kind == Kind::Word
    }
}

/// The tokens as they were written, with one space for any gap.
pub(crate) fn spell(tokens: &[Token<'_>]) -> String {
    let mut text = String::new();
    for token in tokens {
        if token.spaced && !text.is_empty() {
            text.push(' ');
        }
        text.push_str(token.text);
    }
    text
}

/// Joins the lines that end in a backslash. The removed breaks follow the joined line, so that
/// later lines keep their numbers.
pub(super) fn splice(text: &str) -> String {
    let (mut joined, mut owed) = (String::with_capacity(text.len()), 0);
    for line in text.split('\n') {
        owed += 1;
        // In Shift-JIS and its kin, a character's second byte may be that of a backslash.
        let is_backslash = |start: &&str| {
            !start.contains(char::REPLACEMENT_CHARACTER)
                || start.ends_with(|last: char| last.is_ascii())
        };
        match line.trim_end_matches([' ', '\t']).strip_suffix('\\').filter(is_backslash) {
            Some(start) => joined.push_str(start),
            None => {
                joined.push_str(line);
                joined.extend(std::iter::repeat_n('\n', std::mem::take(&mut owed)));
            }
        }
    }
    joined
}

pub(crate) fn lex(text: &str) -> Vec<Token<'_>> {
    let mut tokens = vec![];
    let (mut at, mut line, mut line_start) = (0, 1, 0);
    let (mut starts_line, mut spaced) = (true, false);
    while at < text.len() {
        let rest = &text[at..];
        let (kind, len) = scan(rest);
        if let Some(kind) = kind {
            let (text, column) = (&rest[..len], (at - line_start) as u32);
            tokens.push(Token {
                text,
                kind,
                file: 0,
                line,
                column,
                starts_line,
                spaced,
                frozen: false,
            });
            starts_line = false;
        }
        spaced = kind.is_none();
        starts_line |= rest.starts_with('\n');
        if matches!(kind, None | Some(Kind::Literal)) {
            for (offset, _) in rest[..len].match_indices('\n') {
                line += 1;
                line_start = at + offset + 1;
            }
        }
        at += len;
    }
    tokens
}

/// PTX with a space in place of each comment and each string.
pub(super) fn without_comments(mut ptx: &str) -> String {
    let mut code = String::with_capacity(ptx.len());
    while let Some(start) = ptx.find(['/', '"']) {
        let (kind, len) = scan(&ptx[start..]);
        code.extend([
            &ptx[..start],
            if kind == Some(Kind::Mark) { &ptx[start..][..len] } else { " " },
        ]);
        ptx = &ptx[start + len..];
    }
    code + ptx
}

/// The kind and the length of what `text` starts with. Space and comments have no kind.
fn scan(text: &str) -> (Option<Kind>, usize) {
    match text.as_bytes() {
        [b'\n', ..] => (None, 1),
        [b' ' | b'\t' | 0x0b | 0x0c, ..] => (None, 1 + span(&text[1..], |c| c == ' ')),
        [b'/', b'/', ..] => (None, span(text, |c| c != '\n')),
        [b'/', b'*', ..] => (None, text[2..].find("*/").map_or(text.len(), |end| end + 4)),
        [b'"' | b'\'', ..] => (Some(Kind::Literal), quoted(text)),
        [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => (Some(Kind::Number), number(text)),
        _ if text.starts_with(in_word) => {
            let (word, rest) = text.split_at(span(text, in_word));
            let literal = match word {
                "R" | "LR" | "uR" | "UR" | "u8R" => raw_string(rest),
                "L" | "u" | "U" | "u8" if rest.starts_with(['"', '\'']) => Some(quoted(rest)),
                _ => None,
            };
            (Some(literal.map_or(Kind::Word, |_| Kind::Literal)), word.len() + literal.unwrap_or(0))
        }
        [first, ..] if first.is_ascii_graphic() => {
            let long = MARKS.iter().find(|&&mark| text.starts_with(mark));
            (Some(Kind::Mark), long.map_or(1, |mark| mark.len()))
        }
        _ => (Some(Kind::Stray), text.chars().next().map_or(1, char::len_utf8)),
    }
}

fn in_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_' || c == '$'
}

fn span(text: &str, within: impl Fn(char) -> bool) -> usize {
    text.find(|c| !within(c)).unwrap_or(text.len())
}

fn number(text: &str) -> usize {
    let bytes = text.as_bytes();
    let continues = |at: usize| match bytes[at] {
        b'+' | b'-' => b"eEpP".contains(&bytes[at - 1]),
        b'\'' => bytes.get(at + 1).is_some_and(u8::is_ascii_alphanumeric),
        byte => byte.is_ascii_alphanumeric() || b"._".contains(&byte),
    };
    (1..bytes.len()).find(|&at| !continues(at)).unwrap_or(bytes.len())
}

/// With the suffix of a user-defined literal.
fn quoted(text: &str) -> usize {
    let (literal, rest) = text.split_at(literal_len(text));
    literal.len() + if rest.starts_with('_') { span(rest, in_word) } else { 0 }
}

/// The length of the literal that `text` starts with. An unclosed one ends with its line.
fn literal_len(text: &str) -> usize {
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

fn raw_string(text: &str) -> Option<usize> {
    let open = text.strip_prefix('"')?.bytes().take(17).position(|byte| byte == b'(')? + 1;
    let close = format!("){}\"", &text[1..open]);
    Some(text[open..].find(&close).map_or(text.len(), |end| open + end + close.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn literals_and_comments_hide_what_is_in_them() {
        let text =
            splice("a/*\n*/1'0e+3f R\"x()\")x\" L'\\'' k<<<\\\n1>>> // \" \\\n no\n\"(\"_s é");
        let tokens: Vec<_> = lex(&text).iter().map(|token| (token.text, token.line)).collect();
        let second = ["1'0e+3f", "R\"x()\")x\"", "L'\\''", "k", "<<<", "1", ">>>"];
        let expected =
            [&[("a", 1)], &second.map(|text| (text, 2))[..], &[("\"(\"_s", 5), ("é", 5)]];
        assert_eq!(tokens, expected.concat());
    }
}
