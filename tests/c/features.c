// Calls every function as it is meant to be called.
#include "expect.h"

// Programs that were built against this version rely on these.
#define SIZE_IS(type, size) typedef char size_of_##type[sizeof(type) == size ? 1 : -1];
SIZE_IS(ds_status, 4) SIZE_IS(ds_session, 8) SIZE_IS(ds_buffer, 48) SIZE_IS(ds_grid, 56) SIZE_IS(ds_arg, 56)
SIZE_IS(ds_host_rows, 32)

typedef struct {
    short len;
    double* values;
} Row;

static const char SOURCE[] =
    "#include <devsession.cuh>\n"
    "struct Row { short len; double* values; };\n"
    "__device__ double* target; __constant__ int bias;\n"
    "template <class U> __global__ void sum(U a, size_t b, float c, double d, const int* e, int* none, Row f) {\n"
    "    *target = a + b + c + d + *e + !none + f.len + bias + SCALE * ON; }\n"
    "__global__ void shorten(Row* rows) { rows[threadIdx.x].len /= 2; }\n"
    "__global__ void on_heap(Row* rows) { Row& row = rows[threadIdx.x] = {2, (double*)malloc(16)};\n"
    "    row.values[0] = threadIdx.x, row.values[1] = 7; }\n"
    "__global__ void in_arena(devsession::Arena<double> out) {\n"
    "    if (double* row = out.take(threadIdx.x, 1)) *row = threadIdx.x; }\n";

static ds_session session;
static ds_stream stream;
static ds_module module;

static void launch(const char* name, size_t threads, const ds_arg* args, size_t count) {
    ds_kernel kernel;
    CHECK(ds_module_kernel(module, name, &kernel));
    CHECK(ds_launch(stream, kernel, ds_grid_1d(1, threads), args, count));
}

static int holds(ds_buffer buffer, const void* expected, size_t bytes) {
    char found[64];
    CHECK(ds_download(session.stream, buffer, found, bytes));
    return memcmp(found, expected, bytes) == 0;
}

// Frees the rows, too.
static int rows_are(ds_rows rows, size_t count, const size_t* offsets, const double* values) {
    ds_host_rows host;
    CHECK(ds_rows_download(stream, rows, &host));
    const int same = host.count == count && !memcmp(host.offsets, offsets, (count + 1) * sizeof(size_t)) &&
                     !memcmp(host.values, values, offsets[count] * sizeof(double));
    CHECK(ds_host_rows_free(host));
    CHECK(ds_rows_free(stream, rows));
    return same;
}

static void buffers(void) {
    ds_buffer text, zeros, part, far;
    size_t bytes;
    CHECK(ds_upload(stream, "abcdef", 6, &text));
    CHECK(ds_zeros(stream, 2, &zeros));
    CHECK(ds_slice(text, 1, 2, &part));
    CHECK(ds_copy(stream, part, zeros));
    CHECK(ds_slice(text, 4, 1, &part));
    CHECK(ds_fill(stream, part, 'x'));
    CHECK(ds_resize(stream, text, 5, &text));
    CHECK(ds_size(text, &bytes));
    EXPECT(bytes == 5 && holds(text, "a\0\0dx", 5));

    ds_session other;
    CHECK(ds_session_open(NULL, &other));
    CHECK(ds_upload(other.stream, "hello", 5, &far));
    CHECK(ds_copy_from_session(stream, text, other.stream, far));
    EXPECT(holds(text, "hello", 5));

    ds_device_ptr address, exposed;
    CHECK(ds_address(other.stream, far, &address));
    CHECK(ds_expose(other.stream, far, &exposed));
    CHECK(ds_adopt(stream, exposed, 5, &part));
    EXPECT(address.address == exposed.address && holds(part, "hello", 5));
    CHECK(ds_free(stream, part));
    CHECK(ds_session_close(other));
    CHECK(ds_free(stream, text));
    CHECK(ds_free(session.stream, zeros));

    const size_t large = (5 << 20) + 3;
    char *there = malloc(large), *back = malloc(large);
    for (size_t i = 0; i < large; ++i) there[i] = (char)(i % 251);
    CHECK(ds_alloc(stream, large, &text));
    CHECK(ds_write(stream, text, there, large));
    CHECK(ds_download(stream, text, back, large));
    EXPECT(memcmp(there, back, large) == 0);
    CHECK(ds_free(stream, text));
    free(there), free(back);
}

static ds_pinned pinned_copies(void) {
    ds_pinned pinned;
    ds_buffer buffer;
    void* data;
    CHECK(ds_pinned_alloc(stream, 6, &pinned));
    CHECK(ds_pinned_data(pinned, 0, 6, &data));
    memcpy(data, "-ab---", 6);
    CHECK(ds_alloc(stream, 2, &buffer));
    CHECK(ds_write_pinned(stream, buffer, pinned, 1));
    CHECK(ds_download_pinned(session.stream, buffer, pinned, 4));
    CHECK(ds_free(stream, buffer));
    return pinned;
}

static void arguments_and_symbols(void) {
    const int bias = 100, fifty = 50;
    const double expected = 1 + 2 + 0.5 + 0.25 + 50 + 1 + 9 + 100 + 1000;
    const Row row = {9, NULL};
    ds_buffer symbol, out, in;
    CHECK(ds_module_symbol(module, "bias", &symbol));
    CHECK(ds_write(stream, symbol, &bias, sizeof bias));
    CHECK(ds_zeros(stream, sizeof(double), &out));
    CHECK(ds_module_symbol(module, "target", &symbol));
    CHECK(ds_store_address(stream, symbol, out));
    CHECK(ds_upload(stream, &fifty, sizeof fifty, &in));
    ds_arg args[] = {ds_arg_int32(1),       ds_arg_int64(2),         ds_arg_float(0.5f), ds_arg_double(0.25),
                     ds_arg_read_only(in),  ds_arg_null(),           ds_arg_bytes(&row, sizeof row),
                     ds_arg_also_reads(in), ds_arg_also_writes(out)};
    launch("sum<int>", 1, args, 9);
    EXPECT(holds(out, &expected, sizeof expected));
    ds_kernel sum;
    CHECK(ds_module_kernel(module, "sum<int>", &sum));
    const ds_grid only_x = {{1}, {32}, 0};
    REFUSED(BAD_GRID, "threads along y", ds_launch(stream, sum, only_x, args, 9));
    CHECK(ds_launch(stream, sum, ds_grid_covering(0), args, 9));

    // An integer of another size goes by its value, and one of the same size has either sign.
    const double lower = expected - 2;
    args[0] = ds_arg_int64(-1), args[1] = ds_arg_int32(2);
    launch("sum<int>", 1, args, 9);
    EXPECT(holds(out, &lower, sizeof lower));
    args[1] = ds_arg_int64((int64_t)SIZE_MAX);
    CHECK(ds_launch(stream, sum, ds_grid_covering(0), args, 9));
    args[1] = ds_arg_int32(-1);
    REFUSED(ARGUMENT_TYPE, "but is -1", ds_launch(stream, sum, ds_grid_1d(1, 1), args, 9));
    args[0] = ds_arg_int64(3000000000);
    REFUSED(ARGUMENT_TYPE, "but is 3000000000", ds_launch(stream, sum, ds_grid_1d(1, 1), args, 9));
    CHECK(ds_free(stream, in));
    CHECK(ds_free(stream, out));
}

static void rows_heap_and_arena(void) {
    ds_row_layout layout = {.struct_size = sizeof layout, .element_size = sizeof(double), .entry_size = sizeof(Row),
                            .pointer_offset = offsetof(Row, values), .length_source = DS_LENGTH_FIELD,
                            .length_type = DS_INT16, .length_offset = offsetof(Row, len)};
    const double first[] = {1, 2, 3, 4}, last[] = {5, 6};
    const void* const pointers[] = {first, NULL, last};
    const size_t lengths[] = {4, 0, 2};
    ds_rows rows;
    ds_buffer part, table;
    CHECK(ds_rows_upload(stream, &layout, pointers, lengths, 3, &rows));
    CHECK(ds_rows_row(stream, rows, 2, &part));
    EXPECT(holds(part, last, sizeof last));
    CHECK(ds_rows_offsets(rows, &part));
    EXPECT(holds(part, (const uint64_t[]){0, 4, 4, 6}, 32));
    launch("shorten", 3, (const ds_arg[]){ds_arg_rows(rows)}, 1);
    EXPECT(rows_are(rows, 3, (const size_t[]){0, 2, 2, 3}, (const double[]){1, 2, 5}));

    CHECK(ds_rows_alloc(stream, &layout, lengths, 1, &rows));
    CHECK(ds_rows_values(rows, &part));
    CHECK(ds_write(stream, part, first, sizeof first));
    CHECK(ds_rows_table(rows, &table));
    launch("shorten", 1, (const ds_arg[]){ds_arg_buffer(table)}, 1);
    EXPECT(rows_are(rows, 1, (const size_t[]){0, 2}, first));

    CHECK(ds_alloc(stream, 2 * sizeof(Row), &table));
    CHECK(ds_upload(stream, (const short[]){2, 2}, 4, &layout.lengths));
    layout.constant_length = 2;
    for (layout.length_source = DS_LENGTH_FIELD; layout.length_source <= DS_LENGTH_BUFFER; ++layout.length_source) {
        launch("on_heap", 2, (const ds_arg[]){ds_arg_buffer(table)}, 1);
        CHECK(ds_collect(stream, table, &layout, &rows));
        REFUSED(ALREADY_COLLECTED, "row 0", ds_collect(stream, table, &layout, &rows));
        EXPECT(rows_are(rows, 2, (const size_t[]){0, 2, 4}, (const double[]){0, 7, 1, 7}));
    }
    CHECK(ds_free(stream, table));
    CHECK(ds_free(stream, layout.lengths));

    for (size_t capacity = 2, needed; capacity <= 3; ++capacity) {
        ds_arena arena;
        ds_device_ptr address;
        CHECK(ds_arena_alloc(stream, sizeof(double), 3, capacity, &arena));
        CHECK(ds_arena_expose(stream, arena, &address));
        launch("in_arena", 3, (const ds_arg[]){ds_arg_arena(arena)}, 1);
        CHECK(ds_arena_needed(stream, arena, &needed));
        EXPECT(needed == 3 && address.address != 0);
        EXPECT(ds_arena_rows(stream, arena, &rows) == (capacity < 3 ? DS_ERROR_ARENA_FULL : DS_OK));
        CHECK(ds_arena_free(stream, arena));
    }
    EXPECT(rows_are(rows, 3, (const size_t[]){0, 1, 2, 3}, (const double[]){0, 1, 2}));
}

static void options_and_grids(void) {
    const char* source = "#include <cooperative_groups.h>\n"
                         "__global__ void k(int* out) {\n"
                         "    if (!threadIdx.x) atomicAdd(out, 1);\n"
                         "    cooperative_groups::this_grid().sync();\n"
                         "    out[1] = out[0], out[2] = __cplusplus + __CUDA_ARCH__ + RAW;\n"
                         "}\n"
                         "int main() { k<<<1, 1>>>(0); }";
    ds_compile_options options = {.struct_size = sizeof options,
                                  .flags = (const char* const[]){"-DRAW=1", NULL},
                                  .architecture = "compute_75",
                                  .max_registers = 64,
                                  .standard = 20,
                                  .fast_math = DS_SWITCH_ON,
                                  .fmad = DS_SWITCH_OFF,
                                  .line_info = DS_SWITCH_ON};
    ds_module whole;
    ds_kernel kernel;
    ds_buffer out;
    ds_grid grid;
    int found[3] = {0, 0, 0};
    CHECK(ds_compile(session, source, &options, &whole));
    CHECK(ds_module_kernel(whole, "k", &kernel));
    CHECK(ds_kernel_covering_grid(kernel, 5000, &grid));
    EXPECT(grid.blocks[0] == (5000 + grid.threads[0] - 1) / grid.threads[0]);
    CHECK(ds_kernel_resident_grid(kernel, 0, 64, &grid));
    EXPECT(grid.blocks[0] > 1 && grid.threads[0] >= 32 && grid.shared_bytes == 64);

    CHECK(ds_upload(session.stream, found, sizeof found, &out));
    const ds_arg args[] = {ds_arg_buffer(out)};
    CHECK(ds_launch(session.stream, kernel, grid, args, 1));
    CHECK(ds_download(session.stream, out, found, sizeof found));
    EXPECT(found[1] == (int)grid.blocks[0] && found[2] == 202002 + 750 + 1);
    grid.blocks[0] += 1;
    EXPECT(ds_launch(session.stream, kernel, grid, args, 1) == DS_ERROR_BAD_GRID);
    CHECK(ds_free(session.stream, out));
    CHECK(ds_module_unload(whole));

    options.fmad = 7;
    EXPECT(ds_compile(session, source, &options, &whole) == DS_ERROR_BAD_ENUM);
}

static void linking_clusters_and_priorities(void) {
    const char* source = "#include <step.h>\n__global__ void count(int* n) { atomicAdd(n, STEP); }";
    ds_compile_options options = {.struct_size = sizeof options,
                                  .linked_files = (const char* const[]){"kernels/wrappers.cu", NULL},
                                  .headers = (const char* const[]){"step.h", "#define STEP 3", NULL}};
    ds_module linked;
    ds_kernel count;
    ds_stream urgent;
    ds_buffer total;
    CHECK(ds_compile(session, source, &options, &linked));
    CHECK(ds_module_kernel(linked, "add5", &count));
    CHECK(ds_module_kernel(linked, "count", &count));
    CHECK(ds_stream_create_with_priority(session, 2, &urgent));
    CHECK(ds_zeros(urgent, sizeof(int), &total));
    const ds_arg argument = ds_arg_buffer(total);
    const size_t pairs[] = {2, 1, 1};
    CHECK(ds_launch_clusters(urgent, count, ds_grid_1d(4, 1), pairs, &argument, 1));
    EXPECT(holds(total, &(int){12}, sizeof(int)));
    EXPECT(ds_launch_clusters(urgent, count, ds_grid_1d(3, 1), pairs, &argument, 1) == DS_ERROR_BAD_GRID);
    EXPECT(ds_launch_clusters(urgent, count, ds_grid_1d(4, 1), NULL, &argument, 1) == DS_ERROR_NULL_POINTER);
    CHECK(ds_free(urgent, total));
    CHECK(ds_stream_destroy(urgent));
    CHECK(ds_module_unload(linked));
    options.headers = (const char* const[]){"step.h", NULL};
    EXPECT(ds_compile(session, source, &options, &linked) == DS_ERROR_INVALID);
}

static void a_destroyed_streams_work_has_run(void) {
    const char* const source = "__global__ void slow(int* out) {"
                               "  for (long long start = clock64(); clock64() - start < 200000000;) {}"
                               "  *out = 7;"
                               "}";
    ds_module own;
    ds_kernel slow;
    ds_stream side;
    ds_buffer out;
    ds_pinned landing;
    void* data;
    CHECK(ds_compile(session, source, NULL, &own));
    CHECK(ds_module_kernel(own, "slow", &slow));
    CHECK(ds_stream_create(session, &side));
    CHECK(ds_zeros(side, sizeof(int), &out));
    CHECK(ds_pinned_alloc(side, sizeof(int), &landing));
    CHECK(ds_pinned_data(landing, 0, sizeof(int), &data));
    const ds_arg argument = ds_arg_buffer(out);
    CHECK(ds_launch(side, slow, ds_grid_1d(1, 1), &argument, 1));
    CHECK(ds_download_pinned(side, out, landing, 0));
    CHECK(ds_stream_destroy(side));
    EXPECT(*(const int*)data == 7);
    CHECK(ds_pinned_free(landing));
    CHECK(ds_free(stream, out));
    CHECK(ds_module_unload(own));
}

int main(void) {
    const ds_options options = {.struct_size = sizeof options, .budget = 64 << 20, .staging_chunk = 1 << 20};
    const ds_compile_options compiling = {.struct_size = sizeof compiling,
                                          .defines = (const char* const[]){"SCALE=1000", "ON", NULL},
                                          .include_dirs = (const char* const[]){"kernels", NULL},
                                          .instances = (const char* const[]){"sum<int>", NULL}};
    int device;
    struct CUstream_st* raw;
    CHECK(ds_session_open(&options, &session));
    CHECK(ds_session_device(session, &device));
    CHECK(ds_stream_create(session, &stream));
    CHECK(ds_stream_raw(stream, &raw));
    EXPECT((device >= 0) == (raw != NULL));
    EXPECT(ds_stream_adopt(session, NULL, &stream) == (device >= 0 ? DS_OK : DS_ERROR_UNSUPPORTED));
    CHECK(ds_compile_file(session, "kernels/wrappers.cu", NULL, &module));
    CHECK(ds_module_unload(module));
    CHECK(ds_compile(session, SOURCE, &compiling, &module));

    buffers();
    options_and_grids();
    linking_clusters_and_priorities();
    a_destroyed_streams_work_has_run();
    arguments_and_symbols();
    rows_heap_and_arena();
    const ds_pinned pinned = pinned_copies();

    ds_stats stats = {.struct_size = sizeof stats};
    CHECK(ds_stream_synchronize(stream));
    CHECK(ds_stream_destroy(stream));
    CHECK(ds_session_synchronize(session));
    CHECK(ds_session_trim(session));
    CHECK(ds_session_stats(session, &stats));
    EXPECT(stats.live_buffers == 0 && stats.reserved_bytes == 0 && stats.peak_bytes > 5 << 20 && stats.pinned_bytes > 0);
    CHECK(ds_session_close(session));

    void* data;
    CHECK(ds_pinned_data(pinned, 0, 6, &data));
    EXPECT(memcmp(data, "-ab-ab", 6) == 0);
    CHECK(ds_pinned_free(pinned));
    puts("all features work");
    return 0;
}
