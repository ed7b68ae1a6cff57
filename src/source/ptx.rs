//! Reads the declarations of PTX text: kernels, their parameters, and variables.
//! Whether the rest is valid is for the driver to say.

use super::image::{Functions, Image, KernelDecl, VariableDecl};
use super::lexer::without_comments;
use super::mangled;
use super::text;
use crate::types::grid::GridSync;
use crate::types::shape::{Kind, Type};
use crate::{Error, Result};
use std::collections::HashSet;
use std::sync::Arc;

pub(super) fn parse_bytes(bytes: &[u8]) -> Result<Image> {
    let text = text::decode(bytes);
    let text = text.trim_end_matches('\0');
    if text.contains('\0') || !text.contains(".version") {
        return Err(Error::bad_image(
            "it is neither PTX nor a cubin nor a fatbin; source goes to `compile`",
        ));
    }
    parse(text)
}

pub(crate) fn parse(text: &str) -> Result<Image> {
    let code = without_comments(text);
    let (mut kernels, mut variables) = (vec![], vec![]);
    let (mut functions, mut function) = (Functions::default(), "");
    // A body is skipped whole, since bodies are most of the text.
    for (declarations, body) in parts(&code) {
        let (mut tokens, mut depth, mut external) = (tokens(declarations), 0usize, false);
        while let Some(token) = tokens.next() {
            match token {
                "(" => depth += 1,
                ")" => depth = depth.saturating_sub(1),
                _ if depth > 0 => {}
                ".entry" => {
                    function =
                        tokens.next().ok_or_else(|| Error::bad_image("`.entry` has no name"))?;
                    functions.parameters.insert(function.into(), parameter_names(tokens.clone()));
                    let params = parameters(tokens.clone());
                    let params = params.ok_or_else(|| {
                        Error::bad_image(format!("can't read the parameters of `{function}`"))
                    })?;
                    kernels.extend((!external).then(|| {
                        KernelDecl::new(function, Some(mangled::params(function, params)))
                    }));
                }
                ".func" => {
                    let mut rest = tokens.clone();
                    if tokens.clone().next() == Some("(") {
                        rest.find(|&token| token == ")");
                    }
                    function = rest.next().unwrap_or_default();
                }
                ".global" | ".const" if !external => {
                    function = "";
                    let name = tokens.find(|word| {
                        !word.starts_with(|c: char| ".()".contains(c) || c.is_ascii_digit())
                    });
                    let variable = name.map(|name| VariableDecl::untyped(name, token == ".const"));
                    variables.extend(variable.filter(|variable| !variable.is_incidental()));
                }
                _ => {}
            }
            external = token == ".extern";
        }
        if !function.is_empty() {
            functions
                .bodies
                .entry(std::mem::take(&mut function).into())
                .or_default()
                .push_str(body);
        }
    }
    // A kernel may be declared before it is defined.
    kernels.sort_by(|one, other| one.symbol.cmp(&other.symbol));
    kernels.dedup_by(|one, other| one.symbol == other.symbol);
    if code.contains("%envreg") {
        kernels
            .iter_mut()
            .for_each(|kernel| kernel.grid_sync = grid_sync(&kernel.symbol, &functions));
    }
    // The toolkit's headers define many constants that nothing refers to.
    if variables.iter().any(|variable| variable.name.is_empty()) {
        let (mut seen, words) = (HashSet::new(), code.split(|c: char| !in_word(c)));
        let repeated: HashSet<_> =
            words.filter(|word| word.starts_with('_') && !seen.insert(*word)).collect();
        variables.retain(|VariableDecl { name, symbol, .. }| {
            !name.is_empty() || !symbol.starts_with('_') || repeated.contains(&**symbol)
        });
    }
    Ok(Image {
        code: [text.as_bytes(), b"\0"].concat(),
        kernels,
        variables,
        functions: Some(Arc::new(functions)),
        ..Image::default()
    })
}

/// Each stretch outside braces, with what the braces after it hold.
fn parts(mut rest: &str) -> impl Iterator<Item = (&str, &str)> {
    std::iter::from_fn(move || {
        let (outside, after) = rest.split_once('{').unwrap_or((rest, ""));
        let mut depth = 1usize;
        let close = after.bytes().position(|byte| {
            depth = depth + usize::from(byte == b'{') - usize::from(byte == b'}');
            depth == 0
        });
        let (body, next) =
            close.map_or((after, ""), |close| (&after[..close], &after[close + 1..]));
        (!std::mem::replace(&mut rest, next).is_empty()).then_some((outside, body))
    })
}

/// Finds whether a kernel or its callees have a grid-wide barrier. The driver leaves the address of
/// its workspace in two `%envreg` registers.
fn grid_sync(kernel: &str, functions: &Functions) -> GridSync {
    let bodies = functions.reached_from(kernel);
    let has = |text| bodies.iter().any(|body| body.contains(text));
    let reads_workspace = has("%envreg2");
    let flips_sign = reads_workspace && (has("-2147483647") || has("-2147483648"));
    GridSync::by_signs(has("atom.") && has("trap"), reads_workspace, flips_sign)
}

impl Functions {
    /// The bodies of a kernel and of all that it may call.
    pub fn reached_from(&self, kernel: &str) -> Vec<&str> {
        let (mut reached, mut unread, mut bodies) = (HashSet::from([kernel]), vec![kernel], vec![]);
        while let Some(function) = unread.pop() {
            let Some(body) = self.bodies.get(function) else { continue };
            bodies.push(body.as_str());
            if body.contains(".callprototype") {
                let callees =
                    self.bodies.keys().filter(|name| !self.parameters.contains_key(*name));
                unread.extend(callees.map(String::as_str).filter(|name| reached.insert(name)));
            } else if body.contains("call") {
                unread.extend(
                    tokens(body)
                        .filter(|&word| self.bodies.contains_key(word) && reached.insert(word)),
                );
            }
        }
        bodies
    }
}

fn parameter_names<'a>(mut tokens: impl Iterator<Item = &'a str>) -> Vec<String> {
    let is_name = |word: &&str| word.starts_with(|c: char| in_word(c) && !c.is_ascii_digit());
    let list = (tokens.next() == Some("(")).then(|| tokens.take_while(|&token| token != ")"));
    list.into_iter().flatten().filter(is_name).map(String::from).collect()
}

fn parameters<'a>(mut tokens: impl Iterator<Item = &'a str>) -> Option<Vec<Type>> {
    let list: Vec<_> = match tokens.next() {
        Some("(") => tokens.take_while(|&token| token != ")" && token != ".entry").collect(),
        _ => vec![],
    };
    let marks_pointers = list.contains(&".ptr");
    let params = list.split(|&token| token == ",").filter(|words| !words.is_empty());
    params.map(|words| parameter(words, marks_pointers)).collect()
}

fn in_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '_' | '$' | '%')
}

/// Words, and each punctuation mark by itself. A dot starts a new word.
pub(crate) fn tokens(code: &str) -> impl Iterator<Item = &str> + Clone {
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

/// Reads a declaration such as `.param .align 8 .b8 name[16]`. In a kernel that `marks_pointers` with
/// `.ptr`, an integer without the mark is no pointer.
fn parameter(words: &[&str], marks_pointers: bool) -> Option<Type> {
    let bits = words.iter().find_map(|word| match *word {
        ".f16x2" => Some(32),
        ".texref" | ".surfref" | ".samplerref" => Some(64),
        _ => word.strip_prefix('.')?.strip_prefix(['b', 'f', 's', 'u'])?.parse::<usize>().ok(),
    })?;
    if words.contains(&".ptr") && bits == 64 {
        let align =
            words.iter().skip_while(|&&word| word != ".ptr").find_map(|word| word.parse().ok());
        let mut target = Type::UNKNOWN;
        target.0[0].align = align.filter(|&align: &usize| align.is_power_of_two()).unwrap_or(1);
        return Some(target.behind(Kind::Pointer));
    }
    let count = match words.iter().position(|&word| word == "[") {
        Some(bracket) => words.get(bracket + 1)?.parse::<u32>().ok()?,
        None => 1,
    };
    let kind = match words
        .iter()
        .find(|word| word.ends_with(|c: char| c.is_ascii_digit()) && word.starts_with('.'))
    {
        _ if words.contains(&"[") => Kind::Unknown,
        Some(&".f32" | &".f64") => Kind::Float,
        Some(&".u64" | &".s64") if !marks_pointers => Kind::Word,
        Some(word) if word.starts_with(".u") || word.starts_with(".s") => Kind::Integer,
        _ => Kind::Unknown,
    };
    Some(Type::new(kind, (bits / 8).checked_mul(count as usize).filter(|&size| size >> 32 == 0)?))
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
                (&*kernel.name, kernel.params.iter().flatten().map(|p| p.size()).collect())
            })
            .collect();
        assert_eq!(kernels, [("u", vec![16, 8]), ("bare", vec![])]);
        let variables: Vec<_> =
            image.variables.iter().map(|v| (&*v.name, v.constant_space)).collect();
        assert_eq!(variables, [("ns::v", false), ("c", true)]);
    }

    #[test]
    fn a_kernel_that_marks_its_pointers_is_held_to_them() {
        use crate::{DevicePtr, Element};
        let image = super::parse(
            ".version 8.0 .entry marked(.param .u64 .ptr .global .align 4 p, .param .u64 n) { ret; }
             .entry plain(.param .u64 p, .param .u32 n, .param .b64 x) { ret; }",
        )
        .unwrap();
        let params: Vec<_> =
            image.kernels.iter().flat_map(|kernel| kernel.params.iter().flatten()).collect();
        let take =
            |given| params.iter().map(|param| param.check(given).is_ok()).collect::<Vec<_>>();
        assert_eq!(take(const { &DevicePtr::<f32>::TYPE }), [true, false, true, false, true]);
        assert_eq!(take(const { &u64::TYPE }), [false, true, true, false, true]);
        assert_eq!(take(const { &f64::TYPE }), [false, false, false, false, true]);
        assert_eq!(params[0].of.pointee().align, 4);
        assert_eq!(params[3].range_for(&usize::TYPE), Some(i32::MIN.into()..=u32::MAX.into()));
    }

    #[test]
    fn a_variable_without_a_name_is_listed_only_if_a_kernel_may_write_it() {
        let hidden = |name: &str, body: &str| {
            let text =
                format!(".version 8.0 .global .u32 {name}; .entry k() {{ {body} {name};\n}}");
            super::parse(&text).unwrap().variables.iter().any(|variable| variable.name.is_empty())
        };
        assert!(hidden("_ZZ3getvE1v", "mov.u64 %rd1,") && hidden("__v", "mov.u64 %rd1,"));
        assert!(!hidden("$str", "mov.u64 %rd1,") && !hidden("listed", "mov.u64 %rd1,"));
        assert!(!hidden("_ZN4cuda3__420memory_order_relaxedE", "//"));
    }
}
