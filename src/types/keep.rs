//! What a scope can return, and how it finds the handles in that.

use super::span::Span;
use crate::{Device, Error, Grid};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::ffi::{CString, OsString};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// What a [`scope`](crate::Stream::scope) can return: a value that names the handles in it, so that
/// they outlive the scope. A [`DevicePtr`](crate::DevicePtr) keeps nothing, and neither does the
/// error of a `Result`.
///
/// ```
/// use devsession::{Buffer, Keep, Keeper};
///
/// struct Image { pixels: Buffer<u8>, width: usize }
///
/// impl Keep for Image {
///     fn keep(&self, keeper: &mut Keeper) {
///         self.pixels.keep(keeper);
///     }
/// }
/// ```
pub trait Keep {
    /// Calls `keep` on each handle in the value.
    fn keep(&self, keeper: &mut Keeper);
}

/// Gathers the handles that a scope keeps.
#[derive(Debug)]
pub struct Keeper(pub(crate) Vec<Span>);

/// Implements `Keep` for types that hold no handle.
macro_rules! keep_nothing {
    ($($plain:ty),*) => {$(
        impl $crate::Keep for $plain {
            fn keep(&self, _: &mut $crate::Keeper) {}
        }
    )*};
}
pub(crate) use keep_nothing;

keep_nothing!((), bool, char, i128, u128, Duration, Instant, Device, Error, Grid);
keep_nothing!(str, String, CString, OsString, Path, PathBuf);

macro_rules! keep_target {
    ($($pointer:ty),*) => {$(
        impl<K: Keep + ?Sized> Keep for $pointer {
            fn keep(&self, keeper: &mut Keeper) {
                K::keep(self, keeper);
            }
        }
    )*};
}
keep_target!(&K, Box<K>, Rc<K>, Arc<K>);

/// Each container comes after its generic parameters.
macro_rules! keep_items {
    ($([$($generics:tt)*] $container:ty;)*) => {$(
        impl<$($generics)*> Keep for $container {
            fn keep(&self, keeper: &mut Keeper) {
                self.iter().for_each(|item| item.keep(keeper));
            }
        }
    )*};
}
keep_items! {
    [K: Keep] [K];
    [K: Keep, const N: usize] [K; N];
    [K: Keep] Vec<K>;
    [K: Keep] VecDeque<K>;
    [K: Keep] Option<K>;
    [K: Keep, E] Result<K, E>;
    [K: Keep] BTreeSet<K>;
    [K: Keep, S] HashSet<K, S>;
    [K: Keep, V: Keep] BTreeMap<K, V>;
    [K: Keep, V: Keep, S] HashMap<K, V, S>;
}

macro_rules! keep_tuple {
    ($($item:ident $index:tt)*) => {
        impl<$($item: Keep),*> Keep for ($($item,)*) {
            fn keep(&self, keeper: &mut Keeper) {
                $(self.$index.keep(keeper);)*
            }
        }
    };
}
super::tuples::for_each_tuple!(keep_tuple);
