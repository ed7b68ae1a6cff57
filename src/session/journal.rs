//! Takes back what kernels wrote, so that they can run a second time as if it were the first.
//!
//! While a journal is open on a thread, that thread's first launch, replay or loan, and each call after that, first
//! copies the bytes that it may write. Those bytes stay reserved until the journal ends, since putting them back would otherwise lose
//! another thread's write. While no journal is open anywhere, a launch pays one load.

use super::buffer::Buffer;
use super::check::Check;
use super::stream::Stream;
use crate::engine::{Turn, Uses};
use crate::types::handle::Span;
use crate::{Error, Result};
use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// How many journals are open, on all threads.
static OPEN_ANYWHERE: AtomicUsize = AtomicUsize::new(0);

thread_local!(static OPEN: RefCell<Vec<Rc<RefCell<Contents>>>> = const { RefCell::new(vec![]) });

pub(crate) struct Journal(Rc<RefCell<Contents>>);

struct Contents {
    /// They borrow the engine of `stream`, and so come before it.
    turns: Vec<Turn<'static>>,
    stream: Stream,
    /// Only buffers with a lower serial are saved. Any other was made for this run.
    first_new: u64,
    /// The serials of the buffers that have taken older ones' places.
    resized: HashSet<u64>,
    /// The kernel that ran first, which is `None` for a borrower's work.
    first_kernel: Option<Option<Arc<str>>>,
    /// Whether the next kernel decides what becomes of the saved bytes.
    is_second_run: bool,
    saved: Vec<(Span, Saved)>,
    /// The key, offset and size of each saved span.
    seen: HashSet<(u64, usize, usize)>,
}

/// What is about to write.
#[derive(Clone, Copy)]
pub(crate) enum Writer<'a> {
    Kernel(&'a Arc<str>),
    /// A borrower's work, or a replay.
    Unnamed,
    /// A copy or a fill.
    Data,
}

enum Saved {
    OnDevice(Buffer<u8>),
    OnHost(Vec<u8>),
}

impl Journal {
    /// A journal for the buffers that are older than `newest`.
    pub fn new(stream: &Stream, newest: &Span) -> Self {
        Self(Rc::new(RefCell::new(Contents {
            turns: vec![],
            stream: stream.clone(),
            first_new: newest.serial,
            resized: HashSet::new(),
            first_kernel: None,
            is_second_run: false,
            saved: vec![],
            seen: HashSet::new(),
        })))
    }

    /// Runs `work`, and saves what its kernels may write.
    pub fn saving<R>(&self, work: impl FnOnce() -> R) -> R {
        struct Open;
        impl Drop for Open {
            fn drop(&mut self) {
                OPEN.with_borrow_mut(Vec::pop);
                OPEN_ANYWHERE.fetch_sub(1, Ordering::Relaxed);
            }
        }
        OPEN.with_borrow_mut(|open| open.push(self.0.clone()));
        OPEN_ANYWHERE.fetch_add(1, Ordering::Relaxed);
        let _open = Open;
        work()
    }

    /// Puts the saved bytes back.
    pub fn undo(&self) -> Result<()> {
        self.0.borrow_mut().undo()
    }

    /// Runs `work`. If that starts with the kernel that ran first under `saving`, it undoes just before.
    pub fn undoing_if_repeated<R>(&self, work: impl FnOnce() -> R) -> R {
        self.0.borrow_mut().is_second_run = true;
        self.saving(work)
    }
}

impl Contents {
    fn note(&mut self, writer: Writer<'_>, written: &[Span]) -> Result<()> {
        let kernel = match writer {
            Writer::Kernel(name) => Some(name),
            Writer::Unnamed => None,
            // What comes before the first kernel is made again before a second run undoes anything.
            Writer::Data if self.is_second_run || self.first_kernel.is_none() => return Ok(()),
            Writer::Data => None,
        };
        if self.is_second_run {
            let is_repeated = kernel.is_some() && self.first_kernel.take() == Some(kernel.cloned());
            let undone = if is_repeated { self.undo() } else { Ok(()) };
            self.saved.clear();
            return undone;
        }
        self.first_kernel.get_or_insert_with(|| kernel.cloned());
        let is_new = |span: &&Span| {
            self.is_old(span)
                && span.bytes > 0
                && self.seen.insert((span.key, span.offset, span.bytes))
        };
        let spans: Vec<_> = written.iter().filter(is_new).collect();
        if spans.is_empty() {
            return Ok(());
        }
        // Journals reserve step by step, so two at once could each come to need what the other has.
        if self.turns.is_empty() {
            self.reserve(|uses| {
                uses.take_turns();
                Ok(())
            })?;
        }
        let check = self.stream.core().check;
        self.reserve(|uses| {
            spans.iter().try_for_each(|span| match check {
                // A repair of the guards writes the whole buffer.
                Check::Guards => uses.whole(span, true),
                _ => uses.buffer(span, true).map(drop),
            })
        })?;
        for span in spans {
            let saved = match self.stream.duplicate(span.typed::<u8>()) {
                Err(full) if full.is_out_of_memory() => {
                    Saved::OnHost(self.stream.download(span.typed())?)
                }
                copy => Saved::OnDevice(copy?),
            };
            self.saved.push((*span, saved));
        }
        Ok(())
    }

    fn reserve(&mut self, declare: impl FnMut(&mut Uses<'_>) -> Result<()>) -> Result<()> {
        let turn = self.stream.engine().reserve(true, declare)?;
        // SAFETY: `stream` keeps the engine at its address, and is dropped after `turns`.
        self.turns.push(unsafe { std::mem::transmute::<Turn<'_>, Turn<'static>>(turn) });
        Ok(())
    }

    fn is_old(&self, span: &Span) -> bool {
        span.serial < self.first_new || self.resized.contains(&span.serial)
    }

    fn note_resize(&mut self, old: &Span, new: &Span) {
        self.resized.extend(self.is_old(old).then_some(new.serial));
        for (span, _) in self.saved.iter_mut().filter(|(span, _)| span.serial == old.serial) {
            *span = new.part(span.offset.min(new.bytes)..span.range().end.min(new.bytes));
        }
    }

    fn undo(&mut self) -> Result<()> {
        // Where spans overlap, the earliest copy goes back last.
        self.saved.drain(..).rev().try_for_each(|(span, saved)| {
            let restored = match saved {
                Saved::OnDevice(copy) => self.stream.copy(span.typed(), copy.slice(..span.bytes)?),
                Saved::OnHost(bytes) => self.stream.write(span.typed(), &bytes[..span.bytes]),
            };
            if matches!(restored, Err(Error::Freed)) { Ok(()) } else { restored }
        })
    }
}

impl Stream {
    /// Tells this thread's journals of work that is about to be queued.
    #[inline(always)]
    pub(crate) fn journal(
        &self,
        writer: Writer<'_>,
        declare: impl Fn(&mut Uses<'_>) -> Result<()>,
    ) -> Result<()> {
        match OPEN_ANYWHERE.load(Ordering::Relaxed) {
            0 => Ok(()),
            _ => self.tell_journals(writer, &declare),
        }
    }

    pub(super) fn journal_resize(&self, old: &Span, new: &Span) {
        self.open_journals()
            .iter()
            .for_each(|contents| contents.borrow_mut().note_resize(old, new));
    }

    fn open_journals(&self) -> Vec<Rc<RefCell<Contents>>> {
        // A launch from another thread-local's destructor may find this one gone.
        let mut open = OPEN.try_with(|open| open.borrow().clone()).unwrap_or_default();
        // A journal that is borrowed is making this call itself.
        open.retain(|contents| {
            contents
                .try_borrow_mut()
                .is_ok_and(|contents| contents.stream.engine().id() == self.engine().id())
        });
        open
    }

    #[cold]
    fn tell_journals(
        &self,
        writer: Writer<'_>,
        declare: &dyn Fn(&mut Uses<'_>) -> Result<()>,
    ) -> Result<()> {
        let open = self.open_journals();
        if open.is_empty() || self.recorder().is_some() {
            return Ok(());
        }
        let written = self.engine().look_at(|uses| {
            declare(uses)?;
            if !matches!(writer, Writer::Data) {
                uses.follow_links(true);
            }
            Ok::<_, Error>(uses.written())
        })??;
        open.iter().try_for_each(|contents| contents.borrow_mut().note(writer, &written))
    }
}
