// Stands in for <cooperative_groups/reduce.h>, <scan.h> and <memcpy_async.h>. Values are combined
// in the GPU's order, so that sums of floats round alike.
#pragma once

#include <cooperative_groups.h>

namespace cooperative_groups {

#define DEVSESSION_JOIN(name, joined) \
    template <class Value_> struct name { Value_ operator()(Value_ x_, Value_ y_) const { return joined; } };
DEVSESSION_JOIN(plus, x_ + y_) DEVSESSION_JOIN(less, y_ < x_ ? y_ : x_) DEVSESSION_JOIN(greater, x_ < y_ ? y_ : x_)
DEVSESSION_JOIN(bit_and, x_ & y_) DEVSESSION_JOIN(bit_or, x_ | y_) DEVSESSION_JOIN(bit_xor, x_ ^ y_)
#undef DEVSESSION_JOIN

// A butterfly and a scan among the threads whose ranks are `step_` apart and below `end_`.
template <class Group_, class Value_, class Join_>
inline Value_ butterfly_(const Group_& group_, Value_ value_, Join_& join_, unsigned step_, unsigned end_) {
    static_assert(__is_same(decltype(join_(value_, value_)), Value_), "the operator must return its arguments' type");
    for (unsigned by_ = end_ / 2; by_ >= step_; by_ /= 2)
        value_ = join_(value_, group_.read_(value_, group_.thread_rank() ^ by_));
    return value_;
}
template <class Group_, class Value_, class Join_>
inline Value_ scan_(const Group_& group_, Value_ value_, Join_& join_, unsigned step_) {
    static_assert(__is_same(decltype(join_(value_, value_)), Value_), "the operator must return its arguments' type");
    for (unsigned by_ = step_; by_ < group_.size(); by_ *= 2) {
        Value_ before_ = group_.read_(value_, group_.thread_rank() - by_);
        if (by_ <= group_.thread_rank()) value_ = join_(value_, before_);
    }
    return value_;
}

// A group of several warps works within each warp first, and then on the warps' results.
inline Lanes_ whole_warp_() { return {~0u, 0, 1}; }

template <bool Inclusive_, class Group_, class Value_, class Join_>
inline Value_ any_scan_(const Group_& group_, Value_ value_, Join_& join_) {
    const unsigned rank_ = group_.thread_rank();
    if (group_.size() <= 32) {
        value_ = scan_(group_, value_, join_, 1);
        if constexpr (Inclusive_) return value_;
        else return value_ = group_.read_(value_, rank_ - 1), rank_ ? value_ : Value_{};
    }
    value_ = scan_(whole_warp_(), value_, join_, 1);
    Value_ before_ = group_.read_(scan_(group_, whole_warp_().read_(value_, 31), join_, 32), rank_ - 32);
    if constexpr (!Inclusive_) {
        value_ = whole_warp_().read_(value_, rank_ % 32 - 1);
        if (rank_ % 32 == 0) return rank_ ? before_ : Value_{};
    }
    return rank_ < 32 ? value_ : join_(value_, before_);
}
template <class Group_, class Value_, class Join_ = plus<Value_>>
inline Value_ inclusive_scan(const Group_& group_, Value_ value_, Join_&& join_ = {}) {
    return any_scan_<true>(group_, value_, join_);
}
template <class Group_, class Value_, class Join_ = plus<Value_>>
inline Value_ exclusive_scan(const Group_& group_, Value_ value_, Join_&& join_ = {}) {
    return any_scan_<false>(group_, value_, join_);
}

template <unsigned Size_, class Parent_, class Value_, class Join_>
inline Value_ reduce(const thread_block_tile<Size_, Parent_>& group_, Value_ value_, Join_&& join_) {
    if (Size_ <= 32) return butterfly_(group_, value_, join_, 1, Size_);
    return butterfly_(group_, butterfly_(whole_warp_(), value_, join_, 1, 32), join_, 32, Size_);
}
template <class Value_, class Join_> inline Value_ reduce(const coalesced_group& group_, Value_ value_, Join_&& join_) {
    if (group_.size() == 32) return butterfly_(group_, value_, join_, 1, 32);
    return group_.read_(scan_(group_, value_, join_, 1), group_.size() - 1);
}
template <class Group_, class Value_, class Join_>
inline void reduce_store_async(const Group_& group_, Value_* to_, Value_ value_, Join_&& join_) {
    value_ = cooperative_groups::reduce(group_, value_, join_);
    if (group_.thread_rank() == 0) *to_ = value_;
}

// Each thread copies its share at once, so waiting is only a barrier.
template <class Group_, class Element_>
inline void memcpy_async(const Group_& group_, Element_* to_, const Element_* from_, size_t bytes_) {
    const size_t first_ = bytes_ * group_.thread_rank() / group_.size();
    const size_t end_ = bytes_ * (group_.thread_rank() + 1) / group_.size();
    memcpy((char*)to_ + first_, (const char*)from_ + first_, end_ - first_);
}
template <class Group_, class Element_>
inline void memcpy_async(const Group_& group_, Element_* to_, size_t room_, const Element_* from_, size_t count_) {
    cooperative_groups::memcpy_async(group_, to_, from_, (room_ < count_ ? room_ : count_) * sizeof(Element_));
}
template <class Group_> inline void wait(const Group_& group_) { group_.sync(); }
template <unsigned Pending_, class Group_> inline void wait_prior(const Group_& group_) { group_.sync(); }

} // namespace cooperative_groups
