// Scopes, and freeing and copying by address.
#include "expect.h"

static ds_session session;

static size_t live(void) {
    ds_stats stats = {.struct_size = sizeof stats};
    CHECK(ds_session_stats(session, &stats));
    return stats.live_buffers;
}

static ds_rows some_rows(ds_stream stream) {
    const ds_row_layout layout = {.struct_size = sizeof layout, .element_size = 4};
    const size_t lengths[] = {2, 3};
    ds_rows rows;
    CHECK(ds_rows_alloc(stream, &layout, lengths, 2, &rows));
    return rows;
}

static void a_scope_frees_all_but_what_is_kept(void) {
    ds_stream scope;
    ds_buffer scratch, result, early, outside, part;
    ds_arena arena;
    char host[4];
    CHECK(ds_scope_begin(session.stream, &scope));
    CHECK(ds_upload(scope, "kept", 4, &scratch));
    CHECK(ds_alloc(scope, 4, &result));
    CHECK(ds_copy(scope, result, scratch));
    CHECK(ds_alloc(scope, 4, &early));
    CHECK(ds_free(session.stream, early));
    CHECK(ds_alloc(session.stream, 4, &outside));
    CHECK(ds_arena_alloc(scope, 4, 2, 10, &arena));
    const ds_rows rows = some_rows(scope);
    CHECK(ds_scope_keep(scope, result));
    CHECK(ds_scope_keep(scope, outside));
    CHECK(ds_resize(scope, result, 8, &result));
    CHECK(ds_resize(session.stream, scratch, 8, &scratch));
    EXPECT(live() == 5);
    CHECK(ds_scope_end(scope));

    EXPECT(live() == 2);
    REFUSED(FREED, "scope", ds_fill(session.stream, scratch, 0));
    REFUSED(FREED, "rows handle was released", ds_rows_table(rows, &part));
    REFUSED(FREED, "arena handle was released", ds_arena_free(session.stream, arena));
    CHECK(ds_slice(result, 0, 4, &part));
    CHECK(ds_download(session.stream, part, host, 4));
    EXPECT(memcmp(host, "kept", 4) == 0);
    CHECK(ds_free(session.stream, result));
    CHECK(ds_free(session.stream, outside));
}

static void what_an_inner_scope_keeps_belongs_to_the_outer(void) {
    ds_stream outer, inner;
    ds_buffer buffer, values;
    ds_arena arena;
    CHECK(ds_scope_begin(session.stream, &outer));
    CHECK(ds_scope_begin(outer, &inner));
    const ds_rows kept_once = some_rows(inner), kept_twice = some_rows(inner);
    CHECK(ds_alloc(inner, 4, &buffer));
    CHECK(ds_arena_alloc(inner, 4, 2, 10, &arena));
    CHECK(ds_rows_values(kept_once, &values));
    CHECK(ds_scope_keep(inner, buffer));
    CHECK(ds_scope_keep(inner, buffer));
    CHECK(ds_scope_keep(inner, values));
    CHECK(ds_scope_keep_rows(inner, kept_twice));
    CHECK(ds_scope_keep_arena(inner, arena));
    CHECK(ds_scope_end(inner));
    EXPECT(live() == 4);
    CHECK(ds_rows_values(kept_once, &values));

    CHECK(ds_scope_keep_rows(outer, kept_twice));
    CHECK(ds_scope_keep_arena(outer, arena));
    CHECK(ds_scope_end(outer));
    EXPECT(live() == 2);
    REFUSED(FREED, "rows handle was released", ds_rows_values(kept_once, &values));
    CHECK(ds_rows_free(session.stream, kept_twice));
    CHECK(ds_arena_free(session.stream, arena));
}

static void misuse_of_a_scope_is_refused_and_harms_nothing(void) {
    ds_stream extra, outer, inner, zeroed = {0};
    ds_buffer buffer;
    CHECK(ds_stream_create(session, &extra));
    CHECK(ds_scope_begin(extra, &outer));
    CHECK(ds_scope_begin(outer, &inner));
    CHECK(ds_alloc(outer, 4, &buffer));
    REFUSED(NULL_POINTER, "`out`", ds_scope_begin(extra, NULL));
    REFUSED(INVALID, "still open", ds_scope_end(outer));
    REFUSED(INVALID, "still open", ds_stream_destroy(extra));
    REFUSED(INVALID, "no scope", ds_scope_end(extra));
    REFUSED(INVALID, "no scope", ds_scope_end(session.stream));
    REFUSED(INVALID, "no scope", ds_scope_keep(extra, buffer));
    REFUSED(ZEROED_HANDLE, "stream", ds_scope_end(zeroed));
    REFUSED(NOT_OWNER, "ds_scope_end", ds_stream_destroy(inner));
    CHECK(ds_scope_end(inner));
    REFUSED(FREED, "scope handle was released", ds_scope_end(inner));
    REFUSED(FREED, "scope handle was released", ds_alloc(inner, 4, &buffer));
    EXPECT(live() == 1);
    CHECK(ds_free(outer, buffer));
    REFUSED(FREED, "freed", ds_scope_keep(outer, buffer));
    CHECK(ds_scope_end(outer));
    CHECK(ds_stream_destroy(extra));
}

static void closing_a_session_ends_its_scopes(void) {
    ds_session other;
    ds_stream outer, inner;
    ds_buffer table;
    CHECK(ds_session_open(NULL, &other));
    CHECK(ds_scope_begin(other.stream, &outer));
    CHECK(ds_scope_begin(outer, &inner));
    const ds_rows rows = some_rows(inner);
    CHECK(ds_session_close(other));
    REFUSED(FREED, "session was closed", ds_scope_end(outer));
    REFUSED(FREED, "session was closed", ds_scope_end(inner));
    REFUSED(FREED, "session was closed", ds_rows_table(rows, &table));
}

static void a_scope_follows_its_buffers_through_any_stream(void) {
    ds_stream scope, recorder;
    ds_buffer buffer, recorded;
    ds_recording recording;
    CHECK(ds_scope_begin(session.stream, &scope));
    for (int round = 0; round < 1000; ++round) {
        CHECK(ds_alloc(scope, 4, &buffer));
        if (round % 100) CHECK(ds_free(session.stream, buffer));
        else CHECK(ds_resize(session.stream, buffer, 5000, &buffer));
    }
    EXPECT(live() == 10);
    CHECK(ds_recording_begin(scope, &recorder));
    CHECK(ds_zeros(recorder, 4, &recorded));
    CHECK(ds_recording_cancel(recorder));
    REFUSED(FREED, "freed", ds_fill(scope, recorded, 0));
    CHECK(ds_recording_begin(scope, &recorder));
    CHECK(ds_zeros(recorder, 4, &recorded));
    CHECK(ds_recording_end(recorder, &recording));
    CHECK(ds_replay(scope, recording));
    CHECK(ds_recording_destroy(recording));
    EXPECT(live() == 11);
    CHECK(ds_scope_end(scope));
    EXPECT(live() == 0);
}

static void note_addresses(void* context, const ds_device_ptr* addresses, struct CUstream_st* stream) {
    (void)stream;
    memcpy(context, addresses, 2 * sizeof *addresses);
}

static void a_loan_can_be_read_only(void) {
    ds_buffer buffers[2];
    ds_device_ptr lent[2], own;
    for (int i = 0; i < 2; ++i) CHECK(ds_zeros(session.stream, 4, &buffers[i]));
    REFUSED(INVALID, "only 2 buffers", ds_lend_reading(session.stream, buffers, 2, 3, note_addresses, lent));
    CHECK(ds_lend_reading(session.stream, buffers, 2, 1, note_addresses, lent));
    for (int i = 0; i < 2; ++i) {
        CHECK(ds_address(session.stream, buffers[i], &own));
        EXPECT(own.address == lent[i].address);
        CHECK(ds_free(session.stream, buffers[i]));
    }
}

static void an_address_gives_its_buffer_or_the_rest_of_it(void) {
    const ds_stream stream = session.stream;
    const ds_device_ptr null = {0};
    ds_buffer made, found;
    ds_device_ptr start;
    char host[4];
    CHECK(ds_upload(stream, "pointers", 8, &made));
    CHECK(ds_expose(stream, made, &start));
    const ds_device_ptr middle = {start.address + 4}, end = {start.address + 8};

    CHECK(ds_buffer_at(stream, middle, &found));
    CHECK(ds_download(stream, found, host, 4));
    EXPECT(memcmp(host, "ters", 4) == 0);
    REFUSED(NOT_OWNER, "slice", ds_free(stream, found));
    REFUSED(UNKNOWN_ADDRESS, "no live buffer", ds_buffer_at(stream, end, &found));
    REFUSED(UNKNOWN_ADDRESS, "0x0", ds_buffer_at(stream, null, &found));
    REFUSED(NULL_POINTER, "`out`", ds_buffer_at(stream, start, NULL));

    CHECK(ds_buffer_at(stream, start, &found));
    EXPECT(memcmp(&found, &made, sizeof made) == 0);
    CHECK(ds_free(stream, found));
    REFUSED(UNKNOWN_ADDRESS, "no live buffer", ds_buffer_at(stream, start, &found));
}

int main(void) {
    CHECK(ds_session_open(NULL, &session));
    a_scope_frees_all_but_what_is_kept();
    what_an_inner_scope_keeps_belongs_to_the_outer();
    misuse_of_a_scope_is_refused_and_harms_nothing();
    closing_a_session_ends_its_scopes();
    a_scope_follows_its_buffers_through_any_stream();
    a_loan_can_be_read_only();
    an_address_gives_its_buffer_or_the_rest_of_it();
    EXPECT(live() == 0);
    CHECK(ds_session_close(session));
    puts("nothing leaked");
    return 0;
}
