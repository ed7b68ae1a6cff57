// Thrust takes its vectors and its scratch memory from a session's pool, and gives them back.

#include "expect.h"
#include <thrust/device_vector.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>

#include <devsession.cuh>

static ds_stats stats_of(ds_session session) {
    ds_stats stats = {sizeof stats};
    CHECK(ds_session_stats(session, &stats));
    return stats;
}

int main() {
    constexpr size_t LEN = 1 << 20, BYTES = LEN * sizeof(int);
    ds_options options = {sizeof options};
    options.budget = 64 << 20;
    ds_session session;
    cudaStream_t raw;
    CHECK(ds_session_open(&options, &session));
    CHECK(ds_stream_raw(session.stream, &raw));
    {
        devsession::Allocator<char> scratch(session.stream);
        thrust::device_vector<int, devsession::Allocator<int>> values(LEN, devsession::Allocator<int>(session.stream));
        thrust::sequence(values.begin(), values.end(), int(LEN), -1);
        thrust::sort(thrust::cuda::par(scratch).on(raw), values.begin(), values.end());
        EXPECT(values.front() == 1 && values.back() == int(LEN));
        EXPECT(stats_of(session).live_bytes == BYTES && stats_of(session).peak_bytes >= 2 * BYTES);
        try {
            values.resize(64 * LEN);
            EXPECT(false);
        } catch (const std::bad_alloc& error) {
            EXPECT(strstr(error.what(), "out of device memory"));
        }
    }
    EXPECT(stats_of(session).live_buffers == 0);
    CHECK(ds_session_close(session));
    printf("sorted in the pool\n");
}
