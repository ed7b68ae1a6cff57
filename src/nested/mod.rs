//! Data with pointers inside it, and output whose size only a kernel knows.
//!
//! Each thing here is one allocation, and takes the same number of driver calls whatever its number
//! of rows.

mod arena;
mod builtin;
mod collect;
mod deep;
#[cfg(feature = "capi")]
pub(crate) mod host_arrays;
mod host_rows;
mod layout;
mod rows;
mod scan;
mod size_query;

pub use arena::Arena;
pub use deep::{Deep, HostDeep, Packer};
pub use host_rows::HostRows;
pub use layout::RowLayout;
pub use rows::Rows;

/// Makes references to a type with an `owner` field device memory, which kernels get as `$kind` of
/// `$pointee`.
macro_rules! owned_memory {
    ($name:ident<$($parameter:ident),+>: $kind:ident of $pointee:ty => $target:ty, |$this:ident| $start:expr) => {
        device_memory!([$($parameter: $crate::Element),+] $name<$($parameter),+>, {
            type Target = $target;
            const PARAMETER: &'static $crate::types::shape::Type = &<$pointee>::TYPE.behind($crate::types::shape::Kind::$kind);

            fn span(&self) -> $crate::types::handle::Span {
                self.owner.span()
            }

            fn start(&$this) -> usize {
                $start
            }
        });

        impl<$($parameter),+> std::fmt::Debug for $name<$($parameter),+> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let span = self.owner.span();
                write!(f, "{}(#{} of {})", stringify!($name), span.serial, span.session)
            }
        }
    };
}
use owned_memory;
