//! Which way a pageable copy goes, by its size.

pub(super) const SLOTS: usize = 8;
/// The size of an upload slot.
pub(super) const SLOT_BYTES: usize = 512 << 10;
/// The driver puts an upload up to this size inside its command.
const MAX_INLINE: usize = 32 << 10;
/// Past this size, the ring's threads save a download more time than it takes to wake them.
const MAX_BOUNCED: usize = 256 << 10;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Route {
    /// Straight through the driver.
    Direct,
    /// In one piece through pinned memory: a slot on the way up, and a chunk on the way down.
    Bounce,
    Ring,
}

/// `chunk` is the size of the ring's chunks. A strided copy (`rows`) never goes straight through
/// the driver, which is slow to read rows from pageable memory.
pub(super) fn upload(bytes: usize, chunk: usize, rows: bool) -> Route {
    match bytes {
        _ if bytes > SLOT_BYTES.min(chunk) => Route::Ring,
        _ if rows || bytes > MAX_INLINE.min(chunk / 4) => Route::Bounce,
        _ => Route::Direct,
    }
}

/// No download goes straight through the driver: pinned memory saves more than the extra `memcpy` costs.
pub(super) fn download(bytes: usize, chunk: usize) -> Route {
    if bytes > MAX_BOUNCED.min(chunk) { Route::Ring } else { Route::Bounce }
}
