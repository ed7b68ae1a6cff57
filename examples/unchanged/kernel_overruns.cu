// The grid is rounded up to whole blocks, and the kernel never compares its index with the length. Needs --check.
#include <cstdio>

__global__ void number(int* values) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    values[i] = i;
}

int main() {
    const int count = 1000;
    int *data, last;
    cudaMalloc(&data, count * sizeof(int)); // The buffer.
    number<<<(count + 255) / 256, 256>>>(data); // The mistake.
    cudaMemcpy(&last, data + count - 1, sizeof last, cudaMemcpyDeviceToHost);
    printf("%d\n", last);
    cudaFree(data);
}
