// Each mistake that C allows gets its own status, writes no output, and harms nothing.
#include "expect.h"

int main(void) {
    ds_session session, other, unopened = {{0}};
    ds_stream extra;
    ds_buffer kept, freed, theirs, zeroed = {{0}};
    ds_module module;
    ds_kernel kernel;
    ds_pinned pinned;
    ds_rows rows;
    ds_row_layout layout = {.struct_size = sizeof layout, .element_size = 4};
    char host[8];
    CHECK(ds_session_open(NULL, &session));
    CHECK(ds_session_open(NULL, &other));
    const ds_stream stream = session.stream;
    CHECK(ds_upload(stream, "kept", 4, &kept));
    CHECK(ds_label(stream, kept, "weights"));
    CHECK(ds_alloc(stream, 4, &freed));
    CHECK(ds_free(stream, freed));
    CHECK(ds_alloc(other.stream, 4, &theirs));
    CHECK(ds_compile(session, "__global__ void k(int*, int) {}", NULL, &module));
    CHECK(ds_module_kernel(module, "k", &kernel));
    CHECK(ds_pinned_alloc(stream, 4, &pinned));
    ds_buffer out = kept;

    REFUSED(NULL_POINTER, "`out`", ds_alloc(stream, 4, NULL));
    REFUSED(NULL_POINTER, "`from`", ds_upload(stream, NULL, 4, &out));
    REFUSED(NULL_POINTER, "`to`", ds_download(stream, kept, NULL, 4));
    REFUSED(NULL_POINTER, "`source`", ds_compile(session, NULL, NULL, &module));
    REFUSED(NULL_POINTER, "`args`", ds_launch(stream, kernel, ds_grid_1d(1, 1), NULL, 2));
    REFUSED(NULL_POINTER, "`layout`", ds_collect(stream, kept, NULL, &rows));

    REFUSED(ZEROED_HANDLE, "buffer", ds_free(stream, zeroed));
    REFUSED(ZEROED_HANDLE, "stream", ds_alloc(unopened.stream, 4, &out));
    REFUSED(ZEROED_HANDLE, "session", ds_session_close(unopened));
    for (int bit = 0; bit < 6 * 64; ++bit) {
        ds_buffer forged = kept;
        forged.bits[bit / 64] ^= 1ull << bit % 64;
        REFUSED(FORGED_HANDLE, "not issued", ds_free(stream, forged));
    }
    REFUSED(FORGED_HANDLE, "not issued", ds_stream_synchronize((ds_stream){1}));
    REFUSED(FORGED_HANDLE, "not issued", ds_stream_synchronize((ds_stream){stream.id + (1 << 30)}));
    REFUSED(FORGED_HANDLE, "not issued", ds_pinned_free((ds_pinned){kernel.id}));
    REFUSED(FREED, "freed", ds_free(stream, freed));
    REFUSED(FREED, "freed", ds_download(stream, freed, host, 4));
    REFUSED(WRONG_SESSION, "belongs to session", ds_download(stream, theirs, host, 4));
    REFUSED(NOT_OWNER, "default stream", ds_stream_destroy(stream));

    REFUSED(NEGATIVE_SIZE, "-4", ds_alloc(stream, (size_t)-4, &out));
    REFUSED(NEGATIVE_SIZE, "-1", ds_upload(stream, host, (size_t)-1, &out));
    REFUSED(NEGATIVE_SIZE, "`offset`", ds_slice(kept, (size_t)-1, 2, &out));
    REFUSED(NEGATIVE_SIZE, "-2", ds_rows_alloc(stream, &layout, (const size_t[]){(size_t)-2}, 1, &rows));
    REFUSED(NEGATIVE_SIZE, "grid", ds_launch(stream, kernel, ds_grid_1d((size_t)-1, 1), NULL, 0));
    REFUSED(SIZE_OVERFLOW, "overflow", ds_alloc(stream, SIZE_MAX / 2, &out));
    REFUSED(OUT_OF_MEMORY, "requested", ds_resize(stream, kept, (size_t)1 << 50, &out));
    REFUSED(OUT_OF_BOUNDS, "3..5", ds_slice(kept, 3, 2, &out));
    REFUSED(OUT_OF_BOUNDS, "pinned", ds_write_pinned(stream, kept, pinned, 1));
    REFUSED(LENGTH_MISMATCH, "\"weights\" holds 4", ds_download(stream, kept, host, 8));

    const ds_arg wrong[] = {ds_arg_buffer(kept), ds_arg_float(1)}, unset[2] = {{0, {{{0}}}}};
    REFUSED(ARGUMENT_TYPE, "must be i32", ds_launch(stream, kernel, ds_grid_1d(1, 1), wrong, 2));
    REFUSED(ARGUMENT_COUNT, "takes 2", ds_launch(stream, kernel, ds_grid_1d(1, 1), wrong, 1));
    REFUSED(BAD_ENUM, "`kind` is 0", ds_launch(stream, kernel, ds_grid_1d(1, 1), unset, 2));
    REFUSED(UNKNOWN_KERNEL, "`k`", ds_module_kernel(module, "j", &kernel));
    REFUSED(BAD_IMAGE, "neither", ds_load(session, "text", 4, &module));
    layout.length_source = DS_LENGTH_FIELD, layout.length_type = 8;
    REFUSED(BAD_ENUM, "`length_type`", ds_rows_alloc(stream, &layout, NULL, 0, &rows));
    layout.length_type = DS_INT32;
    REFUSED(INVALID, "layout", ds_rows_alloc(stream, &layout, NULL, 0, &rows));

    // Options as a much later header might have them. No library of today's reads as far as `added`.
    struct {
        ds_options known;
        char zeros[2048];
        size_t added;
    } options = {{.struct_size = 0, .backend = (uint32_t)-1}, {0}, 0};
    REFUSED(STRUCT_SIZE, "sizeof", ds_session_open(&options.known, &unopened));
    options.known.struct_size = sizeof options;
    REFUSED(BAD_ENUM, "`backend` is -1", ds_session_open(&options.known, &unopened));
    options.known.backend = DS_BACKEND_CPU, options.added = 1;
    REFUSED(STRUCT_SIZE, "does not have", ds_session_open(&options.known, &unopened));
    EXPECT(unopened.stream.id == 0);
    options.added = 0;
    CHECK(ds_session_open(&options.known, &unopened));
    CHECK(ds_session_close(unopened));

    struct {
        ds_stats known;
        char room[2048];
        size_t added;
    } stats = {{.struct_size = sizeof stats}, {0}, 77};
    CHECK(ds_session_stats(session, &stats.known));
    CHECK(ds_download(stream, kept, host, 4));
    EXPECT(stats.known.live_buffers == 1 && stats.added == 77 && !memcmp(&out, &kept, sizeof out) && !memcmp(host, "kept", 4));

    CHECK(ds_module_unload(module));
    REFUSED(FREED, "kernel", ds_launch(stream, kernel, ds_grid_1d(1, 1), wrong, 2));
    CHECK(ds_pinned_free(pinned));
    REFUSED(FREED, "pinned", ds_pinned_free(pinned));
    CHECK(ds_stream_create(session, &extra));
    CHECK(ds_session_close(session));
    CHECK(ds_session_open(NULL, &unopened));
    REFUSED(CLOSED, "closed", ds_alloc(stream, 4, &out));
    REFUSED(CLOSED, "closed", ds_session_close(session));
    REFUSED(FREED, "session was closed", ds_stream_synchronize(extra));
    CHECK(ds_session_close(unopened));
    CHECK(ds_session_close(other));
    puts("all misuses were refused");
    return 0;
}
