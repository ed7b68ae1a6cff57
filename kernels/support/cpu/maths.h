// CUDA's maths library, on the host's.
#pragma once

// Each name takes `float` or `double`, and mixed or integer arguments are computed as `double`.
#define DEVSESSION_UNARY(name)                                                    \
    inline float name##f(float x) { return __builtin_##name##f(x); }              \
    inline float name(float x) { return name##f(x); }                             \
    inline double name(double x) { return __builtin_##name(x); }                  \
    template <class T, class = decltype(T() % 1)> inline double name(T x) { return name(double(x)); }
#define DEVSESSION_BINARY(name)                                                   \
    inline float name##f(float x, float y) { return __builtin_##name##f(x, y); }  \
    inline float name(float x, float y) { return name##f(x, y); }                 \
    inline double name(double x, double y) { return __builtin_##name(x, y); }     \
    template <class T, class U, class = decltype(double(T()) + double(U()))>      \
    inline double name(T x, U y) { return name(double(x), double(y)); }
#define DEVSESSION_DERIVED(name, formula)                                         \
    inline double name(double x) { return formula; }                              \
    inline float name##f(float x) { return name(double(x)); }                     \
    inline float name(float x) { return name##f(x); }
#define DEVSESSION_ROUNDING(name, Integer)                                        \
    inline Integer name##f(float x) { return __builtin_##name##f(x); }            \
    inline Integer name(double x) { return __builtin_##name(x); }

DEVSESSION_UNARY(acos) DEVSESSION_UNARY(acosh) DEVSESSION_UNARY(asin) DEVSESSION_UNARY(asinh)
DEVSESSION_UNARY(atan) DEVSESSION_UNARY(atanh) DEVSESSION_UNARY(cbrt) DEVSESSION_UNARY(ceil)
DEVSESSION_UNARY(cos) DEVSESSION_UNARY(cosh) DEVSESSION_UNARY(erf) DEVSESSION_UNARY(erfc)
DEVSESSION_UNARY(exp) DEVSESSION_UNARY(exp2) DEVSESSION_UNARY(expm1)
DEVSESSION_UNARY(fabs) DEVSESSION_UNARY(floor) DEVSESSION_UNARY(lgamma) DEVSESSION_UNARY(log)
DEVSESSION_UNARY(log10) DEVSESSION_UNARY(log1p) DEVSESSION_UNARY(log2) DEVSESSION_UNARY(logb)
DEVSESSION_UNARY(nearbyint) DEVSESSION_UNARY(rint) DEVSESSION_UNARY(round) DEVSESSION_UNARY(sin)
DEVSESSION_UNARY(sinh) DEVSESSION_UNARY(sqrt) DEVSESSION_UNARY(tan) DEVSESSION_UNARY(tanh)
DEVSESSION_UNARY(tgamma) DEVSESSION_UNARY(trunc)
DEVSESSION_BINARY(atan2) DEVSESSION_BINARY(copysign) DEVSESSION_BINARY(fdim) DEVSESSION_BINARY(fmax)
DEVSESSION_BINARY(fmin) DEVSESSION_BINARY(fmod) DEVSESSION_BINARY(hypot) DEVSESSION_BINARY(nextafter)
DEVSESSION_BINARY(pow) DEVSESSION_BINARY(remainder)
DEVSESSION_DERIVED(exp10, pow(10.0, x))
DEVSESSION_DERIVED(rsqrt, 1 / sqrt(x))
DEVSESSION_DERIVED(rcbrt, 1 / cbrt(x))
DEVSESSION_DERIVED(sinpi, sin(x * acos(-1.0)))
DEVSESSION_DERIVED(cospi, cos(x * acos(-1.0)))
DEVSESSION_DERIVED(normcdf, erfc(-x / sqrt(2.0)) / 2)
DEVSESSION_ROUNDING(lrint, long) DEVSESSION_ROUNDING(llrint, long long)
DEVSESSION_ROUNDING(lround, long) DEVSESSION_ROUNDING(llround, long long)
#undef DEVSESSION_UNARY
#undef DEVSESSION_BINARY
#undef DEVSESSION_DERIVED
#undef DEVSESSION_ROUNDING

#define DEVSESSION_REAL(T, f)                                                                      \
    inline T fma##f(T x, T y, T z) { return __builtin_fma##f(x, y, z); }                           \
    inline T ldexp##f(T x, int power) { return __builtin_ldexp##f(x, power); }                     \
    inline T scalbn##f(T x, int power) { return __builtin_scalbn##f(x, power); }                   \
    inline T frexp##f(T x, int* power) { return __builtin_frexp##f(x, power); }                    \
    inline T modf##f(T x, T* whole) { return __builtin_modf##f(x, whole); }                        \
    inline T nan##f(const char*) { return __builtin_nan##f(""); }                                  \
    inline void sincos##f(T x, T* sine, T* cosine) { *sine = sin(x), *cosine = cos(x); }           \
    inline void sincospi##f(T x, T* sine, T* cosine) { *sine = sinpi(x), *cosine = cospi(x); }     \
    inline T norm3d##f(T x, T y, T z) { return hypot(hypot(x, y), z); }                            \
    inline bool isnan(T x) { return __builtin_isnan(x); }                                          \
    inline bool isinf(T x) { return __builtin_isinf(x); }                                          \
    inline bool isfinite(T x) { return __builtin_isfinite(x); }                                    \
    inline bool signbit(T x) { return __builtin_signbit(x); }                                      \
    inline T abs(T x) { return fabs(x); }                                                          \
    inline T min(T x, T y) { return fmin(x, y); }                                                  \
    inline T max(T x, T y) { return fmax(x, y); }
DEVSESSION_REAL(float, f)
DEVSESSION_REAL(double, )
#undef DEVSESSION_REAL
inline float fma(float x, float y, float z) { return fmaf(x, y, z); }
inline float pow(float x, int power) { return powf(x, power); }
inline void sincos(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }
inline float fdividef(float x, float y) { return x / y; }
inline double min(float x, double y) { return fmin(x, y); }
inline double min(double x, float y) { return fmin(x, y); }
inline double max(float x, double y) { return fmax(x, y); }
inline double max(double x, float y) { return fmax(x, y); }

#define DEVSESSION_ORDER(Result, T, U)                                   \
    inline Result min(T x, U y) { return (Result)x < (Result)y ? x : y; } \
    inline Result max(T x, U y) { return (Result)x > (Result)y ? x : y; }
#define DEVSESSION_INTEGER(T)                            \
    inline T abs(T x) { return x < 0 ? -x : x; }         \
    DEVSESSION_ORDER(T, T, T)                            \
    DEVSESSION_ORDER(unsigned T, unsigned T, unsigned T) \
    DEVSESSION_ORDER(unsigned T, unsigned T, T)          \
    DEVSESSION_ORDER(unsigned T, T, unsigned T)
DEVSESSION_INTEGER(int)
DEVSESSION_INTEGER(long)
DEVSESSION_INTEGER(long long)
#undef DEVSESSION_INTEGER
#undef DEVSESSION_ORDER
inline long labs(long x) { return abs(x); }
inline long long llabs(long long x) { return abs(x); }
inline unsigned umin(unsigned x, unsigned y) { return min(x, y); }
inline unsigned umax(unsigned x, unsigned y) { return max(x, y); }
