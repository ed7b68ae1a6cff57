// Atomics, for the types that a GPU has them for. They are real, since blocks run on several cores.
#pragma once

namespace devsession_cpu {
template <class T, class Update> inline T update(T* place, Update next_of) {
    T old, next;
    __atomic_load(place, &old, __ATOMIC_RELAXED);
    do next = next_of(old);
    while (!__atomic_compare_exchange(place, &old, &next, true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED));
    return old;
}

// A thread that fails may be spinning on another of its block, so it lets the others run.
template <class T> inline T compare_and_swap(T* place, T expected, T value) {
    if (!__atomic_compare_exchange_n(place, &expected, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
        __nanosleep(0);
    return expected;
}
} // namespace devsession_cpu

#define DEVSESSION_ATOMIC(name, T, next)                                                        \
    inline T name(T* place, T value) {                                                          \
        return devsession_cpu::update(place, [value](T old) -> T { return next; });             \
    }                                                                                           \
    inline T name##_block(T* place, T value) { return name(place, value); }                     \
    inline T name##_system(T* place, T value) { return name(place, value); }
#define DEVSESSION_BITWISE(T)                        \
    DEVSESSION_ATOMIC(atomicMin, T, min(old, value)) \
    DEVSESSION_ATOMIC(atomicMax, T, max(old, value)) \
    DEVSESSION_ATOMIC(atomicAnd, T, old & value)     \
    DEVSESSION_ATOMIC(atomicOr, T, old | value)      \
    DEVSESSION_ATOMIC(atomicXor, T, old ^ value)
#define DEVSESSION_CAS(T) \
    inline T atomicCAS(T* place, T expected, T value) { return devsession_cpu::compare_and_swap(place, expected, value); }
#define DEVSESSION_WORD(T)                       \
    DEVSESSION_BITWISE(T)                        \
    DEVSESSION_CAS(T)                            \
    DEVSESSION_ATOMIC(atomicAdd, T, old + value) \
    DEVSESSION_ATOMIC(atomicExch, T, value)
DEVSESSION_WORD(int)
DEVSESSION_WORD(unsigned)
DEVSESSION_WORD(unsigned long long)
DEVSESSION_BITWISE(long long)
DEVSESSION_CAS(unsigned short)
DEVSESSION_ATOMIC(atomicSub, int, old - value)
DEVSESSION_ATOMIC(atomicSub, unsigned, old - value)
DEVSESSION_ATOMIC(atomicInc, unsigned, old >= value ? 0 : old + 1)
DEVSESSION_ATOMIC(atomicDec, unsigned, old == 0 || old > value ? value : old - 1)
DEVSESSION_ATOMIC(atomicAdd, float, old + value)
DEVSESSION_ATOMIC(atomicAdd, double, old + value)
DEVSESSION_ATOMIC(atomicExch, float, value)
#undef DEVSESSION_WORD
#undef DEVSESSION_CAS
#undef DEVSESSION_BITWISE
#undef DEVSESSION_ATOMIC
