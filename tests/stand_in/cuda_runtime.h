// Enough of CUDA's runtime for the tests of `devsession run`, over the stand-in driver. It finds the driver's calls as
// the real one does. A test rewrites `k<<<a, b>>>(...)` as `cudaLauncher("k", k, a, b)(...)`.
#pragma once

#include "kernel.h"
#include <cstdint>
#include <cstdlib>
#include <dlfcn.h>
#include <map>
#include <mutex>

#define STAND_IN

typedef int cudaError_t;
typedef void* cudaStream_t;
enum { cudaSuccess, cudaErrorInvalidValue, cudaErrorMemoryAllocation, cudaStreamNonBlocking = 1, cudaIpcMemLazyEnablePeerAccess = 1 };
enum cudaMemcpyKind { cudaMemcpyHostToDevice = 1, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice, cudaMemcpyDefault };
struct cudaIpcMemHandle_t {
    char reserved[64];
};
struct cudaPointerAttributes {
    int type, device;
};

template <class... Values> int cudaCallDriver(const char* name, Values... values) {
    typedef int (*Find)(const char*, void**, int, uint64_t, int*);
    static const Find find = [] {
        void* found = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGetProcAddress_v2");
        reinterpret_cast<Find>(found)("cuGetProcAddress", &found, 13000, 0, nullptr);
        return Find(found);
    }();
    void* function;
    if (find(name, &function, 13000, 0, nullptr)) abort();
    return reinterpret_cast<int (*)(Values...)>(function)(values...);
}

inline std::mutex cudaLock;
inline void* cudaContexts[2];
inline thread_local int cudaDevice;

inline void* cudaContextOf(int device) {
    const std::lock_guard lock(cudaLock);
    if (!cudaContexts[device]) cudaCallDriver("cuDevicePrimaryCtxRetain", &cudaContexts[device], device);
    return cudaContexts[device];
}

template <class... Values> int cudaCall(const char* name, Values... values) {
    cudaCallDriver("cuCtxSetCurrent", cudaContextOf(cudaDevice));
    return cudaCallDriver(name, values...);
}

inline int cudaGetDeviceCount(int* count) { return cudaCallDriver("cuDeviceGetCount", count); }
inline int cudaSetDevice(int device) { return cudaDevice = device, 0; }
inline int cudaDeviceEnablePeerAccess(int peer, unsigned flags) { return cudaCall("cuCtxEnablePeerAccess", cudaContextOf(peer), flags); }
inline int cudaDeviceReset() { return cudaContexts[cudaDevice] = nullptr, cudaCallDriver("cuDevicePrimaryCtxReset", cudaDevice); }
inline int cudaDeviceSynchronize() { return cudaCall("cuCtxSynchronize"); }
inline int cudaGetLastError() { return 0; }
inline int cudaMemGetInfo(size_t* free, size_t* total) { return cudaCall("cuMemGetInfo", free, total); }
inline int cudaMalloc(void* out, size_t bytes) { return cudaCall("cuMemAlloc", out, bytes); }
inline int cudaMallocPitch(void* out, size_t* pitch, size_t width, size_t rows) { return cudaCall("cuMemAllocPitch", out, pitch, width, rows, 4u); }
inline int cudaMallocAsync(void* out, size_t bytes, cudaStream_t stream) { return cudaCall("cuMemAllocAsync", out, bytes, stream); }
inline int cudaFree(void* start) { return cudaCall("cuMemFree", start); }
inline int cudaFreeAsync(void* start, cudaStream_t stream) { return cudaCall("cuMemFreeAsync", start, stream); }
inline int cudaHostRegister(void* start, size_t bytes, unsigned flags) { return cudaCall("cuMemHostRegister", start, bytes, flags); }
inline int cudaHostUnregister(void* start) { return cudaCall("cuMemHostUnregister", start); }
inline int cudaMemset(void* to, int value, size_t bytes) { return cudaCall("cuMemsetD8", to, value, bytes); }
inline int cudaMemset2D(void* to, size_t pitch, int value, size_t width, size_t rows) { return cudaCall("cuMemsetD2D8", to, pitch, value, width, rows); }
inline int cudaStreamCreateWithFlags(cudaStream_t* out, unsigned flags) { return cudaCall("cuStreamCreate", out, flags); }
inline int cudaStreamSynchronize(cudaStream_t stream) { return cudaCall("cuStreamSynchronize", stream); }
inline int cudaIpcGetMemHandle(cudaIpcMemHandle_t* out, void* start) { return cudaCall("cuIpcGetMemHandle", out, start); }
inline int cudaIpcOpenMemHandle(void** out, cudaIpcMemHandle_t handle, unsigned flags) { return cudaCall("cuIpcOpenMemHandle", out, handle, flags); }

inline int cudaPointerGetAttributes(cudaPointerAttributes* out, const void* address) {
    const int which[] = {2, 9};
    void* values[] = {&out->type, &out->device};
    return cudaCall("cuPointerGetAttributes", 2, +which, +values, address);
}

inline int cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
    const char* const names[] = {"", "cuMemcpyHtoD", "cuMemcpyDtoH", "cuMemcpyDtoD", "cuMemcpy"};
    return cudaCall(names[kind], to, from, bytes);
}

inline int cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
    const char* const names[] = {"", "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuMemcpyDtoDAsync", "cuMemcpyAsync"};
    return cudaCall(names[kind], to, from, bytes, stream);
}

inline int cudaMemcpy2D(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t rows, cudaMemcpyKind kind) {
    const size_t from_type = kind == cudaMemcpyHostToDevice ? 1 : 2, to_type = kind == cudaMemcpyDeviceToHost ? 1 : 2;
    const size_t copy[] = {0, 0, from_type, size_t(from), size_t(from), 0, from_pitch, 0, 0, to_type, size_t(to), size_t(to), 0, to_pitch, width, rows};
    return cudaCall("cuMemcpy2DUnaligned", +copy);
}

template <class... Values> struct cudaLauncher {
    StandInKernel kernel;
    unsigned blocks, threads;
    cudaStream_t stream;

    cudaLauncher(const char* name, void (*body)(Values...), unsigned blocks, unsigned threads, int = 0, cudaStream_t stream = nullptr)
        : kernel(name, body), blocks(blocks), threads(threads), stream(stream) {}

    void operator()(Values... values) {
        void* arguments[] = {&values..., nullptr};
        cudaCall("cuLaunchKernel", &kernel, blocks, 1u, 1u, threads, 1u, 1u, 0u, stream, +arguments, nullptr);
    }
};

// In a kernel, these are the device's.
inline void* cudaHeapAllocate(size_t bytes) {
    void* start;
    return cudaCallDriver("standInMalloc", &start, bytes) ? malloc(bytes) : start;
}
#define malloc cudaHeapAllocate
#define __trap() cudaCallDriver("standInFail", 719)
