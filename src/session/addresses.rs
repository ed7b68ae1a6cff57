//! From a handle to its device address and back, for pointers that are stored in device memory.

use super::Stream;
use super::state::State;
use crate::tracking::registry::Key;
use crate::types::buffer::Span;
use crate::{Buffer, DevicePtr, Error, Handle, Result};

impl Stream {
    /// The address that a kernel would get for the handle, to put in a struct or a table. It orders
    /// nothing: for launches of your own, use [`lend`](Self::lend) or [`expose`](Self::expose).
    pub fn device_ptr<H: Handle>(&self, handle: H) -> Result<DevicePtr<H::Target>> {
        let mut state = self.core().lock()?;
        state.schedule.shared = true;
        Ok(DevicePtr::from_address(
            state.address(&state.using(&handle.span(), false)?) + handle.start() as u64,
        ))
    }

    /// Stores the address of `target` in `slot`: one pointer of a table, or a pointer variable from
    /// [`Module::symbol`](crate::Module::symbol). Launches that use the slot's buffer, or the
    /// variable's module, then count as writing `target`.
    pub fn store_address<H: Handle>(
        &self,
        slot: Buffer<DevicePtr<H::Target>>,
        target: H,
    ) -> Result<()> {
        let address = self.address_of(&target.span())? + target.start() as u64;
        self.write(slot, &[DevicePtr::from_address(address)])?;
        self.link(&slot.span, target.span())
    }

    /// Like `device_ptr`, for an address that goes only into the session's own buffers.
    pub(crate) fn address_of(&self, span: &Span) -> Result<u64> {
        self.annotate(span, |entry| entry.address + span.offset as u64)
    }

    /// Notes that the first word of `slot` points into `target`.
    pub(crate) fn link(&self, slot: &Span, target: Span) -> Result<()> {
        let mut state = self.core().lock()?;
        let key = state.buffers.resolve(slot)?;
        state.buffers[key].extras().links.insert(slot.offset, target);
        state.buffers.has_links = true;
        Ok(())
    }

    /// The buffer that a stored pointer leads to, or `None` for null and for foreign memory.
    pub(crate) fn buffer_at(&self, address: u64) -> Result<Option<Span>> {
        let mut state = self.core().lock()?;
        Ok(state.owner_of(address)?.map(|key| state.buffers.whole(key)))
    }
}

impl State {
    /// The buffer that `address` is in or just past, or `None` if it is not the session's memory.
    pub fn owner_of(&mut self, address: u64) -> Result<Option<Key>> {
        if address == 0 {
            return Ok(None);
        }
        match self.buffers.find(address).or_else(|| self.buffers.find(address - 1)) {
            None if self.device.pool.contains(address) => Err(Error::UnknownAddress { address }),
            found => Ok(found),
        }
    }
}
