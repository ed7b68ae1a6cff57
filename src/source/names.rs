//! From a symbol to the name that the user wrote.

use super::lexer::{Kind, lex};
use cpp_demangle::{DemangleOptions, Symbol};

/// Namespaces whose constants both compilers emit as variables.
const LIBRARIES: [&str; 8] =
    ["cooperative_groups", "cub", "cuda", "devsession", "nv", "nvcuda", "std", "thrust"];

/// Other spellings of the integer types, longest first, and the one that `canonical` gives.
const SPELLINGS: [(&str, &str); 23] = [
    ("long long unsigned int", "unsigned long long"),
    ("long unsigned int", "unsigned long"),
    ("short unsigned int", "unsigned short"),
    ("long int", "long"),
    ("short int", "short"),
    ("unsigned int", "unsigned"),
    ("signed int", "int"),
    ("std :: size_t", "unsigned long"),
    ("size_t", "unsigned long"),
    ("uint64_t", "unsigned long"),
    ("uint32_t", "unsigned"),
    ("uint16_t", "unsigned short"),
    ("uint8_t", "unsigned char"),
    ("int64_t", "long"),
    ("int32_t", "int"),
    ("int16_t", "short"),
    ("int8_t", "signed char"),
    ("uint", "unsigned"),
    ("half", "__half"),
    ("half2", "__half2"),
    ("nv_bfloat16", "__nv_bfloat16"),
    ("__restrict__", ""),
    ("restrict", ""),
];

/// A symbol without what nvcc puts before a `static` one in relocatable code: `__nv_static_`, and a length with
/// that many characters.
pub(crate) fn unprefixed(symbol: &str) -> &str {
    let rest = symbol.strip_prefix("__nv_static_").and_then(|rest| rest.split_once('_'));
    rest.and_then(|(len, rest)| rest.get(len.parse().ok()?..)?.strip_prefix('_')).unwrap_or(symbol)
}

/// The qualified name, without parameters and without the namespaces that can't be written.
pub(crate) fn demangle(symbol: &str) -> String {
    demangle_with(symbol, DemangleOptions::new().no_params())
        .unwrap_or_else(|| unprefixed(symbol).into())
}

/// Such as `scale(float*, int)`.
pub(crate) fn with_parameters(symbol: &str) -> Option<String> {
    demangle_with(symbol, DemangleOptions::new())
}

fn demangle_with(symbol: &str, options: DemangleOptions) -> Option<String> {
    let symbol = unprefixed(symbol);
    let parsed = Symbol::new(symbol).ok().filter(|_| symbol.starts_with("_Z"))?;
    let name = parsed
        .demangle_with_options(&options.no_return_type())
        .ok()?
        .replace("(anonymous namespace)::", "");
    Some(
        name.split("::")
            .filter(|part| !part.starts_with("_INTERNAL_") && !is_version(part))
            .collect::<Vec<_>>()
            .join("::"),
    )
}

/// Whether it is an inline namespace in which the toolkit's libraries put their version and the architecture.
fn is_version(name: &str) -> bool {
    let is_numbered = |start| {
        name.strip_prefix(start).is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
    };
    (is_numbered("THRUST_") || is_numbered("CUB_")) && name.ends_with("_NS")
        || is_numbered("__") && name[2..].parse::<u32>().is_ok()
}

/// What follows the name in `scale<float>`.
pub(crate) fn template_arguments(name: &str) -> &str {
    name.find('<').map_or("", |open| &name[open..])
}

/// Normalises a name, so that `k<256u, unsigned int>` and `::k<256,unsigned>` compare equal.
pub(crate) fn canonical(name: &str) -> String {
    let tokens = lex(name.trim().trim_start_matches("::"));
    let (mut words, mut rest) = (Vec::<String>::new(), &tokens[..]);
    while let Some((first, others)) = rest.split_first() {
        rest = others;
        let cast = rest.iter().position(|token| token.text == ")").filter(|_| first.text == "(");
        match first.text {
            // The demangler writes `(unsigned int)256`.
            _ if cast.is_some_and(|close| {
                words.last().is_some_and(|last| "<,".contains(last))
                    && rest
                        .get(close + 1)
                        .is_some_and(|next| next.kind == Kind::Number || next.text == "-")
            }) =>
            {
                rest = &rest[cast.unwrap_or(0) + 1..];
            }
            // The demangler also moves `const`, as in `float const*`.
            "const" => {}
            "true" | "false" => words.push(u8::from(first.text == "true").to_string()),
            text if first.kind == Kind::Number => {
                words.push(text.trim_end_matches(['u', 'U', 'l', 'L']).into())
            }
            text if text.starts_with('>') => words.extend(text.chars().map(String::from)),
            text => words.push(text.into()),
        }
    }
    let spaced = format!(" {} ", words.join(" "));
    let respelled = SPELLINGS
        .iter()
        .fold(spaced, |text, (from, to)| text.replace(&format!(" {from} "), &format!(" {to} ")));
    // Where the `const`s stand is lost, but not how many there are.
    respelled.replace(' ', "")
        + &"+".repeat(tokens.iter().filter(|token| token.text == "const").count())
}

/// The name of a variable that the user declared at namespace scope, if the symbol is one.
pub(crate) fn variable(symbol: &str) -> Option<String> {
    // Statics of functions, guards, virtual tables and the like.
    if ["_ZZ", "_ZG", "_ZT"].iter().any(|prefix| symbol.starts_with(prefix)) {
        return None;
    }
    let name = demangle(symbol);
    let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_:".contains(c));
    let reserved =
        name.split("::").any(|part| part.starts_with("__") || part.starts_with("devsession_"));
    (plain && !reserved && !is_in_library(&name) && name != "warpSize").then_some(name)
}

/// Whether the symbol is data that a compiler made and no kernel writes: a string, a virtual table,
/// an array's initialiser, or a table of the maths library.
pub(crate) fn is_compiler_constant(symbol: &str) -> bool {
    ["$", "_ZT", "__const$", "__const_$", "__cudart_", "__unnamed_"]
        .iter()
        .any(|start| symbol.starts_with(start))
}

/// Whether the symbol looks like one of the constants that the toolkit's headers define.
pub(crate) fn is_library_constant(symbol: &str) -> bool {
    symbol.contains("_INTERNAL_") && !symbol.starts_with("_ZZ") && is_in_library(&demangle(symbol))
}

fn is_in_library(name: &str) -> bool {
    name.split_once("::").is_some_and(|(first, _)| LIBRARIES.contains(&first))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_come_back_as_they_were_written() {
        assert_eq!(demangle("add5"), "add5");
        assert_eq!(demangle("_ZL1sPi"), "s");
        assert_eq!(demangle("__nv_static_25__e7b57ff7_4_g_cu_b20da259__Z4statPi"), "stat");
        assert_eq!(demangle("_Z1tILi3EfEvPT0_"), "t<3, float>");
        assert_eq!(demangle("_ZN36_GLOBAL__N__00000000_4_k_cu_e0c519072anEv"), "an");
        let versioned = "_Z1kIN6thrust23THRUST_300001_SM_900_NS7complexIfEEN4cuda3std3__44byteEEvv";
        assert_eq!(demangle(versioned), "k<thrust::complex<float>, cuda::std::byte>");
        assert_eq!(variable("_ZN34_INTERNAL_00000000_4_k_cu_e0c519072ns2svE").unwrap(), "ns::sv");
        for hidden in
            ["$str$1", "__unnamed_1", "_ZZ1u1SPiE1z", "_ZN4cuda3__420memory_order_relaxedE"]
        {
            assert_eq!(variable(hidden), None);
        }
    }
}
