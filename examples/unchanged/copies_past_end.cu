// Allocates for a count of bytes where it meant elements, and never looks at a status.
#include <cstdio>
#include <vector>

int main() {
    const int count = 1000;
    std::vector<float> values(count, 1), back(count);
    float* data;
    cudaMalloc(&data, count); // The buffer.
    for (int round = 0; round < 100; ++round)
        cudaMemcpy(data, values.data(), count * sizeof(float), cudaMemcpyHostToDevice); // The mistake.
    cudaMemcpy(back.data(), data, sizeof(float), cudaMemcpyDeviceToHost);
    printf("%g\n", back[0]);
    cudaFree(data);
}
