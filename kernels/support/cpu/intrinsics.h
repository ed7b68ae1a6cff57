// CUDA's integer and floating-point intrinsics, and its loads and stores with cache hints.
#pragma once

#include "devsession/cpu/packed.h"

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline unsigned long long __brevll(unsigned long long x) {
    unsigned long long reversed = 0;
    for (int bit = 0; bit < 64; ++bit) reversed = reversed << 1 | (x >> bit & 1);
    return reversed;
}
inline unsigned __brev(unsigned x) { return __brevll(x) >> 32; }
inline int __mul24(int x, int y) { return (x << 8 >> 8) * (y << 8 >> 8); }
inline unsigned __umul24(unsigned x, unsigned y) { return (x & 0xffffff) * (y & 0xffffff); }
inline int __mulhi(int x, int y) { return (long long)x * y >> 32; }
inline unsigned __umulhi(unsigned x, unsigned y) { return (unsigned long long)x * y >> 32; }
inline long long __mul64hi(long long x, long long y) { return (__int128)x * y >> 64; }
inline unsigned long long __umul64hi(unsigned long long x, unsigned long long y) {
    return (unsigned __int128)x * y >> 64;
}
inline unsigned __sad(int x, int y, unsigned sum) { return unsigned(max(x, y)) - min(x, y) + sum; }
inline unsigned __usad(unsigned x, unsigned y, unsigned sum) { return max(x, y) - min(x, y) + sum; }
inline int __hadd(int x, int y) { return ((long long)x + y) >> 1; }
inline int __rhadd(int x, int y) { return (x + 1ll + y) >> 1; }
inline unsigned __uhadd(unsigned x, unsigned y) { return ((long long)x + y) >> 1; }
inline unsigned __urhadd(unsigned x, unsigned y) { return (x + 1ll + y) >> 1; }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) {
    return ((unsigned long long)high << 32 | low) << (by & 31) >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
    return ((unsigned long long)high << 32 | low) >> (by & 31);
}
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned by) {
    return by < 32 ? __funnelshift_l(low, high, by) : low;
}
inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned by) {
    return by < 32 ? __funnelshift_r(low, high, by) : high;
}
// The place of the set bit that is `count`th from `base`, upwards or downwards by its sign.
inline unsigned __fns(unsigned word, unsigned base, int count) {
    if (count == 0) return base < 32 && word >> base & 1 ? base : ~0u;
    for (const int step = count < 0 ? -1 : 1; base < 32; base += step)
        if (word >> base & 1 && (count -= step) == 0) return base;
    return ~0u;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const unsigned long long bytes = (unsigned long long)high << 32 | low;
    unsigned picked = 0;
    for (int i = 0; i < 4; ++i) picked |= unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    return picked;
}

#define DEVSESSION_BITS(name, To, From) inline To name(From x) { return devsession_cpu::bits<To>(x); }
DEVSESSION_BITS(__float_as_int, int, float)
DEVSESSION_BITS(__float_as_uint, unsigned, float)
DEVSESSION_BITS(__int_as_float, float, int)
DEVSESSION_BITS(__uint_as_float, float, unsigned)
DEVSESSION_BITS(__double_as_longlong, long long, double)
DEVSESSION_BITS(__longlong_as_double, double, long long)
DEVSESSION_BITS(__double2loint, int, double)
#undef DEVSESSION_BITS
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline double __hiloint2double(int high, int low) {
    return __longlong_as_double((long long)high << 32 | unsigned(low));
}

namespace devsession_cpu {
// To nearest, towards zero, up and down.
enum Rounding { round_rn, round_rz, round_ru, round_rd };

// A `long double` holds every integer and every `double` exactly.
template <class Real> inline Real narrow(long double exact, Rounding mode) {
    const Real nearest = exact, infinity = __builtin_inff();
    if (mode == round_rz) mode = exact < 0 ? round_ru : round_rd;
    if (mode == round_ru && nearest < exact) return nextafter(nearest, infinity);
    return mode == round_rd && nearest > exact ? nextafter(nearest, -infinity) : nearest;
}

extern "C" int fesetround(int);
#if defined(__x86_64__)
constexpr int host_rounding[] = {0, 0xc00, 0x800, 0x400};
#elif defined(__aarch64__)
constexpr int host_rounding[] = {0, 0xc00000, 0x400000, 0x800000};
#else
extern const int host_rounding[]; // Not known, so a kernel that needs it fails to link.
#endif

enum Operation { sum, product, quotient, root, fused };
template <class Real> inline Real compute(Operation operation, Real x, Real y, Real z) {
    if (operation == sum) return x + y;
    if (operation == product) return x * y;
    return operation == quotient ? x / y : operation == root ? sqrt(x) : fma(x, y, z);
}

// The volatile values keep the compiler from moving the work out from between the changes of mode.
template <class Real> inline Real compute(Rounding mode, Operation operation, Real x, Real y = 0, Real z = 0) {
    if (mode == round_rn) return compute(operation, x, y, z);
    const volatile Real first = x, second = y, third = z;
    fesetround(host_rounding[mode]);
    const volatile Real result = compute<Real>(operation, first, second, third);
    fesetround(host_rounding[round_rn]);
    return result;
}
} // namespace devsession_cpu

#define DEVSESSION_TO_INTEGER(Real, name, Integer, mode, whole) \
    inline Integer __##Real##2##name##_##mode(Real x) { return devsession_cpu::to_integer<Integer>(whole(x)); }
#define DEVSESSION_TO_REAL(Real, name, From, mode)                            \
    inline Real __##name##2##Real##_##mode(From x) {                          \
        return devsession_cpu::narrow<Real>(x, devsession_cpu::round_##mode); \
    }
#define DEVSESSION_COMPUTE(mode, operation, ...) \
    { return devsession_cpu::compute(devsession_cpu::round_##mode, devsession_cpu::operation, __VA_ARGS__); }
#define DEVSESSION_ARITHMETIC(Real, prefix, suffix, mode, whole)                                \
    DEVSESSION_TO_INTEGER(Real, int, int, mode, whole)                                          \
    DEVSESSION_TO_INTEGER(Real, uint, unsigned, mode, whole)                                    \
    DEVSESSION_TO_INTEGER(Real, ll, long long, mode, whole)                                     \
    DEVSESSION_TO_INTEGER(Real, ull, unsigned long long, mode, whole)                           \
    DEVSESSION_TO_REAL(Real, ll, long long, mode)                                               \
    DEVSESSION_TO_REAL(Real, ull, unsigned long long, mode)                                     \
    inline Real __##prefix##add_##mode(Real x, Real y) DEVSESSION_COMPUTE(mode, sum, x, y)      \
    inline Real __##prefix##sub_##mode(Real x, Real y) DEVSESSION_COMPUTE(mode, sum, x, -y)     \
    inline Real __##prefix##mul_##mode(Real x, Real y) DEVSESSION_COMPUTE(mode, product, x, y)  \
    inline Real __##prefix##div_##mode(Real x, Real y) DEVSESSION_COMPUTE(mode, quotient, x, y) \
    inline Real __##prefix##rcp_##mode(Real x) DEVSESSION_COMPUTE(mode, quotient, Real(1), x)   \
    inline Real __##prefix##sqrt_##mode(Real x) DEVSESSION_COMPUTE(mode, root, x)               \
    inline Real __fma##suffix##_##mode(Real x, Real y, Real z) DEVSESSION_COMPUTE(mode, fused, x, y, z)
#define DEVSESSION_MODE(mode, whole)                \
    DEVSESSION_ARITHMETIC(float, f, f, mode, whole) \
    DEVSESSION_ARITHMETIC(double, d, , mode, whole) \
    DEVSESSION_TO_REAL(float, int, int, mode)       \
    DEVSESSION_TO_REAL(float, uint, unsigned, mode) \
    DEVSESSION_TO_REAL(float, double, double, mode) \
    inline float __fmaf_ieee_##mode(float x, float y, float z) { return __fmaf_##mode(x, y, z); }
DEVSESSION_MODE(rn, rint) DEVSESSION_MODE(rz, trunc) DEVSESSION_MODE(ru, ceil) DEVSESSION_MODE(rd, floor)
#undef DEVSESSION_MODE
#undef DEVSESSION_ARITHMETIC
#undef DEVSESSION_COMPUTE
#undef DEVSESSION_TO_REAL
#undef DEVSESSION_TO_INTEGER
inline double __int2double_rn(int x) { return x; }
inline double __uint2double_rn(unsigned x) { return x; }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }
inline float __saturatef(float x) { return x > 0 ? fminf(x, 1) : 0; }

// The fast functions take the GPU's steps, each exactly, which gives them its special values and
// its loss of precision at large arguments.
namespace devsession_cpu {
inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

// A GPU cuts an angle to 25 bits of a turn, and mirrors every other quadrant.
inline float coarse_sine(float angle, unsigned quadrants_ahead) {
    if (!isfinite(angle)) return angle - angle;
    const float turns = __double2float_rz(fabs(angle * double(0.15915494f)));
    const unsigned place = unsigned((turns - truncf(turns)) * 0x1p25f) + (quadrants_ahead << 23);
    const float size = sin(((place >> 23 & 1 ? ~place : place) & 0x7fffff) * double(pi / 0x1p24));
    return place >> 24 & 1 ? -size : size;
}
}
inline float __fdividef(float x, float y) { return fabsf(y) > 0x1p126f ? x * copysignf(0, y) : x / y; }
inline float __expf(float x) { return exp2f(x * 1.442695f); }
inline float __exp10f(float x) { return exp2f(x * 3.321928f); }
inline float __log2f(float x) { return log2f(x); }
inline float __logf(float x) { return log2f(x) * 0.6931472f; }
inline float __log10f(float x) { return log2f(x) * 0.30103f; }
inline float __powf(float x, float y) { return exp2f(y * log2f(x)); }
inline float __sinf(float x) { return copysignf(1, x) * devsession_cpu::coarse_sine(x, 0); }
inline float __cosf(float x) { return devsession_cpu::coarse_sine(x, 1); }
inline float __tanf(float x) { return __sinf(x) / __cosf(x); }
inline float __tanhf(float x) { return tanhf(x); }
inline void __sincosf(float x, float* sine, float* cosine) { *sine = __sinf(x), *cosine = __cosf(x); }

namespace devsession_cpu {
template <class T, class... Listed> constexpr bool is_among = (__is_same(T, Listed) || ...);
template <class T> constexpr bool takes_cache_hints = is_among<
    T, char, signed char, short, int, long, long long, unsigned char, unsigned short, unsigned, unsigned long,
    unsigned long long, float, double, char2, char4, short2, short4, int2, int4, longlong2, uchar2, uchar4,
    ushort2, ushort4, uint2, uint4, ulonglong2, float2, float4, double2>;
template <class T, bool = takes_cache_hints<T>> struct Hinted {};
template <class T> struct Hinted<T, true> { typedef T Value; };
template <class T> DEVSESSION_OPAQUE inline void store_unwatched(T* to, T value) { *to = value; }
template <class T> DEVSESSION_OPAQUE inline T load_unwatched(const T* from) {
    asm("" : "+r"(from)); // Keeps the load from being moved into the caller.
    return *from;
}
}
#define DEVSESSION_LOAD(name) \
    template <class T> DEVSESSION_INLINED typename devsession_cpu::Hinted<T>::Value name(const T* from) { return *from; }
// Loads that pass the nearest cache are used to poll.
#define DEVSESSION_POLL(name)                                                                             \
    template <class T> DEVSESSION_INLINED typename devsession_cpu::Hinted<T>::Value name(const T* from) { \
        return devsession_cpu::poll(from, sizeof(T), devsession_reads), devsession_cpu::load_unwatched(from); \
    }
#define DEVSESSION_STORE(name) \
    template <class T> inline void name(T* to, typename devsession_cpu::Hinted<T>::Value value) { *to = value; }
DEVSESSION_LOAD(__ldg) DEVSESSION_LOAD(__ldca) DEVSESSION_LOAD(__ldcs) DEVSESSION_LOAD(__ldlu)
DEVSESSION_POLL(__ldcg) DEVSESSION_POLL(__ldcv)
#define DEVSESSION_SIGNAL(name)                                                                            \
    template <class T> DEVSESSION_INLINED void name(T* to, typename devsession_cpu::Hinted<T>::Value value) { \
        devsession_cpu::poll(to, sizeof(T), devsession_writes), devsession_cpu::store_unwatched(to, value);    \
    }
DEVSESSION_STORE(__stwb) DEVSESSION_STORE(__stcs) DEVSESSION_SIGNAL(__stcg) DEVSESSION_SIGNAL(__stwt)
#undef DEVSESSION_SIGNAL
#undef DEVSESSION_LOAD
#undef DEVSESSION_POLL
#undef DEVSESSION_STORE
