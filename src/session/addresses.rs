//! From a handle to its device address and back, for pointers that are stored in device memory.

use super::stream::Stream;
use crate::host::bytes::Bytes;
use crate::transfer::sides::DeviceSide;
use crate::types::handle::Span;
use crate::types::pitched::Pitched;
use crate::types::watch::RowBounds;
use crate::{AsHandle, DeviceMemory, DevicePtr, Handle, Result};

impl Stream {
    /// The address that a kernel would get for the memory, to put in a struct or a table. It is good
    /// for as long as the buffer lives. It orders nothing and does not block: for launches of your own,
    /// use [`lend`](Self::lend) or [`expose`](Self::expose).
    ///
    /// The session's own launches need no declaration to follow it. In a session that spills, the buffer stays
    /// on the device from then on.
    pub fn device_ptr<M: DeviceMemory>(&self, memory: M) -> Result<DevicePtr<M::Target>> {
        self.engine().fix_address(self.in_engine(), &memory.span())?;
        self.recorder().iter().try_for_each(|recorder| recorder.point_to(&memory.span()))?;
        self.present_address(&memory)
    }

    /// The address of a buffer that can't move now.
    pub(crate) fn present_address<M: DeviceMemory>(
        &self,
        memory: &M,
    ) -> Result<DevicePtr<M::Target>> {
        let address = self.engine().share_address(&memory.span())?;
        Ok(DevicePtr::from_address(address + memory.start() as u64))
    }

    /// Stores the address of `target` in `slot`: one pointer of a table, or a pointer variable from
    /// [`Module::symbol`](crate::Module::symbol). Launches that use the slot, a
    /// [`copy`](Self::copy) of it, or the variable's module then count as writing `target`. Does not block.
    pub fn store_address<M: DeviceMemory>(
        &self,
        slot: impl AsHandle<DevicePtr<M::Target>>,
        target: M,
    ) -> Result<()> {
        let slot = Handle::of(slot);
        let place = self.for_work()?;
        self.match_len(slot, "the address", 1)?;
        self.engine().fix_address(self.in_engine(), &target.span())?;
        let (mut claim, (to, address)) =
            self.engine().acquire(place, |uses| uses.address_slot(&slot.span, &target.span()))?;
        let address = [address + target.start() as u64];
        // SAFETY: the claim writes the slot, which holds one address.
        unsafe {
            self.core().transfer.upload(
                &mut claim,
                &DeviceSide::new(to, Pitched::flat(8)),
                &Bytes::of(&address),
            )
        }
    }

    /// Like `device_ptr`, for an address that goes only into the session's own buffers.
    pub(crate) fn address_of(&self, span: &Span) -> Result<u64> {
        self.engine().fix_address(self.in_engine(), span)?;
        self.engine().address_to_store(span)
    }

    /// Notes that the first word of `slot`, in a new buffer, points into `target`.
    pub(crate) fn link(&self, slot: &Span, target: &Span) -> Result<()> {
        self.recorder().iter().try_for_each(|recorder| recorder.point_to(target))?;
        self.engine().link(slot, target)
    }

    /// Notes that a new buffer holds pointers into itself, from the span's start on.
    pub(crate) fn set_nested(&self, pointers: &Span, rows: Option<RowBounds>) -> Result<()> {
        self.engine().fix_address(self.in_engine(), pointers)?;
        self.engine().set_nested(pointers, rows)
    }

    /// The buffer that a stored pointer leads to, or `None` for null and for foreign memory.
    pub(crate) fn buffer_at(&self, address: u64) -> Result<Option<Span>> {
        self.engine().buffer_at(address)
    }
}
