//! Small changes to kept code, where NVRTC and g++ would not read it as nvcc does.

use super::declarations::{Kind, Space};
use super::edits::Edits;
use super::program::{Program, Side};
use crate::source::preprocess::expanded::FIRST_USER_FILE;
use crate::source::preprocess::lexer::Kind as TokenKind;

pub(super) fn adapt(program: &Program<'_, '_>, kept: &[bool], edits: &mut Edits) {
    let syntax = &program.syntax;
    (0..kept.len())
        .filter(|&index| kept[index])
        .for_each(|index| make_constant(program, index, edits));
    let has_own_pow = program.named("pow").any(|index| !program.is_ours(index));
    for (at, token) in syntax.tokens.iter().enumerate() {
        match token.text {
            _ if !edits.kept[at] || token.file < FIRST_USER_FILE => {}
            // C++17 removed this keyword, but nvcc still accepts it.
            "register" => edits.kept[at] = false,
            // g++ refuses `struct ::a::B {`.
            "::" if matches!(syntax.before(at), "struct" | "class")
                && syntax.before(at - 1).ends_with('>') =>
            {
                edits.kept[at] = false
            }
            // nvcc lets a `constexpr` function throw on a path that no kernel takes. Trap there instead.
            "throw"
                if matches!(syntax.before(at), ")" | "{" | ";" | "}" | "else")
                    && syntax.text(at + 1) != "(" =>
            {
                edits.set(
                    at..syntax.find(at..syntax.tokens.len(), &[";", "}"]).unwrap_or(at),
                    false,
                );
                edits.insert(at, "__trap()");
            }
            // The standard library computes `pow(float, int)` as a `double`, and CUDA's own as a `float`.
            "pow"
                if !has_own_pow && syntax.text(at + 1) == "(" && is_global_or_std(program, at) =>
            {
                if let [_, exponent] = &syntax.split(syntax.inside(at + 1))[..] {
                    edits.insert(exponent.start, "::devsession_exponent(");
                    edits.insert(exponent.end, ")");
                }
            }
            // NVRTC takes each byte of a wide literal for a character.
            text if token.kind == TokenKind::Literal
                && !text.is_ascii()
                && ["L'", "L\"", "u'", "u\"", "U'", "U\"", "u8\""]
                    .iter()
                    .any(|start| text.starts_with(start)) =>
            {
                let escape = |c: char| {
                    if c.is_ascii() { c.into() } else { format!("\\U{:08x}", u32::from(c)) }
                };
                edits.kept[at] = false;
                edits.insert(at, &text.chars().map(escape).collect::<String>());
            }
            _ => {}
        }
    }
}

fn is_global_or_std(program: &Program<'_, '_>, at: usize) -> bool {
    let syntax = &program.syntax;
    match syntax.before(at) {
        "::" => {
            !syntax.is_name(at.wrapping_sub(2))
                || syntax.before(at - 1) == "std" && syntax.text(at.wrapping_sub(4)) != "cuda"
        }
        before => !matches!(before, "." | "->"),
    }
}

/// nvcc lets a kernel read any `const` number whose value is known, and NVRTC only a `constexpr` one.
fn make_constant(program: &Program<'_, '_>, index: usize, edits: &mut Edits) {
    let (declaration, syntax) = (&program.declarations[index], &program.syntax);
    let is_constant = declaration.kind == Kind::Variable
        && declaration.space == Space::Unstated
        && declaration.scope.class.is_none()
        && declaration.head.qualifiers.is_empty()
        && program.sides[index] != Side::Host
        && ["constexpr", "extern", "volatile", "*", "&"]
            .iter()
            .all(|word| !declaration.has(syntax, word));
    if is_constant
        && syntax.find(declaration.head.end..declaration.tokens.end, &["=", "{", "("]).is_some()
    {
        edits.insert(syntax.after_attributes(declaration.start), "constexpr");
    }
}
