// Each error's remedy has its names in C, and works.

#include "expect.h"

static const char* const SOURCE = "__device__ const int five = 5;"
                                  "template <int N> __global__ void copy(int* to, int* from) { *to = *from * N; }";

static void with_kernels(ds_session session, ds_buffer out) {
    const char* const instances[] = {"copy<2>", NULL};
    const ds_compile_options options = {.struct_size = sizeof options, .instances = instances};
    ds_module module;
    ds_kernel kernel;
    ds_buffer five;
    CHECK(ds_compile(session, SOURCE, NULL, &module));
    REFUSED(UNKNOWN_KERNEL, "`ds_compile_options.instances` for", ds_module_kernel(module, "copy<2>", &kernel));
    CHECK(ds_compile(session, SOURCE, &options, &module));
    CHECK(ds_module_kernel(module, "copy<2>", &kernel));
    CHECK(ds_module_symbol(module, "five", &five));

    ds_arg args[] = {ds_arg_buffer(out), ds_arg_buffer(five)};
    REFUSED(READ_ONLY, "`ds_arg_read_only` for", ds_launch(session.stream, kernel, ds_grid_1d(1, 1), args, 2));
    args[1] = ds_arg_read_only(five);
    CHECK(ds_launch(session.stream, kernel, ds_grid_1d(1, 1), args, 2));
    EXPECT(value_of(session.stream, out) == 10);

    // The caller's own names are left alone.
    CHECK(ds_label(session.stream, out, "`copy` of `swap`"));
    REFUSED(LENGTH_MISMATCH, "\"`copy` of `swap`\"", ds_write(session.stream, out, "", 1));
    EXPECT(!strstr(ds_last_error(), "in C"));
}

static void with_another_session(ds_session session, ds_buffer out) {
    const int seven = 7;
    ds_session other;
    ds_buffer theirs, adopted, found;
    ds_device_ptr address;
    CHECK(ds_session_open(NULL, &other));
    CHECK(ds_upload(other.stream, &seven, sizeof seven, &theirs));
    REFUSED(WRONG_SESSION, "`ds_copy_from_session` for", ds_copy(session.stream, out, theirs));
    CHECK(ds_copy_from_session(session.stream, out, other.stream, theirs));
    EXPECT(value_of(session.stream, out) == 7);

    CHECK(ds_expose(other.stream, theirs, &address));
    REFUSED(UNKNOWN_ADDRESS, "`ds_adopt` for `adopt`, `ds_collect` for", ds_buffer_at(session.stream, address, &found));
    CHECK(ds_adopt(session.stream, address, sizeof seven, &adopted));
    CHECK(ds_buffer_at(session.stream, address, &found));
    EXPECT(value_of(session.stream, found) == 7);
    CHECK(ds_free(session.stream, adopted));
    CHECK(ds_session_close(other));
}

static void with_a_recording(ds_stream stream, ds_buffer out) {
    const int three = 3;
    ds_stream recorder;
    ds_recording recording;
    ds_buffer small, large;
    ds_pinned host;
    void* result;
    int value;
    CHECK(ds_upload(stream, &three, sizeof three, &small));
    CHECK(ds_pinned_alloc(stream, 2 * sizeof(int), &host));
    CHECK(ds_recording_begin(stream, &recorder));
    REFUSED(UNSUPPORTED, "`ds_copy_at` for `copy`, `ds_free` for", ds_resize(recorder, small, 8, &large));
    CHECK(ds_zeros(recorder, 2 * sizeof(int), &large));
    CHECK(ds_copy_at(recorder, large, 0, small, 0, sizeof(int)));
    REFUSED(UNSUPPORTED, "`ds_download_pinned` for", ds_download(recorder, small, &value, sizeof value));
    CHECK(ds_download_pinned(recorder, large, host, 0));
    CHECK(ds_recording_end(recorder, &recording));

    CHECK(ds_free(stream, small));
    REFUSED(FREED, "`ds_recording_swap` for", ds_replay(stream, recording));
    CHECK(ds_recording_swap(recording, small, out));
    CHECK(ds_replay(stream, recording));
    CHECK(ds_pinned_data(host, 0, 2 * sizeof(int), &result));
    EXPECT(((int*)result)[0] == value_of(stream, out) && ((int*)result)[1] == 0);
    CHECK(ds_pinned_free(host));
}

int main(void) {
    ds_session session;
    ds_buffer out, huge;
    CHECK(ds_session_open(NULL, &session));
    CHECK(ds_zeros(session.stream, sizeof(int), &out));
    with_kernels(session, out);
    with_another_session(session, out);
    with_a_recording(session.stream, out);
    REFUSED(SIZE_OVERFLOW, " bytes", ds_upload(session.stream, "", (size_t)1 << 61, &huge));
    CHECK(ds_session_close(session));
    puts("the remedies work");
    return 0;
}
