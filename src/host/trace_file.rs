//! A file of events in Chrome's trace format, which Perfetto opens.
//!
//! The file is valid JSON after every write, so the trace of a process that crashed can be read.
//! Sessions of one process that name the same path share the file.

use crate::types::fork::PerProcess;
use crate::types::lock::{Lock, Rank};
use crate::{Error, Result};
use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

const END: &[u8] = b"\n]\n";
/// Events are written once there are this many bytes of them, or the oldest has waited this long.
const MAX_UNWRITTEN: usize = 64 << 10;
const MAX_DELAY: Duration = Duration::from_secs(1);

pub(crate) struct TraceFile {
    path: PathBuf,
    /// The moment that the trace calls time 0.
    start: Instant,
    tail: Lock<Tail>,
}

struct Tail {
    /// Where `END` is in the file.
    offset: u64,
    /// The events not yet in the file. Each starts with a comma and a new line.
    unwritten: Vec<u8>,
    /// How many events could not be written, and are not yet counted in the file.
    lost: usize,
    written_at: Instant,
}

/// The process's trace files, each with the locked handle that its open sessions share.
type Files = HashMap<PathBuf, (Arc<TraceFile>, Weak<File>)>;

static FILES: PerProcess<Lock<Files>> =
    PerProcess::new(|| Lock::new(Rank::TraceFiles, HashMap::new()));

/// Any text as a JSON string. `serde_json` would do, but linking it breaks the inference of types in
/// programs that compare numbers.
pub(crate) fn quoted(text: &str) -> String {
    miniserde::json::to_string(text)
}

fn trace_error(path: &Path, error: std::io::Error) -> Error {
    Error::file(
        path,
        format!("{error}; the trace goes there, as DEVSESSION_TRACE or the builder says"),
    )
}

impl TraceFile {
    /// Continues the file if it is as this process left it, and otherwise starts it anew. A `%p` in
    /// its name stands for the process's id.
    ///
    /// The caller keeps the returned handle. Its lock makes other processes add their id to the name.
    pub fn open(path: &Path) -> Result<(Arc<Self>, Arc<File>)> {
        let (id, name) = (std::process::id(), path.file_name().and_then(|name| name.to_str()));
        let path = name
            .map_or(path.into(), |name| path.with_file_name(name.replace("%p", &id.to_string())));
        let failure = |error| trace_error(&path, error);
        let (mut path, mut files) =
            (std::path::absolute(&path).map_err(failure)?, FILES.get().lock());
        let handle = loop {
            let known = files.get(&path).filter(|(known, _)| known.is_intact());
            if let Some((known, Some(handle))) =
                known.map(|(known, handle)| (known, handle.upgrade()))
            {
                return Ok((known.clone(), handle));
            }
            // Opening a pipe would block, and the end of one can't be rewritten.
            if std::fs::metadata(&path).is_ok_and(|found| !found.is_file()) {
                return Err(failure(std::io::Error::other("it is not a regular file")));
            }
            let file = File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .open(&path)
                .map_err(failure)?;
            match flock(&file, FlockOperation::NonBlockingLockExclusive) {
                Err(Errno::WOULDBLOCK) => path.as_mut_os_string().push(format!(".{id}")),
                _ => break Arc::new(file),
            }
        };
        if let Some((known, weak)) = files.get_mut(&path).filter(|(known, _)| known.is_intact()) {
            *weak = Arc::downgrade(&handle);
            return Ok((known.clone(), handle));
        }
        handle
            .set_len(0)
            .and_then(|()| handle.write_all_at(&[b"[", END].concat(), 0))
            .map_err(failure)?;
        let start = Instant::now();
        let tail = Lock::new(
            Rank::TraceFile,
            Tail { offset: 1, unwritten: vec![], lost: 0, written_at: start },
        );
        let new = Arc::new(Self { path: path.clone(), start, tail });
        files.insert(path, (new.clone(), Arc::downgrade(&handle)));
        Ok((new, handle))
    }

    fn is_intact(&self) -> bool {
        let tail = self.tail.lock();
        std::fs::metadata(&self.path).is_ok_and(|file| file.len() == tail.offset + END.len() as u64)
    }

    /// The time now, in the format's microseconds.
    pub fn now(&self) -> f64 {
        self.start.elapsed().as_secs_f64() * 1e6
    }

    /// `fields` are those of one event, as JSON without the braces.
    pub fn add(&self, fields: &str) -> Result<()> {
        let mut tail = self.tail.lock();
        tail.unwritten.extend(format!(",\n{{{fields}}}").bytes());
        let is_due = tail.unwritten.len() > MAX_UNWRITTEN || tail.written_at.elapsed() > MAX_DELAY;
        if is_due { self.write(&mut tail) } else { Ok(()) }
    }

    pub fn flush(&self) -> Result<()> {
        self.write(&mut self.tail.lock())
    }

    /// Events that can't be written are lost, so that memory stays bounded.
    fn write(&self, tail: &mut Tail) -> Result<()> {
        let mut events = std::mem::take(&mut tail.unwritten);
        let (lost, time) = (tail.lost, self.now());
        tail.lost += events.iter().filter(|&&byte| byte == b'\n').count();
        if lost > 0 {
            let mark =
                format!(r#""ph":"i","s":"g","name":"events not written: {lost}","ts":{time:.3}"#);
            events.extend(format!(",\n{{{mark}}}").bytes());
        }
        let events = &events[usize::from(tail.offset == 1).min(events.len())..];
        tail.written_at = Instant::now();
        let write = |file: File| {
            file.write_all_at(&[events, END].concat(), tail.offset).inspect_err(|_| {
                _ = file.set_len(tail.offset).and_then(|()| file.write_all_at(END, tail.offset));
            })
        };
        let written = File::options().write(true).open(&self.path).and_then(write);
        written.map_err(|error| trace_error(&self.path, error))?;
        tail.offset += events.len() as u64;
        tail.lost = 0;
        Ok(())
    }
}
