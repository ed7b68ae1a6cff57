//! What a kernel's mangled name says of its parameters.

use super::names;
use crate::types::param::Param;
use crate::types::shape::{Kind, Type};

/// The scalars, with the name that their vector types start with.
const SCALARS: [(&str, &str, Kind, usize); 17] = [
    ("bool", "", Kind::Bool, 1),
    ("char", "", Kind::Integer, 1),
    ("signed char", "char", Kind::Signed, 1),
    ("unsigned char", "uchar", Kind::Unsigned, 1),
    ("short", "short", Kind::Signed, 2),
    ("unsigned short", "ushort", Kind::Unsigned, 2),
    ("int", "int", Kind::Signed, 4),
    ("unsigned int", "uint", Kind::Unsigned, 4),
    ("long", "long", Kind::Signed, 8),
    ("unsigned long", "ulong", Kind::Unsigned, 8),
    ("long long", "longlong", Kind::Signed, 8),
    ("unsigned long long", "ulonglong", Kind::Unsigned, 8),
    ("float", "float", Kind::Float, 4),
    ("double", "double", Kind::Float, 8),
    ("__half", "__half", Kind::Half, 2),
    ("__nv_bfloat16", "__nv_bfloat16", Kind::BFloat, 2),
    ("void", "", Kind::Void, 0),
];

/// The types in the mangled name and, where that does not tell, those that compiled code `declared`.
pub(crate) fn params(symbol: &str, declared: Vec<Type>) -> Vec<Param> {
    let written = names::with_parameters(symbol).unwrap_or_default();
    let named = parameters(&written);
    let hint = |index: usize| {
        named.get(index).filter(|_| named.len() == declared.len()).map(|text| parse(text))
    };
    let params = declared.iter().enumerate().map(|(index, &declared)| {
        let hint = hint(index).filter(|hint| hint.shape().size == declared.shape().size);
        Param::new(hint.unwrap_or(declared), vec![])
    });
    params.collect()
}

/// Whether each parameter is a pointer. `None` for a C name.
#[cfg(feature = "run")]
pub(crate) fn pointers(symbol: &str) -> Option<Vec<bool>> {
    let is_pointer = |text: &str| {
        text.trim_end_matches(|one: char| one == ' ' || one.is_lowercase()).ends_with('*')
    };
    Some(parameters(&names::with_parameters(symbol)?).into_iter().map(is_pointer).collect())
}

/// The parts of the list in the last parentheses.
fn parameters(written: &str) -> Vec<&str> {
    let (mut parts, mut depth, mut end) = (vec![], 0, written.len().saturating_sub(1));
    for (at, character) in written.char_indices().rev() {
        depth += i32::from(")>]".contains(character)) - i32::from("(<[".contains(character));
        if depth == 0 || depth == 1 && character == ',' {
            parts.extend(written.get(at + 1..end));
            end = at;
        }
        if depth <= 0 {
            break;
        }
    }
    parts.into_iter().rev().collect()
}

pub(crate) fn parse(text: &str) -> Type {
    let words =
        text.split(['*', ' ']).filter(|word| !["", "const", "volatile", "restrict"].contains(word));
    let base = words.collect::<Vec<_>>().join(" ");
    let known = SCALARS.iter().find_map(|&(scalar, vector, kind, size)| {
        let lanes = base
            .strip_prefix(vector)
            .filter(|_| !vector.is_empty())
            .and_then(|lanes| lanes.parse().ok());
        let of = Type::new(kind, size);
        let vector = lanes.filter(|lanes| (1..=4).contains(lanes)).map(|lanes| of.repeated(lanes));
        if base == scalar { Some(of) } else { vector }
    });
    let pointers = if known.is_some() { text.matches('*').count() } else { 0 };
    (0..pointers).fold(known.unwrap_or(Type::UNKNOWN), |target, _| target.behind(Kind::Pointer))
}
