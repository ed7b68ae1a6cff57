//! Implements a trait for tuples of 1 to 16 items.

/// Calls `$implement!(A 0 B 1 ...)` for each length.
macro_rules! for_each_tuple {
    ($implement:ident) => {
        $crate::types::tuples::for_each_tuple!($implement [] A 0 B 1 C 2 D 3 E 4 F 5 G 6 H 7 I 8 J 9 K 10 L 11 M 12 N 13 O 14 P 15);
    };
    ($implement:ident [$($done:tt)*]) => {};
    ($implement:ident [$($done:tt)*] $item:ident $index:tt $($rest:tt)*) => {
        $implement!($($done)* $item $index);
        $crate::types::tuples::for_each_tuple!($implement [$($done)* $item $index] $($rest)*);
    };
}
pub(crate) use for_each_tuple;
