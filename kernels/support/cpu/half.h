// Stands in for <cuda_fp16.h>. All but the names is in small_floats.h.
#pragma once
#define __CUDA_FP16_TYPES_EXIST__

struct __nv_bfloat16;

#define DEVSESSION_ONE __half
#define DEVSESSION_TWO __half2
#define DEVSESSION_RAW_ONE __half_raw
#define DEVSESSION_RAW_TWO __half2_raw
#define DEVSESSION_OTHER __nv_bfloat16
#define DEVSESSION_NAME(before, after) before##half##after
#define DEVSESSION_FRACTION 10
#ifndef __CUDA_NO_HALF_CONVERSIONS__
#define DEVSESSION_CONVERSIONS
#endif
#ifndef __CUDA_NO_HALF_OPERATORS__
#define DEVSESSION_OPERATORS_OF_ONE
#endif
#ifndef __CUDA_NO_HALF2_OPERATORS__
#define DEVSESSION_OPERATORS_OF_TWO
#endif
#include "devsession/cpu/small_floats.h"

inline __half2 __half2half2(__half x_) { return {x_, x_}; }

#ifndef CUDA_NO_HALF
typedef __half half, nv_half, __nv_half;
typedef __half2 half2, nv_half2, __nv_half2;
typedef __half_raw __nv_half_raw;
typedef __half2_raw __nv_half2_raw;
#endif
