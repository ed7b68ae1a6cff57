// Mistakes for `devsession run` to name. A test finds a line by the word after its `@`.
#include "cases.h"
#include <csetjmp>
#include <csignal>
#include <sys/mman.h>
#include <unistd.h>

struct Wrapped {
    int* values;
    long length;
};

__global__ void set(int* values, long at) { values[at] = 1; }
__global__ void ignore(int, const int*) {}
__global__ void ignore_wrapped(Wrapped) {}
__global__ void set_through(int** table, int at) { table[0][at] = 1; }
__global__ void fail(Wrapped) { __trap(); }
__global__ void allocate(char** table, size_t bytes) {
    *table = (char*)malloc(bytes);
    for (size_t at = 0; at < bytes; at += 4099) (*table)[at] = at % 100;
}

__global__ void exhaust() {
    for (size_t bytes = MIB; bytes; bytes /= 2)
        while (char* const piece = (char*)malloc(bytes)) *(volatile char*)piece = 0;
}

static int host[100];

static int* buffer() {
    // With a second argument, the buffer is in one of the layer's blocks.
    if (arguments[2]) make_a_habit(sizeof host);
    int* data;
    OK(cudaMalloc(&data, sizeof host)); // @allocated
    return data;
}

static int* freed_buffer() {
    int* const data = buffer();
    OK(cudaFree(data)); // @freed
    return data;
}

#define REFUSED(call) EXPECT((call) == cudaErrorInvalidValue)

CASE(second_free) {
    int* const data = freed_buffer();
    REFUSED(cudaFree(data)); // @second_free
}
CASE(inner_free) {
    int* const data = buffer();
    REFUSED(cudaFree(data + 2)); // @inner_free
    OK(cudaFree(data));
}
CASE(host_free) { REFUSED(cudaFree(host)); } // @host_free
CASE(freed_copy) {
    int* const data = freed_buffer();
    REFUSED(cudaMemcpy(host, data + 1, 4, DOWN)); // @freed_copy
}
CASE(wrong_direction) {
    int* const data = buffer();
    REFUSED(cudaMemcpy(host, data, 4, UP)); // @wrong_direction
    OK(cudaFree(data));
}
static void upload(int* data, size_t bytes) { cudaMemcpy(data, host, bytes, UP); } // @helper
CASE(through_a_helper) {
    int* const data = buffer();
    upload(data + 1, 400); // @first_caller
    upload(data + 2, 400); // @second_caller
}
CASE(long_fill) {
    int* const data = buffer();
    REFUSED(cudaMemset(data + 99, 0, 5)); // @long_fill
    OK(cudaFree(data));
}
CASE(long_rows) {
    int* const data = buffer();
    REFUSED(cudaMemcpy2D(data, 100, host, 4, 4, 5, UP)); // @long_rows
    OK(cudaFree(data));
}
CASE(host_write) {
    volatile int* const data = buffer();
    data[3] = 1; // @host_write
}
CASE(host_write_in_library) {
    int* const data = buffer();
    snprintf((char*)data, 100, "%d", host[0]); // @host_write_in_library
}

static char* in_heap(size_t bytes) {
    char **table, *row;
    OK(cudaMalloc(&table, sizeof row));
    allocate<<<1, 1>>>(table, bytes);
    OK(cudaMemcpy(&row, table, sizeof row, DOWN));
    OK(cudaFree(table));
    return row;
}

CASE(heap_read) {
    volatile char* const row = in_heap(10);
    host[0] = row[1]; // @heap_read
}
CASE(heap_copies) {
#ifdef STAND_IN
    // With no kernel module to ask, one page of the heap is known.
    std::string bytes(MIB, -1);
#else
    std::string bytes(5 * MIB, -1);
#endif
    char *const second = in_heap(100), *const first = in_heap(bytes.size());
    OK(cudaMemcpy(&bytes[0], first, bytes.size(), DOWN));
    for (size_t at = 0; at < bytes.size(); at += 4099) EXPECT(bytes[at] == char(at % 100));
    OK(cudaMemcpy(second, "text", 5, UP));
    OK(cudaMemcpy(first + 1, second, 5, cudaMemcpyDeviceToDevice));
    OK(cudaMemcpy(&bytes[0], first + 1, 5, DOWN));
    EXPECT(bytes.c_str() == std::string("text"));
    // None of these is in the heap, or all of it.
    for (char* outside : {first - 8 * MIB, first + 8 * MIB, first + 64 * MIB, second, (char*)4096})
        REFUSED(cudaMemcpy(&bytes[0], outside, bytes.size(), DOWN));
    OK(cudaDeviceSynchronize());
    EXPECT(in_heap(MIB));
}

CASE(full_heap) {
    char *const row = in_heap(5000), byte;
    exhaust<<<1, 1>>>();
    OK(cudaMemcpy(&byte, row + 4099, 1, DOWN)); // @full_heap
    EXPECT(byte == 99);
}

CASE(host_argument) { ignore<<<1, 1>>>(0, host); } // @host_argument
CASE(freed_argument) {
    int *const data = freed_buffer(), *const other = buffer();
    ignore<<<1, 1>>>(0, data + 1); // @freed_argument
    OK(cudaFree(other));
}
CASE(freed_field) {
    int* const data = freed_buffer();
    ignore_wrapped<<<1, 1>>>(Wrapped{data, 1}); // @freed_field
}
CASE(other_gpu) {
    int* const data = buffer();
    OK(cudaSetDevice(1));
    ignore<<<1, 1>>>(0, data); // @other_gpu
    OK(cudaDeviceEnablePeerAccess(0, 0));
    ignore<<<1, 1>>>(0, data);
    OK(cudaFree(data));
}
CASE(underrun) {
    int* const data = buffer();
    set<<<1, 1>>>(data, 0);
    set<<<1, 1>>>(data, -2); // @underrun
    set<<<1, 1>>>(data, 99);
    OK(cudaFree(data));
}
CASE(overrun_through_table) {
    int *const data = buffer(), **table;
    OK(cudaMalloc(&table, sizeof data));
    OK(cudaMemcpy(table, &data, sizeof data, UP));
    set_through<<<1, 1>>>(table, 100); // @overrun_through_table
    set<<<1, 1>>>(data, 0);
    OK(cudaFree(table));
    OK(cudaFree(data));
}
CASE(overrun_then_crash) {
    int* const data = buffer();
    set<<<1, 1>>>(data, 100); // @overrun_then_crash
    OK(cudaDeviceSynchronize());
    raise(SIGKILL);
}
CASE(overrun_of_rows) {
    int* data;
    size_t pitch;
    OK(cudaMallocPitch(&data, &pitch, 100, 3));
    set<<<1, 1>>>(data, pitch * 3 / 4 - 1);
    set<<<1, 1>>>(data, pitch * 3 / 4); // @overrun_of_rows
    OK(cudaFree(data));
}
#ifndef STAND_IN
CASE(freed_row) {
    make_a_habit(8 * MIB);
    int *row, **table;
    OK(cudaMalloc(&row, 8 * MIB));
    OK(cudaMalloc(&table, sizeof row));
    OK(cudaMemcpy(table, &row, sizeof row, UP));
    OK(cudaFree(row));
    set_through<<<1, 1>>>(table, MIB); // @freed_row
    EXPECT(cudaDeviceSynchronize() == cudaErrorIllegalAddress);
}
#endif
CASE(fault) {
    int *const data = buffer(), local;
    set<<<1, 1>>>(data, 0);
    fail<<<1, 1>>>(Wrapped{&local, 1}); // @fault
    set<<<1, 1>>>(data, 1);
    // With a second argument, the program never hears of it.
    if (!arguments[2]) EXPECT(cudaDeviceSynchronize() != cudaSuccess && cudaMalloc(&arguments[2], 4) != cudaSuccess);
}

// Leaves two buffers, and ends as the second argument says.
CASE(leak) {
    const std::string how = arguments[2];
    for (int round = 0; round < 2; ++round) buffer(), freed_buffer();
    if (how == "reset") cudaDeviceReset();
    if (how == "_exit") _exit(3);
    if (how == "quick_exit") quick_exit(3);
    if (how == "abort") abort();
    if (how == "term") kill(getpid(), SIGTERM), pause();
    exit(3);
}

static sigjmp_buf before_the_fault;
static void go_back(int, siginfo_t* info, void*) { siglongjmp(before_the_fault, info->si_addr ? 1 : 2); }

CASE(own_handler) {
    struct sigaction action = {}, old;
    int* const data = buffer();
    EXPECT(!sigaction(SIGSEGV, nullptr, &old) && old.sa_handler == SIG_DFL && !(old.sa_flags & SA_SIGINFO));
    EXPECT(signal(SIGSEGV, SIG_DFL) == SIG_DFL && signal(SIGTERM, SIG_IGN) == SIG_DFL);
    action.sa_sigaction = go_back, action.sa_flags = SA_SIGINFO;
    EXPECT(!sigaction(SIGSEGV, &action, nullptr) && !sigaction(SIGSEGV, nullptr, &old) && old.sa_sigaction == go_back);
    static volatile int* const addresses[] = {data, (int*)mmap(nullptr, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), data};
    for (static int tried; tried < 3; ++tried)
        if (!sigsetjmp(before_the_fault, 1)) *addresses[tried] = 1, exit(1); // @own_handler
    raise(SIGTERM);
    OK(cudaFree(data));
}

CASE(unrelated_crash) {
    OK(cudaFree(buffer()));
    *(volatile int*)mmap(nullptr, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) = 1;
}
