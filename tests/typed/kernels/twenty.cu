// The kernels whose loading the benchmark times beside their compiling.
#ifndef SEED
#define SEED 1u
#endif

#define KERNEL(index)                                                                       \
    extern "C" __global__ void k##index(unsigned* mark, float* rows, int width) {           \
        float *row = rows + blockIdx.x * width, sum = 0;                                    \
        for (int i = threadIdx.x; i < width; i += 32) sum += expf(row[i] * (index + .5f));  \
        for (int by = 16; by; by /= 2) sum += __shfl_xor_sync(~0u, sum, by);                \
        for (int i = threadIdx.x; i < width; i += 32) row[i] = tanhf(row[i]) * rsqrtf(sum); \
        *mark = SEED;                                                                       \
    }

KERNEL(0) KERNEL(1) KERNEL(2) KERNEL(3) KERNEL(4) KERNEL(5) KERNEL(6) KERNEL(7) KERNEL(8) KERNEL(9)
KERNEL(10) KERNEL(11) KERNEL(12) KERNEL(13) KERNEL(14) KERNEL(15) KERNEL(16) KERNEL(17) KERNEL(18) KERNEL(19)
