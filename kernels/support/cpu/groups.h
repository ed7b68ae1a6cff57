// Stands in for <cooperative_groups.h>. A group within a warp is a mask of lanes, and its functions
// are warp functions. The user's macros are in force here, hence the trailing underscores.
#pragma once

namespace devsession_cpu {
// A kernel is launched with all of its blocks at once if its code leads to the first of these, or to
// both the second and `this_grid`: it waits for a group of any kind, and that may be the grid.
extern "C" __attribute__((noinline)) inline void devsession_sync_grid() { wait(grid_barrier, 0, 0); }
extern "C" __attribute__((noinline)) inline void devsession_sync_group() { wait(grid_barrier, 0, 1); }

inline unsigned own_lane_() { return thread_rank() % 32; }
inline unsigned lanes_before_(unsigned mask_, unsigned lane_) { return __popc(mask_ & ((1u << lane_) - 1)); }

// Turns a mask of lanes into a mask of ranks in a group.
inline unsigned ranks_of_(unsigned lanes_, unsigned group_) {
    unsigned ranks_ = 0;
    for (lanes_ &= group_; lanes_; lanes_ &= lanes_ - 1) ranks_ |= 1u << lanes_before_(group_, __ffs(lanes_) - 1);
    return ranks_;
}

// Shuffles a value of any size, eight bytes at a time.
template <class Value_, class Shuffle_> inline Value_ by_words_(Value_ value_, Shuffle_ shuffle_) {
    static_assert(__is_trivially_copyable(Value_), "a group shuffles only trivially copyable types");
    unsigned long long words_[(sizeof value_ + 7) / 8] = {};
    __builtin_memcpy(words_, &value_, sizeof value_);
    for (auto& word_ : words_) word_ = shuffle_(word_);
    __builtin_memcpy(&value_, words_, sizeof value_);
    return value_;
}
} // namespace devsession_cpu

namespace cooperative_groups {

class thread_group {
public:
    unsigned long long size() const { return num_threads(); }
    unsigned long long num_threads() const;
    unsigned long long thread_rank() const;
    void sync() const;

    enum Kind_ { of_lanes_, of_block_, of_grid_ } kind_;
    unsigned mask_, meta_rank_, meta_size_;

protected:
    thread_group(Kind_ of_, unsigned lanes_ = 0, unsigned rank_ = 0, unsigned among_ = 1)
        : kind_(of_), mask_(lanes_), meta_rank_(rank_), meta_size_(among_) {}
};

class thread_block : public thread_group {
    thread_block() : thread_group(of_block_) {}
    friend thread_block this_thread_block();

public:
    struct arrival_token {};
    static void sync() { __syncthreads(); }
    arrival_token barrier_arrive() const { return {}; }
    void barrier_wait(arrival_token&&) const { sync(); }
    static unsigned size() { return num_threads(); }
    static unsigned num_threads() { return blockDim.x * blockDim.y * blockDim.z; }
    static unsigned thread_rank() { return devsession_cpu::thread_rank(); }
    static dim3 group_index() { return blockIdx; }
    static dim3 thread_index() { return threadIdx; }
    static dim3 group_dim() { return blockDim; }
    static dim3 dim_threads() { return blockDim; }
};

template <unsigned Threads_ = 1024> struct block_tile_memory {};
inline thread_block this_thread_block() { return {}; }
template <unsigned Threads_> inline thread_block this_thread_block(block_tile_memory<Threads_>&) {
    return this_thread_block();
}

// A call of it is left out unless its result is used.
class grid_group;
DEVSESSION_OPAQUE __attribute__((noinline, const)) inline grid_group this_grid() asm("devsession_name_grid");

class grid_group : public thread_group {
    grid_group() : thread_group(of_grid_) {}
    friend grid_group this_grid();

public:
    void sync() const { devsession_cpu::devsession_sync_grid(); }
    static unsigned long long size() { return num_threads(); }
    static unsigned long long num_threads() { return num_blocks() * thread_block::size(); }
    static unsigned long long num_blocks() { return 1ull * gridDim.x * gridDim.y * gridDim.z; }
    static unsigned long long thread_rank() {
        return block_rank() * thread_block::size() + thread_block::thread_rank();
    }
    static unsigned long long block_rank() {
        return (1ull * blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    }
    static dim3 group_dim() { return gridDim; }
    static dim3 dim_blocks() { return gridDim; }
    static dim3 block_index() { return blockIdx; }
    static dim3 dim_threads() { return {gridDim.x * blockDim.x, gridDim.y * blockDim.y, gridDim.z * blockDim.z}; }
    static dim3 thread_index() {
        return {blockIdx.x * blockDim.x + threadIdx.x, blockIdx.y * blockDim.y + threadIdx.y,
                blockIdx.z * blockDim.z + threadIdx.z};
    }
};
inline grid_group this_grid() { return {}; }

// What coalesced groups and tiles of up to a warp have in common.
struct Lanes_ : thread_group {
    Lanes_(unsigned lanes_, unsigned rank_, unsigned among_) : thread_group(of_lanes_, lanes_, rank_, among_) {}
    void sync() const { __syncwarp(mask_); }
    unsigned size() const { return __popc(mask_); }
    unsigned num_threads() const { return __popc(mask_); }
    unsigned thread_rank() const { return devsession_cpu::lanes_before_(mask_, devsession_cpu::own_lane_()); }
    unsigned meta_group_rank() const { return meta_rank_; }
    unsigned meta_group_size() const { return meta_size_; }
    int any(int vote_) const { return __any_sync(mask_, vote_); }
    int all(int vote_) const { return __ballot_sync(mask_, vote_) == mask_; }
    unsigned ballot(int vote_) const { return devsession_cpu::ranks_of_(__ballot_sync(mask_, vote_), mask_); }
    template <class Value_> unsigned match_any(Value_ value_) const {
        return devsession_cpu::ranks_of_(__match_any_sync(mask_, value_), mask_);
    }
    template <class Value_> unsigned match_all(Value_ value_, int& same_) const {
        return devsession_cpu::ranks_of_(__match_all_sync(mask_, value_, &same_), mask_);
    }

    // The value of the thread of that rank, or the caller's own if there is none.
    template <class Value_> Value_ read_(Value_ value_, unsigned rank_) const {
        if (rank_ >= size()) rank_ = thread_rank();
        const unsigned lane_ = mask_ == ~0u ? rank_ : __fns(mask_, 0, rank_ + 1);
        return devsession_cpu::by_words_(value_, [&](auto word_) { return __shfl_sync(mask_, word_, lane_); });
    }
};

struct coalesced_group : Lanes_ {
    using Lanes_::Lanes_;
    template <class Value_> Value_ shfl(Value_ value_, int rank_) const { return read_(value_, wrapped_(rank_)); }
    template <class Value_> Value_ shfl_up(Value_ value_, int by_) const {
        return read_(value_, thread_rank() - wrapped_(by_));
    }
    template <class Value_> Value_ shfl_down(Value_ value_, unsigned by_) const {
        return read_(value_, thread_rank() + wrapped_(by_));
    }

private:
    unsigned wrapped_(unsigned lanes_) const { return mask_ == ~0u ? lanes_ % 32 : lanes_; }
};

// The macro tells one place of call from another, as `__activemask` does.
inline coalesced_group coalesced_threads(unsigned lanes_) { return {lanes_, 0, 1}; }
#define coalesced_threads() coalesced_threads(__activemask())

template <unsigned Size_, bool = (Size_ > 32)> struct Tile_ : Lanes_ {
    template <class Parent_> Tile_(const Parent_&, unsigned rank_, unsigned among_)
        : Lanes_(~0u >> (32 - Size_) << (devsession_cpu::own_lane_() & -Size_), rank_, among_) {}
    template <class Value_> Value_ shfl(Value_ value_, int rank_) const { return read_(value_, rank_ % Size_); }
    template <class Value_> Value_ shfl_up(Value_ value_, unsigned by_) const {
        return read_(value_, thread_rank() - by_ % 32);
    }
    template <class Value_> Value_ shfl_down(Value_ value_, unsigned by_) const {
        return read_(value_, thread_rank() + by_ % 32);
    }
    template <class Value_> Value_ shfl_xor(Value_ value_, unsigned flip_) const {
        return read_(value_, thread_rank() ^ flip_ % 32);
    }
};

// A tile of several warps. The scheduler has no barrier for it, so its warps count themselves in
// shared memory and let the others run until all have come.
template <unsigned Size_> struct Tile_<Size_, true> {
    template <class Parent_> Tile_(const Parent_& parent_, unsigned rank_, unsigned among_)
        : meta_rank_(rank_), meta_size_(among_) {
        if (devsession_cpu::thread_rank() % Size_ == 0) shared_().arrived_ = 0;
        parent_.sync();
    }
    void sync() const {
        __syncwarp();
        if (devsession_cpu::own_lane_() == 0) {
            const unsigned round_ = shared_().round_;
            __threadfence();
            if (atomicInc(&shared_().arrived_, Size_ / 32 - 1) == Size_ / 32 - 1) ++shared_().round_;
            while (shared_().round_ == round_) __nanosleep(0), __ldcv(&shared_().round_);
        }
        __syncwarp();
    }
    unsigned meta_group_rank() const { return meta_rank_; }
    unsigned meta_group_size() const { return meta_size_; }
    template <class Value_> Value_ shfl(Value_ value_, unsigned rank_) const { return read_(value_, rank_); }
    int any(int vote_) const {
        return __any_sync(~0u, read_(__any_sync(~0u, vote_), devsession_cpu::own_lane_() * 32));
    }
    int all(int vote_) const { return !any(!vote_); }

    template <class Value_> Value_ read_(Value_ value_, unsigned rank_) const {
        static_assert(sizeof value_ <= 8, "a tile of more than 32 threads exchanges at most 8 bytes");
        return devsession_cpu::by_words_(value_, [&](auto word_) {
            shared_().words_[devsession_cpu::thread_rank() % Size_] = word_;
            sync();
            if (rank_ < Size_) word_ = shared_().words_[rank_];
            sync();
            return word_;
        });
    }

private:
    struct Shared_ {
        unsigned arrived_, round_;
        unsigned long long words_[Size_];
    };
    static Shared_& shared_() {
        static thread_local Shared_ tiles_[1024 / Size_];
        return tiles_[devsession_cpu::thread_rank() / Size_];
    }
    unsigned meta_rank_, meta_size_;
};

template <unsigned Size_, class Parent_ = void> struct thread_block_tile : thread_block_tile<Size_> {
    explicit thread_block_tile(const Parent_& parent_)
        : thread_block_tile<Size_>(parent_, meta_group_rank(), meta_group_size()) {}
    static unsigned meta_group_rank() { return Parent_::thread_rank() / Size_; }
    static unsigned meta_group_size() { return (Parent_::size() + Size_ - 1) / Size_; }
};
template <unsigned Size_> struct thread_block_tile<Size_, void> : Tile_<Size_> {
    static_assert(Size_ && Size_ <= 512 && !(Size_ & (Size_ - 1)), "a tile's size is a power of two, up to 512");
    using Tile_<Size_>::Tile_;
    static constexpr unsigned size() { return Size_; }
    static constexpr unsigned num_threads() { return Size_; }
    static unsigned thread_rank() { return devsession_cpu::thread_rank() % Size_; }
};

template <unsigned Size_> inline thread_block_tile<Size_, thread_block> tiled_partition(const thread_block& parent_) {
    return thread_block_tile<Size_, thread_block>(parent_);
}
template <unsigned Size_, unsigned Whole_, class Above_>
inline auto tiled_partition(const thread_block_tile<Whole_, Above_>& parent_) {
    static_assert(Size_ < Whole_, "a tile must be smaller than its parent");
    return thread_block_tile<Size_, thread_block_tile<Whole_, Above_>>(parent_);
}
inline thread_block_tile<1> this_thread() { return {this_thread_block(), 0, 1}; }

inline coalesced_group tile_of_(const thread_group& parent_, unsigned size_) {
    if (size_ > 32 || __popc(size_) != 1) __trap();
    const bool of_lanes_ = parent_.kind_ == parent_.of_lanes_;
    const unsigned rank_ = of_lanes_ ? parent_.thread_rank() : thread_block::thread_rank();
    const unsigned count_ = of_lanes_ ? parent_.size() : thread_block::size();
    if (of_lanes_ && count_ <= size_) return {parent_.mask_, parent_.meta_rank_, parent_.meta_size_};
    const unsigned first_ = rank_ & -size_;
    unsigned lanes_ = 0;
    for (unsigned at_ = first_; at_ < first_ + size_ && at_ < count_; ++at_)
        lanes_ |= 1u << (of_lanes_ ? __fns(parent_.mask_, 0, at_ + 1) : at_ % 32);
    return {lanes_, rank_ / size_, (count_ + size_ - 1) / size_};
}
inline thread_group tiled_partition(const thread_group& parent_, unsigned size_) { return tile_of_(parent_, size_); }
inline coalesced_group tiled_partition(const coalesced_group& parent_, unsigned size_) {
    return tile_of_(parent_, size_);
}

inline coalesced_group binary_partition(const Lanes_& parent_, bool side_) {
    const unsigned lanes_ = __match_any_sync(parent_.mask_, side_);
    return lanes_ == parent_.mask_ ? coalesced_group(lanes_, 0, 1) : coalesced_group(lanes_, side_, 2);
}
// The parts are ranked by their first lanes.
template <class Label_> inline coalesced_group labeled_partition(const Lanes_& parent_, Label_ label_) {
    static_assert(!devsession_cpu::is_among<Label_, float, double>, "a label is an integer or a pointer");
    if constexpr (__is_same(Label_, bool)) return binary_partition(parent_, label_);
    const unsigned lanes_ = __match_any_sync(parent_.mask_, (unsigned long long)label_), first_ = __ffs(lanes_) - 1;
    const unsigned firsts_ = __ballot_sync(parent_.mask_, first_ == devsession_cpu::own_lane_());
    return coalesced_group(lanes_, devsession_cpu::lanes_before_(firsts_, first_), __popc(firsts_));
}

inline unsigned long long thread_group::num_threads() const {
    return kind_ == of_lanes_ ? __popc(mask_) : kind_ == of_block_ ? thread_block::size() : grid_group::size();
}
inline unsigned long long thread_group::thread_rank() const {
    if (kind_ == of_lanes_) return devsession_cpu::lanes_before_(mask_, devsession_cpu::own_lane_());
    return kind_ == of_block_ ? thread_block::thread_rank() : grid_group::thread_rank();
}
inline void thread_group::sync() const {
    kind_ == of_lanes_ ? __syncwarp(mask_) : kind_ == of_block_ ? __syncthreads() : devsession_cpu::devsession_sync_group();
}

template <class Group_> inline void sync(const Group_& group_) { group_.sync(); }
template <class Group_> inline auto thread_rank(const Group_& group_) { return group_.thread_rank(); }
template <class Group_> inline auto group_size(const Group_& group_) { return group_.num_threads(); }

template <class Group_, class Function_, class... Arguments_>
inline void invoke_one(const Group_& group_, Function_&& function_, Arguments_&&... arguments_) {
    if (group_.thread_rank() == 0) function_(static_cast<Arguments_&&>(arguments_)...);
}
template <class Group_, class Function_, class... Arguments_>
inline auto invoke_one_broadcast(const Group_& group_, Function_&& function_, Arguments_&&... arguments_) {
    const auto call_ = [&] { return function_(static_cast<Arguments_&&>(arguments_)...); };
    return group_.shfl(group_.thread_rank() == 0 ? call_() : decltype(call_())(), 0);
}

} // namespace cooperative_groups
