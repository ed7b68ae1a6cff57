//! Tells whether a kernel may keep a pointer where no type shows it, or take one from there.
//!
//! It goes by the tokens alone, so it says yes to any cast that it can't tell to be harmless.

use super::declarations::Kind;
use super::program::Program;
use super::selection::Selection;
use crate::source::preprocess::expanded::FIRST_USER_FILE;
use crate::types::flow::Habits;
use std::collections::{HashMap, HashSet};

/// Words by which one type's bytes can be read as another's.
const REINTERPRETING: [&str; 8] = [
    "reinterpret_cast",
    "union",
    "memcpy",
    "__builtin_memcpy",
    "bit_cast",
    "__builtin_bit_cast",
    "asm",
    "__asm__",
];
/// A cast to a type that has only these words can't keep an address.
const NARROW: [&str; 15] = [
    "bool", "char", "short", "int", "signed", "unsigned", "float", "double", "void", "const",
    "int32_t", "uint32_t", "uint8_t", "half", "__half",
];
const INDICES: [&str; 4] = ["threadIdx", "blockIdx", "blockDim", "gridDim"];

/// Each kernel's habits, by its declaration's index. All code that is in no kernel counts for each.
pub(super) fn of_kernels(
    program: &Program<'_, '_>,
    selection: &Selection<'_, '_, '_>,
) -> HashMap<usize, Habits> {
    let Program { syntax, declarations, .. } = program;
    let is_alias = |name: &str| {
        !program.classes.contains(name)
            && program.named(name).any(|index| declarations[index].kind == Kind::Type)
    };
    let users = |at: usize| {
        (selection.edits.kept[at] && syntax.tokens[at].file >= FIRST_USER_FILE)
            .then(|| syntax.text(at))
    };
    let mut rest: Vec<_> = (0..syntax.tokens.len()).map(users).collect();
    let kernels = (0..declarations.len()).filter(|&index| program.is_kernel(index));
    let own = |index: usize| {
        let tokens = rest[declarations[index].tokens.clone()].iter_mut().filter_map(Option::take);
        (index, habits(&tokens.collect::<Vec<_>>(), is_alias))
    };
    let kernels: Vec<_> = kernels.map(own).collect();
    let shared = habits(&rest.into_iter().flatten().collect::<Vec<_>>(), is_alias);
    let with_shared = |(index, own): (usize, Habits)| {
        (
            index,
            Habits {
                makes_pointers: own.makes_pointers | shared.makes_pointers,
                hides_pointers: own.hides_pointers | shared.hides_pointers,
                polls: own.polls | shared.polls,
            },
        )
    };
    kernels.into_iter().map(with_shared).collect()
}

fn is_word(text: &str) -> bool {
    text.starts_with(|c: char| c.is_alphabetic() || c == '_')
}

/// Whether the word is, or ends, the name of one of the language's or the toolkit's numeric types.
fn is_numeric(word: &str) -> bool {
    let scalar = word.trim_end_matches(['2', '3', '4']);
    NARROW.contains(&scalar) && !matches!(word, "void" | "const")
        || matches!(scalar, "long" | "uint" | "uchar" | "ulonglong" | "longlong")
        || word.ends_with("_t") && (word == "size_t" || word.contains("int"))
}

/// The names that are declared as numbers behind so many stars, and in no other way.
fn numbers<'a>(tokens: &[&'a str]) -> HashSet<(&'a str, usize)> {
    let mut declared = HashMap::<_, HashSet<_>>::new();
    let plain: Vec<_> =
        tokens.iter().filter(|word| !matches!(**word, "const" | "__restrict__")).collect();
    for (at, &&name) in plain.iter().enumerate().filter(|(_, word)| is_word(word)) {
        let stars = plain[..at].iter().rev().take_while(|word| ***word == "*").count();
        let Some(&&before) = plain.get(at.wrapping_sub(stars + 1)) else { continue };
        let is_product = declared.contains_key(before) || matches!(before, "x" | "y" | "z");
        if is_numeric(before)
            || is_word(before) && !is_product && !matches!(before, "return" | "else")
        {
            declared.entry(name).or_default().insert(is_numeric(before).then_some(stars));
        }
    }
    let sole = |(name, ways): (_, HashSet<_>)| {
        Some((name, ways.iter().next().copied().filter(|_| ways.len() == 1)??))
    };
    declared.into_iter().filter_map(sole).collect()
}

/// `is_alias` tells the names that stand for another type.
fn habits(tokens: &[&str], is_alias: impl Fn(&str) -> bool) -> Habits {
    let (text, numbers) =
        (|at: usize| tokens.get(at).copied().unwrap_or_default(), numbers(tokens));
    let is_number = |at: usize| {
        INDICES.contains(&text(at))
            || numbers.contains(&(text(at), usize::from(text(at + 1) == "[")))
                && text(at + 1) != "("
    };
    // Whether the operand of a cast, which starts here, may be an address.
    let may_be_address = |at| match text(at) {
        "(" => {
            let mut depth = 0;
            let is_inside = |&at: &usize| {
                depth += i32::from(text(at) == "(") - i32::from(text(at) == ")");
                depth > 0
            };
            (at..tokens.len()).take_while(is_inside).any(|at| {
                text(at) == "&" || is_word(text(at)) && text(at - 1) != "." && !is_number(at)
            })
        }
        first => is_word(first) && !is_number(at) || matches!(first, "&" | "*"),
    };
    // Whether the name is declared as a pointer to pointers.
    let is_table = |at| tokens.windows(3).any(|three| three == ["*", "*", text(at)]);
    let is_wide = |word: &str| {
        !NARROW.contains(&word) && (word == "long" || word.ends_with("_t") || is_alias(word))
    };
    // Whether the token starts a way to make a pointer, and one to hide it.
    let effects = |at: usize| {
        if text(at) != "(" {
            return [REINTERPRETING.contains(&text(at)); 2];
        }
        let before = text(at.wrapping_sub(1));
        if is_word(before) && !matches!(before, "return" | "else") {
            return [is_alias(before), is_wide(before) && may_be_address(at)];
        }
        let in_type =
            |word: &&&str| is_word(word) || matches!(**word, "*" | "&" | "::" | "<" | ">");
        let inside = &tokens[at + 1..][..tokens[at + 1..].iter().take_while(in_type).count()];
        let after = at + inside.len() + 2;
        let mut words =
            inside.iter().rev().copied().filter(|word| !matches!(*word, "const" | "volatile"));
        let has_operand = is_word(text(after))
            || matches!(text(after), "(" | "&" | "*" | "~" | "++" | "--" | "::");
        match words.next().filter(|_| text(after - 1) == ")" && has_operand) {
            // Through a pointer to numbers, only a pointer's own bytes can be read or written.
            Some("*") => [
                true,
                !words.next().is_some_and(is_numeric)
                    || text(after) == "&" && text(after + 2) != "["
                    || is_table(after + usize::from(matches!(text(after), "(" | "&"))),
            ],
            Some("&") => [true; 2],
            Some(last) if is_numeric(last) => {
                [false, (is_wide(last) || inside.contains(&"long")) && may_be_address(after)]
            }
            Some(last)
                if is_alias(last)
                    || is_wide(last)
                    || inside.len() == 1 && is_word(text(after)) && !NARROW.contains(&last) =>
            {
                [true, may_be_address(after)]
            }
            _ => [false; 2],
        }
    };
    let [makes_pointers, hides_pointers] =
        [0, 1].map(|way| (0..tokens.len()).any(|at| effects(at)[way]));
    Habits { makes_pointers, hides_pointers, polls: tokens.contains(&"volatile") }
}

#[cfg(test)]
mod tests {
    use crate::source::lexer::lex;

    #[test]
    fn a_cast_counts_unless_it_cannot_make_or_hide_a_pointer() {
        let cases = [
            ("*(int*)table[0] = 1;", [true, false]),
            ("void f(char* o) { *(uint4*)(o + 16) = *(const uint4*)&o[0]; }", [true, false]),
            ("t[0] = *(long*)&row;", [true, true]),
            ("void f(int** rows) { t[0] = *(long*)rows; }", [true, true]),
            ("*(int*)~flipped = 1;", [true, false]),
            ("*(int**)t = row;", [true, true]),
            ("t[0] = (unsigned long long)row;", [false, true]),
            ("return (uintptr_t)&row[1];", [false, true]),
            ("t[0] = Word(row);", [true, true]),
            ("t[0] = (T)row;", [true, true]),
            ("t[0] = size_t(row);", [false, true]),
            ("p = (Node* const)blob;", [true, true]),
            ("q = reinterpret_cast<int*>(p);", [true, true]),
            ("void f(int* row) { t[0] = (long int)(row + 1); }", [false, true]),
            ("{ int a; } { Node* a; t[0] = (long)a; }", [false, true]),
            ("void f(int** rows) { t[0] = (long)rows[0]; }", [false, true]),
            ("(int*&)t[0] = row;", [true, true]),
            ("size_t i = (size_t)blockIdx.x * 4;", [false, false]),
            (
                "void f(const float* in, int i) { sum += (long)(in[i] > 0) + (size_t)i; }",
                [false, false],
            ),
            ("if (a) b[i] = (float)c[i];", [false, false]),
            ("x = (a) * b + (a * b) * c;", [false, false]),
            ("void f(int*, long n);", [false, false]),
            ("y = (unsigned int)x + (size_t)4;", [false, false]),
        ];
        for (code, expected) in cases {
            let tokens: Vec<_> = lex(code).into_iter().map(|token| token.text).collect();
            let habits = super::habits(&tokens, |name| name == "Word");
            assert_eq!([habits.makes_pointers, habits.hides_pointers], expected, "{code}");
        }
    }
}
