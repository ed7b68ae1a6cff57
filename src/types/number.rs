//! The types of numbers, for code that knows them only at run time.

use super::shape::{Kind, Type};

/// The type of a number.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Number {
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F16,
    Bf16,
    F32,
    F64,
}

const fn pointer_to(kind: Kind, size: usize) -> Type {
    Type::new(kind, size).behind(Kind::Pointer)
}

/// The type of a pointer to each number, indexed by `Number as usize`.
static POINTERS: [(Number, Type); 12] = [
    (Number::I8, pointer_to(Kind::Signed, 1)),
    (Number::I16, pointer_to(Kind::Signed, 2)),
    (Number::I32, pointer_to(Kind::Signed, 4)),
    (Number::I64, pointer_to(Kind::Signed, 8)),
    (Number::U8, pointer_to(Kind::Unsigned, 1)),
    (Number::U16, pointer_to(Kind::Unsigned, 2)),
    (Number::U32, pointer_to(Kind::Unsigned, 4)),
    (Number::U64, pointer_to(Kind::Unsigned, 8)),
    (Number::F16, pointer_to(Kind::Half, 2)),
    (Number::Bf16, pointer_to(Kind::BFloat, 2)),
    (Number::F32, pointer_to(Kind::Float, 4)),
    (Number::F64, pointer_to(Kind::Float, 8)),
];

impl Number {
    pub(crate) fn pointer(self) -> &'static Type {
        &POINTERS[self as usize].1
    }
}
