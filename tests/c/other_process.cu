// Another process reads and writes a shareable buffer through CUDA's IPC, and sees no neighbour of it.

#include "expect.h"
#include <sys/wait.h>
#include <unistd.h>

static int visit(int from_owner) {
    cudaIpcMemHandle_t handle;
    int *values, seen[2];
    EXPECT(read(from_owner, &handle, sizeof handle) == sizeof handle);
    EXPECT(!cudaIpcOpenMemHandle(reinterpret_cast<void**>(&values), handle, cudaIpcMemLazyEnablePeerAccess));
    EXPECT(!cudaMemcpy(seen, values, sizeof seen, cudaMemcpyDefault) && seen[0] == 3 && seen[1] == 4);
    seen[0] *= seen[1];
    EXPECT(!cudaMemcpy(values, seen, sizeof seen, cudaMemcpyDefault) && !cudaDeviceSynchronize());
    return cudaIpcCloseMemHandle(values);
}

int main() {
    int ends[2], status;
    EXPECT(!pipe(ends));
    const pid_t visitor = fork();
    if (!visitor) return close(ends[1]), visit(ends[0]);

    ds_session session;
    ds_buffer buffers[3];
    ds_device_ptr addresses[3];
    CHECK(ds_session_open(nullptr, &session));
    for (int i = 0; i < 3; ++i) {
        const int values[] = {2 * i + 1, 2 * i + 2};
        CHECK(ds_alloc_shareable(session.stream, sizeof values, &buffers[i]));
        CHECK(ds_write(session.stream, buffers[i], values, sizeof values));
        CHECK(ds_expose(session.stream, buffers[i], &addresses[i]));
        // The driver shares whole blocks of this size.
        EXPECT(addresses[i].address % (2 << 20) == 0);
    }
    cudaIpcMemHandle_t handle;
    CHECK(ds_session_synchronize(session));
    EXPECT(!cudaIpcGetMemHandle(&handle, DS_KERNEL_PTR(void, addresses[1])));
    EXPECT(write(ends[1], &handle, sizeof handle) == sizeof handle);
    EXPECT(waitpid(visitor, &status, 0) == visitor && status == 0);

    int back[2];
    CHECK(ds_download(session.stream, buffers[1], back, sizeof back));
    EXPECT(back[0] == 12 && back[1] == 4);
    CHECK(ds_session_close(session));
    printf("shared with another process\n");
}
