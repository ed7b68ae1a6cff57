// Wrappers that nvcc builds. The kernels and their launches are the same with a session and without.

#include "../../kernels/wrappers.cu"
#include "check.h"
#include "wrappers.h"

static unsigned blocks(size_t len) { return len / 1024 + 1; }

static void check_cuda(cudaError_t error) {
    if (error == cudaSuccess) return;
    fprintf(stderr, "%s\n", cudaGetErrorString(error));
    exit(1);
}

ds_buffer wrapper_1(ds_stream stream, const int* input, size_t len) {
    ds_buffer data;
    ds_device_ptr values;
    CHECK(ds_upload(stream, input, len * sizeof(int), &data));
    CHECK(ds_expose(stream, data, &values));
    add5<<<blocks(len), 256>>>(DS_KERNEL_PTR(int, values), len);
    check_cuda(cudaGetLastError());
    return data;
}

void wrapper_2(ds_stream stream, ds_buffer data, int* output, size_t len) {
    ds_device_ptr values;
    CHECK(ds_expose(stream, data, &values));
    mul5<<<blocks(len), 256>>>(DS_KERNEL_PTR(int, values), len);
    check_cuda(cudaGetLastError());
    CHECK(ds_download(stream, data, output, len * sizeof(int)));
    CHECK(ds_free(stream, data));
}

int* plain_wrapper_1(const int* input, size_t len) {
    int* data;
    check_cuda(cudaMalloc(&data, len * sizeof(int)));
    check_cuda(cudaMemcpy(data, input, len * sizeof(int), cudaMemcpyHostToDevice));
    add5<<<blocks(len), 256>>>(data, len);
    check_cuda(cudaGetLastError());
    return data;
}

void plain_wrapper_2(int* data, int* output, size_t len) {
    mul5<<<blocks(len), 256>>>(data, len);
    check_cuda(cudaGetLastError());
    check_cuda(cudaMemcpy(output, data, len * sizeof(int), cudaMemcpyDeviceToHost));
    check_cuda(cudaFree(data));
}
