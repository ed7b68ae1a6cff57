// Comes before every source on both backends: what one compiler has built in and the other lacks.
#pragma once

#ifdef DEVSESSION_CPU
#include "devsession/cpu/runtime.h"
#include "devsession/cpu/checks.h"
#include "devsession/cpu/polling.h"
#include "devsession/cpu/maths.h"
#include "devsession/cpu/intrinsics.h"
#include "devsession/cpu/atomics.h"
#include "devsession/cpu/warp.h"
#define DEVSESSION_INFINITY __builtin_inff()
#define DEVSESSION_NAN __builtin_nanf("")
#define DEVSESSION_OFFSET(type, field) __builtin_offsetof(type, field)
#else
#define DEVSESSION_INFINITY (1.0f / 0.0f)
#define DEVSESSION_NAN (-(0.0f / 0.0f))
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1202
#define DEVSESSION_OFFSET(type, field) ((size_t)__INTADDR__(&((type*)0)->field))
#else
#define DEVSESSION_OFFSET(type, field) ((size_t)&((type*)0)->field)
#endif
#pragma nv_diag_suppress 1215, 1444 // The probes name vector types that CUDA 13 deprecates.
#endif

// Goes around the exponent of each call of `pow`, and makes an integer one a `double`.
template <class T, class = decltype(T() % 1)> __device__ double devsession_promote(const T&, int);
template <class T> __device__ T devsession_promote(const T&, long);
template <class T> __device__ __forceinline__ constexpr auto devsession_exponent(const T& x) -> decltype(devsession_promote(x, 0)) {
    return x;
}

// Goes around each call of `isnan` and its kin, which give an `int` where nvcc's give a `bool`.
__device__ __forceinline__ constexpr bool devsession_truth(int x) { return x != 0; }
template <class T> __device__ __forceinline__ constexpr T devsession_truth(T x) { return x; }

// Stands for a member type that involves the host's libraries. A template can see that it is there, and no more.
template <unsigned long long N> struct devsession_host_type {
    static_assert(N + 1 == N, "device code looks into a type from the host's libraries");
};

#include "devsession/probe.h"
