//! Which way a pageable copy goes, by its size.

pub(super) const SLOTS: usize = 8;
/// The size of an upload slot.
pub(super) const SLOT_BYTES: usize = 512 << 10;
/// The driver puts an upload up to this size inside its command.
const MAX_INLINE: usize = 32 << 10;
/// Past this size the ring's threads gain a download more than waking them costs.
const MAX_BOUNCED: usize = 256 << 10;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Route {
    /// Straight through the driver.
    Direct,
    /// In one piece through pinned memory: a slot on the way up, and a chunk on the way down.
    Bounce,
    Ring,
}

/// `chunk` is the size of the ring's chunks. The driver is slow to take `rows` from pageable memory.
pub(super) fn upload(bytes: usize, chunk: usize, rows: bool) -> Route {
    match bytes {
        _ if bytes > SLOT_BYTES.min(chunk) => Route::Ring,
        _ if rows || bytes > MAX_INLINE.min(chunk / 4) => Route::Bounce,
        _ => Route::Direct,
    }
}

/// The driver is quicker into pinned memory, by more than the copy out of it costs, so no size goes
/// straight.
pub(super) fn download(bytes: usize, chunk: usize) -> Route {
    if bytes > MAX_BOUNCED.min(chunk) { Route::Ring } else { Route::Bounce }
}
