//! What a typed kernel takes for a pointer.

use crate::{
    Argument, DeviceMemory, DevicePtr, Element, Handle, HeapPtr, Pinned, PinnedSlice,
    PinnedSliceMut, View,
};

/// What a [typed kernel](crate::include_kernels) takes for a pointer to `const`: a reference to a buffer, to
/// rows, a deep copy or pinned memory; a handle, a view or a [`DevicePtr`]; or an `Option` of device memory,
/// for a pointer that may be null.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not memory that a kernel can take for a pointer",
    note = "pass a reference to a buffer, or a handle; upload host data first"
)]
pub trait Readable: Argument {
    /// What the kernel gets a pointer to.
    type Of: Element;
}

/// What a [typed kernel](crate::include_kernels) takes for any other pointer: whatever is [`Readable`], but by `&mut`
/// where that is a reference. A buffer that is shared goes as its [`handle`](crate::Buffer::handle).
#[diagnostic::on_unimplemented(
    message = "the kernel may write through this pointer, and `{Self}` is read-only or not device memory",
    label = "pass `&mut buffer`, or a handle",
    note = "if the kernel only reads it, make its parameter a pointer to `const`"
)]
pub trait Writable: Readable {}

macro_rules! writable {
    ($($type:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<X> Writable for $type where Self: Readable {}
    )*};
}
writable!(&mut X, Handle<X>, DevicePtr<X>, HeapPtr<X>, PinnedSliceMut<'_, X>);

#[diagnostic::do_not_recommend]
impl<M: Writable + DeviceMemory> Writable for View<M> {}
#[diagnostic::do_not_recommend]
impl<M: Writable + DeviceMemory> Writable for Option<M> {}

/// What a `char*` may point to.
#[diagnostic::on_unimplemented(message = "the kernel takes bytes, and this memory holds `{Self}`")]
pub trait Byte {}

impl Byte for i8 {}
impl Byte for u8 {}

/// What a `T**` may point to.
#[diagnostic::on_unimplemented(
    message = "the kernel takes pointers to `{T}`, and this memory holds `{Self}`"
)]
pub trait PointerTo<T> {}

impl<T> PointerTo<T> for DevicePtr<T> {}
impl<T> PointerTo<T> for HeapPtr<T> {}

#[diagnostic::do_not_recommend]
impl<M: DeviceMemory + Argument> Readable for M {
    type Of = M::Target;
}

#[diagnostic::do_not_recommend]
impl<M: DeviceMemory + Argument> Readable for Option<M> {
    type Of = M::Target;
}

macro_rules! readable {
    ($($type:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<E: Element> Readable for $type {
            type Of = E;
        }
    )*};
}
readable!(DevicePtr<E>, HeapPtr<E>, &Pinned<E>, &mut Pinned<E>, PinnedSlice<'_, E>);
readable!(PinnedSliceMut<'_, E>, &mut PinnedSliceMut<'_, E>);
