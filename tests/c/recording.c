// Recording, replaying, changing, loops, and loans.

#include "expect.h"

static const char* const SOURCE = "__global__ void count_down(int* flag, int* total, const int* step, int extra) {"
                                  "    --*flag; *total += *step + extra; }";

// Frees its temporary, which so passes to a recording.
static void wrapper(ds_stream stream, ds_kernel kernel, ds_buffer flag, ds_buffer total) {
    const int ten = 10;
    ds_stream scope;
    ds_buffer step;
    CHECK(ds_scope_begin(stream, &scope));
    CHECK(ds_upload(scope, &ten, sizeof ten, &step));
    const ds_arg args[] = {ds_arg_buffer(flag), ds_arg_buffer(total), ds_arg_buffer(step), ds_arg_int32(0)};
    CHECK(ds_launch(scope, kernel, ds_grid_1d(1, 1), args, 4));
    CHECK(ds_scope_end(scope));
}

static size_t live_buffers(ds_session session) {
    ds_stats stats = {.struct_size = sizeof stats};
    CHECK(ds_session_stats(session, &stats));
    return stats.live_buffers;
}

static void note_addresses(void* context, const ds_device_ptr* addresses, struct CUstream_st* stream) {
    (void)stream;
    memcpy(context, addresses, 2 * sizeof *addresses);
}

int main(void) {
    const int four = 4, zero = 0;
    ds_session session;
    ds_module module;
    ds_kernel kernel;
    ds_buffer flag, total, other, odd;
    ds_stream recorder, scope;
    ds_recording recording, refused;
    size_t count;
    CHECK(ds_session_open(NULL, &session));
    const ds_stream stream = session.stream;
    CHECK(ds_compile(session, SOURCE, NULL, &module));
    CHECK(ds_module_kernel(module, "count_down", &kernel));
    CHECK(ds_upload(stream, &four, sizeof four, &flag));
    CHECK(ds_upload(stream, &zero, sizeof zero, &total));
    CHECK(ds_upload(stream, &zero, sizeof zero, &other));

    CHECK(ds_recording_begin(stream, &recorder));
    wrapper(recorder, kernel, flag, total);
    CHECK(ds_alloc(recorder, 3, &odd));
    CHECK(ds_recording_cancel(recorder));
    EXPECT(live_buffers(session) == 3);
    REFUSED(FREED, "recorder", ds_recording_end(recorder, &refused));
    REFUSED(INVALID, "no recorder", ds_recording_end(stream, &refused));

    CHECK(ds_recording_begin(stream, &recorder));
    wrapper(recorder, kernel, flag, total);
    CHECK(ds_alloc(recorder, 3, &odd));
    REFUSED(UNSUPPORTED, "on the host", ds_download(recorder, total, &count, sizeof(int)));
    REFUSED(NOT_OWNER, "ds_recording_end", ds_stream_destroy(recorder));
    REFUSED(INVALID, "no scope", ds_scope_end(recorder));
    REFUSED(NULL_POINTER, "out", ds_recording_end(recorder, NULL));
    CHECK(ds_scope_begin(recorder, &scope));
    REFUSED(INVALID, "ds_scope_end", ds_recording_end(recorder, &refused));
    CHECK(ds_scope_end(scope));
    CHECK(ds_recording_end(recorder, &recording));
    CHECK(ds_module_unload(module));
    EXPECT(value_of(stream, total) == 0 && !ds_recording_launches(recording, &count) && count == 1);

    CHECK(ds_replay(stream, recording));
    CHECK(ds_recording_set_argument(recording, 0, 3, ds_arg_int32(1)));
    CHECK(ds_recording_swap(recording, total, other));
    EXPECT(!ds_replay_while(stream, recording, flag, 100, &count) && count == 3);
    EXPECT(value_of(stream, total) == 10 && value_of(stream, other) == 33);
    REFUSED(ARGUMENT_TYPE, "count_down", ds_recording_set_argument(recording, 0, 3, ds_arg_double(1)));
    REFUSED(INVALID, "3 bytes", ds_replay_while(stream, recording, odd, 1, &count));
    REFUSED(LENGTH_MISMATCH, "other buffer", ds_recording_swap(recording, other, odd));

    char start[8];
    EXPECT(!ds_recording_graphviz(recording, NULL, 0, &count) && count > sizeof start);
    char* const text = malloc(count + 1);
    EXPECT(!ds_recording_graphviz(recording, text, count + 1, &count) && strlen(text) == count && strstr(text, "count_down"));
    EXPECT(!ds_recording_graphviz(recording, start, sizeof start, &count) && !strcmp(start, "digraph"));
    free(text);

    const ds_buffer lent[] = {flag, total};
    ds_device_ptr addresses[2], second;
    CHECK(ds_lend(stream, lent, 2, note_addresses, addresses));
    EXPECT(!ds_address(stream, total, &second) && second.address == addresses[1].address);
    REFUSED(NULL_POINTER, "borrower", ds_lend(stream, lent, 2, NULL, NULL));

    CHECK(ds_free(stream, other));
    REFUSED(FREED, "the recording uses", ds_replay(stream, recording));
    CHECK(ds_recording_destroy(recording));
    EXPECT(live_buffers(session) == 3);
    REFUSED(FREED, "recording", ds_replay(stream, recording));

    CHECK(ds_recording_begin(stream, &recorder));
    CHECK(ds_fill(recorder, total, 0));
    CHECK(ds_session_close(session));
    REFUSED(FREED, "recorder", ds_recording_cancel(recorder));
    printf("recorded and replayed\n");
}
