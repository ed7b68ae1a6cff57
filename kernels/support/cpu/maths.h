// CUDA's maths library, on the host's. It has NVRTC's overloads and the GPU's special values.
// Functions that a GPU only approximates may differ from it in the last places.
#pragma once

namespace devsession_cpu {
constexpr long double pi = 3.14159265358979323846264338327950288L;
constexpr long double root_of_pi = 1.77245385090551602729816748334114518L;
constexpr long double root_of_two = 1.41421356237309504880168872420969808L;

// Whole turns are taken off first, which is exact.
inline double sine_of_half_turns(double x) {
    if (x - __builtin_trunc(x) == 0) return __builtin_copysign(0, x);
    const double rest = __builtin_remainder(x, 2);
    return __builtin_sinl(pi * (__builtin_fabs(rest) > 0.5 ? __builtin_copysign(1, rest) - rest : rest));
}
inline double cosine_of_half_turns(double x) {
    return __builtin_sinl(pi * (0.5L - __builtin_fabs(__builtin_remainder(x, 2))));
}

// The x for which erf(x) is `value` and erfc(x) is `rest`, by Newton's method on the more precise one.
inline long double invert_erf(long double value, long double rest) {
    if (value < 0) return -invert_erf(-value, 2 - rest);
    if (!(rest > 0)) return rest == 0 ? __builtin_inf() : __builtin_nan("");
    long double x = value < 0.5 ? value : __builtin_sqrtl(-__builtin_logl(rest));
    for (int step = 0; step < 6 && value != 0; ++step) {
        const long double slope = 2 / root_of_pi * __builtin_expl(-x * x), tail = __builtin_erfcl(x);
        x += (value < 0.5 ? value - __builtin_erfl(x) : __builtin_logl(tail / rest) * tail) / slope;
    }
    return x;
}

// Far out, the product overflows and the asymptotic series is exact enough.
inline double scaled_erfc(long double x) {
    if (x < 25) return __builtin_expl(x * x) * __builtin_erfcl(x);
    long double sum = 1;
    for (int odd = 19; odd > 0; odd -= 2) sum = 1 - sum * odd / (2 * x * x);
    return sum / (x * root_of_pi);
}

double bessel_j(int order, double x) __asm__("jn");
double bessel_y(int order, double x) __asm__("yn");

// The power series. Past 720, the sum overflows a double.
inline double modified_bessel(int order, double x) {
    const long double half = (__builtin_fabs(x) > 720 ? __builtin_copysign(720, x) : x) / 2.0L;
    long double term = order ? half : 1, sum = term;
    for (int k = 1; term / sum > 0x1p-64; ++k) sum += term *= half * half / (k * (k + order));
    return sum;
}

// NVRTC's `pow` with an `int` exponent, which rounds at every step.
template <class Real> inline Real by_squaring(Real x, int power) {
    Real result = 1;
    for (unsigned left = power < 0 ? -power : power; left; left /= 2, x *= x)
        if (left % 2) result *= x;
    return power < 0 ? 1 / result : result;
}

// As with hypot, an infinite side wins over a NaN.
template <class Real> inline long double length(int count, const Real* sides) {
    long double sum = 0;
    for (int i = 0; i < count; ++i) {
        if (__builtin_isinf(sides[i])) return __builtin_inf();
        sum += (long double)sides[i] * sides[i];
    }
    return __builtin_sqrtl(sum);
}
inline long double length(double x, double y, double z = 0, double w = 0) {
    const double sides[] = {x, y, z, w};
    return length(4, sides);
}
} // namespace devsession_cpu

// Most functions have three forms: `sinf(float)`, `sin(float)` and `sin(double)`.
#define DEVSESSION_UNARY(name)                                       \
    inline float name##f(float x) { return __builtin_##name##f(x); } \
    inline float name(float x) { return __builtin_##name##f(x); }    \
    inline double name(double x) { return __builtin_##name(x); }
#define DEVSESSION_BINARY(name)                                                  \
    inline float name##f(float x, float y) { return __builtin_##name##f(x, y); } \
    inline float name(float x, float y) { return __builtin_##name##f(x, y); }    \
    inline double name(double x, double y) { return __builtin_##name(x, y); }
#define DEVSESSION_DERIVED(name, formula)                     \
    inline double name(double x) { return formula; }          \
    inline float name##f(float x) { return name(double(x)); } \
    inline float name(float x) { return name(double(x)); }
#define DEVSESSION_WHOLE(Integer, name, rounded)                                             \
    inline Integer name##f(float x) { return devsession_cpu::to_integer<Integer>(rounded); } \
    inline Integer name(float x) { return name##f(x); }                                      \
    inline Integer name(double x) { return devsession_cpu::to_integer<Integer>(rounded); }

DEVSESSION_UNARY(acos) DEVSESSION_UNARY(acosh) DEVSESSION_UNARY(asin) DEVSESSION_UNARY(asinh)
DEVSESSION_UNARY(atan) DEVSESSION_UNARY(atanh) DEVSESSION_UNARY(cbrt) DEVSESSION_UNARY(ceil)
DEVSESSION_UNARY(cos) DEVSESSION_UNARY(cosh) DEVSESSION_UNARY(erf) DEVSESSION_UNARY(erfc)
DEVSESSION_UNARY(exp) DEVSESSION_UNARY(exp2) DEVSESSION_UNARY(expm1)
DEVSESSION_UNARY(fabs) DEVSESSION_UNARY(floor) DEVSESSION_UNARY(lgamma) DEVSESSION_UNARY(log)
DEVSESSION_UNARY(log10) DEVSESSION_UNARY(log1p) DEVSESSION_UNARY(log2) DEVSESSION_UNARY(logb)
DEVSESSION_UNARY(nearbyint) DEVSESSION_UNARY(rint) DEVSESSION_UNARY(round) DEVSESSION_UNARY(sin)
DEVSESSION_UNARY(sinh) DEVSESSION_UNARY(sqrt) DEVSESSION_UNARY(tan) DEVSESSION_UNARY(tanh)
DEVSESSION_UNARY(tgamma) DEVSESSION_UNARY(trunc)
DEVSESSION_BINARY(atan2) DEVSESSION_BINARY(copysign) DEVSESSION_BINARY(fdim) DEVSESSION_BINARY(fmod)
DEVSESSION_BINARY(hypot) DEVSESSION_BINARY(nextafter) DEVSESSION_BINARY(pow) DEVSESSION_BINARY(remainder)
DEVSESSION_DERIVED(exp10, pow(10.0, x))
DEVSESSION_DERIVED(rsqrt, 1 / sqrt(x))
DEVSESSION_DERIVED(rcbrt, 1 / __builtin_cbrtl(x))
DEVSESSION_DERIVED(sinpi, devsession_cpu::sine_of_half_turns(x))
DEVSESSION_DERIVED(cospi, devsession_cpu::cosine_of_half_turns(x))
DEVSESSION_DERIVED(erfinv, devsession_cpu::invert_erf(x, 1.0L - x))
DEVSESSION_DERIVED(erfcinv, devsession_cpu::invert_erf(1.0L - x, x))
DEVSESSION_DERIVED(erfcx, devsession_cpu::scaled_erfc(x))
DEVSESSION_DERIVED(normcdf, __builtin_erfcl(-x / devsession_cpu::root_of_two) / 2)
DEVSESSION_DERIVED(normcdfinv, 0 - devsession_cpu::root_of_two * erfcinv(2 * x))
DEVSESSION_DERIVED(cyl_bessel_i0, devsession_cpu::modified_bessel(0, x))
DEVSESSION_DERIVED(cyl_bessel_i1, devsession_cpu::modified_bessel(1, x))
DEVSESSION_WHOLE(long, lrint, rint(x)) DEVSESSION_WHOLE(long long, llrint, rint(x))
DEVSESSION_WHOLE(long, lround, round(x)) DEVSESSION_WHOLE(long long, llround, round(x))

// What has the same name for `float` and `double`, or that name and one with the suffix `f`.
#define DEVSESSION_OVERLOADED(T, f, builtin)                                                              \
    inline T fmin##f(T x, T y) { return x < y || y != y || (x == y && __builtin_signbit(x)) ? x : y; }    \
    inline T fmax##f(T x, T y) { return x > y || y != y || (x == y && __builtin_signbit(y)) ? x : y; }    \
    inline T fma##f(T x, T y, T z) { return __builtin_fma##builtin(x, y, z); }                            \
    inline T ldexp##f(T x, int power) { return __builtin_ldexp##builtin(x, power); }                      \
    inline T scalbn##f(T x, int power) { return __builtin_ldexp##builtin(x, power); }                     \
    inline T scalbln##f(T x, long power) { return __builtin_scalbln##builtin(x, power); }                 \
    inline T frexp##f(T x, int* power) { return __builtin_frexp##builtin(x, power); }                     \
    inline T modf##f(T x, T* whole) { return __builtin_modf##builtin(x, whole); }                         \
    inline T remquo##f(T x, T y, int* times) {                                                            \
        *times = 0, x = __builtin_remquo##builtin(x, y, times);                                           \
        return *times %= 8, x;                                                                            \
    }                                                                                                     \
    inline int ilogb##f(T x) { return x == x && x != 0 ? __builtin_ilogb##builtin(x) : -2147483647 - 1; } \
    inline void sincos##f(T x, T* sine, T* cosine) { *sine = sin(x), *cosine = cos(x); }                  \
    inline void sincospi##f(T x, T* sine, T* cosine) { *sine = sinpi(x), *cosine = cospi(x); }
DEVSESSION_OVERLOADED(float, f, f)
DEVSESSION_OVERLOADED(float, , f)
DEVSESSION_OVERLOADED(double, , )

#define DEVSESSION_REAL(T, f)                                                                  \
    inline T nan##f(const char*) { return __builtin_nan##f(""); }                              \
    inline T fdivide##f(T x, T y) { return x / y; }                                            \
    inline T rhypot##f(T x, T y) { return 1 / devsession_cpu::length(x, y); }                  \
    inline T norm3d##f(T x, T y, T z) { return devsession_cpu::length(x, y, z); }              \
    inline T rnorm3d##f(T x, T y, T z) { return 1 / devsession_cpu::length(x, y, z); }         \
    inline T norm4d##f(T x, T y, T z, T w) { return devsession_cpu::length(x, y, z, w); }      \
    inline T rnorm4d##f(T x, T y, T z, T w) { return 1 / devsession_cpu::length(x, y, z, w); } \
    inline int isnan(T x) { return x != x; }                                                   \
    inline int isinf(T x) { return __builtin_isinf(x) != 0; }                                  \
    inline int isfinite(T x) { return __builtin_isfinite(x) != 0; }                            \
    inline int signbit(T x) { return __builtin_signbit(x) != 0; }                              \
    inline T abs(T x) { return fabs(x); }                                                      \
    inline T min(T x, T y) { return fmin(x, y); }                                              \
    inline T max(T x, T y) { return fmax(x, y); }
DEVSESSION_REAL(float, f)
DEVSESSION_REAL(double, )
// NVRTC declares these too, which makes a call with a `__half` ambiguous.
int isnan(long double) = delete;
int isinf(long double) = delete;
int isfinite(long double) = delete;
int signbit(long double) = delete;

// Programs often take these names for their own kernels. From a namespace, they overload with such
// a kernel and still leave `&::norm` to mean it alone.
namespace devsession_short_names {
DEVSESSION_DERIVED(j0, devsession_cpu::bessel_j(0, x)) DEVSESSION_DERIVED(j1, devsession_cpu::bessel_j(1, x))
DEVSESSION_DERIVED(y0, devsession_cpu::bessel_y(0, x)) DEVSESSION_DERIVED(y1, devsession_cpu::bessel_y(1, x))
#define DEVSESSION_NORMS(T, f)                                                                   \
    inline T norm##f(int count, const T* sides) { return devsession_cpu::length(count, sides); } \
    inline T rnorm##f(int count, const T* sides) { return 1 / devsession_cpu::length(count, sides); }
DEVSESSION_NORMS(float, f) DEVSESSION_NORMS(double, )
} // namespace devsession_short_names
using namespace devsession_short_names;

#define DEVSESSION_MIXED(name, as)                                     \
    inline double name(float x, double y) { return as(double(x), y); } \
    inline double name(double x, float y) { return as(x, double(y)); }
DEVSESSION_MIXED(min, fmin) DEVSESSION_MIXED(max, fmax) DEVSESSION_MIXED(copysign, copysign)
inline float pow(float x, int power) { return devsession_cpu::by_squaring(x, power); }
inline double pow(double x, int power) { return devsession_cpu::by_squaring(x, power); }

#define DEVSESSION_ORDER(prefix, Result, T, U)                                    \
    inline Result prefix##min(T x, U y) { return (Result)x < (Result)y ? x : y; } \
    inline Result prefix##max(T x, U y) { return (Result)x > (Result)y ? x : y; }
#define DEVSESSION_INTEGER(T)                              \
    inline T abs(T x) { return x < 0 ? -x : x; }           \
    DEVSESSION_ORDER(, T, T, T)                            \
    DEVSESSION_ORDER(, unsigned T, unsigned T, unsigned T) \
    DEVSESSION_ORDER(, unsigned T, unsigned T, T)          \
    DEVSESSION_ORDER(, unsigned T, T, unsigned T)
DEVSESSION_INTEGER(int) DEVSESSION_INTEGER(long) DEVSESSION_INTEGER(long long)
DEVSESSION_ORDER(u, unsigned, unsigned, unsigned)
DEVSESSION_ORDER(ll, long long, long long, long long)
DEVSESSION_ORDER(ull, unsigned long long, unsigned long long, unsigned long long)
inline long labs(long x) { return abs(x); }
inline long long llabs(long long x) { return abs(x); }

#undef DEVSESSION_UNARY
#undef DEVSESSION_BINARY
#undef DEVSESSION_DERIVED
#undef DEVSESSION_WHOLE
#undef DEVSESSION_OVERLOADED
#undef DEVSESSION_REAL
#undef DEVSESSION_NORMS
#undef DEVSESSION_MIXED
#undef DEVSESSION_ORDER
#undef DEVSESSION_INTEGER
