// Brings back the rows that an nvcc-built kernel allocates: with malloc, and then from an arena.
//
//     nvcc collect.cu $(pkg-config --cflags --libs devsession)

#include "check.h"
#include <devsession.cuh>

constexpr int ROWS = 10;

struct Row {
    int* values;
    int len;
};

__global__ void with_malloc(Row* rows) {
    const int t = threadIdx.x;
    rows[t] = {(int*)malloc((t + 1) * sizeof(int)), t + 1};
    if (rows[t].values)
        for (int i = 0; i <= t; ++i) rows[t].values[i] = t + i;
}

__global__ void with_arena(devsession::Arena<int> out) {
    const int t = threadIdx.x;
    if (int* values = out.take(t, t + 1))
        for (int i = 0; i <= t; ++i) values[i] = t + i;
}

static void show(ds_stream stream, const char* way, ds_rows rows) {
    ds_host_rows host;
    CHECK(ds_rows_download(stream, rows, &host));
    const int* const values = (const int*)host.values;
    for (size_t t = 0; t < ROWS; ++t)
        for (size_t i = 0; i <= t; ++i)
            if (host.offsets[t + 1] - host.offsets[t] != t + 1 || values[host.offsets[t] + i] != int(t + i)) exit(1);
    printf("%s: row 8 has %zu values, the last %d\n", way, host.offsets[9] - host.offsets[8], values[host.offsets[9] - 1]);
    CHECK(ds_host_rows_free(host));
    CHECK(ds_rows_free(stream, rows));
}

int main() {
    ds_session session;
    ds_buffer table;
    ds_device_ptr address;
    ds_rows rows;
    CHECK(ds_session_open(NULL, &session));
    const ds_stream stream = session.stream;

    CHECK(ds_alloc(stream, ROWS * sizeof(Row), &table));
    CHECK(ds_expose(stream, table, &address));
    with_malloc<<<1, ROWS>>>(DS_KERNEL_PTR(Row, address));
    const ds_row_layout layout = {
        sizeof layout, sizeof(int), sizeof(Row), offsetof(Row, values), DS_LENGTH_FIELD, DS_INT32, offsetof(Row, len)};
    CHECK(ds_collect(stream, table, &layout, &rows));
    show(stream, "malloc", rows);

    // The first guess is too small, and the second is exact.
    for (size_t capacity = 20, needed;; capacity = needed) {
        ds_arena arena;
        CHECK(ds_arena_alloc(stream, sizeof(int), ROWS, capacity, &arena));
        CHECK(ds_arena_expose(stream, arena, &address));
        with_arena<<<1, ROWS>>>(devsession::Arena<int>::at(address.address));
        const ds_status status = ds_arena_rows(stream, arena, &rows);
        CHECK(status == DS_ERROR_ARENA_FULL ? ds_arena_needed(stream, arena, &needed) : status);
        CHECK(ds_arena_free(stream, arena));
        if (status == DS_OK) break;
    }
    show(stream, "arena", rows);
    CHECK(ds_session_close(session));
}
