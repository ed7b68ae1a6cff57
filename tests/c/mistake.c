// Compiled with each mistake in turn as MISTAKE, and once with none.
#include <devsession.h>

int mistake(ds_stream stream, ds_buffer buffer, ds_pinned pinned, ds_device_ptr device, int* host) {
    return (MISTAKE) + ds_write(stream, buffer, host, 4) + ds_pinned_free(pinned) + ds_adopt(stream, device, 4, &buffer);
}
