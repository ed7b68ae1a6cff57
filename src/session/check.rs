//! The checking mode, which finds the overruns that a pool would hide.

use super::Stream;
use super::order::Use;
use super::state::Locked;
use super::stats::BufferInfo;
use crate::backend::Op;
use crate::tracking::registry::{Key, Origin};
use crate::types::buffer::Span;
use crate::{Error, Result};
use std::io::Write;

const GUARD_BYTES: usize = 1024;
const GUARD: u8 = 0xa5;
/// Reads as NaN in any float, and as -1 in any signed integer.
const NEW: u8 = 0xff;
const FREED: u8 = 0xdd;

/// How closely a session watches its kernels. `DEVSESSION_CHECK` or
/// [`Builder::check`](crate::Builder::check) sets it.
///
/// Both modes wait after each launch, and list on standard error at close what was never freed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Check {
    /// No checks and no cost: the default, and `DEVSESSION_CHECK=0`.
    Off,
    /// `DEVSESSION_CHECK=1`: a write within 1 KiB outside a buffer is an
    /// [`Overrun`](Error::Overrun). New memory is filled with `0xff`, and freed memory with `0xdd`.
    Guards,
    /// `DEVSESSION_CHECK=separate`: each buffer is a driver allocation of its exact size, so that
    /// compute-sanitizer sees what goes outside it.
    Separate,
}

impl Check {
    pub(super) fn from_environment() -> Result<Self> {
        match std::env::var_os("DEVSESSION_CHECK")
            .unwrap_or_default()
            .to_string_lossy()
            .to_lowercase()
            .trim()
        {
            "" | "0" => Ok(Self::Off),
            "1" => Ok(Self::Guards),
            "separate" => Ok(Self::Separate),
            other => Err(Error::invalid(
                "DEVSESSION_CHECK",
                format!("{other:?} is none of `0`, `1` and `separate`"),
            )),
        }
    }

    pub(super) fn guard_bytes(self) -> usize {
        if self == Self::Guards { GUARD_BYTES } else { 0 }
    }
}

/// Tells the user what no caller is left to hear.
pub(super) fn report(message: std::fmt::Arguments<'_>) {
    _ = writeln!(std::io::stderr(), "devsession: {message}");
}

fn paint(to: u64, bytes: usize, byte: u8) -> Op<'static> {
    Op::Fill { to, bytes, pattern: byte.into(), width: 1 }
}

impl Stream {
    pub(super) fn poison_new(&self, state: &mut Locked<'_>, key: Key) -> Result<()> {
        let (address, bytes) = (state.buffers[key].address, state.buffers[key].bytes);
        let uses = [state.using_whole(key, true)];
        // SAFETY: the guards belong to the buffer's piece, and are ordered with all of the buffer.
        unsafe {
            state.run(
                self.index(),
                &uses,
                paint(address - GUARD_BYTES as u64, bytes + 2 * GUARD_BYTES, GUARD),
            )?;
            state.run(self.index(), &uses, paint(address, bytes, NEW)).map(drop)
        }
    }

    pub(super) fn poison_freed(&self, state: &mut Locked<'_>, key: Key) -> Result<()> {
        let (entry, uses) = (&state.buffers[key], [state.using_whole(key, true)]);
        let op = paint(entry.address, entry.bytes, FREED);
        // SAFETY: it writes exactly the buffer, which the caller found unclaimed.
        unsafe { state.run(self.index(), &uses, op) }.map(drop)
    }

    /// Waits for the stream, then looks at the guards of what `culprit` used.
    pub(super) fn check_work(&self, state: Locked<'_>, uses: &[Use], culprit: &str) -> Result<()> {
        let spans: Vec<_> = uses.iter().map(|used| state.buffers.whole(used.key)).collect();
        drop(state);
        self.synchronize()?;
        self.check_all(&spans, Some(culprit))
    }

    /// Looks at every guard, so that all are repaired, and returns the first finding.
    fn check_all(&self, spans: &[Span], culprit: Option<&str>) -> Result<()> {
        let mut outcome = Ok(());
        for span in spans {
            match self.check_guards(span, culprit) {
                Err(Error::Freed) => {}
                found => outcome = outcome.and(found),
            }
        }
        outcome
    }

    /// Reports a damaged guard of the span's buffer once, and repairs it.
    pub(super) fn check_guards(&self, span: &Span, culprit: Option<&str>) -> Result<()> {
        let (whole, info) = {
            let state = self.core().lock()?;
            let key = state.buffers.resolve(span)?;
            if !matches!(state.buffers[key].origin, Origin::Pool(_)) {
                return Ok(());
            }
            (state.buffers.whole(key), BufferInfo::of(&state.buffers[key]))
        };
        let (claim, driver, queue) = (self.claim(&whole, true)?, &self.core().driver, self.queue());
        let zones = [claim.address + whole.bytes as u64, claim.address - GUARD_BYTES as u64];
        let mut found = [[0u8; GUARD_BYTES]; 2];
        let queued = zones.iter().zip(&mut found).try_for_each(|(&from, to)| {
            // SAFETY: the claim keeps the piece, and `found` is not touched until after the wait.
            unsafe {
                driver.enqueue(
                    queue.raw,
                    Op::Download { to: to.as_mut_ptr(), from, bytes: GUARD_BYTES },
                )
            }
        });
        driver.drain(queue).and(queued)?;

        let damaged = |byte: &u8| *byte != GUARD;
        let after = found[0].iter().rposition(damaged).map(|last| (last + 1, "past the end"));
        let before = found[1]
            .iter()
            .position(damaged)
            .map(|first| (GUARD_BYTES - first, "before the start"));
        let Some((reach, side)) = after.or(before) else { return claim.finished() };
        for zone in zones {
            // SAFETY: the claim keeps the piece.
            unsafe { driver.enqueue(queue.raw, paint(zone, GUARD_BYTES, GUARD)) }?;
        }
        claim.queued()?;
        let culprit = culprit.unwrap_or("a foreign or undeclared kernel");
        let amount = match reach {
            1 => "1 byte".into(),
            GUARD_BYTES => format!("{GUARD_BYTES} bytes or more"),
            _ => format!("{reach} bytes"),
        };
        Err(Error::Overrun { report: format!("{culprit} wrote {amount} {side} of {info}") })
    }

    /// Lists what was never freed, and looks at its guards a last time.
    pub(super) fn audit(&self) -> Result<()> {
        if self.core().check == Check::Off {
            return Ok(());
        }
        let live = self.core().lock()?.live_buffers();
        live.iter().for_each(|(_, info)| report(format_args!("never freed: {info}")));
        self.check_all(&live.into_iter().map(|(span, _)| span).collect::<Vec<_>>(), None)
    }
}
