//! Runs a recording: as one graph under one claim, or else step by step.
//!
//! The steps run one by one in the checking modes, which look at the guards after each launch; when
//! their buffers don't fit on the device together; and when the driver refuses the graph.

use super::footprint::Footprint;
use super::graphs::Plan;
use super::recording::Recording;
use super::step::{Order, Step};
use crate::backend::{Op, Repeat};
use crate::engine::{Tag, Uses};
use crate::session::check::Check;
use crate::session::command::Command;
use crate::session::journal::Writer;
use crate::session::stream::Stream;
use crate::types::handle::Span;
use crate::{AsHandle, Error, Handle, Integer, Result};

/// The bits that count the rounds, in the word that a loop's test kernel writes.
const COUNT_BITS: u64 = u64::MAX >> 1;

/// A loop whose buffers are not claimed yet.
struct Loop {
    flag: Span,
    rounds: Span,
    repeat: Repeat,
}

impl Stream {
    /// Queues a recording of this session's, in order with all other work as one call is. Steps that share no
    /// memory run side by side. The first replay builds the graph. It does not block, except in a checking
    /// mode, and behind another thread's `replay_while` on the same recording in a session that spills.
    ///
    /// If a buffer that it uses is gone, nothing runs, and the error is an
    /// [`Error::FreedSinceRecording`].
    ///
    /// When the steps run one at a time and one fails, the earlier ones have run. If the buffers
    /// don't fit on the device together, other threads' calls may run between the steps.
    ///
    /// # Safety
    /// Each launch must be as sound now, with the data and the arguments that it has now, as
    /// [`launch`](Self::launch) asks. No slice that `as_slice` or `as_mut_slice` gave may be in use for pinned
    /// memory that a step writes, nor a mutable one for memory that it reads.
    pub unsafe fn replay(&self, recording: &Recording) -> Result<()> {
        self.begin_replay(recording)?;
        self.driver().health()?;
        let _turn = self.engine().spills().then(|| recording.replays.lock());
        // SAFETY: the caller's promise.
        unsafe {
            if self.core().check == Check::Off && self.run_graph(recording, None)? {
                return Ok(());
            }
            self.run_steps(recording)
        }
    }

    /// Replays a recording again and again while `flag`, which has one element, is not zero, but no
    /// more than `max_rounds` times. The flag is tested before each round. Blocks until the loop has
    /// ended, and returns the number of rounds.
    ///
    /// The loop runs on the device if that is a GPU with a driver for CUDA 12.4 or later. Otherwise,
    /// and whenever a replay would go step by step, the host reads the flag between rounds.
    /// The host also does so if a step copies tracked addresses, or the driver refuses a step in a
    /// loop. Other threads' calls may then run between the rounds.
    ///
    /// # Safety
    /// As for [`replay`](Self::replay), in each round.
    pub unsafe fn replay_while<I: Integer>(
        &self,
        recording: &Recording,
        flag: impl AsHandle<I>,
        max_rounds: usize,
    ) -> Result<usize> {
        let flag = Handle::of(flag);
        self.begin_replay(recording)?;
        if flag.len() != 1 {
            let reason = format!(
                "{} has {} elements; give one, or a slice of one",
                self.name(&flag.span)?,
                flag.len()
            );
            return Err(Error::invalid("flag", reason));
        }
        recording.check_buffers()?;
        // SAFETY: the caller's promise.
        if let Some(rounds) = unsafe { self.loop_on_device(recording, flag.span, max_rounds) }? {
            return Ok(rounds);
        }
        let (mut rounds, mut value) = (0, [0u8; 8]);
        loop {
            self.download_into(flag.span.typed(), &mut value[..size_of::<I>()])?;
            if value == [0; 8] || rounds == max_rounds {
                return self.synchronize().map(|()| rounds);
            }
            // SAFETY: the caller's promise.
            unsafe { self.replay(recording) }?;
            rounds += 1;
        }
    }

    fn begin_replay(&self, recording: &Recording) -> Result<()> {
        self.unrecorded("recording a replay", "call the wrappers that it was recorded from")?;
        self.engine().id().admit(recording.stream.engine().id())?;
        recording.end_unfilled()?;
        self.journal(Writer::Unnamed, |uses| {
            recording.footprint().declare(uses, &recording.names).map(drop)
        })
    }

    /// `None` if nothing has run, since only the host can make this loop.
    ///
    /// # Safety
    /// As for `replay_while`.
    unsafe fn loop_on_device(
        &self,
        recording: &Recording,
        flag: Span,
        max_rounds: usize,
    ) -> Result<Option<usize>> {
        if self.core().check != Check::Off
            || !self.driver().call(|backend| Ok(backend.can_repeat()))?
        {
            return Ok(None);
        }
        let test = self.repeat_test()?;
        let rounds = match self.allocate(size_of::<u64>(), Tag::BYTES) {
            Err(error) if error.is_out_of_memory() => return Ok(None),
            rounds => rounds?,
        };
        let repeat = Repeat {
            test: test.signature().function.raw,
            flag: 0,
            flag_bytes: flag.bytes as u64,
            rounds: 0,
            max_rounds: (max_rounds as u64).min(COUNT_BITS),
        };
        // A loop must not be changed while it runs.
        let _turn = recording.replays.lock();
        // SAFETY: the caller's promise.
        let has_run = unsafe {
            self.run_graph(recording, Some(&Loop { flag, rounds: rounds.span(), repeat }))
        }?;
        has_run
            .then(|| {
                self.get(rounds.span().typed::<u64>(), 0)
                    .map(|rounds| (rounds & COUNT_BITS) as usize)
            })
            .transpose()
    }

    /// Queues the recording as one graph. Returns `false`, with nothing queued, if it must run step by step.
    ///
    /// # Safety
    /// As for `replay`.
    unsafe fn run_graph(&self, recording: &Recording, looped: Option<&Loop>) -> Result<bool> {
        let (engine, Recording { steps, edges, names, .. }) = (self.engine(), recording);
        let footprint = recording.footprint();
        let declare = |uses: &mut Uses<'_>| {
            let declared = footprint.declare(uses, names)?;
            let repeat = looped.map(|Loop { flag, rounds, repeat }| {
                Ok(Repeat {
                    flag: uses.buffer(flag, false)?,
                    rounds: uses.buffer(rounds, true)?,
                    ..*repeat
                })
            });
            uses.follow_links(false);
            Ok((declared, repeat.transpose()?, uses.releases()))
        };
        engine.retrying_with_room(|| {
            let (mut claim, ((addresses, moves_addresses), repeat, releases)) =
                match engine.acquire(self.for_work()?, declare) {
                    Err(error) if error.is_out_of_memory() => return Ok(false),
                    acquired => acquired?,
                };
            // Where the addresses that the steps copy end up depends on the number of rounds.
            if moves_addresses && repeat.is_some() {
                return Ok(false);
            }
            let mut graphs = recording.graphs.lock();
            let plan =
                Plan { steps, edges, version: recording.version, addresses, repeat, releases };
            let Some(graph) = graphs[usize::from(repeat.is_some())].prepare(self.driver(), plan)?
            else {
                return Ok(false);
            };
            claim.describe(
                "replay",
                if repeat.is_some() { "replay in a loop" } else { "replay" },
                0,
            );
            footprint.kernels.iter().for_each(|kernel| claim.suspect(kernel));
            // SAFETY: the caller's promise; the graph has the addresses of the claim's uses.
            unsafe { claim.queue(Op::Graph(graph)) }?;
            drop(graphs);
            claim.end().map(|()| true)
        })
    }

    /// # Safety
    /// As for `replay`.
    unsafe fn run_steps(&self, recording: &Recording) -> Result<()> {
        // A repair of the guards writes whole buffers.
        let whole = |uses: &mut Uses<'_>| {
            for (span, _) in &recording.footprint().uses {
                uses.whole(span, true).map_err(|error| recording.names.explain(error, span))?;
            }
            uses.follow_links(true);
            Ok(())
        };
        let _turn = match self.engine().reserve(false, whole) {
            Err(error) if error.is_out_of_memory() => None,
            turn => Some(turn?),
        };
        // SAFETY: the caller's promise.
        recording.steps.iter().try_for_each(|step| unsafe { self.run_step(recording, step) })
    }

    /// # Safety
    /// As for `replay`.
    pub(super) unsafe fn run_step(&self, recording: &Recording, step: &Step) -> Result<()> {
        let (engine, checking) = (self.engine(), self.core().check != Check::Off);
        let kernel = step.kernel().map(|kernel| &kernel.signature().name).filter(|_| checking);
        let hidden = (step.order == Order::Everything).then(|| recording.hidden.values());
        let footprint = Footprint::of(std::slice::from_ref(step), hidden.into_iter().flatten());
        let (used, watch) = engine.retrying_with_room(|| {
            let (mut claim, (addresses, used, watch)) =
                engine.acquire(self.for_work()?, |uses| {
                    let (addresses, _) = footprint.declare(uses, &recording.names)?;
                    uses.follow_links(checking);
                    let watch = kernel.and_then(|kernel| self.watch(uses, kernel, 0));
                    Ok((addresses, if checking { uses.spans() } else { vec![] }, watch))
                })?;
            footprint.kernels.iter().for_each(|kernel| claim.suspect(kernel));
            let node = step.node(|span| addresses.of(span));
            // SAFETY: the caller's promise; the node has the addresses of the claim's uses.
            node.with_op(|op| unsafe { claim.queue(op.under(watch.as_ref())) })?;
            claim.end().map(|()| (used, watch))
        })?;
        match (kernel, &step.command) {
            (Some(kernel), _) => self.check_kernel(&used, kernel, watch.as_ref()),
            (_, Command::Foreign(_)) if checking => {
                self.check_work(&used, "the code that borrowed it")
            }
            _ => Ok(()),
        }
    }
}
