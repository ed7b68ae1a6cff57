//! Data with pointers inside it, and output whose size only a kernel knows.
//!
//! Each thing here is one allocation, and takes the same number of driver calls whatever its number
//! of rows.

mod arena;
mod builtin;
mod collect;
mod deep;
mod host_arrays;
mod host_rows;
mod layout;
mod rows;
mod scan;
mod size_query;

pub use arena::Arena;
pub use deep::{Deep, HostDeep, Packer};
pub use host_arrays::HostArray;
pub use host_rows::HostRows;
pub use layout::RowLayout;
pub use rows::Rows;

/// Makes a `Copy` type with a `span` field a handle that kernels get as `$kind` of `$target`.
macro_rules! handle {
    ($name:ident<$($parameter:ident),+>: $kind:ident of $pointee:ty => $target:ty, |$this:ident| $start:expr) => {
        $crate::types::pointer::copy_for_any!($name<$($parameter),+>);

        impl<$($parameter: $crate::Element),+> $crate::Handle for $name<$($parameter),+> {
            type Target = $target;
        }

        impl<$($parameter: $crate::Element),+> $crate::AsHandle<Self> for $name<$($parameter),+> {
            fn handle(self) -> Self {
                self
            }
        }

        impl<$($parameter: $crate::Element),+> $crate::types::buffer::Spanned for $name<$($parameter),+> {
            const PARAMETER: &'static $crate::types::shape::Type = &<$pointee>::TYPE.behind($crate::types::shape::Kind::$kind);

            fn span(&self) -> $crate::types::buffer::Span {
                self.span
            }

            fn start(&$this) -> usize {
                $start
            }
        }

        impl<$($parameter: $crate::Element),+> $crate::Argument for $name<$($parameter),+> {}
        impl<$($parameter: $crate::Element),+> $crate::session::AsArg for $name<$($parameter),+> {
            fn arg(&self) -> $crate::Arg<'_> {
                $crate::Arg::memory(self, false)
            }
        }

        impl<$($parameter),+> $crate::Keep for $name<$($parameter),+> {
            fn keep(&self, keeper: &mut $crate::Keeper) {
                keeper.0.push(self.span);
            }
        }

        impl<$($parameter),+> std::fmt::Debug for $name<$($parameter),+> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, "{}(#{} of {})", stringify!($name), self.span.serial, self.span.session)
            }
        }
    };
}
use handle;
