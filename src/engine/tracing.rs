//! What the engine tells the trace: each claim's work, each wait between streams, and its memory.
//!
//! A session without a trace pays one branch for each. Tracing never makes a call fail.

use super::order::access::{Key, Use};
use super::order::registry::Origin;
use super::state::{Engine, LockedState, State};
use crate::backend::{Direction, Op};
use crate::driver::queue::Queue;
use crate::driver::tracer::{Interval, Stamp};
use crate::host::trace_file::quoted;

/// The most uses that the trace lists for one claim.
const MAX_USES: usize = 16;

/// A claim's span of time in the trace, while its work is being queued.
pub(super) struct Traced {
    start: Stamp,
    uses: Vec<String>,
    /// Its category and its name, once it has any work.
    title: Option<(&'static str, String)>,
    bytes: usize,
    /// Whether `describe` has set the title and the size, so that operations no longer add to them.
    is_described: bool,
}

fn fields(category: &str, name: &str, args: &str) -> String {
    format!(r#""cat":"{category}","name":{},"args":{{{args}}}"#, quoted(name))
}

impl Traced {
    #[cold]
    pub fn describe(&mut self, category: &'static str, name: &str, bytes: usize) {
        if !std::mem::replace(&mut self.is_described, true) {
            (self.title, self.bytes) = (Some((category, name.into())), bytes);
        }
    }

    #[cold]
    pub fn note(&mut self, op: &Op<'_>) {
        let (name, bytes) = match *op {
            Op::Upload { bytes, .. } => ("upload", bytes),
            Op::Download { bytes, .. } => ("download", bytes),
            Op::Copy { bytes, .. } | Op::CopyFromGpu { bytes, .. } => ("copy", bytes),
            Op::Fill { bytes, .. } | Op::Poison { bytes, .. } => ("fill", bytes),
            Op::StridedCopy { copy, direction: Direction::Up { .. }, .. } => {
                ("upload", copy.to.len())
            }
            Op::StridedCopy { copy, direction: Direction::Down, .. } => ("download", copy.to.len()),
            Op::StridedCopy { copy, .. } => ("copy", copy.to.len()),
            Op::StridedFill { layout, .. } => ("fill", layout.len()),
            Op::Launch { .. } | Op::Watched { .. } | Op::Graph(_) | Op::Record(_) | Op::Wait(_) => {
                return;
            }
        };
        if !self.is_described {
            self.title.get_or_insert(("copy", name.into()));
            self.bytes += bytes;
        }
    }
}

impl State {
    /// A label, or else the place in the source.
    fn traced_name(&self, key: Key) -> String {
        let Some(entry) = self.buffers.entry(key) else { return "a freed buffer".into() };
        match (entry.label(), entry.origin, entry.tag.users_site()) {
            (_, Origin::Foreign, _) => entry.name(),
            (Some(label), ..) => label.into(),
            (_, Origin::Pinned(_), _) => "pinned memory".into(),
            (_, Origin::Module, _) => "the kernels' heap".into(),
            (.., Some(site)) => format!("the buffer from {}:{}", site.file(), site.line()),
            _ => format!("buffer {}", entry.serial),
        }
    }
}

impl Engine {
    #[inline(always)]
    pub(super) fn is_traced(&self) -> bool {
        self.tracer.is_some()
    }

    fn track(&self, stream: usize) -> String {
        match self.spill_streams.get() {
            Some(streams) if stream == streams.out.index() => "spilling out".into(),
            Some(streams) if stream == streams.back.index() => "spilling back".into(),
            _ if stream == 0 => "default stream".into(),
            _ => format!("stream {stream}"),
        }
    }

    fn add_interval(&self, stream: usize, queue: &Queue, start: Stamp, fields: String) {
        if let (Some(tracer), Ok(end)) = (&self.tracer, Stamp::on(queue)) {
            tracer.add(stream, || self.track(stream), Interval { start, end, fields });
        }
    }

    #[cold]
    pub(super) fn start_interval(
        &self,
        state: &mut LockedState<'_>,
        queue: &Queue,
        uses: &[Use],
    ) -> Option<Box<Traced>> {
        let listed =
            uses.iter().filter(|used| !used.role.is_for_group()).take(MAX_USES).map(|used| {
                let verb = if used.access.write { "writes" } else { "reads" };
                let (name, bytes) = (quoted(&state.traced_name(used.key)), used.access.range.len());
                format!(r#"{{"{verb}":{name},"bytes":{bytes}}}"#)
            });
        let uses = listed.collect();
        let start = state.unlocked(|| {
            self.trace_memory();
            Stamp::on(queue).ok()
        })?;
        Some(Box::new(Traced { start, uses, title: None, bytes: 0, is_described: false }))
    }

    #[cold]
    pub(super) fn end_interval(&self, stream: usize, queue: &Queue, traced: Traced) {
        let Traced { start, uses, title: Some((category, name)), bytes, .. } = traced else {
            return;
        };
        let size = if category == "copy" { format!(r#""bytes":{bytes},"#) } else { String::new() };
        let args = format!(r#"{size}"uses":[{}]"#, uses.join(","));
        self.add_interval(stream, queue, start, fields(category, &name, &args));
    }

    /// The event for a wait for another stream's work on a buffer, if there is a trace.
    pub(super) fn wait_event(
        &self,
        state: &State,
        other: usize,
        cause: Option<Key>,
    ) -> Option<String> {
        self.is_traced().then(|| {
            let (buffer, other) = (cause.map(|key| state.traced_name(key)), self.track(other));
            let name = format!("wait for {}", buffer.as_ref().unwrap_or(&other));
            let buffer = buffer.map_or("null".into(), |buffer| quoted(&buffer));
            fields("wait", &name, &format!(r#""buffer":{buffer},"behind":"{other}""#))
        })
    }

    /// Runs `work` and, if there is an `event`, adds what `work` queues to the trace as that event.
    pub(super) fn traced<R>(
        &self,
        stream: usize,
        queue: &Queue,
        event: Option<String>,
        work: impl FnOnce() -> R,
    ) -> R {
        let started = event.and_then(|event| Some((Stamp::on(queue).ok()?, event)));
        let result = work();
        started
            .into_iter()
            .for_each(|(start, event)| self.add_interval(stream, queue, start, event));
        result
    }

    /// For a call that may change how much memory is live, reserved or spilled. The result notes those
    /// amounts when it is dropped, which must be outside the lock.
    pub(super) fn trace_memory_afterwards(&self) -> impl Sized {
        struct Afterwards<'a>(&'a Engine);
        impl Drop for Afterwards<'_> {
            fn drop(&mut self) {
                self.0.trace_memory();
            }
        }
        Afterwards(self)
    }

    fn trace_memory(&self) {
        if let Some(tracer) = &self.tracer
            && let Ok(totals) = self.totals()
        {
            tracer.memory([totals.live.bytes, totals.reserved, totals.spill.spilled_bytes]);
        }
    }

    /// Writes to the trace file all the work that is known to have run.
    pub(super) fn flush_trace(&self) {
        self.trace_memory();
        self.tracer.iter().for_each(|tracer| tracer.flush());
    }
}
