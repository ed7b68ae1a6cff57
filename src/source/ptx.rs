//! Reads the declarations of PTX text: kernels, the sizes of their parameters, and variables.
//! Whether the rest is valid is for the driver to say.

use super::image::{Image, KernelDecl, VariableDecl};
use super::names;
use super::text::without_comments;
use crate::types::shape::{Kind, Type};
use crate::{Error, Result};
use std::collections::HashSet;

pub(crate) fn parse(text: &str) -> Result<Image> {
    let code = without_comments(text, false);
    let mut tokens = tokens(&code);
    let (mut kernels, mut variables) = (vec![], vec![]);
    let mut unlisted = HashSet::new();
    let (mut depth, mut external) = (0usize, false);
    while let Some(token) = tokens.next() {
        match token {
            "{" | "(" => depth += 1,
            "}" | ")" => depth = depth.saturating_sub(1),
            _ if depth > 0 => {}
            ".entry" => {
                let symbol =
                    tokens.next().ok_or_else(|| Error::bad_image("`.entry` has no name"))?;
                let mut rest = tokens.clone();
                let list: Vec<_> = match rest.next() {
                    Some("(") => {
                        rest.take_while(|&token| token != ")" && token != ".entry").collect()
                    }
                    _ => vec![],
                };
                let params = list.split(|&token| token == ",").filter(|words| !words.is_empty());
                let unreadable =
                    || Error::bad_image(format!("can't read the parameters of `{symbol}`"));
                let params = params.map(parameter).collect::<Option<_>>().ok_or_else(unreadable)?;
                if !external {
                    kernels.push(KernelDecl::new(symbol, Some(params)));
                }
            }
            ".global" | ".const" if !external => {
                let name = tokens.find(|word| {
                    !word.starts_with(|c: char| ".()".contains(c) || c.is_ascii_digit())
                });
                match name.map(|name| (name, VariableDecl::untyped(name, token == ".const"))) {
                    Some((_, Some(variable))) => variables.push(variable),
                    Some((name, None))
                        if token == ".global" && !names::is_compiler_constant(name) =>
                    {
                        unlisted.insert(name);
                    }
                    _ => {}
                }
            }
            _ => {}
        }
        external = token == ".extern";
    }
    // A kernel may be declared before it is defined.
    kernels.sort_by(|one, other| one.symbol.cmp(&other.symbol));
    kernels.dedup_by(|one, other| one.symbol == other.symbol);
    // The toolkit's headers define many constants that nothing refers to.
    let mentions = self::tokens(&code).filter(|token| unlisted.contains(token));
    let has_hidden_variables = !unlisted.is_empty() && mentions.count() > unlisted.len();
    Ok(Image {
        has_hidden_variables,
        ..Image::new([text.as_bytes(), b"\0"].concat(), kernels, variables)
    })
}

/// Words, and each punctuation mark by itself. A dot starts a new word.
fn tokens(code: &str) -> impl Iterator<Item = &str> + Clone {
    let in_word = |c: char| c.is_ascii_alphanumeric() || "_$%".contains(c);
    let mut rest = code;
    std::iter::from_fn(move || {
        rest = rest.trim_start();
        let first = rest.chars().next()?;
        let len = match first == '.' || in_word(first) {
            true => rest[1..].find(|c| !in_word(c)).map_or(rest.len(), |end| end + 1),
            false => first.len_utf8(),
        };
        let token;
        (token, rest) = rest.split_at(len);
        Some(token)
    })
}

/// Reads a declaration such as `.param .align 8 .b8 name[16]`.
fn parameter(words: &[&str]) -> Option<Type> {
    let bits = words.iter().find_map(|word| match *word {
        ".f16x2" => Some(32),
        ".texref" | ".surfref" | ".samplerref" => Some(64),
        _ => word.strip_prefix('.')?.strip_prefix(['b', 'f', 's', 'u'])?.parse::<usize>().ok(),
    })?;
    let count = match words.iter().position(|&word| word == "[") {
        Some(bracket) => words.get(bracket + 1)?.parse::<u32>().ok()?,
        None => 1,
    };
    Some(Type::new(
        Kind::Unknown,
        (bits / 8).checked_mul(count as usize).filter(|&size| size >> 32 == 0)?,
    ))
}

#[cfg(test)]
mod tests {
    #[test]
    fn declarations_are_read_and_bodies_are_not() {
        let image = super::parse(
            ".version 8.0 // .entry no()\n.file 1 \"a{.cu\"\n.extern .global .u32 theirs;\n\
             .global .align 4 .b8 _ZN2ns1vE[16] = {1, 2};\n.const .u32 c = 3;\n\
             .visible .entry _Z1u1SPi(.param .align 8 .b8 s[16], .param .u64 .ptr.global.align 4 p)\n\
             { .param .b32 inner; ld.global.u32 %r1, [p]; }\n.entry bare { ret; }",
        )
        .unwrap();
        let kernels: Vec<(_, Vec<_>)> = (image.kernels.iter())
            .map(|kernel| {
                (&*kernel.name, kernel.params.iter().flatten().map(|p| p.shape().size).collect())
            })
            .collect();
        assert_eq!(kernels, [("u", vec![16, 8]), ("bare", vec![])]);
        let variables: Vec<_> =
            image.variables.iter().map(|v| (&*v.name, v.constant_space)).collect();
        assert_eq!(variables, [("ns::v", false), ("c", true)]);
    }

    #[test]
    fn an_unlisted_variable_is_hidden_only_if_a_kernel_may_write_it() {
        let hidden = |name: &str, body: &str| {
            let text =
                format!(".version 8.0 .global .u32 {name}; .entry k() {{ {body} {name};\n}}");
            super::parse(&text).unwrap().has_hidden_variables
        };
        assert!(hidden("_ZZ3getvE1v", "mov.u64 %rd1,") && hidden("__v", "mov.u64 %rd1,"));
        assert!(!hidden("$str", "mov.u64 %rd1,") && !hidden("listed", "mov.u64 %rd1,"));
        assert!(!hidden("_ZN4cuda3__420memory_order_relaxedE", "//"));
    }
}
