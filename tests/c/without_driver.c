// Built with the feature `cuda`, and run where there is no driver.
#include "expect.h"

#include <string.h>

int main(void) {
    ds_options options = {.struct_size = sizeof options};
    ds_session session;
    size_t count;
    int device;
    EXPECT(ds_device_count(&count) == DS_ERROR_NO_GPU);
    EXPECT(ds_session_open(&options, &session) == DS_ERROR_NO_GPU && strstr(ds_last_error(), "driver is not installed"));
    options.backend = DS_BACKEND_GPU_OR_CPU;
    CHECK(ds_session_open(&options, &session));
    CHECK(ds_session_device(session, &device));
    EXPECT(device == -1);
    CHECK(ds_session_close(session));
    return 0;
}
