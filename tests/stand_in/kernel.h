// The stand-in's kernels are functions of the host. Their threads run one after another, so none may wait for another.
#pragma once

#include <cstddef>
#include <cstring>
#include <functional>
#include <string>
#include <tuple>
#include <typeinfo>
#include <utility>
#include <vector>

#define __global__
#define __device__ static

struct dim3 {
    unsigned x;
};
static thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;
inline void __threadfence_system() {}

// What a function's handle points to.
struct StandInKernel {
    std::string name;
    // Each parameter's offset and size.
    std::vector<std::pair<size_t, size_t>> parameters;
    // Copies the arguments, and returns the launch.
    std::function<std::function<void()>(unsigned blocks, unsigned threads, void** arguments)> bind;

    template <class... Values> StandInKernel(std::string given, void (*body)(Values...)) {
        // The type is mangled as `Fv`, the parameters and `E`.
        const std::string type = typeid(void(Values...)).name();
        name = "_Z" + std::to_string(given.size()) + given + type.substr(2, type.size() - 3);
        size_t end = 0;
        ((end += -end % alignof(Values), parameters.push_back({end, sizeof(Values)}), end += sizeof(Values)), ...);
        bind = [body](unsigned blocks, unsigned threads, void** arguments) -> std::function<void()> {
            const auto next = [&] { return *arguments++; };
            const std::tuple<Values...> values{*static_cast<Values*>(next())...};
            return [=] {
                gridDim.x = blocks, blockDim.x = threads;
                for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
                    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) std::apply(body, values);
            };
        };
    }
};
