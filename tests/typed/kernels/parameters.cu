#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <devsession.cuh>

// What `weigh` multiplies by.
__constant__ float weights[2][2] = {{1, 2}, {3, 4}};
namespace counts {
__device__ size_t launches;
}
const int not_a_variable = 3;

// Multiplies each value by its weight.
__global__ void weigh(float* __restrict__ out, const float* __restrict__ in, const float* bias, int len) {
    if (threadIdx.x == 0) ++counts::launches;
    if (threadIdx.x < len) out[threadIdx.x] = in[threadIdx.x] * (&weights[0][0])[threadIdx.x] + (bias ? *bias : 0);
}

__global__ void mixed(double* out, const char* text, const bool* flags, const void* bytes, const float2* pairs,
                      const __half* halves, __nv_bfloat16 brain, bool flag, unsigned char small, int2 both) {
    *out = text[1] + flags[0] + *(const int*)bytes + pairs[0].y + __half2float(halves[0]) + __bfloat162float(brain) + flag +
           small + both.y;
}

__global__ void many(int* out, int a, int b, int c, int d, int e, int f, int g, int h, int i, int j, int k, int l, int m,
                     int n, int o, int p, int q) {
    *out = a + b + c + d + e + f + g + h + i + j + k + l + m + n + o + p + 100 * q;
}

__global__ void bump_rows(int** rows) { ++rows[threadIdx.x][0]; }

__global__ void allocate_rows(int** rows) { *(rows[threadIdx.x] = (int*)malloc(sizeof(int))) = threadIdx.x; }

__global__ void take_rows(devsession::Arena<int> out) {
    if (int* row = out.take(threadIdx.x, 1)) *row = 10 * threadIdx.x;
}

__global__ void overrun(int* values, int len) { values[len] = 1; }
