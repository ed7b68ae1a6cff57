//! From a handle to its device address and back, for pointers that are stored in device memory.

use super::stream::Stream;
use crate::host::bytes::Bytes;
use crate::transfer::sides::Flat;
use crate::types::buffer::Span;
use crate::{AsHandle, Buffer, DevicePtr, Handle, Result};

impl Stream {
    /// The address that a kernel would get for the handle, to put in a struct or a table. It orders
    /// nothing: for launches of your own, use [`lend`](Self::lend) or [`expose`](Self::expose).
    ///
    /// In a session that spills, the buffer stays on the device from then on.
    pub fn device_ptr<H: Handle>(&self, handle: H) -> Result<DevicePtr<H::Target>> {
        self.engine().fix(self.home(), &handle.span())?;
        self.log.iter().try_for_each(|log| log.point_to(&handle.span()))?;
        self.present_address(handle)
    }

    /// The address of a buffer that can't move now.
    pub(super) fn present_address<H: Handle>(&self, handle: H) -> Result<DevicePtr<H::Target>> {
        let address = self.engine().share_address(&handle.span())?;
        Ok(DevicePtr::from_address(address + handle.start() as u64))
    }

    /// Stores the address of `target` in `slot`: one pointer of a table, or a pointer variable from
    /// [`Module::symbol`](crate::Module::symbol). Launches that use the slot, a
    /// [`copy`](Self::copy) of it, or the variable's module then count as writing `target`.
    pub fn store_address<H: Handle>(
        &self,
        slot: impl AsHandle<Buffer<DevicePtr<H::Target>>>,
        target: H,
    ) -> Result<()> {
        let slot = slot.handle();
        let place = self.place()?;
        self.match_len(slot, "the address", 1)?;
        self.engine().fix(self.home(), &target.span())?;
        let (mut claim, (to, address)) =
            self.engine().acquire(place, |uses| uses.address_slot(&slot.span, &target.span()))?;
        let address = [address + target.start() as u64];
        // SAFETY: the claim writes the slot, which holds one address.
        unsafe {
            self.core().transfer.upload(
                &mut claim,
                &Flat { address: to, bytes: 8 },
                &Bytes::of(&address),
            )
        }
    }

    /// Like `device_ptr`, for an address that goes only into the session's own buffers.
    pub(crate) fn address_of(&self, span: &Span) -> Result<u64> {
        self.engine().fix(self.home(), span)?;
        self.engine().address_to_store(span)
    }

    /// Fails unless the handle is a good one.
    pub(crate) fn check_handle(&self, span: &Span) -> Result<()> {
        self.engine().inspect(span, |_, _| ())
    }

    /// Notes that the first word of `slot`, in a new buffer, points into `target`.
    pub(crate) fn link(&self, slot: &Span, target: &Span) -> Result<()> {
        self.log.iter().try_for_each(|log| log.point_to(target))?;
        self.engine().link(slot, target)
    }

    /// Notes that a new buffer holds pointers into itself, from the span's start on.
    pub(crate) fn set_nested(&self, pointers: &Span) -> Result<()> {
        self.engine().fix(self.home(), pointers)?;
        self.engine().set_nested(pointers)
    }

    /// The buffer that a stored pointer leads to, or `None` for null and for foreign memory.
    pub(crate) fn buffer_at(&self, address: u64) -> Result<Option<Span>> {
        self.engine().buffer_at(address)
    }
}
