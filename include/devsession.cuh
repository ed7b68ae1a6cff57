// Device code for kernels that make rows whose sizes the host does not know, and at the end an allocator
// for Thrust.
//
// `Session::compile` finds this header by itself; for nvcc, add its folder with -I.
//
//     __global__ void make(devsession::Arena<int> out, size_t rows) {
//         size_t row = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
//         if (row >= rows) return;
//         size_t length = row % 7;
//         if (int* values = out.take(row, length))
//             for (size_t i = 0; i < length; ++i) values[i] = i;
//     }
//
// The same kernel serves `with_arena` and both passes of `size_query`.
#ifndef DEVSESSION_CUH
#define DEVSESSION_CUH

namespace devsession {
namespace detail {

typedef unsigned long long Word;

// Kernels built with nvcc carry these two layouts, so fields are only ever added at the end of
// `ArenaHeader`, and `ArenaSlot` is fixed.
struct ArenaSlot {
    Word address_; // 0 until the row is taken.
    Word length_;
};

enum ArenaMode { arena_bump, arena_count, arena_fill };
enum ArenaMisuse { arena_no_such_row = 1, arena_taken_twice, arena_too_long, arena_wrong_element };

struct ArenaHeader {
    Word cursor_;     // Elements asked for so far, granted or not.
    Word misuse_;     // The least `row << 3 | ArenaMisuse`, or all ones.
    Word was_asked_;  // Not 0 once `counting` has returned true.
    Word apart_[13];  // Keeps what every thread reads off the cache line that every warp writes.
    Word mode_;
    Word rows_;
    Word capacity_;
    Word element_bytes_;
    Word values_;
    ArenaSlot* slots_;
    const Word* offsets_;
};

// Adds every active lane's `length_` to the cursor with one atomic, and returns this lane's start.
__device__ inline Word advance(Word* cursor_, Word length_) {
#if __CUDA_ARCH__ >= 700 && !defined(DEVSESSION_CPU)
    // Lanes may have diverged, and may be taking from different arenas.
    const unsigned peers_ = __match_any_sync(__activemask(), (Word)cursor_);
    const unsigned lane_ = ((threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x) % 32;
    const int last_ = 31 - __clz(peers_);
    Word end_ = peers_ == ~0u ? length_ : 0;
    if (peers_ == ~0u) {
        for (unsigned step_ = 1; step_ < 32; step_ *= 2) {
            const Word below_ = __shfl_up_sync(peers_, end_, step_);
            if (lane_ >= step_) end_ += below_;
        }
    } else {
        for (unsigned left_ = peers_; left_; left_ &= left_ - 1) {
            const unsigned peer_ = __ffs(left_) - 1;
            const Word theirs_ = __shfl_sync(peers_, length_, peer_);
            if (peer_ <= lane_) end_ += theirs_;
        }
    }
    const Word first_ = (int)lane_ == last_ ? atomicAdd(cursor_, end_) : 0;
    return __shfl_sync(peers_, first_, last_) + end_ - length_;
#else
    return atomicAdd(cursor_, length_);
#endif
}

__device__ inline void* refuse(ArenaHeader* arena_, Word row_, ArenaMisuse misuse_) {
    const Word last_row_ = ~0ull >> 4;
    atomicMin(&arena_->misuse_, (row_ < last_row_ ? row_ : last_row_) << 3 | misuse_);
    return 0;
}

__device__ inline void* take(ArenaHeader* arena_, Word row_, Word length_, Word element_bytes_) {
    const Word mode_ = arena_->mode_, values_ = arena_->values_, capacity_ = arena_->capacity_;
    if (element_bytes_ != arena_->element_bytes_) return refuse(arena_, row_, arena_wrong_element);
    if (row_ >= arena_->rows_) return refuse(arena_, row_, arena_no_such_row);
    if (length_ >> 40) return refuse(arena_, row_, arena_too_long);

    ArenaSlot* const slot_ = arena_->slots_ + row_;
    Word start_ = 0;
    bool granted_ = false;
    if (mode_ == arena_bump) {
        start_ = advance(&arena_->cursor_, length_);
        granted_ = start_ + length_ <= capacity_;
    } else if (mode_ == arena_fill) {
        start_ = arena_->offsets_[row_];
        granted_ = start_ + length_ == arena_->offsets_[row_ + 1];
    }
    const Word address_ = values_ + (granted_ ? start_ * element_bytes_ : 0);
    if (atomicExch(&slot_->address_, address_)) return refuse(arena_, row_, arena_taken_twice);
    slot_->length_ = length_;
    return granted_ ? (void*)address_ : 0;
}

} // namespace detail

// A kernel parameter, passed by value.
template <class Value> struct Arena {
    // For a launch of your own: the arena at the address that `ds_arena_expose` or `lend` gave.
    __host__ __device__ static Arena at(unsigned long long address_) { return {(detail::ArenaHeader*)address_}; }

    // Room for row `row_`'s `length_` values, or null: then write nothing. It is null when the
    // arena is full, in a counting pass, and after a misuse, all of which the host learns of.
    // Take each row at most once; a row that is never taken is empty. Threads may have diverged.
    __device__ Value* take(size_t row_, size_t length_) const {
        return static_cast<Value*>(detail::take(header_, row_, length_, sizeof(Value)));
    }

    // Whether this is the counting pass of a size query. A pass that asks keeps what it writes to other
    // buffers, which is otherwise put back.
    __device__ bool counting() const {
        if (header_->mode_ != detail::arena_count) return false;
        if (!*(volatile detail::Word*)&header_->was_asked_) atomicExch(&header_->was_asked_, 1ull);
        return true;
    }

    detail::ArenaHeader* header_;
};

} // namespace devsession

#endif

// For host code that includes Thrust and `devsession.h` before this file.
#if defined(THRUST_VERSION) && defined(DEVSESSION_H) && !defined(__CUDACC_RTC__) && !defined(DEVSESSION_CPU)
#ifndef DEVSESSION_THRUST_CUH
#define DEVSESSION_THRUST_CUH

#include <new>
#include <stdexcept>
#include <thrust/device_malloc_allocator.h>

namespace devsession {

class OutOfMemory : public std::bad_alloc {
    std::runtime_error message_;

public:
    explicit OutOfMemory(const char* text_) : message_(text_) {}
    const char* what() const noexcept override { return message_.what(); }
};

// Gives Thrust memory from a session's pool, for algorithms that run on `stream`:
//
//     devsession::Allocator<char> scratch(stream);
//     thrust::sort(thrust::cuda::par(scratch).on(raw), first, last);
//     thrust::device_vector<int, devsession::Allocator<int>> values(n, devsession::Allocator<int>(stream));
//
// A vector's own calls use CUDA's legacy stream, so give it a session's default stream. A failure throws
// `std::bad_alloc` if memory is short and otherwise `std::runtime_error`, each with the library's message.
template <class Value> struct Allocator : thrust::device_malloc_allocator<Value> {
    template <class Other> struct rebind { typedef Allocator<Other> other; };

    explicit Allocator(ds_stream stream_) : stream(stream_) {}
    template <class Other> Allocator(const Allocator<Other>& other_) : stream(other_.stream) {}

    thrust::device_ptr<Value> allocate(size_t count_) {
        ds_buffer buffer_;
        ds_device_ptr start_;
        // An empty buffer has no address to free it by.
        const size_t bytes_ = count_ > this->max_size() ? ~size_t(0) >> 1 : count_ ? count_ * sizeof(Value) : 1;
        const ds_status status_ = ds_alloc(stream, bytes_, &buffer_);
        if (status_ == DS_ERROR_OUT_OF_MEMORY || status_ == DS_ERROR_SIZE_OVERFLOW) throw OutOfMemory(ds_last_error());
        if (status_) throw std::runtime_error(ds_last_error());
        if (ds_expose(stream, buffer_, &start_)) {
            const std::runtime_error error_(ds_last_error());
            (void)ds_free(stream, buffer_);
            throw error_;
        }
        return thrust::device_ptr<Value>(reinterpret_cast<Value*>(start_.address));
    }

    // Does nothing if the session or the stream is gone.
    void deallocate(thrust::device_ptr<Value> start_, size_t) noexcept {
        ds_buffer buffer_;
        const ds_device_ptr address_ = {reinterpret_cast<uint64_t>(start_.get())};
        if (!ds_buffer_at(stream, address_, &buffer_)) (void)ds_free(stream, buffer_);
    }

    bool operator==(const Allocator& other_) const { return stream.id == other_.stream.id; }
    bool operator!=(const Allocator& other_) const { return !(*this == other_); }

    ds_stream stream;
};

} // namespace devsession

#endif
#endif
