//! Evaluates the expression of an `#if`, once its macros are expanded.

use super::macros::source_error;
use crate::Result;
use crate::source::lexer::{Kind, Token};
use crate::types::limits::NESTING;

/// The binary operators, from the loosest to the tightest.
const LEVELS: [&[&str]; 10] = [
    &["||", "or"],
    &["&&", "and"],
    &["|"],
    &["^"],
    &["&"],
    &["==", "!="],
    &["<", ">", "<=", ">="],
    &["<<", ">>"],
    &["+", "-"],
    &["*", "/", "%"],
];

#[derive(Clone, Copy)]
struct Value {
    bits: u64,
    unsigned: bool,
}

impl Value {
    fn truth(holds: bool) -> Self {
        Self { bits: holds.into(), unsigned: false }
    }
}

/// Whether a word of a condition is a name, and no part of the language.
pub(super) fn is_name(token: &Token<'_>) -> bool {
    token.is_word() && !matches!(token.text, "true" | "false" | "and" | "or" | "not" | "defined")
}

/// Any name that is left counts as 0, with its arguments if it has some, and so does `defined` of it.
pub(super) fn holds(tokens: &[Token<'_>]) -> Result<bool> {
    let mut parser = Parser { rest: tokens };
    match parser.choice(0)? {
        Some(value) if parser.rest.is_empty() => Ok(value.bits != 0),
        _ => Err(source_error("the condition of this `#if` is malformed")),
    }
}

struct Parser<'t, 'a> {
    rest: &'t [Token<'a>],
}

/// Unwraps a part of an expression, or gives the whole up as malformed.
macro_rules! part {
    ($parsed:expr) => {
        match $parsed {
            Some(value) => value,
            None => return Ok(None),
        }
    };
}

impl Parser<'_, '_> {
    fn eat(&mut self, text: &str) -> Option<()> {
        self.rest.first().filter(|token| token.text == text).map(|_| self.rest = &self.rest[1..])
    }

    fn choice(&mut self, depth: usize) -> Result<Option<Value>> {
        let test = part!(self.binary(0, depth)?);
        if self.eat("?").is_none() {
            return Ok(Some(test));
        }
        let yes = part!(self.choice(depth + 1)?);
        part!(self.eat(":"));
        let no = part!(self.choice(depth + 1)?);
        let bits = if test.bits != 0 { yes.bits } else { no.bits };
        Ok(Some(Value { bits, unsigned: yes.unsigned || no.unsigned }))
    }

    fn binary(&mut self, loosest: usize, depth: usize) -> Result<Option<Value>> {
        let mut left = part!(self.unary(depth)?);
        while let Some(operator) = self.rest.first().map(|token| token.text) {
            let level = LEVELS.iter().position(|level| level.contains(&operator));
            let Some(level) = level.filter(|&level| level >= loosest) else { break };
            self.rest = &self.rest[1..];
            left = apply(operator, left, part!(self.binary(level + 1, depth + 1)?));
        }
        Ok(Some(left))
    }

    fn unary(&mut self, depth: usize) -> Result<Option<Value>> {
        NESTING.check(depth)?;
        let token = part!(self.rest.split_off_first());
        Ok(match (token.text, token.kind) {
            ("(", _) => self.choice(depth + 1)?.filter(|_| self.eat(")").is_some()),
            ("+", _) => self.unary(depth + 1)?,
            ("-", _) => self
                .unary(depth + 1)?
                .map(|value| Value { bits: value.bits.wrapping_neg(), ..value }),
            ("~", _) => self.unary(depth + 1)?.map(|value| Value { bits: !value.bits, ..value }),
            ("!" | "not", _) => self.unary(depth + 1)?.map(|value| Value::truth(value.bits == 0)),
            ("defined", _) => self.unary(depth + 1)?,
            (text, Kind::Number) => integer(text),
            (text, Kind::Literal) => character(text),
            (text, Kind::Word) => {
                let mut open = usize::from(self.eat("(").is_some());
                while open > 0 {
                    let next = part!(self.rest.split_off_first()).text;
                    open = open + usize::from(next == "(") - usize::from(next == ")");
                }
                Some(Value::truth(text == "true"))
            }
            _ => None,
        })
    }
}

fn apply(operator: &str, left: Value, right: Value) -> Value {
    let shifts = matches!(operator, "<<" | ">>");
    let unsigned = left.unsigned || right.unsigned && !shifts;
    let [x, y] = [left, right]
        .map(|value| if unsigned { value.bits as i128 } else { value.bits as i64 as i128 });
    let result = match operator {
        "||" | "or" => return Value::truth(x != 0 || y != 0),
        "&&" | "and" => return Value::truth(x != 0 && y != 0),
        "==" => return Value::truth(x == y),
        "!=" => return Value::truth(x != y),
        "<" => return Value::truth(x < y),
        ">" => return Value::truth(x > y),
        "<=" => return Value::truth(x <= y),
        ">=" => return Value::truth(x >= y),
        "|" => x | y,
        "^" => x ^ y,
        "&" => x & y,
        "<<" => x << y.clamp(0, 64),
        ">>" => x >> y.clamp(0, 64),
        "+" => x + y,
        "-" => x - y,
        "*" => x.wrapping_mul(y),
        // A zero is allowed on the side of `&&` or `||` that does not count.
        "/" => x.checked_div(y).unwrap_or(0),
        _ => x.checked_rem(y).unwrap_or(0),
    };
    Value { bits: result as u64, unsigned }
}

fn integer(text: &str) -> Option<Value> {
    let text = text.replace('\'', "").to_lowercase();
    let digits = text.trim_end_matches(['u', 'l']);
    let (digits, radix) = match digits.as_bytes() {
        [b'0', b'x', ..] => (&digits[2..], 16),
        [b'0', b'b', ..] => (&digits[2..], 2),
        [b'0', ..] => (digits, 8),
        _ => (digits, 10),
    };
    let bits = u64::from_str_radix(digits, radix).ok()?;
    Some(Value { bits, unsigned: text.contains('u') || bits > i64::MAX as u64 })
}

fn character(text: &str) -> Option<Value> {
    let inside = text.split_once('\'')?.1.strip_suffix('\'')?;
    let bits = match inside.as_bytes() {
        [b'\\', b'x', ..] => u64::from_str_radix(&inside[2..], 16).ok()?,
        [b'\\', b'0'..=b'7', ..] => u64::from_str_radix(&inside[1..], 8).ok()?,
        [b'\\', letter] => b"abtnvfr"
            .iter()
            .position(|known| known == letter)
            .map_or((*letter).into(), |index| 7 + index as u64),
        _ => inside.parse::<char>().ok()?.into(),
    };
    let is_plain = text.starts_with('\'') && cfg!(target_arch = "x86_64");
    Some(Value { bits: if is_plain { bits as i8 as u64 } else { bits }, unsigned: false })
}
