// Stands in for the C++ library's headers: the few names in `std` that device code tends to use.
#pragma once

namespace std {
using ::size_t, ::ptrdiff_t, ::printf, ::malloc, ::free, ::memcpy, ::memset, ::min, ::max, ::abs;
using ::acos, ::asin, ::atan, ::atan2, ::cbrt, ::ceil, ::copysign, ::cos, ::cosh, ::erf, ::erfc;
using ::exp, ::exp2, ::expm1, ::fabs, ::floor, ::fma, ::fmax, ::fmin, ::fmod, ::hypot, ::log;
using ::log10, ::log1p, ::log2, ::pow, ::rint, ::round, ::sin, ::sinh, ::sqrt, ::tan, ::tanh;
using ::trunc, ::isfinite, ::isinf, ::isnan, ::signbit;

template <class Number_> struct numeric_limits;
#define DEVSESSION_LIMITS(type, least, smallest, most, step, endless) \
    template <> struct numeric_limits<type> {                         \
        __device__ static constexpr type lowest() { return least; }   \
        __device__ static constexpr type(min)() { return smallest; }  \
        __device__ static constexpr type(max)() { return most; }      \
        __device__ static constexpr type epsilon() { return step; }   \
        __device__ static constexpr type infinity() { return endless; } \
    };
#define DEVSESSION_INTEGER_LIMITS(type, least, most, unsigned_most) \
    DEVSESSION_LIMITS(signed type, least, least, most, 0, 0)        \
    DEVSESSION_LIMITS(unsigned type, 0, 0, unsigned_most, 0, 0)
DEVSESSION_INTEGER_LIMITS(char, SCHAR_MIN, SCHAR_MAX, UCHAR_MAX)
DEVSESSION_INTEGER_LIMITS(short, SHRT_MIN, SHRT_MAX, USHRT_MAX)
DEVSESSION_INTEGER_LIMITS(int, INT_MIN, INT_MAX, UINT_MAX)
DEVSESSION_INTEGER_LIMITS(long, LONG_MIN, LONG_MAX, ULONG_MAX)
DEVSESSION_INTEGER_LIMITS(long long, LLONG_MIN, LLONG_MAX, ULLONG_MAX)
DEVSESSION_LIMITS(float, -FLT_MAX, FLT_MIN, FLT_MAX, FLT_EPSILON, HUGE_VALF)
DEVSESSION_LIMITS(double, -DBL_MAX, DBL_MIN, DBL_MAX, DBL_EPSILON, HUGE_VAL)
#undef DEVSESSION_INTEGER_LIMITS
#undef DEVSESSION_LIMITS
} // namespace std
