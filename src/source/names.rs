//! From a symbol to the name that the user wrote.

use cpp_demangle::{DemangleOptions, Symbol};

/// Namespaces whose constants both compilers emit as variables.
const LIBRARIES: [&str; 8] =
    ["cooperative_groups", "cub", "cuda", "devsession", "nv", "nvcuda", "std", "thrust"];

/// The qualified name, without parameters and without the namespaces that can't be written.
pub(crate) fn demangle(symbol: &str) -> String {
    let options = DemangleOptions::new().no_params().no_return_type();
    let parsed = symbol.starts_with("_Z").then(|| Symbol::new(symbol).ok()).flatten();
    let Some(name) = parsed.and_then(|parsed| parsed.demangle_with_options(&options).ok()) else {
        return symbol.into();
    };
    let name = name.replace("(anonymous namespace)::", "");
    name.split("::").filter(|part| !part.starts_with("_INTERNAL_")).collect::<Vec<_>>().join("::")
}

/// Whether two spellings name the same thing.
pub(crate) fn same(one: &str, other: &str) -> bool {
    one.split_whitespace().flat_map(str::chars).eq(other.split_whitespace().flat_map(str::chars))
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
        assert_eq!(demangle("_Z1tILi3EfEvPT0_"), "t<3, float>");
        assert_eq!(demangle("_ZN36_GLOBAL__N__00000000_4_k_cu_e0c519072anEv"), "an");
        assert_eq!(variable("_ZN34_INTERNAL_00000000_4_k_cu_e0c519072ns2svE").unwrap(), "ns::sv");
        for hidden in
            ["$str$1", "__unnamed_1", "_ZZ1u1SPiE1z", "_ZN4cuda3__420memory_order_relaxedE"]
        {
            assert_eq!(variable(hidden), None);
        }
    }
}
