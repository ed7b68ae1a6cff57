// Stands in for <cuda_bf16.h>, which brings <cuda_fp16.h> with it. All but the names is in small_floats.h.
#pragma once
#define __CUDA_BF16_TYPES_EXIST__

#include <cuda_fp16.h>

#define DEVSESSION_ONE __nv_bfloat16
#define DEVSESSION_TWO __nv_bfloat162
#define DEVSESSION_RAW_ONE __nv_bfloat16_raw
#define DEVSESSION_RAW_TWO __nv_bfloat162_raw
#define DEVSESSION_OTHER __half
#define DEVSESSION_NAME(before, after) before##bfloat16##after
#define DEVSESSION_FRACTION 7
#ifndef __CUDA_NO_BFLOAT16_CONVERSIONS__
#define DEVSESSION_CONVERSIONS
#endif
#ifndef __CUDA_NO_BFLOAT16_OPERATORS__
#define DEVSESSION_OPERATORS_OF_ONE
#endif
#ifndef __CUDA_NO_BFLOAT162_OPERATORS__
#define DEVSESSION_OPERATORS_OF_TWO
#endif
#include "devsession/cpu/small_floats.h"

inline __nv_bfloat162 __bfloat162bfloat162(__nv_bfloat16 x_) { return {x_, x_}; }

#ifndef __CUDA_NO_HALF_CONVERSIONS__
inline __half::__half(__nv_bfloat16 x_) : __half(__bfloat162float(x_)) {}
#endif
#ifndef __CUDA_NO_BFLOAT16_CONVERSIONS__
inline __nv_bfloat16::__nv_bfloat16(__half x_) : __nv_bfloat16(__half2float(x_)) {}
#endif

#ifndef CUDA_NO_BFLOAT16
typedef __nv_bfloat16 nv_bfloat16;
typedef __nv_bfloat162 nv_bfloat162;
#endif
