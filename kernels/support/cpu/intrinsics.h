// The common intrinsics. The fast approximate ones are exact here.
#pragma once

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
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) {
    return ((unsigned long long)high << 32 | low) << (by & 31) >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
    return ((unsigned long long)high << 32 | low) >> (by & 31);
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
inline double __hiloint2double(int high, int low) { return __longlong_as_double((long long)high << 32 | unsigned(low)); }

namespace devsession_cpu {
// A GPU's conversions saturate.
template <class To> inline To saturate(double x) {
    const To least = To(-1) < 0 ? To(To(1) << (8 * sizeof(To) - 1)) : 0, most = ~least;
    return x != x ? 0 : x <= double(least) ? least : x >= double(most) ? most : To(x);
}
}
#define DEVSESSION_CONVERSIONS(Real, name, Integer)                                                         \
    inline Integer __##Real##2##name##_rn(Real x) { return devsession_cpu::saturate<Integer>(rint(x)); }    \
    inline Integer __##Real##2##name##_rz(Real x) { return devsession_cpu::saturate<Integer>(trunc(x)); }   \
    inline Integer __##Real##2##name##_ru(Real x) { return devsession_cpu::saturate<Integer>(ceil(x)); }    \
    inline Integer __##Real##2##name##_rd(Real x) { return devsession_cpu::saturate<Integer>(floor(x)); }   \
    inline Real __##name##2##Real##_rn(Integer x) { return x; }
#define DEVSESSION_ARITHMETIC(Real, prefix)                             \
    DEVSESSION_CONVERSIONS(Real, int, int)                              \
    DEVSESSION_CONVERSIONS(Real, uint, unsigned)                        \
    DEVSESSION_CONVERSIONS(Real, ll, long long)                         \
    DEVSESSION_CONVERSIONS(Real, ull, unsigned long long)               \
    inline Real __##prefix##add_rn(Real x, Real y) { return x + y; }    \
    inline Real __##prefix##sub_rn(Real x, Real y) { return x - y; }    \
    inline Real __##prefix##mul_rn(Real x, Real y) { return x * y; }    \
    inline Real __##prefix##div_rn(Real x, Real y) { return x / y; }    \
    inline Real __##prefix##rcp_rn(Real x) { return 1 / x; }            \
    inline Real __##prefix##sqrt_rn(Real x) { return sqrt(x); }
DEVSESSION_ARITHMETIC(float, f)
DEVSESSION_ARITHMETIC(double, d)
#undef DEVSESSION_ARITHMETIC
#undef DEVSESSION_CONVERSIONS

inline float __double2float_rn(double x) { return x; }
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline double __fma_rn(double x, double y, double z) { return fma(x, y, z); }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float __powf(float x, float y) { return powf(x, y); }
inline void __sincosf(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }
#define DEVSESSION_FAST(name) inline float __##name(float x) { return name(x); }
DEVSESSION_FAST(expf) DEVSESSION_FAST(exp10f) DEVSESSION_FAST(logf) DEVSESSION_FAST(log2f)
DEVSESSION_FAST(log10f) DEVSESSION_FAST(sinf) DEVSESSION_FAST(cosf) DEVSESSION_FAST(tanf)
#undef DEVSESSION_FAST

template <class T> inline T __ldg(const T* from) { return *from; }
template <class T> inline T __ldca(const T* from) { return *from; }
template <class T> inline T __ldcg(const T* from) { return *from; }
template <class T> inline T __ldcs(const T* from) { return *from; }
template <class T, class U> inline void __stcg(T* to, U value) { *to = value; }
template <class T, class U> inline void __stcs(T* to, U value) { *to = value; }
