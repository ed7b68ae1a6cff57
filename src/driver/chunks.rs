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
            // SAFETY: the chunk was just made, and each mapping of it holds a reference to it.
            let _owned = unsafe { OwnedResource::new(driver, Resource::Chunk(raw)) };
            Arc::new(Self { raw, bytes, _owned })
        }))
    }
}

/// A chunk mapped at an address. The fields' order matters: the mapping is undone before the chunk
/// and the addresses are released.
pub(crate) struct Mapping {
    _owned: OwnedResource,
    pub chunk: Arc<Chunk>,
    _addresses: Arc<OwnedResource>,
}

impl Mapping {
    /// `None` if the device has no memory left for the mapping.
    ///
    /// # Safety
    /// `chunk.bytes` bytes from `address` lie within `addresses`, and nothing is mapped there. The
    /// mapping is dropped only when no queued work uses it.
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

/// Reserves `bytes` of addresses. Returns the first address, and the owner that releases the range.
pub(crate) fn reserve(driver: &Arc<Driver>, bytes: usize) -> Result<Option<(u64, OwnedResource)>> {
    Ok(driver.call(|backend| backend.reserve(bytes))?.map(|address| {
        // SAFETY: the addresses were just reserved, and each mapping in them holds their owner.
        (address, unsafe { OwnedResource::new(driver, Resource::Addresses { address, bytes }) })
    }))
}
