//! Virtual memory: reserved addresses, chunks of device memory, and the mappings that join them.

use super::Driver;
use super::owned::OwnedResource;
use crate::Result;
use crate::backend::{Raw, Resource};
use std::sync::Arc;

/// Device memory with no address of its own. It lasts as long as any of its mappings.
pub(crate) struct Chunk {
    raw: Raw,
    pub bytes: usize,
    _owned: OwnedResource,
}

impl Chunk {
    /// `None` if the device is full.
    pub fn new(driver: &Arc<Driver>, bytes: usize) -> Result<Option<Arc<Self>>> {
        Ok(driver.call(|backend| backend.create_chunk(bytes))?.map(|raw| {
            // SAFETY: it was just made, and its mappings keep it.
            let _owned = unsafe { OwnedResource::new(driver, Resource::Chunk(raw)) };
            Arc::new(Self { raw, bytes, _owned })
        }))
    }
}

/// A chunk at an address. The fields are dropped in this order.
pub(crate) struct Mapping {
    _owned: OwnedResource,
    pub chunk: Arc<Chunk>,
    _addresses: Arc<OwnedResource>,
}

impl Mapping {
    /// `None` if the device is too full for it.
    ///
    /// # Safety
    /// The chunk's place lies within `addresses`, and nothing is mapped there. The mapping is dropped
    /// only when no queued work uses it.
    pub unsafe fn new(
        driver: &Arc<Driver>,
        addresses: &Arc<OwnedResource>,
        address: u64,
        chunk: Arc<Chunk>,
    ) -> Result<Option<Self>> {
        let bytes = chunk.bytes;
        // SAFETY: the caller's promise.
        unsafe {
            Ok(driver.call(|backend| backend.map(address, chunk.raw, bytes))?.then(|| Self {
                _owned: OwnedResource::new(driver, Resource::Mapping { address, bytes }),
                chunk,
                _addresses: addresses.clone(),
            }))
        }
    }
}

/// Reserves addresses, and returns the first with their owner.
pub(crate) fn reserve(driver: &Arc<Driver>, bytes: usize) -> Result<Option<(u64, OwnedResource)>> {
    Ok(driver.call(|backend| backend.reserve(bytes))?.map(|address| {
        // SAFETY: they were just reserved, and their mappings keep them.
        (address, unsafe { OwnedResource::new(driver, Resource::Addresses { address, bytes }) })
    }))
}
