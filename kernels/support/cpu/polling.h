// Lets a block's other threads run wherever one may be waiting for them: at `volatile` accesses, atomics,
// fences and sleeps.
#pragma once

namespace devsession_cpu {

// A thread gives way after this many atomics and fences, since a switch costs more than one of them.
constexpr unsigned polls_per_pause = 256;

DEVSESSION_OPAQUE __attribute__((noinline)) inline void
give_way_now(Reason reason, const volatile void* place, unsigned long long seen, const void* code) {
    const unsigned site = (const char*)code - &devsession_anchor + (1u << 31);
    const unsigned long long digest = (seen * 0x9e3779b97f4a7c15 + (size_t)place) * 0x9e3779b97f4a7c15 + site;
    const bool seems_idle = wait_here(reason, site, digest, (size_t)place).mask;
    if (reason == pause) block->polls = seems_idle ? polls_per_pause - 1 : 0;
}

// The registers go on the stack, where the scheduler looks for any change in the thread.
DEVSESSION_OPAQUE __attribute__((noinline)) inline void
give_way(Reason reason, const volatile void* place, size_t bytes, const void* code) {
    __builtin_unwind_init();
    unsigned long long seen = 0;
    for (size_t i = 0; i < bytes && i < 8; ++i) seen = seen << 8 | ((const volatile unsigned char*)place)[i];
    give_way_now(reason, place, seen, code);
    asm volatile("");
}

// Comes before an atomic, or with no bytes before a fence.
DEVSESSION_OPAQUE __attribute__((noinline)) inline void poll(const volatile void* place, size_t bytes, unsigned kind) {
    const void* code = __builtin_return_address(0);
    if (bytes && (size_t)place & (bytes - 1)) block->fail(block, "a misaligned address", nullptr, 0, code);
    if (++block->polls == polls_per_pause) give_way(pause, place, bytes, code);
    DEVSESSION_WATCH(if (bytes) devsession_watch_access(place, bytes, kind | devsession_is_atomic, code));
}

// A warp's lanes take each `volatile` access together, as they do on a GPU.
DEVSESSION_INLINED void take_step(void* place, size_t bytes, unsigned kind) {
    if (place >= __builtin_frame_address(0) && place < block->stack_top) return;
    const void* code = __builtin_return_address(0);
    give_way(step, place, kind == devsession_reads ? bytes : 0, code);
    DEVSESSION_WATCH(devsession_watch_access(place, bytes, kind | devsession_is_atomic, code));
}

} // namespace devsession_cpu

DEVSESSION_OPAQUE inline void __nanosleep(unsigned) { devsession_cpu::give_way(devsession_cpu::pause, nullptr, 0, nullptr); }

DEVSESSION_OPAQUE inline void __threadfence() {
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    DEVSESSION_WATCH(devsession_watch_fence());
    devsession_cpu::poll(nullptr, 0, devsession_reads);
}
inline void __threadfence_block() { __threadfence(); }
inline void __threadfence_system() { __threadfence(); }

// The compiler calls these before each `volatile` access, and declares their names itself.
#ifdef DEVSESSION_INSTRUMENTED
#define DEVSESSION_STEP(name, bytes, kind)                                    \
    DEVSESSION_OPAQUE void devsession_##name(void*) asm("__tsan_" #name);     \
    DEVSESSION_OPAQUE void devsession_##name(void* place) { devsession_cpu::take_step(place, bytes, kind); }
#define DEVSESSION_STEPS(bytes)                                               \
    DEVSESSION_STEP(volatile_read##bytes, bytes, devsession_reads)            \
    DEVSESSION_STEP(volatile_write##bytes, bytes, devsession_writes)          \
    DEVSESSION_STEP(unaligned_volatile_read##bytes, bytes, devsession_reads)  \
    DEVSESSION_STEP(unaligned_volatile_write##bytes, bytes, devsession_writes)
DEVSESSION_STEPS(1) DEVSESSION_STEPS(2) DEVSESSION_STEPS(4) DEVSESSION_STEPS(8) DEVSESSION_STEPS(16)
#undef DEVSESSION_STEPS
#undef DEVSESSION_STEP
void devsession_start() asm("__tsan_init");
void devsession_start() {}
#endif
