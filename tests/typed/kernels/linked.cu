#include "near/value.cuh"
__device__ int linked() { return near_value + 5; }
