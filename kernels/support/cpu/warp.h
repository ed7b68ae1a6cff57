// Warp functions. Each is one exchange, after which every lane sees what every other brought.
#pragma once

namespace devsession_cpu {
inline unsigned lane() { return thread_rank() % 32; }

// The callers of this are inlined, so that a fault has the user's line.
template <class T> DEVSESSION_INLINED Wait exchange(unsigned mask, T value) {
    if (!(mask >> lane() & 1)) fail("a warp function whose mask leaves out the thread that calls it");
    static_assert(sizeof(T) <= 8, "a warp function takes at most 8 bytes");
    return wait(warp_barrier, mask, bits<unsigned long long>(value));
}

// The types that warp functions take. Narrower ones are promoted, and the rest are refused.
int word(int);
long word(long);
long long word(long long);
unsigned word(unsigned);
unsigned long word(unsigned long);
unsigned long long word(unsigned long long);
float word(float);
double word(double);
template <class T> using Word = decltype(word(*(T*)nullptr));

// The caller's segment of `width` lanes.
inline int first_lane(int width) { return lane() & (32 - width); }
inline int last_lane(int width) { return first_lane(width) | (31 & ~(32 - width)); }

// Reads lane `source`, or the caller's own value if that lane is past its segment or took no part.
template <class T> DEVSESSION_INLINED T shuffle(unsigned mask, T value, int source, int width) {
    const Wait all = exchange(mask, value);
    return source <= last_lane(width) && all.mask >> source & 1 ? bits<T>(all.values[source]) : value;
}

template <class T> inline unsigned lanes_with(const Wait& all, T value) {
    unsigned lanes = 0;
    for (int i = 0; i < 32; ++i)
        if (all.mask >> i & 1 && all.values[i] == bits<unsigned long long>(value)) lanes |= 1u << i;
    return lanes;
}

template <class T, class Join> inline T reduce(unsigned mask, T value, Join join) {
    const Wait all = exchange(mask, value);
    for (unsigned i = 0; i < 32; ++i)
        if (all.mask >> i & 1 && i != lane()) value = join(value, bits<T>(all.values[i]));
    return value;
}
} // namespace devsession_cpu

DEVSESSION_INLINED void __syncwarp(unsigned mask = ~0u) { devsession_cpu::exchange(mask, 0); }

// The lanes that have reached the same call when no other thread can move.
#define __activemask() (devsession_cpu::wait(devsession_cpu::convergence, 0, __COUNTER__).mask)

// A GPU reads only the low five bits of a lane or a distance.
template <class T>
DEVSESSION_INLINED devsession_cpu::Word<T> __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    using namespace devsession_cpu;
    return shuffle<Word<T>>(mask, value, first_lane(width) | (source & 31 & ~(32 - width)), width);
}
template <class T>
DEVSESSION_INLINED devsession_cpu::Word<T> __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
    using namespace devsession_cpu;
    const int source = lane() - delta % 32;
    return shuffle<Word<T>>(mask, value, source < first_lane(width) ? lane() : source, width);
}
template <class T>
DEVSESSION_INLINED devsession_cpu::Word<T> __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
    using namespace devsession_cpu;
    return shuffle<Word<T>>(mask, value, lane() + delta % 32, width);
}
template <class T>
DEVSESSION_INLINED devsession_cpu::Word<T> __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
    using namespace devsession_cpu;
    return shuffle<Word<T>>(mask, value, lane() ^ (flip & 31), width);
}

DEVSESSION_INLINED unsigned __ballot_sync(unsigned mask, int vote) {
    return devsession_cpu::lanes_with(devsession_cpu::exchange(mask, vote != 0), true);
}
DEVSESSION_INLINED int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
DEVSESSION_INLINED int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
inline int __uni_sync(unsigned mask, int vote) {
    const devsession_cpu::Wait all = devsession_cpu::exchange(mask, vote != 0);
    return devsession_cpu::lanes_with(all, vote != 0) == all.mask;
}
template <class T, class Word = devsession_cpu::Word<T>> inline unsigned __match_any_sync(unsigned mask, T value) {
    return devsession_cpu::lanes_with<Word>(devsession_cpu::exchange<Word>(mask, value), value);
}
template <class T, class Word = devsession_cpu::Word<T>>
inline unsigned __match_all_sync(unsigned mask, T value, int* same) {
    const devsession_cpu::Wait all = devsession_cpu::exchange<Word>(mask, value);
    *same = devsession_cpu::lanes_with<Word>(all, value) == all.mask;
    return *same ? mask : 0;
}

#define DEVSESSION_REDUCE(name, T, joined)                                           \
    template <int = 0> inline T __reduce_##name##_sync(unsigned mask, T value) {     \
        return devsession_cpu::reduce(mask, value, [](T x, T y) { return joined; }); \
    }
DEVSESSION_REDUCE(add, int, x + y) DEVSESSION_REDUCE(add, unsigned, x + y)
DEVSESSION_REDUCE(min, int, min(x, y)) DEVSESSION_REDUCE(min, unsigned, min(x, y))
DEVSESSION_REDUCE(max, int, max(x, y)) DEVSESSION_REDUCE(max, unsigned, max(x, y))
DEVSESSION_REDUCE(and, unsigned, x & y) DEVSESSION_REDUCE(or, unsigned, x | y) DEVSESSION_REDUCE(xor, unsigned, x ^ y)
#undef DEVSESSION_REDUCE
