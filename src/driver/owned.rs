//! The owner of one of the backend's resources.

use super::Driver;
use crate::backend::Resource;
use std::sync::Arc;

/// Releases a resource when dropped.
pub(crate) struct OwnedResource {
    driver: Arc<Driver>,
    resource: Resource,
}

impl OwnedResource {
    /// # Safety
    /// The resource has no other owner, and this is dropped only when `Backend::release` allows.
    pub unsafe fn new(driver: &Arc<Driver>, resource: Resource) -> Self {
        Self { driver: driver.clone(), resource }
    }
}

impl Drop for OwnedResource {
    fn drop(&mut self) {
        // SAFETY: promised to `new`.
        unsafe { self.driver.release(self.resource) };
    }
}
