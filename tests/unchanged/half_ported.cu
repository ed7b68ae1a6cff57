// One buffer is a session's and one is the runtime's, which is freed twice.
#include <devsession.h>
#include <vector>

int main() {
    std::vector<int> values(1 << 24, 7), back(values.size());
    const size_t bytes = values.size() * sizeof(int);
    ds_session session;
    ds_buffer ported, adopted;
    ds_device_ptr address;
    int* plain;
    if (ds_session_open(nullptr, &session) || ds_upload(session.stream, values.data(), bytes, &ported)) return 1;
    for (int round = 0; round < 3; ++round) {
        if (cudaMalloc(&plain, bytes) || ds_expose(session.stream, ported, &address)) return 2;
        if (cudaMemcpy(plain, DS_KERNEL_PTR(int, address), bytes, cudaMemcpyDeviceToDevice)) return 3;
        if (ds_adopt(session.stream, ds_device_ptr{uint64_t(plain)}, bytes, &adopted)) return 4;
        if (ds_download(session.stream, adopted, back.data(), bytes) || back != values) return 5;
        if (ds_free(session.stream, adopted) || cudaFree(plain)) return 6;
    }
    return !cudaFree(plain) || ds_free(session.stream, ported) || ds_session_close(session);
}
