// Records what expressions give, with their types. `evaluate.rs` appends the kernel and reads the records.
#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cuComplex.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math_constants.h>
#include <stdint.h>
namespace cg = cooperative_groups;
typedef unsigned long long Word;

template <class To, class From> __device__ To same_bits(const From& from) {
    To to{};
    memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

struct Record {
    Word* words;
    unsigned* types;

    __device__ __noinline__ void add(Word word, unsigned type) {
        *words = word, words += gridDim.x * blockDim.x;
        if (blockIdx.x + threadIdx.x == 0) *types++ = type;
    }
    // A type is a letter, a size, and the alignment of the vector that holds the value.
    template <class T> __device__ void add(T value, char letter, unsigned alignment) {
        add(same_bits<Word>(value), letter | sizeof(T) << 8 | alignment << 16);
    }
    __device__ void lane(float value, unsigned alignment) { add(value, 'f', alignment); }
    __device__ void lane(double value, unsigned alignment) { add(value, 'd', alignment); }
    __device__ void lane(__half value, unsigned alignment) { add(value, 'h', alignment); }
    __device__ void lane(__nv_bfloat16 value, unsigned alignment) { add(value, 'b', alignment); }
    template <class T> __device__ void lane(T value, unsigned alignment) { add(value, T(-1) < 0 ? 'i' : 'u', alignment); }

    template <class T> __device__ auto lanes(T vector, int) -> decltype(void(vector.x)) {
        for (int i = 0; i < sizeof vector / sizeof vector.x; ++i) lane((&vector.x)[i], alignof(T));
    }
    template <class T> __device__ void lanes(T scalar, long) { lane(scalar, alignof(T)); }

    // A `void` expression gets the built-in comma, and adds nothing.
    template <class T> __device__ __noinline__ void operator,(const T& value) { lanes(value, 0); }
};

// Each thread has four cells of global memory, for functions that take addresses.
#define CELL(index, T) ((T*)(cells + 4 * (4 * t + index)))
#define AT(index, value) stored(CELL(index, void), value)
template <class T> __device__ T* stored(void* cell, T value) { return &(*(T*)cell = value); }

// The groups that by_hand.txt names.
#define GRID cg::grid_group(cg::this_grid())
#define BLOCK cg::thread_block(cg::this_thread_block())
#define TILE(size) cg::tiled_partition<size>(BLOCK)
#define WARP cg::coalesced_group(cg::binary_partition(TILE(32), true))
#define SCATTERED cg::labeled_partition(TILE(32), int(t * t / 7 % 3))
template <class Group> __device__ uint4 place_in(const Group& group) {
    return make_uint4(group.thread_rank(), group.size(), group.meta_group_rank(), group.meta_group_size());
}
struct Lopsided {
    __device__ float operator()(float x, float y) const { return __fadd_rn(x, __fmul_rn(y, 0.5f)); }
};
struct Mark {
    __device__ int operator()(int* cell) const { return *cell = threadIdx.x + 1; }
};
