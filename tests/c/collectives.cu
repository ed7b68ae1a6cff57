// NCCL and peer copies on buffers that lie across many of the pool's chunks, some of which have moved.
// Two processes share the GPU, and so talk over the loopback interface.

#include "expect.h"
#include <nccl.h>
#include <sys/wait.h>
#include <unistd.h>
#include <vector>

constexpr size_t LEN = 10 << 20, BYTES = LEN * sizeof(int);

static int run(int rank, const int (&pipe_ends)[2]) {
    setenv("NCCL_HOSTID", rank ? "second" : "first", 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
    ncclUniqueId id;
    if (rank == 0) EXPECT(!ncclGetUniqueId(&id) && write(pipe_ends[1], &id, sizeof id) == sizeof id);
    if (rank == 1) EXPECT(read(pipe_ends[0], &id, sizeof id) == sizeof id);

    ds_options options = {sizeof options};
    options.check = DS_CHECK_OFF, options.budget = 2 * BYTES + (12 << 20);
    ds_session session;
    ds_buffer freed, wall, data, copy;
    CHECK(ds_session_open(&options, &session));
    CHECK(ds_zeros(session.stream, BYTES - 256 * 1024, &freed));
    CHECK(ds_zeros(session.stream, 5 << 20, &wall));
    CHECK(ds_free(session.stream, freed));
    std::vector<int> host(LEN);
    for (size_t i = 0; i < LEN; ++i) host[i] = int(i) + rank;
    CHECK(ds_upload(session.stream, host.data(), BYTES, &data));
    CHECK(ds_alloc(session.stream, BYTES, &copy));

    ds_device_ptr from, to;
    cudaStream_t raw;
    ncclComm_t communicator;
    CHECK(ds_expose(session.stream, data, &from));
    CHECK(ds_expose(session.stream, copy, &to));
    CHECK(ds_stream_raw(session.stream, &raw));
    int *const source = DS_KERNEL_PTR(int, from), *const target = DS_KERNEL_PTR(int, to);
    EXPECT(!ncclCommInitRank(&communicator, 2, id, rank));
    EXPECT(!ncclAllReduce(source, target, LEN, ncclInt, ncclSum, communicator, raw));
    EXPECT(!cudaMemcpyPeerAsync(source, 0, target, 0, BYTES, raw));
    CHECK(ds_download(session.stream, data, host.data(), BYTES));
    for (size_t i = 0; i < LEN; ++i) EXPECT(host[i] == 2 * int(i) + 1);
    EXPECT(!ncclCommDestroy(communicator));
    CHECK(ds_session_close(session));

    ds_memory_options memory = {sizeof memory};
    memory.virtual_memory = DS_VIRTUAL_MEMORY_OFF;
    cudaIpcMemHandle_t handle;
    CHECK(ds_session_open_with(NULL, &memory, &session));
    CHECK(ds_alloc(session.stream, BYTES, &data));
    CHECK(ds_expose(session.stream, data, &from));
    EXPECT(!cudaIpcGetMemHandle(&handle, DS_KERNEL_PTR(int, from)));
    CHECK(ds_session_close(session));
    return 0;
}

int main() {
    int pipe_ends[2], status;
    EXPECT(!pipe(pipe_ends));
    const pid_t child = fork();
    alarm(60);
    if (child == 0) return run(1, pipe_ends);
    EXPECT(run(0, pipe_ends) == 0 && waitpid(child, &status, 0) == child && status == 0);
    printf("reduced and copied\n");
}
