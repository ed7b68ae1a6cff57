// Device code for kernels that make rows whose sizes the host does not know.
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
    Word apart_[14];  // Keeps what every thread reads off the cache line that every warp writes.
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

    // Whether this is the counting pass of a size query.
    __device__ bool counting() const { return header_->mode_ == detail::arena_count; }

    detail::ArenaHeader* header_;
};

} // namespace devsession

#endif
