// cuBLAS between a copy and a fill in a recording, with a workspace of its own and with one that is lent.

#include "expect.h"
#include <cublas_v2.h>
#include <vector>

constexpr int SIDE = 512;
constexpr size_t BYTES = SIDE * SIDE * sizeof(float), WORKSPACE = 32 << 20;

struct Blas {
    cublasHandle_t handle;
    bool has_workspace;
};

// Adds the square of the first matrix to the second, and sums the magnitudes of one column.
static void multiply(void* context, const ds_device_ptr* addresses, cudaStream_t stream) {
    const Blas& blas = *static_cast<Blas*>(context);
    const auto floats = [&](int index) { return reinterpret_cast<float*>(addresses[index].address); };
    const float one = 1;
    EXPECT(!cublasSetStream(blas.handle, stream));
    EXPECT(!blas.has_workspace || !cublasSetWorkspace(blas.handle, floats(3), WORKSPACE));
    EXPECT(!cublasSetPointerMode(blas.handle, CUBLAS_POINTER_MODE_HOST));
    EXPECT(!cublasSgemm(blas.handle, CUBLAS_OP_N, CUBLAS_OP_N, SIDE, SIDE, SIDE, &one, floats(0), SIDE, floats(0), SIDE,
                        &one, floats(1), SIDE));
    EXPECT(!cublasSetPointerMode(blas.handle, CUBLAS_POINTER_MODE_DEVICE));
    EXPECT(!cublasSasum(blas.handle, SIDE, floats(1), 1, floats(2)));
}

int main() {
    ds_session session;
    CHECK(ds_session_open(nullptr, &session));
    const ds_stream stream = session.stream;
    const std::vector<float> ones(SIDE * SIDE, 1);
    for (const bool has_workspace : {true, false}) {
        Blas blas{nullptr, has_workspace};
        ds_buffer buffers[4];
        ds_stream recorder;
        ds_recording recording;
        EXPECT(!cublasCreate(&blas.handle));
        CHECK(ds_upload(stream, ones.data(), BYTES, &buffers[1]));
        CHECK(ds_alloc(stream, sizeof(float), &buffers[2]));

        CHECK(ds_recording_begin(stream, &recorder));
        CHECK(ds_upload(recorder, ones.data(), BYTES, &buffers[0]));
        CHECK(ds_alloc(recorder, WORKSPACE, &buffers[3]));
        CHECK(ds_lend(recorder, buffers, 4, multiply, &blas));
        CHECK(ds_fill(recorder, buffers[0], 0));
        CHECK(ds_free(recorder, buffers[0]));
        CHECK(ds_free(recorder, buffers[3]));
        CHECK(ds_recording_end(recorder, &recording));

        size_t rounds;
        float sum;
        CHECK(ds_replay(stream, recording));
        EXPECT(!ds_replay_while(stream, recording, buffers[2], 2, &rounds) && rounds == 2);
        CHECK(ds_download(stream, buffers[2], &sum, sizeof sum));
        EXPECT(sum == SIDE * (1 + 3 * SIDE));
        CHECK(ds_recording_destroy(recording));
        EXPECT(!cublasDestroy(blas.handle));
    }
    CHECK(ds_session_close(session));
    printf("cuBLAS was replayed\n");
}
