//! Copies of bytes that may include a struct's padding.

/// To, from, and how many bytes.
pub(crate) type Memcpy = unsafe fn(*mut u8, *const u8, usize);

/// Makes the allocation at `start` count as initialised, whatever it was before: the compiler must
/// assume that the empty assembly wrote it. So padding can later be read as any element.
#[inline]
pub(crate) fn freeze(start: *mut u8) {
    // SAFETY: the assembly does nothing.
    unsafe {
        std::arch::asm!("/* {0} */", in(reg) start as usize, options(nostack, preserves_flags))
    };
}

/// Copies through the cache, and freezes the destination.
///
/// # Safety
/// As for `std::ptr::copy_nonoverlapping`.
#[inline]
pub(crate) unsafe fn cached(to: *mut u8, from: *const u8, bytes: usize) {
    // SAFETY: the caller's promise.
    unsafe { std::ptr::copy_nonoverlapping(from, to, bytes) };
    freeze(to);
}

/// Copies around the cache, which spares reading the destination first. Otherwise like `cached`.
///
/// # Safety
/// As for `std::ptr::copy_nonoverlapping`.
pub(crate) unsafe fn streaming(to: *mut u8, from: *const u8, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("avx2") {
        // SAFETY: the caller's promise.
        return unsafe { x86::streaming(to, from, bytes) };
    }
    // SAFETY: the caller's promise.
    unsafe { cached(to, from, bytes) }
}

/// A copy that leaves the bytes in the cache that the cores share, if this processor has one. The link
/// then reads them without going to memory, but each core is slower than with [`streaming`]. Asking
/// takes microseconds.
pub(crate) fn to_shared_cache() -> Option<Memcpy> {
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("avx2") && x86::has_cldemote() {
        return Some(x86::demoting);
    }
    None
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use super::cached;

    /// Below this, a plain copy is as quick.
    const MIN_BYTES: usize = 4096;

    /// Defines a copy whose loop stores with `$store`, and then does `$hint`s. It is assembly rather
    /// than intrinsics, which would read padding as integers.
    macro_rules! copy {
        ($name:ident, $store:literal $(, $hint:literal)*) => {
            /// # Safety
            /// As for `cached`, and the processor has AVX2.
            #[target_feature(enable = "avx2")]
            pub unsafe fn $name(to: *mut u8, from: *const u8, bytes: usize) {
                if bytes < MIN_BYTES {
                    // SAFETY: the caller's promise.
                    return unsafe { cached(to, from, bytes) };
                }
                let head = to.align_offset(64);
                let body = (bytes - head) / 128 * 128;
                let tail = head + body;
                // SAFETY: the three parts tile the caller's range, and the body is aligned and not
                // empty. Hints never fault. The fence puts the stores before whatever is queued next.
                unsafe {
                    cached(to, from, head);
                    std::arch::asm!(
                        "2:",
                        "prefetcht0 [rsi + 2048]",
                        "prefetcht0 [rsi + 2112]",
                        "vmovdqu ymm0, [rsi]",
                        "vmovdqu ymm1, [rsi + 32]",
                        "vmovdqu ymm2, [rsi + 64]",
                        "vmovdqu ymm3, [rsi + 96]",
                        concat!($store, " [rdi], ymm0"),
                        concat!($store, " [rdi + 32], ymm1"),
                        concat!($store, " [rdi + 64], ymm2"),
                        concat!($store, " [rdi + 96], ymm3"),
                        $($hint,)*
                        "add rsi, 128",
                        "add rdi, 128",
                        "sub rcx, 128",
                        "jnz 2b",
                        "sfence",
                        "vzeroupper",
                        inout("rdi") to.add(head) => _,
                        inout("rsi") from.add(head) => _,
                        inout("rcx") body => _,
                        clobber_abi("C"),
                        options(nostack),
                    );
                    cached(to.add(tail), from.add(tail), bytes - tail);
                }
            }
        };
    }

    copy!(streaming, "vmovntdq");
    copy!(
        demoting,
        "vmovdqa",
        "prefetchw [rdi + 1024]",
        "prefetchw [rdi + 1088]",
        "cldemote [rdi - 2048]",
        "cldemote [rdi - 1984]"
    );

    /// Without it, that instruction does nothing.
    #[allow(unused_unsafe, reason = "the call is unsafe in older versions of Rust")]
    pub fn has_cldemote() -> bool {
        // SAFETY: every x86-64 processor can be asked.
        unsafe { std::arch::x86_64::__cpuid_count(7, 0) }.ecx >> 25 & 1 == 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_copies_exactly_its_range_at_any_alignment() {
        let from: Vec<u8> = (0..5000u32).map(|index| (index % 251) as u8 + 1).collect();
        for copy in [streaming as Memcpy].into_iter().chain(to_shared_cache()) {
            for skew in 0..70 {
                for bytes in [0, 1, 4095, 4096, 4097, 4223, 4224, 4900] {
                    let mut to = vec![0; 5100];
                    // SAFETY: both ranges are inside their vectors.
                    unsafe { copy(to.as_mut_ptr().add(skew), from.as_ptr().add(3), bytes) };
                    assert_eq!(to[skew..skew + bytes], from[3..3 + bytes]);
                    assert_eq!(to.iter().filter(|&&byte| byte != 0).count(), bytes);
                }
            }
        }
    }
}
