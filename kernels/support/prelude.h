// Comes before every source on both backends: what nvcc's implicit includes would have given.
#pragma once

#ifdef DEVSESSION_CPU
#include "devsession/cpu/runtime.h"
#include "devsession/cpu/maths.h"
#include "devsession/cpu/intrinsics.h"
#include "devsession/cpu/atomics.h"
#include "devsession/cpu/warp.h"
#else
#pragma nv_diag_suppress 1215, 1444 // The probes name vector types that CUDA 13 deprecates.

// NVRTC lacks the promotions that <math.h> gives nvcc, for calls such as `sqrt(2)` and `pow(x, 2.0)`.
#define DEVSESSION_UNARY(name) \
    template <class T, class = decltype(T() % 1)> __device__ double name(T x) { return name(double(x)); }
#define DEVSESSION_BINARY(name)                                   \
    template <class T, class U, class = decltype(T() * 1.0 * U())> \
    __device__ double name(T x, U y) { return name(double(x), double(y)); }
DEVSESSION_UNARY(ceil) DEVSESSION_UNARY(cos) DEVSESSION_UNARY(exp) DEVSESSION_UNARY(fabs)
DEVSESSION_UNARY(floor) DEVSESSION_UNARY(log) DEVSESSION_UNARY(log10) DEVSESSION_UNARY(log2)
DEVSESSION_UNARY(sin) DEVSESSION_UNARY(sqrt) DEVSESSION_UNARY(tan) DEVSESSION_UNARY(atan)
DEVSESSION_BINARY(atan2) DEVSESSION_BINARY(fmax) DEVSESSION_BINARY(fmin) DEVSESSION_BINARY(fmod)
DEVSESSION_BINARY(pow)
#undef DEVSESSION_UNARY
#undef DEVSESSION_BINARY
#endif
#include "devsession/probe.h"

typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;

#define CHAR_BIT 8
#define SCHAR_MAX 127
#define SCHAR_MIN (-128)
#define UCHAR_MAX 255
#define SHRT_MAX 32767
#define SHRT_MIN (-32768)
#define USHRT_MAX 65535
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295U
#define LONG_MAX 9223372036854775807L
#define LONG_MIN (-LONG_MAX - 1)
#define ULONG_MAX 18446744073709551615UL
#define LLONG_MAX 9223372036854775807LL
#define LLONG_MIN (-LLONG_MAX - 1)
#define ULLONG_MAX 18446744073709551615ULL

#define FLT_MAX 0x1.fffffep127f
#define FLT_MIN 0x1p-126f
#define FLT_EPSILON 0x1p-23f
#define DBL_MAX 0x1.fffffffffffffp1023
#define DBL_MIN 0x1p-1022
#define DBL_EPSILON 0x1p-52
#ifdef DEVSESSION_CPU
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#elif __CUDACC_VER_MAJOR__ >= 13
#define INFINITY __builtin_bit_cast(float, 0x7f800000u)
#define NAN __builtin_bit_cast(float, 0x7fc00000u)
#else
#define INFINITY ((float)(1e300 * 1e300))
#define NAN (INFINITY * 0.0f)
#endif
#define HUGE_VALF INFINITY
#define HUGE_VAL ((double)INFINITY)

#define M_E 2.718281828459045
#define M_LOG2E 1.4426950408889634
#define M_LOG10E 0.4342944819032518
#define M_LN2 0.6931471805599453
#define M_LN10 2.302585092994046
#define M_PI 3.141592653589793
#define M_PI_2 (M_PI / 2)
#define M_PI_4 (M_PI / 4)
#define M_1_PI 0.3183098861837907
#define M_2_PI 0.6366197723675814
#define M_2_SQRTPI 1.1283791670955126
#define M_SQRT2 1.4142135623730951
#define M_SQRT1_2 0.7071067811865476
