// A Thrust sort and a cuBLAS call between two kernels, all on one of the session's streams.
//
//     nvcc libraries.cu -lcublas $(pkg-config --cflags --libs devsession)

#include "check.h"
#include <cublas_v2.h>
#include <thrust/execution_policy.h>
#include <thrust/sort.h>
#include <vector>

constexpr int LEN = 1 << 20;

// Every number below LEN, out of order.
__global__ void shuffle(float* values) {
    const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    values[i] = i * 40503u % LEN;
}

__global__ void add_one(float* values) { values[blockIdx.x * blockDim.x + threadIdx.x] += 1; }

int main() {
    ds_session session;
    ds_stream stream;
    ds_buffer data;
    ds_device_ptr address;
    cudaStream_t raw;
    CHECK(ds_session_open(NULL, &session));
    CHECK(ds_stream_create(session, &stream));
    CHECK(ds_stream_raw(stream, &raw));
    CHECK(ds_alloc(stream, LEN * sizeof(float), &data));
    CHECK(ds_expose(stream, data, &address));
    float* const values = DS_KERNEL_PTR(float, address);

    cublasHandle_t blas;
    const float two = 2;
    if (cublasCreate(&blas) || cublasSetStream(blas, raw)) return fprintf(stderr, "cuBLAS did not start\n"), 1;
    shuffle<<<LEN / 256, 256, 0, raw>>>(values);
    thrust::sort(thrust::cuda::par.on(raw), values, values + LEN);
    if (cublasSscal(blas, LEN, &two, values, 1)) return fprintf(stderr, "cublasSscal failed\n"), 1;
    add_one<<<LEN / 256, 256, 0, raw>>>(values);

    // On another stream, and in order all the same.
    std::vector<float> host(LEN);
    CHECK(ds_download(session.stream, data, host.data(), LEN * sizeof(float)));
    cublasDestroy(blas);
    CHECK(ds_session_close(session));
    for (int i = 0; i < LEN; ++i)
        if (host[i] != 2 * i + 1) return fprintf(stderr, "element %d is %g\n", i, host[i]), 1;
    printf("sorted, doubled and raised by one: all right\n");
}
