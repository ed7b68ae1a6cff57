//! Ways to copy the many equally long runs of strided memory, each suited to some lengths of run.
//! All of them copy bytes without reading them as values, since some may be padding.

use super::memcpy::Memcpy;
use std::mem::MaybeUninit;
use std::ptr::copy_nonoverlapping;

const LINE: usize = 64;

pub(super) trait RunCopier {
    /// # Safety
    /// As for `copy_nonoverlapping`, until `finish` has been called. The length suits the copier.
    unsafe fn copy(&mut self, to: *mut u8, from: *const u8, bytes: usize);

    /// Completes the copies.
    ///
    /// # Safety
    /// Their destinations are still writable.
    unsafe fn finish(&mut self) {}
}

/// For any length.
impl RunCopier for Memcpy {
    unsafe fn copy(&mut self, to: *mut u8, from: *const u8, bytes: usize) {
        // SAFETY: the caller's promise.
        unsafe { self(to, from, bytes) }
    }
}

/// For runs of exactly `N` bytes.
pub(super) struct Exact<const N: usize>;

impl<const N: usize> RunCopier for Exact<N> {
    #[inline(always)]
    unsafe fn copy(&mut self, to: *mut u8, from: *const u8, _: usize) {
        // SAFETY: the caller's promise.
        unsafe { copy_nonoverlapping(from, to, N) }
    }
}

/// For runs of `N` to `2 * N` bytes. It copies the first `N` and the last `N`, which may overlap.
pub(super) struct Ends<const N: usize>;

impl<const N: usize> RunCopier for Ends<N> {
    #[inline(always)]
    unsafe fn copy(&mut self, to: *mut u8, from: *const u8, bytes: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            copy_nonoverlapping(from, to, N);
            copy_nonoverlapping(from.add(bytes - N), to.add(bytes - N), N);
        }
    }
}

/// For runs of any length, through the cache. The source has gaps if `PACK`, and else the destination.
pub(super) struct Cached<const PACK: bool> {
    /// How many bytes ahead to prefetch on the side with gaps. The hardware's prefetcher stops at a gap.
    pub ahead: isize,
}

impl<const PACK: bool> RunCopier for Cached<PACK> {
    #[inline(always)]
    unsafe fn copy(&mut self, to: *mut u8, from: *const u8, bytes: usize) {
        let next = if PACK { from } else { to.cast_const() }.wrapping_offset(self.ahead);
        (0..bytes.min(16 * LINE)).step_by(LINE).for_each(|line| prefetch(next.wrapping_add(line)));
        // SAFETY: the caller's promise.
        unsafe { copy_nonoverlapping(from, to, bytes) }
    }
}

/// For runs of two cache lines or more, around the cache and with one fence for all runs. If
/// `PACK`, each run's destination follows the previous one's, so the line that they share is put
/// together in `line` first: writing part of a line would make the processor read it.
pub(super) struct Streamed<const PACK: bool> {
    /// As in `Cached`.
    ahead: isize,
    line: [MaybeUninit<u8>; 2 * LINE],
    /// Where the previous run ended. Its last `end % LINE` bytes wait at the end of `line`'s first half.
    end: Option<*mut u8>,
}

impl<const PACK: bool> Streamed<PACK> {
    /// `None` on a processor that can't write around the cache.
    pub fn new(ahead: isize) -> Option<Self> {
        can_stream().then_some(Self { ahead, line: [MaybeUninit::uninit(); 2 * LINE], end: None })
    }
}

impl<const PACK: bool> RunCopier for Streamed<PACK> {
    #[inline(always)]
    unsafe fn copy(&mut self, to: *mut u8, from: *const u8, bytes: usize) {
        let head = to.addr().wrapping_neg() % LINE;
        let tail = (bytes - head) % LINE;
        let body = bytes - head - tail;
        let middle = self.line.as_mut_ptr().cast::<u8>().wrapping_add(LINE);
        // SAFETY: the caller's promise. Head, body and tail tile the run, and the body is whole lines.
        // With an `end`, the line before the body is the last run's tail and this one's head.
        unsafe {
            if !PACK {
                let next = to.wrapping_offset(self.ahead);
                prefetch(next);
                prefetch(next.wrapping_add(bytes - 1));
                copy_nonoverlapping(from, to, head);
                stream(to.add(head), from.add(head), body, 2048);
                return copy_nonoverlapping(from.add(head + body), to.add(head + body), tail);
            }
            prefetch(from.wrapping_offset(self.ahead));
            prefetch(from.add(bytes - 1).wrapping_offset(self.ahead));
            if self.end.is_none() {
                copy_nonoverlapping(from, to, head);
            } else if head > 0 {
                copy_nonoverlapping(from, middle, LINE);
                stream(to.add(head).sub(LINE), middle.add(head).sub(LINE), LINE, 0);
            }
            stream(to.add(head), from.add(head), body, self.ahead);
            copy_nonoverlapping(from.add(bytes - LINE), middle.sub(LINE), LINE);
            self.end = Some(to.add(bytes));
        }
    }

    unsafe fn finish(&mut self) {
        if let Some(end) = self.end.take() {
            let tail = end.addr() % LINE;
            // SAFETY: the caller's promise; those are the last run's last bytes.
            unsafe {
                copy_nonoverlapping(self.line[LINE - tail..].as_ptr().cast(), end.sub(tail), tail)
            };
        }
        fence();
    }
}

#[cfg(target_arch = "x86_64")]
use x86::{can_stream, fence, prefetch, stream};

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch, _mm_sfence};

    pub fn can_stream() -> bool {
        std::arch::is_x86_feature_detected!("avx2")
    }

    #[inline(always)]
    pub fn prefetch(address: *const u8) {
        // SAFETY: a prefetch can't fault, whatever the address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }

    /// Puts the stores of `stream` before whatever comes next.
    pub fn fence() {
        // SAFETY: every x86-64 has it.
        unsafe { _mm_sfence() }
    }

    /// Copies whole lines, and prefetches what lies `ahead` of the source.
    ///
    /// # Safety
    /// As for `copy_nonoverlapping`, if `can_stream`. `to` and `bytes` are positive multiples of 64, and
    /// `fence` comes before the destination is used.
    #[inline(always)]
    pub unsafe fn stream(to: *mut u8, from: *const u8, bytes: usize, ahead: isize) {
        // SAFETY: the caller's promise.
        unsafe {
            std::arch::asm!(
                "2:",
                "prefetcht0 [rsi + rdx]",
                "vmovdqu ymm0, [rsi]",
                "vmovdqu ymm1, [rsi + 32]",
                "vmovntdq [rdi], ymm0",
                "vmovntdq [rdi + 32], ymm1",
                "add rsi, 64",
                "add rdi, 64",
                "sub rcx, 64",
                "jnz 2b",
                "vzeroupper",
                inout("rdi") to => _,
                inout("rsi") from => _,
                inout("rcx") bytes => _,
                in("rdx") ahead,
                clobber_abi("C"),
                options(nostack),
            );
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
use portable::{can_stream, fence, prefetch, stream};

#[cfg(not(target_arch = "x86_64"))]
mod portable {
    pub fn can_stream() -> bool {
        false
    }

    pub fn prefetch(_: *const u8) {}

    pub fn fence() {}

    /// # Safety
    /// As for `copy_nonoverlapping`.
    pub unsafe fn stream(to: *mut u8, from: *const u8, bytes: usize, _: isize) {
        // SAFETY: the caller's promise.
        unsafe { std::ptr::copy_nonoverlapping(from, to, bytes) }
    }
}
