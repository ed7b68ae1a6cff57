// Atomics, for the types that a GPU has them for. They are real, since blocks run on several cores.
#pragma once

namespace devsession_cpu {
template <class T> inline T update(T* place, T value, T (*join)(T, T)) {
    T old, next;
    __atomic_load(place, &old, __ATOMIC_RELAXED);
    do next = join(old, value);
    while (!__atomic_compare_exchange(place, &old, &next, true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED));
    return old;
}

// A thread that fails may be spinning on another of its block, so it lets the others run.
template <class T> inline T compare_and_swap(T* place, T expected, T value) {
    if (!__atomic_compare_exchange_n(place, &expected, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
        __nanosleep(0);
    return expected;
}

inline unsigned count_up(unsigned old, unsigned last) { return old >= last ? 0 : old + 1; }
inline unsigned count_down(unsigned old, unsigned last) { return old == 0 || old > last ? last : old - 1; }
inline float replace(float, float value) { return value; }
inline double add(double x, double y) { return x + y; }
// In global memory, a GPU's atomic sum of floats takes subnormal numbers as zero.
inline float add(float x, float y) { return flushed(flushed(x) + flushed(y)); }
} // namespace devsession_cpu

#define DEVSESSION_ATOMIC(name, T, old)                                     \
    inline T name(T* place, T value) { return old; }                        \
    inline T name##_block(T* place, T value) { return name(place, value); } \
    inline T name##_system(T* place, T value) { return name(place, value); }
#define DEVSESSION_NATIVE(name, T, operation) \
    DEVSESSION_ATOMIC(name, T, __atomic_##operation(place, value, __ATOMIC_SEQ_CST))
#define DEVSESSION_LOOPED(name, T, join) DEVSESSION_ATOMIC(name, T, devsession_cpu::update<T>(place, value, join))
#define DEVSESSION_BITWISE(T)                  \
    DEVSESSION_LOOPED(atomicMin, T, min)       \
    DEVSESSION_LOOPED(atomicMax, T, max)       \
    DEVSESSION_NATIVE(atomicAnd, T, fetch_and) \
    DEVSESSION_NATIVE(atomicOr, T, fetch_or)   \
    DEVSESSION_NATIVE(atomicXor, T, fetch_xor)
#define DEVSESSION_CAS(name, T) \
    inline T name(T* place, T expected, T value) { return devsession_cpu::compare_and_swap(place, expected, value); }
#define DEVSESSION_WORD(T)                     \
    DEVSESSION_BITWISE(T)                      \
    DEVSESSION_CAS(atomicCAS, T)               \
    DEVSESSION_CAS(atomicCAS_block, T)         \
    DEVSESSION_CAS(atomicCAS_system, T)        \
    DEVSESSION_NATIVE(atomicAdd, T, fetch_add) \
    DEVSESSION_NATIVE(atomicExch, T, exchange_n)
DEVSESSION_WORD(int)
DEVSESSION_WORD(unsigned)
DEVSESSION_WORD(unsigned long long)
DEVSESSION_BITWISE(long long)
DEVSESSION_CAS(atomicCAS, unsigned short)
DEVSESSION_NATIVE(atomicSub, int, fetch_sub)
DEVSESSION_NATIVE(atomicSub, unsigned, fetch_sub)
DEVSESSION_LOOPED(atomicInc, unsigned, devsession_cpu::count_up)
DEVSESSION_LOOPED(atomicDec, unsigned, devsession_cpu::count_down)
DEVSESSION_LOOPED(atomicAdd, float, devsession_cpu::add)
DEVSESSION_LOOPED(atomicAdd, double, devsession_cpu::add)
DEVSESSION_LOOPED(atomicExch, float, devsession_cpu::replace)
#undef DEVSESSION_WORD
#undef DEVSESSION_CAS
#undef DEVSESSION_BITWISE
#undef DEVSESSION_LOOPED
#undef DEVSESSION_NATIVE
#undef DEVSESSION_ATOMIC
