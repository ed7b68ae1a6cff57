//! What went through the layer: the totals of `--stats`, and the timeline of `--trace`.

use super::reports::{count, say};
use super::settings::SETTINGS;
use crate::host::trace_file::{TraceFile, quoted};
use crate::session::buffer_info::grouped;
use crate::types::fork::PerProcess;
use std::fs::File;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    QuickAllocation,
    Allocation,
    Free,
    StagedUpload,
    StagedDownload,
    Copy,
    Launch,
    Other,
}

/// In the order of `Kind`.
const NAMES: [&str; 8] = [
    "allocations without the driver",
    "allocations by the driver",
    "frees",
    "staged uploads",
    "staged downloads",
    "copies by the driver",
    "launches",
    "waits, fills and other calls",
];

#[derive(Default)]
struct Journal {
    /// For each kind: the calls, their bytes, and their nanoseconds.
    totals: [[AtomicUsize; 3]; NAMES.len()],
    trace: OnceLock<Option<(Arc<TraceFile>, Arc<File>)>>,
}

static JOURNAL: PerProcess<Journal> = PerProcess::new(Journal::default);

/// The command empties the file, and the first process that uses the GPU gets it. Others add their id to its name.
fn open_trace(path: &Path) -> Option<(Arc<TraceFile>, Arc<File>)> {
    let mut path = path.to_owned();
    if path.metadata().is_ok_and(|file| file.len() > 0) {
        path.as_mut_os_string().push(format!(".{}", std::process::id()));
    }
    TraceFile::open(&path).map_err(|error| say(move || vec![error.to_string()])).ok()
}

/// Notes a call that has just returned.
pub(super) fn add(name: &str, (kind, bytes): (Kind, usize), code: i32, time: Duration) {
    let (journal, bytes) = (JOURNAL.get(), if code == 0 { bytes } else { 0 });
    for (total, more) in
        journal.totals[kind as usize].iter().zip([1, bytes, time.as_nanos() as usize])
    {
        total.fetch_add(more, Relaxed);
    }
    let Some(path) = &SETTINGS.trace else { return };
    if let Some((file, _)) = journal.trace.get_or_init(|| open_trace(path)) {
        // SAFETY: it has no precondition.
        let (process, thread, time) =
            (std::process::id(), unsafe { libc::gettid() }, time.as_secs_f64() * 1e6);
        // The first call began before the trace did.
        let (name, category, start) =
            (quoted(name), NAMES[kind as usize], (file.now() - time).max(0.0));
        let time = time.min(file.now() - start);
        // The file counts the events that it could not take.
        _ = file.add(&format!(
            r#""ph":"X","name":{name},"cat":"{category}","pid":{process},"tid":{thread},"ts":{start:.3},"dur":{time:.3},"args":{{"bytes":{bytes},"status":{code}}}"#
        ));
    }
}

pub(super) fn end() {
    let journal = JOURNAL.get();
    say(move || {
        let traced =
            journal.trace.get().and_then(Option::as_ref).map_or(Ok(()), |(file, _)| file.flush());
        traced.err().iter().map(ToString::to_string).collect()
    });
    let rows = NAMES.iter().zip(&journal.totals).filter_map(|(name, totals)| {
        let [calls, bytes, nanoseconds] = totals.each_ref().map(|total| total.load(Relaxed));
        let bytes = if bytes > 0 { count(bytes, "byte") } else { String::new() };
        (calls > 0).then(|| {
            format!(
                "{name:<31}{:>11}{bytes:>23}{:>12.3} ms",
                grouped(calls),
                nanoseconds as f64 / 1e6
            )
        })
    });
    let rows: Vec<_> = rows.collect();
    if SETTINGS.stats && !rows.is_empty() {
        say(move || {
            [
                vec![format!("the calls of process {}, and the time in them", std::process::id())],
                rows,
            ]
            .concat()
        });
    }
}
