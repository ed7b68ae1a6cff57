// A slow kernel between an upload and a download, with no synchronisation of its own. It names no
// stream, unless it is built with per-thread default streams, where it must.
#include "expect.h"
#include <vector>

__global__ void slow_add(int* values, size_t len) {
    const int last = values[len - 1];
    for (const long long start = clock64(); clock64() - start < 50000000;) {}
    values[0] += last;
}

int main() {
    ds_session session;
    CHECK(ds_session_open(NULL, &session));
    cudaStream_t raw = 0;
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
    CHECK(ds_stream_raw(session.stream, &raw));
#endif
    // Sizes that go direct and through the ring, and each again in memory that was just freed.
    for (const size_t len : {2, 2, 100000, 100000, 16 << 20, 16 << 20}) {
        std::vector<int> host(len, 3);
        ds_buffer data;
        ds_device_ptr address;
        CHECK(ds_upload(session.stream, host.data(), len * sizeof(int), &data));
        CHECK(ds_expose(session.stream, data, &address));
        slow_add<<<1, 1, 0, raw>>>(DS_KERNEL_PTR(int, address), len);
        CHECK(ds_download(session.stream, data, host.data(), len * sizeof(int)));
        EXPECT(host[0] == 6);
        slow_add<<<1, 1, 0, raw>>>(DS_KERNEL_PTR(int, address), len);
        CHECK(ds_free(session.stream, data));
    }
    CHECK(ds_session_close(session));
    puts("all in order");
}
