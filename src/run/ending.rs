//! The end of the process, by any of its ways: what is still to be said, and what was never freed.

use super::books::Buffer;
use super::layer::{LAYER, Layer};
use super::reports::{TIME_LIMIT, count, say};
use super::settings::SETTINGS;
use super::{journal, kernels};
use crate::host::process::finish_within;
use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// The layer of this very process, if the program has made a call. A signal handler may ask.
pub(super) fn own_layer() -> Option<&'static Layer> {
    LAYER.existing().filter(|layer| layer.process == std::process::id())
}

/// Runs before the driver shuts down. From then on, our own thread must not call it.
pub(super) extern "C" fn begin_exit() {
    let Some(layer) = own_layer() else { return };
    layer.is_exiting.store(true, Relaxed);
    // A signal handler may have called `exit` on a thread that holds a lock.
    if SETTINGS.checks || layer.upkeep.try_with(|()| ()).is_none() {
        finish_within(TIME_LIMIT, || {
            let _upkeep = layer.upkeep.lock();
            layer.all_contexts().iter().for_each(|context| kernels::settle(layer, context));
        });
    }
}

/// Delays a call that was under way while the runtime was torn down, unless it is the one that does that. It would
/// return into freed memory, and our reports give it the time to.
#[cold]
pub(super) fn hold_back(name: &str) {
    if !name.starts_with("cuDevicePrimaryCtx") {
        std::thread::sleep(TIME_LIMIT / 10);
    }
}

/// Runs after the program's own destructors, which may free buffers. It makes no driver call.
pub extern "C" fn end() {
    static ENDED: AtomicU32 = AtomicU32::new(0);
    let Some(layer) = own_layer().filter(|_| !SETTINGS.is_plain()) else { return };
    if ENDED.swap(layer.process, Relaxed) != layer.process {
        finish_within(TIME_LIMIT, || {
            kernels::report_overruns(layer);
            let left = layer.books.lock().live().collect();
            report_leaks(layer, left);
            journal::end();
        });
    }
}

pub extern "C" fn _exit(status: c_int) {
    end_abruptly();
    // SAFETY: it has no precondition.
    unsafe { system!(EXIT(status) -> ()) }
}

pub extern "C" fn quick_exit(status: c_int) {
    end_abruptly();
    // SAFETY: it has no precondition.
    unsafe { system!(QUICK_EXIT(status) -> ()) }
}

fn end_abruptly() {
    if own_layer().is_some_and(|layer| !SETTINGS.is_plain() && !layer.is_exiting.load(Relaxed)) {
        begin_exit();
    }
    end();
}

/// After a fault no free succeeds, so then it says nothing.
pub(super) fn report_leaks(layer: &Layer, mut left: Vec<Buffer>) {
    // A session lists its own.
    #[expect(clippy::mutable_key_type, reason = "a place is hashed by its address")]
    let mut is_sessions = HashMap::new();
    left.retain(|&Buffer { allocated, .. }| {
        let ask = || allocated.is_in("libdevsession.so libdevsession_c");
        SETTINGS.checks && !*is_sessions.entry(allocated).or_insert_with(ask)
    });
    if layer.has_faulted.load(Relaxed) || left.is_empty() {
        return;
    }
    say(move || {
        let mut lines = HashMap::<String, [usize; 2]>::new();
        for buffer in &left {
            let [bytes, buffers] = lines.entry(buffer.allocated.to_string()).or_default();
            (*bytes, *buffers) = (*bytes + buffer.bytes, *buffers + 1);
        }
        let mut lines = Vec::from_iter(lines.into_iter().map(|(place, totals)| (totals, place)));
        lines.sort_by(|one, other| other.cmp(one));
        let line = |([bytes, buffers], place): ([usize; 2], String)| {
            format!(
                "{} in {}, allocated at {place}",
                count(bytes, "byte"),
                count(buffers, "buffer")
            )
        };
        ["never freed".into()].into_iter().chain(lines.into_iter().map(line)).collect()
    });
}
