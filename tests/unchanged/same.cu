// What a program may count on. Each case passes alone too.
#include "cases.h"
#include <algorithm>
#include <dlfcn.h>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>
#include <vector>

__global__ void copy_word(int* to, const int* from) { *to = *from; }
__global__ void clear(char* start, char* end) {
    while (start < end) *start++ = 0;
}
__global__ void spin(volatile int* flag) {
    while (!*flag) {}
}

static int* pinned_word() {
    int* const word = (int*)aligned_alloc(4096, 4096);
    OK(cudaHostRegister(word, 4096, 0));
    return &(*word = 0);
}

static size_t free_memory() {
    size_t free, total;
    OK(cudaMemGetInfo(&free, &total));
    return free;
}

// Runs another case in a process without the layer.
static bool passes_elsewhere(const std::string& name, const std::string& argument) {
    return !system(("env -u LD_PRELOAD " + std::string(arguments[0]) + " " + name + " " + argument).c_str());
}

CASE(new_memory_is_zero) {
    for (size_t bytes : {size_t(100), size_t(300000), MIB, 3 * MIB + 1}) {
        std::vector<char> found(bytes);
        for (int round = 0; round < 40; ++round) {
            char* data;
            OK(cudaMalloc(&data, bytes));
            EXPECT(size_t(data) % 512 == 0);
            OK(cudaMemcpy(found.data(), data, bytes, DOWN));
            EXPECT(size_t(std::count(found.begin(), found.end(), 0)) == bytes);
            OK(cudaMemset(data, 7, bytes));
            OK(cudaFree(data));
        }
    }
}

CASE(a_free_waits_for_every_stream) {
    int *const word = pinned_word(), *data;
    cudaStream_t stream;
    OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    for (int round = 1; round < 100; ++round) {
        OK(cudaMalloc(&data, round % 2 ? 4 : 3 * MIB));
        OK(cudaMemcpyAsync(data, &round, 4, UP, stream));
        copy_word<<<1, 1, 0, stream>>>(word, data);
        OK(cudaFree(data));
        EXPECT(*word == round);
    }
}

CASE(freed_memory_counts_as_free) {
    make_a_habit(100);
    const size_t before = free_memory();
    make_a_habit(64 * MIB);
    std::vector<void*> rows(3000);
    for (void*& row : rows) OK(cudaMalloc(&row, 10000));
    EXPECT(before - free_memory() >= 26 * MIB);
    for (void* row : rows) OK(cudaFree(row));
    EXPECT(free_memory() == before);
}

CASE(freed_memory_can_be_had) {
    const size_t nearly_all = free_memory() - 64 * MIB;
    void* data;
    make_a_habit(256 * MIB);
    OK(cudaMalloc(&data, nearly_all));
    OK(cudaFree(data));
    EXPECT(cudaMalloc(&data, 2 * nearly_all) == cudaErrorMemoryAllocation);

    // The driver's own answer, which the layer does not change, shows what other processes can have.
    const auto find = (void* (*)(void*, const char*))dlsym(dlopen("libc.so.6", RTLD_NOW), "dlsym");
    const auto real = (int (*)(size_t*, size_t*))find(dlopen("libcuda.so.1", RTLD_NOW), "cuMemGetInfo_v2");
    make_a_habit(256 * MIB);
    alarm(20);
    for (size_t free = 0, total; free < nearly_all; usleep(1000)) OK(real(&free, &total));

#ifndef STAND_IN
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    OK(cudaStreamCreate(&stream));
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    OK(cudaMallocAsync(&data, nearly_all - 512 * MIB, stream));
    OK(cudaFreeAsync(data, stream));
    OK(cudaStreamEndCapture(stream, &graph));
    OK(cudaGraphInstantiate(&executable, graph, 0));
    make_a_habit(1024 * MIB);
    OK(cudaGraphLaunch(executable, stream));
    OK(cudaDeviceSynchronize());
#endif
}

CASE(open_handle) {
    cudaIpcMemHandle_t handle;
    for (int at = 0; at < 64; ++at) handle.reserved[at] = std::stoi(std::string(arguments[2] + 2 * at, 2), nullptr, 16);
    char *data, found;
    OK(cudaIpcOpenMemHandle((void**)&data, handle, cudaIpcMemLazyEnablePeerAccess));
    OK(cudaMemcpy(&found, data + 99, 1, DOWN));
    EXPECT(found == 5);
    OK(cudaMemset(data, 6, 100));
    OK(cudaDeviceSynchronize());
}

CASE(another_process_opens_a_buffer) {
    for (size_t bytes : {size_t(100), 5 * MIB}) {
        make_a_habit(bytes);
        char *data[3], found;
        for (int at = 0; at < 3; ++at) {
            OK(cudaMalloc(&data[at], bytes));
            OK(cudaMemset(data[at], 4 + at % 2, bytes));
        }
        OK(cudaDeviceSynchronize());
        cudaIpcMemHandle_t handle = {};
        OK(cudaIpcGetMemHandle(&handle, data[1]));
        char text[129];
        for (int at = 0; at < 64; ++at) snprintf(text + 2 * at, 3, "%02x", (unsigned char)handle.reserved[at]);
        EXPECT(passes_elsewhere("open_handle", text));
        for (int at = 0; at < 3; ++at) {
            OK(cudaMemcpy(&found, data[at], 1, DOWN));
            EXPECT(found == 4 + at % 2 * 2);
            OK(cudaFree(data[at]));
        }
    }
}

static void round_trip(size_t bytes, char value) {
    std::vector<char> sent(bytes, value), back(bytes);
    char* data;
    OK(cudaMalloc(&data, bytes));
    OK(cudaMemcpy(data, sent.data(), bytes, UP));
    OK(cudaMemcpy(back.data(), data, bytes, DOWN));
    EXPECT(sent == back);
    OK(cudaFree(data));
}

CASE(threads_and_gpus) {
    int gpus;
    OK(cudaGetDeviceCount(&gpus));
    for (int used : {1, gpus}) {
        std::vector<std::thread> threads;
        for (int index = 0; index < 4; ++index)
            threads.emplace_back([=] {
                OK(cudaSetDevice(index % used));
                for (int round = 0; round < 200; ++round) round_trip(round % 10 ? 1 + round * 997 : 6 * MIB, index + round);
            });
        for (std::thread& thread : threads) thread.join();
    }
}

CASE(resets_and_forks) {
    for (int round = 0; round < 3; ++round) {
        for (size_t bytes : {size_t(8), size_t(8), 40 * MIB, 40 * MIB}) round_trip(bytes, round);
        int status;
        if (!fork()) _exit(7);
        EXPECT(wait(&status) > 0 && WEXITSTATUS(status) == 7);
        round_trip(40 * MIB, 9);
        OK(cudaDeviceReset());
    }
}

CASE(partly_pinned_memory_is_refused) {
    round_trip(40 * MIB, 1);
    char *const host = (char*)aligned_alloc(4096, 40 * MIB), *data;
    OK(cudaMalloc(&data, 40 * MIB));
    OK(cudaHostRegister(host, MIB, 0));
    EXPECT(cudaMemcpy(data, host, 40 * MIB, UP) == cudaErrorInvalidValue);
    OK(cudaHostUnregister(host));
    OK(cudaMemcpy(data, host, 40 * MIB, UP));
    OK(cudaFree(data));
}

CASE(the_end_of_pinned_memory_is_no_host_pointer) {
    char* const host = (char*)aligned_alloc(4096, 8192);
    OK(cudaHostRegister(host, 4096, 0));
    clear<<<1, 1>>>(host, host + 4096);
    OK(cudaDeviceSynchronize());
}

// A search from a library goes on after that library, and not after the layer.
CASE(lookups_start_at_their_caller) {
    EXPECT(dlsym(RTLD_NEXT, "sigaction") == dlsym(RTLD_DEFAULT, "sigaction"));
    EXPECT(!dlsym(dlopen("libc.so.6", RTLD_NOW), "cuMemAlloc_v2") && dlerror());
    EXPECT(dlsym(dlopen("libc.so.6", RTLD_NOW), "cuserid") && !dlerror());
}

#ifndef STAND_IN
// A kernel that waits for the host holds up nothing that it would not hold up anyway.
CASE(nothing_new_waits) {
    int* const flag = pinned_word();
    cudaStream_t stream, other;
    OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    OK(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking));
    round_trip(40 * MIB, 1);
    std::vector<char> host(40 * MIB);
    int *data, *more[3];
    OK(cudaMalloc(&data, host.size()));
    copy_word<<<1, 1>>>(data, data);
    make_a_habit(8), make_a_habit(8 * MIB), make_a_habit(30 * MIB);
    alarm(60);
    spin<<<1, 1, 0, stream>>>(flag);
    OK(cudaMemcpyAsync(data, host.data(), MIB, UP, stream));
    usleep(100000);
    free_memory();
    EXPECT(cudaMalloc(&more[0], size_t(1) << 40) == cudaErrorMemoryAllocation);
    for (int*& one : more) OK(cudaMalloc(&one, &one == more ? 8 : 8 * MIB));
    OK(cudaMemcpyAsync(host.data(), more[1], 8 * MIB, DOWN, other));
    OK(cudaFreeAsync(more[0], stream));
    const int one = 1;
    OK(cudaMemcpyAsync(more[2], &one, 4, UP, other));
    copy_word<<<1, 1, 0, other>>>(flag, more[2]);
    for (int* buffer : {data, more[1], more[2]}) OK(cudaFree(buffer));
}

CASE(captures) {
    make_a_habit(8);
    int *data, *other, found;
    cudaStream_t stream;
    cudaGraph_t graph;
    OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    OK(cudaMalloc(&data, 8));
    for (bool frees : {false, true}) {
        OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        EXPECT((frees ? cudaFree(data) : cudaMalloc(&other, 8)) == cudaErrorStreamCaptureUnsupported);
        EXPECT(cudaStreamEndCapture(stream, &graph) == cudaErrorStreamCaptureInvalidated);
    }

    OK(cudaMalloc(&other, 8));
    OK(cudaMemset(data, 1, 4));
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    copy_word<<<1, 1, 0, stream>>>(data + 1, data);
    std::thread([=] { OK(cudaFree(other)); make_a_habit(8); }).join();
    usleep(100000);
    OK(cudaStreamEndCapture(stream, &graph));
    size_t nodes;
    cudaGraphExec_t executable;
    OK(cudaGraphGetNodes(graph, nullptr, &nodes));
    OK(cudaGraphInstantiate(&executable, graph, 0));
    OK(cudaGraphLaunch(executable, 0));
    OK(cudaMemcpy(&found, data + 1, 4, DOWN));
    EXPECT(nodes == 1 && found == 0x01010101);
    OK(cudaFree(data));
}
#endif
