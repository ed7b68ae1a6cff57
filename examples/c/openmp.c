// Each OpenMP thread opens a session and runs both wrappers on its share. Threads take the GPUs in
// turn, so with one GPU they all use that.
//
//     nvcc -Xcompiler -fopenmp openmp.c wrappers.cu $(pkg-config --cflags --libs devsession)

#include "check.h"
#include "wrappers.h"
#include <cuda_runtime_api.h>

enum { SHARES = 4, SHARE = 1 << 20 };
static int values[SHARES * SHARE];

int main(void) {
    size_t gpus;
    CHECK(ds_device_count(&gpus));
    for (int i = 0; i < SHARES * SHARE; ++i) values[i] = i;

#pragma omp parallel for num_threads(SHARES)
    for (int share = 0; share < SHARES; ++share) {
        const ds_options options = {.struct_size = sizeof options, .backend = DS_BACKEND_CUDA, .device = share % gpus};
        ds_session session;
        CHECK(ds_session_open(&options, &session));
        // Without this a launch would go to GPU 0, and so `ds_expose` would refuse on the others.
        if (cudaSetDevice(options.device) != cudaSuccess) exit(1);

        int* const mine = values + share * SHARE;
        wrapper_2(session.stream, wrapper_1(session.stream, mine, SHARE), mine, SHARE);
        CHECK(ds_session_close(session));
    }

    for (int i = 0; i < SHARES * SHARE; ++i)
        if (values[i] != (i + 5) * 5) return fprintf(stderr, "element %d is wrong\n", i), 1;
    printf("%d sessions on %zu GPU(s): all right\n", SHARES, gpus);
    return 0;
}
