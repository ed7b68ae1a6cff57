//! Page-locked host memory.
//!
//! The driver pins touched huge pages several times faster than it allocates pinned memory itself.

use super::Driver;
use super::owned::OwnedResource;
use crate::Result;
use crate::backend::Resource;
use crate::host::crew::Crew;
use crate::host::pages::Pages;
use std::sync::Arc;

pub(crate) struct PinnedPages {
    /// Dropped first.
    _pin: OwnedResource,
    pages: Pages,
}

impl PinnedPages {
    /// The caller drops it only when no queued work uses it.
    pub fn new(driver: &Arc<Driver>, bytes: usize, crew: &Crew) -> Result<Self> {
        let mut pages = Pages::new(bytes)?;
        pages.touch(crew);
        // SAFETY: the pages are unmapped after the pin is released.
        Ok(Self { _pin: unsafe { pin(driver, pages.start(), bytes) }?, pages })
    }

    pub fn start(&self) -> *mut u8 {
        self.pages.start()
    }
}

/// # Safety
/// The range stays mapped while the pin lives, and no queued work uses it when the pin is dropped.
pub(crate) unsafe fn pin(
    driver: &Arc<Driver>,
    start: *mut u8,
    bytes: usize,
) -> Result<OwnedResource> {
    // SAFETY: the caller's promise.
    unsafe {
        driver.call(|backend| backend.pin(start, bytes))?;
        Ok(OwnedResource::new(driver, Resource::Pin(start as usize)))
    }
}
