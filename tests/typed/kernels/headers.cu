// A whole program, whose files are all found in different ways.
#include <iostream>
#include <vector>

#include "given.cuh"
#include "near/../near/value.cuh"
#include "near/value.cuh"
#include <lib/value.cuh>

#define COMPUTED "near/computed.cuh"
#include COMPUTED

#ifdef DEVSESSION_CPU
#include "near/cpu.cuh"
#else
#include "near/gpu.cuh"
#endif

#if __has_include("near/present.cuh") && !__has_include("near/absent.cuh")
constexpr int optional = 12;
#endif

__device__ int linked();

__global__ void gather(int* values, char* text) {
    const int all[] = {given, near_value, lib_value, lib_sibling, computed, backend, linked(), optional};
    for (int i = 0; i < 8; ++i) values[i] = all[i];
    for (int i = 0; i < sizeof(GREETING); ++i) text[i] = GREETING[i];
}

#if __CUDA_ARCH__ >= 800
__global__ void architecture(int* out) { *out = __CUDA_ARCH__; }
#endif

int main() {
    std::vector<int> host(8);
    gather<<<1, 1>>>(nullptr, nullptr);
    std::cout << "host code is left out\n";
}
