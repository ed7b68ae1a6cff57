//! Keeps what compilers have made, in this process and on disk, so that no unit is compiled twice.
//!
//! An entry is a compiler's raw output, under a digest of all of its input. So an entry means the
//! same to every release of this library that would ask for it.

use super::disk::{Disk, Key};
use crate::Result;
use crate::types::fork::PerProcess;
use crate::types::lock::{Lock, Rank};
use std::collections::VecDeque;
use std::sync::Arc;

/// The most entries kept in memory. The least recently used are dropped first.
const MAX_IN_PROCESS: usize = 256;

/// What one run of a compiler gave.
pub(crate) enum Output {
    /// The compiled files, which only the backend that made them understands.
    Built(Arc<[Vec<u8>]>),
    /// The compiler's log.
    Refused(String),
}

/// Filled by the first thread that gets to it, while others with the same key wait.
type Entry = Arc<Lock<Option<Arc<Output>>>>;

static RECENT: PerProcess<Lock<VecDeque<(Key, Entry)>>> =
    PerProcess::new(|| Lock::new(Rank::CompileCache, VecDeque::new()));

/// The output kept in memory under `key`, or else that of `make`, which also says whether to keep it.
pub(super) fn in_process(
    key: Key,
    make: impl FnOnce() -> Result<(Output, bool)>,
) -> Result<Arc<Output>> {
    let entry = {
        let mut recent = RECENT.get().lock();
        let known = recent
            .iter()
            .position(|(known, _)| *known == key)
            .and_then(|index| recent.remove(index));
        recent.push_front(
            known.unwrap_or_else(|| (key, Arc::new(Lock::new(Rank::CachedImage, None)))),
        );
        recent.truncate(MAX_IN_PROCESS);
        recent[0].1.clone()
    };
    let mut kept = entry.lock();
    if let Some(output) = &*kept {
        return Ok(output.clone());
    }
    let (output, keeps) = make()?;
    let output = Arc::new(output);
    *kept = keeps.then(|| output.clone());
    Ok(output)
}

/// Like `in_process`, for the disk. A refusal is stored as an empty part followed by the log.
pub(super) fn on_disk(
    disk: &Disk,
    key: Key,
    make: impl FnOnce() -> Result<(Output, bool)>,
) -> Result<(Output, bool)> {
    if let Some(parts) = disk.read(&key) {
        return Ok(match &parts[..] {
            [empty, log] if empty.is_empty() => {
                (Output::Refused(String::from_utf8_lossy(log).into_owned()), true)
            }
            _ => (Output::Built(parts.into()), true),
        });
    }
    let (output, keeps) = make()?;
    match &output {
        _ if !keeps => {}
        Output::Built(parts) => disk.write(&key, parts),
        Output::Refused(log) => disk.write(&key, &[vec![], log.clone().into_bytes()]),
    }
    Ok((output, keeps))
}
