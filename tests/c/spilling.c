// The settings for a session's memory, and spilling.

#include "expect.h"

enum { BYTES = 2 << 20 };

static ds_spill_stats spill_stats(ds_session session) {
    ds_spill_stats stats = {.struct_size = sizeof stats};
    return ds_session_spill_stats(session, &stats) ? (ds_spill_stats){0} : stats;
}

int main(void) {
    const ds_options options = {.struct_size = sizeof options, .check = DS_CHECK_OFF, .budget = 2 * BYTES};
    ds_memory_options memory = {.struct_size = sizeof memory, .spill = 2 * BYTES, .max_idle = 1, .virtual_memory = 7};
    ds_session session;
    EXPECT(ds_session_open_with(&options, &memory, &session) == DS_ERROR_BAD_ENUM);
    for (uint32_t mode = DS_VIRTUAL_MEMORY_DEFAULT; mode <= DS_VIRTUAL_MEMORY_OFF; ++mode) {
        ds_buffer buffers[4], refused, last;
        ds_device_ptr address;
        memory.virtual_memory = mode;
        CHECK(ds_session_open_with(&options, &memory, &session));
        const ds_stream stream = session.stream;
        for (int i = 0; i < 4; ++i) {
            CHECK(ds_alloc(stream, BYTES, &buffers[i]));
            CHECK(ds_fill(stream, buffers[i], (uint8_t)i));
        }
        EXPECT(ds_alloc(stream, 1, &refused) == DS_ERROR_OUT_OF_HOST_MEMORY);
        EXPECT(spill_stats(session).spilled_buffers == 2 && spill_stats(session).copied_out_bytes == 2 * BYTES);
        CHECK(ds_free(stream, buffers[3]));

        CHECK(ds_keep_resident(stream, buffers[0], 1));
        EXPECT(ds_evict(stream, buffers[0]) == DS_ERROR_INVALID);
        CHECK(ds_keep_resident(stream, buffers[0], 0));
        CHECK(ds_evict(stream, buffers[0]));
        CHECK(ds_prefetch(stream, buffers[1]));
        EXPECT(spill_stats(session).copied_back_bytes == 2 * BYTES);
        CHECK(ds_expose(stream, buffers[1], &address));
        EXPECT(ds_evict(stream, buffers[1]) == DS_ERROR_INVALID);
        for (int i = 0; i < 3; ++i) {
            uint8_t byte;
            CHECK(ds_slice(buffers[i], BYTES - 1, 1, &last));
            CHECK(ds_download(stream, last, &byte, 1));
            EXPECT(byte == i);
            CHECK(ds_free(stream, buffers[i]));
        }

        ds_stats stats = {.struct_size = sizeof stats};
        CHECK(ds_session_synchronize(session));
        CHECK(ds_session_stats(session, &stats));
        EXPECT(stats.reserved_bytes == 0);
        CHECK(ds_session_close(session));
    }
    printf("spilled and came back\n");
}
