// Intrinsics that treat a 32-bit word as two or four lanes, and the three-way minima and maxima.
#pragma once

namespace devsession_cpu::packed {
// A lane's width in bits, negative if the lane is signed.
enum Lane { s2 = -16, u2 = 16, s4 = -8, u4 = 8 };
enum Operation { add, sub, clamped_add, clamped_sub, avg, hadd, absdiff, min, max, eq, ne, lt, le, gt, ge };

inline int get(Lane lane, unsigned word, int index) {
    const int width = abs(lane);
    word <<= 32 - width * (index + 1);
    return lane < 0 ? int(word) >> (32 - width) : word >> (32 - width);
}

inline int apply(Operation operation, Lane lane, int x, int y) {
    const int least = lane < 0 ? -(1 << (-lane - 1)) : 0, most = least + (1 << abs(lane)) - 1;
    switch (operation) {
    case add: return x + y;
    case sub: return x - y;
    case clamped_add: return ::max(least, ::min(x + y, most));
    case clamped_sub: return ::max(least, ::min(x - y, most));
    case avg: return (x + y + (x + y >= 0)) >> 1;
    case hadd: return (x + y) >> 1;
    case absdiff: return abs(x - y);
    case min: return ::min(x, y);
    case max: return ::max(x, y);
    case eq: return x == y;
    case ne: return x != y;
    case lt: return x < y;
    case le: return x <= y;
    case gt: return x > y;
    default: return x >= y;
    }
}

// The operation and the lane are arguments, since a template for each would slow every compile.
__attribute__((always_inline)) inline unsigned each(Operation operation, Lane lane, unsigned x, unsigned y) {
    unsigned word = 0;
    for (int i = 0, width = abs(lane); i < 32 / width; ++i)
        word |= (apply(operation, lane, get(lane, x, i), get(lane, y, i)) & ((1u << width) - 1)) << width * i;
    return word;
}

// The sum of products of the lanes of `x` with the bytes of `y`, from byte `first` on.
inline unsigned dot(Lane lane, unsigned x, unsigned y, int first = 0) {
    unsigned sum = 0;
    for (int i = 0; i < 32 / abs(lane); ++i) sum += get(lane, x, i) * get(lane < 0 ? s4 : u4, y, first + i);
    return sum;
}
} // namespace devsession_cpu::packed

#define DEVSESSION_EACH(name, operation, lane)                                                                      \
    inline unsigned __v##name(unsigned x, unsigned y) {                                                             \
        return devsession_cpu::packed::each(devsession_cpu::packed::operation, devsession_cpu::packed::lane, x, y); \
    }
#define DEVSESSION_COMPARE(name, operation, lane)                                    \
    DEVSESSION_EACH(set##name, operation, lane)                                      \
    inline unsigned __vcmp##name(unsigned x, unsigned y) {                           \
        return __vset##name(x, y) * ((1u << abs(devsession_cpu::packed::lane)) - 1); \
    }
#define DEVSESSION_LANE(sign, count)                                                                                     \
    DEVSESSION_EACH(add##sign##s##count, clamped_add, sign##count)                                                       \
    DEVSESSION_EACH(sub##sign##s##count, clamped_sub, sign##count)                                                       \
    DEVSESSION_EACH(avg##sign##count, avg, sign##count)                                                                  \
    DEVSESSION_EACH(absdiff##sign##count, absdiff, sign##count)                                                          \
    DEVSESSION_EACH(min##sign##count, min, sign##count)                                                                  \
    DEVSESSION_EACH(max##sign##count, max, sign##count)                                                                  \
    DEVSESSION_COMPARE(lt##sign##count, lt, sign##count)                                                                 \
    DEVSESSION_COMPARE(le##sign##count, le, sign##count)                                                                 \
    DEVSESSION_COMPARE(gt##sign##count, gt, sign##count)                                                                 \
    DEVSESSION_COMPARE(ge##sign##count, ge, sign##count)                                                                 \
    inline unsigned __vsad##sign##count(unsigned x, unsigned y) {                                                        \
        return devsession_cpu::packed::dot(devsession_cpu::packed::u##count, __vabsdiff##sign##count(x, y), 0x01010101); \
    }
#define DEVSESSION_LANES(count)                                                    \
    DEVSESSION_LANE(s, count) DEVSESSION_LANE(u, count)                            \
    DEVSESSION_EACH(add##count, add, u##count)                                     \
    DEVSESSION_EACH(sub##count, sub, u##count)                                     \
    DEVSESSION_EACH(haddu##count, hadd, u##count)                                  \
    DEVSESSION_COMPARE(eq##count, eq, u##count)                                    \
    DEVSESSION_COMPARE(ne##count, ne, u##count)                                    \
    inline unsigned __vneg##count(unsigned x) { return __vsub##count(0, x); }      \
    inline unsigned __vnegss##count(unsigned x) { return __vsubss##count(0, x); }  \
    inline unsigned __vabs##count(unsigned x) { return __vabsdiffs##count(x, 0); } \
    inline unsigned __vabsss##count(unsigned x) { return __vmaxs##count(x, __vnegss##count(x)); }
DEVSESSION_LANES(2) DEVSESSION_LANES(4)

#define DEVSESSION_DOT(name, T, Lanes, Bytes, lane, first)                                   \
    inline T name(T x, T y, T sum) {                                                         \
        return sum + devsession_cpu::packed::dot(devsession_cpu::packed::lane, x, y, first); \
    }                                                                                        \
    inline T name(Lanes x, Bytes y, T sum) { return name(__builtin_bit_cast(T, x), __builtin_bit_cast(T, y), sum); }
DEVSESSION_DOT(__dp4a, int, char4, char4, s4, 0) DEVSESSION_DOT(__dp4a, unsigned, uchar4, uchar4, u4, 0)
DEVSESSION_DOT(__dp2a_lo, int, short2, char4, s2, 0) DEVSESSION_DOT(__dp2a_lo, unsigned, ushort2, uchar4, u2, 0)
DEVSESSION_DOT(__dp2a_hi, int, short2, char4, s2, 2) DEVSESSION_DOT(__dp2a_hi, unsigned, ushort2, uchar4, u2, 2)

#define DEVSESSION_THREE_WAY(name, kind, T, pick, sum)                           \
    inline T __vi##name##3_##kind(T x, T y, T z) { return pick(pick(x, y), z); } \
    inline T __viadd##name##_##kind(T x, T y, T z) { return pick(sum, z); }
#define DEVSESSION_RELU(name, kind, T, pick, larger)                                                         \
    inline T __vi##name##_##kind##_relu(T x, T y) { return larger(pick(x, y), 0); }                          \
    inline T __vi##name##3_##kind##_relu(T x, T y, T z) { return larger(__vi##name##3_##kind(x, y, z), 0); } \
    inline T __viadd##name##_##kind##_relu(T x, T y, T z) { return larger(__viadd##name##_##kind(x, y, z), 0); }
// These also tell whether they picked `x`.
#define DEVSESSION_TELL(name, kind, T)                                                                        \
    inline T __vib##name##_##kind##32(T x, T y, bool* first) { return *first = name(x, y) == x, name(x, y); } \
    inline unsigned __vib##name##_##kind##16x2(unsigned x, unsigned y, bool* high, bool* low) {               \
        const unsigned picked = __v##name##kind##2(x, y);                                                     \
        return *high = (picked ^ x) >> 16 == 0, *low = (picked ^ x) << 16 == 0, picked;                       \
    }
#define DEVSESSION_EXTREME(name)                                              \
    DEVSESSION_TELL(name, s, int)                                             \
    DEVSESSION_TELL(name, u, unsigned)                                        \
    DEVSESSION_THREE_WAY(name, s32, int, name, x + y)                         \
    DEVSESSION_THREE_WAY(name, u32, unsigned, name, x + y)                    \
    DEVSESSION_THREE_WAY(name, s16x2, unsigned, __v##name##s2, __vadd2(x, y)) \
    DEVSESSION_THREE_WAY(name, u16x2, unsigned, __v##name##u2, __vadd2(x, y)) \
    DEVSESSION_RELU(name, s32, int, name, max)                                \
    DEVSESSION_RELU(name, s16x2, unsigned, __v##name##s2, __vmaxs2)
DEVSESSION_EXTREME(min) DEVSESSION_EXTREME(max)

#undef DEVSESSION_EACH
#undef DEVSESSION_COMPARE
#undef DEVSESSION_LANE
#undef DEVSESSION_LANES
#undef DEVSESSION_DOT
#undef DEVSESSION_THREE_WAY
#undef DEVSESSION_RELU
#undef DEVSESSION_TELL
#undef DEVSESSION_EXTREME
