//! The types of numbers that C can name.

use super::arguments::bad_enum;
use super::status::Outcome;
use crate::bindings::Number;

/// `int`.
pub const DS_INT32: u32 = 0;
/// `unsigned`.
pub const DS_UINT32: u32 = 1;
/// `long long`.
pub const DS_INT64: u32 = 2;
/// `size_t`.
pub const DS_UINT64: u32 = 3;
/// `short`.
pub const DS_INT16: u32 = 4;
/// `unsigned short`.
pub const DS_UINT16: u32 = 5;
/// `signed char`.
pub const DS_INT8: u32 = 6;
/// `unsigned char`.
pub const DS_UINT8: u32 = 7;

/// `float`.
pub const DS_FLOAT32: u32 = 16;
/// `double`.
pub const DS_FLOAT64: u32 = 17;
/// `__half`.
pub const DS_FLOAT16: u32 = 18;
/// `__nv_bfloat16`.
pub const DS_BFLOAT16: u32 = 19;

pub(super) fn number(name: &str, constant: u32) -> Outcome<Number> {
    Ok(match constant {
        DS_INT8 => Number::I8,
        DS_INT16 => Number::I16,
        DS_INT32 => Number::I32,
        DS_INT64 => Number::I64,
        DS_UINT8 => Number::U8,
        DS_UINT16 => Number::U16,
        DS_UINT32 => Number::U32,
        DS_UINT64 => Number::U64,
        DS_FLOAT16 => Number::F16,
        DS_BFLOAT16 => Number::Bf16,
        DS_FLOAT32 => Number::F32,
        DS_FLOAT64 => Number::F64,
        other => return Err(bad_enum(name, other)),
    })
}
