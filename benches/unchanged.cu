// An ordinary CUDA program, to time alone and under `devsession run`. Each line of its input names some work, its
// size in bytes and how often to do it. It answers with the seconds on the clock and on the CPU.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <iostream>
#include <numeric>
#include <string>
#include <vector>

#define CHECK(condition) \
    if (!(condition)) fprintf(stderr, "line %d: not so: %s\n", __LINE__, #condition), exit(1)
#define OK(call) CHECK((call) == cudaSuccess)

__global__ void add5(int* values, size_t len) {
    const size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (i < len) values[i] += 5;
}

template <class Work> void measure(int repeats, Work work) {
    const auto start = std::chrono::steady_clock::now();
    const clock_t cpu = clock();
    for (int round = 0; round < repeats; ++round) work();
    OK(cudaDeviceSynchronize());
    const std::chrono::duration<double> wall = std::chrono::steady_clock::now() - start;
    std::cout << wall.count() << ' ' << double(clock() - cpu) / CLOCKS_PER_SEC << ' ';
}

int main() {
    std::string work;
    size_t bytes;
    for (int repeats; std::cin >> work >> bytes >> repeats; std::cout << std::endl) {
        const size_t len = bytes / sizeof(int), blocks = (len + 255) / 256;
        std::vector<int> sent(len), back(len);
        std::iota(sent.begin(), sent.end(), 0);
        int *data, added = 0;
        if (work == "cycle") {
            measure(repeats, [&] {
                OK(cudaMalloc(&data, bytes));
                OK(cudaMemcpy(data, sent.data(), bytes, cudaMemcpyHostToDevice));
                add5<<<blocks, 256>>>(data, len);
                OK(cudaMemcpy(back.data(), data, bytes, cudaMemcpyDeviceToHost));
                OK(cudaFree(data));
            });
            added = 5;
        } else {
            OK(cudaMalloc(&data, 2 * bytes));
            OK(cudaMemcpy(data, sent.data(), bytes, cudaMemcpyHostToDevice));
            if (work == "launch") measure(repeats, [&] { add5<<<blocks, 256>>>(data, len), added += 5; });
            if (work == "2d") {
                measure(repeats, [&] {
                    OK(cudaMemcpy2D(data, 8192, sent.data(), 4096, 4096, bytes / 4096, cudaMemcpyHostToDevice));
                    OK(cudaMemcpy2D(back.data(), 4096, data, 8192, 4096, bytes / 4096, cudaMemcpyDeviceToHost));
                });
            }
            if (work == "rows") {
                std::vector<char*> rows(10000);
                measure(repeats, [&] {
                    for (size_t row = 0; row < rows.size(); ++row) OK(cudaMalloc(&rows[row], 1 + row * 7919 % bytes));
                    for (char* row : rows) OK(cudaFree(row));
                });
            }
            if (work != "2d") OK(cudaMemcpy(back.data(), data, bytes, cudaMemcpyDeviceToHost));
            OK(cudaFree(data));
        }
        for (size_t i = 0; i < len; ++i) CHECK(back[i] == sent[i] + added);
    }
}
