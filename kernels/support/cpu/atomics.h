// Atomics, for the types that a GPU has them for. They are real, since blocks run on several cores.
#pragma once

namespace devsession_cpu {
template <class T> DEVSESSION_OPAQUE inline T update_now(T* place, T value, T (*join)(T, T)) {
    T old, next;
    __atomic_load(place, &old, __ATOMIC_RELAXED);
    do next = join(old, value);
    while (!__atomic_compare_exchange(place, &old, &next, true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED));
    return old;
}
template <class T> DEVSESSION_INLINED T update(T* place, T value, T (*join)(T, T), unsigned kind = devsession_updates) {
    return poll(place, sizeof(T), kind), update_now(place, value, join);
}

template <class T> DEVSESSION_OPAQUE inline T compare_and_swap(T* place, T expected, T value) {
    return __atomic_compare_exchange_n(place, &expected, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST), expected;
}

#define DEVSESSION_NATIVE(operation) \
    template <class T> DEVSESSION_OPAQUE inline T operation(T* place, T value) { return __atomic_##operation(place, value, __ATOMIC_SEQ_CST); }
DEVSESSION_NATIVE(fetch_add) DEVSESSION_NATIVE(fetch_sub) DEVSESSION_NATIVE(exchange_n)
DEVSESSION_NATIVE(fetch_and) DEVSESSION_NATIVE(fetch_or) DEVSESSION_NATIVE(fetch_xor)
#undef DEVSESSION_NATIVE

inline unsigned count_up(unsigned old, unsigned last) { return old >= last ? 0 : old + 1; }
inline unsigned count_down(unsigned old, unsigned last) { return old == 0 || old > last ? last : old - 1; }
inline float replace(float, float value) { return value; }
inline double add(double x, double y) { return x + y; }
// In global memory, a GPU's atomic sum of floats takes subnormal numbers as zero.
inline float add(float x, float y) { return flushed(flushed(x) + flushed(y)); }
} // namespace devsession_cpu

#define DEVSESSION_ATOMIC(name, T, old)                                     \
    DEVSESSION_INLINED T name(T* place, T value) { return old; }                        \
    DEVSESSION_INLINED T name##_block(T* place, T value) { return name(place, value); } \
    DEVSESSION_INLINED T name##_system(T* place, T value) { return name(place, value); }
#define DEVSESSION_POLLED(kind, ...) (devsession_cpu::poll(place, sizeof *place, kind), devsession_cpu::__VA_ARGS__)
#define DEVSESSION_NATIVE(name, T, operation) DEVSESSION_ATOMIC(name, T, DEVSESSION_POLLED(devsession_updates, operation(place, value)))
#define DEVSESSION_LOOPED(name, T, join) DEVSESSION_ATOMIC(name, T, devsession_cpu::update<T>(place, value, join))
#define DEVSESSION_BITWISE(T)                  \
    DEVSESSION_LOOPED(atomicMin, T, min)       \
    DEVSESSION_LOOPED(atomicMax, T, max)       \
    DEVSESSION_NATIVE(atomicAnd, T, fetch_and) \
    DEVSESSION_NATIVE(atomicOr, T, fetch_or)   \
    DEVSESSION_NATIVE(atomicXor, T, fetch_xor)
#define DEVSESSION_CAS(name, T) \
    DEVSESSION_INLINED T name(T* place, T expected, T value) { return DEVSESSION_POLLED(devsession_updates, compare_and_swap(place, expected, value)); }
#define DEVSESSION_WORD(T)                     \
    DEVSESSION_BITWISE(T)                      \
    DEVSESSION_CAS(atomicCAS, T)               \
    DEVSESSION_CAS(atomicCAS_block, T)         \
    DEVSESSION_CAS(atomicCAS_system, T)        \
    DEVSESSION_NATIVE(atomicAdd, T, fetch_add) \
    DEVSESSION_ATOMIC(atomicExch, T, DEVSESSION_POLLED(devsession_writes, exchange_n(place, value)))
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
DEVSESSION_ATOMIC(atomicExch, float, devsession_cpu::update(place, value, devsession_cpu::replace, devsession_writes))
#undef DEVSESSION_WORD
#undef DEVSESSION_CAS
#undef DEVSESSION_BITWISE
#undef DEVSESSION_LOOPED
#undef DEVSESSION_NATIVE
#undef DEVSESSION_POLLED
#undef DEVSESSION_ATOMIC
