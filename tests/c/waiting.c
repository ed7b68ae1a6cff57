// Events, asking whether work is done, and sleeping until then.

#include "expect.h"

static const char* const HOLD = "__global__ void hold(size_t gate, int* out) {"
                                "    const long long start = clock64();"
                                "    while (!*(volatile int*)gate && clock64() - start < 20000000000) {}"
                                "    *out = *(volatile int*)gate; }";

int main(void) {
    const ds_options options = {.struct_size = sizeof options, .check = DS_CHECK_OFF};
    ds_session session;
    ds_module module;
    ds_kernel hold;
    ds_buffer out;
    ds_pinned host;
    ds_event start, end;
    void* memory;
    int done;
    double seconds;
    CHECK(ds_session_open(&options, &session));
    const ds_stream stream = session.stream;
    CHECK(ds_compile(session, HOLD, NULL, &module));
    CHECK(ds_module_kernel(module, "hold", &hold));
    CHECK(ds_alloc(stream, sizeof(int), &out));
    CHECK(ds_pinned_alloc(stream, 2 * sizeof(int), &host));
    CHECK(ds_pinned_data(host, 0, 2 * sizeof(int), &memory));
    volatile int* const words = memory;
    const size_t gate = (size_t)memory;
    words[0] = 0;

    CHECK(ds_event_record(stream, &start));
    const ds_arg args[] = {ds_arg_int64((int64_t)gate), ds_arg_buffer(out)};
    CHECK(ds_launch(stream, hold, ds_grid_1d(1, 1), args, 2));
    CHECK(ds_download_pinned(stream, out, host, sizeof(int)));
    CHECK(ds_event_record(stream, &end));
    CHECK(ds_event_sleep(start));
    EXPECT(!ds_event_is_done(start, &done) && done == 1);
    EXPECT(!ds_pinned_is_done(host, 0, sizeof(int), &done) && done == 1);
    EXPECT(!ds_event_is_done(end, &done) && done == 0);
    EXPECT(!ds_stream_is_done(stream, &done) && done == 0);
    EXPECT(!ds_pinned_is_done(host, 0, 2 * sizeof(int), &done) && done == 0);

    words[0] = 7;
    CHECK(ds_pinned_sleep(host, sizeof(int), sizeof(int)));
    EXPECT(words[1] == 7);
    CHECK(ds_stream_sleep(stream));
    EXPECT(!ds_event_is_done(end, &done) && done == 1);
    CHECK(ds_event_synchronize(end));
    EXPECT(!ds_event_seconds(start, end, &seconds) && seconds > 0);

    REFUSED(NULL_POINTER, "out", ds_stream_is_done(stream, NULL));
    REFUSED(OUT_OF_BOUNDS, "pinned", ds_pinned_sleep(host, 4, 5));
    REFUSED(ZEROED_HANDLE, "event", ds_event_sleep((ds_event){0}));
    CHECK(ds_event_destroy(start));
    REFUSED(FREED, "event", ds_event_seconds(start, end, &seconds));
    CHECK(ds_session_close(session));
    REFUSED(FREED, "event", ds_event_destroy(end));
    CHECK(ds_pinned_free(host));
    printf("asked and slept\n");
}
