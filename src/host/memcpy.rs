//! Copies of bytes that may include a struct's padding.

/// A copying function, which takes the destination, the source and the number of bytes.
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
    if bytes >= 4096 && std::arch::is_x86_feature_detected!("avx2") {
        let head = to.align_offset(64);
        let body = (bytes - head) / 128 * 128;
        let tail = head + body;
        // SAFETY: the three parts tile the caller's range, and the body is aligned and not empty.
        unsafe {
            cached(to, from, head);
            stream_avx2(to.add(head), from.add(head), body);
            cached(to.add(tail), from.add(tail), bytes - tail);
        }
        return;
    }
    // SAFETY: the caller's promise.
    unsafe { cached(to, from, bytes) }
}

/// Assembly rather than intrinsics, which would read padding as integers.
///
/// # Safety
/// As for `streaming`; `to` is aligned to 32, and `bytes` is a positive multiple of 128.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn stream_avx2(to: *mut u8, from: *const u8, bytes: usize) {
    // SAFETY: the caller's promise. The fence puts the stores before whatever is queued next.
    unsafe {
        std::arch::asm!(
            "2:",
            "prefetcht0 [rsi + 2048]",
            "prefetcht0 [rsi + 2112]",
            "vmovdqu ymm0, [rsi]",
            "vmovdqu ymm1, [rsi + 32]",
            "vmovdqu ymm2, [rsi + 64]",
            "vmovdqu ymm3, [rsi + 96]",
            "vmovntdq [rdi], ymm0",
            "vmovntdq [rdi + 32], ymm1",
            "vmovntdq [rdi + 64], ymm2",
            "vmovntdq [rdi + 96], ymm3",
            "add rsi, 128",
            "add rdi, 128",
            "sub rcx, 128",
            "jnz 2b",
            "sfence",
            "vzeroupper",
            inout("rdi") to => _,
            inout("rsi") from => _,
            inout("rcx") bytes => _,
            clobber_abi("C"),
            options(nostack),
        );
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn streaming_copies_exactly_its_range_at_any_alignment() {
        let from: Vec<u8> = (0..5000u32).map(|index| (index % 251) as u8 + 1).collect();
        for skew in 0..70 {
            for bytes in [0, 1, 4095, 4096, 4097, 4223, 4224, 4900] {
                let mut to = vec![0; 5100];
                // SAFETY: both ranges are inside their vectors.
                unsafe { super::streaming(to.as_mut_ptr().add(skew), from.as_ptr().add(3), bytes) };
                assert_eq!(to[skew..skew + bytes], from[3..3 + bytes]);
                assert_eq!(to.iter().filter(|&&byte| byte != 0).count(), bytes);
            }
        }
    }
}
