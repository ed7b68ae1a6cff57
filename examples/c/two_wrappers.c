// Two wrappers share a buffer, in plain C and on either backend.
//
//     cc two_wrappers.c $(pkg-config --cflags --libs devsession)

#include "check.h"

static const char SOURCE[] =
    "__device__ size_t rank() { return blockIdx.x * (size_t)blockDim.x + threadIdx.x; }\n"
    "__global__ void add5(int* values, size_t len) { if (rank() < len) values[rank()] += 5; }\n"
    "__global__ void mul5(int* values, size_t len) { if (rank() < len) values[rank()] *= 5; }\n";

static ds_buffer wrapper_1(ds_stream stream, ds_kernel add5, const int* input, size_t len) {
    ds_buffer data;
    CHECK(ds_upload(stream, input, len * sizeof(int), &data));
    const ds_arg args[] = {ds_arg_buffer(data), ds_arg_int64(len)};
    CHECK(ds_launch(stream, add5, ds_grid_covering(len), args, 2));
    return data; // Stays on the device.
}

static void wrapper_2(ds_stream stream, ds_kernel mul5, ds_buffer data, int* output, size_t len) {
    const ds_arg args[] = {ds_arg_buffer(data), ds_arg_int64(len)};
    CHECK(ds_launch(stream, mul5, ds_grid_covering(len), args, 2));
    CHECK(ds_download(stream, data, output, len * sizeof(int)));
    CHECK(ds_free(stream, data));
}

int main(void) {
    ds_session session;
    ds_module module;
    ds_kernel add5, mul5;
    CHECK(ds_session_open(NULL, &session));
    CHECK(ds_compile(session, SOURCE, NULL, &module));
    CHECK(ds_module_kernel(module, "add5", &add5));
    CHECK(ds_module_kernel(module, "mul5", &mul5));

    int values[10] = {0}, wrong = 0;
    const ds_buffer data = wrapper_1(session.stream, add5, values, 10);
    wrapper_2(session.stream, mul5, data, values, 10);
    CHECK(ds_session_close(session));

    for (int i = 0; i < 10; ++i) {
        printf("%d%c", values[i], i < 9 ? ' ' : '\n');
        wrong += values[i] != 25;
    }
    return wrong;
}
