__device__ size_t rank() { return blockIdx.x * (size_t)blockDim.x + threadIdx.x; }

// Adds 5 to each of `len` values.
__global__ void add5(int* values, size_t len) {
    if (rank() < len) values[rank()] += 5;
}

// Multiplies each of `len` values by 5.
__global__ void mul5(int* values, size_t len) {
    if (rank() < len) values[rank()] *= 5;
}
