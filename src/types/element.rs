//! The types that may be stored in device memory.

use crate::types::shape::{Kind, Type};
use crate::{DevicePtr, HeapPtr};
use std::ops::Range;

/// A type that can live in device memory: the integers up to 64 bits, `f32`, `f64`,
/// [`DevicePtr`], [`HeapPtr`], arrays of elements, structs declared with
/// [`element!`](crate::element!), and the types of the features `half`, `num-complex` and `bytemuck`.
///
/// `bool`, `char` and enums are left out, because a kernel can leave any bits in a buffer.
///
/// # Safety
/// Implement it only through [`element!`](crate::element!). The type must have a C layout, accept
/// every bit pattern, and hold no host address.
#[diagnostic::on_unimplemented(
    message = "`{Self}` can't be stored in device memory",
    note = "elements are numbers, `DevicePtr`, `HeapPtr`, arrays of them, and `element!` structs"
)]
pub unsafe trait Element: Copy + Send + Sync + 'static {
    #[doc(hidden)]
    const TYPE: Type;

    #[doc(hidden)]
    const HAS_POINTERS: bool = false;

    /// Reports the byte offset of each `DevicePtr` in a value that starts at `base`.
    #[doc(hidden)]
    fn pointers(_base: usize, _visit: &mut dyn FnMut(usize)) {}

    #[doc(hidden)]
    const HAS_PADDING: bool = false;

    /// Reports the bytes that belong to no field, in a value that starts at `base`.
    #[doc(hidden)]
    fn padding(_base: usize, _visit: &mut impl FnMut(Range<usize>)) {}
}

#[doc(hidden)]
pub fn is_element(_: impl Element) {}

/// An element that can give a length or a count.
#[diagnostic::on_unimplemented(message = "this takes an integer, and `{Self}` is none")]
pub trait Integer: Element + Sealed {}

pub trait Sealed {}

macro_rules! scalars {
    ($kind:ident: $($scalar:ty),*) => {$(
        // SAFETY: a number has no invalid bit pattern and is no address.
        unsafe impl Element for $scalar {
            const TYPE: Type = Type::new(Kind::$kind, size_of::<Self>());
        }
    )*};
}

macro_rules! integers {
    ($kind:ident: $($integer:ty),*) => {
        scalars!($kind: $($integer),*);
        $(impl Sealed for $integer {}
        impl Integer for $integer {})*
    };
}

integers!(Signed: i8, i16, i32, i64, isize);
integers!(Unsigned: u8, u16, u32, u64, usize);
scalars!(Float: f32, f64);
#[cfg(feature = "half")]
scalars!(Half: half::f16);
#[cfg(feature = "half")]
scalars!(BFloat: half::bf16);

// SAFETY: it is `repr(C)`, and so has the layout and validity of two of its parts.
#[cfg(feature = "num-complex")]
unsafe impl<T: Element> Element for num_complex::Complex<T> {
    const TYPE: Type = <[T; 2]>::TYPE;
    const HAS_POINTERS: bool = T::HAS_POINTERS;

    fn pointers(base: usize, visit: &mut dyn FnMut(usize)) {
        <[T; 2]>::pointers(base, visit);
    }

    const HAS_PADDING: bool = T::HAS_PADDING;

    fn padding(base: usize, visit: &mut impl FnMut(Range<usize>)) {
        <[T; 2]>::padding(base, visit);
    }
}

// SAFETY: an array has its element's layout and validity.
unsafe impl<T: Element, const N: usize> Element for [T; N] {
    const TYPE: Type = T::TYPE.repeated(N);
    const HAS_POINTERS: bool = T::HAS_POINTERS;

    fn pointers(base: usize, visit: &mut dyn FnMut(usize)) {
        if T::HAS_POINTERS {
            (0..N).for_each(|index| T::pointers(base + index * size_of::<T>(), visit));
        }
    }

    const HAS_PADDING: bool = T::HAS_PADDING;

    #[inline]
    fn padding(base: usize, visit: &mut impl FnMut(Range<usize>)) {
        if T::HAS_PADDING {
            (0..N).for_each(|index| T::padding(base + index * size_of::<T>(), visit));
        }
    }
}

// SAFETY: a transparent `u64` that the host never follows.
unsafe impl<T: Element> Element for DevicePtr<T> {
    const TYPE: Type = T::TYPE.behind(Kind::Pointer);
    const HAS_POINTERS: bool = true;

    fn pointers(base: usize, visit: &mut dyn FnMut(usize)) {
        visit(base);
    }
}

// SAFETY: as for `DevicePtr`. It is not reported as a pointer, since it leads to no buffer.
unsafe impl<T: Element> Element for HeapPtr<T> {
    const TYPE: Type = T::TYPE.behind(Kind::Pointer);
}

/// Declares structs that can be stored in buffers and passed to kernels by value.
///
/// Each becomes `#[repr(C)]`, `Clone`, `Copy` and an [`Element`]. Its fields must be elements;
/// padding between them is fine, and reaches the device as zeros. A launch checks that each field of the
/// kernel's struct is here, with the same offset and type. A struct may have type parameters, which stand
/// for elements and take no bounds.
///
/// ```
/// use devsession::{DevicePtr, element};
///
/// element! {
///     /// `struct Span { int* values; int len; };`
///     #[derive(Debug)]
///     pub struct Span { pub values: DevicePtr<i32>, pub len: i32 }
///     pub struct Pair<T> { pub first: T, pub second: T }
/// }
/// assert_eq!((size_of::<Span>(), size_of::<Pair<Span>>()), (16, 32));
/// ```
#[macro_export]
macro_rules! element {
    ($(
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident $(<$($parameter:ident),+>)? {
            $($(#[$field_attribute:meta])* $field_visibility:vis $field:ident: $type:ty),+ $(,)?
        }
    )+) => {$(
        #[repr(C)]
        #[derive(Clone, Copy)]
        $(#[$attribute])*
        $visibility struct $name $(<$($parameter: $crate::Element),+>)? {
            $($(#[$field_attribute])* $field_visibility $field: $type),+
        }

        // An attribute such as `cfg` can remove or change the struct, so that its name leads to
        // another type. This compiles only if that type has exactly these fields, all elements.
        const _: () = {
            fn _check<$($($parameter: $crate::Element),+)?>(value: &$name $(<$($parameter),+>)?) {
                let $name { $($field: _),+ } = *value;
                $($crate::__private::is_element(value.$field);)+
            }
        };

        // SAFETY: the struct is `repr(C)`, and every field is an `Element`.
        unsafe impl<$($($parameter: $crate::Element),+)?> $crate::Element for $name $(<$($parameter),+>)? {
            const TYPE: $crate::__private::Type = $crate::__private::Type::new(
                $crate::__private::Kind::Struct,
                ::core::mem::size_of::<Self>(),
            )
            .with_fields(|| const {
                &[$($crate::__private::Field {
                    name: ::core::stringify!($field),
                    offset: ::core::mem::offset_of!(Self, $field),
                    of: <$type as $crate::Element>::TYPE,
                }),+]
            });
            const HAS_POINTERS: bool = false $(|| <$type as $crate::Element>::HAS_POINTERS)+;

            fn pointers(base: usize, visit: &mut dyn FnMut(usize)) {
                $(<$type as $crate::Element>::pointers(
                    base + ::core::mem::offset_of!(Self, $field),
                    visit,
                );)+
            }

            const HAS_PADDING: bool = ::core::mem::size_of::<Self>() > 0 $(+ ::core::mem::size_of::<$type>())+
                $(|| <$type as $crate::Element>::HAS_PADDING)+;

            #[inline]
            fn padding(base: usize, visit: &mut impl FnMut(::core::ops::Range<usize>)) {
                let mut end = base;
                let fields = [
                    $((::core::mem::offset_of!(Self, $field), ::core::mem::size_of::<$type>()),)+
                    (::core::mem::size_of::<Self>(), 0),
                ];
                for (offset, size) in fields {
                    if end < base + offset {
                        visit(end..base + offset);
                    }
                    end = base + offset + size;
                }
                $(<$type as $crate::Element>::padding(base + ::core::mem::offset_of!(Self, $field), visit);)+
            }
        }
    )+};
}
