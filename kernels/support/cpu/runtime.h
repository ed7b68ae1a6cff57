// CUDA's qualifiers, indices and barriers for a host compiler. The scheduler on the other side of
// `ThreadBlock` and `Wait` is src/backend/cpu/block.rs.
#pragma once

typedef decltype(sizeof 0) size_t;
typedef decltype((char*)0 - (char*)0) ptrdiff_t;
typedef long clock_t;
#define NULL __null
#define __CUDACC__ 1

#define DEVSESSION_KEPT __attribute__((__used__, __retain__))
#define __global__ DEVSESSION_KEPT
#define __device__
#define __constant__
#define __host__
#define __shared__ thread_local
#define __managed__ _Pragma("GCC error \"the CPU backend can't run managed memory\"")
#define __forceinline__ __inline__
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __maxnreg__(count)
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)
#define __builtin_assume(condition) ((void)0)

#include "vectors.h"

static thread_local uint3 threadIdx, blockIdx;
static thread_local dim3 blockDim, gridDim;
constexpr int warpSize = 32;

namespace devsession_cpu {

enum Reason : unsigned { block_barrier, warp_barrier, convergence, pause, grid_barrier };

struct Wait {
    Reason reason;
    unsigned thread;
    unsigned mask; // In: the lanes to wait for. Out: the lanes, or the number of threads, that came.
    unsigned long long value;
    unsigned long long values[32];
};

struct ThreadBlock {
    uint3 blocks, threads, index;
    unsigned next, count;
    void (*wait)(ThreadBlock*, Wait*);
    void (*fail)(ThreadBlock*, const char* what, const char* file, int line);
    void (*warn)(const char* what, const char* file, int line);
    void* (*allocate)(size_t);
    void (*release)(void*);
};

static thread_local ThreadBlock* block;

inline unsigned thread_rank() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }

inline Wait wait(Reason reason, unsigned mask, unsigned long long value) {
    const uint3 self = threadIdx;
    Wait state;
    state.reason = reason, state.thread = thread_rank(), state.mask = mask, state.value = value;
    block->wait(block, &state);
    threadIdx = self;
    return state;
}

[[noreturn]] inline void fail(const char* what, const char* file, int line) {
    block->fail(block, what, file, line);
    __builtin_unreachable();
}

template <size_t... I> struct Indices {};

// It doubles the list, since counting one by one would pass the compiler's limit on nesting.
template <class Half, bool Odd> struct Doubled;
template <size_t... I> struct Doubled<Indices<I...>, false> { typedef Indices<I..., sizeof...(I) + I...> indices; };
template <size_t... I> struct Doubled<Indices<I...>, true> { typedef Indices<0, 1 + I..., 1 + sizeof...(I) + I...> indices; };
template <size_t N> struct Count : Doubled<typename Count<N / 2>::indices, N % 2> {};
template <> struct Count<0> { typedef Indices<> indices; };

// A GPU copies a parameter's bits, and calls neither its constructor nor its destructor. Here, a class
// that has one is passed as the address of a copy.
template <class T> struct IsTrivial { static const bool value = __has_trivial_copy(T) && __has_trivial_destructor(T); };
template <class T, bool = IsTrivial<T>::value> struct Parameter {
    typedef T passed;
    const T* value;
    Parameter(void* from) : value(static_cast<T*>(from)) {}
    const T& get() { return *value; }
};
template <class T> struct Parameter<T, false> {
    typedef void* passed;
    alignas(T) char copy[sizeof(T)];
    Parameter(void* from) { __builtin_memcpy(copy, from, sizeof(T)); }
    void* get() { return copy; }
};

// Runs the block's threads that have not started. When one of them waits, the scheduler calls this
// again on another stack.
template <class... T, size_t... I>
inline void run_threads(ThreadBlock* self, void (*kernel)(typename Parameter<T>::passed...), void** arguments, Indices<I...>) {
    block = self, blockIdx = self->index, blockDim = self->threads, gridDim = self->blocks;
    const unsigned width = self->threads.x, height = self->threads.y;
    uint3& thread = threadIdx;
    while (self->next < self->count) {
        const unsigned rank = self->next++;
        thread = rank < width ? uint3{rank, 0, 0} : uint3{rank % width, rank / width % height, rank / width / height};
        kernel(Parameter<T>(arguments[I]).get()...);
    }
}

template <class Function> struct Entry;
template <class... T> struct Entry<void(T...)> {
    static void run(ThreadBlock* self, void (*kernel)(typename Parameter<T>::passed...), void** arguments) {
        run_threads<T...>(self, kernel, arguments, typename Count<sizeof...(T)>::indices());
    }
};

template <class To, class From> inline To bits(const From& from) {
    To to{};
    __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

} // namespace devsession_cpu

// The loader finds every other symbol from this one.
extern "C" __attribute__((visibility("default"))) const char devsession_anchor = 0;

template <class Function> constexpr auto devsession_entry_of = &devsession_cpu::Entry<Function>::run;

inline int __syncthreads_count(int vote) {
    return devsession_cpu::wait(devsession_cpu::block_barrier, 0, vote != 0).value;
}
inline void __syncthreads() { __syncthreads_count(0); }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }
inline void __nanosleep(unsigned) { devsession_cpu::wait(devsession_cpu::pause, 0, 0); }
inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_block() { __threadfence(); }
inline void __threadfence_system() { __threadfence(); }

[[noreturn]] inline void __trap() { devsession_cpu::fail("trap", nullptr, 0); }
#define assert(...) ((__VA_ARGS__) ? (void)0 : devsession_cpu::fail("assert(" #__VA_ARGS__ ") failed", __FILE__, __LINE__))

extern "C" {
int printf(const char*, ...);
void* memcpy(void*, const void*, size_t);
void* memset(void*, int, size_t);
int clock_gettime(int, long (*)[2]);
}

// Counts nanoseconds, as a GPU at 1 GHz would.
inline long long clock64() {
    long now[2];
    clock_gettime(1, &now);
    return now[0] * 1000000000LL + now[1];
}
inline clock_t clock() { return clock64(); }

inline void* devsession_malloc(size_t bytes) { return devsession_cpu::block->allocate(bytes); }
inline void devsession_free(void* memory) { devsession_cpu::block->release(memory); }
#define malloc devsession_malloc
#define free devsession_free
inline void* operator new(size_t, void* place) noexcept { return place; }
inline void* operator new[](size_t, void* place) noexcept { return place; }
void* operator new(size_t bytes) { return malloc(bytes); }
void* operator new[](size_t bytes) { return malloc(bytes); }
void operator delete(void* memory) noexcept { free(memory); }
void operator delete[](void* memory) noexcept { free(memory); }
void operator delete(void* memory, size_t) noexcept { free(memory); }
void operator delete[](void* memory, size_t) noexcept { free(memory); }
extern "C" void __cxa_pure_virtual() { __trap(); }

// NVRTC has these built in.
namespace devsession_cpu {
template <class T> struct Plain { typedef T type; };
template <class T> struct Plain<T&> { typedef T type; };
template <class T> struct Plain<T&&> { typedef T type; };
} // namespace devsession_cpu
namespace std {
template <class T> constexpr auto&& move(T&& value) { return static_cast<typename devsession_cpu::Plain<T>::type&&>(value); }
template <class T> constexpr T&& forward(typename devsession_cpu::Plain<T>::type& value) { return static_cast<T&&>(value); }
template <class T> constexpr T&& forward(typename devsession_cpu::Plain<T>::type&& value) { return static_cast<T&&>(value); }
template <class T> class initializer_list {
    const T* first_ = nullptr;
    size_t count_ = 0;
    constexpr initializer_list(const T* first, size_t count) : first_(first), count_(count) {}

public:
    constexpr initializer_list() = default;
    constexpr size_t size() const { return count_; }
    constexpr const T* begin() const { return first_; }
    constexpr const T* end() const { return first_ + count_; }
};
} // namespace std
