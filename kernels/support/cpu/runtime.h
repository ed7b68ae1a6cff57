// CUDA's qualifiers, indices and barriers for a host compiler.
#pragma once

#pragma clang diagnostic ignored "-Wunknown-warning-option"
#pragma clang diagnostic ignored "-Wdeprecated-builtins"

#include "block.h"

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

// Where the compiler reports accesses to memory, it leaves out those of an opaque function.
#ifdef DEVSESSION_INSTRUMENTED
#define DEVSESSION_OPAQUE __attribute__((no_sanitize("thread", "alignment")))
#else
#define DEVSESSION_OPAQUE
#endif
#ifdef DEVSESSION_WATCHED
#define DEVSESSION_WATCH(...) __VA_ARGS__
#else
#define DEVSESSION_WATCH(...)
#endif
#define DEVSESSION_INLINED __attribute__((always_inline)) inline
// The section keeps it away from shared memory.
#define DEVSESSION_PER_CORE __attribute__((section(".tdata.devsession"))) thread_local

#include "vectors.h"

// The loader finds every other symbol from these.
extern "C" {
__attribute__((visibility("default"))) extern const char devsession_anchor = 0;
__attribute__((visibility("default"))) DEVSESSION_PER_CORE char devsession_thread_anchor = 0;
}

static DEVSESSION_PER_CORE uint3 threadIdx, blockIdx;
static DEVSESSION_PER_CORE dim3 blockDim, gridDim;
constexpr int warpSize = 32;

namespace devsession_cpu {

static DEVSESSION_PER_CORE ThreadBlock* block;

DEVSESSION_OPAQUE inline unsigned thread_rank() { return block->rank; }

DEVSESSION_INLINED Wait wait_here(Reason reason, unsigned mask, unsigned long long value, size_t polled) {
    const uint3 self = threadIdx;
    const unsigned polls = block->polls;
    Wait state;
    state.reason = reason, state.thread = block->rank, state.mask = mask, state.value = value, state.values[0] = polled;
    DEVSESSION_WATCH(devsession_watch_wait(&state, false));
    block->wait(block, &state);
    threadIdx = self, block->rank = state.thread, block->polls = polls;
    DEVSESSION_WATCH(devsession_watch_wait(&state, true));
    return state;
}
DEVSESSION_OPAQUE inline Wait wait(Reason reason, unsigned mask, unsigned long long value) { return wait_here(reason, mask, value, 0); }

[[noreturn]] DEVSESSION_OPAQUE __attribute__((noinline)) inline void fail(const char* what, const char* file = nullptr, int line = 0) {
    block->fail(block, what, file, line, __builtin_return_address(0));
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
template <class T> struct IsTrivial<T&> { static const bool value = true; };
template <class T, bool = IsTrivial<T>::value> struct Parameter {
    typedef T passed;
    typedef const T* source;
};
template <class T> struct Parameter<T&, true> : Parameter<T*> {};
template <class T> struct Parameter<T, false> {
    typedef void* passed;
    struct source {
        alignas(T) char copy[sizeof(T)];
        DEVSESSION_INLINED source(void* from) { __builtin_memcpy(copy, from, sizeof(T)); }
        DEVSESSION_INLINED void* operator*() { return copy; }
    };
};

// Runs the block's threads that have not started. When one of them waits, the scheduler calls this
// again on another stack.
template <class... T, size_t... I>
__attribute__((no_sanitize("thread", "alignment"))) inline void
run_threads(ThreadBlock* self, void (*kernel)(typename Parameter<T>::passed...), void** arguments, Indices<I...>) {
    block = self;
    __builtin_memcpy(&blockIdx, self->index, 12), __builtin_memcpy(&blockDim, self->threads, 12), __builtin_memcpy(&gridDim, self->blocks, 12);
    DEVSESSION_WATCH(if (self->next == 0) devsession_watch_block());
    const unsigned width = self->threads[0], height = self->threads[1];
    uint3& thread = threadIdx;
    while (self->next < self->count) {
        const unsigned rank = self->rank = self->next++;
        self->polls = 0;
        thread = rank < width ? uint3{rank, 0, 0} : uint3{rank % width, rank / width % height, rank / width / height};
        kernel(*typename Parameter<T>::source(arguments[I])...);
    }
}

template <class Function> struct Entry;
template <class... T> struct Entry<void(T...)> {
    __attribute__((no_sanitize("thread", "alignment"))) static void
    run(ThreadBlock* self, void (*kernel)(typename Parameter<T>::passed...), void** arguments) {
        run_threads<T...>(self, kernel, arguments, typename Count<sizeof...(T)>::indices());
    }
};

template <class To, class From> inline To bits(const From& from) {
    To to{};
    __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

} // namespace devsession_cpu

template <class Function> constexpr auto devsession_entry_of = &devsession_cpu::Entry<Function>::run;

inline int __syncthreads_count(int vote) {
    return devsession_cpu::wait(devsession_cpu::block_barrier, 0, vote != 0).value;
}
inline void __syncthreads() { __syncthreads_count(0); }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }

[[noreturn]] DEVSESSION_INLINED void __trap() { devsession_cpu::fail("trap"); }
#define assert(...) ((__VA_ARGS__) ? (void)0 : devsession_cpu::fail("assert(" #__VA_ARGS__ ") failed", __FILE__, __LINE__))

extern "C" {
int vsnprintf(char*, size_t, const char*, __builtin_va_list);
int devsession_host_vprintf(const char*, __builtin_va_list) asm("vprintf");
void* memcpy(void*, const void*, size_t);
void* memset(void*, int, size_t);
int clock_gettime(int, long (*)[2]);
}

// It reads its arguments once before it takes the output's lock, so that a bad one faults without that.
extern "C" DEVSESSION_OPAQUE inline int devsession_printf(const char* format, ...) {
    __builtin_va_list values;
    __builtin_va_start(values, format), vsnprintf(nullptr, 0, format, values), __builtin_va_end(values);
    __builtin_va_start(values, format);
    const int printed = devsession_host_vprintf(format, values);
    return __builtin_va_end(values), printed;
}
#define printf devsession_printf

#ifdef DEVSESSION_WATCHED
extern "C" DEVSESSION_OPAQUE __attribute__((noinline)) inline void* devsession_memcpy(void* to, const void* from, size_t bytes) {
    devsession_watch_access(to, bytes, devsession_writes, __builtin_return_address(0));
    devsession_watch_access(from, bytes, devsession_reads, __builtin_return_address(0));
    return memcpy(to, from, bytes);
}
extern "C" DEVSESSION_OPAQUE __attribute__((noinline)) inline void* devsession_memset(void* to, int value, size_t bytes) {
    devsession_watch_access(to, bytes, devsession_writes, __builtin_return_address(0));
    return memset(to, value, bytes);
}
#define memcpy devsession_memcpy
#define memset devsession_memset
#endif

// Counts nanoseconds, as a GPU at 1 GHz would.
DEVSESSION_OPAQUE inline long long clock64() {
    long now[2];
    devsession_cpu::block->has_read_clock = true;
    clock_gettime(1, &now);
    return now[0] * 1000000000LL + now[1];
}
inline clock_t clock() { return clock64(); }

DEVSESSION_OPAQUE inline void* devsession_malloc(size_t bytes) {
    void* memory = devsession_cpu::block->allocate(bytes);
    DEVSESSION_WATCH(devsession_watch_allocation(memory));
    return memory;
}
DEVSESSION_OPAQUE __attribute__((noinline)) inline void devsession_free(void* memory) {
    DEVSESSION_WATCH(devsession_watch_allocation(nullptr));
    devsession_cpu::block->release(devsession_cpu::block, memory, __builtin_return_address(0));
    asm volatile("");
}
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
