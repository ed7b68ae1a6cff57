//! What the checking modes do: paint and inspect guard zones, poison memory, and list leaks.

use super::buffer_info::BufferInfo;
use super::check::{Check, GUARD_BYTES, report};
use super::stream::Stream;
use crate::backend::Op;
use crate::engine::{Access, Claim, Entry, Origin, Uses};
use crate::types::handle::Span;
use crate::types::watch::{Given, Watch};
use crate::{Error, Result};
use std::sync::{Arc, OnceLock};

const GUARD: u8 = 0xa5;
const FREED: u8 = 0xdd;

impl Stream {
    /// Paints a new buffer and its guards, and frees it if that fails.
    #[cold]
    pub(crate) fn poison_new(&self, span: &Span) -> Result<()> {
        let poison = || {
            let (mut claim, address) =
                self.engine().acquire(self.in_engine(), |uses| uses.buffer(span, true))?;
            // SAFETY: the guards belong to the buffer's piece, and are ordered with all of the buffer.
            unsafe {
                claim.queue(Op::fill_bytes(
                    address - GUARD_BYTES as u64,
                    span.bytes + 2 * GUARD_BYTES,
                    GUARD,
                ))?;
                claim.queue(Op::Poison { to: address, bytes: span.bytes })?;
            }
            self.engine().set_guarded(span).and(claim.end())
        };
        poison().inspect_err(|_| _ = self.engine().free(span))
    }

    /// Paints a buffer that is being freed, unless it is not the pool's or something may still use it. The
    /// claim writes all of it.
    pub(crate) fn poison_freed(&self, claim: &mut Claim<'_>, span: &Span) -> Result<()> {
        let is_in_use = |entry: &Entry| entry.is_leased() || entry.is_like_cuda_malloc();
        match self
            .engine()
            .inspect(span, |entry, _| (entry.origin, entry.address, is_in_use(entry)))?
        {
            // SAFETY: it writes exactly the buffer.
            (Origin::Pool(..), address, false) => unsafe {
                claim.queue(Op::fill_bytes(address, span.bytes, FREED))
            },
            _ => Ok(()),
        }
    }

    /// Frees the buffer, whatever is found in its guards.
    #[cold]
    pub(crate) fn free_guarded(&self, span: &Span) -> Result<()> {
        if self.engine().leave_to_recordings(span)? {
            return Ok(());
        }
        let audit = self.check_guards(span, None);
        let freed = match self.engine().acquire(self.in_engine(), |uses| uses.last_use(span, true))
        {
            Ok((mut claim, _)) => self.poison_freed(&mut claim, span).and(claim.free(span, None)),
            Err(error) => self.engine().free(span).and(Err(error)),
        };
        audit.and(freed)
    }

    /// What to check of a kernel whose uses have been declared, with links followed one by one. The first
    /// `direct` of them are its arguments'.
    #[cold]
    pub(crate) fn watch(
        &self,
        uses: &Uses<'_>,
        kernel: &Arc<str>,
        direct: usize,
    ) -> Option<Arc<Watch>> {
        if self.device().is_gpu() {
            return None;
        }
        let used: Vec<_> =
            uses.entries().filter(|(entry, _)| entry.origin != Origin::Module).collect();
        let describe = |(index, &(entry, access)): (usize, &(&Entry, &Access))| {
            let (range, extras) = (&access.range, entry.extras.as_deref());
            let whole = match entry.origin {
                Origin::Variable { .. } => {
                    format!("the variable `{}`", entry.label().unwrap_or_default())
                }
                Origin::Pinned(_) => entry.name(),
                _ => BufferInfo::of(entry).to_string(),
            };
            let is_alone =
                || used.iter().filter(|(other, _)| other.serial == entry.serial).count() == 1;
            Given {
                addresses: entry.address + range.start as u64..entry.address + range.end as u64,
                write: access.write,
                name: if range.len() == entry.bytes {
                    whole
                } else {
                    format!("the slice at bytes {range:?} of {whole}")
                },
                is_written_unseen: extras
                    .is_none_or(|extras| extras.was_lent || !extras.exposures.is_empty()),
                rows: extras
                    .and_then(|extras| extras.rows)
                    .filter(|_| index < direct && range.len() == entry.bytes && is_alone()),
            }
        };
        let given = used.iter().enumerate().map(describe).collect();
        Some(Arc::new(Watch { kernel: kernel.clone(), given, finding: OnceLock::new() }))
    }

    /// Like `check_work`, for a kernel that may have been watched.
    pub(crate) fn check_kernel(
        &self,
        used: &[Span],
        kernel: &str,
        watch: Option<&Arc<Watch>>,
    ) -> Result<()> {
        let guards = self.check_work(used, &format!("kernel `{kernel}`"));
        watch.and_then(|watch| watch.finding.get()).map_or(guards, |finding| Err(finding.clone()))
    }

    /// Waits for the stream, then looks at the guards of what `culprit` used.
    pub(crate) fn check_work(&self, used: &[Span], culprit: &str) -> Result<()> {
        self.synchronize()?;
        self.check_all(used, Some(culprit))
    }

    /// Looks at the guards of the buffers on which other code launches without the session.
    pub(crate) fn check_exposed(&self) -> Result<()> {
        if self.core().check != Check::Guards {
            return Ok(());
        }
        let exposed =
            self.live(|entry| entry.exposures().iter().any(|exposure| exposure.is_for_good()))?;
        self.check_all(&Vec::from_iter(exposed.into_iter().map(|(span, _)| span)), None)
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

    /// Reports a damaged guard of the span's buffer once, and repairs it. Only that counts as a write.
    pub(crate) fn check_guards(&self, span: &Span, culprit: Option<&str>) -> Result<()> {
        let (whole, guarded, info) = self.engine().inspect(span, |entry, whole| {
            // Nothing has written a spilled buffer since its guards were last looked at.
            let guarded = entry.extras.as_ref().is_some_and(|extras| extras.guarded)
                && entry.origin != Origin::Spilled;
            (whole, guarded, BufferInfo::of(entry))
        })?;
        if !guarded {
            return Ok(());
        }
        let (mut claim, address) =
            self.engine().acquire(self.in_engine(), |uses| uses.buffer(&whole, false))?;
        let zones = |address| [address + whole.bytes as u64, address - GUARD_BYTES as u64];
        let mut found = [[0u8; GUARD_BYTES]; 2];
        let queued = zones(address).into_iter().zip(&mut found).try_for_each(|(from, to)| {
            // SAFETY: the claim keeps the piece, and `found` is not touched until after the wait.
            unsafe { claim.queue(Op::Download { to: to.as_mut_ptr(), from, bytes: GUARD_BYTES }) }
        });
        claim.drain().and(queued)?;

        let damaged = |byte: &u8| *byte != GUARD;
        let after = found[0].iter().rposition(damaged).map(|last| (last + 1, "past the end"));
        let before = found[1]
            .iter()
            .position(damaged)
            .map(|first| (GUARD_BYTES - first, "before the start"));
        claim.end()?;
        let Some((reach, side)) = after.or(before) else { return Ok(()) };
        let (mut claim, address) =
            self.engine().acquire(self.in_engine(), |uses| uses.buffer(&whole, true))?;
        for zone in zones(address) {
            // SAFETY: the claim keeps the piece.
            unsafe { claim.queue(Op::fill_bytes(zone, GUARD_BYTES, GUARD)) }?;
        }
        claim.end()?;
        let culprit = culprit.unwrap_or("a foreign or undeclared kernel");
        let amount = match reach {
            1 => "1 byte".into(),
            GUARD_BYTES => format!("{GUARD_BYTES} bytes or more"),
            _ => format!("{reach} bytes"),
        };
        Err(Error::Overrun { report: format!("{culprit} wrote {amount} {side} of {info}") })
    }

    /// Lists what was left with the session and never freed, and looks at all guards a last time.
    pub(crate) fn audit(&self) -> Result<()> {
        if self.core().check == Check::Off {
            return Ok(());
        }
        let left = self.live(|entry| !entry.has_owner)?;
        left.iter().for_each(|(_, info)| report(format_args!("never freed: {info}")));
        self.check_all(
            &self.live(|_| true)?.into_iter().map(|(span, _)| span).collect::<Vec<_>>(),
            None,
        )
    }
}
