// Heat spreads along a rod that is cut into a part for each MPI rank. Between steps, neighbours exchange
// the cells at their ends through the host, so this works with any MPI library and on either backend.
//
//     mpicc mpi.c $(pkg-config --cflags --libs devsession) && mpirun -n 2 ./a.out

#include "check.h"
#include <mpi.h>

enum { CELLS = 1000, STEPS = 200 };

// Each part has a halo cell at either end. Integers keep the result exact.
static const char* const SOURCE = "__global__ void spread(int* to, const int* from, int cells) {"
                                  "    const int i = blockIdx.x * blockDim.x + threadIdx.x + 1;"
                                  "    if (i <= cells) to[i] = (from[i - 1] + 2 * from[i] + from[i + 1]) / 4; }";

static int first_heat(int cell) { return cell % 97 * 1000; }

// Sends one of the part's cells to a rank, and puts what another rank sends into a halo.
static void pass_on(ds_stream stream, ds_buffer part, int cell, int to, int halo, int from) {
    int sent, received = 0;
    CHECK(ds_download_at(stream, part, cell * sizeof(int), &sent, sizeof sent));
    MPI_Sendrecv(&sent, 1, MPI_INT, to, 0, &received, 1, MPI_INT, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    CHECK(ds_write_at(stream, part, halo * sizeof(int), &received, sizeof received));
}

// How many of the part's cells differ from those of the whole rod, worked out on the host.
static int count_wrong(const int* part, int rank, int ranks) {
    int* const rod = calloc(ranks * CELLS + 2, sizeof(int));
    int wrong = 0;
    for (int i = 0; i < ranks * CELLS; ++i) rod[i + 1] = first_heat(i);
    for (int step = 0; step < STEPS; ++step)
        for (int i = 1, left = 0; i <= ranks * CELLS; ++i) {
            const int old = rod[i];
            rod[i] = (left + 2 * old + rod[i + 1]) / 4;
            left = old;
        }
    for (int i = 1; i <= CELLS; ++i) wrong += part[i] != rod[rank * CELLS + i];
    free(rod);
    return wrong;
}

int main(int argc, char** argv) {
    int rank, ranks, wrong, host[CELLS + 2] = {0};
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    const int left = rank > 0 ? rank - 1 : MPI_PROC_NULL, right = rank + 1 < ranks ? rank + 1 : MPI_PROC_NULL;

    // With several GPUs, the ranks take turns with them.
    ds_options options = {.struct_size = sizeof options};
    size_t gpus;
    if (ds_device_count(&gpus) == DS_OK && gpus > 1) options.backend = DS_BACKEND_CUDA, options.device = rank % gpus;
    ds_session session;
    ds_module module;
    ds_kernel spread;
    ds_buffer parts[2];
    CHECK(ds_session_open(&options, &session));
    CHECK(ds_compile(session, SOURCE, NULL, &module));
    CHECK(ds_module_kernel(module, "spread", &spread));
    for (int i = 0; i < CELLS; ++i) host[i + 1] = first_heat(rank * CELLS + i);
    CHECK(ds_upload(session.stream, host, sizeof host, &parts[0]));
    CHECK(ds_zeros(session.stream, sizeof host, &parts[1]));

    for (int step = 0; step < STEPS; ++step) {
        const ds_buffer from = parts[step % 2], to = parts[1 - step % 2];
        pass_on(session.stream, from, CELLS, right, 0, left);
        pass_on(session.stream, from, 1, left, CELLS + 1, right);
        const ds_arg args[] = {ds_arg_of(DS_INT32, ds_arg_buffer(to)), ds_arg_buffer(from), ds_arg_int32(CELLS)};
        CHECK(ds_launch(session.stream, spread, ds_grid_covering(CELLS), args, 3));
    }

    CHECK(ds_download(session.stream, parts[STEPS % 2], host, sizeof host));
    CHECK(ds_session_close(session));
    wrong = count_wrong(host, rank, ranks);
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) printf("%d ranks, %d wrong cells\n", ranks, wrong);
    MPI_Finalize();
    return wrong != 0;
}
