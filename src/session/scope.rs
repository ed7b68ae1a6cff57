//! Frees a wrapper's temporaries, however it ends.

use super::{Session, Stream};
use crate::types::buffer::Span;
use crate::{Buffer, Element, Error, Pinned, Result};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;

pub(super) struct Scope {
    /// The live allocations, by serial.
    spans: Mutex<BTreeMap<u64, Span>>,
    outer: Option<Arc<Scope>>,
}

impl Scope {
    pub fn add(&self, span: Span) {
        self.spans.lock().insert(span.serial, span);
    }

    pub fn remove(&self, span: &Span) {
        self.spans.lock().remove(&span.serial);
    }

    /// Gives `new` the lifetime of `old`, which may belong to an outer scope or to none.
    pub fn replace(&self, old: &Span, new: Span) {
        self.remove(&new);
        let mut scopes = std::iter::successors(Some(self), |scope| scope.outer.as_deref());
        scopes
            .find(|scope| scope.spans.lock().contains_key(&old.serial))
            .inspect(|scope| scope.add(new));
    }
}

/// What a [`scope`](Stream::scope) can return: a value that names the handles in it, so that they
/// outlive the scope. A [`DevicePtr`](crate::DevicePtr) keeps nothing.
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

impl<T> Keep for Buffer<T> {
    fn keep(&self, keeper: &mut Keeper) {
        keeper.0.push(self.span);
    }
}

macro_rules! keep_nothing {
    ($([$($generics:tt)*] $plain:ty),*) => {$(
        impl<$($generics)*> Keep for $plain {
            fn keep(&self, _: &mut Keeper) {}
        }
    )*};
}
keep_nothing!([T: Element] T, [T] Pinned<T>, [] (), [] bool, [] String, [] std::time::Duration);

impl<K: Keep> Keep for Vec<K> {
    fn keep(&self, keeper: &mut Keeper) {
        self.iter().for_each(|item| item.keep(keeper));
    }
}

impl<K: Keep> Keep for Option<K> {
    fn keep(&self, keeper: &mut Keeper) {
        self.iter().for_each(|item| item.keep(keeper));
    }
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
crate::types::tuples::for_each_tuple!(keep_tuple);

/// Frees what is left in the scope of `inner`, on a panic too.
struct Exit<'a> {
    outer: &'a Stream,
    scope: Arc<Scope>,
}

impl Exit<'_> {
    fn free_all(&self) -> Result<()> {
        let mut outcome = Ok(());
        for span in std::mem::take(&mut *self.scope.spans.lock()).into_values() {
            match self.outer.free(span.typed::<u8>()) {
                Err(Error::Freed) => {}
                freed => outcome = outcome.and(freed),
            }
        }
        outcome
    }
}

impl Drop for Exit<'_> {
    fn drop(&mut self) {
        // Something is left only if the caller is already getting an error or a panic.
        _ = self.free_all();
    }
}

impl Stream {
    /// Runs `work`, then frees what was allocated through the stream that it is given, except for
    /// what it returns. After an error or a panic it frees all of that.
    ///
    /// ```
    /// # let session = devsession::Session::new()?;
    /// let result = session.scope(|session| {
    ///     let scratch = session.upload(&[1, 2, 3])?;
    ///     let result = session.alloc::<i32>(3)?;
    ///     session.copy(result, scratch)?;
    ///     Ok(result)
    /// })?;
    /// assert_eq!(session.stats()?.live_buffers, 1);
    /// assert_eq!(session.download(result)?, [1, 2, 3]);
    /// # devsession::Result::Ok(())
    /// ```
    pub fn scope<R: Keep>(&self, work: impl FnOnce(&Stream) -> Result<R>) -> Result<R> {
        self.in_scope(|stream| work(&stream))
    }

    fn in_scope<R: Keep>(&self, work: impl FnOnce(Stream) -> Result<R>) -> Result<R> {
        let scope = Arc::new(Scope { spans: Mutex::default(), outer: self.scope.clone() });
        let exit = Exit { outer: self, scope: scope.clone() };
        let result = work(Stream { inner: self.inner.clone(), scope: Some(scope.clone()) })?;

        let mut keeper = Keeper(vec![]);
        result.keep(&mut keeper);
        let ours = keeper.0.iter().filter(|span| span.session == self.core().id);
        let kept: Vec<_> =
            ours.filter_map(|span| scope.spans.lock().remove(&span.serial)).collect();
        let freed = exit.free_all();
        // If the caller gets an error in place of the result, nothing can be kept.
        let heir = if freed.is_ok() { self.scope.as_ref() } else { Some(&scope) };
        heir.inspect(|heir| kept.into_iter().for_each(|span| heir.add(span)));
        freed?;
        Ok(result)
    }
}

impl Session {
    /// As [`Stream::scope`], for wrappers that take a `&Session`. Streams that are made from the
    /// session that `work` is given belong to the scope too.
    pub fn scope<R: Keep>(&self, work: impl FnOnce(&Session) -> Result<R>) -> Result<R> {
        self.in_scope(|default| work(&Session { default }))
    }
}
