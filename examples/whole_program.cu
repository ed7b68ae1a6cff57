// An ordinary CUDA program, which nvcc builds and runs as it is. `whole_program.rs` takes its kernels.
#include <cuda_runtime.h>
#include <cstdlib>
#include <iostream>
#include <vector>

#define CHECK(call)                                                          \
    if (cudaError_t error = (call)) {                                        \
        std::cerr << #call << ": " << cudaGetErrorString(error) << '\n';     \
        std::exit(1);                                                        \
    }

const int THREADS = 256;

__global__ void add5(int* values, size_t len) {
    const size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (i < len) values[i] += 5;
}

template <int Factor> __global__ void multiply(int* values, size_t len) {
    const size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (i < len) values[i] *= Factor;
}

unsigned blocks_for(size_t len) { return (len + THREADS - 1) / THREADS; }

int* wrapper_1(const std::vector<int>& input) {
    int* data;
    CHECK(cudaMalloc(&data, input.size() * sizeof(int)));
    CHECK(cudaMemcpy(data, input.data(), input.size() * sizeof(int), cudaMemcpyHostToDevice));
    add5<<<blocks_for(input.size()), THREADS>>>(data, input.size());
    return data;
}

std::vector<int> wrapper_2(int* data, size_t len) {
    std::vector<int> output(len);
    multiply<5><<<blocks_for(len), THREADS>>>(data, len);
    CHECK(cudaMemcpy(output.data(), data, len * sizeof(int), cudaMemcpyDeviceToHost));
    return output;
}

int main() {
    int* data = wrapper_1(std::vector<int>(10));
    for (int value : wrapper_2(data, 10)) std::cout << value << ' ';
    CHECK(cudaFree(data));
}
