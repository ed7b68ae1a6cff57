//! Names the characters that creep into source from web pages and word processors.

use super::macros::source_error;
use crate::Result;
use crate::source::lexer::{Kind, Token};

pub(super) fn check_characters(tokens: &[Token<'_>]) -> Result<()> {
    let stray = tokens.iter().find(|token| token.kind == Kind::Stray);
    let Some(character) = stray.and_then(|token| token.text.chars().next()) else { return Ok(()) };
    let what = match character {
        '\u{a0}' | '\u{202f}' | '\u{2007}' => "a no-break space",
        '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}' => "an invisible character",
        '\u{2018}'..='\u{201f}' => "a typographic quote",
        '\u{2010}'..='\u{2015}' | '\u{2212}' => "a typographic dash",
        char::REPLACEMENT_CHARACTER => "a byte that is not UTF-8, such as Latin-1's no-break space",
        _ if character.is_whitespace() => "an unusual space",
        _ => "a character that C++ does not allow",
    };
    let code = u32::from(character);
    Err(source_error(format!("this line holds {what} (U+{code:04X}); retype it in ASCII")))
}
